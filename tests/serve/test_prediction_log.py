"""Tests that the prediction log reads back as the rows that were predicted.

`server` is a client of a `latewood serve` subprocess, which serves the file `model_path`: a forest that predicts
"price" from the date "sold", the categories "model", "size" and "state", and the numbers "hours" and "power". `rows` is
300 such rows, as dicts. The server logs to `log_path`. `lw.monitor` compares rows with a model's training data, to
detect drift. The predictions of `fit_area_model` depend on the hour of "sold", so a misparsed time changes them.
"""

import json

import pytest

import latewood as lw
from latewood.serve.app import application
from tests.datasets import make_auctions
from tests.serve.helpers import call_application, fit_area_model


def test_log_has_accepted_rows_and_is_readable_by_monitor(server, rows, model_path, log_path):
    log_path.unlink()  # Simulates log rotation.
    predictions = server.fetch_json("/predict", {"rows": rows[:1]})["predictions"]
    predictions += server.fetch_json("/predict", {"rows": rows[1:]})["predictions"]
    server.send_request("/predict", {"rows": [rows[0] | {"power": "lots"}]})  # Rejected, so not logged.

    logged_predictions = [json.loads(line)["latewood: prediction"] for line in log_path.read_text().splitlines()]
    assert logged_predictions == [prediction["prediction"] for prediction in predictions]
    assert lw.monitor(model_path, log_path) == lw.monitor(model_path, make_auctions(300).drop("price"))
    assert log_path.stat().st_mode & 0o077 == 0  # No permissions for the group or others.


@pytest.mark.parametrize("name", ["log.csv", "absent/log.jsonl"])
def test_log_with_wrong_suffix_or_missing_directory_raises(model_path, tmp_path, name):
    with pytest.raises(lw.LatewoodError, match="log"):
        application(lw.load(model_path), tmp_path / name)


@pytest.mark.parametrize("time_zone", [None, "Asia/Tokyo"])
@pytest.mark.parametrize("id_columns", [[], ["id"]])
def test_log_normalizes_mixed_date_and_number_formats(time_zone, id_columns, tmp_path):
    model = fit_area_model(time_zone)
    log_path = tmp_path / "log.jsonl"
    app = application(model, log_path)
    # The first two are epoch seconds and epoch milliseconds.
    times = [1690000000, 1690000000000, "2023-07-22T04:26:40", "2023-07-22T04:26:40+02:00", "25/07/2023", "07/25/2023"]
    areas = [50.5, "50,5", "1,050.5", "70", None, "60.5"]
    expected = []
    for time, area in zip(times, areas, strict=True):
        body = {"rows": [{"id": 1, "sold": time, "area": area}], "id": id_columns}
        status, response = call_application(app, "/predict", body)
        assert status == 200, response
        expected.append(response["predictions"][0]["prediction"])
    assert model.predict(log_path)["prediction"].to_list() == pytest.approx(expected)
    assert lw.monitor(model, log_path).rows == len(times)
