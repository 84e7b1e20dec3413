"""Combines the members' scores into one prediction.

Each member's scores go through its inverse link, and the results are summed with the members' weights, then calibrated
or floored at 0. That is the ensemble's *raw prediction*: the target, its `log1p`, or class probabilities.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.metrics.scores import MIN_PROBABILITY
from latewood.ensemble.calibration import TemperatureCalibration, estimate_class_priors, softmax
from latewood.ensemble.member import EnsembleMember
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.objectives import LinkName

_PRIOR_TREE_COUNT = 0.25  # The weight of the class priors, in trees. A class that no tree predicts stays possible.


class OutputTransform(msgspec.Struct, frozen=True):
    """The steps from the members' scores to a prediction in the target's units.

    Attributes:
        uses_log_target: Whether raw predictions are `log1p` of the target.
        is_nonnegative: Whether raw predictions are floored at 0.
        class_priors: The class frequencies in training. Empty for regression.
        prior_smoothing: The weight with which `class_priors` are mixed into a random forest's probabilities.
        calibration: Applied to the ensemble's probabilities.
    """

    uses_log_target: bool = msgspec.field(default=False, name="log")
    is_nonnegative: bool = msgspec.field(default=False, name="never_negative")
    class_priors: tuple[float, ...] = msgspec.field(default=(), name="priors")
    prior_smoothing: float = msgspec.field(default=0.0, name="smoothing")
    calibration: TemperatureCalibration | None = None

    @classmethod
    def from_target(cls, plan: Plan, target: Target, y_true: np.ndarray, tree_count: int) -> "OutputTransform":
        """Build the transform of a model that is not yet calibrated.

        Args:
            plan: Supplies `log_target`.
            target: Supplies the class count or, for regression, whether predictions are floored at 0.
            y_true: The training targets, of shape (row_count,). Only class indices are read, for `class_priors`.
            tree_count: The size of a random forest. Its probabilities are smoothed less if it has more trees.
        """
        if isinstance(target, ClassificationTarget):
            class_priors = estimate_class_priors(y_true, target.class_count)
            return cls(class_priors=class_priors, prior_smoothing=_PRIOR_TREE_COUNT / tree_count)
        return cls(plan.log_target, target.is_nonnegative)

    def apply_inverse_link(self, scores: np.ndarray, link: LinkName) -> np.ndarray:
        """Convert one member's scores to its predictions.

        Args:
            scores: Shape (..., output_count). Two classes may have one output, which is for the second class.
            link: The member's link function.

        Returns:
            Shape (...) for regression, or probabilities of shape (..., class_count).
        """
        if not self.class_priors:
            return np.exp(scores[..., 0]) if link == "log" else scores[..., 0]
        if scores.shape[-1] == 1:  # Of two classes, only the second has a score.
            first_class_scores = np.zeros_like(scores) if link == "logit" else 1 - scores
            scores = np.concatenate([first_class_scores, scores], axis=-1)
        if link == "logit":
            return softmax(scores)
        return (1 - self.prior_smoothing) * scores + self.prior_smoothing * np.array(self.class_priors)

    def combine_predictions(self, weights: Sequence[float], member_predictions: Sequence[np.ndarray]) -> np.ndarray:
        """Return the ensemble's raw predictions, with the shape of one member's predictions.

        Args:
            weights: Each member's weight. They are not normalized here.
            member_predictions: Each member's result of `apply_inverse_link`, in the same order.
        """
        weighted_sum = _compute_weighted_sum(weights, member_predictions)
        if self.calibration:
            return self.calibration.calibrate_probabilities(weighted_sum)
        return np.maximum(weighted_sum, 0) if self.is_nonnegative else weighted_sum

    def compute_raw_predictions(
        self, members: Sequence[EnsembleMember], member_scores: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return the ensemble's raw predictions, of shape (...) for regression or else (..., class_count).

        Args:
            members: Supply the weights and the link functions.
            member_scores: Each member's scores, of shape (..., output_count), in the same order.
        """
        weights = [member.weight for member in members]
        return self.combine_predictions(weights, self._apply_inverse_links(members, member_scores))

    def inverse_transform_target(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Convert `raw_predictions`, of any shape, to the target's units. Probabilities are unchanged."""
        return np.expm1(raw_predictions) if self.uses_log_target else raw_predictions

    def compute_score_gradients(
        self, members: Sequence[EnsembleMember], member_scores: Sequence[np.ndarray], class_indices: np.ndarray
    ) -> list[np.ndarray]:
        """Differentiate one class's final probability in each row with respect to the members' scores.

        Args:
            members: The members of a classifier.
            member_scores: Each member's scores, of shape (row_count, output_count).
            class_indices: The class of each row, of shape (row_count,).

        Returns:
            For each member, an array of the same shape as its scores.
        """
        member_probabilities = self._apply_inverse_links(members, member_scores)
        one_hot_classes = np.eye(len(self.class_priors))[class_indices]
        sum_gradient = one_hot_classes  # With respect to the weighted sum of the members' probabilities.
        if self.calibration:
            weighted_sum = _compute_weighted_sum([member.weight for member in members], member_probabilities)
            calibrated = self.calibration.calibrate_probabilities(weighted_sum)
            class_probabilities = (calibrated * one_hot_classes).sum(axis=-1, keepdims=True)
            log_gradient = class_probabilities * (one_hot_classes - calibrated) * self.calibration.inverse_temperature
            sum_gradient = log_gradient / np.maximum(weighted_sum, MIN_PROBABILITY)
        gradients = []
        for member, probabilities, scores in zip(members, member_probabilities, member_scores, strict=True):
            if member.link == "logit":
                gradient = probabilities * (sum_gradient - (sum_gradient * probabilities).sum(axis=-1, keepdims=True))
            else:
                gradient = (1 - self.prior_smoothing) * sum_gradient
            if scores.shape[-1] == 1:
                # The score is the second class's. If it is a probability, raising it also lowers the first class's.
                gradient = gradient[..., 1:] if member.link == "logit" else gradient[..., 1:] - gradient[..., :1]
            gradients.append(member.weight * gradient)
        return gradients

    def _apply_inverse_links(
        self, members: Sequence[EnsembleMember], member_scores: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        scored_members = zip(members, member_scores, strict=True)
        if not self.class_priors:
            return [self.apply_inverse_link(scores, member.link) for member, scores in scored_members]
        # Probabilities take a dozen NumPy calls, which dominate for one row. So members with one link share them.
        group_keys = []
        scores_by_group: dict[tuple[LinkName, tuple[int, ...]], list[np.ndarray]] = {}
        for member, scores in scored_members:
            group_keys.append((member.link, scores.shape))
            scores_by_group.setdefault(group_keys[-1], []).append(scores)
        predictions_by_group = {
            (link, shape): iter(self.apply_inverse_link(np.array(group_scores), link))
            for (link, shape), group_scores in scores_by_group.items()
        }
        return [next(predictions_by_group[key]) for key in group_keys]


def _compute_weighted_sum(weights: Sequence[float], arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(sum(weight * array for weight, array in zip(weights, arrays, strict=True)))
