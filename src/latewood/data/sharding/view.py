"""The `Partitions` of a large table that is stored as shards on disk, and their reader.

A dataset of such a table holds only a sample. It represents the rows of every shard that lie between the sample's first
and last times and, if `Plan.known_at` is set, whose labels arrived no later than the sample's.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.data.dataset import IN_MEMORY, Dataset
from latewood.data.labels import assign_label_arrival_times, drop_sentinel_targets
from latewood.data.sharding.store import SORT_KEY_COLUMN, ShardStore


@dataclass(frozen=True)
class ShardedPartitions:
    """`Partitions` with one partition for each shard of `store`."""

    store: ShardStore

    @property
    def count(self) -> int:
        return self.store.shard_count

    @property
    def entity_column(self) -> str | None:
        return self.store.partitioner.entity_column

    @property
    def sentinel_counts(self) -> tuple[tuple[float, int], ...] | None:
        return self.store.sentinel_counts

    def open_reader(self, dataset: Dataset, plan: Plan) -> "ShardedView":
        """Return a view of the rows that the non-empty sample `dataset` represents, with the labels of `plan`."""
        boundary_rows = dataset[np.array([0, len(dataset) - 1])].drop_joined_columns()
        return ShardedView(
            store=self.store,
            template=replace(boundary_rows, label_arrival_times=None, unlabeled_times=None),
            plan=plan,
            first_time=dataset.times[0],
            last_time=dataset.times[-1],
            max_delay_adjusted_time=float(dataset.get_delay_adjusted_times(plan.gap_days).max()),
        )

    def count_rows(self, datasets: Sequence[Dataset], plan: Plan, executor: Executor) -> list[int]:
        """Count the rows that samples of this table represent, in one pass over the shards.

        Args:
            datasets: Slices of this table, which may be empty.
            plan: Supplies the label settings: `target`, `task`, `keep`, `known_at` and `gap_days`.
            executor: Runs one task for each shard.

        Returns:
            One row count for each of `datasets`.
        """
        views = {index: self.open_reader(dataset, plan) for index, dataset in enumerate(datasets) if len(dataset)}
        row_counts = [0] * len(datasets)
        if not views:
            return row_counts
        for shard_counts in executor.map_tasks(_count_shard_rows, (views,), range(self.count)):
            for index, row_count in shard_counts.items():
                row_counts[index] += row_count
        return row_counts


@dataclass(frozen=True)
class ShardedView:
    """A `PartitionReader` of shards, small enough to send to a cluster's workers.

    Attributes:
        store: The shards.
        template: Supplies the schema and the other fields of each dataset that is read. Its rows are not used.
        plan: Supplies the label settings.
        first_time: The earliest time of a selected row, in the units of `Dataset.times`: epoch seconds, or a random
            sort key if the rows have no time.
        last_time: The latest time of a selected row, inclusive.
        max_delay_adjusted_time: With `plan.known_at`, the inclusive limit on `Dataset.get_delay_adjusted_times`.
    """

    store: ShardStore
    template: Dataset
    plan: Plan
    first_time: float
    last_time: float
    max_delay_adjusted_time: float

    def read_partition(self, index: int) -> Dataset:
        """Return the rows of shard `index` that lie in this view."""
        return self.select_rows(self.read_labeled_rows(index))

    def read_labeled_rows(self, index: int, columns: list[str] | None = None) -> Dataset:
        """Return all the rows of shard `index` whose target is not a sentinel, whatever their time.

        `columns` are the columns to read, or None for all. They must include `SORT_KEY_COLUMN` and the target and, with
        `plan.known_at`, that column and the time columns.
        """
        frame = self.store.read_shard(index, columns)
        shard = replace(
            self.template,
            frame=frame.drop(SORT_KEY_COLUMN),
            times=frame[SORT_KEY_COLUMN].to_numpy(),
            partitions=ShardedPartitions(self.store),  # Supplies the sentinels of the whole table.
        )
        shard, _ = drop_sentinel_targets(shard, self.plan)
        shard = replace(shard, partitions=IN_MEMORY)
        return assign_label_arrival_times(shard, self.plan) if self.plan.known_at else shard

    def select_rows(self, shard: Dataset) -> Dataset:
        """Return the rows of `shard` that lie within this view's time limits."""
        start = int(shard.times.searchsorted(self.first_time))
        stop = int(shard.times.searchsorted(self.last_time, "right"))
        selected = shard[start:stop]
        if not self.plan.known_at:
            return selected
        has_arrived = selected.get_delay_adjusted_times(self.plan.gap_days) <= self.max_delay_adjusted_time
        return selected[np.flatnonzero(has_arrived)]


def _count_shard_rows(views: dict[int, ShardedView], shard_index: int) -> dict[int, int]:
    """Count one shard's rows in each of `views`, reading the shard once."""
    first_view = next(iter(views.values()))
    columns = None if first_view.plan.known_at else [SORT_KEY_COLUMN, first_view.plan.target]
    shard = first_view.read_labeled_rows(shard_index, columns)
    return {index: len(view.select_rows(shard)) for index, view in views.items()}
