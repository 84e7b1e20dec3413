"""The best split of a random forest node among a batch of eight features, one in each SIMD lane.

The search depends on the size of the node:

- A very small node that is split by squared error tries each row as the threshold (`brute_force.py`).
- A node of up to `max_exact_split_rows` uses a histogram (`histogram.py`) with one bin per code, or per rank within
  the node, so it also tries every threshold.
- A larger node divides its own range of codes into equal-width bins, which therefore get finer with depth. From
  `min_refinement_rows`, the search is repeated with finer bins around the best threshold, down to single codes.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.brute_force import find_best_thresholds
from latewood.trees.bagging.criteria import NO_SPLIT_GAIN
from latewood.trees.bagging.gather import gather_codes
from latewood.trees.bagging.histogram import build_histogram, find_best_bins, has_count_planes
from latewood.trees.bagging.workspace import MAX_BRUTE_FORCE_ROWS, GrowerWorkspace, QuantizedNode, TreeParams
from latewood.trees.intrinsics import Pointer, count_trailing_zeros, disable_unrolling, get_bit_length
from latewood.trees.ranks import RankedMatrix
from latewood.trees.sampling import generate_random_index
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    bitcast_to_int32,
    broadcast_int32,
    extract_lane,
    get_lane_indices,
    load_vector,
    reduce_max,
    select_lanes,
    select_max,
    select_min,
    sign_extend_mask,
    store_vector,
    to_bitmask,
    to_float32,
)


class SplitRecord(NamedTuple):
    """A candidate split of a node."""

    gain: int  # The bit pattern of a nonnegative float32, which has the same order, or `NO_SPLIT_GAIN`.
    feature_index: int
    max_left_code: int  # The highest code that goes left.
    missing_goes_right: bool


@jit_inline
def make_null_split() -> SplitRecord:
    """Return the record that means that no valid split exists."""
    return SplitRecord(np.int64(NO_SPLIT_GAIN), np.int64(0), np.int64(0), False)


@jit_inline
def _compute_local_ranks(workspace: GrowerWorkspace, row_count: int) -> None:
    """Write each code's rank within the node to `workspace.local_ranks`, four rows at a time. Code 0 keeps rank 0.

    Counting the smaller codes takes quadratic time, but is branchless and faster than sorting for a small node.
    """
    for position in range(0, row_count, 4):
        codes_a = load_vector(workspace.node_codes, position * LANE_COUNT)
        codes_b = load_vector(workspace.node_codes, (position + 1) * LANE_COUNT)
        codes_c = load_vector(workspace.node_codes, (position + 2) * LANE_COUNT)
        codes_d = load_vector(workspace.node_codes, (position + 3) * LANE_COUNT)
        rank_a = rank_b = rank_c = rank_d = broadcast_int32(1)
        for other_position in range(row_count):
            disable_unrolling()
            codes = load_vector(workspace.node_codes, other_position * LANE_COUNT)
            rank_a = rank_a - sign_extend_mask(codes < codes_a)
            rank_b = rank_b - sign_extend_mask(codes < codes_b)
            rank_c = rank_c - sign_extend_mask(codes < codes_c)
            rank_d = rank_d - sign_extend_mask(codes < codes_d)
        store_vector(workspace.local_ranks, position * LANE_COUNT, select_lanes(codes_a > 0, rank_a, 0))
        store_vector(workspace.local_ranks, (position + 1) * LANE_COUNT, select_lanes(codes_b > 0, rank_b, 0))
        store_vector(workspace.local_ranks, (position + 2) * LANE_COUNT, select_lanes(codes_c > 0, rank_c, 0))
        store_vector(workspace.local_ranks, (position + 3) * LANE_COUNT, select_lanes(codes_d > 0, rank_d, 0))


@jit_inline
def _select_best_lane(workspace: GrowerWorkspace, gains: Vector) -> int:
    """Return the lane with the highest gain. Ties are common in small nodes, so the search starts at a random lane."""
    rotation = generate_random_index(workspace.rng_state, LANE_COUNT)
    best_lanes = to_bitmask(gains == reduce_max(gains))
    rotated = (best_lanes * 0x101) >> rotation  # The multiplication repeats the eight bits, so the shift rotates them.
    return (count_trailing_zeros(rotated) + rotation) & (LANE_COUNT - 1)


@jit_inline
def _compute_bin_shift(code_span: Vector, bin_bits: int) -> Vector:
    """Return the right shift that reduces `code_span` to at most `bin_bits` bits."""
    span_bits = (bitcast_to_int32(to_float32(code_span)) >> 23) - 126  # The bit length, from the float32 exponent.
    return select_max(span_bits - bin_bits, 0)


@jit_inline
def _compute_bin_bits(tree_params: TreeParams, row_count: int) -> int:
    """Return log2 of the bin count: 32 bins for up to 64 rows, doubling for each fourfold increase, up to `max_bins`.

    An unrandomized tree, for which `max_exact_split_rows == max_bins`, always uses the maximum.
    """
    bits = 5
    while (2 << bits) <= tree_params.max_bins and (
        row_count > 64 << 2 * (bits - 5) or tree_params.max_exact_split_rows == tree_params.max_bins
    ):
        bits += 1
    return bits


@jit_inline
def find_best_batch_split(
    ranked_matrix: RankedMatrix,
    workspace: GrowerWorkspace,
    tree_params: TreeParams,
    node: QuantizedNode,
    batch_start: int,
    batch_size: int,
    nonconstant_bitset: Pointer,
) -> SplitRecord:
    """Return the best split among a batch of `workspace.candidate_features`, or a null split.

    Args:
        ranked_matrix: The codes of the training rows, as pointers.
        workspace: Holds the node's quantized rows, as pointers.
        tree_params: The growth parameters, as pointers.
        node: The node to split.
        batch_start: Position of the batch in `workspace.candidate_features`.
        batch_size: Number of features in the batch, at most `LANE_COUNT`.
        nonconstant_bitset: Updated in place: the bits of features that are constant in this node are cleared.
    """
    feature_indices = select_lanes(
        get_lane_indices() < batch_size,
        load_vector(workspace.candidate_features, batch_start),
        workspace.candidate_features[batch_start],
    )
    low, high, min_code = gather_codes(ranked_matrix, workspace, node, feature_indices)
    nonconstant_lanes = to_bitmask(high > min_code) & ((1 << batch_size) - 1)
    constant_lanes = nonconstant_lanes ^ ((1 << batch_size) - 1)
    has_missing = (nonconstant_lanes & to_bitmask(min_code == 0)) != 0
    while constant_lanes:
        feature_index = workspace.candidate_features[batch_start + count_trailing_zeros(constant_lanes)]
        nonconstant_bitset[feature_index >> 6] &= ~(1 << (feature_index & 63))
        constant_lanes &= constant_lanes - 1
    if not nonconstant_lanes:
        return make_null_split()

    if node.row_count <= MAX_BRUTE_FORCE_ROWS and not (node.class_count or tree_params.has_monotonic_constraints):
        gains, threshold_codes = find_best_thresholds(workspace, tree_params, node, has_missing)
        gains = select_lanes(get_lane_indices() < batch_size, gains, NO_SPLIT_GAIN)
        best_lane = _select_best_lane(workspace, gains)
        threshold_code = extract_lane(threshold_codes, best_lane)
        return SplitRecord(
            reduce_max(gains), extract_lane(feature_indices, best_lane), abs(threshold_code), threshold_code < 0
        )

    if node.class_count:
        plane_count = node.class_count + has_count_planes(tree_params, node)
    else:
        plane_count = 2 << has_count_planes(tree_params, node)
    codes = workspace.node_codes
    bin_bits = _compute_bin_bits(tree_params, node.row_count)
    is_exact = node.row_count <= tree_params.max_exact_split_rows
    shift = broadcast_int32(0) if is_exact else _compute_bin_shift(high - low, bin_bits)
    uses_local_ranks = is_exact and reduce_max(high - low) > min(2 * node.row_count, tree_params.max_bins - 1)
    if uses_local_ranks:
        _compute_local_ranks(workspace, node.row_count)
        codes = workspace.local_ranks
        low = broadcast_int32(1)
        high = broadcast_int32(node.row_count)
    while True:
        build_histogram(
            workspace, tree_params, node, codes, low, high, shift, plane_count, get_bit_length(nonconstant_lanes)
        )
        last_bin = reduce_max((high - low) >> shift) + 1
        gains, bins, missing_goes_right = find_best_bins(
            workspace, tree_params, node, last_bin, plane_count, has_missing, feature_indices
        )
        gains = select_lanes(get_lane_indices() < batch_size, gains, NO_SPLIT_GAIN)
        gain = reduce_max(gains)
        best_lane = _select_best_lane(workspace, gains)
        max_left_codes = select_lanes(bins > 0, low + (bins << shift) - 1, 0)
        if (
            node.row_count < tree_params.min_refinement_rows
            or gain == NO_SPLIT_GAIN
            or extract_lane(shift, best_lane) == 0
            or extract_lane(bins, best_lane) == 0
        ):
            break
        # Refine: search again from one bin below the best threshold to one bin above it.
        bin_width = 1 << shift
        high = select_min(select_max(max_left_codes, low) + bin_width + 1, high)
        low = select_max(max_left_codes - bin_width, low)
        shift = _compute_bin_shift(high - low, bin_bits)

    if uses_local_ranks:
        # Convert the best rank back to a code.
        max_left_codes = broadcast_int32(0)
        for position in range(node.row_count):
            disable_unrolling()
            goes_right = load_vector(codes, position * LANE_COUNT) > bins
            row_codes = load_vector(workspace.node_codes, position * LANE_COUNT)
            max_left_codes = select_max(max_left_codes, select_lanes(goes_right, broadcast_int32(0), row_codes))
    return SplitRecord(
        gain,
        extract_lane(feature_indices, best_lane),
        extract_lane(max_left_codes, best_lane),
        extract_lane(missing_goes_right, best_lane) != 0,
    )
