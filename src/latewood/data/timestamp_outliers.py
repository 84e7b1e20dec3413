"""Detect outlier timestamps: mistyped years, and sentinel dates such as 1900-01-01.

The distinct times are split into clusters at wide gaps. Going outward from the median, a cluster extends the inlier
range unless it is isolated and resembles errors rather than a period of real data. All times are in seconds.
"""

from itertools import pairwise

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_YEAR
from latewood.io.parsing.dates import to_naive_datetime

_MISTYPED_YEAR_GAP_SECONDS = 300 * SECONDS_PER_DAY  # Slightly less than the error of a year that is off by one.
_LONG_GAP_SECONDS = 5 * SECONDS_PER_MEAN_YEAR  # A shorter gap may be an interruption in data collection.
_MIN_HISTORY_SECONDS = 3 * SECONDS_PER_MEAN_YEAR
_NEIGHBOR_COUNT = 30  # The number of adjacent gaps with which a gap is compared.
_MIN_GAP_RATIO = 10  # Of an isolating gap to those.
_SMALL_CLUSTER_ROW_COUNT = 3
_MAX_OUTLIER_FRACTION = 0.02  # Of all rows.
_MAX_TIME_WEIGHT = 6  # A sentinel may be in most rows, so each time counts as at most this many in the quartiles.
_MIN_HISTORY_TIME_COUNT = 7
DATETIME_RANGE_SECONDS = (-6e10, 2.5e11)  # Within the years 1 to 9999.


def find_timestamp_outliers(times: np.ndarray, has_calendar: bool) -> np.ndarray:
    """Flag the outliers among the times of a table's rows.

    Sparse early history is not flagged, nor is a later period with a substantial number of rows.

    Args:
        times: Epoch seconds, shape (row_count,), in any order. NaN is not an outlier.
        has_calendar: Whether the times are dates, rather than numbered steps.

    Returns:
        A boolean mask, shape (row_count,).
    """
    distinct_times, row_counts = np.unique(times[~np.isnan(times)], return_counts=True)
    first_time, last_time = compute_inlier_range(distinct_times, row_counts, has_calendar)
    return (times < first_time) | (times > last_time)


def compute_inlier_range(distinct_times: np.ndarray, row_counts: np.ndarray, has_calendar: bool) -> tuple[float, float]:
    """Return the first and the last time that are not outliers, or infinite bounds for fewer than two times.

    Args:
        distinct_times: Ascending.
        row_counts: The number of rows at each time.
        has_calendar: Whether the times are dates, rather than numbered steps.
    """
    if len(distinct_times) < 2:
        return -np.inf, np.inf
    cumulative_weights = np.cumsum(np.minimum(row_counts, _MAX_TIME_WEIGHT))
    quartile_weights = np.array([0.25, 0.5, 0.75]) * cumulative_weights[-1]
    lower_index, median_index, upper_index = np.searchsorted(cumulative_weights, quartile_weights)
    # Twice the interquartile range is a robust estimate of the table's duration.
    duration = 2 * (distinct_times[upper_index] - distinct_times[lower_index])
    min_gap = duration
    if has_calendar:
        min_gap = min(_MISTYPED_YEAR_GAP_SECONDS, _MIN_GAP_RATIO * max(duration, SECONDS_PER_DAY))

    last_time = _find_last_inlier(distinct_times, row_counts, median_index, duration, min_gap, is_negated=False)
    # The first inlier is the last inlier of the negated times.
    mirrored_median_index = len(row_counts) - 1 - median_index
    min_early_gap = max(min_gap, duration / 4)
    first_time = -_find_last_inlier(
        -distinct_times[::-1], row_counts[::-1], mirrored_median_index, duration, min_early_gap, is_negated=True
    )
    return first_time, last_time


def _find_last_inlier(
    times: np.ndarray, row_counts: np.ndarray, median_index: int, duration: float, min_gap: float, is_negated: bool
) -> float:
    """Return the end of the last valid cluster of ascending `times`. Gaps over `min_gap` separate the clusters."""
    gaps = np.diff(times)
    wide_gap_indices = np.flatnonzero(gaps > min_gap)
    cluster_ends = [*wide_gap_indices[wide_gap_indices >= median_index], len(times) - 1]  # Inclusive indices.
    inlier_end = cluster_ends[0]
    for previous_end, end in pairwise(cluster_ends):
        start = previous_end + 1
        gap = times[start] - times[inlier_end]
        neighbor_gaps = gaps[max(inlier_end - _NEIGHBOR_COUNT, 0) : inlier_end]
        is_isolated = not len(neighbor_gaps) or gap > _MIN_GAP_RATIO * np.quantile(neighbor_gaps, 0.9)
        is_history = is_negated and _is_sparse_history(times[start:], gap)
        cluster_times = times[start : end + 1] * (-1 if is_negated else 1)
        cluster_row_count = row_counts[start : end + 1].sum()
        is_outlier = (
            is_isolated
            and not is_history
            and _is_outlier_cluster(cluster_times, cluster_row_count, row_counts.sum(), gap, duration)
        )
        if not is_outlier:
            inlier_end = end
    return float(times[inlier_end])


def _is_sparse_history(times: np.ndarray, gap: float) -> bool:
    """Return whether `times` start with a run of years whose spacing is within `gap`, their distance to the inliers."""
    break_indices = np.flatnonzero(np.diff(times) > min(gap, _LONG_GAP_SECONDS))
    run_times = times[: break_indices[0] + 1] if len(break_indices) else times
    return bool(len(run_times) >= _MIN_HISTORY_TIME_COUNT and run_times[-1] - run_times[0] > _MIN_HISTORY_SECONDS)


def _is_outlier_cluster(times: np.ndarray, row_count: int, total_row_count: int, gap: float, duration: float) -> bool:
    """Return whether an isolated cluster of `times` resembles errors. `gap` is its distance to the inliers."""
    if row_count <= min(_SMALL_CLUSTER_ROW_COUNT, total_row_count / 5):
        return True
    max_outlier_count = _MAX_OUTLIER_FRACTION * total_row_count
    if gap < _LONG_GAP_SECONDS:
        # Mistyped years are rare, and far sparser than the same number of rows would be at the table's density.
        min_spacing = 20 * duration / total_row_count * row_count / len(times)
        is_scattered = len(times) > 1 and np.median(np.abs(np.diff(times))) > min_spacing
        return bool(is_scattered and row_count <= max_outlier_count / 4)
    if np.ptp(times) <= SECONDS_PER_DAY:  # A single date, which may be a sentinel in any number of rows.
        return gap > duration or row_count <= max_outlier_count or _is_year_boundary(times[0])
    return row_count <= max_outlier_count * (1 if gap > duration else 0.25)


def _is_year_boundary(time: float) -> bool:
    """Return whether `time` is on the day of a common sentinel: 1899-12-30, 9999-12-31 or 1970-01-01, in any year."""
    timestamp = to_naive_datetime(float(np.clip(time, *DATETIME_RANGE_SECONDS)))
    return (timestamp.month, timestamp.day) in ((12, 30), (12, 31), (1, 1))
