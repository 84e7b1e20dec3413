"""Tests that forecasting accepts common forms of panels (one series per entity), related tables and horizons.

A `Plan` is a model's configuration, and `but` returns a modified copy. `absent="zero"` means that a day with no row
sold nothing. A related table with an empty `key` is joined by time alone, and `known="always"` declares that its values
are known in advance. `forecast(n)` predicts the next n periods of each series.
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw

DAYS = pd.date_range("2023-01-02", periods=120)
PLAN = lw.Plan("sold", time=("day",), model="forest", trees=3, horizon_days=98)


def make_daily_sales(shop_count=3):
    """Return one row per day and shop. `sold` is Poisson with mean 50 times the square of the shop's number."""
    rows = pd.DataFrame({"day": DAYS}).merge(pd.DataFrame({"shop": np.arange(shop_count) + 1}), how="cross")
    return rows.assign(sold=np.random.default_rng(0).poisson(50 * rows["shop"] ** 2).astype(float))


def test_fit_infers_entity_of_sparse_panel_with_redundant_columns():
    items = pd.DataFrame({"item": list("abcd"), "category": list("xxyy"), "rate": [0.5, 5, 0.7, 0.2]})
    rows = make_daily_sales(2).merge(items, how="cross")
    rows["sold"] = np.random.default_rng(0).poisson(rows.pop("rate"))
    # `category` and the constant columns are not needed to identify a series. Days without sales have no row.
    rows = rows.assign(country="DE", currency="EUR", channel="retail")[rows["sold"] > 0]
    forecast = lw.fit(rows, PLAN.but(absent="zero"), threads=1).forecast(1)
    assert sorted(forecast.select("shop", "item").rows()) == [(shop, item) for shop in (1, 2) for item in "abcd"]


def test_leakage_check_accepts_series_whose_name_changes():
    rows = make_daily_sales(20)
    # `name` almost determines the shop, and therefore most of the target, but it is not leakage.
    rows["name"] = [f"{chr(96 + shop)} street" for shop in rows["shop"]]
    rows.loc[(rows["shop"] == 3) & (rows["day"] > DAYS[60]), "name"] = "market square"
    plan = PLAN.but(entity=("shop",))
    assert lw.fit(rows, plan, threads=1).forecast(1).height == 20
    with pytest.raises(lw.LatewoodError, match="target-leak"):
        lw.fit(rows.assign(revenue=3 * rows["sold"]), plan, threads=1)


def test_forecast_matches_unnamed_related_frames_by_columns():
    rows = make_daily_sales()
    rng = np.random.default_rng(1)
    weather_frames = {name: pd.DataFrame({"day": DAYS, name: rng.normal(size=len(DAYS))}) for name in ("heat", "rain")}
    rows["sold"] += 100 * np.repeat(weather_frames["heat"]["heat"] + weather_frames["rain"]["rain"], 3).to_numpy()
    tables = {
        name: {"file": frame[:100], "key": [], "time": "day", "known": "always"}
        for name, frame in weather_frames.items()
    }
    run = lw.train(rows[:300], "sold", time="day", tables=tables, test=0, model="forest", trees=3, threads=1)
    expected = run.model.forecast(7, tables=weather_frames)
    assert run.model.forecast(7, join=list(weather_frames.values())).equals(expected)
    with pytest.raises(lw.LatewoodError, match="two related tables are called"):
        lw.fit(rows, PLAN, join=list(weather_frames.values()), threads=1)


def test_forecast_treats_float_horizon_as_period_count():
    rows = make_daily_sales()
    model = lw.fit(rows.assign(day=DAYS[0] + 7 * (rows["day"] - DAYS[0])), PLAN, threads=1)
    assert model.forecast(14.0).height == 14 * 3
    with pytest.raises(lw.LatewoodError, match="not an integer count"):
        model.forecast(2.5)


def test_forecast_beyond_unevaluated_test_set_suggests_test_command():
    rows = make_daily_sales().assign(promotion=np.random.default_rng(1).integers(2, size=360))
    rows["sold"] *= 1 + rows["promotion"]
    run = lw.train(rows[:339], "sold", time="day", horizon="7d", model="forest", trees=3, threads=1)
    with pytest.raises(lw.LatewoodError, match="latewood test"):
        run.model.forecast(future=rows[339:])
