"""Loss functions of gradient boosting: base scores, gradients and hessians.

A *gradient* here is the negative derivative of the loss, so it has the sign of a residual. The per-row arrays of
`LossState` are float32, padded to a multiple of `LANE_COUNT` with rows of weight 0. Regression targets are normalized
in float64 first, so that neither their offset nor their unit costs precision.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.jit import jit_inline
from latewood.trees.intrinsics import Pointer, cast_pointer, disable_unrolling
from latewood.trees.simd import (
    LANE_COUNT,
    Vector,
    bitcast_to_float32,
    broadcast_float32,
    load_vector,
    select_lanes,
    select_max,
    select_min,
    store_vector,
    to_float32,
    to_int32,
)

SQUARED_LOSS, HUBER_LOSS, QUANTILE_LOSS, POISSON_LOSS, TWEEDIE_LOSS, LOGISTIC_LOSS, SOFTMAX_LOSS = range(7)
_LOSS_TYPES = {"squared": SQUARED_LOSS, "huber": HUBER_LOSS, "poisson": POISSON_LOSS, "tweedie": TWEEDIE_LOSS}
# Limits on a leaf's value before shrinkage, because a Newton step overshoots where the hessian is near 0.
_MAX_DELTA_STEPS = {POISSON_LOSS: 3.0, LOGISTIC_LOSS: 10.0, SOFTMAX_LOSS: 10.0}
_POISSON_DAMPING = 2.0  # Multiplies the Poisson hessian, which shortens the steps.
_HUBER_QUANTILE = 0.95  # The Huber threshold is this quantile of the absolute residuals.
_HUBER_SAMPLE_ROWS = 512  # Approximate sample size for estimating that quantile.
_MIN_CLASS_PRIOR = 1e-9  # Keeps the base score finite for a class without rows.


class LossState(NamedTuple):
    """The loss function's parameters, and the targets, raw scores and derivatives of the training rows."""

    loss_type: int
    quantile: float
    target_scale: float  # Converts `raw_predictions` and leaf values back to the unit of the target.
    max_delta_step: float
    row_count: int
    padded_row_count: int
    output_count: int
    targets: np.ndarray
    sample_weight: np.ndarray  # Normalized to a mean of 1.
    raw_predictions: np.ndarray  # Shape (output_count, padded_row_count), flattened.
    gradients: np.ndarray
    hessians: np.ndarray
    scratch: np.ndarray  # Two arrays of `padded_row_count`: softmax maxima and sums, or values and weights.


def initialize_loss(
    loss_name: str, quantile: float, targets: np.ndarray, sample_weight: np.ndarray, class_count: int
) -> tuple[LossState, np.ndarray]:
    """Normalize the targets and compute the constant prediction from which boosting starts.

    Args:
        loss_name: A value of `BoostingParams.loss`.
        quantile: Quantile level. Only the "quantile" loss uses it.
        targets: Numeric targets or class indices, shape (row_count,).
        sample_weight: Positive weights with a mean of 1.
        class_count: Number of classes. Only the "classes" loss uses it.

    Returns:
        The state before the first tree, and the base score of each output.
    """
    quantile = quantile if loss_name == "quantile" else 0.5
    target_scale = 1.0
    initial_scores = np.zeros(1)
    if loss_name == "classes":
        loss_type = SOFTMAX_LOSS if class_count > 2 else LOGISTIC_LOSS
        class_priors = np.bincount(targets.astype(np.int64), sample_weight, max(class_count, 2)) / len(sample_weight)
        log_priors = np.log(np.maximum(class_priors, _MIN_CLASS_PRIOR))
        base_scores = initial_scores = log_priors if loss_type == SOFTMAX_LOSS else log_priors[1:] - log_priors[0]
    elif loss_name in ("poisson", "tweedie"):
        loss_type = _LOSS_TYPES[loss_name]
        mean = float(np.average(targets, weights=sample_weight)) or 1e-9
        base_scores = np.log([mean])
        targets = targets / mean
    else:
        loss_type = _LOSS_TYPES.get(loss_name, QUANTILE_LOSS)
        if loss_type == SQUARED_LOSS:
            center = targets[0] + np.average(targets - targets[0], weights=sample_weight)
        else:
            order = np.argsort(targets)
            cumulative_weights = np.cumsum(sample_weight[order])
            center = targets[order[np.searchsorted(cumulative_weights, quantile * cumulative_weights[-1])]]
        target_scale = float(np.abs(targets - center).mean()) or 1.0
        base_scores = np.array([center])
        targets = (targets - center) / target_scale
    row_count = len(targets)
    padding = -len(targets) % LANE_COUNT
    loss = LossState(
        loss_type=loss_type,
        quantile=float(quantile),
        target_scale=target_scale,
        max_delta_step=_MAX_DELTA_STEPS.get(loss_type, np.inf),
        row_count=row_count,
        padded_row_count=row_count + padding,
        output_count=len(base_scores),
        targets=np.append(targets, np.zeros(padding)).astype(np.float32),
        sample_weight=np.append(sample_weight, np.zeros(padding)).astype(np.float32),
        raw_predictions=np.repeat(initial_scores.astype(np.float32), row_count + padding),
        gradients=np.zeros(row_count + padding, np.float32),
        hessians=np.zeros(row_count + padding, np.float32),
        scratch=np.zeros(2 * (row_count + padding), np.float32),
    )
    return loss, base_scores


@jit_inline
def _approximate_exp(power: Vector) -> Vector:
    """Return `exp(power)` to about six digits, as a power of 2 times a Taylor series. `power` is clipped to ±40."""
    power = select_min(select_max(power, -40.0), 40.0)
    exponent = to_int32(power * 1.442695041 + 127.5)  # Rounded power / ln(2), plus the float32 exponent bias.
    remainder = power - to_float32(exponent - 127) * 0.693147181
    series = (
        (((remainder * (1 / 120) + 1 / 24) * remainder + 1 / 6) * remainder + 0.5) * remainder + 1.0
    ) * remainder + 1.0
    return series * bitcast_to_float32(exponent << 23)


@jit_inline
def compute_softmax_normalizers(loss: LossState) -> None:
    """Write each row's maximum raw score, and its sum of `exp(score - maximum)`, to the halves of `loss.scratch`."""
    for position in range(0, loss.padded_row_count, LANE_COUNT):
        store_vector(loss.scratch, position, broadcast_float32(-np.inf))
        store_vector(loss.scratch, loss.padded_row_count + position, broadcast_float32(0.0))
    max_scores = loss.scratch
    exp_sums = cast_pointer(loss.scratch, loss.padded_row_count, np.float32)
    for output_index in range(loss.output_count):
        scores = cast_pointer(loss.raw_predictions, output_index * loss.padded_row_count, np.float32)
        for position in range(0, loss.padded_row_count, LANE_COUNT):
            disable_unrolling()
            store_vector(
                max_scores, position, select_max(load_vector(max_scores, position), load_vector(scores, position))
            )
    for output_index in range(loss.output_count):
        scores = cast_pointer(loss.raw_predictions, output_index * loss.padded_row_count, np.float32)
        for position in range(0, loss.padded_row_count, LANE_COUNT):
            disable_unrolling()
            store_vector(
                exp_sums,
                position,
                load_vector(exp_sums, position)
                + _approximate_exp(load_vector(scores, position) - load_vector(max_scores, position)),
            )


@jit_inline
def _compute_derivatives(
    loss: LossState, output_index: int, position: int, huber_threshold: float
) -> tuple[Vector, Vector]:
    """Return the unweighted gradients and hessians of one output for the eight rows from `position`."""
    target = load_vector(loss.targets, position)
    score = load_vector(loss.raw_predictions, output_index * loss.padded_row_count + position)
    ones = broadcast_float32(1.0)
    if loss.loss_type <= HUBER_LOSS:  # Squared error is the Huber loss with an infinite threshold.
        return select_min(select_max(target - score, -huber_threshold), huber_threshold), ones
    if loss.loss_type == QUANTILE_LOSS:
        overprediction_gradient = select_lanes(target < score, broadcast_float32(loss.quantile - 1), 0.0)
        return select_lanes(target > score, broadcast_float32(loss.quantile), overprediction_gradient), ones
    if loss.loss_type == POISSON_LOSS:
        mean = _approximate_exp(score)
        return target - mean, mean * _POISSON_DAMPING
    if loss.loss_type == TWEEDIE_LOSS:
        sqrt_mean = _approximate_exp(score * 0.5)  # The variance power is 1.5.
        return target / sqrt_mean - sqrt_mean, (target / sqrt_mean + sqrt_mean) * 0.5
    if loss.loss_type == LOGISTIC_LOSS:
        odds = _approximate_exp(score)
        negative_probability = 1.0 / (odds + 1.0)
        return select_lanes(
            target > 0.5, negative_probability, odds * negative_probability * -1.0
        ), odds * negative_probability * negative_probability
    probability = _approximate_exp(score - load_vector(loss.scratch, position)) / load_vector(
        loss.scratch, loss.padded_row_count + position
    )
    hessian = select_max(probability * (1.0 - probability), 1e-12) * (loss.output_count / (loss.output_count - 1))
    return select_lanes(target == output_index, ones, 0.0) - probability, hessian


@jit_inline
def update_gradients_and_hessians(loss: LossState, output_index: int, sign: float, accumulate: bool) -> None:
    """Compute one output's weighted derivatives into `loss.gradients` and `loss.hessians`.

    Args:
        loss: The loss state, as pointers. For softmax, `compute_softmax_normalizers` must have run.
        output_index: The class index for softmax, else 0.
        sign: Multiplies the gradients.
        accumulate: Whether to add to the existing values instead of overwriting them.
    """
    huber_threshold = _estimate_huber_threshold(loss) if loss.loss_type == HUBER_LOSS else np.inf
    for position in range(0, loss.padded_row_count, LANE_COUNT):
        disable_unrolling()
        gradients, hessians = _compute_derivatives(loss, output_index, position, huber_threshold)
        weights = load_vector(loss.sample_weight, position)
        gradients = gradients * weights * sign
        hessians = hessians * weights
        if accumulate:
            gradients += load_vector(loss.gradients, position)
            hessians += load_vector(loss.hessians, position)
        store_vector(loss.gradients, position, gradients)
        store_vector(loss.hessians, position, hessians)


@jit_inline
def _estimate_huber_threshold(loss: LossState) -> float:
    """Return a high quantile of the absolute residuals of evenly spaced rows.

    Zero residuals are excluded, because a mostly constant target would otherwise give a threshold of 0.
    """
    sample_count = np.int64(0)
    for row in range(0, loss.row_count, loss.row_count // _HUBER_SAMPLE_ROWS | 1):
        loss.scratch[sample_count] = abs(loss.targets[row] - loss.raw_predictions[row])
        loss.scratch[loss.padded_row_count + sample_count] = loss.sample_weight[row]
        sample_count += loss.scratch[sample_count] > 0
    return _select_weighted_quantile(loss, sample_count, _HUBER_QUANTILE) if sample_count else np.inf


@jit_inline
def compute_residual_quantile(loss: LossState, row_indices: Pointer, row_count: int) -> float:
    """Return the weighted `loss.quantile` of a leaf's residuals, which is its optimal value, in normalized units.

    Args:
        loss: The loss state, as pointers. Its `scratch` is overwritten.
        row_indices: The int32 indices of the leaf's in-bag rows.
        row_count: Number of those rows, at least 1.
    """
    for position in range(row_count):
        disable_unrolling()
        loss.scratch[position] = loss.targets[row_indices[position]] - loss.raw_predictions[row_indices[position]]
        loss.scratch[loss.padded_row_count + position] = loss.sample_weight[row_indices[position]]
    return _select_weighted_quantile(loss, row_count, loss.quantile)


@jit_inline
def _select_weighted_quantile(loss: LossState, row_count: int, quantile: float) -> float:
    """Return a weighted quantile of the values and weights in `loss.scratch`, which are overwritten.

    The algorithm is quickselect with a median-of-three pivot and branchless inner loops.
    """
    values = loss.scratch
    weights = cast_pointer(loss.scratch, loss.padded_row_count, np.float32)
    target_weight = 0.0
    for position in range(row_count):
        disable_unrolling()
        target_weight += weights[position] * quantile
    while True:
        first = values[row_count // 4]
        middle = values[row_count // 2]
        last = values[3 * row_count // 4]
        pivot = max(min(first, middle), min(max(first, middle), last))
        weight_below = 0.0
        weight_at_or_below = 0.0
        for position in range(row_count):
            disable_unrolling()
            weight_below += weights[position] * (values[position] < pivot)
            weight_at_or_below += weights[position] * (values[position] <= pivot)
        if weight_below < target_weight <= weight_at_or_below:
            return np.float64(pivot)
        direction = -1.0 if target_weight <= weight_below else 1.0
        remaining_count = 0
        target_weight -= weight_at_or_below if direction > 0 else 0.0
        for position in range(row_count):
            disable_unrolling()
            value = values[position]
            weight = weights[position]
            values[remaining_count] = value
            weights[remaining_count] = weight
            remaining_count += (value - pivot) * direction > 0
        if not remaining_count:
            return np.float64(pivot)
        row_count = remaining_count
