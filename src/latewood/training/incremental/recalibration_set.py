"""The recent rows on which an updated model is recalibrated."""

from dataclasses import dataclass

import numpy as np

from latewood.features.pipeline import ModelInputs

_MAX_SAMPLED_SERIES = 400  # Bounds the cost of per-series statistics.


@dataclass(frozen=True)
class RecalibrationSet:
    """Recent rows that no tree was trained on, in time order.

    Attributes:
        inputs: Their features, with aggregate features as stale as they are at prediction time.
        y_true: The transformed target or class indices, shape (row_count,).
        elapsed_half_lives: Time since the fit, in half-lives of the weight decay.
        sample_weight: The user's weights times the decay by age, shape (row_count,).
        series_hashes: A hash of each row's series, or None if the rows are not time series.
    """

    inputs: ModelInputs
    y_true: np.ndarray
    elapsed_half_lives: float
    sample_weight: np.ndarray
    series_hashes: np.ndarray | None

    def select_rows(self, row_indices: np.ndarray | slice) -> "RecalibrationSet":
        """Return the subset at `row_indices`."""
        series_hashes = None if self.series_hashes is None else self.series_hashes[row_indices]
        return RecalibrationSet(
            self.inputs.select_rows(row_indices),
            self.y_true[row_indices],
            self.elapsed_half_lives,
            self.sample_weight[row_indices],
            series_hashes,
        )

    def group_by_series(self) -> list[np.ndarray]:
        """Return the row indices of each series, or of a sample of them. Rows that are not series are one group."""
        if self.series_hashes is None:
            return [np.arange(len(self.y_true))]
        order = np.argsort(self.series_hashes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.series_hashes[order])) + 1)[:_MAX_SAMPLED_SERIES]
