"""Checks that a declared row key, or a panel's key, identifies the rows of an update.

An update keeps only the last row of each key, so a key that distinct rows share would lose data. A panel is a table
with one row per series and period, and its key is the entity columns and the time.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset
from latewood.data.row_ids import check_id_uniqueness, normalize_case_and_spaces
from latewood.data.value_hashing import count_previous_duplicates
from latewood.model.row_hashes import NO_KEY, RowHashes, RowKey, hash_row_keys
from latewood.model.state import FittedModel
from latewood.training.incremental.ingest import UpdateBatch, get_row_hasher
from latewood.training.incremental.row_store import RowStore, concat_aligned_datasets

_MAX_VERSION_COUNT = 10  # Distinct rows with one id that are always accepted as versions of one row.
_MIN_DIFFERING_TEXT_COLUMN_COUNT = 3  # A correction may well change one or two attributes of a row.


def check_declared_key(model: FittedModel, batch: UpdateBatch, store: RowStore) -> None:
    """Raise `LatewoodError` if the newly declared `model.plan.id` has too many duplicates to identify rows.

    Args:
        model: The model, with the new id columns in its plan.
        batch: The incoming rows. They are checked only for a standalone model, which lacks its training rows.
        store: The stored rows. They are checked if they are a run's, and so include the training rows.
    """
    key = get_row_hasher(model).row_key
    dataset = batch.dataset if store.fit_rows is None else concat_aligned_datasets(store.fit_rows, store.update_rows)
    check_id_uniqueness(key.columns, _count_duplicate_keys(dataset, key), len(dataset))


def check_no_default_id(model: FittedModel, incoming: RowHashes) -> None:
    """Raise if most `incoming` rows differ but have one value of `model.plan.id`, such as an export's default."""
    is_counted = (incoming.key_hashes != NO_KEY) & (
        count_previous_duplicates(incoming.key_hashes + incoming.content_hashes) == 0
    )
    max_version_count = np.unique(incoming.key_hashes[is_counted], return_counts=True)[1].max(initial=0)
    if max_version_count > max(_MAX_VERSION_COUNT, len(incoming) / 2):
        raise LatewoodError(
            f"{max_version_count:,} of {len(incoming):,} rows differ but have the same "
            f"{format_quoted_names(model.plan.id)}, so only the last would be kept.",
            "Give each row its id, or a null if it has none. If they are versions of one row, give only the last.",
        )


def check_panel_key(model: FittedModel, batch: UpdateBatch, store: RowStore) -> None:
    """Raise if rows that share a panel's key appear to be distinct rows, and not versions of one.

    They do if they differ in a column that was constant in training, and so is not an entity column, or in most of
    their text inputs.

    Args:
        model: The model to update. Other kinds of row key than a panel's are not checked.
        batch: The incoming rows, of which only the labeled ones are checked.
        store: The stored rows, of which those at the same times are checked with them.
    """
    hasher = get_row_hasher(model)
    key = hasher.row_key
    if key.origin != "panel":
        return
    labeled_rows = batch.dataset[np.flatnonzero(batch.labeled_mask)]
    stored_parts = [
        part[np.flatnonzero(np.isin(part.times, labeled_rows.times))] for part in store.get_datasets().values()
    ]
    dataset = concat_aligned_datasets(labeled_rows, *stored_parts)
    duplicate_count = _count_duplicate_keys(dataset, key)
    if not duplicate_count:
        return
    for name in hasher.input_columns:
        column = dataset.frame[name]
        if model.pipeline.preprocessor.get_column_encoder(name) or column.dtype.is_float() or column.null_count():
            continue
        extended_key = replace(key, columns=(name, *key.columns), entity_columns=(name, *key.entity_columns))
        if _count_duplicate_keys(dataset, extended_key) < duplicate_count:
            raise LatewoodError(
                f'rows that share {format_quoted_names(key.columns)} differ in "{name}", which was constant in '
                "training. They may be other series, or versions of one row.",
                f"Train again with {format_argument('entity', [name, *key.entity_columns])}. "
                f"If they are versions, pass {format_argument('id', list(key.columns))}.",
            )
    _require_similar_versions(dataset, key, hasher.input_columns)


def _require_similar_versions(dataset: Dataset, key: RowKey, input_columns: tuple[str, ...]) -> None:
    """Raise if rows with one key differ in most text inputs, as events do that only resembled a panel in training."""
    text_columns = [
        name for name in input_columns if name not in key.columns and dataset.frame[name].dtype == pl.String
    ]
    if len(text_columns) < _MIN_DIFFERING_TEXT_COLUMN_COUNT:
        return
    key_hashes = hash_row_keys(dataset, key)
    text_frame = pl.DataFrame([normalize_case_and_spaces(dataset.frame[name]) for name in text_columns])
    distinct_counts = text_frame.select(pl.all().drop_nulls().n_unique().over(pl.Series(key_hashes))).to_numpy()
    differing_counts = (distinct_counts > 1).sum(axis=1) * (key_hashes != NO_KEY)
    row_index = differing_counts.argmax()
    if differing_counts[row_index] < max(_MIN_DIFFERING_TEXT_COLUMN_COUNT, len(text_columns) // 2 + 1):
        return
    names = [name for name, count in zip(text_columns, distinct_counts[row_index], strict=True) if count > 1]
    raise LatewoodError(
        f"rows that share the inferred key {format_quoted_names(key.columns)} differ in {format_quoted_names(names)}. "
        "They may be distinct rows, or versions of one row.",
        f"Pass {format_argument('id')} with the columns that identify a row. "
        f"If they are versions, pass {format_argument('id', list(key.columns))}.",
    )


def _count_duplicate_keys(dataset: Dataset, key: RowKey) -> int:
    keys = hash_row_keys(dataset, key)
    keys = keys[keys != NO_KEY]
    return len(keys) - len(np.unique(keys))
