"""Converts a forecast's time columns to the types that the user's table had: dates, or datetimes in its time zone."""

from zoneinfo import available_timezones

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.data.timeseries.schedule import to_datetimes
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.timezones import TimeZone
from latewood.model.forecast.series import get_series_index, get_time_spec
from latewood.model.state import FittedModel

_SECONDS_PER_QUARTER = 91 * SECONDS_PER_DAY


def format_time_columns(model: FittedModel, frame: pl.DataFrame) -> list[pl.Series]:
    """Return the time columns of the parsed `frame`, in the types and time zone of the training table of `model`."""
    time_spec = get_time_spec(model)
    if time_spec.roles != ("date",):  # The time is a step number, or is split over columns such as a year and a month.
        return [convert_midnights_to_dates(frame[name]) for name in time_spec.columns]
    [name] = time_spec.columns
    if zone := time_spec.zone or model.schema.formats[name].time_zone:
        timestamps = time_spec.compute_timestamps(frame)
        utc_times = to_datetimes(timestamps).dt.replace_time_zone("UTC")
        return [utc_times.dt.convert_time_zone(_find_zone_name(zone, timestamps[0])).alias(name)]
    is_subdaily = get_series_index(model).period_seconds < SECONDS_PER_DAY
    return [frame[name] if is_subdaily else convert_midnights_to_dates(frame[name])]


def convert_midnights_to_dates(column: pl.Series) -> pl.Series:
    """Return `column` as dates if it has datetimes that are all at midnight, and otherwise unchanged."""
    is_date = column.dtype == DATETIME_DTYPE and (column == column.dt.truncate("1d")).all()
    return column.dt.date() if is_date else column


def _find_zone_name(zone: TimeZone, start_timestamp: float) -> str:
    """Return an IANA name for `zone`, since Polars accepts only named zones.

    A fixed offset maps to a zone that has it throughout the year from `start_timestamp`, or to UTC if none does.
    """
    if zone.name or not zone.fixed_offset:
        return zone.name or "UTC"
    if zone.fixed_offset % SECONDS_PER_HOUR == 0:
        return f"Etc/GMT{-zone.fixed_offset / SECONDS_PER_HOUR:+.0f}"  # These names have the opposite sign.
    quarterly_timestamps = start_timestamp + np.arange(4) * _SECONDS_PER_QUARTER
    for name in sorted(available_timezones()):
        if "/" in name and (TimeZone(name).get_utc_offsets(quarterly_timestamps) == zone.fixed_offset).all():
            return name
    return "UTC"
