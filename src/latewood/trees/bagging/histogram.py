"""The histogram of a random forest node for eight features at once, and the scan for its best thresholds.

`workspace.histogram` is an array of bins, of which bin 0 holds the missing values. A bin is `plane_count` *planes*,
each a vector of eight int32. For squared error, two planes hold one (weight, target sum) pair per feature, so that one
64-bit addition updates both. For classification, each class in the node has a plane with one weight per feature.

If `min_samples_leaf` exceeds 1, rows are also counted: in the low bits of the weights or, for a large node, in extra
planes. All sums are fixed-point integers (see `node_stats.py`), so they are exact and independent of the row order.
"""

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.criteria import (
    NO_SPLIT_GAIN,
    compute_class_gain,
    compute_left_residual,
    compute_squared_error_gain,
    mask_small_leaves,
    select_better_split,
)
from latewood.trees.bagging.gather import TWO_ROW_LANE_COUNT
from latewood.trees.bagging.workspace import HISTOGRAM_BLOCK_ROWS, GrowerWorkspace, QuantizedNode, TreeParams
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    bitcast_to_int32,
    broadcast_int32,
    deinterleave_lanes,
    gather_int32,
    get_lane_indices,
    load_n_lanes,
    load_vector,
    repeat_vector,
    select_lanes,
    select_max,
    select_min,
    store_vector,
    to_float32,
)


@jit_inline
def has_count_planes(tree_params: TreeParams, node: QuantizedNode) -> bool:
    """Return whether `tree_params` requires row counts that do not fit in the low bits of the weights of `node`."""
    return tree_params.min_samples_leaf > 1 and not node.count_bitmask


@jit_inline
def _add_to_lanes(histogram: Pointer, bin_indices: Pointer, increment: int, lane_count: int) -> None:
    for lane in range(lane_count):
        histogram[bin_indices[lane]] += increment


@jit_inline
def _accumulate_rows(
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    block_start: int,
    block_size: int,
    lane_count: int,
) -> None:
    """Add a block of rows to the first `lane_count` lanes of the histogram, at `workspace.histogram_indices`."""
    pair_histogram = cast_pointer(workspace.histogram, 0, np.int64)
    row_stats = cast_pointer(workspace.quantized_row_stats, block_start, np.int64)
    if node.class_count:
        for position in range(block_size):
            disable_unrolling()
            plane = cast_pointer(workspace.histogram, (row_stats[position] >> 32) * LANE_COUNT, np.int32)
            bin_indices = cast_pointer(workspace.histogram_indices, position * LANE_COUNT, np.int32)
            _add_to_lanes(plane, bin_indices, row_stats[position], lane_count)
    else:
        for position in range(block_size):
            disable_unrolling()
            bin_indices = cast_pointer(workspace.histogram_indices, position * LANE_COUNT, np.int32)
            _add_to_lanes(pair_histogram, bin_indices, row_stats[position], lane_count)
    if has_count_planes(tree_params, node):
        counts = cast_pointer(workspace.histogram, (node.class_count or 2) * LANE_COUNT, np.int32)
        for position in range(block_size):
            disable_unrolling()
            for lane in range(lane_count):
                # For squared error, the indices are in units of int64, so they are doubled.
                counts[workspace.histogram_indices[position * LANE_COUNT + lane] << (node.class_count == 0)] += 1


@jit_inline
def build_histogram(
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    codes: Pointer,
    low: Vector,
    high: Vector,
    shift: Vector,
    plane_count: int,
    lane_count: int,
) -> None:
    """Accumulate the node's rows into `workspace.histogram`, which must be all zero.

    A nonzero code is clipped to [low, high] and goes to bin `((code - low) >> shift) + 1`. The indices of a whole block
    are computed before any is used, because the additions would otherwise stall on them.

    Args:
        workspace: Holds the quantized rows and the histogram.
        tree_params: Supplies `min_samples_leaf`.
        node: The node to split.
        codes: One vector of codes or local ranks per row.
        low: Lowest code of bin 1, per feature.
        high: Highest code of the last bin, per feature.
        shift: Base-2 logarithm of the bin width, per feature.
        plane_count: Vectors per bin.
        lane_count: Number of leading lanes that must be filled.
    """
    lows = repeat_vector(low)
    highs = repeat_vector(high)
    shifts = repeat_vector(shift)
    lane_indices = repeat_vector(get_lane_indices())
    for block_start in range(0, node.row_count, HISTOGRAM_BLOCK_ROWS):
        block_size = min(HISTOGRAM_BLOCK_ROWS, node.row_count - block_start)
        for position in range(0, block_size, 2):
            disable_unrolling()
            row_codes = load_n_lanes(codes, (block_start + position) * LANE_COUNT, TWO_ROW_LANE_COUNT)
            clipped = select_min(select_max(row_codes, lows), highs)
            bins = select_lanes(row_codes > 0, ((clipped - lows) >> shifts) + 1, 0)
            bin_stride = plane_count * LANE_COUNT >> (node.class_count == 0)
            store_vector(workspace.histogram_indices, position * LANE_COUNT, bins * bin_stride + lane_indices)
        # Each call has a constant lane count, so that its inlined loop over lanes is unrolled.
        if lane_count > 6:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(8))
        elif lane_count > 4:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(6))
        elif lane_count > 3:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(4))
        elif lane_count > 2:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(3))
        elif lane_count > 1:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(2))
        else:
            _accumulate_rows(workspace, tree_params, node, block_start, block_size, np.int64(1))


@jit_inline
def _scan_bins(
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    start_bin: int,
    stop_bin: int,
    plane_count: int,
    missing_weight: Vector,
    feature_indices: Vector,
) -> tuple[Vector, Vector, Vector]:
    """Scan bins `start_bin` to `stop_bin` (exclusive), trying each as the last bin of the left child.

    A `start_bin` of 1 sends missing values right, and the right child must then outweigh `missing_weight`.

    Returns:
        Per lane, the best gain, its bin, and the weight in bin 0 (which is 0 if that bin was skipped).
    """
    best_gain = broadcast_int32(NO_SPLIT_GAIN)
    best_bin = broadcast_int32(0)
    left_weight = left_target_sum = left_count = bin_zero_weight = broadcast_int32(0)
    for slot in range(node.class_count):
        store_vector(workspace.slot_left_weights, slot * LANE_COUNT, broadcast_int32(0))
    for bin_index in range(start_bin, stop_bin):
        disable_unrolling()
        bin_planes = cast_pointer(workspace.histogram, bin_index * plane_count * LANE_COUNT, np.int32)
        if node.class_count:
            for slot in range(node.class_count):
                left_weight += load_vector(bin_planes, slot * LANE_COUNT)
                store_vector(
                    workspace.slot_left_weights,
                    slot * LANE_COUNT,
                    load_vector(workspace.slot_left_weights, slot * LANE_COUNT)
                    + load_vector(bin_planes, slot * LANE_COUNT),
                )
            right_weight = node.weight_sum - left_weight
            gain = compute_class_gain(workspace, tree_params, node, left_weight, right_weight)
        else:
            weights, target_sums = deinterleave_lanes(load_vector(bin_planes, 0), load_vector(bin_planes, LANE_COUNT))
            left_weight += weights
            left_target_sum += target_sums
            right_weight = node.weight_sum - left_weight
            gain = compute_squared_error_gain(node, left_weight, left_target_sum)
        if bin_index == 0:
            bin_zero_weight = left_weight
        gain_bits = select_lanes(
            (left_weight > 0) & (right_weight > missing_weight), bitcast_to_int32(gain), NO_SPLIT_GAIN
        )
        if has_count_planes(tree_params, node):
            if node.class_count:
                left_count += load_vector(bin_planes, node.class_count * LANE_COUNT)
            else:
                left_count += deinterleave_lanes(
                    load_vector(bin_planes, 2 * LANE_COUNT), load_vector(bin_planes, 3 * LANE_COUNT)
                )[0]
        else:
            left_count = left_weight & node.count_bitmask
        gain_bits = mask_small_leaves(tree_params, node, left_count, gain_bits)
        if tree_params.has_monotonic_constraints and bin_index > 0:
            left_residual = compute_left_residual(workspace, node, left_weight, left_target_sum)
            directions = to_float32(gather_int32(tree_params.monotonic_constraints, feature_indices))
            violates_constraint = left_residual * directions > 0.0
            gain_bits = select_lanes(violates_constraint, broadcast_int32(NO_SPLIT_GAIN), gain_bits)
        best_gain, best_bin = select_better_split(best_gain, gain_bits, best_bin, broadcast_int32(bin_index))
    return best_gain, best_bin, bin_zero_weight


@jit_inline
def find_best_bins(
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    last_bin: int,
    plane_count: int,
    has_missing: bool,
    feature_indices: Vector,
) -> tuple[Vector, Vector, Vector]:
    """Scan the histogram with missing values on the left and, if `has_missing`, on the right. Then clear it.

    Args:
        workspace: Holds the histogram from `build_histogram`, as pointers.
        tree_params: Supplies the criterion, `min_samples_leaf` and the monotonic constraints.
        node: The node to split.
        last_bin: Highest bin index that any feature uses.
        plane_count: Vectors per bin.
        has_missing: Whether any nonconstant feature has missing values in the node.
        feature_indices: The feature in each lane, by which its monotonic constraint is looked up.

    Returns:
        Per lane, the best gain, the last bin of its left child, and 1 if missing values go right.
    """
    gains = broadcast_int32(NO_SPLIT_GAIN)
    bins = broadcast_int32(0)
    missing_goes_right = broadcast_int32(0)
    missing_weight = broadcast_int32(0)
    for missing_side in range(1 + has_missing):
        side_gains, side_bins, missing_weight = _scan_bins(
            workspace, tree_params, node, missing_side, last_bin, plane_count, missing_weight, feature_indices
        )
        is_better = side_gains > gains
        gains = select_max(gains, side_gains)
        bins = select_lanes(is_better, side_bins, bins)
        missing_goes_right = select_lanes(is_better, broadcast_int32(missing_side), missing_goes_right)
    for plane in range((last_bin + 1) * plane_count):
        store_vector(workspace.histogram, plane * LANE_COUNT, broadcast_int32(0))
    return gains, bins, missing_goes_right
