"""A forecast's times continue the schedule of the training rows, and an invalid horizon is rejected.

A horizon is a number of periods or a duration such as "4h". The fixture `sales_model` is weekly, so "2d" reaches no
period. The `build_panel_*` helpers return a panel: one row per `time` and `shop` (4 shops by default), with noise as
the target `sold`. `split_rows` returns the history, and the last periods (4 by default) without their target.
"""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from tests.model.forecast.helpers import (
    FOREST_PLAN,
    FUTURE_PROMOS,
    add_price,
    assert_same_predictions,
    build_panel_by_series,
    build_panel_by_time,
    fit_forest,
    fit_regressor,
    list_times,
    split_rows,
)

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")
MONTHS = pl.date_range(date(2015, 1, 1), date(2021, 4, 1), "1mo", eager=True)
DATES = pl.date_range(date(2023, 1, 2), date(2023, 6, 6), eager=True)
HOURS = pl.datetime_range(datetime(2023, 1, 1), datetime(2023, 1, 20, 1), "1h", eager=True)


@pytest.mark.parametrize(
    ("horizon", "message"),
    [("2d", "does not reach"), (0, "does not reach"), ("soon", "not a duration"), (10**9, "the maximum is")],
)
def test_forecast_rejects_invalid_horizon(sales_model, horizon, message):
    with pytest.raises(lw.LatewoodError, match=message):
        sales_model.forecast(horizon, future=FUTURE_PROMOS)


@pytest.mark.parametrize(
    "times",
    [
        {"t": MONTHS},
        {"t": MONTHS.dt.month_end()},
        {"t": DATES.filter(DATES.dt.weekday() < 6)},
        {"t": HOURS},
        {"t": list(range(1, 90))},
        {"year": MONTHS.dt.year(), "month": MONTHS.dt.month()},
        {"date": HOURS.dt.date(), "hour": HOURS.dt.hour()},
    ],
)
def test_single_series_continues_at_its_frequency(times):
    frame = pl.DataFrame(times).with_columns(sold=pl.int_range(pl.len()) % 5 + 0.5)
    forecast = fit_regressor(frame[:-4], tuple(times)).forecast(4)
    assert forecast.drop("prediction").rows() == frame[-4:].drop("sold").rows()


def test_single_series_with_duplicate_rows_continues():
    frame = pl.DataFrame({"t": HOURS}).with_columns(sold=pl.int_range(pl.len()) % 24 + 0.5)
    forecast = fit_regressor(pl.concat([frame[:-2], frame[:-2:7]]), ("t",)).forecast(2)
    assert forecast["t"].to_list() == HOURS[-2:].to_list()


@pytest.mark.parametrize("alias", ["B", "bh", "2W-THU", "SMS", "BME", "WOM-2TUE", "BQS"])
def test_forecast_continues_calendar_after_saving(alias, tmp_path):
    # The pandas aliases: business days, business hours, every other Thursday, semimonthly, business month ends, each
    # month's second Tuesday, and business quarter starts.
    times = pd.date_range("2001-01-01", periods=210 if alias == "bh" else 70, freq=alias)
    fit_forest(build_panel_by_time(times[:-10])).save(tmp_path / "model.lw")
    assert list_times(lw.load(tmp_path / "model.lw").forecast(10)) == list(times[-10:])


@pytest.mark.parametrize("last_day", ["2023-12-02", "2022-12-10"])
@pytest.mark.parametrize("pattern", ["ordinal", "%U", "%W", "%V"])
def test_year_and_week_columns_continue_their_numbering(pattern, last_day):
    # Weeks start on January 1 ("ordinal"), on Sunday (%U) or on Monday (%W), or are ISO weeks (%V).
    days = pd.date_range("2017-01-01", "2024-06-01")
    weeks = (days.day_of_year - 1) // 7 + 1 if pattern == "ordinal" else days.strftime(pattern).astype(int)
    years = days.strftime("%G" if pattern == "%V" else "%Y").astype(int)
    rows = pd.DataFrame({"year": years, "week": weeks, "sold": np.sin(np.arange(len(days)))})
    history = rows[days <= last_day].drop_duplicates(["year", "week"])
    expected = rows.drop_duplicates(["year", "week"])[len(history) :][:10]
    forecast = fit_forest(history, time=("year", "week")).forecast(10)
    assert forecast.select("year", "week").rows() == list(zip(expected["year"], expected["week"], strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_onnx_export_uses_same_week_numbering(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    days = pd.date_range("2019-01-01", "2023-03-01")
    rows = pd.DataFrame({"year": days.year, "week": days.strftime("%U").astype(int)}).drop_duplicates()
    rows["sold"] = np.random.default_rng(0).normal(size=len(rows))
    model = fit_forest(rows, time=("year", "week"), leaf=1)
    model.export(tmp_path / "model.onnx")
    inputs = {name: rows[name].to_numpy(float) for name in ("year", "week")}
    actual = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], inputs)[0]
    np.testing.assert_allclose(actual, model.predict(rows)["prediction"], rtol=1e-9)


def test_hourly_forecast_skips_hour_at_daylight_saving():
    # The last 4 hours span the change on March 31, when Berlin has no 2:00.
    start = datetime(2024, 3, 10, tzinfo=UTC)
    times = [(start + timedelta(hours=hour)).astimezone(ZoneInfo("Europe/Berlin")) for hour in range(508)]
    frame = pl.DataFrame({"t": times}).with_columns(sold=pl.int_range(pl.len()) % 24 + 0.5)
    model = fit_regressor(frame[:-4], ("t",))
    forecast = model.forecast("4h")
    assert forecast["t"].dt.hour().to_list() == [1, 3, 4, 5]
    assert forecast["prediction"].equals(model.predict(frame[-4:])["prediction"])


@pytest.mark.parametrize("start", ["2023-01-01", "2023-06-01"])
def test_forecast_aligns_to_local_midnights_of_future_in_utc(start):
    times = pd.date_range(start, "2023-11-02", tz="Europe/Berlin").tz_convert("UTC")
    history, future = split_rows(add_price(build_panel_by_series(times, 2)), 8)
    model = lw.fit(history, FOREST_PLAN, threads=1)
    forecast = model.forecast(8, future=future)
    assert forecast["time"].to_list() == future["time"].to_list()
    assert_same_predictions(forecast, model.predict(future))


def test_forecast_follows_daylight_saving_first_seen_in_update():
    times = pd.date_range("2023-08-01", "2023-11-08", tz="Europe/Berlin").tz_convert("UTC")
    rows, future = split_rows(build_panel_by_series(times, 2))
    model = lw.fit(split_rows(rows, 10)[0], FOREST_PLAN, threads=1).update(rows)
    assert model.forecast(4)["time"].to_list() == future["time"].to_list()
