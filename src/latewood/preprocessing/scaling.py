"""Standardization of selected features to z-scores, with mean imputation and clipping."""

from dataclasses import dataclass

import numpy as np

from latewood.core.jit import jit_kernel


@dataclass(frozen=True)
class ClippedStandardScaler:
    """A fitted standard scaler that maps NaN to 0 (the mean) and clips outliers.

    Attributes:
        feature_indices: The columns of the feature matrix to scale.
        feature_means: The mean of each of those columns.
        feature_stds: The standard deviation of each.
        clip_sigma: The maximum absolute z-score.
    """

    feature_indices: np.ndarray
    feature_means: np.ndarray
    feature_stds: np.ndarray
    clip_sigma: float

    def __post_init__(self) -> None:
        if not self.feature_indices.shape == self.feature_means.shape == self.feature_stds.shape:
            # The kernel checks no bounds.
            raise ValueError("a scaler's feature_indices, feature_means and feature_stds differ in shape")

    def transform(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Standardize the columns `feature_indices`.

        Args:
            feature_matrix: Floats of shape (row_count, feature_count). It is not modified.

        Returns:
            The clipped z-scores, transposed to shape (len(feature_indices), row_count).
        """
        values = feature_matrix.T[self.feature_indices]
        _standardize_in_place(values, self.feature_means, self.feature_stds, self.clip_sigma)
        return values


@jit_kernel
def _standardize_in_place(values: np.ndarray, means: np.ndarray, stds: np.ndarray, clip_sigma: float) -> None:
    for feature in range(values.shape[0]):
        for row in range(values.shape[1]):
            z_score = (values[feature, row] - means[feature]) / stds[feature]
            values[feature, row] = min(max(z_score, -clip_sigma), clip_sigma) if z_score == z_score else 0.0
