"""Trailing-window aggregates of a dated related table, each computed as of the time of a main row.

The related rows are sorted by key and time, so the rows that a main row may read are one contiguous range, which
binary search finds. The main table holds the target. A masked column is null until a later date of its row, such as
the date on which an order closes. `Aggregate` defines the statistics.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from latewood.core.config.joins import Aggregate, Join
from latewood.core.durations import SECONDS_PER_DAY
from latewood.relational import range_kernels
from latewood.relational.columns import ColumnArray

_WINDOWLESS_STATISTICS = ("value", "last", "since", "until", "open")
_OPERATION_BY_STATISTIC = {
    "sum": range_kernels.REDUCE_SUM,
    "min": range_kernels.REDUCE_MIN,
    "max": range_kernels.REDUCE_MAX,
}


class SortedTable(Protocol):
    """What aggregation reads of a `RelatedTable`, which documents these members. Rows are sorted by key, then time."""

    @property
    def join(self) -> Join: ...
    @property
    def timestamps(self) -> np.ndarray: ...
    @property
    def columns(self) -> Mapping[str, ColumnArray]: ...
    @property
    def unmask_timestamps(self) -> Mapping[str, np.ndarray]: ...
    @property
    def mask_date_by_column(self) -> Mapping[str, str]: ...
    @property
    def unmask_event_tables(self) -> Mapping[str, "SortedTable"]: ...
    def find_row_ranges(self, key_codes: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]: ...


class WindowAggregator:
    """Computes aggregates of one related table for a batch of main rows.

    It is much faster if the main rows are sorted by key and time, because overlapping windows then share their work.

    Args:
        table: The related rows.
        aggregates: All aggregates that will be requested. Their windows are located at once.
        key_codes: Each main row's index into the table's distinct keys, or -1. Shape (row_count,).
        as_of: Each main row's time, in seconds on the scale of `table.timestamps`. Shape (row_count,).
    """

    def __init__(
        self, table: SortedTable, aggregates: Sequence[Aggregate], key_codes: np.ndarray, as_of: np.ndarray
    ) -> None:
        self._table = table
        self._aggregates = aggregates
        self._key_codes = key_codes
        self._as_of = as_of
        self._unmask_aggregators: dict[str, WindowAggregator] = {}
        self._key_starts, self._key_ends = table.find_row_ranges(key_codes)

        window_days = [
            days
            for aggregate in aggregates
            if aggregate.statistic not in _WINDOWLESS_STATISTICS
            for days in _list_window_days(aggregate)
        ]
        self._window_index_by_days = {days: index for index, days in enumerate(dict.fromkeys(window_days))}
        window_seconds = [
            np.inf if days is None else round(days * SECONDS_PER_DAY) for days in self._window_index_by_days
        ]
        # One search finds the start of each window, the first row at `as_of`, and the first row that is not readable.
        boundaries = as_of - np.array([*window_seconds, 0.0, 0.0])[:, None]
        if table.join.known != "before":
            boundaries[-1] = np.nextafter(as_of, np.inf)
        offsets = np.empty(boundaries.shape, np.int64)
        range_kernels.search_sorted_ranges(table.timestamps, self._key_starts, self._key_ends, boundaries, offsets)
        self._readable_before = boundaries[-1]
        self._window_starts = offsets[:-2]
        self._same_time_starts = offsets[-2]
        self._readable_ends = offsets[-1]
        self._latest_indices = np.where(self._readable_ends > self._key_starts, self._readable_ends - 1, -1)

        self._scratch = np.empty(len(table.timestamps))
        self._cached_column: str | None = None
        self._cached_reductions: dict[tuple[int, str | None], np.ndarray] = {}

    def compute_aggregate(self, aggregate: Aggregate) -> ColumnArray:
        """Return `aggregate`, one of those given to the constructor, for each main row."""
        mask_date = self._table.mask_date_by_column.get(aggregate.column or "")
        match aggregate.statistic:
            case "last" | "value":
                return self._take_latest_values(aggregate, mask_date)
            case "open":
                ended_counts = self._get_unmask_aggregator(str(mask_date))._count_readable_rows()
                values = self._count_readable_rows() - ended_counts
            case _ if mask_date:
                return self._get_unmask_aggregator(mask_date).compute_aggregate(aggregate)
            case "since":
                values = (self._as_of - self._take_timestamps(self._latest_indices)) / SECONDS_PER_DAY
            case "until":
                next_indices = np.where(self._readable_ends < self._key_ends, self._readable_ends, -1)
                values = (self._take_timestamps(next_indices) - self._as_of) / SECONDS_PER_DAY
            case "trend":
                short_means = self._aggregate_window(aggregate, aggregate.days)
                values = short_means - self._aggregate_window(aggregate, aggregate.against_days)
            case _:
                values = self._aggregate_window(aggregate, aggregate.days)
        return ColumnArray("number", values)

    def _take_latest_values(self, aggregate: Aggregate, mask_date: str | None) -> ColumnArray:
        """Return the column's value in the latest readable row. For "value", that row must be at the as-of time."""
        row_indices = self._latest_indices
        if aggregate.statistic == "value":
            row_indices = np.where(self._readable_ends > self._same_time_starts, row_indices, -1)
        if mask_date:
            unmask_column = ColumnArray("number", self._table.unmask_timestamps[mask_date])
            is_unmasked = unmask_column.take_rows(row_indices).values < self._readable_before
            row_indices = np.where(is_unmasked, row_indices, -1)
        return self._table.columns[str(aggregate.column)].take_rows(row_indices)

    def _take_timestamps(self, row_indices: np.ndarray) -> np.ndarray:
        return ColumnArray("number", self._table.timestamps).take_rows(row_indices).values

    def _count_readable_rows(self) -> np.ndarray:
        return (self._readable_ends - self._key_starts).astype(float)

    def _get_unmask_aggregator(self, mask_date: str) -> "WindowAggregator":
        """Return an aggregator over the columns that `mask_date` masks, with each row dated by that date column."""
        if mask_date not in self._unmask_aggregators:
            events = self._table.unmask_event_tables[mask_date]
            aggregator = WindowAggregator(events, self._aggregates, self._key_codes, self._as_of)
            self._unmask_aggregators[mask_date] = aggregator
        return self._unmask_aggregators[mask_date]

    def _aggregate_window(self, aggregate: Aggregate, days: float | None) -> np.ndarray:
        """Return the count, sum, minimum or maximum over the last `days`, or the mean for any other statistic."""
        window_index = self._window_index_by_days[days]
        column_name = aggregate.column
        if column_name is None:
            return (self._readable_ends - self._window_starts[window_index]).astype(float)
        if aggregate.label is not None:
            return self._reduce_windows(column_name, range_kernels.REDUCE_COUNT_LABEL, aggregate.label)[window_index]
        if aggregate.statistic in _OPERATION_BY_STATISTIC:
            return self._reduce_windows(column_name, _OPERATION_BY_STATISTIC[aggregate.statistic])[window_index]
        counts = self._reduce_windows(column_name, range_kernels.REDUCE_COUNT_NON_NULL)[window_index]
        sums = self._reduce_windows(column_name, range_kernels.REDUCE_SUM)[window_index]
        return sums / np.where(counts > 0, counts, np.nan)

    def _reduce_windows(self, column_name: str, operation: int, label: str | None = None) -> np.ndarray:
        """Reduce a column over every window, to shape (window_count, row_count).

        A column's aggregates are requested consecutively, so only the results for the latest column are cached.
        """
        if column_name != self._cached_column:
            self._cached_column = column_name
            self._cached_reductions = {}
        if (operation, label) not in self._cached_reductions:
            column = self._table.columns[column_name]
            label_code = float(column.labels.index(label)) if label is not None and label in column.labels else -1.0
            result = np.empty(self._window_starts.shape)
            range_kernels.reduce_ranges(
                column.values, operation, label_code, self._window_starts, self._readable_ends, self._scratch, result
            )
            self._cached_reductions[operation, label] = result
        return self._cached_reductions[operation, label]


def _list_window_days(aggregate: Aggregate) -> tuple[float | None, ...]:
    return (aggregate.days, aggregate.against_days) if aggregate.statistic == "trend" else (aggregate.days,)
