"""Keeping a run's unused columns current during an update.

A run stores every source column, including those that its model does not read. They play no part in matching rows,
but a later search may use them, so corrections to them are stored and a batch that omits them does not erase them.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.data.dataset import Dataset
from latewood.model.row_hashes import NO_KEY, RowHasher, hash_row_keys
from latewood.training.incremental.row_store import RowStore, concat_aligned_frames


def copy_unused_column_values(
    store: RowStore, batch: Dataset, batch_indices: np.ndarray, hasher: RowHasher, plan: Plan
) -> tuple[RowStore, int]:
    """Copy the unused columns of `batch` into the stored rows that it otherwise duplicates.

    Args:
        store: The stored rows. Those of a standalone model have no unused columns.
        batch: The incoming rows.
        batch_indices: For each stored row, the index of its duplicate in `batch`, or -1.
        hasher: Hashes values for comparison.
        plan: The model's configuration.

    Returns:
        The updated store, and the number of learned (not pending) rows that changed.
    """
    column_names = hasher.list_unused_columns(batch, plan)
    if store.fit_rows is None or not column_names:
        return store, 0
    batch_values = pl.DataFrame([batch.frame[name] for name in column_names])
    fit_indices, update_indices, pending_indices = np.split(
        batch_indices, np.cumsum([len(store.fit_rows), len(store.update_rows)])
    )
    fit_rows, fit_count = _copy_changed_values(store.fit_rows, batch_values, fit_indices, hasher)
    update_rows, update_count = _copy_changed_values(store.update_rows, batch_values, update_indices, hasher)
    pending_rows, _ = _copy_changed_values(store.pending_rows, batch_values, pending_indices, hasher)
    store = replace(store, fit_rows=fit_rows, update_rows=update_rows, pending_rows=pending_rows)
    return store, fit_count + update_count


def _copy_changed_values(
    stored: Dataset, batch_values: pl.DataFrame, batch_indices: np.ndarray, hasher: RowHasher
) -> tuple[Dataset, int]:
    """Return `stored` with the values of `batch_values` where they differ, and the number of rows changed."""
    stored_values = pl.DataFrame(
        [stored.frame.get_column(name, default=_build_null_column(name, len(stored))) for name in batch_values.columns]
    )
    matched_indices = np.flatnonzero(batch_indices >= 0)
    stored_hashes = hasher.hash_frame(stored_values[matched_indices])
    batch_hashes = hasher.hash_frame(batch_values[batch_indices[matched_indices]])
    changed_indices = matched_indices[stored_hashes != batch_hashes]
    if not len(changed_indices):
        return stored, 0
    source_indices = np.arange(len(stored))
    source_indices[changed_indices] = len(stored) + np.arange(len(changed_indices))
    merged = concat_aligned_frames(stored_values, batch_values[batch_indices[changed_indices]])[source_indices]
    return replace(stored, frame=stored.frame.with_columns(merged.get_columns())), len(changed_indices)


def _build_null_column(name: str, row_count: int) -> pl.Series:
    return pl.Series(name).extend_constant(None, row_count)


def fill_omitted_columns(
    added_rows: Dataset, replaced_indices: np.ndarray, store: RowStore, hasher: RowHasher, plan: Plan
) -> Dataset:
    """Return `added_rows` with the unused columns that they lack, taken from the rows that they replace by key.

    Args:
        added_rows: The incoming rows to be stored.
        replaced_indices: For each of them, the index of the stored row that it replaces, or -1.
        store: The stored rows.
        hasher: Supplies the row key.
        plan: The model's configuration.
    """
    if store.fit_rows is None or not (replaced_indices >= 0).any():
        return added_rows
    column_names = [
        name for name in hasher.list_unused_columns(store.fit_rows, plan) if name not in added_rows.frame.columns
    ]
    if not column_names:
        return added_rows
    stored = concat_aligned_frames(store.fit_rows.frame, store.update_rows.frame, store.pending_rows.frame)
    has_no_source = (replaced_indices < 0) | (hash_row_keys(added_rows, hasher.row_key) == NO_KEY)
    indices = pl.Series(replaced_indices).set(pl.Series(has_no_source), None)
    return replace(
        added_rows, frame=added_rows.frame.with_columns(stored[name].gather(indices) for name in column_names)
    )
