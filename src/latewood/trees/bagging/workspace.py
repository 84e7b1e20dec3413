"""The parameters and the per-thread scratch memory of the random forest kernels in `grower.py`.

The kernels compare *codes*, which are the ranks of feature values (see `ranks.py`). They search eight features at a
time, so a *vector* is eight int32 in one SIMD register, with one feature in each lane.
"""

from typing import NamedTuple

import numpy as np

from latewood.trees.simd import LANE_COUNT, allocate_aligned_zeros

# The smaller child is grown first, so the stack depth is at most log2 of the row count.
MAX_STACK_DEPTH = 40
MAX_BRUTE_FORCE_ROWS = 24  # Up to this node size, trying each row as the threshold is faster than a histogram.
FEATURE_SAMPLE_CACHE_SIZE = 256  # Number of recent feature samples that small nodes reuse. A power of 2.
HISTOGRAM_BLOCK_ROWS = 128  # Rows whose histogram indices are computed before any of them is accumulated.


class TreeParams(NamedTuple):
    """`RandomForestParams` resolved for the kernels. Fields without a comment have the same meaning as there."""

    class_count: int  # 0 for regression, and for two classes with Gini impurity, which is squared error on 0 and 1.
    is_binary: bool  # Whether the target has two classes.
    uses_entropy: bool
    uses_balanced_weights: bool
    allowed_features: np.ndarray  # Indices of the features to split on, so that one ranked matrix serves any subset.
    allowed_feature_count: int
    max_features: int
    min_samples_leaf: int
    min_samples_split: int
    max_depth: int  # -1 for no limit.
    max_exact_split_rows: int  # Nodes up to this size try every threshold.
    max_bins: int  # Upper limit on the histogram bins per feature.
    min_refinement_rows: int  # Nodes of at least this size repeat the search with finer bins around the best one.
    has_monotonic_constraints: bool
    monotonic_constraints: np.ndarray  # For each feature, 1 if increasing, -1 if decreasing, else 0.


class QuantizedNode(NamedTuple):
    """A node's range of rows in the workspace, and its totals in fixed-point integers (see `node_stats.py`)."""

    start_offset: int
    row_count: int
    class_count: int  # Number of classes present in the node, or 0 if it is split by squared error.
    weight_sum: int
    target_sum: int  # Sum of the weighted, centered targets. Only set if the node is split by squared error.
    count_bitmask: int  # The low bits of a weight sum that hold its row count, or 0 if none do.


class GrowerWorkspace(NamedTuple):
    """Scratch arrays that one thread reuses for every tree. A *slot* indexes the classes present in a node."""

    # The tree's in-bag rows, each once. A split leaves the larger child in place and appends the smaller one.
    row_indices: np.ndarray
    sample_weight: np.ndarray
    targets: np.ndarray
    in_bag_weights: np.ndarray  # Indexed by training row, and 0 if that is out of bag.
    # The current node.
    quantized_row_stats: np.ndarray  # Per row, an int32 weight below an int32 weighted target or class slot.
    goes_right_bits: np.ndarray  # One bit per row.
    node_codes: np.ndarray  # Per row, a vector of the codes of eight features.
    local_ranks: np.ndarray  # `node_codes` as ranks within the node.
    histogram_indices: np.ndarray  # Per row of a block, a vector of positions in `histogram`.
    histogram: np.ndarray  # All zero between uses.
    slot_by_class: np.ndarray  # All -1 between uses.
    class_by_slot: np.ndarray
    slot_weight_fractions: np.ndarray
    slot_total_weights: np.ndarray
    slot_left_weights: np.ndarray  # Per slot, a vector of its weight left of each feature's current threshold.
    candidate_features: np.ndarray
    # Bitsets of features, each of `bitset_word_count` int64 words.
    bitset_word_count: int
    nonconstant_bitsets: np.ndarray  # Per stack entry, the allowed features not yet found to be constant.
    feature_sample_cache: np.ndarray  # A ring buffer of recent feature samples.
    # The tree.
    shuffled_features: np.ndarray
    node_stack: np.ndarray  # Per pending node: node index, start offset, row count and depth.
    rng_state: np.ndarray

    @classmethod
    def from_sizes(
        cls, row_count: int, rows_per_tree: int, feature_count: int, tree_params: TreeParams
    ) -> "GrowerWorkspace":
        """Allocate the workspace of one thread.

        Args:
            row_count: Number of training rows.
            rows_per_tree: Maximum number of distinct rows in one tree's sample.
            feature_count: Number of features in the matrix, whether or not they are allowed.
            tree_params: Supplies the class count and the limits on the histogram's size.
        """
        word_count = -(-feature_count // 64)
        slot_count = max(tree_params.class_count, 2)
        bin_count = max(tree_params.max_bins, min(tree_params.max_exact_split_rows, rows_per_tree)) + 2
        row_capacity = 2 * rows_per_tree + 2 * MAX_STACK_DEPTH * LANE_COUNT
        return cls(
            row_indices=np.zeros(row_capacity, np.int32),
            sample_weight=np.zeros(row_capacity, np.float32),
            targets=np.zeros(row_capacity, np.float32),
            in_bag_weights=np.empty(row_count),
            quantized_row_stats=np.empty(rows_per_tree + LANE_COUNT, np.int64),
            goes_right_bits=np.empty(rows_per_tree // LANE_COUNT + 1, np.uint8),
            node_codes=allocate_aligned_zeros((rows_per_tree + 4) * LANE_COUNT, np.int32),
            local_ranks=allocate_aligned_zeros(
                (min(tree_params.max_exact_split_rows, rows_per_tree) + 4) * LANE_COUNT, np.int32
            ),
            histogram_indices=allocate_aligned_zeros(HISTOGRAM_BLOCK_ROWS * LANE_COUNT, np.int32),
            histogram=allocate_aligned_zeros(bin_count * (slot_count + 2) * LANE_COUNT, np.int32),
            slot_by_class=np.full(slot_count, -1, np.int64),
            class_by_slot=np.empty(slot_count, np.int64),
            slot_weight_fractions=np.empty(slot_count),
            slot_total_weights=np.empty(slot_count, np.int64),
            slot_left_weights=allocate_aligned_zeros(slot_count * LANE_COUNT, np.int32),
            candidate_features=np.zeros(feature_count + LANE_COUNT, np.int32),
            bitset_word_count=word_count,
            nonconstant_bitsets=np.empty(MAX_STACK_DEPTH * word_count, np.int64),
            feature_sample_cache=np.empty(FEATURE_SAMPLE_CACHE_SIZE * word_count, np.int64),
            shuffled_features=np.empty(feature_count, np.int32),
            node_stack=np.empty(MAX_STACK_DEPTH * 4, np.int64),
            rng_state=np.empty(1, np.uint64),
        )
