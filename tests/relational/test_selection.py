"""Tests of `relational/selection.py`: noise adds no column, and a useful self-join is reported.

The `shop` fixture has 900 orders and two related tables: dated "payments", and "customers", a lookup with no time. An
order's "spend" is its customer's payments of the last 31 days, plus 25 for the gold tier, plus noise. Its "x" is
random. `SPEND_PLAN` is a `Plan` (a model's configuration) for "spend" by "day", and `but` returns a modified copy.
`lw.split` joins the related tables and splits the rows, without fitting a model. It retains only the aggregates that
help to predict the target. A self-join, `context=True`, aggregates the main table's own earlier rows.
"""

import numpy as np
import polars as pl

import latewood as lw
from latewood.relational.selection import detect_self_join_gain
from tests.relational.helpers import SPEND_PLAN, to_dates


def test_select_aggregates_rejects_table_of_noise(shop):
    noise = shop.tables["payments"].with_columns(pl.col("customer_id", "amount").shuffle(1))
    split = lw.split(shop.orders, plan=SPEND_PLAN.but(target="x"), tables={"noise": noise})
    assert split.fold.plan.tables[0].aggregates == ()


def test_select_aggregates_rejects_noise_that_identifies_key():
    """A random value per customer predicts the target only by standing in for the customer column."""
    rng = np.random.default_rng(0)
    customers = rng.integers(0, 300, 3000)
    customer_effects = rng.normal(size=300)
    spend = customer_effects[customers] + rng.normal(0, 0.3, 3000)
    orders = pl.DataFrame({"day": to_dates(range(3000)), "customer": customers, "spend": spend})
    noise = pl.DataFrame({"customer": range(300)} | {f"n{index}": rng.random(300) for index in range(20)})
    assert lw.split(orders, plan=SPEND_PLAN, join=noise).fold.plan.tables[0].aggregates == ()


def test_detect_self_join_gain_reports_only_lagged_signal():
    rng = np.random.default_rng(0)
    rain = rng.normal(size=1000)
    noise = rng.normal(size=1000)
    frame = pl.DataFrame({"day": to_dates(range(1000)), "rain": rain, "spend": noise})
    dataset = lw.split(frame, plan=SPEND_PLAN, test=0).development_set
    plan = SPEND_PLAN.but(inputs=["rain"])
    residuals = np.roll(rain, 1) + noise  # The previous day's rain explains half of their variance.
    assert "context=True" in detect_self_join_gain(dataset, residuals[None], plan)[0].message
    assert detect_self_join_gain(dataset, noise[None], plan) == []
