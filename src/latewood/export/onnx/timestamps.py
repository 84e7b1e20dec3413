"""Timestamps in an ONNX graph: decoding inputs, UTC offsets, and times that are split across several columns.

A time input is int64 epoch seconds. Inside the graph it is float64, with NaN for a missing value. ONNX has no calendar
operators, so calendars and time zones are lookup tables that cover a fixed range of years.
"""

from collections.abc import Mapping
from datetime import date
from functools import cache
from typing import NamedTuple

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.time_index import SECONDS_BY_ROLE, TimeSpec
from latewood.data.week_numbering import WEEK_NUMBERINGS
from latewood.export.onnx.graph import GraphTensor, where
from latewood.io.parsing.dates import MONTH_BY_NAME, expand_two_digit_year, to_epoch_seconds
from latewood.io.parsing.timezones import TimeZone

MISSING_TIMESTAMP = -(2**63)  # What a caller sends for a missing time, since int64 has no NaN.
_CALENDAR_YEARS = range(1800, 2200)
_TIME_ZONE_YEARS = range(1900, 2100)
_INVALID_DATE_MESSAGE = "latewood: the time columns do not make a date"


class _OffsetTransitions(NamedTuple):
    timestamps: np.ndarray  # The instants at which a zone's UTC offset changes.
    offsets: np.ndarray  # In seconds: the offset before the first transition, then the offset after each.


def get_offset_input_name(column_name: str) -> str:
    """Return the name of the extra input that carries the UTC offsets of the time column `column_name`."""
    return f"{column_name} offset"


def decode_timestamps(seconds: GraphTensor) -> GraphTensor:
    """Convert `seconds`, an int64 time input, to float64, with NaN for `MISSING_TIMESTAMP`."""
    return where(seconds.equals(MISSING_TIMESTAMP), np.nan, seconds.cast(np.float64))


def compute_utc_offsets(zone: TimeZone, timestamps: GraphTensor, input_offsets: GraphTensor | None) -> GraphTensor:
    """Return the UTC offset of `zone`, in seconds, at each of `timestamps`.

    Args:
        zone: A named zone, or a fixed offset.
        timestamps: Instants, in epoch seconds.
        input_offsets: Each row's offset as the caller sent it, if training could not identify the zone. It is used
            when it is within the zone's tolerance of the fixed offset.
    """
    if zone.name:
        transitions = _find_offset_transitions(zone)
        start, end = _get_time_zone_range()
        message = f"latewood: a time in {zone.name} must lie from {_TIME_ZONE_YEARS[0]} to {_TIME_ZONE_YEARS[-1]}"
        timestamps.graph.add_assertion(~((timestamps < start) | (timestamps >= end)), message)  # NaN passes.
        return timestamps.search_sorted_right(transitions.timestamps).gather_from(transitions.offsets)
    if input_offsets is None:
        return timestamps.make_tensor_like(zone.fixed_offset)
    offsets = input_offsets.cast(np.float64)
    is_accepted = abs(offsets - zone.fixed_offset) <= zone.offset_tolerance
    if zone.resolve_local_offset(0.0, 0.0):  # This zone reads an offset of 0 as UTC, not as its own local time.
        is_accepted &= ~offsets.equals(0)
    return where(is_accepted, offsets, zone.fixed_offset)


def _get_time_zone_range() -> tuple[float, float]:
    """Return the start and the exclusive end of `_TIME_ZONE_YEARS`, in epoch seconds."""
    return to_epoch_seconds(date(_TIME_ZONE_YEARS.start, 1, 1)), to_epoch_seconds(date(_TIME_ZONE_YEARS.stop, 1, 1))


@cache
def _find_offset_transitions(zone: TimeZone) -> _OffsetTransitions:
    """Sample the offset once a day, then bisect each day on which it changes down to the second."""
    start, end = _get_time_zone_range()
    day_starts = np.arange(start, end, SECONDS_PER_DAY)
    offsets = np.array([zone.get_utc_offset(timestamp) for timestamp in day_starts.tolist()])
    day_indices = np.flatnonzero(np.diff(offsets))
    lower_bounds = day_starts[day_indices]
    upper_bounds = day_starts[day_indices + 1]
    while (upper_bounds - lower_bounds > 1).any():
        midpoints = (lower_bounds + upper_bounds) // 2
        midpoint_offsets = np.array([zone.get_utc_offset(timestamp) for timestamp in midpoints.tolist()])
        is_before_transition = midpoint_offsets == offsets[day_indices]
        lower_bounds = np.where(is_before_transition, midpoints, lower_bounds)
        upper_bounds = np.where(is_before_transition, upper_bounds, midpoints)
    return _OffsetTransitions(upper_bounds, np.append(offsets[0], offsets[day_indices + 1]))


def parse_months(labels: GraphTensor) -> GraphTensor:
    """Convert `labels`, normalized month names or numerals, to 1 to 12, and "" to NaN. Others fail an assertion."""
    month_by_label = {"": np.nan, **MONTH_BY_NAME, **{str(month): month for month in range(1, 13)}}
    label_indices = labels.find_key_indices(list(month_by_label))
    labels.graph.add_assertion(label_indices >= 0, _INVALID_DATE_MESSAGE)
    return label_indices.gather_from(np.array(list(month_by_label.values()), float))


def combine_time_parts(time_spec: TimeSpec, parts: Mapping[str, GraphTensor]) -> GraphTensor:
    """Combine the time columns into epoch seconds, as `TimeSpec.compute_timestamps` does.

    Args:
        time_spec: The model's time columns.
        parts: The numeric values of each column, by its role, such as "date", "year" or "week".

    Returns:
        The timestamps, with NaN where any part is missing. A year, month or day out of range fails an assertion.

    Raises:
        LatewoodError: If `time_spec` has a time zone.
    """
    if time_spec.zone:
        raise LatewoodError(
            "ONNX export does not support a time zone for a time that is split across "
            f"{format_quoted_names(time_spec.columns)}.",
            "Join them into one column, and train again.",
        )
    # Calendar parts have no fixed length. They are multiplied by 0 here, which still propagates NaN.
    seconds = sum(values * SECONDS_BY_ROLE.get(role, 0.0) for role, values in parts.items())
    assert isinstance(seconds, GraphTensor)
    if "year" not in parts:
        return seconds
    integer_parts = {role: values.fill_nan(1).apply_op("Floor") for role, values in parts.items()}
    index_by_year = {year: expand_two_digit_year(year) - _CALENDAR_YEARS[0] for year in (*range(100), *_CALENDAR_YEARS)}
    key_indices = integer_parts["year"].cast(np.int64).find_key_indices(np.array(list(index_by_year)))
    year_indices = key_indices.gather_from(np.array(list(index_by_year.values())))
    is_valid = key_indices >= 0
    if "week" in parts:
        day_starts = _compute_week_dates(time_spec, year_indices, integer_parts)
    else:
        day_starts, is_in_month = _compute_month_dates(year_indices, integer_parts)
        if is_in_month:
            is_valid &= is_in_month
    seconds.graph.add_assertion(is_valid | seconds.is_nan(), _INVALID_DATE_MESSAGE)
    return seconds + day_starts


def _compute_week_dates(
    time_spec: TimeSpec, year_indices: GraphTensor, parts: Mapping[str, GraphTensor]
) -> GraphTensor:
    """Return the start of the day, in epoch seconds, that a week and an optional weekday name within a year."""
    numbering = WEEK_NUMBERINGS[time_spec.week_numbering]
    first_week_starts = np.array([to_epoch_seconds(numbering.get_first_week_start(year)) for year in _CALENDAR_YEARS])
    week_starts = year_indices.gather_from(first_week_starts) + 7 * SECONDS_PER_DAY * (parts["week"] - 1)
    if numbering.is_split_by_new_year:
        year_start_table = np.array([to_epoch_seconds(date(year, 1, 1)) for year in _CALENDAR_YEARS])
        year_starts = year_indices.gather_from(year_start_table)
        week_starts = where(week_starts < year_starts, year_starts, week_starts)
    weekdays = parts.get("weekday", week_starts.make_tensor_like(1))
    return week_starts + (weekdays - 1) * SECONDS_PER_DAY


def _compute_month_dates(
    year_indices: GraphTensor, parts: Mapping[str, GraphTensor]
) -> tuple[GraphTensor, GraphTensor | None]:
    """Return the start of the day that an optional quarter, month and day name, and whether that date exists.

    A day without a month counts from the start of the year. It is not validated, so the second result is None.
    """
    one = parts["year"].make_tensor_like(1)
    is_day_of_year = "day" in parts and "month" not in parts
    months = one if is_day_of_year else parts.get("month", 3 * parts.get("quarter", one) - 2)
    all_months = np.arange(np.datetime64(f"{_CALENDAR_YEARS.start}-01"), np.datetime64(f"{_CALENDAR_YEARS.stop}-02"))
    month_starts = all_months.astype("M8[s]").astype(float)
    month_indices = year_indices * 12 + (months.clip(1, 12) - 1).cast(np.int64)
    day_offsets = parts.get("day", one) - 1
    day_starts = month_indices.gather_from(month_starts) + day_offsets * SECONDS_PER_DAY
    if is_day_of_year:
        return day_starts, None
    next_month_starts = (month_indices + 1).gather_from(month_starts)
    return day_starts, (months >= 1) & (months <= 12) & (day_offsets >= 0) & (day_starts < next_month_starts)
