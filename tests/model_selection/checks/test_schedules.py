"""Tests that labels that are reset on a schedule are not mistaken for overlapping windows."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.model_selection.checks.helpers import (
    DAY_COUNT,
    build_panel,
    get_suggested_gap_days,
    sample_irregular_rows,
    sum_windows,
)


def generate_noisy_resets(period: float, shape: tuple[int, int]) -> list[np.ndarray]:
    """Return labels that are drawn anew every `period` steps, each with another kind of noise."""
    rng = np.random.default_rng(7)
    indices = (np.arange(shape[1]) + rng.integers(0, int(period), (shape[0], 1))) // period
    levels = np.take_along_axis(rng.normal(size=shape), indices.astype(int), axis=1)
    noise = rng.normal(size=shape)
    is_outlier = rng.random(shape) < 0.01
    return [
        (5 * levels + noise / 4).round(),
        levels + noise * is_outlier,
        (levels + noise / 30 > 0) * 1.0,
        ((levels > 0.5) ^ is_outlier) * 1.0,
        (levels > 1.2) * 1.0,
    ]


@pytest.mark.parametrize("is_staggered", [False, True])
def test_split_accepts_quarterly_price_reset(is_staggered):
    weeks, shops = np.indices((90, 40)).reshape(2, -1)
    prices = np.random.default_rng(0).integers(50, 90, (40, 10))[shops, (weeks + is_staggered * shops % 13) // 13]
    days = np.datetime64("2022-01-03") + (7 * weeks).astype("m8[D]")
    frame = pl.DataFrame({"day": days, "shop": shops, "price": prices})
    assert lw.split(frame, "price", time="day").fold.plan.gap_days == 0


@pytest.mark.parametrize("period", [7, 13, 30.44])
def test_overlap_check_accepts_noisy_resets(period):
    for index, labels in enumerate(generate_noisy_resets(period, (40, 300))):
        assert get_suggested_gap_days(build_panel(labels, 1)) is None, index


def test_overlap_check_accepts_noisy_resets_at_irregular_times():
    for index, labels in enumerate(generate_noisy_resets(91, (400, DAY_COUNT))):
        assert get_suggested_gap_days(sample_irregular_rows(labels)) is None, index


@pytest.mark.parametrize("window_days", [7, 14, 28])
@pytest.mark.parametrize("open_day_count", [5, 6])
def test_overlap_check_detects_window_despite_weekly_closures(window_days, open_day_count):
    sales = np.random.default_rng(8).poisson(5, (40, 300)) * (np.arange(300) % 7 < open_day_count)
    assert get_suggested_gap_days(build_panel(sum_windows(sales, window_days, 1), 1)) == window_days
