"""Single stages of the model search as public functions.

Each takes a fold (training and validation rows) and starts from `plan`, a model configuration, or else from the fold's.
"""

from dataclasses import replace
from typing import Any, Unpack

from latewood.api.finding_warnings import emit_warnings
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.data.options import PlanOverrides
from latewood.explain.permutation_importance import PermutationImportance, compute_permutation_importance
from latewood.model_selection.splitters import Fold
from latewood.relational.joined_dataset import detach_sample
from latewood.search.adversarial_validation import (
    AdversarialValidationResult,
    run_adversarial_validation,
    try_dropping_drifting_columns,
)
from latewood.search.cv_diagnostics import CVStrategyComparison, compare_cv_strategies
from latewood.search.driver import initialize_search
from latewood.search.feature_elimination import drop_weak_features
from latewood.search.feature_stages import add_proposed_features
from latewood.search.results import SearchLog
from latewood.search.stages import get_baseline_group_columns
from latewood.search.state import SearchState
from latewood.training.evaluate import ValidationScores, evaluate_plan, subsample_validation_rows
from latewood.training.external import EstimatorInputMode, ExternalEstimator
from latewood.training.fit import fit_model
from latewood.training.prepare import TrainingData


@public_api
def validate(
    fold: Fold,
    plan: Plan | Any = None,
    *,
    estimator: Any = None,
    on: EstimatorInputMode | None = None,
    threads: int | None = None,
    **plan_overrides: Unpack[PlanOverrides],
) -> ValidationScores:
    """Fit a plan, or a clone of a scikit-learn estimator, to the training rows and score it on the validation rows.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        plan: The model configuration, or an estimator. By default, the fold's plan.
        estimator: A scikit-learn estimator to score instead of the plan.
        on: What `estimator` is fitted on: the table's "columns", those columns encoded as "numbers", or the plan's
            "features".
        threads: Number of threads. By default, all cores.
    """
    if not isinstance(plan, Plan | None):
        estimator = plan
        plan = None
    executor = Executor(threads)
    search, folds = _start_checked_search(fold, plan, plan_overrides, executor)
    if estimator is not None:
        if on == "features" and plan is None:
            add_proposed_features(search)
        folds = subsample_validation_rows(folds[: search.proxy_evaluator.validation_fold_count])
        return ExternalEstimator(estimator, on).evaluate_folds(
            folds, search.plan, search.proxy_evaluator.target, get_baseline_group_columns(search), executor
        )
    return evaluate_plan(
        folds, search.plan, search.proxy_evaluator, get_baseline_group_columns(search), Deadline(), uses_full_fit=True
    ).validation_scores


@public_api
def importance(
    fold: Fold, plan: Plan | None = None, *, threads: int | None = None, **plan_overrides: Unpack[PlanOverrides]
) -> PermutationImportance:
    """Compute each column's permutation importance on the validation rows.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        plan: The model configuration to start from. By default, the fold's.
        threads: Number of threads. By default, all cores.
    """
    executor = Executor(threads)
    search, folds = _start_checked_search(fold, plan, plan_overrides, executor)
    training_data = TrainingData(detach_sample(folds[0].train), search.plan)
    model = fit_model(training_data, executor, search.proxy_evaluator).model
    return compute_permutation_importance(model, folds[0].valid, executor.thread_count)


@public_api
def drop_features(
    fold: Fold, plan: Plan | None = None, *, threads: int | None = None, **plan_overrides: Unpack[PlanOverrides]
) -> SearchLog:
    """Eliminate the features that are unimportant to a forest, and return the plan without them in a search log.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        plan: The model configuration to start from. By default, the fold's.
        threads: Number of threads. By default, all cores.
    """
    search, _ = _start_checked_search(fold, plan, plan_overrides, Executor(threads))
    initial_plan = search.plan
    _switch_to_forest(search)
    drop_weak_features(search)
    reduced_plan = replace(initial_plan, drop_features=search.plan.drop_features)
    return SearchLog(reduced_plan, tuple(search.decisions), tuple(search.trials))


@public_api
def drift(
    fold: Fold, plan: Plan | None = None, *, threads: int | None = None, **plan_overrides: Unpack[PlanOverrides]
) -> AdversarialValidationResult:
    """Run adversarial validation, which finds the columns that tell training rows from validation rows.

    The result also says whether a refit scores better without each of those columns.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        plan: The model configuration to start from. By default, the fold's.
        threads: Number of threads. By default, all cores.
    """
    search, _ = _start_checked_search(fold, plan, plan_overrides, Executor(threads))
    _switch_to_forest(search)
    return try_dropping_drifting_columns(search, run_adversarial_validation(search))


@public_api
def check_scheme(
    fold: Fold, plan: Plan | None = None, *, threads: int | None = None, **plan_overrides: Unpack[PlanOverrides]
) -> CVStrategyComparison:
    """Measure how well several cross-validation strategies agree with the validation period.

    Args:
        fold: The training and validation rows, as in `latewood.split(...).fold`.
        plan: The model configuration to start from. By default, the fold's.
        threads: Number of threads. By default, all cores.
    """
    search, _ = _start_checked_search(fold, plan, plan_overrides, Executor(threads))
    return compare_cv_strategies(search, get_baseline_group_columns(search))


def _start_checked_search(
    fold: Fold, plan: Plan | None, plan_overrides: PlanOverrides, executor: Executor
) -> tuple[SearchState, list[Fold]]:
    """Return a new search and its folds, and warn the public function's caller about any target leakage."""
    search, folds, training_data = initialize_search(fold, plan, dict(plan_overrides), executor)
    emit_warnings(training_data.leakage_findings, stacklevel=5)
    return search, folds


def _switch_to_forest(search: SearchState) -> None:
    """Make the search's plan a single random forest, and measure how its score varies between seeds."""
    search.plan = replace(search.plan, model="forest", members=())
    search.measure_seed_noise()
