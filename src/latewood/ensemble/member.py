"""One fitted member of an ensemble: a predictor, and the base margin that turns its raw outputs into scores.

A member's *scores* are its outputs before the inverse link: a regression target or its log, class probabilities, or
log-odds.
"""

import msgspec
import numpy as np

from latewood.ensemble.learners.base_margin import BaseMargin
from latewood.ensemble.predictors.registry import Predictor
from latewood.features.pipeline import ModelInputs
from latewood.targets.objectives import LinkName


class EnsembleMember(msgspec.Struct, frozen=True):
    """A fitted member of an ensemble.

    Attributes:
        name: The member's name in the plan.
        weight: Its weight in the ensemble's weighted sum.
        predictor: Maps features to raw outputs.
        link: The link function, which relates scores to predictions.
        base_margin: Maps raw outputs to scores.
    """

    name: str
    weight: float
    predictor: Predictor
    link: LinkName
    base_margin: BaseMargin = msgspec.field(name="start")

    def predict_scores(self, inputs: ModelInputs, thread_count: int) -> np.ndarray:
        """Return the scores of `inputs`, of shape (row_count, output_count), using up to `thread_count` threads."""
        scores = self.predictor.predict_raw(inputs, thread_count)
        self.apply_base_margin(scores, inputs)
        return scores

    def apply_base_margin(self, raw_outputs: np.ndarray, inputs: ModelInputs) -> None:
        """Convert `raw_outputs` for `inputs`, of shape (..., row_count, output_count), to scores in place."""
        if self.predictor.predicts_residuals:
            gain, offset = self.base_margin.compute_affine_map(inputs)
            raw_outputs[..., 0] = gain * raw_outputs[..., 0] + offset
        else:
            _, offset = self.base_margin.compute_affine_map(inputs, forecast=raw_outputs[..., 0])
            raw_outputs[..., 0] = offset

    def find_forecast_feature_index(self, feature_count: int) -> int | None:
        """Return the index of the main feature of the forecast that the score starts from, or None if there is none.

        `feature_count` is the number of columns in the model's feature matrix.
        """
        if self.base_margin.linear_margin:
            return self.base_margin.linear_margin.feature_indices[0]
        if self.predictor.predicts_residuals:
            return None
        usage = self.predictor.compute_feature_usage(feature_count)
        return int(usage.argmax()) if usage.any() else None
