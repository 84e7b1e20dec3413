"""The state of each row's time series: any level shift, its current scale, and how much of it the trees were fitted on.

A level shift is a lasting change in the mean absolute target. These features are hidden from the trees: `SeriesScaling`
and the prediction intervals use them to handle series that are new or have shifted. A record is one period of a series.
"""

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_WEEK
from latewood.core.jit import jit_inline, jit_kernel
from latewood.features.cumulative_table import CumulativeTable

STATE_FEATURE_PARTS = ("recent level", "level shift", "current scale", "maturity")
RECENT_LEVEL_INDEX, LEVEL_SHIFT_INDEX, CURRENT_SCALE_INDEX, MATURITY_INDEX = range(len(STATE_FEATURE_PARTS))
MIN_SCALE = 1e-9  # Prevents division by zero.
# The shift weight rises from 0 to 1 between these ratios of the recent magnitude to the expected one.
MIN_SHIFT_RATIO = 3.0
FULL_SHIFT_RATIO = 5.0
MATURE_PERIOD_COUNT = 52  # A series is mature at this age, or at half the span of the training rows if that is less.
_VALUE_COUNT = 4  # Sums per record: the weight, and the weighted target, absolute target and squared target.
MAX_CYCLE_FACTOR = 24.0  # Larger ratios to the weekly mean are clipped.


def get_level_shift_window(period_seconds: float) -> int:
    """Return how many records a level shift must last: whole weeks' worth if `period_seconds` is under a week."""
    if period_seconds < SECONDS_PER_WEEK:
        week_count = 1 if period_seconds < SECONDS_PER_DAY else 2
        return round(week_count * SECONDS_PER_WEEK / period_seconds)
    return 8 if period_seconds == SECONDS_PER_WEEK else 6


def compute_series_state(
    table: CumulativeTable,
    start_offsets: np.ndarray,
    end_offsets: np.ndarray,
    *,
    period_seconds: float,
    long_window_size: int,
    fit_end_timestamp: float,
    scale: np.ndarray,
    seasonal_deviation: np.ndarray | float,
    cycle_factor: np.ndarray | float,
) -> np.ndarray:
    """Return the features named by `STATE_FEATURE_PARTS`, of shape (row_count, 4).

    They are the recent mean times `cycle_factor`, the strength of a level shift from 0 to 1, `scale` adjusted for an
    upward shift, and the series' maturity from 0 to 1. A change of level counts as a shift only as far as neither the
    season nor the total of all series accounts for it.

    Args:
        table: Has sums of the weight, and of the weighted target, its absolute value and its square.
        start_offsets: Each key's first record, of shape (row_count, key_count). The series is first, the total last.
        end_offsets: Likewise the exclusive end of the records that the row may read.
        period_seconds: The length of a period.
        long_window_size: How many records before the shift window give the former level.
        fit_end_timestamp: The last label timestamp of the training rows.
        scale: The series' long-run mean absolute value, of shape (row_count,).
        seasonal_deviation: The relative deviation of the latest periods from the level in earlier years, or NaN.
        cycle_factor: The ratio of the mean at the row's time of week to the weekly mean, or NaN.
    """
    value_count = table.cumulative_sums.shape[1]
    if value_count != _VALUE_COUNT:  # The kernel checks no bounds.
        raise ValueError(f"table must have {_VALUE_COUNT} sums per record, got {value_count}")
    state = np.empty((len(scale), len(STATE_FEATURE_PARTS)))
    state[:, RECENT_LEVEL_INDEX] = cycle_factor
    state[:, LEVEL_SHIFT_INDEX] = seasonal_deviation
    state[:, CURRENT_SCALE_INDEX] = scale
    window_size = get_level_shift_window(period_seconds)
    _fill_state(
        table.cumulative_sums,
        table.timestamps,
        start_offsets,
        end_offsets,
        window_size,
        long_window_size,
        float(period_seconds),
        fit_end_timestamp,
        state,
    )
    return state


@jit_kernel
def _fill_state(
    cumulative_sums: np.ndarray,
    timestamps: np.ndarray,
    start_offsets: np.ndarray,
    end_offsets: np.ndarray,
    window_size: int,
    long_window_size: int,
    period_seconds: float,
    fit_end_timestamp: float,
    state: np.ndarray,
) -> None:
    """Fill `state`, whose first three columns hold the cycle factor, seasonal deviation and scale on entry."""
    for row in range(len(state)):
        cycle_factor = state[row, RECENT_LEVEL_INDEX]
        cycle_factor = 1.0 if np.isnan(cycle_factor) else min(max(cycle_factor, 0.0), MAX_CYCLE_FACTOR)
        seasonal_deviation = state[row, LEVEL_SHIFT_INDEX]
        seasonal_factor = 1.0 if np.isnan(seasonal_deviation) else abs(1 + seasonal_deviation)
        start = start_offsets[row, 0]
        end = end_offsets[row, 0]
        total_start = start_offsets[row, -1]
        total_end = end_offsets[row, -1]
        recent_mean, recent_magnitude, recent_dispersion = _summarize_window(cumulative_sums, start, end, window_size)
        shift = 0.0
        if end - start >= 2 * window_size:
            _, former_magnitude, former_dispersion = _summarize_window(
                cumulative_sums, start, end - window_size, long_window_size
            )
            total_recent = _summarize_window(cumulative_sums, total_start, total_end, window_size)[1]
            total_former = _summarize_window(cumulative_sums, total_start, total_end - window_size, long_window_size)[1]
            total_factor = total_recent / max(total_former, MIN_SCALE) if recent_magnitude > 0 else 1.0
            # Dispersion acts as a pseudocount, so that neither a spike nor sparse demand passes for a shift.
            pseudocount = (former_dispersion + 2 * recent_dispersion) / window_size + MIN_SCALE
            observed = recent_magnitude + pseudocount
            ratio = np.inf
            for factor in (1.0, seasonal_factor, total_factor):
                expected = former_magnitude * factor + pseudocount
                ratio = min(ratio, max(observed / expected, expected / observed))
            shift = min(max((ratio - MIN_SHIFT_RATIO) / (FULL_SHIFT_RATIO - MIN_SHIFT_RATIO), 0.0), 1.0)
        maturity = 1.0  # A series with no record has nothing to fall back on.
        if end > start:
            age = max((min(timestamps[end - 1], fit_end_timestamp) - timestamps[start]) / period_seconds + 1, 0.0)
            total_span_seconds = min(timestamps[total_end - 1], fit_end_timestamp) - timestamps[total_start]
            total_age = total_span_seconds / period_seconds + 1
            maturity = min(age / min(max(total_age / 2, 1.0), MATURE_PERIOD_COUNT), 1.0)
        # The scale only moves upward, since a series that has stopped may resume.
        if recent_magnitude > state[row, CURRENT_SCALE_INDEX]:
            state[row, CURRENT_SCALE_INDEX] += shift * (recent_magnitude - state[row, CURRENT_SCALE_INDEX])
        state[row, RECENT_LEVEL_INDEX] = recent_mean * cycle_factor
        state[row, LEVEL_SHIFT_INDEX] = shift
        state[row, MATURITY_INDEX] = maturity


@jit_inline
def _summarize_window(cumulative_sums: np.ndarray, start: int, end: int, size: int) -> tuple[float, float, float]:
    """Return the mean, the mean absolute value and its index of dispersion, over `size` records before `end`."""
    upper_record = end - 1 if end > start else -1  # The table ends with a row of zeros.
    lower_record = end - size - 1 if end - size > start else -1
    weight = cumulative_sums[upper_record, 0] - cumulative_sums[lower_record, 0]
    if weight <= 0:
        return np.nan, np.nan, np.nan
    mean = (cumulative_sums[upper_record, 1] - cumulative_sums[lower_record, 1]) / weight
    magnitude = (cumulative_sums[upper_record, 2] - cumulative_sums[lower_record, 2]) / weight
    mean_square = (cumulative_sums[upper_record, 3] - cumulative_sums[lower_record, 3]) / weight
    dispersion = mean_square / max(magnitude, MIN_SCALE) - magnitude
    return mean, magnitude, max(dispersion, 0.0)
