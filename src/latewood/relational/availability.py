"""Computes when each row of a related table, and each masked value, becomes available to the main rows.

A related table stores the last time that each row covers, and by default a main row reads the rows that are strictly
earlier than itself. A masked value, such as an order's final status, is null until a later date of its row. Periods,
time zones, several dates and delays are all resolved here, once, when rows are read. Training, prediction, updates,
forecasts and the ONNX graph then only compare timestamps. All times are epoch seconds, in UTC or on the local clock.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.config.joins import Join, TimeResolution
from latewood.core.durations import MAX_UTC_OFFSET_SECONDS, SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MEAN_MONTH
from latewood.data.schema import Schema
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.localize import extract_timestamps
from latewood.relational.table import RowTimes, compute_row_times

# A date this far from the others, such as 9999-12-31, is a sentinel for "not yet".
SENTINEL_DISTANCE_SECONDS = 5 * 365 * SECONDS_PER_DAY
SECONDS_BY_RESOLUTION: dict[TimeResolution, float] = {
    "year": 12 * SECONDS_PER_MEAN_MONTH,
    "month": SECONDS_PER_MEAN_MONTH,
    "day": SECONDS_PER_DAY,
    "hour": SECONDS_PER_HOUR,
}

_TICK_SECONDS = 1e-3  # From the last time of a period to the start of the next.
_MAX_DAYS_TO_MONTH_END = 4  # From the last business day, over a weekend and a holiday.


class Availability(NamedTuple):
    """The times after which the rows and the masked values of a related table may be read.

    Attributes:
        timestamps: The last time that each row covers, plus the delay. NaN if the row is never available.
        unmask_timestamps: For each date column that masks values, the same for those values. NaN while a row is open.
    """

    timestamps: np.ndarray
    unmask_timestamps: dict[str, np.ndarray]


def compute_availability(
    frame: pl.DataFrame, join: Join, schema: Schema, column_names: Collection[str]
) -> Availability:
    """Compute when each row of `frame` and each of its masked values becomes available.

    Args:
        frame: Parsed related rows.
        join: Names the date columns, the period and the delay.
        schema: The related table's schema.
        column_names: The columns that are stored. Only date columns that mask one of them get unmask timestamps.
    """
    row_times = compute_row_times(frame, schema)
    covered_until = row_times
    if join.period:
        covered_until = _shift_times(row_times, _find_period_ends(row_times, join), join.period, schema)
    timestamps = _delay_and_truncate(covered_until, join, schema)
    for name in join.not_before:
        dates = _delay_and_truncate(_read_dates(frame[name], row_times, schema), join, schema)
        timestamps = np.maximum(timestamps, dates)

    unmask_timestamps = {}
    for name in dict.fromkeys(mask_date for masked, mask_date in join.masked_until if masked in column_names):
        dates = _delay_and_truncate(_read_dates(frame[name], row_times, schema), join, schema)
        is_sentinel = (dates < timestamps - SENTINEL_DISTANCE_SECONDS) & (name in join.end)
        unmask_timestamps[name] = np.where(is_sentinel, np.nan, np.maximum(timestamps, dates))
    return Availability(timestamps, unmask_timestamps)


def count_months(seconds: float) -> int:
    """Return the number of calendar months that `seconds` stands for, or 0 for a duration of fixed length."""
    return int(seconds // SECONDS_PER_MEAN_MONTH) if seconds % SECONDS_PER_MEAN_MONTH == 0 else 0


def has_time_zone(schema: Schema) -> bool:
    """Return whether the time columns of `schema` name a zone or an offset, UTC included."""
    time_spec = schema.time_spec
    if time_spec is None:
        return False
    if time_spec.zone:
        return True
    return any(schema.formats[name].time_zone for name, role in time_spec.roles_by_column.items() if role == "date")


def truncate_local_times(local_times: np.ndarray, resolution: TimeResolution) -> np.ndarray:
    """Truncate times to the start of their year, month, day or hour.

    Args:
        local_times: Epoch seconds on the local clock, of shape (row_count,). NaN stays NaN.
        resolution: The unit to truncate to. "instant" changes nothing.

    Returns:
        Epoch seconds on the same clock, shaped like `local_times`.
    """
    return RowTimes(local_times, local_times).truncate_to_resolution(Join("", grain=resolution))


def find_next_month_starts(local_times: np.ndarray) -> np.ndarray:
    """Return the first midnight of the month after each of `local_times`."""
    return _add_duration(truncate_local_times(local_times, "month"), SECONDS_PER_MEAN_MONTH)


def snap_to_month_starts(local_times: np.ndarray) -> np.ndarray:
    """Return `local_times`, with each that may be a month's first midnight east of UTC moved to that midnight.

    For example, February 1 in Berlin is January 31 at 23:00 in UTC. A time from 23:59 on marks the end of its day.
    """
    month_starts = find_next_month_starts(local_times)
    offsets = month_starts - local_times
    return np.where((offsets > 60) & (offsets <= MAX_UTC_OFFSET_SECONDS), month_starts, local_times)


def _delay_and_truncate(times: RowTimes, join: Join, schema: Schema) -> np.ndarray:
    """Add `join.delay` to `times`, and truncate them to the resolution at which the join compares times."""
    if join.delay:
        if count_months(join.delay):
            # Shift the start of the next period, so that the end of a month stays the end of a month.
            delayed = _add_duration(times.local_seconds + _TICK_SECONDS, join.delay) - _TICK_SECONDS
        else:
            delayed = times.local_seconds + join.delay
        times = _shift_times(times, delayed, join.delay, schema)
    return times.truncate_to_resolution(join)


def _find_period_ends(row_times: RowTimes, join: Join) -> np.ndarray:
    """Return the last local time of the period that each of `row_times` labels."""
    # Round to the nearest boundary, since a midnight that was written in another zone may lie on the day before.
    half_unit = SECONDS_BY_RESOLUTION.get(join.grain, 0.0) / 2
    boundaries = truncate_local_times(row_times.local_seconds + half_unit, join.grain)
    if join.dated_by == "start":
        starts = snap_to_month_starts(boundaries) if count_months(join.period) else boundaries
        return _add_duration(starts, join.period) - _TICK_SECONDS

    # A date includes its whole day, and a time of day is an exclusive end.
    time_of_day = boundaries % SECONDS_PER_DAY
    is_date = (join.period > SECONDS_PER_DAY) | ((join.period == SECONDS_PER_DAY) & (time_of_day == 0))
    ends = np.where(is_date & (time_of_day < SECONDS_PER_DAY - 60), boundaries + SECONDS_PER_DAY, boundaries)
    if count_months(join.period):
        month_ends = find_next_month_starts(boundaries)
        is_near_month_end = month_ends - boundaries <= _MAX_DAYS_TO_MONTH_END * SECONDS_PER_DAY
        ends = np.where(is_near_month_end, np.maximum(month_ends, ends), ends)
    return ends - _TICK_SECONDS


def _add_duration(local_times: np.ndarray, seconds: float) -> np.ndarray:
    """Add `seconds` to `local_times`, as calendar months if it is a multiple of the mean month."""
    month_count = count_months(seconds)
    if not month_count:
        return local_times + seconds
    datetimes = pl.Series(np.round(local_times * 1e6), nan_to_null=True).cast(pl.Int64).cast(DATETIME_DTYPE)
    return extract_timestamps(datetimes.dt.offset_by(f"{month_count}mo"))


def _shift_times(times: RowTimes, new_local_times: np.ndarray, shift_seconds: float, schema: Schema) -> RowTimes:
    """Move `times` to `new_local_times`. A shift of a day or more follows daylight saving time in a named zone."""
    zone = schema.time_spec.zone if schema.time_spec else None
    if zone and zone.name and shift_seconds >= SECONDS_PER_DAY:
        return RowTimes(new_local_times - zone.get_utc_offsets(new_local_times, is_local=True), new_local_times)
    return RowTimes(times.utc_seconds + (new_local_times - times.local_seconds), new_local_times)


def _read_dates(column: pl.Series, row_times: RowTimes, schema: Schema) -> RowTimes:
    """Return another date column on the clock of `row_times`. A date with no time of day means the end of that day."""
    if column.dtype not in (DATETIME_DTYPE, pl.String):  # All values are null.
        column = column.cast(pl.String)
    local_times = extract_timestamps(column)
    is_midnight = local_times % SECONDS_PER_DAY == 0
    local_times = np.where(is_midnight, local_times + SECONDS_PER_DAY - _TICK_SECONDS, local_times)
    column_zone = schema.formats[column.name].time_zone
    if not column_zone or column_zone.offset_tolerance or not has_time_zone(schema):
        return _shift_times(row_times, local_times, SECONDS_PER_DAY, schema)

    utc_times = local_times - column_zone.get_utc_offsets(local_times, is_local=True)
    table_zone = schema.time_spec.zone if schema.time_spec else None
    offsets = table_zone.get_utc_offsets(utc_times) if table_zone else row_times.local_seconds - row_times.utc_seconds
    return RowTimes(utc_times, utc_times + offsets)
