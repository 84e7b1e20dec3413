"""Deadlines for time budgets, measured by a timer that is paused during JIT compilation.

Compilation happens only once per installation, and must not use up the budget of the first run.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class _PauseState:
    """The process-wide state of `pause_timer`."""

    depth = 0  # The number of nested pauses in progress.
    start_time = 0.0  # Of the outermost pause in progress, in epoch seconds.
    total_seconds = 0.0  # Of all completed pauses.


def get_timer_seconds() -> float:
    """Return the time in epoch seconds, less all the time spent in `pause_timer`."""
    now = _PauseState.start_time if _PauseState.depth else time.time()
    return now - _PauseState.total_seconds


@contextmanager
def pause_timer() -> Iterator[None]:
    """Stop the timer within this context.

    Calls may nest, but must not overlap across threads. Numba's compiler lock ensures that.
    """
    if not _PauseState.depth:
        _PauseState.start_time = time.time()
    _PauseState.depth += 1
    try:
        yield
    finally:
        if _PauseState.depth == 1:
            _PauseState.total_seconds += time.time() - _PauseState.start_time
        _PauseState.depth -= 1


class Deadline:
    """A time by which work should end. It interrupts nothing: the work polls `has_passed`.

    Args:
        seconds: The time from now until the deadline, or None for no limit.

    Attributes:
        end_time: The deadline as a value of `get_timer_seconds`. Infinite if there is no limit.
    """

    def __init__(self, seconds: float | None = None) -> None:
        self.end_time = math.inf if seconds is None else get_timer_seconds() + seconds

    @property
    def is_set(self) -> bool:
        """Whether there is a time limit."""
        return self.end_time < math.inf

    @property
    def has_passed(self) -> bool:
        """Whether the time has run out."""
        return get_timer_seconds() > self.end_time

    @property
    def remaining_seconds(self) -> float:
        """The time left, which is negative after the deadline."""
        return self.end_time - get_timer_seconds()

    def allocate_fraction(self, fraction: float, reserved_seconds: float = 0.0) -> "Deadline":
        """Return a deadline for a subtask: `fraction` of the time that remains after `reserved_seconds`."""
        if not self.is_set:
            return Deadline()
        return Deadline(fraction * (self.remaining_seconds - reserved_seconds))

    def expire(self) -> None:
        """Make the deadline pass at once, so that work that polls it stops."""
        self.end_time = -math.inf
