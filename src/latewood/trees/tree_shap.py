"""Exact path-dependent TreeSHAP (Lundberg et al., 2020), computed by Gauss-Legendre quadrature.

On the path to a leaf, each group of features has a *zero fraction* `z`, the fraction of the training weight that
follows the group's splits, and a *one fraction* `o`, which is 1 if the explained row follows them all and else 0. With
`f(t) = z + (o - z) t`, the leaf adds `value × ∫ (o - z) / f(t) × Π f(t) dt` over [0, 1] to the group's SHAP value,
where the product is over the groups on the path. The integrand is a polynomial, so half as many quadrature points as
groups integrate it exactly. Every factor is positive, so deep trees lose no precision.

One depth-first traversal passes the products down and the sums over leaves back up, for a block of rows at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latewood.core.executor import iter_parallel, make_batch_slices
from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.contributions import get_child_side
from latewood.trees.forest import Forest, compute_node_depths, get_output_range
from latewood.trees.intrinsics import Pointer, cast_pointer, to_pointers
from latewood.trees.nodes import get_child_offset, get_feature_index, get_threshold_code
from latewood.trees.predictor import encode_features

_BLOCK_ROWS = 64  # Rows per task. The innermost loops run over them.
_NODES_PER_TASK = 100_000  # Larger forests are divided among tasks, so that a few rows still use every thread.


class _PathStack(NamedTuple):
    """The path from the root to the current node, indexed by depth.

    Attributes:
        node_indices: The node at each depth.
        visited_child_counts: How many of its children are finished.
        groups: Feature group of the split that leads to it.
        previous_depths: Depth of the previous split on that group, or 0, where `z` and `o` are 1.
        zero_fractions: `z` of that group.
        one_fractions: `o` of that group, shape (depth_count, row_count).
        products: `Π f(t)`, shape (depth_count, point_count, row_count).
        sums: Sum of leaf value times product over the node's finished leaves, shaped like `products`.
        points: Quadrature points in (0, 1).
        point_weights: Their quadrature weights.
    """

    node_indices: np.ndarray
    visited_child_counts: np.ndarray
    groups: np.ndarray
    previous_depths: np.ndarray
    zero_fractions: np.ndarray
    one_fractions: np.ndarray
    products: np.ndarray
    sums: np.ndarray
    points: np.ndarray
    point_weights: np.ndarray


def compute_shap_values(
    forest: Forest,
    features: np.ndarray,
    feature_groups: np.ndarray,
    thread_count: int,
    report_progress: Callable[[float], None] | None = None,
) -> np.ndarray:
    """Compute the SHAP value of each group of features for each row.

    Args:
        forest: The trees to explain.
        features: Shape (row_count, feature_count), with NaN for missing values.
        feature_groups: Group index of each feature. A group is one player of the Shapley game.
        thread_count: Maximum number of threads.
        report_progress: Called after each task with that task's fraction of the total work.

    Returns:
        Shape (row_count, group_count, output_count).
    """
    codes = encode_features(forest, features)
    group_count = int(feature_groups.max()) + 1
    depth_count = int(compute_node_depths(forest).max()) + 2
    max_group_count = _count_max_path_groups(
        forest, feature_groups, np.zeros(group_count, np.int64), np.empty(2 * depth_count, np.int64)
    )
    points, point_weights = np.polynomial.legendre.leggauss(max(1, (max_group_count + 1) // 2))
    trees_per_task = max(1, forest.tree_count * _NODES_PER_TASK // len(forest.nodes))
    tree_slices = make_batch_slices(forest.tree_count, trees_per_task)
    row_slices = make_batch_slices(len(codes), _BLOCK_ROWS)
    tasks = [(row_slice, tree_slice) for row_slice in row_slices for tree_slice in tree_slices]

    def explain_block(task: tuple[slice, slice]) -> np.ndarray:
        row_slice, tree_slice = task
        block_codes = np.ascontiguousarray(codes[row_slice].T)
        row_count = block_codes.shape[1]
        path = _PathStack(
            node_indices=np.zeros(depth_count, np.int64),
            visited_child_counts=np.zeros(depth_count, np.int64),
            groups=np.zeros(depth_count, np.int64),
            previous_depths=np.zeros(depth_count, np.int64),
            zero_fractions=np.ones(depth_count),
            one_fractions=np.ones((depth_count, row_count)),
            products=np.ones((depth_count, len(points), row_count)),
            sums=np.ones((depth_count, len(points), row_count)),
            points=(points + 1) / 2,  # Mapped from [-1, 1] to [0, 1].
            point_weights=point_weights / 2,
        )
        block_values = np.zeros((forest.output_count, group_count, row_count))
        _add_shap_values(
            forest.slice_trees(tree_slice.start, tree_slice.stop), block_codes, feature_groups, path, block_values
        )
        return block_values.T

    shap_values = np.zeros((len(codes), group_count, forest.output_count))
    for block_values, (row_slice, _) in zip(iter_parallel(explain_block, tasks, thread_count), tasks, strict=True):
        shap_values[row_slice] += block_values
        if report_progress:
            report_progress(1 / len(tasks))
    return shap_values / forest.divisor


@jit_kernel
def _count_max_path_groups(
    forest: Forest, feature_groups: np.ndarray, split_counts: np.ndarray, stack: np.ndarray
) -> int:
    """Return the largest number of distinct groups on any root-to-leaf path. `split_counts` must be all zero."""
    max_count = distinct_count = 0
    for root_index in forest.node_offsets[:-1]:
        stack[0] = root_index
        top = 0
        while top >= 0:
            index = stack[top]  # A node index on entry, and its bitwise complement on exit.
            node = forest.nodes[index if index >= 0 else ~index]
            if index < 0:
                split_counts[feature_groups[get_feature_index(node)]] -= 1
                distinct_count -= split_counts[feature_groups[get_feature_index(node)]] == 0
            elif get_child_offset(node):
                distinct_count += split_counts[feature_groups[get_feature_index(node)]] == 0
                split_counts[feature_groups[get_feature_index(node)]] += 1
                max_count = max(max_count, distinct_count)
                stack[top] = ~index
                stack[top + 1] = index + get_child_offset(node)
                stack[top + 2] = index + get_child_offset(node) + 1
                top += 3
            top -= 1
    return max_count


@jit_inline
def _push_child(
    forest: Forest, codes: np.ndarray, group: int, path: _PathStack, depth: int, point_count: int, row_count: int
) -> None:
    """Extend the path from the node at `depth - 1` to its next unvisited child.

    The group's new `f(t)` replaces its previous one in the products. The factor depends on whether the row is still on
    the path, diverges from it at this split, or diverged at a previous split on the same group.
    """
    node = forest.nodes[path.node_indices[depth - 1]]
    side = path.visited_child_counts[depth - 1]
    left_index = path.node_indices[depth - 1] + get_child_offset(node)
    child_fraction = forest.node_weights[left_index + side] / (
        np.float64(forest.node_weights[left_index]) + forest.node_weights[left_index + 1]
    )
    previous_depth = depth - 1
    while previous_depth and path.groups[previous_depth] != group:
        previous_depth -= 1
    previous_zero_fraction = path.zero_fractions[previous_depth]
    zero_fraction = path.zero_fractions[previous_depth] * child_fraction
    path.node_indices[depth] = left_index + side
    path.visited_child_counts[depth] = 0
    path.groups[depth] = group
    path.previous_depths[depth] = previous_depth
    path.zero_fractions[depth] = zero_fraction
    previous_one_fractions = cast_pointer(path.one_fractions, previous_depth * row_count, np.float64)
    one_fractions = cast_pointer(path.one_fractions, depth * row_count, np.float64)
    for row in range(row_count):
        is_followed = get_child_side(node, codes[get_feature_index(node) * row_count + row]) == side
        one_fractions[row] = previous_one_fractions[row] if is_followed else 0.0
    for point_index in range(point_count):
        t = path.points[point_index]
        inverse_previous_factor = 1 / (previous_zero_fraction + (1 - previous_zero_fraction) * t)
        on_path_factor = (zero_fraction + (1 - zero_fraction) * t) * inverse_previous_factor
        diverging_factor = zero_fraction * (1 - t) * inverse_previous_factor
        parent_products = cast_pointer(path.products, ((depth - 1) * point_count + point_index) * row_count, np.float64)
        products = cast_pointer(parent_products, point_count * row_count, np.float64)
        sums = cast_pointer(path.sums, (depth * point_count + point_index) * row_count, np.float64)
        for row in range(row_count):
            off_path_factor = diverging_factor if previous_one_fractions[row] else child_fraction
            factor = on_path_factor if one_fractions[row] else off_path_factor
            products[row] = parent_products[row] * factor
            sums[row] = 0.0


@jit_inline
def _pop_child(
    path: _PathStack,
    depth: int,
    point_count: int,
    row_count: int,
    subtree_terms: Pointer,
    multiplier: float,
    shap_values: Pointer,
) -> None:
    """Add the finished subtree at `depth` to its group's `shap_values` and to its parent's sums.

    The subtree's sum is `subtree_terms * multiplier`: the products times the value for a leaf, else the sums. The term
    that the previous split on the same group will add for these leaves is subtracted.
    """
    previous_zero_fraction = path.zero_fractions[path.previous_depths[depth]]
    zero_fraction = path.zero_fractions[depth]
    previous_one_fractions = cast_pointer(path.one_fractions, path.previous_depths[depth] * row_count, np.float64)
    one_fractions = cast_pointer(path.one_fractions, depth * row_count, np.float64)
    for point_index in range(point_count):
        t = path.points[point_index]
        weight = path.point_weights[point_index]
        previous_term = (1 - previous_zero_fraction) / (previous_zero_fraction + (1 - previous_zero_fraction) * t)
        on_path_factor = weight * ((1 - zero_fraction) / (zero_fraction + (1 - zero_fraction) * t) - previous_term)
        diverging_factor = weight * (-1 / (1 - t) - previous_term)
        node_terms = cast_pointer(subtree_terms, (depth * point_count + point_index) * row_count, np.float64)
        parent_sums = cast_pointer(path.sums, ((depth - 1) * point_count + point_index) * row_count, np.float64)
        for row in range(row_count):
            subtree_sum = node_terms[row] * multiplier
            off_path_factor = diverging_factor if previous_one_fractions[row] else 0.0
            factor = on_path_factor if one_fractions[row] else off_path_factor
            shap_values[row] += subtree_sum * factor
            parent_sums[row] += subtree_sum


@jit_kernel
def _add_shap_values(
    forest_arrays: Forest, codes: np.ndarray, feature_groups: np.ndarray, path_arrays: _PathStack, out: np.ndarray
) -> None:
    """Add SHAP values to `out`, of shape (output_count, group_count, row_count). `codes` is column-major."""
    forest = to_pointers(forest_arrays)
    path = to_pointers(path_arrays)
    point_count = len(path_arrays.points)
    output_count, group_count, row_count = out.shape
    for tree_index in range(len(forest_arrays.node_offsets) - 1):
        start_output, stop_output = get_output_range(forest, tree_index, output_count)
        for output_index in range(start_output, stop_output):
            path.node_indices[0] = forest.node_offsets[tree_index]
            path.visited_child_counts[0] = 0
            depth = np.int64(0)
            while True:
                node = forest.nodes[path.node_indices[depth]]
                if get_child_offset(node) and path.visited_child_counts[depth] < 2:
                    depth += 1
                    _push_child(
                        forest,
                        to_pointers(codes),
                        feature_groups[get_feature_index(node)],
                        path,
                        depth,
                        point_count,
                        row_count,
                    )
                    continue
                if depth == 0:
                    break
                subtree_terms = path.sums
                multiplier = 1.0
                if not get_child_offset(node):
                    subtree_terms = path.products
                    value_index = forest.value_offsets[tree_index] + get_threshold_code(node)
                    multiplier = forest.leaf_values[value_index * output_count + output_index]
                group_offset = (output_index * group_count + path.groups[depth]) * row_count
                shap_values = cast_pointer(to_pointers(out), group_offset, np.float64)
                _pop_child(path, depth, point_count, row_count, subtree_terms, multiplier, shap_values)
                depth -= 1
                path.visited_child_counts[depth] += 1
