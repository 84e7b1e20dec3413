"""Inference of a target's limits, and their effect on predictions and intervals.

The limits are (lower, upper), with None for no limit. A limit is an extreme value that recurs throughout, or else 0 if
negatives are rare, and 1 for a proportion. A value that a trend is about to cross is not a limit. In a `Plan`, the
configuration of a model, `trend="line"` fits a linear time trend, which extrapolates.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.ensemble.target_range import infer_target_range

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = np.arange(800)
NOISE = np.random.default_rng(0).normal(size=800)
DAYS = np.datetime64("2020-01-01") + STEPS


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        pytest.param(np.exp(NOISE), (0, None), id="positive"),
        pytest.param(np.where(STEPS == 799, -5, np.exp(NOISE)), (0, None), id="one refund"),
        pytest.param(NOISE, (None, None), id="signed"),
        pytest.param((50 + 30 * NOISE).clip(10, 90), (10, 90), id="censored"),
        pytest.param(1 / (1 + np.exp(NOISE)), (0, 1), id="proportion"),
        pytest.param(0.2 + STEPS / 1100, (0, None), id="index rising toward 1"),
        pytest.param((1 + STEPS % 3) * 10 * 1.1 ** (STEPS // 200), (0, None), id="rising list prices"),
        pytest.param(79.8 - 0.1 * STEPS + NOISE, (None, None), id="just crossed zero"),
        pytest.param(80.5 - 0.1 * STEPS, (None, None), id="about to cross zero"),
        pytest.param(np.minimum(50 + NOISE, 794.5 - STEPS), (None, None), id="sudden fall through zero"),
        pytest.param(801.0 - STEPS, (0, None), id="falling count"),
        pytest.param(np.maximum(75 - 0.1 * STEPS + NOISE, 0), (0, None), id="fell to zero and stayed"),
        pytest.param(100 * 0.99**STEPS, (0, None), id="exponential decay"),
    ],
)
def test_infer_target_range(targets, expected):
    assert infer_target_range(targets) == expected


def test_interval_follows_trend_through_zero():
    rows = pl.DataFrame({"day": DAYS, "balance": 75 - 0.1 * STEPS + NOISE})
    model = lw.fit(rows[:750], lw.Plan("balance", time=("day",), trees=10, trend="line", horizon_days=50), threads=1)
    outputs = model.predict(rows[750:], interval=0.9)
    assert rows["balance"][750:].is_between(outputs["lower"], outputs["upper"]).mean() > 0.5
    assert outputs["upper"][-1] < 0


def test_interval_contains_prediction_beyond_upper_limit():
    rows = pl.DataFrame({"day": DAYS, "load": np.minimum(70 + STEPS / 40 + 15 * NOISE, 100)})
    model = lw.fit(rows, lw.Plan("load", time=("day",), trees=10, trend="line", quantiles=(0.1, 0.9)), threads=1)
    outputs = model.predict(rows.with_columns(pl.col("day") + pl.duration(days=3000)), interval=0.9)
    assert outputs["prediction"].max() > 100
    assert (np.diff(outputs.select("lower", "prediction", "upper")) >= 0).all()
    assert (np.diff(outputs.select("lower", "q_0.1", "q_0.9", "upper")) >= 0).all()


def test_predict_does_not_floor_rare_predictable_negatives():
    is_refund = STEPS % 110 == 100  # Under 1% of the rows, which alone would suggest a floor of 0.
    rows = pl.DataFrame({"day": DAYS, "refund": is_refund, "amount": np.where(is_refund, -40, 20 + NOISE)})
    # `keep` stops the checks of the fit from excluding "refund", which nearly determines the target.
    plan = lw.Plan("amount", time=("day",), trees=10, leaf=1, feature_share=1.0, keep=("refund",))
    assert lw.fit(rows, plan, threads=1).predict(rows.filter("refund"))["prediction"].max() < -20
