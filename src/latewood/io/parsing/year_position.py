"""Inference of whether the year is first or last in dates such as 21-01-04 and 21-Jan-04, which are valid both ways.

Parsing days as years scatters a short span over up to 31 years, and breaks the chronological order of the rows. The
position that keeps the rows in order is preferred, and otherwise the one that gives fewer distinct years.
"""

from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from latewood.io.parsing.dates import to_naive_datetime

YearPosition = Literal["first", "last"]

_MIN_SCATTERED_YEAR_COUNT = 8  # Fewer distinct years are weak evidence that days were parsed as years.
_MIN_LARGE_SAMPLE_SIZE = 30  # Distinct dates. With fewer, similar year counts do not overrule the convention.
_MIN_ORDER_SAMPLE_SIZE = 10  # Distinct dates. Fewer may be in order by chance.
# Bounds on the absolute rank correlation of dates with their row index.
_MIN_ORDERED_CORRELATION = 0.9
_MAX_UNORDERED_CORRELATION = 0.7


def infer_year_position(
    year_first: Mapping[str, float],
    year_last: Mapping[str, float],
    *,
    training_position: YearPosition | None,
    has_month_names: bool,
) -> YearPosition | None:
    """Return the position of the year, or None if the dates do not determine it.

    Args:
        year_first: Distinct strings in row order, each with its epoch seconds if the year is first.
        year_last: The same if the year is last.
        training_position: The position of the year in the training data, if known.
        has_month_names: Whether the strings are like 21-Jan-04, in which the year is conventionally last.
    """
    chronological_position = _find_chronological_position(year_first, year_last)
    # Dates that were sorted as strings seem chronological with the year first, whatever its true position.
    if chronological_position == "last" or (chronological_position and not _is_sorted(list(year_first))):
        return chronological_position

    timestamps: dict[YearPosition, Collection[float]] = {"first": year_first.values(), "last": year_last.values()}
    year_counts = {position: _count_distinct_years(timestamps[position]) for position in timestamps}
    compact_position: YearPosition = "first" if year_counts["first"] < year_counts["last"] else "last"
    scattered_position: YearPosition = "last" if compact_position == "first" else "first"
    # Monthly data truly has many years and one day of the month, so the scattered position may be the right one.
    is_monthly = _is_monthly(timestamps[scattered_position])
    has_few_years = year_counts[scattered_position] < _MIN_SCATTERED_YEAR_COUNT
    has_similar_counts = 2 * year_counts[compact_position] > year_counts[scattered_position]
    if scattered_position == training_position and (has_few_years or has_similar_counts):
        return None
    is_weak_evidence = has_few_years or (has_similar_counts and len(year_first) < _MIN_LARGE_SAMPLE_SIZE)
    if has_month_names and training_position != "first" and is_weak_evidence:
        fits_convention = compact_position == "last" or is_monthly or has_similar_counts or year_counts["last"] <= 2
        return "last" if fits_convention else None
    if (is_monthly and len(timestamps[scattered_position]) > 3) or chronological_position == scattered_position:
        return None
    return chronological_position if has_similar_counts and compact_position == "first" else compact_position


def _is_sorted(texts: list[str]) -> bool:
    return texts in (sorted(texts), sorted(texts, reverse=True))


def _count_distinct_years(timestamps: Collection[float]) -> int:
    return len({to_naive_datetime(seconds).year for seconds in timestamps})


def _is_monthly(timestamps: Collection[float]) -> bool:
    """Return whether all `timestamps` are on the 1st, all on the 15th, or all at the end of a month."""
    days = {to_naive_datetime(seconds).day for seconds in timestamps}
    return days in ({1}, {15}) or min(days) >= 28


def _find_chronological_position(
    year_first: Mapping[str, float], year_last: Mapping[str, float]
) -> YearPosition | None:
    """Return the only position under which the rows are nearly sorted by date, in either direction, or None."""
    texts = [text for text in year_first if text in year_last]
    if len(texts) < _MIN_ORDER_SAMPLE_SIZE:
        return None
    first_correlation = _correlate_with_index([year_first[text] for text in texts])
    last_correlation = _correlate_with_index([year_last[text] for text in texts])
    lower, higher = sorted((first_correlation, last_correlation))
    if higher < _MIN_ORDERED_CORRELATION or lower > _MAX_UNORDERED_CORRELATION:
        return None
    return "first" if first_correlation > last_correlation else "last"


def _correlate_with_index(values: list[float]) -> float:
    """Return the absolute Spearman correlation of `values` with their indices."""
    return abs(np.corrcoef(np.argsort(values, kind="stable"), np.arange(len(values)))[0, 1])
