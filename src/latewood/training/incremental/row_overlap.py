"""Detection of the overlap between incoming and stored rows that have neither a key nor a time.

Such rows can be compared only by their content hashes and their order. Equal rows count as duplicates only where chance
cannot explain them. Matches are arrays of stored row indices, with -1 for no match.
"""

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.data.value_hashing import mix_bits
from latewood.model.row_hashes import MAX_DUPLICATE_FRACTION, RowHashes, compute_duplicate_fraction, match_hashes

_MIN_RUN_BITS = 40  # The information in a run of equal rows that rules out chance.
_RUN_LENGTH = 48  # Rows in each window that is hashed to find such runs.
_MAX_SIZE_RATIO = 1.5  # Incoming over stored rows. A much larger batch may contain every stored row by chance.
_NEAR_MATCH_FRACTION = 0.98  # A batch with this fraction of the stored rows may be an edited copy of the table.


def match_untimed_rows(incoming: RowHashes, stored: RowHashes, is_ordered: bool, is_complete: bool) -> np.ndarray:
    """Return the index of the `stored` row that each `incoming` row duplicates, or -1.

    Args:
        incoming: Hashes of the incoming rows, in file order.
        stored: Hashes of the stored rows, in stored order. It must not be empty.
        is_ordered: Whether the order of the rows is chronological.
        is_complete: Whether the store covers all training rows.

    Raises:
        LatewoodError: If the overlap may come from corrections.
    """
    duplicate_fraction = compute_duplicate_fraction(stored.content_hashes)
    if duplicate_fraction <= MAX_DUPLICATE_FRACTION:
        return _match_distinct_rows(incoming, stored, duplicate_fraction, is_ordered, is_complete)
    return _match_common_rows(incoming.content_hashes, stored.content_hashes, is_ordered)


def _match_distinct_rows(
    incoming_hashes: RowHashes, stored_hashes: RowHashes, duplicate_fraction: float, is_ordered: bool, is_complete: bool
) -> np.ndarray:
    """Match rows that nearly all differ from each other, so that equal contents indicate a duplicate."""
    match_indices = match_hashes(incoming_hashes.content_hashes, stored_hashes.content_hashes)
    if not is_above_chance(match_indices >= 0, duplicate_fraction):
        match_indices[:] = -1
    is_new = match_indices < 0
    if not is_new.any():
        return match_indices
    is_unmatched = compute_unmatched_mask(len(stored_hashes), match_indices)
    has_stored_inputs = np.isin(incoming_hashes.input_hashes[is_new], stored_hashes.input_hashes[is_unmatched])
    if is_above_chance(has_stored_inputs, compute_duplicate_fraction(stored_hashes.input_hashes)):
        raise build_overlap_error(f"{has_stored_inputs.sum():,} have a stored row's inputs and another label")
    if is_ordered and (np.diff(is_new.astype(int)) < 0).any():
        raise build_overlap_error("some new rows come before rows that repeat stored ones")
    if not is_ordered and is_unmatched.mean() < 0.5 and (is_unmatched.any() or not is_complete):
        raise build_overlap_error("they repeat most of the stored rows, but are not known to repeat all")
    return match_indices


def _match_common_rows(incoming_contents: np.ndarray, stored_contents: np.ndarray, is_ordered: bool) -> np.ndarray:
    """Match rows that are often equal by chance, so that only a long run of equal rows indicates duplicates."""
    _, value_indices, counts = np.unique(
        np.append(incoming_contents, stored_contents), return_inverse=True, return_counts=True
    )
    # The self-information of each incoming row, from the frequency of its contents.
    row_bits = np.log2(len(value_indices) / counts[value_indices[: len(incoming_contents)]])
    cumulative_bits = np.append(0, row_bits.cumsum())
    overlap_start = _find_overlap_start(incoming_contents, stored_contents)
    overlap_length = min(len(incoming_contents), len(stored_contents) - overlap_start)
    if cumulative_bits[overlap_length] < _MIN_RUN_BITS:
        overlap_length = 0
    match_indices = np.full(len(incoming_contents), -1)
    match_indices[:overlap_length] = np.arange(overlap_start, overlap_start + overlap_length)
    if overlap_length < len(stored_contents) and not (overlap_length and is_ordered):
        unordered_indices = match_hashes(incoming_contents, stored_contents)
        matched_count = (unordered_indices >= 0).sum()
        if (
            matched_count == len(stored_contents)
            and not is_ordered
            and len(incoming_contents) <= _MAX_SIZE_RATIO * len(stored_contents)
        ):
            return unordered_indices
        if matched_count >= _NEAR_MATCH_FRACTION * len(stored_contents) and not overlap_length:
            raise build_overlap_error("they may include the stored rows, which are often equal anyway")
    run_bits = cumulative_bits[overlap_length + _RUN_LENGTH :] - cumulative_bits[overlap_length:-_RUN_LENGTH]
    is_stored_run = np.isin(_hash_runs(incoming_contents[overlap_length:]), _hash_runs(stored_contents))
    if (is_stored_run & (run_bits >= _MIN_RUN_BITS)).any():
        raise build_overlap_error("they repeat long runs of stored rows, with differences between them")
    return match_indices


def _find_overlap_start(incoming_contents: np.ndarray, stored_contents: np.ndarray) -> int:
    """Return the first index from which the stored rows equal the incoming ones until either ends, or their count."""
    starts = np.arange(len(stored_contents) + 1)
    for offset, value in enumerate(incoming_contents[:_RUN_LENGTH]):
        indices = starts + offset
        starts = starts[(indices >= len(stored_contents)) | (stored_contents.take(indices, mode="clip") == value)]
    for start in starts.tolist():
        overlap = stored_contents[start : start + len(incoming_contents)]
        if (overlap == incoming_contents[: len(overlap)]).all():
            return start
    return len(stored_contents)


def _hash_runs(contents: np.ndarray) -> np.ndarray:
    """Return a hash of each window of `_RUN_LENGTH` rows."""
    hashes = np.zeros(max(len(contents) - _RUN_LENGTH + 1, 0), np.uint64)
    for offset in range(_RUN_LENGTH):
        hashes = mix_bits(hashes + contents[offset : offset + len(hashes)])
    return hashes


def compute_unmatched_mask(row_count: int, match_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the `row_count` rows whose index is not in `match_indices`, in which -1 is ignored."""
    is_unmatched = np.ones(row_count, bool)
    is_unmatched[match_indices[match_indices >= 0]] = False
    return is_unmatched


def is_above_chance(flags: np.ndarray, rate: float) -> bool:
    """Return whether the count of true `flags` is over four Poisson standard deviations above that at `rate`."""
    expected_count = rate * len(flags)
    return bool(flags.sum() > expected_count + 4 * np.sqrt(expected_count))


def build_overlap_error(evidence: str) -> LatewoodError:
    """Return the error for keyless rows that overlap the stored ones ambiguously, as `evidence` describes."""
    return LatewoodError(
        f"these rows have no key, and overlap: {evidence}. They may be new rows, repeats or corrections.",
        f"Pass {format_argument('id')} with the columns that identify a row, "
        f"{format_argument('mode', 'append')} to add them all, "
        f"or {format_argument('mode', 'replace')} to replace the stored rows of their time span.",
    )
