"""Reading files, databases or in-memory data as one table of parsed columns, at once or in chunks.

Each source is read as *raw frames*, whose strings are unparsed. The values of each column then vote on its format, such
as the decimal mark or the order of day and month, and the column is parsed with the winner. A date column may produce
*date metadata columns*: its UTC offsets, and a mask of the values that have two-digit years.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import polars as pl

from latewood.core.errors import LatewoodError
from latewood.core.executor import get_cpu_count, map_parallel
from latewood.core.fork_safety import require_polars
from latewood.core.passwords import redact_passwords
from latewood.io.column_names import match_column_names, normalize_column_name, resolve_column_name
from latewood.io.dataframe import ALL_COLUMNS, ColumnSelection, build_frame, normalize_dtype
from latewood.io.options import PARSER_VERSION, ColumnFormat, LogicalType, ReadOptions
from latewood.io.parsing.convert import parse_column, parse_date_column
from latewood.io.parsing.format_inference import AmbiguousFormatError, FileFormatVotes, infer_column_format
from latewood.io.parsing.format_votes import FormatVotes, count_format_votes
from latewood.io.parsing.localize import (
    compute_two_digit_year_mask,
    get_offset_column_name,
    get_year_mask_column_name,
    infer_column_time_zone,
    localize_frame,
)
from latewood.io.parsing.timezones import get_time_zone
from latewood.io.parsing.type_inference import infer_column_type, sample_distinct_values
from latewood.io.raw_frames import FileMetadata, read_raw_frames
from latewood.io.sources import ResolvedSource, check_same_columns, is_path_source, resolve_sources
from latewood.io.write import concatenate_chunks

_PARALLEL_ROW_THRESHOLD = 50_000  # A table with more rows is parsed on all cores.
_READ_AHEAD_ROW_THRESHOLD = 100  # A chunk with at most this many rows does not trigger a second pass over its source.


@dataclass(frozen=True)
class ParsedTable:
    """A table in memory, with its parsed and its raw values.

    Attributes:
        frame: The parsed columns. Dates are in the local time of their column's zone.
        formats: The format of each column, as inferred from the first source.
        format_errors: For each column whose format is ambiguous, the error to raise if it is used. It is read as text.
        dropped_row_counts: Number of rows that were not data, by reason.
        has_header: Whether the first source names its columns.
        date_metadata_frame: The date metadata columns, row-aligned with `frame`.
        raw_frames: The unparsed rows of each source.
        is_typed: Whether the first source distinguishes text from numbers.
        ambiguous_null_rows: For each source, the rows in which a null may be an error cell or a truncated field.
    """

    frame: pl.DataFrame
    formats: dict[str, ColumnFormat]
    format_errors: dict[str, AmbiguousFormatError] = field(default_factory=dict)
    dropped_row_counts: Counter[str] = field(default_factory=Counter)
    has_header: bool = True
    date_metadata_frame: pl.DataFrame = field(default_factory=pl.DataFrame)
    raw_frames: tuple[pl.DataFrame, ...] = ()
    is_typed: bool = False
    ambiguous_null_rows: tuple[slice | None, ...] = ()

    def check_unambiguous(self, column_names: Iterable[str]) -> None:
        """Raise the `AmbiguousFormatError` of the first of `column_names` that has one."""
        _check_unambiguous(self.format_errors, column_names)

    def get_raw_column(self, name: str) -> pl.Series:
        """Return the unparsed values of the column `name`.

        The parsed values are returned instead if a source lacks the column, or the sources' dtypes differ.
        """
        parts = [raw_frame[name] for raw_frame in self.raw_frames if name in raw_frame.columns]
        covers_all_rows = sum(map(len, parts)) == self.frame.height
        if covers_all_rows and len({part.dtype for part in parts}) == 1:
            return normalize_dtype(pl.concat(parts))
        return self.frame[name]

    def with_column(self, column: pl.Series, column_format: ColumnFormat) -> "ParsedTable":
        """Return a copy with the parsed `column` and its `column_format` added or replaced, and no error for it."""
        return replace(
            self,
            frame=self.frame.with_columns(column),
            formats={**self.formats, column.name: column_format},
            format_errors={name: error for name, error in self.format_errors.items() if name != column.name},
        )


@dataclass(frozen=True)
class ExpectedSchema:
    """The columns that a model was trained on, which guide the reading of new data.

    Attributes:
        formats: The training format of each column. Matching columns are renamed to these keys.
        headerless_column_names: The column names for a file without a header: one sequence per accepted column count.
        uses_only_expected: Whether the other columns are left unparsed.
    """

    formats: Mapping[str, ColumnFormat] = field(default_factory=dict)
    headerless_column_names: Sequence[Sequence[str]] = ()
    uses_only_expected: bool = False


@dataclass(frozen=True)
class RawChunk:
    """Consecutive unparsed rows of one source.

    Attributes:
        raw_frame: The rows, with normalized dtypes.
        formats: The formats with which `parse_frame` is to parse them.
        passthrough_frame: The columns to copy to the output, in the source's dtypes.
        source_column_names: The names of all the source's columns, whether read or not.
    """

    raw_frame: pl.DataFrame
    formats: dict[str, ColumnFormat]
    passthrough_frame: pl.DataFrame
    source_column_names: list[str]


class _InferredFormats(NamedTuple):
    formats: dict[str, ColumnFormat]
    errors: dict[str, AmbiguousFormatError]


def read_table(
    source: Any, options: ReadOptions | None = None, expected_schema: ExpectedSchema | None = None
) -> ParsedTable:
    """Read and parse an entire table.

    Args:
        source: A path, glob or database URL, a list of them, or in-memory data that `to_polars` accepts.
        options: The user's reading options, or None to detect everything.
        expected_schema: The columns of a fitted model, if the table is read for one.

    Raises:
        LatewoodError: If a source cannot be read, or the sources have different columns.
    """
    require_polars()
    options = options or ReadOptions()
    expected_schema = expected_schema or ExpectedSchema(options.inherited_formats)
    source_schema = expected_schema
    tables: list[ParsedTable] = []
    for resolved_source in _list_sources(source, expected_schema):
        tables.append(_read_single_source(resolved_source, options, source_schema))
        # Each source has its own notations, but the first one decides the names and logical types of the columns.
        source_schema = replace(expected_schema, formats={**tables[0].formats, **expected_schema.formats})
        if not expected_schema.uses_only_expected and len(tables) > 1:
            check_same_columns(
                redact_passwords(resolved_source), tables[-1].raw_frames[0].columns, tables[0].raw_frames[0].columns
            )
    combined = _concatenate_tables(tables)
    return _localize_dates(combined, [name for name in combined.formats if name not in expected_schema.formats])


def _read_single_source(source: Any, options: ReadOptions, expected_schema: ExpectedSchema) -> ParsedTable:
    """Read and parse one source. The result's `frame` is as `parse_frame` returns it, and is not yet localized."""
    metadata = FileMetadata()
    raw_frame = concatenate_chunks(list(read_raw_frames(source, options, metadata, in_memory=True)))
    padding_names = []  # Columns without a name or a value, which trailing separators produce.
    if metadata.has_header:
        padding_names = [name for name in metadata.unnamed_columns if not sample_distinct_values(raw_frame[name])]
    raw_frame = _rename_to_expected(raw_frame.drop(padding_names), metadata, expected_schema)
    finite_frame = raw_frame.with_columns(normalize_dtype(column) for column in raw_frame if column.dtype.is_float())
    votes = _accumulate_votes({}, finite_frame, options, expected_schema)
    formats, format_errors = _infer_formats(votes, options, expected_schema, metadata)
    thread_count = get_cpu_count() if finite_frame.height > _PARALLEL_ROW_THRESHOLD else 1
    return ParsedTable(
        frame=parse_frame(finite_frame, formats, thread_count),
        formats=formats,
        format_errors=format_errors,
        dropped_row_counts=+metadata.dropped_row_counts,  # Unary plus removes the zero counts.
        has_header=metadata.has_header,
        raw_frames=(raw_frame,),
        is_typed=metadata.is_typed,
        ambiguous_null_rows=(metadata.ambiguous_null_rows,),
    )


def _concatenate_tables(tables: list[ParsedTable]) -> ParsedTable:
    frames = [table.frame for table in tables]
    return replace(
        tables[0],
        frame=pl.concat(frames, how="diagonal_relaxed") if len(frames) > 1 else frames[0],
        format_errors={name: error for table in tables for name, error in table.format_errors.items()},
        dropped_row_counts=sum((table.dropped_row_counts for table in tables), Counter()),
        raw_frames=tuple(table.raw_frames[0] for table in tables),
        ambiguous_null_rows=tuple(table.ambiguous_null_rows[0] for table in tables),
    )


def _localize_dates(table: ParsedTable, new_column_names: Sequence[str]) -> ParsedTable:
    """Convert the dates of `table.frame` to local time, and move their metadata columns to `date_metadata_frame`.

    The time zones of `new_column_names` are inferred first. Other columns keep the zone in their format.
    """
    formats = dict(table.formats)
    for name in new_column_names:
        if formats[name].logical_type == "date":
            zone_name = getattr(table.raw_frames[0].schema.get(name), "time_zone", None)
            time_zone = get_time_zone(zone_name) if zone_name else infer_column_time_zone(table.frame, name)
            formats[name] = msgspec.structs.replace(formats[name], time_zone=time_zone)
    frame = localize_frame(table.frame, formats)
    possible_names = {metadata_name for name in formats for metadata_name in _get_date_metadata_names(name)}
    metadata_names = sorted(possible_names.intersection(frame.columns))
    metadata_frame = build_frame([frame[name] for name in metadata_names], frame.height)
    return replace(table, frame=frame.drop(metadata_names), formats=formats, date_metadata_frame=metadata_frame)


def _get_date_metadata_names(name: str) -> list[str]:
    return [get_offset_column_name(name), get_year_mask_column_name(name)]


def parse_column_as_dates(table: ParsedTable, name: str, options: ReadOptions) -> ParsedTable:
    """Parse one column again as dates, as numbers such as 20240131 may need to be.

    Args:
        table: The parsed table, with its raw values.
        name: The column to parse.
        options: Supplies `date_format`, if the user gave one.

    Returns:
        A copy of `table` with that column and its format replaced.

    Raises:
        AmbiguousFormatError: If neither the values nor `options` determine the date format.
    """
    votes = count_format_votes(table.get_raw_column(name), "date")
    column_format = infer_column_format(name, votes, options)
    if isinstance(column_format, AmbiguousFormatError):
        raise column_format
    return parse_column_with_format(table, name, column_format)


def parse_column_with_format(table: ParsedTable, name: str, column_format: ColumnFormat) -> ParsedTable:
    """Parse one column again from its raw values.

    Args:
        table: The parsed table, with its raw values.
        name: The column to parse.
        column_format: The format to apply. The time zone of a date column is inferred anew.

    Returns:
        A copy of `table` with that column, its format and its date metadata columns replaced.
    """
    formats = {name: column_format}
    parsed_frame = parse_frame(table.get_raw_column(name).to_frame(), formats)
    reparsed = _localize_dates(replace(table, frame=parsed_frame, formats=formats), [name])
    other_metadata = table.date_metadata_frame.drop(_get_date_metadata_names(name), strict=False)
    metadata_frame = build_frame([*other_metadata, *reparsed.date_metadata_frame], parsed_frame.height)
    return replace(table.with_column(reparsed.frame[name], reparsed.formats[name]), date_metadata_frame=metadata_frame)


def read_raw_chunks(
    source: Any,
    options: ReadOptions,
    expected_schema: ExpectedSchema,
    dropped_row_counts: Counter[str],
    passthrough_names: Sequence[str] | None = None,
) -> Iterator[RawChunk]:
    """Stream a table as unparsed chunks, each with the column formats of its source.

    If the chunks so far leave a format ambiguous, the source is read ahead once to resolve it.

    Args:
        source: As for `read_table`.
        options: The user's reading options.
        expected_schema: The columns of a fitted model.
        dropped_row_counts: Incremented in place, after each source, by the number of rows that were not data.
        passthrough_names: The columns to return in the source's dtypes as well. If this is not None and
            `expected_schema.uses_only_expected` is set, only these, the expected columns and `options.kinds` are read.

    Raises:
        LatewoodError: If a source cannot be read, or the format of an expected column is ambiguous.
    """
    require_polars()
    selection = ALL_COLUMNS
    if passthrough_names is not None:
        passthrough_keys = {normalize_column_name(str(name)) for name in passthrough_names}
        selection = replace(
            _select_expected_columns(options, expected_schema),
            is_passthrough=lambda name: normalize_column_name(name) in passthrough_keys,
        )
    for resolved_source in _list_sources(source, expected_schema):
        metadata = FileMetadata()
        has_read_ahead = False
        votes: dict[str, FormatVotes] = {}
        formats: dict[str, ColumnFormat] = {}
        for chunk in read_raw_frames(resolved_source, options, metadata, in_memory=False, selection=selection):
            frame = _rename_to_expected(chunk, metadata, expected_schema)
            passthrough_columns = [column for column in frame if selection.is_passthrough(column.name)]
            passthrough_frame = build_frame(passthrough_columns, frame.height)
            frame = frame.with_columns(normalize_dtype(column) for column in passthrough_columns)
            if not has_read_ahead:
                votes = _accumulate_votes(votes, frame, options, expected_schema)
                if _can_read_ahead(resolved_source, metadata, frame.height) and _has_ambiguous_format(votes):
                    votes = _read_ahead_for_votes(resolved_source, options, expected_schema)
                    has_read_ahead = True
                formats, format_errors = _infer_formats(votes, options, expected_schema, metadata)
                _check_unambiguous(format_errors, expected_schema.formats)
            # JSON records may omit their missing values, so a later chunk may lack an entire column.
            null_columns = [pl.lit(None, pl.String).alias(name) for name in formats.keys() - frame.columns]
            if null_columns:
                frame = frame.with_columns(null_columns)
            yield RawChunk(frame, formats, passthrough_frame, list(metadata.column_names))
        dropped_row_counts += metadata.dropped_row_counts


def parse_frame(raw_frame: pl.DataFrame, formats: Mapping[str, ColumnFormat], thread_count: int = 1) -> pl.DataFrame:
    """Parse the columns of a raw frame.

    Args:
        raw_frame: The unparsed rows.
        formats: Formats by column name. A column without one is returned unchanged.
        thread_count: Number of columns to parse concurrently.

    Returns:
        The parsed columns. A date column holds the times as written, without time zone conversion, and is followed by
        its date metadata columns.
    """

    def parse_with_metadata(column: pl.Series) -> list[pl.Series]:
        column_format = formats.get(column.name)
        if column_format is None:
            return [column]
        if column_format.logical_type != "date":
            return [parse_column(column, column_format)]
        local_times, utc_offsets = parse_date_column(column, column_format)
        columns = [local_times]
        if utc_offsets is not None:
            columns.append(utc_offsets.alias(get_offset_column_name(column.name)))
        year_mask = compute_two_digit_year_mask(column, column_format)
        if year_mask is not None:
            columns.append(year_mask)
        return columns

    column_groups = map_parallel(parse_with_metadata, raw_frame, thread_count)
    return build_frame([column for group in column_groups for column in group], raw_frame.height)


def _list_sources(source: Any, expected_schema: ExpectedSchema) -> list[Any]:
    return resolve_sources(source, expected_schema.formats) if is_path_source(source) else [source]


def _select_expected_columns(options: ReadOptions, expected_schema: ExpectedSchema) -> ColumnSelection:
    if not expected_schema.uses_only_expected:
        return ALL_COLUMNS
    keys = {normalize_column_name(str(name)) for name in (*expected_schema.formats, *options.kinds)}
    return ColumnSelection(lambda name: normalize_column_name(name) in keys)


def _rename_to_expected(frame: pl.DataFrame, metadata: FileMetadata, expected_schema: ExpectedSchema) -> pl.DataFrame:
    """Give the columns their training names, matching by name or, without a header, by position."""
    name_lists = expected_schema.headerless_column_names
    if metadata.has_header or not name_lists:
        matches = match_column_names(expected_schema.formats, frame.columns)
        return frame.rename({column_name: expected_name for expected_name, column_name in matches.items()})
    for names in name_lists:
        if len(names) == frame.width:
            return frame.rename(dict(zip(frame.columns, names, strict=True)))
    raise LatewoodError(
        f"the file has no header and {frame.width} columns, where the training file had {len(name_lists[0])}.",
        "Give the same columns in the same order, with or without the target.",
    )


def _accumulate_votes(
    previous_votes: Mapping[str, FormatVotes],
    frame: pl.DataFrame,
    options: ReadOptions,
    expected_schema: ExpectedSchema,
) -> dict[str, FormatVotes]:
    """Return `previous_votes` plus the votes of `frame`. A column whose notation is already decided is skipped."""
    logical_types: dict[str, LogicalType] = {
        name: column_format.logical_type for name, column_format in expected_schema.formats.items()
    }
    for name, logical_type in options.kinds.items():
        logical_types[resolve_column_name(name, frame.columns)] = logical_type
    votes = dict(previous_votes)
    for column in frame:
        name = column.name
        if expected_schema.uses_only_expected and name not in logical_types:
            continue
        column_votes = previous_votes.get(name)
        if column_votes and column_votes.decisive_notation:
            continue
        logical_type = logical_types.get(name) or infer_column_type(column)
        new_votes = count_format_votes(column, logical_type, expected_schema.formats.get(name))
        votes[name] = column_votes + new_votes if column_votes else new_votes
    return votes


def _has_ambiguous_format(votes: Mapping[str, FormatVotes]) -> bool:
    """Return whether a column is ambiguous and no column of its logical type has a decided notation."""
    decided_types = {column_votes.logical_type for column_votes in votes.values() if column_votes.decisive_notation}
    return any(
        column_votes.logical_type not in decided_types and column_votes.is_ambiguous for column_votes in votes.values()
    )


def _can_read_ahead(source: Any, metadata: FileMetadata, chunk_row_count: int) -> bool:
    """Return whether more chunks may follow. A workbook or in-memory data is always a single chunk."""
    is_workbook = not metadata.separator and not metadata.is_typed
    return isinstance(source, ResolvedSource) and not is_workbook and chunk_row_count > _READ_AHEAD_ROW_THRESHOLD


def _read_ahead_for_votes(source: Any, options: ReadOptions, expected_schema: ExpectedSchema) -> dict[str, FormatVotes]:
    """Count votes from the start of `source` until an ambiguity is resolved or the source ends."""
    metadata = FileMetadata()
    selection = _select_expected_columns(options, expected_schema)
    votes: dict[str, FormatVotes] = {}
    was_ambiguous = False
    for chunk in read_raw_frames(source, options, metadata, in_memory=False, selection=selection):
        frame = _rename_to_expected(chunk, metadata, expected_schema)
        votes = _accumulate_votes(votes, frame, options, expected_schema)
        is_ambiguous = _has_ambiguous_format(votes)
        if was_ambiguous and not is_ambiguous:
            break
        was_ambiguous = is_ambiguous
    return votes


def _infer_formats(
    votes: Mapping[str, FormatVotes], options: ReadOptions, expected_schema: ExpectedSchema, metadata: FileMetadata
) -> _InferredFormats:
    """Infer each column's format from the votes. An ambiguous column gets the text format and an error."""
    file_votes = FileFormatVotes(list(votes.values()), metadata.separator)
    formats = {}
    errors = {}
    for name, column_votes in votes.items():
        result = infer_column_format(name, column_votes, options, expected_schema.formats.get(name), file_votes)
        if isinstance(result, AmbiguousFormatError):
            formats[name] = ColumnFormat("text", parser_version=PARSER_VERSION)
            errors[name] = result
        else:
            formats[name] = result
    return _InferredFormats(formats, errors)


def _check_unambiguous(format_errors: Mapping[str, AmbiguousFormatError], column_names: Iterable[str]) -> None:
    for name in column_names:
        if name in format_errors:
            raise format_errors[name]
