"""Resolves a plan into one specification per ensemble member, and fits a member from its specification.

A *plan* is a model's configuration. A member is a *base margin* (an initial prediction) and a predictor. A learner
fits the predictor in *stages*: batches of trees, after any of which the fit can stop.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.config.plan import TRAINING_SET_SETTINGS, MemberPlan, Plan
from latewood.core.deadline import Deadline
from latewood.core.executor import Executor
from latewood.ensemble.learners.base import FitStage, Learner
from latewood.ensemble.learners.base_margin import BaseMargin
from latewood.ensemble.learners.boosting import BoostingLearner
from latewood.ensemble.learners.forest import ForestLearner
from latewood.ensemble.learners.monotonic import drop_constrained_columns, get_monotonic_constraints, is_constrained
from latewood.ensemble.learners.seasonal_naive import SeasonalNaiveLearner
from latewood.ensemble.learners.training_set import TrainingSet, build_forecaster_training_set, build_training_set
from latewood.ensemble.member import EnsembleMember
from latewood.features.cache import CacheKey, FeatureCache
from latewood.features.pipeline import TransformerSpecs, resolve_transformer_specs
from latewood.targets.base import Target
from latewood.targets.objectives import Objective
from latewood.targets.regression import RegressionTarget

# By the value of a member's `model` setting.
LEARNER_TYPES: dict[str, type[Learner]] = {"forest": ForestLearner, "boosting": BoostingLearner}

_MIN_MAPE_WEIGHT = 1e-6  # The weight of a row whose target is 0, which has no percentage error.
_METRIC_WEIGHTS_KEY = CacheKey[np.ndarray | None]("metric weights")


class MemberFitResult(NamedTuple):
    """A fitted member, and the fraction of its learner's iterations that were complete by the deadline."""

    member: EnsembleMember
    completed_fraction: float


@dataclass(frozen=True)
class MemberSpec:
    """Everything but the rows that is needed to fit one ensemble member.

    Attributes:
        name: The member's name in the plan.
        weight: Its weight in the ensemble.
        plan: The plan with this member's settings applied.
        transformer_specs: The feature transformers, which all members of the ensemble share.
        learner: Fits the member's predictor.
        objective: The loss that the learner minimizes.
    """

    name: str
    weight: float
    plan: Plan
    transformer_specs: TransformerSpecs
    learner: Learner
    objective: Objective

    @property
    def cache_key(self) -> str:
        """A key that two specifications of one search share only if they fit the same predictor."""
        settings = [getattr(self.plan, name) for name in TRAINING_SET_SETTINGS]
        return repr((self.transformer_specs, self.learner, self.objective, settings))

    def to_proxy(self, row_count: int) -> "MemberSpec":
        """Return this specification with the cheaper learner that the search fits on `row_count` rows."""
        return replace(self, learner=self.learner.to_proxy(row_count))

    def build_training_set(self, cache: FeatureCache, base_margin: BaseMargin | None = None) -> TrainingSet:
        """Build the learner's training set, with the user's row weights and monotonic constraints applied.

        Args:
            cache: The training rows and their features.
            base_margin: A base margin that was fitted on other rows. By default, one is fitted on these.
        """
        build = build_training_set if self.learner.predicts_residuals else build_forecaster_training_set
        training_set = build(cache, self.transformer_specs, self.plan, base_margin)
        sample_weight = cache.get_or_compute(_METRIC_WEIGHTS_KEY, (), lambda: _compute_metric_weights(cache))
        if sample_weight is None:
            sample_weight = training_set.sample_weight
        elif training_set.sample_weight is not None:
            sample_weight = sample_weight * training_set.sample_weight
        constraints = get_monotonic_constraints(cache, training_set.pipeline)
        allowed_indices = tuple(index for index in training_set.allowed_feature_indices if constraints.get(index) != 0)
        return replace(training_set, sample_weight=sample_weight, allowed_feature_indices=allowed_indices)

    def fit_stages(self, training_set: TrainingSet, executor: Executor, deadline: Deadline) -> list[FitStage]:
        """Fit the learner, and return its stages in order.

        Args:
            training_set: The result of `build_training_set`.
            executor: Supplies the threads.
            deadline: Checked after each stage, so the first stage is always fitted.
        """
        stages = []
        for stage in self.learner.fit(training_set, self.objective, executor, deadline.is_set):
            stages.append(stage)
            if deadline.has_passed:
                break
        return stages

    def build_member(self, training_set: TrainingSet, stages: Sequence[FitStage]) -> EnsembleMember:
        """Assemble a member from the first `stages` of a fit on `training_set`."""
        predictor = self.learner.concatenate_stages([stage.predictor for stage in stages])
        link = self.learner.get_link(self.objective)
        return EnsembleMember(self.name, self.weight, predictor, link, training_set.base_margin)

    def merge_members(self, members: Sequence[EnsembleMember]) -> EnsembleMember:
        """Merge `members`, one or more fits of this member with the same base margin, into the form that is saved."""
        predictor = self.learner.merge_predictors([member.predictor for member in members])
        return msgspec.structs.replace(members[0], predictor=predictor)

    def fit(self, cache: FeatureCache, executor: Executor, deadline: Deadline) -> MemberFitResult:
        """Build the training set and fit the member.

        Args:
            cache: The training rows and their features.
            executor: Supplies the threads.
            deadline: The fit stops after the stage in which this passes.
        """
        training_set = self.build_training_set(cache)
        stages = self.fit_stages(training_set, executor, deadline)
        member = self.merge_members([self.build_member(training_set, stages)])
        return MemberFitResult(member, stages[-1].completed_fraction)


def _compute_metric_weights(cache: FeatureCache) -> np.ndarray | None:
    """Return the user's row weights. For MAPE, divide them by |y|, which makes absolute errors percentage errors."""
    user_weights = cache.sample_weight_or_none
    if cache.plan.metric != "mape":
        return user_weights
    magnitudes = np.abs(cache.y_true)
    is_nonzero = magnitudes > 0
    inverse_magnitudes = np.median(magnitudes[is_nonzero]) / np.where(is_nonzero, magnitudes, np.inf)
    mape_weights = np.maximum(inverse_magnitudes, _MIN_MAPE_WEIGHT)
    return mape_weights if user_weights is None else mape_weights * user_weights


def resolve_member_specs(plan: Plan, target: Target) -> list[MemberSpec]:
    """Return the specification of each member of `plan`, with the objective that `target` chooses for it."""
    transformer_specs = drop_constrained_columns(resolve_transformer_specs(plan), plan)
    return [_resolve_member_spec(plan, member, transformer_specs, target) for member in plan.resolve_members()]


def _resolve_member_spec(
    plan: Plan, member: MemberPlan, transformer_specs: TransformerSpecs, target: Target
) -> MemberSpec:
    member_plan = plan.apply_member_settings(member)
    if member_plan.trend_by and is_constrained(member_plan.trend_by, plan):
        member_plan = replace(member_plan, trend_by=None)
    learner_type = LEARNER_TYPES[member.learner_name]
    if member_plan.history == "naive":
        member_plan = replace(member_plan, loss="squared")  # The forecast is in the target's units: no log link.
        if "series" in dict(transformer_specs) and isinstance(target, RegressionTarget):
            learner_type = SeasonalNaiveLearner
    learner = learner_type.from_plan(member_plan)
    objective = target.get_objective(member_plan)
    if learner.get_link(objective) == "log":
        # The residual of an additive base margin may be negative, which a log link cannot predict.
        history = member_plan.history if member_plan.history in ("none", "ratio") else "features"
        member_plan = replace(member_plan, trend="none", linear_start=False, history=history)
    elif member_plan.history == "ratio":  # Its base margin is a log, which needs a log link.
        member_plan = replace(member_plan, history="level")
    return MemberSpec(member.name, member.weight, member_plan, transformer_specs, learner, objective)
