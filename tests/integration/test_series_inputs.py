"""Tests of forecasts and related tables with UTC timestamps, outliers, absent periods and inconsistent attributes.

A panel is a set of time series on one schedule, here one per shop, and `forecast(n)` predicts the next n periods of
each. A related table is joined to it, and `known="always"` declares that its values are known in advance. `keep`
exempts a column from the checks that exclude columns. The option `absent` declares whether a period with no row is zero
or missing.
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw

FAST_OPTIONS = {"threads": 1, "trees": 8, "most_rounds": 30, "boosting_rate": 0.25, "test": 0}
WEEKS = pd.date_range("2021-01-04", periods=80, freq="7D")


def make_panel(series_count=4, dates=WEEKS):
    """Return a panel in which series `index` has mean 100 * (index + 1) and standard deviation 5."""
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({"date": dates, "shop": f"s{index}", "y": rng.normal(100 * (index + 1), 5, len(dates))})
        for index in range(series_count)
    ]
    return pd.concat(frames, ignore_index=True)


def train_panel(rows, **options):
    return lw.train(rows, "y", time="date", **FAST_OPTIONS, **options)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Tokyo"])
def test_monthly_totals_dated_by_local_midnight_in_utc_do_not_leak(zone):
    rng = np.random.default_rng(0)
    row_count = 1200
    seconds = np.sort(rng.integers(0, 400 * 86400, row_count))
    rows = pd.DataFrame({"date": pd.Timestamp("2023-01-01") + pd.to_timedelta(seconds, unit="s")})
    rows["customer"] = [f"c{index}" for index in rng.integers(0, 40, row_count)]
    rows["y"] = rng.normal(50, 10, row_count)
    months = rows["date"].dt.to_period("M").dt.start_time.dt.tz_localize(zone).dt.tz_convert("UTC")
    totals = rows.assign(month=months).groupby(["customer", "month"])["y"].mean().rename("average").reset_index()
    run = train_panel(rows, tables={"totals": totals})
    assert any("dated by its start" in str(finding) for finding in run.findings)
    # The target is noise with standard deviation 10, so a much lower RMSE would indicate leakage.
    assert run.valid_score > 9


def test_forecast_accepts_newer_related_rows(tmp_path):
    rows = make_panel()
    prices = rows[["date", "shop"]].assign(price=np.random.default_rng(1).uniform(1, 2, len(rows)))
    rows["y"] -= 50 * prices["price"]
    is_past = rows["date"] < WEEKS[-4]
    model = train_panel(rows[is_past], tables={"prices": {"file": prices[is_past], "known": "always"}}).model
    prices.to_csv(tmp_path / "prices.csv", index=False)
    expected = model.with_side_rows({"prices": prices}).forecast(4)["prediction"].to_list()
    assert model.forecast(4, tables={"prices": prices})["prediction"].to_list() == pytest.approx(expected)
    assert model.forecast(4, join=tmp_path / "prices.csv")["prediction"].to_list() == pytest.approx(expected)


def test_outlier_is_winsorized_to_the_range_of_its_own_series():
    rows = make_panel()
    rows.loc[len(WEEKS) - 1, "y"] *= 100  # The last value of the first series.
    assert train_panel(rows).model.forecast(1)["prediction"][0] == pytest.approx(100, abs=8)


@pytest.mark.parametrize("last_value", [None, "nroth"])
def test_forecast_tolerates_one_inconsistent_static_attribute_value(last_value):
    rows = make_panel(8)
    rows["region"] = np.where(rows["shop"] < "s4", "north", "south")
    rows.loc[len(WEEKS) - 1, "region"] = last_value
    predictions = train_panel(rows, keep="region").model.forecast(1)["prediction"].to_list()
    assert predictions == pytest.approx([100 * (index + 1) for index in range(8)], abs=15)


def test_train_requires_absent_option_for_revenue_with_many_gaps():
    rows = make_panel(6, pd.date_range("2023-01-01", periods=150))
    rng = np.random.default_rng(1)
    rows["y"] = rng.lognormal(5, 1.2, len(rows)).round(2)
    with pytest.raises(lw.LatewoodError, match="absent"):
        train_panel(rows[rng.random(len(rows)) < 0.55])


def test_forecast_tolerates_scattered_nulls_in_static_attribute():
    rows = make_panel(8)
    rows["region"] = np.where(rows["shop"] < "s4", "north", "south")
    rows.loc[::7, "region"] = None
    predictions = train_panel(rows, keep="region").model.forecast(1)["prediction"].to_list()
    assert predictions == pytest.approx([100 * (index + 1) for index in range(8)], abs=15)


def test_related_table_with_duplicate_row_is_inferred_as_lookup():
    shops = pd.DataFrame(
        {"shop": [f"s{index}" for index in range(8)], "opened": pd.date_range("2010-01-01", periods=8)}
    )
    run = train_panel(make_panel(8), tables={"shops": pd.concat([shops, shops.tail(1)])})
    assert any('"shops": a lookup' in str(finding) for finding in run.findings)
