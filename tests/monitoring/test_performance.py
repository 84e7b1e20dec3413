"""Tests the error that `monitor` measures on labeled rows."""

import json

import numpy as np
import polars as pl
import pytest

import latewood as lw


def test_score_counts_absent_periods_as_zeros():
    day_indices, items = np.indices((240, 6)).reshape(2, -1)
    days = np.datetime64("2023-01-01") + day_indices.astype("m8[D]")
    sales = pl.DataFrame({"day": days, "item": items, "units": np.random.default_rng(0).poisson(0.8, len(days))})
    # With `absent="zero"`, a day on which an item has no row counts as a row with a target of 0.
    plan = lw.Plan("units", time="day", entity="item", absent="zero", trees=10)
    model = lw.fit(sales.filter(day_indices < 180).filter(pl.col("units") > 0), plan)
    new_rows = sales.filter(day_indices >= 200)
    expected_rmse = np.sqrt(((model.predict(new_rows)["prediction"] - new_rows["units"]) ** 2).mean())
    report = lw.monitor(model, new_rows.filter(pl.col("units") > 0))
    assert report.rows == new_rows.height
    assert report.score == pytest.approx(expected_rmse)


def test_score_and_explanation_use_new_related_rows(run_cli, tmp_path):
    generator = np.random.default_rng(0)
    days = np.datetime64("2022-01-01") + np.arange(700)
    rates = pl.DataFrame({"day": days, "rate": generator.random(700)})
    # The target depends on the previous day's rate, which is in a related table.
    rows = pl.DataFrame({"day": days[1:], "y": 10 * rates["rate"][:-1] + generator.normal(0, 1, 699)})
    plan = lw.Plan("y", time=("day",), trees=10, model="forest")
    # With an empty "key", the related table is joined by time alone.
    model = lw.fit(rows[:500], plan, tables={"rates": {"file": rates[:500], "key": []}})
    predictions = model.predict(rows[500:], tables={"rates": rates})["prediction"]
    expected = np.sqrt(((predictions - rows["y"][500:]) ** 2).mean())
    assert lw.monitor(model, rows[500:], tables={"rates": rates}).score == pytest.approx(expected, rel=1e-4)
    # Without `tables`, the model has only the rates of its training period.
    assert lw.monitor(model, rows[500:]).score > 1.5 * expected

    model.save(tmp_path / "model.lw")
    rows[500:].write_csv(tmp_path / "new.csv")
    rates.write_csv(tmp_path / "rates.csv")
    arguments = (tmp_path / "model.lw", tmp_path / "new.csv", "--join", tmp_path / "rates.csv", "--json")
    assert json.loads(run_cli("monitor", *arguments).stdout)["score"] == pytest.approx(expected, rel=1e-4)
    explained = json.loads(run_cli("explain", *arguments, "--row", "100").stdout)
    assert explained["prediction"] == pytest.approx(predictions[100], rel=1e-4)
