"""Tests that `monitor`, `update`, `compare` and `predict` are consistent with the run that `train` saved.

A run is a model with its plan (configuration), rows and report. `test=0` holds out no test set, so the run can be
updated at once. `compare(...).difference` is the difference between the scores of the run and of the given predictions.
"""

import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import latewood as lw

FAST_OPTIONS = {"trees": 8, "most_rounds": 30, "boosting_rate": 0.25, "threads": 1}
PREDICT_COMMAND = [sys.executable, "-m", "latewood", "predict"]


def make_sales(row_count: int = 500) -> pl.DataFrame:
    """Return sales with a sequential id, whose `price` is proportional to `area` with 20% noise."""
    rng = np.random.default_rng(0)
    area = rng.uniform(30, 120, row_count)
    day_offsets = np.sort(rng.integers(0, 300, row_count))
    return pl.DataFrame(
        {
            "sale_id": 70_000 + np.arange(row_count),
            "sold": [date(2022, 1, 1) + timedelta(days=int(offset)) for offset in day_offsets],
            "area": area,
            "price": area * rng.lognormal(0, 0.2, row_count),
        }
    )


def insert_sentinels(rows: pl.DataFrame, sentinel: float) -> pl.DataFrame:
    """Return `rows` with every tenth `price` replaced by `sentinel`."""
    is_sentinel = pl.int_range(pl.len()) % 10 == 3
    return rows.with_columns(price=pl.when(is_sentinel).then(sentinel).otherwise("price"))


@pytest.mark.parametrize(("metric", "sentinel"), [("rmse", -999.0), ("rmse", 99999.0), ("rmsle", -999.0)])
def test_monitor_and_update_omit_sentinel_targets(metric: str, sentinel: float, tmp_path: Path) -> None:
    sales = make_sales()
    run = lw.train(sales[:400], "price", time="sold", metric=metric, test=0, out=tmp_path / "run", **FAST_OPTIONS)
    new_rows = insert_sentinels(sales[420:], sentinel)
    expected = lw.monitor(run.model, new_rows.filter(pl.col("price") != sentinel)).score
    result = lw.monitor(run.model, new_rows)
    assert result.score == pytest.approx(expected)
    assert not result.retrain
    assert lw.update(run, new_rows).rows == 72  # 80 rows, of which 8 have a sentinel value.


def test_update_under_rmsle_rejects_negative_target_and_accepts_null(tmp_path: Path) -> None:
    sales = make_sales()
    run = lw.train(sales[:400], "price", time="sold", metric="rmsle", test=0, out=tmp_path / "run", **FAST_OPTIONS)
    new_rows = insert_sentinels(sales[420:], -5.0)  # Unlike -999, this is not recognized as a sentinel.
    with pytest.raises(lw.LatewoodError, match="leave them empty"):
        lw.update(run, new_rows)
    assert lw.update(run, new_rows.with_columns(pl.col("price").replace(-5.0, None))).rows == 72


def test_update_matches_rows_by_id_column_with_most_distinct_values(tmp_path: Path) -> None:
    machine_ids = np.random.default_rng(1).permutation(500) + 9000
    machine_ids[0] = machine_ids[300]  # So `sale_id` has one more distinct value than `machine_id`.
    sales = make_sales().with_columns(machine_id=machine_ids)
    run = lw.train(sales, "price", time="sold", test=0, out=tmp_path / "run", **FAST_OPTIONS)
    result = lw.update(run, sales[450:451].with_columns(machine_id=1234))
    assert (result.rows, result.corrected) == (0, 1)  # No row was added, and one was replaced.


def test_compare_scores_the_saved_model_of_a_budgeted_run(tmp_path: Path) -> None:
    sales = make_sales()
    run = lw.train(sales, "price", time="sold", model="boosting", budget="0.2s", threads=1, out=tmp_path / "run")
    result = lw.compare(run, run.model.predict(sales, id="sale_id"), id="sale_id")
    assert result.difference == pytest.approx(0, abs=1e-9)


def test_predict_appends_to_redirected_standard_output(tmp_path: Path) -> None:
    sales = make_sales()
    lw.train(sales, "price", time="sold", test=0, out=tmp_path / "run", **FAST_OPTIONS)
    sales[:3].write_csv(tmp_path / "rows.csv")
    log_path = tmp_path / "log.csv"
    log_path.write_text("earlier\n")
    command = [*PREDICT_COMMAND, tmp_path / "run", tmp_path / "rows.csv", "--out", "/dev/stdout"]
    with log_path.open("a") as stream:
        subprocess.run(command, stdout=stream, check=True)
    assert log_path.read_text().splitlines()[:2] == ["earlier", "prediction"]


def test_predict_refuses_to_overwrite_related_file_after_training_from_plan(tmp_path: Path) -> None:
    sales = make_sales().with_columns(town_id=pl.col("sale_id") % 7)
    sales.write_csv(tmp_path / "sales.csv")
    towns = pl.DataFrame({"town_id": range(7), "distance": np.linspace(1.5, 20, 7)})
    towns_path = tmp_path / "towns.csv"
    towns.write_csv(towns_path)
    run_directory = tmp_path / "run"
    run = lw.train(sales, "price", time="sold", join=towns_path, out=run_directory, **FAST_OPTIONS)
    comparison = lw.compare(run_directory, run.model.predict(sales, id="sale_id"), id="sale_id")
    assert comparison.difference == pytest.approx(0, abs=1e-9)
    lw.train(sales, plan=run_directory / "plan.json", out=run_directory, threads=1)
    command = [*PREDICT_COMMAND, run_directory, tmp_path / "sales.csv", "--out", towns_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "towns.csv" in process.stderr
    assert pl.read_csv(towns_path).equals(towns)
