"""Target leakage checks on lookup tables, for the update of a standalone model.

A lookup is a related table with one row per key and no time. If one of its columns is an aggregate of the target, such
as each customer's mean spend, it leaks the labels. A standalone model lacks its training rows, so the check uses the
labels and join key hashes that the model stores.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset
from latewood.model.fitted_rows import hash_join_keys
from latewood.model.state import FittedModel
from latewood.relational.lookup_leaks import check_view
from latewood.relational.selection import encode_dataset_keys
from latewood.relational.table import RelatedTable, RelatedTables
from latewood.relational.table_views import view_lookup
from latewood.training.incremental.ingest import get_fitted_rows

# Fraction of the updated keys whose values may change unchecked. A recomputed aggregate changes every active key.
_MAX_CHANGED_KEY_FRACTION = 0.2


def check_model_lookups(model: FittedModel, previous_tables: RelatedTables, update_rows: Dataset) -> None:
    """Raise if a lookup of `model` was computed from the target, or was rewritten and cannot be checked.

    Args:
        model: The model, with the update's related rows already added.
        previous_tables: Its related tables before this update.
        update_rows: All labeled rows since its fit.
    """
    fitted_rows = get_fitted_rows(model)
    for previous_lookup, lookup in zip(
        previous_tables.directly_joined_tables, model.related_tables.directly_joined_tables, strict=True
    ):
        if lookup.join.time or not lookup.join.aggregates:
            continue
        key_codes = encode_dataset_keys(lookup, update_rows)
        is_updated = np.isin(lookup.key_codes, key_codes)
        labels = model.target.encode(update_rows.frame).astype(float)
        key_hashes = fitted_rows.lookup_keys.get(lookup.join.name)
        if key_hashes is not None:
            key_codes = np.append(_find_key_codes(lookup, key_hashes), key_codes)
            labels = np.append(fitted_rows.latest_labels.y_true, labels)
        view = view_lookup(lookup, key_codes)
        check_view(view, pl.Series(labels), model.plan)
        # Keys that are new to the lookup may be the only ones that were computed from the target.
        is_new_key = key_codes >= len(previous_lookup.distinct_keys)
        if is_new_key.any():
            new_key_view = replace(view, row_indices=np.where(is_new_key, view.row_indices, -1))
            check_view(new_key_view, pl.Series(labels), model.plan)
        if key_hashes is None or len(key_hashes) < fitted_rows.row_count:
            _require_unchanged_columns(previous_lookup, lookup, lookup.key_codes[is_updated], model)


def _find_key_codes(lookup: RelatedTable, key_hashes: np.ndarray) -> np.ndarray:
    """Return the index among `lookup.distinct_keys` of each of `key_hashes`, or -1."""
    hashes = hash_join_keys(lookup.distinct_keys, np.arange(len(lookup.distinct_keys)))
    code_by_hash = {key_hash: code for code, key_hash in enumerate(hashes.tolist())}
    return np.array([code_by_hash.get(key_hash, -1) for key_hash in key_hashes.tolist()], np.int64)


def _require_unchanged_columns(
    previous_lookup: RelatedTable, lookup: RelatedTable, key_codes: np.ndarray, model: FittedModel
) -> None:
    """Raise if `lookup` differs from `previous_lookup` for many of `key_codes`."""
    key_codes = key_codes[previous_lookup.find_lookup_indices(key_codes) >= 0]
    changed_columns = []
    for column, stored_column in lookup.columns.items():
        name = f"{lookup.join.name}: {column}"
        previous_values = (
            previous_lookup.columns[column].take_rows(previous_lookup.find_lookup_indices(key_codes)).to_series(name)
        )
        values = stored_column.take_rows(lookup.find_lookup_indices(key_codes)).to_series(name)
        is_changed = values.ne_missing(previous_values)
        if name not in model.plan.keep and is_changed.sum() > max(1, _MAX_CHANGED_KEY_FRACTION * len(key_codes)):
            changed_columns.append(name)
    if changed_columns:
        raise LatewoodError(
            f"the newer lookup changes {format_quoted_names(changed_columns)} for many keys of the given rows, "
            "and the model alone stores "
            f'too few of its training rows to check whether it was computed from "{model.plan.target}". [target-leak]',
            "Update the run directory, which has all rows. If the new values were fixed before the given rows, pass "
            f"{format_argument('keep', changed_columns[0] if len(changed_columns) == 1 else changed_columns)}.",
        )
