"""`update`: score a run's model on newer labeled rows, then update it incrementally or refit it.

An incremental update keeps the trees, and advances the model's aggregate features, calibration and intervals.
"""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import msgspec
from filelock import FileLock

from latewood.api.model import Model, load, wrap_model
from latewood.api.train import Run, read_verified_record
from latewood.core.decorators import public_api
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.output_checks import MODEL_FILENAME
from latewood.data.options import ReadOverrides, build_read_options
from latewood.display.progress import show_progress
from latewood.display.tables import Displayable, TextTable
from latewood.model.row_keys import describe_row_key
from latewood.model_selection.cross_validation import CrossValidationResult
from latewood.model_selection.holdout import SetSummary
from latewood.runs import directory as run_directory
from latewood.runs.inputs import list_sources
from latewood.runs.record import RunRecord, UpdateScore, build_updates_table, compute_quantile_scores
from latewood.runs.recorded_inputs import record_inputs
from latewood.runs.storage import load_verified_model, write_run
from latewood.runs.test_set import HoldoutDatasets
from latewood.training.holdout_scoring import predict_holdout
from latewood.training.incremental.driver import ModelUpdate, update_model
from latewood.training.incremental.ingest import get_row_hasher
from latewood.training.incremental.update import (
    UpdateRequest,
    add_derived_columns,
    build_untested_model_error,
)


@dataclass(frozen=True, repr=False, kw_only=True)
class UpdateRecord(Displayable, UpdateScore):
    """The score and row counts of one update, with its context.

    Attributes:
        metric: The name of the metric of `score`.
        history: The run's updates so far, oldest first.
        findings: The diagnostics of this update.
    """

    metric: str
    history: tuple[UpdateScore, ...]
    findings: tuple[Finding, ...]

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print` shows."""
        headline = f"New rows: {self.rows:,}. Stored rows replaced or removed: {self.corrected:,}."
        if not self.rows and not self.corrected:
            headline = "No row is new, and none has changed."
        return [
            TextTable.from_lines([headline, "The trees were refitted on all the rows." if self.refit else None]),
            build_updates_table(self.history, self.metric),
            TextTable.from_lines(self.findings, "Findings"),
        ]


@dataclass(frozen=True, repr=False)
class UpdateResult(Displayable):
    """The result of `update`. The fields of `record` are also its attributes.

    Attributes:
        model: The updated model.
        record: The counts of new `rows` and `corrected` rows, the `score`, `coverage`, `history` and `findings`.
    """

    model: Model
    record: UpdateRecord

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "record"), name)

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print` shows."""
        return self.record.build_tables()


@public_api
def update(
    run: Run | str | os.PathLike[str],
    rows: Any,
    *,
    refit: bool = False,
    id: str | Sequence[str] = (),
    mode: str | None = None,
    keep: str | Sequence[str] = (),
    tables: Any = None,
    join: Any = (),
    threads: int | None = None,
    cluster: Any = None,
    **read_overrides: Unpack[ReadOverrides],
) -> UpdateResult:
    """Score a run's model on newer labeled rows, then learn them. The run, and any directory, get the new model.

    Args:
        run: A run, its directory, or a model file.
        rows: A path, a list of paths or a frame, with the input columns and the target.
        refit: Also refit the trees from the plan, on all the rows.
        id: The columns that identify a row. By default, the key that training declared or inferred.
        mode: For rows with no key that overlap the stored ones: "append" adds them all, and "replace" replaces the
            stored rows of their time span.
        keep: Columns for which a failed check is overridden.
        tables: Newer rows of related tables, by name.
        join: Newer rows of related tables, as a list.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    request = UpdateRequest(rows, build_read_options(read_overrides), id, mode, keep, tables, join)
    executor = Executor(threads, cluster)
    with show_progress("Updating"):
        if not isinstance(run, Run):
            path = Path(run).expanduser()
            if path.is_file():
                return _update_model_file(path, request, refit, executor)
            _, result = _update_run_directory(path, None, request, refit, executor)
            return result
        if run.folder:
            updated_run, result = _update_run_directory(run.folder, run.record, request, refit, executor)
        else:
            updated_run, result = _update_run(run, request, refit, executor)
        run.model = updated_run.model
        run.record = updated_run.record
        run.datasets = updated_run.datasets
        return result


def _update_model_file(path: Path, request: UpdateRequest, refit: bool, executor: Executor) -> UpdateResult:
    """Update the model file at `path`, which must not belong to a run."""
    resolved_path = path.resolve()
    is_model_filename = resolved_path.name == MODEL_FILENAME
    if refit or (is_model_filename and run_directory.is_run_directory(resolved_path.parent)):
        raise LatewoodError(
            f'"{path}" is only a model file, and this update needs the rows of its run.', "Give the run directory."
        )
    # Saving replaces the file, so the lock is on another one.
    with FileLock(resolved_path.with_name(f".{resolved_path.name[:100]}.lock")):
        model_update = update_model(load(path), request, executor)
        score = _score_new_rows(model_update, refit, executor)
        result = _build_result(model_update, score, (score,))
        if model_update.changes.is_changed:
            result.model.save(path)
    return result


def _update_run_directory(
    directory: Path, expected_record: RunRecord | None, request: UpdateRequest, refit: bool, executor: Executor
) -> tuple[Run, UpdateResult]:
    """Load the run in `directory`, update it and, if it changed, write it back atomically."""
    run_directory.require_run_directory(directory)
    with run_directory.lock_directory(directory):
        record = read_verified_record(directory, expected_record)
        model = wrap_model(load_verified_model(directory, record))
        stored_run = Run(model, record, directory, HoldoutDatasets.from_run_directory(directory, record))
        run, result = _update_run(stored_run, request, refit, executor)
        if run.record is not record:
            sources = list_sources(
                [request.source], request.read_options, tables=request.table_specs, join=request.join_sources
            )
            record = run.record.merge_inputs(record_inputs(sources, directory))
            with run_directory.open_staging_directory(directory) as staging_directory:
                run.record = run.datasets.write_rows(staging_directory, record)
                write_run(staging_directory, run.record, run.model)
    return run, result


def _update_run(run: Run, request: UpdateRequest, refit: bool, executor: Executor) -> tuple[Run, UpdateResult]:
    """Return an updated copy of `run`, and the result. The copy has the same record object if nothing changed."""
    record = run.record
    test_row_count = record.set_summaries[-1].rows
    if test_row_count and not record.test_score:
        remedy = _describe_test_remedy(run.folder, run.datasets.requires_again(run.model.plan))
        raise build_untested_model_error(test_row_count, remedy)
    model_update = update_model(run.model, request, executor, run.datasets.get_available_rows(record), refit)
    score = _score_new_rows(model_update, refit, executor)
    history = record.update_scores
    datasets = run.datasets
    if model_update.run_dataset is not None:
        if score.rows or score.corrected or refit:
            history = (*history, score)
        record = msgspec.structs.replace(record, update_scores=history).update_from_model(model_update.model)
        datasets = HoldoutDatasets.from_development_set(model_update.run_dataset)
    result = _build_result(model_update, score, history)
    return Run(result.model, record, run.folder, datasets), result


def _score_new_rows(model_update: ModelUpdate, refit: bool, executor: Executor) -> UpdateScore:
    """Score the new rows with the model as it was before it learned them."""
    changes = model_update.changes
    score = UpdateScore(changes.added_count, changes.corrected_count, refit)
    if not len(changes.new_rows):
        return score
    model = model_update.previous_model
    dataset = add_derived_columns(model, changes.new_rows)
    predictions = predict_holdout(model, dataset, executor.thread_count)
    result = CrossValidationResult(str(model.plan.metric), (predictions,))
    return replace(
        score,
        dates=SetSummary.from_dataset("", dataset, len(dataset), len(dataset)).dates,
        score=result.score,
        coverage=result.coverage,
        quantiles=compute_quantile_scores([predictions]),
    )


def _describe_test_remedy(directory: Path | None, requires_again: bool) -> str:
    """Return how to test the run in `directory`, or a run in memory if that is None."""
    if directory is None:
        return f"Test it first, with: run.test({'again=True' * requires_again})"
    return f"Test it first, with: latewood test {shlex.quote(str(directory))}{' --again' * requires_again}"


def _build_result(model_update: ModelUpdate, score: UpdateScore, history: tuple[UpdateScore, ...]) -> UpdateResult:
    model = model_update.model
    findings = (describe_row_key(get_row_hasher(model).row_key), *model_update.findings)
    record = UpdateRecord(**vars(score), metric=str(model.plan.metric), history=history, findings=findings)
    return UpdateResult(wrap_model(model), record)
