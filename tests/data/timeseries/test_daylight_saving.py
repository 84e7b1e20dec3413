"""Tests of time zone inference from local times that were converted to UTC.

A schedule maps times to consecutive period indices and back, so that future periods can be generated. The inference
functions take UTC times and local times, which are equal here because the table declares no zone.
"""

import numpy as np
import pandas as pd
import pytest

from latewood.data.time_index import TimeSpec
from latewood.data.timeseries.daylight_saving import infer_daylight_saving_zone
from latewood.data.timeseries.schedule import infer_schedule

# One column, "time", in the role of a full date, with no time zone.
TIME_SPEC = TimeSpec(("time",), ("date",))


def build_timestamps(alias, zone, start, end):
    """Return the UTC epoch seconds of the local times in `zone` at the pandas frequency `alias`."""
    return np.array([timestamp.timestamp() for timestamp in pd.date_range(start, end, freq=alias).tz_localize(zone)])


@pytest.mark.parametrize(
    ("alias", "zone", "start"),
    [
        ("MS", "Europe/Berlin", "2019-01-01"),
        ("ME", "America/New_York", "2019-01-01"),
        ("QS", "Australia/Sydney", "2015-01-01"),
        ("BMS", "Europe/Berlin", "2019-01-01"),
        ("BMS", "Asia/Tokyo", "2019-01-01"),
        ("MS", "Asia/Kolkata", "2019-01-01"),
        ("W-MON", "Pacific/Auckland", "2022-01-01"),
        ("D", "Europe/London", "2023-01-01"),
        ("B", "America/Chicago", "2023-01-01 09:30"),
        ("6h", "Europe/Berlin", "2023-01-01"),
        ("bh", "Europe/Berlin", "2023-01-01"),
    ],
)
@pytest.mark.parametrize("has_off_schedule_row", [False, True])
def test_infer_schedule_continues_local_times(alias, zone, start, has_off_schedule_row):
    times = build_timestamps(alias, zone, start, "2024-12-31")
    # The held-out times span several daylight saving transitions.
    is_past = times < pd.Timestamp("2023-10-15").timestamp()
    history = times[is_past]
    if has_off_schedule_row:
        history = np.append(history, history[-3] + 1234)
    schedule = infer_schedule(history, history, TIME_SPEC)
    last_index = schedule.get_period_indices(times[is_past], TIME_SPEC)[-1]
    actual = schedule.get_period_times(last_index + 1 + np.arange((~is_past).sum()), TIME_SPEC)
    np.testing.assert_array_equal(actual, times[~is_past])


@pytest.mark.parametrize("alias", ["h", "bh", "6h", "D", "MS"])
def test_infer_zone_returns_none_for_utc_times_with_one_shifted_row(alias):
    times = build_timestamps(alias, "UTC", "2021-01-01", "2023-10-15")
    times = times[np.random.default_rng(0).random(len(times)) < 0.8]
    times[-5] += 3600
    assert infer_daylight_saving_zone(times, times) is None
