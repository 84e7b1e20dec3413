"""The entry point of an update: matching new labeled rows with the stored ones, and learning the changes.

An incremental update keeps the trees, and refreshes the aggregate features (such as lags and target encodings) and the
calibration. A model is either standalone or part of a run. A run also stores the training rows, so its model can
instead be refitted, or have corrections to those rows applied exactly.
"""

from dataclasses import dataclass, replace

import msgspec

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.load import MIN_ROW_COUNT
from latewood.ensemble.member_spec import resolve_member_specs
from latewood.features.cache import PREPROCESSOR_KEY, FeatureCache
from latewood.model.fitted_rows import FittedRows
from latewood.model.state import FittedModel
from latewood.model_selection.checks.leakage import check_target_leakage
from latewood.relational.lookup_leaks import check_target_aggregates
from latewood.relational.specs import parse_table_specs
from latewood.training import partitioned
from latewood.training.fit import compute_max_fit_rows, fit_model, use_single_blas_thread
from latewood.training.incremental.apply import apply_updates, restore_fitted_model
from latewood.training.incremental.ingest import get_fitted_rows, get_row_hasher
from latewood.training.incremental.row_changes import RowChanges
from latewood.training.incremental.run_rows import RunRowRewriter
from latewood.training.incremental.update import UpdateRequest, prepare_update
from latewood.training.prepare import filter_refit_labels, prepare_training_data, resolve_plan


@dataclass(frozen=True)
class ModelUpdate:
    """The outcome of `update_model`.

    Attributes:
        model: The updated model.
        previous_model: The model with the request's settings and related rows but without its labels, by which the new
            rows can be scored out of sample.
        changes: The rows that were added, corrected and removed.
        findings: Those of `changes`, and those of checking and refitting a run's rows.
        run_dataset: The rows that the run must now store. None if there is no run, or nothing was updated.
    """

    model: FittedModel
    previous_model: FittedModel
    changes: RowChanges
    findings: list[Finding]
    run_dataset: Dataset | None = None


def update_model(
    model: FittedModel,
    request: UpdateRequest,
    executor: Executor,
    run_dataset: Dataset | None = None,
    refit: bool = False,
) -> ModelUpdate:
    """Match the rows of `request` with the stored ones, and learn the changes.

    Args:
        model: The model to update, which is left unchanged.
        request: The new rows and the options.
        executor: Runs parallel tasks.
        run_dataset: The stored rows of the model's run. None for a standalone model.
        refit: Fit the plan again on all the rows. This requires `run_dataset`.

    Raises:
        LatewoodError: If the rows are invalid or ambiguous, or too few training rows would remain.
    """
    if run_dataset is None:
        assert not refit
        model, changes = prepare_update(model, request)
        updated_model = apply_updates(model, changes, executor.thread_count) if changes.is_changed else model
        return ModelUpdate(updated_model, model, changes, changes.findings)

    if refit and model.fitted_rows is None:  # A model in format 1 has no record of its training rows.
        plan = resolve_plan(model.plan, run_dataset, can_disable_log_target=True)
        fitted_rows = FittedRows.from_dataset(run_dataset, model.target, plan)
        model = msgspec.structs.replace(model, plan=plan, fitted_rows=fitted_rows)
    rewriter = RunRowRewriter(run_dataset, executor)
    model, changes = prepare_update(model, request, run_dataset, rewriter.load_row_store)
    if not changes.is_changed and not refit:
        return ModelUpdate(model, model, changes, changes.findings)

    assert changes.fit_rows is not None
    dataset = rewriter.replace_selected_rows(model, changes.fit_rows, changes.update_rows)
    dataset = replace(dataset, immature_rows=changes.pending_rows)
    _require_enough_rows(dataset, "Check the target and the weight of the given rows.")
    if parse_table_specs(request.table_specs, request.join_sources):
        check_target_aggregates(model.related_tables, dataset, model.plan)
    if refit:
        updated_model, findings = _refit_model(model, dataset, changes, executor)
    else:
        findings = check_target_leakage(dataset, model.plan, executor)
        base_model = model
        if changes.is_fit_changed:
            corrected_fit_rows = rewriter.replace_selected_rows(model, changes.fit_rows, changes.update_rows[:0])
            _require_enough_rows(corrected_fit_rows, f"Pass {format_argument('refit', True)}.")
            base_model = _refit_aggregates(restore_fitted_model(model), corrected_fit_rows, executor)
        updated_model = apply_updates(base_model, changes, executor.thread_count)
    return ModelUpdate(updated_model, model, changes, changes.findings + findings, dataset)


def _require_enough_rows(dataset: Dataset, remedy: str) -> None:
    if len(dataset) * dataset.sampling_factor < MIN_ROW_COUNT:
        raise LatewoodError(f"this update would leave the model only {len(dataset):,} rows of its fit.", remedy)


def _refit_model(
    model: FittedModel, dataset: Dataset, changes: RowChanges, executor: Executor
) -> tuple[FittedModel, list[Finding]]:
    """Fit the plan of `model` to `dataset`, keeping its recorded score, and return it with the findings."""
    training_data = prepare_training_data(
        dataset, model.plan, executor, related_tables=model.related_tables, is_refit=True
    )
    fit_result = fit_model(training_data, executor)
    # Every update reports the row key itself.
    fit_findings = [finding for finding in fit_result.findings if finding.code != "row-key"]
    fitted_rows = msgspec.structs.replace(get_fitted_rows(fit_result.model), unlabeled_keys=changes.unlabeled_keys)
    refitted = msgspec.structs.replace(fit_result.model, recorded_score=model.recorded_score, fitted_rows=fitted_rows)
    return refitted, [*training_data.label_findings, *training_data.leakage_findings, *fit_findings]


def _refit_aggregates(model: FittedModel, dataset: Dataset, executor: Executor) -> FittedModel:
    """Refit the feature transformers of `model` on its corrected training rows, keeping its encoders and trees."""
    plan = model.plan
    dataset, _ = filter_refit_labels(dataset, plan)
    cache = FeatureCache(dataset, model.target, plan, executor, compute_max_fit_rows(dataset))
    cache.get_or_compute(PREPROCESSOR_KEY, (), lambda: model.pipeline.preprocessor)
    member_specs = resolve_member_specs(plan, model.target)
    hasher = get_row_hasher(model)
    with use_single_blas_thread():
        if dataset.is_sample:
            refitted = partitioned.apply_shard_aggregates(model, partitioned.fit_shard_aggregates(cache, member_specs))
            fitted_rows = partitioned.summarize_fitted_rows(cache, hasher)
        else:
            pipeline, _ = cache.get_pipeline_and_inputs(member_specs[0].transformer_specs, plan)
            refitted = msgspec.structs.replace(model, pipeline=pipeline)
            fitted_rows = FittedRows.from_dataset(dataset, model.target, plan, hasher)
    has_new_class = model.target.compute_unknown_mask(cache.y_true).any()
    if refitted.pipeline.features != model.pipeline.features or has_new_class:
        raise LatewoodError("the corrected rows no longer suit the trees.", f"Pass {format_argument('refit', True)}.")
    profile = msgspec.structs.replace(refitted.profile, last_timestamp=float(dataset.times[-1]))
    return msgspec.structs.replace(refitted, profile=profile, fitted_rows=fitted_rows)
