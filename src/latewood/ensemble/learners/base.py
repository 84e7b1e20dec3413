"""The interface of a learner: a frozen record of hyperparameters that fits a `Predictor` to a training set.

A *proxy* is a cheaper version of a learner, which the search fits many times in its place. A table that is too large
for one fit is divided into *shards* of rows. A *sublearner* is fitted on each, and their predictors are merged.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.predictors.registry import Predictor
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.cache import CacheKey
from latewood.targets.objectives import LinkName, Objective
from latewood.trees.forest import Forest, concatenate_forests, merge_forests

MIN_REDUCED_ITERATION_COUNT = 24  # A time budget cuts a learner to no fewer trees or rounds than this.
SUBLEARNER_SEED_STRIDE = 1000  # Keeps the seeds of sublearners apart from the consecutive seeds that users try.


class FitStage(NamedTuple):
    """One increment of a fit.

    Attributes:
        predictor: What this stage adds to the earlier ones.
        completed_fraction: The fraction of the learner's iterations that are complete after this stage.
    """

    predictor: Predictor
    completed_fraction: float


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    """Base class of learners. The defaults suit one that fits in a single cheap step, with no size to tune.

    Attributes:
        is_sequential: Whether each stage corrects the earlier ones, as in boosting. Such a learner is early stopped,
            runs on one thread, and continues from one shard to the next.
        predicts_residuals: The value of this attribute on the predictor, which decides what training set is built.
        matrix_cache_key: The key under which `prepare_matrix` caches and times its result, or None if it has none.
        iteration_count: The number of trees or boosting rounds.
    """

    is_sequential: ClassVar[bool] = False
    predicts_residuals: ClassVar[bool]
    matrix_cache_key: ClassVar[CacheKey[Any] | None] = None

    iteration_count: int = 1

    @classmethod
    @abstractmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Read the hyperparameters from `plan`, which has the settings of one member."""

    @abstractmethod
    def fit(
        self, training_set: TrainingSet, objective: Objective, executor: Executor, has_deadline: bool
    ) -> Iterator[FitStage]:
        """Fit a predictor in one or more stages.

        Args:
            training_set: The features, targets and weights.
            objective: The loss to minimize.
            executor: Supplies the threads.
            has_deadline: Whether the caller may stop after any stage, in which case stages should be short.
        """

    @property
    def total_step_size(self) -> float:
        """The rounds times the learning rate, which a sequential learner and its proxy can be compared by."""
        return 1.0

    def get_link(self, objective: Objective) -> LinkName:
        """Return the link function of the scores that are fitted under `objective`."""
        return objective.link

    def prepare_matrix(self, training_set: TrainingSet) -> object:
        """Return the features of `training_set` in the form that `fit` reads, cached so that members share them."""
        return training_set.inputs.feature_matrix

    def estimate_cost(self, row_count: int) -> float:
        """Estimate the work of a fit on `row_count` rows, in any unit that the learner shares with its proxy."""
        return float(row_count)

    def to_proxy(self, row_count: int) -> Self:
        """Return the proxy for fits on `row_count` rows."""
        return self

    def scale_iterations(self, fraction: float, weight: float = 1.0) -> Self:
        """Return a learner with `fraction` of this one's size, for a member of `weight` in the ensemble."""
        return self

    def reduce_cost(self, cost_fraction: float) -> Self:
        """Return a learner that takes `cost_fraction` of the work, or as little more as still learns well."""
        return self

    def select_shards(self, assigned_shard_indices: tuple[int, ...], shard_count: int) -> tuple[int, ...]:
        """Return the shards of a large table to fit on, or () to fit on the table's sample.

        Args:
            assigned_shard_indices: This member's part when the shards are divided among the members.
            shard_count: The number of shards in the table. A learner with state per series needs them all.
        """
        return ()

    def make_sublearner(self, index: int, count: int) -> Self:
        """Return the learner for the shard at position `index` among the `count` that were selected."""
        return self

    def concatenate_stages(self, predictors: Sequence[Predictor]) -> Predictor:
        """Combine `predictors`, which are those of the first stages of one fit, in order."""
        return self.merge_predictors(predictors)

    def merge_predictors(self, predictors: Sequence[Predictor]) -> Predictor:
        """Combine `predictors`, from one or more fits on different shards, into the form that is saved."""
        (predictor,) = predictors
        return predictor


@dataclass(frozen=True, kw_only=True)
class TreeLearner(Learner):
    """Base class of the learners that fit a `TreePredictor`."""

    predicts_residuals: ClassVar[bool] = True

    def select_shards(self, assigned_shard_indices: tuple[int, ...], shard_count: int) -> tuple[int, ...]:
        return assigned_shard_indices[: self.iteration_count]  # Each shard gets at least one iteration.

    def concatenate_stages(self, predictors: Sequence[Predictor]) -> Predictor:
        """Concatenate the trees of `predictors`, which share their split thresholds."""
        if len(predictors) == 1:
            return predictors[0]
        forests = _get_forests(predictors)
        tree_count = sum(forest.tree_count for forest in forests)
        return TreePredictor(concatenate_forests(forests, tree_count, self._get_divisor(forests)), self.is_sequential)

    def merge_predictors(self, predictors: Sequence[Predictor]) -> Predictor:
        """Concatenate the trees of `predictors`, and keep only the split thresholds that they use."""
        forests = _get_forests(predictors)
        return TreePredictor(merge_forests(forests, self._get_divisor(forests)), self.is_sequential)

    def _get_divisor(self, forests: Sequence[Forest]) -> float:
        return 1.0 if self.is_sequential else float(sum(forest.tree_count for forest in forests))


def _get_forests(predictors: Sequence[Predictor]) -> list[Forest]:
    return [predictor.forest for predictor in predictors if isinstance(predictor, TreePredictor)]
