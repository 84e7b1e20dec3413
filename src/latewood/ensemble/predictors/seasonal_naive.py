"""The predictor of the seasonal naive forecast, which repeats a series' value from one season earlier."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from latewood.ensemble.predictors.base import BasePredictor
from latewood.features.pipeline import ModelInputs


class SeasonalNaivePredictor(BasePredictor, frozen=True, tag="seasonal_naive"):
    """Predicts the value a year ago, or else one weekly or daily cycle ago, or else the last value.

    `SeasonalTransformer` stores each series' history and outputs that value as a feature, so this predictor has no
    state of its own to update.

    Attributes:
        feature_index: The index of that feature. None in a fold whose rows have no series features, as when the
            entity column is constant in it.
        default_value: The mean training target, on the model's scale. It is predicted where the feature is missing.
    """

    predicts_residuals: ClassVar[bool] = False

    feature_index: int | None
    default_value: float

    @property
    def expected_value(self) -> np.ndarray:
        return np.array([self.default_value])

    def predict_raw(self, inputs: ModelInputs, thread_count: int) -> np.ndarray:
        if self.feature_index is None:
            return np.full((len(inputs.timestamps), 1), self.default_value)
        forecasts = inputs.feature_matrix[:, self.feature_index, None]
        return np.where(np.isnan(forecasts), self.default_value, forecasts)

    def compute_contributions(
        self,
        inputs: ModelInputs,
        group_indices: np.ndarray,
        *,
        uses_shap: bool,
        thread_count: int,
        report_progress: Callable[[float], None] | None = None,
    ) -> np.ndarray:
        """Attribute the whole difference from `default_value` to the only feature read, which is its Shapley value."""
        contributions = np.zeros((len(inputs.timestamps), group_indices.max() + 1, 1))
        if self.feature_index is not None:
            differences = self.predict_raw(inputs, thread_count) - self.default_value
            contributions[:, group_indices[self.feature_index]] = differences
        return contributions

    def compute_feature_usage(self, feature_count: int) -> np.ndarray:
        usage = np.zeros(feature_count)
        if self.feature_index is not None:
            usage[self.feature_index] = 1.0
        return usage

    def find_validation_error(self, feature_count: int) -> str | None:
        if self.feature_index is not None and not 0 <= self.feature_index < feature_count:
            return f"a member reads feature {self.feature_index}, and there are {feature_count} features"
        if not math.isfinite(self.default_value):
            return f"a member's default_value is {self.default_value}"
        return None

    def describe_size(self) -> str:
        return "1 parameter"
