"""Conversion of in-memory tables (pandas, Arrow, records, mappings of columns) to Polars frames.

`to_polars` converts the container and gives its columns unique names. `normalize_dtype` then reduces a column to one of
the dtypes that the rest of the library handles: Int64, Float64, Boolean, String, and microsecond Datetime and Duration.
pandas is never imported: its objects are recognized by their attributes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError
from latewood.io.arrow_extensions import unwrap_extension_type
from latewood.io.column_names import deduplicate_column_names
from latewood.io.options import check_column_count

DATETIME_DTYPE = pl.Datetime("us")
DURATION_DTYPE = pl.Duration("us")
MAX_DECIMAL_PRECISION = 38  # Digits in a 128-bit decimal, the widest that Polars has.
_BUILTIN_TYPES = {type(None), str, int, bool, date, datetime}  # Need no conversion. A float does: NaN becomes None.


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read, as predicates on deduplicated column names. `name in selection` tests for either.

    Attributes:
        is_requested: Whether to read the column and normalize its dtype.
        is_passthrough: Whether to read the column and keep the source's dtype, so that it can be copied to an output.
    """

    is_requested: Callable[[str], bool] = lambda name: True
    is_passthrough: Callable[[str], bool] = lambda name: False

    def __contains__(self, name: str) -> bool:
        return self.is_requested(name) or self.is_passthrough(name)


ALL_COLUMNS = ColumnSelection()


def is_frame(data: object) -> bool:
    """Return whether `data` is a Polars frame, eager or lazy, or a pandas frame."""
    return isinstance(data, pl.DataFrame | pl.LazyFrame) or (hasattr(data, "iloc") and hasattr(data, "columns"))


def is_arrow_table(data: object) -> bool:
    """Return whether `data` is another library's table, such as PyArrow's or DuckDB's, that exports Arrow data."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns") and not is_frame(data)


def is_single_record(data: object) -> bool:
    """Return whether `data` is a mapping for one row. If every value is array-like, it is a mapping of columns."""
    return isinstance(data, Mapping) and not all(
        isinstance(value, list | tuple | range | pl.Series) or getattr(value, "ndim", 0) for value in data.values()
    )


def to_polars(
    data: Any,
    selection: ColumnSelection = ALL_COLUMNS,
    *,
    include_index: bool = True,
    column_names_out: list[str] | None = None,
) -> pl.DataFrame:
    """Convert an in-memory table to a Polars frame with deduplicated column names.

    Args:
        data: A Polars, pandas or Arrow table, one record, a sequence of records, or a mapping of columns.
        selection: The columns to convert.
        include_index: Whether pandas index levels that are named or hold times become columns.
        column_names_out: A list to overwrite with the names of all columns, selected or not. None to omit them.

    Raises:
        LatewoodError: If `data` is not a table, its columns differ in length, or too many are selected.
    """

    def select_columns(source_names: Sequence[Any]) -> dict[int, str]:
        """Map the index of each selected column to its deduplicated name."""
        unique_names = deduplicate_column_names([_to_valid_text(name) for name in source_names])
        if column_names_out is not None:
            column_names_out[:] = unique_names
        names_by_index = {index: name for index, name in enumerate(unique_names) if name in selection}
        check_column_count(len(names_by_index))
        return names_by_index

    if is_arrow_table(data):
        data = pl.DataFrame(data)
    if isinstance(data, pl.DataFrame):
        columns = [data.to_series(index).alias(name) for index, name in select_columns(data.columns).items()]
        return build_frame(columns, data.height)
    if isinstance(data, pl.LazyFrame):
        selected = select_columns(data.collect_schema().names())
        frame = data.select(pl.nth(list(selected))).collect() if selected else data.collect()
        columns = [column.alias(name) for column, name in zip(frame, selected.values(), strict=False)]
        return build_frame(columns, frame.height)
    if is_frame(data):
        getters = build_pandas_column_getters(data, include_index=include_index)
        columns = [convert_pandas_series(name, getters[name]()) for name in select_columns(list(getters)).values()]
        return build_frame(columns, len(data))
    if is_single_record(data):
        data = [data]
    if isinstance(data, Mapping):
        arrays = list(data.values())
        lengths = {len(array) for array in arrays}
        if len(lengths) > 1:
            raise LatewoodError(
                f"the columns differ in length, from {min(lengths):,} to {max(lengths):,} values.",
                "Give each column one value for each row.",
            )
        columns = [build_series(name, list(arrays[index])) for index, name in select_columns(list(data)).items()]
        return build_frame(columns, max(lengths, default=0))
    if isinstance(data, Sequence) and all(isinstance(record, Mapping) for record in data):
        keys = list(dict.fromkeys(key for record in data for key in record))
        columns = [
            build_series(name, [record.get(keys[index]) for record in data])
            for index, name in select_columns(keys).items()
        ]
        return build_frame(columns, len(data))
    raise LatewoodError(
        f"a {type(data).__name__} is not a table.",
        "Give a file's path, a pandas or Polars frame, an Arrow table, or a list of dicts.",
    )


def build_frame(columns: list[pl.Series], row_count: int) -> pl.DataFrame:
    """Build a frame from `columns` of equal length. `row_count` is used only if there are no columns."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=row_count)


def copy_buffers(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with copies of the columns that may share memory with a NumPy array of the caller's."""
    row_indices = pl.int_range(frame.height, dtype=pl.get_index_type(), eager=True)
    columns = [
        column.gather(row_indices) if column.dtype.is_numeric() or column.dtype.is_temporal() else column
        for column in frame
    ]
    return build_frame(columns, frame.height)


def build_pandas_column_getters(frame: Any, *, include_index: bool = True) -> dict[str, Callable[[], Any]]:
    """Map each deduplicated column name to a function that returns the column, so that unused ones cost nothing.

    Args:
        frame: A pandas frame.
        include_index: Whether to include, before the columns, the index levels that are named or hold times.
    """
    levels = _select_index_levels(frame) if include_index else {}
    names = deduplicate_column_names([_to_valid_text(name) for name in (*frame.columns, *levels)])
    column_count = frame.shape[1]
    getters = {name: level.to_series for name, level in zip(names[column_count:], levels.values(), strict=True)}
    for index, name in enumerate(names[:column_count]):
        getters[name] = partial(getitem, frame.iloc, np.s_[:, index])
    return getters


def _select_index_levels(frame: Any) -> dict[Any, Any]:
    """Return the pandas index levels that count as columns, by name. An unnamed level of times is called "index"."""
    levels = {}
    for position, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(position)
        if name is None and level.inferred_type in ("datetime64", "datetime", "date", "period"):
            levels["index"] = level
        elif name is not None and name not in frame.columns:
            levels[name] = level
    return levels


def convert_pandas_series(name: str, column: Any) -> pl.Series:
    """Convert the pandas series `column` to a Polars series called `name`.

    The conversion goes through NumPy, because `pl.from_pandas` needs PyArrow. An ordered categorical of strings becomes
    an Enum, any other categorical its values, and a period its start time.
    """
    dtype = column.dtype
    if dtype.name == "category":
        categories = convert_pandas_series(name, dtype.categories.to_series())
        codes = pl.Series(column.cat.codes.to_numpy()).cast(pl.Int64).replace(-1, None)
        decoded = categories.gather(codes)
        if categories.dtype == pl.String and dtype.ordered:
            return decoded.cast(pl.Enum(categories.drop_nulls().unique(maintain_order=True)))
        return decoded
    if dtype.name.startswith("period"):
        return convert_pandas_series(name, column.dt.start_time)
    if zone_name := _get_zone_name(getattr(dtype, "tz", None)):
        utc_times = convert_pandas_series(name, column.dt.tz_convert(None))
        return utc_times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone_name)
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        unit = "ns" if np.datetime_data(dtype)[0] == "ns" else "us"
        return pl.Series(name, column.to_numpy().astype(f"{dtype.kind}8[{unit}]"))
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8:
        return pl.Series(name, column.to_numpy(), nan_to_null=True)
    values = column.tolist()
    for index in np.flatnonzero(column.isna()):
        values[index] = None
    return build_series(name, values)


def build_series(name: str, values: list[Any]) -> pl.Series:
    """Build a series called `name` from `values`, which are Python, NumPy or pandas scalars.

    Values of compatible types keep their type. Any other mixture becomes strings, to be parsed like a text file's.
    """
    if not set(map(type, values)) <= _BUILTIN_TYPES:
        values = [_to_builtin(value) for value in values]
    dtype = _infer_common_dtype([value for value in values if value is not None])
    if dtype == pl.String:
        values = [
            value if value is None or (type(value) is str and value.isascii()) else _to_valid_text(value)
            for value in values
        ]
    elif dtype == pl.Float64:
        values = [None if value is None else float(value) for value in values]
    elif dtype == DATETIME_DTYPE:
        values = [datetime(value.year, value.month, value.day) if type(value) is date else value for value in values]
    return pl.Series(name, values, dtype=dtype)


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy or pandas scalar to the built-in type, and NaN, NaT and NA to None."""
    if type(value) is float:
        return value if value == value else None  # Only NaN differs from itself.
    if type(value) in _BUILTIN_TYPES:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, float | np.floating):
        return _to_builtin(float(value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Decimal):
        if value.is_infinite():
            return float(value)
        return None if value.is_nan() else value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__name__ == "Period":
        value = value.start_time
    if hasattr(value, "to_pydatetime"):
        return value.to_pydatetime(warn=False)
    return value.to_pytimedelta() if hasattr(value, "to_pytimedelta") else value


def _infer_common_dtype(values: list[Any]) -> pl.DataType:
    """Return a dtype that can hold all the non-null `values`. The fallback is String."""
    types = set(map(type, values))
    if not types:
        return pl.String()
    if types == {int}:
        max_magnitude = max(map(abs, values))
        if max_magnitude < 2**63:
            return pl.Int64()
        return pl.Int128() if max_magnitude < 2**127 else pl.String()
    if types <= {int, Decimal}:
        scale = max(0, *(-int(Decimal(value).as_tuple().exponent) for value in values))
        precision = scale + max(1, *(Decimal(value).adjusted() + 1 for value in values))
        return pl.Decimal(MAX_DECIMAL_PRECISION, scale) if precision <= MAX_DECIMAL_PRECISION else pl.String()
    if types <= {int, float, Decimal}:
        fits_float64 = all(type(value) is not int or abs(value) < 2**1023 for value in values)
        return pl.Float64() if fits_float64 else pl.String()
    if types == {date}:
        return pl.Date()
    if types <= {date, datetime}:
        zones = [getattr(value, "tzinfo", None) for value in values]
        if not any(zones):
            return DATETIME_DTYPE
        zone_names = set(map(_get_zone_name, zones))
        return pl.Datetime("us", zone_names.pop()) if len(zone_names) == 1 and None not in zone_names else pl.String()
    if types == {timedelta}:
        return DURATION_DTYPE if max(map(abs, values)) < timedelta(microseconds=2**63) else pl.String()
    if types == {bool}:
        return pl.Boolean()
    return pl.Binary() if types == {bytes} else pl.String()


def _get_zone_name(zone: Any) -> str | None:
    """Return the IANA name of a zoneinfo or pytz time zone, or None for a fixed offset other than UTC."""
    if zone == UTC:
        return "UTC"
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _to_valid_text(value: Any) -> str:
    """Convert `value` to a string, with backslash escapes for invalid UTF-8 and lone surrogates."""
    encoded = value if isinstance(value, bytes) else str(value).encode(errors="backslashreplace")
    return encoded.decode(errors="backslashreplace")


def normalize_dtype(column: pl.Series) -> pl.Series:
    """Cast `column` to Int64, Float64, Boolean, String, or microsecond Datetime or Duration.

    NaN and infinity become null. Nested and binary values, integers beyond 64 bits and times at a fixed UTC offset
    become strings.
    """
    column = unwrap_extension_type(column)
    dtype = column.dtype
    if dtype == pl.Object:
        return normalize_dtype(build_series(column.name, column.to_list()))
    if dtype.is_nested() or dtype == pl.Binary:
        texts = [None if value is None else _to_valid_text(value) for value in column.to_list()]
        return pl.Series(column.name, texts, dtype=pl.String)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        if dtype.time_zone.startswith(("Etc/GMT+", "Etc/GMT-")):  # Polars' names for fixed offsets.
            return column.dt.to_string("%Y-%m-%d %H:%M:%S%.f%:z")
        return column.dt.cast_time_unit("us")
    if dtype in (pl.Date, pl.Datetime):
        return column.cast(DATETIME_DTYPE)
    if dtype == pl.Duration:
        return column.cast(DURATION_DTYPE)
    if dtype == pl.Boolean:
        return column
    if dtype.is_integer() or (isinstance(dtype, pl.Decimal) and dtype.scale == 0):
        integers = column.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == column.null_count() else column.cast(pl.String)
    if dtype.is_numeric():
        floats = column.cast(pl.Float64)
        finite_mask = floats.is_finite()
        return floats if finite_mask.all() else floats.set(~finite_mask.fill_null(True), None)
    return column.cast(pl.String)
