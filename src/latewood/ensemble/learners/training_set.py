"""Builds the training set of one ensemble member: its features, targets and row weights.

Trees extrapolate badly, so they are fitted to the residuals of a *base margin*: a linear forecast and a trend, which
are fitted here. A predictor that is itself a forecast is fitted to the targets. The trend and the bias correction of a
log target are estimated from the out-of-bag errors of a small *auxiliary* random forest.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_YEAR
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.ensemble.learners.base_margin import BaseMargin, LinearBaseMargin, fit_lag_margin, fit_seasonal_margin
from latewood.ensemble.learners.series_scaling import ScalingMode, SeriesScaling, fit_series_scaling
from latewood.ensemble.learners.trend import AuxiliaryPredictor, PiecewiseLinearTrend, fit_trend
from latewood.ensemble.predictors.registry import Predictor
from latewood.features.cache import CacheKey, FeatureCache
from latewood.features.pipeline import FeaturePipeline, ModelInputs, TransformerSpecs
from latewood.features.seasonal import SeasonalTransformer
from latewood.features.weighting import compute_negligible_mask
from latewood.targets.objectives import has_quantile_metric
from latewood.targets.regression import RegressionTarget
from latewood.trees.bagging.auxiliary_forest import fit_auxiliary_forest
from latewood.trees.ranks import Cuts, RankedMatrix, rank_features

# By `history` setting: the ridge penalty that shrinks a seasonal base margin toward the series' prior forecast.
_RIDGE_PENALTIES = {"level": 1.0, "ratio": 20.0, "season": 20.0}
SEASONAL_HISTORY_MODES = (*_RIDGE_PENALTIES, "naive")
_MAX_AUXILIARY_ROW_COUNT = 20_000
_AUXILIARY_TREE_COUNT = 12
_MAX_CACHE_ENTRIES = 12  # Per kind of fitted value: about one for each member of an ensemble.
_MIN_WEIGHTED_ROW_COUNT = 20  # A training window, or the exclusion of the first year, leaves at least this many rows.
_MIN_RECENCY_WEIGHT = 1e-3  # An older row gets weight 0, so that learners skip it.
_MIN_SEASONAL_DAYS = 700  # Over a shorter span, calendar features are confounded with a trend.

_TREND_KEY = CacheKey[PiecewiseLinearTrend]("trend")
_LOG_BIAS_KEY = CacheKey[float]("log bias")
_AUXILIARY_RANKS_KEY = CacheKey[tuple[RankedMatrix, Cuts]]("auxiliary ranks")
_AUXILIARY_PREDICTIONS_KEY = CacheKey[np.ndarray]("auxiliary predictions")


@dataclass(frozen=True)
class TrainingSet:
    """The input of a learner.

    Attributes:
        cache: The training rows, and values that members share.
        cache_key: Training sets of one `cache` that have the same key have the same feature matrix.
        pipeline: The fitted feature transformers.
        inputs: The training rows' features.
        base_margin: The member's base margin.
        targets: What the predictor must learn, of shape (row_count,): class indices, residuals or transformed targets.
        sample_weight: The rows' weights, or None if they are equal.
        allowed_feature_indices: The features that the learner may use.
        warm_start_predictor: The member's predictor from earlier shards, which a sequential learner continues from.
    """

    cache: FeatureCache
    cache_key: tuple[TransformerSpecs, bool]
    pipeline: FeaturePipeline
    inputs: ModelInputs
    base_margin: BaseMargin
    targets: np.ndarray
    sample_weight: np.ndarray | None
    allowed_feature_indices: tuple[int, ...]
    warm_start_predictor: Predictor | None = None


class SeasonalFeatures(NamedTuple):
    """A pipeline's seasonal transformer, and the index of its first feature in the feature matrix."""

    transformer: SeasonalTransformer
    first_feature_index: int


def build_training_set(
    cache: FeatureCache, transformer_specs: TransformerSpecs, plan: Plan, base_margin: BaseMargin | None = None
) -> TrainingSet:
    """Build the training set of a predictor that learns the residuals of a base margin.

    Args:
        cache: The training rows and their features.
        transformer_specs: The feature transformers to fit.
        plan: The plan of one member.
        base_margin: A base margin that was fitted on other rows. By default, one is fitted on these.
    """
    pipeline, inputs = cache.get_pipeline_and_inputs(transformer_specs, plan)
    matrix_key = _get_matrix_key(transformer_specs, plan)
    targets = cache.target.transform(cache.y_true, plan)
    sample_weight = _compute_recency_weights(cache, plan)

    if base_margin:
        linear_margin = base_margin.linear_margin
    else:
        linear_margin = _fit_linear_margin(pipeline, inputs, targets, cache.sample_weight, plan)
    if linear_margin:
        targets, margin_weights = _remove_linear_margin(targets, linear_margin, pipeline, inputs, plan)
        sample_weight = margin_weights if sample_weight is None else sample_weight * margin_weights

    if base_margin:
        scaling = base_margin.series_scaling
    else:
        is_series_forecast = _is_series_forecast(linear_margin, pipeline)
        scaling = _fit_scaling(cache, pipeline, inputs, plan, starts_from_series_forecast=is_series_forecast)
    trend_weights = cache.sample_weight
    if scaling:
        targets, scaling_weights = scaling.transform_targets(targets, inputs.feature_matrix)
        trend_weights = trend_weights * scaling_weights
        if (scaling_weights < 1).any():
            sample_weight = scaling_weights if sample_weight is None else sample_weight * scaling_weights

    linear_margin_key = (linear_margin.feature_indices, plan.history) if linear_margin else None
    margin_key = (matrix_key, linear_margin_key, plan.log_target, plan.trend, plan.trend_by, plan.seed)
    trend = base_margin.trend if base_margin else None
    if not base_margin and plan.trend != "none" and cache.dataset.is_temporal:
        trend = cache.get_or_compute(
            _TREND_KEY,
            margin_key,
            lambda: _fit_trend(cache, targets, trend_weights, plan),
            max_entries=_MAX_CACHE_ENTRIES,
        )
    if trend:
        targets = targets - trend.predict(inputs.timestamps, inputs.feature_matrix)

    intercept = base_margin.intercept if base_margin else 0.0
    if not base_margin and plan.log_target and plan.metric != "rmsle" and not has_quantile_metric(plan):
        intercept = cache.get_or_compute(
            _LOG_BIAS_KEY, margin_key, lambda: _estimate_log_bias(cache, targets, plan), max_entries=_MAX_CACHE_ENTRIES
        )
    base_margin = BaseMargin(trend, linear_margin, intercept, scaling)
    allowed_indices = get_allowed_feature_indices(cache, pipeline, plan)
    return TrainingSet(cache, matrix_key, pipeline, inputs, base_margin, targets, sample_weight, allowed_indices)


def build_forecaster_training_set(
    cache: FeatureCache, transformer_specs: TransformerSpecs, plan: Plan, base_margin: BaseMargin | None = None
) -> TrainingSet:
    """Build the training set of a predictor that forecasts each series itself. Its base margin only scales series.

    Args:
        cache: The training rows and their features.
        transformer_specs: The feature transformers to fit.
        plan: The plan of one member.
        base_margin: A base margin that was fitted on other rows. By default, one is fitted on these.
    """
    pipeline, inputs = cache.get_pipeline_and_inputs(transformer_specs, plan)
    if base_margin is None:
        scaling = _fit_scaling(cache, pipeline, inputs, plan, starts_from_series_forecast=True)
        base_margin = BaseMargin(series_scaling=scaling)
    return TrainingSet(
        cache=cache,
        cache_key=_get_matrix_key(transformer_specs, plan),
        pipeline=pipeline,
        inputs=inputs,
        base_margin=base_margin,
        targets=cache.target.transform(cache.y_true, plan),
        sample_weight=_compute_recency_weights(cache, plan),
        allowed_feature_indices=get_allowed_feature_indices(cache, pipeline, plan),
    )


def _get_matrix_key(transformer_specs: TransformerSpecs, plan: Plan) -> tuple[TransformerSpecs, bool]:
    """Return the cache key of the feature matrix. Only transformers read the target, and so depend on `log_target`."""
    return transformer_specs, plan.log_target and bool(transformer_specs)


def _is_series_forecast(linear_margin: LinearBaseMargin | None, pipeline: FeaturePipeline) -> bool:
    return linear_margin is not None and pipeline.features[linear_margin.feature_indices[0]].role == "history"


def _fit_scaling(
    cache: FeatureCache, pipeline: FeaturePipeline, inputs: ModelInputs, plan: Plan, starts_from_series_forecast: bool
) -> SeriesScaling | None:
    seasonal = find_seasonal_transformer(pipeline)
    if not isinstance(cache.target, RegressionTarget) or not seasonal:
        return None
    has_log_link = plan.model != "forest" and cache.target.get_objective(plan).link == "log"
    mode: ScalingMode = "fallback"
    if starts_from_series_forecast:
        mode = "none" if plan.log_target or has_log_link else "unit"  # On a log scale, corrections are relative.
    return fit_series_scaling(
        seasonal.transformer,
        seasonal.first_feature_index,
        inputs.feature_matrix,
        cache.target.transform(cache.y_true, plan),
        cache.sample_weight,
        mode=mode,
        has_log_link=has_log_link,
        quantile=plan.loss_quantile if has_quantile_metric(plan) else None,
    )


def find_seasonal_transformer(pipeline: FeaturePipeline) -> SeasonalFeatures | None:
    """Return the seasonal transformer of `pipeline` and the index of its first feature, or None if it has none."""
    for transformer, feature_slice in pipeline.feature_slices:
        if isinstance(transformer, SeasonalTransformer):
            return SeasonalFeatures(transformer, feature_slice.start)
    return None


def _remove_linear_margin(
    targets: np.ndarray, linear_margin: LinearBaseMargin, pipeline: FeaturePipeline, inputs: ModelInputs, plan: Plan
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of `linear_margin`, and a weight for each row."""
    margins = linear_margin.predict(inputs.feature_matrix)
    if plan.history == "ratio":  # Poisson loss on a ratio, weighted by its divisor, is Poisson loss with an offset.
        weights = np.exp(margins)
        residuals = np.maximum(targets, 0) / weights
    else:
        weights = np.ones(len(targets))
        residuals = targets - margins
    margin_transformer = next(
        transformer
        for transformer, feature_slice in pipeline.feature_slices
        if feature_slice.start <= linear_margin.feature_indices[0] < feature_slice.stop
    )
    # The first rows have no earlier labels, unlike any row that will be predicted.
    first_timestamp = inputs.timestamps[0]
    cold_start_end = margin_transformer.warmup_end_timestamp
    if cold_start_end is None:
        cold_start_end = first_timestamp
    has_earlier_labels = inputs.as_of > cold_start_end
    if 2 * has_earlier_labels.sum() > len(has_earlier_labels):
        weights = weights * has_earlier_labels
    # In the first year the margin lacks the season. Trees that learned it there would add it to later margins again.
    is_after_first_year = inputs.timestamps >= first_timestamp + SECONDS_PER_MEAN_YEAR
    if linear_margin.seasonal_feature_index and is_after_first_year.sum() >= _MIN_WEIGHTED_ROW_COUNT:
        weights = weights * is_after_first_year
    return residuals, weights


def get_allowed_feature_indices(cache: FeatureCache, pipeline: FeaturePipeline, plan: Plan) -> tuple[int, ...]:
    """Return the indices of the features that `plan` lets a learner use.

    Args:
        cache: Supplies the features that are proxies for time. Without `plan.elapsed` they are excluded, unless no
            others remain.
        pipeline: The fitted feature transformers, whose features the indices refer to.
        plan: The plan of one member.

    Raises:
        LatewoodError: If the plan drops every feature.
    """
    excluded_roles = {"key"}
    if not plan.derived:
        excluded_roles |= {"derived", "history"}
    if plan.history == "none":
        excluded_roles.add("history")
    dropped_columns = set(plan.drop)
    dropped_features = set(plan.drop_features)
    allowed_indices = [
        index
        for index, feature in enumerate(pipeline.features)
        if feature.role not in excluded_roles
        and feature.name not in dropped_features
        and dropped_columns.isdisjoint(feature.source_columns)
    ]
    time_proxy_indices = set() if plan.elapsed else set(np.flatnonzero(cache.time_proxy_mask).tolist())
    if not allowed_indices and not plan.derived:  # A table of only free text has only derived features.
        return get_allowed_feature_indices(cache, pipeline, plan.but(derived=True))
    if not allowed_indices:
        raise LatewoodError(
            "the plan leaves no feature to learn from.", f"Name fewer columns in {format_argument('drop')}."
        )
    return tuple([index for index in allowed_indices if index not in time_proxy_indices] or allowed_indices)


def _fit_linear_margin(
    pipeline: FeaturePipeline, inputs: ModelInputs, targets: np.ndarray, sample_weight: np.ndarray, plan: Plan
) -> LinearBaseMargin | None:
    """Fit the linear margin of the first transformer that supplies one under `plan`."""
    feature_matrix = inputs.feature_matrix
    for transformer, feature_slice in pipeline.feature_slices:
        method = transformer.select_base_margin(plan)
        first_index = feature_slice.start
        if method == "first feature":
            return LinearBaseMargin((first_index,), np.ones((2, 1)), 0.0)
        if method == "lags":
            lag_indices = tuple(range(first_index, feature_slice.stop - 1))
            return fit_lag_margin(feature_matrix, lag_indices, targets, sample_weight)
        if method == "seasonal":
            assert isinstance(transformer, SeasonalTransformer)  # This method reads its windows and deviations.
            penalty = _RIDGE_PENALTIES[plan.history]
            margin = fit_seasonal_margin(feature_matrix, transformer, first_index, targets, sample_weight, penalty)
            if plan.history != "ratio":
                return margin
            log_default = math.log(max(margin.default_margin, 1e-9))
            return msgspec.structs.replace(margin, formula="log series", default_margin=log_default)
    return None


def _compute_recency_weights(cache: FeatureCache, plan: Plan) -> np.ndarray | None:
    """Return weights that halve every `half_life_days` and are 0 beyond `window_days`, or None if neither is set."""
    if not cache.dataset.is_temporal or not (plan.window_days or plan.half_life_days):
        return None
    timestamps = cache.sample_dataset.times
    age_days = (timestamps[-1] - timestamps) / SECONDS_PER_DAY
    min_window_days = age_days[-min(_MIN_WEIGHTED_ROW_COUNT, len(age_days))]
    window_days = max(plan.window_days or math.inf, min_window_days)
    weights = 0.5 ** (age_days / (plan.half_life_days or math.inf))
    return np.where((age_days <= window_days) & (weights > _MIN_RECENCY_WEIGHT), weights, 0.0)


def _fit_trend(cache: FeatureCache, targets: np.ndarray, sample_weight: np.ndarray, plan: Plan) -> PiecewiseLinearTrend:
    row_indices, fit_predict = build_auxiliary_predictor(cache, plan.seed, exclude_time_features=plan.trend != "offset")
    return fit_trend(
        targets[row_indices],
        sample_weight[row_indices],
        cache.sample_dataset.times[row_indices],
        cache.preprocessed_sample.feature_matrix[row_indices],
        cache.preprocessor.feature_index_by_name.get(plan.trend_by or ""),
        fit_predict,
        plan,
    )


def _estimate_log_bias(cache: FeatureCache, targets: np.ndarray, plan: Plan) -> float:
    """Estimate the intercept that corrects retransformation bias.

    The exponential of a predicted log is a geometric mean, which is too low. With this intercept, an auxiliary
    forest's out-of-bag predictions have the same total as the actual values.
    """
    row_indices, fit_predict = build_auxiliary_predictor(cache, plan.seed, exclude_time_features=False)
    log_targets = cache.target.transform(cache.y_true, plan)[row_indices]
    residuals = targets[row_indices] - fit_predict(targets[row_indices], len(row_indices))
    weights = cache.sample_weight[row_indices]
    actual_total = (weights * np.exp(log_targets)).sum()
    predicted_total = (weights * np.exp(log_targets - residuals)).sum()
    return float(np.log(actual_total / predicted_total))


def build_auxiliary_predictor(
    cache: FeatureCache, seed: int, exclude_time_features: bool
) -> tuple[np.ndarray, AuxiliaryPredictor]:
    """Prepare a small random forest on the preprocessed features of evenly spaced rows.

    Args:
        cache: The training rows.
        seed: Seeds the forest.
        exclude_time_features: Whether to hide the features that reveal a row's time, so that a trend stays in the
            residuals.

    Returns:
        The indices of those rows in `cache.sample_dataset`, and a function that fits the forest to targets for them.
    """
    weighted_indices = np.flatnonzero(~compute_negligible_mask(cache.sample_weight))
    row_count = min(len(weighted_indices), _MAX_AUXILIARY_ROW_COUNT)
    row_indices = weighted_indices[np.unique(np.linspace(0, len(weighted_indices) - 1, row_count).astype(int))]
    matrix = cache.preprocessed_sample.feature_matrix[row_indices]
    ranks = cache.get_or_compute(_AUXILIARY_RANKS_KEY, (), lambda: rank_features(matrix, cache.executor.thread_count))
    feature_indices = _select_auxiliary_features(cache, exclude_time_features)

    def fit_predict(targets: np.ndarray, train_row_count: int) -> np.ndarray:
        row_weights = cache.sample_weight[row_indices]
        if not feature_indices:
            return np.full(len(targets), np.average(targets[:train_row_count], weights=row_weights[:train_row_count]))
        is_uniform = train_row_count == len(targets) and cache.sample_weight_or_none is None
        weights = None if is_uniform else (np.arange(len(targets)) < train_row_count) * row_weights

        def fit_forest() -> np.ndarray:
            _, predictions = fit_auxiliary_forest(
                matrix,
                targets,
                0,
                cache.executor,
                seed,
                feature_indices,
                weights,
                ranks,
                tree_count=_AUXILIARY_TREE_COUNT,
            )
            return predictions[:, 0]

        # Different kinds of trend fit the same targets in their first passes.
        key = (seed, exclude_time_features, train_row_count, targets.tobytes())
        return cache.get_or_compute(_AUXILIARY_PREDICTIONS_KEY, key, fit_forest, max_entries=_MAX_CACHE_ENTRIES)

    return row_indices, fit_predict


def _select_auxiliary_features(cache: FeatureCache, exclude_time_features: bool) -> tuple[int, ...]:
    preprocessor = cache.preprocessor
    has_short_span = cache.dataset.duration_days < _MIN_SEASONAL_DAYS
    feature_indices = []
    for index, (feature, is_time_proxy) in enumerate(zip(preprocessor.features, cache.time_proxy_mask, strict=True)):
        is_confounded_calendar = has_short_span and feature.source_columns == preprocessor.time_columns
        reveals_time = is_time_proxy or is_confounded_calendar or feature.part in ("age", "days before")
        if feature.role != "key" and not (exclude_time_features and reveals_time):
            feature_indices.append(index)
    return tuple(feature_indices)


def check_history_and_trend_columns(cache: FeatureCache, plan: Plan) -> None:
    """Check that the rows of `cache` have the columns that `history` and `trend_by` in `plan` need.

    This applies to a final fit only, since a cross-validation fold may lack them.

    Raises:
        LatewoodError: If the series features, the entity or the time is absent, or a column yields no feature.
    """
    has_series_features = bool(plan.features.get("series"))
    if plan.history in SEASONAL_HISTORY_MODES and not has_series_features:
        raise LatewoodError(
            f'history "{plan.history}" needs "series" in "features".', 'Add it, or set "history" to "none".'
        )
    can_identify_series = bool(plan.entity) or (has_series_features and plan.history != "baseline")
    if plan.history != "none" and not (can_identify_series and cache.dataset.is_temporal):
        raise LatewoodError(
            "lag features need dated rows and an entity.", 'Name an "entity" in the plan, or set "history" to "none".'
        )
    required_columns = list(plan.entity) if plan.history != "none" else []
    if plan.trend_by:
        required_columns.append(plan.trend_by)
    unusable_columns = [name for name in required_columns if name not in cache.preprocessor.feature_index_by_name]
    if unusable_columns:
        raise LatewoodError(
            f"{format_quoted_names(unusable_columns)} is dropped, empty, constant or different in every row.",
            "Name a column whose values recur.",
        )
