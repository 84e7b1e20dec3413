"""Listing the files and database tables that a command reads, so that no output overwrites one."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latewood.core.errors import LatewoodError
from latewood.io.options import ReadOptions
from latewood.io.sources import is_path_source, list_source_paths
from latewood.io.sql.tables import DatabaseSource, list_referenced_files
from latewood.io.sql.urls import is_database_file, is_url
from latewood.relational.specs import parse_table_specs

# A location and the options for reading it. A `str` is a database URL, and a `Path` may be a glob.
NamedSource = tuple[str | Path, ReadOptions]


@dataclass(frozen=True, repr=False)
class CommandInputs:
    """Everything that a command reads.

    Attributes:
        paths: Files, directories and globs.
        databases: Each database's URL or file, with the options that select its rows.
    """

    paths: tuple[Path, ...]
    databases: tuple[DatabaseSource, ...]


def list_sources(
    sources: Iterable[Any], options: ReadOptions | None = None, *, tables: Any = None, join: Any = ()
) -> list[NamedSource]:
    """Return each path, glob and URL in the arguments of a command.

    Args:
        sources: Paths, globs, URLs or lists of them. Frames and None are ignored.
        options: The options with which `sources` are read.
        tables: Related tables, as `train` takes them. A TOML file is an input too.
        join: Additional related tables, as `train` takes them.
    """
    entries = [(source, options or ReadOptions()) for source in sources]
    entries += [(spec.source, spec.read_options) for spec in parse_table_specs(tables, join)]
    if isinstance(tables, Path | str) and not is_url(tables):
        entries.append((tables, ReadOptions()))
    return [
        (location if is_url(location) else Path(location).expanduser(), source_options)
        for source, source_options in entries
        if is_path_source(source)
        for location in (source if isinstance(source, list | tuple) else [source])
    ]


def collect_inputs(sources: Iterable[NamedSource]) -> CommandInputs:
    """Expand `sources` to every file and database that reading them opens."""
    paths: list[Path] = []
    databases: list[DatabaseSource] = []
    for location, options in sources:
        if isinstance(location, str):
            databases.append((location, options))
            continue
        paths.append(location)
        with suppress(LatewoodError, OSError):  # Reading reports a missing file, with more context.
            files = list_source_paths(location)
            paths += files
            databases += [(file, options) for file in files if is_database_file(file)]
    for database, options in databases:
        with suppress(LatewoodError):
            paths += list_referenced_files(database, options)
    return CommandInputs(tuple(paths), tuple(databases))
