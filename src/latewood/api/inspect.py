"""`inspect`: summarize how each column of a table is parsed, and suggest the `train` command to run on it."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import polars as pl

from latewood.api.train_command import build_train_command
from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.logical_type import resolve_logical_type
from latewood.data.normalize import normalize_label
from latewood.data.options import ReadOverrides, build_read_options
from latewood.data.read_counts import ReadCounts
from latewood.data.sentinels import detect_sentinels
from latewood.data.sharding.partitioner import read_schema_sample, split_large_parquet
from latewood.data.time_inference import detect_time_columns, fit_time_spec
from latewood.data.timeseries.wide_layout import describe_wide_layout
from latewood.display.formatting import truncate_text
from latewood.display.tables import Displayable, TextTable
from latewood.io.parsing.convert import format_parsed_value
from latewood.io.parsing.numbers import NA_STRINGS, NUMERIC_NA_STRINGS
from latewood.io.parsing.type_inference import is_digit_code_column, sample_distinct_values
from latewood.io.read import read_table

# Normalizing labels runs in Python, so a column with more distinct values than this is counted as it is.
_MAX_NORMALIZED_LABELS = 20_000
# The number of leading values of a column that are searched for sentinel values.
_SENTINEL_SAMPLE_SIZE = 200_000


@dataclass(frozen=True)
class ColumnSummary:
    """How one column is parsed. The attribute names are keys of `latewood inspect --json`.

    Attributes:
        name: The column's name.
        kind: "number", "date", "text", "code" for digits that are labels, or "blank" if every value is missing.
        spelling: The format of its numbers or dates, if notable.
        blanks: The number of missing values.
        distinct: The number of distinct values.
        examples: Up to three distinct values, as text.
    """

    name: str
    kind: str
    spelling: str
    blanks: int
    distinct: int
    examples: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class InspectionResult(Displayable):
    """The result of `inspect`.

    Attributes:
        rows: The table's row count.
        columns: A summary of each column.
        findings: Diagnostics, such as unparseable or sentinel values.
        questions: Format errors to resolve before a column can be used, each with its remedy.
        command: The suggested `latewood train` command.
    """

    rows: int
    columns: tuple[ColumnSummary, ...]
    findings: tuple[Finding, ...]
    questions: tuple[str, ...]
    command: str

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print(result)` shows."""
        column_rows = [
            (
                column.name,
                "empty" if column.kind == "blank" else column.kind,
                column.spelling,
                column.blanks,
                column.distinct,
                truncate_text(" | ".join(column.examples), 46),
            )
            for column in self.columns
        ]
        return [
            TextTable(
                f"{self.rows:,} rows, {len(self.columns):,} columns",
                ("column", "kind", "format", "missing", "distinct", "examples"),
                column_rows,
            ),
            TextTable.from_lines(self.findings, "Findings"),
            TextTable.from_lines(self.questions, "To resolve"),
            TextTable("", ("Next, with TARGET as the column to predict:",), [(self.command,)]),
        ]


@public_api
def inspect(source: Any, **read_overrides: Unpack[ReadOverrides]) -> InspectionResult:
    """Show how a table is read: each column's type and format, any findings, and the `train` command to run next.

    Args:
        source: A path, a list of paths, a database URL or a frame.
    """
    read_options = build_read_options(read_overrides)
    parquet_parts = split_large_parquet(source)
    table = read_table(read_schema_sample(parquet_parts, Executor()) if parquet_parts else source, read_options)
    ambiguous_dates = [name for name, error in table.format_errors.items() if error.logical_type == "date"]
    time_columns = detect_time_columns(table.frame, table.formats, ambiguous_dates)
    errors: list[LatewoodError] = list(table.format_errors.values())
    parseable_time_columns = () if table.format_errors.keys() & time_columns else tuple(time_columns)
    try:
        table, _ = fit_time_spec(table, Plan("", time=parseable_time_columns), read_options)
    except LatewoodError as error:
        errors.append(error)

    read_counts = ReadCounts(table.dropped_row_counts)
    summaries = []
    columns_by_sentinel: dict[float, list[str]] = {}
    for name, column_format in table.formats.items():
        column = table.frame[name]
        logical_type = resolve_logical_type(column, column_format)
        missing_count = column.null_count()
        if column.dtype == pl.String:
            na_string_count, unparseable_count = _count_missing_and_unparseable(column, logical_type)
            missing_count += na_string_count
            read_counts.invalid_value_counts[name] = unparseable_count
        elif logical_type == "number":
            values = column.drop_nulls().head(_SENTINEL_SAMPLE_SIZE).to_numpy()
            for sentinel in detect_sentinels(*np.unique(values, return_counts=True)):
                columns_by_sentinel.setdefault(sentinel, []).append(name)
        if missing_count == column.len():
            kind = "blank"
        elif column_format.logical_type == "number" and is_digit_code_column(column):
            kind = "code"
        else:
            kind = logical_type.replace("category", "text")
        summaries.append(
            ColumnSummary(
                name,
                kind=kind,
                spelling=column_format.describe_notation().removeprefix(", "),
                blanks=missing_count,
                distinct=_count_distinct(column, logical_type),
                examples=_format_examples(column),
            )
        )

    findings = list(read_counts.to_findings())
    for sentinel, names in columns_by_sentinel.items():
        message = f"{sentinel:g} looks like a sentinel value in {', '.join(names)}."
        findings.append(Finding("placeholder", "note", message, tuple(names)))
    if parquet_parts:
        message = f"The table is large, so the columns' counts are of a sample of {table.frame.height:,} rows."
        findings.append(Finding("rows-sampled", "note", message))
    time_option = {"time": time_columns} if time_columns else {"no_time": True}
    command = build_train_command(source, {"target": "TARGET", **time_option, **read_overrides, "out": "run"})
    numeric_columns = [summary.name for summary in summaries if summary.kind in ("number", "blank")]
    if wide_layout_finding := describe_wide_layout(numeric_columns, list(table.formats)):
        findings.append(wide_layout_finding)
        command = build_train_command("UNPIVOTED.csv", {"target": "TARGET", "time": "period", "out": "run"})
    return InspectionResult(
        rows=sum(part.row_count for part in parquet_parts) or table.frame.height,
        columns=tuple(summaries),
        findings=tuple(findings),
        questions=tuple(f"{error.problem[0].upper()}{error.problem[1:]} {error.remedy}" for error in errors),
        command=command,
    )


def _count_missing_and_unparseable(column: pl.Series, logical_type: str) -> tuple[int, int]:
    """Count a string column's missing-value markers, such as "NA", and its other values that do not parse."""
    texts, counts = column.alias("text").drop_nulls().value_counts()
    na_strings = NA_STRINGS if logical_type == "category" else NUMERIC_NA_STRINGS
    is_missing = texts.str.strip_chars().str.to_lowercase().is_in(list(na_strings))
    missing_count = int(counts.filter(is_missing).sum())
    if logical_type == "category":
        return missing_count, 0
    if logical_type == "date":
        is_parsed = texts.str.contains(r"^\d{4}-")  # The reader has converted each parseable date to ISO 8601.
    else:
        is_parsed = texts.cast(pl.Float64, strict=False).is_not_null()
    return missing_count, int(counts.filter(~is_missing & ~is_parsed).sum())


def _count_distinct(column: pl.Series, logical_type: str) -> int:
    """Count the distinct non-null values. As in a model, labels that differ only in case or spacing are equal."""
    distinct_values = column.drop_nulls().unique()
    if logical_type != "category" or distinct_values.len() > _MAX_NORMALIZED_LABELS:
        return distinct_values.len()
    return len(set(map(normalize_label, distinct_values)) - {None})


def _format_examples(column: pl.Series) -> tuple[str, ...]:
    values = sample_distinct_values(column)[:3]
    return tuple(truncate_text(format_parsed_value(value, "text").strip(), 22) for value in values)
