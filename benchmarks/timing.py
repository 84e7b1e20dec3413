"""Time function calls and latewood subprocesses. Memory is read from /proc, so subprocesses need Linux."""

import math
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class TimedCall(NamedTuple):
    """A function's return value, and the wall-clock duration of the call."""

    result: Any
    seconds: float


class ProcessResult(NamedTuple):
    """A finished subprocess's wall-clock time, peak resident memory, standard output and CPU time."""

    seconds: float
    peak_gigabytes: float
    stdout: str
    cpu_seconds: float


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> TimedCall:
    """Call `function` once, and return its result and duration."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return TimedCall(result, time.perf_counter() - start_time)


def measure_median_seconds(function: Callable[[], Any], repeat_count: int = 3) -> float:
    """Return the median wall-clock duration of `repeat_count` calls."""
    return statistics.median(time_call(function).seconds for _ in range(repeat_count))


def _get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _read_peak_gigabytes(pid: int) -> float:
    """Return the kernel's high-water mark of resident memory. A child's `ru_maxrss` would start at its parent's."""
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) / 2**20 if match else 0.0


def run_latewood(
    *arguments: object, allowed_exit_codes: tuple[int, ...] = (0,), max_gigabytes: float = math.inf
) -> ProcessResult:
    """Run the latewood command line in a subprocess, and measure it.

    Raises:
        SystemExit: If its memory exceeds `max_gigabytes`, or its exit code is not in `allowed_exit_codes`.
    """
    command = [sys.executable, "-m", "latewood", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        start_cpu_seconds = _get_children_cpu_seconds()
        peak_gigabytes = 0.0
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            peak_gigabytes = max(peak_gigabytes, _read_peak_gigabytes(process.pid))
            if peak_gigabytes > max_gigabytes:
                process.kill()
                raise SystemExit(f"The process exceeded max_gigabytes={max_gigabytes}.")
            time.sleep(0.01)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode not in allowed_exit_codes:
            raise SystemExit(stderr.read())
        return ProcessResult(seconds, peak_gigabytes, stdout.read(), _get_children_cpu_seconds() - start_cpu_seconds)


@contextmanager
def serve_model(run_directory: str | Path) -> Iterator[int]:
    """Run `latewood serve` for the duration of the context, and yield its loopback port."""
    command = [sys.executable, "-m", "latewood", "serve", str(run_directory), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            matches = (re.search(r"0\.0\.1:(\d+)", line) for line in server.stderr)
            yield next(int(match[1]) for match in matches if match)
        finally:
            server.terminate()
