"""Runs a whole search: the data checks, the search stages, and the validation of the best plan.

A plan is a model's configuration. The search compares plans by proxy fits, which are small and fast versions of their
members, on rolling folds. It receives only the training and validation sets, and so cannot read the test set.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from latewood.core.arguments import format_argument
from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.core.findings import Finding, sort_by_severity
from latewood.data.dataset import concat_datasets
from latewood.data.options import apply_plan_overrides, split_options
from latewood.data.sizes import SizeSpec, parse_duration_seconds
from latewood.display.progress import ProgressCallback
from latewood.explain.permutation_importance import compute_permutation_importance
from latewood.model_selection.splitters import Fold, build_rolling_folds
from latewood.search import classification, feature_stages
from latewood.search.cv_diagnostics import CVStrategyComparison
from latewood.search.data_checks import check_entity_overlap, check_fold_data, check_self_join_gain
from latewood.search.results import Study
from latewood.search.stages import SearchDiagnostics, get_baseline_group_columns, run_search_stages, use_default_plan
from latewood.search.state import SearchState
from latewood.targets.classification import ClassificationTarget
from latewood.targets.registry import fit_target
from latewood.training.budget import compute_proxy_fidelity
from latewood.training.evaluate import PlanEvaluation, evaluate_plan
from latewood.training.fit import use_single_blas_thread
from latewood.training.prepare import TrainingData, inherit_split_settings, prepare_training_data
from latewood.training.proxy import ProxyEvaluator

_SEARCH_BUDGET_FRACTION = 0.88  # The rest of a time budget is for validation.
# Lists of columns that the search may extend, even if the user has set them.
_EXTENSIBLE_SETTINGS = {"drop", "keep", "entity", "inputs"}


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search.

    Attributes:
        summary: What the user sees and the run stores.
        proxy_evaluator: The cached proxy fits, which the final fit reuses.
        evaluation: The best plan's validation model and predictions, which the report reuses.
    """

    summary: Study
    proxy_evaluator: ProxyEvaluator
    evaluation: PlanEvaluation


def parse_budget_deadline(budget: SizeSpec | None) -> Deadline:
    """Return a deadline that is `budget` from now, such as "10m" or a number of seconds. None sets no limit."""
    if budget is None:
        return Deadline(None)
    return Deadline(parse_duration_seconds(budget, "budget", default_unit="s", m_unit="min"))


class SearchSetup(NamedTuple):
    """A search in its initial state, its rolling folds, and the training and validation rows that they are cut from."""

    search: SearchState
    folds: list[Fold]
    data: TrainingData


def initialize_search(
    fold: Fold,
    plan: Plan | None,
    overrides: dict[str, Any],
    executor: Executor,
    fidelity: float = 1.0,
    check_leakage: bool = True,
) -> SearchSetup:
    """Prepare the rows of `fold` and start a search on them.

    Args:
        fold: The training and validation sets, which become the latest of the rolling folds.
        plan: The plan to start from. By default, `fold.plan`.
        overrides: Settings by option name. The search leaves them fixed, though it may add to lists of columns.
        executor: Runs the leakage check and the proxy fits.
        fidelity: The fraction of their default row count on which proxy models are fitted.
        check_leakage: Whether to check the inputs for target leakage. False if they have been checked already.
    """
    _, overrides = split_options(overrides)
    initial_plan = inherit_split_settings(apply_plan_overrides(plan or fold.plan, overrides), fold.plan)
    dataset = concat_datasets([fold.train, fold.valid])
    data = prepare_training_data(dataset, initial_plan, executor, check_leakage=check_leakage)
    folds = build_rolling_folds(data.dataset, data.plan, SEARCH_SETTINGS.fold_count, latest_fold=fold)
    inherited_settings = () if plan else fold.fixed_settings
    fixed_settings = frozenset({*inherited_settings, *overrides} - _EXTENSIBLE_SETTINGS)
    proxy_evaluator = ProxyEvaluator(folds, fit_target(data.dataset, data.plan), data.plan, executor, fidelity)
    return SearchSetup(SearchState(proxy_evaluator, data.plan, fixed_settings), folds, data)


def run_search(
    fold: Fold,
    overrides: dict[str, Any],
    executor: Executor,
    deadline: Deadline,
    report_progress: ProgressCallback,
    has_final_fit: bool = False,
) -> SearchResult:
    """Search for the best plan on `fold`, and validate it.

    Args:
        fold: The training and validation sets, with the plan to start from.
        overrides: Settings by option name, which the search leaves fixed.
        executor: Runs the fits.
        deadline: The end of the time budget, if there is one.
        report_progress: Called as each stage starts, with its label and a fraction of the total work.
        has_final_fit: Whether a final fit follows under the same deadline. If so, time is reserved for it, and an
            ensemble is validated by its proxy fits.
    """
    fidelity = compute_proxy_fidelity(deadline, executor.thread_count)
    with use_single_blas_thread():
        report_progress("Checking the rows", 0.02)
        search, folds, data = initialize_search(fold, None, overrides, executor, fidelity)
        if "members" in search.fixed_settings and search.plan.members:
            raise LatewoodError(
                "members= cannot stay fixed, because a search selects the members of the ensemble.",
                "Leave it out, or pass plan.but(members=...) to lw.fit, or as plan= to lw.train.",
            )
        data_findings = check_fold_data(fold, search.feature_cache, search.plan)
        diagnostics = SearchDiagnostics([*data.leakage_findings, *data_findings])
        if id_columns := feature_stages.find_sequential_id_columns(search):
            diagnostics.findings.append(_describe_sequential_ids(id_columns))
            overrides = {**overrides, "drop": [*search.plan.drop, *id_columns]}
            search, folds, _ = initialize_search(fold, None, overrides, executor, fidelity, check_leakage=False)
        if search.plan.gap_days and len(fold.train) < len(fold.valid):
            use_default_plan(search, diagnostics, fold)
        else:
            search_deadline = deadline.allocate_fraction(_SEARCH_BUDGET_FRACTION)
            run_search_stages(search, diagnostics, len(data.dataset), search_deadline, has_final_fit, report_progress)

        report_progress("Scoring the validation rows", 0.2)
        group_columns = get_baseline_group_columns(search)
        plan, evaluation = _validate_best_plan(search, folds, group_columns, deadline, has_final_fit)
        if not diagnostics.is_budget_limited:
            target = search.proxy_evaluator.target
            diagnostics.findings += check_entity_overlap(search, data.dataset)
            diagnostics.findings += check_self_join_gain(evaluation.backtest.folds[0], target, plan)
        model = evaluation.fit_result.model
        importance = compute_permutation_importance(model, folds[0].valid, executor.thread_count, fidelity)

    cv_comparison = diagnostics.cv_comparison or CVStrategyComparison(str(plan.metric))
    findings = [
        *diagnostics.findings,
        *evaluation.findings,
        *cv_comparison.to_findings(),
        *importance.build_findings(evaluation.validation_scores.score, plan.time),
    ]
    summary = Study(
        plan=plan,
        decisions=tuple(search.decisions),
        trials=tuple(search.trials),
        validation=evaluation.validation_scores,
        findings=tuple(sort_by_severity(findings)),
        importance=importance,
        drift=diagnostics.drift,
        scheme=cv_comparison,
        fold_count=len(folds),
        baseline_group_columns=group_columns,
    )
    return SearchResult(summary, search.proxy_evaluator, evaluation)


def _describe_sequential_ids(id_columns: list[str]) -> Finding:
    message = (
        f"{format_quoted_names(id_columns)} is a sequential id, so it is left out. "
        f"To use it, pass {format_argument('keep', id_columns[0])}."
    )
    return Finding("time-proxy", "note", message, tuple(id_columns))


def _validate_best_plan(
    search: SearchState, folds: list[Fold], group_columns: tuple[str, ...], deadline: Deadline, has_final_fit: bool
) -> tuple[Plan, PlanEvaluation]:
    """Return the final plan and its evaluation. For classes, this selects the calibration and the threshold."""
    evaluator = search.proxy_evaluator
    is_classification = isinstance(evaluator.target, ClassificationTarget)
    if is_classification:
        fold_limit = evaluator.get_fold_limit(search.plan, deadline)
        classification.select_calibration(search, evaluator.backtest_plan(search.plan, fold_limit))
    evaluation = evaluate_plan(folds, search.plan, evaluator, group_columns, deadline, uses_full_fit=not has_final_fit)
    if not is_classification:
        return search.plan, evaluation
    plan = classification.select_threshold(search.plan, search.fixed_settings, evaluator.target, evaluation.backtest)
    return plan, evaluation.apply_plan_threshold(plan)
