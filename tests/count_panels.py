"""Builders for panels of Poisson sales by item, and a small ensemble to fit on them.

A panel is a set of time series on one schedule, here one per item.
"""

import numpy as np
import polars as pl

import latewood as lw

ITEMS = ["apple", "bread", "cheese", "dates", "eggs", "flour", "grapes", "honey"]
# Each member overrides settings of the plan, which is the model's configuration. `derived=False` disables lag features
# and other derived features. Under `history` "season" or "ratio", the trees correct a seasonal base margin.
MEMBERS = [
    {"name": "forest", "settings": {"model": "forest"}},
    {"name": "plain", "settings": {"derived": False, "trend": "index"}},
    {"name": "season", "settings": {"history": "season"}},
    {"name": "ratio", "settings": {"history": "ratio", "loss": "poisson"}},
]


def build_panel(rates, interval="1w", seed=0):
    """Draw Poisson sales from `rates`, of shape (period_count, series_count). NaN leaves a row out."""
    generator = np.random.default_rng(seed)
    periods, series = np.indices(rates.shape).reshape(2, -1)
    days = pl.date_range(pl.date(2015, 1, 1), pl.date(2025, 1, 1), interval, eager=True)
    discounts = generator.uniform(0, 0.4, len(periods)).round(2)
    names = [*ITEMS, *map(str, range(rates.shape[1]))]
    expected = rates.ravel() * (0.8 + discounts)
    columns = {"day": days.gather(periods), "item": [names[index] for index in series], "discount": discounts}
    rows = pl.DataFrame(columns | {"sold": generator.poisson(np.nan_to_num(expected))})
    return rows.filter(~np.isnan(expected))


def fit_panel(rows, horizon_days=28, **settings):
    """Return an ensemble of `MEMBERS` fitted on `rows`. `settings` overrides fields of its plan."""
    plan = lw.Plan("sold", time=("day",), task="regression", entity=("item",), horizon_days=horizon_days)
    ensemble_settings = {
        "model": "blend",
        "members": MEMBERS,
        "history": "features",
        "features": {"series": [["item"]]},
    }
    return lw.fit(rows, plan.but(trees=8, most_rounds=30, boosting_rate=0.2, **ensemble_settings | settings), threads=1)


def split_last_periods(rows, period_count=3):
    cutoff = rows["day"].unique().sort()[-period_count]
    return rows.filter(pl.col("day") < cutoff), rows.filter(pl.col("day") >= cutoff)


def predict_item(model, rows, index):
    return model.predict(rows.filter(item=ITEMS[index]), interval=0.9)
