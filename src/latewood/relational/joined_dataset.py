"""Datasets that have columns joined from related tables.

The related tables travel with a dataset inside its `Partitions`: shards are stored without the joined columns, which
are computed as each shard is read, and a fit copies the tables into the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.data.dataset import IN_MEMORY, Dataset, PartitionReader, Partitions
from latewood.io.options import PARSER_VERSION, ColumnFormat
from latewood.relational.table import RelatedTables, RowTimes

_LOGICAL_TYPE_BY_DTYPE: dict[Any, Any] = {pl.String: "text", pl.Float64: "number"}  # Any other column is a date.


@dataclass(frozen=True)
class _JoiningReader:
    source: PartitionReader
    related_tables: RelatedTables

    def read_partition(self, index: int) -> Dataset:
        partition = self.source.read_partition(index)
        if partition.schema.joined_columns:  # A partition in memory has them already.
            return partition
        return join_related_tables(partition, self.related_tables)


@dataclass(frozen=True)
class _JoinedPartitions:
    """`Partitions` whose reader joins `related_tables` to each partition of `source`."""

    source: Partitions
    related_tables: RelatedTables

    @property
    def count(self) -> int:
        return self.source.count

    @property
    def entity_column(self) -> str | None:
        return self.source.entity_column

    @property
    def sentinel_counts(self) -> tuple[tuple[float, int], ...] | None:
        return self.source.sentinel_counts

    def open_reader(self, dataset: Dataset, plan: Plan) -> PartitionReader:
        return _JoiningReader(self.source.open_reader(dataset, plan), self.related_tables)

    def count_rows(self, datasets: Sequence[Dataset], plan: Plan, executor: Executor) -> list[int]:
        return self.source.count_rows(datasets, plan, executor)


def join_related_tables(dataset: Dataset, related_tables: RelatedTables) -> Dataset:
    """Return `dataset` with the columns of `related_tables` added, each computed as of its row's time."""
    columns = related_tables.compute_joined_columns(dataset.frame, RowTimes.from_dataset(dataset))
    formats = {
        column.name: ColumnFormat(_LOGICAL_TYPE_BY_DTYPE.get(type(column.dtype), "date"), parser_version=PARSER_VERSION)
        for column in columns
    }
    schema = msgspec.structs.replace(
        dataset.schema, formats=dataset.schema.formats | formats, joined_columns=tuple(formats)
    )
    return attach_related_tables(replace(dataset, frame=dataset.frame.hstack(columns), schema=schema), related_tables)


def attach_related_tables(dataset: Dataset, related_tables: RelatedTables) -> Dataset:
    """Record that the joined columns which `dataset` already has came from `related_tables`, which may be empty."""
    source = get_source_partitions(dataset)
    return replace(dataset, partitions=_JoinedPartitions(source, related_tables) if related_tables else source)


def detach_sample(dataset: Dataset) -> Dataset:
    """Return `dataset` as a table in memory, which represents only the rows that it holds. It keeps its tables."""
    return attach_related_tables(replace(dataset, partitions=IN_MEMORY), get_related_tables(dataset))


def get_related_tables(dataset: Dataset) -> RelatedTables:
    """Return the related tables that are attached to `dataset`, which may be empty."""
    partitions = dataset.partitions
    return partitions.related_tables if isinstance(partitions, _JoinedPartitions) else RelatedTables()


def get_source_partitions(dataset: Dataset) -> Partitions:
    """Return the partitions of `dataset` as they are stored, whose reader joins nothing."""
    partitions = dataset.partitions
    return partitions.source if isinstance(partitions, _JoinedPartitions) else partitions
