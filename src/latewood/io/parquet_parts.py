"""Row ranges of Parquet files and Delta tables, for reading a large table in parallel."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import polars as pl

from latewood.io.dataframe import ALL_COLUMNS, ColumnSelection
from latewood.io.delta import DeltaTable
from latewood.io.hive import HivePartitionedTable, add_partition_columns
from latewood.io.parquet import PARQUET_SIGNATURE, ColumnarFileScan, ColumnarScan
from latewood.io.sources import is_path_source, resolve_sources
from latewood.io.streams import add_path_to_errors, open_binary_file


@dataclass(frozen=True)
class _ParquetFile:
    """A file that is presumed to be Parquet, with the same `path` and `open_scan` as `DeltaTable`."""

    path: Path

    def has_magic_number(self) -> bool:
        with add_path_to_errors(self.path), open_binary_file(self.path) as stream:
            return stream.read(4) == PARQUET_SIGNATURE

    @contextmanager
    def open_scan(self) -> Iterator[ColumnarScan]:
        with add_path_to_errors(self.path), open_binary_file(self.path) as stream:
            yield ColumnarFileScan(stream, is_parquet=True)


@dataclass(frozen=True, eq=False)
class ParquetPart:
    """A range of rows that any process with access to the path can read.

    Attributes:
        source: The file or Delta table that holds the rows.
        partition_values: One row with the file's Hive partition values, or an empty frame.
        start_index: Index of the first row in `source`.
        row_count: Number of rows.
        column_count: Number of columns, including partition columns.
    """

    source: _ParquetFile | DeltaTable
    partition_values: pl.DataFrame
    start_index: int
    row_count: int
    column_count: int

    @property
    def path(self) -> Path:
        """The path of the file or of the Delta table's directory."""
        return self.source.path

    def read_rows(self, selection: ColumnSelection = ALL_COLUMNS) -> pl.DataFrame:
        """Read the columns in `selection`, including partition columns, without normalizing or parsing them."""
        with self.source.open_scan() as scan:
            chunk = scan.read_rows(selection, self.start_index, self.row_count)
        return add_partition_columns(chunk, self.partition_values, selection)


def split_into_parquet_parts(
    source: Any, max_element_count: int, expected_columns: Collection[str] = ()
) -> list[ParquetPart]:
    """Split a table into consecutive row ranges. Only metadata is read.

    Args:
        source: Anything that `read_table` takes.
        max_element_count: Limit on a part's rows times its columns, up to rounding to a number of rows.
        expected_columns: The columns that a fitted model expects, which may be Hive partitions at any depth.

    Returns:
        The parts in row order, or an empty list unless every source is a Parquet file or a Delta table.
    """
    if not is_path_source(source):
        return []
    scannables: list[tuple[_ParquetFile | DeltaTable, pl.DataFrame]] = []
    for resolved in resolve_sources(source, expected_columns):
        if isinstance(resolved, HivePartitionedTable):
            files = [_ParquetFile(path.absolute()) for path in resolved.paths]
            scannables += zip(files, resolved.partitions.iter_slices(1), strict=True)
        elif isinstance(resolved, DeltaTable):
            scannables.append((resolved.pin_version(), pl.DataFrame()))
        elif isinstance(resolved, Path):
            scannables.append((_ParquetFile(resolved.absolute()), pl.DataFrame()))
        else:
            return []
    parts = []
    for scannable, partition in scannables:
        if isinstance(scannable, _ParquetFile) and not scannable.has_magic_number():
            return []
        with scannable.open_scan() as scan:
            column_count = len({*scan.names_by_index.values(), *partition.columns})
        part_count = math.ceil(scan.row_count * column_count / max_element_count)
        offsets = [scan.row_count * index // max(part_count, 1) for index in range(part_count + 1)]
        parts += [
            ParquetPart(scannable, partition, start, end - start, column_count) for start, end in pairwise(offsets)
        ]
    return parts
