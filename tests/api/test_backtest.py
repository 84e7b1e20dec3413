"""Tests of `backtest`, rolling-origin cross-validation of a run's plan.

A run is the result of `train`: a model with its plan (configuration), rows and report. `windows` is the number of
folds. In the predictions, `window` is the fold's number, from 1, and `lead` is how many days ahead a row was predicted.
"""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error

import latewood as lw
from tests.datasets import make_churn, make_weekly_sales

SERIES_COUNT = 12
SALES = make_weekly_sales(3, 4, 160)  # 3 stores with 4 departments each, for 160 weeks.
PLAN = lw.Plan("sales", time=("week",), entity=("store", "department"), history="baseline", trees=5)
BACKTEST_HEADING = "How stable"


def train_run(frame):
    return lw.train(frame, plan=PLAN, test="8w", horizon="9w")


def test_backtest_folds_span_horizon_and_include_seasonal_fold():
    run = train_run(SALES)
    result = lw.backtest(run, windows=3)
    predictions = result.to_frame()
    weeks = SALES["week"].unique().sort()
    fold_starts = predictions.group_by("window", maintain_order=True).first()["week"]
    # The last two folds end where the test set starts, at week 152. The first starts 52 weeks before that.
    assert [weeks.index_of(start.date()) for start in fold_starts] == [100, 134, 143]
    assert predictions.height == 3 * 9 * SERIES_COUNT
    assert (predictions["lead"].min(), predictions["lead"].max()) == (7, 63)
    assert result.score == pytest.approx(root_mean_squared_error(predictions["actual"], predictions["prediction"]))
    assert result.coverage == predictions["actual"].is_between(predictions["lower"], predictions["upper"]).mean()
    assert sum(slice_score.rows for slice_score in result.by_lead) == predictions.height
    assert BACKTEST_HEADING in run.report()
    run.test()  # From now on, a backtest includes the test set.
    assert lw.backtest(run, windows=1).to_frame()["week"].max().date() == weeks[-1]


def test_backtest_predictions_ignore_labels_from_fold_start_on():
    # Double the target from the start of the second fold, so that only the third trains on changed rows.
    factor = pl.when(pl.int_range(SALES.height) >= 134 * SERIES_COUNT).then(2).otherwise(1)
    original = lw.backtest(train_run(SALES), windows=3).to_frame()
    changed = lw.backtest(train_run(SALES.with_columns(pl.col("sales") * factor)), windows=3).to_frame()
    is_unchanged = (original["prediction"] == changed["prediction"]) & (original["upper"] == changed["upper"])
    assert is_unchanged.to_list() == (original["window"] < 3).to_list()


def test_backtest_multiclass_score_matches_log_loss():
    run = lw.train(make_churn(800, classes=3), plan=lw.Plan("outcome", time=("day",), trees=30, leaf=10))
    result = lw.backtest(run, windows=2)
    predictions = result.to_frame()
    assert result.score == pytest.approx(log_loss(predictions["actual"], predictions.select("^p_.*$").to_numpy()))
    assert result.score < min(result.baselines.values())


def test_backtest_command_writes_predictions_and_report(run_cli, trained_run_directory, tmp_path):
    shutil.copytree(trained_run_directory, tmp_path / "run")
    record = json.loads(run_cli("backtest", "run", "--windows", 2, "--out", "all.csv", "--json").stdout)
    assert {"score", "windows", "by_lead", "baselines"} <= set(record)
    assert len(record["windows"]) == 2
    predictions = pl.read_csv(tmp_path / "all.csv")
    log_errors = predictions["actual"].log1p() - predictions["prediction"].log1p()
    assert record["score"] == pytest.approx(np.sqrt((log_errors**2).mean()))  # The run's metric is RMSLE.
    assert lw.test(tmp_path / "run").looks == 1  # The backtest did not count as a test evaluation.
    assert BACKTEST_HEADING in (tmp_path / "run" / "report.html").read_text()
