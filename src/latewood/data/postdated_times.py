"""Estimate when a table ends, robustly against a few postdated times such as those with a mistyped month.

A time is postdated if an unusually wide gap precedes it and few times follow that gap. All times are in seconds.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY

# This many times may be postdated, or this fraction of all times if that is more.
MAX_POSTDATED_COUNT = 3
_MAX_POSTDATED_FRACTION = 0.02

_MAX_POSTDATED_ROW_COUNT = 10  # More rows after a gap are a valid period.
_MIN_GAP_RATIO = 10  # A gap is wide if it exceeds a day and this multiple of the median gap.
_MIN_MONTH_GAP_RATIO = 3  # It is also wide if it exceeds a month and this multiple of the 90th percentile.
_MIN_MONTH_SECONDS = 28 * SECONDS_PER_DAY
# A shorter gap may separate labels that arrive quickly from those that arrive slowly.
_MIN_SENTINEL_GAP_SECONDS = 5 * 365 * SECONDS_PER_DAY


class _TimeGaps(NamedTuple):
    """The gaps between consecutive distinct times. Gap `i` follows `distinct_times[i]`.

    Attributes:
        distinct_times: Ascending.
        following_counts: For each gap, the number of times after it, duplicates included.
        is_wide: For each gap, whether it is unusually wide.
    """

    distinct_times: np.ndarray
    following_counts: np.ndarray
    is_wide: np.ndarray

    def get_last_time_before(self, gap_mask: np.ndarray) -> float:
        """Return the time before the first gap in `gap_mask`, or else the last time, or -inf if there are none."""
        gap_indices = np.flatnonzero(gap_mask)
        if len(gap_indices):
            return float(self.distinct_times[gap_indices[0]])
        return float(self.distinct_times.max(initial=-np.inf))


def find_last_row_time(times: np.ndarray) -> float:
    """Return the last of the rows' `times` that is not postdated, or -inf if `times` is empty."""
    gaps = _find_gaps(times)
    max_postdated_count = min(_count_allowed_outliers(times), _MAX_POSTDATED_ROW_COUNT)
    return gaps.get_last_time_before(gaps.is_wide & (gaps.following_counts <= max_postdated_count))


def infer_extraction_time(row_times: np.ndarray, label_times: np.ndarray) -> float:
    """Estimate when a table was exported, as its last row time or label time that is not postdated.

    Args:
        row_times: The time of each row.
        label_times: When each label became known, or NaN. Any number of them may be a sentinel such as 9999-12-31.
    """
    last_row_time = find_last_row_time(row_times)
    label_times = label_times[~np.isnan(label_times)]
    gaps = _find_gaps(label_times)
    gap_starts = gaps.distinct_times[:-1]
    gap_ends = gaps.distinct_times[1:]
    precedes_outliers = gaps.following_counts <= _count_allowed_outliers(label_times)
    preceding_durations = gap_starts - gaps.distinct_times[:1]
    precedes_sentinel = gap_ends - gap_starts > np.maximum(preceding_durations, _MIN_SENTINEL_GAP_SECONDS)
    ends_table = gaps.is_wide & (precedes_outliers | precedes_sentinel) & (gap_ends > last_row_time)
    return max(gaps.get_last_time_before(ends_table), last_row_time)


def _count_allowed_outliers(times: np.ndarray) -> float:
    """Return how many of `times` may be postdated. It is at most a tenth of them."""
    return max(min(MAX_POSTDATED_COUNT, len(times) / 10), _MAX_POSTDATED_FRACTION * len(times))


def _find_gaps(times: np.ndarray) -> _TimeGaps:
    distinct_times, counts = np.unique(times, return_counts=True)
    widths = np.diff(distinct_times)
    following_counts = len(times) - counts.cumsum()[:-1]
    if len(widths) < 2:
        return _TimeGaps(distinct_times, following_counts, np.zeros(len(widths), bool))
    # The thresholds are relative because times that come in batches, such as month ends, have regular gaps.
    threshold = max(_MIN_GAP_RATIO * np.median(widths), SECONDS_PER_DAY)
    month_threshold = max(_MIN_MONTH_GAP_RATIO * np.quantile(widths, 0.9, method="lower"), _MIN_MONTH_SECONDS)
    return _TimeGaps(distinct_times, following_counts, widths > min(threshold, month_threshold))
