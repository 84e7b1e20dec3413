"""Leaf values of a random forest: the weighted mean target, or the weighted class probabilities."""

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.node_stats import NodeSummary
from latewood.trees.bagging.workspace import GrowerWorkspace, TreeParams
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling


@jit_inline
def _compute_leaf_mean(workspace: GrowerWorkspace, leaf_targets: Pointer, start_offset: int, row_count: int) -> float:
    """Return the weighted mean target, computed relative to the first row so that it is exact for equal targets."""
    first_target = leaf_targets[workspace.row_indices[start_offset]]
    if row_count == 1:
        return first_target
    weight_sum = deviation_sum = 0.0
    for position in range(start_offset, start_offset + row_count):
        disable_unrolling()
        weight_sum += workspace.sample_weight[position]
        deviation_sum += workspace.sample_weight[position] * (
            leaf_targets[workspace.row_indices[position]] - first_target
        )
    return first_target + deviation_sum / weight_sum


@jit_inline
def _write_class_probabilities(
    workspace: GrowerWorkspace, start_offset: int, row_count: int, class_count: int, probabilities: Pointer
) -> None:
    weight_sum = 0.0
    for class_index in range(class_count):
        probabilities[class_index] = 0.0
    for position in range(start_offset, start_offset + row_count):
        probabilities[np.int64(workspace.targets[position])] += workspace.sample_weight[position]
        weight_sum += workspace.sample_weight[position]
    for class_index in range(class_count):
        probabilities[class_index] /= weight_sum


@jit_inline
def write_leaf_values(
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    leaf_targets: Pointer,
    start_offset: int,
    row_count: int,
    summary: NodeSummary,
    leaf_values: Pointer,
    value_index: int,
) -> int:
    """Write a leaf's values to row `value_index` of the tree's `leaf_values`, and return the row that the leaf uses.

    If the tree has one output per class, a pure leaf writes nothing. It returns its class index, because such a tree's
    first rows of values are one-hot.

    Args:
        workspace: Holds the tree's rows, as pointers.
        tree_params: Supplies `class_count`, which is 0 for a tree with one output, and `is_binary`.
        leaf_targets: The float64 target of every training row.
        start_offset: Position of the leaf's first row in `workspace`.
        row_count: Number of distinct rows in the leaf.
        summary: The result of `summarize_node` for the leaf.
        leaf_values: The tree's float64 values, flattened from shape (value_count, output_count).
        value_index: The first unused row of `leaf_values`.
    """
    if not tree_params.class_count:
        is_pure_binary = tree_params.is_binary and not summary.target_range
        leaf_values[value_index] = _compute_leaf_mean(
            workspace, leaf_targets, start_offset, 1 if is_pure_binary else row_count
        )
    elif summary.target_range:
        _write_class_probabilities(
            workspace,
            start_offset,
            row_count,
            tree_params.class_count,
            cast_pointer(leaf_values, value_index * tree_params.class_count, np.float64),
        )
    else:
        return int(summary.target_min)
    return value_index
