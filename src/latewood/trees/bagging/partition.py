"""Application of a split to a random forest node: chooses the final threshold and partitions the rows.

A node is `row_count` rows from `start_offset` in the workspace. Codes are defined in `ranks.py`, and 0 means missing.
"""

# mypy: disable-error-code="arg-type, assignment, return-value"
from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.splitter import SplitRecord
from latewood.trees.bagging.workspace import GrowerWorkspace
from latewood.trees.intrinsics import cast_pointer, count_set_bits, disable_unrolling, to_pointers
from latewood.trees.ranks import RankedMatrix, get_packed_code
from latewood.trees.sampling import generate_random_index
from latewood.trees.simd import (
    COMPRESS_PERMUTATIONS,
    LANE_COUNT,
    broadcast_int32,
    gather_strided_int32,
    get_lane_indices,
    load_vector,
    permute_lanes,
    reduce_max,
    reduce_min,
    select_lanes,
    select_max,
    select_min,
    store_vector,
    to_bitmask,
)

_CODE_SENTINEL = 2**30  # Greater than any code.


class SideAssignment(NamedTuple):
    """The result of applying a split to the rows of a node."""

    right_count: int
    threshold_code: int
    missing_goes_right: int


@jit_inline
def _choose_threshold_code(workspace: GrowerWorkspace, max_left_code: int, min_right_code: int) -> int:
    """Return the threshold code midway between two codes. A code exactly at the midpoint goes to a random side.

    If only missing values go left, the threshold code is 0.
    """
    if not max_left_code:
        return 0
    return min(
        (max_left_code + min_right_code - generate_random_index(workspace.rng_state, 2)) >> 1, min_right_code - 1
    )


@jit_inline
def split_two_rows(
    ranked_matrix: RankedMatrix, workspace: GrowerWorkspace, start_offset: int, feature_index: int
) -> tuple[int, int]:
    """Return the threshold code between the two rows of a node, and 1 if the first row goes right, else 0.

    Args:
        ranked_matrix: The codes of the training rows, as pointers.
        workspace: Holds the tree's rows and the random state, as pointers.
        start_offset: Position of the first row in `workspace`.
        feature_index: A feature on which the two rows have different codes.
    """
    bit_offset = ranked_matrix.bit_offsets[feature_index]
    bitmask = ranked_matrix.code_bitmasks[feature_index]
    first_code = get_packed_code(ranked_matrix, workspace.row_indices[start_offset], bit_offset, bitmask)
    second_code = get_packed_code(ranked_matrix, workspace.row_indices[start_offset + 1], bit_offset, bitmask)
    threshold_code = _choose_threshold_code(workspace, min(first_code, second_code), max(first_code, second_code))
    return threshold_code, int(first_code > second_code)


@jit_inline
def assign_sides(
    ranked_matrix: RankedMatrix, workspace: GrowerWorkspace, start_offset: int, row_count: int, split: SplitRecord
) -> SideAssignment:
    """Set `workspace.goes_right_bits` for a split, and center its threshold between the children's codes.

    Args:
        ranked_matrix: The codes of the training rows, as pointers.
        workspace: Holds the tree's rows, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
        split: The split to apply.

    Returns:
        The right child's row count, and the threshold code and direction of missing values to store in the tree.
    """
    bit_offset = ranked_matrix.bit_offsets[split.feature_index]
    bitmask = ranked_matrix.code_bitmasks[split.feature_index]
    words = cast_pointer(ranked_matrix.packed_codes, bit_offset >> 5, np.int32)
    max_left_codes = broadcast_int32(0)
    min_right_codes = broadcast_int32(_CODE_SENTINEL)
    min_codes = broadcast_int32(1)
    right_count = np.int64(0)
    missing_right_code = 0 if split.missing_goes_right else -1
    for position in range(0, row_count, LANE_COUNT):
        disable_unrolling()
        is_in_node = get_lane_indices() < row_count - position
        row_indices = cast_pointer(workspace.row_indices, start_offset + position, np.int32)
        codes = (gather_strided_int32(words, row_indices, ranked_matrix.words_per_row) >> (bit_offset & 31)) & bitmask
        is_above = codes > split.max_left_code
        max_left_codes = select_max(max_left_codes, select_lanes(is_above, broadcast_int32(0), codes))
        min_right_codes = select_min(min_right_codes, select_lanes(is_above, codes, _CODE_SENTINEL))
        min_codes = select_min(min_codes, codes)
        right_bits = to_bitmask((is_above | (codes == missing_right_code)) & is_in_node)
        workspace.goes_right_bits[position >> 3] = right_bits
        right_count += count_set_bits(right_bits)
    threshold_code = _choose_threshold_code(workspace, reduce_max(max_left_codes), reduce_min(min_right_codes))
    # If the node has no missing values, any that occur at prediction time go to the larger child.
    missing_goes_right = np.int64(
        split.missing_goes_right if to_bitmask(min_codes == 0) else 2 * right_count > row_count
    )
    return SideAssignment(right_count, threshold_code, missing_goes_right)


@jit_inline
def partition_rows(
    workspace: GrowerWorkspace, start_offset: int, row_count: int, move_offset: int, moves_left_child: bool
) -> None:
    """Move one child's rows to `move_offset`, and compact the other's at `start_offset`.

    The partition is stable, so row indices stay ascending and the matrix is read in memory order.

    Args:
        workspace: Holds the tree's rows and the `goes_right_bits` from `assign_sides`, as pointers.
        start_offset: Position of the node's first row in `workspace`.
        row_count: Number of distinct rows in the node.
        move_offset: An unused position at least one vector past the node's end, since whole vectors are stored.
        moves_left_child: Whether the left child is moved, and not the right.
    """
    permutations = to_pointers(COMPRESS_PERMUTATIONS)
    keep_offset = start_offset
    for position in range(0, row_count, LANE_COUNT):
        disable_unrolling()
        move_bits = workspace.goes_right_bits[position >> 3] ^ (0xFF * moves_left_child)
        row_indices = load_vector(workspace.row_indices, start_offset + position)
        weights = load_vector(workspace.sample_weight, start_offset + position)
        targets = load_vector(workspace.targets, start_offset + position)
        for destination, permutation in (
            (keep_offset, load_vector(permutations, (move_bits ^ 0xFF) * LANE_COUNT)),
            (move_offset, load_vector(permutations, move_bits * LANE_COUNT)),
        ):
            store_vector(workspace.row_indices, destination, permute_lanes(row_indices, permutation))
            store_vector(workspace.sample_weight, destination, permute_lanes(weights, permutation))
            store_vector(workspace.targets, destination, permute_lanes(targets, permutation))
        keep_offset += LANE_COUNT - count_set_bits(move_bits)
        move_offset += count_set_bits(move_bits)
