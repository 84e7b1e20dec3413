"""Proxy fits, compared with scikit-learn's metrics and with brute-force early stopping.

A proxy fit is a small, fast version of an ensemble member, by which the search compares plans (model configurations). A
backtest cross-validates the proxies on rolling folds, latest first. A booster is fitted in stages of several rounds,
and the predictions after each stage are cached. `Plan.but` returns a modified copy of a plan.
"""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_squared_error

import latewood as lw
from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.executor import Executor
from latewood.ensemble.member_spec import resolve_member_specs
from latewood.model_selection.splitters import build_rolling_folds
from latewood.targets.registry import fit_target
from latewood.training.prepare import resolve_plan
from latewood.training.proxy import ProxyEvaluator


def build_evaluator(model, noise_scale):
    """Return the proxy evaluator, plan and folds for a target that is a step function of `x` plus Gaussian noise."""
    generator = np.random.default_rng(0)
    feature = generator.integers(0, 10, 1500)
    frame = pl.DataFrame(
        {
            "day": np.datetime64("2020-01-01") + np.arange(1500),
            "x": feature,
            "noise": generator.normal(size=1500),
            "y": 10.0 * (feature >= 5) + generator.normal(0, noise_scale, 1500),
        }
    )
    dataset = lw.split(frame, "y", time="day").fold.train
    # Without feature subsampling, every tree can split on `x` first.
    plan = resolve_plan(
        lw.Plan("y", time=("day",), metric="rmse").but(model=model, feature_share=1.0, boosting_share=1.0), dataset
    )
    folds = build_rolling_folds(dataset, plan, 3)
    return ProxyEvaluator(folds, fit_target(dataset, plan), plan, Executor(1)), plan, folds


@pytest.mark.parametrize("model", ["forest", "boosting"])
def test_backtest_recovers_step_function_and_matches_scikit_learn_score(model):
    evaluator, plan, folds = build_evaluator(model, noise_scale=1.0)
    backtest = evaluator.backtest_plan(plan)
    validation = pl.concat([fold.valid.frame for fold in folds])
    assert backtest.score == pytest.approx(np.sqrt(mean_squared_error(validation["y"], backtest.y_pred)))
    # Predicting the mean would give 25, and reproducing the noise would give 1.
    assert mean_squared_error(10.0 * (validation["x"].to_numpy() >= 5), backtest.y_pred) < 0.5


def test_early_stopping_matches_brute_force_over_stages():
    evaluator, plan, folds = build_evaluator("boosting", noise_scale=8.0)  # Enough noise for late stages to overfit.
    backtest = evaluator.backtest_plan(plan)
    (member_spec,) = resolve_member_specs(plan, evaluator.target)
    staged_predictions = [evaluator.get_proxy_fit(member_spec, index).staged_predictions for index in range(len(folds))]
    total_losses = 0.0
    for index, (fold, stages) in enumerate(zip(folds, staged_predictions, strict=True)):
        losses = np.array([mean_squared_error(fold.valid.frame["y"], stage) for stage in stages])
        # Each fold's loss is relative to its best stage, and older folds have less weight.
        total_losses += SEARCH_SETTINGS.fold_weight_decay**index * losses / losses.min()
    best_stage = np.argmin(total_losses)
    assert 0 < best_stage < len(total_losses) - 1
    np.testing.assert_allclose(backtest.y_pred, np.concatenate([stages[best_stage] for stages in staged_predictions]))


def test_cached_backtest_matches_fresh_fit():
    evaluator, plan, _ = build_evaluator("boosting", noise_scale=8.0)
    other_plan = plan.but(boosting_leaves=3)
    evaluator.fit_plans([plan])
    assert evaluator.is_plan_cached(plan)
    assert not evaluator.is_plan_cached(other_plan)
    # Cache only the latest fold, so that the next backtest mixes cached and new fits.
    evaluator.backtest_plan(other_plan, 1)
    fresh_evaluator = build_evaluator("boosting", noise_scale=8.0)[0]
    np.testing.assert_array_equal(
        evaluator.backtest_plan(other_plan).y_pred, fresh_evaluator.backtest_plan(other_plan).y_pred
    )
