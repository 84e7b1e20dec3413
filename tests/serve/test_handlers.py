"""Tests of the validation of /predict and /explain requests, and of their responses.

`server` is a client of a `latewood serve` subprocess, which serves the file `model_path`: a forest that predicts
"price" from the date "sold", the categories "model", "size" and "state", and the numbers "hours" and "power". `rows` is
300 such rows, as dicts. In a request, "interval" is the coverage of a prediction interval, and "id" names columns to
copy to the response.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.serve.helpers import start_server

OMITTED = ...  # Marks a key to remove from a row.


@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_predict_matches_batch_prediction(server, rows, model_path, row_count):
    expected = lw.load(model_path).predict(rows, interval=0.9).to_dicts()[:row_count]
    assert server.fetch_json("/predict", {"rows": rows[:row_count], "interval": 0.9}) == {"predictions": expected}


def test_explain_contributions_sum_to_total(server, rows):
    explanation = server.fetch_json("/explain", {"rows": rows[:1], "shap": True})["explanations"][0]
    contribution_sum = sum(contribution["amount"] for contribution in explanation["contributions"])
    assert explanation["base"] + contribution_sum == pytest.approx(explanation["total"])


@pytest.mark.parametrize(
    ("column", "value"),
    [("power", "lots"), ("power", [1]), ("sold", "someday"), ("sold", 1e300), ("hours", OMITTED), ("power", 10**400)],
    ids=lambda value: str(value)[:10],
)
def test_invalid_row_returns_422_naming_the_column(server, rows, column, value):
    invalid_row = rows[0] | {column: value}
    if value is OMITTED:
        del invalid_row[column]
    for path in ("/predict", "/explain"):
        status, response = server.send_request(path, {"rows": [rows[1], invalid_row]})
        assert status == 422
        assert f'"{column}"' in response["error"]


@pytest.mark.parametrize(
    "body",
    ["{", '{"row": []}', '{"rows": [1]}', b'{"rows": [{"\xff": 1}]}', '{"rows": [{"a": ' + "[" * 100_000],
    ids=["truncated", "unknown_key", "row_not_object", "invalid_utf8", "deep_nesting"],
)
def test_invalid_body_returns_422(server, body):
    status, _ = server.send_request("/predict", body)
    assert status == 422


def test_too_many_id_columns_returns_413(server, rows):
    # The limit, `MAX_ID_COLUMNS`, is 1,000.
    status, _ = server.send_request("/predict", {"rows": rows[:1], "id": list(map(str, range(1001)))})
    assert status == 413


def test_predict_returns_ids_and_matches_names_case_insensitively(server, rows):
    expected = server.fetch_json("/predict", {"rows": rows[:3]})["predictions"]
    renamed_rows = [
        {name.upper(): value for name, value in row.items()} | {"Ref": index} for index, row in enumerate(rows[:3])
    ]
    predictions = server.fetch_json("/predict", {"rows": renamed_rows, "id": "ref"})["predictions"]
    assert predictions == [{"Ref": index, **prediction} for index, prediction in enumerate(expected)]

    # Every row must have the id key, but its value may be null.
    status, response = server.send_request("/predict", {"rows": [renamed_rows[0], rows[1]], "id": "ref"})
    assert status == 422
    assert 'row 1 lacks "Ref"' in response["error"]
    status, _ = server.send_request("/predict", {"rows": [renamed_rows[0], rows[1] | {"Ref": None}], "id": "ref"})
    assert status == 200


def test_response_counts_unseen_categories(server, rows):
    request_rows = [rows[0] | {"model": "brand new"}, rows[1] | {"model": None}, rows[2]]
    for path, repeat_count in (("/predict", 1), ("/predict", 50), ("/explain", 1)):
        assert server.fetch_json(path, {"rows": request_rows * repeat_count})["unseen"] == {"model": repeat_count}


def test_response_counts_rows_past_end_of_related_table(tmp_path):
    # The related table ends in October 2020.
    prices = pl.DataFrame({"day": np.datetime64("2020-01-01") + np.arange(300), "oil": np.sin(np.arange(300.0) ** 2)})
    sales = prices.select("day", y=pl.col("oil") + np.cos(np.arange(300.0)) / 2).with_columns(x=np.arange(300) % 3)
    # Joined by date alone, including the price of the same day. `keep` below forces the joined column into the model.
    tables = {"oil": {"file": prices, "time": "day", "key": [], "known": "same_time"}}
    lw.fit(sales, lw.Plan("y", time=("day",), trees=3, keep=("oil: oil",)), tables=tables).save(tmp_path / "model.lw")
    covered_row = {"day": "2020-06-01", "x": 1}
    stale_row = {"day": "2021-06-01", "x": 1}
    with start_server(tmp_path / "model.lw") as server:
        assert "stale" not in server.fetch_json("/predict", {"rows": [covered_row]})
        for path, repeat_count in (("/predict", 1), ("/predict", 150), ("/explain", 2)):
            response = server.fetch_json(path, {"rows": [covered_row, stale_row] * repeat_count})
            assert response["stale"] == {"oil": repeat_count}


def test_unused_keys_add_little_cpu_time(server, rows):
    def measure_request(request_rows):
        start_seconds = server.process.cpu_times().user
        response = server.fetch_json("/predict", {"rows": request_rows})
        return response, server.process.cpu_times().user - start_seconds

    expected, reference_seconds = measure_request(rows * 20)
    # A distinct extra key in each row would make a frame of 6,000 columns.
    response, cpu_seconds = measure_request([row | {f"tag {index}": 1} for index, row in enumerate(rows * 20)])
    assert response == expected
    assert cpu_seconds < 3 * reference_seconds + 0.3
