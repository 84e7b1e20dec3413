"""Tests of the server's HTTP transport, error responses and model reloading.

`server` is a client of a `latewood serve` subprocess, which serves the file `model_path`: a forest that predicts
"price" from the date "sold", the categories "model", "size" and "state", and the numbers "hours" and "power". `rows` is
300 such rows, as dicts. `call_application` calls an ASGI app in this process, and `fit_area_model` has the inputs
"sold" and "area". A `Plan` is a model's configuration.
"""

import errno
import http.client
import socket
import statistics
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import polars as pl

import latewood as lw
from latewood.serve.app import MAX_BODY_BYTES, application
from tests.datasets import make_auctions
from tests.serve.helpers import call_application, fit_area_model, start_server


def test_health_reports_ok(server):
    assert server.fetch_json("/health")["status"] == "ok"


def test_oversized_body_returns_413(server):
    status, _ = server.send_request("/predict", " " * (MAX_BODY_BYTES + 2**20))
    assert status == 413


def test_error_remedies_name_only_request_options():
    """A remedy is an error's advice on how to fix it. It must be advice that an HTTP client can follow."""
    app = application(fit_area_model())
    # The date is ambiguous between day first and month first.
    status, response = call_application(app, "/predict", {"rows": [{"sold": "01/02/2023", "area": 50}]})
    assert status == 422
    assert "ISO 8601" in response["remedy"]
    # `interval` is the coverage of a prediction interval, so 90 is out of range.
    body = {"rows": [{"sold": "2023-02-01", "area": 50}], "interval": 90}
    status, response = call_application(app, "/predict", body)
    assert status == 422
    assert "interval=" not in str(response)  # That is the syntax of a Python keyword argument.


def test_responses_do_not_wait_for_delayed_ack(server):
    connection = http.client.HTTPConnection(*server.address)
    latencies = []
    for _ in range(30):
        start_time = time.perf_counter()
        server.send_request("/health", connection=connection)
        latencies.append(time.perf_counter() - start_time)
    assert statistics.median(latencies) < 0.03  # A delayed ACK takes 0.04 seconds.


def test_client_disconnect_during_upload_logs_nothing(server):
    previous_stderr = server.stderr_path.read_text()
    with socket.create_connection(server.address) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 500\r\n\r\n{")
        server.send_request("/health")
    time.sleep(0.2)
    status, _ = server.send_request("/health")
    assert status == 200
    assert server.stderr_path.read_text() == previous_stderr


def test_reload_switches_model_without_failing_requests(tmp_path, rows):
    frame = make_auctions(700)
    path = tmp_path / "model.lw"
    old_model = lw.fit(frame[:500], lw.Plan("price", time=("sold",), trees=5, quantiles=(0.9,)))
    old_model.save(path)
    body = {"rows": rows[-1:], "interval": [0.5, 0.8]}
    with start_server(path) as server, ThreadPoolExecutor(3) as pool:
        initial_response = server.fetch_json("/predict", body)
        pending_responses = pool.map(lambda _: server.fetch_json("/predict", body), range(150))
        # This learns the newer rows and overwrites the served file while requests are in progress.
        new_model = lw.update(path, frame[500:]).model
        concurrent_responses = list(pending_responses)
        response_after_update = server.fetch_json("/predict", body)
        path.write_bytes(b"half a copy")
        response_after_corruption = server.fetch_json("/predict", body)

    expected_old = {"predictions": [old_model.predict(rows[-1], interval=[0.5, 0.8])]}
    expected_new = {"predictions": [new_model.predict(rows[-1], interval=[0.5, 0.8])]}
    assert expected_old != expected_new
    assert initial_response == expected_old
    assert all(response in (expected_old, expected_new) for response in concurrent_responses)
    assert response_after_update == expected_new
    assert response_after_corruption == expected_new
    assert "q_0.9" in expected_new["predictions"][0]


def test_reload_retries_after_permission_error_and_warns_once(tmp_path, monkeypatch, capsys):
    def save_model(target):
        frame = pl.DataFrame({"x": range(40), target: range(40)})
        # "x" equals the target, so `keep` exempts it from the leakage check.
        lw.fit(frame, lw.Plan(target, keep=("x",), model="forest", trees=2), threads=1).save(tmp_path / "model.lw")

    def deny_permission(*arguments):
        raise PermissionError(errno.EACCES, "Permission denied")

    def get_served_target():
        _, health = call_application(app, "/health")
        return health["target"]

    save_model("old")
    app = application(tmp_path / "model.lw")
    save_model("new")
    with monkeypatch.context() as patch:  # File modes would not restrict the root user.
        patch.setattr(zipfile, "ZipFile", deny_permission)
        assert [get_served_target(), get_served_target()] == ["old", "old"]
    assert get_served_target() == "new"
    assert capsys.readouterr().err.count("Permission denied") == 1
