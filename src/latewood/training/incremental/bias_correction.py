"""Correction of a regression ensemble's recent bias, by an additive shift or a multiplicative factor.

Both are fitted to the residuals of recent rows, and the one with the lower loss is used. It is shrunk toward no
correction by its signal-to-noise ratio. All series of a panel share it, so it is also limited to the bias that enough
of them show. Raw predictions are the ensemble's outputs before the inverse target transform.
"""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.metrics.bootstrap import compute_block_standard_error
from latewood.core.metrics.scores import compute_pinball_losses
from latewood.model.state import FittedModel
from latewood.targets.objectives import has_quantile_metric
from latewood.targets.regression import RegressionTarget
from latewood.training.incremental.recalibration_set import RecalibrationSet

_BIAS_PRIOR_ROWS = 3  # With n rows, a correction is shrunk by n / (n + this).
_MIN_AGREEING_FRACTION = 0.25  # Of the series, which must show a bias for it to be corrected in all of them.
_FULL_CORRECTION_PERIOD_COUNT = 4  # Distinct times that series need for their bias to be corrected in full.
_LOW_DEMAND_FRACTION = 0.5  # Of the target's mean. The bias counts less where the mean prediction is lower.
_MIN_FACTOR = 0.01  # Keeps the member weights positive.


class BiasCorrection(NamedTuple):
    """Maps a raw prediction to `factor * prediction + shift`."""

    factor: float = 1.0
    shift: float = 0.0


def estimate_bias_correction(
    model: FittedModel, raw_predictions: np.ndarray, recent_rows: RecalibrationSet, row_count: int
) -> BiasCorrection:
    """Estimate a shift or a factor. A model with no forecast horizon gets neither.

    Args:
        model: A regression model.
        raw_predictions: Its raw prediction for each of `recent_rows`.
        recent_rows: The rows since the fit, in time order.
        row_count: Only this many of the first rows are used.
    """
    if row_count < 2 or not model.plan.horizon_days:
        return BiasCorrection()
    elapsed_half_lives = recent_rows.elapsed_half_lives * row_count / len(raw_predictions)
    recent_rows = replace(recent_rows.select_rows(slice(row_count)), elapsed_half_lives=elapsed_half_lives)
    raw_predictions = raw_predictions[:row_count]
    errors = recent_rows.y_true - raw_predictions
    quantile = get_target_quantile(model)
    weights = recent_rows.sample_weight / recent_rows.sample_weight.mean()
    series_groups = recent_rows.group_by_series()
    step = row_count / (row_count + _BIAS_PRIOR_ROWS) * _compute_period_shrinkage(model, raw_predictions, recent_rows)

    def fit_basis(basis: np.ndarray) -> tuple[float, float]:
        """Regress `errors` on `basis`. Return the remaining loss, and the coefficient after shrinkage."""
        coefficient = _fit_coefficient(errors, basis, weights, quantile)
        if len(series_groups) > 1:
            series_coefficients = [
                _fit_coefficient(errors[indices], basis[indices], weights[indices], quantile)
                for indices in series_groups
            ]
            coefficient = _clip_to_consensus(coefficient, series_coefficients)
        loss = weights @ compute_row_losses(errors - coefficient * basis, quantile)
        negative_gradients = weights * basis * (quantile - (errors < 0) if quantile else errors)
        signal = negative_gradients.mean() ** 2
        noise = compute_block_standard_error(negative_gradients, recent_rows.inputs.timestamps) ** 2
        return float(loss), float(coefficient * signal / (signal + noise or 1.0) * step)

    candidates = []
    if any(member.link == "identity" for member in model.members):
        loss, shift = fit_basis(np.ones(row_count))
        candidates.append((loss, BiasCorrection(shift=shift)))
    median_prediction = np.median(raw_predictions)
    has_lower_limit = model.intervals is not None and model.intervals.lower_limit is not None
    if not model.output_transform.uses_log_target and median_prediction > 0 and has_lower_limit:
        loss, relative_change = fit_basis(np.maximum(raw_predictions, 1e-6 * median_prediction))
        candidates.append((loss, BiasCorrection(factor=max(1 + relative_change, _MIN_FACTOR))))
    return min(candidates)[1] if candidates else BiasCorrection()


def apply_bias_correction(model: FittedModel, correction: BiasCorrection) -> FittedModel:
    """Return `model` with `correction` built in.

    The factor scales the member weights, and the shift is added to the intercepts of the members with an identity link.
    """
    identity_weight = sum(member.weight for member in model.members if member.link == "identity")
    members = []
    for member in model.members:
        shift = correction.shift / identity_weight if member.link == "identity" else 0.0
        base_margin = msgspec.structs.replace(member.base_margin, intercept=member.base_margin.intercept + shift)
        weight = member.weight * correction.factor
        members.append(msgspec.structs.replace(member, weight=weight, base_margin=base_margin))
    return msgspec.structs.replace(model, members=tuple(members))


def _compute_period_shrinkage(model: FittedModel, raw_predictions: np.ndarray, recent_rows: RecalibrationSet) -> float:
    """Return how far the bias in the periods of `recent_rows` generalizes to later periods, from 0 to 1.

    All series share a holiday or a partly loaded period, so many rows do not make up for few periods. Nor does the
    bias in periods with a prediction of almost 0, such as a yearly closure, hold for ordinary ones.
    """
    if recent_rows.series_hashes is None:
        return 1.0
    period_count = len(np.unique(recent_rows.inputs.timestamps))
    shrinkage = min(recent_rows.elapsed_half_lives, period_count / _FULL_CORRECTION_PERIOD_COUNT, 1.0)
    low_demand = _LOW_DEMAND_FRACTION * model.profile.target_means[0]
    if model.output_transform.is_nonnegative and low_demand > 0:
        y_pred = model.output_transform.inverse_transform_target(raw_predictions)
        mean_prediction = np.average(y_pred, weights=recent_rows.sample_weight)
        shrinkage *= min(mean_prediction / low_demand, 1.0) ** 2
    return float(shrinkage)


def _fit_coefficient(errors: np.ndarray, basis: np.ndarray, weights: np.ndarray, quantile: float | None) -> float:
    """Return the multiple of `basis` that fits `errors` best: by least squares, or by the loss of `quantile`."""
    if quantile:
        return float(np.quantile(errors / basis, quantile, weights=weights * basis, method="inverted_cdf"))
    return float((weights * basis) @ errors / (weights @ basis**2))


def _clip_to_consensus(coefficient: float, series_coefficients: list[float]) -> float:
    """Clip the pooled `coefficient` toward 0, to a value that enough of `series_coefficients` reach.

    One large series would otherwise dominate it.
    """
    rank = max(int(_MIN_AGREEING_FRACTION * len(series_coefficients)), 1)
    sorted_coefficients = sorted(series_coefficients)
    return min(max(coefficient, min(sorted_coefficients[rank], 0.0)), max(sorted_coefficients[-1 - rank], 0.0))


def compute_row_losses(errors: np.ndarray, quantile: float | None) -> np.ndarray:
    """Return the loss of each row, shape (row_count,).

    Args:
        errors: True minus predicted values, shape (row_count,).
        quantile: The level of the pinball loss, between 0 and 1. None selects the squared loss.
    """
    return errors**2 if quantile is None else compute_pinball_losses(errors, quantile)


def get_target_quantile(model: FittedModel) -> float | None:
    """Return the quantile that `model` predicts, or None unless it is a regression model with a quantile metric."""
    if isinstance(model.target, RegressionTarget) and has_quantile_metric(model.plan):
        return model.target.quantile
    return None
