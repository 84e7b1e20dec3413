"""Deduplicate a large table by id: a row is superseded if its id occurs again in a later row, in any part.

The table is read in parts, which are ranges of consecutive rows. Each part's ids are hash-partitioned into files, so
that all versions of an id meet in one partition and no task holds all the ids.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latewood.core.executor import Executor
from latewood.data.load import SourceRows
from latewood.data.row_ids import build_id_frame, find_superseded_rows
from latewood.data.sharding.shuffle import ShuffleBlockReader, write_shuffle_blocks
from latewood.data.sharding.store import SORT_KEY_COLUMN, Partitioner, ShardDirectory

SOURCE_INDEX_COLUMN = "latewood: source index"  # A temporary column with each row's index in the entire table.
_IS_VALID_COLUMN = "is valid"


@dataclass(frozen=True)
class IdPartitions:
    """The ids of a table's rows on disk, hash-partitioned, with each row's index in the table as its sort key.

    Attributes:
        directory: A temporary directory for the files.
        partition_count: The number of hash partitions.
        part_count: The number of parts in which the table is read.
    """

    directory: ShardDirectory
    partition_count: int
    part_count: int

    def write_part(self, source_rows: SourceRows, part_index: int, first_row_index: int) -> None:
        """Write the ids of one part.

        Args:
            source_rows: All the rows of the part.
            part_index: The part's index in the table.
            first_row_index: The index of its first row in the table.
        """
        ids = build_id_frame(source_rows.dataset, source_rows.plan.id, source_rows.unreadable_label_mask)
        partition_indices = (ids.hash_rows().to_numpy() % np.uint64(self.partition_count)).astype(np.int16)
        frame = ids.with_columns(pl.Series(_IS_VALID_COLUMN, source_rows.valid_mask))
        dataset = replace(source_rows.dataset, frame=frame, times=first_row_index + np.arange(frame.height))
        write_shuffle_blocks(dataset, Partitioner(self.partition_count), self.directory, part_index, partition_indices)

    def find_superseded_indices(self, executor: Executor) -> np.ndarray:
        """Return the indices in the table of the valid rows that are superseded, in no particular order.

        `executor` runs one task for each partition. Every part must have been written.
        """
        results = executor.map_tasks(IdPartitions._scan_partition, (self,), range(self.partition_count))
        return np.concatenate(list(results))

    def _scan_partition(self, partition_index: int) -> np.ndarray:
        frame = ShuffleBlockReader(self.directory, self.part_count)(partition_index)
        is_superseded = find_superseded_rows(frame.drop(SORT_KEY_COLUMN, _IS_VALID_COLUMN))
        return frame[SORT_KEY_COLUMN].to_numpy()[is_superseded & frame[_IS_VALID_COLUMN].to_numpy()]


@dataclass(frozen=True)
class LatestVersionReader:
    """A callable that returns a shard's rows without the superseded ones.

    Attributes:
        block_reader: Returns all of a shard's rows, with `SOURCE_INDEX_COLUMN`.
        superseded_indices: The values of that column to exclude.
    """

    block_reader: ShuffleBlockReader
    superseded_indices: np.ndarray

    def __call__(self, shard_index: int) -> pl.DataFrame:
        frame = self.block_reader(shard_index)
        is_superseded = np.isin(frame[SOURCE_INDEX_COLUMN].to_numpy(), self.superseded_indices)
        return frame.filter(~is_superseded).drop(SOURCE_INDEX_COLUMN)
