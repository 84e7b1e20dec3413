"""Tests that terminal output, JSON and the HTML report show the same scores, computed from the model's predictions.

A run is the result of `train`: a model with its plan (configuration), rows and report. `but` returns a modified copy of
a plan. `run.test()` scores the model on the held-out test set, and then refits it on all rows. `windows` is the number
of backtest folds.
"""

import json
import re

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.cli.output import print_json
from latewood.explain.permutation_importance import PermutationImportance
from latewood.runs.report.summary import ReportSummary, format_amount, format_error_reduction, format_percent

PLAN = lw.Plan("y", time=("day",), model="forest", trees=8, horizon_days=60.0)


def generate_sales() -> pl.DataFrame:
    """Return 1200 rows of 14 shops. `term` is constant in the first 1000, so it only matters to a refit on all rows."""
    rng = np.random.default_rng(0)
    row_indices = np.arange(1200)
    shop_indices = rng.integers(14, size=1200)
    x = rng.normal(size=1200)
    terms = np.where((row_indices >= 1000) & (rng.random(1200) < 0.5), 60, 36)
    sales = 50 + shop_indices + 5 * x + 10 * (terms == 60) + rng.normal(size=1200)
    days = np.datetime64("2021-01-01") + row_indices // 3
    shops = [f"s{index}" for index in shop_indices]
    return pl.DataFrame({"day": days, "shop": shops, "x": x, "term": terms, "y": sales})


def get_report_text(run: lw.Run) -> str:
    """Return the HTML report without tags and with whitespace collapsed."""
    return " ".join(re.sub(r"<[^>]+>", " ", run.report()).split())


def capture_json(record: object, capsys) -> dict:
    """Return `record` as `--json` prints it, parsed."""
    print_json(record)
    return json.loads(capsys.readouterr().out)


def test_test_set_scores_match_across_outputs(capsys):
    frame = generate_sales()
    run = lw.train(frame, plan=PLAN, test=300, threads=1)
    errors = np.asarray(run.model.predict(frame.tail(300))["prediction"]) - frame["y"].tail(300).to_numpy()
    assert "term number not used" in get_report_text(run)
    result = run.test(threads=1)
    report = get_report_text(run)
    scores = capture_json(result.tested, capsys)["scores"]
    assert scores["mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["bias"] == pytest.approx(errors.sum() / frame["y"].tail(300).sum())
    assert f"Test rmse: {np.sqrt(np.mean(errors**2)):.5g} " in str(result)
    assert f"{scores['bias']:+.1%}" in str(result)
    assert f"Error of {format_amount(scores['mae'])} " in report
    assert f"come to {format_percent(abs(scores['bias']))} " in report
    assert "term number not used" not in report


def test_reported_accuracy_uses_decision_threshold(capsys):
    frame = generate_sales().with_columns(y=(pl.col("y") + 8 * pl.int_range(pl.len()).sin() > 60).cast(pl.Int8))
    run = lw.train(frame, plan=PLAN.but(threshold=0.1), test=300, threads=1)
    expected = np.mean(np.asarray(run.model.predict(frame.tail(300))["prediction"]) == frame["y"].tail(300).to_numpy())
    result = run.test(threads=1)
    assert capture_json(result.tested, capsys)["scores"]["accuracy"] == pytest.approx(expected)
    assert float(re.search(r"accuracy\s+([\d.]+)", str(result))[1]) == pytest.approx(expected, abs=1e-4)
    assert f"{format_percent(expected)} accuracy" in get_report_text(run)


def test_backtest_scores_match_across_outputs(capsys):
    run = lw.train(generate_sales(), plan=PLAN, threads=1)
    result = lw.backtest(run, windows=9, threads=1)
    record = capture_json(result.record, capsys)
    assert f"gives {len(record['windows'])}: a fold needs" in " ".join(str(result).split())
    assert len(record["by_segment"]) == 14
    assert sum(segment["rows"] for segment in record["by_segment"]) == len(result.to_frame())
    for fold in record["windows"]:
        best_baseline = min(fold["baselines"].values())
        printed_baseline = re.search(rf"{fold['name']}\s+\d+\s+[\d.]+\s+([\d.]+)", str(result))[1]
        assert float(printed_baseline) == pytest.approx(best_baseline, rel=1e-3)
        assert f"{fold['name']} {format_error_reduction(1 - fold['score'] / best_baseline)}" in get_report_text(run)


def test_report_error_analysis_covers_all_cross_validation_folds():
    run = lw.train(generate_sales().drop("day"), plan=lw.Plan("y", model="forest", trees=3), threads=1)
    report_metrics = ReportSummary.from_record(run.record).error_analysis.overall_metrics
    assert report_metrics.mean_error == pytest.approx(run.record.validation.scores["mae"])


def test_important_and_unimportant_columns_are_disjoint():
    # The values are the increases of the log loss when a column is shuffled, and 0.3 is the validation log loss.
    importance = PermutationImportance("logloss", {"a": 0.004, "b": 0.0003, "c": 0.0})
    assert list(importance.select_important_columns(0.3)) == ["a"]
    assert importance.build_findings(0.3, ())[0].columns == ("b", "c")


def test_training_error_with_linear_base_margin_is_not_inflated_by_earliest_rows():
    frame = generate_sales().head(1000)
    features = {"linear": (("x", "shop"),)}
    # Under `linear_start`, the trees correct the prediction of a linear model, which is their base margin.
    run = lw.train(frame, plan=PLAN.but(features=features, linear_start=True), threads=1)
    errors = np.asarray(run.model.predict(frame)["prediction"]) - frame["y"].to_numpy()
    validation = run.record.validation
    assert np.sqrt(np.mean(errors**2)) < 1.2 * validation.score
    assert validation.training < validation.out_of_bag
