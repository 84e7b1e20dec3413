"""Recalibration of a fitted ensemble on the rows that it has received since its fit.

The trees stay fixed. Four small sets of parameters move part of the way toward their optimum on recent rows: the member
weights (greedy ensemble selection), the temperature scaling of a classifier, and the bias correction and conformal
prediction intervals of a regressor. A raw prediction is the ensemble's output before the inverse target transform.
"""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.custom import is_custom_metric, is_unregistered_metric
from latewood.core.metrics.scores import MIN_PROBABILITY, compute_mean_loss
from latewood.ensemble.calibration import TemperatureCalibration, estimate_class_priors, fit_calibration
from latewood.ensemble.selection import count_greedy_selections
from latewood.model.state import FittedModel
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget
from latewood.training.incremental.bias_correction import (
    apply_bias_correction,
    compute_row_losses,
    estimate_bias_correction,
    get_target_quantile,
)
from latewood.training.incremental.recalibration_set import RecalibrationSet

_SELECTION_COUNT = 12  # Iterations of greedy ensemble selection.
_MIN_CUSTOM_METRIC_ROW_COUNT = 20  # A user's function may be undefined on fewer rows, as a correlation is on one.
# A step is the fraction of the way that parameters move. With n rows it is shrunk by n / (n + prior row count).
_MAX_WEIGHT_STEP = 0.5
_WEIGHT_PRIOR_ROWS = 200
_MAX_CALIBRATION_STEP = 0.7
_CALIBRATION_PRIOR_ROWS = 100
_SCORE_PRIOR_ROWS = 30
_BIAS_CHECKPOINT_COUNT = 8  # Time blocks after which the bias is estimated again, for out-of-sample conformity scores.
_OUTLIER_FRACTION = 0.03  # Of a series' errors, the largest ones that do not count toward its typical maximum.
_OUTLIER_RATIO = 3  # An outlying error is over this multiple of the median series' typical maximum.


def recalibrate_model(model: FittedModel, recent_rows: RecalibrationSet, thread_count: int) -> FittedModel:
    """Return `model` with its member weights, and its calibration or bias and intervals, adapted to `recent_rows`.

    Args:
        model: A model whose aggregate features are up to date, and whose weights and calibration are those of its fit.
        recent_rows: At least one row that no tree was trained on, in time order.
        thread_count: Threads for predictions.
    """
    transform = model.output_transform
    member_predictions = [
        transform.apply_inverse_link(member.predict_scores(recent_rows.inputs, thread_count), member.link)
        for member in model.members
    ]
    if model.intervals:
        raw_predictions = transform.combine_predictions([member.weight for member in model.members], member_predictions)
        inlier_indices = np.flatnonzero(~_find_outlying_errors(model, raw_predictions, recent_rows, thread_count))
        recent_rows = recent_rows.select_rows(inlier_indices)
        member_predictions = [predictions[inlier_indices] for predictions in member_predictions]

    weights = _update_member_weights(model, member_predictions, recent_rows)
    members = tuple(
        msgspec.structs.replace(member, weight=weight) for member, weight in zip(model.members, weights, strict=True)
    )
    model = msgspec.structs.replace(model, members=members)
    raw_predictions = transform.combine_predictions(weights, member_predictions)

    if isinstance(model.target, ClassificationTarget):
        calibration = _update_calibration(model, raw_predictions, recent_rows)
        transform = msgspec.structs.replace(transform, calibration=calibration)
        return msgspec.structs.replace(model, output_transform=transform)
    if not isinstance(model.target, RegressionTarget):
        return model
    model = _update_intervals(model, raw_predictions, recent_rows, thread_count)
    return apply_bias_correction(
        model, estimate_bias_correction(model, raw_predictions, recent_rows, len(raw_predictions))
    )


def _find_outlying_errors(
    model: FittedModel, raw_predictions: np.ndarray, recent_rows: RecalibrationSet, thread_count: int
) -> np.ndarray:
    """Flag errors that are beyond all of the fit's, and far beyond nearly all of the median series' errors.

    A shift in a few series is flagged, however long it lasts. A common shift is not.
    """
    assert model.intervals
    inputs = recent_rows.inputs
    error_scales = model.intervals.predict_error_scales(
        inputs.feature_matrix, raw_predictions, inputs.timestamps - inputs.as_of, thread_count
    )
    scores = np.abs((recent_rows.y_true - raw_predictions) / error_scales)
    typical_max = np.median(
        [_compute_trimmed_max(scores[row_indices]) for row_indices in recent_rows.group_by_series()]
    )
    return scores > max(np.abs(model.intervals.conformity_scores).max(), _OUTLIER_RATIO * typical_max)


def _compute_trimmed_max(scores: np.ndarray) -> float:
    """Return the largest of `scores` after dropping the top `_OUTLIER_FRACTION`, rounded up. One always remains."""
    return float(np.sort(scores)[max(len(scores) - 1 - math.ceil(_OUTLIER_FRACTION * len(scores)), 0)])


def _update_member_weights(
    model: FittedModel, member_predictions: list[np.ndarray], recent_rows: RecalibrationSet
) -> list[float]:
    """Move the members' weights part of the way to those that greedy ensemble selection finds on `recent_rows`."""
    build_loss = _build_custom_loss if _can_use_custom_metric(model, recent_rows) else _build_default_loss
    selection_counts = count_greedy_selections(
        build_loss(model, member_predictions, recent_rows), len(model.members), _SELECTION_COUNT
    )
    step = _MAX_WEIGHT_STEP * _compute_shrinkage(recent_rows, _WEIGHT_PRIOR_ROWS)
    fitted_weights = np.array([member.weight for member in model.members])
    return ((1 - step) * fitted_weights + step * selection_counts / _SELECTION_COUNT).tolist()


def _can_use_custom_metric(model: FittedModel, recent_rows: RecalibrationSet) -> bool:
    """Return whether the metric is a function that this process has, and there are enough rows, of every class."""
    if not is_custom_metric(model.plan.metric) or is_unregistered_metric(model.plan.metric):
        return False
    has_every_class = len(np.unique(recent_rows.y_true)) >= model.target.class_count
    return has_every_class and len(recent_rows.y_true) >= _MIN_CUSTOM_METRIC_ROW_COUNT


def _build_custom_loss(
    model: FittedModel, member_predictions: list[np.ndarray], recent_rows: RecalibrationSet
) -> Callable[[list[int]], float]:
    """Return the user's metric, in the target's units, as a function of the selected members' indices."""
    transform = model.output_transform
    y_true = recent_rows.y_true.astype(int) if isinstance(model.target, ClassificationTarget) else recent_rows.y_true
    y_true = transform.inverse_transform_target(y_true)
    # Only the metric of a model with a weight column is required to take `sample_weight`.
    sample_weight = recent_rows.sample_weight if model.target.weight_column else None
    scoring = model.target.get_scoring_params(sample_weight)

    def compute_loss(member_indices: list[int]) -> float:
        weights = np.bincount(member_indices, minlength=len(member_predictions)) / len(member_indices)
        y_pred = transform.inverse_transform_target(transform.combine_predictions(weights.tolist(), member_predictions))
        return compute_mean_loss(str(model.plan.metric), y_true, y_pred, scoring)

    return compute_loss


def _build_default_loss(
    model: FittedModel, member_predictions: list[np.ndarray], recent_rows: RecalibrationSet
) -> Callable[[list[int]], float]:
    """Return the log, pinball or squared loss on the model's scale, as a function of the selected members' indices."""
    if isinstance(model.target, ClassificationTarget):  # Only the probability of the true class counts.
        true_class_indices = np.arange(len(recent_rows.y_true)), recent_rows.y_true.astype(int)
        member_predictions = [probabilities[true_class_indices] for probabilities in member_predictions]

    def compute_loss(member_indices: list[int]) -> float:
        y_pred = sum(member_predictions[index] for index in member_indices) / len(member_indices)
        if isinstance(model.target, ClassificationTarget):
            row_losses = -np.log(np.maximum(y_pred, MIN_PROBABILITY))
        else:
            row_losses = compute_row_losses(recent_rows.y_true - y_pred, get_target_quantile(model))
        return float((row_losses * recent_rows.sample_weight).sum())

    return compute_loss


def _compute_shrinkage(recent_rows: RecalibrationSet, prior_rows: float) -> float:
    """Return a step from 0 to 1: the fraction of decayed weight that lies after the fit, shrunk if rows are few."""
    return (1 - 0.5**recent_rows.elapsed_half_lives) * len(recent_rows.y_true) / (len(recent_rows.y_true) + prior_rows)


def _update_calibration(
    model: FittedModel, probabilities: np.ndarray, recent_rows: RecalibrationSet
) -> TemperatureCalibration:
    """Fit temperature scaling with class biases to `recent_rows`, shrink it, and compose it with the model's."""
    labels = recent_rows.y_true.astype(int)
    class_count = model.target.class_count
    class_priors = np.array(estimate_class_priors(labels, class_count))
    adjustment = fit_calibration(
        probabilities, labels, class_priors, uses_class_biases=True, sample_weight=recent_rows.sample_weight
    )
    step = _MAX_CALIBRATION_STEP * _compute_shrinkage(recent_rows, _CALIBRATION_PRIOR_ROWS)
    inverse_temperature = 1 + step * (adjustment.inverse_temperature - 1)
    fitted = model.output_transform.calibration or TemperatureCalibration(1.0, (0.0,) * class_count)
    class_biases = inverse_temperature * np.array(fitted.class_biases) + step * np.array(adjustment.class_biases)
    return TemperatureCalibration(inverse_temperature * fitted.inverse_temperature, tuple(class_biases.tolist()))


def _update_intervals(
    model: FittedModel, raw_predictions: np.ndarray, recent_rows: RecalibrationSet, thread_count: int
) -> FittedModel:
    """Mix the normalized errors of `recent_rows` into the conformity scores of the prediction intervals.

    Each row is corrected by the bias estimated from rows before its as-of time, so its error is out of sample.
    """
    assert model.intervals
    inputs = recent_rows.inputs
    corrected = raw_predictions.copy()
    block_ends = np.flatnonzero(np.diff(assign_time_blocks(inputs.timestamps, _BIAS_CHECKPOINT_COUNT))) + 1
    for row_count in block_ends.tolist():
        correction = estimate_bias_correction(model, raw_predictions, recent_rows, row_count)
        is_later = inputs.as_of > inputs.timestamps[row_count - 1]
        corrected[is_later] = correction.factor * raw_predictions[is_later] + correction.shift
    lead_seconds = inputs.timestamps - inputs.as_of
    error_scales = model.intervals.predict_error_scales(inputs.feature_matrix, corrected, lead_seconds, thread_count)
    scores = (recent_rows.y_true - corrected) / error_scales
    step = _compute_shrinkage(recent_rows, _SCORE_PRIOR_ROWS)
    intervals = model.intervals.update_scores(scores, np.sqrt(recent_rows.sample_weight), step)
    return msgspec.structs.replace(model, intervals=intervals)
