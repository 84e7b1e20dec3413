"""Detrending: fits the part of the target that moves with time, which trees cannot extrapolate.

The trend is fitted by backfitting. A small *auxiliary* forest with no time features explains what it can, and the mean
residual of each period is added to the trend. Each *segment*, a frequent value of the `trend_by` column, has its own
curve.
"""

from collections.abc import Callable

import msgspec
import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.jit import jit_kernel
from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.group_stats import compute_group_means
from latewood.model_selection.splitters import VALIDATION_FRACTION

_BACKFITTING_PASS_COUNT = 3
_MAX_SLOPE_RATIO = 1.25  # The extrapolated slope is at most this multiple of the long-run slope.
MAX_SEGMENT_COUNT = 30  # The most values of `trend_by` that get their own curve.
_SEGMENT_PRIOR_WEIGHT = 30  # In rows. It shrinks a segment's mean residual toward that of all segments.
_ROWS_PER_PERIOD = 250
_PERIOD_COUNT_BOUNDS = (4, 60)
_MIN_SLOPE_KNOT_COUNT = 4
_MIN_LONG_RUN_SECONDS = 730 * SECONDS_PER_DAY  # Over two years, a yearly season cannot be mistaken for a slope.
_MIN_KNOT_GAP_SECONDS = 1e-3  # Knots must be distinct.

# Takes a target for each row and the number of leading rows to train on. Returns a prediction for every row, which is
# out of bag for the training rows.
AuxiliaryPredictor = Callable[[np.ndarray, int], np.ndarray]


class PiecewiseLinearTrend(msgspec.Struct, frozen=True):
    """One piecewise linear curve over time for each segment, and a last one for all other rows.

    A curve is constant before the first knot and linear after the last.

    Attributes:
        knot_timestamps: Increasing, of shape (knot_count,).
        knot_values: Shape (curve_count, knot_count).
        extrapolation_slopes: The change per second after the last knot, of shape (curve_count,).
        segment_values: The sorted feature values that have their own curve, of shape (curve_count - 1,).
        segment_feature_index: The feature that has those values.
    """

    knot_timestamps: np.ndarray = msgspec.field(name="knots")
    knot_values: np.ndarray = msgspec.field(name="levels")
    extrapolation_slopes: np.ndarray = msgspec.field(name="slopes")
    segment_values: np.ndarray = msgspec.field(name="segments")
    segment_feature_index: int = msgspec.field(default=0, name="place")

    def __post_init__(self) -> None:
        """Check the shapes, because the kernel checks no bounds."""
        curve_count = len(self.segment_values) + 1
        expected_shape = (curve_count, len(self.knot_timestamps))
        if not len(self.knot_timestamps):
            raise ValueError("knot_timestamps must not be empty")
        if self.knot_values.shape != expected_shape:
            raise ValueError(f"knot_values must have shape {expected_shape}, got {self.knot_values.shape}")
        if len(self.extrapolation_slopes) != curve_count:
            raise ValueError(
                f"extrapolation_slopes must have length {curve_count}, got {len(self.extrapolation_slopes)}"
            )

    def predict(self, timestamps: np.ndarray, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the value of each row's curve at the row's time, of shape (row_count,).

        Args:
            timestamps: Each row's time in epoch seconds, of shape (row_count,).
            feature_matrix: Shape (row_count, feature_count). Only the column `segment_feature_index` is read, to select
                each row's curve.
        """
        curve_indices = None
        if len(self.segment_values):
            curve_indices = _find_curve_indices(self.segment_values, feature_matrix[:, self.segment_feature_index])
        return self.evaluate_curves(timestamps, curve_indices)

    def evaluate_curves(self, timestamps: np.ndarray, curve_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the value of a curve at each of several times, with the shape of `timestamps`.

        Args:
            timestamps: A 1-D array of epoch seconds, in any order.
            curve_indices: The curve to evaluate at each time. None selects the last curve, which is for no segment.
        """
        values = timestamps.astype(float)
        if curve_indices is None:
            curve_indices = np.full(len(values), -1)
        next_knot_indices = self.knot_timestamps.searchsorted(values, "right")
        _interpolate_in_place(
            self.knot_timestamps, self.knot_values, self.extrapolation_slopes, next_knot_indices, curve_indices, values
        )
        return values


@jit_kernel
def _interpolate_in_place(
    knot_timestamps: np.ndarray,
    knot_values: np.ndarray,
    extrapolation_slopes: np.ndarray,
    next_knot_indices: np.ndarray,
    curve_indices: np.ndarray,
    timestamps: np.ndarray,
) -> None:
    """Overwrite each of `timestamps` with its curve's value at that time."""
    for row in range(len(timestamps)):
        curve = curve_indices[row]
        knot = max(next_knot_indices[row] - 1, 0)
        slope = extrapolation_slopes[curve]
        if knot < len(knot_timestamps) - 1:
            value_change = knot_values[curve, knot + 1] - knot_values[curve, knot]
            slope = value_change / (knot_timestamps[knot + 1] - knot_timestamps[knot])
        timestamps[row] = knot_values[curve, knot] + slope * max(timestamps[row] - knot_timestamps[knot], 0.0)


def _find_curve_indices(segment_values: np.ndarray, feature_values: np.ndarray) -> np.ndarray:
    """Return each feature value's index in `segment_values`, or the index of the last curve if it is absent."""
    indices = segment_values.searchsorted(feature_values)
    is_segment = np.append(segment_values, np.nan)[indices] == feature_values
    return np.where(is_segment, indices, len(segment_values))


def fit_trend(
    targets: np.ndarray,
    sample_weight: np.ndarray,
    timestamps: np.ndarray,
    feature_matrix: np.ndarray,
    segment_feature_index: int | None,
    fit_predict: AuxiliaryPredictor,
    plan: Plan,
) -> PiecewiseLinearTrend:
    """Fit the kind of trend that `plan.trend` names.

    "offset" is 0 for the training rows, and after them the auxiliary forest's mean error on the latest rows. "line" is
    a straight line, and "index" has a value per period and holds the last. "index+slope" extrapolates that index.

    Args:
        targets: The values to detrend, of shape (row_count,).
        sample_weight: The rows' weights.
        timestamps: The rows' times, in increasing order.
        feature_matrix: The rows' preprocessed features.
        segment_feature_index: The feature whose frequent values get their own curves, or None for one curve.
        fit_predict: Fits the auxiliary forest to these rows.
        plan: Supplies `trend` and `horizon_days`.
    """
    segment_values = np.empty(0)
    if segment_feature_index is not None:
        segment_values = _select_segment_values(feature_matrix[:, segment_feature_index])
    feature_index = segment_feature_index or 0
    curve_indices = _find_curve_indices(segment_values, feature_matrix[:, feature_index])
    curve_count = len(segment_values) + 1
    zero_slopes = np.zeros(curve_count)

    def build_trend(knot_timestamps: np.ndarray, knot_values: np.ndarray, slopes: np.ndarray) -> PiecewiseLinearTrend:
        return PiecewiseLinearTrend(knot_timestamps, knot_values, slopes, segment_values, feature_index)

    if plan.trend == "offset":
        holdout_start_timestamp = timestamps[int(len(timestamps) * (1 - VALIDATION_FRACTION))]
        split_index = int(np.searchsorted(timestamps, holdout_start_timestamp) or len(timestamps) // 2)
        residuals = (targets - fit_predict(targets, split_index))[split_index:]
        single_period = np.zeros(len(residuals), int)
        offsets = _compute_period_means(
            curve_indices[split_index:], single_period, residuals, sample_weight[split_index:], curve_count
        )
        step_timestamps = timestamps[-1] + np.array([0, _MIN_KNOT_GAP_SECONDS])
        return build_trend(step_timestamps, np.column_stack([np.zeros(curve_count), offsets]), zero_slopes)

    period_count = int(np.clip(len(timestamps) // _ROWS_PER_PERIOD, *_PERIOD_COUNT_BOUNDS))
    period_indices = assign_time_blocks(timestamps, period_count)
    period_weights = np.bincount(period_indices, sample_weight)
    elapsed_seconds = timestamps - timestamps[0]
    knot_timestamps = compute_group_means(period_indices, elapsed_seconds, sample_weight) + timestamps[0]
    knot_values = np.zeros((curve_count, len(knot_timestamps)))
    for _ in range(_BACKFITTING_PASS_COUNT):
        detrended = targets - build_trend(knot_timestamps, knot_values, zero_slopes).predict(timestamps, feature_matrix)
        residuals = detrended - fit_predict(detrended, len(targets))
        knot_values = knot_values + _compute_period_means(
            curve_indices, period_indices, residuals, sample_weight, curve_count
        )
        if plan.trend == "line":
            line_slopes = _fit_slopes(knot_timestamps, knot_values)[:, None]
            curve_means = knot_values.mean(axis=1, keepdims=True)
            knot_values = line_slopes * (knot_timestamps - knot_timestamps.mean()) + curve_means
        knot_values = knot_values - np.average(knot_values[-1], weights=period_weights)

    slopes = _estimate_extrapolation_slopes(knot_timestamps, knot_values, plan.horizon_days or 0)
    # The last knot lies in the middle of its period, so even an index that is then held follows the slope to the end.
    end_timestamp = max(timestamps[-1], knot_timestamps[-1] + _MIN_KNOT_GAP_SECONDS)
    end_values = knot_values[:, -1] + slopes * (end_timestamp - knot_timestamps[-1])
    return build_trend(
        np.append(knot_timestamps, end_timestamp),
        np.column_stack([knot_values, end_values]),
        zero_slopes if plan.trend == "index" else slopes,
    )


def _select_segment_values(feature_values: np.ndarray) -> np.ndarray:
    """Return the most frequent non-missing values, sorted."""
    distinct_values, counts = np.unique(feature_values[~np.isnan(feature_values)], return_counts=True)
    return np.sort(distinct_values[np.argsort(-counts, kind="stable")[:MAX_SEGMENT_COUNT]])


def _estimate_extrapolation_slopes(
    knot_timestamps: np.ndarray, knot_values: np.ndarray, horizon_days: float
) -> np.ndarray:
    """Return each curve's slope over the last two horizons, clipped to the sign and about the size of its long run.

    The long run is the later half of the knots, or the last two years if that is longer.
    """
    knot_count = len(knot_timestamps)
    is_recent = knot_timestamps > knot_timestamps[-1] - 2 * horizon_days * SECONDS_PER_DAY
    recent_count = max(_MIN_SLOPE_KNOT_COUNT, int(is_recent.sum()))
    recent_slopes = _fit_slopes(knot_timestamps[-recent_count:], knot_values[:, -recent_count:])
    long_run_start = min(
        knot_count // 2,
        max(knot_count - _MIN_SLOPE_KNOT_COUNT, 0),
        int(np.searchsorted(knot_timestamps, knot_timestamps[-1] - _MIN_LONG_RUN_SECONDS)),
    )
    slope_limits = _MAX_SLOPE_RATIO * _fit_slopes(knot_timestamps[long_run_start:], knot_values[:, long_run_start:])
    return np.clip(recent_slopes, np.minimum(slope_limits, 0), np.maximum(slope_limits, 0))


def _compute_period_means(
    curve_indices: np.ndarray,
    period_indices: np.ndarray,
    residuals: np.ndarray,
    sample_weight: np.ndarray,
    curve_count: int,
) -> np.ndarray:
    """Return mean residuals of shape (curve_count, period_count), each shrunk toward its period's overall mean.

    The last curve gets the overall means.
    """
    overall_means = compute_group_means(period_indices, residuals, sample_weight)
    group_indices = curve_indices * len(overall_means) + period_indices
    group_count = curve_count * len(overall_means)
    deviations = residuals - overall_means[period_indices]
    group_effects = compute_group_means(
        group_indices, deviations, sample_weight, smoothing=_SEGMENT_PRIOR_WEIGHT, min_group_count=group_count
    )
    is_segment = np.arange(curve_count) < curve_count - 1
    return overall_means + group_effects.reshape(curve_count, -1) * is_segment[:, None]


def _fit_slopes(knot_timestamps: np.ndarray, knot_values: np.ndarray) -> np.ndarray:
    """Return the least-squares slope of each curve."""
    centered_timestamps = knot_timestamps - knot_timestamps.mean()
    return (knot_values * centered_timestamps).sum(axis=1) / ((centered_timestamps**2).sum() or 1.0)
