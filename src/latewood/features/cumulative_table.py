"""`CumulativeTable`: prefix sums by key and time, for point-in-time ("as-of") aggregates.

The table has one record for each distinct key and timestamp, which holds the key's sums up to and including that time.
A key's records are contiguous and in time order, as a row's entries are in a CSR matrix. So the sums before any time
take one binary search, and the sums over a window are the difference of two records.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.jit import jit_kernel


class KeyedRecords(NamedTuple):
    """Rows to be summed under one key definition.

    Attributes:
        key_column_indices: The feature columns on which all rows with the same key hash agree.
        key_hashes: uint64 of shape (row_count,).
        timestamps: Epoch seconds of shape (row_count,).
        value_matrix: The values to sum, of shape (row_count, value_count).
    """

    key_column_indices: tuple[int, ...]
    key_hashes: np.ndarray
    timestamps: np.ndarray
    value_matrix: np.ndarray


class CumulativeTable(msgspec.Struct, frozen=True, dict=True):
    """Running sums of several values, for each key over time.

    Attributes:
        key_hashes: The distinct keys, as sorted uint64.
        start_offsets: The index of each key's first record.
        end_offsets: The index after each key's last record.
        timestamps: Each record's time, in epoch seconds.
        cumulative_sums: Shape (record_count + 1, value_count). The last row is zeros, and stands for "no record".
    """

    key_hashes: np.ndarray = msgspec.field(name="keys")
    start_offsets: np.ndarray = msgspec.field(name="firsts")
    end_offsets: np.ndarray = msgspec.field(name="stops")
    timestamps: np.ndarray = msgspec.field(name="times")
    cumulative_sums: np.ndarray = msgspec.field(name="running")

    def __post_init__(self) -> None:
        # The kernels check no bounds, so a corrupt model file must fail here.
        layouts = [(array.dtype, array.ndim) for array in self._arrays]
        expected_layouts = [(np.uint64, 1), (np.int64, 1), (np.int64, 1), (np.float64, 1), (np.float64, 2)]
        is_consistent = (
            layouts == expected_layouts
            and 0 < len(self.key_hashes) == len(self.start_offsets) == len(self.end_offsets)
            and 0 <= self.start_offsets.min() <= self.end_offsets.max() <= len(self.timestamps)
            and len(self.cumulative_sums) == len(self.timestamps) + 1
        )
        if not is_consistent:
            description = ", ".join(f"{array.dtype}{list(array.shape)}" for array in self._arrays)
            raise ValueError(f"a cumulative table has inconsistent dtypes, shapes or offsets: {description}")

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.key_hashes, self.start_offsets, self.end_offsets, self.timestamps, self.cumulative_sums

    @property
    def byte_count(self) -> int:
        """The total size of the arrays."""
        return sum(array.nbytes for array in self._arrays)

    @classmethod
    def create_empty(cls, value_count: int) -> "CumulativeTable":
        """Return a table for `value_count` sums that has no records. Lookups need a key, so it has a placeholder."""
        offsets = np.zeros(1, np.int64)
        return cls(np.zeros(1, np.uint64), offsets, offsets, np.empty(0), np.zeros((1, value_count)))

    @classmethod
    def from_records(
        cls, key_hashes: np.ndarray, timestamps: np.ndarray, value_matrix: np.ndarray
    ) -> "CumulativeTable":
        """Build a table from at least one row, in any order. Rows with equal key and timestamp become one record.

        Args:
            key_hashes: uint64 of shape (row_count,).
            timestamps: Epoch seconds of shape (row_count,).
            value_matrix: The values to sum, of shape (row_count, value_count).
        """
        if (timestamps[1:] < timestamps[:-1]).any():
            time_order = np.argsort(timestamps, kind="stable")
            key_hashes = key_hashes[time_order]
            timestamps = timestamps[time_order]
            value_matrix = value_matrix.take(time_order, axis=0)
        key_hashes = np.require(key_hashes, np.uint64, ["C", "W"])
        timestamps = np.require(timestamps, np.float64, ["C", "W"])

        row_count = len(key_hashes)
        hash_slots = np.full(2 ** (2 * row_count).bit_length(), -1, np.int32)
        key_ids = np.empty(row_count, np.int64)
        time_ranks = np.empty(row_count, np.int64)
        last_rows = np.empty(row_count, np.int64)
        key_count = _factorize_keys(key_hashes, timestamps, hash_slots, key_ids, time_ranks, last_rows)
        last_rows = last_rows[:key_count]

        key_order = np.argsort(key_hashes[last_rows])
        record_counts = time_ranks[last_rows] + 1
        offsets = np.append(0, record_counts[key_order].cumsum())
        start_offset_by_key_id = np.empty(key_count, np.int64)
        start_offset_by_key_id[key_order] = offsets[:-1]
        record_indices = start_offset_by_key_id[key_ids] + time_ranks
        record_timestamps = np.empty(offsets[-1])
        record_timestamps[record_indices] = timestamps
        sums = np.zeros((offsets[-1] + 1, value_matrix.shape[1]))
        _accumulate_values(sums, offsets, record_indices, np.require(value_matrix, np.float64, ["C", "W"]))
        return cls(key_hashes[last_rows[key_order]], offsets[:-1].copy(), offsets[1:].copy(), record_timestamps, sums)

    @classmethod
    def from_keyed_records(cls, record_groups: Sequence[KeyedRecords]) -> "CumulativeTable":
        """Build one table from `record_groups`, no two of which share a key hash. At least one must have rows."""
        tables = [
            cls.from_records(records.key_hashes, records.timestamps, records.value_matrix)
            for records in record_groups
            if len(records.key_hashes)
        ]
        return cls.from_disjoint_tables(tables)

    @classmethod
    def from_overlapping_tables(cls, tables: Sequence["CumulativeTable"]) -> "CumulativeTable":
        """Merge tables that were built from different rows, and may share keys."""
        all_keys = np.sort(
            np.concatenate([table.key_hashes[table.end_offsets > table.start_offsets] for table in tables])
        )
        shared_keys = np.unique(all_keys[1:][all_keys[1:] == all_keys[:-1]])
        if not len(shared_keys):
            return cls.from_disjoint_tables(tables)
        disjoint_tables = []
        shared_records = []
        for table in tables:
            positions = np.minimum(shared_keys.searchsorted(table.key_hashes), len(shared_keys) - 1)
            is_shared = shared_keys[positions] == table.key_hashes
            disjoint_tables.append(table._trim_records(np.where(is_shared, table.end_offsets, table.start_offsets)))
            shared_table = table._trim_records(np.where(is_shared, table.start_offsets, table.end_offsets))
            shared_records.append(shared_table._to_records())
        _, *arrays = zip(*shared_records, strict=True)
        return cls.from_disjoint_tables([*disjoint_tables, cls.from_records(*map(np.concatenate, arrays))])

    @classmethod
    def from_disjoint_tables(cls, tables: Sequence["CumulativeTable"]) -> "CumulativeTable":
        """Concatenate tables that share no key."""
        tables = [table for table in tables if len(table.timestamps)] or tables[:1]
        if len(tables) == 1:
            return tables[0]
        table_offsets = np.cumsum([0, *(len(table.timestamps) for table in tables[:-1])])
        offset_shifts = np.repeat(table_offsets, [len(table.key_hashes) for table in tables])
        key_hashes = np.concatenate([table.key_hashes for table in tables])
        key_order = np.argsort(key_hashes)
        zero_row = tables[0].cumulative_sums[-1]
        return cls(
            key_hashes[key_order],
            (np.concatenate([table.start_offsets for table in tables]) + offset_shifts)[key_order],
            (np.concatenate([table.end_offsets for table in tables]) + offset_shifts)[key_order],
            np.concatenate([table.timestamps for table in tables]),
            np.vstack([*(table.cumulative_sums[:-1] for table in tables), zero_row]),
        )

    def drop_records_before(self, timestamp: float, extra_record_count: int) -> "CumulativeTable":
        """Return a table with each key's records from `timestamp` on, and its last `extra_record_count` before it.

        The sums of the remaining records still include the dropped ones.
        """
        _, cutoff_offsets = self.find_record_ranges(self.key_hashes[:, None], np.full(len(self.key_hashes), timestamp))
        return self._trim_records(np.maximum(cutoff_offsets[:, 0] - extra_record_count, self.start_offsets))

    def _trim_records(self, new_start_offsets: np.ndarray) -> "CumulativeTable":
        """Keep each key's records from its new start offset on, in key order. A key that has none left is dropped."""
        key_indices = np.flatnonzero(new_start_offsets < self.end_offsets)
        if not len(key_indices):
            return CumulativeTable.create_empty(self.cumulative_sums.shape[1])
        record_counts = (self.end_offsets - new_start_offsets)[key_indices]
        start_offsets, record_indices = _concatenate_ranges(new_start_offsets[key_indices], record_counts)
        return CumulativeTable(
            self.key_hashes[key_indices],
            start_offsets,
            np.append(start_offsets[1:], len(record_indices)),
            self.timestamps[record_indices],
            self.cumulative_sums.take(np.append(record_indices, -1), axis=0),
        )

    def _to_records(self) -> KeyedRecords:
        """Undo the cumulative sum. The records must be stored in key order, as `_trim_records` leaves them."""
        value_matrix = np.diff(self.cumulative_sums[:-1], axis=0, prepend=0)
        if len(value_matrix):
            value_matrix[self.start_offsets] = self.cumulative_sums[self.start_offsets]
        key_hashes = self.key_hashes.repeat(self.end_offsets - self.start_offsets)
        return KeyedRecords((), key_hashes, self.timestamps, value_matrix)

    def append_records(
        self, key_hashes: np.ndarray, timestamps: np.ndarray, value_matrix: np.ndarray
    ) -> "CumulativeTable":
        """Return a new table that also includes the given rows, of which there is at least one.

        Args:
            key_hashes: uint64 of shape (row_count,).
            timestamps: Epoch seconds of shape (row_count,). Each must be later than its key's last stored record.
            value_matrix: The values to sum, of shape (row_count, value_count).
        """
        new_table = CumulativeTable.from_records(key_hashes, timestamps, value_matrix)
        new_record_counts = new_table.end_offsets - new_table.start_offsets
        previous_sums = self.get_sums_as_of(new_table.key_hashes[:, None], np.full(len(new_record_counts), np.inf))
        new_table.cumulative_sums[:-1] += previous_sums[:, 0].repeat(new_record_counts, axis=0)

        # A key has a range of records in either table or in both. The stable sort puts its older range first.
        range_keys = np.append(self.key_hashes, new_table.key_hashes)
        range_order = np.argsort(range_keys, kind="stable")
        source_offsets = np.append(self.start_offsets, new_table.start_offsets + len(self.timestamps))[range_order]
        range_sizes = np.append(self.end_offsets - self.start_offsets, new_record_counts)[range_order]
        range_offsets, record_indices = _concatenate_ranges(source_offsets, range_sizes)
        distinct_keys, first_ranges = np.unique(range_keys[range_order], return_index=True)
        all_sums = np.vstack([self.cumulative_sums[:-1], new_table.cumulative_sums])
        return CumulativeTable(
            distinct_keys,
            range_offsets[first_ranges],
            np.append(range_offsets[first_ranges[1:]], len(record_indices)),
            np.append(self.timestamps, new_table.timestamps)[record_indices],
            all_sums.take(np.append(record_indices, -1), axis=0),
        )

    def find_record_ranges(self, key_hashes: np.ndarray, as_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find, for each queried key, the range of its records that are strictly earlier than `as_of`.

        Args:
            key_hashes: uint64 of shape (row_count, key_count).
            as_of: Epoch seconds of shape (row_count,).

        Returns:
            The start offsets and the exclusive end offsets, shaped like `key_hashes`. Equal offsets mean no record.
        """
        start_offsets = np.empty(key_hashes.shape, np.int64)
        end_offsets = np.empty(key_hashes.shape, np.int64)
        _search_records(self._search_index, np.ascontiguousarray(key_hashes), as_of.copy(), start_offsets, end_offsets)
        return start_offsets, end_offsets

    @cached_property
    def _search_index(self) -> tuple:
        """The arrays that `_search_records` reads. Keys are bucketed by their leading bits, one or two to a bucket."""
        bit_count = max(1, len(self.key_hashes).bit_length() - 1)
        bucket_shift = np.uint64(64 - bit_count)
        bucket_starts = self.key_hashes.searchsorted(np.arange(2**bit_count, dtype=np.uint64) << bucket_shift)
        bucket_offsets = np.append(bucket_starts, len(self.key_hashes))
        return self.key_hashes, self.start_offsets, self.end_offsets, self.timestamps, bucket_offsets, bucket_shift

    def get_cumulative_sums(self, start_offsets: np.ndarray, end_offsets: np.ndarray) -> np.ndarray:
        """Return the sums at the last record of each range, or zeros for an empty range.

        Args:
            start_offsets: The index of each range's first record, as from `find_record_ranges`.
            end_offsets: The exclusive end of each range. The two arrays are broadcast together.

        Returns:
            An array of the broadcast shape, with a new last axis of length value_count.
        """
        return self.cumulative_sums.take(np.where(end_offsets > start_offsets, end_offsets - 1, -1), axis=0)

    def get_sums_as_of(self, key_hashes: np.ndarray, as_of: np.ndarray) -> np.ndarray:
        """Return each queried key's sums over its records that are strictly earlier than `as_of`.

        Args:
            key_hashes: uint64 of shape (row_count, key_count).
            as_of: Epoch seconds of shape (row_count,).

        Returns:
            An array of shape (row_count, key_count, value_count), with zeros where a key has no such record.
        """
        return self.get_cumulative_sums(*self.find_record_ranges(key_hashes, as_of))


def _concatenate_ranges(source_offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each range starts in the concatenation of all, and the source index of each element."""
    offsets = sizes.cumsum() - sizes
    return offsets, np.arange(sizes.sum()) + (source_offsets - offsets).repeat(sizes)


@jit_kernel
def _factorize_keys(
    key_hashes: np.ndarray,
    timestamps: np.ndarray,
    hash_slots: np.ndarray,
    key_ids: np.ndarray,
    time_ranks: np.ndarray,
    last_rows: np.ndarray,
) -> int:
    """Assign ids to keys in order of appearance, using a hash table with linear probing, and return the key count.

    Args:
        key_hashes: Each row's key.
        timestamps: Each row's time, ascending.
        hash_slots: The hash table of key ids, filled with -1. Its size is a power of two.
        key_ids: Receives each row's key id.
        time_ranks: Receives the dense rank of each row's timestamp within its key.
        last_rows: Receives the last row of each key id.
    """
    key_count = 0
    slot_mask = len(hash_slots) - 1
    for row in range(len(key_hashes)):
        slot = np.int64(key_hashes[row] >> np.uint64(1)) & slot_mask
        while hash_slots[slot] >= 0 and key_hashes[last_rows[hash_slots[slot]]] != key_hashes[row]:
            slot = (slot + 1) & slot_mask
        if hash_slots[slot] < 0:
            hash_slots[slot] = key_count
            time_ranks[row] = 0
            key_count += 1
        else:
            previous_row = last_rows[hash_slots[slot]]
            time_ranks[row] = time_ranks[previous_row] + (timestamps[row] != timestamps[previous_row])
        key_id = hash_slots[slot]
        key_ids[row] = key_id
        last_rows[key_id] = row
    return key_count


@jit_kernel
def _accumulate_values(
    sums: np.ndarray, key_offsets: np.ndarray, record_indices: np.ndarray, value_matrix: np.ndarray
) -> None:
    """Add each row's values to its record in `sums`, then take the cumulative sum within each key.

    One cumulative sum over all keys would leak other keys' later targets through its rounding error.
    """
    for row in range(len(record_indices)):
        for column in range(sums.shape[1]):
            sums[record_indices[row], column] += value_matrix[row, column]
    for key_index in range(len(key_offsets) - 1):
        for record in range(key_offsets[key_index] + 1, key_offsets[key_index + 1]):
            for column in range(sums.shape[1]):
                sums[record, column] += sums[record - 1, column]


@jit_kernel
def _search_records(
    search_index: tuple, query_hashes: np.ndarray, as_of: np.ndarray, start_offsets: np.ndarray, end_offsets: np.ndarray
) -> None:
    """Fill `start_offsets` and `end_offsets` as `CumulativeTable.find_record_ranges` returns them."""
    key_hashes, key_start_offsets, key_end_offsets, timestamps, bucket_offsets, bucket_shift = search_index
    for column in range(query_hashes.shape[1]):
        for row in range(query_hashes.shape[0]):
            query_hash = query_hashes[row, column]
            bucket = query_hash >> bucket_shift
            offset = 0
            record_count = 0
            for key_index in range(bucket_offsets[bucket], bucket_offsets[bucket + np.uint64(1)]):
                if key_hashes[key_index] == query_hash:
                    offset = key_start_offsets[key_index]
                    record_count = key_end_offsets[key_index] - offset
            start_offsets[row, column] = offset
            while record_count > 1:  # A branchless binary search.
                offset += (timestamps[offset + record_count // 2 - 1] < as_of[row]) * (record_count // 2)
                record_count -= record_count // 2
            end_offsets[row, column] = offset + (record_count > 0 and timestamps[offset] < as_of[row])
