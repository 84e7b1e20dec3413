"""`LabeledRows`, the training data from which feature transformers are fitted.

The rows are divided by label timestamp into periods of about equal row count. A transformer reads a period's labels
only after the period has ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latewood.features.weighting import compute_negligible_mask, normalize_weights
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows, Preprocessor
from latewood.targets.outliers import winsorize_outliers

_PERIOD_COUNT = 80
# The total row weight over which the rolling mean of the target is taken.
_ROLLING_MEAN_ROW_COUNT = 500
# The most rows, roughly, from which feature means and standard deviations are estimated.
_SCALING_ROW_COUNT = 20_000
# The fractions of all periods after which a costly transformer is refitted.
_CHECKPOINT_FRACTIONS = np.array([0.05, 0.12, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0])


@dataclass(frozen=True)
class LabeledRows:
    """Preprocessed rows with their targets, weights and label timestamps.

    Attributes:
        preprocessor: The fitted encoders that produced `preprocessed`.
        preprocessed: The rows' features that use no target.
        target_matrix: Shape (row_count, output_count): the numeric target, or indicators of the most frequent classes.
        label_timestamps: When each label became available, in epoch seconds.
        is_temporal: Whether the rows have a time order.
        period_end_timestamps: The last label timestamp of each period, ascending.
        feature_means: The mean of each preprocessed feature, with outliers winsorized.
        feature_stds: Likewise its standard deviation, or 1 if that is 0.
        sample_weight_or_none: Weights in units of `preprocessor.weight_unit`, or None if every weight is 1.
        ridge_predictions: A first model's prediction of `centered_target`, as of each row's time.
        previous_target_matrix: In an incremental update, the `target_matrix` of the preceding rows, in time order.
    """

    preprocessor: Preprocessor
    preprocessed: PreprocessedRows
    target_matrix: np.ndarray
    label_timestamps: np.ndarray
    is_temporal: bool
    period_end_timestamps: np.ndarray
    feature_means: np.ndarray
    feature_stds: np.ndarray
    sample_weight_or_none: np.ndarray | None = None
    ridge_predictions: np.ndarray | None = None
    previous_target_matrix: np.ndarray | None = None

    @classmethod
    def from_preprocessed(
        cls,
        preprocessor: Preprocessor,
        preprocessed: PreprocessedRows,
        target_matrix: np.ndarray,
        label_timestamps: np.ndarray,
        is_temporal: bool,
        sample_weight: np.ndarray | None = None,
    ) -> "LabeledRows":
        """Derive the periods and the feature statistics, ignoring rows of negligible weight.

        Args:
            preprocessor: The fitted encoders that produced `preprocessed`.
            preprocessed: The rows' features that use no target.
            target_matrix: Floats of shape (row_count, output_count): the numeric target, or class indicators.
            label_timestamps: When each label became available, in epoch seconds of shape (row_count,).
            is_temporal: Whether the rows have a time order.
            sample_weight: The weight column before normalization, of shape (row_count,), or None for equal weights.
        """
        row_indices = np.arange(len(label_timestamps))
        if sample_weight is not None:
            sample_weight = normalize_weights(sample_weight, preprocessor.weight_unit)
            row_indices = np.flatnonzero(~compute_negligible_mask(sample_weight))
            if (sample_weight == 1).all():
                sample_weight = None
        period_end_ranks = (np.arange(1, _PERIOD_COUNT + 1) * len(row_indices) - 1) // _PERIOD_COUNT
        period_ends = np.sort(label_timestamps[row_indices])[period_end_ranks]
        period_ends = np.unique(np.append(period_ends, label_timestamps.max()))
        sample = preprocessed.feature_matrix[row_indices[:: len(row_indices) // _SCALING_ROW_COUNT + 1]]
        sample = np.ma.masked_invalid(np.apply_along_axis(winsorize_outliers, 0, sample))
        stds = sample.std(axis=0).filled(0)
        return cls(
            preprocessor,
            preprocessed,
            target_matrix,
            label_timestamps,
            is_temporal,
            period_end_timestamps=period_ends,
            feature_means=sample.mean(axis=0).filled(0),
            feature_stds=np.where(stds > 0, stds, 1),
            sample_weight_or_none=sample_weight,
        )

    @cached_property
    def sample_weight(self) -> np.ndarray:
        """Each row's weight, which is 1 if there are no weights."""
        return np.ones(len(self.label_timestamps)) if self.sample_weight_or_none is None else self.sample_weight_or_none

    @cached_property
    def period_indices(self) -> np.ndarray:
        """The period of each row."""
        return np.searchsorted(self.period_end_timestamps, self.label_timestamps)

    @cached_property
    def checkpoint_timestamps(self) -> np.ndarray:
        """The ends of a few periods, at which transformers that are costly to fit are refitted."""
        period_indices = np.ceil(_CHECKPOINT_FRACTIONS * len(self.period_end_timestamps)).astype(int) - 1
        return self.period_end_timestamps[np.unique(period_indices)]

    @cached_property
    def cumulative_weights(self) -> np.ndarray:
        """The total weight before each period, and after the last."""
        period_weights = np.bincount(self.period_indices, self.sample_weight_or_none, len(self.period_end_timestamps))
        return np.append(0, period_weights.cumsum())

    @cached_property
    def centered_target(self) -> np.ndarray:
        """`target_matrix` minus its rolling mean up to the end of each row's period (expanding, with no time order)."""
        period_count = len(self.period_end_timestamps)
        weighted_columns = self.target_matrix.T * self.sample_weight
        period_sums = np.column_stack(
            [np.bincount(self.period_indices, column, period_count) for column in weighted_columns]
        )
        cumulative_sums = np.vstack([np.zeros(period_sums.shape[1]), period_sums.cumsum(axis=0)])
        cumulative_weights = self.cumulative_weights
        if self.previous_target_matrix is not None:  # These rows count as one more period, before the first.
            previous_targets = self.previous_target_matrix
            if self.is_temporal:
                previous_targets = previous_targets[-_ROLLING_MEAN_ROW_COUNT:]
            cumulative_sums = np.vstack([-previous_targets.sum(axis=0), cumulative_sums])
            cumulative_weights = np.append(-len(previous_targets), cumulative_weights)
        window_starts: np.ndarray | int = 0
        if self.is_temporal:
            start_weights = cumulative_weights[1:] - _ROLLING_MEAN_ROW_COUNT
            window_starts = np.maximum(np.searchsorted(cumulative_weights, start_weights, "right") - 1, 0)
        window_weights = np.maximum(cumulative_weights[1:] - cumulative_weights[window_starts], 1e-30)
        rolling_means = (cumulative_sums[1:] - cumulative_sums[window_starts]) / window_weights[:, None]
        return self.target_matrix - rolling_means[-period_count:][self.period_indices]

    @cached_property
    def residuals(self) -> np.ndarray:
        """`centered_target` minus any `ridge_predictions`."""
        return self.centered_target if self.ridge_predictions is None else self.centered_target - self.ridge_predictions

    def make_output_features(self, names: Sequence[str], part: str) -> list[FeatureInfo]:
        """Describe one output feature for each column of `target_matrix`.

        Args:
            names: The preprocessed features from which the outputs are derived.
            part: The `FeatureInfo.part` of the outputs, such as "target mean". Several outputs are numbered from 1.
        """
        source_columns = self.preprocessor.get_source_columns(names)
        output_count = self.target_matrix.shape[1]
        if output_count == 1:
            return [FeatureInfo(source_columns, part)]
        return [FeatureInfo(source_columns, f"{part} {index + 1}") for index in range(output_count)]

    def format_feature_part(self, names: Sequence[str], description: str) -> str:
        """Return `description` plus the parts of `names`, such as "weekday", that their source columns do not show."""
        features = [self.preprocessor.features[self.preprocessor.feature_index_by_name[name]] for name in names]
        parts = [feature.part for feature in features if feature.part != "value"]
        return f"{description} by {', '.join(parts)}" if parts else description
