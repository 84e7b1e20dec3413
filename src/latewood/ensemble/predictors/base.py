"""The interface of a predictor: the immutable fitted state that a learner returns and an ensemble member holds.

A predictor is saved in the model file, so its fields are numbers, strings, arrays and structs of those. Its *raw
outputs* become the member's scores once the member's `BaseMargin` is applied.
"""

from collections.abc import Callable
from typing import ClassVar, Self

import msgspec
import numpy as np

from latewood.features.labeled_rows import LabeledRows
from latewood.features.pipeline import ModelInputs


class BasePredictor(msgspec.Struct, frozen=True, dict=True, tag_field="type"):
    """Base class of the types in the `Predictor` union.

    Attributes:
        predicts_residuals: True if the raw output corrects the base margin, as that of trees does. False if it is
            itself a forecast of the target, which takes the place of the linear base margin.
    """

    predicts_residuals: ClassVar[bool]

    @property
    def output_count(self) -> int:
        """The number of raw outputs per row: the class count for three or more classes, and otherwise 1."""
        return 1

    @property
    def node_count(self) -> int:
        """The number of tree nodes, from which the cost of SHAP values and of an export is estimated."""
        return 0

    @property
    def expected_value(self) -> np.ndarray:
        """The raw outputs that contributions are measured from, of shape (output_count,)."""
        raise NotImplementedError

    def predict_raw(self, inputs: ModelInputs, thread_count: int) -> np.ndarray:
        """Return a new array of raw outputs, of shape (row_count, output_count).

        A row's outputs must not depend on the other rows. State that `update_state` adds must be read as of
        `inputs.as_of`, because an incremental update recalibrates the ensemble on rows that it has just learned.

        Args:
            inputs: The rows' features and timestamps. `inputs.as_of` is the time up to which each row may use labels.
            thread_count: The maximum number of threads.
        """
        raise NotImplementedError

    def compute_contributions(
        self,
        inputs: ModelInputs,
        group_indices: np.ndarray,
        *,
        uses_shap: bool,
        thread_count: int,
        report_progress: Callable[[float], None] | None = None,
    ) -> np.ndarray:
        """Attribute the difference between each row's raw outputs and `expected_value` to groups of features.

        Args:
            inputs: The rows to explain.
            group_indices: The group of each feature, of shape (feature_count,).
            uses_shap: Whether the contributions must be Shapley values, and not a faster approximation.
            thread_count: The number of threads to use.
            report_progress: A slow computation calls it with each further fraction of the work that is complete.

        Returns:
            An array of shape (row_count, group_indices.max() + 1, output_count).
        """
        raise NotImplementedError

    def update_state(self, labeled_rows: LabeledRows) -> Self:
        """Return a predictor that has also learned `labeled_rows`, or `self` if an incremental update changes nothing.

        Every update calls this on the predictor of the last fit, with all the rows that were added since that fit.
        """
        return self

    def compute_feature_usage(self, feature_count: int) -> np.ndarray:
        """Return a weight per feature, of shape (feature_count,), that is positive exactly if the feature is read."""
        raise NotImplementedError

    def find_validation_error(self, feature_count: int) -> str | None:
        """Return why this loaded predictor is unsafe to run on `feature_count` features, or None if it is safe."""
        raise NotImplementedError

    def describe_size(self) -> str:
        """Return the size to display in the table of members, such as "100 trees, 6,300 nodes"."""
        raise NotImplementedError
