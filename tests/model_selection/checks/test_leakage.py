"""Tests that columns that reveal the target raise an error, and that strong legitimate predictors do not."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.model_selection.checks.helpers import (
    INDEX,
    NOISE,
    ORDERS,
    PRICE,
    TARGET,
    check_leakage,
)

CHURN_ROW_COUNT = 1500
CHURN_PLAN = lw.Plan("churned", trees=2)


def build_churn_table(positive_rate, recall, exception_count, marked="moved", unmarked=None):
    """Return rows whose "reason" is `marked` for `recall` of the positives and `exception_count` negatives."""
    rng = np.random.default_rng(0)
    is_positive = rng.random(CHURN_ROW_COUNT) < positive_rate
    is_marked = is_positive & (rng.random(CHURN_ROW_COUNT) < recall)
    is_marked[np.flatnonzero(~is_positive)[:exception_count]] = True
    reasons = [marked if is_set else unmarked for is_set in is_marked]
    return pl.DataFrame({"age": rng.normal(size=CHURN_ROW_COUNT), "reason": reasons, "churned": is_positive})


@pytest.mark.parametrize("copy", [0.2 * TARGET, -TARGET.log(), pl.when(INDEX == 7).then(1e6).otherwise(TARGET)])
def test_check_leakage_raises_on_monotonic_function_of_target(copy):
    frame = ORDERS.with_columns(y=PRICE).with_columns(price=copy)
    with pytest.raises(lw.LatewoodError, match='drop="price"'):
        check_leakage(frame)
    assert check_leakage(frame, keep=("price",)) == []


def test_check_leakage_raises_on_partial_copy():
    with pytest.raises(lw.LatewoodError, match="on some rows"):
        check_leakage(ORDERS.with_columns(y=PRICE, price=pl.when(INDEX % 5 == 0).then(PRICE)))


def test_check_leakage_warns_on_strong_predictor():
    frame = ORDERS.with_columns(y=PRICE.log() + 0.1 * NOISE).drop("noise")
    assert [(finding.code, finding.columns) for finding in check_leakage(frame)] == [("target-leak", ("price",))]


def test_check_leakage_distinguishes_copy_from_shared_trend():
    frame = ORDERS.with_columns(y=100 + INDEX + 40 * NOISE).drop("noise")
    with pytest.raises(lw.LatewoodError, match='"tax" all but determines'):
        check_leakage(frame.with_columns(tax=(0.2 * TARGET).round(2)))
    assert check_leakage(frame.with_columns(previous=TARGET.shift(), level=INDEX + 10 * PRICE)) == []


def test_check_leakage_accepts_series_id():
    """The shop nearly determines the target, but is known before any outcome."""
    frame = ORDERS.with_columns(
        day=pl.col("day").gather(INDEX // 20), shop=pl.format("s{}", INDEX % 20), y=100 * (INDEX % 20) + NOISE
    )
    assert check_leakage(frame.drop("noise")) == []


@pytest.mark.parametrize(("marked", "unmarked"), [("moved", None), (None, "renewed"), (9.5, 0.0), ("moved", "none")])
@pytest.mark.parametrize(("positive_rate", "exception_count"), [(0.2, 5), (0.2, 20), (0.03, 5), (0.5, 10)])
def test_fit_raises_on_class_marker_with_exceptions(positive_rate, exception_count, marked, unmarked):
    with pytest.raises(lw.LatewoodError, match='drop="reason"'):
        lw.fit(build_churn_table(positive_rate, 0.97, exception_count, marked, unmarked), CHURN_PLAN, threads=1)


def test_fit_raises_on_marker_of_half_of_positives():
    with pytest.raises(lw.LatewoodError, match='drop="reason"'):
        lw.fit(build_churn_table(0.2, 0.55, 5), CHURN_PLAN, threads=1)


@pytest.mark.parametrize(("recall", "exception_count"), [(0.3, 1), (0.7, 60), (0.95, 100)])
def test_fit_accepts_risk_factor_with_low_recall_or_precision(recall, exception_count):
    assert lw.fit(build_churn_table(0.2, recall, exception_count), CHURN_PLAN, threads=1).plan.inputs == (
        "age",
        "reason",
    )


def test_fit_warns_on_inexact_marker_word_and_raises_on_exact():
    rng = np.random.default_rng(1)
    words = ["red", "blue", "green", "game", "book", "film", "lamp", "desk"]
    titles = pl.Series([" ".join(rng.choice(words, 5)) for _ in range(CHURN_ROW_COUNT)])
    title = (titles + pl.col("reason").fill_null("")).alias("reason")
    with pytest.warns(UserWarning, match="reason: has canceled"):
        lw.fit(build_churn_table(0.2, 1.0, 10, " canceled").with_columns(title), CHURN_PLAN, threads=1)
    with pytest.raises(lw.LatewoodError, match='drop="reason"'):
        lw.fit(build_churn_table(0.2, 1.0, 0, " canceled").with_columns(title), CHURN_PLAN, threads=1)
