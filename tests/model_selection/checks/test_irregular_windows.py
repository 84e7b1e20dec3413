"""Tests of the detection of overlapping label windows in rows at irregular times."""

import numpy as np
import pytest

from tests.model_selection.checks.helpers import (
    DAY_COUNT,
    generate_autoregression,
    get_suggested_gap_days,
    sample_irregular_rows,
    sum_windows,
)


@pytest.mark.parametrize("has_time_of_day", [False, True])
@pytest.mark.parametrize("rate", [0.003, 0.008, 0.025])
def test_overlap_check_detects_event_window(rate, has_time_of_day):
    events = np.random.default_rng(0).random((400, DAY_COUNT + 90)) < rate
    frame = sample_irregular_rows(sum_windows(events, 90, 1) == 0, has_time_of_day=has_time_of_day)
    gap_days = get_suggested_gap_days(frame)
    assert 85 <= gap_days <= 115
    assert get_suggested_gap_days(frame, gap_days=90.0) is None
    assert get_suggested_gap_days(frame, gap_days=float(gap_days)) is None


@pytest.mark.parametrize(("customer_count", "window_days"), [(400, 90), (100, 30), (30, 14)])
def test_overlap_check_detects_window_sum(customer_count, window_days):
    """The suggested gap is the estimated window plus a 5% margin."""
    rng = np.random.default_rng(1)
    shape = (customer_count, DAY_COUNT + window_days)
    spend = (rng.random(shape) < 0.2) * rng.lognormal(3, 1, shape)
    frame = sample_irregular_rows(sum_windows(spend, window_days, 1))
    assert get_suggested_gap_days(frame, drop=("customer",)) == pytest.approx(1.05 * window_days, rel=0.12)


def test_overlap_check_accepts_other_serial_dependence():
    """Autoregression, seasonality, a shared episode and regime switches are not windows."""
    rng = np.random.default_rng(2)
    shape = (150, DAY_COUNT)
    days = np.arange(DAY_COUNT)
    noise = rng.normal(0, 0.1, shape)
    phases = rng.integers(0, 365, (shape[0], 1))
    series = [generate_autoregression(rng, coefficient, shape) for coefficient in (0.0, 0.95, 0.99, 1.0)]
    series += [np.sin(2 * np.pi * (days + shift) / length) + noise for length in (30, 365) for shift in (0, phases)]
    series += [(days % 90 < 20) + noise, (abs(days - 150) < 25) + noise]
    series += [(rng.random(shape) < 0.02).cumsum(axis=1) % 2]
    series += [np.take_along_axis(rng.normal(size=shape), (days + phases) // 91, axis=1)]
    for index, values in enumerate(series):
        for labels in (values, values > values.mean()):
            assert get_suggested_gap_days(sample_irregular_rows(labels, 4000)) is None, index
