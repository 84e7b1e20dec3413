"""Tests of panel inference, and that fitting, backtesting and updating agree on a panel's series and periods.

A panel is a table with one row for each series and period. Its entity is the set of columns that identifies a series,
here "shop". `absent="zero"` adds a row with target 0 for each period in which a series has none.

A `Plan` is a model's configuration, whose first argument names the target, and `but` returns a modified copy.
`history="features"` uses lags of the target as features. `forecast(1)` predicts the next period of every series.
`update` returns a model with more rows, which it holds in its `update_buffer`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import latewood as lw
from latewood.data.timeseries.panel import find_panel
from latewood.model_selection.splitters import build_backtest_folds

PLAN = lw.Plan("sold", time=("time",), model="forest", trees=3)
DAYS = pd.date_range("2023-01-02", periods=60)


def build_panel(times=DAYS):
    """Return one row of noisy sales for each of `times` and 3 shops."""
    table = pd.DataFrame({"time": times}).merge(pd.DataFrame({"shop": [1, 2, 3]}), how="cross")
    return table.assign(sold=np.random.default_rng(0).normal(100, 5, len(table)))


def test_find_panel_caches_by_dataset_and_inputs():
    dataset = lw.split(build_panel(), "sold", time="time").fold.train
    assert find_panel(dataset, PLAN) is find_panel(dataset, replace(PLAN, inputs=("shop",), trees=9))
    assert find_panel(dataset, replace(PLAN, drop=("shop",))) is None
    assert find_panel(dataset[:30], PLAN).period_count == 10


def test_entity_excludes_related_table_columns():
    # After the join, "city" identifies a series as well as "shop" does.
    shops = pd.DataFrame({"shop": [1, 2, 3], "city": ["Oslo", "Rome", "Bern"]})
    model = lw.fit(build_panel(), PLAN, tables={"shops": shops}, threads=1)
    assert model.forecast(1)["shop"].to_list() == [1, 2, 3]


def test_fit_inherits_absent_from_split():
    table = build_panel().drop(index=range(10, 100, 7))
    unfilled = lw.split(table, "sold", time="time").fold.train
    with pytest.raises(lw.LatewoodError, match="split without it"):
        lw.fit(unfilled, PLAN.but(absent="zero"), threads=1)
    filled = lw.split(table, "sold", time="time", absent="zero").fold.train
    for plan in (PLAN, PLAN.but(absent="zero")):
        fitted_plan = lw.fit(filled, plan, threads=1).plan
        assert (fitted_plan.absent, fitted_plan.entity) == ("zero", ("shop",))
    with pytest.raises(lw.LatewoodError, match="split without it"):
        lw.fit(filled, PLAN.but(absent="missing"), threads=1)


def test_zero_rows_correct_mistyped_attribute():
    table = build_panel().assign(region=lambda frame: np.where(frame["shop"] == 1, "north", "south"))
    # Shop 1 has no rows on the last 5 days, and its last row has a typo.
    table = table[(table["shop"] > 1) | (table["time"] < DAYS[-5])].copy()
    table.loc[table.index[table["shop"] == 1][-1], "region"] = "nroth"
    filled = lw.split(table, "sold", time="time", absent="zero", test=0).development_set.frame
    assert filled.filter(sold=0)["region"].to_list() == ["north"] * 5


@pytest.mark.parametrize(("alias", "horizon", "period_count"), [("W", "4w", 4), ("MS", "3mo", 3), ("B", "1w", 5)])
def test_backtest_fold_spans_one_horizon(alias, horizon, period_count):
    table = build_panel(pd.date_range("2010-01-01", periods=120, freq=alias, tz="Europe/Berlin"))
    split = lw.split(table, "sold", time="time", horizon=horizon, test=0)
    folds = build_backtest_folds(split.development_set, replace(split.fold.plan, task="regression"), 4)
    assert [len(fold.valid) for fold in folds] == [3 * period_count] * 4


def test_update_with_new_series_keeps_other_forecasts():
    table = build_panel().assign(sold=lambda frame: frame["sold"] + 400 * frame["shop"])
    is_new = table["time"] >= DAYS[-6]
    model = lw.fit(table[~is_new], PLAN.but(horizon_days=6), threads=1)
    new_series = table[is_new & (table["shop"] == 1)].assign(shop=4, sold=100.0)
    forecast = model.update(pd.concat([table[is_new], new_series])).forecast(1)
    expected = model.update(table[is_new]).forecast(1)
    assert forecast["prediction"][:3].to_list() == pytest.approx(expected["prediction"].to_list())


@pytest.mark.parametrize("regions", [("north", "south"), (7, 8)])
def test_update_separates_series_by_constant_entity_column(regions):
    table = build_panel().assign(region=regions[0])
    model = lw.fit(table, PLAN.but(entity=["region", "shop"], history="features"), threads=1)
    updated = model.update(table.tail(30).assign(region=regions[1]))
    expected = {(region, shop) for region in regions for shop in (1, 2, 3)}
    assert set(updated.forecast(1).select("region", "shop").rows()) == expected


def test_update_raises_when_undeclared_constant_column_changes():
    table = build_panel().assign(region="north")
    model = lw.fit(table[:150], PLAN, threads=1).update(table[150:])
    with pytest.raises(lw.LatewoodError, match=r'constant in training.*\n.*entity=\["region", "shop"\]'):
        model.update(table[150:].assign(region="south"))
    # A difference in letter case is not a change, so these rows correct the 30 buffered ones.
    assert len(model.update(table[150:].assign(region="NORTH", sold=1.0)).update_buffer.buffered_rows) == 30


def test_single_series_keeps_declared_entity():
    table = build_panel()
    single_series = table[table["shop"] == 1]
    model = lw.fit(single_series[:50], PLAN.but(entity=["shop"], history="features"), threads=1)
    assert model.forecast(1)["shop"].to_list() == [1]
    updated = model.update(table[table["time"] >= DAYS[50]])
    assert len(updated.update_buffer.buffered_rows) == 30
    assert updated.forecast(1)["shop"].to_list() == [1, 2, 3]
