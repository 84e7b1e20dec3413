"""Conversion of parsed dates to the training data's time zone, and choice of a century for two-digit years.

Parsing leaves up to two metadata columns in the frame beside a date column: each row's UTC offset, and a mask of the
rows that had a two-digit year. They are not columns of the user's table. A parsed date column holds naive datetimes, or
strings in ISO format if any of its values was unparseable.

A two-digit year is placed in a 100-year window. The window ends in a fixed year (`max_two_digit_year` of the
`ColumnFormat`), or `max_years_ahead` years after the row's own time. `row_years` is the year of each row's time, of
shape (row_count,). It is None if the rows have no time, or if the column in question is their time.
"""

import math
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

import msgspec
import numpy as np
import polars as pl

from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import ColumnFormat
from latewood.io.parsing.dates import (
    DEFAULT_MAX_TWO_DIGIT_YEAR,
    NUMERIC_DATE_PARSERS,
    ParsedTimestamp,
    to_epoch_seconds,
    to_naive_datetime,
)
from latewood.io.parsing.timezones import UTC_ZONE, TimeZone, infer_time_zone
from latewood.io.parsing.type_inference import TYPE_SAMPLE_SIZE, sample_distinct_values

_FOUR_DIGIT_YEAR = r"^[^:]*[0-9]{4}|\s[0-9]{4}$"
_BIRTH_COLUMN_NAME = re.compile(r"birth|born|\bdob\b|geburt|naissance|nacimiento")
_MAX_MEDIAN_YEARS_AHEAD = 32  # After the rows' time. Dates with a later median more likely lie a century earlier.
_MAX_YEARS_AWAY = 300  # From the rows' time. More distant dates are sentinel values, such as 9999-12-31.


class LocalTimestamp(float):
    """A wall-clock time in seconds since 1970, which carries its `utc_offset` in seconds."""

    utc_offset: float


def get_offset_column_name(column: str) -> str:
    """Return the name of the metadata column with the UTC offsets of `column`."""
    return f"{column}\t(offset)"  # Cannot collide, since reading replaces tabs in column names with spaces.


def get_year_mask_column_name(column: str) -> str:
    """Return the name of the metadata column that marks the two-digit years of `column`."""
    return f"{column}\t(short year)"


def extract_timestamps(column: pl.Series) -> np.ndarray:
    """Return a parsed date `column` as seconds since 1970, with NaN for missing and unparseable values."""
    return _to_datetime_column(column).to_physical().cast(pl.Float64).to_numpy() / 1e6


def extract_years(seconds: np.ndarray) -> np.ndarray:
    """Return the calendar year of each of `seconds` since 1970, as a float. NaN is preserved."""
    years = np.nan_to_num(seconds).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    return np.where(np.isnan(seconds), np.nan, years)


def _to_datetime_column(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return column.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    return column


def _replace_datetimes(column: pl.Series, datetimes: pl.Series) -> pl.Series:
    """Return `datetimes` in the dtype of the parsed date `column`, keeping its unparseable values."""
    return datetimes.cast(pl.String).fill_null(column) if column.dtype == pl.String else datetimes


def infer_column_time_zone(frame: pl.DataFrame, name: str) -> TimeZone | None:
    """Return the time zone of the date column `name` of `frame`, or None unless most of its times have an offset."""
    offset_name = get_offset_column_name(name)
    if offset_name not in frame.columns:
        return None
    return infer_time_zone(extract_timestamps(frame[name]), frame[offset_name].to_numpy())


def localize_frame(frame: pl.DataFrame, formats: Mapping[str, ColumnFormat]) -> pl.DataFrame:
    """Return `frame` with each timestamp that has a UTC offset converted to its column's zone in `formats`.

    The offset columns are updated to match. A column whose format has no zone is unchanged.
    """
    column_names = set(frame.columns)
    for name, column_format in formats.items():
        offset_name = get_offset_column_name(name)
        if offset_name not in column_names or column_format.time_zone is None:
            continue
        parsed_offsets = frame[offset_name].to_numpy()
        instants = np.nan_to_num(extract_timestamps(frame[name]) - parsed_offsets)
        local_offsets = column_format.time_zone.resolve_local_offsets(instants, parsed_offsets)
        shift_microseconds = pl.Series(np.nan_to_num(local_offsets - parsed_offsets) * 1e6).cast(pl.Int64)
        datetimes = (_to_datetime_column(frame[name]).to_physical() + shift_microseconds).cast(DATETIME_DTYPE)
        offsets = pl.Series(offset_name, np.where(np.isnan(parsed_offsets), np.nan, local_offsets), nan_to_null=True)
        frame = frame.with_columns(_replace_datetimes(frame[name], datetimes), offsets)
    return frame


def localize_timestamp(timestamp: ParsedTimestamp, zone: TimeZone | None) -> float:
    """Convert one `timestamp` to wall-clock seconds in `zone`, as `localize_frame` does for a column.

    Returns:
        The unchanged wall-clock time if there is no offset or no `zone`. A `LocalTimestamp` if it was converted to a
        zone other than UTC.
    """
    if timestamp.utc_offset is None or zone is None:
        return timestamp.local_seconds
    if zone == UTC_ZONE:
        return timestamp.utc_seconds
    offset = zone.resolve_local_offset(timestamp.utc_seconds, timestamp.utc_offset)
    local_timestamp = LocalTimestamp(timestamp.utc_seconds + offset)
    local_timestamp.utc_offset = offset
    return local_timestamp


def has_two_digit_year(value: Any, column_format: ColumnFormat) -> bool:
    """Return whether the raw date `value`, of a column in `column_format`, omits its century."""
    if not isinstance(value, (str, int, float)) or column_format.notation in NUMERIC_DATE_PARSERS:
        return False
    if isinstance(value, str) and value[4:5] == "-" and value[:4].isdecimal():  # A fast path for ISO 8601.
        return False
    text = str(value).strip().removesuffix(".0")
    is_compact_date = "%y" in (column_format.notation or "") and text.isdecimal() and len(text) <= 6  # Such as 240305.
    return is_compact_date or not re.search(_FOUR_DIGIT_YEAR, text)


def compute_two_digit_year_mask(raw_column: pl.Series, column_format: ColumnFormat) -> pl.Series | None:
    """Return the metadata column that marks the rows of `raw_column` that omit the century, or None if there are none.

    While `column_format` has the default window, the column is scanned only if a sample of it has such a value.
    """
    if raw_column.dtype == pl.Datetime or column_format.notation in NUMERIC_DATE_PARSERS:
        return None
    if column_format.max_two_digit_year == DEFAULT_MAX_TWO_DIGIT_YEAR and column_format.max_years_ahead is None:
        sample = sample_distinct_values(raw_column)[:TYPE_SAMPLE_SIZE]
        if not any(has_two_digit_year(value, column_format) for value in sample):
            return None
    texts = raw_column.cast(pl.String).str.strip_chars().str.strip_suffix(".0")
    row_mask = ~texts.str.contains(_FOUR_DIGIT_YEAR)
    if "%y" in (column_format.notation or ""):
        row_mask |= texts.str.contains(r"^[0-9]{1,6}$")
    return row_mask.alias(get_year_mask_column_name(raw_column.name)) if row_mask.any() else None


def infer_century(
    frame: pl.DataFrame, name: str, column_format: ColumnFormat, row_years: np.ndarray | None
) -> ColumnFormat:
    """Choose the 100-year window for a training column that has two-digit years.

    The window ends in the middle of the widest gap between the column's years, modulo 100. For a column whose name
    suggests dates of birth, it ends at the row's time.

    Args:
        frame: Holds the parsed column and its two-digit year mask.
        name: The date column.
        column_format: The column's format.
        row_years: The year of each row's time, or None to measure from the current year.

    Returns:
        `column_format` with the end of the window set, or unchanged if no two-digit year can be used.
    """
    reference_years = date.today().year if row_years is None else row_years
    years_ahead = extract_years(extract_timestamps(frame[name])) - reference_years
    years_ahead = years_ahead[frame[get_year_mask_column_name(name)].fill_null(False)]
    years_ahead = years_ahead[~np.isnan(years_ahead)] % 100
    if not len(years_ahead):
        return column_format
    if _BIRTH_COLUMN_NAME.search(name.casefold().replace("_", " ")):
        return _replace_window_end(column_format, 0, row_years)
    distinct_years = np.unique(years_ahead)
    gaps = np.diff(distinct_years, append=distinct_years[0] + 100)
    window_end = int(distinct_years[gaps.argmax()] + gaps.max() // 2)
    median_years_ahead = np.median(window_end - (window_end - years_ahead) % 100)
    window_end -= 100 * int(np.ceil((median_years_ahead - _MAX_MEDIAN_YEARS_AHEAD) / 100))
    return _replace_window_end(column_format, window_end, row_years)


def infer_century_from_full_years(
    column: pl.Series, column_format: ColumnFormat, row_years: np.ndarray | None
) -> ColumnFormat:
    """Choose the 100-year window for two-digit years in new data, centered on training dates that have full years.

    Args:
        column: The parsed training dates.
        column_format: The column's format.
        row_years: The year of each row's time, or None to measure from the current year.

    Returns:
        `column_format` with the end of the window set, or unchanged if `column` has no plausible date.
    """
    # Distinct dates, so that a repeated sentinel value counts once.
    seconds, first_indices = np.unique(extract_timestamps(column), return_index=True)
    reference_years = date.today().year if row_years is None else row_years[first_indices]
    years_ahead = np.sort(extract_years(seconds) - reference_years)
    years_ahead = years_ahead[np.abs(years_ahead) < _MAX_YEARS_AWAY]
    if not len(years_ahead):
        return column_format
    window_ends = np.arange(years_ahead[0], years_ahead[-1] + 100)
    date_counts = years_ahead.searchsorted(window_ends, "right") - years_ahead.searchsorted(window_ends - 100, "right")
    best_ends = window_ends[date_counts == date_counts.max()]
    window_end = int(best_ends[len(best_ends) // 2])
    if window_end < 0 and 0 in best_ends and row_years is not None:  # Past dates, such as births, may be recent.
        window_end = 0
    return _replace_window_end(column_format, window_end, row_years)


def _replace_window_end(column_format: ColumnFormat, years_ahead: int, row_years: np.ndarray | None) -> ColumnFormat:
    if row_years is None:
        return msgspec.structs.replace(column_format, max_two_digit_year=date.today().year + years_ahead)
    return msgspec.structs.replace(
        column_format, max_two_digit_year=int(np.nanmax(row_years)) + years_ahead, max_years_ahead=years_ahead
    )


def resolve_column_century(
    frame: pl.DataFrame, name: str, column_format: ColumnFormat, row_years: np.ndarray | None
) -> pl.DataFrame:
    """Shift the two-digit years of one column by whole centuries into its 100-year window.

    Args:
        frame: Holds the parsed column and its two-digit year mask.
        name: The date column.
        column_format: The column's format, which gives the end of the window.
        row_years: The year of each row's time, shape (row_count,), or None. Where it is None or NaN, the window ends in
            `column_format.max_two_digit_year`.

    Returns:
        `frame` with the shifted dates, and without their mask column.
    """
    mask_name = get_year_mask_column_name(name)
    max_years = np.full(frame.height, float(column_format.max_two_digit_year))
    if column_format.max_years_ahead is not None and row_years is not None:
        max_years = np.where(np.isnan(row_years), max_years, row_years + column_format.max_years_ahead)
    century_shifts = np.nan_to_num((max_years - extract_years(extract_timestamps(frame[name]))) // 100)
    century_shifts[~frame[mask_name].fill_null(False).to_numpy()] = 0
    if century_shifts.any():
        year_shifts = pl.Series(100 * century_shifts).cast(pl.Int64).cast(pl.String) + "y"
        datetimes = _to_datetime_column(frame[name]).dt.offset_by(year_shifts)
        frame = frame.with_columns(_replace_datetimes(frame[name], datetimes))
    return frame.drop(mask_name)


def resolve_timestamp_century(seconds: float, column_format: ColumnFormat, row_time: float = np.nan) -> float:
    """Shift one timestamp by whole centuries into the window of `column_format`, like `resolve_column_century`.

    Args:
        seconds: The timestamp that had a two-digit year, in seconds since 1970.
        column_format: The format of its column.
        row_time: The row's time in seconds since 1970, or NaN if it has none.
    """
    max_year = column_format.max_two_digit_year
    if column_format.max_years_ahead is not None and not math.isnan(row_time):
        max_year = to_naive_datetime(row_time).year + column_format.max_years_ahead
    timestamp = to_naive_datetime(seconds)
    year = timestamp.year + 100 * ((max_year - timestamp.year) // 100)
    if year == timestamp.year or year < 1:
        return seconds
    loses_leap_day = (timestamp.month, timestamp.day) == (2, 29) and year % 100 == 0 and year % 400 != 0
    return to_epoch_seconds(timestamp.replace(year=year, day=28 if loses_leap_day else timestamp.day))
