"""Interleaved traversal of trees of any size.

A *traversal* is one (row, tree) pair on its way from the root to a leaf. Each of its loads depends on the previous one,
so a batch of traversals is interleaved to hide memory latency: a pass advances each by one node, and every few passes
those at a leaf are removed. A batch holds many rows in one tree, or a few rows in many trees.

Rows are normally first encoded as integer codes (see `ranks.py`), which makes each step cheap. With few trees and many
features, encoding costs more than it saves, so the raw values are compared with the thresholds instead.
"""

import math
from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline, jit_kernel
from latewood.trees.forest import Forest, get_threshold_index
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling, prefetch, select_branchless, to_pointers
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code
from latewood.trees.ranks import ENCODE_SCRATCH_SIZE, StridedMatrix, encode_row, encode_row_range
from latewood.trees.simd import load_n_lanes, store_vector

TRAVERSAL_BATCH_SIZE = 256  # Number of interleaved traversals.
_PASSES_PER_COMPACTION = 4
_SEARCHES_PER_STEP = 3  # Rows are encoded only if that takes fewer binary search steps than this per tree step.
_OUTPUTS_PER_VECTOR = 4


class TraversalOutput(NamedTuple):
    """The buffers of a traversal. An unused one is empty.

    Attributes:
        leaf_value_sums: Leaf values are added to it, shape (row_count, output_count).
        leaf_indices: If not empty, receives the leaf indices in place of the sums, shape (row_count, tree_count).
        in_bag_bits: Input with one bitset of rows per tree. A set bit excludes that tree for that row.
    """

    leaf_value_sums: np.ndarray = np.empty((0, 0))
    leaf_indices: np.ndarray = np.empty((0, 0), np.int32)
    in_bag_bits: np.ndarray = np.empty((0, 0), np.uint8)


def traverse_forest(forest: Forest, matrix: StridedMatrix, output_buffers: TraversalOutput, row_slice: slice) -> None:
    """Pass a range of rows through every tree. Threads may share the buffers if their ranges do not overlap.

    Args:
        forest: The trees.
        matrix: The feature values of all rows.
        output_buffers: Receives the sums or the leaf indices, at the same row indices as in `matrix`.
        row_slice: A nonempty range of rows, with an explicit start and stop.
    """
    tree_count = forest.tree_count
    threshold_count = len(forest.thresholds.values)
    search_steps = matrix.feature_count * math.log2(threshold_count / matrix.feature_count + 4)
    tree_steps = tree_count * math.log2(len(forest.nodes) / tree_count)
    uses_codes = not threshold_count or search_steps < _SEARCHES_PER_STEP * tree_steps
    codes = np.zeros((row_slice.stop - row_slice.start) * (matrix.feature_count + 1) if uses_codes else 0, np.int32)
    _traverse_rows(forest, matrix, row_slice.start, row_slice.stop, codes, np.empty(_SCRATCH_SIZE), output_buffers)


class _TraversalBatch(NamedTuple):
    """Int64 pointers to the state of up to `TRAVERSAL_BATCH_SIZE` traversals."""

    # Indexed by slot. Active traversals are compacted into the first slots.
    node_indices: Pointer
    row_offsets: Pointer  # Start of the row's codes or values. Codes follow a 0, which a leaf reads as feature -1.
    traversal_ids: Pointer
    value_indices: Pointer  # Prefetched positions in the feature matrix, and finally in the leaf values.
    threshold_indices: Pointer
    # Indexed by traversal id.
    leaf_indices: Pointer
    row_indices: Pointer
    tree_indices: Pointer


# In 8-byte elements. Encoding finishes before traversal starts, so they share one buffer.
_SCRATCH_SIZE = max(ENCODE_SCRATCH_SIZE, len(_TraversalBatch._fields) * TRAVERSAL_BATCH_SIZE)


@jit_inline
def _advance_by_codes(
    nodes: Pointer, codes: Pointer, batch: _TraversalBatch, traversal_count: int, has_missing: bool
) -> None:
    """Advance each traversal by one node, comparing codes. One that is at a leaf stays there."""
    for slot in range(traversal_count):
        disable_unrolling()
        node_index = batch.node_indices[slot]
        node = nodes[node_index]
        code = np.uint32(codes[batch.row_offsets[slot] + get_feature_index(node)])
        threshold_code = np.uint32(get_threshold_code(node))
        if has_missing:  # Subtracting 1 wraps the missing code 0 around to the largest uint32.
            code = np.uint32(code - get_missing_goes_right(node))
            threshold_code = np.uint32(threshold_code - get_missing_goes_right(node))
        node_index += get_child_offset(node) + (code > threshold_code)
        prefetch(nodes, node_index)
        batch.node_indices[slot] = node_index


@jit_inline
def _advance_by_values(forest: Forest, matrix: StridedMatrix, batch: _TraversalBatch, traversal_count: int) -> None:
    """Advance each traversal by one node, comparing raw values. A first loop prefetches the scattered operands."""
    for slot in range(traversal_count):
        disable_unrolling()
        node = forest.nodes[batch.node_indices[slot]]
        batch.value_indices[slot] = batch.row_offsets[slot] + max(get_feature_index(node), 0) * matrix.column_stride
        batch.threshold_indices[slot] = max(get_threshold_index(node, forest.thresholds.offsets), 0)
        prefetch(matrix.values, batch.value_indices[slot])
        prefetch(forest.thresholds.values, batch.threshold_indices[slot])
        prefetch(forest.nodes, batch.node_indices[slot] + get_child_offset(node))
    for slot in range(traversal_count):
        disable_unrolling()
        node_index = batch.node_indices[slot]
        node = forest.nodes[node_index]
        value = matrix.values[batch.value_indices[slot]]
        threshold = forest.thresholds.values[batch.threshold_indices[slot]]
        goes_right = select_branchless(
            value != value, get_missing_goes_right(node), (value > threshold) | (get_threshold_code(node) == 0)
        )
        batch.node_indices[slot] = node_index + get_child_offset(node) + ((get_child_offset(node) != 0) & goes_right)
        prefetch(forest.nodes, batch.node_indices[slot])


@jit_inline
def _advance_to_leaves(
    forest: Forest,
    matrix: StridedMatrix,
    codes: Pointer,
    batch: _TraversalBatch,
    traversal_count: int,
    uses_codes: bool,
    has_missing: bool,
) -> None:
    """Advance until every traversal is at a leaf, and record that in `batch.leaf_indices`."""
    nodes = forest.nodes
    while traversal_count:
        for _ in range(_PASSES_PER_COMPACTION):
            if not uses_codes:
                _advance_by_values(forest, matrix, batch, traversal_count)
            elif has_missing:
                _advance_by_codes(nodes, codes, batch, traversal_count, np.bool_(True))
            else:
                _advance_by_codes(nodes, codes, batch, traversal_count, np.bool_(False))
        active_count = 0
        for slot in range(traversal_count):
            disable_unrolling()
            node_index = batch.node_indices[slot]
            traversal_id = batch.traversal_ids[slot]
            batch.leaf_indices[traversal_id] = node_index
            row_offset = batch.row_offsets[slot]
            batch.node_indices[active_count] = node_index
            batch.row_offsets[active_count] = row_offset
            batch.traversal_ids[active_count] = traversal_id
            active_count += get_child_offset(nodes[node_index]) != 0
        traversal_count = active_count


@jit_inline
def _add_leaf_values(
    forest: Forest, batch: _TraversalBatch, traversal_count: int, output_count: int, is_one_row: bool, sums: Pointer
) -> None:
    """Add the values of each traversal's leaf to its row of `sums`."""
    for traversal_id in range(traversal_count):
        tree_offset = forest.value_offsets[batch.tree_indices[traversal_id]]
        leaf = forest.nodes[batch.leaf_indices[traversal_id]]
        batch.value_indices[traversal_id] = (tree_offset + get_threshold_code(leaf)) * output_count
        prefetch(forest.leaf_values, batch.value_indices[traversal_id])
    if output_count > 1:
        vectorized_count = output_count - output_count % _OUTPUTS_PER_VECTOR
        for traversal_id in range(traversal_count):
            row_sums = cast_pointer(sums, batch.row_indices[traversal_id] * output_count, np.float64)
            values = cast_pointer(forest.leaf_values, batch.value_indices[traversal_id], np.float64)
            for first_output in range(0, vectorized_count, _OUTPUTS_PER_VECTOR):
                disable_unrolling()
                new_sums = load_n_lanes(row_sums, first_output, _OUTPUTS_PER_VECTOR) + load_n_lanes(
                    values, first_output, _OUTPUTS_PER_VECTOR
                )
                store_vector(row_sums, first_output, new_sums)
            for output_index in range(vectorized_count, output_count):
                disable_unrolling()
                row_sums[output_index] += values[output_index]
    elif is_one_row and traversal_count:  # Accumulate in a register, to avoid a store and a load per addition.
        total = sums[batch.row_indices[0]]
        for traversal_id in range(traversal_count):
            total += forest.leaf_values[batch.value_indices[traversal_id]]
        sums[batch.row_indices[0]] = total
    else:
        for traversal_id in range(traversal_count):
            sums[batch.row_indices[traversal_id]] += forest.leaf_values[batch.value_indices[traversal_id]]


@jit_kernel
def _traverse_rows(
    forest_arrays: Forest,
    matrix: StridedMatrix,
    start_row: int,
    stop_row: int,
    codes_array: np.ndarray,
    scratch_array: np.ndarray,
    output_buffers: TraversalOutput,
) -> None:
    """Traverse every tree for a range of rows. An empty `codes_array` selects the comparison of raw values."""
    forest = to_pointers(forest_arrays)
    codes = cast_pointer(to_pointers(codes_array), 1, np.int32)
    scratch = to_pointers(scratch_array)
    uses_codes = len(codes_array) > 0
    if not uses_codes:
        has_missing = False
    elif stop_row - start_row == 1:
        has_missing = encode_row(to_pointers(matrix), forest.thresholds, start_row, codes)
    else:
        has_missing = encode_row_range(
            to_pointers(matrix),
            forest.thresholds,
            start_row,
            stop_row - start_row,
            codes,
            matrix.feature_count + 1,
            scratch,
        )
    batch = _TraversalBatch(
        node_indices=cast_pointer(scratch, 0, np.int64),
        row_offsets=cast_pointer(scratch, TRAVERSAL_BATCH_SIZE, np.int64),
        traversal_ids=cast_pointer(scratch, 2 * TRAVERSAL_BATCH_SIZE, np.int64),
        value_indices=cast_pointer(scratch, 3 * TRAVERSAL_BATCH_SIZE, np.int64),
        threshold_indices=cast_pointer(scratch, 4 * TRAVERSAL_BATCH_SIZE, np.int64),
        leaf_indices=cast_pointer(scratch, 5 * TRAVERSAL_BATCH_SIZE, np.int64),
        row_indices=cast_pointer(scratch, 6 * TRAVERSAL_BATCH_SIZE, np.int64),
        tree_indices=cast_pointer(scratch, 7 * TRAVERSAL_BATCH_SIZE, np.int64),
    )
    tree_count = len(forest_arrays.node_offsets) - 1
    trees_per_batch = max(1, TRAVERSAL_BATCH_SIZE // (stop_row - start_row))
    for first_tree in range(0, tree_count, trees_per_batch):
        for first_row in range(start_row, stop_row, TRAVERSAL_BATCH_SIZE):
            traversal_count = np.int64(0)
            last_row = min(first_row + TRAVERSAL_BATCH_SIZE, stop_row) - 1
            row = first_row
            tree_index = first_tree
            for _ in range((last_row + 1 - first_row) * min(trees_per_batch, tree_count - first_tree)):
                batch.node_indices[traversal_count] = forest.node_offsets[tree_index]
                batch.row_offsets[traversal_count] = (
                    (row - start_row) * (matrix.feature_count + 1) if uses_codes else row * matrix.row_stride
                )
                batch.traversal_ids[traversal_count] = traversal_count
                batch.row_indices[traversal_count] = row
                batch.tree_indices[traversal_count] = tree_index
                if len(output_buffers.in_bag_bits):  # The next traversal overwrites one whose row is in bag.
                    traversal_count += 1 - (output_buffers.in_bag_bits[tree_index, row >> 3] >> (row & 7) & 1)
                else:
                    traversal_count += 1
                row += 1
                if row > last_row:
                    prefetch(forest.nodes, forest.node_offsets[tree_index])
                    row = first_row
                    tree_index += 1
            _advance_to_leaves(forest, to_pointers(matrix), codes, batch, traversal_count, uses_codes, has_missing)
            if len(output_buffers.leaf_indices):
                for traversal_id in range(traversal_count):
                    output_buffers.leaf_indices[batch.row_indices[traversal_id], batch.tree_indices[traversal_id]] = (
                        batch.leaf_indices[traversal_id] - forest.node_offsets[batch.tree_indices[traversal_id]]
                    )
            else:
                _add_leaf_values(
                    forest,
                    batch,
                    traversal_count,
                    forest_arrays.leaf_values.shape[1],
                    stop_row - start_row == 1,
                    to_pointers(output_buffers.leaf_value_sums),
                )
