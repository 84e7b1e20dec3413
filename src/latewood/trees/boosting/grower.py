"""Best-first (leaf-wise) growth of one gradient boosting tree.

The tree is a record array of `NODE_DTYPE`. Each node owns two ranges of `row_indices`: its in-bag rows, which determine
the splits, and its out-of-bag (`oob`) rows, which only follow them. Every row therefore ends in a leaf's range, and the
raw scores are updated without traversing the tree.

A leaf that can still be split caches its histograms in a *slot* of the histogram pool, if one is free. When it is
split, only the smaller child's histograms are built, and the larger child's are obtained by subtraction.
"""

# mypy: disable-error-code="arg-type, assignment, return-value"
from typing import Any, NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.boosting.histogram import (
    HistogramBuilder,
    SplitContext,
    build_histograms,
    compute_node_value,
    find_best_split,
    get_slot_pointer,
    pad_bin_count,
    subtract_histograms,
    unpack_hessian,
)
from latewood.trees.intrinsics import (
    Pointer,
    cast_pointer,
    count_set_bits,
    count_trailing_zeros,
    disable_unrolling,
    to_pointers,
)
from latewood.trees.sampling import generate_random_index
from latewood.trees.simd import (
    COMPRESS_PERMUTATIONS,
    LANE_COUNT,
    broadcast_float32,
    gather_strided_int32,
    load_vector,
    permute_lanes,
    reduce_max,
    select_max,
    store_vector,
    to_bitmask,
)

NODE_DTYPE = np.dtype(
    [
        ("start_offset", np.int64),  # Range of the in-bag rows in `row_indices`.
        ("row_count", np.int64),
        ("oob_start_offset", np.int64),  # Range of the out-of-bag rows.
        ("oob_row_count", np.int64),
        ("pair_sum", np.int64),  # Packed gradient and hessian sums (see `histogram.py`).
        ("slot", np.int64),  # Index in the histogram pool, or -1.
        ("left_index", np.int64),  # 0 for a leaf. The right child follows the left.
        ("feature_index", np.int64),  # This field and the next three describe the best split, as in `SplitInfo`.
        ("threshold_code", np.int64),
        ("missing_goes_right", np.int64),
        ("left_pair_sum", np.int64),
        ("lower_bound", np.float64),  # Bounds on `value` from monotonic constraints.
        ("upper_bound", np.float64),
        ("value", np.float64),
        ("weight_sum", np.float64),
    ],
    align=True,
)
SCRATCH_SLOT_COUNT = 2  # The first slots of the pool are temporary storage for two children when no slot is free.


class TreeGrowerState(NamedTuple):
    """The parameters and scratch arrays for growing a tree, reused for every tree of a fit."""

    column_major_codes: np.ndarray
    row_count: int
    row_indices: np.ndarray
    partition_buffer: np.ndarray  # Holds the right child's rows during a partition.
    gradient_pairs: np.ndarray  # The packed gradient and hessian of each row.
    split_gains: np.ndarray  # Per node, the gain of its best split if it is a splittable leaf, else 0.
    free_slots: np.ndarray  # A stack of slot indices.
    slot_count: int
    max_leaf_nodes: int
    min_samples_leaf: int
    has_monotonic_constraints: bool
    uses_random_thresholds: bool
    rng_state: np.ndarray


@jit_inline
def sample_features(builder: HistogramBuilder, rng_state: Pointer) -> None:
    """Sample a tree's features into `builder`, and compute their offsets within a histogram slot.

    The sample is uniform (Knuth's Algorithm S), and is drawn with `rng_state`. It is in ascending order, so that a
    histogram pass reads adjacent bytes of a row.
    """
    selected_count = 0
    for feature_index in range(builder.feature_count):
        if (
            generate_random_index(rng_state, builder.feature_count - feature_index)
            < builder.sampled_feature_count - selected_count
        ):
            builder.sampled_features[selected_count] = feature_index
            builder.feature_offsets[selected_count + 1] = builder.feature_offsets[selected_count] + pad_bin_count(
                builder.bin_counts[feature_index]
            )
            selected_count += 1


@jit_inline
def grow_tree(
    grower: TreeGrowerState, builder: HistogramBuilder, in_bag_count: int, l2_regularization: float, nodes: np.ndarray
) -> int:
    """Grow a tree into `nodes` and return its node count.

    Args:
        grower: Holds the gradient pairs, and `row_indices` with the in-bag rows first.
        builder: Holds the tree's sampled features.
        in_bag_count: Number of in-bag rows.
        l2_regularization: L2 penalty, in quantized hessian units.
        nodes: Output. Each node's `value` is its Newton step, in quantized gradient units per quantized hessian unit.
    """
    root = nodes[0]
    root.start_offset = 0
    root.row_count = in_bag_count
    root.oob_start_offset = in_bag_count
    root.oob_row_count = grower.row_count - in_bag_count
    root.lower_bound = -np.inf
    root.upper_bound = np.inf
    root.slot = -1
    pair_sum = 0
    for position in range(in_bag_count):
        disable_unrolling()
        pair_sum += grower.gradient_pairs[grower.row_indices[position]]
    root.pair_sum = pair_sum
    free_slot_count = grower.slot_count - SCRATCH_SLOT_COUNT
    for slot in range(free_slot_count):
        grower.free_slots[slot] = grower.slot_count - 1 - slot
    for position in range(0, 2 * grower.max_leaf_nodes, LANE_COUNT):
        store_vector(grower.split_gains, position, broadcast_float32(0.0))

    # Each iteration evaluates the new nodes (the root, later two children) and then splits the best leaf.
    # The smaller child is evaluated first, so that the larger can subtract it from the histograms in the parent's slot.
    node_count = np.int64(1)
    smaller_index = np.int64(0)
    new_node_count = 1
    parent_slot = -1
    while True:
        can_split = node_count < 2 * grower.max_leaf_nodes - 1
        larger_index = node_count - 1 if smaller_index == node_count - 2 else node_count - new_node_count
        can_split &= nodes[larger_index].row_count >= 2 * grower.min_samples_leaf
        for sibling_rank in range(new_node_count):
            node_index = larger_index if sibling_rank else smaller_index
            node = nodes[node_index]
            min_hessian = (grower.min_samples_leaf - 0.5) * unpack_hessian(node.pair_sum) / node.row_count
            context = SplitContext(
                node.pair_sum,
                min_hessian,
                l2_regularization,
                grower.has_monotonic_constraints,
                node.lower_bound,
                node.upper_bound,
            )
            node.left_index = 0
            node.value = compute_node_value(node.pair_sum, context)
            node.slot = -1
            if not can_split:
                continue
            if sibling_rank and parent_slot >= 0:
                node.slot = parent_slot
                subtract_histograms(
                    builder,
                    get_slot_pointer(builder, parent_slot),
                    get_slot_pointer(builder, nodes[smaller_index].slot),
                )
            else:
                node.slot = grower.free_slots[free_slot_count - 1] if free_slot_count else sibling_rank
                free_slot_count = max(free_slot_count - 1, 0)
                row_indices = cast_pointer(grower.row_indices, node.start_offset, np.int32)
                build_histograms(
                    builder, row_indices, node.row_count, grower.gradient_pairs, get_slot_pointer(builder, node.slot)
                )
            if node.row_count >= 2 * grower.min_samples_leaf:
                split = find_best_split(
                    builder,
                    get_slot_pointer(builder, node.slot),
                    context,
                    grower.uses_random_thresholds,
                    grower.rng_state,
                )
                grower.split_gains[node_index] = split.gain
                node.feature_index = split.feature_index
                node.threshold_code = split.threshold_code
                node.missing_goes_right = split.missing_goes_right
                node.left_pair_sum = split.left_pair_sum
        if not can_split and parent_slot >= 0:
            nodes[larger_index].slot = parent_slot
        # Release the slots of new leaves that cannot be split.
        for node_index in range(node_count - new_node_count, node_count):
            if nodes[node_index].slot >= SCRATCH_SLOT_COUNT and grower.split_gains[node_index] == 0:
                grower.free_slots[free_slot_count] = nodes[node_index].slot
                free_slot_count += 1

        best_index = _find_best_leaf(grower, node_count)
        if best_index < 0 or node_count == 2 * grower.max_leaf_nodes - 1:
            return node_count
        grower.split_gains[best_index] = 0.0
        _split_node(grower, builder, nodes, best_index, node_count, l2_regularization)
        parent_slot = nodes[best_index].slot if nodes[best_index].slot >= SCRATCH_SLOT_COUNT else -1
        smaller_index = node_count + (nodes[node_count + 1].row_count < nodes[node_count].row_count)
        node_count += 2
        new_node_count = 2


@jit_inline
def _find_best_leaf(grower: TreeGrowerState, node_count: int) -> int:
    """Return the index of the first leaf with the highest split gain, or -1 if no gain is positive."""
    max_gains = broadcast_float32(0.0)
    for position in range(0, node_count, LANE_COUNT):
        disable_unrolling()
        max_gains = select_max(max_gains, load_vector(grower.split_gains, position))
    max_gain = reduce_max(max_gains)
    if max_gain > 0:
        for position in range(0, node_count, LANE_COUNT):
            matching_lanes = to_bitmask(load_vector(grower.split_gains, position) == max_gain)
            if matching_lanes:
                return position + count_trailing_zeros(matching_lanes)
    return -1


@jit_inline
def _split_node(
    grower: TreeGrowerState,
    builder: HistogramBuilder,
    nodes: np.ndarray,
    node_index: int,
    left_index: int,
    l2_regularization: float,
) -> None:
    """Apply a node's best split, creating its children at `left_index` and `left_index + 1`."""
    node = nodes[node_index]
    left = nodes[left_index]
    right = nodes[left_index + 1]
    node.left_index = left_index
    left.pair_sum = node.left_pair_sum
    right.pair_sum = node.pair_sum - node.left_pair_sum
    left.row_count = _partition_rows(grower, node, node.start_offset, node.row_count)
    right.row_count = node.row_count - left.row_count
    if node.missing_goes_right < 0:  # No in-bag value is missing, so missing values go to the larger child.
        node.missing_goes_right = right.row_count > left.row_count
    left.oob_row_count = _partition_rows(grower, node, node.oob_start_offset, node.oob_row_count)
    right.oob_row_count = node.oob_row_count - left.oob_row_count
    left.start_offset = node.start_offset
    right.start_offset = node.start_offset + left.row_count
    left.oob_start_offset = node.oob_start_offset
    right.oob_start_offset = node.oob_start_offset + left.oob_row_count
    context = SplitContext(
        node.pair_sum, 0.0, l2_regularization, grower.has_monotonic_constraints, node.lower_bound, node.upper_bound
    )
    midpoint = (compute_node_value(left.pair_sum, context) + compute_node_value(right.pair_sum, context)) / 2
    _propagate_bounds(builder, nodes, node_index, midpoint)


@jit_inline
def _propagate_bounds(builder: HistogramBuilder, nodes: np.ndarray, node_index: int, midpoint: float) -> None:
    """Pass a node's bounds to its children. At a constrained split, `midpoint` separates the children's ranges."""
    node = nodes[node_index]
    # Threshold code 0 separates missing from present values. Missing values are unordered, so it is unconstrained.
    direction = builder.monotonic_constraints[node.feature_index] if node.threshold_code else 0
    lower_child = nodes[node.left_index + (direction < 0)]
    upper_child = nodes[node.left_index + (direction >= 0)]
    lower_child.lower_bound = node.lower_bound
    lower_child.upper_bound = midpoint if direction else node.upper_bound
    upper_child.lower_bound = midpoint if direction else node.lower_bound
    upper_child.upper_bound = node.upper_bound


@jit_inline
def _partition_rows(grower: TreeGrowerState, node: Any, start_offset: int, row_count: int) -> int:
    """Partition a range of `grower.row_indices` by the split of `node`, and return the number of rows that go left.

    The partition is stable, so row indices stay ascending and the codes are read in memory order.
    """
    row_indices = cast_pointer(grower.row_indices, start_offset, np.int32)
    codes = cast_pointer(grower.column_major_codes, node.feature_index * grower.row_count, np.uint8)
    missing_shift = np.int64(node.missing_goes_right > 0)  # Subtracting 1 wraps the missing code 0 around to 255.
    threshold_code = node.threshold_code - missing_shift
    left_count = 0
    permutations = to_pointers(COMPRESS_PERMUTATIONS)
    # A gather reads four bytes per code, which could pass the end of the array for the last three rows.
    vectorized_count = max(row_count - 3, 0) & -LANE_COUNT
    for position in range(0, vectorized_count, LANE_COUNT):
        disable_unrolling()
        row_vector = load_vector(row_indices, position)
        row_codes = gather_strided_int32(codes, cast_pointer(row_indices, position, np.int32), 1)
        left_bits = to_bitmask(((row_codes - missing_shift) & 255) < threshold_code + 1)
        store_vector(
            row_indices, left_count, permute_lanes(row_vector, load_vector(permutations, left_bits * LANE_COUNT))
        )
        right_rows = permute_lanes(row_vector, load_vector(permutations, (left_bits ^ 255) * LANE_COUNT))
        store_vector(grower.partition_buffer, position - left_count, right_rows)
        left_count += count_set_bits(left_bits)
    for position in range(vectorized_count, row_count):
        disable_unrolling()
        row = row_indices[position]
        row_indices[left_count] = row
        grower.partition_buffer[position - left_count] = row
        left_count += ((np.int64(codes[row]) - missing_shift) & 255) <= threshold_code
    # Append the right child's rows: full vectors, then the remainder.
    for position in range(0, row_count - left_count - LANE_COUNT + 1, LANE_COUNT):
        disable_unrolling()
        store_vector(row_indices, left_count + position, load_vector(grower.partition_buffer, position))
    for position in range((row_count - left_count) & -LANE_COUNT, row_count - left_count):
        disable_unrolling()
        row_indices[left_count + position] = grower.partition_buffer[position]
    return left_count


@jit_inline
def restore_monotonicity(builder: HistogramBuilder, nodes: np.ndarray, node_count: int) -> None:
    """Clip the node values so that the tree satisfies its monotonic constraints after its leaf values were replaced.

    Args:
        builder: Supplies the constraint of each feature.
        nodes: The tree, as an array of `NODE_DTYPE`. Values and bounds are updated in place.
        node_count: Number of entries of `nodes` that the tree uses.
    """
    for node_index in range(node_count - 1, -1, -1):
        node = nodes[node_index]
        if node.left_index:
            left = nodes[node.left_index]
            right = nodes[node.left_index + 1]
            node.value = (left.value * left.row_count + right.value * right.row_count) / node.row_count
    for node_index in range(node_count):
        node = nodes[node_index]
        node.value = min(max(node.value, node.lower_bound), node.upper_bound)
        if node.left_index:
            midpoint = (nodes[node.left_index].value + nodes[node.left_index + 1].value) / 2
            _propagate_bounds(builder, nodes, node_index, min(max(midpoint, node.lower_bound), node.upper_bound))
