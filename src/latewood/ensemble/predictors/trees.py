"""The predictor of a random forest or of gradient-boosted trees."""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from latewood.ensemble.predictors.base import BasePredictor
from latewood.features.pipeline import ModelInputs
from latewood.trees.contributions import compute_path_contributions
from latewood.trees.forest import Forest, compute_node_means, find_validation_error
from latewood.trees.nodes import get_feature_index
from latewood.trees.predictor import predict_forest
from latewood.trees.tree_shap import compute_shap_values


class TreePredictor(BasePredictor, frozen=True, tag="trees"):
    """Decision trees. An incremental update leaves them unchanged.

    Attributes:
        forest: The trees.
        is_boosted: True if the trees' outputs are summed, and False if they are averaged.
    """

    predicts_residuals: ClassVar[bool] = True

    forest: Forest
    is_boosted: bool

    @property
    def output_count(self) -> int:
        return self.forest.output_count

    @property
    def node_count(self) -> int:
        return len(self.forest.nodes)

    @cached_property
    def _node_means(self) -> np.ndarray:
        return compute_node_means(self.forest)

    @property
    def expected_value(self) -> np.ndarray:
        root_indices = self.forest.node_offsets[:-1]
        return self._node_means[root_indices].sum(axis=0) / self.forest.divisor

    def predict_raw(self, inputs: ModelInputs, thread_count: int) -> np.ndarray:
        return predict_forest(self.forest, inputs.feature_matrix, thread_count)

    def compute_contributions(
        self,
        inputs: ModelInputs,
        group_indices: np.ndarray,
        *,
        uses_shap: bool,
        thread_count: int,
        report_progress: Callable[[float], None] | None = None,
    ) -> np.ndarray:
        """Return TreeSHAP values, or else the changes in the node mean along each decision path (Saabas values)."""
        feature_matrix = inputs.feature_matrix
        if uses_shap:
            return compute_shap_values(self.forest, feature_matrix, group_indices, thread_count, report_progress)
        return compute_path_contributions(self.forest, self._node_means, feature_matrix, group_indices, thread_count)

    def compute_feature_usage(self, feature_count: int) -> np.ndarray:
        """Return the total weight of the training rows in the nodes that split on each feature."""
        bin_indices = get_feature_index(self.forest.nodes) + 1  # A leaf has feature index -1, and falls in bin 0.
        return np.bincount(bin_indices, self.forest.node_weights, minlength=feature_count + 1)[1:]

    def find_validation_error(self, feature_count: int) -> str | None:
        if error := find_validation_error(self.forest):
            return error
        if self.forest.feature_count != feature_count:
            return f"its trees take {self.forest.feature_count} features, and it has {feature_count}"
        return None

    def describe_size(self) -> str:
        return f"{self.forest.tree_count:,} trees, {self.node_count:,} nodes"
