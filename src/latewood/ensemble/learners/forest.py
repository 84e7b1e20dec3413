"""The random forest learner (Breiman, 2001)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor, make_batch_slices
from latewood.ensemble.learners.base import MIN_REDUCED_ITERATION_COUNT, SUBLEARNER_SEED_STRIDE, FitStage, TreeLearner
from latewood.ensemble.learners.monotonic import get_constrained_indices, get_monotonic_constraints
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.cache import CacheKey
from latewood.targets.objectives import LinkName, Objective
from latewood.trees.bagging.fit import (
    ForestFitInputs,
    RandomForestParams,
    compute_in_bag_bits,
    generate_tree_seeds,
    grow_forest,
    prepare_forest_inputs,
)
from latewood.trees.forest import Forest
from latewood.trees.predictor import predict_out_of_bag
from latewood.trees.ranks import Cuts, RankedMatrix, rank_features

# These bound the cost of a proxy fit.
_MAX_PROXY_TREE_COUNT = 48
_MAX_PROXY_SAMPLE_COUNT = 240_000  # Trees times rows per tree.
_PROXY_ROWS_PER_TREE_BOUNDS = (4000, 12_000)
_TREES_PER_THREAD_PER_STAGE = 4  # Under a deadline, which is checked between stages.


@dataclass(frozen=True, kw_only=True)
class ForestLearner(TreeLearner):
    """Fits `iteration_count` bagged trees.

    Attributes:
        feature_fraction: The fraction of the allowed features that each split considers.
        min_samples_leaf: The minimum number of rows in a leaf.
        max_rows_per_tree: The maximum size of each tree's sample of rows.
        seed: Seeds the sampling of rows and features.
    """

    matrix_cache_key: ClassVar[CacheKey[tuple[RankedMatrix, Cuts]]] = CacheKey("ranks")

    feature_fraction: float
    min_samples_leaf: int
    max_rows_per_tree: int
    seed: int

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        return cls(
            iteration_count=plan.trees,
            feature_fraction=plan.feature_share,
            min_samples_leaf=plan.leaf,
            max_rows_per_tree=plan.rows_per_tree,
            seed=plan.seed,
        )

    def to_proxy(self, row_count: int) -> Self:
        rows_per_tree = min(self.max_rows_per_tree, int(np.clip(row_count * 2 // 3, *_PROXY_ROWS_PER_TREE_BOUNDS)))
        tree_count = min(_MAX_PROXY_TREE_COUNT, _MAX_PROXY_SAMPLE_COUNT // min(row_count, rows_per_tree))
        return replace(self, iteration_count=tree_count, max_rows_per_tree=rows_per_tree)

    def scale_iterations(self, fraction: float, weight: float = 1.0) -> Self:
        return replace(self, iteration_count=max(1, round(fraction * self.iteration_count)))

    def reduce_cost(self, cost_fraction: float) -> Self:
        min_tree_count = min(self.iteration_count, MIN_REDUCED_ITERATION_COUNT)
        return replace(self, iteration_count=max(round(cost_fraction * self.iteration_count), min_tree_count))

    def estimate_cost(self, row_count: int) -> float:
        sample_size = min(row_count, self.max_rows_per_tree)
        return self.iteration_count * sample_size * math.log(sample_size + 1) ** 2

    def make_sublearner(self, index: int, count: int) -> Self:
        tree_count = (self.iteration_count + index) // count
        return replace(self, iteration_count=tree_count, seed=self.seed + SUBLEARNER_SEED_STRIDE * index)

    def get_link(self, objective: Objective) -> LinkName:
        """Return "shares" (class probabilities) or "identity": leaves hold means, whatever `objective`'s loss is."""
        return "shares" if objective.class_count else "identity"

    def prepare_matrix(self, training_set: TrainingSet) -> tuple[RankedMatrix, Cuts]:
        cache = training_set.cache
        return cache.get_or_compute(
            self.matrix_cache_key,
            training_set.cache_key,
            lambda: rank_features(training_set.inputs.feature_matrix, cache.executor.thread_count),
        )

    def fit(
        self, training_set: TrainingSet, objective: Objective, executor: Executor, has_deadline: bool
    ) -> Iterator[FitStage]:
        fit_inputs = self._build_fit_inputs(training_set, objective)
        _, thresholds = self.prepare_matrix(training_set)
        tree_seeds = generate_tree_seeds(self.seed, self.iteration_count)
        stage_size = _TREES_PER_THREAD_PER_STAGE * executor.thread_count if has_deadline else self.iteration_count
        for tree_slice in make_batch_slices(self.iteration_count, stage_size):
            forest = grow_forest(fit_inputs, thresholds, tree_seeds[tree_slice], executor)
            yield FitStage(TreePredictor(forest, is_boosted=False), tree_slice.stop / self.iteration_count)

    def predict_oob(
        self, forest: Forest, training_set: TrainingSet, objective: Objective, row_stride: int
    ) -> np.ndarray:
        """Predict training rows out of bag: each from only the trees whose sample excluded it.

        Args:
            forest: The result of this learner's `fit` on `training_set` and `objective`.
            training_set: The training set of that fit.
            objective: The objective of that fit.
            row_stride: Only every `row_stride`-th row is predicted, starting with the first.

        Returns:
            Raw outputs of shape (ceil(row_count / row_stride), output_count). NaN for a row that every tree sampled.
        """
        row_sampler = self._build_fit_inputs(training_set, objective).row_sampler
        thread_count = training_set.cache.executor.thread_count
        tree_seeds = generate_tree_seeds(self.seed, forest.tree_count)
        in_bag_bits = compute_in_bag_bits(row_sampler, len(training_set.targets), tree_seeds, thread_count, row_stride)
        return predict_out_of_bag(forest, training_set.inputs.feature_matrix[::row_stride], in_bag_bits, thread_count)

    def _build_fit_inputs(self, training_set: TrainingSet, objective: Objective) -> ForestFitInputs:
        sample_weight = training_set.sample_weight
        effective_row_count = len(training_set.targets)
        if sample_weight is not None:  # Kish's effective sample size.
            effective_row_count = round(sample_weight.sum() ** 2 / (sample_weight**2).sum())
        constraints = get_monotonic_constraints(training_set.cache, training_set.pipeline)
        params = RandomForestParams(
            max_features=max(1, round(self.feature_fraction * len(training_set.allowed_feature_indices))),
            min_samples_leaf=self.min_samples_leaf,
            max_samples=min(self.max_rows_per_tree, effective_row_count),
            allowed_features=training_set.allowed_feature_indices,
            increasing_features=get_constrained_indices(constraints, 1),
            decreasing_features=get_constrained_indices(constraints, -1),
        )
        ranked_matrix, _ = self.prepare_matrix(training_set)
        return prepare_forest_inputs(ranked_matrix, training_set.targets, objective.class_count, sample_weight, params)
