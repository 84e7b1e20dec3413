"""The tree ensemble format that random forests and gradient boosting share, and operations on it.

A `Forest` stores all trees in flat arrays, delimited by offsets as in a CSR matrix. Within a tree the root is first and
every parent precedes its children. `nodes.py` describes the encoding of a node. The prediction for a row is the sum of
the leaf values that it reaches, divided by `divisor`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.intrinsics import Pointer, select_branchless, to_pointers
from latewood.trees.nodes import (
    get_child_offset,
    get_feature_index,
    get_missing_goes_right,
    get_threshold_code,
    pack_node,
)
from latewood.trees.ranks import Cuts

_CAPACITY_MARGIN = 1.2  # Over the extrapolated array size. Pages that are never written use no physical memory.


class Forest(NamedTuple):
    """An ensemble of binary decision trees.

    Attributes:
        nodes: Packed nodes, int64 of shape (node_count,).
        node_weights: Training weight that reached each node, float32 of shape (node_count,). Prediction ignores it.
        leaf_values: Float64 of shape (value_count, output_count). Several leaves may refer to one row.
        node_offsets: Start of each tree in `nodes`, shape (tree_count + 1,).
        value_offsets: Start of each tree in `leaf_values`, shape (tree_count + 1,).
        thresholds: The per-feature split thresholds that the nodes' threshold codes refer to.
        divisor: Divides the sum of leaf values: the tree count for a random forest, and 1 for boosting.
    """

    nodes: np.ndarray
    node_weights: np.ndarray
    leaf_values: np.ndarray
    node_offsets: np.ndarray
    value_offsets: np.ndarray
    thresholds: Cuts
    divisor: float

    @property
    def tree_count(self) -> int:
        return len(self.node_offsets) - 1

    @property
    def feature_count(self) -> int:
        return len(self.thresholds.offsets) - 1

    @property
    def output_count(self) -> int:
        return self.leaf_values.shape[1]

    def slice_trees(self, start: int, stop: int) -> "Forest":
        """Return trees `start` to `stop` (exclusive) as a forest with the same thresholds and divisor."""
        node_slice = slice(self.node_offsets[start], self.node_offsets[stop])
        value_slice = slice(self.value_offsets[start], self.value_offsets[stop])
        return self._replace(
            nodes=self.nodes[node_slice],
            node_weights=self.node_weights[node_slice],
            leaf_values=self.leaf_values[value_slice],
            node_offsets=self.node_offsets[start : stop + 1] - node_slice.start,
            value_offsets=self.value_offsets[start : stop + 1] - value_slice.start,
        )


def concatenate_forests(forests: Iterable[Forest], tree_count: int, divisor: float) -> Forest:
    """Concatenate forests, without changing their threshold codes.

    Args:
        forests: At least one forest. Each is copied as it is yielded, so that a generator can reuse its memory.
        tree_count: Total number of trees, from which the size of the result is extrapolated.
        divisor: Divisor of the result.

    Returns:
        A forest with the thresholds of the last input, which is only valid if all inputs have the same thresholds.
    """
    node_offsets = [0]
    value_offsets = [0]
    buffers: list[np.ndarray] = []
    for forest in forests:
        arrays = (forest.nodes, forest.node_weights, forest.leaf_values)
        start_offsets = (node_offsets[-1], node_offsets[-1], value_offsets[-1])
        node_offsets += (forest.node_offsets[1:] + node_offsets[-1]).tolist()
        value_offsets += (forest.value_offsets[1:] + value_offsets[-1]).tolist()
        if not buffers:
            buffers = [array[:0] for array in arrays]
        for index, (array, start) in enumerate(zip(arrays, start_offsets, strict=True)):
            end = start + len(array)
            if end > len(buffers[index]):
                capacity = int(_CAPACITY_MARGIN * end * tree_count / (len(node_offsets) - 1))
                previous_buffer = buffers[index]
                buffers[index] = np.empty((capacity, *array.shape[1:]), array.dtype)
                buffers[index][:start] = previous_buffer[:start]
            buffers[index][start:end] = array
    nodes, node_weights, leaf_values = buffers
    return Forest(
        nodes=nodes[: node_offsets[-1]],
        node_weights=node_weights[: node_offsets[-1]],
        leaf_values=leaf_values[: value_offsets[-1]],
        node_offsets=np.array(node_offsets),
        value_offsets=np.array(value_offsets),
        thresholds=forest.thresholds,
        divisor=divisor,
    )


def merge_forests(forests: Sequence[Forest], divisor: float) -> Forest:
    """Concatenate forests that have the same features but possibly different thresholds.

    The result has the given `divisor`, and holds only the thresholds that some node uses.
    """
    # One entry per threshold of each forest: 0 if unused, else 1, which the loop replaces with its merged code.
    code_maps = [mark_used_thresholds(forest) for forest in forests]
    merged_thresholds = []
    for feature_index in range(forests[0].feature_count):
        code_map_views = [
            Cuts(code_map, forest.thresholds.offsets).get_feature_thresholds(feature_index)
            for forest, code_map in zip(forests, code_maps, strict=True)
        ]
        used_thresholds = [
            forest.thresholds.get_feature_thresholds(feature_index)[view > 0]
            for forest, view in zip(forests, code_map_views, strict=True)
        ]
        merged_thresholds.append(np.unique(np.concatenate(used_thresholds)))
        for view, thresholds in zip(code_map_views, used_thresholds, strict=True):
            view[view > 0] = np.searchsorted(merged_thresholds[-1], thresholds) + 1
    merged = concatenate_forests(forests, sum(forest.tree_count for forest in forests), divisor)
    start = 0
    for forest, code_map in zip(forests, code_maps, strict=True):
        _remap_threshold_codes(merged.nodes[start : start + len(forest.nodes)], forest.thresholds.offsets, code_map)
        start += len(forest.nodes)
    return merged._replace(thresholds=Cuts.from_arrays(merged_thresholds))


@jit_inline
def get_threshold_index(node: int, threshold_offsets: Pointer) -> int:
    """Return the index in `Cuts.values` of the threshold of the packed `node`.

    `threshold_offsets` is `Cuts.offsets`. The result is -1 for a leaf or a missing-versus-present split.
    """
    has_threshold = (get_child_offset(node) != 0) & (get_threshold_code(node) != 0)
    return select_branchless(
        has_threshold, threshold_offsets[max(get_feature_index(node), 0)] + get_threshold_code(node) - 1, -1
    )


def mark_used_thresholds(forest: Forest) -> np.ndarray:
    """Return an int32 array like `forest.thresholds.values`, with 1 where some node uses the threshold, else 0."""
    is_used = np.zeros(len(forest.thresholds.values) + 1, np.int32)  # Entry 0 absorbs nodes without a threshold.
    _fill_used_flags(forest.nodes, forest.thresholds.offsets, is_used)
    return is_used[1:]


@jit_kernel
def _fill_used_flags(nodes: np.ndarray, threshold_offsets: np.ndarray, is_used: np.ndarray) -> None:
    for node in nodes:
        is_used[get_threshold_index(node, threshold_offsets) + 1] = 1


@jit_kernel
def _remap_threshold_codes(nodes: np.ndarray, threshold_offsets: np.ndarray, code_map: np.ndarray) -> None:
    for node_index, node in enumerate(nodes):
        if get_threshold_index(node, threshold_offsets) >= 0:
            new_code = np.int64(code_map[get_threshold_index(node, threshold_offsets)])
            nodes[node_index] = pack_node(
                get_feature_index(node), get_missing_goes_right(node), get_child_offset(node), new_code
            )


@jit_inline
def get_output_range(forest: Forest, tree_index: int, output_count: int) -> tuple[int, int]:
    """Return the start and exclusive stop of the outputs for which a tree has a nonzero leaf value.

    A boosted tree usually contributes to one class only, so callers skip the others. If all its values are zero, the
    range is empty.

    Args:
        forest: The trees, as pointers.
        tree_index: The tree whose leaf values are scanned.
        output_count: Number of columns of `forest.leaf_values`, which a pointer does not record.
    """
    start = output_count
    stop = 0
    for value_index in range(forest.value_offsets[tree_index], forest.value_offsets[tree_index + 1]):
        for output_index in range(output_count):
            if forest.leaf_values[value_index * output_count + output_index] != 0:
                start = min(start, output_index)
                stop = max(stop, output_index + 1)
        if stop - start == output_count:
            break
    return start, stop


def compute_node_means(forest: Forest) -> np.ndarray:
    """Return the weighted mean of the leaf values below each node of `forest`, shape (node_count, output_count)."""
    means = np.empty((len(forest.nodes), forest.output_count))
    _fill_node_means(forest, forest.output_count, means)
    return means


@jit_kernel
def _fill_node_means(forest_arrays: Forest, output_count: int, means_array: np.ndarray) -> None:
    forest = to_pointers(forest_arrays)
    means = to_pointers(means_array)
    for tree_index in range(len(forest_arrays.node_offsets) - 1):
        for node_index in range(forest.node_offsets[tree_index + 1] - 1, forest.node_offsets[tree_index] - 1, -1):
            left_index = node_index + get_child_offset(forest.nodes[node_index])
            for output_index in range(output_count):
                if left_index == node_index:
                    value_index = forest.value_offsets[tree_index] + get_threshold_code(forest.nodes[node_index])
                    mean = forest.leaf_values[value_index * output_count + output_index]
                else:
                    left_fraction = forest.node_weights[left_index] / (
                        np.float64(forest.node_weights[left_index]) + forest.node_weights[left_index + 1]
                    )
                    left_mean = means[left_index * output_count + output_index]
                    right_mean = means[(left_index + 1) * output_count + output_index]
                    mean = left_fraction * left_mean + (1 - left_fraction) * right_mean
                means[node_index * output_count + output_index] = mean


def compute_node_depths(forest: Forest) -> np.ndarray:
    """Return the depth of each node of `forest`, shape (node_count,). A root has depth 0."""
    depths = np.zeros(len(forest.nodes), np.int32)
    level_indices = forest.node_offsets[:-1]
    depth = 0
    while len(level_indices):
        depths[level_indices] = depth
        left_indices = level_indices + get_child_offset(forest.nodes[level_indices])
        left_indices = left_indices[left_indices > level_indices]
        level_indices = np.concatenate([left_indices, left_indices + 1])
        depth += 1
    return depths


def compute_median_depth(forest: Forest) -> float:
    """Return the median, over the trees of `forest`, of the depth of the deepest leaf."""
    return float(np.median(np.maximum.reduceat(compute_node_depths(forest), forest.node_offsets[:-1])))


def compute_impurity_importance(forest: Forest, uses_entropy: bool) -> np.ndarray:
    """Return the mean decrease in impurity (MDI) of each feature, normalized per tree and then overall.

    Args:
        forest: A random forest.
        uses_entropy: Whether the impurity is entropy. Otherwise it is squared error, which for classes is Gini.

    Returns:
        Shape (feature_count,). Sums to 1, or is all zero if no split has a gain.
    """
    importances = np.zeros(forest.feature_count)
    for tree_index in range(forest.tree_count):
        tree = forest.slice_trees(tree_index, tree_index + 1)
        means = compute_node_means(tree)
        parent_indices = np.flatnonzero(get_child_offset(tree.nodes))
        left_indices = parent_indices + get_child_offset(tree.nodes[parent_indices])
        gains = np.zeros(len(parent_indices))
        for child_indices in (left_indices, left_indices + 1):
            child_means = means[child_indices]
            parent_means = means[parent_indices]
            if uses_entropy:
                divergence = child_means * np.log(
                    np.divide(child_means, parent_means, out=np.ones_like(child_means), where=child_means > 0)
                )
            else:
                divergence = (child_means - parent_means) ** 2
            gains += tree.node_weights[child_indices] * divergence.sum(axis=1)
        if gains.sum() > 0:
            importances += (
                np.bincount(get_feature_index(tree.nodes[parent_indices]), gains, forest.feature_count) / gains.sum()
            )
    return importances / (importances.sum() or 1.0)


def find_validation_error(forest: Forest) -> str | None:
    """Return the reason why a forest from a file is unsafe to traverse, or None. The kernels do not check bounds."""
    array_specs = [
        (forest.node_offsets, forest.nodes, np.int64, 1),
        (forest.node_offsets, forest.node_weights, np.float32, 1),
        (forest.value_offsets, forest.leaf_values, np.float64, 2),
        (forest.thresholds.offsets, forest.thresholds.values, np.float64, 1),
    ]
    for offsets, array, dtype, ndim in array_specs:
        if offsets.dtype != np.int64 or offsets.ndim != 1 or array.dtype != dtype or array.ndim != ndim:
            return "an array has the wrong type"
        if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != len(array) or (offsets[1:] < offsets[:-1]).any():
            return "an array has the wrong length"
        if not array.flags.c_contiguous:
            return "an array has the wrong order"
    if len(forest.value_offsets) != len(forest.node_offsets) or not np.diff(forest.node_offsets).all():
        return "a tree is empty"
    if not (np.isfinite(forest.leaf_values).all() and np.isfinite(forest.divisor) and forest.divisor > 0):
        return "a leaf's value is not a number"
    if not _is_well_formed(forest, np.zeros(len(forest.nodes), np.uint8)):
        return "a node points outside its tree"
    return None


@jit_kernel
def _is_well_formed(forest: Forest, has_parent: np.ndarray) -> bool:
    """Return whether each tree is a binary tree whose indices are in bounds. `has_parent` must be all zero."""
    threshold_offsets = forest.thresholds.offsets
    for tree_index in range(len(forest.node_offsets) - 1):
        root_index = forest.node_offsets[tree_index]
        end_index = forest.node_offsets[tree_index + 1]
        for node_index in range(root_index, end_index):
            node = forest.nodes[node_index]
            left_index = node_index + get_child_offset(node)
            feature_index = get_feature_index(node)
            if (
                feature_index >= len(threshold_offsets) - 1
                or (feature_index < 0) != (left_index == node_index)
                or has_parent[node_index] != (node_index > root_index)
                or not forest.node_weights[node_index] > 0
            ):
                return False
            if left_index == node_index:
                if (
                    get_missing_goes_right(node)
                    or get_threshold_code(node)
                    >= forest.value_offsets[tree_index + 1] - forest.value_offsets[tree_index]
                ):
                    return False
            elif (
                left_index + 1 >= end_index
                or has_parent[left_index]
                or has_parent[left_index + 1]
                or get_threshold_code(node) > threshold_offsets[feature_index + 1] - threshold_offsets[feature_index]
            ):
                return False
            else:
                has_parent[left_index] = 1
                has_parent[left_index + 1] = 1
    return True
