"""`Regressor` and `Classifier`: the automatic model search of `latewood.train` as scikit-learn estimators.

`train` takes one table that includes the target, and returns a `Run`: the selected model with its scores and report. By
default it holds out a test set. Here `test=0` disables that, because the caller evaluates the estimator.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from latewood.api.train import train
from latewood.core.errors import LatewoodError
from latewood.data.normalize import normalize_label
from latewood.data.options import ColumnNames
from latewood.data.sizes import SizeSpec
from latewood.estimators.feature_names import NamedInputMixin
from latewood.io.column_names import deduplicate_column_names
from latewood.io.dataframe import build_series


class _AutoMLEstimator(NamedInputMixin, BaseEstimator):
    """Base class that runs `latewood.train` in `fit`, with no test set."""

    _task: ClassVar[str]

    def __init__(
        self,
        time: ColumnNames | None = None,
        *,
        no_time: bool = False,
        horizon: SizeSpec | None = None,
        metric: Any = None,
        increasing: ColumnNames | None = None,
        decreasing: ColumnNames | None = None,
        budget: SizeSpec | None = None,
        seed: int | None = None,
        threads: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Store the parameters, which are those of `latewood.train`.

        Args:
            time: The column or columns of `X` that hold each row's time.
            no_time: Validate on a random split, even though `X` has dates.
            horizon: How far ahead the model will be used, such as "8w".
            metric: The metric that the search optimizes.
            increasing: Columns with an increasing monotonic constraint.
            decreasing: Columns with a decreasing monotonic constraint.
            budget: A time limit for `fit`, such as "30s". By default, none.
            seed: The random seed.
            threads: Number of threads. By default, all cores.
            options: Any other arguments of `latewood.train`, by name.
        """
        self.time = time
        self.no_time = no_time
        self.horizon = horizon
        self.metric = metric
        self.increasing = increasing
        self.decreasing = decreasing
        self.budget = budget
        self.seed = seed
        self.threads = threads
        self.options = options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for a model and fit it on all rows.

        Args:
            X: A frame of raw columns, or an array, whose columns are then named x0, x1 and so on.
            y: The target, of shape (row_count,).
            sample_weight: Weights for fitting and scoring, of shape (row_count,).
        """
        frame = self._read_training_input(X)
        options: dict[str, Any] = {"test": 0, "task": self._task, **self.get_params(deep=False), **(self.options or {})}
        del options["options"]
        y_name = getattr(y, "name", None)
        if not (isinstance(y_name, str) and y_name):
            y_name = "y"
        *_, target_name, weight_name = deduplicate_column_names([*frame.columns, y_name, "weight"])
        added_columns = [pl.Series(target_name, self._build_target_column(_to_vector(y, "y", frame.height)))]
        if sample_weight is not None:
            weights = _to_vector(sample_weight, "sample_weight", frame.height)
            added_columns.append(pl.Series(weight_name, weights.tolist(), strict=False))
            options["weight"] = weight_name
        self.run_ = train(frame.with_columns(added_columns), target_name, **options)
        return self

    def _build_target_column(self, y: np.ndarray) -> pl.Series:
        return build_series("", y.tolist())

    def _predict_frame(self, X: Any) -> pl.DataFrame:
        check_is_fitted(self, "run_")
        return self.run_.model.predict(self._read_inference_input(X), threads=self.threads)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags


class Regressor(RegressorMixin, _AutoMLEstimator):
    """A scikit-learn regressor that runs the model search of `latewood.train`, with no test set.

    Attributes:
        run_: The `Run` that `train` returned, with the model and its report.
    """

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted values, of shape (row_count,)."""
        return self._predict_frame(X)["prediction"].to_numpy(writable=True)


class Classifier(ClassifierMixin, _AutoMLEstimator):
    """A scikit-learn classifier that runs the model search of `latewood.train`, with no test set.

    Attributes:
        run_: The `Run` that `train` returned, with the model and its report.
        classes_: The distinct labels of `y`, sorted.
    """

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted labels, of shape (row_count,)."""
        predicted_labels = self._predict_frame(X)["prediction"].to_list()
        return self.classes_[self._get_class_indices(predicted_labels)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities of shape (row_count, class_count), in the order of `classes_`."""
        predictions = self._predict_frame(X)
        model_classes = self.run_.model.target.classes
        probabilities = np.zeros((predictions.height, len(self.classes_)))
        model_probabilities = np.column_stack([predictions[f"p_{label}"] for label in model_classes])
        probabilities[:, self._get_class_indices(model_classes)] = model_probabilities
        return probabilities

    def _build_target_column(self, y: np.ndarray) -> pl.Series:
        """Set `classes_`, and return `y` with labels that `train` keeps distinct."""
        labels = build_series("", y.tolist())
        if labels.has_nulls() or (labels.dtype.is_float() and labels.is_nan().any()):
            raise LatewoodError("y has missing values.", "Remove those rows.")
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        training_labels = self._get_training_labels()
        return build_series("", [training_labels[index] for index in class_indices])

    def _get_training_labels(self) -> list[Any]:
        """Return `classes_`, each with its index as a prefix if `train` would merge any or read one as null."""
        labels = self.classes_.tolist()
        if len({normalize_label(label) for label in labels} - {None}) == len(labels):
            return labels
        return [f"{index}: {label}" for index, label in enumerate(labels)]

    def _get_class_indices(self, model_labels: Any) -> np.ndarray:
        """Return the index in `classes_` of each of the model's labels, whose order and format may differ."""
        target = self.run_.model.target
        model_indices = target.encode(pl.DataFrame({target.name: self._get_training_labels()})).tolist()
        index_by_label = {
            target.classes[model_index]: class_index
            for class_index, model_index in enumerate(model_indices)
            if model_index >= 0
        }
        return np.array([index_by_label[label] for label in model_labels], int)


def _to_vector(values: Any, parameter_name: str, row_count: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise LatewoodError(
            f"{parameter_name} has the shape {array.shape}.", f"Give one value for each of X's {row_count:,} rows."
        )
    return array.ravel()
