"""SIMD traversal of many rows through small trees, such as those of gradient boosting.

Each row of a block has a one-byte vector lane that holds the index of its current node. Parents precede their children,
so one pass over a tree's nodes, which advances the lanes that are at each node, leaves every row at its leaf. This
evaluates every split for every row, but for dozens of rows per instruction, with no branches and no dependent loads.

Splits compare one-byte *codes*: 1 plus the number of a feature's thresholds below the value, or 0 for a missing value.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.forest import Forest, get_output_range, mark_used_thresholds
from latewood.trees.intrinsics import Pointer, cast_pointer, to_pointers
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code
from latewood.trees.ranks import Cuts, StridedMatrix
from latewood.trees.simd import (
    Vector,
    allocate_aligned_zeros,
    broadcast_n_lanes,
    load_n_lanes,
    select_lanes,
    store_vector,
)

_BLOCK_ROWS = 256  # Rows that pass through a tree together.
_ENCODE_BATCH_ROWS = 64  # Few enough that their values of one feature stay in registers.
_UINT8_VALUE_COUNT = 256


class _BlockBuffers(NamedTuple):
    """Scratch arrays for one block of rows."""

    values: np.ndarray  # One feature's values for `_ENCODE_BATCH_ROWS` rows.
    codes: np.ndarray  # Column-major, after a column of zeros that leaves read as feature -1.
    value_indices: np.ndarray  # For each row, the index of its leaf's values in the current tree.
    sums: np.ndarray  # Shape (output_count, _BLOCK_ROWS), flattened.


def can_traverse_vectorized(forest: Forest) -> bool:
    """Return whether each node index and value index within a tree of `forest`, and each code, fits in one byte."""
    if len(forest.nodes) > _UINT8_VALUE_COUNT * forest.tree_count:
        return False
    max_tree_size = max(np.diff(forest.node_offsets).max(), np.diff(forest.value_offsets).max())
    return bool(max(max_tree_size, np.diff(forest.thresholds.offsets).max() + 2) <= _UINT8_VALUE_COUNT)


def traverse_vectorized(forest: Forest, matrix: StridedMatrix, sums: np.ndarray, row_slice: slice) -> None:
    """Sum the leaf values of all trees for a range of rows.

    Args:
        forest: Trees for which `can_traverse_vectorized` is true.
        matrix: The feature values of all rows.
        sums: Output, float64 of shape (row_count, output_count). Only the rows in `row_slice` are overwritten.
        row_slice: The range of rows, with an explicit start and stop.
    """
    block = _BlockBuffers(
        values=allocate_aligned_zeros(_ENCODE_BATCH_ROWS, np.float64),
        codes=allocate_aligned_zeros((matrix.feature_count + 1) * _BLOCK_ROWS, np.uint8),
        value_indices=allocate_aligned_zeros(_BLOCK_ROWS, np.uint8),
        sums=allocate_aligned_zeros(forest.output_count * _BLOCK_ROWS, np.float64),
    )
    used_indices = np.flatnonzero(mark_used_thresholds(forest))
    used_thresholds = Cuts(used_indices, np.searchsorted(used_indices, forest.thresholds.offsets))
    _traverse_blocks(forest, used_thresholds, matrix, row_slice.start, row_slice.stop, block, sums)


@jit_kernel
def _traverse_blocks(
    forest_arrays: Forest,
    used_thresholds: Cuts,
    matrix: StridedMatrix,
    start_row: int,
    stop_row: int,
    block_arrays: _BlockBuffers,
    sums: np.ndarray,
) -> None:
    forest = to_pointers(forest_arrays)
    block = to_pointers(block_arrays)
    output_count = sums.shape[1]
    for block_start in range(start_row, stop_row, _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, stop_row - block_start)
        _encode_block(
            to_pointers(matrix), forest.thresholds, to_pointers(used_thresholds), block_start, row_count, block
        )
        for tree_index in range(len(forest_arrays.node_offsets) - 1):
            store_vector(block.value_indices, 0, _find_value_indices(forest, tree_index, block.codes))
            first_output, stop_output = get_output_range(forest, tree_index, output_count)
            for output_index in range(first_output, stop_output):
                values = cast_pointer(
                    forest.leaf_values, forest.value_offsets[tree_index] * output_count + output_index, np.float64
                )
                output_sums = cast_pointer(block.sums, output_index * _BLOCK_ROWS, np.float64)
                if output_count == 1:
                    for row in range(row_count):
                        output_sums[row] += values[np.int64(block.value_indices[row])]
                else:
                    for row in range(row_count):
                        output_sums[row] += values[block.value_indices[row] * output_count]
        for output_index in range(output_count):
            for row in range(row_count):
                sums[block_start + row, output_index] = block.sums[output_index * _BLOCK_ROWS + row]
                block.sums[output_index * _BLOCK_ROWS + row] = 0.0


@jit_inline
def _encode_block(
    matrix: StridedMatrix, thresholds: Cuts, used_thresholds: Cuts, start_row: int, row_count: int, block: _BlockBuffers
) -> None:
    """Write the codes of a block of rows by a linear scan of the thresholds that the trees use.

    `used_thresholds.values` holds indices into `thresholds.values`. Values that no node separates get the same code.
    """
    for feature_index in range(matrix.feature_count):
        source = cast_pointer(
            matrix.values, start_row * matrix.row_stride + feature_index * matrix.column_stride, np.float64
        )
        for batch_start in range(0, row_count, _ENCODE_BATCH_ROWS):
            for row in range(min(_ENCODE_BATCH_ROWS, row_count - batch_start)):
                block.values[row] = source[(batch_start + row) * matrix.row_stride]
            values = load_n_lanes(block.values, 0, _ENCODE_BATCH_ROWS)
            codes = select_lanes(values == values, broadcast_n_lanes(np.uint8(1), _ENCODE_BATCH_ROWS), 0)
            for index in range(used_thresholds.offsets[feature_index], used_thresholds.offsets[feature_index + 1]):
                threshold_index = used_thresholds.values[index]
                code_above = broadcast_n_lanes(
                    np.uint8(threshold_index - thresholds.offsets[feature_index] + 2), _ENCODE_BATCH_ROWS
                )
                codes = select_lanes(values > thresholds.values[threshold_index], code_above, codes)
            store_vector(block.codes, (feature_index + 1) * _BLOCK_ROWS + batch_start, codes)


@jit_inline
def _find_value_indices(forest: Forest, tree_index: int, codes: Pointer) -> Vector:
    """Return, for each row of the block, the index of its leaf's values within one tree."""
    root_index = forest.node_offsets[tree_index]
    current_indices = value_indices = broadcast_n_lanes(np.uint8(0), _BLOCK_ROWS)
    for node_index in range(forest.node_offsets[tree_index + 1] - root_index):
        node = forest.nodes[root_index + node_index]
        is_at_node = current_indices == node_index
        left_index = node_index + get_child_offset(node)
        missing_goes_right = get_missing_goes_right(node)
        feature_codes = load_n_lanes(codes, (get_feature_index(node) + 1) * _BLOCK_ROWS, _BLOCK_ROWS)
        # Subtracting 1 wraps the missing code 0 around to 255.
        goes_right = feature_codes - missing_goes_right > get_threshold_code(node) - missing_goes_right
        child_indices = select_lanes(goes_right, broadcast_n_lanes(np.uint8(left_index + 1), _BLOCK_ROWS), left_index)
        current_indices = select_lanes(is_at_node, child_indices, current_indices)
        # The last node that a row visits is its leaf, whose threshold field is the index of its values.
        value_indices = select_lanes(
            is_at_node, broadcast_n_lanes(np.uint8(get_threshold_code(node)), _BLOCK_ROWS), value_indices
        )
    return value_indices
