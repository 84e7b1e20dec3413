"""A forecast's time column has the time zone of the training rows."""

import pandas as pd
import pytest

from tests.model.forecast.helpers import DAYS, build_panel_by_time, fit_forest, list_times

# Most models here have no validated horizon, so their forecasts have a note about it.
pytestmark = pytest.mark.filterwarnings("ignore:The forecast reaches")


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2023-10-10", "2023-10-30", freq="h", tz="Europe/Berlin"),
        pd.date_range("2023-01-01", "2023-10-31", freq="6h").tz_localize("Europe/Berlin"),
        pd.date_range("2023-09-01", "2023-11-08", freq="4h").tz_localize("America/New_York"),
        pd.date_range("2023-01-01", "2023-10-31", freq="6h", tz="Europe/Berlin"),
        pd.date_range("2023-08-01", "2023-10-31", freq="6h", tz="UTC").tz_convert("Europe/Berlin"),
        pd.date_range("2023-01-01", "2023-11-10", freq="D", tz="Europe/Berlin"),
        pd.date_range("2023-10-20", "2023-10-30", freq="h", tz="UTC"),
    ],
)
def test_forecast_keeps_zone_and_schedule_across_daylight_saving(times):
    forecast = fit_forest(build_panel_by_time(times[:-30], 1)).forecast(30)
    assert list_times(forecast) == list(times[-30:])
    assert forecast["time"].dtype.time_zone == str(times.tz)


@pytest.mark.parametrize("offset", ["+05:30", "-03:00"])
def test_forecast_keeps_fixed_offset(offset):
    rows = build_panel_by_time(DAYS.strftime(f"%Y-%m-%dT00:00:00{offset}"))
    assert fit_forest(rows).forecast(1)["time"][0].isoformat() == f"2023-05-02T00:00:00{offset}"
