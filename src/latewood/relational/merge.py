"""Merges newer rows into a stored related table, as an upsert: a row is replaced only by a later version of itself.

Two rows are versions of each other if they have the same key, time and hash of their identity columns. In a table with
one row per key and time, those two suffice. Equal rows are matched as a multiset, so repeated events are all retained.
"""

from collections.abc import Sequence
from functools import reduce

import msgspec
import numpy as np
import polars as pl

from latewood.relational.identifiers import UNKNOWN_HASH
from latewood.relational.table import RelatedTable

# The fraction of rows that must have a distinct key and time, for those to identify a row.
_MIN_UNIQUE_FRACTION = 0.98  # On a regular schedule.
_MIN_UNIQUE_TIMESTAMP_FRACTION = 0.999  # With irregular timestamps.
# A batch that repeats this fraction of the stored rows in its time span is a new export of that span.
_MIN_REPEATED_FRACTION = 0.9
_GAP_TOLERANCE = 0.11  # Relative to the median gap between rows. It covers months of 28 to 31 days.
_KEY_AND_TIME = ["code", "time"]


def merge_batches(stored: RelatedTable, batches: Sequence[RelatedTable]) -> RelatedTable:
    """Return `stored` with the rows of `batches` upserted in order. The batches are the sources of one call."""
    if len(batches) > 1 and _has_identical_rows(stored):
        # Equal rows in two files are then two events, unless one file repeats the other.
        batches = [reduce(_combine_batches, batches)]
    return reduce(_merge_batch, batches, stored)


def remove_rows(stored: RelatedTable, removed: RelatedTable) -> RelatedTable:
    """Return `stored` less one equal row for each row of `removed`."""
    combined = _concat_tables(stored, removed)
    row_indices = np.arange(len(combined.timestamps))
    hashes = _get_row_hashes(combined, row_indices)
    stored_indices, removed_indices = np.split(row_indices, [len(stored.timestamps)])
    pairs = _enumerate_occurrences(combined, stored_indices, hashes).join(
        _enumerate_occurrences(combined, removed_indices, hashes), on=[*_KEY_AND_TIME, "hash", "occurrence"]
    )
    return stored.take_rows(np.setdiff1d(stored_indices, pairs["row"].to_numpy()))


def is_keyed_by_time(table: RelatedTable) -> bool:
    """Return whether `table` has one row per key and time by design. Sparse events may have that by chance."""
    join = table.join
    if not join.time or join.id is not None:
        return not join.id
    gaps = np.diff(table.timestamps)[np.diff(table.key_codes) == 0]
    if not (gaps > 0).any():
        return False
    unique_fraction = 1 - int(np.count_nonzero(gaps == 0)) / len(table.timestamps)
    median_gap = np.median(gaps[gaps > 0])
    is_regular = np.mean(np.abs(gaps - median_gap) <= _GAP_TOLERANCE * median_gap) > 0.5
    if is_regular:
        return unique_fraction >= _MIN_UNIQUE_FRACTION
    has_timestamps = join.grain == "instant" and not join.period
    return has_timestamps and unique_fraction >= _MIN_UNIQUE_TIMESTAMP_FRACTION


def _has_identical_rows(table: RelatedTable) -> bool:
    """Return whether more than 1% of the rows duplicate another, so that equal rows are separate events."""
    if is_keyed_by_time(table) or table.join.id:
        return False
    row_indices = np.arange(len(table.timestamps))
    occurrences = _enumerate_occurrences(table, row_indices, _get_row_hashes(table, row_indices))["occurrence"]
    return (occurrences > 0).sum() > max(1, 0.01 * len(table.timestamps))


def _combine_batches(first: RelatedTable, second: RelatedTable) -> RelatedTable:
    """Merge two batches if one mostly repeats the other, and otherwise retain all rows of both."""
    merged = _merge_batch(first, second)
    repeated_count = len(first.timestamps) + len(second.timestamps) - len(merged.timestamps)
    if repeated_count >= _MIN_REPEATED_FRACTION * min(len(first.timestamps), len(second.timestamps)):
        return merged
    return _concat_tables(first, second).sort_valid_rows()


def _merge_batch(stored: RelatedTable, batch: RelatedTable) -> RelatedTable:
    """Replace the rows of `stored` that have a version in `batch`, and add the other rows of `batch`."""
    if not len(batch.timestamps):
        return stored
    combined = _concat_tables(stored, batch)
    stored_count = len(stored.timestamps)
    batch_indices = np.arange(stored_count, len(combined.timestamps))
    is_in_span = (stored.timestamps >= batch.timestamps.min()) & (stored.timestamps <= batch.timestamps.max())
    stored_indices = np.flatnonzero(is_in_span & np.isin(stored.key_codes, combined.key_codes[batch_indices]))
    # Each stored row is replaced in position, so that repeating a batch changes no order.
    source_indices = np.arange(stored_count)
    if len(stored_indices):
        pairs = _match_rows(combined, stored_indices, batch_indices, is_keyed_by_time(stored))
        source_indices[pairs["row"].to_numpy()] = pairs["row_right"].to_numpy()
    return combined.take_rows(np.append(source_indices, np.setdiff1d(batch_indices, source_indices))).sort_valid_rows()


def _match_rows(
    combined: RelatedTable, stored_indices: np.ndarray, batch_indices: np.ndarray, match_by_time: bool
) -> pl.DataFrame:
    """Return a frame of indices into `combined`: each stored "row" that has a later version, and its "row_right"."""
    if match_by_time:
        hashes = np.zeros(len(combined.timestamps), np.uint64)
    else:
        hashes = _get_row_hashes(combined, np.append(stored_indices, batch_indices))
    stored = _enumerate_occurrences(combined, stored_indices, hashes)
    batch = _enumerate_occurrences(combined, batch_indices, hashes)
    pairs = stored.join(batch, on=[*_KEY_AND_TIME, "hash", "occurrence"]).select("row", "row_right")
    is_changed_export = _MIN_REPEATED_FRACTION * len(stored) <= len(pairs) < len(stored)
    if combined.join.id or not is_changed_export:
        return pairs
    # A new export of the span: a row that differs is a correction, where its key and time have lost no row.
    stored, batch = (
        frame.filter(~pl.col("row").is_in(pairs[name].implode())).with_columns(
            occurrence=pl.int_range(pl.len()).over(_KEY_AND_TIME), count=pl.len().over(_KEY_AND_TIME)
        )
        for frame, name in ((stored, "row"), (batch, "row_right"))
    )
    corrections = stored.join(batch, on=[*_KEY_AND_TIME, "occurrence"]).filter(pl.col("count_right") >= pl.col("count"))
    return pl.concat([pairs, corrections.select("row", "row_right")])


def _get_row_hashes(table: RelatedTable, row_indices: np.ndarray) -> np.ndarray:
    """Return a hash for every row of `table`. If any of `row_indices` has none stored, hash the unmasked columns."""
    if table.row_hashes is not None and (table.row_hashes[row_indices] != UNKNOWN_HASH).all():
        return table.row_hashes
    columns = [column.values for name, column in table.columns.items() if name not in table.mask_date_by_column]
    return pl.DataFrame([table.timestamps, *columns], orient="col").hash_rows().to_numpy()


def _enumerate_occurrences(table: RelatedTable, row_indices: np.ndarray, hashes: np.ndarray) -> pl.DataFrame:
    """Return a frame of the rows in which "occurrence" numbers equal ones from 0, to match them as a multiset."""
    frame = pl.DataFrame(
        {
            "row": row_indices,
            "code": table.key_codes[row_indices],
            "time": table.timestamps[row_indices],
            "hash": hashes[row_indices],
        }
    )
    return frame.with_columns(occurrence=pl.col("row").cum_count().over(*_KEY_AND_TIME, "hash") - 1)


def _concat_tables(first: RelatedTable, second: RelatedTable) -> RelatedTable:
    """Return the rows of `first` and then of `second`, unsorted, with the key codes of `first` unchanged."""
    code_by_key = {key: index for index, key in enumerate(dict.fromkeys(first.distinct_keys + second.distinct_keys))}
    second_key_codes = np.array([code_by_key[key] for key in second.distinct_keys], np.int64)[second.key_codes]
    hashes = [
        np.full(len(table.timestamps), UNKNOWN_HASH) if table.row_hashes is None else table.row_hashes
        for table in (first, second)
    ]
    return msgspec.structs.replace(
        first,
        distinct_keys=tuple(code_by_key),
        key_codes=np.append(first.key_codes, second_key_codes),
        timestamps=np.append(first.timestamps, second.timestamps),
        columns={name: column.concat_rows(second.columns[name]) for name, column in first.columns.items()},
        unmask_timestamps={
            name: np.append(times, second.unmask_timestamps[name]) for name, times in first.unmask_timestamps.items()
        },
        row_hashes=np.concatenate(hashes) if first.join.time else None,
    )
