"""The conformal quantiles and prediction intervals that a fitted model outputs.

A `Plan` is a model's configuration, and `but` returns a modified copy. `make_readings` has dates `t` and the target `y`
= 10 + 2x + z + standard normal noise.
"""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_pinball_loss

import latewood as lw
from tests.datasets import make_churn, make_readings, make_weekly_sales

PLAN = lw.Plan("y", time=("t",), trees=20, leaf=15, quantiles=(0.9, 0.1, 0.5))
QUANTILE_COLUMNS = ["q_0.1", "q_0.5", "q_0.9"]


def make_skewed_rows(row_count):
    """Return rows with exponential noise, which is 4 times as large where z is positive."""
    noise = pl.Series(np.random.default_rng(1).exponential(size=row_count))
    noise_scale = pl.when(pl.col("z") > 0).then(4).otherwise(1)
    return make_readings(row_count).with_columns(y=10 + pl.col("x") + noise * noise_scale)


def test_quantiles_are_calibrated_skewed_and_ordered():
    rows = make_skewed_rows(6000)
    model = lw.fit(rows[:4500], PLAN)
    test_rows = rows[4500:]
    outputs = model.predict(test_rows, interval=[0.9, 0.5])
    assert outputs.columns == ["prediction", "lower_0.5", "upper_0.5", "lower_0.9", "upper_0.9", *QUANTILE_COLUMNS]
    assert (np.diff(outputs.select("lower_0.9", "q_0.1", "lower_0.5", "upper_0.5", "q_0.9", "upper_0.9")) >= 0).all()
    fractions_below = [(test_rows["y"] <= outputs[name]).mean() for name in QUANTILE_COLUMNS]
    assert fractions_below == pytest.approx([0.1, 0.5, 0.9], abs=0.06)
    low, median, high = outputs[QUANTILE_COLUMNS]
    # For exponential noise, the true ratio of these distances is 2.7.
    assert (high - median).mean() > 1.8 * (median - low).mean()
    assert model.predict(test_rows.row(0, named=True), interval=[0.9, 0.5]) == outputs.row(0, named=True)


def test_test_evaluation_reports_pinball_loss_of_quantiles():
    rows = make_skewed_rows(1000)
    # The run holds the model and a test set of about the newest 20% of the rows, which is its last set summary.
    run = lw.train(rows, plan=PLAN, test=0.2)
    test_rows = rows[-run.record.set_summaries[-1].rows :]
    expected = mean_pinball_loss(test_rows["y"], run.model.predict(test_rows)["q_0.9"], alpha=0.9)
    assert run.test().tested.quantiles[-1].pinball == pytest.approx(expected)
    assert "pinball loss" in run.report()


def test_fit_rejects_quantiles_for_classification():
    with pytest.raises(lw.LatewoodError, match="for numbers"):
        lw.fit(make_churn(200), lw.Plan("outcome", time=("day",), quantiles=(0.5,)))


def test_predict_rejects_non_numeric_coverage():
    with pytest.raises(lw.LatewoodError, match="of rows to cover"):
        lw.fit(make_skewed_rows(200), PLAN).predict(make_skewed_rows(5), interval=[0.5, "wide"])


def test_fit_rejects_extreme_quantile_and_suggests_valid_one():
    rows = make_skewed_rows(200)
    with pytest.raises(lw.LatewoodError, match="too few") as error_info:
        lw.fit(rows, PLAN.but(quantiles=[0.0001]))
    # The remedy is the part of the error that suggests a fix. It names the smallest quantile that the rows support.
    min_quantile = float(error_info.value.remedy.split("=")[1].split()[0])
    assert f"q_{min_quantile}" in lw.fit(rows, PLAN.but(quantiles=[min_quantile])).predict(make_skewed_rows(5))


def test_interval_width_grows_with_lead_time_under_drift():
    # The lead time is the time since the last training row. `elapsed=False` removes the elapsed-time feature.
    rows = make_readings(3000).with_columns(pl.col("y") + np.linspace(0, 25, 3000))  # A trend that the plan ignores.
    model = lw.fit(rows, lw.Plan("y", time=("t",), trees=10, elapsed=False, half_life_days=20))
    future_rows = pl.concat(rows[-1:].with_columns(pl.col("t") + pl.duration(days=days)) for days in (1, 30, 150, 600))
    outputs = model.predict(future_rows, interval=0.9)
    assert (np.diff(outputs["upper"] - outputs["lower"]) > 0).all()


def test_interval_is_nonnegative_despite_rare_refunds():
    rows = make_readings(2000)
    is_refund = pl.int_range(2000) % 400 == 0
    sales = rows.with_columns(y=pl.when(is_refund).then(-0.1).otherwise((pl.col("y") - 10).exp()))
    assert lw.fit(sales, PLAN.but(quantiles=[])).predict(rows, interval=0.95)["lower"].min() >= 0


def test_interval_of_proportion_stays_between_zero_and_one():
    rows = make_readings(2000)
    proportions = rows.with_columns(y=1 / (1 + (10 - pl.col("y")).exp()))
    outputs = lw.fit(proportions, PLAN.but(quantiles=[])).predict(rows, interval=0.99)
    assert outputs["lower"].min() >= 0
    assert outputs["upper"].max() <= 1


def test_interval_is_not_widened_by_fold_without_previous_season():
    # There are 20 series with a 52-week pattern, so 2,200 rows are 110 weeks. With `history="baseline"` the trees
    # correct a forecast from lags, which is poor in a calibration fold that has less than a year of history.
    rows = make_weekly_sales(4, 5, 130)
    plan = lw.Plan(
        "sales", time=("week",), entity=("store", "department"), history="baseline", log_target=True, trees=10
    )
    test_rows = rows[2200:]
    outputs = lw.fit(rows[:2200], plan).predict(test_rows, interval=0.9)
    required_half_width = np.quantile(np.abs(np.log(test_rows["sales"] / outputs["prediction"])), 0.9)
    assert np.log(outputs["upper"] / outputs["lower"]).mean() / 2 < 2 * required_half_width
