"""Row weights as features use them: in units of one typical row, so that only their ratios matter."""

import numpy as np

NEGLIGIBLE_WEIGHT_RATIO = 0.01  # Relative to the typical weight of the group.
_MIN_WEIGHT = 1e-30  # Keeps every sum of weights positive.


def compute_weight_unit(weights: np.ndarray) -> float:
    """Return the mean of the positive `weights`, without those that are negligible."""
    largest = weights.max()
    ratios = weights / largest  # Exactly 1 for a constant column.
    return float(largest * ratios[~compute_negligible_mask(ratios)].mean())


def normalize_weights(weights: np.ndarray, unit: float | None = None) -> np.ndarray:
    """Divide `weights` by `unit`, which defaults to their own `compute_weight_unit`."""
    ratios = weights / (unit or compute_weight_unit(weights))
    # Single precision drops the rounding error of a common factor, which could flip a tie between two splits.
    return np.maximum(ratios, _MIN_WEIGHT).astype(np.float32).astype(float)


def compute_negligible_mask(weights: np.ndarray, group_keys: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the rows whose weight is negligible within their group.

    The reference is the weighted mean of the weights, which any number of negligible rows leave unchanged.

    Args:
        weights: Positive floats of shape (row_count,).
        group_keys: Each row's group. By default, all rows are one group.
    """
    if group_keys is None:
        group_indices = np.zeros(len(weights), np.intp)
    else:
        _, group_indices = np.unique(group_keys, return_inverse=True)
    typical_weights = np.bincount(group_indices, weights**2) / np.bincount(group_indices, weights)
    return weights < NEGLIGIBLE_WEIGHT_RATIO * typical_weights[group_indices]
