"""Building the monitoring report, which says whether a model still suits new rows or is due for retraining.

Rows are streamed in batches, of which only times, predictions, labels and histograms are retained. Retraining is due if
the error has grown. If the rows cannot show that, as when they lack labels, any drift warning makes it due.

A label is *mature* once it is old enough to be final.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.invalid_classes import remove_invalid_classes
from latewood.data.read_counts import ReadCounts
from latewood.data.target_column import parse_labels
from latewood.data.weights import parse_sample_weight
from latewood.io.options import ReadOptions
from latewood.model.predict import predict_outputs
from latewood.model.state import FittedModel
from latewood.monitoring.drift import (
    check_model_age,
    describe_column_drift,
    describe_prediction_drift,
    estimate_column_importance,
    measure_column_drift,
    measure_prediction_drift,
)
from latewood.monitoring.learned_rows import hash_row_contents, list_hashed_columns
from latewood.monitoring.performance import (
    MIN_TEST_ROW_COUNT,
    LabeledPredictions,
    PerformanceResult,
    drop_immature_labels,
    drop_invalid_labels,
    measure_performance,
)
from latewood.monitoring.results import ColumnDrift, MonitoringReport
from latewood.targets.classification import ClassificationTarget
from latewood.training.incremental.ingest import get_label_arrival_times, read_update_batch


def build_monitoring_report(
    model: FittedModel, source: Any, options: ReadOptions, thread_count: int
) -> MonitoringReport:
    """Compare new rows with the model's training rows, and their error, if they have labels, with its recorded score.

    Args:
        model: The monitored model.
        source: A path, several paths or a dataframe.
        options: How to read `source`.
        thread_count: Threads for parsing and prediction.

    Raises:
        LatewoodError: If `source` has no rows.
    """
    counts = ReadCounts()
    scan = _scan_rows(model, source, options, counts, thread_count)
    if not scan.time_batches:
        raise LatewoodError("there are no rows to monitor.", "Give a file of new rows.")
    if model.plan.absent == "zero" and scan.labeled_batches:
        # The recorded score counts the periods that have no row, so this one must too.
        zero_filled = read_update_batch(model, source, options).dataset
        frame = zero_filled.frame.filter(zero_filled.times >= np.concatenate(scan.time_batches).min())
        scan = _scan_rows(model, frame, ReadOptions(), ReadCounts(), thread_count)

    times = np.concatenate(scan.time_batches)
    labeled, label_findings = drop_invalid_labels(model, LabeledPredictions.from_batches(scan.labeled_batches))
    performance = _check_performance(model, scan, labeled, times)
    skip_reasons = [performance.skip_reason] if performance.skip_reason else []

    column_drifts = scan.measure_column_drifts()
    prediction_drifts = measure_prediction_drift(model, np.concatenate(scan.prediction_batches))
    drift_findings = []
    if len(times) >= MIN_TEST_ROW_COUNT:
        drift_findings += describe_prediction_drift(model, prediction_drifts)
        drift_findings += describe_column_drift(column_drifts)
    drift_findings += check_model_age(model, times)

    # A measured error takes precedence over drift, which only suggests one.
    has_drift_warning = any(finding.severity == "warning" for finding in drift_findings)
    should_retrain = bool(performance.warnings) or (bool(skip_reasons) and has_drift_warning)
    if len(times) < MIN_TEST_ROW_COUNT:
        skip_reasons.append(f"Drift in the columns and predictions: that takes {MIN_TEST_ROW_COUNT} rows.")
    elif skip_reasons and not (model.profile.prediction_stats or isinstance(model.target, ClassificationTarget)):
        skip_reasons.append("Drift in the predictions: this model kept no record of its own. A retrained one will.")
    days_past = float(times.max() - model.profile.last_timestamp) / SECONDS_PER_DAY
    return MonitoringReport(
        rows=len(times),
        retrain=should_retrain,
        days_past=days_past if model.schema.time_spec else None,
        score=performance.score,
        recorded=model.recorded_score,
        columns=tuple(column_drifts),
        periods=performance.periods,
        findings=(*performance.warnings, *performance.notes, *label_findings, *drift_findings, *counts.to_findings()),
        predictions=prediction_drifts,
        unchecked=tuple(skip_reasons),
    )


def _check_performance(
    model: FittedModel, scan: "_RowScan", labeled: LabeledPredictions, times: np.ndarray
) -> PerformanceResult:
    """Measure the error on the mature rows of `labeled`, and record why it may not represent the rows at `times`."""
    arrival_times = np.concatenate([np.empty(0), *scan.arrival_time_batches])
    mature = drop_immature_labels(model, labeled, times, arrival_times)
    immature_count = len(labeled) - len(mature)
    result = measure_performance(model, mature)
    if immature_count:
        message = (
            f"Labels take up to {model.plan.gap_days:,.0f} days to arrive, so {immature_count:,} labeled rows "
            "that are younger are left out of the error."
        )
        result = replace(result, notes=(*result.notes, Finding("labels-not-in", "note", message)))
        if not len(mature):
            result = replace(result, skip_reason="The error: no labeled row is old enough to have a final label.")
    if scan.lacks_weights and result.score is not None:
        skip_reason = (
            "Whether the error has grown: the recorded one is weighted, and these rows lack "
            f'"{model.target.weight_column}".'
        )
        result = replace(result, warnings=(), skip_reason=skip_reason)
    if not result.skip_reason and model.schema.time_spec:
        last_quarter_start = np.quantile(times[times >= model.profile.last_timestamp], 0.75)
        if 2 * (mature.times >= last_quarter_start).sum() < (times >= last_quarter_start).sum():
            cause = "are too recent to have final labels" if immature_count else f'lack "{model.target.name}"'
            result = replace(result, skip_reason=f"The error on the latest rows: most of them {cause}.")
    return result


def _scan_rows(
    model: FittedModel, source: Any, options: ReadOptions, counts: ReadCounts, thread_count: int
) -> "_RowScan":
    scan = _RowScan(model, thread_count)
    label_columns = [model.target.name, *filter(None, [model.target.weight_column, model.plan.known_at])]
    optional_columns = list(dict.fromkeys([*label_columns, *list_hashed_columns(model)]))
    batches = model.encoder.reader.iter_batches(
        source, options, counts, optional_columns=optional_columns, id_columns=()
    )
    for batch in batches:
        scan.add_batch(model.encoder.parse_batch(batch, counts, thread_count), counts)
    return scan


class _RowScan:
    """Accumulates what monitoring needs from each batch of rows.

    Attributes:
        time_batches: Epoch seconds of all rows.
        prediction_batches: Predictions for all rows.
        labeled_batches: The rows with a label and a positive weight.
        arrival_time_batches: Epoch seconds at which labels arrived, if the rows have the `known_at` column.
        lacks_weights: Whether labeled rows lack the model's weight column.
    """

    def __init__(self, model: FittedModel, thread_count: int) -> None:
        self.time_batches: list[np.ndarray] = []
        self.prediction_batches: list[np.ndarray] = []
        self.labeled_batches: list[LabeledPredictions] = []
        self.arrival_time_batches: list[np.ndarray] = []
        self.lacks_weights = False
        self._model = model
        self._thread_count = thread_count
        preprocessor = model.pipeline.preprocessor
        # A column is monitored by its first feature.
        self._feature_indices = {
            encoder.name: offset
            for encoder, offset in zip(preprocessor.column_encoders, preprocessor.feature_offsets, strict=False)
            if encoder.name in model.encoder.required_columns and encoder.feature_parts
        }
        histograms = model.profile.histograms
        self._bin_counts = {name: histograms[name].count_by_bin(np.empty(0)) for name in self._feature_indices}
        self._importance: dict[str, float] = {}

    def add_batch(self, frame: pl.DataFrame, counts: ReadCounts) -> None:
        """Predict the parsed `frame` and accumulate it. Unseen keys and dropped labels are tallied in `counts`."""
        if frame.is_empty():
            return
        model = self._model
        inputs = model.encoder.encode_frame(frame, self._thread_count)
        model.unseen_key_counter.update_counts(inputs.feature_matrix, counts)
        y_pred = predict_outputs(model, inputs, self._thread_count)
        self.time_batches.append(inputs.timestamps)
        self.prediction_batches.append(y_pred)
        if not self._importance:
            self._importance = estimate_column_importance(model, frame)
        for name, index in self._feature_indices.items():
            self._bin_counts[name] += model.profile.histograms[name].count_by_bin(inputs.feature_matrix[:, index])
        if model.target.name in frame.columns:
            self._add_labels(frame, inputs.timestamps, y_pred, counts)
        if model.plan.known_at in frame.columns:
            dataset = Dataset(frame, inputs.timestamps, True, model.schema)
            self.arrival_time_batches.append(get_label_arrival_times(model, dataset))

    def _add_labels(self, frame: pl.DataFrame, times: np.ndarray, y_pred: np.ndarray, counts: ReadCounts) -> None:
        model = self._model
        column_format = model.schema.formats[model.target.name]
        labels = parse_labels(frame[model.target.name], model.plan, column_format)
        labels, dropped_counts = remove_invalid_classes(labels, model.target.classes, model.plan, column_format)
        counts.dropped_row_counts.update(dropped_counts)
        weight_column = model.target.weight_column
        self.lacks_weights = bool(weight_column) and weight_column not in frame.columns
        if weight_column and not self.lacks_weights:
            sample_weight = parse_sample_weight(frame, weight_column)
        else:
            sample_weight = np.ones(frame.height)
        is_labeled = labels.is_not_null().to_numpy() & (sample_weight > 0)
        if is_labeled.any():
            y_true = model.target.encode(labels.to_frame())
            hashes = hash_row_contents(model, frame.with_columns(labels), times)
            self.labeled_batches.append(LabeledPredictions(hashes, y_true, y_pred, sample_weight, times)[is_labeled])

    def measure_column_drifts(self) -> list[ColumnDrift]:
        """Return the drift of each monitored column, most important first."""
        histograms = self._model.profile.histograms
        drifts = [
            measure_column_drift(name, histograms[name], bin_counts, self._importance.get(name, 0.0))
            for name, bin_counts in self._bin_counts.items()
        ]
        return sorted(drifts, key=lambda drift: -drift.weight)
