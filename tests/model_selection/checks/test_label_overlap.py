"""Tests of the detection of overlapping label windows in rows at regular steps."""

import numpy as np
import polars as pl
import pytest

from tests.model_selection.checks.helpers import (
    build_panel,
    generate_autoregression,
    get_suggested_gap_days,
    sum_windows,
)


@pytest.mark.parametrize("rate", [0.002, 0.008, 0.025])
@pytest.mark.parametrize(("window_days", "step_days"), [(90, 7), (30, 7), (14, 7), (30, 1), (84, 28)])
def test_overlap_check_detects_event_window(rate, window_days, step_days):
    events = np.random.default_rng(0).random((400, window_days + 60 * step_days)) < rate
    labels = (sum_windows(events, window_days, step_days) == 0) * 1.0
    assert abs(get_suggested_gap_days(build_panel(labels, step_days)) - window_days) < step_days


@pytest.mark.parametrize("transform", [np.asarray, np.log1p, lambda sums: (sums > np.median(sums)) * 1.0])
@pytest.mark.parametrize(("window_days", "step_days"), [(90, 7), (31, 7), (28, 7), (30, 1)])
def test_overlap_check_detects_window_sum(transform, window_days, step_days):
    rng = np.random.default_rng(1)
    shape = (300, window_days + 70 * step_days)
    spend = (rng.random(shape) < 0.2) * rng.lognormal(3, 1, shape) * rng.lognormal(0, 0.3, (300, 1))
    labels = transform(sum_windows(spend, window_days, step_days))
    assert abs(get_suggested_gap_days(build_panel(labels, step_days)) - window_days) < step_days


@pytest.mark.parametrize("coefficient", [0.0, 0.6])
def test_overlap_check_detects_window_in_single_seasonal_series(coefficient):
    daily = generate_autoregression(np.random.default_rng(2), coefficient, (1, 900)) + 3 * (np.arange(900) % 7 > 4)
    assert get_suggested_gap_days(build_panel(sum_windows(daily, 30, 1), 1)) == 30


def test_overlap_check_detects_window_when_series_end_at_event():
    """The label is 1 in a customer's last 8 weeks, which is 56 days."""
    periods_left = np.random.default_rng(3).geometric(0.02, (500, 1)) - np.arange(40)
    labels = np.where(periods_left > 0, periods_left <= 8, np.nan)
    assert get_suggested_gap_days(build_panel(labels)) == 56


@pytest.mark.parametrize("entity", [(), ("customer",)])
def test_overlap_check_detects_window_in_staggered_series(entity):
    frame = build_panel(sum_windows(np.random.default_rng(6).poisson(1, (60, 300)), 56))
    offsets = pl.duration(days=11 * pl.col("customer").str.slice(1).cast(int))
    assert get_suggested_gap_days(frame.with_columns(pl.col("day") + offsets), entity=entity) == 56


def test_overlap_check_passes_with_sufficient_gap_or_keep():
    frame = build_panel(sum_windows(np.random.default_rng(4).poisson(1, (50, 500)), 90))
    assert get_suggested_gap_days(frame, gap_days=30.0) == 91  # 90 days, rounded up to 13 weeks.
    assert get_suggested_gap_days(frame, gap_days=90.0) is None
    assert get_suggested_gap_days(frame, keep=("y",)) is None


@pytest.mark.parametrize("shape", [(1, 1000), (8, 150), (300, 40)])
def test_overlap_check_accepts_other_serial_dependence(shape):
    """Autoregression, seasonality, a shared episode and regime switches are not windows."""
    rng = np.random.default_rng(5)
    periods = np.arange(shape[1])
    scales = rng.lognormal(0, 1, (shape[0], 1))
    noise = rng.normal(size=shape)
    series = [generate_autoregression(rng, coefficient, shape) for coefficient in (-0.5, 0.0, 0.5, 0.9, 1.0)]
    series += [3 * scales * np.sin(2 * np.pi * periods / length) + noise for length in (3, 4, 7, 12, 52)]
    series += [20 * scales * (periods % 7 > 4) + noise / 10, 20 * scales * (abs(periods - 20) < 4) + noise]
    series += [series[3].cumsum(axis=1), (rng.random(shape) < 0.1).cumsum(axis=1) % 2 * 1.0]
    for index, values in enumerate(series):
        for labels in (values, (values > values.mean()) * 1.0):
            assert get_suggested_gap_days(build_panel(labels)) is None, index
