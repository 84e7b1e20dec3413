"""Computing the stored rows after an update, from the matches between its batch and the `RowStore`.

Each incoming row goes to one part of the store. A new version of a training row belongs to the fit. Other rows become
update rows if they are mature, which means old enough for their label to be final, and pending rows otherwise.

The fourth part, the legacy rows, was learned in updates under model format 2. A run stores its training rows, whereas a
standalone model has only hashes of them. A plan's `known_at` is the column with the time at which each label arrived.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.value_hashing import hash_times
from latewood.model.fitted_rows import BufferedRows
from latewood.model.row_hashes import NO_KEY, RowHashes, RowKey, hash_row_keys, match_hashes
from latewood.model.state import FittedModel
from latewood.targets.classification import ClassificationTarget
from latewood.targets.outliers import describe_target_outliers
from latewood.training.incremental.ingest import (
    UpdateBatch,
    compute_mature_label_mask,
    get_fitted_rows,
    get_label_arrival_times,
    get_row_hasher,
    infer_current_time,
    prepend_rows,
    winsorize_labels,
)
from latewood.training.incremental.key_checks import check_no_default_id
from latewood.training.incremental.row_matching import (
    IncomingRows,
    RowMatcher,
    RowMatchResult,
    StoredRows,
    check_replacement_span,
)
from latewood.training.incremental.row_store import (
    FIT_PART,
    LEGACY_PART,
    PENDING_PART,
    UPDATE_PART,
    RowStore,
    concat_aligned_datasets,
    concat_aligned_frames,
)
from latewood.training.incremental.unused_columns import copy_unused_column_values, fill_omitted_columns

# Fraction of stored rows that must directly follow their predecessor for a batch to count as the table in its order.
_MIN_CONSECUTIVE_FRACTION = 0.9


@dataclass(frozen=True)
class RowChanges:
    """The parts of a `RowStore` after an update, and how they differ from before.

    Attributes:
        fit_rows: The training rows, with any corrections. None for a standalone model.
        legacy_rows: The remaining rows that were learned in updates under format 2.
        update_rows: All other rows to learn since the last fit, including those of previous updates.
        pending_rows: Rows that are not mature yet.
        retracted_keys: Key hashes of the training rows that have been retracted.
        unlabeled_keys: With `absent="zero"`, key hashes of rows without a label, which must not be filled with 0.
        new_rows: Those `update_rows` of which no version was learned before.
        displaced_rows: Removed rows whose key and time no incoming row has.
        added_count: Number of rows that were added and correct no learned row.
        corrected_count: Number of learned rows that were replaced or removed, or changed in an unused column.
        is_fit_changed: Whether any training row was added, replaced or removed.
        is_changed: Whether there is anything to store.
        findings: Diagnostics from reading, matching and checking the batch.
    """

    fit_rows: Dataset | None
    legacy_rows: BufferedRows | None
    update_rows: Dataset
    pending_rows: Dataset
    retracted_keys: np.ndarray
    unlabeled_keys: np.ndarray
    new_rows: Dataset
    displaced_rows: Dataset
    added_count: int
    corrected_count: int
    is_fit_changed: bool
    is_changed: bool
    findings: list[Finding]


def compute_row_changes(model: FittedModel, batch: UpdateBatch, store: RowStore, mode: str | None) -> RowChanges:
    """Match `batch` with `store`, and check the rows that `model` is to learn.

    Args:
        model: The model to update.
        batch: The incoming rows.
        store: The stored rows.
        mode: "append", "replace", or None to infer what rows without a key are.

    Raises:
        LatewoodError: If the rows are ambiguous, or would change training rows that a standalone model lacks.
    """
    fitted_rows = get_fitted_rows(model)
    hasher = get_row_hasher(model)
    incoming = hasher.hash_rows(batch.dataset, model.target)
    stored, part_codes = _hash_stored_rows(model, store)
    if model.plan.id:
        check_no_default_id(model, incoming)
    matches = _match_batch(model, batch, incoming, store, stored, part_codes, mode)

    # Bring the columns that the model does not read up to date.
    batch_indices = _find_batch_duplicates(stored, matches, mode)
    previous_pending_rows = store.pending_rows
    store, unused_change_count = copy_unused_column_values(store, batch.dataset, batch_indices, hasher, model.plan)
    has_unused_changes = bool(unused_change_count) or store.pending_rows is not previous_pending_rows
    added_rows = fill_omitted_columns(
        batch.dataset[matches.added_indices], matches.replaced_indices, store, hasher, model.plan
    )
    if not model.schema.time_spec:
        added_rows = replace(added_rows, times=_assign_positions(model, added_rows, matches.replaced_indices, stored))

    # A row whose label is not final is not added, and replaces nothing.
    is_mature, findings = compute_mature_label_mask(model, added_rows, batch)
    removed_indices = np.setdiff1d(matches.removed_indices, matches.replaced_indices[~is_mature])
    is_retained = ~np.isin(np.arange(len(stored)), removed_indices)
    replaced_parts = np.append(part_codes, -1)[matches.replaced_indices]  # -1 where a row replaces none.
    is_correction = np.isin(replaced_parts, (FIT_PART, LEGACY_PART, UPDATE_PART))
    retracted_keys = np.union1d(fitted_rows.retracted_keys, stored.key_hashes[~is_retained & (part_codes == FIT_PART)])
    retracted_keys = retracted_keys[retracted_keys != NO_KEY]
    added_keys = incoming.key_hashes[matches.added_indices]

    # A new version of a row of the fit belongs to the fit, so that undoing a change restores the model.
    is_in_fit = replaced_parts == FIT_PART
    if store.fit_rows is not None and model.schema.time_spec:
        is_in_fit |= np.isin(added_keys, retracted_keys) & (replaced_parts < 0)
        if mode == "replace" and (part_codes[removed_indices] == FIT_PART).any():
            is_in_fit |= (added_rows.times <= fitted_rows.latest_labels.timestamps[-1]) & (replaced_parts < 0)
    is_in_fit &= is_mature

    fit_rows = store.fit_rows
    is_fit_changed = bool(is_in_fit.any() or not is_retained[part_codes == FIT_PART].all())
    if is_fit_changed:
        fit_rows = _correct_fit_rows(
            store,
            is_retained[part_codes == FIT_PART],
            added_rows[np.flatnonzero(is_in_fit)],
            matches.replaced_indices[is_in_fit],
        )

    # The other rows are learned if they are mature, as are pending rows that have matured since.
    retained_rows = store.update_rows[np.flatnonzero(is_retained[part_codes == UPDATE_PART])]
    corrections = added_rows[np.flatnonzero(is_mature & ~is_in_fit & is_correction)]
    additions = added_rows[np.flatnonzero(is_mature & ~is_in_fit & ~is_correction)]
    additions = concat_aligned_datasets(
        store.pending_rows[np.flatnonzero(is_retained[part_codes == PENDING_PART])], additions
    )
    cutoff = _find_maturity_cutoff(model, retained_rows, corrections, additions)
    new_rows, _ = _split_at_time(additions, cutoff)
    learned_rows, pending_rows = _split_at_time(concat_aligned_datasets(corrections, additions), cutoff)

    is_unfilled = ~batch.labeled_mask & (incoming.key_hashes != NO_KEY) & (model.plan.absent == "zero")
    unlabeled_keys = np.setdiff1d(incoming.key_hashes[is_unfilled], fitted_rows.unlabeled_keys)
    findings = [
        *batch.findings,
        *matches.findings,
        *findings,
        *_describe_label_problems(model, learned_rows, retained_rows),
    ]
    if len(pending_rows):
        message = f"{len(pending_rows):,} rows are too recent to have final labels, and wait until they mature."
        findings.append(Finding("labels-not-in", "note", message))
    return RowChanges(
        fit_rows=fit_rows,
        legacy_rows=store.legacy_rows[is_retained[part_codes == LEGACY_PART]] if store.legacy_rows else None,
        update_rows=concat_aligned_datasets(retained_rows, learned_rows),
        pending_rows=pending_rows,
        retracted_keys=np.setdiff1d(retracted_keys, added_keys[is_in_fit]),
        unlabeled_keys=np.union1d(fitted_rows.unlabeled_keys, unlabeled_keys),
        new_rows=new_rows,
        displaced_rows=_select_stored_rows(store, part_codes, ~is_retained & ~_match_key_and_time(stored, incoming)),
        added_count=len(new_rows) + int((is_in_fit & ~is_correction).sum()),
        corrected_count=int((part_codes[removed_indices] != PENDING_PART).sum()) + unused_change_count,
        is_fit_changed=is_fit_changed,
        is_changed=bool(
            is_mature.any() or len(removed_indices) or len(new_rows) or len(unlabeled_keys) or has_unused_changes
        ),
        findings=findings,
    )


def _hash_stored_rows(model: FittedModel, store: RowStore) -> tuple[RowHashes, np.ndarray]:
    """Return the hashes of all rows of `store`, and the code of the part that each belongs to."""
    hasher = get_row_hasher(model)
    part_hashes = [store.fit_hashes, store.legacy_hashes]
    part_hashes += [hasher.hash_rows(dataset, model.target) for dataset in (store.update_rows, store.pending_rows)]
    part_codes = np.repeat(np.arange(len(part_hashes)), list(map(len, part_hashes)))
    return sum(part_hashes[1:], part_hashes[0]), part_codes


def _find_batch_duplicates(stored: RowHashes, matches: RowMatchResult, mode: str | None) -> np.ndarray:
    """Return, for each stored row, the index of the incoming row that is certainly the same row, or -1."""
    # Rows with no key and equal contents may be distinct rows, unless the batch replaces them anyway.
    has_unique_contents = pl.Series(stored.content_hashes).is_unique().to_numpy()
    is_identified = (stored.key_hashes != NO_KEY) | has_unique_contents | (mode == "replace")
    return np.where(is_identified, match_hashes(np.arange(len(stored)), matches.duplicate_indices), -1)


def has_inserted_rows(model: FittedModel, batch: UpdateBatch, store: RowStore) -> bool:
    """Return whether `batch` has all rows of `store` in about their order, with new rows inserted between them.

    For rows that have only a position, replacing the run by such a batch deletes nothing.

    Args:
        model: The model to update. The result is False unless its rows are ordered by position alone and have no key.
        batch: The incoming rows, which must come from one file.
        store: All rows of the run.
    """
    hasher = get_row_hasher(model)
    if not model.plan.time_order or hasher.row_key.columns:
        return False
    post_fit_rows = concat_aligned_datasets(store.update_rows, store.pending_rows)
    stored = store.fit_hashes + hasher.hash_rows(post_fit_rows, model.target)
    incoming = hasher.hash_rows(batch.dataset, model.target)
    indices = match_hashes(stored.content_hashes, incoming.content_hashes[batch.labeled_mask])
    if (indices < 0).any() or indices.max() < len(stored) or len(set(batch.file_indices)) > 1:
        return False
    return bool(np.mean(np.diff(indices) == 1) >= _MIN_CONSECUTIVE_FRACTION)


def _find_maturity_cutoff(model: FittedModel, *datasets: Dataset) -> float:
    """Return the epoch seconds up to which rows are old enough for their labels to be final."""
    if not model.plan.known_at:
        return np.inf
    return infer_current_time(model, concat_aligned_datasets(*datasets)) - model.plan.gap_days * SECONDS_PER_DAY


def _split_at_time(dataset: Dataset, cutoff: float) -> tuple[Dataset, Dataset]:
    split_index = int(dataset.times.searchsorted(cutoff, "right"))
    return dataset[:split_index], dataset[split_index:]


def _match_key_and_time(stored: RowHashes, incoming: RowHashes) -> np.ndarray:
    """Return a mask of the stored rows that have the key and the time of an incoming row."""
    is_matched = np.isin(
        stored.key_hashes + hash_times(stored.timestamps), incoming.key_hashes + hash_times(incoming.timestamps)
    )
    return is_matched & (stored.key_hashes != NO_KEY)


def _select_stored_rows(store: RowStore, part_codes: np.ndarray, is_selected: np.ndarray) -> Dataset:
    return concat_aligned_datasets(
        *(dataset[np.flatnonzero(is_selected[part_codes == part])] for part, dataset in store.get_datasets().items())
    )


def _match_batch(
    model: FittedModel,
    batch: UpdateBatch,
    incoming: RowHashes,
    store: RowStore,
    stored: RowHashes,
    part_codes: np.ndarray,
    mode: str | None,
) -> RowMatchResult:
    """Run `RowMatcher`, with the label arrival times of a plan that has `known_at`."""
    lacks_arrival_time = np.ones(len(stored), bool)
    is_newly_labeled = np.zeros(len(incoming), bool)
    if model.plan.known_at:
        for part, dataset in store.get_datasets().items():
            lacks_arrival_time[part_codes == part] = np.isnan(get_label_arrival_times(model, dataset))
        current_time = infer_current_time(model, concat_aligned_datasets(store.update_rows, store.pending_rows))
        is_newly_labeled = get_label_arrival_times(model, batch.dataset) >= current_time
        is_newly_labeled &= ~np.isin(
            incoming.input_hashes, stored.input_hashes[lacks_arrival_time & (part_codes != PENDING_PART)]
        )
    stored_rows = StoredRows(
        hashes=stored,
        provisional_mask=lacks_arrival_time & (part_codes == PENDING_PART) & bool(model.plan.known_at),
        unknown_key_mask=(part_codes <= LEGACY_PART) & (not store.has_fit_keys),
        is_complete=store.is_complete,
    )
    matcher = RowMatcher(mode, bool(model.plan.id), bool(model.schema.time_spec), model.plan.time_order)
    incoming_rows = IncomingRows(batch, incoming, is_newly_labeled)
    return matcher.match_rows(incoming_rows, stored_rows)


def add_replacement_zeros(model: FittedModel, batch: UpdateBatch, store: RowStore) -> UpdateBatch:
    """Return `batch` with a target of 0 for each row of `store` in its time span whose key it lacks.

    Args:
        model: A model whose plan has `absent="zero"`, so that a period with no row means a target of 0.
        batch: The incoming rows of an update in "replace" mode.
        store: The stored rows.
    """
    key = get_row_hasher(model).row_key
    stored = concat_aligned_datasets(*store.get_datasets().values())
    times = batch.dataset.times[~np.isnan(batch.dataset.times)]
    is_in_span = (stored.times >= times.min(initial=np.inf)) & (stored.times <= times.max(initial=-np.inf))
    is_in_batch = np.isin(hash_row_keys(stored, key), hash_row_keys(batch.dataset, key))
    absent_rows = stored[np.flatnonzero(is_in_span & ~is_in_batch)]
    targets = absent_rows.frame[model.plan.target]
    check_replacement_span(times, absent_rows.times[targets.to_numpy() != 0])
    frame = absent_rows.frame.with_columns(targets * 0).select(
        pl.selectors.by_name(batch.dataset.frame.columns, require_all=False)
    )
    return prepend_rows(batch, replace(absent_rows, frame=frame))


def _assign_positions(
    model: FittedModel, added_rows: Dataset, replaced_indices: np.ndarray, stored: RowHashes
) -> np.ndarray:
    """Return synthetic `times` that order rows which have no time column. A corrected row keeps its position."""
    last_fit_time = get_fitted_rows(model).latest_labels.timestamps[-1]
    key = get_row_hasher(model).row_key
    if model.plan.group and key.columns:
        key = RowKey("declared", (model.plan.group,), (model.plan.group,))
    keys = hash_row_keys(added_rows, key)
    # Unordered rows are shuffled by their key, so that batching does not matter.
    is_shuffled = (keys != NO_KEY) & (not model.plan.time_order)
    is_appended = (replaced_indices < 0) & ~is_shuffled
    appended_times = stored.timestamps.max(initial=last_fit_time) + SECONDS_PER_DAY * is_appended.cumsum()
    new_times = np.where(is_shuffled, last_fit_time + 1 + keys / 2**64, appended_times)
    return np.where(replaced_indices >= 0, np.append(stored.timestamps, 0)[replaced_indices], new_times)


def _correct_fit_rows(
    store: RowStore, is_retained: np.ndarray, added_rows: Dataset, replaced_indices: np.ndarray
) -> Dataset:
    """Return the retained training rows plus `added_rows`. Within a time, a corrected row keeps its position."""
    if store.fit_rows is None:
        raise LatewoodError(
            f"these rows would change {(~is_retained).sum():,} that the model was fitted on, "
            "and it does not hold those.",
            "Leave them out, or update its run directory, which does.",
        )
    retained_indices = np.flatnonzero(is_retained)
    frame = concat_aligned_frames(store.fit_rows.frame[retained_indices], added_rows.frame)
    times = np.append(store.fit_rows.times[retained_indices], added_rows.times)
    added_positions = np.where(replaced_indices >= 0, replaced_indices, len(is_retained))
    order = np.lexsort((np.append(retained_indices, added_positions), times))
    return replace(store.fit_rows, frame=frame, times=times)[order]


def _describe_label_problems(model: FittedModel, rows: Dataset, other_rows: Dataset) -> list[Finding]:
    """Describe the unknown classes or the outliers of `rows`, which are learned together with `other_rows`."""
    if not len(rows):
        return []
    labels = model.target.encode(rows.frame)
    if isinstance(model.target, ClassificationTarget):
        count = int(model.target.compute_unknown_mask(labels).sum())
        message = (
            f"{count:,} rows have a class that the model lacks. Only {format_argument('refit', True)} can learn it."
        )
        return [Finding("missing-class", "warning", message, (model.plan.target,))] if count else []
    times = np.append(rows.times, other_rows.times)
    combined_rows = replace(rows, frame=concat_aligned_frames(rows.frame, other_rows.frame), times=times)
    _, combined_labels = winsorize_labels(model, combined_rows)
    winsorized = combined_labels[: len(rows)]
    if np.array_equal(winsorized, labels):
        return []
    winsorized_rows = replace(rows, frame=rows.frame.with_columns(pl.Series(model.plan.target, winsorized)))
    return describe_target_outliers(rows, winsorized_rows, model.plan)
