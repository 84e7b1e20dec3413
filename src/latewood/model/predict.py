"""Prediction with a fitted model, from raw rows or from encoded inputs.

Raw rows take one of two paths, with identical results. `predict_batches` reads any source as frames, and
`try_predict_records` encodes a few dicts without building a frame, for low latency.

A raw prediction is the ensemble's combined output before the inverse target transform.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.executor import Executor
from latewood.core.fork_safety import can_use_polars
from latewood.data.read_counts import ReadCounts
from latewood.data.sharding.partitioner import split_large_parquet
from latewood.data.sharding.shuffle import require_shared_path
from latewood.features.pipeline import ModelInputs
from latewood.io.options import ReadOptions
from latewood.io.parquet_parts import ParquetPart
from latewood.model.id_columns import prepend_deduplicated_ids
from latewood.model.state import FittedModel
from latewood.relational.row_reader import RawBatch
from latewood.targets.classification import ClassificationTarget

# Up to this many records, building a frame takes longer than predicting without one.
_MAX_FRAMELESS_RECORD_COUNT = 200
# Up to this many records, one traversal of the merged forest is faster than one for each member.
_MAX_MERGED_RECORD_COUNT = 4


@dataclass(frozen=True)
class PredictionRequest:
    """The output options of a prediction.

    Attributes:
        id_columns: Input columns to copy to the output.
        interval: The coverage of each prediction interval to add, from 0 to 1.
        threshold: The probability from which the positive class is predicted. None for the plan's.
    """

    id_columns: Sequence[str] = ()
    interval: float | Sequence[float] | None = None
    threshold: float | None = None

    @property
    def coverages(self) -> list[float]:
        """The distinct values of `interval`, ascending."""
        if self.interval is None:
            return []
        coverages = list(self.interval) if isinstance(self.interval, Iterable) else [self.interval]
        if not all(isinstance(coverage, Real) for coverage in coverages):
            raise LatewoodError(
                f"{format_argument('interval')} must be a fraction of rows to cover, got {self.interval!r}.",
                f"Try {format_argument('interval', 0.9)}.",
            )
        return sorted(set(map(float, coverages)))


class _BatchPredictions(NamedTuple):
    frame: pl.DataFrame
    read_counts: ReadCounts


def validate_request(model: FittedModel, request: PredictionRequest) -> None:
    """Raise `LatewoodError` if `request` has an interval or a threshold that `model` does not support."""
    for coverage in request.coverages:
        if model.intervals is None:
            raise LatewoodError(
                f"{format_argument('interval')} is for numbers, and this model predicts classes.",
                "Use the class probabilities in the p_ columns.",
            )
        model.intervals.check_coverage(coverage)
    if request.threshold is not None and not (
        isinstance(model.target, ClassificationTarget) and 0 <= request.threshold <= 1
    ):
        raise LatewoodError(
            f"{format_argument('threshold')} is a probability, for a model that predicts classes.",
            "Give one from 0 to 1, or leave it out.",
        )


def predict_frame(
    model: FittedModel,
    source: Any,
    request: PredictionRequest,
    read_options: ReadOptions,
    executor: Executor,
    read_counts: ReadCounts,
) -> pl.DataFrame:
    """Return all the batches of `predict_batches` as one frame, in input order.

    Args:
        model: The model that predicts.
        source: A path, a list of paths, a frame or records.
        request: The output options.
        read_options: How to read `source`.
        executor: The threads or cluster to use.
        read_counts: Updated in place with the counts of unparseable and unseen values.
    """
    batches = predict_batches(model, source, request, read_options, executor, read_counts)
    return pl.concat(batches, how="vertical_relaxed")


def predict_batches(
    model: FittedModel,
    source: Any,
    request: PredictionRequest,
    read_options: ReadOptions,
    executor: Executor,
    read_counts: ReadCounts,
) -> Iterator[pl.DataFrame]:
    """Yield predictions in input order, one batch at a time, so that memory does not grow with the input's length.

    Args:
        model: The model that predicts.
        source: A path, a list of paths, a frame or records.
        request: The output options.
        read_options: How to read `source`.
        executor: The threads or cluster to use.
        read_counts: Updated in place with the counts of unparseable and unseen values.

    Yields:
        The id columns, then the columns of `compute_output_columns`.
    """
    validate_request(model, request)
    # Cluster workers read a large table themselves, unless a self-join makes its rows depend on each other.
    can_distribute_reading = executor.dask_client and not model.plan.context
    parts = split_large_parquet(source, model.columns) if can_distribute_reading else []
    if parts:
        require_shared_path(parts[0].path, executor)
        results = executor.map_tasks(_predict_parquet_part, (model, request, read_options), parts)
    else:
        batches = model.encoder.reader.iter_batches(source, read_options, read_counts, id_columns=request.id_columns)
        results = executor.map_tasks(_predict_batch, (model, request, executor), batches, thread_count=1)
    for result in results:
        read_counts.add_counts(result.read_counts)
        yield result.frame


def _predict_parquet_part(
    model: FittedModel, request: PredictionRequest, read_options: ReadOptions, part: ParquetPart
) -> _BatchPredictions:
    read_counts = ReadCounts()
    frame = predict_frame(model, part.read_rows(), request, read_options, Executor(1), read_counts)
    return _BatchPredictions(frame, read_counts)


def _predict_batch(
    model: FittedModel, request: PredictionRequest, executor: Executor, batch: RawBatch
) -> _BatchPredictions:
    read_counts = ReadCounts()
    thread_count = executor.thread_count
    parsed_frame = model.encoder.parse_batch(batch, read_counts, thread_count)
    inputs = model.encoder.encode_frame(parsed_frame, thread_count)
    model.unseen_key_counter.update_counts(inputs.feature_matrix, read_counts)
    ids = batch.select_id_columns(request.id_columns)
    outputs = pl.DataFrame(compute_output_columns(model, inputs, request, thread_count))
    return _BatchPredictions(prepend_deduplicated_ids(ids, outputs), read_counts)


def try_predict_records(
    model: FittedModel, records: Sequence[Mapping[str, Any]], request: PredictionRequest, read_counts: ReadCounts
) -> list[dict[str, Any]] | None:
    """Predict a few records without building a frame.

    Args:
        model: The model that predicts.
        records: One mapping from column name to raw value for each row.
        request: The output options.
        read_counts: Updated in place with the counts of unparseable and unseen values.

    Returns:
        One dict of outputs for each record, or None if the records need `predict_frame` or it would be faster.
    """
    validate_request(model, request)
    if request.id_columns or not records or (len(records) > _MAX_FRAMELESS_RECORD_COUNT and can_use_polars()):
        return None
    inputs = model.encoder.try_encode_records(records, read_counts)
    if inputs is None:
        return None
    model.unseen_key_counter.update_counts(inputs.feature_matrix, read_counts)
    merged_members = model.merged_members if len(records) <= _MAX_MERGED_RECORD_COUNT else None
    if merged_members:
        member_scores = merged_members.predict_scores(inputs)
        raw_predictions = model.output_transform.compute_raw_predictions(model.members, member_scores)
    else:
        raw_predictions = predict_raw(model, inputs, 1)
    columns = _convert_raw_predictions(model, raw_predictions, inputs, request, 1)
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def predict_raw(model: FittedModel, inputs: ModelInputs, thread_count: int) -> np.ndarray:
    """Return the ensemble's combined output, before the inverse target transform.

    Args:
        model: The model that predicts.
        inputs: Rows that `model.encoder` has encoded.
        thread_count: Number of threads.

    Returns:
        Shape (row_count,) for regression, or probabilities of shape (row_count, class_count).
    """
    member_scores = [member.predict_scores(inputs, thread_count) for member in model.members]
    return model.output_transform.compute_raw_predictions(model.members, member_scores)


def predict_outputs(model: FittedModel, inputs: ModelInputs, thread_count: int) -> np.ndarray:
    """Return predictions in the target's units, or class probabilities.

    Args:
        model: The model that predicts.
        inputs: Rows that `model.encoder` has encoded.
        thread_count: Number of threads.

    Returns:
        Shape (row_count,) for regression, or (row_count, class_count).
    """
    return model.output_transform.inverse_transform_target(predict_raw(model, inputs, thread_count))


def predict_class_indices(model: FittedModel, probabilities: np.ndarray) -> np.ndarray:
    """Return the predicted class of each row, as indices into `model.target.classes` of shape (row_count,).

    Args:
        model: A classifier, whose plan's threshold is applied if it has one.
        probabilities: Shape (row_count, class_count).
    """
    assert isinstance(model.target, ClassificationTarget)
    return model.target.predict_class_indices(probabilities, model.plan.threshold)


def compute_output_columns(
    model: FittedModel, inputs: ModelInputs, request: PredictionRequest, thread_count: int
) -> dict[str, np.ndarray]:
    """Predict encoded rows, and return the columns that the user receives.

    Args:
        model: The model that predicts.
        inputs: Rows that `model.encoder` has encoded.
        request: The interval coverages and the threshold. Its `id_columns` are ignored.
        thread_count: Number of threads.

    Returns:
        Arrays of shape (row_count,) by name: `prediction`, then class probabilities, or interval bounds and quantiles.
    """
    return _convert_raw_predictions(model, predict_raw(model, inputs, thread_count), inputs, request, thread_count)


def _convert_raw_predictions(
    model: FittedModel, raw_predictions: np.ndarray, inputs: ModelInputs, request: PredictionRequest, thread_count: int
) -> dict[str, np.ndarray]:
    threshold = model.plan.threshold if request.threshold is None else request.threshold
    predictions = model.output_transform.inverse_transform_target(raw_predictions)
    columns = model.target.compute_output_columns(predictions, threshold)
    if model.intervals and (request.interval is not None or model.plan.quantiles):
        lead_seconds = inputs.timestamps - model.profile.last_timestamp
        error_scales = model.intervals.predict_error_scales(
            inputs.feature_matrix, raw_predictions, lead_seconds, thread_count
        )
        columns |= model.intervals.compute_output_columns(
            raw_predictions, error_scales, model.output_transform, request.coverages, sorted(model.plan.quantiles)
        )
    return columns
