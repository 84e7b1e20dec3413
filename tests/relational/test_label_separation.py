"""Tests of `relational/label_separation.py`: its probability against simulation, and the labels that it flags.

A lookup table's label, such as a customer's tier, leaks if it was cut from each key's observed mean target. The sign of
this is separation: the labels' ranges of that mean do not overlap. The probability is that of separation for a real
attribute, whose label fixes only the expectation.
"""

import numpy as np
import pytest

from latewood.relational.columns import ColumnArray
from latewood.relational.label_separation import compute_separation_probability
from latewood.relational.target_aggregates import find_target_aggregates


@pytest.mark.parametrize("distance", [3.0, 4.0, 6.0])
def test_separation_probability_bounds_simulated_frequency(distance):
    """Simulate four labels of six keys each, with expectations `distance` standard errors apart."""
    labels = np.arange(4).repeat(6)
    draws = np.random.default_rng(0).normal(distance * labels, 1, (100_000, 24)).reshape(-1, 4, 6)
    expected = np.mean((draws.max(axis=2)[:, :-1] < draws.min(axis=2)[:, 1:]).all(axis=1))
    errors = np.full((1, 24), np.sqrt(2 / np.pi))  # The mean absolute value of a standard normal error.
    assert expected - 0.005 <= compute_separation_probability(labels, distance * labels, errors) <= 1.5 * expected


def is_flagged(scores, keys, target):
    """Return whether the quartiles of `scores`, one for each key, are reported as computed from `target`."""
    quartiles = scores.argsort().argsort() * 4 // len(scores)
    columns = {"tier": ColumnArray("text", quartiles.astype(float), ("a", "b", "c", "d"))}
    return bool(find_target_aggregates(columns, ["tier"], keys, target))


@pytest.mark.parametrize("key_count", [24, 30, 40])
def test_quartiles_of_the_observed_mean_are_flagged(key_count):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, key_count, 1200)
    for _ in range(5):
        target = rng.normal(size=1200)
        assert is_flagged(np.bincount(keys, target) / np.bincount(keys), keys, target)


@pytest.mark.parametrize("effect_std", [0.2, 0.5, 1.0, 3.0])
@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_quartiles_of_the_true_expectation_are_not_flagged(effect_std, transform):
    rng = np.random.default_rng(0)
    keys = rng.integers(0, 24, 600)
    for _ in range(10):
        expectations = rng.normal(0, effect_std, 24)
        assert not is_flagged(expectations, keys, transform(rng.normal(expectations[keys])))
