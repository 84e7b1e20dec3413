"""`Dataset`: labeled rows in the order in which they are split, by time or else shuffled.

A table is stored as one or more partitions. A table that fits in memory is one partition, and the dataset holds its
rows. A larger table is stored as shards on disk. The dataset then holds a sample of about one shard, and *represents*
all of the table's rows between the sample's first and last times, so slicing the sample slices the table.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.executor import Executor
from latewood.data.schema import Schema
from latewood.io.parsing.dates import format_iso_timestamp


class PartitionReader(Protocol):
    """Reads the rows that a dataset represents, one partition at a time."""

    def read_partition(self, index: int) -> "Dataset":
        """Return the represented rows of partition `index`, as a dataset of one partition."""


class Partitions(Protocol):
    """The storage of the table that a dataset is a slice of."""

    @property
    def count(self) -> int:
        """The number of partitions."""

    @property
    def entity_column(self) -> str | None:
        """The column by which rows were hash-partitioned, if any."""

    @property
    def sentinel_counts(self) -> tuple[tuple[float, int], ...] | None:
        """The target's sentinel values with their row counts in the whole table, or None if they were not counted."""

    def open_reader(self, dataset: "Dataset", plan: Plan) -> PartitionReader:
        """Return a reader of the rows that the non-empty `dataset` represents, under the label settings of `plan`."""

    def count_rows(self, datasets: Sequence["Dataset"], plan: Plan, executor: Executor) -> list[int]:
        """Count the rows that samples of this table represent.

        Args:
            datasets: Slices of this table, which may be empty.
            plan: Supplies the label settings: `target`, `task`, `keep`, `known_at` and `gap_days`.
            executor: Runs one task for each partition that is on disk.

        Returns:
            One row count for each of `datasets`.
        """


@dataclass(frozen=True)
class _InMemoryReader:
    dataset: "Dataset"

    def read_partition(self, index: int) -> "Dataset":
        return self.dataset


@dataclass(frozen=True)
class InMemoryPartition:
    """The `Partitions` of a table in memory: a dataset represents only the rows that it holds."""

    count = 1
    entity_column = None
    sentinel_counts = None

    def open_reader(self, dataset: "Dataset", plan: Plan) -> PartitionReader:
        return _InMemoryReader(dataset)

    def count_rows(self, datasets: Sequence["Dataset"], plan: Plan, executor: Executor) -> list[int]:
        return [len(dataset) for dataset in datasets]


IN_MEMORY = InMemoryPartition()


@dataclass(frozen=True, repr=False)
class Dataset:
    """Labeled rows, sorted by `times`.

    Attributes:
        frame: The parsed columns, including any that were joined from related tables.
        times: Shape (row_count,). If `is_temporal`, UTC epoch seconds, in which a step or a row number counts as one
            day. Otherwise a random sort key that the rows of a group share.
        is_temporal: Whether the rows have a time order.
        schema: The format of each column.
        label_arrival_times: Shape (row_count,). When each label became known, if `Plan.known_at` is set.
        unlabeled_times: The sorted times of the table's rows that had no label.
        partitions: Where the rows that this dataset represents are stored.
        excluded_frame: The table's rows that had a null target or a weight of 0.
        immature_rows: Rows that are too recent for their labels to be final, according to `Plan.known_at`. They
            are excluded from training, and an update learns them later.
        zero_fill_entity: The columns that identify the series whose absent periods were filled with 0.
        label_arrival_column: The column from which `label_arrival_times` were read, which must not become an input.
        split_gap_days: The label delay under which these rows were split from a table, which a fit to them inherits.
    """

    frame: pl.DataFrame
    times: np.ndarray
    is_temporal: bool
    schema: Schema
    label_arrival_times: np.ndarray | None = None
    unlabeled_times: np.ndarray | None = None
    partitions: Partitions = IN_MEMORY
    excluded_frame: pl.DataFrame | None = None
    immature_rows: "Dataset | None" = None
    zero_fill_entity: tuple[str, ...] | None = None
    label_arrival_column: str | None = None
    split_gap_days: float = 0.0

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, row_indices: slice | np.ndarray) -> "Dataset":
        """Select rows by a slice or an integer array. Fields that are not row-aligned are unchanged."""
        arrival_times = None if self.label_arrival_times is None else self.label_arrival_times[row_indices]
        frame = self.frame[row_indices]
        return replace(self, frame=frame, times=self.times[row_indices], label_arrival_times=arrival_times)

    def __repr__(self) -> str:
        text = f"{self.format_row_count(len(self))} rows"
        if self.is_temporal and len(self):
            text += f", {self.format_time(self.times[0])} to {self.format_time(self.times[-1])}"
        return text

    @cached_property
    def cache(self) -> dict[Hashable, Any]:
        """Memoized results for exactly these rows. A slice or a copy starts with an empty cache."""
        return {}

    @property
    def is_sample(self) -> bool:
        """Whether the dataset represents more rows than it holds."""
        return self.partitions.count > 1

    @property
    def sampling_factor(self) -> int:
        """The approximate number of rows that each row represents."""
        return self.partitions.count

    def open_reader(self, plan: Plan) -> PartitionReader:
        """Return a reader of the rows that this dataset represents, under the label settings of `plan`."""
        return self.partitions.open_reader(self, plan)

    def format_row_count(self, row_count: int) -> str:
        """Format the number of rows that `row_count` rows of this dataset represent."""
        return f"{row_count * self.sampling_factor:,} or so" if self.is_sample else f"{row_count:,}"

    @property
    def has_calendar(self) -> bool:
        """Whether the times are dates, rather than steps, row numbers or sort keys."""
        return self.schema.time_spec is not None and self.schema.time_spec.has_calendar

    @property
    def duration_days(self) -> float:
        """The time from the first row to the last. A step or a row number counts as one day."""
        return float(self.times[-1] - self.times[0]) / SECONDS_PER_DAY

    @property
    def duration_unit(self) -> str:
        """The unit in which to display a duration: "days", "steps" or "rows"."""
        if self.has_calendar:
            return "days"
        return "steps" if self.schema.time_spec else "rows"

    @property
    def local_times(self) -> np.ndarray:
        """`times` in the table's time zone."""
        return compute_local_times(self.schema, self.frame, self.times)

    def format_time(self, time: float) -> str:
        """Format `time`, a value of `times`, as a local ISO date, or like "step 12" if there is no calendar."""
        if self.schema.time_spec and self.has_calendar:
            return format_iso_timestamp(round(self.schema.time_spec.to_local_time(time)))
        return f"{self.duration_unit.removesuffix('s')} {time / SECONDS_PER_DAY:,.0f}"

    def drop_joined_columns(self) -> "Dataset":
        """Return the in-memory rows without the columns that related tables added, as a dataset of one partition."""
        frame = self.frame.select(column for column in self.frame if column.name not in self.schema.joined_columns)
        return replace(self, frame=frame, schema=self.schema.drop_joined_columns(), partitions=IN_MEMORY)

    def get_delay_adjusted_times(self, gap_days: float) -> np.ndarray:
        """Return each row's time, increased by however much its label's delay exceeds `gap_days`.

        Every label is therefore known `gap_days` after its row's adjusted time.
        """
        if self.label_arrival_times is None:
            return self.times
        return np.maximum(self.times, self.label_arrival_times - gap_days * SECONDS_PER_DAY)

    def find_split_index(self, index: int) -> int:
        """Return a split point near `index` that does not separate rows with equal times.

        It precedes the rows that have the time of row `index`, or follows them if they are the first rows.
        """
        time = self.times[min(max(index, 0), len(self) - 1)]
        start_index = int(np.searchsorted(self.times, time))
        return start_index if start_index > 0 else int(np.searchsorted(self.times, time, "right"))

    def select_labeled_before_time(self, cutoff_time: float, gap_days: float) -> "Dataset":
        """Return the rows whose labels are known before `cutoff_time`, given that each takes at least `gap_days`."""
        time_limit = cutoff_time - gap_days * SECONDS_PER_DAY
        preceding_rows = self[: int(np.searchsorted(self.times, time_limit))]
        if self.label_arrival_times is None:
            return preceding_rows
        return preceding_rows[np.flatnonzero(preceding_rows.get_delay_adjusted_times(gap_days) < time_limit)]

    def select_labeled_before_index(self, split_index: int, gap_days: float) -> "Dataset":
        """Return the rows whose labels are known before the time of row `split_index`, or all if it is past the end.

        Each label becomes known at least `gap_days` after its row's time.
        """
        if split_index >= len(self):
            return self
        return self.select_labeled_before_time(self.times[split_index], gap_days)

    def sample_indices(self, max_row_count: int) -> slice | np.ndarray:
        """Return the sorted indices of a reproducible uniform sample of `max_row_count` rows.

        If the dataset has no more rows than that, the result is a slice of all of them.
        """
        if len(self) <= max_row_count:
            return slice(None)
        return np.sort(np.random.default_rng(0).choice(len(self), max_row_count, replace=False))

    def subsample_rows(self, max_row_count: int) -> "Dataset":
        """Return a reproducible uniform sample of at most `max_row_count` rows, in order."""
        return self[self.sample_indices(max_row_count)]


def compute_local_times(schema: Schema, frame: pl.DataFrame, times: np.ndarray) -> np.ndarray:
    """Convert the times of rows to the table's time zone.

    Args:
        schema: Supplies the time columns and the zone.
        frame: The parsed rows, with their time columns.
        times: UTC epoch seconds of those rows, shape (row_count,).

    Returns:
        Wall-clock seconds since 1970, shape (row_count,). They are `times` itself if the table has no time zone.
    """
    if not schema.time_spec or not schema.time_spec.zone:
        return times
    return times + np.nan_to_num(schema.time_spec.compute_utc_offsets(frame))


def concat_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets` and sort the rows by time.

    `unlabeled_times` is that of the last dataset. The other fields that are not row-aligned are those of the first.
    """
    arrival_times = [dataset.label_arrival_times for dataset in datasets if dataset.label_arrival_times is not None]
    combined = replace(
        datasets[0],
        frame=pl.concat([dataset.frame for dataset in datasets], how="diagonal_relaxed", rechunk=False),
        times=np.concatenate([dataset.times for dataset in datasets]),
        label_arrival_times=np.concatenate(arrival_times) if arrival_times else None,
        unlabeled_times=datasets[-1].unlabeled_times,
    )
    return sort_by_time(combined)


def sort_by_time(dataset: Dataset) -> Dataset:
    """Return `dataset` stably sorted by `times`, without a copy if it is already sorted."""
    if (np.diff(dataset.times) >= 0).all():
        return dataset
    return dataset[np.argsort(dataset.times, kind="stable")]
