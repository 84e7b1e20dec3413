"""Printing for the commands. Results go to standard output, and all other messages to standard error."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def print_to_stderr(*lines: object) -> None:
    """Print each of `lines` to standard error, and flush it."""
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def print_findings(findings: Iterable[object]) -> None:
    """Print findings (diagnostics) to standard error, one per line."""
    from latewood.display.formatting import format_value

    print_to_stderr(*map(format_value, findings))


def print_json(content: Any) -> None:
    """Print `content` as indented JSON. NumPy scalars become JSON numbers."""
    import msgspec

    encoded = msgspec.json.encode(content, enc_hook=lambda scalar: scalar.item())
    print(msgspec.json.format(encoded).decode())


def print_result(result: object, as_json: bool) -> None:
    """Print a command's result as JSON or as text."""
    if as_json:
        print_json(result)
    else:
        print(result)


def print_test_set_notice(test_row_count: int, run_path: Path, is_temporal: bool) -> None:
    """Remind the user that a model was not fitted on its test set, unless `test_row_count` is 0.

    Args:
        test_row_count: The number of rows that are still held out.
        run_path: The run directory or model file, for the suggested command.
        is_temporal: Whether the test set is the newest rows, and not a random sample.
    """
    if not test_row_count:
        return
    run_argument = shlex.quote(str(run_path)) if run_path.is_dir() else "RUN"
    subject = f"The newest {test_row_count:,} rows" if is_temporal else f"{test_row_count:,} rows"
    print_to_stderr(
        f"{subject} are still held out as the test set, and this model has not learned from them.",
        f"For the test score and a refit on every row, run: latewood test {run_argument}",
    )
