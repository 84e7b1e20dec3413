"""Trends and recurring outages are not mistaken for censored labels, and do not hide them.

Labels are censored if the latest outcomes have not occurred yet, so that the outcome rate falls toward 0 at the end of
the table. `lw.split` then raises an error with the code "labels-not-in". An outage is a run of zeros in the target. In
every test, `expected` is whether the table is rejected.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw

TIMES = np.linspace(0, 1, 6000)  # Each row's time, as a fraction of the table's span.


def is_rejected_as_censored(labels):
    """Return whether `split` raises the censoring error for hourly rows with these `labels`."""
    times = np.datetime64("2022-01-01", "us") + np.arange(len(labels)).astype("m8[h]")
    try:
        lw.split(pl.DataFrame({"time": times, "x": np.arange(len(labels)) % 7, "y": labels}), "y", time="time")
    except lw.LatewoodError as error:
        assert "labels-not-in" in error.problem
        return True
    return False


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        # Trends: linear, exponential and logistic.
        (0.6 - 0.57 * TIMES, False),
        (0.05 + 0.9 * TIMES, False),
        (0.6 * np.exp(-4 * TIMES), False),
        (1 / (1 + np.exp(10 * TIMES - 5)), False),
        # Censoring: gradual, then abrupt after a trend.
        (0.3 * np.minimum(1, 2 - 2 * TIMES), True),
        (1 - np.exp(2 * TIMES - 2), True),
        ((0.6 - 0.5 * TIMES) * (TIMES < 0.9), True),
        (0.6 * np.exp(-4 * TIMES) * (TIMES < 0.7), True),
    ],
)
def test_split_accepts_trend_and_rejects_censoring(rates, expected):
    assert is_rejected_as_censored(np.random.default_rng(0).random(len(rates)) < rates) == expected


@pytest.mark.parametrize("seed", range(5))
def test_split_rejects_censored_rare_outcome_without_deadline(seed):
    rates = 1 - np.exp(0.3 * (TIMES - 1))  # A constant hazard, censored at the last row: nearly a straight line.
    assert is_rejected_as_censored(np.random.default_rng(seed).random(len(rates)) < rates)


def test_split_rejects_gradual_censoring_of_trend():
    times = np.linspace(0, 1, 30_000)  # At 6,000 rows, the shortfall is within two standard errors.
    rates = 0.8 * np.exp(-2 * times) * np.minimum(1, 7 - 7 * times)
    assert is_rejected_as_censored(np.random.default_rng(0).random(len(rates)) < rates)


@pytest.mark.parametrize(
    ("earlier_lengths", "last_length", "expected"),
    [((3, 8, 25), 120, False), ((), 120, True), ((3, 8, 25), 400, True), ((10, 10, 10, 10), 80, True)],
)
def test_split_accepts_final_outage_only_if_it_resembles_earlier_ones(earlier_lengths, last_length, expected):
    # The last outage is rejected if it has no precedent, is over 10 times the longest earlier one, or is far outside
    # the spread of the earlier lengths.
    labels = np.random.default_rng(0).lognormal(5, 0.5, 1500)
    for index, length in enumerate(earlier_lengths, 1):
        labels[200 * index : 200 * index + length] = 0
    labels[-last_length:] = 0
    assert is_rejected_as_censored(labels) == expected
