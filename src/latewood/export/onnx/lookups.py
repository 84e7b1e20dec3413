"""ONNX versions of the key hashing and as-of lookups that aggregate transformers share.

A `CumulativeTable` stores records sorted by key and time, with cumulative sums within each key. A lookup finds the
range of a key's records from strictly before a timestamp, and reads the sums at the end of that range.
A *channel* is one of the values that the table sums, such as the weight or the weighted target.
"""

import numpy as np

from latewood.data.value_hashing import mix_bits
from latewood.export.onnx.graph import GraphRows, GraphTensor, where
from latewood.features.cumulative_table import CumulativeTable
from latewood.preprocessing.hashing import MISSING_VALUE_SENTINEL, KeyHasher


def hash_keys(hasher: KeyHasher, rows: GraphRows) -> GraphTensor:
    """Return the uint64 hashes of `hasher.hash_keys` for the features of `rows`, of shape (row_count, key_count)."""
    column_indices, salts, key_indices = hasher.column_layout
    values = rows.take_features(column_indices.tolist()).fill_nan(MISSING_VALUE_SENTINEL)
    column_hashes: GraphTensor = mix_bits(values.to_uint64_bits() + salts)
    key_offsets = key_indices.searchsorted(np.arange(len(hasher.column_index_groups)))
    key_sizes = np.diff(key_offsets, append=len(column_indices))
    key_hashes = column_hashes.take(key_offsets)
    for position in range(1, key_sizes.max()):  # Add the next column of every key, or 0 for a key that has no more.
        key_hashes = key_hashes + column_hashes.take(key_offsets + position % key_sizes) * (position < key_sizes)
    return key_hashes


def find_record_ranges(
    table: CumulativeTable, key_hashes: GraphTensor, timestamps: GraphTensor
) -> tuple[GraphTensor, GraphTensor]:
    """Find each key's records from strictly before `timestamps`.

    Args:
        table: The records to search.
        key_hashes: uint64 hashes, such as those of `hash_keys`.
        timestamps: Epoch seconds, in a shape that broadcasts with `key_hashes`.

    Returns:
        The start offsets, shaped like `key_hashes`, and the exclusive end offsets, broadcast with `timestamps`. The
        range of an unseen key is empty.
    """
    key_indices = key_hashes.find_key_indices(table.key_hashes)
    starts = key_indices.gather_from(np.append(table.start_offsets, 0))
    key_ends = key_indices.gather_from(np.append(table.end_offsets, 0))
    max_record_count = int((table.end_offsets - table.start_offsets).max())
    return starts, timestamps.search_sorted_left(table.timestamps, starts, key_ends, max_record_count)


def gather_cumulative_sums(table: CumulativeTable, starts: GraphTensor, ends: GraphTensor) -> GraphTensor:
    """Return the sums at the end of each range, with a new last axis of channels. An empty range gives zeros.

    Args:
        table: The table that the offsets refer to.
        starts: The offset of the first record of each range, from `find_record_ranges`.
        ends: The exclusive end offsets, in a shape that broadcasts with `starts`.
    """
    return where(ends > starts, ends - 1, -1).gather_from(table.cumulative_sums)


def gather_last_timestamps(table: CumulativeTable, starts: GraphTensor, ends: GraphTensor) -> GraphTensor:
    """Return the epoch seconds of the last record in each range, or NaN for an empty range.

    Args:
        table: The table that the offsets refer to.
        starts: The offset of the first record of each range, from `find_record_ranges`.
        ends: The exclusive end offsets, in a shape that broadcasts with `starts`.
    """
    return where(ends > starts, (ends - 1).gather_from(table.timestamps), np.nan)


def gather_sums_as_of(table: CumulativeTable, hasher: KeyHasher, rows: GraphRows) -> GraphTensor:
    """Return each key's sums over the records from strictly before the row's as-of time.

    Args:
        table: The cumulative sums.
        hasher: Hashes the features of `rows` to the keys of `table`.
        rows: The preprocessed features and the as-of times.

    Returns:
        A tensor of shape (row_count, key_count, channel_count), with zeros for a key that has no such record.
    """
    starts, ends = find_record_ranges(table, hash_keys(hasher, rows), rows.as_of)
    return gather_cumulative_sums(table, starts, ends)
