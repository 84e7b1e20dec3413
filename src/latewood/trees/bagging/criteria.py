"""Split criteria of the random forest: squared error, Gini impurity and entropy.

Each SIMD lane holds one candidate split, described by the fixed-point sums (see `node_stats.py`) of its left child.
Gains are only comparable within one node. They are compared by their float32 bit patterns, as int32.
"""

from latewood.core.jit import jit_inline
from latewood.trees.bagging.workspace import GrowerWorkspace, QuantizedNode, TreeParams
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    bitcast_to_float32,
    bitcast_to_int32,
    broadcast_float32,
    load_vector,
    select_lanes,
    select_max,
    select_min,
    to_float32,
)

NO_SPLIT_GAIN = -1  # Lower than the bit pattern of any gain.


@jit_inline
def mask_small_leaves(tree_params: TreeParams, node: QuantizedNode, left_counts: Vector, gains: Vector) -> Vector:
    """Return `gains` with `NO_SPLIT_GAIN` in the lanes where either child would have too few rows.

    Args:
        tree_params: Supplies `min_samples_leaf`.
        node: Supplies the parent's row count.
        left_counts: Number of distinct rows in each left child. Not read if `min_samples_leaf` is 1.
        gains: The bit patterns of the gains, as int32.
    """
    if tree_params.min_samples_leaf == 1:
        return gains
    return select_lanes(
        select_min(left_counts, node.row_count - left_counts) >= tree_params.min_samples_leaf, gains, NO_SPLIT_GAIN
    )


@jit_inline
def select_better_split(
    gains: Vector, other_gains: Vector, thresholds: Vector, other_thresholds: Vector
) -> tuple[Vector, Vector]:
    """Return the higher gain and its threshold in each lane. A tie keeps the first.

    Args:
        gains: The bit patterns of the first splits' gains, as int32.
        other_gains: Those of the second splits.
        thresholds: The int32 threshold codes or bin indices of the first splits.
        other_thresholds: Those of the second splits.
    """
    return select_max(gains, other_gains), select_lanes(other_gains > gains, other_thresholds, thresholds)


@jit_inline
def _compute_entropy_term(class_weight: Vector, child_weight: Vector, parent_fraction: float) -> Vector:
    """Return one class's term of a child's information gain.

    The term is `class_weight * log2(class_weight / (child_weight * parent_fraction))`.
    """
    quotient = to_float32(select_max(class_weight, 1)) / (to_float32(child_weight) * parent_fraction)
    # Decompose into exponent and mantissa. The offset puts the mantissa in [√½, √2), where the series converges fast.
    bits = bitcast_to_int32(quotient) + 0x004AFB0D
    mantissa = bitcast_to_float32((bits & 0x007FFFFF) + 0x3F3504F3)
    # log2(mantissa) = atanh(ratio) * 2 / ln(2), by four terms of the Taylor series.
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = ratio * (((square * (1 / 7) + 1 / 5) * square + 1 / 3) * square + 1.0) * 2.8853900817779268
    return to_float32(class_weight) * (to_float32((bits >> 23) - 127) + series)


@jit_inline
def compute_class_gain(
    workspace: GrowerWorkspace, tree_params: TreeParams, node: QuantizedNode, left_weight: Vector, right_weight: Vector
) -> Vector:
    """Return each lane's float32 entropy or Gini gain, up to a factor per node.

    Args:
        workspace: Holds the class weights of the node, and in `slot_left_weights` those of each left child. A *slot*
            indexes the classes that are present in the node.
        tree_params: Supplies `uses_entropy`.
        node: Supplies the number of slots.
        left_weight: Total fixed-point weight of each left child.
        right_weight: Total fixed-point weight of each right child.
    """
    gain = broadcast_float32(0.0)
    for slot in range(node.class_count):
        left_class_weight = load_vector(workspace.slot_left_weights, slot * LANE_COUNT)
        class_fraction = workspace.slot_weight_fractions[slot]
        if tree_params.uses_entropy:
            gain += _compute_entropy_term(left_class_weight, left_weight, class_fraction) + _compute_entropy_term(
                workspace.slot_total_weights[slot] - left_class_weight, right_weight, class_fraction
            )
        else:
            residual = to_float32(left_class_weight) - to_float32(left_weight) * class_fraction
            gain += residual * residual
    if tree_params.uses_entropy:
        return select_lanes(gain > 0.0, gain, 0.0)
    return gain / (to_float32(left_weight) * to_float32(right_weight))


@jit_inline
def _compute_target_residual(node: QuantizedNode, left_weight: Vector, left_target_sum: Vector) -> Vector:
    """Return the left child's target sum minus the sum that it would have at the node's mean."""
    return to_float32(left_target_sum) - to_float32(left_weight) * (node.target_sum / node.weight_sum)


@jit_inline
def compute_squared_error_gain(node: QuantizedNode, left_weight: Vector, left_target_sum: Vector) -> Vector:
    """Return each lane's float32 decrease in squared error, up to a factor per node. An empty child makes it invalid.

    Args:
        node: Supplies the parent's sums.
        left_weight: Total fixed-point weight of each left child.
        left_target_sum: Fixed-point sum of the weighted, centered targets of each left child.
    """
    residual = _compute_target_residual(node, left_weight, left_target_sum)
    return residual * residual / (to_float32(left_weight) * to_float32(node.weight_sum - left_weight))


@jit_inline
def compute_left_residual(
    workspace: GrowerWorkspace, node: QuantizedNode, left_weight: Vector, left_target_sum: Vector
) -> Vector:
    """Return a positive value where the left child has the higher mean, or the higher fraction of class 1 of two.

    Args:
        workspace: For classification, holds the class weights of the node and of each left child.
        node: The node to split.
        left_weight: Total fixed-point weight of each left child.
        left_target_sum: For squared error, the fixed-point sum of the weighted targets of each left child.
    """
    if node.class_count:
        residual = (
            to_float32(load_vector(workspace.slot_left_weights, 0))
            - to_float32(left_weight) * workspace.slot_weight_fractions[0]
        )
        return residual * (2.0 * workspace.class_by_slot[0] - 1.0)
    return _compute_target_residual(node, left_weight, left_target_sum)
