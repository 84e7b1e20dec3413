"""`backtest`: rolling-origin cross-validation of a run's plan (its model configuration).

The plan is refitted on the rows before each fold and scored on that fold. Folds are listed newest first. A row's *lead
time* is the time from its fold's last training row to the row itself.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from latewood.api.train import Run, read_verified_record
from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.frames import match_frame_type
from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.custom import require_registered_metric
from latewood.core.metrics.scores import compute_score
from latewood.data.dataset import Dataset
from latewood.data.sizes import SizeSpec, check_duration, parse_duration_seconds
from latewood.display.formatting import format_value
from latewood.display.progress import ProgressCallback, show_progress
from latewood.display.tables import Displayable, TextTable
from latewood.explain.slices import build_segment_masks
from latewood.io.column_names import resolve_column_name
from latewood.model.id_columns import prepend_deduplicated_ids
from latewood.model_selection.baselines import evaluate_baselines, select_baseline_group_columns, select_best_baseline
from latewood.model_selection.comparison import ModelComparison, compare_predictions
from latewood.model_selection.cross_validation import CrossValidationResult, cross_validate
from latewood.model_selection.splitters import (
    K_FOLD_ROW_LIMIT,
    MIN_VALIDATION_ROWS,
    Fold,
    build_backtest_folds,
)
from latewood.runs import directory
from latewood.runs.record import BacktestRecord, RunRecord, SliceScore, compute_quantile_scores
from latewood.runs.storage import write_run
from latewood.runs.test_set import HoldoutDatasets
from latewood.targets.base import Target
from latewood.targets.registry import fit_target
from latewood.targets.regression import RegressionTarget
from latewood.training.external import EstimatorInputMode, ExternalEstimator
from latewood.training.fit import refit_on_fold
from latewood.training.holdout_scoring import HoldoutPredictor
from latewood.training.portability import drop_disallowed_transformers

DEFAULT_FOLD_COUNT = 4
MAX_FOLD_COUNT = 200
# The number of ranges of lead time that are scored separately, at most.
_LEAD_TIME_BIN_COUNT = 6


@dataclass(frozen=True, repr=False, eq=False)
class BacktestResult(Displayable):
    """The result of `backtest`. The fields of `record` are also its attributes.

    Attributes:
        record: The overall `score`, `coverage` and `baselines`, and the scores by fold (`windows`), by lead time
            (`by_lead`) and by segment (`by_segment`).
        comparison: The estimator against the run's plan, if an estimator was backtested.
    """

    record: BacktestRecord
    _predictions: pl.DataFrame
    comparison: ModelComparison | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "record"), name)

    def to_frame(self) -> Any:
        """Return a row per prediction: its ids, time, entity, `window` (fold), `lead`, `actual` and the outputs."""
        return match_frame_type(self, self._predictions)

    def build_tables(self) -> list[TextTable]:
        """Return the tables that `print(result)` shows."""
        return self.record.build_tables() + (self.comparison.build_tables() if self.comparison else [])

    def render_charts(self) -> list[str]:
        """Return the charts that a notebook shows."""
        return self.record.render_charts()


@public_api
def backtest(
    run: Run | str | os.PathLike[str],
    estimator: Any = None,
    *,
    on: EstimatorInputMode | None = None,
    windows: int = DEFAULT_FOLD_COUNT,
    horizon: SizeSpec | None = None,
    id: str | Sequence[str] = (),
    threads: int | None = None,
    cluster: Any = None,
) -> BacktestResult:
    """Run rolling-origin cross-validation: refit a run's plan before each of several folds, and score it on that fold.

    The test set is excluded until the run is tested. The result is added to the run's report.

    Args:
        run: A run or its directory.
        estimator: A scikit-learn estimator to backtest instead. The result's `comparison` then compares it with the
            plan, and the run is not changed.
        on: What `estimator` is fitted on: the table's "columns", those columns encoded as "numbers", or the plan's
            "features".
        windows: The number of folds.
        horizon: The length of each fold, as a duration such as "8w". By default, the run's horizon.
        id: Columns to copy to the predictions in the result's `to_frame()`.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    with show_progress("Backtesting") as report_progress:
        id_columns = [id] if isinstance(id, str) else id
        executor = Executor(threads, cluster)
        external_estimator = None if estimator is None else ExternalEstimator(estimator, on)
        return run_backtest(run, windows, horizon, id_columns, executor, report_progress, external_estimator)


def run_backtest(
    run: Run | str | os.PathLike[str],
    fold_count: int,
    horizon: SizeSpec | None,
    id_columns: Sequence[str],
    executor: Executor,
    report_progress: ProgressCallback,
    estimator: ExternalEstimator | None = None,
) -> BacktestResult:
    """Implement `backtest` for both the Python API and the command line.

    Without `estimator`, the result is stored in the run's record and in any run directory.
    """
    if not 1 <= fold_count <= MAX_FOLD_COUNT:
        raise LatewoodError(
            f"{format_argument('windows', fold_count)} is out of range.", f"Give 1 to {MAX_FOLD_COUNT}."
        )

    def compute_result(record: RunRecord, datasets: HoldoutDatasets) -> BacktestResult:
        dataset = datasets.get_available_rows(record)
        return _compute_backtest(dataset, record, fold_count, horizon, id_columns, executor, report_progress, estimator)

    run_directory = run.folder if isinstance(run, Run) else Path(run).expanduser()
    if run_directory is None:
        assert isinstance(run, Run)
        result = compute_result(run.record, run.datasets)
    else:
        directory.require_run_directory(run_directory)
        with directory.lock_directory(run_directory):
            record = read_verified_record(run_directory, run.record if isinstance(run, Run) else None)
            result = compute_result(record, HoldoutDatasets.from_run_directory(run_directory, record))
            if estimator is None:
                with directory.open_staging_directory(run_directory) as staging_directory:
                    write_run(staging_directory, msgspec.structs.replace(record, backtest=result.record))
    if isinstance(run, Run) and estimator is None:
        run.record = msgspec.structs.replace(run.record, backtest=result.record)
    return result


def _compute_backtest(
    dataset: Dataset,
    record: RunRecord,
    fold_count: int,
    horizon: SizeSpec | None,
    id_columns: Sequence[str],
    executor: Executor,
    report_progress: ProgressCallback,
    estimator: ExternalEstimator | None,
) -> BacktestResult:
    # A portable plan that version 0.2 saved can list features that its model was fitted without.
    plan = drop_disallowed_transformers(record.plan)
    require_registered_metric(plan.metric)
    if horizon is not None:
        horizon_seconds = parse_duration_seconds(horizon, "horizon")
        plan = replace(plan, horizon_days=horizon_seconds / SECONDS_PER_DAY)
        check_duration(horizon_seconds, dataset, "horizon")
    id_columns = [resolve_column_name(name, dataset.frame.columns) for name in id_columns]
    key_columns = list(dict.fromkeys([*id_columns, *plan.time, *plan.entity]))
    target = fit_target(dataset, plan)
    folds = build_backtest_folds(dataset, plan, fold_count)

    def refit_plan(fold_index: int, fold: Fold) -> HoldoutPredictor:
        report_progress(f"Refitting for fold {fold_index + 1} of {len(folds)}", 0.0)
        predictor = refit_on_fold(fold, plan, target, executor)
        report_progress(None, 1 / len(folds))
        return predictor

    estimator_result = estimator.cross_validate(folds, plan, target, executor).result if estimator else None
    plan_result = cross_validate(refit_plan, folds, str(plan.metric)).result
    result = estimator_result or plan_result
    group_columns = select_baseline_group_columns(dataset, target, plan, executor)
    baseline_results = evaluate_baselines(result, [fold.train for fold in folds], target, group_columns)
    predictions = _build_predictions_frame(result, folds, target, plan, key_columns)
    ranked_columns = list(record.importance.error_increases) if record.importance else list(plan.inputs)
    findings = (*_describe_fold_count(dataset, folds, fold_count), *_describe_sampling(folds[0].valid))
    backtest_record = _build_record(result, baseline_results, folds, ranked_columns, findings)
    comparison = compare_predictions(plan_result, result) if estimator else None
    return BacktestResult(backtest_record, predictions, comparison)


def _describe_fold_count(dataset: Dataset, folds: list[Fold], requested_count: int) -> list[Finding]:
    """Return a finding that explains why the number of folds differs from `requested_count`, if it does."""
    if len(folds) == requested_count:
        return []
    if not dataset.is_temporal and len(dataset) < K_FOLD_ROW_LIMIT:
        reason = f"fewer than {K_FOLD_ROW_LIMIT:,} rows with no time are scored by k-fold cross-validation."
    else:
        earliest_fold = folds[-1]
        reason = (
            f"a fold needs at least as many training rows as it scores, and the earliest scores "
            f"{dataset.format_row_count(len(earliest_fold.valid))} with only "
            f"{dataset.format_row_count(len(earliest_fold.train))} before it."
        )
        if dataset.is_temporal and len(earliest_fold.valid) > MIN_VALIDATION_ROWS and earliest_fold.valid.duration_days:
            reason += f" For more folds, pass a shorter {format_argument('horizon')}."
    message = f"{format_argument('windows', requested_count)} gives {len(folds)}: {reason}"
    return [Finding("scheme", "note", message)]


def _describe_sampling(dataset: Dataset) -> list[Finding]:
    """Return a finding if `dataset` is a one-shard sample of a large table."""
    if not dataset.is_sample:
        return []
    message = (
        f"Each fit learned from the whole table, and is scored on the rows of one of its {dataset.sampling_factor:,} "
        "shards."
    )
    return [Finding("rows-sampled", "note", message)]


def _compute_lead_days(fold: Fold) -> np.ndarray:
    return (fold.valid.times - fold.train.times[-1]) / SECONDS_PER_DAY


def _build_record(
    result: CrossValidationResult,
    baseline_results: dict[str, CrossValidationResult],
    folds: list[Fold],
    ranked_columns: list[str],
    findings: tuple[Finding, ...],
) -> BacktestRecord:
    """Score the model and the baselines overall, by fold, by lead time, and by segment of an important column."""
    metric = result.metric
    y_true = result.y_true
    y_pred = result.y_pred
    scoring = result.scoring
    covered_mask = result.covered_mask
    baseline_predictions = {name: baseline.y_pred for name, baseline in baseline_results.items()}

    def score_slice(slice_name: str, row_mask: np.ndarray) -> SliceScore:
        def score_predictions(predictions: np.ndarray) -> float:
            return compute_score(metric, y_true[row_mask], predictions[row_mask], scoring[row_mask])

        slice_baselines = {name: score_predictions(predictions) for name, predictions in baseline_predictions.items()}
        coverage = None if covered_mask is None else float(covered_mask[row_mask].mean())
        return SliceScore(slice_name, int(row_mask.sum()), score_predictions(y_pred), slice_baselines, coverage)

    validation_frame = pl.concat([fold.valid.frame for fold in folds], how="diagonal_relaxed")
    segment_column, segment_masks = build_segment_masks(validation_frame, ranked_columns)
    baseline_scores = {name: baseline.score for name, baseline in baseline_results.items()}
    return BacktestRecord(
        metric=metric,
        score=result.score,
        coverage=result.coverage,
        baselines=baseline_scores,
        best_baseline=select_best_baseline(metric, baseline_scores),
        windows=tuple(starmap(score_slice, _iter_fold_masks(folds))),
        by_lead=tuple(starmap(score_slice, _iter_lead_time_masks(folds))),
        quantiles=compute_quantile_scores(result.folds),
        segment_column=segment_column,
        by_segment=tuple(starmap(score_slice, segment_masks.items())),
        findings=findings,
    )


def _iter_fold_masks(folds: list[Fold]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each fold's name and its mask over the validation rows of all folds, oldest fold first."""
    dataset = folds[0].valid
    fold_indices = np.repeat(np.arange(len(folds)), [len(fold.valid) for fold in folds])
    for fold_index in reversed(range(len(folds))):
        if dataset.is_temporal:
            times = folds[fold_index].valid.times
            name = f"{dataset.format_time(times[0])} to {dataset.format_time(times[-1])}"
        else:
            name = f"fold {len(folds) - fold_index}"
        yield name, fold_indices == fold_index


def _iter_lead_time_masks(folds: list[Fold]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each range of lead times and its mask over the validation rows of all folds."""
    dataset = folds[0].valid
    if not dataset.is_temporal:
        return
    lead_days = np.concatenate([_compute_lead_days(fold) for fold in folds])
    bin_indices = np.empty(len(lead_days), int)
    bin_indices[np.argsort(lead_days, kind="stable")] = assign_time_blocks(np.sort(lead_days), _LEAD_TIME_BIN_COUNT)
    for bin_index in range(bin_indices.max() + 1):
        row_mask = bin_indices == bin_index
        lower_text = format_value(float(lead_days[row_mask].min()))
        upper_text = format_value(float(lead_days[row_mask].max()))
        range_text = lower_text if lower_text == upper_text else f"{lower_text} to {upper_text}"
        yield f"{range_text} {dataset.duration_unit}", row_mask


def _build_predictions_frame(
    result: CrossValidationResult, folds: list[Fold], target: Target, plan: Plan, key_columns: list[str]
) -> pl.DataFrame:
    """Return the frame of `BacktestResult.to_frame`, with folds numbered from 1, oldest first."""
    frames = []
    for fold_number, (fold, predictions) in enumerate(zip(folds[::-1], result.folds[::-1], strict=True), 1):
        columns: dict[str, Any] = {"window": np.full(len(fold.valid), fold_number)}
        if fold.valid.is_temporal:
            columns["lead"] = _compute_lead_days(fold)
        columns["actual"] = target.decode(predictions.y_true)
        columns |= target.compute_output_columns(predictions.y_pred, plan.threshold)
        if isinstance(target, RegressionTarget):
            columns |= dict(zip(("lower", "upper"), predictions.interval_bounds or (), strict=False))
            columns |= predictions.quantile_predictions
        keys = pl.DataFrame([fold.valid.frame[name] for name in key_columns])
        frames.append(prepend_deduplicated_ids(keys, pl.DataFrame(columns)))
    return pl.concat(frames, how="diagonal_relaxed")
