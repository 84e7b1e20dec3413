"""Matching an update's incoming rows with the stored rows, by their hashes.

An incoming row duplicates a stored row (and is skipped), replaces one, or is new. An unlabeled row retracts the stored
row with its key. Rows with a key are upserted, and the last version wins. Rows without one are matched by content, and
an ambiguous overlap is an error unless a mode resolves it. docs/updating.md states the rules in full.

Matches are arrays of stored row indices, with -1 for no match. `NO_KEY` is 0, so multiplying key hashes by a mask
clears the keys outside it. A row's input hash covers its time and inputs, and its content hash also covers its label.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.findings import Finding
from latewood.data.file_overlap import find_file_overlap
from latewood.data.value_hashing import count_previous_duplicates
from latewood.model.row_hashes import (
    MAX_DUPLICATE_FRACTION,
    NO_KEY,
    RowHashes,
    compute_duplicate_fraction,
    match_hashes,
)
from latewood.training.incremental.appended_rows import describe_possible_corrections
from latewood.training.incremental.ingest import UpdateBatch
from latewood.training.incremental.row_overlap import build_overlap_error, compute_unmatched_mask, match_untimed_rows

UPDATE_MODES = ("append", "replace")

_MAX_OUTLIER_TIME_COUNT = 3  # Rows at each end of a batch whose time may be mistyped.
# Stored rows that such rows may delete. It scales with the deletion rate elsewhere in the span.
_MAX_GAP_ROW_COUNT = 10


@dataclass(frozen=True)
class IncomingRows:
    """The incoming side of a match.

    Attributes:
        batch: The rows.
        hashes: Their hashes.
        newly_labeled_mask: Rows whose label arrived, by `known_at`, no earlier than every stored label.
    """

    batch: UpdateBatch
    hashes: RowHashes
    newly_labeled_mask: np.ndarray


@dataclass(frozen=True)
class StoredRows:
    """The stored side of a match.

    Attributes:
        hashes: Hashes of the stored rows.
        provisional_mask: Pending rows whose label has not arrived yet.
        unknown_key_mask: Rows that exist only as hashes, which were computed with another row key.
        is_complete: Whether these are all the stored rows.
    """

    hashes: RowHashes
    provisional_mask: np.ndarray
    unknown_key_mask: np.ndarray
    is_complete: bool


class RowMatchResult(NamedTuple):
    """The changes that incoming rows make to the stored rows.

    Attributes:
        added_indices: Ascending indices of the incoming rows to store.
        replaced_indices: For each added row, the index of the stored row that it replaces, or -1.
        removed_indices: Indices of the stored rows to remove, including the replaced ones.
        duplicate_indices: For each incoming row, the index of the stored row that it duplicates, or -1.
        findings: A warning if incoming rows supersede each other.
    """

    added_indices: np.ndarray
    replaced_indices: np.ndarray
    removed_indices: np.ndarray
    duplicate_indices: np.ndarray
    findings: list[Finding]


@dataclass(frozen=True)
class RowMatcher:
    """Matches incoming rows with stored rows.

    Attributes:
        mode: "append" adds every row without a key, "replace" replaces the batch's time span, and None infers.
        is_key_declared: Whether the user named the key. An inferred key is ignored where it is not unique.
        has_time_column: Whether rows have a timestamp.
        is_ordered: Whether, without a timestamp, the order of the rows is chronological.
    """

    mode: str | None
    is_key_declared: bool
    has_time_column: bool
    is_ordered: bool

    def match_rows(self, incoming: IncomingRows, stored: StoredRows) -> RowMatchResult:
        """Return the changes that `incoming` makes to `stored`.

        Raises:
            LatewoodError: If rows may be either new or corrections, or if they contradict the mode.
        """
        incoming_hashes = incoming.hashes
        stored_hashes = stored.hashes
        incoming_keys, stored_keys = self._drop_ambiguous_keys(
            incoming_hashes.key_hashes * ~incoming.batch.unreadable_label_mask, stored_hashes.key_hashes
        )
        has_key = incoming_keys != NO_KEY
        is_last_version = has_key & (count_previous_duplicates(incoming_keys[::-1])[::-1] == 0)
        version_hashes = incoming_keys + incoming_hashes.content_hashes
        findings = []
        superseded_count = (has_key & ~np.isin(version_hashes, version_hashes[is_last_version])).sum()
        if superseded_count:
            message = f"{superseded_count:,} given rows are superseded by a later one with the same key."
            findings.append(Finding("rows-left-out", "warning", message))

        # For each incoming row, the stored row that it duplicates, and the one that it otherwise replaces.
        duplicate_indices = np.full(len(incoming_hashes), -1)
        replaced_indices = np.full(len(incoming_hashes), -1)
        keyed_indices = np.flatnonzero(is_last_version & incoming.batch.labeled_mask)
        keyless_indices = np.flatnonzero(~has_key & incoming.batch.labeled_mask)
        duplicate_indices[keyed_indices] = match_hashes(
            version_hashes[keyed_indices], stored_keys + stored_hashes.content_hashes
        )
        replaced_indices[keyed_indices] = match_hashes(incoming_keys[keyed_indices], stored_keys)
        is_matched_by_key = np.isin(stored_keys, incoming_keys[has_key])
        if self.mode != "append":
            unmatched_indices = keyed_indices[replaced_indices[keyed_indices] < 0]
            duplicate_indices[unmatched_indices], replaced_indices[unmatched_indices] = self._match_new_keys(
                incoming_hashes[unmatched_indices], stored, stored_keys == NO_KEY
            )
            keyless_indices = self._drop_cross_file_duplicates(incoming, keyless_indices, stored_hashes)
            is_candidate = ~is_matched_by_key & compute_unmatched_mask(
                len(stored_hashes), np.maximum(duplicate_indices, replaced_indices)
            )
            duplicate_indices[keyless_indices], replaced_indices[keyless_indices] = self._match_keyless_rows(
                incoming, keyless_indices, stored, is_candidate
            )

        added_indices = np.union1d(keyed_indices, keyless_indices)
        added_indices = added_indices[duplicate_indices[added_indices] < 0]
        lacks_duplicate = compute_unmatched_mask(len(stored_hashes), duplicate_indices)
        is_replaced = ~compute_unmatched_mask(len(stored_hashes), replaced_indices[added_indices])
        is_removed = lacks_duplicate & (is_matched_by_key | is_replaced)
        if self.mode == "replace":
            is_removed |= self._find_deleted_rows(incoming, stored_hashes, lacks_duplicate & ~is_removed)
        elif self.mode == "append":
            _require_no_removal(is_removed)
        else:
            is_unmatched = lacks_duplicate & ~is_removed & ~stored.provisional_mask
            appended_indices = added_indices[replaced_indices[added_indices] < 0]
            self._require_no_correction(incoming, stored, has_key, appended_indices, ~lacks_duplicate, is_unmatched)
        return RowMatchResult(
            added_indices, replaced_indices[added_indices], np.flatnonzero(is_removed), duplicate_indices, findings
        )

    def _require_no_correction(
        self,
        incoming: IncomingRows,
        stored: StoredRows,
        has_key: np.ndarray,
        appended_indices: np.ndarray,
        is_duplicated: np.ndarray,
        is_unmatched: np.ndarray,
    ) -> None:
        """Raise if incoming rows that match nothing may be corrections or retractions of stored rows.

        Args:
            incoming: The incoming rows.
            stored: The stored rows.
            has_key: Mask of the incoming rows with a usable key.
            appended_indices: The incoming rows to add that replace no stored row.
            is_duplicated: Mask of the stored rows that an incoming row duplicates.
            is_unmatched: Mask of the stored rows that are not duplicated, removed or provisional.
        """
        is_unmatched = is_unmatched & ~_find_unreadable_versions(incoming, stored.hashes, is_unmatched)
        is_retraction = ~has_key & ~incoming.batch.labeled_mask & ~incoming.batch.unreadable_label_mask
        _require_no_retraction(incoming.hashes[is_retraction], stored.hashes, is_unmatched, self.has_time_column)
        if not self.has_time_column:
            return
        indices = appended_indices[~incoming.newly_labeled_mask[appended_indices]]
        keyless_rows = incoming.hashes[indices[~has_key[indices]]]
        if evidence := describe_possible_corrections(keyless_rows, stored.hashes, is_duplicated, is_unmatched):
            raise build_overlap_error(evidence)
        _require_known_keys(incoming.hashes[indices[has_key[indices]]], stored, is_unmatched)

    def _find_deleted_rows(
        self, incoming: IncomingRows, stored_hashes: RowHashes, is_unmatched: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the unmatched stored rows that "replace" mode deletes."""
        is_deleted = is_unmatched & self._compute_span_mask(incoming.hashes, stored_hashes)
        is_deleted &= ~_find_unreadable_versions(incoming, stored_hashes, is_deleted)
        if self.has_time_column:
            check_replacement_span(incoming.hashes.timestamps, stored_hashes.timestamps[is_deleted])
        return is_deleted

    def _match_new_keys(
        self, incoming_hashes: RowHashes, stored: StoredRows, is_keyless: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match rows with new keys to rows stored without a key. Return the duplicated and the replaced indices."""
        duplicate_indices = self._match_duplicates(incoming_hashes, stored, is_keyless & stored.unknown_key_mask)
        is_candidate = is_keyless & ~stored.unknown_key_mask & self.has_time_column
        content_matches = _match_candidates(incoming_hashes.content_hashes, stored.hashes.content_hashes, is_candidate)
        return duplicate_indices, np.where(duplicate_indices < 0, content_matches, -1)

    def _match_keyless_rows(
        self, incoming: IncomingRows, indices: np.ndarray, stored: StoredRows, is_candidate: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match the keyless rows at `indices` to candidates. Return the duplicated and the replaced indices."""
        incoming_hashes = incoming.hashes[indices]
        stored_hashes = stored.hashes
        replaced_indices = np.full(len(incoming_hashes), -1)
        if self.mode == "replace" and self.is_ordered and is_candidate.all():
            # A row's position is all that identifies it.
            is_replaceable = ~_find_unreadable_versions(incoming, stored_hashes, is_candidate)
            positions = np.flatnonzero(is_replaceable)[: len(incoming_hashes)]
            replaced_indices[: len(positions)] = positions
            is_duplicate = incoming_hashes.content_hashes == stored_hashes.content_hashes[replaced_indices]
            return np.where(is_duplicate, replaced_indices, -1), replaced_indices
        duplicate_indices = self._match_duplicates(incoming_hashes, stored, is_candidate)
        is_provisional = (
            is_candidate & stored.provisional_mask & compute_unmatched_mask(len(stored_hashes), duplicate_indices)
        )
        replaced_indices[duplicate_indices < 0] = _match_candidates(
            incoming_hashes.input_hashes[duplicate_indices < 0], stored_hashes.input_hashes, is_provisional
        )
        return duplicate_indices, replaced_indices

    def _drop_ambiguous_keys(self, incoming_keys: np.ndarray, stored_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Clear each inferred key that several stored rows have, since it identifies none of them."""
        if self.is_key_declared:
            return incoming_keys, stored_keys
        ambiguous_keys = stored_keys[count_previous_duplicates(stored_keys) > 0]
        incoming_keys = incoming_keys * ~np.isin(incoming_keys, ambiguous_keys)
        stored_keys = stored_keys * ~np.isin(stored_keys, ambiguous_keys)
        return incoming_keys, stored_keys

    def _drop_cross_file_duplicates(
        self, incoming: IncomingRows, indices: np.ndarray, stored_hashes: RowHashes
    ) -> np.ndarray:
        """Return `indices` without the rows that duplicate an earlier file's, as separate updates would skip them."""
        file_indices = incoming.batch.file_indices[indices]
        if not file_indices.any():
            return indices
        rows = incoming.hashes[indices]
        are_rows_distinct = compute_duplicate_fraction(stored_hashes.content_hashes) <= MAX_DUPLICATE_FRACTION
        times = rows.timestamps if self.has_time_column else None
        is_overlapping, ambiguous_count = find_file_overlap(rows.content_hashes, file_indices, times, are_rows_distinct)
        if ambiguous_count and self.has_time_column and self.mode != "replace":
            raise build_overlap_error(f"{ambiguous_count:,} rows are in two files, where rows are often equal anyway")
        return indices[~is_overlapping]

    def _match_duplicates(self, incoming_hashes: RowHashes, stored: StoredRows, is_candidate: np.ndarray) -> np.ndarray:
        """Return the index of the candidate stored row that each incoming row duplicates, or -1."""
        if self.has_time_column or self.mode == "replace" or not len(incoming_hashes) or not is_candidate.any():
            return _match_candidates(incoming_hashes.content_hashes, stored.hashes.content_hashes, is_candidate)
        match_indices = match_untimed_rows(
            incoming_hashes, stored.hashes[is_candidate], self.is_ordered, stored.is_complete
        )
        return np.append(np.flatnonzero(is_candidate), -1)[match_indices]

    def _compute_span_mask(self, incoming_hashes: RowHashes, stored_hashes: RowHashes) -> np.ndarray:
        """Return a mask of the stored rows in the incoming rows' time span. With no time, that is all of them."""
        if self.has_time_column:
            times = incoming_hashes.timestamps[~np.isnan(incoming_hashes.timestamps)]
            stored_times = stored_hashes.timestamps
            return (stored_times >= times.min(initial=np.inf)) & (stored_times <= times.max(initial=-np.inf))
        if 2 * len(incoming_hashes) < len(stored_hashes):
            raise LatewoodError(
                f"the rows have no time, so {format_argument('mode', 'replace')} would replace all "
                f"{len(stored_hashes):,} stored rows by these {len(incoming_hashes):,}.",
                f"Give the whole table, or pass {format_argument('id')} or {format_argument('mode', 'append')}.",
            )
        return np.ones(len(stored_hashes), bool)


def _find_unreadable_versions(incoming: IncomingRows, stored_hashes: RowHashes, is_candidate: np.ndarray) -> np.ndarray:
    """Return a mask of the candidates that match an incoming row with an invalid label, by key or else by inputs."""
    unreadable = incoming.hashes[incoming.batch.unreadable_label_mask]
    match_indices = _match_candidates(
        _get_identity_hashes(unreadable), _get_identity_hashes(stored_hashes), is_candidate
    )
    return ~compute_unmatched_mask(len(stored_hashes), match_indices)


def _get_identity_hashes(hashes: RowHashes) -> np.ndarray:
    return np.where(hashes.key_hashes == NO_KEY, hashes.input_hashes, hashes.key_hashes)


def check_replacement_span(incoming_times: np.ndarray, deleted_times: np.ndarray) -> None:
    """Raise if a few incoming rows, as with a mistyped date, extend the replaced span over many stored rows.

    Args:
        incoming_times: Epoch seconds of the incoming rows. NaN is ignored.
        deleted_times: Epoch seconds of the stored rows that "replace" mode would delete.
    """
    times = np.sort(incoming_times[~np.isnan(incoming_times)])
    outlier_count = min(_MAX_OUTLIER_TIME_COUNT, len(times) // 4)
    if not outlier_count:
        return
    gap_times = deleted_times[~np.isin(deleted_times, times)]
    deleted_counts = {
        "earliest": (gap_times < times[outlier_count]).sum(),
        "latest": (gap_times > times[-1 - outlier_count]).sum(),
    }
    inner_count = len(gap_times) - sum(deleted_counts.values())
    for end, count in deleted_counts.items():
        if count > _MAX_GAP_ROW_COUNT * max(1, outlier_count * inner_count / len(times)):
            raise LatewoodError(
                f"the {end} given row is dated far from most others, so {format_argument('mode', 'replace')} "
                f"would delete the {count:,} stored rows between them.",
                "Correct its time. If that is right, give each time span in an update of its own.",
            )


def _require_no_removal(is_removed: np.ndarray) -> None:
    if is_removed.any():
        raise LatewoodError(
            f"{format_argument('mode', 'append')} is for rows with no key, and by their key these rows would "
            f"replace or retract {is_removed.sum():,} stored rows.",
            f"Omit {format_argument('mode')} to correct them, or pass {format_argument('id')} if the key is wrong.",
        )


def _require_no_retraction(
    unlabeled: RowHashes, stored_hashes: RowHashes, is_unmatched: np.ndarray, has_time_column: bool
) -> None:
    """Raise if rows with no key and no label may be meant to retract stored rows."""
    has_stored_inputs = np.isin(unlabeled.input_hashes, stored_hashes.input_hashes[is_unmatched])
    is_overlap = has_time_column & (unlabeled.timestamps < stored_hashes.timestamps.max(initial=-np.inf))
    if not has_stored_inputs.any():
        return
    if (has_stored_inputs & is_overlap).any() or not compute_duplicate_fraction(stored_hashes.input_hashes):
        raise build_overlap_error(f"{has_stored_inputs.sum():,} have a stored row's inputs, and no label or weight")


def _require_known_keys(incoming_hashes: RowHashes, stored: StoredRows, is_unmatched: np.ndarray) -> None:
    """Raise if a row with a new key may correct one that is stored under an unknown key."""
    stored_hashes = stored.hashes
    has_stored_inputs = np.isin(incoming_hashes.input_hashes, stored_hashes.input_hashes[is_unmatched])
    # If stored rows share inputs among themselves, equal inputs are no evidence of a correction.
    if has_stored_inputs.any() and compute_duplicate_fraction(stored_hashes.input_hashes):
        has_stored_inputs[:] = False
    last_unknown_time = stored_hashes.timestamps[stored.unknown_key_mask].max(initial=-np.inf)
    is_ambiguous = (incoming_hashes.timestamps < last_unknown_time) | (
        has_stored_inputs & (incoming_hashes.timestamps == last_unknown_time)
    )
    if is_ambiguous.any():
        raise LatewoodError(
            f"{is_ambiguous.sum():,} rows are from the period of the fit, whose rows this model does not know by their "
            "key. They may be late rows or corrections.",
            f"Update the run directory, or pass {format_argument('mode', 'append')} with only the late rows.",
        )


def _match_candidates(query_hashes: np.ndarray, stored_hashes: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Apply `match_hashes` to the candidates only, and return indices into all of `stored_hashes`."""
    return np.append(np.flatnonzero(is_candidate), -1)[match_hashes(query_hashes, stored_hashes[is_candidate])]
