"""Arguments and options that several commands share, their conversion to Python arguments, and output checks."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from latewood.core.errors import LatewoodError

TABLE_SUFFIXES = (".csv", ".parquet")
CHART_SUFFIXES = (".png", ".svg", ".html")


def make_option(description: str, metavar: str) -> Any:
    """Return a Typer option that takes a value, and whose help does not print the default."""
    return Option(help=description, metavar=metavar, show_default=False)


def make_flag(name: str, description: str) -> Any:
    """Return a boolean Typer option with no `--no-` form."""
    return Option(name, help=description)


FilesArgument = Annotated[
    list[str],
    Argument(metavar="FILE...", help="CSV, TSV, xlsx, Parquet, Feather or JSON Lines; a glob; or a database."),
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory, or a .lw model file.")]
RunDirectoryArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
JsonOption = Annotated[bool, make_flag("--json", "Print one JSON object.")]
ThreadsOption = Annotated[int | None, make_option("Number of threads. Default: all cores.", "N")]
ClusterOption = Annotated[str | None, make_option("A Dask scheduler to distribute the work over.", "ADDRESS")]
IdsOption = Annotated[
    list[str] | None, Option("--id", help="Copy this column to the output. Repeatable.", metavar="COL")
]
IntervalOption = Annotated[
    list[float] | None,
    make_option("Add a prediction interval with this coverage, such as 0.9. Repeatable.", "COVERAGE"),
]
JoinOption = Annotated[list[str] | None, make_option("A related table, or DATABASE#TABLE. Repeatable.", "FILE")]
TablesOption = Annotated[Path | None, make_option("Related tables, specified in a TOML file.", "FILE")]

_READ_OPTIONS = {
    "encoding": Annotated[str | None, make_option("The file's encoding, if it is detected wrongly.", "NAME")],
    "separator": Annotated[str | None, make_option("The field separator: a character, or tab.", "CHAR")],
    "header": Annotated[int | None, make_option("The header's line, from 1; 0 for none.", "LINE")],
    "sheet": Annotated[str | None, make_option("The workbook's sheet.", "NAME")],
    "table": Annotated[str | None, make_option("The database's table.", "NAME")],
    "query": Annotated[str | None, make_option("A query that selects the database's rows.", "SQL")],
    "decimal": Annotated[str | None, make_option("The decimal mark: . or ,", "MARK")],
    "date_format": Annotated[str | None, make_option("The date format, such as %d/%m/%Y.", "FORMAT")],
}
_KIND_OPTION = {
    "kind": Annotated[list[str] | None, make_option("Read a column as number, date or text. Repeatable.", "COL=KIND")]
}
_COLUMN_VALUE_EXAMPLES = {"--kind": "COL=text", "--order": "COL=A,B,C", "--missing": "COL=-999"}

CommandFunction = Callable[..., None]


def add_read_options(include_kind_option: bool = False) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds the options for reading a table, such as `--encoding`, to a command.

    The command's `**read_overrides` receives those that the user passed, in the form that the Python API takes.

    Args:
        include_kind_option: Also add `--kind`, which overrides a column's inferred type.
    """
    annotations: dict[str, Any] = {**_READ_OPTIONS, **_KIND_OPTION} if include_kind_option else _READ_OPTIONS

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run_command(*args: Any, **kwargs: Any) -> None:
            option_values = {name: kwargs.pop(name, None) for name in annotations}
            command(*args, **kwargs, **_to_read_overrides(option_values))

        # Typer builds a command's options from its signature.
        parameters = [
            parameter for parameter in signature(command).parameters.values() if parameter.kind != Parameter.VAR_KEYWORD
        ]
        parameters += [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return run_command

    return decorate


def _to_read_overrides(option_values: Mapping[str, Any]) -> dict[str, Any]:
    read_overrides = {name: value for name, value in option_values.items() if value is not None}
    if read_overrides.get("separator") in ("tab", "\\t"):
        read_overrides["separator"] = "\t"
    kinds_by_column = parse_column_values(read_overrides.pop("kind", None), "--kind")
    if kinds_by_column:
        read_overrides["kinds"] = {column: kinds[-1] for column, kinds in kinds_by_column.items()}
    return read_overrides


def parse_column_values(assignments: list[str] | None, option_name: str) -> dict[str, list[str]]:
    """Parse the `COL=A,B,C` values of a repeatable option into a list of values for each column.

    Raises:
        LatewoodError: If an assignment lacks its column or its values. The message names `option_name`.
    """
    values_by_column: dict[str, list[str]] = {}
    for assignment in assignments or ():
        column, _, values = assignment.partition("=")
        if not (column and values):
            raise LatewoodError(
                f'{option_name} "{assignment}" does not name a column and its values.',
                f"Write it like {option_name} {_COLUMN_VALUE_EXAMPLES[option_name]}.",
            )
        values_by_column.setdefault(column, []).extend(values.split(","))
    return values_by_column


def check_command_output(
    out: Path | None,
    run: Path,
    files: list[str],
    suffixes: tuple[str, ...],
    *,
    tables: Path | None = None,
    join: list[str] | None = None,
    read_overrides: Mapping[str, Any] | None = None,
) -> None:
    """Raise `LatewoodError` for an output file that would overwrite an input, or whose format is not one of `suffixes`.

    Args:
        out: The output file, or None for standard output.
        run: The run or model that the command loads. The sources that it was made from are inputs too.
        files: The command's main sources.
        suffixes: The formats that the command writes.
        tables: The value of `--tables`.
        join: The values of `--join`.
        read_overrides: The options with which `files` are read.
    """
    from latewood.core import output_checks
    from latewood.io.options import ReadOptions
    from latewood.runs.directory import list_run_paths
    from latewood.runs.inputs import collect_inputs, list_sources
    from latewood.runs.recorded_inputs import read_recorded_sources

    if out:
        sources = list_sources([files], ReadOptions(**read_overrides or {}), tables=tables, join=join)
        inputs = collect_inputs([*sources, *read_recorded_sources(run)])
        output_checks.check_output_path(out, suffixes, [*inputs.paths, *list_run_paths(run.expanduser())])


class TableWriter(NamedTuple):
    """A command's tabular output.

    Attributes:
        write_frames: Writes an iterable of frames, and returns the total row count.
        output_name: The file or database table, without passwords, for messages.
    """

    write_frames: Callable[[Any], int]
    output_name: str


def build_table_writer(
    out: str | None,
    table: str | None,
    replace: bool,
    run: Path,
    files: list[str],
    *,
    tables: Path | None,
    join: list[str] | None,
    read_overrides: Mapping[str, Any],
) -> TableWriter:
    """Return a writer to standard output, a file or a database table.

    Args:
        out: A file or a database, or None for standard output.
        table: The table to write, if `out` is a database.
        replace: Whether an existing `table` may be replaced.
        run: As for `check_command_output`, as are the remaining parameters.

    Raises:
        LatewoodError: If the output is also an input, or only one of a database and a table is named.
    """
    from latewood.cli.output import print_to_stderr
    from latewood.core.output_checks import check_not_input
    from latewood.core.passwords import redact_passwords
    from latewood.io.options import ReadOptions
    from latewood.io.sql.tables import check_output_table, write_database
    from latewood.io.sql.urls import is_database_location, is_url
    from latewood.io.write import write_table
    from latewood.runs.inputs import collect_inputs, list_sources
    from latewood.runs.recorded_inputs import read_recorded_sources

    if out and table:
        inputs = collect_inputs(list_sources([files], ReadOptions(**read_overrides), tables=tables, join=join))
        run_inputs = collect_inputs(read_recorded_sources(run))
        if not is_url(out) and not Path(out).exists():
            check_not_input(Path(out), [*inputs.paths, *run_inputs.paths])
        check_output_table(out, table, replace, inputs.databases, run_inputs.databases)
        write_frames = partial(
            write_database, database=out, table_name=table, replace=replace, report_message=print_to_stderr
        )
        return TableWriter(write_frames, f'"{table}" in {redact_passwords(out)}')
    if table or replace or (out and is_database_location(out)):
        raise LatewoodError(
            "writing to a database needs both the database and a table name.",
            "Pass --out DATABASE and --out-table NAME.",
        )
    path = Path(out) if out else None
    check_command_output(path, run, files, TABLE_SUFFIXES, tables=tables, join=join, read_overrides=read_overrides)
    return TableWriter(partial(write_table, path=path), str(path))
