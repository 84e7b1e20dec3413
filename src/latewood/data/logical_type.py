"""Decide whether a column is used as numbers, dates or categories, in the main table and in related tables."""

from typing import Literal

import polars as pl

from latewood.data.row_ids import MAX_EXACT_FLOAT
from latewood.data.target_column import MIN_DOMINANT_FRACTION
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import ColumnFormat
from latewood.io.parsing.type_inference import is_missing_value

# A numeric column may have this many alphanumeric values as typing errors, or this fraction if that is more.
_MAX_TYPO_COUNT = 5
_MAX_TYPO_FRACTION = 0.01


def resolve_logical_type(column: pl.Series, column_format: ColumnFormat) -> Literal["number", "date", "category"]:
    """Return how a column's values are used. Integers too large for a float to hold exactly are categories.

    Args:
        column: The parsed values. A column of numbers or dates has the String dtype if any value is unparseable.
        column_format: The format with which they were parsed.
    """
    if column.dtype == DATETIME_DTYPE:
        return "date"
    if column_format.logical_type in ("text", "boolean"):
        return "category"
    if column.dtype != pl.String:
        has_long_integers = column.dtype == pl.Int64 and column.gt(MAX_EXACT_FLOAT).any()
        return "category" if has_long_integers else "number"
    if column_format.logical_type == "date":
        date_count = column.str.contains(r"^\d{4}-\d\d-\d\d").sum()
        return "date" if date_count >= MIN_DOMINANT_FRACTION * column.count() else "category"
    return "number" if _is_mostly_numeric(column) else "category"


def _is_mostly_numeric(texts: pl.Series) -> bool:
    numbers = texts.cast(pl.Float64, strict=False)
    unparsed_texts = texts.filter(numbers.is_null()).drop_nulls()
    non_missing_count = numbers.count() + sum(not is_missing_value(text) for text in unparsed_texts)
    if numbers.count() < MIN_DOMINANT_FRACTION * non_missing_count:
        return False
    # Frequent alphanumeric values, such as 12A among house numbers, show that the column holds codes.
    alphanumeric_count = unparsed_texts.str.contains(r"\d").sum()
    has_codes = alphanumeric_count > max(_MAX_TYPO_COUNT, _MAX_TYPO_FRACTION * non_missing_count)
    return not has_codes and not numbers.gt(MAX_EXACT_FLOAT).any()
