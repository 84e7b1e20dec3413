"""Recording the sources that a run was trained or updated from, so that no later command overwrites one."""

import glob
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from latewood.core.errors import LatewoodError
from latewood.core.output_checks import RECORD_FILENAME
from latewood.core.passwords import redact_passwords
from latewood.io.options import ReadOptions
from latewood.io.sql.connection import open_session
from latewood.io.sql.urls import is_database_file, is_url
from latewood.runs.inputs import NamedSource


@dataclass(frozen=True)
class RecordedInput:
    """One source of a run, as stored in run.json.

    Attributes:
        name: The path, glob or URL as the user passed it, with passwords redacted.
        working_directory: The absolute directory against which a relative `name` was resolved.
        run_directory: The absolute path of the run when the source was recorded.
        query: The SQL query, if the source is a database.
    """

    name: str
    working_directory: str
    run_directory: str
    query: str | None = None


@dataclass(frozen=True)
class _PartialRunRecord:
    """The only fields of `RunRecord` that this module decodes."""

    command: str
    inputs: tuple[RecordedInput, ...] = ()


@dataclass(frozen=True)
class _RecordEnvelope:
    run: _PartialRunRecord


def record_inputs(sources: Iterable[NamedSource], run_directory: Path) -> tuple[RecordedInput, ...]:
    """Convert `sources` to the entries that the record of `run_directory` stores."""
    return tuple(
        RecordedInput(
            name=redact_passwords(location) if is_url(location) else str(location),
            working_directory=str(Path.cwd()),
            run_directory=str(run_directory.resolve()),
            query=_resolve_query(location, options),
        )
        for location, options in sources
    )


def _resolve_query(location: str | Path, options: ReadOptions) -> str | None:
    """Return the SQL query that reads `location`, or None if it is not a readable database.

    The query names the table even if `options` do not, because the database may gain other tables.
    """
    with suppress(LatewoodError, OSError):  # Reading reports these, with more context.
        if is_url(location) or is_database_file(Path(location)):
            with open_session(location, read_only=True) as session:
                return redact_passwords(session.build_query(options))
    return None


def read_recorded_sources(run_path: Path) -> list[NamedSource]:
    """Return the recorded sources of `run_path`, which is a run directory or a model file in one."""
    resolved_path = run_path.expanduser().resolve()
    directory = resolved_path if resolved_path.is_dir() else resolved_path.parent
    try:
        document = msgspec.json.decode((directory / RECORD_FILENAME).read_bytes(), type=_RecordEnvelope)
    except (OSError, UnicodeError, msgspec.DecodeError):  # A model is usable without its record.
        return []
    if not document.run.inputs:
        return _list_command_files(document.run.command, directory)
    return [
        (location, ReadOptions(query=recorded.query))
        for recorded in document.run.inputs
        for location in dict.fromkeys(_iter_input_locations(recorded, directory))
    ]


def _list_command_files(command: str, run_directory: Path) -> list[NamedSource]:
    """Return the arguments of `command` that are files, relative to the working directory or the run's parent.

    A run in format 2 records only its command line, and not its inputs.
    """
    paths = (base / argument for argument in shlex.split(command) for base in (Path(), run_directory.parent))
    # Path.is_file raises for an argument that is too long for a file name.
    return [(path, ReadOptions()) for path in paths if os.path.isfile(path)]  # noqa: PTH113


def _iter_input_locations(recorded: RecordedInput, run_directory: Path) -> Iterator[str | Path]:
    """Yield the source's recorded location and, if the run has moved, the same location relative to the run."""
    if is_url(recorded.name):
        yield recorded.name
        return
    path = Path(recorded.working_directory, recorded.name)
    if not path.exists() and glob.has_magic(recorded.name):
        path = Path(glob.escape(recorded.working_directory), recorded.name)
    yield path
    if str(run_directory) != recorded.run_directory:
        with suppress(ValueError):  # Paths on two Windows drives have no relative path.
            yield run_directory / os.path.relpath(path, recorded.run_directory)
