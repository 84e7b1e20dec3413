"""Shuffle a table that has no time column, by assigning each row a random sort key in [0, 1).

The keys take the role of times, so that validation and test sets are contiguous ranges of the sorted rows. Rows of one
`plan.group`, or else duplicate rows, share a key, which keeps them on one side of every split.

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan

_MAX_STRATUM_COUNT = 20  # A numeric target with more distinct values is not stratified.
# With fewer distinct rows than this count, or than one per this many rows, duplicates are independent observations.
_MIN_DISTINCT_ROW_COUNT = 10
_MAX_ROWS_PER_DISTINCT_ROW = 20


def compute_stratified_sort_keys(frame: pl.DataFrame, plan: Plan) -> np.ndarray:
    """Compute sort keys such that any range of keys is a stratified sample of complete groups.

    Args:
        frame: The parsed rows, which all have a target.
        plan: Supplies `target`, whose classes are the strata, and `group`, `drop` and `seed`.

    Returns:
        Floats in (0, 1), shape (row_count,).
    """
    _, first_row_indices, group_indices, group_sizes = np.unique(
        _assign_groups(frame, plan), return_index=True, return_inverse=True, return_counts=True
    )
    group_count = len(group_sizes)
    labels = frame[plan.target]
    if labels.dtype == pl.String or labels.n_unique() <= _MAX_STRATUM_COUNT:
        strata = labels.cast(pl.String).str.to_lowercase().rank("dense").to_numpy()[first_row_indices]
    else:
        strata = np.zeros(group_count)

    generator = np.random.default_rng(plan.seed)
    shuffled_groups = generator.permutation(group_count)
    groups_by_stratum = shuffled_groups[np.argsort(strata[shuffled_groups], kind="stable")]
    stratum_starts = np.flatnonzero(np.diff(strata[groups_by_stratum])) + 1
    group_keys = np.empty(group_count)
    for stratum_groups in np.split(groups_by_stratum, stratum_starts):
        # A key is the midpoint of the group's rows within its stratum. The jitter breaks ties between strata.
        sizes = group_sizes[stratum_groups]
        group_keys[stratum_groups] = (np.cumsum(sizes) - sizes * generator.uniform(0.49, 0.51)) / sizes.sum()
    return group_keys[group_indices]


def compute_hashed_sort_keys(frame: pl.DataFrame, plan: Plan, generator: np.random.Generator) -> np.ndarray:
    """Compute unstratified sort keys for one part of a large table. A group gets the same key in every part.

    Without `plan.group`, duplicate rows form the groups, unless they are too common.

    Args:
        frame: The parsed rows of the part.
        plan: Supplies `group`, `drop` and `seed`.
        generator: Draws an independent key for each row if there are no groups.

    Returns:
        Floats in [0, 1), shape (row_count,).
    """
    seed = plan.seed + 2  # Seeds 0 and 1 assign shards and samples, which must be independent of the split.
    if plan.group:
        return hash_to_unit_interval(frame[plan.group], seed)
    row_hashes = _hash_rows(frame, plan)
    if _has_few_distinct_rows(row_hashes.n_unique(), frame.height):
        return generator.random(frame.height)
    return hash_to_unit_interval(row_hashes, seed)


def find_duplicate_groups(frame: pl.DataFrame, plan: Plan) -> np.ndarray:
    """Return, for each row of `frame`, the index of the first row that equals it in all columns outside `plan.drop`."""
    row_hashes = _hash_rows(frame, plan).to_numpy()
    _, first_row_indices, group_indices = np.unique(row_hashes, return_index=True, return_inverse=True)
    return first_row_indices[group_indices]


def hash_to_unit_interval(values: pl.Series, seed: int = 0) -> np.ndarray:
    """Hash each of `values` to a float in [0, 1), ignoring letter case, surrounding spaces and the numeric dtype.

    Each `seed` gives a different hash function. UInt64 values, which may be hashes, are not rounded to floats first.
    """
    if values.dtype == pl.String:
        values = values.str.strip_chars().str.to_lowercase()
    elif values.dtype != pl.UInt64:
        values = values.to_physical().cast(pl.Float64)
    hashes = values.hash(seed).hash(1).to_numpy()
    return (hashes >> 11) * 2.0**-53  # A float64 holds the top 53 bits exactly.


def _assign_groups(frame: pl.DataFrame, plan: Plan) -> np.ndarray:
    """Return an integer for each row, which is equal for rows that must not be separated."""
    if plan.group:
        group_labels = frame[plan.group].cast(pl.String).str.strip_chars().str.to_lowercase()
        return group_labels.rank("dense").fill_null(0).to_numpy()
    group_ids = find_duplicate_groups(frame, plan)
    if _has_few_distinct_rows(len(np.unique(group_ids)), frame.height):
        return np.arange(frame.height)
    return group_ids


def _hash_rows(frame: pl.DataFrame, plan: Plan) -> pl.Series:
    names = sorted(set(frame.columns) - set(plan.drop))
    return pl.DataFrame([frame[name] for name in names]).hash_rows()


def _has_few_distinct_rows(distinct_count: int, row_count: int) -> bool:
    return distinct_count < max(_MIN_DISTINCT_ROW_COUNT, row_count // _MAX_ROWS_PER_DISTINCT_ROW)
