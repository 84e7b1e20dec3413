"""Conversion of results to the user's data frame library: pandas if the input was pandas, and Polars otherwise.

A result records that it came from pandas input in a marker attribute, which is not one of its fields.
"""

import dataclasses
from collections.abc import Sequence
from importlib import import_module
from typing import Any

_PANDAS_MARKER = "_in_pandas"
_MAX_EXACT_FLOAT_INTEGER = 2**53
_UNNAMED_COLUMN = "note"


def is_from_pandas(value: Any) -> bool:
    """Return whether `value` is a pandas object, or a result that `mark_from_pandas` has marked."""
    return hasattr(type(value), "iloc") or _PANDAS_MARKER in getattr(value, "__dict__", ())


def mark_from_pandas(result: Any) -> None:
    """Mark the displayable results and the folds in `result`, searching dataclass and struct fields recursively."""
    if dataclasses.is_dataclass(result):
        field_names = [field.name for field in dataclasses.fields(result)]
    else:
        field_names = list(getattr(result, "__struct_fields__", ()))
    # `Displayable` and `Fold` are in higher layers, so they are recognized by an attribute.
    if field_names and (hasattr(result, "_repr_html_") or hasattr(result, "valid")):
        vars(result)[_PANDAS_MARKER] = True
    for name in field_names:
        mark_from_pandas(getattr(result, name))


def match_frame_type(result: Any, frame: Any) -> Any:
    """Return the Polars `frame`, converted to pandas if `result` came from pandas."""
    return to_pandas(frame) if is_from_pandas(result) else frame


def to_pandas(columns: Any) -> Any:
    """Convert `columns`, a Polars frame or an iterable of Polars series, to a pandas frame without needing PyArrow."""
    return import_module("pandas").DataFrame({column.name: _convert_column(column) for column in columns})


def _convert_column(column: Any) -> Any:
    # NumPy stores integers with nulls as floats. Where that would round them, use a nullable pandas array.
    is_nullable_integer = column.dtype.is_integer() and column.has_nulls()
    if is_nullable_integer and column.cast(float).abs().ge(_MAX_EXACT_FLOAT_INTEGER).any():
        return import_module("pandas").array(column.to_list())
    return column.to_numpy()


def build_frame_from_rows(result: Any, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Any:
    """Build a pandas or Polars frame from rows of values.

    Args:
        result: The object that the rows describe. The frame is pandas if `is_from_pandas(result)`.
        header: The column names. An empty name becomes "note".
        rows: One value per column in each row.
    """
    import polars as pl

    columns = [
        pl.Series(name or _UNNAMED_COLUMN, [row[index] for row in rows], strict=False)
        for index, name in enumerate(header)
    ]
    return match_frame_type(result, pl.DataFrame(columns))


def build_frame_from_tables(result: Any, tables: Sequence[Any]) -> Any:
    """Build a frame from one of `tables`, the `TextTable`s of `result`, in pandas if `result` came from pandas.

    The first table with a header and rows is used, or else the first with a header, or else the first with rows.
    """
    main_table = min(tables, key=lambda table: (not table.header, not table.rows))
    return build_frame_from_rows(result, main_table.header or (_UNNAMED_COLUMN,), main_table.rows)
