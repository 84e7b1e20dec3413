"""The stored rows that an update's batch is matched against.

A run directory holds all its rows. A standalone model holds only hashes of its latest training rows, plus the rows of
its updates. Both are loaded into a `RowStore`. "Legacy" rows and hashes are those of model files in format 2, which
hashed rows differently and did not keep the raw values of updates.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset, sort_by_time
from latewood.data.row_ids import has_rounded_ids, split_key_columns
from latewood.data.value_hashing import hash_times, mix_bits
from latewood.model.fitted_rows import BufferedRows, HashedLabels, PackedRows
from latewood.model.row_hashes import NO_KEY, RowHashes, hash_row_keys, match_hashes
from latewood.model.state import FittedModel
from latewood.relational.joined_dataset import join_related_tables
from latewood.training.incremental.ingest import UpdateBatch, get_fitted_rows, get_row_hasher

# Codes for the parts of a `RowStore`, in the order in which their rows are indexed.
FIT_PART, LEGACY_PART, UPDATE_PART, PENDING_PART = range(4)


@dataclass(frozen=True)
class RowStore:
    """Stored rows, without joined columns, in four parts. They are indexed in order: fit, legacy, update, pending.

    Attributes:
        fit_rows: The rows of the last fit. None for a standalone model.
        fit_hashes: Hashes of the rows of the last fit.
        legacy_rows: Rows that a standalone model learned in updates under format 2.
        legacy_hashes: Hashes of `legacy_rows`.
        update_rows: Other rows that were learned since the last fit.
        pending_rows: Rows that are not learned yet, because their labels may not be final.
        has_fit_keys: Whether `fit_hashes` and `legacy_hashes` were computed with the current row key.
        is_complete: Whether `fit_hashes` cover every training row that a batch may match.
    """

    fit_rows: Dataset | None
    fit_hashes: RowHashes
    legacy_rows: BufferedRows | None
    legacy_hashes: RowHashes
    update_rows: Dataset
    pending_rows: Dataset
    has_fit_keys: bool = True
    is_complete: bool = True

    def get_datasets(self) -> dict[int, Dataset]:
        """Return the parts that have raw values, by their part code."""
        parts = {FIT_PART: self.fit_rows, UPDATE_PART: self.update_rows, PENDING_PART: self.pending_rows}
        return {part: dataset for part, dataset in parts.items() if dataset is not None}


def concat_aligned_frames(*frames: pl.DataFrame) -> pl.DataFrame:
    """Concatenate `frames` by column name, keeping integer columns exact where the other frames' values allow it."""
    nonempty_frames = [frame for frame in frames if len(frame)] or frames[:1]
    if len(nonempty_frames) == 1:
        return nonempty_frames[0]
    integer_names = {column.name for frame in nonempty_frames for column in frame if column.dtype.is_integer()}

    def align_type(column: pl.Series) -> pl.Series:
        if not column.count() and any(column.name in frame and frame[column.name].count() for frame in nonempty_frames):
            return pl.Series(column.name, [None] * len(column))
        if column.dtype == pl.String and nonempty_frames[0].schema.get(column.name) == pl.Int64:
            integers = column.cast(pl.Int64, strict=False)
            return integers if integers.count() == column.count() else column
        is_integer_valued = column.name in integer_names and column.dtype.is_float() and (column % 1 == 0).all()
        return column.cast(pl.Int64) if is_integer_valued and not has_rounded_ids(column) else column

    return pl.concat([pl.DataFrame(list(map(align_type, frame))) for frame in nonempty_frames], how="diagonal_relaxed")


def concat_aligned_datasets(*parts: Dataset) -> Dataset:
    """Concatenate `parts` with `concat_aligned_frames`, and sort the result by time."""
    frame = concat_aligned_frames(*(part.frame for part in parts))
    times = np.concatenate([part.times for part in parts])
    return sort_by_time(replace(parts[0], frame=frame, times=times, label_arrival_times=None))


def split_run_rows(model: FittedModel, dataset: Dataset) -> RowStore:
    """Divide a run's `dataset` into the rows of the fit, of updates, and those that `model` has not learned."""
    pending_rows = dataset.immature_rows
    dataset = replace(dataset.drop_joined_columns(), label_arrival_times=None, immature_rows=None)
    fitted_rows = get_fitted_rows(model)
    hasher = get_row_hasher(model)
    is_after_fit = dataset.times > fitted_rows.latest_labels.timestamps[-1]
    is_update = is_after_fit & (not dataset.schema.time_spec)
    if model.update_buffer and dataset.schema.time_spec:
        if buffered_rows := _unpack_rows(model.update_buffer.packed_rows, dataset):
            buffered = hasher.hash_rows(buffered_rows, model.target)
            stored = hasher.hash_rows(dataset, model.target)
            # A key that was declared since may be missing from the buffer.
            has_key = buffered.key_hashes != NO_KEY
            _flag_matches(
                is_update,
                (buffered.key_hashes + buffered.content_hashes)[has_key],
                stored.key_hashes + stored.content_hashes,
            )
            _flag_matches(is_update, buffered.content_hashes[~has_key], stored.content_hashes)
        if legacy_rows := model.update_buffer.get_legacy_rows():
            stored_labels = fitted_rows.legacy_hasher.hash_rows(dataset, model.target)
            _flag_matches(is_update, legacy_rows.hash_with_labels(), stored_labels.hash_with_labels())
    fit_rows = dataset[np.flatnonzero(~is_after_fit & ~is_update)]
    fit_hashes = hasher.hash_rows(fit_rows, model.target)
    pending_rows = pending_rows or _unpack_rows(fitted_rows.immature_rows, dataset)
    pending_rows = concat_aligned_datasets(dataset[np.flatnonzero(is_after_fit & ~is_update)], pending_rows)
    update_rows = dataset[np.flatnonzero(is_update)]
    return RowStore(fit_rows, fit_hashes, None, fit_hashes[:0], update_rows, pending_rows)


def _flag_matches(is_flagged: np.ndarray, query_hashes: np.ndarray, stored_hashes: np.ndarray) -> None:
    """Flag, in place, one unflagged stored row for each of `query_hashes` that has a match.

    The search runs backward, because an update's row is stored after any equal row of the fit.
    """
    candidate_indices = np.flatnonzero(~is_flagged)[::-1]
    match_indices = match_hashes(query_hashes, stored_hashes[candidate_indices])
    is_flagged[candidate_indices[match_indices[match_indices >= 0]]] = True


def _unpack_rows(packed: PackedRows | None, template: Dataset) -> Dataset:
    return packed.to_dataset(template.schema, template.is_temporal) if packed else template[:0]


def load_model_rows(model: FittedModel, batch: UpdateBatch) -> RowStore:
    """Return the rows that a standalone `model` holds. Legacy hashes are translated through the rows of `batch`."""
    fitted_rows = get_fitted_rows(model)
    assert fitted_rows.hasher
    key = get_row_hasher(model).row_key
    key_columns, has_time = split_key_columns(batch.dataset, key.columns)
    legacy_rows = model.update_buffer.get_legacy_rows() if model.update_buffer else None
    if fitted_rows.hashes is None:
        has_fit_keys = has_time and set(key_columns) == set(fitted_rows.legacy_hasher.columns)
        fit_hashes = _translate_legacy_hashes(model, fitted_rows.latest_labels, batch, has_fit_keys)
    else:
        fit_columns, fit_has_time = split_key_columns(batch.dataset, fitted_rows.hasher.row_key.columns)
        has_fit_keys = bool(fitted_rows.hasher.row_key.columns) and set(key_columns) == set(fit_columns)
        key_hashes = fitted_rows.hashes.key_hashes
        is_key_valid = (key_hashes != NO_KEY) & has_fit_keys
        if has_time != fit_has_time:  # A key's hash is the sum of its parts' hashes.
            time_hashes = hash_times(fitted_rows.hashes.timestamps)
            key_hashes = key_hashes + time_hashes if has_time else key_hashes - time_hashes
        fit_hashes = msgspec.structs.replace(fitted_rows.hashes, key_hashes=key_hashes * is_key_valid)
    legacy_hashes = _translate_legacy_hashes(model, legacy_rows, batch, has_fit_keys) if legacy_rows else fit_hashes[:0]
    return RowStore(
        fit_rows=None,
        fit_hashes=fit_hashes,
        legacy_rows=legacy_rows,
        legacy_hashes=legacy_hashes,
        update_rows=_unpack_rows(model.update_buffer.packed_rows if model.update_buffer else None, batch.dataset),
        pending_rows=_unpack_rows(fitted_rows.immature_rows, batch.dataset),
        has_fit_keys=has_fit_keys,
        is_complete=fitted_rows.is_fully_hashed,
    )


def _translate_legacy_hashes(model: FittedModel, stored: HashedLabels, batch: UpdateBatch, is_keyed: bool) -> RowHashes:
    """Return hashes for `stored`: those of a row of `batch` with an equal legacy hash, or else the legacy ones."""
    incoming = get_row_hasher(model).hash_rows(batch.dataset, model.target)
    incoming_legacy = get_fitted_rows(model).legacy_hasher.hash_rows(batch.dataset, model.target)
    id_match_indices = _find_last_equal(stored.row_hashes, incoming_legacy.row_hashes)
    label_match_indices = _find_last_equal(stored.hash_with_labels(), incoming_legacy.hash_with_labels())
    if isinstance(stored, BufferedRows) and is_keyed and (label_match_indices >= 0).any():
        # The legacy hashes of keyed rows omit the inputs and the weight, so those are compared directly.
        rows = join_related_tables(batch.dataset, model.related_tables)[label_match_indices.clip(0)]
        matrix = model.pipeline.preprocessor.transform(rows.frame, rows.times, rows.local_times).feature_matrix
        weights = model.target.build_scoring_params(rows.frame).sample_weight
        is_equal = np.isclose(matrix, stored.preprocessed_matrix, rtol=1e-11, atol=0, equal_nan=True).all(axis=1)
        is_equal &= np.isclose(1.0 if weights is None else weights, stored.sample_weight, rtol=1e-11, atol=0)
        label_match_indices[~is_equal] = -1

    def translate_hashes(hashes: np.ndarray, indices: np.ndarray, defaults: np.ndarray) -> np.ndarray:
        return np.where(indices >= 0, np.append(hashes, np.uint64(0))[indices], defaults)

    return RowHashes(
        timestamps=stored.timestamps,
        key_hashes=translate_hashes(incoming.key_hashes, id_match_indices, stored.row_hashes) * is_keyed,
        input_hashes=translate_hashes(incoming.input_hashes, id_match_indices, stored.row_hashes),
        content_hashes=translate_hashes(
            incoming.content_hashes, label_match_indices, mix_bits(stored.hash_with_labels())
        ),
    )


def _find_last_equal(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the last index in `candidates` of each of `hashes`, or -1."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    reversed_indices = match_hashes(distinct, candidates[::-1])[inverse]
    return np.where(reversed_indices >= 0, len(candidates) - 1 - reversed_indices, -1)


def check_no_unhashed_keys(model: FittedModel, batch: UpdateBatch, store: RowStore, mode: str | None) -> None:
    """Raise if `batch` may correct early training rows, whose contents a standalone `model` has no hashes of.

    Args:
        model: A standalone model.
        batch: The incoming rows.
        store: The result of `load_model_rows`.
        mode: "append", "replace" or None. If the model stores only its latest keys, a new key is accepted only under
            "append".
    """
    fitted_rows = get_fitted_rows(model)
    keys = hash_row_keys(batch.dataset, get_row_hasher(model).row_key)
    count = (np.isin(keys, fitted_rows.older_row_keys) & (keys != NO_KEY)).sum()
    if count:
        raise LatewoodError(
            f"{count:,} rows have the id of an early row that the model was fitted on, and it does not hold those.",
            "Leave them out, or update its run directory, which does.",
        )
    if not fitted_rows.lacks_earlier_keys or mode == "append":
        return
    key = get_row_hasher(model).row_key
    stored_keys = [
        store.fit_hashes.key_hashes,
        hash_row_keys(store.update_rows, key),
        hash_row_keys(store.pending_rows, key),
    ]
    count = (~np.isin(keys, np.concatenate(stored_keys)) & (keys != NO_KEY)).sum()
    if count:
        raise LatewoodError(
            f"the model was fitted on too many rows to hold all their ids, so it cannot tell whether {count:,} rows "
            "are new or correct the time of earlier rows.",
            f"Update its run directory. If all are new, pass {format_argument('mode', 'append')}.",
        )


def drop_unhashed_period(model: FittedModel, batch: UpdateBatch, store: RowStore, mode: str | None) -> UpdateBatch:
    """Return `batch` without the rows dated up to the first one that a standalone `model` has a hash of.

    Args:
        model: A standalone model.
        batch: The incoming rows.
        store: The result of `load_model_rows`. If it covers all training rows, nothing is dropped.
        mode: "append", "replace" or None. Under "append", nothing is dropped.

    Raises:
        LatewoodError: If their number differs from that of the training rows of that period, so that they may be new,
            or if `mode` is "replace".
    """
    if store.is_complete or not model.schema.time_spec or mode == "append":
        return batch
    first_time = store.fit_hashes.timestamps[0]
    is_early = batch.dataset.times <= first_time
    if not is_early.any():
        return batch
    fit_row_count = max(get_fitted_rows(model).row_count, model.profile.row_count)
    early_count = int((is_early & batch.labeled_mask).sum())
    description = f"{is_early.sum():,} rows are dated up to {batch.dataset.format_time(first_time)}"
    expected_count = fit_row_count - (store.fit_hashes.timestamps > first_time).sum()
    if early_count != expected_count or mode == "replace":
        raise LatewoodError(
            f"{description}, and a model without its run cannot tell whether it has learned rows that early.",
            f"Leave them out, or update the run directory. If all are new, pass {format_argument('mode', 'append')}.",
        )
    message = f"{description}, as in the fit, and are skipped unread. To correct any, update the run directory."
    findings = [*batch.findings, Finding("rows-left-out", "warning", message)]
    return replace(batch, findings=findings)[np.flatnonzero(~is_early)]
