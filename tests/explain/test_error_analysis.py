"""Tests of confusion counts by threshold, and of the search for slices with high error.

A slice is the rows that meet a condition on a column. `make_readings` has dates `t` and the target `y` = 10 + 2x + z +
standard normal noise. The `fold` of `lw.split` has training rows, later validation rows, and a `plan` (a model's
configuration), of which `but` returns a modified copy. The last argument of `predict_holdout` is the thread count.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.explain.error_analysis import compute_counts_by_threshold, compute_error_analysis
from latewood.training.holdout_scoring import predict_holdout
from tests.datasets import make_readings


def test_counts_by_threshold_match_direct_counts():
    generator = np.random.default_rng(0)
    probabilities = generator.beta(1, 9, 500).round(2)  # Rounding creates ties.
    y_true = (generator.random(500) < probabilities) * 1.0
    model_threshold = 0.123
    all_counts = compute_counts_by_threshold(y_true, probabilities, model_threshold, np.ones(len(y_true)))
    assert model_threshold in [counts.threshold for counts in all_counts]
    for counts in all_counts:
        positive_mask = probabilities >= counts.threshold
        assert counts.true_positives == y_true[positive_mask].sum()
        assert counts.false_positives == (1 - y_true[positive_mask]).sum()
        assert counts.false_negatives == y_true[~positive_mask].sum()


def test_worst_slices_report_noisy_slice_once():
    # Only shop "c" has extra noise. "manager" duplicates "shop", so it defines the same slice.
    frame = make_readings(2000).with_columns(shop=pl.Series(["a", "b", "c", "d"] * 500))
    frame = frame.with_columns(manager="of " + pl.col("shop"))
    noise = pl.Series(np.random.default_rng(1).normal(0, 3, 2000))
    frame = frame.with_columns(pl.col("y") + 30 + noise * (pl.col("shop") == "c"))
    fold = lw.split(frame, "y", time="t").fold
    model = lw.fit(fold.train, fold.plan.but(trees=10, leaf=20, feature_share=1.0))
    predictions = predict_holdout(model, fold.valid, 1)

    (worst_slice,) = compute_error_analysis(model, [predictions], ["x", "z", "shop", "manager"]).worst_slices
    absolute_errors = np.abs(predictions.y_true - predictions.y_pred)[(fold.valid.frame["shop"] == "c").to_numpy()]
    assert worst_slice.name == "shop = c"
    assert worst_slice.row_count == len(absolute_errors)
    assert worst_slice.mean_error == pytest.approx(absolute_errors.mean())


def test_worst_slices_allow_for_scale_despite_few_negative_targets():
    # Large shops have ten times the sales, and so ten times the error. One row in 400 is a negative refund.
    frame = make_readings(4000).with_columns(shop=pl.Series(["small", "large"] * 2000))
    sales = pl.col("y") * pl.when(pl.col("shop") == "large").then(100).otherwise(10)
    frame = frame.with_columns(y=pl.when(pl.int_range(4000) % 400 == 0).then(-5).otherwise(sales))
    fold = lw.split(frame, "y", time="t").fold
    model = lw.fit(fold.train, fold.plan.but(trees=10, leaf=10, feature_share=1.0))
    assert fold.valid.frame["y"].min() < 0
    assert compute_error_analysis(model, [predict_holdout(model, fold.valid, 1)], ["shop"]).worst_slices == []
