"""Selects the members of an ensemble and their weights, by greedy ensemble selection (Caruana et al., 2004).

Candidates are compared by the out-of-sample predictions of their proxy fits: small, fast versions of them.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import MemberPlan, Plan
from latewood.core.metrics.scores import compute_mean_loss
from latewood.ensemble.selection import count_greedy_selections
from latewood.model_selection.cross_validation import CrossValidationResult
from latewood.search.candidate_members import build_candidate_members, build_ensemble_plan
from latewood.search.state import SearchDecision, SearchState, SearchTrial
from latewood.targets.base import Target
from latewood.training.budget import CostModel, shrink_to_min_cost

_SELECTION_COUNT = 20  # Steps of forward selection with replacement.
_MIN_MEMBER_COUNT = 4  # A time budget never prunes the ensemble below this.
_LOSS_EPSILON = 1e-300  # Keeps the ratio and the log of a loss of 0 finite.


def select_ensemble_members(search: SearchState, untuned_plan: Plan, row_count: int, fit_seconds: float) -> list[str]:
    """Cross-validate the candidate members, and set `search.plan` to the best weighted ensemble of them.

    One fold is too noisy to reject a member by, so every candidate is fitted on every fold. Only if the time budget
    runs short is the worse half rejected after the validation fold.

    Args:
        search: The state to advance.
        untuned_plan: The plan (model configuration) before the forest was tuned, from which the boosters start.
        row_count: The number of rows of the final fit.
        fit_seconds: Under a deadline, the members of lowest weight are dropped until the final fit can take this long.

    Returns:
        The names of the candidates that the deadline left untried.
    """
    evaluator = search.proxy_evaluator
    validation_fold_count = evaluator.validation_fold_count
    plan = search.plan
    candidates = build_candidate_members(search, untuned_plan)
    pruning_deadline = search.deadline.allocate_fraction(1 / 3)
    all_folds_deadline = search.deadline.allocate_fraction(1 / 2)

    tried_members = _fit_proxies(search, candidates, validation_fold_count) or candidates[:1]
    scores = {member.name: search.score_plan(build_ensemble_plan(plan, [member])) for member in tried_members}
    search.trials += [SearchTrial("members", name, score) for name, score in scores.items()]

    finalists = tried_members
    if pruning_deadline.has_passed:
        finalist_count = max((len(tried_members) + 1) // 2, _MIN_MEMBER_COUNT)
        finalists = _assign_weights(search, tried_members, validation_fold_count)[:finalist_count]
    cross_validated_members = [] if all_folds_deadline.has_passed else _fit_proxies(search, finalists, None)
    if 3 * len(cross_validated_members) > 2 * len(finalists):  # Over two thirds were fitted on all folds.
        fold_limit = None
        members = _assign_weights(search, cross_validated_members, fold_limit)
    else:
        fold_limit = validation_fold_count
        members = _assign_weights(search, tried_members, fold_limit)

    while search.deadline.is_set and len(members) > _MIN_MEMBER_COUNT:
        if _estimate_min_fit_seconds(search, members, row_count) <= fit_seconds:
            break
        members = _assign_weights(search, members[:-1], fold_limit)
    members.sort(key=lambda member: member.learner_name != "forest")  # Out-of-bag scores come from the first member.
    search.plan = _resolve_model_setting(build_ensemble_plan(plan, members), search.fixed_settings)

    description = f"{len(members)} of {len(tried_members)} candidates selected"
    score_before = scores.get("forest", scores[tried_members[0].name])
    search.decisions.append(SearchDecision("members", description, True, score_before, search.score_plan(search.plan)))
    return [member.name for member in candidates if member not in tried_members]


def _fit_proxies(search: SearchState, members: list[MemberPlan], fold_limit: int | None) -> list[MemberPlan]:
    """Fit the proxies of `members` on the latest `fold_limit` folds, and return those done by the deadline."""
    evaluator = search.proxy_evaluator
    plans = [build_ensemble_plan(search.plan, [member]) for member in members]
    if not search.deadline.has_passed:
        evaluator.fit_plans(plans, fold_limit, search.deadline)
    return [member for member, plan in zip(members, plans, strict=True) if evaluator.is_plan_cached(plan, fold_limit)]


def _assign_weights(search: SearchState, members: list[MemberPlan], fold_limit: int | None) -> list[MemberPlan]:
    """Return the `members` that get a positive weight on the latest `fold_limit` folds, by descending weight."""
    backtest = search.proxy_evaluator.backtest_plan(build_ensemble_plan(search.plan, members), fold_limit)
    weights = select_ensemble_weights(backtest, search.proxy_evaluator.target, search.plan)
    selected = [replace(member, weight=weight) for member, weight in zip(members, weights, strict=True) if weight]
    return sorted(selected, key=lambda member: -member.weight)


def _estimate_min_fit_seconds(search: SearchState, members: list[MemberPlan], row_count: int) -> float:
    """Estimate the time to fit `members` on `row_count` rows, with each reduced to its fewest iterations."""
    evaluator = search.proxy_evaluator
    plan = build_ensemble_plan(search.plan, members)
    specs = evaluator.build_early_stopped_specs(plan, row_count, evaluator.validation_fold_count)
    return CostModel(evaluator).estimate_total_seconds(shrink_to_min_cost(specs), row_count)


def _resolve_model_setting(plan: Plan, fixed_settings: frozenset[str]) -> Plan:
    """Set `plan.model` to the members' learner if they share one. Otherwise, apply a fixed `forest_share`."""
    learner_names: set[Any] = {member.learner_name for member in plan.members}
    if len(learner_names) == 1:
        return replace(plan, model=learner_names.pop())
    if "forest_share" in fixed_settings:
        return plan.but(forest_share=plan.forest_share)  # Setting it rescales the members' weights.
    return plan


def select_ensemble_weights(backtest: CrossValidationResult, target: Target, plan: Plan) -> list[float]:
    """Return a weight for each member of `backtest`. The weights are rounded, and sum to about 1.

    The frequencies of greedy selection are shrunk toward a softmax of -log(loss) over the members, which is
    nearly uniform among members of similar loss. Small weights, and those past the maximum member count, become 0.

    Args:
        backtest: Cross-validated proxy fits of an ensemble, with each member's predictions.
        target: Inverts the target transform of those predictions.
        plan: The model configuration, which selects that transform.
    """
    metric = "logloss" if backtest.metric == "accuracy" else backtest.metric
    # The last axis of each array is the member.
    predictions_by_fold = [np.stack(fold.member_predictions, -1) for fold in backtest.folds]
    if metric == "logloss":  # Only the true class's probability matters. It becomes class 0, which saves most work.
        predictions_by_fold = [
            predictions[np.arange(len(predictions)), fold.y_true][:, None]
            for predictions, fold in zip(predictions_by_fold, backtest.folds, strict=True)
        ]

    def compute_fold_losses(member_weights: np.ndarray) -> np.ndarray:
        losses = []
        for fold, predictions in zip(backtest.folds, predictions_by_fold, strict=True):
            y_pred = target.inverse_transform(predictions @ member_weights, plan)
            y_true = np.zeros_like(fold.y_true) if metric == "logloss" else fold.y_true
            losses.append(compute_mean_loss(metric, y_true, y_pred, fold.scoring) + _LOSS_EPSILON)
        return np.array(losses)

    member_count = predictions_by_fold[0].shape[-1]
    one_hot_weights: np.ndarray = np.eye(member_count)
    # Each fold's loss is taken relative to that of the uniform ensemble.
    fold_scales = backtest.fold_weights / compute_fold_losses(one_hot_weights.mean(axis=0))

    def compute_relative_loss(member_indices: list[int]) -> float:
        member_weights = np.bincount(member_indices, minlength=member_count) / len(member_indices)
        return float(fold_scales @ compute_fold_losses(member_weights))

    selection_counts = count_greedy_selections(compute_relative_loss, member_count, _SELECTION_COUNT)
    mean_log_losses = np.array([backtest.fold_weights @ np.log(compute_fold_losses(row)) for row in one_hot_weights])
    prior = np.exp((mean_log_losses.min() - mean_log_losses) / SEARCH_SETTINGS.relative_loss_tolerance)
    shrinkage = SEARCH_SETTINGS.weight_shrinkage
    weights = (1 - shrinkage) * selection_counts / _SELECTION_COUNT + shrinkage * prior / prior.sum()
    weights[np.argsort(-weights, kind="stable")[SEARCH_SETTINGS.max_members :]] = 0
    weights[weights < SEARCH_SETTINGS.min_member_weight] = 0
    return (weights / weights.sum()).round(3).tolist()
