"""Parsing of durations as pandas, Python and ISO 8601 write them, and formatting of durations as times of day."""

import re
from collections.abc import Sequence

import polars as pl

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR

_AMOUNT = r"\d{1,12}(?:\.\d+)?"
# Such as `3 days, 10:30:00`. Captures the days, the sign of the time, hours, minutes and seconds.
_DAYS_AND_TIME = re.compile(r"(?:(-?\d{1,9}) days?,? ?)?(?:([-+]?)(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?))?")
# Such as `P3DT10H30M`. Captures the sign, days, hours, minutes and seconds.
_ISO_DURATION = re.compile(
    rf"(-?)P(?=.*\d)(?:(-?{_AMOUNT})D)?(?:T(?:({_AMOUNT})H)?(?:({_AMOUNT})M)?(?:({_AMOUNT})S)?)?"
)
_SECONDS_PER_UNIT = (SECONDS_PER_DAY, SECONDS_PER_HOUR, 60.0, 1.0)


def parse_duration_seconds(text: str) -> float | None:
    """Return the seconds in a duration such as `3 days 10:30:00` or `P3DT10H`, or None if `text` is not one."""
    text = text.strip()
    if match := _ISO_DURATION.fullmatch(text):
        seconds = _sum_seconds(match.groups()[1:], _SECONDS_PER_UNIT)
        return -seconds if match[1] else seconds
    match = _DAYS_AND_TIME.fullmatch(text) if text else None
    if not match:
        return None
    day_seconds = int(match[1] or 0) * SECONDS_PER_DAY
    time_seconds = _sum_seconds(match.groups()[2:], _SECONDS_PER_UNIT[1:])
    return day_seconds - time_seconds if match[2] == "-" else day_seconds + time_seconds


def _sum_seconds(amounts: Sequence[str | None], seconds_per_unit: Sequence[float]) -> float:
    return sum(float(amount or 0) * unit for amount, unit in zip(amounts, seconds_per_unit, strict=True))


def format_time_of_day(seconds: pl.Series) -> pl.Series:
    """Format `seconds` from 0 to under a day as `HH:MM:SS`, and cast all other values to strings.

    MySQL and pandas represent a time of day as a duration.
    """
    numbers = seconds.cast(pl.Float64, strict=False)
    is_within_day = numbers.is_between(0, SECONDS_PER_DAY, closed="left").fill_null(False)
    microseconds = (numbers * is_within_day * 1e6).round().cast(pl.Int64)
    formatted = microseconds.cast(pl.Datetime("us")).dt.to_string("%H:%M:%S%.f")
    return formatted.zip_with(is_within_day, seconds.cast(pl.String))


def is_unambiguous_duration(text: str) -> bool:
    """Return whether `text` can only be a duration. `10:30:00` may be a time of day, and `3 days` or `P3D` a label."""
    return parse_duration_seconds(text) is not None and (("day" in text and ":" in text) or "T" in text)
