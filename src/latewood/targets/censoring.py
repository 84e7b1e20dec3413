"""Detection of right-censored labels in a table that does not say when each label arrived.

An outcome that has not occurred yet is usually exported as a default value (0, "no") or as a missing value. Either
shows as a change point near the end of the table, after which a rate stays lower than it has ever been.
"""

from typing import NamedTuple

import numpy as np

from latewood.data.dataset import Dataset
from latewood.targets.label_delay import compute_outcome_indices
from latewood.targets.rate_changes import is_recurring_outage, is_trend

_MIN_Z_SCORE = 4.0  # High, since every fit tests many candidate change points.
_MIN_ONSET_Z_SCORE = 3.0
_MIN_TAIL_ROW_COUNT = 20  # The fewest rows after a change point.
_MAX_OUTCOME_RATE_RATIO = 0.3  # Of the rate of non-default labels after a change point to the rate before it.
_MAX_LABELED_RATE_RATIO = 0.8  # The same ratio, for the rate of non-missing labels.
_MIN_UNPRECEDENTED_RATIO = 0.6  # The floor of both limits, in the comparison with the lowest earlier window.
_MIN_OUTCOME_SHIFT = 0.05  # The change in an outcome's fraction from which missing labels bias the others.
_MIN_ALTERNATION_COUNT = 10  # With fewer changes between labeled and unlabeled rows, whole periods are unlabeled.


class Censoring(NamedTuple):
    """Evidence that the latest labels of a dataset are censored.

    Attributes:
        start_index: The row index of the change point.
        onset_index: The row index where the change begins, which is earlier if it is gradual.
        description: What changes, for an error message.
    """

    start_index: int
    onset_index: int
    description: str


class _RateComparison(NamedTuple):
    """For each candidate change point, the mean rate before it and from it on, and the z-score of the decrease."""

    rates_before: np.ndarray
    rates_after: np.ndarray
    z_scores: np.ndarray


def detect_censoring(dataset: Dataset, target_name: str) -> Censoring | None:
    """Return the evidence that the latest values of column `target_name` are censored, or None if there is none.

    `dataset` holds the labeled rows, in time order.
    """
    return _detect_missing_labels(dataset, target_name) or _detect_default_labels(dataset, target_name)


def _detect_missing_labels(dataset: Dataset, target_name: str) -> Censoring | None:
    """Detect missing labels that accumulate in the latest rows and bias the others. Unlabeled periods are harmless."""
    if dataset.unlabeled_times is None:
        return None
    unlabeled_times = dataset.unlabeled_times[dataset.unlabeled_times <= dataset.times[-1]]
    # For labeled and unlabeled rows merged in time order.
    is_labeled = np.argsort(np.append(dataset.times, unlabeled_times), kind="stable") < len(dataset)
    change_point = _find_change_point(is_labeled, _MAX_LABELED_RATE_RATIO)
    if change_point is None:
        return None
    if np.count_nonzero(np.diff(is_labeled[change_point:])) < _MIN_ALTERNATION_COUNT:
        return None
    start_index = int(is_labeled[:change_point].sum())
    outcomes = compute_outcome_indices(dataset.frame[target_name])
    if not has_outcome_shift(outcomes[start_index:], outcomes[:start_index], _MIN_OUTCOME_SHIFT):
        return None
    onset_index = int(is_labeled[: _find_onset(is_labeled, change_point)].sum())
    description = f'"{target_name}" is missing for {1 - is_labeled[change_point:].mean():.0%} of the rows'
    return Censoring(dataset.find_split_index(start_index), dataset.find_split_index(onset_index), description)


def _detect_default_labels(dataset: Dataset, target_name: str) -> Censoring | None:
    """Detect one value, such as 0 or "no", that displaces the other labels in the latest rows."""
    labels = dataset.frame[target_name]
    # Rows of equal time are always pooled: their order means nothing, and an export may sort them by label.
    tail_start = int(dataset.times.searchsorted(dataset.times[-_get_min_tail_length(len(dataset))]))
    default_label = labels[tail_start:].mode().sort()[0]
    _, time_indices, row_counts = np.unique(dataset.times, return_inverse=True, return_counts=True)
    rates_by_time = np.bincount(time_indices, (labels != default_label).to_numpy()) / row_counts
    rates = rates_by_time[time_indices]  # Of the labels other than the default, for each row.
    change_point = _find_change_point(rates, _MAX_OUTCOME_RATE_RATIO)
    if change_point is None or is_trend(dataset.times, rates, change_point):
        return None
    if is_recurring_outage(rates_by_time, max(1, time_indices[change_point])):
        return None
    description = (
        f'"{default_label}" in "{target_name}" goes from {1 - rates[:change_point].mean():.0%} of the rows '
        f"to {1 - rates[change_point:].mean():.0%}"
    )
    onset_index = _find_onset(rates, change_point)
    return Censoring(dataset.find_split_index(change_point), dataset.find_split_index(onset_index), description)


def has_outcome_shift(left_outcomes: np.ndarray, right_outcomes: np.ndarray, min_difference: float) -> bool:
    """Return whether some outcome's fraction differs between two samples. It is false if either is empty.

    Args:
        left_outcomes: One sample, as non-negative integers from `compute_outcome_indices`. Shape (left_count,).
        right_outcomes: The other sample. Shape (right_count,).
        min_difference: The absolute difference of fractions to exceed. The difference must also be significant in a
            two-proportion z-test.
    """
    left_count = len(left_outcomes)
    right_count = len(right_outcomes)
    if not left_count or not right_count:
        return False
    outcome_count = max(left_outcomes.max(), right_outcomes.max()) + 1
    left_fractions = np.bincount(left_outcomes, minlength=outcome_count) / left_count
    right_fractions = np.bincount(right_outcomes, minlength=outcome_count) / right_count
    pooled_fractions = (left_fractions * left_count + right_fractions * right_count) / (left_count + right_count)
    standard_errors = np.sqrt(pooled_fractions * (1 - pooled_fractions) * (1 / left_count + 1 / right_count))
    differences = np.abs(left_fractions - right_fractions)
    return bool((differences > np.maximum(min_difference, _MIN_Z_SCORE * standard_errors)).any())


def _get_min_tail_length(row_count: int) -> int:
    return max(_MIN_TAIL_ROW_COUNT, row_count // 200)


def _find_change_point(rates: np.ndarray, max_ratio: float) -> int | None:
    """Return the index in the last third of `rates` from which their mean is under `max_ratio` times the earlier mean.

    The result is the most significant such index, or None if there is none or an earlier window was nearly as low.
    """
    row_count = len(rates)
    candidates = np.arange(row_count * 2 // 3, row_count - _get_min_tail_length(row_count))
    rates_before, rates_after, z_scores = _compare_rates(rates, candidates)
    is_significant = (rates_after < max_ratio * rates_before) & (z_scores > _MIN_Z_SCORE)
    if not is_significant.any():
        return None
    change_point = int(candidates[np.argmax(np.where(is_significant, z_scores, 0))])
    tail_length = row_count - change_point
    cumulative_sums = np.append(0, rates.cumsum())
    window_sums = cumulative_sums[tail_length : change_point + 1] - cumulative_sums[: change_point + 1 - tail_length]
    lowest_earlier_rate = window_sums.min() / tail_length
    is_unprecedented = rates[change_point:].mean() < max(_MIN_UNPRECEDENTED_RATIO, max_ratio) * lowest_earlier_rate
    return change_point if is_unprecedented else None


def _find_onset(rates: np.ndarray, change_point: int) -> int:
    """Return the index where `rates` begin to decrease, by repeated binary segmentation before `change_point`."""
    onset = change_point
    while True:
        candidates = np.arange(len(rates) * 2 // 3, onset - _MIN_TAIL_ROW_COUNT)
        if not len(candidates):
            return onset
        z_scores = _compare_rates(rates[:onset], candidates).z_scores
        if z_scores.max() < _MIN_ONSET_Z_SCORE:
            return onset
        onset = int(candidates[z_scores.argmax()])


def _compare_rates(rates: np.ndarray, candidates: np.ndarray) -> _RateComparison:
    cumulative_sums = np.append(0, rates.cumsum())
    tail_lengths = len(rates) - candidates
    rates_before = cumulative_sums[candidates] / candidates
    rates_after = (cumulative_sums[-1] - cumulative_sums[candidates]) / tail_lengths
    standard_errors = np.sqrt(rates_before * (1 - rates_before) / tail_lengths + 1e-12)
    return _RateComparison(rates_before, rates_after, (rates_before - rates_after) / standard_errors)
