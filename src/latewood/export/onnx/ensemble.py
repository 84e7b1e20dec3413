"""The outputs of an ONNX graph: the weighted ensemble, its calibration, the predicted class and conformal quantiles.

A *raw prediction* is the weighted sum of the members' predictions: class probabilities, or a number that is on a log
scale if the model has a log target.
"""

import numpy as np

from latewood.core.metrics.scores import MIN_PROBABILITY
from latewood.ensemble.conformal import MATURITY_EXPONENT, ConformalIntervals, format_quantile_name
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.output_transform import OutputTransform
from latewood.export.onnx.base_margin import apply_base_margin
from latewood.export.onnx.graph import GraphRows, GraphTensor, concat_tensors, where
from latewood.export.onnx.predictors import convert_forest, convert_predictor
from latewood.features.series_state import MIN_SCALE
from latewood.model.state import FittedModel
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget


def build_outputs(model: FittedModel, rows: GraphRows) -> dict[str, GraphTensor]:
    """Return the columns of `predict` by name, each of shape (row_count,).

    Args:
        model: The model to convert.
        rows: All features of its pipeline.
    """
    raw_predictions = _compute_raw_predictions(model, rows)
    intervals = model.intervals if model.plan.quantiles else None
    error_scales = _compute_error_scales(model, intervals, rows, raw_predictions) if intervals else None
    # Runtimes skip nodes that no output depends on. Every feature has been built by now, and so has every assertion.
    for zeros in raw_predictions.graph.assertion_outputs:
        raw_predictions = raw_predictions + zeros.sum()
    if isinstance(model.target, ClassificationTarget):
        outputs = _build_class_outputs(model, raw_predictions)
    elif isinstance(model.target, RegressionTarget):
        outputs = {"prediction": _invert_target_transform(model.output_transform, raw_predictions)}
    else:
        raise model.target.make_unsupported_error("ONNX export")
    if intervals and error_scales:
        min_value, max_value = intervals.get_limits(model.output_transform)
        lower_bounds = outputs["prediction"].clip_max(min_value)  # The limits are widened to include the prediction.
        upper_bounds = outputs["prediction"].clip_min(max_value)
        for quantile in sorted(model.plan.quantiles):
            raw_quantiles = raw_predictions + intervals.get_score_quantile(quantile) * error_scales
            values = _invert_target_transform(model.output_transform, raw_quantiles)
            outputs[format_quantile_name(quantile)] = values.clip_min(lower_bounds).clip_max(upper_bounds)
    return {name: values.reshape(-1) for name, values in outputs.items()}


def _compute_raw_predictions(model: FittedModel, rows: GraphRows) -> GraphTensor:
    """Return the weighted sum of the members' predictions, calibrated or clipped at 0 if the model says so."""
    transform = model.output_transform
    first_term, *other_terms = (member.weight * _predict_member(member, transform, rows) for member in model.members)
    weighted_sum = sum(other_terms, first_term)
    if calibration := transform.calibration:
        log_probabilities = weighted_sum.clip_min(MIN_PROBABILITY).apply_op("Log")
        return (calibration.inverse_temperature * log_probabilities + calibration.class_biases).apply_op("Softmax")
    return weighted_sum.clip_min(0) if transform.is_nonnegative else weighted_sum


def _predict_member(member: EnsembleMember, transform: OutputTransform, rows: GraphRows) -> GraphTensor:
    """Return the member's scores after its inverse link function: a number, or a probability for each class."""
    scores = apply_base_margin(member, convert_predictor(member.predictor, rows), rows)
    if not transform.class_priors:
        return scores.apply_op("Exp") if member.link == "log" else scores
    if member.predictor.output_count == 1:  # A binary member scores only the second class.
        scores = concat_tensors([scores * 0 if member.link == "logit" else 1 - scores, scores])
    if member.link == "logit":
        return scores.apply_op("Softmax")
    return (1 - transform.prior_smoothing) * scores + transform.prior_smoothing * np.array(transform.class_priors)


def _invert_target_transform(transform: OutputTransform, raw_predictions: GraphTensor) -> GraphTensor:
    return raw_predictions.apply_op("Exp") - 1 if transform.uses_log_target else raw_predictions


def _build_class_outputs(model: FittedModel, probabilities: GraphTensor) -> dict[str, GraphTensor]:
    """Return the predicted class, which follows the plan's decision threshold if it has one, and each probability."""
    classes = model.target.classes
    priorities = probabilities
    if model.plan.threshold is not None:
        # The positive class ranks above every probability if it reaches the threshold, and below them all otherwise.
        is_positive = probabilities.graph.add_constant(np.arange(len(classes)) == model.target.positive_index)
        priorities = where(is_positive, where(probabilities >= model.plan.threshold, 2.0, -1.0), probabilities)
    outputs = {"prediction": priorities.apply_op("ArgMax", dtype=np.int64, axis=1).gather_from(np.array(classes))}
    return outputs | {f"p_{label}": probabilities.take([index]) for index, label in enumerate(classes)}


def _compute_error_scales(
    model: FittedModel, intervals: ConformalIntervals, rows: GraphRows, raw_predictions: GraphTensor
) -> GraphTensor:
    """Return each row's expected error size, by which the conformal score quantiles are multiplied."""

    def get_scale_model_feature(feature_index: int) -> GraphTensor:
        """The scale model reads the pipeline's features, and then the raw prediction."""
        return raw_predictions if feature_index == len(model.pipeline.features) else rows.get_feature(feature_index)

    scale_model_rows = rows._replace(get_feature=get_scale_model_feature)
    error_scales = convert_forest(intervals.scale_model, scale_model_rows) + intervals.scale_offset
    if series := intervals.series_error_scale:
        series_scales = rows.get_feature(series.scale_feature_index)
        series_scales = where(series_scales <= MIN_SCALE, series.dormant_scale, series_scales)
        error_scales = error_scales * (series_scales / series.mean_scale).fill_nan(1) ** series.exponent
        immaturity = 1 - rows.get_feature(series.maturity_feature_index)
        error_scales = error_scales * (1 + immaturity**MATURITY_EXPONENT)
    lead_seconds = (rows.timestamps - model.profile.last_timestamp).clip_min(0)
    return error_scales * (1 + intervals.lead_time_slope * lead_seconds.apply_op("Sqrt"))
