"""Reading one source of any format as a stream of raw frames.

A *raw frame* is a chunk of data rows with unique column names and normalized dtypes, whose strings have not yet been
parsed into numbers or dates. A file's format is detected from its first bytes and not from its suffix.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from latewood.core.errors import LatewoodError
from latewood.io.column_names import deduplicate_column_names
from latewood.io.csv import open_delimited_file
from latewood.io.dataframe import ALL_COLUMNS, ColumnSelection, build_frame, copy_buffers, normalize_dtype, to_polars
from latewood.io.delta import DeltaTable
from latewood.io.excel_outliers import remove_outlier_cells
from latewood.io.header_detection import TableLayout
from latewood.io.hive import HivePartitionedTable, add_partition_columns
from latewood.io.json_records import detect_json_layout, parse_json_array, parse_json_lines
from latewood.io.options import (
    MAX_COMPRESSION_RATIO,
    MAX_DECOMPRESSED_BYTES,
    MAX_VALUE_LENGTH,
    RATIO_CHECK_MIN_BYTES,
    ReadOptions,
    build_size_limit_error,
)
from latewood.io.parquet import PARQUET_SIGNATURE, ColumnarFileScan, ColumnarScan, load_avro_or_ipc_stream
from latewood.io.row_filters import drop_empty_and_header_rows, drop_footer_rows
from latewood.io.sources import check_same_columns
from latewood.io.sql.tables import read_database
from latewood.io.sql.urls import detect_file_dialect, is_url
from latewood.io.streams import (
    ZIP_SIGNATURE,
    StreamOpener,
    add_path_to_errors,
    build_decompressing_opener,
    check_supported_format,
    detect_encoding,
    open_binary_file,
    read_text_blocks,
)

_JSON_CHUNK_LENGTH = 2**22  # Characters.
_SMALL_CHUNK_ROW_COUNT = 100  # A chunk of at most this many rows joins the previous one, as context for a footer.
_FEATHER_SIGNATURE = b"ARROW1"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_AVRO_SIGNATURE = b"Obj\x01"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"


@dataclass
class FileMetadata:
    """What `read_raw_frames` records about a source. It is complete once the last frame has been consumed.

    Attributes:
        dropped_row_counts: Number of rows that were not data, by reason, such as "title row".
        separator: The field separator of a delimited file, or None for another source.
        has_header: Whether the source names its columns.
        is_typed: Whether the source distinguishes text from numbers. False for delimited files and workbooks.
        ambiguous_null_rows: The rows in which a null may be an xls error cell or a field lost to truncation, or None
            if there are no such rows.
        unnamed_columns: The generated names of the columns that have no name in the header.
        column_names: The names of all columns of the latest chunk, selected or not.
    """

    dropped_row_counts: Counter[str] = field(default_factory=Counter)
    separator: str | None = None
    has_header: bool = True
    is_typed: bool = True
    ambiguous_null_rows: slice | None = None
    unnamed_columns: list[str] = field(default_factory=list)
    column_names: list[str] = field(default_factory=list)


def read_raw_frames(
    source: Any, options: ReadOptions, metadata: FileMetadata, in_memory: bool, selection: ColumnSelection = ALL_COLUMNS
) -> Iterator[pl.DataFrame]:
    """Yield the rows of one source in at least one raw frame.

    Args:
        source: A `ResolvedSource`, or in-memory data that `to_polars` accepts.
        options: The user's reading options.
        metadata: Updated in place as the source is read.
        in_memory: Whether the caller holds all frames at once. Absolute size limits then apply, and float columns are
            not normalized, so that infinity can be distinguished from null.
        selection: The columns to read. A file without a header yields all of them, since only their count identifies
            them.

    Raises:
        LatewoodError: If the source is malformed, corrupt, too large or in an unsupported format.
    """
    if is_url(source):
        for frame in _read_database_frames(source, options, metadata, selection):
            yield _normalize_frame(frame, selection, keep_floats=in_memory)
    elif isinstance(source, HivePartitionedTable):
        yield from _read_partitioned_table(source, options, metadata, in_memory, selection)
    elif isinstance(source, DeltaTable):
        with source.open_scan() as scan:
            for frame in _read_scan(scan, metadata, in_memory, selection):
                yield _normalize_frame(frame, selection, keep_floats=in_memory)
    elif isinstance(source, Path):
        with add_path_to_errors(source):
            for frame in _read_file(source, options, metadata, in_memory, selection):
                yield _normalize_frame(frame, selection if metadata.has_header else ALL_COLUMNS, keep_floats=in_memory)
    else:
        frame = to_polars(source, selection, column_names_out=metadata.column_names)
        frame = _normalize_frame(frame, selection, keep_floats=in_memory)
        yield copy_buffers(frame) if in_memory else frame


def _normalize_frame(frame: pl.DataFrame, selection: ColumnSelection, keep_floats: bool) -> pl.DataFrame:
    """Normalize the dtypes of all but the passthrough columns, and reject strings that are too long."""
    columns = []
    for column in frame:
        keep_dtype = selection.is_passthrough(column.name) or (keep_floats and column.dtype.is_float())
        columns.append(column if keep_dtype else normalize_dtype(column))
    for column in columns:
        if column.dtype == pl.String and _has_long_value(column):
            raise LatewoodError(
                f'"{column.name}" has a value of over {MAX_VALUE_LENGTH:,} characters.',
                "Shorten it, or look for a quote that is never closed.",
            )
    return build_frame(columns, frame.height)


def _has_long_value(column: pl.Series) -> bool:
    # Byte lengths are an upper bound on character counts, and much cheaper to compute.
    return column.str.len_bytes().gt(MAX_VALUE_LENGTH).any() and column.str.len_chars().gt(MAX_VALUE_LENGTH).any()


def _read_partitioned_table(
    table: HivePartitionedTable,
    options: ReadOptions,
    metadata: FileMetadata,
    in_memory: bool,
    selection: ColumnSelection,
) -> Iterator[pl.DataFrame]:
    """Read each file of `table` in turn, and append its partition columns."""
    first_column_names: set[str] | None = None
    for path, partition in zip(table.paths, table.partitions.iter_slices(1), strict=True):
        column_names: set[str] = set()
        for chunk in read_raw_frames(path, options, metadata, in_memory, selection):
            frame = add_partition_columns(chunk, partition, selection if metadata.has_header else ALL_COLUMNS)
            metadata.column_names = list(dict.fromkeys([*metadata.column_names, *partition.columns]))
            column_names.update(frame.columns)
            yield frame
        first_column_names = first_column_names or column_names
        check_same_columns(str(path), column_names, first_column_names)


def _read_scan(
    scan: ColumnarScan, metadata: FileMetadata, in_memory: bool, selection: ColumnSelection
) -> Iterator[pl.DataFrame]:
    metadata.column_names = list(scan.names_by_index.values())
    return scan.read_chunks(selection, in_memory=in_memory)


def _read_database_frames(
    database: str | Path, options: ReadOptions, metadata: FileMetadata, selection: ColumnSelection
) -> Iterator[pl.DataFrame]:
    for chunk in read_database(database, options):
        yield to_polars(chunk, selection, column_names_out=metadata.column_names)


def _read_file(
    path: Path, options: ReadOptions, metadata: FileMetadata, in_memory: bool, selection: ColumnSelection
) -> Iterator[pl.DataFrame]:
    """Decompress a file if necessary, and dispatch to the reader for its format."""
    file_size = path.stat().st_size
    max_bytes = max(RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * file_size)
    if in_memory:
        max_bytes = min(max_bytes, MAX_DECOMPRESSED_BYTES)
    open_decompressed = build_decompressing_opener(path, max_bytes)
    is_compressed = open_decompressed is not None
    open_stream = open_decompressed or partial(open_binary_file, path)
    with open_stream() as stream:
        first_bytes = stream.read(512)

    # Databases, Parquet and Feather are read selectively, so the size of the file itself is not limited.
    if detect_file_dialect(first_bytes[:64]) and not is_compressed:
        yield from _read_database_frames(path, options, metadata, selection)
        return
    if first_bytes.startswith((PARQUET_SIGNATURE, _FEATHER_SIGNATURE)):
        with open_stream() as stream:
            seekable_stream = io.BytesIO(stream.read()) if is_compressed else stream
            file_scan = ColumnarFileScan(seekable_stream, is_parquet=first_bytes.startswith(PARQUET_SIGNATURE))
            yield from _read_scan(file_scan, metadata, in_memory, selection)
        return

    check_supported_format(first_bytes)
    if file_size > max_bytes:
        raise build_size_limit_error("the content")
    if first_bytes.startswith((_ARROW_STREAM_SIGNATURE, _AVRO_SIGNATURE)):
        with open_stream() as stream:
            scan = load_avro_or_ipc_stream(stream.read(), is_avro=first_bytes.startswith(_AVRO_SIGNATURE))
        yield from _read_scan(scan, metadata, in_memory, selection)
    elif first_bytes.startswith((ZIP_SIGNATURE, _XLS_SIGNATURE)):
        yield from _read_workbook(open_stream, max_bytes, options, metadata, selection)
    else:
        yield from _read_text_file(open_stream, first_bytes, options, metadata, selection)


def _read_workbook(
    open_stream: StreamOpener, max_bytes: int, options: ReadOptions, metadata: FileMetadata, selection: ColumnSelection
) -> Iterator[pl.DataFrame]:
    from latewood.io.excel import read_sheet  # Imported here so that other formats do not load Calamine.

    with open_stream() as stream:
        content = stream.read()
    is_xls = content.startswith(_XLS_SIGNATURE)
    if not is_xls:
        content, removed_cell_count = remove_outlier_cells(content, max_bytes)
        metadata.dropped_row_counts["outlier cell"] = removed_cell_count
    metadata.ambiguous_null_rows = slice(None) if is_xls else None
    table = read_sheet(content, options)
    yield from _read_data_rows(table.layout, lambda: [table.frame], metadata, selection)


def _read_text_file(
    open_stream: StreamOpener,
    first_bytes: bytes,
    options: ReadOptions,
    metadata: FileMetadata,
    selection: ColumnSelection,
) -> Iterator[pl.DataFrame]:
    """Read JSON Lines, a JSON array or delimited text."""
    read_blocks = partial(read_text_blocks, open_stream, options.encoding or detect_encoding(open_stream))
    json_layout = detect_json_layout(first_bytes)
    if json_layout == "lines":
        for records in parse_json_lines(read_blocks(_JSON_CHUNK_LENGTH)):
            yield to_polars(records, selection, column_names_out=metadata.column_names)
    elif json_layout == "array":
        yield to_polars(parse_json_array("".join(read_blocks(None))), selection, column_names_out=metadata.column_names)
    else:
        file = open_delimited_file(read_blocks, options)
        metadata.separator = file.separator
        yield from _read_data_rows(file.layout, file.read_chunks, metadata, selection)
        metadata.ambiguous_null_rows = slice(-1, None) if file.is_truncated else None


def _read_data_rows(
    layout: TableLayout,
    read_chunks: Callable[[], Iterable[pl.DataFrame]],
    metadata: FileMetadata,
    selection: ColumnSelection,
) -> Iterator[pl.DataFrame]:
    """Name the columns of a delimited file or a sheet, and drop its empty rows, repeated headers and footer."""
    column_names = deduplicate_column_names(layout.column_names)
    metadata.column_names = column_names
    metadata.has_header = layout.has_header
    metadata.is_typed = False
    metadata.dropped_row_counts["title row"] = layout.title_row_count
    metadata.dropped_row_counts["units row"] = int(layout.has_units_row)
    metadata.unnamed_columns = [
        name for name, header_name in zip(column_names, layout.column_names, strict=True) if not header_name
    ]
    if not layout.has_header:
        selection = ALL_COLUMNS
    # Each chunk is buffered until the next one arrives, because only the last can have a footer.
    buffered_rows = pl.DataFrame(schema=dict.fromkeys(column_names, pl.String))
    for chunk in read_chunks():
        chunk.columns = column_names
        rows = drop_empty_and_header_rows(chunk, layout.column_names, metadata.dropped_row_counts)
        if buffered_rows.height and rows.height > _SMALL_CHUNK_ROW_COUNT:
            yield to_polars(buffered_rows, selection)
            buffered_rows = buffered_rows.clear()
        buffered_rows = pl.concat([buffered_rows, rows]) if buffered_rows.height else rows
    yield to_polars(drop_footer_rows(buffered_rows, read_chunks, metadata.dropped_row_counts), selection)
