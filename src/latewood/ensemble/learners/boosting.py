"""The histogram-based gradient boosting learner (Friedman, 2001; Ke et al., 2017)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.ensemble.learners.base import MIN_REDUCED_ITERATION_COUNT, SUBLEARNER_SEED_STRIDE, FitStage, TreeLearner
from latewood.ensemble.learners.monotonic import get_constrained_indices, get_monotonic_constraints
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.cache import CacheKey
from latewood.targets.objectives import Objective
from latewood.trees.boosting.binning import BinnedMatrix, bin_features
from latewood.trees.boosting.booster import Booster, BoostingParams

_PROXY_LEARNING_RATE_FACTOR = 4
_MAX_PROXY_ROUND_COUNT = 180
_MAX_RAISED_LEARNING_RATE = 0.2  # Neither a proxy nor a time budget raises the learning rate past this.
# A member with less ensemble weight than the threshold gets a proportionally higher learning rate, up to the maximum.
_LOW_WEIGHT_THRESHOLD = 0.25
_MAX_LOW_WEIGHT_LEARNING_RATE = 0.12
# The fractions of the rounds at which a stage ends. Early stopping chooses among them.
_STAGE_FRACTIONS = np.array([0.03, 0.06, 0.1, 0.16, 0.25, 0.35, 0.5, 0.65, 0.8, 1.0])
_L2_PER_MIN_LEAF_ROW = 3.0  # The L2 penalty on leaf values, as a multiple of the minimum leaf size.
# Each tree samples this fraction of the rows, up to the maximum.
_BAGGING_FRACTION = 0.7
_MAX_ROWS_PER_TREE = 150_000
# In units of the cost of adding one sampled row to the histograms.
_COST_PER_ROW = 0.25
_COST_PER_LEAF = 150


@dataclass(frozen=True, kw_only=True)
class BoostingLearner(TreeLearner):
    """Fits `iteration_count` boosting rounds.

    Attributes:
        params: The hyperparameters from the plan. `fit` adds those that depend on the rows and the objective.
    """

    is_sequential: ClassVar[bool] = True
    matrix_cache_key: ClassVar[CacheKey[BinnedMatrix]] = CacheKey("bins")

    params: BoostingParams

    @property
    def total_step_size(self) -> float:
        return self.iteration_count * self.params.learning_rate

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        params = BoostingParams(
            learning_rate=plan.boosting_rate,
            max_leaf_nodes=plan.boosting_leaves,
            min_samples_leaf=plan.boosting_leaf,
            feature_fraction=plan.boosting_share,
            uses_random_thresholds=plan.random_cuts,
            seed=plan.seed,
        )
        return cls(iteration_count=plan.most_rounds, params=params)

    def to_proxy(self, row_count: int) -> Self:
        raised_rate = min(_PROXY_LEARNING_RATE_FACTOR * self.params.learning_rate, _MAX_RAISED_LEARNING_RATE)
        learning_rate = max(self.params.learning_rate, raised_rate)
        round_count = min(_MAX_PROXY_ROUND_COUNT, math.ceil(self.total_step_size / learning_rate))
        return replace(self, iteration_count=round_count, params=replace(self.params, learning_rate=learning_rate))

    def scale_iterations(self, fraction: float, weight: float = 1.0) -> Self:
        """Scale `total_step_size` by `fraction`.

        A member of low `weight` takes fewer, larger steps, whose noise the ensemble averages.
        """
        factor = min(_LOW_WEIGHT_THRESHOLD / weight, _MAX_LOW_WEIGHT_LEARNING_RATE / self.params.learning_rate)
        return self._raise_learning_rate(factor, fraction)

    def reduce_cost(self, cost_fraction: float) -> Self:
        """Cut the rounds toward `cost_fraction` of them, and raise the learning rate to keep `total_step_size`."""
        factor = min(
            1 / max(cost_fraction, 1e-9),
            _MAX_RAISED_LEARNING_RATE / self.params.learning_rate,
            self.iteration_count / MIN_REDUCED_ITERATION_COUNT,
        )
        return self._raise_learning_rate(factor)

    def _raise_learning_rate(self, factor: float, step_size_fraction: float = 1.0) -> Self:
        """Multiply the learning rate by `factor` if that exceeds 1, and `total_step_size` by `step_size_fraction`."""
        factor = max(factor, 1.0)
        params = replace(self.params, learning_rate=factor * self.params.learning_rate)
        round_count = max(1, round(step_size_fraction * self.iteration_count / factor))
        return replace(self, iteration_count=round_count, params=params)

    def estimate_cost(self, row_count: int) -> float:
        histogram_cost = min(_BAGGING_FRACTION * row_count, _MAX_ROWS_PER_TREE)
        round_cost = histogram_cost + _COST_PER_ROW * row_count + _COST_PER_LEAF * self.params.max_leaf_nodes
        return self.iteration_count * round_cost

    def make_sublearner(self, index: int, count: int) -> Self:
        params = replace(self.params, seed=self.params.seed + SUBLEARNER_SEED_STRIDE * index)
        return replace(self, iteration_count=(self.iteration_count + index) // count, params=params)

    def prepare_matrix(self, training_set: TrainingSet) -> BinnedMatrix:
        cache = training_set.cache
        return cache.get_or_compute(
            self.matrix_cache_key,
            training_set.cache_key,
            lambda: bin_features(training_set.inputs.feature_matrix, cache.executor.thread_count, cache.bin_edges),
        )

    def fit(
        self, training_set: TrainingSet, objective: Objective, executor: Executor, has_deadline: bool
    ) -> Iterator[FitStage]:
        sample_weight = training_set.sample_weight
        if sample_weight is not None:
            sample_weight = sample_weight / sample_weight[sample_weight > 0].mean()
        booster = Booster(
            self.prepare_matrix(training_set),
            training_set.targets,
            objective.class_count,
            sample_weight,
            training_set.allowed_feature_indices,
            self._resolve_params(training_set, objective),
        )
        if training_set.warm_start_predictor:
            booster.set_init_scores(training_set.warm_start_predictor.predict_raw(training_set.inputs, 1))
        stage_ends = np.unique(np.ceil(_STAGE_FRACTIONS * self.iteration_count).astype(int)).tolist()
        for start_round, end_round in pairwise([0, *stage_ends]):
            forest = booster.fit_rounds(end_round - start_round)
            yield FitStage(TreePredictor(forest, is_boosted=True), end_round / self.iteration_count)

    def _resolve_params(self, training_set: TrainingSet, objective: Objective) -> BoostingParams:
        row_count = len(training_set.targets)
        min_samples_leaf = min(self.params.min_samples_leaf, max(2, row_count // 100))
        constraints = get_monotonic_constraints(training_set.cache, training_set.pipeline)
        return replace(
            self.params,
            loss=objective.loss,
            quantile=objective.quantile,
            increasing_features=get_constrained_indices(constraints, 1),
            decreasing_features=get_constrained_indices(constraints, -1),
            min_samples_leaf=min_samples_leaf,
            l2_regularization=_L2_PER_MIN_LEAF_ROW * min_samples_leaf,
            bagging_fraction=min(_BAGGING_FRACTION, _MAX_ROWS_PER_TREE / row_count),
        )
