"""Per-row feature attributions: path contributions (Saabas, 2014) and permutation effects.

Attributions are summed by *group*: `feature_groups[feature_index]` is a group index, so that all features derived from
one input column count as one. `features` has shape (row_count, feature_count), with NaN for missing values. The
kernels compare integer *codes* of those values (see `ranks.py`).
"""

import numpy as np

from latewood.core.executor import make_batch_slices, map_parallel
from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.forest import Forest, get_output_range
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling, select_branchless, to_pointers
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code
from latewood.trees.predictor import encode_features


def compute_path_contributions(
    forest: Forest, node_means: np.ndarray, features: np.ndarray, feature_groups: np.ndarray, thread_count: int
) -> np.ndarray:
    """Attribute the change in node mean at each split on a row's decision path to the split feature's group.

    Args:
        forest: The trees to explain.
        node_means: The result of `compute_node_means(forest)`.
        features: The rows to explain.
        feature_groups: Group index of each feature.
        thread_count: Maximum number of threads.

    Returns:
        Shape (row_count, group_count, output_count). Summed over groups, it is the prediction minus the forest's mean.
    """
    codes = encode_features(forest, features)
    contributions = np.zeros((len(codes), feature_groups.max() + 1, forest.output_count))
    batch_size = min(8192, max(64, -(-len(codes) // thread_count)))
    map_parallel(
        lambda row_slice: _add_path_contributions(
            forest,
            node_means,
            codes[row_slice],
            feature_groups,
            np.empty(batch_size, np.int64),
            contributions[row_slice],
        ),
        make_batch_slices(len(codes), batch_size),
        thread_count,
    )
    return contributions / forest.divisor


def compute_permutation_effects(
    forest: Forest, features: np.ndarray, donor_indices: np.ndarray, feature_groups: np.ndarray, thread_count: int
) -> np.ndarray:
    """Compute the change in each prediction when one group of features takes its values from another row.

    A tree is traversed again only if the substitution changes the path, and only from the node where it does.

    Args:
        forest: The trees to explain.
        features: The rows to explain.
        donor_indices: For each row, the index of the row that supplies the substituted values.
        feature_groups: Group index of each feature.
        thread_count: Maximum number of threads.

    Returns:
        The new prediction minus the original one, shape (row_count, group_count, output_count).
    """
    codes = encode_features(forest, features)
    donor_codes = codes[donor_indices]
    effects = np.zeros((len(codes), feature_groups.max() + 1, forest.output_count))

    def process_batch(row_slice: slice) -> None:
        _add_permutation_effects(
            forest,
            codes[row_slice],
            donor_codes[row_slice],
            feature_groups,
            np.empty(effects.shape[1], np.int64),
            effects[row_slice],
        )

    map_parallel(process_batch, make_batch_slices(len(codes), -(-len(codes) // thread_count)), thread_count)
    return effects / forest.divisor


@jit_inline
def get_child_side(node: int, code: int) -> int:
    """Return 0 if a row with this feature `code` goes to the left child of `node`, and 1 if it goes to the right."""
    return (code > get_threshold_code(node)) | ((code == 0) & get_missing_goes_right(node))


@jit_inline
def _find_leaf_values(
    forest: Forest,
    tree_index: int,
    node_index: int,
    row_codes: np.ndarray,
    donor_codes: np.ndarray,
    feature_groups: np.ndarray,
    permuted_group: int,
    output_count: int,
) -> Pointer:
    """Return a pointer to the leaf values reached from `node_index` with `donor_codes` for `permuted_group`."""
    while get_child_offset(forest.nodes[node_index]):
        node = forest.nodes[node_index]
        feature_index = get_feature_index(forest.nodes[node_index])
        is_permuted = feature_groups[feature_index] == permuted_group
        code = select_branchless(is_permuted, donor_codes[feature_index], row_codes[feature_index])
        node_index += get_child_offset(node) + get_child_side(node, code)
    value_index = forest.value_offsets[tree_index] + get_threshold_code(forest.nodes[node_index])
    return cast_pointer(forest.leaf_values, value_index * output_count, np.float64)


@jit_kernel
def _add_path_contributions(
    forest_arrays: Forest,
    means_array: np.ndarray,
    codes_array: np.ndarray,
    groups_array: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add path contributions to `out`, interleaving the rows' traversals of each tree to hide memory latency.

    Each entry of `scratch` packs a node index above a 16-bit row index.
    """
    forest = to_pointers(forest_arrays)
    node_means = to_pointers(means_array)
    feature_groups = to_pointers(groups_array)
    codes = to_pointers(codes_array)
    traversals = to_pointers(scratch)
    contributions = to_pointers(out)
    feature_count = codes_array.shape[1]
    row_count, group_count, output_count = out.shape
    for tree_index in range(len(forest_arrays.node_offsets) - 1):
        start_output, stop_output = get_output_range(forest, tree_index, output_count)
        for row in range(row_count):
            traversals[row] = forest.node_offsets[tree_index] << 16 | row
        active_count = row_count if get_child_offset(forest.nodes[forest.node_offsets[tree_index]]) else 0
        while active_count:
            remaining_count = np.int64(0)
            for slot in range(active_count):
                disable_unrolling()
                node_index = traversals[slot] >> 16
                row = traversals[slot] & 0xFFFF
                node = forest.nodes[node_index]
                child_index = (
                    node_index
                    + get_child_offset(node)
                    + get_child_side(node, codes[row * feature_count + get_feature_index(node)])
                )
                contribution_index = row * group_count + feature_groups[get_feature_index(node)]
                if output_count == 1:
                    contributions[contribution_index] += node_means[child_index] - node_means[node_index]
                else:
                    for output_index in range(start_output, stop_output):
                        disable_unrolling()
                        mean_change = (
                            node_means[child_index * output_count + output_index]
                            - node_means[node_index * output_count + output_index]
                        )
                        contributions[contribution_index * output_count + output_index] += mean_change
                traversals[remaining_count] = child_index << 16 | row
                remaining_count += get_child_offset(forest.nodes[child_index]) != 0
            active_count = remaining_count


@jit_kernel
def _add_permutation_effects(
    forest_arrays: Forest,
    codes: np.ndarray,
    donor_codes: np.ndarray,
    feature_groups: np.ndarray,
    last_traversal_ids: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add permutation effects to `out`. `last_traversal_ids` limits each group to one effect per row and tree."""
    forest = to_pointers(forest_arrays)
    row_count, group_count, output_count = out.shape
    for group in range(group_count):
        last_traversal_ids[group] = -1
    for tree_index in range(len(forest_arrays.node_offsets) - 1):
        for row in range(row_count):
            traversal_id = tree_index * row_count + row
            node_index = forest.node_offsets[tree_index]
            original_values = _find_leaf_values(
                forest, tree_index, node_index, codes[row], donor_codes[row], feature_groups, np.int64(-1), output_count
            )
            while get_child_offset(forest.nodes[node_index]):
                node = forest.nodes[node_index]
                group = feature_groups[get_feature_index(node)]
                side = get_child_side(node, codes[row, get_feature_index(node)])
                if (
                    side != get_child_side(node, donor_codes[row, get_feature_index(node)])
                    and last_traversal_ids[group] != traversal_id
                ):
                    last_traversal_ids[group] = traversal_id
                    permuted_values = _find_leaf_values(
                        forest,
                        tree_index,
                        node_index,
                        codes[row],
                        donor_codes[row],
                        feature_groups,
                        group,
                        output_count,
                    )
                    for output_index in range(output_count):
                        out[row, group, output_index] += permuted_values[output_index] - original_values[output_index]
                node_index += get_child_offset(node) + side
