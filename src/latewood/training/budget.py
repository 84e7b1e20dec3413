"""A cost model that fits the work into a time budget, calibrated by the timings of proxy fits (small, fast fits).

Work is cut in the order that costs the least accuracy: members of low weight, then boosting rounds (in exchange for a
higher learning rate), and only then rows. A booster with fewer, larger steps still converges, unlike one that the
deadline stops.
"""

from dataclasses import dataclass, replace

import numpy as np

from latewood.core.deadline import Deadline
from latewood.ensemble.member_spec import MemberSpec
from latewood.features.cache import MODEL_INPUTS_KEY, PIPELINE_KEY, PREPROCESSOR_KEY
from latewood.training.proxy import ProxyEvaluator

_FULL_FIDELITY_THREAD_SECONDS = 60.0  # The budget, times the thread count, from which proxy fits use all their rows.
_MIN_FIDELITY = 0.3
_SAFETY_MARGIN = 0.85  # The fraction of the available time that an estimate may fill.
_ROW_SHRINK_FACTOR = 0.85  # Per step of the search for an affordable row count.


def compute_proxy_fidelity(deadline: Deadline, thread_count: int) -> float:
    """Return the fraction of the default rows that proxy fits can afford by `deadline` on `thread_count` threads."""
    thread_seconds = deadline.remaining_seconds * thread_count
    return float(np.clip(thread_seconds / _FULL_FIDELITY_THREAD_SECONDS, _MIN_FIDELITY, 1.0))


@dataclass(frozen=True)
class CostModel:
    """Estimates wall-clock seconds. Each member must have a proxy fit on the latest fold of `proxy_evaluator`."""

    proxy_evaluator: ProxyEvaluator

    def estimate_learner_seconds(self, spec: MemberSpec, row_count: int) -> float:
        """Estimate the time that the learner of `spec` adds to a fit on `row_count` rows, with all threads busy."""
        seconds_per_cost_unit = self.proxy_evaluator.get_proxy_fit(spec, 0).seconds_per_cost_unit
        thread_seconds = spec.learner.estimate_cost(row_count) * seconds_per_cost_unit
        return thread_seconds / self.proxy_evaluator.executor.thread_count

    def estimate_feature_fit_seconds(self, row_count: int) -> float:
        """Estimate the time to fit the preprocessor and the aggregate features, which read all `row_count` rows."""
        cache = self.proxy_evaluator.folds[0].feature_cache
        measured_seconds = cache.get_compute_seconds(PREPROCESSOR_KEY, PIPELINE_KEY)
        return measured_seconds * row_count / len(cache.dataset)

    def estimate_transform_seconds(self, specs: list[MemberSpec], row_count: int) -> float:
        """Estimate the time to compute the features of `row_count` rows, and to bin or rank them for `specs`."""
        cache = self.proxy_evaluator.folds[0].feature_cache
        matrix_keys = {spec.learner.matrix_cache_key for spec in specs if spec.learner.matrix_cache_key}
        measured_seconds = cache.get_compute_seconds(MODEL_INPUTS_KEY, *matrix_keys)
        return measured_seconds * row_count / len(cache.sample_dataset)

    def estimate_total_seconds(self, specs: list[MemberSpec], row_count: int, sample_size: int | None = None) -> float:
        """Estimate the time of a full fit.

        Args:
            specs: The members to fit.
            row_count: The rows on which the preprocessor and the aggregate features are fitted.
            sample_size: The rows on which the learners are fitted. None means `row_count`.
        """
        sample_size = sample_size or row_count
        return (
            self.estimate_feature_fit_seconds(row_count)
            + self.estimate_transform_seconds(specs, sample_size)
            + sum(self.estimate_learner_seconds(spec, sample_size) for spec in specs)
        )

    def estimate_max_row_count(self, specs: list[MemberSpec], row_count: int, budget_seconds: float) -> int:
        """Estimate how many rows the learners can use within a budget, at their fewest iterations.

        Args:
            specs: The members to fit.
            row_count: The size of the training set, all of which the aggregate features read.
            budget_seconds: The time available for the whole fit.

        Returns:
            At most `row_count`. It is never below the row count of a proxy fit, unless `row_count` is.
        """
        min_sample_size = min(row_count, len(self.proxy_evaluator.folds[0].feature_cache.sample_dataset))
        cheapest_specs = shrink_to_min_cost(specs)
        sample_size = row_count
        while sample_size > min_sample_size:
            if self.estimate_total_seconds(cheapest_specs, row_count, sample_size) <= _SAFETY_MARGIN * budget_seconds:
                break
            sample_size = max(min_sample_size, int(_ROW_SHRINK_FACTOR * sample_size))
        return sample_size

    def shrink_to_budget(self, spec: MemberSpec, row_count: int, budget_seconds: float) -> MemberSpec:
        """Return `spec` with its trees or rounds reduced toward what fits in a budget, or unchanged if they fit.

        Args:
            spec: The member to fit.
            row_count: The rows on which its learner is fitted.
            budget_seconds: The time available for this learner. A negative value counts as 0.
        """
        available_seconds = _SAFETY_MARGIN * max(budget_seconds, 0.0)
        estimated_seconds = self.estimate_learner_seconds(spec, row_count)
        if estimated_seconds <= available_seconds:
            return spec
        return replace(spec, learner=spec.learner.reduce_cost(available_seconds / estimated_seconds))


def shrink_to_min_cost(specs: list[MemberSpec]) -> list[MemberSpec]:
    """Return `specs` with each learner reduced to its fewest iterations."""
    return [replace(spec, learner=spec.learner.reduce_cost(0.0)) for spec in specs]
