"""Summarizes a model's errors on validation or test rows, compactly enough to store with a run for its report.

The summary has means over time, metrics for slices (subsets of the rows) and two explained examples. For regression it
adds a scatter plot, and for classification a confusion matrix, ROC and calibration curves, and counts by threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.metrics.group_stats import compute_group_means
from latewood.core.metrics.scores import compute_average_ranks, compute_row_losses
from latewood.data.dataset import Dataset
from latewood.display.formatting import format_rounded, format_value
from latewood.explain.predictions import explain_frame
from latewood.explain.results import Explanation
from latewood.explain.slices import SliceMetrics, SliceScorer, build_segment_masks, find_worst_slices, list_period_masks
from latewood.model.predict import predict_class_indices
from latewood.model.state import FittedModel
from latewood.model_selection.cross_validation import CrossValidationResult, FoldPredictions
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget

XYPoints = list[tuple[float, float]]

_MAX_SEGMENT_COUNT = 10
_TIME_BIN_COUNT = 16
_MIN_TIME_BIN_ROW_COUNT = 25
_MAX_SCATTER_POINT_COUNT = 700
_ROC_POINT_COUNT = 100
_CALIBRATION_BIN_COUNT = 10
_THRESHOLD_GRID_SIZE = 60


@dataclass(frozen=True)
class ExplainedExample:
    """One row's explanation, with a caption that says why it was selected."""

    caption: str
    explanation: Explanation


class ConfusionCounts(msgspec.Struct, frozen=True):
    """Weighted, rounded counts for predicting the positive class when its probability is at least `threshold`."""

    threshold: float
    true_positives: int = msgspec.field(name="caught")
    false_positives: int = msgspec.field(name="false_alarms")
    false_negatives: int = msgspec.field(name="missed")

    @property
    def precision(self) -> float:
        """The fraction of predicted positives that are true, or 0 if there are none."""
        return self.true_positives / (self.true_positives + self.false_positives or 1)

    @property
    def recall(self) -> float:
        """The fraction of actual positives that are predicted, or 0 if there are none."""
        return self.true_positives / (self.true_positives + self.false_negatives or 1)


class ErrorAnalysis(msgspec.Struct, frozen=True):
    """A model's errors on one set of rows. For a classifier, means and curves are those of the positive class.

    Attributes:
        y_true_by_time: The mean target, by days since the epoch. Empty if the rows span no time.
        y_pred_by_time: The mean prediction, likewise.
        segment_column: The column whose values define `segment_metrics`.
        absolute_error_p90: The 90th percentile of the absolute error.
        examples: The explanations of a typical row and of the row with the largest loss.
        scatter_points: For every task but classification, a sample of (true, predicted) values.
        confusion_matrix: Weighted counts, with true classes as rows and predicted classes as columns.
        roc_curve: Points of (false positive rate, true positive rate).
        calibration_curve: The (mean probability, positive fraction) of each decile of probability, ascending.
        overall_metrics: The metrics of all the rows.
        period_metrics: Those of consecutive periods.
        segment_metrics: Those of each frequent value of `segment_column`.
        worst_slices: Those of the slices that are significantly worse than the rest.
        counts_by_threshold: Confusion counts at ascending thresholds.
    """

    y_true_by_time: XYPoints = msgspec.field(name="actual_by_time")
    y_pred_by_time: XYPoints = msgspec.field(name="predicted_by_time")
    segment_column: str | None
    absolute_error_p90: float = msgspec.field(name="large_miss")
    examples: list[ExplainedExample] = msgspec.field(name="cases")
    scatter_points: XYPoints = msgspec.field(default_factory=list, name="dots")
    confusion_matrix: list[list[int]] = msgspec.field(default_factory=list, name="confusion")
    roc_curve: XYPoints = msgspec.field(default_factory=list, name="roc")
    calibration_curve: XYPoints = msgspec.field(default_factory=list, name="calibration")
    overall_metrics: SliceMetrics | None = msgspec.field(default=None, name="overall")
    period_metrics: list[SliceMetrics] = msgspec.field(default_factory=list, name="periods")
    segment_metrics: list[SliceMetrics] = msgspec.field(default_factory=list, name="segments")
    worst_slices: list[SliceMetrics] = msgspec.field(default_factory=list, name="weak_spots")
    counts_by_threshold: list[ConfusionCounts] = msgspec.field(default_factory=list, name="calls")


def compute_error_analysis(
    model: FittedModel, folds: Sequence[FoldPredictions], ranked_columns: list[str]
) -> ErrorAnalysis:
    """Analyze the pooled out-of-sample predictions of `folds`.

    Args:
        model: The model that predicted the first fold, from which the examples are taken.
        folds: Each fold's rows and predictions.
        ranked_columns: Column names, in descending order of importance.
    """
    pooled = CrossValidationResult(str(model.plan.metric), tuple(folds))
    first_dataset = folds[0].dataset
    frame = pl.concat([fold.dataset.frame for fold in folds], how="diagonal_relaxed")
    dataset = replace(first_dataset, frame=frame, times=np.concatenate([fold.dataset.times for fold in folds]))
    scorer = _build_scorer(model, pooled)
    slice_columns = [name for name in ranked_columns if name in frame.columns and name not in model.plan.time]
    periods = list_period_masks(dataset, int(scorer.y_true.sum()) if scorer.is_classification else len(dataset))
    segment_column, segment_masks = build_segment_masks(frame, slice_columns, _MAX_SEGMENT_COUNT)
    row_losses = compute_row_losses("logloss" if scorer.is_classification else "mae", pooled.y_true, pooled.y_pred)
    first_fold = slice(len(first_dataset))
    analysis = ErrorAnalysis(
        y_true_by_time=compute_means_by_time(dataset.times, scorer.y_true, _TIME_BIN_COUNT) if periods else [],
        y_pred_by_time=compute_means_by_time(dataset.times, scorer.y_pred, _TIME_BIN_COUNT) if periods else [],
        segment_column=segment_column,
        absolute_error_p90=float(np.quantile(scorer.errors, 0.9)),
        examples=_explain_examples(model, first_dataset, row_losses[first_fold], scorer.y_pred[first_fold]),
        overall_metrics=scorer.compute_metrics("All rows", slice(None)),
        period_metrics=[scorer.compute_metrics(name, row_mask) for name, row_mask in periods],
        segment_metrics=[scorer.compute_metrics(name, row_mask) for name, row_mask in segment_masks.items()],
        worst_slices=find_worst_slices(model, frame, slice_columns, scorer),
    )
    if isinstance(model.target, ClassificationTarget):
        return msgspec.structs.replace(
            analysis,
            confusion_matrix=_compute_confusion_matrix(model, pooled, scorer.sample_weight),
            roc_curve=_compute_roc_curve(scorer),
            calibration_curve=_compute_calibration_curve(scorer),
            counts_by_threshold=compute_counts_by_threshold(
                scorer.y_true, scorer.y_pred, model.plan.threshold, scorer.sample_weight
            ),
        )
    return msgspec.structs.replace(analysis, scatter_points=_sample_scatter_points(scorer))


def _build_scorer(model: FittedModel, pooled: CrossValidationResult) -> SliceScorer:
    is_classification = bool(model.target.class_count)
    y_true = model.target.to_numeric(pooled.y_true)
    y_pred = model.target.select_output(pooled.y_pred, model.target.positive_index)
    if is_classification:
        errors = (predict_class_indices(model, pooled.y_pred) != pooled.y_true).astype(float)
    else:
        errors = np.abs(y_pred - y_true)
    return SliceScorer(y_true, y_pred, errors, pooled.scoring.get_normalized_weights(len(y_true)), is_classification)


def compute_means_by_time(timestamps: np.ndarray, values: np.ndarray, bin_count: int) -> XYPoints:
    """Average `values` in periods of equal length. A period with few rows is merged with the previous one.

    Args:
        timestamps: Epoch seconds of shape (row_count,). The first must be the earliest.
        values: Floats of shape (row_count,).
        bin_count: The number of periods before merging.

    Returns:
        For each period in time order, its mean time in days since the epoch, and its mean value.
    """
    relative_times = (timestamps - timestamps[0]) / (np.ptp(timestamps) or 1.0)
    bin_indices = (relative_times * (bin_count - 1e-9)).astype(int)
    has_enough_rows = np.bincount(bin_indices) >= min(_MIN_TIME_BIN_ROW_COUNT, len(timestamps) // bin_count)
    _, merged_indices = np.unique(np.cumsum(has_enough_rows)[bin_indices], return_inverse=True)
    mean_days = compute_group_means(merged_indices, timestamps / SECONDS_PER_DAY)
    mean_values = compute_group_means(merged_indices, values)
    return list(zip(mean_days.tolist(), mean_values.tolist(), strict=True))


def _sample_scatter_points(scorer: SliceScorer) -> XYPoints:
    # The sample is random, since a fixed stride could select the same few series from every period.
    row_indices = np.random.default_rng(0).permutation(len(scorer.y_true))[:_MAX_SCATTER_POINT_COUNT]
    return list(zip(scorer.y_true[row_indices].tolist(), scorer.y_pred[row_indices].tolist(), strict=True))


def _compute_confusion_matrix(
    model: FittedModel, pooled: CrossValidationResult, sample_weight: np.ndarray
) -> list[list[int]]:
    class_count = model.target.class_count
    is_seen_class = pooled.y_true >= 0
    flat_indices = pooled.y_true * class_count + predict_class_indices(model, pooled.y_pred)
    counts = np.bincount(flat_indices[is_seen_class], sample_weight[is_seen_class], class_count**2)
    matrix: list[list[int]] = counts.round().astype(int).reshape(class_count, class_count).tolist()
    return matrix


def _compute_roc_curve(scorer: SliceScorer) -> XYPoints:
    order = np.argsort(-scorer.y_pred, kind="stable")

    def compute_cumulative_rates(is_in_class: np.ndarray) -> np.ndarray:
        weights = (scorer.sample_weight * is_in_class)[order]
        return np.append(0, weights.cumsum() / (weights.sum() or 1))

    false_positive_rates = compute_cumulative_rates(1 - scorer.y_true)
    true_positive_rates = compute_cumulative_rates(scorer.y_true)
    indices = np.linspace(0, len(order), _ROC_POINT_COUNT).astype(int)
    return [(float(false_positive_rates[index]), float(true_positive_rates[index])) for index in indices]


def _compute_calibration_curve(scorer: SliceScorer) -> XYPoints:
    descending_order = np.argsort(-scorer.y_pred, kind="stable")
    split_offsets = np.arange(1, _CALIBRATION_BIN_COUNT) * len(descending_order) // _CALIBRATION_BIN_COUNT
    points = []
    for row_indices in reversed(np.split(descending_order, split_offsets)):
        if len(row_indices):
            metrics = scorer.compute_metrics("", row_indices)
            points.append((metrics.y_pred_mean, metrics.y_true_mean))
    return points


def compute_counts_by_threshold(
    y_true: np.ndarray, probabilities: np.ndarray, model_threshold: float | None, sample_weight: np.ndarray
) -> list[ConfusionCounts]:
    """Return confusion counts at rounded thresholds, from both the quantiles and the range of `probabilities`.

    Args:
        y_true: 1 for the positive class and 0 for the others, of shape (row_count,).
        probabilities: The predicted probabilities of the positive class.
        model_threshold: The threshold that the model uses, which is included. None for 0.5.
        sample_weight: The rows' weights.
    """
    quantiles = np.quantile(probabilities, np.linspace(0, 1, _THRESHOLD_GRID_SIZE))
    grid = np.append(quantiles, np.linspace(0, probabilities.max(), _THRESHOLD_GRID_SIZE))
    rounded_grid = {float(f"{value:.2g}") for value in grid.round(4)}
    thresholds = sorted({*rounded_grid, 0.5 if model_threshold is None else model_threshold})
    order = np.argsort(probabilities)
    cumulative_positives = np.append(0, (sample_weight * y_true)[order].cumsum())
    cumulative_negatives = np.append(0, (sample_weight * (1 - y_true))[order].cumsum())
    return [
        ConfusionCounts(
            threshold,
            true_positives=round(cumulative_positives[-1] - cumulative_positives[offset]),
            false_positives=round(cumulative_negatives[-1] - cumulative_negatives[offset]),
            false_negatives=round(cumulative_positives[offset]),
        )
        for threshold, offset in zip(thresholds, np.searchsorted(probabilities[order], thresholds), strict=True)
    ]


def _explain_examples(
    model: FittedModel, dataset: Dataset, row_losses: np.ndarray, y_pred: np.ndarray
) -> list[ExplainedExample]:
    """Explain the row that is nearest the median in both loss and prediction, and the row with the largest loss."""
    if not isinstance(model.target, RegressionTarget | ClassificationTarget):
        return []  # Other tasks have no explanations, and the rest of the analysis does not need them.
    rank_distances = sum(np.abs(compute_average_ranks(values) - len(values) / 2) for values in (row_losses, y_pred))
    captions = {int(np.argmin(rank_distances)): "A typical row", int(row_losses.argmax()): "The largest error"}
    frame = dataset.frame[list(captions)]
    explanations = explain_frame(model, frame)
    examples = []
    for caption, label, explanation in zip(captions.values(), frame[model.target.name], explanations, strict=True):
        if isinstance(model.target, RegressionTarget):
            label_text = format_rounded(float(label), float(label))
        else:
            label_text = format_value(str(label))
        examples.append(ExplainedExample(f"{caption}: the actual value was {label_text}", explanation))
    return examples
