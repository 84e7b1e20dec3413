"""Checks that an inferred row key still identifies rows.

If the user declares no id, training may infer that an id-like column and the time identify a row. An update matches
rows by that key, so a batch that contradicts the inference would have its rows dropped or stored twice.
"""

from dataclasses import replace

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.row_ids import has_too_many_duplicates
from latewood.data.value_hashing import hash_times
from latewood.model.row_hashes import NO_KEY, RowHashes, RowKey, compute_duplicate_fraction
from latewood.model.state import FittedModel
from latewood.training.incremental.ingest import UpdateBatch, get_row_hasher
from latewood.training.incremental.row_overlap import is_above_chance
from latewood.training.incremental.row_store import RowStore, concat_aligned_datasets

_MAX_COINCIDENCE_COUNT = 10  # Rows. Up to this many may equal stored rows under new ids by coincidence.


def check_inferred_key(model: FittedModel, batch: UpdateBatch, store: RowStore, mode: str | None) -> None:
    """Raise if `batch` contradicts the inference that an id column and the time identify a row.

    Args:
        model: The model to update. Other kinds of row key are not checked.
        batch: The incoming rows.
        store: The stored rows.
        mode: "append", "replace" or None. A mode decides what an overlap with `store` means, so that is not checked.
    """
    hasher = get_row_hasher(model)
    key = hasher.row_key
    if key.origin != "id column":
        return
    incoming = hasher.hash_rows(batch.dataset, model.target)
    has_key = (incoming.key_hashes != NO_KEY) & batch.labeled_mask
    _require_distinct_keys(key, incoming[has_key], batch.file_indices[has_key])
    if mode:
        return
    post_fit_rows = concat_aligned_datasets(store.update_rows, store.pending_rows)
    stored = store.fit_hashes + hasher.hash_rows(post_fit_rows, model.target)
    is_new = has_key & ~np.isin(incoming.key_hashes, stored.key_hashes)
    if model.schema.time_spec:
        unmatched = stored[~np.isin(stored.key_hashes, incoming.key_hashes)]
        # An id may recur as a later row, unless the batch covers the time of its stored row and omits that.
        omitted = unmatched[unmatched.timestamps > incoming.timestamps[has_key].min(initial=np.inf)]
        _require_unchanged_times(key, incoming[is_new], omitted)
        is_new &= incoming.timestamps <= stored.timestamps.max(initial=-np.inf)
        _require_unchanged_times(key, incoming[is_new], unmatched)
    if is_new.sum() <= _MAX_COINCIDENCE_COUNT:
        return
    if store.fit_rows is not None:  # The id may be an input, and only a run has the values to hash rows without it.
        other_columns = tuple(name for name in hasher.input_columns if name != key.columns[0])
        hasher = replace(hasher, input_columns=other_columns)
        incoming = hasher.hash_rows(batch.dataset, model.target)
        stored = hasher.hash_rows(concat_aligned_datasets(store.fit_rows, post_fit_rows), model.target)
    _require_unchanged_ids(key, incoming.content_hashes, is_new, stored.content_hashes)


def _require_distinct_keys(key: RowKey, incoming: RowHashes, file_indices: np.ndarray) -> None:
    """Raise if many rows of one file share a key and differ in their inputs, as the lines of an order do."""
    keys = incoming.key_hashes + file_indices.astype(np.uint64)
    count = len(np.unique(keys + incoming.input_hashes)) - len(np.unique(keys))
    if has_too_many_duplicates(count, len(incoming)):
        raise LatewoodError(
            f"{count:,} of {len(incoming):,} rows share the inferred key {format_quoted_names(key.columns)} with a "
            "row that has other inputs. They may be distinct rows, or versions of one row.",
            f"If they are versions, pass {format_argument('id', list(key.columns))}. Otherwise pass "
            f"{format_argument('id')} with the columns that identify a row, "
            "or train again on a table that includes these rows.",
        )


def _require_unchanged_times(key: RowKey, new_rows: RowHashes, unmatched: RowHashes) -> None:
    """Raise if `new_rows` are stored rows at other times, as after a date was corrected or seconds were dropped."""
    count = np.isin(_hash_without_time(new_rows), _hash_without_time(unmatched)).sum()
    if count:
        raise LatewoodError(
            f'{count:,} rows have the "{key.columns[0]}" and the inputs of a stored row, and another time. '
            f"By the inferred key {format_quoted_names(key.columns)}, they would be stored twice.",
            f"Pass {format_argument('id', key.columns[0])} to correct the stored times. "
            f"If they are new rows, give only those, with {format_argument('mode', 'append')}.",
        )


def _hash_without_time(hashes: RowHashes) -> np.ndarray:
    """Hash each row's id and inputs. The key hash and the input hash each have the time's hash as a term."""
    return hashes.key_hashes + hashes.input_hashes - np.uint64(2) * hash_times(hashes.timestamps)


def _require_unchanged_ids(
    key: RowKey, incoming_contents: np.ndarray, is_new: np.ndarray, stored_contents: np.ndarray
) -> None:
    """Raise if the incoming content hashes include most stored ones, many of them under new ids."""
    is_copy = np.isin(incoming_contents[is_new], stored_contents)
    covers_most_stored_rows = np.isin(stored_contents, incoming_contents).sum() > len(stored_contents) / 2
    if (
        covers_most_stored_rows
        and is_copy.sum() > _MAX_COINCIDENCE_COUNT
        and is_above_chance(is_copy, compute_duplicate_fraction(stored_contents))
    ):
        raise LatewoodError(
            f'{is_copy.sum():,} rows equal a stored row in all but "{key.columns[0]}", as if it was renumbered. '
            f"By the inferred key {format_quoted_names(key.columns)}, they would be stored twice.",
            f"Pass {format_argument('mode', 'replace')} and {format_argument('refit', True)} to replace the "
            "stored rows. "
            f"If they are new rows, give only those, with {format_argument('mode', 'append')}.",
        )
