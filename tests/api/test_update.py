"""Tests of `update` on a run, a run directory and a model file.

A run is the result of `train`: a model with its plan (configuration), rows and report. An update's `rows` and
`corrected` count the new and the corrected rows, and `refit=True` also refits the trees. `select_weeks(start, stop)`
returns those weeks of 12 weekly sales series, so 2 weeks are 24 rows.
"""

import json
import shutil

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.output_checks import RUN_FILENAMES
from latewood.runs import directory
from tests.api.helpers import READINGS_PLAN, SALES_PLAN, SERIES_COUNT, compute_mae, predict_with_interval, select_weeks
from tests.datasets import make_churn, make_readings
from tests.paths import FIXTURES_DIRECTORY


@pytest.fixture(scope="module")
def sales_run(tmp_path_factory):
    return lw.train(select_weeks(0, 70), plan=SALES_PLAN, out=tmp_path_factory.mktemp("sales") / "run")


@pytest.fixture
def run_directory(sales_run, tmp_path):
    return shutil.copytree(sales_run.folder, tmp_path / "run")


def read_run_files(run_directory):
    return {name: (run_directory / name).read_bytes() for name in RUN_FILENAMES}


@pytest.mark.parametrize("time_order", [True, False])
@pytest.mark.parametrize("has_duplicate_inputs", [True, False])
def test_update_without_time_column_adds_each_row_once(time_order, has_duplicate_inputs):
    inputs = pl.col("x", "z").round(0) if has_duplicate_inputs else pl.col("x") + pl.col("y") / 1e4
    rows = make_readings(700).drop("t").with_columns(inputs)
    run = lw.train(rows[:500], plan=lw.Plan("y", time_order=time_order, trees=5, means=(("z",),)))
    assert len(run.model.update(rows[500:]).update(rows[500:]).update_buffer.buffered_rows) == 200
    assert [lw.update(run, batch).rows for batch in (rows[500:600], rows[500:600], rows)] == [100, 0, 100]


def test_update_scores_before_learning_and_records_history(run_directory, run_cli, tmp_path):
    new_rows = select_weeks(70, 74)
    new_rows.write_csv(tmp_path / "new.csv")
    errors = lw.load(run_directory).predict(new_rows)["prediction"] - new_rows["sales"]
    record = json.loads(run_cli("update", run_directory, "new.csv", "--json").stdout)
    assert record["rows"] == 48
    assert record["score"] == pytest.approx((errors**2).mean() ** 0.5)

    original_files = read_run_files(run_directory)
    assert "No row is new" in str(lw.update(run_directory, new_rows).record)
    assert read_run_files(run_directory) == original_files

    result = lw.update(run_directory, select_weeks(74, 78), refit=True)
    assert [score.rows for score in result.history] == [48, 48]
    assert ">refitted<" in (run_directory / "report.html").read_text()
    future_rows = select_weeks(80, 84)
    expected = predict_with_interval(lw.fit(select_weeks(0, 78), SALES_PLAN), future_rows)
    assert (predict_with_interval(lw.load(run_directory), future_rows) == expected).all()
    assert lw.backtest(run_directory, windows=1).to_frame()["week"].max().date() == select_weeks(77, 78)["week"][0]


def test_update_corrects_training_label_only_through_run(run_directory):
    corrected_rows = select_weeks(69, 70).with_columns(pl.col("sales") * 3)
    future_rows = select_weeks(72, 74)
    with pytest.raises(lw.LatewoodError, match="fitted on"):
        lw.load(run_directory).update(corrected_rows)
    original_predictions = predict_with_interval(lw.update(run_directory, select_weeks(70, 72)).model, future_rows)
    result = lw.update(run_directory, corrected_rows)
    assert (result.rows, result.corrected) == (0, SERIES_COUNT)
    assert (predict_with_interval(result.model, future_rows) != original_predictions).any()

    # Restoring the original labels restores the predictions.
    assert lw.update(run_directory, select_weeks(69, 72)).corrected == SERIES_COUNT
    assert pl.read_parquet(run_directory / "rows.parquet").height == 72 * SERIES_COUNT
    np.testing.assert_allclose(predict_with_interval(lw.load(run_directory), future_rows), original_predictions)


def test_update_overwrites_model_file(sales_run, tmp_path):
    model_path = tmp_path / "model.lw"
    sales_run.model.save(model_path)
    assert lw.update(model_path, select_weeks(70, 72)).rows == 24
    assert len(lw.load(model_path).update_buffer.buffered_rows) == 24


# An interrupt before the staged files are marked complete loses the update. After that, the next command finishes it.
@pytest.mark.parametrize(("function_name", "retry_row_count"), [("copy_permissions", 24), ("_move_committed_files", 0)])
def test_interrupted_update_leaves_consistent_run(run_directory, monkeypatch, function_name, retry_row_count):
    def raise_interrupt(*arguments):
        if function_name == "copy_permissions" or (run_directory / ".latewood-complete").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(directory, function_name, raise_interrupt)
        lw.update(run_directory, select_weeks(70, 72))
    retry_result = lw.update(run_directory, select_weeks(70, 72))
    assert retry_result.rows == retry_row_count
    assert len(retry_result.history) == 1
    assert len(lw.load(run_directory).update_buffer.buffered_rows) == 24


def test_update_requires_test_evaluation_first():
    run = lw.train(select_weeks(0, 70), plan=SALES_PLAN, test=0.15)
    for update in (run.model.update, lambda rows: lw.update(run, rows)):
        with pytest.raises(lw.LatewoodError, match="has not learned from them"):
            update(select_weeks(70, 72))
    run.test()
    assert lw.update(run, select_weeks(0, 72)).rows == 24


def test_update_of_format_1_run_requires_refit_first(tmp_path):
    run_directory = shutil.copytree(FIXTURES_DIRECTORY / "format-1" / "tested-run", tmp_path / "run")
    rows = make_churn(200, seed=1).with_columns(pl.col("day") + pl.duration(days=700))
    with pytest.raises(lw.LatewoodError, match="format 1") as raised:
        lw.update(run_directory, rows)
    assert "refit=True" in raised.value.remedy
    assert lw.update(run_directory, rows[:100], refit=True).rows == 100
    assert lw.update(run_directory, rows).rows == 100


def test_update_stores_new_related_rows(tmp_path):
    run_directory = tmp_path / "run"
    rows = make_readings(900)
    cutoff = rows["t"][600]
    # The target depends strongly on `heat`, which only the related table has.
    weather = rows.select("t").unique().sort("t")
    weather = weather.with_columns(heat=np.random.default_rng(2).normal(size=weather.height))
    rows = rows.join(weather, on="t").with_columns(pl.col("y") + 4 * pl.col("heat")).drop("heat")
    # The empty `key` joins by time alone, and `known="always"` declares that the values are known in advance.
    tables = {"weather": {"file": weather.filter(pl.col("t") < cutoff), "time": "t", "key": [], "known": "always"}}
    lw.train(rows.filter(pl.col("t") < cutoff), plan=READINGS_PLAN, tables=tables, out=run_directory)

    remaining_rows = rows.filter(pl.col("t") >= cutoff).sort("t")
    new_rows = remaining_rows[:200]
    test_rows = remaining_rows[210:]
    expected_model = lw.load(run_directory).update(new_rows, tables={"weather": weather})
    # The noise has a standard deviation of 1. Without the new rows of `weather`, the RMSE would be about 4.
    assert lw.update(run_directory, new_rows, tables={"weather": weather}).score < 2.5
    assert compute_mae(lw.load(run_directory), test_rows) == compute_mae(expected_model, test_rows) < 2
    assert compute_mae(lw.update(run_directory, new_rows, refit=True).model, test_rows) < 2
