"""Panels, which are sets of time series on one schedule, and small models for the tests of forecasts.

A `Plan` is a model's configuration, and `but` returns a modified copy.
"""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl

import latewood as lw

DAYS = pd.date_range("2023-01-02", periods=120)
WEEKS = pd.date_range("2021-01-04", periods=64, freq="7D")
FOREST_PLAN = lw.Plan("sold", time=("time",), model="forest", trees=5)

SALES_START = date(2020, 1, 6)
HISTORY_WEEK_COUNT = 130
FORECAST_START = SALES_START + timedelta(weeks=HISTORY_WEEK_COUNT)
# Seasonal features for each series, and pooled by shop and by item.
SERIES_FEATURES = {"series": [["shop", "item"], ["shop"], ["item"]]}


def build_panel_by_time(times, series_count=4):
    """Return a pandas frame of shops whose sales are noise, ordered by time and then by shop."""
    rows = pd.DataFrame({"time": times}).merge(_build_shops(series_count), how="cross")
    return rows.assign(sold=np.random.default_rng(0).normal(100, 5, len(rows)))


def build_panel_by_series(times=WEEKS, series_count=4):
    """Return such a frame in the order of a forecast: by shop and then by time."""
    rows = _build_shops(series_count).merge(pd.DataFrame({"time": times}), how="cross")
    return rows.assign(sold=np.random.default_rng(0).normal(100, 5, len(rows)))


def _build_shops(count):
    return pd.DataFrame({"shop": list("abcdefgh"[:count])})


def add_price(rows):
    """Return `rows` with a random price that has a strong effect on sales."""
    prices = np.random.default_rng(1).uniform(1, 2, len(rows))
    return rows.assign(price=prices, sold=rows["sold"] - 50 * prices)


def split_rows(rows, period_count=4):
    """Return the history, and the last `period_count` periods without their target."""
    is_future = rows["time"].rank(method="dense", ascending=False) <= period_count
    return rows[~is_future].copy(), rows[is_future].drop(columns="sold")


def fit_forest(rows, **settings):
    return lw.fit(rows, FOREST_PLAN.but(trees=3).but(**settings), threads=1)


def get_finding_messages(rows, **options):
    """Return the messages that splitting `rows` reports, by finding code."""
    return {finding.code: finding.message for finding in lw.split(rows, "sold", time="time", **options).findings}


def list_times(forecast):
    return [pd.Timestamp(time) for time in forecast["time"].unique(maintain_order=True)]


def assert_same_predictions(forecast, expected):
    np.testing.assert_array_equal(forecast["prediction"], expected["prediction"])


def build_sales():
    """Return weekly Poisson sales of 4 items in 3 shops, up to 4 weeks from `FORECAST_START`.

    The mean depends on the shop's floor area, a seasonal cycle for each item, and a random promotion that adds 30%.
    """
    generator = np.random.default_rng(0)
    rows = [
        {
            "shop": shop,
            "item": item,
            "week": SALES_START + timedelta(weeks=week),
            "floor": 100 * len(shop),
            "promo": int(generator.random() < 0.3),
            "season": 1 + 0.5 * np.sin(week * item * 2 * np.pi / 52),
        }
        for week in range(HISTORY_WEEK_COUNT + 4)
        for shop in ("east", "north", "harbour")
        for item in (1, 2, 3, 4)
    ]
    frame = pl.DataFrame(rows)
    mean = frame["floor"] * frame["item"] * frame["season"] * (1 + 0.3 * frame["promo"]) / 10
    return frame.drop("season").with_columns(sold=generator.poisson(mean.to_numpy()))


def fit_regressor(frame, time=("week",), **settings):
    return lw.fit(frame, lw.Plan("sold", time=time, trees=5, task="regression").but(**settings))


PAST_SALES = build_sales().filter(pl.col("week") < FORECAST_START)
FUTURE_SALES = build_sales().filter(pl.col("week") >= FORECAST_START).sort("shop", "item", "week")  # 48 rows.
FUTURE_PROMOS = FUTURE_SALES.select("shop", "item", "week", "promo")
