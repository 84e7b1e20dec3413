"""Synthetic tables, and wrappers that run the leakage and label overlap checks on them."""

import re

import numpy as np
import polars as pl

import latewood as lw
from latewood.core.executor import Executor
from latewood.data.load import read_dataset
from latewood.io.options import ReadOptions
from latewood.model_selection.checks.label_overlap import check_label_overlap
from latewood.model_selection.checks.leakage import check_target_leakage
from latewood.training.prepare import resolve_plan

DAY_COUNT = 400
ROW_COUNT = 1000
RNG = np.random.default_rng(0)
# Independent columns, from which each test derives a target `y`.
ORDERS = pl.DataFrame(
    {
        "day": np.datetime64("2022-01-01") + np.arange(ROW_COUNT),
        "quantity": RNG.integers(1, 9, ROW_COUNT),
        "price": RNG.lognormal(2, 0.6, ROW_COUNT).round(2),
        "rate": RNG.lognormal(0, 0.5, ROW_COUNT).round(3),
        "noise": RNG.normal(size=ROW_COUNT),
    }
)
QUANTITY = pl.col("quantity")
PRICE = pl.col("price")
RATE = pl.col("rate")
NOISE = pl.col("noise")
TARGET = pl.col("y")
INDEX = pl.int_range(ROW_COUNT)


def check_leakage(frame: pl.DataFrame, **plan_options) -> list:
    """Run the target leakage check on column `y` of `frame`, and return its warnings."""
    dataset, plan, _ = read_dataset(frame, lw.Plan("y", time=("day",), **plan_options), ReadOptions())
    return check_target_leakage(dataset, resolve_plan(plan, dataset), Executor(1))


def get_suggested_gap_days(frame: pl.DataFrame, **plan_options) -> int | None:
    """Return the gap that the label overlap check suggests for column `y`, or None if the check passes."""
    dataset, plan, _ = read_dataset(frame, lw.Plan("y", time=("day",), **plan_options), ReadOptions())
    try:
        check_label_overlap(dataset, plan)
    except lw.LatewoodError as error:
        return int(re.search(r"gap\W+(\d+)d", error.remedy)[1])
    return None


def build_panel(labels: np.ndarray, step_days: int = 7) -> pl.DataFrame:
    """Return a row for each value of `labels`, shape (customer_count, period_count), that is not NaN."""
    series, periods = np.nonzero(~np.isnan(labels))
    days = np.datetime64("2021-01-04") + periods * step_days
    return pl.DataFrame({"customer": [f"c{index}" for index in series], "day": days, "y": labels[series, periods]})


def sample_irregular_rows(daily: np.ndarray, row_count: int = 8000, has_time_of_day: bool = False) -> pl.DataFrame:
    """Return rows at random times, with labels from `daily`, shape (customer_count, day_count)."""
    rng = np.random.default_rng(9)
    customers = rng.integers(0, len(daily), row_count)
    hours = rng.integers(0, DAY_COUNT * 24, row_count)
    times = np.datetime64("2021-01-04", "us") + (hours if has_time_of_day else hours // 24 * 24).astype("m8[h]")
    labels = daily[customers, hours // 24] * 1.0
    return pl.DataFrame({"customer": [f"c{index}" for index in customers], "day": times, "y": labels})


def sum_windows(daily: np.ndarray, window_days: int, step_days: int = 7) -> np.ndarray:
    """Return each customer's sum of `daily` over the next `window_days`, once every `step_days`."""
    return np.lib.stride_tricks.sliding_window_view(daily, window_days, axis=1).sum(axis=2)[:, ::step_days] * 1.0


def generate_autoregression(rng, coefficient: float, shape: tuple[int, int]) -> np.ndarray:
    """Return AR(1) series of `shape` (series_count, period_count). A `coefficient` of 1 gives random walks."""
    values = rng.normal(size=shape)
    for period in range(1, shape[1]):
        values[:, period] += coefficient * values[:, period - 1]
    return values
