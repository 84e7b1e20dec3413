"""Random forest fitting (Breiman, 2001): resolves the hyperparameters and grows batches of trees in parallel.

Call `prepare_forest_inputs` on a ranked matrix, then `grow_forest` with seeds from `generate_tree_seeds`.
"""

import math
import threading
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor, make_batch_slices, map_parallel
from latewood.core.resources import get_available_memory
from latewood.trees.bagging.grower import ForestBuffers, TreeTargets, fill_in_bag_weights, grow_trees
from latewood.trees.bagging.workspace import MAX_BRUTE_FORCE_ROWS, GrowerWorkspace, TreeParams
from latewood.trees.forest import Forest, concatenate_forests
from latewood.trees.monotonic import enforce_monotonic_constraints
from latewood.trees.nodes import MAX_LEAVES
from latewood.trees.ranks import Cuts, RankedMatrix
from latewood.trees.sampling import NO_SAMPLING, RowSampler

_ROWS_PER_TASK = 150_000  # Target size of a task, in sampled rows summed over its trees.
_BASELINE_CLASS_COUNT = 20  # With more classes, a task gets proportionally fewer rows, since each costs more.
_SMALL_NODE_ROWS = 64  # If depth or leaf size is limited, nodes up to this size get an exact split search.
_MIN_REFINEMENT_ROWS = 512  # If refinement is enabled, it applies to nodes of at least this size.
_MAX_UNCHECKED_BYTES = 2**28  # A smaller forest is not checked against the available memory.
_EMPTY_THRESHOLDS = Cuts(np.empty(0), np.zeros(1, np.int64))


@dataclass(frozen=True)
class RandomForestParams:
    """Hyperparameters of a random forest.

    Attributes:
        max_features: Number of features sampled at each node.
        min_samples_leaf: Minimum number of distinct rows in a leaf.
        min_samples_split: Minimum number of distinct rows in a node that is split.
        max_depth: Maximum depth of a tree, or None for no limit.
        uses_entropy: Whether classification uses entropy instead of Gini impurity.
        max_samples: Number of rows drawn for each tree. None means the number of training rows.
        uses_bootstrap: Whether rows are drawn with replacement.
        uses_balanced_weights: Whether each tree's sample is reweighted so that all classes have equal weight.
        allowed_features: Indices of the features that may be split on. None allows all.
        increasing_features: Indices of the features in which predictions must be nondecreasing.
        decreasing_features: Indices of the features in which predictions must be nonincreasing.
    """

    max_features: int
    min_samples_leaf: int = 1
    min_samples_split: int = 2
    max_depth: int | None = None
    uses_entropy: bool = False
    max_samples: int | None = None
    uses_bootstrap: bool = True
    uses_balanced_weights: bool = False
    allowed_features: tuple[int, ...] | None = None
    increasing_features: tuple[int, ...] = ()
    decreasing_features: tuple[int, ...] = ()


class ForestFitInputs(NamedTuple):
    """The data and parameters from which a worker can grow any tree of a forest, given the tree's seed."""

    ranked_matrix: RankedMatrix
    targets: TreeTargets
    row_sampler: RowSampler
    tree_params: TreeParams


def generate_tree_seeds(seed: int, tree_count: int) -> np.ndarray:
    """Derive one uint64 per tree from `seed`, so that a tree depends on neither the thread count nor `tree_count`."""
    return np.random.SeedSequence(seed).generate_state(tree_count, np.uint64)


def prepare_forest_inputs(
    ranked_matrix: RankedMatrix,
    targets: np.ndarray,
    class_count: int,
    sample_weight: np.ndarray | None,
    params: RandomForestParams,
) -> ForestFitInputs:
    """Convert training data and hyperparameters to the form that the kernels take.

    Args:
        ranked_matrix: The features, from `rank_features`.
        targets: Numeric targets or class indices, shape (row_count,).
        class_count: Number of classes, or 0 for regression. For two classes with Gini impurity, the forest has one
            output: the probability of class 1.
        sample_weight: Shape (row_count,), or None for equal weights.
        params: The hyperparameters.

    Raises:
        LatewoodError: If a tree's sample could have more than `MAX_LEAVES` distinct rows.
    """
    row_sampler = RowSampler.from_params(
        ranked_matrix.row_count, params.max_samples, params.uses_bootstrap, sample_weight
    )
    if min(row_sampler.sample_size, ranked_matrix.row_count) > MAX_LEAVES:
        raise LatewoodError(
            f"a tree holds at most {MAX_LEAVES:,} rows, got a sample of {row_sampler.sample_size:,}.",
            "Draw fewer rows for each tree.",
        )
    tree_params = _resolve_tree_params(params, ranked_matrix, class_count, row_sampler)
    return ForestFitInputs(ranked_matrix, _prepare_targets(targets, tree_params.class_count), row_sampler, tree_params)


def _resolve_tree_params(
    params: RandomForestParams, ranked_matrix: RankedMatrix, class_count: int, row_sampler: RowSampler
) -> TreeParams:
    """Fill in the defaults of `params` and choose the precision of the split search."""
    is_binary = class_count == 2
    if class_count <= 2 and not params.uses_entropy:
        class_count = 0  # Gini impurity on two classes is equivalent to squared error on 0 and 1.
    allowed_features = np.array(
        range(ranked_matrix.feature_count) if params.allowed_features is None else params.allowed_features, np.int32
    )
    max_features = min(params.max_features, len(allowed_features))
    min_samples_leaf = min(params.min_samples_leaf, ranked_matrix.row_count)

    # The search must be more precise if no averaging over random trees offsets a slightly suboptimal split, or if
    # growth stops before a deeper split can correct it.
    is_unrandomized = row_sampler.method == NO_SAMPLING and max_features == len(allowed_features)
    max_bins = max(64, min(8192 if is_unrandomized else 1024, 2**18 // max(class_count, 1)))
    if is_unrandomized:
        max_exact_split_rows = max_bins
    elif params.max_depth or params.min_samples_leaf > 1:
        max_exact_split_rows = _SMALL_NODE_ROWS
    else:
        max_exact_split_rows = MAX_BRUTE_FORCE_ROWS
    uses_refinement = is_unrandomized or params.max_depth or params.min_samples_leaf > _SMALL_NODE_ROWS

    monotonic_constraints = np.zeros(ranked_matrix.feature_count, np.int32)
    monotonic_constraints[list(params.increasing_features)] = 1
    monotonic_constraints[list(params.decreasing_features)] = -1
    return TreeParams(
        class_count=class_count,
        is_binary=is_binary,
        uses_entropy=params.uses_entropy,
        uses_balanced_weights=params.uses_balanced_weights,
        allowed_features=allowed_features,
        allowed_feature_count=len(allowed_features),
        max_features=max_features,
        min_samples_leaf=min_samples_leaf,
        min_samples_split=max(params.min_samples_split, 2 * min_samples_leaf),
        max_depth=params.max_depth or -1,
        max_exact_split_rows=max_exact_split_rows,
        max_bins=max_bins,
        min_refinement_rows=_MIN_REFINEMENT_ROWS if uses_refinement else ranked_matrix.row_count + 1,
        has_monotonic_constraints=bool(monotonic_constraints.any()),
        monotonic_constraints=monotonic_constraints,
    )


def _prepare_targets(targets: np.ndarray, class_count: int) -> TreeTargets:
    """Pair the targets with a float32 copy. Numeric targets are centered and scaled first, to preserve precision."""
    leaf_targets = np.array(targets, dtype=np.float64)
    if class_count:
        return TreeTargets(leaf_targets, leaf_targets.astype(np.float32))
    subsample = leaf_targets[:: len(leaf_targets) // 1000 + 1]
    centered = leaf_targets - np.median(subsample)
    scaled = centered / (np.abs(centered).max() or 1.0)
    return TreeTargets(leaf_targets, scaled.astype(np.float32))


def grow_forest(inputs: ForestFitInputs, thresholds: Cuts, seeds: np.ndarray, executor: Executor) -> Forest:
    """Grow one tree per seed and return a forest that averages them.

    Args:
        inputs: The result of `prepare_forest_inputs`.
        thresholds: The thresholds that `rank_features` returned with the ranked matrix.
        seeds: Seeds from `generate_tree_seeds`.
        executor: Runs the batches of trees.

    Raises:
        LatewoodError: If the first batch shows that the forest would not fit in memory.
    """
    tree_count = len(seeds)
    rows_per_tree = min(inputs.row_sampler.sample_size, inputs.ranked_matrix.row_count)
    total_cost = tree_count * rows_per_tree * max(inputs.tree_params.class_count, _BASELINE_CLASS_COUNT)
    tasks_per_thread = max(2, total_cost // (_BASELINE_CLASS_COUNT * _ROWS_PER_TASK * executor.thread_count))
    trees_per_task = math.ceil(tree_count / (tasks_per_thread * executor.thread_count))
    grower = _ForestGrower(inputs.targets, inputs.row_sampler, inputs.tree_params, trees_per_task)
    seed_batches = [seeds[tree_slice] for tree_slice in make_batch_slices(tree_count, trees_per_task)]
    batches = executor.map_tasks(
        _grow_tree_batch, (inputs.ranked_matrix, grower), seed_batches, on_abort=lambda: grower.stop_flag.fill(1)
    )
    with closing(batches):
        first_batch = next(batches)
        _check_available_memory(first_batch, tree_count)
        forest = concatenate_forests(chain([first_batch], batches), tree_count, float(tree_count))
    return forest._replace(thresholds=thresholds)


def _check_available_memory(first_batch: Forest, tree_count: int) -> None:
    """Raise `LatewoodError` if `tree_count` trees of the size of those in `first_batch` exceed the available memory."""
    batch_bytes = first_batch.nodes.nbytes + first_batch.node_weights.nbytes + first_batch.leaf_values.nbytes
    required_bytes = batch_bytes * tree_count / first_batch.tree_count
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise LatewoodError(
            f"{tree_count:,} such trees would take {required_bytes / 2**30:,.1f} GB, "
            f"and {available_bytes / 2**30:,.1f} GB is free.",
            "Use fewer trees, larger leaves, or fewer rows for each tree.",
        )


class _ForestGrower:
    """The fit inputs other than the matrix, with a cancellation flag and scratch memory for each thread."""

    def __init__(
        self, targets: TreeTargets, row_sampler: RowSampler, tree_params: TreeParams, trees_per_task: int
    ) -> None:
        self.targets = targets
        self.row_sampler = row_sampler
        self.tree_params = tree_params
        self.trees_per_task = trees_per_task
        self.stop_flag = np.zeros(1, np.uint8)
        self._scratch_by_thread: dict[int, tuple[GrowerWorkspace, ForestBuffers]] = {}

    def get_scratch(self, ranked_matrix: RankedMatrix) -> tuple[GrowerWorkspace, ForestBuffers]:
        """Return the calling thread's workspace and output buffers, which are allocated on first use."""
        thread_id = threading.get_ident()
        if thread_id not in self._scratch_by_thread:
            rows_per_tree = min(self.row_sampler.sample_size, ranked_matrix.row_count)
            buffers = _allocate_buffers(self.trees_per_task, rows_per_tree, self.tree_params)
            workspace = GrowerWorkspace.from_sizes(
                ranked_matrix.row_count, rows_per_tree, ranked_matrix.feature_count, self.tree_params
            )
            self._scratch_by_thread[thread_id] = (workspace, buffers)
        return self._scratch_by_thread[thread_id]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_scratch_by_thread": {}}


def _grow_tree_batch(ranked_matrix: RankedMatrix, grower: _ForestGrower, seeds: np.ndarray) -> Forest:
    """Grow one tree per seed, and copy them out of the thread's buffers into a forest without thresholds."""
    workspace, buffers = grower.get_scratch(ranked_matrix)
    tree_params = grower.tree_params
    grow_trees(
        ranked_matrix,
        grower.targets,
        grower.row_sampler,
        tree_params,
        seeds.copy(),
        workspace,
        buffers,
        grower.stop_flag,
    )
    node_offsets = np.append(0, buffers.node_end_offsets[: len(seeds)])
    value_offsets = np.append(0, buffers.value_end_offsets[: len(seeds)])
    forest = Forest(
        nodes=buffers.nodes[: node_offsets[-1]].copy(),
        node_weights=buffers.node_weights[: node_offsets[-1]].copy(),
        leaf_values=buffers.leaf_values[: value_offsets[-1]].copy(),
        node_offsets=node_offsets,
        value_offsets=value_offsets,
        thresholds=_EMPTY_THRESHOLDS,
        divisor=1.0,
    )
    if tree_params.has_monotonic_constraints and not grower.stop_flag[0]:
        return enforce_monotonic_constraints(forest, tree_params.monotonic_constraints)
    return forest


def _allocate_buffers(tree_count: int, rows_per_tree: int, tree_params: TreeParams) -> ForestBuffers:
    max_leaves = max(1, rows_per_tree // tree_params.min_samples_leaf)
    return ForestBuffers(
        nodes=np.empty(tree_count * 2 * max_leaves, np.int64),
        node_weights=np.empty(tree_count * 2 * max_leaves, np.float32),
        leaf_values=np.empty((tree_count * (max_leaves + tree_params.class_count), max(tree_params.class_count, 1))),
        node_end_offsets=np.zeros(tree_count, np.int64),
        value_end_offsets=np.zeros(tree_count, np.int64),
    )


def compute_in_bag_bits(
    row_sampler: RowSampler, row_count: int, seeds: np.ndarray, thread_count: int, step: int = 1
) -> np.ndarray:
    """Recompute from `seeds` which rows each tree was grown on.

    Args:
        row_sampler: The sampler of the fit, from `prepare_forest_inputs`.
        row_count: Number of training rows.
        seeds: The uint64 seed of each tree, as passed to `grow_forest`.
        thread_count: Maximum number of threads.
        step: Only every `step`-th row gets a bit, starting with the first.

    Returns:
        One little-endian uint8 bitset per tree, in which a bit is set if its row is in bag.
    """

    def compute_tree_bits(tree_index: int) -> np.ndarray:
        in_bag_weights = np.empty(row_count)
        fill_in_bag_weights(row_sampler, seeds[tree_index : tree_index + 1].copy(), in_bag_weights)
        return np.packbits(in_bag_weights[::step] > 0, bitorder="little")

    return np.stack(map_parallel(compute_tree_bits, range(len(seeds)), thread_count))
