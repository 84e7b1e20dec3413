"""The entry point of the `latewood` command: registers the subcommands and maps exceptions to exit codes."""

import atexit
import gc
import os
import select
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from latewood import __version__
from latewood.cli import demo, export_command, forecast_command, model_commands, train_commands
from latewood.core import arguments
from latewood.core.errors import LatewoodError
from latewood.core.passwords import redact_message, redact_passwords

# Exit code 1 is reserved for `monitor`, where it means that retraining is due.
EXIT_USER_ERROR = 2
EXIT_CRASH = 70  # EX_SOFTWARE in sysexits.h.
EXIT_INTERRUPTED = 130  # 128 + SIGINT.
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE.

# Allocations between garbage collections. Imports create most of a short command's objects, and none is garbage.
_GC_THRESHOLD = 200_000


class _RedactingGroup(TyperGroup):
    """A command group that redacts passwords from usage errors, which quote the arguments."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export the class of its usage errors.
            if hasattr(error, "format_message") and hasattr(error, "message"):
                for argument in sys.argv[1:]:
                    error.message = error.message.replace(argument, redact_passwords(argument))
                error.message = redact_message(error.message)
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    train_commands.inspect,
    train_commands.train,
    train_commands.backtest,
    train_commands.compare,
    train_commands.test,
    model_commands.predict,
    forecast_command.forecast,
    model_commands.explain,
    model_commands.monitor,
    model_commands.update,
    model_commands.serve,
    export_command.export,
    demo.demo,
):
    app.command()(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"latewood {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Models for dated tables that hold up on future rows. Start with: latewood inspect FILE"""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its exit code."""
    arguments.use_cli_flags()
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        exit_code = _run_app()
        sys.stdout.flush()
    except BaseException as error:  # A Polars panic does not subclass Exception.
        exit_code = _report_error(error)
    sys.exit(exit_code)


def _run_app() -> int | str | None:
    """Run the Typer app and return its exit code, which is 1 only if a command raised `typer.Exit(1)`."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return app(prog_name="latewood")
    except SystemExit as system_exit:
        if system_exit.code != 1 or isinstance(system_exit.__context__, typer.Exit):
            return system_exit.code
        # Typer and Rich exit 1 while they handle a closed pipe or an early end of input.
        original_error = system_exit.__context__ or system_exit
        if isinstance(original_error, typer.Abort):
            original_error = original_error.__cause__ or original_error
        return _report_error(original_error)


def _report_error(error: BaseException) -> int:
    """Print `error` to standard error, unless it is an interrupt or a broken pipe, and return its exit code."""
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return EXIT_INTERRUPTED
    if isinstance(error, BrokenPipeError) or (isinstance(error, OSError) and _is_stdout_pipe_closed()):
        # Redirect standard output, so that the flush at interpreter exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    if isinstance(error, LatewoodError):
        _print_error(error.problem, error.remedy)
    elif isinstance(error, MemoryError):
        _print_error(
            "there is not enough memory.", "Use fewer rows or columns, or close other programs. Nothing was changed."
        )
    elif isinstance(error, OSError):
        _print_error(
            f"a file cannot be read or written ({redact_message(str(error))}).",
            "Check the disk's free space and the permissions. Earlier results are unchanged.",
        )
    else:
        sys.__excepthook__(type(error), error, error.__traceback__)
        _print_error("latewood has crashed.", "Please report this, with the lines above.")
        return EXIT_CRASH
    return EXIT_USER_ERROR


def _is_stdout_pipe_closed() -> bool:
    """Return whether the reader of standard output, such as `head`, has closed the pipe.

    The `OSError` that Polars raises has no `errno`, so this polls the pipe.
    """
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


def _print_error(problem: str, remedy: str) -> None:
    from latewood.display.formatting import format_value

    with suppress(OSError):  # The exit code must be correct even if standard error is closed.
        print(f"error: {format_value(problem)}\n{format_value(remedy)}", file=sys.stderr)
