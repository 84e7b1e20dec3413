"""Prediction with a `Forest`: selects a traversal kernel and distributes the rows over threads.

Many rows in small trees use `vector_traversal.py`, and everything else uses `traversal.py`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from latewood.core.executor import make_batch_slices, map_parallel
from latewood.trees.forest import Forest
from latewood.trees.nodes import get_threshold_code
from latewood.trees.ranks import StridedMatrix, encode_matrix
from latewood.trees.traversal import TRAVERSAL_BATCH_SIZE, TraversalOutput, traverse_forest
from latewood.trees.vector_traversal import can_traverse_vectorized, traverse_vectorized

_MIN_VECTORIZED_ROWS = 64  # The vectorized kernel always processes a full block, which is wasteful for fewer rows.
_MIN_TRAVERSALS_PER_THREAD = 20_000  # In (row, tree) pairs. Fewer take less time than starting a thread.


def predict_forest(forest: Forest, features: np.ndarray, thread_count: int) -> np.ndarray:
    """Return the sum of the trees' leaf values over `forest.divisor`, shape (row_count, output_count).

    Args:
        forest: The trees.
        features: Shape (row_count, feature_count), with NaN for missing values.
        thread_count: Maximum number of threads.
    """
    matrix = _to_strided_matrix(forest, features)
    sums = np.zeros((matrix.row_count, forest.output_count))
    if matrix.row_count >= _MIN_VECTORIZED_ROWS and can_traverse_vectorized(forest):
        traverse = partial(traverse_vectorized, forest, matrix, sums)
    else:
        traverse = partial(traverse_forest, forest, matrix, TraversalOutput(sums))
    _run_in_batches(traverse, matrix, forest.tree_count, thread_count)
    if forest.divisor != 1:
        sums /= forest.divisor
    return sums


def find_leaf_indices(forest: Forest, features: np.ndarray, thread_count: int) -> np.ndarray:
    """Return the node index, relative to the root, of the leaf that each row reaches, shape (row_count, tree_count).

    Args:
        forest: The trees.
        features: Shape (row_count, feature_count), with NaN for missing values.
        thread_count: Maximum number of threads.
    """
    matrix = _to_strided_matrix(forest, features)
    leaf_indices = np.empty((len(features), forest.tree_count), np.int32)
    traverse = partial(traverse_forest, forest, matrix, TraversalOutput(leaf_indices=leaf_indices))
    _run_in_batches(traverse, matrix, forest.tree_count, thread_count)
    return leaf_indices


def predict_per_tree(forest: Forest, features: np.ndarray, thread_count: int) -> np.ndarray:
    """Return each tree's leaf values, shape (row_count, tree_count, output_count).

    Args:
        forest: The trees.
        features: Shape (row_count, feature_count), with NaN for missing values.
        thread_count: Maximum number of threads.
    """
    leaf_nodes = forest.nodes[find_leaf_indices(forest, features, thread_count) + forest.node_offsets[:-1]]
    return forest.leaf_values[get_threshold_code(leaf_nodes) + forest.value_offsets[:-1]]


def predict_out_of_bag(forest: Forest, features: np.ndarray, in_bag_bits: np.ndarray, thread_count: int) -> np.ndarray:
    """Average, for each training row, the trees whose sample did not include it.

    Args:
        forest: A random forest.
        features: The training rows, of shape (row_count, feature_count), with NaN for missing values.
        in_bag_bits: One bitset of rows per tree, from `compute_in_bag_bits`.
        thread_count: Maximum number of threads.

    Returns:
        Shape (row_count, output_count), with NaN for a row that is in every tree's sample.
    """
    matrix = _to_strided_matrix(forest, features)
    sums = np.zeros((len(features), forest.output_count))
    out_of_bag_counts = np.full(len(features), float(forest.tree_count))
    traverse = partial(traverse_forest, forest, matrix, TraversalOutput(sums, in_bag_bits=in_bag_bits))
    _run_in_batches(traverse, matrix, forest.tree_count, thread_count)
    for tree_bits in in_bag_bits:
        out_of_bag_counts -= np.unpackbits(tree_bits, count=len(features), bitorder="little")
    return sums / np.where(out_of_bag_counts > 0, out_of_bag_counts, np.nan)[:, None]


def encode_features(forest: Forest, features: np.ndarray) -> np.ndarray:
    """Return the int32 code (see `ranks.py`) of each value in `features` under the thresholds of `forest`."""
    return encode_matrix(_to_strided_matrix(forest, features), forest.thresholds, np.empty(features.shape, np.int32))


def _to_strided_matrix(forest: Forest, features: np.ndarray) -> StridedMatrix:
    if features.shape[1] != forest.feature_count:
        raise ValueError(f"features must have {forest.feature_count} columns, got {features.shape[1]}")
    return StridedMatrix.from_array(features)


def _run_in_batches(
    traverse: Callable[[slice], None], matrix: StridedMatrix, tree_count: int, thread_count: int
) -> None:
    """Call `traverse` on slices that cover the rows of `matrix`, in parallel if there is enough work."""
    if 0 < matrix.row_count <= TRAVERSAL_BATCH_SIZE:
        traverse(slice(0, matrix.row_count))
        return
    thread_count = max(1, min(thread_count, matrix.row_count * tree_count // _MIN_TRAVERSALS_PER_THREAD))
    # The kernel passes a whole batch through one tree at a time, so larger batches reuse a cached tree for longer.
    max_batch_rows = max(TRAVERSAL_BATCH_SIZE, min(2**20 // matrix.feature_count, 2**23 // tree_count))
    task_count = thread_count * -(-matrix.row_count // (thread_count * max_batch_rows))
    map_parallel(
        traverse, make_batch_slices(matrix.row_count, -(-matrix.row_count // max(task_count, 1))), thread_count
    )
