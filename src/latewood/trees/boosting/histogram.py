"""Gradient histograms of a boosting tree node, and the search for the best split in them.

A *pair* is one int64 that holds a quantized gradient in its high 32 bits and a quantized hessian in its low 32 bits.
One addition sums both, and the sums are exact, so a node's histogram equals its parent's minus its sibling's.

Pairs are first accumulated by feature code in `bin_sums`, at a fixed stride per feature. They are then stored compactly
in a *slot* of `histogram_pool` as cumulative sums, where entry `i` is the left child of threshold code `i`. Entry 0 is
the sum of the missing values. Sixteen thresholds are scored at a time.
"""

# mypy: disable-error-code="arg-type, assignment, return-value"
from typing import Any, NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, register_inline_jitable
from latewood.trees.intrinsics import (
    Pointer,
    cast_pointer,
    count_set_bits,
    count_trailing_zeros,
    disable_unrolling,
    prefetch,
)
from latewood.trees.sampling import generate_random_index
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    broadcast_last_lane,
    broadcast_n_lanes,
    compute_prefix_sum,
    deinterleave_lanes,
    from_bitmask,
    load_n_lanes,
    load_vector,
    reduce_max,
    select_lanes,
    select_max,
    select_min,
    store_vector,
    to_bitmask,
    to_float32,
)

HISTOGRAM_STRIDE = 264  # In pairs. A stride of 256 would map every feature's bins to the same cache sets.
FEATURES_PER_PASS = 8  # Features accumulated in one pass over a block of rows.
THRESHOLDS_PER_VECTOR = 16
ROWS_PER_BLOCK = 2048  # Rows whose offsets and pairs are gathered once, and then stay in the cache for all passes.
# Codes are read row-major if the node, plus a margin in rows, holds at most 1 / `_SPARSE_ROW_GAP` of all rows.
_DENSE_MARGIN_ROWS = 8192
_SPARSE_ROW_GAP = 16


class HistogramBuilder(NamedTuple):
    """The binned features, flattened, and the memory in which their histograms are built and cached."""

    row_major_codes: np.ndarray
    column_major_codes: np.ndarray
    row_count: int
    feature_count: int
    bin_counts: np.ndarray  # Per feature, including the bin for missing values.
    monotonic_constraints: np.ndarray  # Per feature, 1 if increasing, -1 if decreasing, else 0.
    sampled_features: np.ndarray  # The current tree's feature indices, padded by `FEATURES_PER_PASS`.
    sampled_feature_count: int
    feature_offsets: np.ndarray  # Start of each sampled feature's cumulative sums within a slot.
    bin_sums: np.ndarray  # All zero between uses.
    row_block: np.ndarray  # Storage for `_RowBlock.entries`.
    histogram_pool: np.ndarray
    slot_size: int  # In pairs.


class _RowBlock(NamedTuple):
    """Up to `ROWS_PER_BLOCK` rows of a node, prepared for sequential reading."""

    entries: Pointer  # Two int64 per row: its offset in `codes`, and its pair.
    row_count: int
    codes: Pointer
    column_stride: int


class SplitContext(NamedTuple):
    """The totals of one node and the constraints on its split, in quantized units."""

    pair_sum: int
    min_hessian_to_split: float
    l2_regularization: float
    is_bounded: bool
    lower_bound: float
    upper_bound: float


class SplitInfo(NamedTuple):
    """The best split of a node. Rows whose code is above `threshold_code` go right."""

    gain: float
    feature_index: int
    threshold_code: int
    missing_goes_right: int  # 0 or 1, or -1 if the feature has no missing values in the node.
    left_pair_sum: int


@register_inline_jitable
def pad_bin_count(bin_count: Any) -> Any:
    """Round `bin_count` up to a multiple of `THRESHOLDS_PER_VECTOR`."""
    return bin_count + -bin_count % THRESHOLDS_PER_VECTOR


@jit_inline
def unpack_gradient(pair: int) -> int:
    """Return the signed high half of a pair."""
    return pair >> 32


@jit_inline
def unpack_hessian(pair: int) -> int:
    """Return the unsigned low half of a pair."""
    return pair & 0xFFFFFFFF


@jit_inline
def get_slot_pointer(builder: HistogramBuilder, slot: int) -> Pointer:
    """Return an int64 pointer to the slot with index `slot` in the histogram pool of `builder`."""
    return cast_pointer(builder.histogram_pool, slot * builder.slot_size, np.int64)


@jit_inline
def build_histograms(
    builder: HistogramBuilder, row_indices: Pointer, row_count: int, gradient_pairs: Pointer, cumulative_sums: Pointer
) -> None:
    """Build a node's cumulative histogram for each sampled feature.

    Codes are read column-major, unless the rows are so sparse that each code would then be a cache miss.

    Args:
        builder: Holds the codes, the sampled features and scratch memory, as pointers.
        row_indices: The int32 indices of the node's in-bag rows.
        row_count: Number of those rows.
        gradient_pairs: The pair of every training row.
        cumulative_sums: Output: a slot, from `get_slot_pointer`.
    """
    is_column_major = (row_count + _DENSE_MARGIN_ROWS) * _SPARSE_ROW_GAP > builder.row_count
    codes = builder.column_major_codes if is_column_major else builder.row_major_codes
    row_stride = 1 if is_column_major else builder.feature_count
    column_stride = builder.row_count if is_column_major else 1
    for block_start in range(0, row_count, ROWS_PER_BLOCK):
        block_size = min(ROWS_PER_BLOCK, row_count - block_start)
        for position in range(block_size):
            disable_unrolling()
            row = row_indices[block_start + position]
            pair = gradient_pairs[row]
            builder.row_block[2 * position] = row * row_stride
            builder.row_block[2 * position + 1] = pair
            if not is_column_major:
                prefetch(codes, row * row_stride)
                prefetch(codes, (row + 1) * row_stride - 1)
        sample_index = np.int64(0)
        while sample_index < builder.sampled_feature_count:
            # With a single block, each pass is finished at once, so all passes can reuse the same cached bins.
            bin_offset = sample_index * HISTOGRAM_STRIDE if row_count > ROWS_PER_BLOCK else 0
            bin_sums = cast_pointer(builder.bin_sums, bin_offset, np.int64)
            block = _RowBlock(builder.row_block, block_size, codes, column_stride)
            pass_feature_count = _accumulate_next_features(
                block,
                cast_pointer(builder.sampled_features, sample_index, np.int64),
                builder.sampled_feature_count - sample_index,
                bin_sums,
            )
            if block_start + block_size == row_count:
                for index in range(pass_feature_count):
                    start = builder.feature_offsets[sample_index + index]
                    stop = builder.feature_offsets[sample_index + index + 1]
                    _flush_bin_sums(
                        cast_pointer(bin_sums, index * HISTOGRAM_STRIDE, np.int64),
                        stop - start,
                        cast_pointer(cumulative_sums, start, np.int64),
                    )
            sample_index += pass_feature_count


@jit_inline
def _accumulate_next_features(
    block: _RowBlock, feature_indices: Pointer, remaining_count: int, bin_sums: Pointer
) -> int:
    """Accumulate the next 8, 4, 2 or 1 features, and return how many. Constant counts let LLVM unroll the loop."""
    if remaining_count >= FEATURES_PER_PASS:
        return _accumulate_features(block, feature_indices, FEATURES_PER_PASS, bin_sums)
    if remaining_count >= 4:
        return _accumulate_features(block, feature_indices, 4, bin_sums)
    if remaining_count >= 2:
        return _accumulate_features(block, feature_indices, 2, bin_sums)
    return _accumulate_features(block, feature_indices, 1, bin_sums)


@jit_inline
def _accumulate_features(block: _RowBlock, feature_indices: Pointer, feature_count: int, bin_sums: Pointer) -> int:
    """Add a block to the bins of several features in one pass, so that repeated codes do not stall on one bin."""
    # Copied to registers, because the compiler cannot prove that the stores below leave them unchanged.
    local_indices = (
        feature_indices[0],
        feature_indices[1],
        feature_indices[2],
        feature_indices[3],
        feature_indices[4],
        feature_indices[5],
        feature_indices[6],
        feature_indices[7],
    )
    for position in range(block.row_count):
        disable_unrolling()
        codes = cast_pointer(block.codes, block.entries[2 * position], np.uint8)
        pair = block.entries[2 * position + 1]
        for index in range(feature_count):
            feature_bins = cast_pointer(bin_sums, index * HISTOGRAM_STRIDE, np.int64)
            feature_bins[np.int64(codes[local_indices[index] * block.column_stride])] += pair
    return np.int64(feature_count)


@jit_inline
def _flush_bin_sums(bin_sums: Pointer, bin_count: int, cumulative_sums: Pointer) -> None:
    """Write the cumulative sums of one feature's `bin_sums`, and reset those to zero."""
    carry = zeros = broadcast_n_lanes(np.int64(0), LANE_COUNT)
    for bin_index in range(0, bin_count, LANE_COUNT):
        disable_unrolling()
        prefix_sums = compute_prefix_sum(load_vector(bin_sums, bin_index))
        store_vector(cumulative_sums, bin_index, prefix_sums + carry)
        store_vector(bin_sums, bin_index, zeros)
        carry += broadcast_last_lane(prefix_sums)


@jit_inline
def subtract_histograms(builder: HistogramBuilder, cumulative_sums: Pointer, sibling_sums: Pointer) -> None:
    """Turn a parent's histograms into those of one child, by subtracting those of the other.

    Args:
        builder: Supplies the number of pairs that the sampled features occupy.
        cumulative_sums: The parent's slot, which is updated in place.
        sibling_sums: The slot of the other child.
    """
    for position in range(0, builder.feature_offsets[builder.sampled_feature_count], THRESHOLDS_PER_VECTOR):
        disable_unrolling()
        store_vector(
            cumulative_sums,
            position,
            load_n_lanes(cumulative_sums, position, THRESHOLDS_PER_VECTOR)
            - load_n_lanes(sibling_sums, position, THRESHOLDS_PER_VECTOR),
        )


@jit_inline
def compute_node_value(pair: int, context: SplitContext) -> float:
    """Return the regularized Newton step for the sums in `pair`, clipped to the bounds of `context`."""
    newton_step = unpack_gradient(pair) / (unpack_hessian(pair) + context.l2_regularization)
    return min(max(newton_step, context.lower_bound), context.upper_bound)


@jit_inline
def _load_left_sums(cumulative_sums: Pointer, threshold_code: int, excluded_pair: int) -> tuple[Vector, Vector]:
    """Return the left child's gradient and hessian sums, less `excluded_pair`, for 16 codes from `threshold_code`."""
    words = cast_pointer(cumulative_sums, threshold_code, np.int32)
    hessians, gradients = deinterleave_lanes(
        load_n_lanes(words, 0, THRESHOLDS_PER_VECTOR), load_n_lanes(words, THRESHOLDS_PER_VECTOR, THRESHOLDS_PER_VECTOR)
    )
    return gradients - unpack_gradient(excluded_pair), hessians - unpack_hessian(excluded_pair)


@jit_inline
def _compute_split_scores(gradients: Vector, hessians: Vector, context: SplitContext, direction: int) -> Vector:
    """Return the sum of both children's loss reductions, given the left child's sums, or 0 for an invalid split.

    `direction` is the feature's monotonic constraint.
    """
    left_gradients = to_float32(gradients)
    right_gradients = to_float32(unpack_gradient(context.pair_sum) - gradients)
    left_hessians = to_float32(hessians)
    right_hessians = to_float32(unpack_hessian(context.pair_sum) - hessians)
    is_valid = select_min(left_hessians, right_hessians) > context.min_hessian_to_split
    left_hessians += context.l2_regularization
    right_hessians += context.l2_regularization
    if not context.is_bounded:
        numerator = left_gradients * left_gradients * right_hessians + right_gradients * right_gradients * left_hessians
        return select_lanes(is_valid, numerator / (left_hessians * right_hessians), 0.0)
    left_value = select_min(select_max(left_gradients / left_hessians, context.lower_bound), context.upper_bound)
    right_value = select_min(select_max(right_gradients / right_hessians, context.lower_bound), context.upper_bound)
    scores = left_value * (left_gradients + left_gradients - left_hessians * left_value)
    scores += right_value * (right_gradients + right_gradients - right_hessians * right_value)
    return select_lanes(is_valid & ((right_value - left_value) * direction >= 0.0), scores, 0.0)


@jit_inline
def _sample_threshold_code(
    cumulative_sums: Pointer, bin_count: int, excluded_pair: int, context: SplitContext, rng_state: Pointer
) -> int:
    """Return a random threshold code at which both children reach the minimum hessian, or 0 if there is none."""
    start = 0
    stop = 0
    for threshold_code in range(0, bin_count, THRESHOLDS_PER_VECTOR):
        disable_unrolling()
        hessians = _load_left_sums(cumulative_sums, threshold_code, excluded_pair)[1]
        is_left_valid = to_float32(hessians) > context.min_hessian_to_split
        is_right_valid = to_float32(unpack_hessian(context.pair_sum) - hessians) > context.min_hessian_to_split
        start += THRESHOLDS_PER_VECTOR - count_set_bits(to_bitmask(is_left_valid))
        stop += count_set_bits(to_bitmask(is_right_valid))
    stop = min(stop, bin_count)
    return start + generate_random_index(rng_state, stop - start) if start < stop else 0


@jit_inline
def find_best_split(
    builder: HistogramBuilder,
    cumulative_sums: Pointer,
    context: SplitContext,
    uses_random_thresholds: bool,
    rng_state: Pointer,
) -> SplitInfo:
    """Return the best split among the sampled features, with a gain of 0 if none reduces the loss.

    Args:
        builder: Describes the sampled features.
        cumulative_sums: The slot that holds the node's histograms.
        context: The node's totals and constraints.
        uses_random_thresholds: Whether to try one random threshold per feature and side for missing values.
        rng_state: State of the random generator.
    """
    value = compute_node_value(context.pair_sum, context)
    parent_score = value * (
        2 * unpack_gradient(context.pair_sum) - (unpack_hessian(context.pair_sum) + context.l2_regularization) * value
    )
    best_score = max(parent_score, 0.0) * (1 + 1e-6)  # A smaller improvement is float32 rounding error.
    best_sample_index = -1
    best_code = 0
    missing_goes_right = 0
    for sample_index in range(builder.sampled_feature_count):
        feature_sums = cast_pointer(cumulative_sums, builder.feature_offsets[sample_index], np.int64)
        feature_index = builder.sampled_features[sample_index]
        bin_count = builder.bin_counts[feature_index]
        direction = builder.monotonic_constraints[feature_index]
        for missing_side in range(1 + (feature_sums[0] != 0)):
            excluded_pair = feature_sums[0] * missing_side
            start = 0
            stop = bin_count
            candidate_lanes = -1  # A bitmask of the lanes to consider.
            if uses_random_thresholds:
                threshold_code = _sample_threshold_code(feature_sums, bin_count, excluded_pair, context, rng_state)
                start = threshold_code & -THRESHOLDS_PER_VECTOR
                stop = threshold_code + 1
                candidate_lanes = 1 << threshold_code % THRESHOLDS_PER_VECTOR
            for threshold_code in range(start, stop, THRESHOLDS_PER_VECTOR):
                disable_unrolling()
                gradients, hessians = _load_left_sums(feature_sums, threshold_code, excluded_pair)
                scores = _compute_split_scores(gradients, hessians, context, direction)
                if to_bitmask(scores > best_score) & candidate_lanes:
                    best_score = reduce_max(
                        select_lanes(from_bitmask(candidate_lanes, THRESHOLDS_PER_VECTOR), scores, 0.0)
                    )
                    best_sample_index = sample_index
                    best_code = threshold_code + count_trailing_zeros(
                        to_bitmask(scores == best_score) & candidate_lanes
                    )
                    missing_goes_right = missing_side
    if best_sample_index < 0:
        return SplitInfo(0.0, np.int64(0), np.int64(0), np.int64(0), np.int64(0))
    feature_sums = cast_pointer(cumulative_sums, builder.feature_offsets[best_sample_index], np.int64)
    feature_index = builder.sampled_features[best_sample_index]
    # The split of missing from present values is only represented by threshold code 0.
    if missing_goes_right and feature_sums[best_code] == context.pair_sum:
        best_code = 0
        missing_goes_right = 0
    # If empty bins follow the best threshold, move it to the middle of that gap.
    gap_end_code = best_code
    while (
        best_code
        and gap_end_code + 2 < builder.bin_counts[feature_index]
        and feature_sums[gap_end_code + 1] == feature_sums[best_code]
    ):
        gap_end_code += 1
    left_pair_sum = feature_sums[best_code] - feature_sums[0] * missing_goes_right
    return SplitInfo(
        best_score - parent_score,
        feature_index,
        (best_code + gap_end_code) // 2,
        missing_goes_right if feature_sums[0] else -1,
        left_pair_sum,
    )
