"""The order of the search stages, and the part of a time budget that each gets.

A stage is a function that tries changes to the plan (the model configuration) in a `SearchState`. The search selects
the target transform and the features, tunes a random forest, and then builds an ensemble of it and several boosters.
The plan's `model` is "forest", "boosting", or "blend" for both. Candidates are scored by proxy fits, which are small
and fast versions of them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.findings import Finding
from latewood.display.progress import ProgressCallback
from latewood.ensemble.member_spec import resolve_member_specs
from latewood.model_selection.splitters import Fold
from latewood.search import candidate_members, feature_stages, forest_tuning, member_selection, temporal_stages
from latewood.search.adversarial_validation import (
    AdversarialValidationResult,
    run_adversarial_validation,
    try_dropping_drifting_columns,
)
from latewood.search.cv_diagnostics import CVStrategyComparison, compare_cv_strategies
from latewood.search.feature_elimination import drop_weak_features
from latewood.search.state import SearchState, SearchTimeoutError
from latewood.training.budget import CostModel

# Each is a fraction of the time that remains when its phase starts.
_FEATURE_BUDGET_FRACTION = 0.25
_FOREST_BUDGET_FRACTION = 0.4
_MAX_FINAL_FIT_FRACTION = 0.55

_PROXY_FITS_PER_SEARCH = 55  # The assumed cost of a whole search, in proxy fits of one booster.

# The reasons for which stages stop early. Each starts a sentence of a finding.
_STOPPED_BY_BUDGET = "The budget"
_STOPPED_BY_USER = "Ctrl-C"

_INTERRUPT_NOTICE = "Continuing with the best plan so far (Ctrl-C again aborts)"

SearchStage = tuple[str, Callable[[SearchState], None]]  # A progress label, and the function that runs the stage.


@dataclass
class SearchDiagnostics:
    """What the stages report besides the plan.

    Attributes:
        findings: Notes and warnings for the user.
        drift: The result of adversarial validation.
        cv_comparison: The comparison of validation strategies, if that stage ran.
        is_budget_limited: Whether the budget is too short for a whole search, so that optional stages are skipped.
    """

    findings: list[Finding] = field(default_factory=list)
    drift: AdversarialValidationResult = field(default_factory=AdversarialValidationResult)
    cv_comparison: CVStrategyComparison | None = None
    is_budget_limited: bool = False


def get_baseline_group_columns(search: SearchState) -> tuple[str, ...]:
    """Return the columns by which the baselines group rows: `search.plan.entity`, or else inferred ones."""
    return search.plan.entity or search.feature_cache.get_screening(search.plan).infer_baseline_group_columns()


def use_default_plan(search: SearchState, diagnostics: SearchDiagnostics, fold: Fold) -> None:
    """Skip the search and use the default ensemble, because delayed labels leave `fold` few training rows.

    Settings that were tuned on so few rows would not suit the final model, which has many more.

    Args:
        search: Its plan becomes an ensemble of a forest and a booster, unless the user chose a model.
        diagnostics: Receives a note that says why nothing was tuned.
        fold: The training and validation sets.
    """
    if "model" not in search.fixed_settings:
        search.plan = replace(search.plan, model="blend")
    message = (
        f"Only {len(fold.train):,} labels had arrived before the validation rows: too few to choose settings by. "
        "The plan keeps its defaults, and the final model, which learns from far more, should beat this score."
    )
    diagnostics.findings.append(Finding("search-cut-short", "note", message))


def run_search_stages(
    search: SearchState,
    diagnostics: SearchDiagnostics,
    row_count: int,
    deadline: Deadline,
    has_final_fit: bool,
    report_progress: ProgressCallback,
) -> None:
    """Run all stages, leaving the best plan in `search`. If the budget is short, most forest stages are skipped.

    Args:
        search: The state to advance.
        diagnostics: Receives the findings.
        row_count: The number of rows of the final fit, by which the members are sized.
        deadline: The end of the time budget for these stages and any final fit.
        has_final_fit: Whether to reserve time for the final fit.
        report_progress: Called as each stage starts, with its label and the fraction of the work that it adds.
    """
    requested_model = search.plan.model if "model" in search.fixed_settings else "blend"
    has_boosters = requested_model != "forest"
    has_forest = requested_model != "boosting"

    search.deadline = deadline.allocate_fraction(_FEATURE_BUDGET_FRACTION)
    search.plan = replace(search.plan, model="forest" if has_forest else "boosting")
    stop_reason = _run_stages(search, [("Trying a log target", feature_stages.try_log_target)], report_progress)
    report_progress("Choosing features", 0.02)
    feature_stages.add_proposed_features(search)
    diagnostics.findings += feature_stages.prune_costly_features(search)
    if has_boosters:
        candidate_members.set_boosting_defaults(search, row_count)
    untuned_plan = replace(search.plan, model=requested_model)

    fit_seconds = math.inf
    if deadline.is_set:
        estimate = _estimate_durations(search, untuned_plan, row_count)
        fit_seconds = min(estimate.fit_seconds, _MAX_FINAL_FIT_FRACTION * deadline.remaining_seconds)
        deadline = deadline.allocate_fraction(1.0, reserved_seconds=fit_seconds if has_final_fit else 0.0)
        diagnostics.is_budget_limited = has_boosters and estimate.search_seconds > deadline.remaining_seconds

    search.deadline = deadline.allocate_fraction(_FOREST_BUDGET_FRACTION if has_boosters else 1.0)
    if has_forest:
        if stop_reason != _STOPPED_BY_USER:
            stop_reason = _run_stages(search, _build_forest_stages(diagnostics), report_progress)
        forest_tuning.set_forest_size_limits(search, row_count)
    if stop_reason or diagnostics.is_budget_limited:
        diagnostics.findings.append(_describe_early_stop(search, stop_reason or _STOPPED_BY_BUDGET))
    if not has_boosters or stop_reason == _STOPPED_BY_USER:
        return

    report_progress("Selecting ensemble members", 0.1)
    search.deadline = deadline
    tuned_plan = search.plan
    try:
        untried_names = member_selection.select_ensemble_members(search, untuned_plan, row_count, fit_seconds)
    except KeyboardInterrupt:
        report_progress(_INTERRUPT_NOTICE, 0.0)
        search.plan = tuned_plan
        diagnostics.findings.append(_describe_early_stop(search, _STOPPED_BY_USER))
        return
    if untried_names:
        message = f"The budget left no time to evaluate these members: {'; '.join(untried_names)}."
        diagnostics.findings.append(Finding("search-cut-short", "note", message))


def _describe_early_stop(search: SearchState, cause: str) -> Finding:
    message = f"{cause} ended the search's tuning after {len(search.trials)} trials. This is the best plan so far."
    return Finding("search-cut-short", "note", message)


class _DurationEstimate(NamedTuple):
    search_seconds: float
    fit_seconds: float  # Of the final fit.


def _estimate_durations(search: SearchState, untuned_plan: Plan, row_count: int) -> _DurationEstimate:
    """Estimate the time of a whole search and of the final fit, by timing proxy fits of the first candidates."""
    evaluator = search.proxy_evaluator
    cost_model = CostModel(evaluator)
    plan = search.plan
    member_count = 1.0
    if untuned_plan.model != "forest":
        candidates = candidate_members.build_candidate_members(search, untuned_plan)
        plan = candidate_members.build_ensemble_plan(plan, candidates[: evaluator.executor.thread_count])
        member_count = SEARCH_SETTINGS.max_members / 2  # Halved, because members of low weight fit fewer rounds.
    evaluator.fit_plans([plan], evaluator.validation_fold_count)
    final_specs = evaluator.build_early_stopped_specs(plan, row_count, evaluator.validation_fold_count)

    fold = evaluator.folds[0]
    proxy_row_count = len(fold.feature_cache.sample_dataset)
    proxy_specs = [fold.make_proxy_spec(spec) for spec in resolve_member_specs(plan, evaluator.target)]
    proxy_fit_seconds = fmean(cost_model.estimate_learner_seconds(spec, proxy_row_count) for spec in proxy_specs)
    fold_feature_seconds = cost_model.estimate_total_seconds([], len(fold.feature_cache.dataset), proxy_row_count)
    search_seconds = (len(evaluator.folds) - 1) * fold_feature_seconds + _PROXY_FITS_PER_SEARCH * proxy_fit_seconds

    member_seconds = fmean(cost_model.estimate_learner_seconds(spec, row_count) for spec in final_specs)
    fit_seconds = (
        cost_model.estimate_feature_fit_seconds(row_count)
        + cost_model.estimate_transform_seconds(final_specs, row_count)
        + member_count * member_seconds
    )
    return _DurationEstimate(search_seconds, fit_seconds)


def _run_stages(search: SearchState, stages: list[SearchStage], report_progress: ProgressCallback) -> str | None:
    """Run `stages` in order. Return the reason for which they stopped early, or None if they finished."""
    try:
        for label, run_stage in stages:
            report_progress(label, 0.025)
            search.check_deadline()
            run_stage(search)
    except SearchTimeoutError:
        return _STOPPED_BY_BUDGET
    except KeyboardInterrupt:
        report_progress(_INTERRUPT_NOTICE, 0.0)
        return _STOPPED_BY_USER
    return None


def _build_forest_stages(diagnostics: SearchDiagnostics) -> list[SearchStage]:
    """Return the stages that tune the forest. Two of them write their results to `diagnostics`."""
    if diagnostics.is_budget_limited:
        return [("Trying a seasonal base margin", temporal_stages.try_seasonal_margin)]

    def check_drift(search: SearchState) -> None:
        if search.feature_cache.dataset.is_temporal:
            # Stored in two steps, so that the first result survives a timeout in the second.
            diagnostics.drift = run_adversarial_validation(search)
            diagnostics.drift = try_dropping_drifting_columns(search, diagnostics.drift)
            diagnostics.findings += diagnostics.drift.to_findings()

    def check_cv_strategy(search: SearchState) -> None:
        diagnostics.cv_comparison = compare_cv_strategies(search, get_baseline_group_columns(search))

    return [
        ("Measuring the seed noise", SearchState.measure_seed_noise),
        ("Looking for a trend", temporal_stages.try_trend),
        ("Trying a lag base margin", temporal_stages.try_history_margin),
        ("Trying recent rows", temporal_stages.try_recency),
        ("Looking for drift", check_drift),
        ("Tuning the feature fraction", forest_tuning.tune_feature_fraction),
        ("Tuning the leaf size", forest_tuning.tune_min_samples_leaf),
        ("Dropping weak features", drop_weak_features),
        ("Tuning the tree count", forest_tuning.tune_tree_count),
        ("Checking the validation strategy", check_cv_strategy),
    ]
