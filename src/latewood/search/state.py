"""The state of a greedy search: the best plan (model configuration) so far, and a log of what was tried.

Each stage of the search proposes candidate plans, and `SearchState.try_candidates` accepts one only if its gain is
significant. Plans are scored by proxy fits: small, fast versions of their members, cross-validated on rolling folds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.member_spec import MemberSpec, resolve_member_specs
from latewood.features.cache import FeatureCache
from latewood.model_selection.cross_validation import CrossValidationResult, RelativeGain, compute_relative_gain
from latewood.training.proxy import ProxyEvaluator

_NOISE_SEED_COUNT = 3


class SearchTimeoutError(Exception):
    """Raised inside a stage when the search's deadline has passed."""


class SearchTrial(msgspec.Struct, frozen=True):
    """One candidate that was scored.

    Attributes:
        stage: The name of the search stage.
        description: What the candidate changes.
        score: The plan's metric on the validation rows.
        parameter_value: The hyperparameter value that was tried, for validation curves.
    """

    stage: str = msgspec.field(name="step")
    description: str = msgspec.field(name="choice")
    score: float
    parameter_value: float | None = msgspec.field(default=None, name="setting")


@dataclass(frozen=True)
class SearchDecision:
    """The outcome of a search stage. The field names are keys of `run.json` and of `--json`.

    Attributes:
        step: The name of the search stage.
        choice: A description of its best candidate.
        kept: Whether that candidate was accepted.
        before: The score without the change.
        after: The score with it.
    """

    step: str
    choice: str
    kept: bool
    before: float
    after: float


@dataclass(frozen=True)
class CandidatePlan:
    """A plan that a stage proposes, with the `description` and `parameter_value` of its `SearchTrial`."""

    description: str
    plan: Plan
    parameter_value: float | None = None


@dataclass
class SearchState:
    """A search in progress, which the stages mutate.

    Attributes:
        proxy_evaluator: Scores plans and caches their proxy fits.
        plan: The best plan so far.
        fixed_settings: The `Plan` fields that the user chose, which no stage may change.
        deadline: When the current stages must stop.
        trials: Every candidate that was scored.
        decisions: The outcomes of the stages.
        seed_noise: The standard error of the relative loss that the random seed alone causes. 0 until measured.
    """

    proxy_evaluator: ProxyEvaluator
    plan: Plan
    fixed_settings: frozenset[str]
    deadline: Deadline = field(default_factory=Deadline)
    trials: list[SearchTrial] = field(default_factory=list)
    decisions: list[SearchDecision] = field(default_factory=list)
    seed_noise: float = 0.0

    @property
    def feature_cache(self) -> FeatureCache:
        """The features of the latest fold's training rows."""
        return self.proxy_evaluator.folds[0].feature_cache

    @property
    def first_member_spec(self) -> MemberSpec:
        """The specification of the plan's first ensemble member."""
        return resolve_member_specs(self.plan, self.proxy_evaluator.target)[0]

    def build_training_set(self) -> TrainingSet:
        """Return the first member's training set on the latest fold."""
        return self.first_member_spec.build_training_set(self.feature_cache)

    def check_deadline(self) -> None:
        """Raise `SearchTimeoutError` if the deadline has passed."""
        if self.deadline.has_passed:
            raise SearchTimeoutError

    def backtest_plans(self, plans: Sequence[Plan], fold_limit: int | None = None) -> list[CrossValidationResult]:
        """Cross-validate `plans` on the latest `fold_limit` folds (by default, all), or raise `SearchTimeoutError`."""
        self.check_deadline()
        self.proxy_evaluator.fit_plans(plans, fold_limit, self.deadline)
        self.check_deadline()
        return [self.proxy_evaluator.backtest_plan(plan, fold_limit) for plan in plans]

    def score_plan(self, plan: Plan) -> float:
        """Return the score of the proxy fits of `plan` on the validation rows, regardless of the deadline."""
        return self.proxy_evaluator.backtest_plan(plan, self.proxy_evaluator.validation_fold_count).score

    def compute_gains(self, plans: Sequence[Plan], fold_limit: int | None = None) -> list[RelativeGain]:
        """Return the gain of each of `plans` over the current plan, on the latest `fold_limit` folds."""
        reference, *backtests = self.backtest_plans([self.plan, *plans], fold_limit)
        return [compute_relative_gain(reference, backtest, self.seed_noise) for backtest in backtests]

    def measure_seed_noise(self) -> None:
        """Set `seed_noise` by refitting the current plan on the latest fold with several seeds."""
        plans = [replace(self.plan, seed=self.plan.seed + offset) for offset in range(_NOISE_SEED_COUNT)]
        losses = [backtest.row_losses_by_fold[0].mean() for backtest in self.backtest_plans(plans, 1)]
        relative_std = np.std(losses, ddof=1) / (np.mean(losses) or 1.0)
        self.seed_noise = float(relative_std / np.sqrt(len(self.proxy_evaluator.folds)))

    def try_candidates(
        self, stage: str, candidates: Sequence[CandidatePlan], should_record_rejection: bool = True
    ) -> bool:
        """Rank `candidates` on the validation rows, and accept the best if its gain over all folds is significant.

        Args:
            stage: The name under which the trials and the decision are logged.
            candidates: Those that equal the current plan or change a fixed setting are skipped.
            should_record_rejection: Whether to log a decision when no candidate is accepted.

        Returns:
            Whether the plan changed.
        """
        candidates = [
            candidate
            for candidate in candidates
            if candidate.plan != self.plan and self.is_plan_allowed(candidate.plan)
        ]
        if not candidates:
            return False
        plans = [candidate.plan for candidate in candidates]
        validation_gains = self.compute_gains(plans, self.proxy_evaluator.validation_fold_count)
        self.trials += [
            SearchTrial(stage, candidate.description, self.score_plan(candidate.plan), candidate.parameter_value)
            for candidate in candidates
        ]
        best_gain, best = max(zip(validation_gains, candidates, strict=True), key=lambda pair: pair[0].mean)
        is_accepted = best_gain.mean > 0 and self.compute_gains([best.plan])[0].is_significant
        if is_accepted or should_record_rejection:
            score_before = self.score_plan(self.plan)
            score_after = self.score_plan(best.plan)
            self.decisions.append(SearchDecision(stage, best.description, is_accepted, score_before, score_after))
        if is_accepted:
            self.plan = best.plan
        return is_accepted

    def is_plan_allowed(self, plan: Plan) -> bool:
        """Return whether `plan` leaves every fixed setting unchanged."""
        return all(getattr(plan, name) == getattr(self.plan, name) for name in self.fixed_settings)

    def apply_settings(self, settings: Mapping[str, Any]) -> None:
        """Set the `Plan` fields in `settings` without scoring them, except for those that the user fixed."""
        free_settings = {name: value for name, value in settings.items() if name not in self.fixed_settings}
        self.plan = self.plan.but(**free_settings)
