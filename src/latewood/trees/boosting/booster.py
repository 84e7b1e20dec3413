"""Histogram-based gradient boosting on one thread: the hyperparameters, and the `Booster` that drives the kernels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from latewood.trees.boosting.binning import BinnedMatrix
from latewood.trees.boosting.grower import NODE_DTYPE, SCRATCH_SLOT_COUNT, TreeGrowerState
from latewood.trees.boosting.histogram import (
    FEATURES_PER_PASS,
    HISTOGRAM_STRIDE,
    ROWS_PER_BLOCK,
    HistogramBuilder,
    pad_bin_count,
)
from latewood.trees.boosting.iteration import BoosterBuffers, BoostingRoundParams, add_trees
from latewood.trees.boosting.losses import SOFTMAX_LOSS, initialize_loss
from latewood.trees.forest import Forest, concatenate_forests
from latewood.trees.simd import LANE_COUNT, allocate_aligned_zeros

_MAX_TREES_PER_ROUND = 12  # With more classes than this, several classes share each tree.
_HISTOGRAM_POOL_BYTES = 2**26  # Memory limit for the cached histograms of leaves.
_OPERATIONS_PER_CALL = 20_000_000  # Limits a kernel call to tens of milliseconds, so that Ctrl-C is handled promptly.


@dataclass(frozen=True)
class BoostingParams:
    """Hyperparameters of gradient boosting.

    Attributes:
        loss: The loss function. "classes" is the logistic loss for two classes, and softmax for more.
        learning_rate: Shrinkage factor of the leaf values.
        max_leaf_nodes: Maximum number of leaves per tree.
        min_samples_leaf: Minimum leaf size, enforced as a hessian sum in units of the parent's mean hessian. It is an
            exact row count if all weights and hessians are equal.
        feature_fraction: Fraction of the allowed features that is sampled for each tree.
        bagging_fraction: Probability that a row is sampled for each tree.
        l2_regularization: L2 penalty on the leaf values.
        uses_random_thresholds: Whether a node tries one random threshold per feature, as in extra trees.
        quantile: Quantile level of the "quantile" loss.
        increasing_features: Indices of the features in which predictions must be nondecreasing.
        decreasing_features: Indices of the features in which predictions must be nonincreasing.
        seed: Random seed.
    """

    loss: Literal["squared", "absolute", "huber", "quantile", "poisson", "tweedie", "classes"] = "squared"
    learning_rate: float = 0.1
    max_leaf_nodes: int = 31
    min_samples_leaf: int = 20
    feature_fraction: float = 0.5
    bagging_fraction: float = 1.0
    l2_regularization: float = 3.0
    uses_random_thresholds: bool = False
    quantile: float = 0.5
    increasing_features: tuple[int, ...] = ()
    decreasing_features: tuple[int, ...] = ()
    seed: int = 0


class Booster:
    """The state of a gradient boosting fit, which `fit_rounds` continues.

    The trees predict *raw scores*: the target itself, the log of its mean (Poisson and Tweedie losses), the log-odds
    (two classes) or the softmax logits (more classes).

    Args:
        binned: The features, from `bin_features`.
        targets: Numeric targets or class indices, shape (row_count,).
        class_count: Number of classes. Only the "classes" loss uses it.
        sample_weight: Shape (row_count,), or None for equal weights. Rows of weight 0 are dropped.
        allowed_features: Indices of the features that may be split on.
        params: The hyperparameters.

    Raises:
        ValueError: If the lengths differ, no weight is positive, or a target is invalid for the loss.
    """

    def __init__(
        self,
        binned: BinnedMatrix,
        targets: np.ndarray,
        class_count: int,
        sample_weight: np.ndarray | None,
        allowed_features: tuple[int, ...],
        params: BoostingParams,
    ) -> None:
        targets = np.asarray(targets, np.float64)
        weights = np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        if not len(binned.row_major_codes) == len(targets) == len(weights):
            raise ValueError(
                f"targets and sample_weight must have {len(binned.row_major_codes)} rows, "
                f"got {len(targets)} and {len(weights)}."
            )
        self._has_weight = weights > 0
        targets = targets[self._has_weight]
        weights = weights[self._has_weight]
        _validate_targets(targets, weights, params.loss, class_count)
        self._mean_weight = float(weights.mean())
        normalized_weights = np.maximum(weights / self._mean_weight, 1e-12)
        self._loss, self._base_scores = initialize_loss(
            params.loss, params.quantile, targets, normalized_weights, class_count
        )
        self._thresholds = binned.thresholds
        self._fitted_tree_count = 0

        bin_counts = np.diff(binned.thresholds.offsets) + 2
        # A feature without thresholds can still separate missing from present values.
        feature_indices = np.array(
            [
                index
                for index in sorted(set(allowed_features))
                if bin_counts[index] > 2 or np.ptp(binned.column_major_codes[index])
            ],
            np.int64,
        )
        row_major_codes, column_major_codes = _select_codes(binned, feature_indices, self._has_weight)
        is_increasing = np.isin(feature_indices, params.increasing_features)
        is_decreasing = np.isin(feature_indices, params.decreasing_features)
        monotonic_constraints = is_increasing.astype(np.int64) - is_decreasing
        max_leaf_nodes = max(1, min(params.max_leaf_nodes, len(targets)))
        self._histogram_builder = _allocate_histogram_builder(
            row_major_codes,
            column_major_codes,
            bin_counts[feature_indices],
            monotonic_constraints,
            params.feature_fraction,
            max_leaf_nodes,
        )
        self._nodes = np.zeros(2 * max_leaf_nodes, NODE_DTYPE)
        self._grower = _allocate_grower(self._histogram_builder, self._loss.padded_row_count, max_leaf_nodes, params)
        is_softmax = self._loss.loss_type == SOFTMAX_LOSS
        output_indices = np.unique(targets).astype(np.int64) if is_softmax else np.zeros(1, np.int64)
        self._round_params = BoostingRoundParams(
            learning_rate=float(params.learning_rate),
            l2_regularization=params.l2_regularization / self._mean_weight,
            bagging_fraction=float(params.bagging_fraction),
            is_weighted=bool(np.ptp(weights)),
            feature_indices=feature_indices,
            output_indices=output_indices,
            output_count=len(output_indices),
            trees_per_round=min(len(output_indices), _MAX_TREES_PER_ROUND),
        )

    def set_init_scores(self, scores: np.ndarray) -> None:
        """Continue from the raw scores of existing trees instead of the base score. Call it before `fit_rounds`.

        Args:
            scores: Shape (row_count, output_count), including the rows of weight 0.
        """
        raw_predictions = self._loss.raw_predictions.reshape(self._loss.output_count, -1)[:, : self._loss.row_count]
        raw_predictions += ((scores[self._has_weight] - self._base_scores) / self._loss.target_scale).T
        self._base_scores = np.zeros_like(self._base_scores)

    def fit_rounds(self, rounds: int) -> Forest:
        """Fit `rounds` more boosting rounds and return only their trees. A fit's first tree includes the base score."""
        if rounds < 1:
            raise ValueError(f"rounds must be at least 1, got {rounds}.")
        tree_count = rounds * self._round_params.trees_per_round
        sampled_feature_count = self._histogram_builder.sampled_feature_count
        operations_per_tree = (
            self._loss.row_count * (sampled_feature_count + 8 + self._loss.output_count)
            + self._grower.max_leaf_nodes * self._histogram_builder.slot_size
        )
        batch_size = max(1, _OPERATIONS_PER_CALL // operations_per_tree)
        batches = (self._fit_trees(min(batch_size, tree_count - start)) for start in range(0, tree_count, batch_size))
        return concatenate_forests(batches, tree_count, 1.0)

    def _fit_trees(self, tree_count: int) -> Forest:
        leaf_capacity = tree_count * self._grower.max_leaf_nodes
        out = BoosterBuffers(
            nodes=np.empty(2 * leaf_capacity, np.int64),
            node_weights=np.empty(2 * leaf_capacity, np.float32),
            leaf_values=np.zeros((leaf_capacity, self._loss.output_count)),
            node_offsets=np.zeros(tree_count + 1, np.int64),
            value_offsets=np.zeros(tree_count + 1, np.int64),
        )
        add_trees(
            self._round_params,
            self._loss,
            self._grower,
            self._histogram_builder,
            self._nodes,
            self._fitted_tree_count,
            out,
        )
        if not self._fitted_tree_count:
            out.leaf_values[: out.value_offsets[1]] += self._base_scores
        self._fitted_tree_count += tree_count
        nodes = out.nodes[: out.node_offsets[-1]]
        leaf_values = out.leaf_values[: out.value_offsets[-1]]
        node_weights = out.node_weights[: len(nodes)] * np.float32(np.clip(self._mean_weight, 1e-20, 1e20))
        return Forest(nodes, node_weights, leaf_values, out.node_offsets, out.value_offsets, self._thresholds, 1.0)


def _validate_targets(targets: np.ndarray, weights: np.ndarray, loss: str, class_count: int) -> None:
    """Raise `ValueError` unless the rows of positive weight are valid for `loss`."""
    if not len(weights):
        raise ValueError("sample_weight must have a value above 0.")
    if not np.isfinite(targets).all() or not np.isfinite(weights).all():
        raise ValueError("targets and sample_weight must be finite.")
    if loss == "classes" and not np.isin(targets, np.arange(class_count)).all():
        raise ValueError(f"targets must be class indices below class_count={class_count}.")
    if loss in ("poisson", "tweedie") and targets.min() < 0:
        raise ValueError(f"targets must be 0 or more for the {loss} loss, got {targets.min()}.")


def _select_codes(
    binned: BinnedMatrix, feature_indices: np.ndarray, row_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row-major and column-major codes of a subset of features and rows, copying only if necessary."""
    if len(feature_indices) == len(binned.column_major_codes) and row_mask.all():
        return binned.row_major_codes, binned.column_major_codes
    column_major_codes = binned.column_major_codes[feature_indices]
    if not row_mask.all():
        column_major_codes = column_major_codes.compress(row_mask, axis=1)
    return np.ascontiguousarray(column_major_codes.T), column_major_codes


def _allocate_grower(
    builder: HistogramBuilder, padded_row_count: int, max_leaf_nodes: int, params: BoostingParams
) -> TreeGrowerState:
    slot_count = len(builder.histogram_pool) // builder.slot_size
    return TreeGrowerState(
        column_major_codes=builder.column_major_codes,
        row_count=builder.row_count,
        row_indices=np.empty(builder.row_count + LANE_COUNT, np.int32),
        partition_buffer=np.empty(builder.row_count + LANE_COUNT, np.int32),
        gradient_pairs=np.empty(padded_row_count, np.int64),
        split_gains=np.zeros(2 * max_leaf_nodes + LANE_COUNT, np.float32),
        free_slots=np.empty(slot_count, np.int64),
        slot_count=slot_count,
        max_leaf_nodes=max_leaf_nodes,
        min_samples_leaf=max(1, int(params.min_samples_leaf)),
        has_monotonic_constraints=bool(builder.monotonic_constraints.any()),
        uses_random_thresholds=bool(params.uses_random_thresholds),
        rng_state=np.random.SeedSequence(params.seed % 2**64).generate_state(1, np.uint64),
    )


def _allocate_histogram_builder(
    row_major_codes: np.ndarray,
    column_major_codes: np.ndarray,
    bin_counts: np.ndarray,
    monotonic_constraints: np.ndarray,
    feature_fraction: float,
    max_leaf_nodes: int,
) -> HistogramBuilder:
    """Allocate histogram memory, with slots that are large enough for any sample of features."""
    feature_count = len(bin_counts)
    sampled_feature_count = min(feature_count, max(1, round(feature_fraction * feature_count)))
    slot_size = max(LANE_COUNT, int(np.sort(pad_bin_count(bin_counts))[feature_count - sampled_feature_count :].sum()))
    slot_count = SCRATCH_SLOT_COUNT + min(max_leaf_nodes, _HISTOGRAM_POOL_BYTES // (8 * slot_size))
    return HistogramBuilder(
        row_major_codes=row_major_codes.reshape(-1),
        column_major_codes=column_major_codes.reshape(-1),
        row_count=len(row_major_codes),
        feature_count=feature_count,
        bin_counts=bin_counts,
        monotonic_constraints=monotonic_constraints,
        sampled_features=np.zeros(sampled_feature_count + FEATURES_PER_PASS, np.int64),
        sampled_feature_count=sampled_feature_count,
        feature_offsets=np.zeros(sampled_feature_count + 1, np.int64),
        bin_sums=allocate_aligned_zeros(sampled_feature_count * HISTOGRAM_STRIDE, np.int64),
        row_block=np.empty(2 * ROWS_PER_BLOCK, np.int64),
        histogram_pool=allocate_aligned_zeros(slot_count * slot_size, np.int64),
        slot_size=slot_size,
    )
