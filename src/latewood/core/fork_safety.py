"""Detection of a Polars thread pool that a fork has broken.

Polars starts its thread pool at the first query in a process. A child that is forked later inherits the pool without
its threads, and deadlocks on its first query. Polars can neither detect this nor restart the pool.
"""

import os
import re
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from latewood.core.errors import LatewoodError

_THREADS_DIRECTORY = Path("/proc/self/task")  # On Linux, it has a subdirectory for each thread.
_IMPORT_PROCESS_ID = os.getpid()
_PROBE_TIMEOUT_SECONDS = 1.0


class ForkedProcessError(LatewoodError):
    """Polars cannot run in this process. Unlike other `LatewoodError`s, this is not caused by the input."""


def can_use_polars() -> bool:
    """Return whether Polars queries can run in this process.

    The check may start the pool, which breaks Polars in later forks. Call it only just before using Polars.
    """
    return _is_pool_working(os.getpid())


def require_polars() -> None:
    """Raise `ForkedProcessError` unless `can_use_polars()`."""
    if not can_use_polars():
        raise ForkedProcessError(
            "this process was forked from one that had used Polars, whose threads do not survive a fork.",
            'Start processes with multiprocessing.get_context("spawn"), or run gunicorn without --preload, '
            "or do nothing but load the model before the fork.",
        )


@cache
def _is_pool_working(process_id: int) -> bool:
    """Probe the pool with a small query. `process_id` keys the cache, so that a child ignores its parent's result."""
    # A fork may have preceded this module's import. That is probed for only where threads can be listed, since a slow
    # pool could not otherwise be told from a broken one.
    is_presumed_unforked = process_id == _IMPORT_PROCESS_ID and not _THREADS_DIRECTORY.is_dir()
    if is_presumed_unforked or _has_pool_threads():
        return True
    import polars as pl

    frame = pl.DataFrame({"a": [1, 2], "b": [1, 2]})
    probe_thread = threading.Thread(target=frame.select, args=[pl.all() + 1], daemon=True)
    probe_thread.start()
    probe_thread.join(_PROBE_TIMEOUT_SECONDS)
    return not probe_thread.is_alive() or _has_pool_threads()  # A pool that is only slow has threads.


def _has_pool_threads() -> bool:
    for thread_name_path in _THREADS_DIRECTORY.glob("*/comm"):
        with suppress(OSError):  # The thread has just exited.
            if re.fullmatch(rb"polars-\d+\n", thread_name_path.read_bytes()):
                return True
    return False
