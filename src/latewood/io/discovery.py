"""Expansion of paths, globs and directories into data files and Delta tables."""

import glob
import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from latewood.core.errors import LatewoodError
from latewood.io.delta import DELTA_LOG_DIRECTORY, DeltaTable

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# Marker and metadata files that Spark, Hadoop, Dask and Databricks write next to the data files.
_WRITER_METADATA = re.compile(r"_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)")
# Formats whose directories keep deleted rows, each with a glob that matches its metadata from the table's root.
_TABLE_FORMATS = {
    "Delta Lake": DELTA_LOG_DIRECTORY,
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "DuckLake": "ducklake-*.parquet",
    "Paimon": "snapshot/snapshot-*",
}


def expand_path(source: Path) -> list[Path] | list[DeltaTable]:
    """Expand a path into the data files or the Delta table that it refers to.

    Args:
        source: A file, a directory of Parquet files at any depth, a Delta table's directory, or a glob.

    Returns:
        The Delta table, or the files in natural order (`part-2` before `part-10`).

    Raises:
        LatewoodError: If no regular file matches, a directory holds files other than Parquet, or the files belong to a
            table format such as Iceberg.
    """
    path = source.expanduser()
    if path.is_file():
        return [path]
    if (path / DELTA_LOG_DIRECTORY).is_dir():
        return [DeltaTable(path)]
    matches = [path] if path.exists() else _match_glob(path)
    if not matches:
        suggestions = get_close_matches(path.name, [sibling.name for sibling in path.parent.glob("*")], n=1)
        raise LatewoodError(
            f'there is no file "{source}".',
            f'Did you mean "{source.parent / suggestions[0]}"?' if suggestions else "Check the path.",
        )
    files = [match for match in matches if not match.is_dir()]
    check_outside_table_formats(files)
    matched_ancestors = {parent for file in files for parent in file.parents}
    for match in matches:
        if match.is_dir() and match not in matched_ancestors and path.name != "**":
            files += _list_parquet_files(match)
    if not files or not all(file.is_file() for file in files):
        raise LatewoodError(f'"{source}" is not a regular file, and holds none.', "Name a saved table.")
    # A symbolic link such as `latest` can match a file twice. The direct path sorts last, so it is the one retained.
    links_first = sorted(files, key=lambda file: file.resolve() == file.absolute())
    files_by_target = {file.resolve(): file for file in links_first}
    return sorted(files_by_target.values(), key=_build_natural_sort_key)


def check_outside_table_formats(files: Iterable[Path]) -> None:
    """Reject Parquet files that belong to a table format, in which only the log says which files are current.

    Args:
        files: The data files that are about to be read as one table.

    Raises:
        LatewoodError: If a directory above one of the Parquet files is the root of such a table.
    """
    directories = {file.parent for file in files if file.suffix.casefold() in _PARQUET_SUFFIXES}
    resolved_directories = {directory.resolve() for directory in directories}
    ancestors = {parent for directory in resolved_directories for parent in directory.parents}
    for root in sorted(resolved_directories | ancestors):
        for table_format, pattern in _TABLE_FORMATS.items():
            if any(root.glob(pattern)):
                raise LatewoodError(
                    f'"{root}" is a table in {table_format} format, so its Parquet files may hold deleted rows.',
                    f'Pass the directory "{root}" itself.'
                    if pattern == DELTA_LOG_DIRECTORY
                    else "Export its current snapshot to Parquet outside that directory, and pass the export.",
                )


def _match_glob(pattern: Path) -> list[Path]:
    """Return the paths that match `pattern`, except writer metadata that the pattern does not name literally."""
    if any("**" in part and part != "**" for part in pattern.parts):
        raise LatewoodError(
            f'"**" in "{pattern}" is not a whole path component.', "Write a recursive glob like 'sales/**/*.parquet'."
        )
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [
        match
        for match in matches
        if not any(_WRITER_METADATA.fullmatch(part) for part in set(match.parts).difference(pattern.parts))
    ]


def _list_parquet_files(directory: Path) -> list[Path]:
    """List the files below `directory`, which must all be Parquet.

    Like Spark, this skips names that start with a dot, and names that start with an underscore and are not partitions.
    """
    relative_paths = map(Path, glob.glob("**", root_dir=directory, recursive=True))  # noqa: PTH207
    visible_paths = [
        path for path in relative_paths if not any(part.startswith("_") and "=" not in part for part in path.parts)
    ]
    files = [directory / path for path in visible_paths if (directory / path).is_file()]
    check_outside_table_formats(files)
    suffix_counts = Counter(file.suffix for file in files)
    if any(suffix.casefold() not in _PARQUET_SUFFIXES for suffix in suffix_counts):
        pattern = Path(glob.escape(str(directory)), "**", f"*{suffix_counts.most_common(1)[0][0]}")
        raise LatewoodError(
            f'"{directory}" is a directory with files other than Parquet.', f"Name its tables, as in '{pattern}'."
        )
    return files


def _build_natural_sort_key(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
