"""Conversion of the columns of a frame or an array to numbers, for the forest estimators.

Each column's type is inferred from its values. Numbers, timestamps and durations keep their order, even as text. Any
other column is categorical, and is ordinal-encoded.
"""

from typing import Any

import numpy as np
import polars as pl

from latewood.io.dataframe import DATETIME_DTYPE, build_series, convert_pandas_series, is_frame, normalize_dtype
from latewood.io.parsing.numbers import NA_STRINGS

_TIME_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f%#z")

# The number of values that are parsed first, which is enough to reject most categorical columns.
_PARSE_SAMPLE_SIZE = 20

# Maps the index of each column with a non-numeric dtype to its categories, or to None if its values convert to numbers.
CategoriesByColumn = dict[int, list[str] | None]


def infer_categories(table: Any) -> CategoriesByColumn:
    """Decide which columns of a frame or an array are categorical, and list their categories."""
    table = _to_table(table)
    categories: CategoriesByColumn = {}
    for index in _find_non_numeric_columns(table):
        column = _get_column(table, index)
        if isinstance(column.dtype, pl.Enum):
            categories[index] = column.dtype.categories.to_list()
        elif _is_declared_categorical(table, index, column) or _is_empty_text(column) or _to_numeric(column) is None:
            categories[index] = _get_labels(table, index).drop_nulls().unique().sort().to_list()
        else:
            categories[index] = None
    return categories


def encode_columns(table: Any, categories: CategoriesByColumn) -> Any:
    """Return `table` with every column numeric. An unseen category becomes a missing value.

    Args:
        table: A frame or an array. Any other input, or one with too few columns, is returned for the estimator's own
            validation to handle.
        categories: The result of `infer_categories` on the training data.

    Raises:
        ValueError: If a column that was numeric or temporal in training has other text.
    """
    table = _to_table(table)
    if not (is_frame(table) or _is_matrix(table)) or table.shape[1] <= max(categories, default=-1):
        return table
    column_indices = {*categories, *_find_non_numeric_columns(table)}
    encoded = {index: _encode_column(table, index, categories.get(index)) for index in column_indices}
    if not encoded:
        return table
    if isinstance(table, pl.DataFrame):
        return pl.DataFrame([encoded.get(index, column).alias(column.name) for index, column in enumerate(table)])
    if is_frame(table):
        table = table.copy(deep=False)
        for index, column in encoded.items():
            table.isetitem(index, column.to_numpy())
        return table
    return np.column_stack(
        [encoded[index].to_numpy() if index in encoded else table[:, index] for index in range(table.shape[1])]
    )


def _to_table(table: Any) -> Any:
    """Convert an Arrow table to a frame and a list of rows to an array. Return any other input unchanged."""
    if hasattr(table, "column_names"):  # An Arrow table.
        return pl.DataFrame(table)
    if isinstance(table, list) and table and isinstance(table[0], list | tuple):
        return np.array(table, dtype=object)
    return table


def _is_matrix(table: Any) -> bool:
    return isinstance(table, np.ndarray) and table.ndim == 2


def _find_non_numeric_columns(table: Any) -> list[int]:
    if isinstance(table, pl.DataFrame):
        return [index for index, dtype in enumerate(table.dtypes) if not (dtype.is_float() or dtype.is_integer())]
    if is_frame(table):
        return [index for index, dtype in enumerate(table.dtypes) if dtype.kind not in "iufc"]
    if _is_matrix(table) and table.dtype.kind not in "biufc":
        return list(range(table.shape[1]))
    return []


def _get_column(table: Any, index: int) -> pl.Series:
    if isinstance(table, pl.DataFrame):
        return table.to_series(index).alias("")
    if is_frame(table):
        return convert_pandas_series("", table.iloc[:, index])
    return build_series("", list(table[:, index]))


def _is_declared_categorical(table: Any, index: int, column: pl.Series) -> bool:
    """Return whether the dtype is categorical with string labels, which stay labels even if all are numerals."""
    if isinstance(table, pl.DataFrame):
        return column.dtype == pl.Categorical
    return is_frame(table) and table.dtypes.iloc[index].name == "category" and column.dtype == pl.String


def _is_empty_text(column: pl.Series) -> bool:
    return column.dtype == pl.String and column.null_count() == column.len()


def _get_labels(table: Any, index: int) -> pl.Series:
    """Return a column as strings. A value's string does not depend on the other values in the column."""
    column = _get_column(table, index)
    if isinstance(table, pl.DataFrame):
        if not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object)):
            return column.cast(pl.String)
        values = column.to_list()
    elif not is_frame(table):
        values = table[:, index].tolist()
    elif table.dtypes.iloc[index].name == "category" and column.dtype == pl.Boolean:
        return column.cast(pl.String)
    else:
        values = table.iloc[:, index].tolist()
    null_mask = column.is_null().to_list()
    texts = [None if is_null else str(value) for value, is_null in zip(values, null_mask, strict=True)]
    return pl.Series(texts, dtype=pl.String)


def _encode_column(table: Any, index: int, categories: list[str] | None) -> pl.Series:
    if categories is not None:
        return _get_labels(table, index).cast(pl.Enum(categories), strict=False).to_physical().cast(pl.Float64)
    values = _to_numeric(_get_column(table, index))
    if values is None:
        raise ValueError(f"Column {index} of X holds text, where it held numbers or times in fit.")
    return values


def _to_numeric(column: pl.Series) -> pl.Series | None:
    """Return `column` as floats, with durations in seconds and timestamps in microseconds, or None if it has labels."""
    column = normalize_dtype(column)
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype != pl.String:
        return column.to_physical().cast(pl.Float64)
    if _parse_texts(column.drop_nulls().head(_PARSE_SAMPLE_SIZE)) is None:
        return None
    return _parse_texts(column)


def _parse_texts(texts: pl.Series) -> pl.Series | None:
    """Parse `texts` as all numbers, all timestamps or all times of day. Return floats, or None if none applies."""
    texts = texts.str.strip_chars()
    is_missing = texts.is_null() | texts.str.to_lowercase().is_in(list(NA_STRINGS))
    for parse in (_parse_numbers, _parse_timestamps, _parse_times_of_day):
        values = parse(texts)
        if (values.is_not_null() | is_missing).all():
            return values.to_physical().cast(pl.Float64)
    return None


def _parse_numbers(texts: pl.Series) -> pl.Series:
    return texts.cast(pl.Float64, strict=False)


def _parse_timestamps(texts: pl.Series) -> pl.Series:
    normalized = pl.lit(texts).str.replace("T", " ", literal=True)
    candidates = [
        normalized.str.to_datetime(time_format, time_unit="us", strict=False).cast(DATETIME_DTYPE)
        for time_format in _TIME_FORMATS
    ]
    return pl.select(pl.coalesce(candidates)).to_series()


def _parse_times_of_day(texts: pl.Series) -> pl.Series:
    return texts.str.to_time("%H:%M:%S%.f", strict=False)
