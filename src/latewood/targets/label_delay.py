"""Estimation of the label delay: the time from a row's timestamp until its label is known."""

import numpy as np
import polars as pl

from latewood.data.dataset import Dataset
from latewood.data.postdated_times import find_last_row_time

_DELAY_QUANTILE = 0.9  # The fraction of each outcome's labels that must have had the time to arrive.
_MIN_OUTCOME_FRACTION = 0.02  # Of the rows. A rarer outcome does not count toward the delay.
_MAX_DISTINCT_OUTCOMES = 12  # A target with more distinct values is binned.
_OUTCOME_BIN_COUNT = 4


def compute_outcome_indices(labels: pl.Series) -> np.ndarray:
    """Return each row's outcome: the dense rank of its label, or that rank's quartile if there are many labels."""
    ranks = labels.rank("dense").to_numpy().astype(int) - 1
    distinct_count = ranks.max() + 1
    return ranks if distinct_count <= _MAX_DISTINCT_OUTCOMES else ranks * _OUTCOME_BIN_COUNT // distinct_count


def estimate_label_delay(dataset: Dataset, arrival_times: np.ndarray, target_name: str) -> float:
    """Return the seconds within which `_DELAY_QUANTILE` of the labels of the slowest outcome arrive.

    Args:
        dataset: Labeled rows, in time order.
        arrival_times: When each row's label became known, in seconds, of shape (row_count,).
        target_name: The name of the target column.
    """
    delays = np.maximum(arrival_times - dataset.times, 0)
    # The delays are right-truncated: only an old row can show a long one. So each is weighted by the inverse of the
    # number of rows that are old enough to show it. The floor limits the weight of the few longest.
    end_time = max(arrival_times.max(), find_last_row_time(dataset.times))
    observable_row_counts = np.searchsorted(dataset.times, end_time - delays, "right")
    weights = 1 / np.maximum(observable_row_counts, len(dataset) / 5)
    outcomes = compute_outcome_indices(dataset.frame[target_name])
    common_outcomes = np.flatnonzero(np.bincount(outcomes) >= _MIN_OUTCOME_FRACTION * len(dataset))
    row_masks = [outcomes == outcome for outcome in common_outcomes]
    return max(
        float(np.quantile(delays[mask], _DELAY_QUANTILE, weights=weights[mask], method="inverted_cdf"))
        for mask in row_masks
    )
