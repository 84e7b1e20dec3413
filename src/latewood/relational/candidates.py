"""Enumerates the aggregates that a related table could add to the main rows, before feature selection.

The candidates of a lookup (one row per key, no time) are its columns. Those of a dated table are counts, sums, means
and extremes over trailing windows whose lengths suit the time between its rows. The names made here are stored in
plans and typed by users, so they must not change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from latewood.core.config.joins import Aggregate, AggregateStatistic, Join
from latewood.core.durations import SECONDS_PER_DAY
from latewood.data.id_inference import is_numeric_identifier
from latewood.relational.columns import ColumnArray
from latewood.relational.table import RelatedTable

# Window lengths in days, and their names. Years are long enough to reach back over leap days.
_CALENDAR_WINDOWS = {
    1 / 86400: "second",
    10 / 86400: "10 seconds",
    1 / 1440: "minute",
    10 / 1440: "10 minutes",
    1 / 48: "30 minutes",
    1 / 24: "hour",
    1 / 8: "3 hours",
    1 / 2: "12 hours",
    1: "day",
    3: "3 days",
    7: "7 days",
    14: "14 days",
    31: "31 days",
    92: "92 days",
    366: "year",
    1096: "3 years",
    3653: "10 years",
}
# The same for a time column that counts steps, each of which is stored as a day: 1, 3, 10, 30, and so on.
_STEP_WINDOWS = {1.0: "step"} | {
    float(count): f"{count:,} steps" for power in range(12) for count in (3 * 10**power, 10 * 10**power)
}
_NAME_BY_STATISTIC: dict[AggregateStatistic, str] = {
    "sum": "sum of",
    "mean": "mean of",
    "min": "lowest",
    "max": "highest",
}
_MAX_WINDOW_RATIO = 31  # Of the longest finite window to the shortest, so that daily rows reach a month.
_MAX_COUNTED_LABELS = 8  # Each label adds a candidate for each window.


def list_candidate_aggregates(table: RelatedTable, max_timestamp: float) -> list[Aggregate]:
    """Return every candidate aggregate of `table`, with those of one column next to each other.

    Args:
        table: The related table.
        max_timestamp: Epoch seconds. Later rows do not affect the choice of windows, labels and numeric columns.
    """
    join = table.join
    if join.time:
        candidates = list(_iter_dated_aggregates(table.take_rows(np.flatnonzero(table.timestamps <= max_timestamp))))
    else:
        candidates = [Aggregate(name, "value", name) for name in table.columns]
    return [replace(candidate, name=f"{join.name}: {candidate.name}") for candidate in candidates]


def _iter_dated_aggregates(table: RelatedTable) -> Iterator[Aggregate]:
    """Yield the candidates of a dated table, without the table's name as a prefix."""
    join = table.join
    has_calendar = bool(table.schema.time_spec and table.schema.time_spec.has_calendar)
    unit = "days" if has_calendar else "steps"
    windows = _select_windows(table, _CALENDAR_WINDOWS if has_calendar else _STEP_WINDOWS)
    shortest_days, *_, longest_days = windows
    if join.known != "before":
        windows = {0.0: "at the time"} | windows

    yield Aggregate(f"{unit} since the last row", "since")
    if join.known == "always":
        yield Aggregate(f"{unit} until the next row", "until")
    for days, window_name in windows.items():
        yield Aggregate(f"count of rows, {window_name}", "count", days=days)
    for name, column in table.columns.items():
        is_quantity = column.logical_type == "number" and not is_numeric_identifier(
            name, column.values, table.timestamps
        )
        yield from _iter_column_aggregates(join, name, column, windows, is_quantity)
        if is_quantity:
            trend_name = f"trend of {name}, {windows[shortest_days]} against {windows[longest_days]}"
            yield Aggregate(trend_name, "trend", name, days=shortest_days, against_days=longest_days)


def _iter_column_aggregates(
    join: Join, name: str, column: ColumnArray, windows: Mapping[float | None, str], is_quantity: bool
) -> Iterator[Aggregate]:
    yield Aggregate(f"last {name}", "last", name)
    if name in join.end:
        yield Aggregate(f"count of rows with no {name} yet", "open", name)
    if join.known != "before":
        yield Aggregate(name, "value", name)
    labels = _list_countable_labels(column)
    for days, window_name in windows.items():
        for label in labels:
            yield Aggregate(f"count of {name} = {label}, {window_name}", "count", name, days=days, label=label)
        if is_quantity:
            for statistic, statistic_name in _NAME_BY_STATISTIC.items():
                yield Aggregate(f"{statistic_name} {name}, {window_name}", statistic, name, days=days)


def _select_windows(table: RelatedTable, name_by_days: Mapping[float, str]) -> dict[float | None, str]:
    """Return the names of at least two windows by their length in days, where None is all of a key's past.

    The shortest is about the median time between the rows of a key.
    """
    gap_days = np.diff(table.timestamps)[np.diff(table.key_codes) == 0] / SECONDS_PER_DAY
    median_gap_days = np.median(gap_days[gap_days > 0]) if (gap_days > 0).any() else 1.0
    shortest_days = min((days for days in name_by_days if days >= 0.9 * median_gap_days), default=max(name_by_days))
    windows: dict[float | None, str] = {
        float(days): f"last {name}"
        for days, name in name_by_days.items()
        if shortest_days <= days <= _MAX_WINDOW_RATIO * shortest_days
    }
    if table.join.key or len(windows) < 2:
        windows[None] = "all time"
    return windows


def _list_countable_labels(column: ColumnArray) -> list[str]:
    """Return the labels that occur in a text column, or none if there is only one or there are too many."""
    if column.logical_type != "text":
        return []
    label_codes = np.unique(column.values[~np.isnan(column.values)]).astype(int)
    return [column.labels[code] for code in label_codes] if 1 < len(label_codes) <= _MAX_COUNTED_LABELS else []
