"""Depth-first growth of random forest trees (CART), for regression and classification.

A node is a contiguous range of the row arrays in `GrowerWorkspace`, and pending nodes are on a stack. Each node is
summarized (`node_stats.py`), searched for the best split among a random sample of features (`splitter.py`), and then
partitioned (`partition.py`) or written as a leaf (`leaves.py`). A feature that is constant in a node is cleared from
the node's `nonconstant_bitset`, which its descendants inherit.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.bagging.criteria import NO_SPLIT_GAIN
from latewood.trees.bagging.leaves import write_leaf_values
from latewood.trees.bagging.node_stats import (
    has_third_class,
    quantize_classification_node,
    quantize_regression_node,
    summarize_node,
)
from latewood.trees.bagging.partition import assign_sides, partition_rows, split_two_rows
from latewood.trees.bagging.splitter import SplitRecord, find_best_batch_split, make_null_split
from latewood.trees.bagging.workspace import FEATURE_SAMPLE_CACHE_SIZE, GrowerWorkspace, QuantizedNode, TreeParams
from latewood.trees.intrinsics import (
    Pointer,
    cast_pointer,
    count_trailing_zeros,
    disable_unrolling,
    prefetch,
    to_pointers,
)
from latewood.trees.nodes import pack_leaf, pack_node
from latewood.trees.ranks import RankedMatrix, get_packed_code
from latewood.trees.sampling import RowSampler, generate_random_index, sample_rows, sample_without_replacement
from latewood.trees.simd import LANE_COUNT, broadcast_int32, store_vector

_MIN_ROWS_FOR_NEW_SAMPLE = 32  # Smaller nodes reuse a cached feature sample, which is much cheaper.
_COUNT_BITMASK = 2**10 - 1  # The low bits of a weight sum that count rows. More would cost too much weight precision.


class TreeTargets(NamedTuple):
    """The targets of the training rows in two representations, each of shape (row_count,)."""

    leaf_targets: np.ndarray  # Float64 targets, from which leaf values are computed.
    split_targets: np.ndarray  # Float32 class indices, or centered and scaled targets, for the split search.


class ForestBuffers(NamedTuple):
    """Preallocated output arrays for a batch of trees, laid out as in `Forest` but with each tree's end offsets."""

    nodes: np.ndarray
    node_weights: np.ndarray
    leaf_values: np.ndarray
    node_end_offsets: np.ndarray
    value_end_offsets: np.ndarray


@jit_inline
def _sample_candidate_features(
    workspace: GrowerWorkspace,
    feature_count: int,
    max_features: int,
    row_count: int,
    sample_count: int,
    nonconstant_bitset: Pointer,
) -> tuple[int, int]:
    """Sample `max_features` features and write the nonconstant ones, ascending, to `workspace.candidate_features`.

    Returns:
        The number of candidates, and the updated `sample_count`: the number of samples generated for this tree.
    """
    if row_count >= _MIN_ROWS_FOR_NEW_SAMPLE or sample_count < FEATURE_SAMPLE_CACHE_SIZE // 8:
        cache_index = sample_count & (FEATURE_SAMPLE_CACHE_SIZE - 1)
        sampled_bitset = cast_pointer(
            workspace.feature_sample_cache, cache_index * workspace.bitset_word_count, np.int64
        )
        sample_count += 1
        for word_index in range(workspace.bitset_word_count):
            sampled_bitset[word_index] = -1 if max_features == feature_count else 0
        for position in range(max_features if max_features < feature_count else 0):
            feature_index = sample_without_replacement(
                workspace.rng_state, workspace.shuffled_features, position, feature_count
            )
            sampled_bitset[feature_index >> 6] |= 1 << (feature_index & 63)
    else:
        cache_index = generate_random_index(workspace.rng_state, min(sample_count, FEATURE_SAMPLE_CACHE_SIZE))
        sampled_bitset = cast_pointer(
            workspace.feature_sample_cache, cache_index * workspace.bitset_word_count, np.int64
        )
    candidate_count = np.int64(0)
    for word_index in range(workspace.bitset_word_count):
        bits = sampled_bitset[word_index] & nonconstant_bitset[word_index]
        while bits:
            workspace.candidate_features[candidate_count] = word_index * 64 + count_trailing_zeros(bits)
            candidate_count += 1
            bits &= bits - 1
    return candidate_count, sample_count


@jit_inline
def _find_any_split(
    ranked_matrix: RankedMatrix,
    workspace: GrowerWorkspace,
    feature_count: int,
    start_offset: int,
    row_count: int,
    nonconstant_bitset: Pointer,
) -> SplitRecord:
    """Return a split on a random nonconstant feature, or a null split. For two rows, every split is optimal."""
    for shuffle_position in range(feature_count):
        feature_index = np.int64(
            sample_without_replacement(
                workspace.rng_state, workspace.shuffled_features, shuffle_position, feature_count
            )
        )
        if nonconstant_bitset[feature_index >> 6] >> (feature_index & 63) & 1:
            bit_offset = ranked_matrix.bit_offsets[feature_index]
            bitmask = ranked_matrix.code_bitmasks[feature_index]
            first_code = get_packed_code(ranked_matrix, workspace.row_indices[start_offset], bit_offset, bitmask)
            for position in range(start_offset + 1, start_offset + row_count):
                code = get_packed_code(ranked_matrix, workspace.row_indices[position], bit_offset, bitmask)
                if code != first_code:
                    return SplitRecord(np.int64(0), feature_index, min(first_code, code), False)
            nonconstant_bitset[feature_index >> 6] &= ~(1 << (feature_index & 63))
    return make_null_split()


@jit_inline
def _find_best_split(
    ranked_matrix: RankedMatrix,
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    candidate_count: int,
    nonconstant_bitset: Pointer,
) -> SplitRecord:
    """Return the best split among the candidate features, choosing uniformly among batches that tie.

    As in scikit-learn, if all candidates are constant, one nonconstant feature is sampled and searched.
    """
    best_split = make_null_split()
    tie_count = np.int64(1)
    for is_fallback in range(2):
        for batch_start in range(0, candidate_count, LANE_COUNT):
            batch_size = min(LANE_COUNT, candidate_count - batch_start)
            split = find_best_batch_split(
                ranked_matrix, workspace, tree_params, node, batch_start, batch_size, nonconstant_bitset
            )
            tie_count = 1 if split.gain > best_split.gain else tie_count + (split.gain == best_split.gain)
            if split.gain >= best_split.gain and (
                tie_count == 1 or generate_random_index(workspace.rng_state, tie_count) == 0
            ):
                best_split = split
        if best_split.gain != NO_SPLIT_GAIN or is_fallback:
            break
        for position in range(candidate_count):
            feature_index = workspace.candidate_features[position]
            if nonconstant_bitset[feature_index >> 6] >> (feature_index & 63) & 1:
                return best_split
        fallback_split = _find_any_split(
            ranked_matrix,
            workspace,
            tree_params.allowed_feature_count,
            node.start_offset,
            node.row_count,
            nonconstant_bitset,
        )
        workspace.candidate_features[0] = fallback_split.feature_index
        candidate_count = np.int64(fallback_split.gain != NO_SPLIT_GAIN)
    return best_split


@jit_inline
def _balance_class_weights(row_count: int, labels: Pointer, class_count: int, workspace: GrowerWorkspace) -> None:
    """Scale `workspace.in_bag_weights` so that the classes in the sample have equal total weight."""
    class_weights = workspace.slot_weight_fractions  # Unused until the first node is quantized.
    for class_index in range(class_count):
        class_weights[class_index] = 0.0
    for row in range(row_count):
        class_weights[np.int64(labels[row])] += workspace.in_bag_weights[row]
    for row in range(row_count):
        workspace.in_bag_weights[row] *= row_count / class_count / max(class_weights[np.int64(labels[row])], 1.0)


@jit_inline
def _initialize_root(
    ranked_matrix: RankedMatrix,
    targets: TreeTargets,
    row_sampler: RowSampler,
    tree_params: TreeParams,
    workspace: GrowerWorkspace,
) -> int:
    """Sample a tree's rows into `workspace`, reset the feature sets, and return the number of distinct rows."""
    sample_rows(row_sampler, ranked_matrix.row_count, workspace.rng_state, workspace.in_bag_weights)
    if tree_params.uses_balanced_weights:
        _balance_class_weights(
            ranked_matrix.row_count, targets.leaf_targets, max(tree_params.class_count, 2), workspace
        )
    row_count = np.int64(0)
    for row in range(ranked_matrix.row_count):
        weight = workspace.in_bag_weights[row]
        target = targets.split_targets[row]
        # Branchless compaction: the next row overwrites one that is out of bag.
        workspace.row_indices[row_count] = row
        workspace.sample_weight[row_count] = weight
        workspace.targets[row_count] = target
        row_count = min(row_count + (weight > 0), row_sampler.sample_size)
    for word_index in range(workspace.bitset_word_count):
        workspace.nonconstant_bitsets[word_index] = 0
    for position in range(tree_params.allowed_feature_count):
        feature_index = tree_params.allowed_features[position]
        workspace.shuffled_features[position] = feature_index
        workspace.nonconstant_bitsets[feature_index >> 6] |= 1 << (feature_index & 63)
    return row_count


@jit_inline
def _push_node(
    workspace: GrowerWorkspace, stack_index: int, node_index: int, start_offset: int, row_count: int, depth: int
) -> None:
    entry = cast_pointer(workspace.node_stack, 4 * stack_index, np.int64)
    entry[0] = node_index
    entry[1] = start_offset
    entry[2] = row_count
    entry[3] = depth


@jit_kernel
def grow_trees(
    ranked_arrays: RankedMatrix,
    target_arrays: TreeTargets,
    row_sampler: RowSampler,
    param_arrays: TreeParams,
    seeds: np.ndarray,
    workspace_arrays: GrowerWorkspace,
    buffers: ForestBuffers,
    stop_flag: np.ndarray,
) -> None:
    """Grow one tree per seed into `buffers`.

    Args:
        ranked_arrays: The codes of the training rows.
        target_arrays: Their targets.
        row_sampler: Samples each tree's rows.
        param_arrays: The growth parameters.
        seeds: One uint64 per tree.
        workspace_arrays: Scratch memory that no other thread uses.
        buffers: Receives the trees.
        stop_flag: Another thread sets `stop_flag[0]` to cancel, which leaves `buffers` invalid.
    """
    ranked_matrix = to_pointers(ranked_arrays)
    targets = to_pointers(target_arrays)
    workspace = to_pointers(workspace_arrays)
    out = to_pointers(buffers)
    tree_params = to_pointers(param_arrays)
    next_node_index = value_offset = np.int64(0)
    for tree_index in range(len(seeds)):
        workspace.rng_state[0] = seeds[tree_index]
        leaf_values = cast_pointer(out.leaf_values, value_offset * max(tree_params.class_count, 1), np.float64)
        # A tree's first rows of values are the identity matrix: pure leaves share these one-hot rows.
        for position in range(tree_params.class_count * tree_params.class_count):
            leaf_values[position] = position % (tree_params.class_count + 1) == 0
        stack_top = feature_sample_count = np.int64(0)
        root_row_count = _initialize_root(ranked_matrix, targets, to_pointers(row_sampler), tree_params, workspace)
        _push_node(workspace, stack_top, next_node_index, np.int64(0), root_row_count, np.int64(0))
        next_node_index += 1
        value_count = tree_params.class_count
        while stack_top >= 0 and not stop_flag[0]:
            entry = cast_pointer(workspace.node_stack, 4 * stack_top, np.int64)
            nonconstant_bitset = cast_pointer(
                workspace.nonconstant_bitsets, stack_top * workspace.bitset_word_count, np.int64
            )
            node_index = entry[0]
            start_offset = entry[1]
            row_count = entry[2]
            depth = entry[3]
            summary = summarize_node(workspace, start_offset, row_count)
            out.node_weights[node_index] = summary.weight_sum
            # Pad with a row of the node, for vector loads that extend past its end.
            padding = broadcast_int32(workspace.row_indices[start_offset])
            store_vector(workspace.row_indices, start_offset + row_count, padding)

            if row_count < tree_params.min_samples_split or summary.target_range == 0 or depth == tree_params.max_depth:
                split = make_null_split()
            elif row_count == 2:
                split = _find_any_split(
                    ranked_matrix,
                    workspace,
                    tree_params.allowed_feature_count,
                    start_offset,
                    row_count,
                    nonconstant_bitset,
                )
            else:
                candidate_count, feature_sample_count = _sample_candidate_features(
                    workspace,
                    tree_params.allowed_feature_count,
                    tree_params.max_features,
                    row_count,
                    feature_sample_count,
                    nonconstant_bitset,
                )
                counts_in_weights = tree_params.min_samples_leaf > 1 and row_count <= _COUNT_BITMASK
                count_bitmask = _COUNT_BITMASK if counts_in_weights else 0
                # Gini impurity on two classes is equivalent to squared error on their indices.
                if tree_params.class_count and (
                    tree_params.uses_entropy or has_third_class(workspace, start_offset, row_count, summary)
                ):
                    node = quantize_classification_node(workspace, start_offset, row_count, summary, count_bitmask)
                else:
                    node = quantize_regression_node(workspace, start_offset, row_count, summary, count_bitmask)
                split = _find_best_split(
                    ranked_matrix, workspace, tree_params, node, candidate_count, nonconstant_bitset
                )
            if split.gain == NO_SPLIT_GAIN:
                value_index = write_leaf_values(
                    workspace,
                    tree_params,
                    targets.leaf_targets,
                    start_offset,
                    row_count,
                    summary,
                    leaf_values,
                    value_count,
                )
                out.nodes[node_index] = pack_leaf(value_index)
                value_count += value_index == value_count
                stack_top -= 1
                continue

            # Two-row nodes are a third of all splits, so their leaves are written without a partition.
            if row_count == 2 and not tree_params.class_count:
                threshold_code, first_goes_right = split_two_rows(
                    ranked_matrix, workspace, start_offset, split.feature_index
                )
                out.nodes[node_index] = pack_node(split.feature_index, 0, next_node_index - node_index, threshold_code)
                for position in (start_offset + first_goes_right, start_offset + 1 - first_goes_right):
                    out.node_weights[next_node_index] = workspace.sample_weight[position]
                    out.nodes[next_node_index] = pack_leaf(value_count)
                    leaf_values[value_count] = targets.leaf_targets[workspace.row_indices[position]]
                    next_node_index += 1
                    value_count += 1
                stack_top -= 1
                continue

            if row_count <= LANE_COUNT:  # Leaves will soon read these rows' scattered targets.
                for position in range(LANE_COUNT):
                    prefetch(targets.leaf_targets, workspace.row_indices[start_offset + position])
            right_count, threshold_code, missing_goes_right = assign_sides(
                ranked_matrix, workspace, start_offset, row_count, split
            )
            out.nodes[node_index] = pack_node(
                split.feature_index, missing_goes_right, next_node_index - node_index, threshold_code
            )
            smaller_count = min(right_count, row_count - right_count)
            is_left_smaller = 2 * right_count > row_count
            move_offset = start_offset + row_count + LANE_COUNT
            partition_rows(workspace, start_offset, row_count, move_offset, is_left_smaller)
            # The larger child replaces the node on the stack, and the smaller one is grown first.
            _push_node(
                workspace,
                stack_top,
                next_node_index + is_left_smaller,
                start_offset,
                row_count - smaller_count,
                depth + 1,
            )
            _push_node(
                workspace, stack_top + 1, next_node_index + 1 - is_left_smaller, move_offset, smaller_count, depth + 1
            )
            for word_index in range(workspace.bitset_word_count):
                disable_unrolling()
                nonconstant_bitset[workspace.bitset_word_count + word_index] = nonconstant_bitset[word_index]
            next_node_index += 2
            stack_top += 1
        value_offset += value_count
        out.node_end_offsets[tree_index] = next_node_index
        out.value_end_offsets[tree_index] = value_offset


@jit_kernel
def fill_in_bag_weights(row_sampler: RowSampler, seed: np.ndarray, in_bag_weights: np.ndarray) -> None:
    """Reproduce the row sample that `grow_trees` draws for one tree, before any balancing of classes.

    Args:
        row_sampler: The sampler of the fit.
        seed: The tree's seed, as a uint64 array of length 1. It is used as the random state, and so overwritten.
        in_bag_weights: Output, float64 of shape (row_count,). A row that is out of bag gets 0.
    """
    sample_rows(to_pointers(row_sampler), len(in_bag_weights), to_pointers(seed), to_pointers(in_bag_weights))
