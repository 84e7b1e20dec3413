"""Heuristics that decide whether timestamped rows without a key can safely be appended in an update.

A row that has no key and duplicates no stored row is either new or a corrected version of a stored row. Appending a
correction would store the row twice, so any evidence of one stops the update. Rows are compared by `RowHashes`, in
which each hash is a sum of one term per column: subtracting a term compares rows without that column. A postdated row
is one whose time lies implausibly far ahead of the others, as after a typing error.
"""

import math

import numpy as np

from latewood.data.postdated_times import MAX_POSTDATED_COUNT, find_last_row_time
from latewood.data.value_hashing import hash_times
from latewood.model.row_hashes import MAX_DUPLICATE_FRACTION, RowHashes, compute_duplicate_fraction

_SIGNIFICANCE_LEVEL = 0.005  # Matches that are likelier than this by chance are no evidence of a correction.


def describe_possible_corrections(
    incoming: RowHashes, stored: RowHashes, is_duplicated: np.ndarray, is_unmatched: np.ndarray
) -> str | None:
    """Return evidence, for an error message, that `incoming` may correct stored rows. None means it can be appended.

    Args:
        incoming: The incoming rows that have no key and duplicate no stored row.
        stored: The stored rows, in their input order within each time.
        is_duplicated: Mask of the `stored` rows that the batch has an exact copy of.
        is_unmatched: Mask of the `stored` rows that the batch neither duplicates nor replaces.
    """
    if not len(incoming) or not len(stored):
        return None
    last_time = _find_last_stored_time(stored.timestamps, incoming.timestamps)
    if early_count := (incoming.timestamps < last_time).sum():
        return f"{early_count:,} precede the last stored time and repeat no stored row"
    is_omitted = _find_omitted_rows(stored, is_duplicated) & is_unmatched
    if count := np.isin(stored.timestamps[is_omitted], incoming.timestamps).sum():
        return f"they repeat the stored rows of a time, but have new rows instead of {count:,} of them"

    concurrent = incoming[np.isin(incoming.timestamps, stored.timestamps[is_unmatched])]
    if count := _count_significant_matches(concurrent.input_hashes, stored.input_hashes, is_unmatched, len(concurrent)):
        return f"{count:,} have the time and the inputs of a stored row, and another label"
    count = _count_significant_matches(
        _hash_time_and_label(concurrent), _hash_time_and_label(stored), is_unmatched, len(concurrent)
    )
    if count:
        return f"{count:,} have the time and the label of a stored row, and other inputs"

    may_have_moved = is_omitted | (is_unmatched & (stored.timestamps > last_time))
    # If no stored row is omitted, only a postdated one can have moved, and only to an earlier time.
    candidates = incoming if is_omitted.any() else incoming[incoming.timestamps < stored.timestamps.max()]
    trial_count = len(candidates) * float(may_have_moved.mean())
    count = _count_significant_matches(
        _hash_without_time(candidates), _hash_without_time(stored), may_have_moved, trial_count
    )
    if count:
        return f"{count:,} equal a stored row in all but the time"
    return None


def _hash_time_and_label(hashes: RowHashes) -> np.ndarray:
    return hashes.content_hashes - hashes.input_hashes + hash_times(hashes.timestamps)


def _hash_without_time(hashes: RowHashes) -> np.ndarray:
    return hashes.content_hashes - hash_times(hashes.timestamps)


def _find_last_stored_time(stored_times: np.ndarray, incoming_times: np.ndarray) -> float:
    """Return the last stored time, ignoring postdated rows.

    Those are a few rows that follow a wide gap, or that follow at least as many incoming rows at new times.
    """
    last_time = find_last_row_time(stored_times)
    times = np.sort(stored_times[stored_times <= last_time])
    gap_times = incoming_times[(incoming_times < last_time) & ~np.isin(incoming_times, times)]
    preceding_count = int(times.searchsorted(gap_times.min(initial=np.inf)))
    if preceding_count and len(times) - preceding_count <= min(MAX_POSTDATED_COUNT, len(gap_times)):
        return float(times[preceding_count - 1])
    return last_time


def _find_omitted_rows(stored: RowHashes, is_duplicated: np.ndarray) -> np.ndarray:
    """Return a mask of the stored rows that the batch skips after the first one that it duplicates.

    The mask is all False unless the batch duplicates most stored rows from that one on, as a re-export does.
    """
    if (
        len(np.unique(stored.timestamps[is_duplicated])) == 1
        and compute_duplicate_fraction(stored.content_hashes) > MAX_DUPLICATE_FRACTION
    ):
        return np.zeros(len(stored), bool)  # New rows of one time may equal stored ones by chance.
    order = np.argsort(stored.timestamps, kind="stable")
    is_covered = np.empty(len(stored), bool)
    is_covered[order] = np.logical_or.accumulate(is_duplicated[order])
    is_reexport = 2 * is_duplicated.sum() > is_covered.sum()
    return is_covered & ~is_duplicated & is_reexport


def _count_significant_matches(
    incoming_hashes: np.ndarray, stored_hashes: np.ndarray, is_candidate: np.ndarray, trial_count: float
) -> int:
    """Count the `incoming_hashes` among the candidate `stored_hashes`.

    Return 0 if chance could explain that many matches in `trial_count` rows.
    """
    match_count = int(np.isin(incoming_hashes, stored_hashes[is_candidate]).sum())
    if not match_count:
        return 0
    duplicate_fraction = compute_duplicate_fraction(stored_hashes)
    if not duplicate_fraction:
        return match_count
    # (n p)^k / k! is an upper bound on the binomial tail probability.
    log_probability = match_count * math.log(duplicate_fraction * trial_count) - math.lgamma(match_count + 1)
    is_significant = duplicate_fraction <= MAX_DUPLICATE_FRACTION and log_probability < math.log(_SIGNIFICANCE_LEVEL)
    return match_count if is_significant else 0
