"""Detect sentinel values: conventional numbers, such as -999, that stand for a missing value."""

import numpy as np

_ALL_NINES = (99, 999, 9999, 99_999, 999_999, 9_999_999, 99_999_999, 999_999_999)
SENTINELS = {-1, -9, -100, -200, -1000, -9998, -32_768, *_ALL_NINES, *(-value for value in _ALL_NINES)}
MIN_SENTINEL_ROW_COUNT = 5  # In fewer rows, the value may be a real outlier.
YEAR_SENTINELS = (0, 1000, 9999)  # Commonly written for an unknown year.

# Unlike -100, none of these is plausible as a refund among nonnegative amounts.
_NEGATIVE_SENTINELS = {-9998, -32_768, *(-value for value in _ALL_NINES[1:])}
_MIN_DISTANT_MAGNITUDE = 99
_MIN_MAGNITUDE_RATIO = 10  # Of a distant sentinel to the largest other value.
_MAX_DISCRETE_VALUE_COUNT = 5  # So few distinct values may be codes, whose distances have no meaning.
_MAX_DISCRETE_SENTINEL_FRACTION = 0.1  # Of the rows of a target with that few values.
_MIN_RARE_GAP_RATIO = 5  # Of a rare sentinel's distance from the other values to their range.


def is_distant_sentinel(value: float, other_values: np.ndarray) -> bool:
    """Return whether `value` is a sentinel such as -999, and an order of magnitude larger than all `other_values`."""
    threshold = _MIN_MAGNITUDE_RATIO * np.abs(other_values).max(initial=0)
    return bool(value in SENTINELS and abs(value) >= _MIN_DISTANT_MAGNITUDE and abs(value) > threshold)


def detect_sentinels(
    distinct_values: np.ndarray,
    row_counts: np.ndarray,
    is_year: bool = False,
    min_row_count: int = MIN_SENTINEL_ROW_COUNT,
) -> tuple[float, ...]:
    """Return whichever of a column's minimum and maximum is a conventional sentinel, frequent and isolated.

    Args:
        distinct_values: The column's distinct values, ascending.
        row_counts: The number of rows with each value.
        is_year: Whether the values are years. Then 0, 1000 and 9999 need not be isolated.
        min_row_count: The number of rows in which a sentinel must occur.
    """
    if len(distinct_values) <= _MAX_DISCRETE_VALUE_COUNT:
        return ()
    sentinels = []
    for index, other_values in ((0, distinct_values[1:]), (-1, distinct_values[:-1])):
        value = float(distinct_values[index])
        gap = np.abs(other_values - distinct_values[index]).min()
        is_isolated = gap > other_values[-1] - other_values[0]
        # A frequent negative value is also a sentinel if the next value is near or above 0, whatever their range.
        is_negative_spike = value < -1 and gap > 0.9 * abs(value) and row_counts[index] > 5 * np.median(row_counts)
        is_sentinel = value in SENTINELS and (is_isolated or is_negative_spike)
        is_year_sentinel = is_year and value in YEAR_SENTINELS
        if row_counts[index] >= min_row_count and (is_sentinel or is_year_sentinel):
            sentinels.append(value)
    return tuple(sentinels)


def detect_target_sentinels(labels: np.ndarray) -> tuple[float, ...]:
    """Return the sentinels among numeric `labels`, ascending.

    One sentinel label can dominate the loss, so unlike in `detect_sentinels`, a distant value counts even in one row.
    """
    distinct_values, row_counts = np.unique(labels, return_counts=True)
    if len(distinct_values) < 2:
        return ()
    sentinels = _detect_frequent_or_distant_sentinels(distinct_values, row_counts)
    if 2 < len(distinct_values) <= _MAX_DISCRETE_VALUE_COUNT:
        is_rare = row_counts <= _MAX_DISCRETE_SENTINEL_FRACTION * len(labels)
        for value in distinct_values[is_rare]:
            if is_distant_sentinel(value, distinct_values[distinct_values != value]):
                sentinels.add(float(value))
    if len(distinct_values) > 2 and distinct_values[0] in _NEGATIVE_SENTINELS and distinct_values[1] >= 0:
        sentinels.add(float(distinct_values[0]))

    # An outlier can mask a sentinel by widening the range, so the detection is repeated without it.
    for index, remainder in ((0, slice(1, None)), (-1, slice(-1))):
        other_values = distinct_values[remainder]
        gap = np.abs(other_values - distinct_values[index]).min()
        if row_counts[index] < MIN_SENTINEL_ROW_COUNT and gap > np.ptp(other_values):
            sentinels |= _detect_frequent_or_distant_sentinels(other_values, row_counts[remainder])
    return tuple(sorted(sentinels))


def _detect_frequent_or_distant_sentinels(distinct_values: np.ndarray, row_counts: np.ndarray) -> set[float]:
    frequent_sentinels = detect_sentinels(distinct_values, row_counts)
    candidates = detect_sentinels(distinct_values, row_counts, min_row_count=1)
    other_values = distinct_values[~np.isin(distinct_values, candidates)]
    return {
        value
        for value in candidates
        if value in frequent_sentinels
        or np.abs(other_values - value).min() > _MIN_RARE_GAP_RATIO * np.ptp(other_values)
    }
