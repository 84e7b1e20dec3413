"""Writing a stream of Polars frames as one CSV or Parquet table."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import polars as pl

from latewood.core.atomic_write import open_atomic
from latewood.io.column_names import restore_column_name
from latewood.io.dataframe import normalize_dtype

_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"  # Prefixes that make a spreadsheet evaluate a value as a formula.
_DATETIME_FORMAT = "%Y-%m-%d %H:%M:%S%.f"


def write_table(chunks: Iterable[pl.DataFrame], path: Path | None) -> int:
    """Write a table, holding one chunk in memory at a time.

    Args:
        chunks: Consecutive rows with the same columns.
        path: The file to replace atomically, as Parquet if its suffix is `.parquet` and otherwise as CSV. With None,
            CSV goes to standard output.

    Returns:
        The number of rows written.
    """
    if path is None:
        return _write_csv(chunks, sys.stdout.buffer)
    with open_atomic(path) as file:
        if path.suffix.casefold() != ".parquet":
            return _write_csv(chunks, file)
        # Chunks may differ in dtype and a Parquet file has one schema, so they are staged on disk first.
        with tempfile.TemporaryDirectory(prefix=".parts-", dir=path.parent) as staging_directory:
            part_paths = []
            row_count = 0
            for index, chunk in enumerate(chunks):
                part_path = Path(staging_directory, str(index))
                chunk.write_ipc(part_path)
                part_paths.append(part_path)
                row_count += chunk.height
            parts = [pl.scan_ipc(part_path, glob=False) for part_path in part_paths]
            write_parquet(parts, file, rename=restore_column_name)
        return row_count


def concatenate_chunks(chunks: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `chunks`. A column that is entirely null in one chunk takes its dtype from the others."""
    non_null_names = {column.name for chunk in chunks for column in chunk if column.count()}

    def clear_null_dtypes(chunk: pl.DataFrame) -> pl.DataFrame:
        null_names = [column.name for column in chunk if not column.count() and column.name in non_null_names]
        return chunk.with_columns(pl.lit(None).alias(name) for name in null_names)

    return pl.concat(map(clear_null_dtypes, chunks), how="diagonal_relaxed")


def write_parquet(parts: list[pl.LazyFrame], destination: Path | IO[bytes], rename: Callable[[str], str] = str) -> None:
    """Stream the concatenation of `parts` to one Parquet file.

    Args:
        parts: Consecutive rows. The file has the union of their columns, each in the common supertype.
        destination: A path or an open binary file.
        rename: Maps each column name to the name to write.

    Raises:
        OSError: If writing fails.
    """
    try:
        pl.concat(parts, how="diagonal_relaxed").rename(rename).sink_parquet(destination, compression_level=1)
    except pl.exceptions.ComputeError as error:  # How Polars reports a full disk.
        raise OSError(str(error)) from error


def _write_csv(chunks: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """Write `chunks` under one header, and return the row count."""
    row_count = 0
    for chunk_index, chunk in enumerate(chunks):
        if chunk_index == 0:
            names = _escape_formulas(pl.Series([restore_column_name(name) for name in chunk.columns]))
            pl.DataFrame([names.to_list()], orient="row").write_csv(file, include_header=False)
        columns = [_escape_formulas(_to_csv_dtype(column.alias(str(index)))) for index, column in enumerate(chunk)]
        pl.DataFrame(columns).write_csv(file, include_header=False, datetime_format=_DATETIME_FORMAT)
        row_count += chunk.height
    return row_count


def _to_csv_dtype(column: pl.Series) -> pl.Series:
    """Convert a column of any dtype to one that CSV can hold. Distinct values stay distinct, as they may be ids."""
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return column.dt.to_string(_DATETIME_FORMAT + "%:z")
    if dtype == pl.Duration:
        return column.dt.to_string("iso")
    return column if dtype.is_numeric() or dtype.is_temporal() else normalize_dtype(column)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prevent CSV injection: prefix an apostrophe to each string that looks like a formula and is not a number."""
    if column.dtype != pl.String:
        return column
    non_numeric_mask = column.cast(pl.Float64, strict=False).is_null()
    formula_mask = (column.str.contains(_FORMULA_PATTERN) & non_numeric_mask).fill_null(False)
    if not formula_mask.any():
        return column
    return ("'" + column).zip_with(formula_mask, column).alias(column.name)
