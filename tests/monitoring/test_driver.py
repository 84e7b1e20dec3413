"""Tests when the monitoring report recommends retraining.

`lw.monitor` checks new rows for drift and, if they have labels, compares their error with the score that was recorded
with the model. The report's `unchecked` lists the checks that the rows did not allow.
"""

import msgspec
import polars as pl
import pytest

import latewood as lw
from latewood.core.config.plan import RecordedScore
from tests.datasets import make_auctions, make_readings


def test_monitor_recommends_retraining_on_grown_error_or_drift():
    frame = make_auctions(4000)
    split = lw.split(frame[:3400], "price", time="sold", metric="rmsle")
    # `final_test` records the test score, and refits on all 3,400 rows. `but` returns a copy with other settings.
    model = lw.final_test(split, split.fold.plan.but(trees=30, feature_share=0.9)).model
    new_rows = frame[3400:]
    baseline_report = lw.monitor(model, new_rows)
    assert baseline_report.retrain is False
    assert baseline_report.findings == ()
    assert len(baseline_report.periods) > 3
    assert baseline_report.days_past == (new_rows["sold"].max() - frame["sold"][3399]).days
    inflated_report = lw.monitor(model, new_rows.with_columns(pl.col("price") * 1.5))
    assert inflated_report.retrain
    # 1 + `bias` is the sum of the predictions over the sum of the prices.
    assert 1 + inflated_report.periods[-1].bias == pytest.approx((1 + baseline_report.periods[-1].bias) / 1.5)
    # A shift of 2 standard deviations, a column that is now missing, and rows far past the forecast horizon.
    for expression, code in (
        (pl.col("power") + 40, "drift"),
        (pl.lit(None).alias("hours"), "new-blanks"),
        (pl.col("sold").dt.offset_by("3y"), "past-horizon"),
    ):
        report = lw.monitor(model, new_rows.drop("price").with_columns(expression))
        assert report.retrain
        assert code in [finding.code for finding in report.findings]


def test_monitor_gives_no_verdict_if_error_is_unchecked():
    frame = make_readings(2000)
    unscored_model = lw.fit(frame[:1700], lw.Plan("y", time=("t",), trees=10))
    # `fit` records no score. The noise has a standard deviation of 1, so 1.3 is a plausible RMSE.
    model = msgspec.structs.replace(unscored_model, recorded_score=RecordedScore("rmse", 1.3, "test"))
    new_rows = frame[1700:]
    assert "No need to retrain" in repr(lw.monitor(model, new_rows))
    partly_labeled = new_rows.with_columns(y=pl.when(pl.int_range(300) < 200).then("y"))
    # No recorded score, no labels, too few rows, and no labels in the latest rows.
    for monitored_model, rows in (
        (unscored_model, new_rows),
        (model, new_rows.drop("y")),
        (model, new_rows[:5]),
        (model, partly_labeled),
    ):
        report = lw.monitor(monitored_model, rows)
        assert report.unchecked
        assert not report.retrain
        assert "No need" not in repr(report)
