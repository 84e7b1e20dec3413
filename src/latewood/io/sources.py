"""Resolution of the user's paths, globs and database URLs into the sources that make up one table."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.io.delta import DeltaTable
from latewood.io.discovery import check_outside_table_formats, expand_path
from latewood.io.hive import HivePartitionedTable, read_partition_values
from latewood.io.sql.urls import is_url

ResolvedSource = Path | str | DeltaTable | HivePartitionedTable  # A string is a database URL.


def is_path_source(source: object) -> bool:
    """Return whether `source` is a path, glob or URL, or a non-empty list or tuple of them, and not in-memory data."""
    if isinstance(source, list | tuple):
        return bool(source) and all(isinstance(location, str | os.PathLike) for location in source)
    return isinstance(source, str | os.PathLike)


def list_source_paths(source: Any) -> list[Path]:
    """List the local paths that a source reads.

    Args:
        source: A path, glob or URL, or a list of them.

    Returns:
        The data files. A Delta table contributes its directory and its Parquet files, and a database URL nothing.
    """
    paths: list[Path] = []
    for resolved in _expand_locations(source):
        if isinstance(resolved, DeltaTable):
            paths += [resolved.path, *resolved.path.rglob("*.parquet")]
        elif isinstance(resolved, Path):
            paths.append(resolved)
    return paths


def resolve_sources(source: Any, expected_columns: Collection[str] = ()) -> list[ResolvedSource]:
    """Expand `source` into the units for which column formats are inferred separately.

    Each file, database or Delta table is one unit, except that Hive-partitioned files form a single unit.

    Args:
        source: A path, glob or URL, or a list of them.
        expected_columns: The columns that a fitted model expects. A single file that is named directly gets only these
            partition columns from its path.

    Raises:
        LatewoodError: If a path matches no file, or the files belong to a table format such as Iceberg.
    """
    expanded = _expand_locations(source)
    paths = [resolved for resolved in expanded if isinstance(resolved, Path)]
    if not paths:
        return list(expanded)
    is_single_named_file = len(expanded) == 1 and Path(_list_locations(source)[0]).expanduser() == paths[0]
    if not is_single_named_file:  # A shell may have expanded a glob, which `expand_path` then never saw.
        check_outside_table_formats(paths)
    partitions = read_partition_values(paths, expected_columns, only_expected=is_single_named_file)
    if not partitions.width:
        return list(expanded)
    other_sources = [resolved for resolved in expanded if not isinstance(resolved, Path)]
    return [HivePartitionedTable(paths, partitions), *other_sources]


def check_same_columns(source_name: str, columns: Collection[str], first_columns: Collection[str]) -> None:
    """Check that one file of a table has the same column names as its first file, in any order.

    Args:
        source_name: The file's name, for the error message.
        columns: The file's column names.
        first_columns: The first file's column names.

    Raises:
        LatewoodError: If the names differ.
    """
    if mismatched_names := set(columns).symmetric_difference(first_columns):
        quoted_names = format_quoted_names(sorted(mismatched_names))
        raise LatewoodError(
            f'"{source_name}" and the first file differ in the columns {quoted_names}.',
            "Give files with the same columns.",
        )


def _list_locations(source: Any) -> Sequence[Any]:
    return source if isinstance(source, list | tuple) else [source]


def _expand_locations(source: Any) -> list[Path | str | DeltaTable]:
    expanded: list[Path | str | DeltaTable] = []
    for location in _list_locations(source):
        expanded += [location] if is_url(location) else expand_path(Path(location))
    return expanded
