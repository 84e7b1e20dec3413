"""Normalize the values of id columns, and find superseded rows: those whose id occurs again in a later row."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.numbers import NA_STRINGS

MAX_EXACT_FLOAT = 2**53  # A float64 represents every integer up to this one.
SUPERSEDED_REASON = "row with a later version of its id"

# This fraction of the rows may be superseded, or this many if that is more. Beyond that, the id is not a unique key.
_MAX_SUPERSEDED_FRACTION = 0.2
_ALLOWED_SUPERSEDED_COUNT = 10
_PADDED_INTEGER_PATTERN = r"^\+?(-?)0*([0-9]+)(?:\.0*)?$"  # Groups: the minus sign and the significant digits.
_SCIENTIFIC_NOTATION_PATTERN = r"^[0-9]\.[0-9]+[eE]\+[0-9]+$"


def normalize_ids(column: pl.Series, is_entity: bool = False) -> pl.Series:
    """Return `column` as text that is equal for 7, 7.0 and "007", and null for empty text or a word such as NULL.

    Args:
        column: Parsed ids. Letter case is preserved, since it distinguishes ids in base 62.
        is_entity: Whether the values name time series. Letter case is then ignored, and a word such as NA is a name.

    Raises:
        LatewoodError: If the ids have lost digits by being stored as floats.
    """
    if column.dtype.is_integer() or column.dtype == DATETIME_DTYPE:
        return column.cast(pl.String)
    if has_rounded_ids(column):
        raise LatewoodError(
            f'"{column.name}" identifies rows, but holds floats so large that they have lost digits.',
            "Export that column again as text or as 64-bit integers.",
        )
    if column.dtype.is_float():
        column = column.fill_nan(None)
    texts = column.cast(pl.String).str.strip_chars()
    if is_entity:
        texts = normalize_case_and_spaces(texts)
    else:
        is_missing = texts.str.to_lowercase().is_in(NA_STRINGS).fill_null(True)
        texts = texts.set(is_missing, None)
    return texts.str.replace(_PADDED_INTEGER_PATTERN, "${1}${2}").replace("", None)


def normalize_case_and_spaces(texts: pl.Series) -> pl.Series:
    """Return `texts` stripped, in lowercase and with single spaces."""
    return texts.str.strip_chars().str.to_lowercase().str.replace_all(r"\s+", " ")


def has_rounded_ids(column: pl.Series) -> bool:
    """Return whether `column` has floats of 2^53 or more, or text such as 1.23457E+18."""
    if column.dtype.is_float():
        return bool(column.fill_nan(None).abs().ge(MAX_EXACT_FLOAT).any())
    return column.dtype == pl.String and bool(column.str.contains(_SCIENTIFIC_NOTATION_PATTERN).any())


def split_key_columns(dataset: Dataset, key_columns: Sequence[str]) -> tuple[list[str], bool]:
    """Return the `key_columns` other than the time columns of `dataset`, and whether the key includes the time.

    A time that spans several columns is included only if all of them are. Otherwise they are ordinary key columns.
    """
    time_spec = dataset.schema.time_spec
    if not time_spec or not set(time_spec.columns).issubset(key_columns):
        return list(key_columns), False
    return [name for name in key_columns if name not in time_spec.columns], True


def build_id_frame(dataset: Dataset, id_columns: Sequence[str], is_ignored: np.ndarray) -> pl.DataFrame:
    """Build a frame in which two rows are equal if they have the same id.

    Args:
        dataset: The parsed rows.
        id_columns: The columns that identify a row. They may include the time columns.
        is_ignored: Boolean, shape (row_count,). These rows get a null id, which equals no other.

    Returns:
        One row for each row of `dataset`, in normalized columns named "0", "1" and so on. Any time comes last.
    """
    names, has_time = split_key_columns(dataset, id_columns)
    columns = [normalize_ids(dataset.frame[name]) for name in names]
    if has_time:
        columns.append(pl.Series(dataset.times, nan_to_null=True))
    return pl.DataFrame({str(index): column.set(pl.Series(is_ignored), None) for index, column in enumerate(columns)})


def find_superseded_rows(ids: pl.DataFrame) -> np.ndarray:
    """Return a mask of the rows of `ids` that equal a later row. A row with a null equals no other."""
    is_complete = pl.all_horizontal(pl.all().is_not_null())
    is_last_version = pl.struct(pl.all()).is_last_distinct()
    return ids.select(is_complete & ~is_last_version).to_series().to_numpy()


def has_too_many_duplicates(duplicate_count: int, row_count: int) -> bool:
    """Return whether `duplicate_count` repeated ids among `row_count` rows are too many to be corrected versions."""
    return duplicate_count > max(_MAX_SUPERSEDED_FRACTION * row_count, _ALLOWED_SUPERSEDED_COUNT)


def check_id_uniqueness(id_columns: Sequence[str], duplicate_count: int, row_count: int) -> None:
    """Raise `LatewoodError` if so many rows repeat an id that it cannot be the row key.

    Args:
        id_columns: The columns of the id, for the error message.
        duplicate_count: The number of rows whose id occurs again in a later row.
        row_count: The number of rows in the table.
    """
    if has_too_many_duplicates(duplicate_count, row_count):
        raise LatewoodError(
            f"{format_quoted_names(id_columns)} does not identify rows: {duplicate_count:,} of {row_count:,} "
            "repeat another's id.",
            f"Repeat {format_argument('id')} for each column of the key, the time included if it is one, or omit it. "
            "If those rows are earlier versions, remove them.",
        )
