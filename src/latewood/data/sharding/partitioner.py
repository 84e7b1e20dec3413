"""Load a table, and hash-partition its rows into shards on disk if it is too large for memory.

A large Parquet source is never loaded entirely. Its schema is inferred from a sample, and it is then read in *parts*,
which are ranges of consecutive rows. A table's size is measured in *elements*: rows times columns.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor, make_batch_slices
from latewood.data.dataset import Dataset
from latewood.data.load import LoadedDataset, read_dataset, read_source_rows
from latewood.data.row_ids import SUPERSEDED_REASON, check_id_uniqueness
from latewood.data.sharding.entities import infer_entity_column
from latewood.data.sharding.shuffle import (
    ShardingContext,
    ShuffleBlockReader,
    create_shard_directory,
    require_shared_path,
    write_shards,
    write_shuffle_blocks,
)
from latewood.data.sharding.store import Partitioner, ShardDirectory
from latewood.data.sharding.superseded_rows import SOURCE_INDEX_COLUMN, IdPartitions, LatestVersionReader
from latewood.data.sort_keys import compute_hashed_sort_keys, hash_to_unit_interval
from latewood.data.timestamp_outliers import DATETIME_RANGE_SECONDS, compute_inlier_range
from latewood.io.options import ReadOptions
from latewood.io.parquet_parts import ParquetPart, split_into_parquet_parts
from latewood.io.sources import check_same_columns

MAX_IN_MEMORY_ELEMENTS = 60_000_000  # A larger table is sharded.
ELEMENTS_PER_SHARD = 15_000_000
MAX_SHARD_COUNT = 2500

# Limits on the column count when elements are counted. A narrow table gains features, and a wide shard needs rows.
_MIN_ROW_WIDTH = 30
_MAX_ROW_WIDTH = 300
_SCHEMA_SAMPLE_PART_COUNT = 64
_SCHEMA_SAMPLE_ELEMENTS = 15_000_000
_ENTITY_INFERENCE_FRACTION = 0.7  # Only this leading fraction's labels are used. The rest may become the test set.
_MIN_ENTITIES_PER_SHARD = 10  # With fewer, the shards' sizes would be too unequal.


def read_or_shard_dataset(
    source: Any,
    plan: Plan,
    options: ReadOptions,
    context: ShardingContext,
    optional_columns: Sequence[str],
    related_table_names: Sequence[str],
) -> LoadedDataset:
    """Read training data as `read_dataset` does, but shard a large table and return a sample that refers to the shards.

    Args:
        source: Anything that `read_table` accepts.
        plan: Names the target and the other special columns.
        options: Overrides for reading.
        context: Supplies the executor and the directory for shards.
        optional_columns: Columns in `plan.drop` that this table need not have, since an earlier plan dropped them.
        related_table_names: The tables to be joined later, whose columns `plan` may already name.

    Raises:
        LatewoodError: If the table is invalid, or needs more than `MAX_SHARD_COUNT` shards.
    """
    if parts := split_large_parquet(source):
        return _shard_parquet_parts(parts, plan, options, context, optional_columns, related_table_names)
    dataset, plan, dropped_row_counts = read_dataset(source, plan, options, None, optional_columns, related_table_names)
    if _count_elements(len(dataset), dataset.frame.width) > MAX_IN_MEMORY_ELEMENTS:
        dataset = _shard_dataset(dataset, plan, context)
    return LoadedDataset(dataset, plan, dropped_row_counts)


def split_large_parquet(source: Any, expected_columns: Sequence[str] = ()) -> list[ParquetPart]:
    """Return the parts of `source` if it is Parquet and too large for memory, and otherwise an empty list.

    `expected_columns` are the columns that a fitted model expects, which may be Hive partitions at any depth.
    """
    parts = split_into_parquet_parts(source, ELEMENTS_PER_SHARD // 2, expected_columns)
    element_count = sum(_count_elements(part.row_count, part.column_count) for part in parts)
    return parts if element_count > MAX_IN_MEMORY_ELEMENTS else []


def read_schema_sample(parts: list[ParquetPart], executor: Executor) -> pl.DataFrame:
    """Read on `executor` the first rows of evenly spaced `parts`, from which the table's schema can be inferred.

    Raises:
        LatewoodError: If those parts have different columns.
    """
    part_indices = np.unique(np.linspace(0, len(parts) - 1, _SCHEMA_SAMPLE_PART_COUNT).astype(int))
    row_width = max(parts[0].column_count, _MIN_ROW_WIDTH)
    max_row_count = _SCHEMA_SAMPLE_ELEMENTS // (len(part_indices) * row_width) + 1
    sampled_parts = [
        replace(parts[index], row_count=min(parts[index].row_count, max_row_count)) for index in part_indices
    ]
    frames = list(executor.map_tasks(ParquetPart.read_rows, (), sampled_parts))
    for part, frame in zip(sampled_parts, frames, strict=True):
        check_same_columns(str(part.path), frame.columns, frames[0].columns)
    return pl.concat(frames, how="diagonal_relaxed")


def _count_elements(row_count: int, column_count: int) -> int:
    return row_count * int(np.clip(column_count, _MIN_ROW_WIDTH, _MAX_ROW_WIDTH))


def _compute_shard_count(row_count: int, column_count: int) -> int:
    shard_count = math.ceil(_count_elements(row_count, column_count) / ELEMENTS_PER_SHARD)
    if shard_count > MAX_SHARD_COUNT:
        max_row_count = MAX_SHARD_COUNT * ELEMENTS_PER_SHARD // _count_elements(1, column_count)
        raise LatewoodError(
            f"there are {row_count:,} rows, and with {column_count:,} columns latewood takes at most "
            f"{max_row_count:,}.",
            "Keep the latest rows, or the columns that matter.",
        )
    return shard_count


def _fit_partitioner(sample: Dataset, plan: Plan, total_row_count: int) -> Partitioner:
    """Choose the number of shards, and the entity column whose equal values are kept in one shard."""
    shard_count = _compute_shard_count(total_row_count, sample.frame.width)
    leading_rows = sample[: int(_ENTITY_INFERENCE_FRACTION * len(sample))]
    entity_column = infer_entity_column(leading_rows, plan, _MIN_ENTITIES_PER_SHARD * shard_count)
    if entity_column is None:
        return Partitioner(shard_count)
    row_hashes = hash_to_unit_interval(sample.frame[entity_column].drop_nulls())
    entity_hashes, row_counts = np.unique(row_hashes, return_counts=True)
    is_oversized = 2 * shard_count * row_counts > len(sample)  # The entity would fill over half of a shard.
    return Partitioner(shard_count, entity_column, tuple(entity_hashes[is_oversized].tolist()))


def _shard_dataset(dataset: Dataset, plan: Plan, context: ShardingContext) -> Dataset:
    """Write a dataset that is already in memory as shards, and return their sample."""
    partitioner = _fit_partitioner(dataset, plan, len(dataset))
    directory = create_shard_directory(context)
    part_slices = make_batch_slices(len(dataset), len(dataset) // partitioner.shard_count + 1)
    for part_index, part_slice in enumerate(part_slices):
        write_shuffle_blocks(dataset[part_slice], partitioner, directory, part_index)
    template = dataset[:0]
    if dataset.unlabeled_times is not None:  # These are subsampled at the same rate as the rows.
        template = replace(template, unlabeled_times=dataset.unlabeled_times[:: partitioner.shard_count])
    block_reader = ShuffleBlockReader(directory, len(part_slices))
    return write_shards(template, plan, partitioner, directory, block_reader, context.executor)


class _PartTask(NamedTuple):
    part: ParquetPart
    part_index: int
    first_row_index: int  # In the entire table.


class _PartSummary(NamedTuple):
    """Statistics of one part.

    Attributes:
        dropped_row_counts: The number of invalid rows, by reason.
        days: The start, in seconds, of each day that has valid rows.
        day_row_counts: The number of valid rows on each of those days.
        unlabeled_times: The times of the rows with no label, subsampled at the rate of one shard.
    """

    dropped_row_counts: Counter[str]
    days: np.ndarray
    day_row_counts: np.ndarray
    unlabeled_times: np.ndarray


@dataclass(frozen=True)
class _PartShuffler:
    """The map stage of the shuffle, which is sent to every worker. `template` is an empty dataset with the schema."""

    template: Dataset
    plan: Plan
    options: ReadOptions
    partitioner: Partitioner
    directory: ShardDirectory
    id_partitions: IdPartitions | None

    def shuffle_part(self, task: _PartTask) -> _PartSummary:
        """Parse one part, and write its valid rows as one block for each shard."""
        schema = self.template.schema
        source_rows = read_source_rows(task.part.read_rows(), self.plan, self.options, schema, is_complete_table=False)
        valid_indices = np.flatnonzero(source_rows.valid_mask)
        dataset = source_rows.dataset if source_rows.valid_mask.all() else source_rows.dataset[valid_indices]
        # With no time column, times count rows from the start of the part, and must count from that of the table.
        time_offset = 0.0 if schema.time_spec else task.first_row_index * SECONDS_PER_DAY
        if dataset.is_temporal:
            times = dataset.times + time_offset
        else:
            generator = np.random.default_rng([self.plan.seed, task.part_index])
            times = compute_hashed_sort_keys(dataset.frame, self.plan, generator)
        if self.id_partitions:
            self.id_partitions.write_part(source_rows, task.part_index, task.first_row_index)
            source_indices = pl.Series(SOURCE_INDEX_COLUMN, task.first_row_index + valid_indices)
            dataset = replace(dataset, frame=dataset.frame.with_columns(source_indices))
        write_shuffle_blocks(replace(dataset, times=times), self.partitioner, self.directory, task.part_index)

        days, day_row_counts = np.unique(times // SECONDS_PER_DAY * SECONDS_PER_DAY, return_counts=True)
        assert source_rows.dataset.unlabeled_times is not None
        unlabeled_times = source_rows.dataset.unlabeled_times[:: self.partitioner.shard_count] + time_offset
        return _PartSummary(source_rows.dropped_row_counts, days, day_row_counts, unlabeled_times)


def _shard_parquet_parts(
    parts: list[ParquetPart],
    plan: Plan,
    options: ReadOptions,
    context: ShardingContext,
    optional_columns: Sequence[str],
    related_table_names: Sequence[str],
) -> LoadedDataset:
    """Write a Parquet table as shards, with one task for each part and then one for each shard."""
    executor = context.executor
    *first_row_indices, total_row_count = np.cumsum([0, *(part.row_count for part in parts)]).tolist()
    _compute_shard_count(total_row_count, parts[0].column_count)  # Rejects an oversized table before it is read.
    require_shared_path(parts[0].path, executor)
    sample, plan, _ = read_dataset(
        read_schema_sample(parts, executor), plan, options, None, optional_columns, related_table_names
    )
    partitioner = _fit_partitioner(sample, plan, total_row_count)
    directory = create_shard_directory(context)
    template = sample[np.arange(0)]  # Unlike a slice, this does not keep the sample's memory alive.
    # Fixing the task makes every part parse the target as the sample did, whichever values the part has.
    part_plan = replace(plan, task="classification" if sample.frame[plan.target].dtype == pl.String else "regression")
    del sample
    id_partitions = None
    if plan.id:
        id_partitions = IdPartitions(create_shard_directory(context), partitioner.shard_count, len(parts))

    shuffler = _PartShuffler(template, part_plan, options, partitioner, directory, id_partitions)
    tasks = [_PartTask(part, index, first_row_indices[index]) for index, part in enumerate(parts)]
    summaries = list(executor.map_tasks(_PartShuffler.shuffle_part, (shuffler,), tasks))
    inlier_period = _find_inlier_period(summaries, template)
    dropped_row_counts = sum((summary.dropped_row_counts for summary in summaries), inlier_period.dropped_row_counts)
    unlabeled_times = np.sort(np.concatenate([summary.unlabeled_times for summary in summaries]))
    template = replace(template, unlabeled_times=unlabeled_times)

    block_reader = ShuffleBlockReader(directory, len(parts), inlier_period.start_time, inlier_period.end_time)
    shard_reader: ShuffleBlockReader | LatestVersionReader = block_reader
    if id_partitions:
        superseded_indices = id_partitions.find_superseded_indices(executor)
        check_id_uniqueness(plan.id, len(superseded_indices), total_row_count)
        dropped_row_counts[SUPERSEDED_REASON] = len(superseded_indices)
        shard_reader = LatestVersionReader(block_reader, superseded_indices)
    dataset = write_shards(template, plan, partitioner, directory, shard_reader, executor)
    return LoadedDataset(dataset, plan, +dropped_row_counts)


class _InlierPeriod(NamedTuple):
    start_time: float
    end_time: float  # Exclusive.
    dropped_row_counts: Counter[str]  # Of the rows outside the period, by reason.


def _find_inlier_period(summaries: list[_PartSummary], template: Dataset) -> _InlierPeriod:
    """Detect outlier timestamps from the entire table's row counts per day."""
    if not template.schema.time_spec:
        return _InlierPeriod(-np.inf, np.inf, Counter())
    days, inverse = np.unique(np.concatenate([summary.days for summary in summaries]), return_inverse=True)
    row_counts = np.bincount(inverse, np.concatenate([summary.day_row_counts for summary in summaries]))
    first_day, last_day = compute_inlier_range(days, row_counts, template.has_calendar)
    is_outlier = (days < first_day) | (days > last_day)
    outlier_days = days[is_outlier].clip(*DATETIME_RANGE_SECONDS)
    listing = format_quoted_names(map(template.format_time, outlier_days), max_count=3)
    dropped_row_counts = Counter({f"row dated far from the rest ({listing})": int(row_counts[is_outlier].sum())})
    return _InlierPeriod(first_day, last_day + SECONDS_PER_DAY, +dropped_row_counts)
