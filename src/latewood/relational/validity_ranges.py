"""Detects validity ranges: related rows that are versions of a record, as in a type 2 slowly changing dimension.

A version, such as a price, holds from its start date and may be read from then on. A total over the same span is known
only at its end date, so to mistake one for a version would leak. A row is open, or current, while it has no end date.
"""

import re
from collections.abc import Mapping

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.joins import Join
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.io.read import ParsedTable
from latewood.relational.columns import ColumnArray
from latewood.relational.periods import infer_row_spacing_seconds
from latewood.relational.specs import RelatedTableSpec

VALIDITY_NAME_PATTERN = re.compile(r"(?<!in)(valid(?!at)|effective)", re.IGNORECASE)

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Words in the names of columns that are set in advance, and of columns that are measured over a span.
_PRESET_WORDS = frozenset({"price", "tariff", "fee", "rent", "discount", "limit", "quota", "tier", "grade", "version"})
_TOTAL_WORDS = frozenset({"total", "sum", "mean", "avg", "average", "median"})
_AGGREGATE_WORDS = _TOTAL_WORDS.union(
    {"count", "min", "max", "high", "low", "close", "closing", "last", "paid", "period", "week", "month", "quarter"}
)
_MIN_CHAINED_FRACTION = 0.7  # Of consecutive rows of a key. The rest may have a gap or an overlap.


def is_validity_range(
    table: ParsedTable,
    join: Join,
    spec: RelatedTableSpec,
    key_codes: np.ndarray,
    start_name: str,
    end_name: str,
    dates: Mapping[str, np.ndarray],
) -> bool:
    """Return whether the rows are versions that hold between two dates, and not events or totals of that span.

    Args:
        table: The related rows.
        join: Has the key and the dropped columns.
        spec: The user's settings. A declared time or period decides a table that is ambiguous.
        key_codes: An integer for each row's key.
        start_name: The candidate start column, one of `dates`.
        end_name: The candidate end column, another of `dates`.
        dates: Local epoch seconds by column, with NaN where a row is open.

    Raises:
        LatewoodError: If the rows look like prices but at most half of the keys have an open row,
            so that they could be either.
    """
    start_times = dates[start_name]
    end_times = dates[end_name]
    if np.sum(end_times > start_times) <= np.sum(end_times < start_times):
        return False
    if VALIDITY_NAME_PATTERN.search(start_name) and VALIDITY_NAME_PATTERN.search(end_name):
        return True
    if not is_chained(start_times, end_times, key_codes):
        return False

    # Totals are chained too, but they are regular, or have no open row.
    order = np.lexsort((start_times, key_codes))
    last_row_indices = order[np.diff(key_codes[order], append=-1) != 0]
    has_open_rows = np.isnan(end_times[last_row_indices]).mean() > 0.5
    spacing_seconds = infer_row_spacing_seconds(start_times, key_codes)
    is_irregular = spacing_seconds == 0
    # Totals of calendar days cannot leak as versions, since a date with no time of day is read after that day.
    is_calendar_day = spacing_seconds == SECONDS_PER_DAY and np.nanmedian(start_times % SECONDS_PER_DAY) == 0
    if has_open_rows and (spec.period == 0 or is_irregular or is_calendar_day):
        return True
    if spec.period or _split_words(f"{start_name} {end_name}") & _AGGREGATE_WORDS:
        return False

    columns = _read_value_columns(table, join)
    if not all(_is_set_in_advance(name, column, order, key_codes) for name, column in columns.items()):
        return False
    preset_names = [name for name in columns if _split_words(name) & _PRESET_WORDS]
    if preset_names and not has_open_rows and spec.time is None and join.known == "before":
        raise LatewoodError(
            f'{format_quoted_names(preset_names)} may hold from "{start_name}", or be measured until "{end_name}" '
            "and unknown before it.",
            f'In {format_argument("tables")}, give time = "{start_name}" and period = 0 if each row is known from '
            f'its start, or else time = "{end_name}".',
        )
    return bool(has_open_rows)


def is_named_as_total(name: str) -> bool:
    """Return whether the column `name`, such as "total_usage", denotes a sum or a mean over a span of time."""
    return bool(_split_words(name) & _TOTAL_WORDS)


def is_chained(start_times: np.ndarray, end_times: np.ndarray, key_codes: np.ndarray) -> bool:
    """Return whether most rows end at most a day before the next row of their key starts.

    Args:
        start_times: Each row's start, in epoch seconds. Shape (row_count,), in any order.
        end_times: Each row's end, or NaN if it is open. Shape (row_count,).
        key_codes: An integer for each row's key. Shape (row_count,).
    """
    order = np.lexsort((start_times, key_codes))
    is_same_key = np.diff(key_codes[order]) == 0
    gaps = (start_times[order][1:] - end_times[order][:-1])[is_same_key]
    return len(gaps) > 0 and bool(np.mean((gaps >= 0) & (gaps <= SECONDS_PER_DAY)) >= _MIN_CHAINED_FRACTION)


def _read_value_columns(table: ParsedTable, join: Join) -> dict[str, ColumnArray]:
    """Return the columns that are not dates, keys or dropped."""
    excluded_names = {*join.key, *join.drop}
    names = [
        name
        for name, column_format in table.formats.items()
        if column_format.logical_type != "date" and name not in excluded_names
    ]
    table.check_unambiguous(names)
    return {name: ColumnArray.from_series(table.frame[name], table.formats[name]) for name in names}


def _is_set_in_advance(name: str, column: ColumnArray, order: np.ndarray, key_codes: np.ndarray) -> bool:
    """Return whether a column is a label, a price, or a number that rarely changes. `order` sorts by key and time."""
    words = _split_words(name)
    if words & _AGGREGATE_WORDS:
        return False
    if column.logical_type != "number" or words & _PRESET_WORDS or "current" in words:
        return True
    values = column.values[order]
    # Pairs of zeros are ignored, because a sparse count repeats them too.
    is_compared = (np.diff(key_codes[order]) == 0) & (np.abs(values[1:]) + np.abs(values[:-1]) > 0)
    unchanged_count = np.sum(np.diff(values)[is_compared] == 0)
    return bool(2 * unchanged_count >= is_compared.sum())


def _split_words(name: str) -> set[str]:
    """Return the lowercase words of a snake_case or camelCase name."""
    return {word.casefold() for word in _WORD_PATTERN.findall(name)}
