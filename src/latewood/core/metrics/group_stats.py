"""Statistics of values by group: smoothed means, and the between-group sum of squares of a one-way ANOVA.

A group is identified by a non-negative integer, such as a category's code, a quantile bin or a period. Results have one
element for every index up to the largest, so the indices should be dense.
"""

import numpy as np


def compute_group_means(
    group_indices: np.ndarray,
    values: np.ndarray,
    sample_weight: np.ndarray | None = None,
    *,
    smoothing: float = 0.0,
    prior_mean: float = 0.0,
    min_group_count: int = 0,
) -> np.ndarray:
    """Return the mean of `values` in each group, shrunk toward `prior_mean` by additive smoothing (an m-estimate).

    Args:
        group_indices: Each row's group. Shape (row_count,).
        values: Shape (row_count,).
        sample_weight: Non-negative weights of shape (row_count,). By default, each row has weight 1.
        smoothing: The weight of a pseudo-observation of `prior_mean` that is added to each group.
        prior_mean: The value toward which means are shrunk, and the result for a group with no weight.
        min_group_count: The minimum length of the result, for groups beyond the largest of `group_indices`.

    Returns:
        The means, indexed by group.
    """
    weighted_values = values if sample_weight is None else sample_weight * values
    sums = np.bincount(group_indices, weighted_values, min_group_count) + smoothing * prior_mean
    weights = np.bincount(group_indices, sample_weight, min_group_count) + smoothing
    means = np.full(len(sums), prior_mean, np.float64)
    np.divide(sums, weights, out=means, where=weights > 0)
    return means


def subtract_group_means(group_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each of `values` minus the mean of its group in `group_indices`. Both have shape (row_count,)."""
    return values - compute_group_means(group_indices, values)[group_indices]


def compute_between_sum_of_squares(group_indices: np.ndarray, centered_values: np.ndarray) -> float:
    """Return the part of the sum of squares of `centered_values` that their group means explain.

    Args:
        group_indices: Each row's group. Shape (row_count,).
        centered_values: Values whose overall mean is 0. Shape (row_count,).
    """
    sums = np.bincount(group_indices, centered_values)
    row_counts = np.bincount(group_indices)
    return float((sums**2 / np.maximum(row_counts, 1)).sum())
