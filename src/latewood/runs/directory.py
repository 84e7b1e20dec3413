"""Validation, locking and atomic updates of a run directory, which holds a model with its plan, rows and report.

New files are written to a hidden staging directory inside the run directory, and one rename commits them. They are
then moved to their final paths. The next holder of the lock resumes an interrupted move, so a process that is killed
leaves either the old run or the new one.
"""

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from latewood.core.arguments import format_argument
from latewood.core.atomic_write import copy_permissions
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.output_checks import (
    MODEL_FILENAME,
    PENDING_ROWS,
    PLAN_FILENAME,
    RECORD_FILENAME,
    REPORT_FILENAME,
    ROWS_FILENAME,
    RUN_FILENAMES,
    check_not_connection_string,
    check_not_input,
)
from latewood.data.sharding.store import is_shard_directory
from latewood.io.options import ReadOptions
from latewood.io.sql.urls import is_url
from latewood.runs.inputs import NamedSource, list_sources

_LOCK_FILENAME = ".latewood-lock"
_STAGING_DIRECTORY_NAME = ".latewood-draft"
_COMMITTED_DIRECTORY_NAME = ".latewood-complete"


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` holds a run, even one that lacks some files or whose update was interrupted."""
    return (
        (directory / _COMMITTED_DIRECTORY_NAME).is_dir()
        or all((directory / name).is_file() for name in (RECORD_FILENAME, PLAN_FILENAME, REPORT_FILENAME))
        or all((directory / name).is_file() for name in (RECORD_FILENAME, MODEL_FILENAME))
    )


def require_run_directory(directory: Path) -> None:
    """Raise `LatewoodError` unless `directory` is a run directory."""
    if not is_run_directory(directory):
        raise LatewoodError(
            f'"{directory}" is not a run directory.',
            f"Give the directory that training wrote to with {format_argument('out')}.",
        )


def _is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` is empty, ignoring macOS metadata and the remains of an interrupted first run."""
    ignored_names = (_LOCK_FILENAME, _STAGING_DIRECTORY_NAME, ".DS_Store")
    return directory.is_dir() and all(
        path.name in ignored_names or is_shard_directory(path) for path in directory.iterdir()
    )


def list_run_paths(run_path: Path) -> list[Path]:
    """Return the paths of the files and shard directories of `run_path`, a run directory or a model file."""
    directory = run_path if run_path.is_dir() else run_path.parent
    paths = [directory / name for name in (*RUN_FILENAMES, PENDING_ROWS)]
    paths.extend(filter(is_shard_directory, directory.glob("*")))
    if not run_path.is_dir():
        paths.append(run_path)
    return paths


def list_training_sources(source: Any, options: Mapping[str, Any], plan: Any) -> list[NamedSource]:
    """Return the paths, globs and URLs that `train` reads for `source`, its keyword `options` and `plan`."""
    # A plan.json is not protected as an input, because retraining a run from its plan overwrites that file.
    is_plan_file = isinstance(plan, str | Path) and Path(plan).is_file() and Path(plan).resolve().name != PLAN_FILENAME
    test_option = options.get("test")
    is_test_source = is_url(test_option) or (isinstance(test_option, str | Path) and Path(test_option).exists())
    sources = [source, test_option if is_test_source else None, plan if is_plan_file else None]
    read_options = ReadOptions(table=options.get("table"), query=options.get("query"))
    return list_sources(sources, read_options, tables=options.get("tables"), join=options.get("join"))


def check_destination(output_directory: Path, input_paths: Sequence[Path]) -> None:
    """Check that a new run can be written to `output_directory`.

    Raises:
        LatewoodError: If `output_directory` is a connection string, is neither empty nor a run directory, or is not
            writable; or if the run would overwrite or delete one of `input_paths`.
    """
    check_not_connection_string(output_directory)
    if output_directory.exists() and not (is_run_directory(output_directory) or _is_empty_directory(output_directory)):
        raise LatewoodError(
            f'"{output_directory}" exists and is not a run directory, so it is not overwritten.',
            f"Choose a new or empty directory for {format_argument('out')}.",
        )
    for name in (*RUN_FILENAMES, PENDING_ROWS):
        check_not_input(output_directory / name, input_paths)
    for path in map(Path.resolve, input_paths):
        if is_shard_directory(path.parent) and path.parent.parent == output_directory.resolve():
            check_not_input(path, [path])  # A new run deletes the shards of the old one.
    absolute_path = output_directory.absolute()
    existing_ancestor = next(path for path in (absolute_path, *absolute_path.parents) if path.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        raise LatewoodError(f'"{output_directory}" cannot be written to.', f"Choose another {format_argument('out')}.")


@contextmanager
def lock_directory(run_directory: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `run_directory`, after creating it and completing any interrupted update.

    Raises:
        filelock.Timeout: If `blocking` is false and the lock is already held.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(run_directory / _LOCK_FILENAME, timeout=-1 if blocking else 0):
        _move_committed_files(run_directory)
        yield


def recover_directory(run_directory: Path) -> None:
    """Complete an interrupted update of `run_directory`. Readers call this instead of taking the lock.

    If the lock is held, this blocks only when there is no model file to read yet.
    """
    if (run_directory / _COMMITTED_DIRECTORY_NAME).is_dir():
        has_model = (run_directory / MODEL_FILENAME).exists()
        with suppress(Timeout), lock_directory(run_directory, blocking=not has_model):
            pass


@contextmanager
def open_staging_directory(run_directory: Path) -> Iterator[Path]:
    """Yield an empty directory whose files replace those of `run_directory` if the block exits without an error.

    The caller must hold the lock of `run_directory`.
    """
    staging_directory = run_directory / _STAGING_DIRECTORY_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(mode=0o700)  # Private until each file has the mode of the one that it replaces.
    try:
        yield staging_directory
        for path in staging_directory.iterdir():
            with path.open("rb+") as file:
                copy_permissions(run_directory / path.name, path)
                os.fsync(file.fileno())
        copy_permissions(run_directory, staging_directory)
        staging_directory.rename(run_directory / _COMMITTED_DIRECTORY_NAME)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    _move_committed_files(run_directory)


def _move_committed_files(run_directory: Path) -> None:
    committed_directory = run_directory / _COMMITTED_DIRECTORY_NAME
    if not committed_directory.is_dir():
        return
    # A new rows file invalidates the old pending rows. The new ones move last, so that a resumed move keeps them.
    if (committed_directory / ROWS_FILENAME).exists():
        (run_directory / PENDING_ROWS).unlink(missing_ok=True)
    for path in sorted(committed_directory.iterdir(), key=lambda path: (path.name == PENDING_ROWS, path.name)):
        path.replace(run_directory / path.name)
    committed_directory.rmdir()
    _remove_unused_shards(run_directory)


def _remove_unused_shards(run_directory: Path) -> None:
    """Delete the shard directories that run.json does not reference."""
    for path in filter(is_shard_directory, run_directory.iterdir()):
        if path.suffix:  # A suffix marks a partial directory, which another process may still be writing.
            is_in_use = time.time() - path.stat().st_mtime < SECONDS_PER_DAY
        else:
            is_in_use = path.name.encode() in (run_directory / RECORD_FILENAME).read_bytes()
        if not is_in_use:
            shutil.rmtree(path, ignore_errors=True)
