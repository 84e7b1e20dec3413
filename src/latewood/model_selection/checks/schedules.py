"""Detection of labels that are reset on a schedule, as a contract price is each quarter.

A label that aggregates a window (see `label_overlap.py`) has changes that are reversed one period later, and so does a
label that is reset. But resets recur in phase, whereas the events that enter a window occur at random times.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.metrics.group_stats import compute_group_means

_MIN_Z_SCORE = 3.0  # Of the count of recurrences, under a Poisson distribution.
_MIN_RECURRENCE_RATIO = 1.3  # Observed over expected. In a large table, a negligible excess is significant too.
_LENGTH_BIN_COUNT = 8  # Longer intervals have more large changes, so base rates are estimated by interval length.


class Changes(NamedTuple):
    """The differences between consecutive labels of a series. Each array has shape (change_count,).

    Attributes:
        starts: The time of the earlier label.
        stops: The time of the later label.
        sizes: The later label's rank minus the earlier one's.
    """

    starts: np.ndarray
    stops: np.ndarray
    sizes: np.ndarray


def is_recurring_in_phase(changes: Changes, period: float) -> bool:
    """Return whether large changes recur about two periods later, by a one-sided Poisson test of their count.

    The changes of a window do not. Only large changes are counted, so the test is robust to noise in the labels.

    Args:
        changes: In time order, with the series far apart on one timeline.
        period: The estimated time between resets, in the unit of the timeline.
    """
    starts, stops, sizes = changes
    is_large = select_large_changes(sizes)
    lengths = stops - starts
    bins = np.quantile(lengths, np.linspace(0, 1, _LENGTH_BIN_COUNT, endpoint=False)).searchsorted(lengths)
    base_rates = compute_group_means(bins, is_large)[bins]
    midpoints = (starts + lengths / 2)[is_large]

    def count_recurrences(lag: float) -> tuple[float, float]:
        """Return the observed and the expected count of large changes that come `lag` after another."""
        indices = starts.searchsorted(midpoints + lag, "right") - 1
        indices = indices[midpoints + lag < stops[indices]]
        return is_large[indices].sum(), base_rates[indices].sum() + 1

    lags = period * np.linspace(1.6, 2.2, 61)
    observed_counts, expected_counts = np.transpose([count_recurrences(lag) for lag in lags])
    peak_index = np.argmax((observed_counts - expected_counts) / np.sqrt(expected_counts))
    # A weekly cycle in the size of the changes, or series of different scales, raise the lags in between too.
    margin = max(0.07 * lags[peak_index], np.median(lengths))
    intermediate_lags = np.linspace(lags[peak_index] / 2 + margin, lags[peak_index] - margin, 21)
    intermediate_ratios = [np.divide(*count_recurrences(lag)) for lag in intermediate_lags]
    baseline = max(np.quantile(intermediate_ratios, 0.9), 1.0) * expected_counts[peak_index]
    critical_count = max(_MIN_RECURRENCE_RATIO * baseline, baseline + _MIN_Z_SCORE * np.sqrt(baseline))
    return bool(observed_counts[peak_index] > critical_count)


def select_large_changes(sizes: np.ndarray) -> np.ndarray:
    """Return a mask of the `sizes` whose square exceeds 0.3 times the mean square, weighted by the squares themselves.

    With those weights, any number of near-zero changes has little effect on the threshold.
    """
    squares = np.square(sizes)
    return np.asarray(squares * squares.sum() > 0.3 * (squares @ squares))
