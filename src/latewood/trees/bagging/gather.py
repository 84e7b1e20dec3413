"""Unpacking of a node's codes for a batch of eight features, the first step of the split search.

The codes (see `ranks.py`) are copied from the bit-packed matrix to `workspace.node_codes`, in which each row is one
SIMD vector and each feature one lane. A *window* is eight consecutive words of a packed row, which one load reads.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.bagging.workspace import GrowerWorkspace, QuantizedNode
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling, prefetch
from latewood.trees.ranks import RankedMatrix
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    broadcast_int32,
    concat_vectors,
    extract_lane,
    gather_int32,
    load_vector,
    permute_lanes,
    reduce_max,
    repeat_vector,
    select_lanes,
    select_max,
    select_min,
    split_halves,
    store_vector,
)

TWO_ROW_LANE_COUNT = 2 * LANE_COUNT  # Lanes of a double-width vector, which holds the codes of two rows.
_CODE_SENTINEL = 2**30 - 1  # Greater than any code, and also a bitmask.
# Rows are prefetched if both the node and the packed matrix are too large for the CPU cache.
_PREFETCH_MIN_ROWS = 1024
_PREFETCH_MIN_WORDS = 2**17
_PREFETCH_DISTANCE = 24  # In rows.


class CodeRange(NamedTuple):
    """The range of a node's codes, with one feature per lane."""

    min_present: Vector  # Ignores missing values. 0 if all values are missing.
    max_code: Vector
    min_code: Vector  # 0 if any value is missing.


class _WordLayout(NamedTuple):
    """The positions, within a packed row, of the words that hold the codes of eight features."""

    word_indices: Vector
    first_window_start: int
    last_window_start: int  # The start of a window that includes the highest of `word_indices`.


@jit_inline
def _load_words(packed_row: Pointer, layout: _WordLayout, window_count: int) -> Vector:
    """Load the words at `layout.word_indices`. If two windows cover them, permuting is faster than a gather."""
    if window_count > 2:
        return gather_int32(packed_row, layout.word_indices)
    first_words = permute_lanes(
        load_vector(packed_row, layout.first_window_start), layout.word_indices - layout.first_window_start
    )
    if window_count == 1:
        return first_words
    last_words = permute_lanes(
        load_vector(packed_row, layout.last_window_start), layout.word_indices - layout.last_window_start
    )
    return select_lanes(layout.word_indices < layout.first_window_start + LANE_COUNT, first_words, last_words)


@jit_inline
def _copy_codes(
    ranked_matrix: RankedMatrix,
    workspace: GrowerWorkspace,
    node: QuantizedNode,
    layout: _WordLayout,
    shifts: Vector,
    bitmasks: Vector,
    window_count: int,
) -> tuple[Vector, Vector, Vector]:
    """Unpack two rows per iteration, and return the running `min_shifted`, `max_codes` and `min_codes` in 16 lanes.

    `min_shifted` is the minimum of `code - 1`, with the missing code 0 wrapped around to `_CODE_SENTINEL`.
    """
    min_shifted = min_codes = repeat_vector(broadcast_int32(_CODE_SENTINEL))
    max_codes = repeat_vector(broadcast_int32(0))
    row_indices = cast_pointer(workspace.row_indices, node.start_offset, np.int32)
    for position in range(0, node.row_count, 2):
        disable_unrolling()
        if (
            node.row_count > _PREFETCH_MIN_ROWS
            and ranked_matrix.row_count * ranked_matrix.words_per_row > _PREFETCH_MIN_WORDS
        ):
            for prefetch_position in (position + _PREFETCH_DISTANCE, position + _PREFETCH_DISTANCE + 1):
                row_offset = row_indices[prefetch_position] * ranked_matrix.words_per_row
                prefetch(ranked_matrix.packed_codes, row_offset + layout.first_window_start)
                prefetch(ranked_matrix.packed_codes, row_offset + layout.last_window_start + LANE_COUNT - 1)
        first_row = cast_pointer(
            ranked_matrix.packed_codes, row_indices[position] * ranked_matrix.words_per_row, np.int32
        )
        first_words = _load_words(first_row, layout, window_count)
        second_row = cast_pointer(
            ranked_matrix.packed_codes, row_indices[position + 1] * ranked_matrix.words_per_row, np.int32
        )
        second_words = _load_words(second_row, layout, window_count)
        codes = (concat_vectors(first_words, second_words) >> shifts) & bitmasks
        store_vector(workspace.node_codes, position * LANE_COUNT, codes)
        min_shifted = select_min(min_shifted, (codes - 1) & _CODE_SENTINEL)
        max_codes = select_max(max_codes, codes)
        min_codes = select_min(min_codes, codes)
    return min_shifted, max_codes, min_codes


@jit_inline
def gather_codes(
    ranked_matrix: RankedMatrix, workspace: GrowerWorkspace, node: QuantizedNode, feature_indices: Vector
) -> CodeRange:
    """Copy a node's codes for eight features to `workspace.node_codes`, and return their range.

    Args:
        ranked_matrix: The codes of the training rows, as pointers.
        workspace: As pointers. The node's `row_indices` must be padded with one of its rows, as rows are read in pairs.
        node: Supplies the range of rows.
        feature_indices: One int32 per lane. The first lane must hold the lowest.
    """
    bit_offsets = gather_int32(ranked_matrix.bit_offsets, feature_indices)
    shifts = repeat_vector(bit_offsets & 31)
    bitmasks = repeat_vector(gather_int32(ranked_matrix.code_bitmasks, feature_indices))
    word_indices = bit_offsets >> 5
    first_window_start = 0 if ranked_matrix.words_per_row <= LANE_COUNT else extract_lane(word_indices, 0)
    layout = _WordLayout(
        word_indices, first_window_start, max(first_window_start, reduce_max(word_indices) - (LANE_COUNT - 1))
    )
    # Each call has a constant `window_count`, so that its inlined loop does not branch on it.
    if ranked_matrix.words_per_row <= LANE_COUNT:
        min_shifted, max_codes, min_codes = _copy_codes(
            ranked_matrix, workspace, node, layout, shifts, bitmasks, np.int64(1)
        )
    elif layout.last_window_start - first_window_start <= LANE_COUNT:
        min_shifted, max_codes, min_codes = _copy_codes(
            ranked_matrix, workspace, node, layout, shifts, bitmasks, np.int64(2)
        )
    else:
        min_shifted, max_codes, min_codes = _copy_codes(
            ranked_matrix, workspace, node, layout, shifts, bitmasks, np.int64(3)
        )
    max_code = select_max(*split_halves(max_codes))
    min_present = select_min(select_min(*split_halves(min_shifted)) + 1, max_code)
    return CodeRange(min_present, max_code, select_min(*split_halves(min_codes)))
