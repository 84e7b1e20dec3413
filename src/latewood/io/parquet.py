"""Reading selected columns and row ranges of typed binary files: Parquet, Feather, Arrow IPC streams and Avro."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import IO

import polars as pl

from latewood.core.errors import LatewoodError
from latewood.io.arrow_extensions import unwrap_extension_type
from latewood.io.column_names import deduplicate_column_names
from latewood.io.dataframe import DATETIME_DTYPE, MAX_DECIMAL_PRECISION, ColumnSelection, build_frame
from latewood.io.options import MAX_DECOMPRESSED_BYTES, check_column_count
from latewood.io.parquet_types import INTERVAL_DTYPE, format_uuids, read_interval_column, read_storage_types
from latewood.io.streams import wrap_corruption_errors

PARQUET_SIGNATURE = b"PAR1"
_CHUNK_ELEMENT_COUNT = 4_000_000  # Rows times columns, which bounds the memory of a chunk.
_MAX_ELEMENT_COUNT = MAX_DECOMPRESSED_BYTES // 2  # Rows times columns of a table that is read into memory at once.
_UNNAMED_INDEX_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")  # As pandas and Dask write it.
_UTC_OFFSET_PATTERN = re.compile(r"([+-]\d\d):?(\d\d)")
_POLARS_ENVIRONMENT_FLAGS = ("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "POLARS_IMPORT_INTERVAL_AS_STRUCT")
_NANOSECOND_DTYPE = pl.Datetime("ns")
_END_OF_STREAM_MARKER = b"\xff\xff\xff\xff\0\0\0\0"
_environment_lock = threading.Lock()


class ColumnarScan:
    """A lazily scanned table from which any range of rows can be read.

    Attributes:
        row_count: Number of rows in the table.
        names_by_index: The deduplicated name of each readable column, by its index in the stored schema.
    """

    def __init__(self, scan: pl.LazyFrame) -> None:
        self._scan = scan
        with _guard_polars_read():
            self._schema = scan.collect_schema()
            self.row_count: int = scan.select(pl.len()).collect().item()
        self.names_by_index = _build_column_names(self._schema)

    def read_chunks(self, selection: ColumnSelection, *, in_memory: bool) -> Iterator[pl.DataFrame]:
        """Yield all rows in at least one chunk.

        Args:
            selection: The columns to read.
            in_memory: Whether the caller holds the entire table at once. There is then exactly one chunk.

        Raises:
            LatewoodError: If the selection exceeds the size limits, or the file is corrupt.
        """
        column_count = sum(name in selection for name in self.names_by_index.values())
        check_column_count(column_count)
        element_count = self.row_count * column_count
        if in_memory and element_count > _MAX_ELEMENT_COUNT:
            raise LatewoodError(
                f"there are {element_count:,} values, and latewood reads at most {_MAX_ELEMENT_COUNT:,}.",
                "Keep the latest rows.",
            )
        rows_per_chunk = max(self.row_count if in_memory else _CHUNK_ELEMENT_COUNT // max(column_count, 1), 1)
        for offset in range(0, max(self.row_count, 1), rows_per_chunk):
            yield self.read_rows(selection, offset, min(rows_per_chunk, self.row_count - offset))

    def read_rows(self, selection: ColumnSelection, offset: int, row_count: int) -> pl.DataFrame:
        """Read a range of rows, without normalizing their dtypes.

        Args:
            selection: The columns to read.
            offset: Zero-based index of the first row.
            row_count: Number of rows. The range must lie within the table.

        Returns:
            The selected columns, under their deduplicated names. Times at a fixed UTC offset are strings.
        """
        selected = {index: name for index, name in self.names_by_index.items() if name in selection}
        dtypes = self._schema.dtypes()
        for index, name in selected.items():
            dtype = dtypes[index]
            if isinstance(dtype, pl.Decimal) and dtype.precision > MAX_DECIMAL_PRECISION:
                raise LatewoodError(
                    f'"{name}" is a decimal of over {MAX_DECIMAL_PRECISION} digits.', "Save it as a float or as text."
                )
        with _guard_polars_read():
            columns = [
                _format_fixed_offset_times(column) for column in self._decode_columns(selected, offset, row_count)
            ]
        return build_frame([unwrap_extension_type(column) for column in columns], row_count)

    def _decode_columns(self, selected: dict[int, str], offset: int, row_count: int) -> list[pl.Series]:
        expressions = [pl.nth(index).alias(name) for index, name in selected.items()]
        return self._scan.slice(offset, row_count).select(expressions).collect().get_columns()


class ColumnarFileScan(ColumnarScan):
    """A scan of a Parquet or Feather file that corrects how Polars reads UUID, INT96 and INTERVAL columns.

    Args:
        stream: A seekable file, which must stay open while rows are read.
        is_parquet: Whether the file is Parquet. Otherwise it is Feather.
    """

    def __init__(self, stream: IO[bytes], *, is_parquet: bool) -> None:
        with _guard_polars_read():
            scan = pl.scan_parquet(stream) if is_parquet else pl.scan_ipc(stream)
        super().__init__(scan)
        self._stream = stream
        self._storage_types: dict[str, str] = {}
        if any(dtype in (pl.Binary, _NANOSECOND_DTYPE, INTERVAL_DTYPE) for dtype in self._schema.dtypes()):
            with wrap_corruption_errors(OSError, ValueError):
                self._storage_types = read_storage_types(stream, is_parquet=is_parquet)
        if "INT96" in self._storage_types.values():  # As nanoseconds, years before 1677 or after 2262 would overflow.
            schema = {
                name: DATETIME_DTYPE if dtype == _NANOSECOND_DTYPE and name in self._storage_types else dtype
                for name, dtype in self._schema.items()
            }
            self._scan = pl.scan_parquet(stream, schema=schema)

    def _decode_columns(self, selected: dict[int, str], offset: int, row_count: int) -> list[pl.Series]:
        stored_names = self._schema.names()
        storage_types = {index: self._storage_types.get(stored_names[index]) for index in selected}
        decodable = {index: name for index, name in selected.items() if storage_types[index] != "INTERVAL"}
        columns = dict(zip(decodable, super()._decode_columns(decodable, offset, row_count), strict=True))
        for index, name in selected.items():
            if storage_types[index] == "INTERVAL":
                columns[index] = read_interval_column(self._stream, stored_names[index], offset, row_count).alias(name)
            elif storage_types[index] == "UUID":
                columns[index] = format_uuids(unwrap_extension_type(columns[index]))
        return [columns[index] for index in selected]


def load_avro_or_ipc_stream(content: bytes, *, is_avro: bool) -> ColumnarScan:
    """Decode an entire Avro file or Arrow IPC stream. Neither has an index that would allow partial reads.

    Args:
        content: The bytes of the file.
        is_avro: Whether the file is Avro. Otherwise it is an Arrow IPC stream.
    """
    with _guard_polars_read():
        # Polars would silently return the complete batches of a truncated stream.
        if not is_avro and not content.endswith(_END_OF_STREAM_MARKER):
            raise OSError("no end-of-stream marker")
        frame = pl.read_avro(io.BytesIO(content)) if is_avro else pl.read_ipc_stream(content)
    return ColumnarScan(frame.lazy())


@contextmanager
def _guard_polars_read() -> Iterator[None]:
    """Set Polars' environment flags for one read, and report its errors as a corrupt file.

    Without the flags, Polars panics if any column is an interval or has a time zone such as +05:30.
    """
    with _environment_lock, wrap_corruption_errors(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        added_flags = [flag for flag in _POLARS_ENVIRONMENT_FLAGS if flag not in os.environ]
        os.environ.update(dict.fromkeys(added_flags, "1"))
        pl.Config.reload_env_vars()
        try:
            yield
        finally:
            for flag in added_flags:
                del os.environ[flag]
            pl.Config.reload_env_vars()


def _build_column_names(schema: pl.Schema) -> dict[int, str]:
    """Map column indices to deduplicated names. An unnamed pandas index is included only if it holds times."""
    names = {}
    for index, (name, dtype) in enumerate(schema.items()):
        if not _UNNAMED_INDEX_PATTERN.fullmatch(name):
            names[index] = name
        elif dtype in (pl.Date, pl.Datetime) or (
            isinstance(dtype, pl.Extension) and dtype.ext_name() == "pandas.period"
        ):
            names[index] = "index"
    return dict(zip(names, deduplicate_column_names(list(names.values())), strict=True))


def _format_fixed_offset_times(column: pl.Series) -> pl.Series:
    """Convert times whose zone is a UTC offset, which Polars cannot process, to strings. Other columns pass through."""
    dtype = column.dtype
    if not isinstance(dtype, pl.Datetime):
        return column
    offset_match = _UTC_OFFSET_PATTERN.fullmatch(dtype.time_zone or "")
    if offset_match is None:
        return column
    hours, minutes = offset_match.groups()
    sign = hours[0]
    utc_offset = timedelta(hours=int(hours), minutes=int(sign + minutes))
    local_times = column.to_physical().cast(pl.Datetime(dtype.time_unit)) + utc_offset
    return local_times.dt.to_string(f"%Y-%m-%d %H:%M:%S%.f{hours}:{minutes}")
