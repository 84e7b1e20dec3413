"""The rows that `forecast` builds give the same predictions as the true future rows.

`forecast` fills in the time, the static columns (constant within a series) and the functions of the date. Any other
input is a covariate, which must be passed in `future`. `model.columns` lists the inputs that a model uses, and `keep`
stops the checks of a fit from excluding a column.

The fixture `sales_model` is fitted on weekly sales of 12 series (3 shops by 4 items), one of which has ended.
`FUTURE_SALES` has the 48 rows of the next 4 weeks, and `FUTURE_PROMOS` only their keys and the covariate `promo`. The
`build_panel_*` helpers return a panel: one row per `time` and `shop` (4 shops by default), with noise as the target
`sold`. `split_rows` returns the history, and the last periods (4 by default) without their target.
"""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from tests.model.forecast.helpers import (
    DAYS,
    FORECAST_START,
    FOREST_PLAN,
    FUTURE_PROMOS,
    FUTURE_SALES,
    PAST_SALES,
    WEEKS,
    assert_same_predictions,
    build_panel_by_series,
    build_panel_by_time,
    build_sales,
    fit_forest,
    fit_regressor,
    split_rows,
)

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")


def test_forecast_matches_predict_on_true_rows(sales_model, tmp_path):
    sales_model.save(tmp_path / "m.lw")
    forecast = lw.load(tmp_path / "m.lw").forecast(
        "4w", future=FUTURE_PROMOS.sample(fraction=1, shuffle=True), interval=0.8
    )
    assert forecast.select("shop", "item", "week").equals(FUTURE_SALES.select("shop", "item", "week"))
    assert forecast.drop("shop", "item", "week").equals(sales_model.predict(FUTURE_SALES, interval=0.8))
    assert (forecast["prediction"] - FUTURE_SALES["sold"]).abs().mean() < 0.15 * FUTURE_SALES["sold"].mean()


def test_future_rows_predict_equally_as_records_and_contributions_add_up(sales_model):
    predictions = sales_model.predict(FUTURE_SALES)["prediction"]
    assert [sales_model.predict(row)["prediction"] for row in FUTURE_SALES[:5].to_dicts()] == predictions[:5].to_list()
    for shap in (False, True):
        explanations = sales_model.explain(FUTURE_SALES, shap=shap)
        np.testing.assert_allclose(explanations.base_values + explanations.contribution_matrix.sum(axis=1), predictions)


def test_forecast_requires_covariate_unless_dropped_in_training(sales_model):
    with pytest.raises(lw.LatewoodError, match='needs "promo"'):
        sales_model.forecast("4w")
    assert fit_regressor(PAST_SALES, drop=["promo"]).forecast(4).height == 48


def test_month_column_is_derived_from_time():
    frame = build_sales().drop("promo").with_columns(month=pl.col("week").dt.month())
    model = fit_regressor(frame.filter(pl.col("week") < FORECAST_START))
    future_rows = frame[-48:].sort("shop", "item", "week")
    assert "month" in model.columns
    assert model.forecast("4w")["prediction"].equals(model.predict(future_rows)["prediction"])


def test_calendar_columns_are_derived_from_time():
    rows = build_panel_by_time(pd.date_range("2021-01-01", "2023-03-05"), 1).drop(columns="shop")
    dates = rows["time"].dt
    rows = rows.assign(
        week=dates.isocalendar().week.astype(int),
        quarter="Q" + dates.quarter.astype(str),
        name=dates.day_name(),
        is_weekend=dates.weekday > 4,
        is_month_end=dates.is_month_end,
        fiscal_month=(dates.month + 8) % 12 + 1,
    )
    model = fit_forest(rows[:-40], trees=10)
    assert len(model.columns) > 4
    assert model.forecast(40)["prediction"].equals(model.predict(pl.from_pandas(rows[-40:]))["prediction"])


def test_rare_event_is_not_derived_from_time():
    rows = build_panel_by_time(DAYS).assign(strike=lambda frame: (frame["time"] == DAYS[50]).astype(int))
    with pytest.raises(lw.LatewoodError, match='needs "strike"'):
        fit_forest(rows.assign(sold=rows["sold"] - 90 * rows["strike"])).forecast(1)


@pytest.mark.parametrize(
    ("times", "offset"),
    [
        (WEEKS, pd.Timedelta(days=6)),
        (WEEKS, -pd.Timedelta(days=364)),
        (WEEKS, pd.offsets.QuarterEnd(0)),
        (pd.date_range("2018-01-01", periods=50, freq="MS"), pd.offsets.MonthEnd(0)),
        (pd.date_range("2018-01-15", periods=50, freq=pd.DateOffset(months=1)), pd.DateOffset(months=1)),
        (pd.date_range("2023-01-01", periods=93), pd.offsets.Week(weekday=5)),
        (pd.date_range("2023-01-01", periods=93, freq="h"), pd.Timedelta(minutes=59)),
    ],
)
def test_date_column_with_fixed_offset_is_derived_from_time(times, offset):
    rows = build_panel_by_series(times, 2)
    rows["period_end"] = [time + offset for time in rows["time"]]
    rows["end_day"] = rows["period_end"].dt.day if isinstance(offset, pd.Timedelta) else 0
    history, future = split_rows(rows)
    history.loc[5, "period_end"] = None  # One missing value must not hide the relation.
    model = lw.fit(history, FOREST_PLAN, threads=1)
    assert "period_end" in model.columns
    assert_same_predictions(model.forecast(4), model.predict(future))


def test_date_column_with_random_delay_requires_future():
    rows = build_panel_by_series(series_count=1)
    rows["delivered"] = rows["time"] + pd.to_timedelta(np.random.default_rng(0).integers(5, 7, len(rows)), "D")
    with pytest.raises(lw.LatewoodError, match='needs "delivered"'):
        lw.fit(rows, FOREST_PLAN, threads=1).forecast(1)


@pytest.mark.parametrize("series_count", [2, 8])
@pytest.mark.parametrize(("name", "changed_value"), [("region", "nroth"), ("region", None), ("area", 1000.5)])
def test_static_value_changed_only_in_last_row_is_ignored(series_count, name, changed_value):
    rows = build_panel_by_series(series_count=series_count)
    is_first_half = rows.index < len(rows) // 2
    true_values = {"region": ("north", "south"), "area": (10.5, 20.5)}
    rows[name] = np.where(is_first_half, *true_values[name])
    history, future = split_rows(rows.assign(sold=rows["sold"] + 50 * is_first_half))
    history.loc[59, name] = changed_value  # The last row of the first series.
    fitted = lw.fit(history, FOREST_PLAN.but(keep=(name,)), threads=1)
    updated = lw.fit(split_rows(history, 1)[0], FOREST_PLAN.but(keep=(name,)), threads=1).update(history)
    for model in (fitted, updated):
        assert name in model.columns
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same_predictions(model.forecast(4), model.predict(future))
        assert any("changes in the last row" in str(warning.message) for warning in caught) == (
            changed_value is not None
        )


@pytest.mark.parametrize("update_period_count", [1, 2])
def test_static_value_changed_in_two_rows_is_carried_forward(update_period_count):
    # Shop "a" moves to the south 2 weeks before the history ends. The update brings one or both of those weeks.
    rows = build_panel_by_series(series_count=8)
    is_south = (rows["shop"] > "d") | ((rows["shop"] == "a") & (rows["time"] >= WEEKS[-6]))
    history, future = split_rows(rows.assign(region=np.where(is_south, "s", "n"), sold=rows["sold"] + 50 * is_south))
    model = lw.fit(split_rows(history, update_period_count)[0], FOREST_PLAN.but(keep=("region",)), threads=1).update(
        history
    )
    assert "region" in model.columns
    assert_same_predictions(model.forecast(4), model.predict(future))
