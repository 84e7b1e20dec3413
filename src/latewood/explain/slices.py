"""Scores subsets of the evaluated rows, and searches for those on which a model does worst (slice finding).

A slice is a named subset of rows: a period of time, the rows with one value of a column, or one quintile of a numeric
column. A segment is a slice by one value of a low-cardinality column.
"""

from dataclasses import dataclass

import msgspec
import numpy as np
import polars as pl

from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.scores import compute_top_decile_precision
from latewood.data.dataset import Dataset
from latewood.explain.results import MISSING_LABEL
from latewood.model.state import FittedModel

_MAX_CATEGORY_COUNT = 30  # The distinct values of a segment column, and those that are searched in any column.
_MIN_CATEGORY_ROW_COUNT = 10
_MAX_PERIOD_COUNT = 6
_MIN_SLICE_ROW_COUNT = 30
_MAX_SLICE_FRACTION = 0.75  # A larger slice is too much like all the rows.
_SEARCHED_COLUMN_COUNT = 8
_MAX_WORST_SLICE_COUNT = 5
# A slice is reported if its bias, or its excess over a multiple of the expected error, is this many standard errors.
_MIN_BIAS_Z_SCORE = 2.5
_MIN_ERROR_Z_SCORE = 2
_MIN_ERROR_RATIO = 1.15


class SliceMetrics(msgspec.Struct, frozen=True):
    """The weighted performance of a model on one slice.

    Attributes:
        name: The slice's display name.
        row_count: Number of rows in it.
        y_true_mean: The mean target, or the fraction of rows in the positive class.
        y_pred_mean: The mean prediction, or the mean probability of the positive class.
        mean_error: The mean absolute error, or the misclassification rate.
        top_decile_lift: For a classifier, the precision of the 10% most probable rows, divided by `y_true_mean`.
    """

    name: str
    row_count: int = msgspec.field(name="rows")
    y_true_mean: float = msgspec.field(name="actual")
    y_pred_mean: float = msgspec.field(name="predicted")
    mean_error: float = msgspec.field(name="miss")
    top_decile_lift: float | None = msgspec.field(default=None, name="lift")


@dataclass(frozen=True)
class SliceScorer:
    """Scores slices of a set of predictions. Each array has shape (row_count,).

    Attributes:
        y_true: Target values, or 1 for the positive class and 0 for the others.
        y_pred: Predicted values, or probabilities of the positive class.
        errors: Absolute errors, or 1 for a misclassified row and 0 for the others.
        sample_weight: The rows' weights.
        is_classification: Whether the target has classes.
    """

    y_true: np.ndarray
    y_pred: np.ndarray
    errors: np.ndarray
    sample_weight: np.ndarray
    is_classification: bool

    def compute_metrics(self, name: str, selection: np.ndarray | slice) -> SliceMetrics:
        """Return the metrics, under `name`, of the rows in `selection`: a mask, indices or a slice."""
        y_true = self.y_true[selection]
        y_pred = self.y_pred[selection]
        weights = self.sample_weight[selection]
        y_true_mean = float(np.average(y_true, weights=weights))
        y_pred_mean = float(np.average(y_pred, weights=weights))
        mean_error = float(np.average(self.errors[selection], weights=weights))
        lift = None
        if self.is_classification and y_true_mean:
            lift = compute_top_decile_precision(y_true, y_pred, weights) / y_true_mean
        return SliceMetrics(name, len(y_true), y_true_mean, y_pred_mean, mean_error, lift)

    def compute_severity(self, row_mask: np.ndarray) -> float:
        """Return a lower confidence bound on a slice's excess error, or for a classifier on its absolute bias.

        A positive result means that the slice is significantly bad. Sample weights are ignored.

        Args:
            row_mask: Booleans of shape (row_count,), true for the rows in the slice.
        """
        y_pred = self.y_pred[row_mask]
        if self.is_classification:
            residuals = y_pred - self.y_true[row_mask]
            bernoulli_std = np.sqrt(np.mean(y_pred * (1 - y_pred)))
            std = max(residuals.std(), bernoulli_std)
            return float(abs(residuals.mean()) - _MIN_BIAS_Z_SCORE * std / np.sqrt(len(residuals)))
        errors = self.errors[row_mask]
        expected_error = self.errors.mean()
        if is_mostly_nonnegative(self.y_true) and self.y_pred.mean() > 0:  # Larger amounts have larger errors.
            expected_error *= max(1.0, y_pred.mean() / self.y_pred.mean())
        margin = _MIN_ERROR_Z_SCORE * errors.std() / np.sqrt(len(errors))
        return float(errors.mean() - _MIN_ERROR_RATIO * expected_error - margin)


def is_mostly_nonnegative(values: np.ndarray) -> bool:
    """Return whether at most 1% of `values` are negative, as for sales with a few returns."""
    return bool((values < 0).sum() <= 0.01 * len(values))


def list_period_masks(dataset: Dataset, effective_row_count: int) -> list[tuple[str, np.ndarray]]:
    """Return the name and row mask of each of a few consecutive periods, or none if `dataset` spans no time.

    Args:
        dataset: Rows in time order.
        effective_row_count: Limits the number of periods. For a classifier, the rows in the positive class.
    """
    period_count = max(2, min(_MAX_PERIOD_COUNT, effective_row_count // _MIN_SLICE_ROW_COUNT))
    period_indices = assign_time_blocks(dataset.times, period_count)
    if not dataset.is_temporal or not period_indices[-1]:
        return []
    periods = []
    for period_index in range(period_indices[-1] + 1):
        row_mask = period_indices == period_index
        endpoints = dict.fromkeys(map(dataset.format_time, dataset.times[row_mask][[0, -1]]))
        periods.append((" to ".join(endpoints), row_mask))
    return periods


def build_segment_masks(
    frame: pl.DataFrame, ranked_columns: list[str], max_segments: int = _MAX_CATEGORY_COUNT
) -> tuple[str | None, dict[str, np.ndarray]]:
    """Partition the rows by the most important low-cardinality column, preferring a text column.

    Args:
        frame: The rows.
        ranked_columns: Column names, in descending order of importance.
        max_segments: The number of most frequent values that have a segment. Other and rare values form one more.

    Returns:
        The column's name, or None if none qualifies, and the row mask of each segment by name.
    """
    candidates = [
        name for name in ranked_columns if name in frame.columns and 2 <= frame[name].n_unique() <= _MAX_CATEGORY_COUNT
    ]
    column = min(candidates, key=lambda name: frame[name].dtype != pl.String, default=None)
    if column is None:
        return None, {}
    masks = _build_category_masks(frame[column], max_segments)
    is_other = ~np.any([np.zeros(frame.height, bool), *masks.values()], axis=0)
    if masks and is_other.any():
        other_count = frame[column].filter(is_other).n_unique()
        masks[f"({other_count} others)" if other_count > 1 else "(1 other)"] = is_other
    return column, masks


def _build_category_masks(column: pl.Series, max_count: int) -> dict[str, np.ndarray]:
    """Return a row mask for each of the `max_count` most frequent values of `column`, except rare ones."""
    labels = column.cast(pl.String).str.strip_chars().fill_null(MISSING_LABEL).alias("label")
    if column.dtype.is_float():
        labels = labels.str.strip_suffix(".0")
    counts = labels.value_counts().filter(pl.col("count") >= _MIN_CATEGORY_ROW_COUNT)
    counts = counts.sort("count", "label", descending=[True, False])
    return {label: (labels == label).to_numpy() for label in counts["label"][:max_count]}


def _build_quintile_masks(column: pl.Series) -> dict[str, np.ndarray]:
    """Return a row mask for the missing values of a numeric `column`, and for each quintile of the others."""
    values = column.cast(pl.Float64, strict=False).to_numpy()
    is_valid = ~np.isnan(values)
    masks = {MISSING_LABEL: ~is_valid}
    if not is_valid.any():
        return masks
    bin_indices = np.searchsorted(np.quantile(values[is_valid], [0.2, 0.4, 0.6, 0.8]), values)
    for bin_index in np.unique(bin_indices[is_valid]):
        row_mask = is_valid & (bin_indices == bin_index)
        endpoints = dict.fromkeys(f"{value:.7g}" for value in (values[row_mask].min(), values[row_mask].max()))
        masks[" to ".join(endpoints)] = row_mask
    return masks


def find_worst_slices(
    model: FittedModel, frame: pl.DataFrame, ranked_columns: list[str], scorer: SliceScorer
) -> list[SliceMetrics]:
    """Return the slices on which the model is significantly bad, worst first, with at most one for each column.

    Args:
        model: Determines which columns are numeric, and so are sliced by quintile rather than by value.
        frame: The evaluated rows.
        ranked_columns: Columns of `frame` in descending order of importance. Only the first few are searched.
        scorer: Has the targets and predictions of `frame`, row for row.
    """
    # Keyed by row mask, since two columns, such as a store's id and its size, can select the same rows.
    slices_by_mask: dict[bytes, tuple[float, SliceMetrics]] = {}
    for name in ranked_columns[:_SEARCHED_COLUMN_COUNT]:
        encoder = model.pipeline.preprocessor.get_column_encoder(name)
        if encoder and encoder.logical_type == "number" and name not in model.profile.numeric_categories:
            masks = _build_quintile_masks(frame[name])
        else:
            masks = _build_category_masks(frame[name], _MAX_CATEGORY_COUNT)
        severities = {
            label: scorer.compute_severity(row_mask)
            for label, row_mask in masks.items()
            if _MIN_SLICE_ROW_COUNT <= row_mask.sum() <= _MAX_SLICE_FRACTION * len(row_mask)
        }
        if not severities:
            continue
        worst_label = max(severities, key=severities.__getitem__)
        if severities[worst_label] > 0:
            metrics = scorer.compute_metrics(f"{name} = {worst_label}", masks[worst_label])
            slices_by_mask.setdefault(masks[worst_label].tobytes(), (severities[worst_label], metrics))
    ranked_slices = sorted(slices_by_mask.values(), key=lambda item: -item[0])
    return [metrics for _, metrics in ranked_slices[:_MAX_WORST_SLICE_COUNT]]
