"""Fits the members of an ensemble to rows in memory, in parallel and within any deadline.

A booster's learner is *sequential*: each tree depends on the previous ones. A forest's is not.
"""

from typing import NamedTuple

import msgspec

from latewood.core.deadline import Deadline
from latewood.core.executor import iter_parallel
from latewood.core.findings import Finding
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.member_spec import MemberSpec
from latewood.features.cache import FeatureCache
from latewood.training.budget import CostModel

_MIN_COMPLETED_FRACTION = 0.3  # A booster that the deadline stops sooner would harm the ensemble, and is dropped.
_MAX_REPORTED_FRACTION = 0.9  # A member with a smaller fraction of its planned iterations is named in a finding.


class FittedMembers(NamedTuple):
    """The members that were kept, their specifications after any budget reduction, and findings about the budget."""

    specs: list[MemberSpec]
    members: tuple[EnsembleMember, ...]
    findings: list[Finding]


class _MemberFit(NamedTuple):
    spec: MemberSpec  # After any budget reduction.
    member: EnsembleMember
    completed_fraction: float


def fit_members(
    specs: list[MemberSpec], cache: FeatureCache, cost_model: CostModel, deadline: Deadline
) -> FittedMembers:
    """Fit `specs` to the rows of `cache`, keeping their order.

    Forests are fitted first, each on all threads. Boosters follow in parallel, on one thread each.

    Args:
        specs: The members to fit.
        cache: The training rows and their features.
        cost_model: Divides the remaining time among the members, if there is a deadline.
        deadline: Stops every member but the one of highest weight, which always finishes.
    """
    executor = cache.executor
    row_count = len(cache.sample_dataset)
    main_index = max(range(len(specs)), key=lambda index: specs[index].weight)
    member_deadline = Deadline(deadline.remaining_seconds if deadline.is_set else None)
    main_deadline = Deadline()
    for spec in specs:  # Done here on all threads, which would otherwise wait for the first member to do it.
        spec.learner.prepare_matrix(spec.build_training_set(cache))

    def get_priority(index: int) -> tuple[bool, bool, float]:
        learner = specs[index].learner
        return learner.is_sequential, index != main_index, -learner.estimate_cost(row_count)

    fit_order = sorted(range(len(specs)), key=get_priority)

    def fit_member(position: int) -> _MemberFit:
        spec_index = fit_order[position]
        spec = specs[spec_index]
        if deadline.is_set:
            costs = [cost_model.estimate_learner_seconds(specs[index], row_count) for index in fit_order[position:]]
            max_time_fraction = 1 / executor.thread_count if spec.learner.is_sequential else 1.0
            time_fraction = min(costs[0] / (sum(costs) or 1.0), max_time_fraction)
            spec = cost_model.shrink_to_budget(spec, row_count, deadline.remaining_seconds * time_fraction)
        result = spec.fit(cache, executor, main_deadline if spec_index == main_index else member_deadline)
        return _MemberFit(spec, result.member, result.completed_fraction)

    def abort_fits() -> None:
        member_deadline.expire()
        main_deadline.expire()

    first_booster_position = sum(not spec.learner.is_sequential for spec in specs)
    ordered_fits = [fit_member(position) for position in range(first_booster_position)]
    booster_positions = range(first_booster_position, len(specs))
    ordered_fits += iter_parallel(fit_member, booster_positions, executor.thread_count, abort_fits)
    fit_by_index = dict(zip(fit_order, ordered_fits, strict=True))
    return _drop_unfinished_boosters(specs, [fit_by_index[index] for index in range(len(specs))])


def _drop_unfinished_boosters(planned_specs: list[MemberSpec], fits: list[_MemberFit]) -> FittedMembers:
    """Drop the boosters that the deadline stopped too early, and renormalize the weights of the other members."""
    kept_fits = [
        fit for fit in fits if fit.completed_fraction >= _MIN_COMPLETED_FRACTION or not fit.spec.learner.is_sequential
    ]
    total_weight = sum(fit.member.weight for fit in kept_fits) if len(kept_fits) < len(fits) else 1.0
    members = tuple(msgspec.structs.replace(fit.member, weight=fit.member.weight / total_weight) for fit in kept_fits)
    completed_fractions = [fit.completed_fraction for fit in fits]
    findings = describe_budget_reductions(planned_specs, [fit.spec for fit in fits], completed_fractions)
    return FittedMembers([fit.spec for fit in kept_fits], members, findings)


def describe_budget_reductions(
    planned_specs: list[MemberSpec], fitted_specs: list[MemberSpec], completed_fractions: list[float]
) -> list[Finding]:
    """Return a note that names the members that got notably fewer iterations than planned, if there are any.

    Args:
        planned_specs: The members before the budget was applied.
        fitted_specs: The same members after it.
        completed_fractions: The fraction of the iterations of each of `fitted_specs` that ran before the deadline.
    """
    reductions = []
    for planned, fitted, completed_fraction in zip(planned_specs, fitted_specs, completed_fractions, strict=True):
        fraction = completed_fraction * fitted.learner.iteration_count / planned.learner.iteration_count
        if fraction < _MAX_REPORTED_FRACTION:
            reductions.append(f"{planned.name} ({fraction:.0%})")
    if not reductions:
        return []
    message = (
        f"The budget left members only some of their trees: {'; '.join(reductions)}. A longer one would do better."
    )
    return [Finding("search-cut-short", "note", message)]
