"""Conversion of `X` to a frame, following scikit-learn's conventions for `feature_names_in_` and `n_features_in_`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError
from latewood.io.dataframe import is_frame, to_polars


class NamedInputMixin:
    """Matches columns by name if `X` has names both in `fit` and at inference, and otherwise by position."""

    feature_names_in_: np.ndarray
    n_features_in_: int

    def _read_training_input(self, X: Any) -> pl.DataFrame:
        """Return `X` as a frame, and record its columns."""
        frame = _convert_to_frame(X)
        self._record_columns(frame.columns, _get_feature_names(X))
        return frame

    def _record_columns(self, column_names: list[str], feature_names: list[str] | None) -> None:
        """Store the internal `column_names` and the user's `feature_names`, which are None if `X` has no names."""
        self._column_names = column_names
        self.n_features_in_ = len(column_names)
        vars(self).pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.array(feature_names, dtype=object)

    def _read_inference_input(self, X: Any) -> pl.DataFrame:
        """Return `X` as a frame, with the column names of `fit` if it is matched by position."""
        frame = _convert_to_frame(X)
        has_names = _get_feature_names(X) is not None
        was_fitted_with_names = hasattr(self, "feature_names_in_")
        # A frame that is matched by name is returned unchanged, in any column order.
        if is_frame(X) and (set(frame.columns) <= set(self._column_names) or (has_names and was_fitted_with_names)):
            return frame
        estimator_name = type(self).__name__
        if frame.width != self.n_features_in_:
            raise LatewoodError(
                f"X has {frame.width} features, but {estimator_name} is expecting {self.n_features_in_} features as "
                "input.",
                "Give the columns that fit had, in the same order.",
            )
        # The wording is scikit-learn's, so that users' warning filters apply.
        if has_names:
            warnings.warn(f"X has feature names, but {estimator_name} was fitted without feature names", stacklevel=4)
        elif was_fitted_with_names:
            message = f"X does not have valid feature names, but {estimator_name} was fitted with feature names"
            warnings.warn(message, stacklevel=4)
        return pl.DataFrame([column.alias(name) for column, name in zip(frame, self._column_names, strict=True)])


def is_array(X: Any) -> bool:
    """Return whether `X` is a dense or sparse array or a list of rows, and not a frame, a path or records."""
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], list | tuple | np.ndarray)
    return not is_frame(X) and not isinstance(X, Mapping) and (hasattr(X, "__array__") or hasattr(X, "toarray"))


def _get_feature_names(X: Any) -> list[str] | None:
    if not is_frame(X):
        return None
    names = X.collect_schema().names() if isinstance(X, pl.LazyFrame) else list(X.columns)
    return names if all(isinstance(name, str) for name in names) else None


def _convert_to_frame(X: Any) -> pl.DataFrame:
    """Return `X` as a Polars frame, without any pandas index. An array's columns are named x0, x1 and so on."""
    if is_frame(X):
        return to_polars(X, include_index=False)
    dtype = object if isinstance(X, list | tuple) else None  # NumPy would cast a mixed row's numbers to strings.
    matrix = np.asarray(X.toarray() if hasattr(X, "toarray") else X, dtype)
    if matrix.ndim != 2:
        raise LatewoodError(
            f"X has {matrix.ndim} dimensions.", "Reshape your data to rows and columns, or give a frame."
        )
    return to_polars({f"x{index}": column for index, column in enumerate(matrix.T)})
