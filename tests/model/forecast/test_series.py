"""Which series a forecast includes, and the errors for a model that has none.

The fixture `sales_model` is fitted on weekly sales of 12 series (3 shops by 4 items), one of which has ended.
`FUTURE_SALES` has the 48 rows of the next 4 weeks, and `FUTURE_PROMOS` only their keys and the covariate `promo`. The
`build_panel_*` helpers return a panel: one row per `time` and `shop` (4 shops by default), with noise as the target
`sold`. `entity` names the columns that identify a series, which are inferred if it is empty. `get_finding_messages`
returns the notes and warnings of `lw.split`, by code.
"""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from tests.model.forecast.helpers import (
    DAYS,
    FORECAST_START,
    FUTURE_PROMOS,
    FUTURE_SALES,
    PAST_SALES,
    build_panel_by_time,
    fit_forest,
    fit_regressor,
    get_finding_messages,
    list_times,
)
from tests.paths import FIXTURES_DIRECTORY

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")


@pytest.mark.filterwarnings("ignore:Unseen")
def test_forecast_excludes_ended_series_and_adds_new_ones_from_future(sales_model):
    calendar = FUTURE_PROMOS.select("week", promo=0).unique()
    assert sales_model.forecast("4w", future=calendar).height == 44  # 4 weeks of the 11 active series.
    new_series = FUTURE_SALES.filter(shop="north").with_columns(shop=pl.lit("west"))
    forecast = sales_model.forecast("4w", future=pl.concat([FUTURE_SALES, new_series])).filter(shop="west")
    assert forecast["prediction"].equals(sales_model.predict(new_series)["prediction"])


def test_forecast_continues_active_series_when_most_have_ended():
    rows = build_panel_by_time(DAYS, 8).query("shop < 'c' or time < '2023-04-10'")
    with pytest.warns(UserWarning, match="6 series that have ended"):
        forecast = fit_forest(rows).forecast(1)
    assert forecast["shop"].to_list() == ["a", "b"]
    assert list_times(forecast) == [DAYS[-1] + pd.Timedelta(days=1)]


@pytest.mark.filterwarnings("ignore:Unseen")
def test_update_advances_forecast_and_adds_new_series(sales_model):
    new_series = FUTURE_SALES.filter(shop="north").with_columns(shop=pl.lit("west"))
    updated = sales_model.update(pl.concat([FUTURE_SALES, new_series]))
    forecast = updated.forecast(1, future={"week": FORECAST_START + timedelta(weeks=4), "promo": 0})
    rows = pl.concat([FUTURE_SALES, new_series]).unique(["shop", "item"]).sort("shop", "item")
    rows = rows.with_columns(week=FORECAST_START + timedelta(weeks=4), promo=0)
    assert forecast.equals(updated.predict(rows, id=["shop", "item", "week"]))


@pytest.mark.parametrize("entity", [(), ("shop",)])
@pytest.mark.parametrize("duplicated_slice", [slice(-4, None), slice(-60, -32), slice(None, None, 37)])
def test_duplicate_rows_are_reported_and_forecast(entity, duplicated_slice):
    rows = build_panel_by_time(DAYS).assign(promo=np.random.default_rng(0).integers(0, 2, 480))
    repeated = pd.concat([rows, rows[duplicated_slice]])
    assert (
        str(rows[duplicated_slice]["time"].max().date()) in get_finding_messages(repeated, entity=entity)["duplicates"]
    )
    future = {"time": DAYS[-1] + pd.Timedelta(days=1), "promo": 0}
    assert fit_forest(repeated, entity=entity).forecast(1, future=future)["shop"].to_list() == list("abcd")


def test_forecast_without_series_raises():
    # A model file of the old format 1 has no list of series. Without the shop and the item, no columns identify one.
    format_1_model = lw.load(FIXTURES_DIRECTORY / "format-1/models/panel.lw")
    keyless_model = fit_regressor(PAST_SALES.drop("shop", "item", "floor"))
    for model in (format_1_model, keyless_model):
        with pytest.raises(lw.LatewoodError, match="no series to forecast"):
            model.forecast("4w")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (pd.concat([build_panel_by_time(DAYS)] * 2), "shop ., 2023-05-01"),
        (build_panel_by_time(DAYS[np.random.default_rng(0).random(120) < 0.4]), "no regular frequency"),
        (
            build_panel_by_time(DAYS, 3)[lambda rows: rows["time"].dt.weekday == 2 * (rows["shop"] == "c")],
            "different times",
        ),
    ],
)
def test_irregular_panel_reports_cause_in_split_and_forecast(rows, cause):
    assert "cannot forecast" in get_finding_messages(rows)["frequency"]
    with pytest.raises(lw.LatewoodError, match=cause):
        fit_forest(rows).forecast(1)


def test_split_reports_frequency_and_entity():
    message = get_finding_messages(build_panel_by_time(pd.bdate_range("2023-01-02", periods=60)))["frequency"]
    assert '"shop"' in message and "business days" in message
