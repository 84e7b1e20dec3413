"""Tests for causes other than label censoring of an outcome rate that is low in the latest rows of a table.

The causes are a long-run trend, and an outage (a run of near-zero values) like earlier ones in the same series.
"""

from typing import NamedTuple

import numpy as np

_MIN_Z_SCORE = 3.0  # For a decreasing slope, and for an outage that is too long.
_MIN_COLLAPSE_Z_SCORE = 2.0  # For a final rate below the extrapolated one.
_MIN_SHAPE_Z_SCORE = 2.0  # For curvature, and for a positive rate at the last time.
_MIN_TREND_RATIO = 0.7  # Of the final rate to the extrapolated one.
_TAIL_FRACTIONS = (0.05, 0.1, 0.2, 0.33)  # Of the rows: the tail lengths that are tested for a collapse.
_VANISHED_RATIO = 0.03  # Of the final rate to that of as many rows just before.
_MIN_PREVIOUS_COUNT = 15  # The outcomes that those earlier rows need for the ratio to count.
_MIN_FINAL_RATIO = 0.02  # Of the rate at the last time to the mean over the later half of the rows.
_MIN_AUTOCORRELATION = 0.5  # Of the outage indicator, at a lag of one time.
_MAX_OUTAGE_LEVEL = 0.1  # Relative to the mean rate.
_MAX_OUTAGE_RATIO = 10  # Of the last outage's length to the longest earlier one's.


class _Extrapolation(NamedTuple):
    """The mean rate that a least-squares line predicts for a tail, its standard error, and the line's z-score."""

    mean: float
    standard_error: float
    slope_z_score: float


def is_trend(times: np.ndarray, rates: np.ndarray, start: int) -> bool:
    """Return whether the low `rates` from index `start` on continue an earlier decrease, and do not end at 0.

    Args:
        times: Each row's time in seconds, ascending.
        rates: For each row, the fraction of the rows of its time that have the outcome.
        start: The index of the first row with a low rate.
    """
    if _extrapolate_rate(times, rates, start).slope_z_score > -_MIN_Z_SCORE:
        return False
    tail_lengths = [len(rates) - start, *(int(fraction * len(rates)) for fraction in _TAIL_FRACTIONS)]
    if any(_is_collapse(times[-5 * length :], rates[-5 * length :], length) for length in tail_lengths):
        return False
    middle = len(rates) // 2
    if _is_convex(times, rates) or _is_convex(times[middle:], rates[middle:]):
        return True  # A convex rate levels off, whereas a censored rate decreases ever faster.
    return not _is_proportional_to_age(times[-1] - times[middle:], rates[middle:])


def _is_collapse(times: np.ndarray, rates: np.ndarray, tail_length: int) -> bool:
    """Return whether the last `tail_length` of `rates` are near 0, or far below the line through the others."""
    start = len(rates) - tail_length
    tail_rate = rates[start:].mean()
    previous_rates = rates[start - tail_length : start]
    if previous_rates.sum() >= _MIN_PREVIOUS_COUNT and tail_rate < _VANISHED_RATIO * previous_rates.mean():
        return True
    expected_rate, standard_error, _ = _extrapolate_rate(times, rates, start)
    lower_bound = expected_rate - _MIN_COLLAPSE_Z_SCORE * standard_error
    return bool(tail_rate < min(_MIN_TREND_RATIO * expected_rate, lower_bound))


def _extrapolate_rate(times: np.ndarray, rates: np.ndarray, start: int) -> _Extrapolation:
    """Fit a line to `rates` before index `start`, and predict their mean from there on."""
    offsets = times - times[:start].mean()
    sum_of_squares = offsets[:start] @ offsets[:start] or np.inf
    mean_rate = rates[:start].mean()
    slope = offsets[:start] @ rates[:start] / sum_of_squares
    tail_offset = offsets[start:].mean()
    expected_rate = np.clip(mean_rate + slope * tail_offset, 0, 1)
    row_variance = mean_rate * (1 - mean_rate)
    line_variance = row_variance * (tail_offset**2 / sum_of_squares + 1 / start)
    tail_variance = expected_rate * (1 - expected_rate) / (len(rates) - start)
    slope_standard_error = np.sqrt(row_variance / sum_of_squares) or 1.0
    return _Extrapolation(expected_rate, np.sqrt(line_variance + tail_variance), slope / slope_standard_error)


def _is_convex(times: np.ndarray, rates: np.ndarray) -> bool:
    """Return whether `rates` are significantly higher far from the mean time than a line through them is."""
    if times[0] == times[-1]:
        return False
    standardized = (times - times.mean()) / times.std()
    # The quadratic term, made orthogonal to the intercept and the slope.
    curvatures = standardized**2 - 1 - standardized * np.mean(standardized**3)
    return bool(rates @ curvatures > _MIN_SHAPE_Z_SCORE * np.sqrt(rates @ curvatures**2))


def _is_proportional_to_age(ages: np.ndarray, rates: np.ndarray) -> bool:
    """Return whether `rates` may reach 0 just at age 0, as those of an outcome with no deadline do under censoring.

    Censoring is the null hypothesis, so a table with too few outcomes to decide counts as censored.
    """
    if not ages.any():
        return False
    relative_ages = ages / ages.mean()
    # The one-sided score test of a line's intercept, under a Poisson likelihood.
    scores = (1 - relative_ages) / (_MIN_FINAL_RATIO + (1 - _MIN_FINAL_RATIO) * relative_ages)
    return bool(rates @ scores < _MIN_SHAPE_Z_SCORE * np.sqrt(rates @ scores**2))


def is_recurring_outage(rates: np.ndarray, start: int) -> bool:
    """Return whether `rates` were low in earlier runs too, whose lengths make the run from `start` on plausible.

    Args:
        rates: For each distinct time, the fraction of its rows that have the outcome.
        start: The index of the first time with a low rate.
    """
    is_low = rates[:start] < _MAX_OUTAGE_LEVEL * rates[:start].mean()
    is_low = is_low[: np.flatnonzero(~is_low)[-1] + 1]  # A run that reaches `start` is part of the last one.
    edges = np.flatnonzero(np.diff(is_low, prepend=False, append=False))
    lengths = edges[1::2] - edges[::2]
    if len(lengths) < 2:
        return False
    # The autocorrelation of a two-state Markov chain. Independent rows form runs too, but those are not outages.
    autocorrelation = 1 - len(lengths) / is_low.sum() - len(lengths) / (~is_low).sum()
    log_lengths = np.log(lengths)
    max_length = np.exp(log_lengths.mean() + _MIN_Z_SCORE * log_lengths.std(ddof=1))
    is_plausible = len(rates) - len(is_low) <= min(max_length, _MAX_OUTAGE_RATIO * lengths.max())
    return bool(autocorrelation > _MIN_AUTOCORRELATION and is_plausible)
