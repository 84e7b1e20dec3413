"""Infer which columns hold identifiers, from their names and their values."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from latewood.data.row_ids import has_rounded_ids

MIN_UNIQUE_FRACTION = 0.99  # Of an id column's non-null values. A few rows may be versions of others.
MIN_NON_NULL_FRACTION = 0.5  # Of an id column's rows.

_MIN_CODE_FRACTION = 0.9  # Of the values of a text id column, unless its name marks it as one.
_MAX_SERIAL_SPACING = 3  # The median difference between consecutive serial numbers, of which some may be absent.
_MIN_SERIAL_COUNT = 100  # Fewer consecutive integers may be a count or an age.
_MIN_SERIAL_TIME_CORRELATION = 0.99
_SAMPLE_ROW_COUNT = 2000  # A sample rejects most columns before all their rows are examined.
_CODE_WORDS = {"id", "uuid", "guid", "key", "pk", "code", "no", "nbr", "sku", "zip", "zipcode", "postcode"}
# The additional words may also name a quantity, so they indicate an id only in a column of distinct values.
_ID_WORDS = _CODE_WORDS | {"ref", "reference", "serial", "nr", "num", "number"}
_CODE_PATTERN = r"^[[:alnum:]_#/-]*[0-9][[:alnum:]_#/-]*$"  # One token with a digit, such as "INV-0042".
_NAME_WORD_PATTERN = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"


def infer_id_column(frame: pl.DataFrame, names: Sequence[str], has_time: bool) -> str | None:
    """Return the name of the column that best identifies rows, or None if no column does.

    A column that is named like an id is preferred, then the one with the most distinct values.

    Args:
        frame: Parsed columns.
        names: The candidate columns.
        has_time: Whether the id will identify a row together with its time.
    """
    id_names = [name for name in names if _is_id_like(frame[name], has_time)]
    return min(id_names, key=lambda name: (not _is_id_name(name), -frame[name].n_unique(), name), default=None)


def is_text_or_integer(column: pl.Series) -> bool:
    """Return whether `column` could identify an entity: it holds text, or integers in any numeric dtype."""
    return column.dtype == pl.String or (column.dtype.is_numeric() and (column % 1 == 0).all())


def is_numeric_identifier(name: str, values: np.ndarray, times: np.ndarray) -> bool:
    """Return whether a column holds codes or serial numbers, whose sum or mean has no meaning.

    Args:
        name: The column's name.
        values: The column's values, with NaN for null.
        times: The time of each row. A serial number increases with it.
    """
    is_valid = ~np.isnan(values)
    valid_values = values[is_valid]
    if not len(valid_values) or (valid_values % 1).any():
        return False
    if _get_name_words(name)[-1] in _CODE_WORDS:
        return True
    distinct_values = np.unique(valid_values)
    if len(distinct_values) < _MIN_SERIAL_COUNT or np.median(np.diff(distinct_values)) > 1:
        return False
    if len(distinct_values) >= MIN_UNIQUE_FRACTION * len(valid_values):
        return True
    valid_times = times[is_valid]
    return bool(np.ptp(valid_times) > 0 and np.corrcoef(valid_values, valid_times)[0, 1] > _MIN_SERIAL_TIME_CORRELATION)


def split_column_name(name: str) -> list[str]:
    """Split a name in snake case or camel case into lowercase words of ASCII letters."""
    return [word.casefold() for word in re.findall(_NAME_WORD_PATTERN, name)]


def _get_name_words(name: str) -> list[str]:
    """Return at least one word: a name with no letters is its only word."""
    return split_column_name(name) or [name]


def _is_id_name(name: str) -> bool:
    words = _get_name_words(name)
    return words[-1] in _ID_WORDS or words[0] == "id"


def _is_id_like(column: pl.Series, has_time: bool) -> bool:
    """Return whether `column` is nearly unique, and has the name or the form of an id.

    Uniqueness is not sufficient: a measurement can be unique by chance, and an update would then treat a correction
    to it as a new row.
    """
    values = column.drop_nulls()
    is_text = column.dtype == pl.String
    if len(values) <= MIN_NON_NULL_FRACTION * len(column) or not (is_text or column.dtype.is_numeric()):
        return False
    sample = values.tail(_SAMPLE_ROW_COUNT)
    if any(subset.n_unique() < MIN_UNIQUE_FRACTION * len(subset) for subset in (sample, values)):
        return False
    if has_rounded_ids(values):
        return False

    has_id_name = _is_id_name(column.name)
    if is_text:
        return has_id_name or sample.str.contains(_CODE_PATTERN).sum() >= _MIN_CODE_FRACTION * len(sample)
    sorted_values = np.sort(values.cast(pl.Float64).to_numpy())
    if (sorted_values % 1 != 0).any():
        return False
    is_serial = np.median(np.diff(sorted_values)) <= _MAX_SERIAL_SPACING
    if is_serial and 0 <= sorted_values[0] <= 1:  # A row number, which restarts in each file.
        return has_id_name and has_time
    return bool(has_id_name or is_serial)
