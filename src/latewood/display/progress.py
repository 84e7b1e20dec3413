"""Progress reporting: a bar in a terminal, an updating line in a notebook, and optional log lines elsewhere."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from importlib import import_module
from typing import TypeVar

FrameT = TypeVar("FrameT", bound=Sized)

# Takes the name of the step that is starting (None if it is unchanged), and the fraction of the total work that was
# completed since the previous call.
ProgressCallback = Callable[[str | None, float], None]


def ignore_progress(step: str | None, fraction: float) -> None:
    """Discard `step` and `fraction`. This is the `ProgressCallback` for silent work."""


def _make_step_callback(write_line: Callable[[str], None]) -> ProgressCallback:
    """Return a callback that passes each new step's name to `write_line`, and ignores fractions."""

    def report_step(step: str | None, fraction: float) -> None:
        if step:
            write_line(f"{step}...")

    return report_step


def iter_with_progress(frames: Iterable[FrameT]) -> Iterator[FrameT]:
    """Yield `frames`. From the second on, print a running row count to stderr if it is a terminal."""
    row_count = 0
    is_terminal = sys.stderr.isatty()
    for index, frame in enumerate(frames):
        yield frame
        row_count += len(frame)
        if index > 0 and is_terminal:
            print(f"{row_count:,} rows...", end="\r", file=sys.stderr)


@contextmanager
def show_progress(first_step: str, should_log_steps: bool = False) -> Iterator[ProgressCallback]:
    """Show a progress indicator within this context, and yield the callback that updates it.

    Args:
        first_step: The text that a terminal or a notebook shows until the callback names a step.
        should_log_steps: Whether to print each step's name to stderr outside a terminal or a notebook.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if console.is_jupyter:  # Rich's progress bar would need ipywidgets there.
        display = import_module("IPython.display").display
        handle = display({"text/plain": f"{first_step}..."}, raw=True, display_id=True)
        try:
            yield _make_step_callback(lambda text: handle.update({"text/plain": text}, raw=True))
        finally:
            handle.update({"text/plain": ""}, raw=True)
        return
    if not console.is_terminal:
        yield _make_step_callback(lambda text: print(text, file=sys.stderr)) if should_log_steps else ignore_progress
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task_id = bar.add_task(first_step, total=1.0)
        yield lambda step, fraction: bar.update(task_id, description=step, advance=fraction)
