"""`compare`: a paired comparison of another model's predictions with those of a run's plan (its model configuration).

Predictions are matched to the run's rows by key columns. The *development set* is all rows but the test set.
"""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from latewood.api.backtest import DEFAULT_FOLD_COUNT, MAX_FOLD_COUNT
from latewood.api.model import load
from latewood.api.train import Run, read_verified_record
from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.core.metrics.custom import require_registered_metric
from latewood.data.dataset import Dataset
from latewood.data.load import MIN_ROW_COUNT
from latewood.data.options import ReadOverrides, build_read_options
from latewood.display.progress import show_progress
from latewood.io.column_names import find_column_name, resolve_column_name
from latewood.io.read import read_table
from latewood.model_selection.comparison import ModelComparison, compare_predictions
from latewood.model_selection.cross_validation import cross_validate, replace_predictions
from latewood.model_selection.splitters import Fold, build_backtest_folds, build_fold_before
from latewood.preprocessing.hashing import compute_stable_row_hashes
from latewood.runs import directory
from latewood.runs.evaluation_log import register_test_evaluation
from latewood.runs.test_set import HoldoutDatasets
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.registry import fit_target
from latewood.targets.regression import RegressionTarget
from latewood.training.fit import refit_on_fold
from latewood.training.holdout_scoring import HoldoutPredictor
from latewood.training.portability import drop_disallowed_transformers

# Fewer matched rows give no meaningful confidence interval.
_MIN_PREDICTION_COUNT = 20
_ADD_KEYS_REMEDY = "Add the columns that identify a row, such as an id, or the time and the entity."


@public_api
def compare(
    run: Run | str | os.PathLike[str],
    predictions: Any,
    *,
    id: str | Sequence[str] = (),
    column: str | None = None,
    threads: int | None = None,
    cluster: Any = None,
    **read_overrides: Unpack[ReadOverrides],
) -> ModelComparison:
    """Score another model's predictions and the run's plan on the same rows, with an interval for the difference.

    If any row is in the test set, only those rows are compared, and that counts as a test evaluation. Otherwise the
    plan is refitted on the rows before the first prediction, or before each value of a `window` column.

    Args:
        run: A run or its directory.
        predictions: A file or frame with the other model's predictions.
        id: The columns by which rows are matched. By default, all that `predictions` shares with the training table,
            other than the target.
        column: The column with the prediction, or with the probability of the positive class. By default, the name
            that `predict` gives it.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    run = _open_run(run)
    plan = run.plan
    development_set = run.datasets.development_set
    test_set = run.datasets.get_test_set()
    executor = Executor(threads, cluster)
    require_registered_metric(plan.metric)
    target = fit_target(development_set, plan)
    expected_schema = run.record.schema.to_expected_schema(plan.target)
    frame = read_table(predictions, build_read_options(read_overrides), expected_schema).frame
    key_columns = _resolve_key_columns(id, frame.columns, test_set.frame.columns, (plan.target, column))
    y_pred = _extract_predictions(frame, target, column, key_columns)

    development_matches, test_matches = _match_rows(frame, y_pred, key_columns, [development_set, test_set])
    uses_test_set = bool((test_matches >= 0).any())
    if uses_test_set:
        folds = [Fold(development_set, test_set, plan)]
        matches_by_fold = [test_matches]
    else:
        folds = _build_comparison_folds(development_set, plan, frame, development_matches)
        matches_by_fold = _match_rows(frame, y_pred, key_columns, [fold.valid for fold in folds])
    matched_count = sum(int((matches >= 0).sum()) for matches in matches_by_fold)
    unmatched_count = max(0, frame.height - matched_count)
    if matched_count < _MIN_PREDICTION_COUNT:
        raise LatewoodError(
            f"{matched_count} of the predictions are for {'test' if uses_test_set else 'held-out'} rows, by "
            f"{format_quoted_names(key_columns)}, and {unmatched_count:,} for other rows. "
            f"A comparison needs {_MIN_PREDICTION_COUNT}.",
            f"Predict the rows that backtest gives, or the test set, and name their keys with {format_argument('id')}.",
        )
    matched_folds = []
    y_pred_by_fold = []
    for fold, matches in zip(folds, matches_by_fold, strict=True):
        row_indices = np.flatnonzero(matches >= 0)
        if len(row_indices):
            matched_folds.append(replace(fold, valid=fold.valid[row_indices]))
            y_pred_by_fold.append(y_pred[matches[row_indices]])

    def fit_fold(_: int, fold: Fold) -> HoldoutPredictor:
        # The run's model has not seen the test set, and a refit would differ from it if it had a time budget.
        if uses_test_set and run.model.test_row_count:
            return HoldoutPredictor(run.model, executor.thread_count)
        # A portable plan that version 0.2 saved can list features that its model was fitted without.
        return refit_on_fold(fold, drop_disallowed_transformers(plan), target, executor)

    with show_progress("Predicting with the plan"):
        plan_result = cross_validate(fit_fold, matched_folds, str(plan.metric)).result
    other_result = replace_predictions(plan_result, y_pred_by_fold)
    comparison = replace(compare_predictions(plan_result, other_result), left_out=unmatched_count)
    if not uses_test_set:
        return comparison
    # Test evaluations are counted by plan, so a checksum as the seed counts each distinct set of predictions once.
    logged_plan = replace(plan, seed=zlib.crc32(other_result.y_pred.tobytes()))
    evaluation_count = register_test_evaluation(
        test_set, development_set, logged_plan, allow_repeat=True, should_persist=True
    )
    return replace(comparison, on="test", looks=evaluation_count)


def _open_run(run: Run | str | os.PathLike[str]) -> Run:
    if isinstance(run, Run):
        return run
    run_directory = Path(run).expanduser()
    directory.require_run_directory(run_directory)
    with directory.lock_directory(run_directory):
        record = read_verified_record(run_directory, None)
        datasets = HoldoutDatasets.from_run_directory(run_directory, record)
        return Run(load(run_directory), record, run_directory, datasets)


def _resolve_key_columns(
    requested_names: str | Sequence[str],
    prediction_columns: list[str],
    table_columns: list[str],
    excluded_names: Sequence[str | None],
) -> list[str]:
    """Return the requested columns or, if there are none, all that both tables have except `excluded_names`."""
    if isinstance(requested_names, str):
        requested_names = [requested_names]
    names = [resolve_column_name(name, prediction_columns) for name in requested_names]
    if names:
        return [resolve_column_name(name, table_columns) for name in names]
    return [name for name in prediction_columns if name in table_columns and name not in excluded_names]


def _build_comparison_folds(dataset: Dataset, plan: Plan, frame: pl.DataFrame, matches: np.ndarray) -> list[Fold]:
    """Return a fold for each value of the `window` column of `frame`, or one for all matched rows if it has none.

    Each fold trains on the rows before its first prediction. The default folds of a backtest are returned instead if
    `dataset` has no time, the number of folds is out of range, or a fold has too few training rows.
    """
    row_indices = np.flatnonzero(matches >= 0)
    has_fold_column = "window" in frame.columns and "window" not in dataset.frame.columns
    fold_labels = (
        frame["window"].cast(pl.String).fill_null("").to_numpy() if has_fold_column else np.zeros(frame.height)
    )
    row_fold_labels = fold_labels[matches[row_indices]]
    distinct_labels = np.unique(row_fold_labels)
    if dataset.is_temporal and 0 < len(distinct_labels) <= MAX_FOLD_COUNT:
        validation_sets = [dataset[row_indices[row_fold_labels == label]] for label in distinct_labels]
        folds = [build_fold_before(dataset, validation_set, plan) for validation_set in validation_sets]
        if all(len(fold.train) >= MIN_ROW_COUNT for fold in folds):
            return folds
    return build_backtest_folds(dataset, plan, DEFAULT_FOLD_COUNT)


def _extract_predictions(frame: pl.DataFrame, target: Target, column: str | None, key_columns: list[str]) -> np.ndarray:
    """Return values of shape (row_count,) for regression, or probabilities of shape (row_count, class_count)."""
    if not isinstance(target, RegressionTarget | ClassificationTarget):
        raise target.make_unsupported_error("compare")
    names = _select_prediction_columns(frame.columns, target, column, key_columns)
    values = np.column_stack([frame[name].cast(pl.Float64, strict=False).to_numpy() for name in names])
    is_probability = isinstance(target, ClassificationTarget)
    is_valid = (values >= 0) & (values <= 1) if is_probability else np.isfinite(values)
    invalid_row_count = (~is_valid.all(axis=1)).sum()
    if invalid_row_count:
        raise LatewoodError(
            f"{format_quoted_names(names)} is not a {'probability' if is_probability else 'number'} in "
            f"{invalid_row_count:,} rows.",
            f"Correct or remove those rows, or name another {format_argument('column')}.",
        )
    if isinstance(target, RegressionTarget):
        return values[:, 0]
    if len(names) > 1:
        return values / np.maximum(values.sum(axis=1, keepdims=True), 1e-300)
    return np.hstack([1 - values, values] if target.positive_index else [values, 1 - values])


def _select_prediction_columns(
    columns: list[str], target: RegressionTarget | ClassificationTarget, column: str | None, key_columns: list[str]
) -> list[str]:
    """Return the `p_<class>` column of every class, or one column of values or of positive class probabilities."""
    class_columns = [find_column_name(f"p_{label}", columns) or f"p_{label}" for label in target.classes]
    if not column and class_columns and set(class_columns) <= set(columns):
        return class_columns
    if column:
        candidates = [resolve_column_name(column, columns)]
    else:
        default_names = [class_columns[target.positive_index], "prediction"] if class_columns else ["prediction"]
        candidates = [name for name in columns if name not in key_columns]
        candidates = [name for name in candidates if name != target.name] or candidates
        candidates = [name for name in default_names if name in candidates][:1] or candidates
    if len(class_columns) > 2:
        remedy = f"Give the columns {format_quoted_names(class_columns)}."
    elif len(candidates) != 1:
        remedy = f"Name it with {format_argument('column')}."
    else:
        return candidates
    raise LatewoodError(f"it is not clear which of {format_quoted_names(columns)} holds the predictions.", remedy)


def _match_rows(
    frame: pl.DataFrame, y_pred: np.ndarray, key_columns: list[str], datasets: list[Dataset]
) -> list[np.ndarray]:
    """Match the rows of `datasets` to the predictions in `frame` by the hash of their keys.

    Returns:
        For each dataset, an array with each row's index in `frame`, or -1 if it has no prediction.

    Raises:
        LatewoodError: If `frame` or `key_columns` is empty, or duplicate keys make the match ambiguous.
    """
    if frame.is_empty():
        raise LatewoodError("the table of predictions has no rows.", "Give one row for each prediction.")
    if not key_columns:
        raise LatewoodError(
            "the predictions share no column with the training table, so their rows are unknown.", _ADD_KEYS_REMEDY
        )
    tables = [frame, *(dataset.frame for dataset in datasets)]
    key_frames = [pl.DataFrame([table[name] for name in key_columns]) for table in tables]
    hashes = compute_stable_row_hashes(pl.concat(key_frames, how="vertical_relaxed"))
    prediction_hashes = hashes[: frame.height]
    row_hashes = hashes[frame.height :]
    unique_hashes, first_indices, inverse, prediction_counts = np.unique(
        prediction_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    hash_indices = np.minimum(np.searchsorted(unique_hashes, row_hashes), len(unique_hashes) - 1)
    is_matched = unique_hashes[hash_indices] == row_hashes
    # A key may repeat only if its predictions are all equal, and there is one for each row with that key.
    has_conflicting_predictions = (y_pred != y_pred[first_indices][inverse]).any()
    row_counts = np.bincount(hash_indices[is_matched], minlength=len(unique_hashes))
    if has_conflicting_predictions or (row_counts > prediction_counts).any():
        raise LatewoodError(
            f"several rows have the same {format_quoted_names(key_columns)}, so predictions cannot be matched to them.",
            _ADD_KEYS_REMEDY,
        )
    matches = np.where(is_matched, first_indices[hash_indices], -1)
    return np.split(matches, np.cumsum([len(dataset) for dataset in datasets])[:-1])
