"""Hive partitioning: columns that are stored as `name=value` directories above a table's files.

Polars' own parser is not used: it reads `007` as 7, overwrites a column that the file stores, takes directories above
the data set for partitions, and does not apply to CSV or JSON.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from latewood.io.column_names import deduplicate_column_names, normalize_column_name
from latewood.io.dataframe import ColumnSelection, build_frame

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class HivePartitionedTable:
    """Files that form one Hive-partitioned table.

    Attributes:
        paths: The data files.
        partitions: The partition values, with one row for each of `paths`.
    """

    paths: Sequence[Path]
    partitions: pl.DataFrame

    def __str__(self) -> str:
        return str(self.paths[0])


def read_partition_values(
    paths: Sequence[Path], expected_columns: Collection[str], *, only_expected: bool
) -> pl.DataFrame:
    """Read each file's partition values from its path.

    Args:
        paths: At least one file.
        expected_columns: Columns to take from any directory. Others come only from those below the data set's root,
            which is the deepest common directory that is not a partition.
        only_expected: Whether to omit the partition columns that are not in `expected_columns`.

    Returns:
        One row for each path. A column is Int64 if that preserves the text of every value, and otherwise String.
    """
    directories = [Path(os.path.normpath(path.absolute())).parent for path in paths]
    root = Path(os.path.commonpath(directories))
    while "=" in root.name:
        root = root.parent
    expected_keys = set(map(normalize_column_name, expected_columns))
    rows = []
    for directory in directories:
        row = {}
        for depth, part in enumerate(directory.parts):
            name, separator, value = map(unquote, part.partition("="))
            if not name or not separator:
                continue
            is_below_root = depth >= len(root.parts)
            if normalize_column_name(name) in expected_keys or (is_below_root and not only_expected):
                row[name] = None if value == _NULL_VALUE else value
        rows.append(row)
    keys = list(dict.fromkeys(key for row in rows for key in row))
    columns = [
        pl.Series(name, [row.get(key) for row in rows], pl.String)
        for key, name in zip(keys, deduplicate_column_names(keys), strict=True)
    ]
    return build_frame([_cast_to_integers_if_lossless(column) for column in columns], len(paths))


def _cast_to_integers_if_lossless(texts: pl.Series) -> pl.Series:
    integers = texts.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(texts) else texts


def add_partition_columns(chunk: pl.DataFrame, partition: pl.DataFrame, selection: ColumnSelection) -> pl.DataFrame:
    """Append a file's partition values to its rows. A column that the file stores takes precedence.

    Args:
        chunk: Rows of the file.
        partition: The file's row of partition values.
        selection: The columns to read.
    """
    stored_keys = set(map(normalize_column_name, chunk.columns))
    new_columns = [
        column
        for column in partition
        if column.name in selection and normalize_column_name(column.name) not in stored_keys
    ]
    return build_frame([*chunk, *(column.new_from_index(0, chunk.height) for column in new_columns)], chunk.height)
