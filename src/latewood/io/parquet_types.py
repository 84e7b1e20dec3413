"""UUID, INT96 and INTERVAL columns, which Polars misreads. PyArrow's view of the file's schema identifies them."""

from typing import IO

import numpy as np
import polars as pl

from latewood.io.dataframe import DURATION_DTYPE

INTERVAL_DTYPE = pl.Struct({"months": pl.Int32, "days": pl.Int32, "nanoseconds": pl.Duration("ns")})
_DAYS_PER_MONTH = 30  # As in DuckDB and PostgreSQL.
_MILLISECONDS_PER_DAY = 86_400_000


def read_storage_types(stream: IO[bytes], *, is_parquet: bool) -> dict[str, str]:
    """Map the name of each column that is stored as "UUID", "INT96" or "INTERVAL" to that type.

    Args:
        stream: A seekable file, which is left at its start.
        is_parquet: Whether the file is Parquet. Otherwise it is Feather.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    if is_parquet:
        types = {
            column.path: type_name
            for column in pq.read_metadata(stream).schema
            for type_name in (column.logical_type.type, column.physical_type, column.converted_type)
            if type_name in ("UUID", "INT96", "INTERVAL")
        }
    else:
        types = {field.name: "UUID" for field in pa.ipc.open_file(stream).schema if field.type == pa.uuid()}
    stream.seek(0)
    return types


def format_uuids(column: pl.Series) -> pl.Series:
    """Convert a Binary `column` of 16-byte UUIDs to the canonical text of RFC 9562."""
    return column.bin.encode("hex").str.replace(r"(.{8})(.{4})(.{4})(.{4})(.{12})", "${1}-${2}-${3}-${4}-${5}")


def read_interval_column(stream: IO[bytes], name: str, offset: int, row_count: int) -> pl.Series:
    """Read part of a Parquet INTERVAL column as durations. Polars fails to decode one.

    Args:
        stream: A seekable Parquet file, which is left at its start.
        name: The column's name in the file.
        offset: Index of the first row to read.
        row_count: Number of rows to read.
    """
    import pyarrow.parquet as pq

    file = pq.ParquetFile(stream)
    group_sizes = np.array([file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)], np.int64)
    group_ends = group_sizes.cumsum()
    group_starts = group_ends - group_sizes
    group_indices = np.flatnonzero((group_ends > offset) & (group_starts < offset + row_count))
    skipped_row_count = group_sizes[group_ends <= offset].sum()
    table = file.read_row_groups(group_indices.tolist(), [name]).slice(offset - skipped_row_count, row_count)
    stream.seek(0)
    encoded = pl.Series(table.column(0)).cast(pl.Binary)
    # Each value is three little-endian 32-bit integers: months, days and milliseconds.
    fields = encoded.bin.reinterpret(dtype=pl.Array(pl.Int32, 3), endianness="little").cast(pl.Array(pl.Int64, 3))
    days = _DAYS_PER_MONTH * fields.arr.get(0) + fields.arr.get(1)
    milliseconds = days * _MILLISECONDS_PER_DAY + fields.arr.get(2)
    return milliseconds.cast(pl.Duration("ms")).cast(DURATION_DTYPE)
