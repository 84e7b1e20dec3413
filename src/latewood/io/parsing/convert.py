"""Conversion of raw values and columns to numbers and timestamps, given their inferred `ColumnFormat`.

A column is parsed in two passes. Polars parses the common layouts in a vectorized pass. The distinct values that remain
go through the single-value parsers, which also serve predictions on one record. Timestamps keep the wall-clock time
that they show: the module `localize` converts time zones afterward.
"""

import re
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import polars as pl

from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import DURATION_NOTATION, PARSER_VERSION, ColumnFormat, LogicalType
from latewood.io.parsing.dates import (
    NAMED_MONTH_ORDERS,
    NUMERIC_DATE_PARSERS,
    ParsedTimestamp,
    format_date_digits,
    format_iso_timestamp,
    get_date_order,
    parse_local_timestamp,
    parse_with_date_format,
    to_epoch_seconds,
    to_parsed_timestamp,
)
from latewood.io.parsing.durations import format_time_of_day, parse_duration_seconds
from latewood.io.parsing.numbers import format_canonical_number, is_accounting_zero, parse_number
from latewood.io.parsing.type_inference import is_digit_code_column, is_missing_value, sample_distinct_values

_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f")
_ISO_OFFSET = r"(?:Z|[-+]\d\d:\d\d)$"
_MAX_EXACT_DIGITS = 15  # A float64 may lose the last digits of a longer integer.
# For each field order, or "" if none is known, the orders to try on a date that it cannot parse.
_FALLBACK_ORDERS = {"dmy": ("mdy",), "mdy": ("dmy",), **dict.fromkeys(("", *NAMED_MONTH_ORDERS), ("dmy", "mdy"))}


class ParsedDateColumn(NamedTuple):
    """A column of timestamps as its values show them.

    Attributes:
        local_times: Naive datetimes. If any value is unparseable, strings: that value and the others in ISO format.
        utc_offsets: Each row's seconds ahead of UTC, null where it has no offset. None if no row has one.
    """

    local_times: pl.Series
    utc_offsets: pl.Series | None


def parse_number_value(value: Any, column_format: ColumnFormat) -> Any:
    """Parse one raw `value` of a numeric column, in the notation of `column_format`.

    Returns:
        A number, which is in seconds for a duration. None for a missing value or a date. A string if `value` is
        unparseable, or has more digits than a float holds.
    """
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return None if isinstance(value, date) else value
    if len(value) > _MAX_EXACT_DIGITS and value.isdigit():
        return value
    decimal_mark = "," if column_format.notation == "," else "."
    number = parse_number(value, decimal_mark)
    if number is None and column_format.notation == DURATION_NOTATION:
        number = parse_duration_seconds(value)
    if number is None and column_format.parser_version >= PARSER_VERSION:
        # A value that only the other decimal mark parses is the same number alone and in any column.
        other_mark = "." if decimal_mark == "," else ","
        number = 0.0 if is_accounting_zero(value) else parse_number(value, other_mark)
    return number if number is not None else _format_unparseable_value(value)


def parse_date_value(value: Any, column_format: ColumnFormat) -> ParsedTimestamp | str | None:
    """Parse one raw `value` of a date column, in the notation of `column_format`.

    Returns:
        A timestamp, None for a missing value, or a string if `value` is unparseable.
    """
    if isinstance(value, date):
        return to_parsed_timestamp(value)
    notation = column_format.notation or ""
    if notation in NUMERIC_DATE_PARSERS:
        number = parse_number(value) if isinstance(value, str) else value
        seconds = NUMERIC_DATE_PARSERS[notation](number) if isinstance(number, int | float) else None
        return _format_unparseable_value(value) if seconds is None else ParsedTimestamp(seconds)
    text = format_date_digits(value, notation) if isinstance(value, int | float) else str(value)
    if column_format.parser_version < PARSER_VERSION:
        return parse_local_timestamp(text, notation) or _format_unparseable_value(value)
    if "%" in notation:
        needs_padding = "." not in notation and text.isdecimal() and len(text) <= _MAX_EXACT_DIGITS
        padded_text = format_date_digits(float(text), notation) if needs_padding else text
        if timestamp := parse_with_date_format(padded_text, notation):
            return timestamp
    return (
        parse_local_timestamp(text, notation)
        or _parse_with_fallback_orders(text, notation)
        or _format_unparseable_value(value)
    )


def _parse_with_fallback_orders(text: str, notation: str) -> ParsedTimestamp | None:
    """Return the timestamp that field orders other than that of `notation` give, if there is exactly one."""
    order = get_date_order(notation) if "%" in notation else notation
    timestamps = {parse_local_timestamp(text, fallback) for fallback in _FALLBACK_ORDERS.get(order, ())}
    timestamps.discard(None)
    return timestamps.pop() if len(timestamps) == 1 else None


def _format_unparseable_value(value: Any) -> str | None:
    return None if is_missing_value(value) else str(value).strip()


def parse_column(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    """Convert a raw `column` to the logical type of `column_format`.

    Returns:
        A typed column if every value parses or is missing. Otherwise a string column, in which the values that parse
        are in canonical format. Digit codes, such as `007`, remain strings.
    """
    if column_format.logical_type == "date":
        return parse_date_column(column, column_format).local_times
    if column_format.logical_type == "text" and column.dtype == pl.Duration:
        return format_time_of_day(_cast_to_basic_dtype(column))
    column = _cast_to_basic_dtype(column)
    if column_format.logical_type != "number" or column.dtype != pl.String:
        return column
    if is_digit_code_column(column):
        return column.str.strip_chars()
    return _parse_number_column(column, column_format)


def _parse_number_column(column: pl.Series, column_format: ColumnFormat) -> pl.Series:
    numbers = _parse_numbers_vectorized(column, "," if column_format.notation == "," else ".")
    remaining_values = _find_remaining_values(column, numbers)
    results = [parse_number_value(value, column_format) for value in remaining_values]
    extra_numbers = pl.Series([None if isinstance(result, str) else result for result in results], dtype=pl.Float64)
    if extra_numbers.count():
        if numbers.dtype == pl.Int64 and _has_only_exact_integers(extra_numbers):
            extra_numbers = extra_numbers.cast(pl.Int64)
        row_numbers = column.replace_strict(remaining_values, extra_numbers, default=None)
        numbers = numbers.cast(extra_numbers.dtype).fill_null(row_numbers)
    return _restore_unparseable_values(numbers, column, remaining_values, results)


def _has_only_exact_integers(numbers: pl.Series) -> bool:
    return bool((numbers == numbers.round()).all() and numbers.abs().lt(2**53).all())


def parse_date_column(column: pl.Series, column_format: ColumnFormat) -> ParsedDateColumn:
    """Parse a raw `column` in `column_format` into wall-clock times and UTC offsets, without converting time zones."""
    if isinstance(column.dtype, pl.Datetime):
        if not column.dtype.time_zone:
            return ParsedDateColumn(column, None)
        local_times = column.dt.replace_time_zone(None)
        return ParsedDateColumn(local_times, (local_times.to_physical() - column.to_physical()) / 1e6)
    column = _cast_to_basic_dtype(column)
    local_times, utc_offsets = _parse_iso_dates_vectorized(column, column_format.notation or "")
    remaining_values = _find_remaining_values(column, local_times)
    results = [parse_date_value(value, column_format) for value in remaining_values]
    extra_seconds = pl.Series(
        [result.local_seconds if isinstance(result, ParsedTimestamp) else None for result in results], dtype=pl.Float64
    )
    extra_offsets = pl.Series(
        [result.utc_offset if isinstance(result, ParsedTimestamp) else None for result in results], dtype=pl.Float64
    )
    if extra_seconds.count():
        extra_times = (extra_seconds * 1e6).round().cast(pl.Int64).cast(DATETIME_DTYPE)
        local_times = local_times.fill_null(column.replace_strict(remaining_values, extra_times, default=None))
    if extra_offsets.count():
        row_offsets = column.replace_strict(remaining_values, extra_offsets, default=None)
        utc_offsets = row_offsets if utc_offsets is None else utc_offsets.fill_null(row_offsets)
    return ParsedDateColumn(_restore_unparseable_values(local_times, column, remaining_values, results), utc_offsets)


def _cast_to_basic_dtype(column: pl.Series) -> pl.Series:
    """Cast booleans to strings, durations to seconds, and aware datetimes to naive UTC."""
    if column.dtype == pl.Boolean:
        return column.cast(pl.String)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        return column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return column


def _find_remaining_values(raw_column: pl.Series, parsed_column: pl.Series) -> pl.Series:
    """Return the distinct non-null values of `raw_column` that are null in `parsed_column`."""
    if parsed_column.null_count() == raw_column.null_count():
        return raw_column.clear()
    return raw_column.filter(parsed_column.is_null()).drop_nulls().unique(maintain_order=True)


def _restore_unparseable_values(
    parsed_column: pl.Series, raw_column: pl.Series, remaining_values: pl.Series, results: list[Any]
) -> pl.Series:
    """Return `parsed_column`, as strings with the unparseable values put back if there are any.

    `results` has the single-value parser's result for each of `remaining_values`, which is a string where it failed.
    """
    unparseable = pl.Series([result if isinstance(result, str) else None for result in results], dtype=pl.String)
    if not unparseable.count():
        return parsed_column
    canonical_texts = parsed_column.cast(pl.String).str.strip_suffix(".0")
    return canonical_texts.fill_null(raw_column.replace_strict(remaining_values, unparseable, default=None))


def _parse_numbers_vectorized(column: pl.Series, decimal_mark: str) -> pl.Series:
    """Parse the finite numbers that Polars can cast, as Int64 or Float64. All other rows are null."""
    if not any(decimal_mark in text for text in sample_distinct_values(column)):
        integers = column.cast(pl.Int64, strict=False)
        failure_count = integers.null_count() - column.null_count()
        if failure_count <= column.len() // 2 or not column.str.contains(r"\d[eE]").any():
            return integers
    if decimal_mark == ",":  # A point is then a thousands separator, and "?" makes the cast of that value fail.
        column = column.str.replace_many([".", ","], ["?", "."])
    numbers = column.cast(pl.Float64, strict=False)
    return numbers if numbers.is_finite().all() else numbers.set(~numbers.is_finite().fill_null(True), None)


def _parse_iso_dates_vectorized(column: pl.Series, notation: str) -> ParsedDateColumn:
    """Parse the rows that have the ISO 8601 layout of the first sampled value. All other rows are null."""
    sample = sample_distinct_values(column) if column.dtype == pl.String else []
    date_format = _detect_iso_format(sample[0]) if sample and not notation.startswith("%Y-%d") else None
    if date_format is None:
        return ParsedDateColumn(pl.Series(column.name, dtype=DATETIME_DTYPE).extend_constant(None, column.len()), None)
    has_offset = re.search(_ISO_OFFSET, sample[0]) is not None
    local_texts = column.str.replace(_ISO_OFFSET, "") if has_offset else column
    local_times = local_texts.str.to_datetime(date_format, time_unit="us", strict=False)
    is_invalid = ~local_times.dt.year().is_between(1000, 2999).fill_null(False)
    local_times = local_times.set(is_invalid, None)
    if not has_offset:
        return ParsedDateColumn(local_times, None)
    suffixes = column.str.extract(f"({_ISO_OFFSET})").set(is_invalid, None)
    offset_by_suffix = {}
    for suffix in suffixes.drop_nulls().unique():
        if timestamp := parse_local_timestamp(f"2000-01-01T00:00{suffix}"):
            offset_by_suffix[suffix] = timestamp.utc_offset
    utc_offsets = suffixes.replace_strict(offset_by_suffix, default=None, return_dtype=pl.Float64)
    return ParsedDateColumn(local_times, utc_offsets)


def _detect_iso_format(text: str) -> str | None:
    """Return the first of `_ISO_FORMATS` that parses `text` without its UTC offset, or None."""
    if not re.match(r"[12]\d{3}-\d\d-\d\d", text):
        return None
    local_text = pl.Series([re.sub(_ISO_OFFSET, "", text)])
    for date_format in _ISO_FORMATS:
        if local_text.str.to_datetime(date_format, strict=False).count():
            return date_format
    return None


def format_parsed_value(value: Any, logical_type: LogicalType) -> str:
    """Format a parsed `value` as canonical text, or None as "".

    If `logical_type` is "date", a float is in epoch seconds.
    """
    if isinstance(value, date):
        naive_value = value.replace(tzinfo=None) if isinstance(value, datetime) else value
        return format_iso_timestamp(to_epoch_seconds(naive_value))
    if isinstance(value, float):
        return format_iso_timestamp(value) if logical_type == "date" else format_canonical_number(value)
    return "" if value is None else str(value)
