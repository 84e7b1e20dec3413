"""Predictions of a fitted model and of the baselines for held-out rows.

A table in memory is one partition. A larger one has a partition for each shard on disk, and its dataset is a *sample*
that represents the rows of all of them.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.executor import Executor
from latewood.data.dataset import Dataset, PartitionReader
from latewood.model.predict import PredictionRequest, compute_output_columns, predict_outputs
from latewood.model.state import FittedModel
from latewood.model_selection.baselines import predict_baselines
from latewood.model_selection.cross_validation import CrossValidationResult, FoldPredictions, replace_predictions
from latewood.targets.regression import RegressionTarget

_MAX_SCORED_VALUES = 10_000_000  # Rows × classes. Further partitions are not scored, which bounds the memory.
_INTERVAL_COVERAGE = 0.9


def predict_holdout(model: FittedModel, dataset: Dataset, thread_count: int) -> FoldPredictions:
    """Predict the rows of `dataset` in batches.

    Args:
        model: Fitted without these rows.
        dataset: At least one labeled row, with any joined columns.
        thread_count: Threads for computing features and predictions.

    Returns:
        The predictions and the true values, in the order of `dataset`. For regression, they include the plan's
        quantiles, and 90% prediction intervals if the model supports them.
    """
    batch_size = model.encoder.reader.batch_size
    input_batches = (
        model.encoder.encode_frame(dataset.frame[start : start + batch_size], thread_count)
        for start in range(0, len(dataset), batch_size)
    )
    y_true = model.target.encode(dataset.frame)
    scoring = model.target.build_scoring_params(dataset.frame).with_threshold(model.plan.threshold)
    if not isinstance(model.target, RegressionTarget):
        y_pred = np.concatenate([predict_outputs(model, inputs, thread_count) for inputs in input_batches])
        return FoldPredictions(dataset, y_true, y_pred, scoring=scoring)

    has_intervals = model.intervals is not None and model.intervals.max_coverage >= _INTERVAL_COVERAGE
    request = PredictionRequest(interval=_INTERVAL_COVERAGE if has_intervals else None)
    output_batches = [compute_output_columns(model, inputs, request, thread_count) for inputs in input_batches]
    columns = {name: np.concatenate([batch[name] for batch in output_batches]) for name in output_batches[0]}
    y_pred = columns.pop("prediction")
    bounds = (columns.pop("lower"), columns.pop("upper")) if has_intervals else None
    return FoldPredictions(
        dataset, y_true, y_pred, interval_bounds=bounds, scoring=scoring, quantile_predictions=columns
    )


@dataclass(frozen=True)
class HoldoutPredictor:
    """A fitted model as a `FoldModel` for `cross_validate`."""

    model: FittedModel
    thread_count: int

    def predict_dataset(self, dataset: Dataset) -> FoldPredictions:
        """Predict the held-out rows of `dataset`, which have their joined columns already."""
        return predict_holdout(self.model, dataset, self.thread_count)


def evaluate_with_baselines(
    model: FittedModel, train_set: Dataset, test_set: Dataset, group_columns: tuple[str, ...], executor: Executor
) -> tuple[CrossValidationResult, dict[str, CrossValidationResult]]:
    """Score `model` and the baselines on the rows that `test_set` represents, one partition at a time.

    Args:
        model: Fitted on `train_set`.
        train_set: The rows from which the baselines are computed.
        test_set: The held-out rows, with their joined columns.
        group_columns: The columns by which the grouped baselines average.
        executor: Runs the partitions in parallel, or gives its threads to a single partition.

    Returns:
        The model's result, and each baseline's by name. Each has one fold. If `test_set` is a sample, that fold's
        dataset has times but no columns.
    """
    values_per_partition = len(test_set) * model.target.output_count
    partition_count = min(test_set.partitions.count, math.ceil(_MAX_SCORED_VALUES / values_per_partition))
    scorer = _PartitionScorer(
        model=model,
        train_reader=train_set.open_reader(model.plan),
        test_reader=test_set.open_reader(model.plan),
        group_columns=group_columns,
        thread_count=1 if test_set.is_sample else executor.thread_count,
        drops_columns=test_set.is_sample,
    )
    task_executor = executor if test_set.is_sample else Executor(1)  # Rows in memory are not sent to a cluster.
    parts = task_executor.map_tasks(_PartitionScorer.predict_partition, (scorer,), range(partition_count))
    merged = _merge_in_time_order([part for part in parts if part])
    result = CrossValidationResult(str(model.plan.metric), (merged.by_model,))
    return result, {name: replace_predictions(result, [y_pred]) for name, y_pred in merged.by_baseline.items()}


class _PartitionPredictions(NamedTuple):
    by_model: FoldPredictions
    by_baseline: dict[str, np.ndarray]


@dataclass(frozen=True)
class _PartitionScorer:
    model: FittedModel
    train_reader: PartitionReader
    test_reader: PartitionReader
    group_columns: tuple[str, ...]
    thread_count: int
    drops_columns: bool  # So that the results of all partitions fit in memory together.

    def predict_partition(self, index: int) -> _PartitionPredictions | None:
        """Predict the test rows of partition `index`. Return None if it lacks training rows or test rows."""
        train_set = self.train_reader.read_partition(index)
        test_set = self.test_reader.read_partition(index)
        if not len(train_set) or not len(test_set):
            return None
        metric = str(self.model.plan.metric)
        by_baseline = predict_baselines(train_set, test_set, self.model.target, metric, self.group_columns)
        by_model = predict_holdout(self.model, test_set, self.thread_count)
        if self.drops_columns:
            # The copies release the partition's buffers.
            empty_frame = pl.DataFrame(height=len(test_set))
            times_only = Dataset(empty_frame, test_set.times.copy(), test_set.is_temporal, test_set.schema)
            by_model = replace(by_model, dataset=times_only, y_true=by_model.y_true.copy())
        return _PartitionPredictions(by_model, by_baseline)


def _merge_in_time_order(parts: list[_PartitionPredictions]) -> _PartitionPredictions:
    """Concatenate `parts` and sort by time, keeping the baselines that all of them have."""
    if len(parts) == 1:
        return parts[0]
    folds = [part.by_model for part in parts]
    first = folds[0]
    order = np.argsort(np.concatenate([fold.dataset.times for fold in folds]), kind="stable")

    def merge_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))[order]

    weights = [fold.scoring.sample_weight for fold in folds if fold.scoring.sample_weight is not None]
    bounds = [fold.interval_bounds for fold in folds if fold.interval_bounds]
    interval_bounds = None
    if bounds:
        interval_bounds = merge_arrays(lower for lower, _ in bounds), merge_arrays(upper for _, upper in bounds)
    times = merge_arrays(fold.dataset.times for fold in folds)
    by_model = FoldPredictions(
        dataset=replace(first.dataset, frame=pl.DataFrame(height=len(order)), times=times),
        y_true=merge_arrays(fold.y_true for fold in folds),
        y_pred=merge_arrays(fold.y_pred for fold in folds),
        interval_bounds=interval_bounds,
        scoring=replace(first.scoring, sample_weight=merge_arrays(weights) if weights else None),
        quantile_predictions={
            name: merge_arrays(fold.quantile_predictions[name] for fold in folds) for name in first.quantile_predictions
        },
    )
    names = [name for name in parts[0].by_baseline if all(name in part.by_baseline for part in parts)]
    # Popping frees each partition's array as soon as it is merged.
    by_baseline = {name: merge_arrays(part.by_baseline.pop(name) for part in parts) for name in names}
    return _PartitionPredictions(by_model, by_baseline)
