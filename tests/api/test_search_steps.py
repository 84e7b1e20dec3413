"""Tests of the functions that run one step of the search, such as `validate` and `drift`.

The search chooses a plan, which is a model's configuration. `make_fold` returns a training set and a later validation
set. The price in `make_auctions` depends on `model`, `size`, `hours`, `power` and `state`, and `running_id` adds
`sale id`, which increases with time. The score "bias" is the sum of the signed errors over the sum of the target.
"""

import numpy as np
import polars as pl

import latewood as lw
from tests.datasets import make_auctions
from tests.search.helpers import make_fold


def make_skewed_auctions(row_count, log_noise_std):
    """Return auctions with lognormal noise, under which the mean price is well above the median."""
    noise = np.random.default_rng(1).lognormal(0, log_noise_std, row_count)
    return make_auctions(row_count).with_columns(pl.col("price") * noise)


def test_validate_log_target_is_unbiased_under_rmse():
    fold = make_fold(make_skewed_auctions(30_000, 0.9), valid=0.3, log_target=True, trees=30)
    assert lw.validate(fold, metric="rmsle").scores["bias"] < -0.2
    assert abs(lw.validate(fold, metric="rmse").scores["bias"]) < 0.07


def test_validate_boosting_fits_median_under_mae():
    fold = make_fold(make_skewed_auctions(4000, 1), model="boosting")
    assert lw.validate(fold, metric="mae").score < 0.95 * lw.validate(fold, metric="rmse").scores["mae"]


def test_single_steps_find_planted_signals():
    fold = make_fold(make_auctions(4000, inflation=0.3, running_id=True, noise_columns=12), metric="rmsle", trees=20)
    assert set(list(lw.importance(fold).error_increases)[:5]) == {"model", "size", "hours", "power", "state"}
    assert [drifting.column for drifting in lw.drift(fold).drifting_columns] == ["sale id"]
    assert any(name.startswith("noise") for name in lw.drop_features(fold, trend="line").plan.drop_features)
    # `check_scheme` measures how closely each splitting strategy reproduces the validation errors of 5 reference
    # models. Under inflation, a random split is too optimistic.
    comparison = lw.check_scheme(fold)
    error_gaps = {strategy.name: strategy.relative_error_gap for strategy in comparison.strategies}
    assert len(comparison.model_names) == 5
    assert error_gaps["last period"] < error_gaps["random rows"]
    assert "<svg" in comparison._repr_html_()
