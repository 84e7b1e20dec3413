"""Related tables as a model stores them, and the as-of join that adds their columns to main rows.

The main table holds the target. A related table is a lookup, with one row per key, or is dated. A main row reads only
the dated rows that were available at its own time (its as-of time), through aggregates such as a sum over the last
7 days. A table is stale for a main row that lies so far past its end that related rows are probably missing.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.joins import Aggregate, Join
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.data.dataset import Dataset
from latewood.data.schema import Schema
from latewood.data.timestamp_outliers import find_timestamp_outliers
from latewood.io.parsing.timezones import UTC_ZONE, TimeZone
from latewood.relational.columns import ColumnArray, build_composite_key, factorize_keys

_NUMPY_UNIT_BY_RESOLUTION = {"year": "Y", "month": "M"}
_STALE_WINDOW_FRACTION = 0.1  # Of the shortest window, that a table may lack before it counts as stale.


class RowTimes(NamedTuple):
    """Each row's time in epoch seconds, in UTC and on the local clock. NaN if it has none."""

    utc_seconds: np.ndarray
    local_seconds: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "RowTimes":
        """Return the times of the rows of `dataset`."""
        return cls(dataset.times, dataset.local_times)

    def truncate_to_resolution(self, join: Join) -> np.ndarray:
        """Truncate each time to the start of its `join.grain`. Days, months and years are on the local clock."""
        if join.grain == "day":
            return np.floor(self.local_seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY
        if join.grain not in _NUMPY_UNIT_BY_RESOLUTION:
            times = self.local_seconds if join.local else self.utc_seconds
            return times - self.local_seconds % SECONDS_PER_HOUR if join.grain == "hour" else times
        seconds = np.floor(np.nan_to_num(self.local_seconds)).astype("i8").astype("M8[s]")
        starts = seconds.astype(f"M8[{_NUMPY_UNIT_BY_RESOLUTION[join.grain]}]").astype("M8[s]").astype(float)
        return np.where(np.isnan(self.local_seconds), np.nan, starts)


class RelatedTable(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The rows of one related table, sorted by key and then by time. A lookup has one row per key, at time 0.

    Attributes:
        join: How the table is joined, and the aggregates that it adds.
        schema: How to read newer rows of it.
        distinct_keys: The normalized keys.
        key_codes: Each row's index into `distinct_keys`. All arrays have shape (row_count,).
        timestamps: The last time that each row covers, plus any delay, in epoch seconds. Later main rows may read it.
        columns: The stored values, by column name.
        unmask_timestamps: Some values, such as an order's final status, are masked (null) until a later date of their
            row. For each such date column, the time after which they may be read, or NaN if it has not come.
        row_hashes: A hash of the columns that identify each row, whether or not `columns` has them.
    """

    join: Join
    schema: Schema
    distinct_keys: tuple[str, ...] = msgspec.field(name="keys")
    key_codes: np.ndarray = msgspec.field(name="codes")
    timestamps: np.ndarray = msgspec.field(name="times")
    columns: dict[str, ColumnArray]
    unmask_timestamps: dict[str, np.ndarray] = msgspec.field(default_factory=dict)
    row_hashes: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The kernels check no bounds, so a corrupt model file must fail here.
        values = [column.values for column in self.columns.values()]
        for array in (self.timestamps, *values, *self.unmask_timestamps.values(), self.row_hashes):
            if array is not None and array.shape != self.key_codes.shape:
                raise ValueError(f"a related table's arrays must have shape {self.key_codes.shape}, got {array.shape}")

    def sort_valid_rows(self) -> "RelatedTable":
        """Return the rows that have a key and a time, in a stable sort by both."""
        valid_indices = np.flatnonzero((self.key_codes >= 0) & ~np.isnan(self.timestamps))
        frame = pl.DataFrame(
            {"code": self.key_codes[valid_indices], "time": self.timestamps[valid_indices], "row": valid_indices}
        )
        return self.take_rows(frame.sort("code", "time", maintain_order=True)["row"].to_numpy())

    def take_rows(self, row_indices: np.ndarray) -> "RelatedTable":
        """Return the rows at `row_indices`, in that order and with the same key codes."""
        columns = {
            name: msgspec.structs.replace(column, values=column.values[row_indices])
            for name, column in self.columns.items()
        }
        return msgspec.structs.replace(
            self,
            key_codes=self.key_codes[row_indices],
            timestamps=self.timestamps[row_indices],
            columns=columns,
            unmask_timestamps={name: times[row_indices] for name, times in self.unmask_timestamps.items()},
            row_hashes=None if self.row_hashes is None else self.row_hashes[row_indices],
        )

    def align_row_times(self, row_times: RowTimes) -> np.ndarray:
        """Convert the main rows' `row_times` to epoch seconds on the clock and at the resolution of `timestamps`."""
        if self.join.uses_side_zone:
            utc_seconds = row_times.utc_seconds
            row_times = RowTimes(utc_seconds, utc_seconds + self.time_zone.get_utc_offsets(utc_seconds))
        return row_times.truncate_to_resolution(self.join)

    @property
    def time_zone(self) -> TimeZone:
        """The zone of the table's time column, or UTC."""
        zone = self.schema.time_spec.zone if self.schema.time_spec else None
        return zone or UTC_ZONE

    @cached_property
    def mask_date_by_column(self) -> dict[str, str]:
        """For each masked column, the date column until which it is null."""
        return dict(self.join.masked_until)

    @cached_property
    def unmask_event_tables(self) -> dict[str, "RelatedTable"]:
        """For each date column that masks values, the columns that it masks, as a table that is dated by it."""
        join = replace(self.join, masked_until=())
        tables = {}
        for mask_date, times in self.unmask_timestamps.items():
            columns = {
                name: column for name, column in self.columns.items() if self.mask_date_by_column.get(name) == mask_date
            }
            tables[mask_date] = RelatedTable(
                join, self.schema, self.distinct_keys, self.key_codes, times, columns
            ).sort_valid_rows()
        return tables

    @cached_property
    def _code_by_key(self) -> dict[str | None, int]:
        return {key: code for code, key in enumerate(self.distinct_keys)}

    @cached_property
    def _default_as_of(self) -> float:
        """The as-of time of a main row that has no time: just after the table's last row."""
        return float(self.timestamps.max()) + 1 if len(self.timestamps) else 1.0

    @cached_property
    def stale_after_timestamp(self) -> float:
        """The time after which a main row probably misses rows that the table does not have yet, or infinity."""
        has_calendar = self.schema.time_spec is not None and self.schema.time_spec.has_calendar
        times = np.unique(self.timestamps[~find_timestamp_outliers(self.timestamps, has_calendar)])
        if not self.join.time or len(times) < 2:
            return np.inf
        max_gap_seconds = 1.1 * np.quantile(np.diff(times), 0.99, method="higher")
        is_regular = self.join.known != "before" and max_gap_seconds < 2 * np.diff(times).min()
        shortest_window_seconds = (
            min((aggregate.days for aggregate in self.join.aggregates if aggregate.days), default=0) * SECONDS_PER_DAY
        )
        # A regular table that is read at the row's own time is stale as soon as it ends.
        grace_seconds = 0 if is_regular else max(max_gap_seconds, _STALE_WINDOW_FRACTION * shortest_window_seconds)
        return float(times[-1] + grace_seconds)

    def encode_key_columns(self, columns: Sequence[pl.Series], row_count: int) -> np.ndarray:
        """Return each row's index into `distinct_keys`, or -1 if its key does not occur here.

        Args:
            columns: The main table's key columns, in the order of `join.main_key`.
            row_count: The number of rows, which is needed only if the join has no key.
        """
        keys, inverse = factorize_keys(columns, row_count)
        return np.array([self._code_by_key.get(key, -1) for key in keys], np.int64)[inverse]

    def encode_key(self, key_values: Sequence[Any]) -> int:
        """Return the index into `distinct_keys` of one row's `key_values`, ordered like `join.main_key`, or -1."""
        return self._code_by_key.get(build_composite_key(key_values), -1)

    def encode_key_arrays(self, columns: Sequence[ColumnArray]) -> np.ndarray:
        """Return what `encode_key_columns` does, for the key `columns` of another related table.

        It avoids Polars, which a forked worker cannot use.
        """
        inverse = np.zeros(len(columns[0].values), np.int64)
        for column in columns:
            value_codes = np.unique(column.values, return_inverse=True)[1]
            _, first_indices, inverse = np.unique(
                inverse * len(value_codes) + value_codes, return_index=True, return_inverse=True
            )
        distinct = zip(*(column.take_rows(first_indices).to_list() for column in columns), strict=True)
        return np.array(list(map(self.encode_key, distinct)), np.int64)[inverse]

    def find_row_ranges(self, key_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the contiguous rows of each key.

        Args:
            key_codes: Indices into `distinct_keys`, or -1 for a key that the table lacks. Shape (row_count,).

        Returns:
            The start offsets and the exclusive end offsets, shaped like `key_codes`. They are equal for a key with no
            rows.
        """
        return self.key_codes.searchsorted(key_codes), self.key_codes.searchsorted(key_codes, "right")

    def find_lookup_indices(self, key_codes: np.ndarray) -> np.ndarray:
        """Return the index of the first row (in a lookup, the only row) for each of `key_codes`, or -1 for none."""
        start_offsets, end_offsets = self.find_row_ranges(key_codes)
        return np.where(end_offsets > start_offsets, start_offsets, -1)

    def compute_aggregates(
        self, aggregates: Sequence[Aggregate], key_codes: np.ndarray, row_times: RowTimes
    ) -> dict[str, ColumnArray]:
        """Compute `aggregates` for a batch of main rows, each as of its own time.

        Args:
            aggregates: What to compute.
            key_codes: Each main row's index into `distinct_keys`, or -1. Shape (row_count,).
            row_times: Each main row's time. A lookup ignores it.

        Returns:
            A column of row_count values for each aggregate's name.
        """
        if not self.join.time:
            row_indices = self.find_lookup_indices(key_codes)
            return {
                aggregate.name: self.columns[str(aggregate.column)].take_rows(row_indices) for aggregate in aggregates
            }
        # Imported here, so that a model with no dated table does not load the kernels.
        from latewood.relational.aggregation import WindowAggregator

        as_of = self.align_row_times(row_times)
        as_of = np.where(as_of == as_of, as_of, self._default_as_of)
        if len(key_codes) == 1:
            aggregator = WindowAggregator(self, aggregates, key_codes, as_of)
            return {aggregate.name: aggregator.compute_aggregate(aggregate) for aggregate in aggregates}
        order = np.lexsort((as_of, key_codes))
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        aggregator = WindowAggregator(self, aggregates, key_codes[order], as_of[order])
        return {
            aggregate.name: aggregator.compute_aggregate(aggregate).take_rows(inverse_order) for aggregate in aggregates
        }


@dataclass(frozen=True, eq=False, repr=False)
class RelatedTables:
    """All related tables of a model. It is falsy if there are none."""

    tables: tuple[RelatedTable, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.tables)

    @property
    def joins(self) -> tuple[Join, ...]:
        return tuple(table.join for table in self.tables)

    @cached_property
    def aggregate_names(self) -> frozenset[str]:
        """The names of the columns that the joins add."""
        return frozenset(aggregate.name for join in self.joins for aggregate in join.aggregates)

    @cached_property
    def required_main_columns(self) -> frozenset[str]:
        """The columns that main rows must have: the join keys, and those that a self-join reads."""
        keys = [name for join in self.joins if join.aggregates for name in join.main_key]
        return frozenset(keys).union(*(table.columns for table in self.tables if table.join.is_context))

    @cached_property
    def directly_joined_tables(self) -> list[RelatedTable]:
        """The tables that are joined to the main rows, each with the columns of its own lookups."""
        table_by_name = {table.join.name: table for table in self.tables if not table.join.via}
        for lookup in self.tables:
            if parent := table_by_name.get(lookup.join.via or ""):
                table_by_name[parent.join.name] = _add_lookup_columns(parent, lookup)
        return list(table_by_name.values())

    def get_parent(self, table: RelatedTable) -> RelatedTable | None:
        """Return the table through which `table` is joined, or None if it is joined to the main rows."""
        return next((parent for parent in self.tables if parent.join.name == table.join.via), None)

    def restrict_to_aggregates(self, aggregates_by_table: Mapping[str, Collection[Aggregate]]) -> "RelatedTables":
        """Return these tables with the given aggregates, and without the columns and rows that those do not need.

        Args:
            aggregates_by_table: The aggregates by table name. A table that is absent gets none.
        """
        required_columns = {
            (name, aggregate.column) for name, aggregates in aggregates_by_table.items() for aggregate in aggregates
        }
        required_columns |= {(join.via, name) for join in self.joins if join.via for name in join.main_key}
        tables = []
        for table in self.tables:
            join = replace(table.join, aggregates=tuple(aggregates_by_table.get(table.join.name, ())))
            # The columns of a lookup that is joined via another table are among that table's aggregates.
            owner_name = join.via or join.name
            prefix = f"{join.name}." if join.via else ""
            columns = {
                name: column
                for name, column in table.columns.items()
                if (owner_name, prefix + name) in required_columns
            }
            mask_dates = {table.mask_date_by_column.get(name) for name in columns}
            unmask_timestamps = {name: times for name, times in table.unmask_timestamps.items() if name in mask_dates}
            table = msgspec.structs.replace(table, join=join, columns=columns, unmask_timestamps=unmask_timestamps)
            if not aggregates_by_table.get(owner_name):
                table = msgspec.structs.replace(table.take_rows(np.empty(0, np.int64)), distinct_keys=())
            tables.append(table)
        return RelatedTables(tuple(tables))

    def compute_joined_columns(self, frame: pl.DataFrame, row_times: RowTimes) -> list[pl.Series]:
        """Return a column for each aggregate, for the parsed main rows in `frame` as of their `row_times`."""
        joined_columns = []
        for table in self.directly_joined_tables:
            if aggregates := table.join.aggregates:
                key_codes = table.encode_key_columns([frame[name] for name in table.join.main_key], frame.height)
                columns = table.compute_aggregates(aggregates, key_codes, row_times)
                joined_columns += [column.to_series(name) for name, column in columns.items()]
        return joined_columns

    def add_to_records(self, records: Sequence[dict[str, Any]], row_times: RowTimes) -> None:
        """Add each aggregate to the parsed `records` in place, as of their `row_times`, without building a frame."""
        for table in self.directly_joined_tables:
            if aggregates := table.join.aggregates:
                key_names = table.join.main_key
                key_codes = np.array([table.encode_key([record[name] for name in key_names]) for record in records])
                for name, column in table.compute_aggregates(aggregates, key_codes, row_times).items():
                    for record, value in zip(records, column.to_list(), strict=True):
                        record[name] = value

    def count_stale_rows(self, row_times: RowTimes) -> Counter[str]:
        """Count the `row_times` that lie past the end of each dated table that has aggregates, by the table's name.

        A table with a count of 0 is absent.
        """
        counts: Counter[str] = Counter()
        for table in self.tables:
            if table.join.time and table.join.aggregates:
                stale_count = np.count_nonzero(table.align_row_times(row_times) > table.stale_after_timestamp)
                if stale_count:
                    counts[table.join.name] = int(stale_count)
        return counts

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the tables without the cached properties."""
        return {"tables": self.tables}


def compute_row_times(frame: pl.DataFrame, schema: Schema) -> RowTimes:
    """Return the time of each parsed row of `frame`, or NaN if `schema` has no time columns."""
    time_spec = schema.time_spec
    if not time_spec:
        missing_times = np.full(frame.height, np.nan)
        return RowTimes(missing_times, missing_times)
    utc_seconds = time_spec.compute_timestamps(frame)
    return RowTimes(utc_seconds, utc_seconds + np.nan_to_num(time_spec.compute_utc_offsets(frame)))


def _add_lookup_columns(parent: RelatedTable, lookup: RelatedTable) -> RelatedTable:
    """Return `parent` with the columns of `lookup`, named LOOKUP.COLUMN. They are masked if their key is."""
    key_names = lookup.join.main_key
    lookup_indices = lookup.find_lookup_indices(lookup.encode_key_arrays([parent.columns[name] for name in key_names]))
    added_columns = {
        f"{lookup.join.name}.{name}": column.take_rows(lookup_indices) for name, column in lookup.columns.items()
    }
    mask_dates = [parent.mask_date_by_column[name] for name in key_names if name in parent.mask_date_by_column]
    added_masks = tuple((name, mask_dates[0]) for name in added_columns) if mask_dates else ()
    join = replace(parent.join, masked_until=parent.join.masked_until + added_masks)
    return msgspec.structs.replace(parent, join=join, columns=parent.columns | added_columns)
