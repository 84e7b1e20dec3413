"""`Target`, the base class of the target types. There is one subclass for each task.

A target converts between the raw column of a table, the *encoded labels* that metrics score (`y_true`), and the scale
on which a model is fitted. A `Plan` is a model's configuration. Code that suits only one task tests the type with
`isinstance`.
"""

from typing import ClassVar, Self

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.plan import Plan, TaskName
from latewood.core.errors import LatewoodError
from latewood.core.metrics.scores import ScoringParams
from latewood.data.dataset import Dataset
from latewood.data.weights import parse_sample_weight
from latewood.targets.objectives import Objective

ClassLabel = str | int | float | bool


class Target(msgspec.Struct, frozen=True, dict=True, tag_field="task"):
    """A fitted description of the column to predict. A subclass implements the methods that raise here.

    Attributes:
        name: The name of the target column.
        weight_column: The name of the column of sample weights, if there is one.
        task: The value of `Plan.task` that selects the subclass, which is also its tag in a model file.
        metrics: The built-in metrics that can score the task.
        supports_censoring: Whether the loss accounts for outcomes that have not been observed yet. If not, the rows
            that are too recent to have a final label are excluded from training.
    """

    task: ClassVar[TaskName]
    metrics: ClassVar[tuple[str, ...]]
    supports_censoring: ClassVar[bool] = False

    name: str
    weight_column: str | None = msgspec.field(default=None, name="weight")

    @classmethod
    def get_default_metric(cls, plan: Plan) -> str:
        """Return the metric for a `plan` that names none."""
        raise NotImplementedError

    @classmethod
    def resolve_plan(cls, plan: Plan, dataset: Dataset, can_disable_log_target: bool = False) -> Plan:
        """Return `plan` with the settings that its other settings imply for this task.

        Args:
            plan: A plan whose `task` and `metric` are set.
            dataset: The training rows.
            can_disable_log_target: Whether to turn off a `plan.log_target` that the labels rule out, and not raise.

        Raises:
            LatewoodError: If a setting does not apply to the task or to the labels of `dataset`.
        """
        raise NotImplementedError

    @classmethod
    def fit(cls, dataset: Dataset, plan: Plan) -> Self:
        """Learn the target's description from the training rows in `dataset`, under a resolved `plan`."""
        raise NotImplementedError

    def get_objective(self, plan: Plan) -> Objective:
        """Return the objective that a learner minimizes under `plan`."""
        raise NotImplementedError

    def encode(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the encoded labels of `frame`, whose first axis is its rows."""
        raise NotImplementedError

    def decode(self, y_true: np.ndarray) -> np.ndarray:
        """Return the encoded labels `y_true` as the user's values."""
        raise NotImplementedError

    def to_numeric(self, y_true: np.ndarray) -> np.ndarray:
        """Return the observed value of the output at `positive_index` for each encoded label in `y_true`, as floats."""
        raise NotImplementedError

    def build_target_matrix(self, y_true: np.ndarray, plan: Plan, class_fractions: np.ndarray) -> np.ndarray:
        """Return the floats that target encodings and lag features average, of shape (row_count, column_count).

        Args:
            y_true: Encoded labels.
            plan: Supplies the scale of the target.
            class_fractions: The fraction of the training rows in each class. Only classification uses it.
        """
        raise NotImplementedError

    def build_ideal_predictions(self, y_true: np.ndarray) -> np.ndarray:
        """Return predictions that any reasonable metric scores as nearly perfect for the encoded labels `y_true`."""
        raise NotImplementedError

    @property
    def output_columns(self) -> tuple[str, ...]:
        """The names of the columns that `compute_output_columns` returns."""
        raise NotImplementedError

    def compute_output_columns(self, predictions: np.ndarray, threshold: float | None) -> dict[str, np.ndarray]:
        """Return the columns that the user receives, by name, each of shape (row_count,).

        Args:
            predictions: Of shape (row_count,) if `output_count` is 1, and otherwise (row_count, output_count).
            threshold: The probability from which the positive class is predicted, or None for the most probable class.
                Only classification uses it.
        """
        raise NotImplementedError

    def transform(self, values: np.ndarray, plan: Plan) -> np.ndarray:
        """Return `values` on the scale on which a model is fitted. By default, they are unchanged.

        Args:
            values: Encoded labels or predictions, whose first axis is the rows.
            plan: Supplies the scale, through `log_target`.
        """
        return values

    def inverse_transform(self, values: np.ndarray, plan: Plan) -> np.ndarray:
        """Return `values` in the units of the encoded labels. By default, they are unchanged.

        Args:
            values: Predictions on the scale of `transform`, whose first axis is the rows.
            plan: Supplies that scale, through `log_target`.
        """
        return values

    def compute_unknown_mask(self, y_true: np.ndarray) -> np.ndarray:
        """Return which of the encoded labels `y_true` a model of this target cannot learn, such as a new class."""
        return np.zeros(len(y_true), bool)

    @property
    def classes(self) -> tuple[ClassLabel, ...]:
        """The class labels. Empty for every task but classification."""
        return ()

    @property
    def class_count(self) -> int:
        """The number of `classes`."""
        return len(self.classes)

    @property
    def output_count(self) -> int:
        """The number of values that a model predicts for a row."""
        return 1

    @property
    def positive_index(self) -> int:
        """The index of the output that reports show by default: in classification, that of the positive class."""
        return 0

    @property
    def is_nonnegative(self) -> bool:
        """Whether the target is a quantity that was negative in no training row."""
        return False

    def select_output(self, predictions: np.ndarray, output_index: int) -> np.ndarray:
        """Return one output of `predictions`, of shape (row_count,).

        Args:
            predictions: Of shape (row_count,) if `output_count` is 1, and otherwise (row_count, output_count).
            output_index: The output to select: in classification, a class index.
        """
        return predictions if self.output_count == 1 else predictions[:, output_index]

    def format_output_name(self, output_index: int) -> str:
        """Return the name of the output at `output_index`, for a table or a chart."""
        return self.name

    def get_scoring_params(self, sample_weight: np.ndarray | None = None) -> ScoringParams:
        """Return the parameters that metrics need for this target.

        Args:
            sample_weight: Each row's weight, of shape (row_count,), or None for equal weights.
        """
        return ScoringParams(sample_weight, positive_index=self.positive_index)

    def build_scoring_params(self, frame: pl.DataFrame) -> ScoringParams:
        """Return the parameters that metrics need for the rows of `frame`, with their weights."""
        return self.get_scoring_params(parse_sample_weight(frame, self.weight_column) if self.weight_column else None)

    def compute_sample_weight(self, frame: pl.DataFrame) -> np.ndarray | None:
        """Return the weights of the rows of `frame`, scaled to a mean of 1, or None without a weight column."""
        if not self.weight_column:
            return None
        return self.build_scoring_params(frame).get_normalized_weights(frame.height)

    def make_unsupported_error(self, operation: str) -> LatewoodError:
        """Return the error for an `operation`, such as "ONNX export", that has no implementation for this task."""
        return LatewoodError(f"{operation} is not available for {self.task}.", "Use a model of another task.")
