"""The gradient boosting loop: compute gradients, grow a tree, and add its leaf values to the raw scores.

A *round* is one tree, or one tree per class for the softmax loss. If there are more classes than `trees_per_round`,
each round randomly assigns them to that many groups. A group shares one tree, which is grown on the sum of its classes'
gradients with random signs, and whose leaves then take a Newton step for each class. This keeps the fit time and the
size of the forest from growing quadratically with the class count.
"""

from typing import Any, NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.boosting.grower import TreeGrowerState, grow_tree, restore_monotonicity, sample_features
from latewood.trees.boosting.histogram import HistogramBuilder
from latewood.trees.boosting.losses import (
    QUANTILE_LOSS,
    SOFTMAX_LOSS,
    LossState,
    compute_residual_quantile,
    compute_softmax_normalizers,
    update_gradients_and_hessians,
)
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling, to_pointers
from latewood.trees.nodes import pack_leaf, pack_node
from latewood.trees.sampling import generate_random_bits, generate_random_index, sample_without_replacement
from latewood.trees.simd import (
    LANE_COUNT,
    broadcast_float32,
    interleave_lanes,
    load_vector,
    reduce_sum,
    select_lanes,
    select_max,
    store_vector,
    to_int32,
)

# Absolute gradients and hessians are each scaled to this sum, which leaves headroom in an int32.
_QUANTIZED_SUM = 2.0**30
_SUM_BLOCK_ROWS = 4096  # Rows summed in float32 before adding to a float64 total, to limit rounding error.


class BoostingRoundParams(NamedTuple):
    """The parameters of the boosting loop. `l2_regularization` is relative to a mean sample weight of 1."""

    learning_rate: float
    l2_regularization: float
    bagging_fraction: float
    is_weighted: bool  # Whether the sample weights differ between rows.
    feature_indices: np.ndarray  # Maps the grower's feature indices to columns of the original matrix.
    output_indices: np.ndarray  # The classes that have training rows, reshuffled each round, or [0] for one output.
    output_count: int  # Length of `output_indices`.
    trees_per_round: int


class BoosterBuffers(NamedTuple):
    """Preallocated output arrays for a batch of trees, with the same meanings as in `Forest`."""

    nodes: np.ndarray
    node_weights: np.ndarray
    leaf_values: np.ndarray
    node_offsets: np.ndarray
    value_offsets: np.ndarray


@jit_kernel
def add_trees(
    param_arrays: BoostingRoundParams,
    loss_arrays: LossState,
    grower_arrays: TreeGrowerState,
    builder_arrays: HistogramBuilder,
    nodes: np.ndarray,
    fitted_tree_count: int,
    buffers: BoosterBuffers,
) -> None:
    """Fit `len(buffers.node_offsets) - 1` more trees, and update the raw scores.

    Args:
        param_arrays: The parameters of the loop.
        loss_arrays: The targets and the current raw scores.
        grower_arrays: Scratch memory and the random state.
        builder_arrays: The binned features and histogram memory.
        nodes: Scratch array of `NODE_DTYPE` for the current tree.
        fitted_tree_count: Number of trees from previous calls, which gives the position within the round.
        buffers: Receives the trees. Its leaf values and offsets must be zero.
    """
    params = to_pointers(param_arrays)
    loss = to_pointers(loss_arrays)
    grower = to_pointers(grower_arrays)
    builder = to_pointers(builder_arrays)
    out = to_pointers(buffers)
    for tree_index in range(len(buffers.node_offsets) - 1):
        group_index = (fitted_tree_count + tree_index) % params.trees_per_round
        if loss.loss_type == SOFTMAX_LOSS and group_index == 0:
            compute_softmax_normalizers(loss)
            for position in range(params.output_count):
                sample_without_replacement(grower.rng_state, params.output_indices, position, params.output_count)
        for position in range(group_index, params.output_count, params.trees_per_round):
            sign = 1.0 if position == group_index else 2.0 * generate_random_index(grower.rng_state, 2) - 1
            update_gradients_and_hessians(loss, params.output_indices[position], sign, position > group_index)
        gradient_scale, hessian_scale = _quantize_gradients(loss, grower)
        sample_features(builder, grower.rng_state)
        quantized_l2 = min(params.l2_regularization * hessian_scale, 1e15)
        in_bag_count = _sample_in_bag_rows(grower, params.bagging_fraction)
        node_count = grow_tree(grower, builder, in_bag_count, quantized_l2, nodes)
        _write_nodes(params, loss, grower, nodes, node_count, out, tree_index)
        is_shared_tree = group_index + params.trees_per_round < params.output_count
        for position in range(group_index, params.output_count, params.trees_per_round):
            output_index = params.output_indices[position]
            if is_shared_tree:
                update_gradients_and_hessians(loss, output_index, 1.0, False)
            for node_index in range(node_count):
                node = nodes[node_index]
                if node.left_index:
                    continue
                if loss.loss_type == QUANTILE_LOSS:
                    node.value = compute_residual_quantile(
                        loss, cast_pointer(grower.row_indices, node.start_offset, np.int32), node.row_count
                    )
                elif is_shared_tree:
                    node.value = _compute_newton_step(loss, grower, node, params.l2_regularization)
                else:
                    node.value *= hessian_scale / gradient_scale
            if grower.has_monotonic_constraints and (is_shared_tree or loss.loss_type == QUANTILE_LOSS):
                restore_monotonicity(builder, nodes, node_count)
            leaf_values = cast_pointer(out.leaf_values, out.value_offsets[tree_index] * loss.output_count, np.float64)
            _apply_leaf_values(params, loss, grower, nodes, node_count, output_index, leaf_values)


@jit_inline
def _quantize_gradients(loss: LossState, grower: TreeGrowerState) -> tuple[float, float]:
    """Round the gradients and hessians into `grower.gradient_pairs`, and return the scale factor of each."""
    gradient_sum = hessian_sum = 1e-25
    for block_start in range(0, loss.padded_row_count, _SUM_BLOCK_ROWS):
        gradients = hessians = broadcast_float32(0.0)
        for position in range(block_start, min(block_start + _SUM_BLOCK_ROWS, loss.padded_row_count), LANE_COUNT):
            disable_unrolling()
            gradient = load_vector(loss.gradients, position)
            gradients += select_max(gradient, gradient * -1.0)
            hessians += load_vector(loss.hessians, position)
        gradient_sum += reduce_sum(gradients)
        hessian_sum += reduce_sum(hessians)
    gradient_scale = _QUANTIZED_SUM / gradient_sum
    hessian_scale = _QUANTIZED_SUM / hessian_sum
    pair_halves = cast_pointer(grower.gradient_pairs, 0, np.int32)
    for position in range(0, loss.padded_row_count, LANE_COUNT):
        disable_unrolling()
        gradient = load_vector(loss.gradients, position) * gradient_scale
        rounded_gradient = to_int32(gradient + select_lanes(gradient < 0.0, broadcast_float32(-0.5), 0.5))
        rounded_hessian = select_max(to_int32(load_vector(loss.hessians, position) * hessian_scale + 0.5), 1)
        first_pairs, second_pairs = interleave_lanes(rounded_hessian, rounded_gradient)
        store_vector(pair_halves, 2 * position, first_pairs)
        store_vector(pair_halves, 2 * position + LANE_COUNT, second_pairs)
    return gradient_scale, hessian_scale


@jit_inline
def _sample_in_bag_rows(grower: TreeGrowerState, bagging_fraction: float) -> int:
    """Fill `grower.row_indices` with a Bernoulli sample of rows, then the others, and return the sample size.

    If the sample is empty, all rows are used.
    """
    in_bag_count = 0
    cutoff = int(bagging_fraction * 2**13)
    if bagging_fraction < 1:
        random_bits = 0
        for row in range(grower.row_count):
            disable_unrolling()
            # One random number supplies 13 bits for each of two rows.
            random_bits = random_bits >> 13 if row & 1 else generate_random_bits(grower.rng_state) >> 27
            grower.row_indices[in_bag_count] = row
            grower.partition_buffer[row - in_bag_count] = row
            in_bag_count += (random_bits & (2**13 - 1)) < cutoff
    if in_bag_count:
        for position in range(grower.row_count - in_bag_count):
            grower.row_indices[in_bag_count + position] = grower.partition_buffer[position]
        return in_bag_count
    for row in range(grower.row_count):
        grower.row_indices[row] = row
    return grower.row_count


@jit_inline
def _compute_newton_step(loss: LossState, grower: TreeGrowerState, node: Any, l2_regularization: float) -> float:
    """Return a leaf's regularized Newton step, from the unquantized derivatives of its in-bag rows."""
    gradient_sum = 0.0
    hessian_sum = l2_regularization + 1e-25
    for position in range(node.start_offset, node.start_offset + node.row_count):
        disable_unrolling()
        gradient_sum += loss.gradients[grower.row_indices[position]]
        hessian_sum += loss.hessians[grower.row_indices[position]]
    return gradient_sum / hessian_sum


@jit_inline
def _write_nodes(
    params: BoostingRoundParams,
    loss: LossState,
    grower: TreeGrowerState,
    nodes: np.ndarray,
    node_count: int,
    out: BoosterBuffers,
    tree_index: int,
) -> None:
    """Write a tree's packed nodes, node weights and offsets to `out`. The weights include out-of-bag rows."""
    node_offset = out.node_offsets[tree_index]
    leaf_count = (node_count + 1) // 2
    out.node_offsets[tree_index + 1] = node_offset + node_count
    out.value_offsets[tree_index + 1] = out.value_offsets[tree_index] + leaf_count
    for node_index in range(node_count - 1, -1, -1):
        node = nodes[node_index]
        if node.left_index:
            node.weight_sum = nodes[node.left_index].weight_sum + nodes[node.left_index + 1].weight_sum
            packed_node = pack_node(
                params.feature_indices[node.feature_index],
                node.missing_goes_right,
                node.left_index - node_index,
                node.threshold_code,
            )
        else:
            leaf_count -= 1
            packed_node = pack_leaf(leaf_count)
            weight = 0.0 if params.is_weighted else float(node.row_count + node.oob_row_count)
            if params.is_weighted:
                for start_offset, row_count in (
                    (node.start_offset, node.row_count),
                    (node.oob_start_offset, node.oob_row_count),
                ):
                    for position in range(start_offset, start_offset + row_count):
                        disable_unrolling()
                        weight += loss.sample_weight[grower.row_indices[position]]
            node.weight_sum = weight
        out.nodes[node_offset + node_index] = packed_node
        out.node_weights[node_offset + node_index] = node.weight_sum


@jit_inline
def _apply_leaf_values(
    params: BoostingRoundParams,
    loss: LossState,
    grower: TreeGrowerState,
    nodes: np.ndarray,
    node_count: int,
    output_index: int,
    leaf_values: Pointer,
) -> None:
    """Clip and shrink each leaf's value, write it to `leaf_values`, and add it to the raw scores of the leaf's rows."""
    raw_scores = cast_pointer(loss.raw_predictions, output_index * loss.padded_row_count, np.float32)
    leaf_index = 0
    for node_index in range(node_count):
        node = nodes[node_index]
        if node.left_index:
            continue
        step = np.float32(params.learning_rate * min(max(node.value, -loss.max_delta_step), loss.max_delta_step))
        leaf_values[leaf_index * loss.output_count + output_index] = step * loss.target_scale
        leaf_index += 1
        for start_offset, row_count in (
            (node.start_offset, node.row_count),
            (node.oob_start_offset, node.oob_row_count),
        ):
            for position in range(start_offset, start_offset + row_count):
                disable_unrolling()
                raw_scores[grower.row_indices[position]] += step
