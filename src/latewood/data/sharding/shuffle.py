"""Write a table as shards with a two-stage shuffle, as in MapReduce.

The map stage splits each *part* of the table, a range of its rows, into one *block* for each shard. The reduce stage
concatenates each shard's blocks and sorts them. A part's block file starts with `shard_count + 1` little-endian int64
byte offsets, which delimit the blocks that follow in Arrow IPC format.

Every task writes complete files that no other task writes, so a task can safely be retried.
"""

import shutil
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.data.dataset import Dataset, sort_by_time
from latewood.data.sharding.extremes import count_tail_values, count_target_sentinels, select_extreme_rows
from latewood.data.sharding.store import SORT_KEY_COLUMN, Partitioner, ShardDirectory, ShardStore
from latewood.data.sharding.view import ShardedPartitions, ShardedView
from latewood.data.sort_keys import hash_to_unit_interval

_BLOCK_DIRECTORY_NAME = "pieces"
_OFFSET_BYTES = 8


@dataclass(frozen=True)
class ShardingContext:
    """The resources for writing shards.

    Attributes:
        executor: Runs the tasks, on threads or on a cluster.
        scratch_directory: Where shard directories are created. By default, the system's temporary directory.
    """

    executor: Executor
    scratch_directory: Path | None = None


def create_shard_directory(context: ShardingContext) -> ShardDirectory:
    """Create a temporary directory in the scratch directory of `context`, and check that every worker can access it."""
    directory = ShardDirectory.create_temporary(context.scratch_directory)
    (directory.path / _BLOCK_DIRECTORY_NAME).mkdir()
    require_shared_path(directory.path, context.executor)
    return directory


def require_shared_path(path: Path, executor: Executor) -> None:
    """Raise `LatewoodError` unless `path` exists on every worker of `executor`."""
    if not all(executor.run_on_workers(path.exists)):
        raise LatewoodError(
            f'some of the cluster\'s workers do not see "{path.parent}".',
            f"Keep the table and {format_argument('out')} on a file system that all share, at the same path.",
        )


def write_shuffle_blocks(
    dataset: Dataset,
    partitioner: Partitioner,
    directory: ShardDirectory,
    part_index: int,
    shard_indices: np.ndarray | None = None,
) -> None:
    """Write the block file of one part.

    Args:
        dataset: The part's rows. Its times are stored in `SORT_KEY_COLUMN`.
        partitioner: Assigns rows to shards.
        directory: From `create_shard_directory`.
        part_index: Names the file, and seeds the assignment.
        shard_indices: The shard of each row, to override `partitioner`.
    """
    if shard_indices is None:
        shard_indices = partitioner.assign_shards(dataset.frame, np.random.default_rng([1, part_index]))
    order = np.argsort(shard_indices, kind="stable")
    block_row_counts = np.bincount(shard_indices, minlength=partitioner.shard_count)
    frame = dataset.frame.with_columns(pl.Series(SORT_KEY_COLUMN, dataset.times))[order]
    # The oldest string layout stores only a block's text. The newest would include the buffers of the entire part.
    blocks = [
        frame[start:stop].write_ipc(None, compat_level=pl.CompatLevel.oldest()).getbuffer()
        for start, stop in pairwise([0, *block_row_counts.cumsum().tolist()])
    ]
    header_size = _OFFSET_BYTES * (len(blocks) + 1)
    offsets = np.cumsum([header_size, *map(len, blocks)], dtype="<i8")
    with _get_block_path(directory, part_index).open("wb") as file:
        file.write(offsets.tobytes())
        file.writelines(blocks)


def _get_block_path(directory: ShardDirectory, part_index: int) -> Path:
    return directory.path / _BLOCK_DIRECTORY_NAME / str(part_index)


def _iter_blocks(directory: ShardDirectory, shard_index: int, part_count: int) -> Iterator[pl.DataFrame]:
    for part_index in range(part_count):
        with _get_block_path(directory, part_index).open("rb") as file:
            file.seek(_OFFSET_BYTES * shard_index)
            start, stop = struct.unpack("<2q", file.read(2 * _OFFSET_BYTES))
            file.seek(start)
            yield pl.read_ipc(file.read(stop - start))


@dataclass(frozen=True)
class ShuffleBlockReader:
    """A callable that concatenates a shard's blocks, and returns the rows in `[start_time, end_time)`."""

    directory: ShardDirectory
    part_count: int
    start_time: float = -np.inf
    end_time: float = np.inf

    def __call__(self, shard_index: int) -> pl.DataFrame:
        frame = pl.concat(_iter_blocks(self.directory, shard_index, self.part_count), how="diagonal_relaxed")
        return frame.filter(pl.col(SORT_KEY_COLUMN).is_between(self.start_time, self.end_time, closed="left"))


class _ShardSummary(NamedTuple):
    checksum: int
    extreme_rows: pl.DataFrame
    tail_counts: Counter[float]


def write_shards(
    template: Dataset,
    plan: Plan,
    partitioner: Partitioner,
    directory: ShardDirectory,
    read_shard_rows: Callable[[int], pl.DataFrame],
    executor: Executor,
) -> Dataset:
    """Write every shard, and delete the blocks.

    Args:
        template: Supplies the result's schema and its other fields. Its rows are not used.
        plan: Names the target.
        partitioner: The assignment with which the blocks were written.
        directory: Holds the blocks, and receives the shards.
        read_shard_rows: Maps a shard's index to its rows, with `SORT_KEY_COLUMN`.
        executor: Runs one task for each shard.

    Returns:
        A sample that represents the table: the first shard, with the extreme rows of the others.
    """
    shard_indices = range(partitioner.shard_count)
    summaries = list(executor.map_tasks(_write_shard, (read_shard_rows, directory, plan.target), shard_indices))
    shutil.rmtree(directory.path / _BLOCK_DIRECTORY_NAME)
    store = ShardStore(directory, partitioner, tuple(summary.checksum for summary in summaries))

    candidate_rows = pl.concat([summary.extreme_rows for summary in summaries[1:]], how="diagonal_relaxed")
    extreme_rows = select_extreme_rows(candidate_rows.sort(SORT_KEY_COLUMN, maintain_order=True), plan.target)
    frame = pl.concat([store.read_shard(0), extreme_rows], how="diagonal_relaxed")
    tail_counts = Counter[float]()
    for summary in summaries:
        tail_counts.update(summary.tail_counts)
    store = replace(store, sentinel_counts=count_target_sentinels(frame[plan.target], tail_counts))
    times = frame[SORT_KEY_COLUMN].to_numpy()
    sample = replace(template, frame=frame.drop(SORT_KEY_COLUMN), times=times, partitions=ShardedPartitions(store))
    return sort_by_time(sample)


def _write_shard(
    read_shard_rows: Callable[[int], pl.DataFrame], directory: ShardDirectory, target: str, shard_index: int
) -> _ShardSummary:
    frame = read_shard_rows(shard_index).sort(SORT_KEY_COLUMN, maintain_order=True)
    # Serializing copies the rows, so that they do not keep the entire shard's string buffers alive.
    extreme_rows = pl.read_ipc(select_extreme_rows(frame, target).write_ipc(None).getvalue())
    return _ShardSummary(directory.write_shard(shard_index, frame), extreme_rows, count_tail_values(frame[target]))


def rebuild_shards(
    view: ShardedView, added_rows: Dataset, filter_shard: Callable[[Dataset], Dataset], context: ShardingContext
) -> Dataset:
    """Write an updated copy of a sharded table to a new directory, and return its sample.

    Args:
        view: The existing rows.
        added_rows: The rows to add.
        filter_shard: Maps the existing rows of a shard to those that remain.
        context: The executor and the scratch directory.
    """
    partitioner = view.store.partitioner
    directory = create_shard_directory(context)
    shard_indices = _route_added_rows(added_rows.frame, view.store, context.executor)
    write_shuffle_blocks(added_rows.drop_joined_columns(), partitioner, directory, 0, shard_indices)
    reader = _UpdatedShardReader(directory, view, filter_shard)
    return write_shards(view.template[:0], view.plan, partitioner, directory, reader, context.executor)


@dataclass(frozen=True)
class _UpdatedShardReader:
    """A callable that returns the remaining rows of an existing shard, followed by its block of added rows."""

    directory: ShardDirectory
    view: ShardedView
    filter_shard: Callable[[Dataset], Dataset]

    def __call__(self, shard_index: int) -> pl.DataFrame:
        remaining_rows = self.filter_shard(self.view.read_partition(shard_index))
        remaining_frame = remaining_rows.frame.with_columns(pl.Series(SORT_KEY_COLUMN, remaining_rows.times))
        added_blocks = _iter_blocks(self.directory, shard_index, part_count=1)
        return pl.concat([remaining_frame, *added_blocks], how="diagonal_relaxed")


def _route_added_rows(frame: pl.DataFrame, store: ShardStore, executor: Executor) -> np.ndarray:
    """Return a shard index for each row of `frame`: that of a shard that already has its entity, if any does.

    Entities are looked up because the hash that first assigned them is stable only within one version of Polars.
    """
    generator = np.random.default_rng(1)
    entity_column = store.partitioner.entity_column
    shard_indices = store.partitioner.assign_shards(frame, generator)
    if entity_column not in frame.columns or frame.is_empty():
        return shard_indices
    match_counts = np.zeros(frame.height, int)
    matches = executor.map_tasks(_find_matching_rows, (store, frame[entity_column]), range(store.shard_count))
    for shard_index, row_indices in enumerate(matches):
        # Reservoir sampling: the rows of an entity that spans several shards are distributed evenly among them.
        match_counts[row_indices] += 1
        is_selected = generator.random(len(row_indices)) * match_counts[row_indices] < 1
        shard_indices[row_indices[is_selected]] = shard_index
    return shard_indices


def _find_matching_rows(store: ShardStore, entities: pl.Series, shard_index: int) -> np.ndarray:
    """Return the indices of the `entities` that occur in one shard."""
    stored_entities = store.read_shard(shard_index, [entities.name]).to_series().drop_nulls().unique()
    is_stored = np.isin(hash_to_unit_interval(entities), hash_to_unit_interval(stored_entities))
    return np.flatnonzero(is_stored & entities.is_not_null().to_numpy())
