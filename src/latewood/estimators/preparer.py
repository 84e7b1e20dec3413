"""`Preparer`: latewood's preprocessing, which uses no target, as a scikit-learn transformer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import _check_feature_names_in, check_is_fitted

from latewood.data.read_counts import ReadCounts
from latewood.estimators.feature_names import NamedInputMixin, is_array
from latewood.estimators.unlabeled_rows import read_unlabeled_rows
from latewood.features.pipeline import FeaturePipeline
from latewood.features.row_encoder import RowEncoder
from latewood.io.column_names import restore_column_name
from latewood.io.dataframe import is_frame
from latewood.io.options import ReadOptions
from latewood.preprocessing.preprocessor import Preprocessor, fit_preprocessor


class Preparer(NamedInputMixin, TransformerMixin, BaseEstimator):
    """Converts raw columns to a numeric matrix, with the formats and categories that `fit` learns.

    Categories are ordinal-encoded, with code 0 for a missing or unseen one. Dates are expanded into their parts.

    Attributes:
        encoder_: The fitted encoder of raw rows.
        categorical_mask_: Whether each encoded feature is a category code or a flag.
        medians_: Each encoded feature's median in training.
        missing_indicator_indices_: The encoded features that have a missing indicator column.
    """

    def __init__(
        self,
        time: str | Sequence[str] | None = None,
        *,
        drop: Sequence[str] = (),
        order: Mapping[str, Sequence[str]] | None = None,
        missing: Mapping[str, Any] | None = None,
        one_hot: Sequence[str] = (),
        fill: bool = True,
        date_format: str | None = None,
    ) -> None:
        """Store the parameters.

        Args:
            time: The column or columns that hold each row's time.
            drop: Columns to exclude.
            order: The categories of each ordinal column, in order.
            missing: Sentinel values that mean missing, by column.
            one_hot: Columns to one-hot encode.
            fill: Impute missing numeric values with the training median, and add an `_na` indicator for each feature
                that had any in training.
            date_format: The format of dates that are text, such as "%d/%m/%Y". By default, it is inferred.
        """
        self.time = time
        self.drop = drop
        self.order = order
        self.missing = missing
        self.one_hot = one_hot
        self.fill = fill
        self.date_format = date_format

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn each column's format, categories and median.

        Args:
            X: A frame, an array or a path.
            y: Ignored.
        """
        is_in_memory = is_frame(X) or is_array(X)
        source = self._read_training_input(X) if is_in_memory else X
        dataset, plan = read_unlabeled_rows(
            source,
            self.time,
            self.date_format,
            drop=self.drop,
            order=self.order,
            missing=self.missing,
            one_hot=self.one_hot,
        )
        # `plan` is the configuration record that holds the parameters above, with their column names resolved.
        preprocessor = _drop_key_features(fit_preprocessor(dataset, plan))
        required_columns = (*plan.time, *(encoder.name for encoder in preprocessor.column_encoders))
        latest_time = float(np.nanmax(dataset.times))
        # The empty string is the name of the target column, since there is none.
        self.encoder_ = RowEncoder(dataset.schema, FeaturePipeline(preprocessor), "", required_columns, latest_time)
        matrix = self.encoder_.encode_frame(dataset.frame).feature_matrix
        self.categorical_mask_ = np.array([feature.role in ("code", "flag") for feature in preprocessor.features])
        is_missing = np.isnan(matrix)
        self.medians_ = np.nanmedian(np.where(is_missing.all(axis=0), 0, matrix), axis=0)
        self.missing_indicator_indices_ = np.flatnonzero(is_missing.any(axis=0) & ~self.categorical_mask_ & self.fill)
        if not is_in_memory:
            column_names = list(dataset.schema.formats)
            self._record_columns(column_names, [restore_column_name(name) for name in column_names])
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Encode `X`, a frame, an array or a path, as a matrix with the columns of `get_feature_names_out`."""
        check_is_fitted(self, "encoder_")
        source = self._read_inference_input(X) if is_frame(X) or is_array(X) else X
        batches = self.encoder_.reader.iter_batches(source, ReadOptions(date_format=self.date_format), ReadCounts())
        matrix = np.vstack(
            [self.encoder_.encode_frame(self.encoder_.parse_batch(batch)).feature_matrix for batch in batches]
        )
        is_missing = np.isnan(matrix)
        fill_values = np.where(self.categorical_mask_, 0, self.medians_ if self.fill else np.nan)
        return np.hstack([np.where(is_missing, fill_values, matrix), is_missing[:, self.missing_indicator_indices_]])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the output columns' names, based on `input_features`, which must equal any `feature_names_in_`."""
        check_is_fitted(self, "encoder_")
        input_names = dict(zip(self._column_names, _check_feature_names_in(self, input_features), strict=True))
        names = [
            msgspec.structs.replace(
                feature, source_columns=tuple(input_names.get(name, name) for name in feature.source_columns)
            ).name
            for feature in self.encoder_.pipeline.features
        ]
        return np.array([*names, *(f"{names[index]}_na" for index in self.missing_indicator_indices_)], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags


def _drop_key_features(preprocessor: Preprocessor) -> Preprocessor:
    """Remove the "key" features, and any column left with no feature.

    A "key" feature is the hash of a category. It only serves to group rows for aggregate features.
    """
    encoders = []
    for encoder in preprocessor.column_encoders:
        base_parts = tuple(part for part in encoder.base_parts if part != "key")
        encoder = msgspec.structs.replace(encoder, base_parts=base_parts)
        if encoder.feature_parts:
            encoders.append(encoder)
    return msgspec.structs.replace(preprocessor, column_encoders=tuple(encoders))
