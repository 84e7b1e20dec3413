"""Reads rows for prediction with the training table's schema, in batches or one record at a time.

A batch gets the columns of the model's related tables as it is read. A single record is parsed without building a
frame, which is much faster.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.core.executor import make_batch_slices
from latewood.data.read_counts import ReadCounts
from latewood.data.schema import Schema
from latewood.data.time_index import TimeSpec
from latewood.data.time_inference import resolve_two_digit_years
from latewood.io.column_names import find_column_name, resolve_column_name
from latewood.io.dataframe import build_frame
from latewood.io.options import ColumnFormat, ReadOptions
from latewood.io.parsing.convert import parse_date_value, parse_number_value
from latewood.io.parsing.dates import DEFAULT_MAX_TWO_DIGIT_YEAR, ParsedTimestamp
from latewood.io.parsing.localize import (
    has_two_digit_year,
    localize_frame,
    localize_timestamp,
    resolve_timestamp_century,
)
from latewood.io.read import parse_frame, read_raw_chunks
from latewood.relational.sources import read_self_join_rows
from latewood.relational.table import RelatedTables, compute_row_times

_BUILTIN_TYPES = frozenset([str, int, float, bool, type(None), date, datetime])


@dataclass(frozen=True)
class RawBatch:
    """Rows that have been read and not yet parsed.

    Attributes:
        raw_frame: The values as they are in the source, and any joined columns.
        formats: How to parse each requested column of `raw_frame`.
        time_spec: The training table's time columns.
        passthrough_frame: The id columns, in the source's own types.
        joined_columns: The columns that related tables added, which need no parsing.
    """

    raw_frame: pl.DataFrame
    formats: dict[str, ColumnFormat]
    time_spec: TimeSpec | None = None
    passthrough_frame: pl.DataFrame | None = None
    joined_columns: tuple[str, ...] = ()

    def __getitem__(self, row_slice: slice) -> "RawBatch":
        return replace(
            self,
            raw_frame=self.raw_frame[row_slice],
            passthrough_frame=None if self.passthrough_frame is None else self.passthrough_frame[row_slice],
        )

    def select_id_columns(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the columns `names`, unparsed and each once."""
        frame = self.raw_frame if self.passthrough_frame is None else self.passthrough_frame
        resolved_names = dict.fromkeys(resolve_column_name(name, frame.columns) for name in names)
        return pl.DataFrame([frame[name] for name in resolved_names])

    def parse_columns(self, thread_count: int = 1) -> pl.DataFrame:
        """Return the columns of `formats`, parsed and in the training table's time zones, then the joined columns.

        Parsing uses up to `thread_count` threads.
        """
        raw_frame = build_frame([self.raw_frame[name] for name in self.formats], self.raw_frame.height)
        frame = localize_frame(parse_frame(raw_frame, self.formats, thread_count), self.formats)
        frame = resolve_two_digit_years(frame, self.formats, self.time_spec)[0]
        return frame.hstack([self.raw_frame[name] for name in self.joined_columns])


@dataclass(frozen=True)
class RowReader:
    """Reads the columns that a fitted model needs from new rows.

    Attributes:
        schema: The training table's schema.
        target_name: The name of its target column.
        logical_types: "number", "date" or "category" for each required column.
        batch_size: The maximum number of rows in a batch.
        related_tables: The tables to join to each batch.
    """

    schema: Schema
    target_name: str
    logical_types: dict[str, str]
    batch_size: int
    related_tables: RelatedTables = field(default_factory=RelatedTables)

    def iter_batches(
        self,
        source: Any,
        options: ReadOptions,
        counts: ReadCounts,
        optional_columns: Sequence[str] = (),
        id_columns: Sequence[str] | None = None,
    ) -> Iterator[RawBatch]:
        """Yield the rows of `source` in batches, with the columns of the related tables joined.

        Args:
            source: Files, a frame, records or a database.
            options: How to read `source`.
            counts: Updated with the numbers of dropped rows, and of rows past the end of a related table.
            optional_columns: Further training columns to read if `source` has them.
            id_columns: Columns to pass through in the source's own types. Unless this is None, no other column that
                the model does not use is read.

        Raises:
            LatewoodError: If a required column or an id column is missing.
        """
        expected_schema = self.schema.to_expected_schema(self.target_name, [*self.logical_types, *optional_columns])
        related_tables = read_self_join_rows(self.related_tables, source, options)
        for chunk in read_raw_chunks(source, options, expected_schema, counts.dropped_row_counts, id_columns):
            self._require_columns(chunk.raw_frame.columns, chunk.source_column_names)
            for name in id_columns or ():
                if find_column_name(str(name), chunk.passthrough_frame.columns) is None:
                    raise make_unknown_name_error("column", str(name), chunk.source_column_names)
            passthrough_frame = chunk.passthrough_frame if id_columns else None
            chunk_batch = RawBatch(chunk.raw_frame, chunk.formats, self.schema.time_spec, passthrough_frame)
            for row_slice in make_batch_slices(chunk.raw_frame.height, self.batch_size) or [slice(0)]:
                batch = chunk_batch[row_slice]
                yield self._join_batch(batch, related_tables, counts) if related_tables else batch

    def read_row(self, source: Any, options: ReadOptions, row_index: int) -> RawBatch:
        """Read one row, with the columns of the related tables joined.

        Args:
            source: Files, a frame, records or a database.
            options: How to read `source`.
            row_index: The row's zero-based index among the rows that are read.

        Returns:
            A batch of one row.

        Raises:
            LatewoodError: If `source` has no such row.
        """
        batch_start = 0
        for batch in self.iter_batches(source, options, ReadCounts()):
            offset = row_index - batch_start
            if 0 <= offset < batch.raw_frame.height:
                return batch[offset : offset + 1]
            batch_start += batch.raw_frame.height
        raise LatewoodError(f"there is no row {row_index:,}: the file has {batch_start:,}.", "Rows are counted from 0.")

    def try_parse_record(self, record: Mapping[str, Any]) -> dict[str, Any] | None:
        """Parse the required values of one record, without building a frame or joining related tables.

        Returns:
            The values by column, or None if a name, type or format differs from the training table's. The caller
            must then use `iter_batches`.
        """
        # Ellipsis marks a column that is absent, or a value that only a frame can read.
        values = {name: record.get(name, ...) for name in self.logical_types}
        if not _BUILTIN_TYPES.issuperset(map(type, values.values())):
            for name, value in values.items():
                if type(value) not in _BUILTIN_TYPES:
                    values[name] = _to_builtin(value, self.schema.formats[name])
                    if values[name] is ...:
                        return None
        for name, column_format, must_parse in self._parsed_columns:
            value = values[name]
            if column_format and value is not None:
                if value != value:
                    value = None
                elif column_format.logical_type == "number":
                    value = parse_number_value(value, column_format)
                else:
                    value = parse_date_value(value, column_format)
                    if isinstance(value, ParsedTimestamp):
                        value = localize_timestamp(value, column_format.time_zone)
            if must_parse and type(value) is str:
                return None
            values[name] = value
        for name, column_format in self._two_digit_year_columns:
            if isinstance(values[name], float) and has_two_digit_year(record[name], column_format):
                needs_row_time = column_format.max_years_ahead is not None
                local_time = sum(self.compute_timestamp_and_offset(values)) if needs_row_time else np.nan
                values[name] = resolve_timestamp_century(values[name], column_format, local_time)
        return values

    def compute_timestamp_and_offset(self, record: Mapping[str, Any]) -> tuple[float, float]:
        """Return a parsed record's epoch seconds and its UTC offset in seconds, or (NaN, 0) with no time column."""
        time_spec = self.schema.time_spec
        if not time_spec:
            return np.nan, 0.0
        time_values = [record.get(name) for name in time_spec.columns]
        return time_spec.compute_row_timestamp(time_values), time_spec.compute_row_utc_offset(time_values)

    @cached_property
    def _parsed_columns(self) -> list[tuple[str, ColumnFormat | None, bool]]:
        """For each column but plain text: its name, any number or date format, and whether text is invalid in it.

        These are plain tuples, because they are unpacked for every record.
        """
        formats = {
            name: column_format
            for name, column_format in self.schema.formats.items()
            if column_format.logical_type in ("number", "date")
        }
        return [
            (name, formats.get(name), logical_type != "category")
            for name, logical_type in self.logical_types.items()
            if name in formats or logical_type != "category"
        ]

    @cached_property
    def _two_digit_year_columns(self) -> list[tuple[str, ColumnFormat]]:
        """The columns whose two-digit years may be in another century. Those that depend on the row's time are last."""
        columns = [
            (name, column_format)
            for name, column_format, _ in self._parsed_columns
            if column_format
            if column_format.max_two_digit_year != DEFAULT_MAX_TWO_DIGIT_YEAR
            or column_format.max_years_ahead is not None
        ]
        return sorted(columns, key=lambda column: column[1].max_years_ahead is not None)

    def _join_batch(self, batch: RawBatch, related_tables: RelatedTables, counts: ReadCounts) -> RawBatch:
        """Return `batch` with the columns of `related_tables`. Only the columns that the joins read are parsed."""
        time_columns = batch.time_spec.columns if batch.time_spec else ()
        required_names = {*related_tables.required_main_columns, *time_columns}
        formats = {name: column_format for name, column_format in batch.formats.items() if name in required_names}
        frame = replace(batch, formats=formats).parse_columns()
        row_times = compute_row_times(frame, self.schema)
        counts.stale_row_counts += related_tables.count_stale_rows(row_times)
        columns = related_tables.compute_joined_columns(frame, row_times)
        column_names = tuple(column.name for column in columns)
        return replace(batch, raw_frame=batch.raw_frame.with_columns(columns), joined_columns=column_names)

    def _require_columns(self, read_names: Sequence[str], source_names: Sequence[str]) -> None:
        missing_names = [name for name in self.logical_types if name not in read_names]
        if not missing_names:
            return
        remedy = f"Add {'it' if len(missing_names) == 1 else 'them'}, with missing values where they are unknown."
        if not any(find_column_name(name, [*read_names, *source_names]) for name in self.schema.formats):
            remedy += " Check the header and the separator."
        raise LatewoodError(f"the rows lack {format_quoted_names(missing_names)}, which the model needs.", remedy)


def _to_builtin(value: Any, column_format: ColumnFormat) -> Any:
    """Convert a NumPy, pandas or decimal scalar to a built-in type. Return `...` if only a frame can read it."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    elif isinstance(value, np.generic):
        value = value.item()
    elif type(value).__name__ in ("NAType", "NaTType"):
        return None
    elif hasattr(value, "to_pydatetime"):
        value = value.to_pydatetime(warn=False)
    if isinstance(value, Decimal):
        if not value.is_finite():
            return None
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, timedelta) and column_format.logical_type == "number":
        return (value // timedelta(microseconds=1)) / 1e6
    return value if type(value) in _BUILTIN_TYPES else ...
