"""Fits probability calibration and conformal prediction intervals to a plan's out-of-sample errors.

The errors come from cross-validated proxy fits, which are small and fast versions of the plan's members. Folds are
ordered latest first.

The intervals are scaled by an *error model*, which predicts a row's absolute error from its features. For a panel of
time series, those include the *state* of the row's series: the features in which its seasonal transformer summarizes
earlier labels.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_52_WEEKS
from latewood.data.dataset import Dataset
from latewood.ensemble.calibration import TemperatureCalibration, estimate_class_priors, fit_calibration
from latewood.ensemble.conformal import ConformalIntervals, HoldoutResiduals, fit_conformal_intervals
from latewood.ensemble.learners.training_set import find_seasonal_transformer
from latewood.features.cache import FeatureCache
from latewood.features.pipeline import FeaturePipeline
from latewood.features.weighting import compute_negligible_mask
from latewood.model_selection.cross_validation import CrossValidationResult
from latewood.preprocessing.calendar import MIN_SPAN_DAYS_BY_PART
from latewood.targets.base import Target
from latewood.training.proxy import ProxyEvaluator

_FOLD_WEIGHT_DECAY = 0.5  # Each fold's weight in the intervals, relative to the next later fold.
_MAX_ERROR_RATIO = 2.0  # An earlier fold's errors are scaled down to at most this multiple of the latest fold's.
_MAX_SHORT_CYCLE_DAYS = 14
_MIN_SEASONAL_SPAN_SECONDS = 1.2 * SECONDS_PER_52_WEEKS  # Training rows that span more can learn annual seasonality.


def fit_backtest_calibration(backtest: CrossValidationResult, plan: Plan) -> TemperatureCalibration:
    """Fit temperature scaling to `backtest`, with class biases if `plan.calibration` is "recent".

    Class biases describe the present, so with them only the latest fold of temporal rows is used.
    """
    fits_class_biases = plan.calibration == "recent"
    if fits_class_biases and backtest.folds[0].dataset.is_temporal:
        backtest = replace(backtest, folds=backtest.folds[:1])
    recent_priors = np.array(estimate_class_priors(backtest.folds[0].y_true, backtest.y_pred.shape[1]))
    sample_weight = backtest.scoring.sample_weight
    return fit_calibration(backtest.y_pred, backtest.y_true, recent_priors, fits_class_biases, sample_weight)


def fit_backtest_intervals(
    proxy_evaluator: ProxyEvaluator,
    fold_limit: int | None,
    cache: FeatureCache,
    pipeline: FeaturePipeline,
    used_feature_indices: tuple[int, ...],
    plan: Plan,
) -> ConformalIntervals:
    """Fit normalized conformal intervals, whose width follows a model of the absolute error.

    Args:
        proxy_evaluator: Supplies the out-of-sample predictions.
        fold_limit: The number of folds to use, or None for all.
        cache: The final model's training rows.
        pipeline: The final model's feature pipeline.
        used_feature_indices: The features that the final model reads, from which the error model's are chosen.
        plan: The resolved plan.

    Raises:
        LatewoodError: If there are too few errors to estimate one of `plan.quantiles`.
    """
    backtest = proxy_evaluator.backtest_plan(plan, fold_limit)
    train_sets = [fold.feature_cache.dataset for fold in proxy_evaluator.folds[:fold_limit]]
    errors, lead_seconds, weights = _compute_fold_errors(backtest, train_sets, cache.target, plan)
    feature_matrix, state_index, cluster_ids = _build_error_features(backtest, train_sets, cache, pipeline, plan)
    raw_predictions = cache.target.transform(backtest.y_pred, plan)
    residuals = HoldoutResiduals(feature_matrix, raw_predictions, errors, lead_seconds, weights, cluster_ids)
    sample_weight = backtest.scoring.sample_weight
    if sample_weight is not None:
        residuals = residuals.select_rows(~compute_negligible_mask(sample_weight))
    allowed_features = _select_error_features(cache, pipeline, used_feature_indices)
    intervals = fit_conformal_intervals(residuals, allowed_features, state_index, cache.executor, plan.seed)
    intervals = intervals.fit_target_range(cache.y_true[~compute_negligible_mask(cache.sample_weight)])
    for quantile in plan.quantiles:
        intervals.check_quantile(quantile)
    return intervals


class _ErrorFeatures(NamedTuple):
    """The inputs of the error model, for the validation rows of all folds.

    Attributes:
        feature_matrix: Shape (row_count, pipeline feature count). Only the preprocessor's features and the state of
            each series are filled in, and the rest is NaN.
        state_index: The index of the first feature of the series' state, if that is filled in.
        cluster_ids: For a panel of series, an id for each pair of series and fold, whose errors are correlated.
    """

    feature_matrix: np.ndarray
    state_index: int | None
    cluster_ids: np.ndarray | None


def _build_error_features(
    backtest: CrossValidationResult,
    train_sets: list[Dataset],
    cache: FeatureCache,
    pipeline: FeaturePipeline,
    plan: Plan,
) -> _ErrorFeatures:
    encoder = cache.build_row_encoder(FeaturePipeline(pipeline.preprocessor))
    preprocessed_folds = [encoder.preprocess_frame(fold.dataset.frame, 1) for fold in backtest.folds]
    base_matrix = np.vstack([encoder.pipeline.transform(*fold).feature_matrix for fold in preprocessed_folds])
    feature_matrix = np.full((len(base_matrix), len(pipeline.features)), np.nan, order="F")
    feature_matrix[:, : len(pipeline.preprocessor.features)] = base_matrix
    seasonal = find_seasonal_transformer(pipeline)
    if not seasonal:
        return _ErrorFeatures(feature_matrix, None, None)

    transformer, first_feature_index = seasonal
    cluster_keys = [
        transformer.compute_key_hashes(rows.feature_matrix)[:, 0] + np.uint64(fold_index)
        for fold_index, (rows, _) in enumerate(preprocessed_folds)
    ]
    cluster_ids = np.unique(np.concatenate(cluster_keys), return_inverse=True)[1]
    if not transformer.key_hasher or plan.log_target:
        return _ErrorFeatures(feature_matrix, None, cluster_ids)

    states = []
    for (rows, as_of), train_set in zip(preprocessed_folds, train_sets, strict=True):
        # The transformer has seen the validation labels, so it is read as of the end of the fold's training rows.
        origin = np.nextafter(train_set.times[-1], np.inf)
        states.append(transformer.transform(rows, np.minimum(as_of, origin))[:, transformer.state_indices])
    state_index = first_feature_index + transformer.state_indices.start
    feature_matrix[:, state_index : state_index + len(transformer.state_indices)] = np.vstack(states)
    return _ErrorFeatures(feature_matrix, state_index, cluster_ids)


def _select_error_features(
    cache: FeatureCache, pipeline: FeaturePipeline, used_feature_indices: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the used features of the preprocessor, without time proxies and long calendar cycles.

    A feature such as the month would only identify the fold, and so narrow the intervals of rows further ahead.
    """
    features = pipeline.preprocessor.features
    is_long_cycle = [
        feature.role == "cycle" and MIN_SPAN_DAYS_BY_PART.get(feature.part, 0) > _MAX_SHORT_CYCLE_DAYS
        for feature in features
    ]
    return tuple(
        index
        for index in used_feature_indices
        if index < len(features) and not cache.time_proxy_mask[index] and not is_long_cycle[index]
    )


class _FoldErrors(NamedTuple):
    """Arrays of shape (row_count,) over the validation rows of all folds."""

    errors: np.ndarray  # On the transformed target's scale.
    lead_seconds: np.ndarray  # Since the fold's last training row.
    weights: np.ndarray


def _compute_fold_errors(
    backtest: CrossValidationResult, train_sets: list[Dataset], target: Target, plan: Plan
) -> _FoldErrors:
    """Return the errors of `backtest`. For temporal rows, earlier folds get less weight and a capped error scale."""
    errors = [target.transform(fold.y_true, plan) - target.transform(fold.y_pred, plan) for fold in backtest.folds]
    lead_seconds = [np.zeros(len(fold_errors)) for fold_errors in errors]
    weights = [np.ones(len(fold_errors)) for fold_errors in errors]
    spans_year = [dataset.has_calendar and np.ptp(dataset.times) > _MIN_SEASONAL_SPAN_SECONDS for dataset in train_sets]
    for index, (fold, train_set) in enumerate(zip(backtest.folds, train_sets, strict=True)):
        if fold.scoring.sample_weight is not None:
            weights[index] = fold.scoring.sample_weight
        if not train_set.is_temporal:
            continue
        lead_seconds[index] = np.maximum(fold.dataset.times - train_set.times[-1], 0)
        weights[index] = weights[index] * _FOLD_WEIGHT_DECAY**index
        # A fit on less than a year of rows makes seasonal errors that the final fit will not.
        max_ratio = 1.0 if spans_year[0] and not spans_year[index] else _MAX_ERROR_RATIO
        max_mean_error = np.average(np.abs(errors[0]), weights=weights[0]) * max_ratio
        mean_error = np.average(np.abs(errors[index]), weights=weights[index])
        if 0 < max_mean_error < mean_error:
            errors[index] *= max_mean_error / mean_error
    return _FoldErrors(np.concatenate(errors), np.concatenate(lead_seconds), np.concatenate(weights))
