"""Summary statistics of a random forest node, and the quantization of its rows for the split search.

A node is `row_count` rows from `start_offset` in the workspace, read eight at a time with the lanes past its end
masked. Quantization converts each row to two int32 in one word: its weight in the low half, and its weighted target or
class slot in the high half. The scale is chosen per node, so that integer sums are precise and do not overflow. The
bits of a weight under `count_bitmask` hold 1, so that a sum of weights also counts its rows.
"""

# mypy: disable-error-code="arg-type, assignment, return-value"
from typing import Any, NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.workspace import GrowerWorkspace, QuantizedNode
from latewood.trees.intrinsics import cast_pointer, disable_unrolling
from latewood.trees.simd import (
    LANE_COUNT,
    broadcast_float32,
    broadcast_int32,
    get_lane_indices,
    interleave_lanes,
    load_vector,
    reduce_max,
    reduce_min,
    reduce_sum,
    select_lanes,
    select_max,
    select_min,
    store_vector,
    to_bitmask,
    to_int32,
)

_QUANTIZED_WEIGHT_SUM = 2.0**30  # A node's weights are scaled to about this sum, which leaves headroom in an int32.


class NodeSummary(NamedTuple):
    """Statistics of a node's split targets. `target_mean` is not computed for a single row."""

    weight_sum: float
    target_mean: float
    target_min: float
    target_range: float  # Maximum minus minimum, which is 0 in a pure node.


@jit_inline
def summarize_node(workspace: GrowerWorkspace, start_offset: int, row_count: int) -> NodeSummary:
    """Return the total weight and the target statistics of a node.

    Args:
        workspace: Holds the tree's rows, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
    """
    if row_count == 1:
        return NodeSummary(
            np.float64(workspace.sample_weight[start_offset]), 0.0, np.float64(workspace.targets[start_offset]), 0.0
        )
    min_targets = max_targets = broadcast_float32(workspace.targets[start_offset])
    weight_sums = target_sums = broadcast_float32(0.0)
    for position in range(0, row_count, LANE_COUNT):
        disable_unrolling()
        is_in_node = get_lane_indices() < row_count - position
        weight = select_lanes(is_in_node, load_vector(workspace.sample_weight, start_offset + position), 0.0)
        target = select_lanes(
            is_in_node, load_vector(workspace.targets, start_offset + position), workspace.targets[start_offset]
        )
        weight_sums += weight
        target_sums += weight * target
        min_targets = select_min(min_targets, target)
        max_targets = select_max(max_targets, target)
    target_min = reduce_min(min_targets)
    target_max = reduce_max(max_targets)
    mean = min(max(reduce_sum(target_sums) / reduce_sum(weight_sums), target_min), target_max)
    return NodeSummary(reduce_sum(weight_sums), mean, target_min, target_max - target_min)


@jit_inline
def has_third_class(workspace: GrowerWorkspace, start_offset: int, row_count: int, summary: NodeSummary) -> bool:
    """Return whether the node has a class index strictly between its lowest and highest.

    Args:
        workspace: Holds the tree's rows, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
        summary: The result of `summarize_node`, which gives the lowest and the highest class index.
    """
    for position in range(0, row_count, LANE_COUNT):
        disable_unrolling()
        class_offsets = load_vector(workspace.targets, start_offset + position) - summary.target_min
        if to_bitmask(
            (class_offsets > 0.0) & (class_offsets < summary.target_range) & (get_lane_indices() < row_count - position)
        ):
            return True
    return False


@jit_inline
def _embed_row_count(weight: Any, count_bitmask: int) -> Any:
    """Round `weight` up to a multiple of `count_bitmask + 1` and add a row count of 1. The result is never 0."""
    return ((weight + count_bitmask) & ~count_bitmask) + 1


@jit_inline
def quantize_regression_node(
    workspace: GrowerWorkspace, start_offset: int, row_count: int, summary: NodeSummary, count_bitmask: int
) -> QuantizedNode:
    """Write each row's integer weight and weighted deviation from the mean to `workspace.quantized_row_stats`.

    Args:
        workspace: Holds the tree's rows, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
        summary: The result of `summarize_node`. Deviations are divided by its `target_range`, which must not be 0.
        count_bitmask: The low bits of each weight that count rows, or 0 for no count.

    Returns:
        The node's range of rows and its fixed-point totals.
    """
    weight_sums = target_sums = broadcast_int32(0)
    for position in range(0, row_count, LANE_COUNT):
        disable_unrolling()
        is_in_node = get_lane_indices() < row_count - position
        scaled_weights = load_vector(workspace.sample_weight, start_offset + position) * (
            _QUANTIZED_WEIGHT_SUM / summary.weight_sum
        )
        deviations = (
            load_vector(workspace.targets, start_offset + position) - summary.target_mean
        ) / summary.target_range
        weights = select_lanes(is_in_node, _embed_row_count(to_int32(scaled_weights), count_bitmask), 0)
        weighted_targets = select_lanes(is_in_node, to_int32(scaled_weights * deviations), 0)
        first_pairs, second_pairs = interleave_lanes(weights, weighted_targets)
        store_vector(cast_pointer(workspace.quantized_row_stats, position, np.int32), 0, first_pairs)
        store_vector(cast_pointer(workspace.quantized_row_stats, position, np.int32), LANE_COUNT, second_pairs)
        weight_sums += weights
        target_sums += weighted_targets
    return QuantizedNode(
        start_offset, row_count, np.int64(0), reduce_sum(weight_sums), reduce_sum(target_sums), count_bitmask
    )


@jit_inline
def quantize_classification_node(
    workspace: GrowerWorkspace, start_offset: int, row_count: int, summary: NodeSummary, count_bitmask: int
) -> QuantizedNode:
    """Write each row's integer weight and class slot to `workspace.quantized_row_stats`, and fill the slot arrays.

    Slots number the classes that are present in the node, in order of first appearance.

    Args:
        workspace: Holds the tree's rows, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
        summary: The result of `summarize_node`.
        count_bitmask: The low bits of each weight that count rows, or 0 for no count.

    Returns:
        The node's range of rows, its number of slots and its fixed-point weight.
    """
    scale = _QUANTIZED_WEIGHT_SUM / summary.weight_sum
    weight_sum = np.int64(0)
    slot_count = np.int64(0)
    for position in range(row_count):
        disable_unrolling()
        class_index = np.int64(workspace.targets[start_offset + position])
        weight = np.int64(workspace.sample_weight[start_offset + position] * scale)
        weight = _embed_row_count(weight, count_bitmask)
        slot = workspace.slot_by_class[class_index]
        if slot < 0:
            slot = slot_count
            workspace.slot_by_class[class_index] = slot
            workspace.class_by_slot[slot] = class_index
            workspace.slot_total_weights[slot] = 0
            slot_count += 1
        workspace.slot_total_weights[slot] += weight
        workspace.quantized_row_stats[position] = (slot << 32) + weight
        weight_sum += weight
    for slot in range(slot_count):
        disable_unrolling()
        workspace.slot_by_class[workspace.class_by_slot[slot]] = -1
        workspace.slot_weight_fractions[slot] = workspace.slot_total_weights[slot] / weight_sum
    return QuantizedNode(start_offset, row_count, slot_count, weight_sum, np.int64(0), count_bitmask)
