"""Tests of the command's exit codes. Code 1 means that retraining is due, so no failure may return it.

Code 2 is a user or environment error, 70 a bug (EX_SOFTWARE), 130 an interrupt (128 + SIGINT), and 141 a broken pipe
(128 + SIGPIPE).
"""

import os
import subprocess
import sys

import pytest

# The real entry point, with an extra command that executes a Python statement.
PROGRAM = """
import sys, typer
from latewood.cli.app import app, main

@app.command()
def execute(statement: str):
    exec(compile(statement, "execute", "exec"))  # On a str, exec would mark an interrupt as unhandled.

main()
"""


def run_program(*arguments, **streams):
    return subprocess.run([sys.executable, "-c", PROGRAM, *arguments], stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.parametrize(
    ("statement", "expected_code"),
    [
        ("pass", 0),
        ("raise typer.Exit(1)", 1),
        ("raise MemoryError", 2),
        ("raise OSError('Broken pipe.csv is missing')", 2),
        ("1 / 0", 70),
        ("raise EOFError", 70),
        ("raise BaseException", 70),
        ("sys.exit(1)", 70),
        ("raise KeyboardInterrupt", 130),
        ("raise typer.Abort", 130),
    ],
)
def test_main_maps_exception_to_exit_code(statement, expected_code):
    process = run_program("execute", statement, stdout=subprocess.PIPE)
    assert process.returncode == expected_code
    assert ("Please report" in process.stderr) == (expected_code == 70)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["execute", "print('short')"],
        ["execute", "print('long' * 100_000)"],
        ["execute", "import polars; polars.DataFrame({'a': range(100_000)}).write_csv(sys.stdout.buffer)"],
    ],
)
def test_main_exits_silently_on_broken_pipe(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        process = run_program(*arguments, stdout=pipe)
    assert (process.returncode, process.stderr) == (141, "")
