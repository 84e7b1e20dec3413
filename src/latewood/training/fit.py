"""Fitting a plan (a model configuration) to prepared training data.

Proxy fits, which are small and fast versions of the members, are cross-validated first. Their out-of-sample
predictions determine the boosting rounds, the calibration and the prediction intervals.

A `fold_limit` selects that many of the latest folds for this, and None selects all. A table that is too large for
memory is stored in shards, and its dataset is a *sample* of about one shard.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.resources import get_total_memory
from latewood.data.dataset import Dataset
from latewood.ensemble.learners.training_set import check_history_and_trend_columns
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.member_spec import MemberSpec, resolve_member_specs
from latewood.ensemble.output_transform import OutputTransform
from latewood.features.cache import FeatureCache
from latewood.model.fitted_rows import FittedRows
from latewood.model.predict import predict_outputs
from latewood.model.profile import build_training_profile
from latewood.model.state import FittedModel
from latewood.model_selection.cross_validation import FoldPredictions
from latewood.model_selection.splitters import Fold, build_rolling_folds
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.outliers import describe_target_outliers
from latewood.targets.registry import fit_target
from latewood.targets.regression import RegressionTarget
from latewood.training import partitioned
from latewood.training.budget import CostModel
from latewood.training.holdout_scoring import HoldoutPredictor, predict_holdout
from latewood.training.members import describe_budget_reductions, fit_members
from latewood.training.prepare import TrainingData
from latewood.training.proxy import ProxyEvaluator
from latewood.training.uncertainty import fit_backtest_calibration, fit_backtest_intervals

_MAX_PROFILED_ROWS = 3000
_BYTES_PER_ELEMENT = 80  # Per input value: features outnumber columns, and are held in several copies.
_MIN_FIT_ROW_LIMIT = 10_000
_MIN_EFFECTIVE_COLUMNS = 30  # A narrower table still gets many derived features.


def use_single_blas_thread() -> threadpool_limits:
    """Return a context that limits BLAS to one thread. Its summation order otherwise varies with the thread count."""
    return threadpool_limits(1, "blas")


@dataclass(frozen=True)
class FitResult:
    """A fitted model, with the by-products of its fit.

    Attributes:
        model: The fitted model.
        feature_cache: The training rows and their features.
        member_specs: The specification of each of the model's members.
        findings: Notes and warnings about the fit.
    """

    model: FittedModel
    feature_cache: FeatureCache
    member_specs: list[MemberSpec]
    findings: list[Finding]

    def predict_dataset(self, dataset: Dataset) -> FoldPredictions:
        """Predict the held-out rows of `dataset`, which have their joined columns already."""
        return predict_holdout(self.model, dataset, self.feature_cache.executor.thread_count)


def compute_max_fit_rows(dataset: Dataset) -> int:
    """Return the maximum number of rows that the learners of one fit may use, given the width of `dataset`.

    The limit depends on total memory and not on free memory, so that runs are reproducible.
    """
    max_element_count = min(SEARCH_SETTINGS.max_fit_elements, get_total_memory() // 2 // _BYTES_PER_ELEMENT)
    return max(_MIN_FIT_ROW_LIMIT, max_element_count // max(dataset.frame.width, _MIN_EFFECTIVE_COLUMNS))


def fit_model(
    data: TrainingData,
    executor: Executor,
    proxy_evaluator: ProxyEvaluator | None = None,
    deadline: Deadline | None = None,
) -> FitResult:
    """Fit `data.plan` to all the rows that `data.dataset` represents.

    Args:
        data: The rows and the resolved plan.
        executor: Runs the work, on threads or on a cluster.
        proxy_evaluator: Supplies the encoded target and the proxy fits, of which it may have cached some. By default,
            one on rolling folds of `data.dataset`.
        deadline: The time budget, which is met by using fewer rows and fewer trees. By default, there is none.
    """
    deadline = deadline or Deadline()
    with use_single_blas_thread():
        if proxy_evaluator is None:
            proxy_evaluator = _build_proxy_evaluator(data, fit_target(data.dataset, data.plan), executor)
        fit_result = _fit_with_proxies(data.dataset, data.plan, executor, proxy_evaluator, deadline)
    return replace(fit_result, model=msgspec.structs.replace(fit_result.model, related_tables=data.related_tables))


def refit_on_fold(fold: Fold, plan: Plan, target: Target, executor: Executor) -> HoldoutPredictor:
    """Fit `plan` to the training rows of `fold`, and return the model in the form that `cross_validate` takes.

    Args:
        fold: Only `fold.train` is used.
        plan: A resolved plan, which is not resolved or checked again.
        target: Encodes the labels. All folds share it, so that their class indices agree.
        executor: Runs the fit, and supplies the threads for predictions.
    """
    data = TrainingData(fold.train, plan)
    model = fit_model(data, executor, _build_proxy_evaluator(data, target, executor)).model
    return HoldoutPredictor(model, executor.thread_count)


def _build_proxy_evaluator(data: TrainingData, target: Target, executor: Executor) -> ProxyEvaluator:
    folds = build_rolling_folds(data.dataset, data.plan, SEARCH_SETTINGS.fold_count)
    return ProxyEvaluator(folds, target, data.plan, executor)


def _fit_with_proxies(
    dataset: Dataset, plan: Plan, executor: Executor, proxy_evaluator: ProxyEvaluator, deadline: Deadline
) -> FitResult:
    """Choose the row count and the boosting rounds from proxy fits, then fit the members."""
    fold_limit = proxy_evaluator.get_fold_limit(plan, deadline)
    memory_row_limit = min(compute_max_fit_rows(dataset), len(dataset))
    row_limit = memory_row_limit
    if deadline.is_set:  # The cost model needs the timings of the proxy fits.
        proxy_evaluator.fit_plans([plan], fold_limit)
    if deadline.is_set and not dataset.is_sample:
        budget_row_limit = CostModel(proxy_evaluator).estimate_max_row_count(
            proxy_evaluator.build_early_stopped_specs(plan, memory_row_limit, fold_limit),
            len(dataset),
            deadline.remaining_seconds,
        )
        row_limit = min(memory_row_limit, budget_row_limit)
    cache = FeatureCache(dataset, proxy_evaluator.target, plan, executor, row_limit)
    check_history_and_trend_columns(cache, plan)
    represented_row_count = len(cache.sample_dataset) * dataset.sampling_factor
    specs = proxy_evaluator.build_early_stopped_specs(plan, represented_row_count, fold_limit)
    outlier_findings = describe_target_outliers(dataset, cache.dataset, plan)
    if dataset.is_sample:
        sharded_fit = _fit_shards(specs, cache, proxy_evaluator, fold_limit, deadline)
        return replace(sharded_fit, findings=outlier_findings + sharded_fit.findings)

    specs, members, findings = fit_members(specs, cache, CostModel(proxy_evaluator), deadline)
    model = _assemble_model(members, cache, plan, proxy_evaluator, fold_limit)
    if any(spec.plan.linear_start for spec in specs):  # A member's base margin is the linear model's prediction.
        transformers = tuple(transformer.skip_cold_start() for transformer in model.pipeline.transformers)
        pipeline = msgspec.structs.replace(model.pipeline, transformers=transformers)
        model = msgspec.structs.replace(model, pipeline=pipeline)
    fitted_rows = FittedRows.from_dataset(dataset, cache.target, plan)
    model = _add_prediction_stats(model, cache.sample_dataset, executor.thread_count)
    model = msgspec.structs.replace(model, fitted_rows=fitted_rows)
    findings += _describe_subsampling(cache, "the budget" if row_limit < memory_row_limit else "memory")
    return FitResult(model, cache, specs, [*outlier_findings, *findings, *fitted_rows.build_key_findings()])


def build_proxy_model(proxy_evaluator: ProxyEvaluator, fold_index: int, plan: Plan, deadline: Deadline) -> FitResult:
    """Assemble the proxy fits of `plan` on one fold into a model, for diagnostics only.

    Args:
        proxy_evaluator: Supplies the proxy fits, and fits any that it lacks.
        fold_index: The fold whose proxies are used. It must be below `proxy_evaluator.validation_fold_count`.
        plan: The resolved plan.
        deadline: If it is set and `plan` is not cached on all folds, only the validation folds are fitted.
    """
    fold = proxy_evaluator.folds[fold_index]
    fold_limit = proxy_evaluator.get_fold_limit(plan, deadline)
    specs = resolve_member_specs(plan, proxy_evaluator.target)
    proxy_evaluator.fit_plans([plan], fold_limit)
    members = tuple(proxy_evaluator.build_proxy_member(spec, fold_index, fold_limit) for spec in specs)
    model = _assemble_model(members, fold.feature_cache, plan, proxy_evaluator, fold_limit)
    return FitResult(model, fold.feature_cache, [fold.make_proxy_spec(spec) for spec in specs], [])


def _fit_shards(
    specs: list[MemberSpec],
    cache: FeatureCache,
    proxy_evaluator: ProxyEvaluator,
    fold_limit: int | None,
    deadline: Deadline,
) -> FitResult:
    """Fit `specs` to a sharded table, of which `cache` holds the sample."""
    aggregates = partitioned.fit_shard_aggregates(cache, specs)
    cost_model = CostModel(proxy_evaluator)
    result = partitioned.fit_members_on_shards(specs, cache, aggregates.shared_state, cost_model, deadline)
    model = _assemble_model(result.members, cache, cache.plan, proxy_evaluator, fold_limit)
    model = _add_prediction_stats(model, cache.sample_dataset, cache.executor.thread_count)
    fitted_rows = partitioned.summarize_fitted_rows(cache)
    model = msgspec.structs.replace(partitioned.apply_shard_aggregates(model, aggregates), fitted_rows=fitted_rows)
    findings = [
        *describe_budget_reductions(specs, result.member_specs, [1.0] * len(specs)),
        partitioned.describe_shard_usage(model, cache.dataset, result.row_counts_by_shard),
        *fitted_rows.build_key_findings(),
    ]
    return FitResult(model, cache, specs, findings)


def _assemble_model(
    members: tuple[EnsembleMember, ...],
    cache: FeatureCache,
    plan: Plan,
    proxy_evaluator: ProxyEvaluator,
    fold_limit: int | None,
) -> FittedModel:
    """Combine fitted `members` with their pipeline, and with intervals or calibration from the proxy fits."""
    transformer_specs = resolve_member_specs(plan, cache.target)[0].transformer_specs
    pipeline, _ = cache.get_pipeline_and_inputs(transformer_specs, plan)
    used_feature_indices = _find_used_features(members, len(pipeline.features))
    output_transform = OutputTransform.from_target(plan, cache.target, cache.y_true, plan.trees)
    intervals = None
    if isinstance(cache.target, RegressionTarget):
        intervals = fit_backtest_intervals(proxy_evaluator, fold_limit, cache, pipeline, used_feature_indices, plan)
        is_nonnegative = intervals.has_zero_floor or output_transform.uses_log_target
        output_transform = msgspec.structs.replace(output_transform, is_nonnegative=is_nonnegative)
    elif isinstance(cache.target, ClassificationTarget) and plan.calibration != "none":
        calibration = fit_backtest_calibration(proxy_evaluator.backtest_plan(plan, fold_limit), plan)
        output_transform = msgspec.structs.replace(output_transform, calibration=calibration)
    return FittedModel(
        plan,
        cache.dataset.schema,
        cache.target,
        pipeline,
        used_feature_indices,
        members,
        output_transform,
        intervals,
        build_training_profile(cache),
    )


def _add_prediction_stats(model: FittedModel, dataset: Dataset, thread_count: int) -> FittedModel:
    """Return `model` with statistics of its predictions on a sample of `dataset`, as a reference for `monitor`."""
    row_indices = np.sort(np.random.default_rng(0).permutation(len(dataset))[:_MAX_PROFILED_ROWS])
    inputs = model.encoder.encode_frame(dataset.frame[row_indices], thread_count)
    outputs = predict_outputs(model, inputs, thread_count)
    profile = model.profile.fit_prediction_stats(outputs, dataset.times[row_indices])
    return msgspec.structs.replace(model, profile=profile)


def _find_used_features(members: tuple[EnsembleMember, ...], feature_count: int) -> tuple[int, ...]:
    """Return the sorted indices of the features that a predictor or a base margin reads, or (0,) if none does."""
    used_indices: set[int] = set()
    for member in members:
        used_indices.update(np.flatnonzero(member.predictor.compute_feature_usage(feature_count)).tolist())
        used_indices.update(member.base_margin.margin_feature_indices)
    return tuple(sorted(used_indices)) or (0,)


def _describe_subsampling(cache: FeatureCache, limit_name: str) -> list[Finding]:
    """Return a note if the learners used a subsample of the rows, because of the limit `limit_name`."""
    if len(cache.sample_dataset) >= len(cache.dataset):
        return []
    message = (
        f"To stay within {limit_name}, trees learn from a random {len(cache.sample_dataset):,} of the "
        f"{len(cache.dataset):,} rows. Target encoding and lag features learn from all."
    )
    return [Finding("rows-sampled", "note", message)]
