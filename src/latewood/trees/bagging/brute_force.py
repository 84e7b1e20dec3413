"""Exact squared error split search for very small nodes, in quadratic time and without a histogram.

`workspace.node_codes` holds one SIMD vector per row, with the code (see `ranks.py`) of one feature in each lane, and
`workspace.quantized_row_stats` holds each row's integer weight and weighted target. Code 0 means missing.
"""

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.criteria import (
    NO_SPLIT_GAIN,
    compute_squared_error_gain,
    mask_small_leaves,
    select_better_split,
)
from latewood.trees.bagging.gather import TWO_ROW_LANE_COUNT
from latewood.trees.bagging.workspace import GrowerWorkspace, QuantizedNode, TreeParams
from latewood.trees.intrinsics import cast_pointer, disable_unrolling
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    bitcast_to_int32,
    broadcast_int32,
    load_n_lanes,
    load_vector,
    repeat_vector,
    select_lanes,
    split_halves,
    store_vector,
)


@jit_inline
def _compute_valid_gains(
    tree_params: TreeParams, node: QuantizedNode, left_weight: Vector, left_target_sum: Vector
) -> Vector:
    """Return the bit patterns of the squared error gains, with `NO_SPLIT_GAIN` where a child is empty or too small."""
    gains = select_lanes(
        (left_weight > 0) & (left_weight < node.weight_sum),
        bitcast_to_int32(compute_squared_error_gain(node, left_weight, left_target_sum)),
        NO_SPLIT_GAIN,
    )
    return mask_small_leaves(tree_params, node, left_weight & node.count_bitmask, gains)


@jit_inline
def find_best_thresholds(
    workspace: GrowerWorkspace, tree_params: TreeParams, node: QuantizedNode, has_missing: bool
) -> tuple[Vector, Vector]:
    """Try the code of each row in `workspace.node_codes` as the highest code of the left child.

    Each iteration tries four rows, as two double-width vectors with the suffixes `_a` and `_b`.

    Args:
        workspace: Holds the node's codes and quantized rows, as pointers. Three rows of padding codes are written.
        tree_params: Supplies `min_samples_leaf`.
        node: The node to split, quantized for squared error.
        has_missing: Whether to also try each threshold with the missing values on the right.

    Returns:
        Per lane, the best gain's bit pattern and its threshold code, which is negated if missing values go right.
    """
    zeros = repeat_vector(broadcast_int32(0))
    row_stats = cast_pointer(workspace.quantized_row_stats, 0, np.int32)
    best_gains = zeros + NO_SPLIT_GAIN
    best_codes = zeros
    missing_weight = missing_target_sum = zeros
    for position in range(node.row_count if has_missing else 0):
        disable_unrolling()
        is_missing = repeat_vector(load_vector(workspace.node_codes, position * LANE_COUNT)) == 0
        missing_weight = select_lanes(is_missing, missing_weight + row_stats[2 * position], missing_weight)
        missing_target_sum = select_lanes(
            is_missing, missing_target_sum + row_stats[2 * position + 1], missing_target_sum
        )
    for position in range(node.row_count, node.row_count + 3):  # Pad to a multiple of four rows.
        store_vector(workspace.node_codes, position * LANE_COUNT, load_vector(workspace.node_codes, 0))
    for position in range(0, node.row_count, 4):
        disable_unrolling()
        thresholds_a = load_n_lanes(workspace.node_codes, position * LANE_COUNT, TWO_ROW_LANE_COUNT)
        thresholds_b = load_n_lanes(workspace.node_codes, (position + 2) * LANE_COUNT, TWO_ROW_LANE_COUNT)
        weight_a = weight_b = target_sum_a = target_sum_b = zeros
        for other_position in range(node.row_count):
            disable_unrolling()
            codes = repeat_vector(load_vector(workspace.node_codes, other_position * LANE_COUNT))
            weight = row_stats[2 * other_position]
            weighted_target = row_stats[2 * other_position + 1]
            is_left_a = thresholds_a >= codes
            is_left_b = thresholds_b >= codes
            weight_a = select_lanes(is_left_a, weight_a + weight, weight_a)
            target_sum_a = select_lanes(is_left_a, target_sum_a + weighted_target, target_sum_a)
            weight_b = select_lanes(is_left_b, weight_b + weight, weight_b)
            target_sum_b = select_lanes(is_left_b, target_sum_b + weighted_target, target_sum_b)
        gains, threshold_codes = select_better_split(
            _compute_valid_gains(tree_params, node, weight_a, target_sum_a),
            _compute_valid_gains(tree_params, node, weight_b, target_sum_b),
            thresholds_a,
            thresholds_b,
        )
        best_gains, best_codes = select_better_split(best_gains, gains, best_codes, threshold_codes)
        if has_missing:
            gains_a = _compute_valid_gains(
                tree_params, node, weight_a - missing_weight, target_sum_a - missing_target_sum
            )
            gains_b = _compute_valid_gains(
                tree_params, node, weight_b - missing_weight, target_sum_b - missing_target_sum
            )
            # The split of missing from present values is only represented by threshold code 0.
            gains_a = select_lanes(weight_a < node.weight_sum, gains_a, NO_SPLIT_GAIN)
            gains_b = select_lanes(weight_b < node.weight_sum, gains_b, NO_SPLIT_GAIN)
            gains, threshold_codes = select_better_split(gains_a, gains_b, thresholds_a, thresholds_b)
            best_gains, best_codes = select_better_split(best_gains, gains, best_codes, 0 - threshold_codes)
    return select_better_split(*split_halves(best_gains), *split_halves(best_codes))
