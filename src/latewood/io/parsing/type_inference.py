"""Inference of a raw column's logical type (number, date, boolean or text) from a sample of its distinct values."""

import re
from typing import Any

import polars as pl

from latewood.io.options import LogicalType
from latewood.io.parsing.dates import DATE_ORDERS, parse_utc_timestamp
from latewood.io.parsing.durations import is_unambiguous_duration
from latewood.io.parsing.numbers import NUMERIC_NA_STRINGS, is_accounting_zero, parse_number

DECIMAL_MARKS = (".", ",")
TYPE_SAMPLE_SIZE = 30  # Distinct values that decide a type. It is small because each is parsed in several ways.
_MAX_SAMPLE_SIZE = 200  # Distinct values.
_DIGIT_CODE = re.compile(r"0[0-9]+|[0-9]{16,}")
_MONTH_DOT_YEAR = re.compile(r"(0[1-9]|1[0-2])\.(19|20)\d\d")


def sample_distinct_values(column: pl.Series) -> list[Any]:
    """Return up to 200 distinct non-missing values from evenly spaced rows of `column`, in row order.

    If all of those rows are missing, the first distinct values of the whole column are used.
    """
    strided_column = column.gather_every(column.len() // _MAX_SAMPLE_SIZE + 1)
    return _list_distinct_values(strided_column) or _list_distinct_values(column)


def _list_distinct_values(column: pl.Series) -> list[Any]:
    distinct_values = column.drop_nulls().unique(maintain_order=True).head(_MAX_SAMPLE_SIZE).to_list()
    return [value for value in distinct_values if not is_missing_value(value)]


def is_missing_value(value: object) -> bool:
    """Return whether `value` is None, or a string that means missing in a numeric or date column, such as `n/a`."""
    return value is None or (isinstance(value, str) and value.strip().casefold() in NUMERIC_NA_STRINGS)


def is_digit_code_column(column: pl.Series) -> bool:
    """Return whether a sample of `column` has digit strings that a float would alter: zero-padded, or too long."""
    if column.dtype != pl.String:
        return False
    return any(_DIGIT_CODE.fullmatch(text.strip()) for text in sample_distinct_values(column))


def is_duration_column(column: pl.Series) -> bool:
    """Return whether `column` has a duration dtype, or most of its sampled strings can only be durations."""
    if column.dtype != pl.String:
        return column.dtype == pl.Duration
    sample = sample_distinct_values(column)[:TYPE_SAMPLE_SIZE]
    return 2 * sum(map(is_unambiguous_duration, sample)) > len(sample)


def infer_column_type(column: pl.Series) -> LogicalType:
    """Return the logical type of `column`, from its dtype or else from what half of its sampled strings parse as.

    Durations count as numbers.
    """
    if column.dtype == pl.Datetime:
        return "date"
    if column.dtype != pl.String:
        return "boolean" if column.dtype == pl.Boolean else "number"
    sample = sample_distinct_values(column)[:TYPE_SAMPLE_SIZE]
    if not sample:
        return "text"
    if _is_month_dot_year_sample(sample):
        return "date"
    if 2 * sum(map(_is_number, sample)) >= len(sample):
        return "number"
    if 2 * sum(map(_is_date, sample)) >= len(sample):
        return "date"
    return "number" if is_duration_column(column) else "text"


def _is_month_dot_year_sample(sample: list[str]) -> bool:
    """Return whether `sample` holds months such as `03.2024`. Only a leading zero distinguishes them from decimals."""
    months = [text for text in map(str.strip, sample) if _MONTH_DOT_YEAR.fullmatch(text)]
    return len(months) >= 0.9 * len(sample) and any(text.startswith("0") for text in months)


def _is_number(text: str) -> bool:
    return any(parse_number(text, mark) is not None for mark in DECIMAL_MARKS) or is_accounting_zero(text)


def _is_date(text: str) -> bool:
    return any(parse_utc_timestamp(text, order) is not None for order in (*DATE_ORDERS, "ybd"))
