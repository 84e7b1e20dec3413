"""ONNX converters for a member's base margin: the initial prediction that its trees correct.

A member is one model of the ensemble. Its base margin has an intercept, and optionally a trend over time, a linear
function of some features, and a scaling that keeps the prediction on the scale of the row's own time series.
"""

from typing import NamedTuple

import numpy as np

from latewood.ensemble.learners.base_margin import MAX_FITTED_DEVIATION, MIN_SCALE_FRACTION, LinearBaseMargin
from latewood.ensemble.learners.series_scaling import MIN_LOG_FRACTION, SeriesScaling
from latewood.ensemble.learners.trend import PiecewiseLinearTrend
from latewood.ensemble.member import EnsembleMember
from latewood.export.onnx.graph import GraphRows, GraphTensor, concat_tensors, where
from latewood.features.lags import ROLLING_MEAN_PARTS
from latewood.features.seasonal import FIRST_DEVIATION_INDEX, HORIZON_DECAY_INDEX, PRIOR_FORECAST_INDEX, SCALE_INDEX
from latewood.features.series_state import (
    CURRENT_SCALE_INDEX,
    LEVEL_SHIFT_INDEX,
    MATURITY_INDEX,
    MIN_SCALE,
    RECENT_LEVEL_INDEX,
)

_MISSING_SEGMENT = 1e308  # Replaces NaN, which `find_key_indices` cannot take, with a value that matches no segment.


class _ScalingTerms(NamedTuple):
    trust: GraphTensor  # The weight of the member's score, in [0, 1]. The fallback has the rest.
    unit: GraphTensor | float  # The factor on the trees' correction.
    fallback: GraphTensor  # A forecast from the series' own past, on the scale of the score.


def apply_base_margin(member: EnsembleMember, raw_outputs: GraphTensor, rows: GraphRows) -> GraphTensor:
    """Return a member's scores before the link function, as `EnsembleMember.apply_base_margin` computes them.

    Args:
        member: The member. Its base margin applies to the first output only.
        raw_outputs: The outputs of its predictor, of shape (row_count, output_count).
        rows: All features of the pipeline.
    """
    margin = member.base_margin
    correction = margin.intercept + convert_trend(margin.trend, rows) if margin.trend else margin.intercept
    residuals: GraphTensor | float = 0.0
    forecast: GraphTensor | float = raw_outputs
    if member.predictor.predicts_residuals:
        residuals = raw_outputs
        forecast = _convert_linear_margin(margin.linear_margin, rows) if margin.linear_margin else 0.0
    if not margin.series_scaling:
        return residuals + (correction + forecast) * np.eye(member.predictor.output_count)[0]
    trust, unit, fallback = _convert_series_scaling(margin.series_scaling, rows)
    return trust * unit * residuals + (trust * (forecast + unit * correction) + (1 - trust) * fallback)


def convert_trend(trend: PiecewiseLinearTrend, rows: GraphRows) -> GraphTensor:
    """Return `trend.predict` for `rows`, of shape (row_count, 1).

    The trend is constant before its first knot, and linear after each knot.
    """
    knots = trend.knot_timestamps
    knot_indices = (rows.timestamps >= knots).cast(np.int64).sum().clip_min(1) - 1
    interior_slopes = np.diff(trend.knot_values) / np.maximum(np.diff(knots), 1e-300)
    slopes = np.column_stack([interior_slopes, trend.extrapolation_slopes])
    curve_indices: GraphTensor | int = -1  # The last curve serves the rows that are in no segment.
    if len(trend.segment_values):
        segments = rows.get_feature(trend.segment_feature_index).fill_nan(_MISSING_SEGMENT)
        curve_indices = segments.find_key_indices(trend.segment_values)
    flat_indices = knot_indices + curve_indices * len(knots)
    elapsed_seconds = (rows.timestamps - knot_indices.gather_from(knots)).clip_min(0)
    knot_values = flat_indices.gather_from(trend.knot_values.ravel())
    return knot_values + flat_indices.gather_from(slopes.ravel()) * elapsed_seconds


def _convert_linear_margin(margin: LinearBaseMargin, rows: GraphRows) -> GraphTensor:
    """Return `margin.predict`. Rows that have a seasonal feature use the second row of coefficients."""
    features = rows.take_features(margin.feature_indices)
    seasonal_index = len(ROLLING_MEAN_PARTS) if margin.formula == "sum" else margin.seasonal_feature_index
    coefficients = features.make_tensor_like(margin.coefficients[0])
    if seasonal_index < len(margin.feature_indices):
        coefficients = where(features.take([seasonal_index]).is_nan(), coefficients, margin.coefficients[1])
    if margin.formula == "sum":
        return _compute_weighted_sum(margin, features, coefficients)
    return _compute_seasonal_margin(margin, features, coefficients)


def _compute_weighted_sum(margin: LinearBaseMargin, features: GraphTensor, coefficients: GraphTensor) -> GraphTensor:
    """Return the weighted sum of `features`, limited in its distance from the first feature."""
    first_feature = features.take([0])
    weighted_sum = (features.fill_nan(0) * coefficients).sum()
    if margin.max_extrapolation:
        magnitudes = abs(features.take(range(1, len(margin.feature_indices))).fill_nan(0))
        limit = margin.max_extrapolation * magnitudes.apply_op("ReduceMax", features.graph.add_constant([1], np.int64))
        weighted_sum = weighted_sum.clip_min(first_feature - limit).clip_max(first_feature + limit)
    return where(first_feature.is_nan(), margin.default_margin, weighted_sum)


def _compute_seasonal_margin(margin: LinearBaseMargin, features: GraphTensor, coefficients: GraphTensor) -> GraphTensor:
    """Return the prior forecast of `SeasonalTransformer` plus a weighted sum of its deviations, or the log of that."""
    prior_forecast = features.take([PRIOR_FORECAST_INDEX])
    scale = features.take([SCALE_INDEX])
    horizon_decay = features.take([HORIZON_DECAY_INDEX]).fill_nan(0)
    deviations = features.take(range(FIRST_DEVIATION_INDEX, len(margin.feature_indices))).fill_nan(0)
    deviations = deviations.clip(-MAX_FITTED_DEVIATION, MAX_FITTED_DEVIATION)
    terms = concat_tensors([deviations, deviations * horizon_decay])
    forecast = prior_forecast + scale * (terms * coefficients).sum()
    if margin.formula == "log series":
        min_forecast = MIN_SCALE_FRACTION * scale + margin.pooled_floor_fraction * np.exp(margin.default_margin)
        forecast = forecast.clip_min(min_forecast).apply_op("Log")
    return where(prior_forecast.is_nan(), margin.default_margin, forecast)


def _convert_series_scaling(scaling: SeriesScaling, rows: GraphRows) -> _ScalingTerms:
    """Return the three terms of `scaling.compute_terms`."""
    state = rows.take_features(scaling.feature_indices)
    scale = state.take([CURRENT_SCALE_INDEX]).fill_nan(scaling.min_scale)
    prior_forecast = state.take([-1]).fill_nan(0)
    level_change = (state.take([RECENT_LEVEL_INDEX]) - prior_forecast).fill_nan(0)
    shift_weight = where(level_change < 0, *scaling.level_shift_weights) * state.take([LEVEL_SHIFT_INDEX])
    relative_scale = (scale / scaling.min_scale).clip_max(1)
    trust = 1 - shift_weight
    if scaling.mode == "fallback":
        support = relative_scale * state.take([MATURITY_INDEX])
        trust = trust * (support * support)
    fallback = prior_forecast + shift_weight / (1 - trust).clip_min(MIN_SCALE) * level_change
    fallback = fallback + scaling.quantile_offset * abs(fallback)
    if scaling.has_log_link:
        fallback = fallback.clip_min(MIN_LOG_FRACTION * scale).apply_op("Log")
    return _ScalingTerms(trust, relative_scale if scaling.mode == "unit" else 1.0, fallback)
