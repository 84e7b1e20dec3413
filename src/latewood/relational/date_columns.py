"""Infers the role of each date column of a related table.

One date is the row's time, from which it is available. Another may be an end date, which closes a validity range or an
event; a row is open while it has none. An end date, and each column that is filled in with it, is masked: it reads as
null until that date has passed. The time is provisional if it was inferred before the other dates were examined.
All times here are epoch seconds on the table's local clock.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.joins import Join
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.schema import Schema
from latewood.data.target_column import MIN_DOMINANT_FRACTION
from latewood.io.column_names import find_column_name, resolve_column_name
from latewood.io.parsing.localize import extract_timestamps
from latewood.io.read import ParsedTable
from latewood.relational.availability import SENTINEL_DISTANCE_SECONDS
from latewood.relational.columns import ColumnArray, factorize_keys
from latewood.relational.periods import infer_period
from latewood.relational.screening import BIN_CAPACITY, bin_column
from latewood.relational.sources import parse_time_columns
from latewood.relational.specs import RelatedTableSpec
from latewood.relational.table import compute_row_times
from latewood.relational.validity_ranges import VALIDITY_NAME_PATTERN, is_chained, is_named_as_total, is_validity_range

_DEADLINE_NAME_PATTERN = re.compile(r"(?<!over)due|deadline|scheduled|promised", re.IGNORECASE)
_MIN_LATER_FRACTION = 0.01  # Of the rows. Fewer dates that follow another column may be data-entry errors.
_MIN_MISSED_FRACTION = 0.05  # Of the rows that miss a deadline, for another date to count as its outcome.
_MIN_OPEN_ROWS = 5  # To compare the values of open rows with those of ended rows.
_MIN_DEFAULT_FRACTION = 0.9  # Of open rows that hold one value, in a column that is filled in at the end.
_MAX_TOTAL_VARIATION = 0.5  # Between open and ended rows, in a column that is known from the start.


def infer_availability(table: ParsedTable, join: Join, spec: RelatedTableSpec, main_schema: Schema) -> Join:
    """Complete a dated `join` with its time, end dates, masked columns, period and resolution.

    Args:
        table: The related rows.
        join: Has its key, its delay, and a declared or provisional time.
        spec: The user's settings. What they declare is not inferred.
        main_schema: The main table's schema.

    Raises:
        LatewoodError: If one table has dates and the other counts steps, or a setting does not fit the date columns.
    """
    parsed_table, schema = parse_time_columns(table, join.time, spec.read_options)
    assert schema.time_spec
    assert main_schema.time_spec
    if schema.time_spec.has_calendar != main_schema.time_spec.has_calendar:
        raise LatewoodError(
            f'of "{join.time[0]}" and the main table\'s time, one is a date and the other a count of steps.',
            f"Give both the same kind of time, or name another in {format_argument('tables')}.",
        )
    key_codes = factorize_keys([parsed_table.frame[name] for name in join.key], parsed_table.frame.height).inverse
    start_times = compute_row_times(parsed_table.frame, schema).local_seconds
    dates = _read_date_columns(parsed_table, join) if schema.time_spec.has_calendar and not join.is_context else {}
    is_range = partial(is_validity_range, parsed_table, join, spec, key_codes)
    declared_ends = tuple(_resolve_end_column(name, dates) for name in spec.end or ())

    is_time_provisional = spec.time is None and not find_column_name(join.time[0], spec.key or ())
    if dates and is_time_provisional:
        if schema.time_spec.roles == ("date",):
            dates[join.time[0]] = _remove_sentinels(start_times)
        eligible_dates = {name: values for name, values in dates.items() if name not in declared_ends}
        join = _select_time_column(join, start_times, eligible_dates, is_range)
        if join.time != schema.time_spec.columns:
            parsed_table, schema = parse_time_columns(table, join.time, spec.read_options)
            start_times = compute_row_times(parsed_table.frame, schema).local_seconds
        dates.pop(join.time[0], None)

    if join.known != "always" and spec.end != ():
        join = _infer_masks(parsed_table, join, spec, start_times, dates, key_codes, declared_ends)
    time_name = join.time[0]
    if spec.period is None and any(
        VALIDITY_NAME_PATTERN.search(time_name + end) or is_range(time_name, end, dates | {time_name: start_times})
        for end in join.end
    ):
        spec = replace(spec, period=0.0)  # A version holds from its start, so it waits for no period to end.
    return infer_period(join, spec, start_times, key_codes, list(dates.values()), schema, main_schema)


def _read_date_columns(table: ParsedTable, join: Join) -> dict[str, np.ndarray]:
    """Return the date columns other than the time, with NaN where a row has no date yet."""
    excluded_names = {*join.key, *join.time, *join.drop}
    names = [
        name
        for name, column_format in table.formats.items()
        if column_format.logical_type == "date" and name not in excluded_names
    ]
    table.check_unambiguous(names)
    return {name: _remove_sentinels(extract_timestamps(table.frame[name])) for name in names}


def _remove_sentinels(dates: np.ndarray) -> np.ndarray:
    """Return `dates` with NaN for an outlying first or last date that marks open rows, such as 2099-12-31."""
    distinct = np.unique(dates[~np.isnan(dates)])
    if len(distinct) < 2:
        return dates
    # With two dates, either could be the outlier. It is the first if that is at or before the epoch, else the second.
    if len(distinct) == 2:
        is_wide_gap = np.ptp(distinct) > 10 * SENTINEL_DISTANCE_SECONDS
        is_sentinel = np.array([distinct[0] <= 0, distinct[0] > 0]) & is_wide_gap
    else:
        is_sentinel = np.diff(distinct)[[0, -1]] > SENTINEL_DISTANCE_SECONDS
    sentinels = distinct[[0, -1]][is_sentinel]
    return np.where(np.isin(dates, sentinels), np.nan, dates)


def _resolve_end_column(name: str, dates: Mapping[str, np.ndarray]) -> str:
    if column_name := find_column_name(name, dates):
        return column_name
    raise LatewoodError(
        f'end is "{name}", which is not a date column besides the time.', "Name the date that ends a row."
    )


def _select_time_column(
    join: Join, provisional_times: np.ndarray, dates: Mapping[str, np.ndarray], is_range: Callable[..., bool]
) -> Join:
    """Set `time` to the latest nearly complete column of `dates` that is neither a range's end nor a deadline.

    Other such columns that are later in some rows become `not_before`.
    """
    complete = {name: values for name, values in dates.items() if np.mean(~np.isnan(values)) >= MIN_DOMINANT_FRACTION}
    candidates = {
        end: values
        for end, values in complete.items()
        if not any(is_range(start, end, complete) for start in complete if start != end)
    }
    candidates = {name: values for name, values in candidates.items() if not _is_deadline(name, candidates)}
    time_columns = join.time
    latest_times = provisional_times
    if len(time_columns) == 1:
        for name, values in candidates.items():
            is_ruled_out = time_columns[0] in dates and time_columns[0] not in candidates
            if is_ruled_out or np.sum(values > latest_times) > np.sum(values < latest_times):
                time_columns = (name,)
                latest_times = values
    # A row with a null in a `not_before` column is never read, so a column with nulls has a higher threshold.
    not_before = [
        name
        for name, values in candidates.items()
        if np.mean(values > latest_times) > (_MIN_LATER_FRACTION if np.isnan(values).any() else 0)
    ]
    return replace(join, time=time_columns, not_before=tuple(not_before))


def _is_deadline(name: str, dates: Mapping[str, np.ndarray]) -> bool:
    """Return whether `name` is named like a deadline, and an outcome in `dates` is sometimes later than it."""
    outcomes = [values for other_name, values in dates.items() if not _DEADLINE_NAME_PATTERN.search(other_name)]
    is_missed = any(np.mean(values > dates[name]) >= _MIN_MISSED_FRACTION for values in outcomes)
    return is_missed and _DEADLINE_NAME_PATTERN.search(name) is not None


def _infer_masks(
    table: ParsedTable,
    join: Join,
    spec: RelatedTableSpec,
    start_times: np.ndarray,
    dates: Mapping[str, np.ndarray],
    key_codes: np.ndarray,
    declared_ends: tuple[str, ...],
) -> Join:
    """Set `end` and `masked_until`: a date masks itself, and an end date masks the columns filled in with it."""
    # A row that is dated by meeting or missing a deadline was written when that deadline was already set.
    deadlines = [
        name for name, values in dates.items() if _is_deadline(name, {join.time[0]: start_times, name: values})
    ]
    masked_dates = [name for name in dates if name in declared_ends or name not in (*join.not_before, *deadlines)]
    ends = list(declared_ends) or [name for name in masked_dates if _is_end_date(dates[name], start_times)]
    ends.sort(key=lambda name: _compute_mean_duration(start_times, dates[name]))

    if spec.at_end is None:
        value_names = [name for name in table.formats if name not in (*join.key, *join.time, *join.drop, *dates)]
        end_by_column: dict[str, str] = {}
        for end in ends:  # The latest end that a column depends on wins.
            filled_names = _find_columns_filled_at_end(table, value_names, start_times, dates[end], key_codes)
            end_by_column |= dict.fromkeys(filled_names, end)
    elif spec.at_end and not ends:
        raise LatewoodError("at_end is given, but no date column ends the rows.", "Name that column as end.")
    else:
        end_by_column = {resolve_column_name(name, list(table.formats)): ends[-1] for name in spec.at_end}
    mask_date_by_column = {name: name for name in masked_dates} | end_by_column
    return replace(join, end=tuple(ends), masked_until=tuple(mask_date_by_column.items()))


def _compute_mean_duration(start_times: np.ndarray, end_times: np.ndarray) -> float:
    return float(np.nansum(end_times - start_times) / max(np.sum(~np.isnan(end_times)), 1))


def _is_end_date(dates: np.ndarray, start_times: np.ndarray) -> bool:
    """Return whether some of `dates` follow `start_times`. An open event may end on the day on which it starts."""
    is_open = np.isnan(dates)
    start_days = start_times // SECONDS_PER_DAY * SECONDS_PER_DAY
    is_later = dates >= start_days if is_open.any() else dates > start_times
    return bool(is_later.sum() > _MIN_LATER_FRACTION * np.sum(~is_open))


def _find_columns_filled_at_end(
    table: ParsedTable, names: Sequence[str], start_times: np.ndarray, end_times: np.ndarray, key_codes: np.ndarray
) -> list[str]:
    """Return those of `names` that are final only when their row ends. Both open and ended rows must exist.

    Those are the columns whose values differ between open and ended rows, and totals over consecutive ranges.
    """
    is_open = np.isnan(end_times)
    if not 0 < is_open.sum() < len(is_open):
        return []
    is_range = is_chained(start_times, end_times, key_codes)
    return [
        name
        for name in names
        if (is_range and is_named_as_total(name))  # An open row may hold the total so far, which looks final.
        or _is_filled_at_end(ColumnArray.from_series(table.frame[name], table.formats[name]), is_open, is_range)
    ]


def _is_filled_at_end(column: ColumnArray, is_open: np.ndarray, is_range: bool) -> bool:
    """Return whether `column` separates open rows from ended ones, as a status or a final amount does."""
    is_null = np.isnan(column.values)
    if is_null[is_open].mean() >= _MIN_DEFAULT_FRACTION:
        return bool(is_null[~is_open].mean() < is_null[is_open].mean())
    if is_open.sum() < _MIN_OPEN_ROWS:
        return False

    open_values, counts = np.unique(column.values[is_open & ~is_null], return_counts=True)
    is_filled = ~is_null & (column.values != open_values[counts.argmax()])
    open_filled_fraction = is_filled[is_open].mean()
    if open_filled_fraction <= 1 - _MIN_DEFAULT_FRACTION and is_filled[~is_open].mean() > 3 * open_filled_fraction:
        return True
    # The open versions of a validity range are the newest, so a number that merely drifts would differ too.
    if is_range and column.logical_type == "number":
        return False

    bins = bin_column(column)
    open_distribution, ended_distribution = (
        np.bincount(bins[row_mask], minlength=BIN_CAPACITY) / row_mask.sum() for row_mask in (is_open, ~is_open)
    )
    return bool(np.abs(open_distribution - ended_distribution).sum() / 2 > _MAX_TOTAL_VARIATION)
