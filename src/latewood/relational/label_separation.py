"""The probability that a real attribute's labels split groups into disjoint intervals of an observed statistic.

This tests a lookup column, such as a customer's tier, for having been cut from the observed mean of the target.
The null hypothesis is the attribute that is most likely to do so: its label fixes a group's expectation, and only
sampling error spreads the groups of a label. Any other spread within a label makes an overlap more likely.
"""

from math import erf, exp, lgamma

import numpy as np

_MIN_GROUPS_PER_LABEL = 3  # On average. Labels that nearly identify their group are disjoint in any case.
_MAX_CHANCE_PROBABILITY = 1e-5  # The probability that labels which are independent of the statistic are disjoint.
_Z_GRID = np.linspace(-6, 6, 97)  # In standard deviations.
_NORMAL_CDF = np.array([(1 + erf(z / 2**0.5)) / 2 for z in _Z_GRID])


def compute_separation_probability(labels: np.ndarray, observed: np.ndarray, errors: np.ndarray) -> float:
    """Return the probability of disjoint labels under the null hypothesis.

    It is 1 if the labels overlap in `observed`, or if the groups are too few to rule out chance.

    Args:
        labels: Each group's label, as consecutive integers from 0. Shape (group_count,).
        observed: Each group's statistic, such as its mean target. Shape (group_count,).
        errors: Its simulated sampling error. Shape (draw_count, group_count).
    """
    group_counts = np.bincount(labels)
    if not 2 <= len(group_counts) <= len(labels) / _MIN_GROUPS_PER_LABEL:
        return 1.0
    # Of the orderings of the groups, the fraction in which each label's groups are contiguous.
    log_chance = (
        lgamma(len(group_counts) + 1) + sum(lgamma(count + 1) for count in group_counts) - lgamma(len(labels) + 1)
    )
    if exp(log_chance) > _MAX_CHANCE_PROBABILITY:
        return 1.0
    order = np.argsort(observed)
    is_boundary = np.diff(labels[order]) != 0
    is_tied = np.isclose(observed[order][1:], observed[order][:-1], rtol=1e-9, atol=0)
    if is_boundary.sum() >= len(group_counts) or is_tied[is_boundary].any():
        return 1.0
    # For a normal error, the standard deviation is sqrt(pi / 2) times the mean absolute value.
    group_scales = np.sqrt(np.pi / 2) * np.abs(errors).mean(axis=0)
    # Medians, since in a skewed target a label's largest groups have far larger errors than those near its boundaries.
    centers = np.array([np.median(observed[labels == label]) for label in range(len(group_counts))])
    scales = np.array([np.median(group_scales[labels == label]) for label in range(len(group_counts))])
    scales = scales.clip(1e-9 * np.diff(observed[order])[is_boundary].min())
    grid_points = np.unique(centers[:, None] + scales[:, None] * _Z_GRID)
    # The distribution of the highest value of the labels so far, jointly with their being disjoint.
    masses = np.append(1.0, np.zeros(len(grid_points) - 1))
    for label in np.argsort(centers):
        cdf = np.interp((grid_points - centers[label]) / scales[label], _Z_GRID, _NORMAL_CDF)
        # Each mass counts from the start of its grid interval, which can only overstate the probability.
        lower_cdf = np.append(0.0, cdf[:-1])[masses > 0]
        cumulative = (cdf[:, None] - lower_cdf).clip(0) ** group_counts[label] @ masses[masses > 0]
        masses = np.diff(cumulative, prepend=0.0)
    return float(masses.sum())
