"""Monotonic constraints for random forests, enforced by clipping leaf values as scikit-learn's forests do."""

import numpy as np

from latewood.trees.forest import Forest, compute_node_means
from latewood.trees.nodes import get_child_offset, get_feature_index, get_threshold_code, pack_leaf


def enforce_monotonic_constraints(forest: Forest, monotonic_constraints: np.ndarray) -> Forest:
    """Return a copy of `forest` whose leaf values are clipped so that its predictions are monotonic.

    Args:
        forest: Has one output, or the probabilities of two classes, of which the second is constrained.
        monotonic_constraints: For each feature, 1 if increasing, -1 if decreasing, else 0.
    """
    node_means = compute_node_means(forest)[:, -1]
    lower_bounds, upper_bounds = _compute_node_bounds(forest, node_means, monotonic_constraints)

    # Pure leaves of one class share a row of values. After clipping, each leaf needs a separate row.
    nodes = forest.nodes.copy()
    leaf_indices = np.flatnonzero(get_child_offset(nodes) == 0)
    value_offsets = np.searchsorted(leaf_indices, forest.node_offsets)
    tree_offset_per_leaf = np.repeat(value_offsets[:-1], np.diff(value_offsets))
    nodes[leaf_indices] = pack_leaf(np.arange(len(leaf_indices)) - tree_offset_per_leaf)
    clipped = node_means.clip(lower_bounds, upper_bounds)[leaf_indices]
    leaf_values = np.column_stack([clipped] if forest.output_count == 1 else [1 - clipped, clipped])
    return forest._replace(nodes=nodes, leaf_values=leaf_values, value_offsets=value_offsets)


def _compute_node_bounds(
    forest: Forest, node_means: np.ndarray, monotonic_constraints: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of each node's value, propagated from the roots one level at a time.

    At a split on a constrained feature, the midpoint of the children's means bounds one subtree from above and the
    other from below.
    """
    nodes = forest.nodes
    lower_bounds = np.full(len(nodes), -np.inf)
    upper_bounds = np.full(len(nodes), np.inf)
    level_indices = forest.node_offsets[:-1]
    while len(level_indices):
        parent_indices = level_indices[get_child_offset(nodes[level_indices]) > 0]
        parents = nodes[parent_indices]
        left_indices = parent_indices + get_child_offset(parents)
        right_indices = left_indices + 1
        # Threshold code 0 separates missing from present values. Missing values are unordered, so it is unconstrained.
        directions = np.where(get_threshold_code(parents) > 0, monotonic_constraints[get_feature_index(parents)], 0)
        parent_lower = lower_bounds[parent_indices]
        parent_upper = upper_bounds[parent_indices]
        child_means = [
            node_means[indices].clip(parent_lower, parent_upper) for indices in (left_indices, right_indices)
        ]
        midpoints = sum(child_means) / 2
        for child_indices, signs in ((left_indices, -directions), (right_indices, directions)):
            lower_bounds[child_indices] = np.where(signs > 0, midpoints, parent_lower)
            upper_bounds[child_indices] = np.where(signs < 0, midpoints, parent_upper)
        level_indices = np.concatenate([left_indices, right_indices])
    return lower_bounds, upper_bounds
