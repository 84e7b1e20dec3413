"""Calibration of class probabilities by temperature scaling (Guo et al., 2017), with an optional bias per class."""

import msgspec
import numpy as np

from latewood.core.metrics.scores import MIN_PROBABILITY

# L2 penalties against the summed log loss, so that a calibration on few rows changes little.
_TEMPERATURE_PENALTY = 50.0
_BIAS_PENALTY = 5.0
_TEMPERATURE_CHANGE_BOUNDS = (-0.9, 1.0)  # Of the inverse temperature, from 1.
_BIAS_BOUNDS = (-4.0, 4.0)  # In log-odds.


class TemperatureCalibration(msgspec.Struct, frozen=True):
    """Maps probabilities `p` to `softmax(inverse_temperature * log(p) + class_biases)`."""

    inverse_temperature: float = msgspec.field(name="sharpness")
    class_biases: tuple[float, ...] = msgspec.field(name="tilts")

    def calibrate_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the calibrated `probabilities`, whose last axis is the classes."""
        log_probabilities = np.log(np.maximum(probabilities, MIN_PROBABILITY))
        return softmax(self.inverse_temperature * log_probabilities + self.class_biases)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities for `logits`, whose last axis is the classes."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def estimate_class_priors(class_indices: np.ndarray, class_count: int) -> tuple[float, ...]:
    """Return each class's frequency, with half a row added to each so that none is 0.

    Args:
        class_indices: The integer class of each row, of shape (row_count,). A negative index is ignored.
        class_count: The number of classes, and so the length of the result, which sums to 1.
    """
    counts = np.bincount(class_indices[class_indices >= 0], minlength=class_count) + 0.5
    return tuple((counts / counts.sum()).tolist())


def fit_calibration(
    probabilities: np.ndarray,
    class_indices: np.ndarray,
    class_priors: np.ndarray,
    uses_class_biases: bool,
    sample_weight: np.ndarray | None = None,
) -> TemperatureCalibration:
    """Fit the calibration that minimizes the penalized log loss of out-of-sample predictions.

    Args:
        probabilities: The predictions, of shape (row_count, class_count).
        class_indices: The true classes, of shape (row_count,).
        class_priors: The recent class frequencies, of shape (class_count,). The temperature moves probabilities toward
            or away from them.
        uses_class_biases: Whether to also fit a shift of each class's log-odds.
        sample_weight: Shape (row_count,), or None for equal weights.
    """
    from scipy.optimize import minimize

    row_count, class_count = probabilities.shape
    log_probabilities = np.log(np.maximum(probabilities, MIN_PROBABILITY))
    log_priors = np.log(class_priors)
    log_ratios = log_probabilities - log_priors
    one_hot_labels = np.eye(class_count)[class_indices]
    row_weights = np.ones(row_count) if sample_weight is None else sample_weight / sample_weight.mean()
    penalties = np.append(_TEMPERATURE_PENALTY, np.full(class_count, _BIAS_PENALTY))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """`parameters` are the change in the inverse temperature, followed by the class biases."""
        calibrated = softmax(log_probabilities + parameters[0] * log_ratios + parameters[1:])
        logit_gradients = (calibrated - one_hot_labels) * row_weights[:, None]
        gradient = np.append((logit_gradients * log_ratios).sum(), logit_gradients.sum(axis=0))
        log_loss = -(row_weights * np.log((calibrated * one_hot_labels).sum(axis=1))).sum()
        return log_loss + (penalties * parameters**2).sum() / 2, gradient + penalties * parameters

    bias_bounds = _BIAS_BOUNDS if uses_class_biases else (0.0, 0.0)
    bounds = [_TEMPERATURE_CHANGE_BOUNDS, *[bias_bounds] * class_count]
    solution = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    temperature_change = solution[0]
    class_biases = solution[1:] - temperature_change * log_priors
    return TemperatureCalibration(float(1 + temperature_change), tuple(class_biases.tolist()))
