"""Tests of `relational/forecast.py`: a forecast reads no related row from after its origin, in scoring or in use.

The origin is the last time that is known when the forecast is made. A related table adds features to the main table, so
training delays its rows by the horizon. `lw.split` joins the related tables and splits the rows, without fitting a
model. `development_set` is all rows but the test set, which `test=0` disables. A `Plan` is a model's configuration,
`but` returns a modified copy, and `keep` forces a feature to be selected. `model.forecast(n)` returns `n` periods for
each shop.
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAST_VISITS = "traffic: last visits"
PLAN = lw.Plan("sales", time=("time",), keep=(LAST_VISITS,), trees=5)


def build_panel(frequency, period_count=70):
    """Return the sales of three shops, and a related table whose visits are the index of their period plus 0.5."""
    times = pd.date_range("2015-01-01", periods=period_count, freq=frequency)
    rows = pd.DataFrame({"time": times.repeat(3), "shop": ["north", "south", "east"] * period_count})
    traffic = rows.assign(visits=np.arange(period_count).repeat(3) + 0.5)
    return rows.assign(sales=np.random.default_rng(0).normal(50, 5, len(rows))), {"traffic": traffic}


@pytest.mark.parametrize(
    ("frequency", "horizon"), [("h", "4h"), ("D", "4d"), ("W-THU", "4w"), ("MS", "4mo"), ("ME", "4mo"), ("QS", "1y")]
)
def test_horizon_delays_related_rows_to_forecast_origin(frequency, horizon):
    rows, tables = build_panel(frequency)
    dataset = lw.split(rows, plan=PLAN, tables=tables, horizon=horizon, test=0).development_set
    expected = tables["traffic"]["visits"].shift(3 * 4)  # Three shops, and a horizon of four periods.
    np.testing.assert_array_equal(dataset.frame[LAST_VISITS].to_numpy(), expected)


def test_forecast_rejects_period_without_related_rows():
    rows, tables = build_panel("W-THU")
    model = lw.fit(rows, PLAN.but(horizon_days=28), tables=tables, threads=1)
    assert len(model.forecast(4)) == 3 * 4
    with pytest.raises(lw.LatewoodError, match=r'(?s)"traffic".*horizon=4'):
        model.forecast(5)


def test_forecast_accepts_shorter_horizon_newer_rows_or_longer_delay():
    rows, tables = build_panel("W-THU")
    model = lw.fit(rows, PLAN, tables=tables, threads=1)
    with pytest.raises(lw.LatewoodError, match="horizon=1"):
        model.forecast(8)
    assert len(model.forecast(1)) == 3
    # `with_side_rows` adds newer related rows. The eighth week reads the seventh, so 70 + 7 weeks suffice.
    assert len(model.with_side_rows(build_panel("W-THU", 77)[1]).forecast(8)) == 3 * 8
    delayed_model = lw.fit(rows, PLAN, tables={"traffic": {"file": tables["traffic"], "delay": "8w"}}, threads=1)
    assert len(delayed_model.forecast(8)) == 3 * 8


@pytest.mark.parametrize("settings", [{"delay": 0}, {"known": "always"}])
def test_horizon_does_not_override_declared_availability(settings):
    rows, tables = build_panel("D")
    tables = {"traffic": {"file": tables["traffic"], **settings}}
    dataset = lw.split(rows, plan=PLAN, tables=tables, horizon="4d", test=0).development_set
    # The last row is in period 69. It reads that period if the table is "always" known, and otherwise the previous one.
    assert dataset.frame[LAST_VISITS][-1] == (69.5 if "known" in settings else 68.5)


def test_forecast_self_joins_future_rows_like_predict():
    rows, _ = build_panel("D")
    rows["ads"] = np.random.default_rng(1).uniform(0, 10, len(rows))
    rows["sales"] += 3 * rows["ads"].shift(3, fill_value=5)
    # `entity` identifies a series, and `context=True` joins the table to its own earlier rows, which have the previous
    # day's ads.
    plan = lw.Plan("sales", time=("time",), entity=("shop",), context=True, trees=5)
    model = lw.fit(rows[:-15], plan, threads=1)
    future = rows[-15:].drop(columns="sales").sort_values(["shop", "time"])
    assert model.forecast(5, future=future)["prediction"].to_list() == model.predict(future)["prediction"].to_list()
