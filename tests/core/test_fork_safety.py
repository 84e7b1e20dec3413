"""Tests of forked processes, in which the Polars thread pool of the parent has no threads.

A Polars query in such a process would hang. A forked server, as under `gunicorn --preload`, must therefore predict
without Polars, and refuse the requests that need it.
"""

import json
import subprocess
import sys

import pytest

import latewood as lw
from tests.datasets import make_auctions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork safely")

# Helpers for a fresh interpreter, which then executes the statements in its first argument.
PROGRAM = """
import asyncio, json, multiprocessing, sys
import polars as pl

def use_polars():
    return pl.LazyFrame({"a": [1, 1]}).group_by("a").len().collect()

def post_json(application, path, body):
    sent = []
    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}
    async def send(message):
        sent.append(message)
    asyncio.run(application({"type": "http", "method": "POST", "path": path, "headers": []}, receive, send))
    return sent[0]["status"], json.loads(sent[1]["body"])

def is_polars_usable():
    from latewood.core.fork_safety import can_use_polars
    return can_use_polars() and use_polars().height == 1

def run_in_child(function, *arguments, method="fork"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(function, arguments).get(100)

if __name__ == "__main__":
    exec(sys.argv[1])
"""


@pytest.fixture
def run_program(tmp_path):
    """Return a function that runs statements after `PROGRAM`, and parses their output as JSON."""

    def run_statements(statements):
        (tmp_path / "program.py").write_text(PROGRAM)
        process = subprocess.run(
            [sys.executable, "program.py", statements], capture_output=True, text=True, cwd=tmp_path
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return run_statements


# The result must not depend on whether the parent imported the module before it forked.
@pytest.mark.parametrize("first_statement", ["import latewood.core.fork_safety", "pass"])
def test_can_use_polars_is_false_only_in_fork_after_first_query(run_program, first_statement):
    statements = f"""{first_statement}
before_first_query = [run_in_child(is_polars_usable)]
use_polars()
after_first_query = [run_in_child(is_polars_usable), run_in_child(is_polars_usable, method="spawn")]
print(json.dumps([*before_first_query, *after_first_query, is_polars_usable()]))"""
    # In order: a fork before the first query, a fork after it, a spawned child, and the parent.
    assert run_program(statements) == [True, False, True, True]


def test_forked_server_predicts_but_returns_503_for_explain(run_program, tmp_path):
    frame = make_auctions(300)
    model = lw.fit(frame, lw.Plan("price", time=("sold",), model="forest", trees=5))
    model.save(tmp_path / "model.lw")
    frame.write_json(tmp_path / "rows.json")
    predict_response, explain_response = run_program("""
import latewood, latewood.serve.app
application = latewood.serve.app.application(latewood.load("model.lw"))
rows = json.load(open("rows.json"))
use_polars()
def send_requests():
    return [post_json(application, path, {"rows": rows}) for path in ("/predict", "/explain")]
print(json.dumps(run_in_child(send_requests)))""")
    assert predict_response == [200, {"predictions": model.predict(frame).to_dicts()}]
    status, body = explain_response
    assert status == 503
    assert "--preload" in body["remedy"]
