"""Search stages that try ways to model time: a trend, a base margin from lags, and emphasis on recent rows.

A base margin is an initial prediction, whose residuals the trees fit. A trend is a base margin that depends on time,
which lets the model extrapolate where trees cannot. The trend called a price index is piecewise linear in time.

Each stage tries changes to the plan (model configuration) in a `SearchState`. The plan's `history` says how earlier
targets are used: as "features", or as a base margin by entity ("baseline") or with seasonality ("season").
"""

from dataclasses import replace

import numpy as np

from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.group_stats import compute_between_sum_of_squares, subtract_group_means
from latewood.data.dataset import Dataset
from latewood.ensemble.learners.training_set import build_auxiliary_predictor
from latewood.ensemble.learners.trend import MAX_SEGMENT_COUNT
from latewood.features.cache import FeatureCache
from latewood.search.state import CandidatePlan, SearchDecision, SearchState, SearchTrial
from latewood.targets.regression import RegressionTarget

_TREND_DESCRIPTIONS = {
    "index": "price index, held constant",
    "index+slope": "price index, with its recent slope",
    "line": "straight line",
    "offset": "constant offset",
}
_PERIOD_COUNT = 10
_MIN_VARIANCE_RATIO = 3.0  # The variance between period means, over that expected by chance, for a trend to be tried.
_MAX_SEGMENT_TIME_CORRELATION = 0.3
_RECENT_ROW_FRACTIONS = (0.25, 0.1, 0.04)  # The half-lives to try, as the fractions of the rows that they span.


def try_trend(search: SearchState) -> None:
    """Try a trend in `search`, overall and then by segment, where the residuals vary by period.

    The residuals are the out-of-bag errors of a forest without time features. A segment is a category of one column.
    """
    cache = search.feature_cache
    if not isinstance(cache.target, RegressionTarget) or not cache.dataset.is_temporal:
        return
    row_subset, predict_oob = build_auxiliary_predictor(cache, search.plan.seed, exclude_time_features=True)
    y = cache.target.transform(cache.y_true, search.plan)[row_subset]
    residuals = y - predict_oob(y, len(y))
    period_ids = assign_time_blocks(cache.sample_dataset.times[row_subset], _PERIOD_COUNT)
    if _compute_variance_ratio(residuals, period_ids) > _MIN_VARIANCE_RATIO:
        candidates = [
            CandidatePlan(description, search.plan.but(trend=trend))
            for trend, description in _TREND_DESCRIPTIONS.items()
        ]
        search.try_candidates("trend", candidates)

    segment_column = _find_segment_column(cache, row_subset, residuals, period_ids)
    if segment_column is not None:
        current_trend = "index" if search.plan.trend == "none" else search.plan.trend
        candidates = [
            CandidatePlan(
                f"{_TREND_DESCRIPTIONS[trend]}, by {segment_column}",
                search.plan.but(trend=trend, trend_by=segment_column),
            )
            for trend in dict.fromkeys([current_trend, "line"])
        ]
        search.try_candidates("trend by segment", candidates)


def _find_segment_column(
    cache: FeatureCache, row_subset: slice | np.ndarray, residuals: np.ndarray, period_ids: np.ndarray
) -> str | None:
    """Return the low-cardinality column that interacts most with the period in `residuals`, if any does enough."""
    residuals = subtract_group_means(period_ids, residuals)
    preprocessor = cache.preprocessor
    variance_ratios = {}
    for encoder, feature_index in zip(preprocessor.column_encoders, preprocessor.feature_offsets, strict=False):
        is_discrete = encoder.labels or encoder.is_integer
        if is_discrete and abs(cache.time_correlations[feature_index]) < _MAX_SEGMENT_TIME_CORRELATION:
            column = cache.preprocessed_sample.feature_matrix[row_subset, feature_index]
            segments, segment_ids = np.unique(column, return_inverse=True)
            if len(segments) <= MAX_SEGMENT_COUNT:
                interactions = subtract_group_means(segment_ids, residuals)
                group_ids = segment_ids * _PERIOD_COUNT + period_ids
                variance_ratios[encoder.name] = _compute_variance_ratio(interactions, group_ids)
    if variance_ratios and max(variance_ratios.values()) > _MIN_VARIANCE_RATIO:
        return max(variance_ratios, key=variance_ratios.__getitem__)
    return None


def _compute_variance_ratio(residuals: np.ndarray, group_ids: np.ndarray) -> float:
    """Return the between-group mean square of a one-way ANOVA over the total variance. By chance it is about 1."""
    between_sum_of_squares = compute_between_sum_of_squares(group_ids, residuals - residuals.mean())
    group_count = int(np.count_nonzero(np.bincount(group_ids)))
    degrees_of_freedom = max(group_count - 1, 1)
    return float(between_sum_of_squares / degrees_of_freedom / (residuals.var() or 1.0))


def try_history_margin(search: SearchState) -> None:
    """Try a base margin from earlier targets in `search`: seasonal for a panel of series, else each entity's level."""
    if search.plan.features.get("series"):
        try_seasonal_margin(search)
    elif search.plan.history == "features" and isinstance(search.feature_cache.target, RegressionTarget):
        _try_entity_margin(search)


def try_seasonal_margin(search: SearchState) -> None:
    """Try each series' level and seasonality as the base margin in `search`.

    Any gain on the latest two folds is accepted. An earlier fold may have less than a year of training rows, and so
    cannot show the gain.
    """
    plan = search.plan
    seasonal_plan = plan.but(history="season", trend="none", trend_by=None)
    if not plan.features.get("series") or not search.is_plan_allowed(seasonal_plan):
        return
    description = "each series' level and seasonality, as a base margin"
    is_accepted = search.compute_gains([seasonal_plan], 2)[0].mean > 0
    seasonal_score = search.score_plan(seasonal_plan)
    search.trials.append(SearchTrial("lags", description, seasonal_score))
    search.decisions.append(SearchDecision("lags", description, is_accepted, search.score_plan(plan), seasonal_score))
    if is_accepted:
        search.plan = seasonal_plan


def _try_entity_margin(search: SearchState) -> None:
    plan = search.plan.but(history="baseline")
    description = f"level by {' + '.join(plan.entity)}, as a base margin"
    candidates = [CandidatePlan(description, plan)]
    if plan.trend != "none":  # The entity's recent level may make the trend redundant.
        candidates.append(CandidatePlan(f"{description}, and no trend", plan.but(trend="none", trend_by=None)))
    search.try_candidates("lags", candidates)


def compute_recent_span_days(dataset: Dataset, row_fraction: float) -> float:
    """Return the days that the latest `row_fraction` of `dataset` spans: positive, and to three significant digits."""
    recent_rows = dataset[int(len(dataset) * (1 - row_fraction)) :]
    span_days = max(recent_rows.duration_days, dataset.duration_days / 1000, 1e-6)
    return float(f"{span_days:.3g}")


def try_recency(search: SearchState) -> None:
    """Try exponentially decaying row weights and a sliding window in `search`, shortening them while that helps."""
    dataset = search.feature_cache.dataset
    if not dataset.is_temporal:
        return
    unit = dataset.duration_unit
    for index, row_fraction in enumerate(_RECENT_ROW_FRACTIONS):
        unweighted_plan = replace(search.plan, window_days=None, half_life_days=None)
        half_life = compute_recent_span_days(dataset, row_fraction)
        window = compute_recent_span_days(dataset, 2 * row_fraction)
        candidates = [
            CandidatePlan(f"half-life of {half_life:,g} {unit}", replace(unweighted_plan, half_life_days=half_life)),
            CandidatePlan(f"only the last {window:,g} {unit}", replace(unweighted_plan, window_days=window)),
        ]
        if not search.try_candidates("recency", candidates, should_record_rejection=index == 0):
            return
