"""The future covariates that are passed as `future` are merged into a forecast's rows.

The fixture `sales_model` is fitted on weekly sales of 12 series (3 shops by 4 items), one of which has ended.
`FUTURE_SALES` has the 48 rows of the next 4 weeks, and `FUTURE_PROMOS` only their keys and the covariate `promo`. The
`build_panel_*` helpers return a panel: one row per `time` and `shop` (4 shops by default), with noise as the target
`sold`. `split_rows` returns the history, and the last periods (4 by default) without their target.
"""

from datetime import timedelta

import polars as pl
import pytest

import latewood as lw
from tests.model.forecast.helpers import (
    FOREST_PLAN,
    FUTURE_PROMOS,
    FUTURE_SALES,
    WEEKS,
    add_price,
    assert_same_predictions,
    build_panel_by_series,
    split_rows,
)

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")


def test_rows_absent_from_future_use_mode_and_warn(sales_model):
    with pytest.warns(UserWarning, match="lacks 3 of the 48 rows"):
        forecast = sales_model.forecast("4w", future=FUTURE_PROMOS[3:])
    assert forecast["prediction"][:3].equals(sales_model.predict(FUTURE_SALES[:3].with_columns(promo=0))["prediction"])


@pytest.mark.parametrize(
    ("future", "message"),
    [
        (FUTURE_PROMOS.with_columns(pl.col("week") + timedelta(days=2)), "no row at any time"),
        (FUTURE_PROMOS.drop("item"), "rows that differ"),
    ],
)
def test_forecast_rejects_misaligned_or_conflicting_future(sales_model, future, message):
    with pytest.raises(lw.LatewoodError, match=message):
        sales_model.forecast("4w", future=future)


@pytest.mark.parametrize("availability", ["always", "same_time"])
@pytest.mark.parametrize("is_common_price", [False, True])
def test_future_supplies_rows_of_related_table(availability, is_common_price):
    # The model reads the price from a related table, joined by time and, unless all shops have a common price, by shop.
    # `known` says when that table's rows are available. Future prices may be passed as `tables` or as `future`.
    rows = add_price(build_panel_by_series())
    if is_common_price:
        rows["price"] = rows.groupby("time")["price"].transform("first")
        rows["sold"] = build_panel_by_series()["sold"] - 50 * rows["price"]
    history, future = split_rows(rows)
    prices = rows[["time", "price"] if is_common_price else ["time", "shop", "price"]].drop_duplicates()
    prices = prices.rename(columns={"time": "week", "shop": "store"})
    keys = {"key": [], "main_key": []} if is_common_price else {"key": "store", "main_key": "shop"}
    table_spec = {"file": prices[prices["week"] < WEEKS[-4]], "known": availability, **keys}
    model = lw.fit(history.drop(columns="price"), FOREST_PLAN, tables={"prices": table_spec}, threads=1)
    expected = model.forecast(4, tables={"prices": prices})
    assert expected["prediction"].std() > 5
    assert_same_predictions(model.forecast(4, future=future), expected)
    if is_common_price:
        with pytest.raises(lw.LatewoodError, match="differ"):
            model.forecast(4, future=add_price(future.assign(sold=0)))
    else:
        same_prices = future[["time"]].drop_duplicates().assign(price=1.25)
        expected = model.forecast(4, tables={"prices": prices.assign(price=1.25)[prices["week"] >= WEEKS[-4]]})
        assert_same_predictions(model.forecast(4, future=same_prices), expected)
