"""Checks that an output overwrites no input, no file of a run and no file of another format.

A run is the directory that training writes. Each check raises `LatewoodError` to refuse a path.
"""

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.passwords import is_connection_string

MODEL_FILENAME = "model.lw"
PLAN_FILENAME = "plan.json"
REPORT_FILENAME = "report.html"
RECORD_FILENAME = "run.json"
ROWS_FILENAME = "rows.parquet"
PENDING_ROWS = "pending.parquet"  # Optional, so not in `RUN_FILENAMES`.
RUN_FILENAMES = (MODEL_FILENAME, PLAN_FILENAME, REPORT_FILENAME, RECORD_FILENAME, ROWS_FILENAME)

# Patterns for the magic bytes of each format that may be written under any suffix.
_SIGNATURES = {".lw": rb"PK\x03\x04.{26}model\.json", ".onnx": rb"\x08", ".png": rb"\x89PNG"}


def check_not_connection_string(path: Path) -> None:
    """Refuse a `path` that is a URL or a connection string, whose password would become part of a file name."""
    if is_connection_string(path):
        raise LatewoodError("only predictions can be written to a database.", f"Give {format_argument('out')} a path.")


def check_not_input(path: Path, input_paths: Iterable[Path]) -> None:
    """Refuse a `path` that is one of `input_paths` under any name, or would be read with a directory or glob."""
    input_paths = list(input_paths)
    if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise LatewoodError(
            f'"{path}" is an input, and would be overwritten.', f"Choose another {format_argument('out')}."
        )
    # `path` may be a symbolic link, so both its target and the link itself are checked.
    locations = {path.resolve(), path.parent.resolve() / path.name}
    for input_path in input_paths:
        is_glob = glob.has_magic(str(input_path)) and not input_path.exists()
        if not (is_glob or input_path.is_dir()):
            continue
        if any(_is_under_pattern(location.parts, input_path.resolve().parts, is_glob) for location in locations):
            input_type = "glob" if is_glob else "directory"
            raise LatewoodError(
                f'"{path}" would become part of the input {input_type} "{input_path}".',
                f"Choose an {format_argument('out')} outside that {input_type}.",
            )


def _is_under_pattern(parts: Sequence[str], pattern: Sequence[str], is_glob: bool) -> bool:
    """Return whether `pattern` matches the path `parts`, which need not exist, or a directory above it."""
    if not pattern or not parts:
        return not pattern
    # As in a shell, wildcards do not match a leading dot.
    is_visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if is_glob and pattern[0] == "**":
        if _is_under_pattern(parts, pattern[1:], is_glob):
            return True
        return is_visible and _is_under_pattern(parts[1:], pattern, is_glob)
    is_match = parts[0] == pattern[0] or (is_glob and is_visible and fnmatch(parts[0], pattern[0]))
    return is_match and _is_under_pattern(parts[1:], pattern[1:], is_glob)


def check_output_path(path: Path, suffixes: tuple[str, ...], input_paths: Iterable[Path] = ()) -> None:
    """Refuse an output file that would destroy data, or whose suffix names another format.

    Args:
        path: The file to write. Without a suffix, it is written in the first of `suffixes`.
        suffixes: The formats that can be written.
        input_paths: The files and directories that the command reads.
    """
    check_not_connection_string(path)
    check_not_input(path, input_paths)
    if path.suffix and path.suffix.casefold() not in suffixes:
        raise LatewoodError(
            f'"{path.suffix}" is not a format that this writes.',
            f"End {format_argument('out')} with {' or '.join(suffixes)}.",
        )
    check_replaceable(path, suffixes)


def check_replaceable(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuse an existing file that belongs to a run or has another format. This needs no list of inputs.

    Args:
        path: The file to write. Symbolic links are followed, as writing follows them.
        suffixes: The formats that can be written. Only `.lw` may replace a run's model.
    """
    check_not_connection_string(path)
    if not path.is_file() or not path.stat().st_size:
        return
    resolved = path.resolve()
    is_same_format = resolved.suffix.casefold() in suffixes or _has_signature(resolved, suffixes[0])
    is_run_file = resolved.name in (*RUN_FILENAMES, PENDING_ROWS) and all(
        resolved.with_name(name).is_file() for name in (RECORD_FILENAME, PLAN_FILENAME)
    )
    if is_run_file and not (resolved.name == MODEL_FILENAME and is_same_format):
        raise LatewoodError(
            f'"{path}" is a file of the run "{resolved.parent}", and would be overwritten.', "Choose another path."
        )
    if not is_same_format:
        raise LatewoodError(
            f'"{path}" exists and is not a {" or ".join(suffixes)} file, so it is not overwritten.',
            "Choose another path, or delete that file first.",
        )


def _has_signature(path: Path, suffix: str) -> bool:
    if suffix not in _SIGNATURES:  # CSV has no magic bytes, and is the format of a path without a suffix.
        return not path.suffix
    with path.open("rb") as file:
        return re.match(_SIGNATURES[suffix], file.read(64), re.DOTALL) is not None
