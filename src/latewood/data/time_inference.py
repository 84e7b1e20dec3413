"""Detect a table's time columns, fit its `TimeSpec`, and resolve the two-digit years that depend on each row's time.

A `TimeSpec` names the time columns and the role of each, such as "date" or "month". The reader leaves two hidden
*date metadata* columns beside a date column where needed: its UTC offsets, and a mask of its two-digit years.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError
from latewood.data.id_inference import split_column_name
from latewood.data.time_index import TimeSpec
from latewood.data.time_roles import infer_time_spec
from latewood.io.dataframe import build_frame
from latewood.io.options import DURATION_NOTATION, PARSER_VERSION, ColumnFormat, ReadOptions
from latewood.io.parsing.dates import format_date_digits, parse_with_date_format
from latewood.io.parsing.durations import format_time_of_day
from latewood.io.parsing.format_votes import count_format_votes
from latewood.io.parsing.localize import (
    extract_years,
    get_offset_column_name,
    get_year_mask_column_name,
    infer_century,
    infer_century_from_full_years,
    resolve_column_century,
)
from latewood.io.parsing.timezones import UTC_ZONE
from latewood.io.parsing.type_inference import sample_distinct_values
from latewood.io.read import ParsedTable, parse_column_as_dates, parse_column_with_format

_TEXT_FORMAT = ColumnFormat("text", parser_version=PARSER_VERSION)
_ABBREVIATIONS = {"yr": "year", "qtr": "quarter", "mo": "month", "mnth": "month", "wk": "week", "hr": "hour"}
_RANGE_BY_COMPONENT = {
    "year": (1800, 2200),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (1, 53),
    "day": (1, 31),
    "hour": (0, 24),
}
_MIN_IN_RANGE_FRACTION = 0.99
# The components that can follow a year, in order of preference.
_COMPONENT_COMBINATIONS = (("month", "day", "hour"), ("month", "day"), ("week",), ("month",), ("quarter",))
_STOP_WORDS = {"of", "no", "num", "number", "iso", "date"}
_TIME_WORDS = {"date", "datetime", "time", "timestamp", "period", "month", "week", "day", "yearmonth", "yyyymm", "ym"}
# A date with one of these in its name is an attribute of a person or an object, rather than the time of the row.
_ATTRIBUTE_WORDS = {"birth", "born", "dob", "built", "build", "expiry", "expiration", "exp", "renovated"}
_TRIAL_ROW_COUNT = 100  # The rows that are parsed to test candidate time columns.


def fit_time_spec(table: ParsedTable, plan: Plan, options: ReadOptions) -> tuple[ParsedTable, TimeSpec | None]:
    """Infer how the columns `plan.time` of a training table form a time.

    Args:
        table: The training table, with its raw values.
        plan: Supplies `time`.
        options: Supplies the user's `date_format`.

    Returns:
        The table, with those columns parsed for their roles and all two-digit years resolved, and the `TimeSpec`,
        which is None if `plan.time` is empty.

    Raises:
        LatewoodError: If the columns do not form a time, or contradict `options.date_format`.
    """
    if not plan.time:
        return _resolve_table_years(table, None, is_fitting=True), None
    if len(plan.time) > 1:
        table = _convert_durations_to_times_of_day(table, plan.time)
    elif options.date_format:
        table = _apply_date_format(table, plan.time[0], options.date_format)

    time_spec = infer_time_spec(table.frame, plan.time)
    for name, logical_type in time_spec.get_logical_types().items():
        if logical_type == "date" and table.formats[name].logical_type != "date":
            table = parse_column_as_dates(table, name, options)
        elif logical_type == "text":  # A month or a time of day may be text in one file and a number in the next.
            table = table.with_column(table.frame[name], _TEXT_FORMAT)

    zone = time_spec.infer_zone_from_offsets(table.frame)
    if zone is None and "date" in time_spec.roles:
        date_column_name = time_spec.columns[time_spec.roles.index("date")]
        zone = table.formats[date_column_name].time_zone
    time_spec = replace(time_spec, zone=None if zone == UTC_ZONE else zone)
    return _resolve_table_years(table, time_spec, is_fitting=True), time_spec


def apply_fitted_time_spec(table: ParsedTable, time_spec: TimeSpec | None) -> ParsedTable:
    """Return a `table` of new data with its two-digit years resolved by the rules that were fitted in training.

    `time_spec` is that of the training table, or None if it had no time columns.
    """
    return _resolve_table_years(table, time_spec, is_fitting=False)


def resolve_two_digit_years(
    frame: pl.DataFrame, formats: Mapping[str, ColumnFormat], time_spec: TimeSpec | None, is_fitting: bool = False
) -> tuple[pl.DataFrame, dict[str, ColumnFormat]]:
    """Assign a century to each two-digit year, relative to its row's time.

    Args:
        frame: Parsed columns with their date metadata columns.
        formats: The format of each column, which includes its rule for centuries.
        time_spec: The time columns, if there are any.
        is_fitting: Whether to infer those rules from `frame`.

    Returns:
        The frame, with no date metadata but `time_spec.utc_offset_column`, and the formats with any inferred rules.
    """
    formats = dict(formats)
    column_names = set(frame.columns)
    time_names = time_spec.columns if time_spec else ()
    two_digit_names = [name for name in formats if get_year_mask_column_name(name) in column_names]
    names = [name for name in formats if formats[name].logical_type == "date"] if is_fitting else two_digit_names
    has_row_dates = time_spec is not None and time_spec.has_calendar and column_names.issuperset(time_names)
    row_years = None
    # The time columns are resolved first, since the other dates are relative to them.
    for name in sorted(names, key=lambda name: name not in time_names):
        if time_spec and has_row_dates and row_years is None and name not in time_names:
            row_years = extract_years(time_spec.compute_timestamps(frame) + time_spec.compute_utc_offsets(frame))
        if name not in two_digit_names:
            formats[name] = infer_century_from_full_years(frame[name], formats[name], row_years)
            continue
        if is_fitting:
            formats[name] = infer_century(frame, name, formats[name], row_years)
        frame = resolve_column_century(frame, name, formats[name], row_years)

    time_offset_name = time_spec.utc_offset_column if time_spec else None
    offset_names = {get_offset_column_name(name) for name in formats} & column_names
    frame = frame.drop(offset_names - {time_offset_name})
    if time_offset_name and time_offset_name not in column_names:
        frame = frame.with_columns(pl.lit(None, pl.Float64).alias(time_offset_name))
    return frame, formats


def _resolve_table_years(table: ParsedTable, time_spec: TimeSpec | None, is_fitting: bool) -> ParsedTable:
    frame = table.frame.hstack(table.date_metadata_frame.get_columns())
    frame, formats = resolve_two_digit_years(frame, table.formats, time_spec, is_fitting)
    return replace(table, frame=frame, formats=formats, date_metadata_frame=build_frame([], frame.height))


def _convert_durations_to_times_of_day(table: ParsedTable, names: Collection[str]) -> ParsedTable:
    """Convert each duration column among `names` to text such as "09:30:00", if most of its values have that form."""
    for name in names:
        if table.formats[name].notation == DURATION_NOTATION:
            times_of_day = format_time_of_day(table.frame[name])
            if 2 * times_of_day.str.contains(":").sum() > times_of_day.count():
                table = table.with_column(times_of_day, _TEXT_FORMAT)
    return table


def _apply_date_format(table: ParsedTable, name: str, date_format: str) -> ParsedTable:
    """Parse the time column with the user's `date_format` if that fits 90% of a sample, whatever was inferred."""
    raw_column = table.get_raw_column(name)
    if raw_column.dtype == pl.Datetime or table.formats[name].notation == date_format:
        return table
    texts = [
        value if isinstance(value, str) else format_date_digits(value, date_format)
        for value in sample_distinct_values(raw_column)
    ]
    mismatches = [text for text in texts if parse_with_date_format(text, date_format) is None]
    if len(mismatches) == len(texts):
        # If the column holds dates in another format, then `date_format` is meant for another column.
        if table.formats[name].logical_type == "date":
            return table
        if texts and not raw_column.dtype.is_temporal() and count_format_votes(raw_column, "date").is_numeric_date:
            return table
    if 10 * len(mismatches) > len(texts):
        raise LatewoodError(
            f'"{mismatches[0]}" in "{name}" does not have the format {date_format}.',
            f"Correct {format_argument('date_format')}, or leave it out.",
        )
    return parse_column_with_format(table, name, ColumnFormat("date", date_format, parser_version=PARSER_VERSION))


def detect_time_columns(
    frame: pl.DataFrame, formats: Mapping[str, ColumnFormat], ambiguous_date_names: Collection[str] = ()
) -> list[str]:
    """Return the columns that most probably give each row's time, or an empty list.

    The order of preference is: year, month and day columns; a date column, with any time-of-day column; a numeric date
    with a suitable name; and a year with a coarser component.

    Args:
        frame: The parsed table.
        formats: The candidate columns and their formats.
        ambiguous_date_names: Columns of dates that were left as text, because their format is ambiguous.
    """
    date_names = [name for name in formats if formats[name].logical_type == "date" or name in ambiguous_date_names]
    date_names.sort(key=lambda name: (_is_attribute_name(name), frame[name].null_count()))
    other_names = [name for name in formats if name not in date_names and not _is_attribute_name(name)]
    component_names = max(_iter_component_columns(frame, other_names), key=len, default=[])

    # A datetime with hours is more precise than year, month and day columns.
    has_hours = bool(date_names) and _has_nonzero_hours(frame[date_names[0]])
    if len(component_names) > 2 and not has_hours and _is_calendar_time(frame, component_names):
        return component_names
    if date_names:
        time_of_day_names = [name for name in other_names if name.casefold() in ("time", "clock")]
        date_and_time_names = date_names[:1] + time_of_day_names[:1]
        return date_and_time_names if _is_calendar_time(frame, date_and_time_names) else date_names[:1]
    for name in other_names:
        if _TIME_WORDS.intersection(_get_name_words(name)) and _has_numeric_dates(frame[name], formats[name]):
            return [name]
    return component_names if component_names and _is_calendar_time(frame, component_names) else []


def _get_name_words(name: str) -> list[str]:
    return [_ABBREVIATIONS.get(word, word) for word in split_column_name(name)]


def _is_attribute_name(name: str) -> bool:
    return not _ATTRIBUTE_WORDS.isdisjoint(_get_name_words(name))


def _has_nonzero_hours(column: pl.Series) -> bool:
    return column.dtype == pl.Datetime and bool((column.dt.hour() > 0).any())


def _iter_component_columns(frame: pl.DataFrame, names: list[str]) -> Iterator[list[str]]:
    """Yield each year column with the finer components that share the rest of its name: "YrSold" with "MoSold"."""
    groups = dict[tuple[str, ...], dict[str, str]]()
    for name in names:
        words = _get_name_words(name)
        components = [word for word in words if word in _RANGE_BY_COMPONENT]
        is_day_of_week = components[:2] == ["day", "week"]
        if components and not is_day_of_week and _has_component_values(frame[name], components[0]):
            stem = tuple(word for word in words if word not in components and word not in _STOP_WORDS)
            groups.setdefault(stem, {}).setdefault(components[0], name)
    for name_by_component in groups.values():
        for combination in _COMPONENT_COMBINATIONS:
            if {"year", *combination} <= name_by_component.keys():
                yield [name_by_component[component] for component in ("year", *combination)]
                break


def _has_component_values(column: pl.Series, component: str) -> bool:
    """Return whether the values of `column` are plausible for a date component such as "month"."""
    numbers = column.cast(pl.Float64, strict=False).drop_nulls()
    if numbers.is_empty():
        return component in ("month", "quarter", "week")  # These can be text: January, Q1, W01.
    is_in_range = numbers.is_between(*_RANGE_BY_COMPONENT[component]) & (numbers % 1 == 0)
    return bool(is_in_range.sum() >= _MIN_IN_RANGE_FRACTION * len(numbers))


def _has_numeric_dates(column: pl.Series, column_format: ColumnFormat) -> bool:
    """Return whether a numeric column holds dates, such as 20240131 or epoch seconds."""
    if column_format.logical_type != "number":
        return False
    notations = count_format_votes(column, "date").notations
    # A count of days or seconds can resemble a year or a spreadsheet's date, so those require "date" in the name.
    if notations in (("year",), ("spreadsheet serial",)):
        return "date" in _get_name_words(column.name)
    return bool(notations)


def _is_calendar_time(frame: pl.DataFrame, columns: list[str]) -> bool:
    """Return whether `columns` form valid dates in the first rows of `frame`."""
    try:
        time_spec = infer_time_spec(frame, columns)
        time_spec.compute_timestamps(frame.head(_TRIAL_ROW_COUNT))
    except LatewoodError:
        return False
    return time_spec.has_calendar
