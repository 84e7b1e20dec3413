"""Clients for a server in a subprocess or in this process, and a small model to serve."""

import asyncio
import http.client
import json
import re
import sys
import time
from contextlib import contextmanager
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import psutil

import latewood as lw


def fit_area_model(time_zone=None):
    """Fit a model whose target depends on the hour of "sold", so that a misparsed time changes its prediction."""
    times = pl.Series([datetime(2023, 1, 1) + timedelta(hours=29 * index) for index in range(200)])
    areas = np.random.default_rng(0).uniform(30, 90, 200)
    frame = pl.DataFrame(
        {"sold": times.dt.replace_time_zone(time_zone), "area": areas, "price": areas + times.dt.hour()}
    )
    return lw.fit(frame, lw.Plan("price", time=("sold",), trees=5), threads=1)


class ServerClient:
    """A client of a `latewood serve` process. Constructing it waits until the process prints its URL."""

    def __init__(self, process, stderr_path):
        self.process = process
        self.stderr_path = stderr_path
        while not (url_match := re.search(r"http://127\.0\.0\.1:(\d+)", stderr_path.read_text())):
            assert process.poll() is None, stderr_path.read_text()
            time.sleep(0.05)
        self.address = ("127.0.0.1", int(url_match[1]))

    def send_request(self, path, body=None, connection=None):
        """POST `body`, or GET if it is None. Return the status code and the decoded JSON response."""
        connection = connection or http.client.HTTPConnection(*self.address, timeout=60)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content)
        response = connection.getresponse()
        return response.status, json.loads(response.read())

    def fetch_json(self, path, body=None):
        """Return the decoded JSON response of a request that must succeed."""
        status, response = self.send_request(path, body)
        assert status == 200, response
        return response


@contextmanager
def start_server(model_path, *options, python_arguments=("-m", "latewood")):
    """Serve `model_path` from a subprocess on a free port, and yield its client."""
    stderr_path = model_path.with_name("stderr.txt")
    command = [sys.executable, *python_arguments, "serve", model_path, "--port", "0", *options]
    with stderr_path.open("w") as stderr, psutil.Popen(command, stderr=stderr) as process:
        try:
            yield ServerClient(process, stderr_path)
        finally:
            process.terminate()


def call_application(app, path, body=None):
    """POST `body` to the ASGI `app` in this process, or GET if it is None. Return the status code and decoded JSON."""
    messages = []

    async def receive_message():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send_message(message):
        messages.append(message)

    scope = {"type": "http", "method": "GET" if body is None else "POST", "path": path, "headers": []}
    asyncio.run(app(scope, receive_message, send_message))
    return messages[0]["status"], json.loads(messages[1]["body"])
