"""Tests of frequency inference, with pandas date offsets as the reference.

A frequency is a rule, such as "monthly on the last business day", that maps epoch seconds to consecutive period indices
and back. `min_regularity` is the minimum fraction of consecutive times that must be adjacent periods.
"""

import msgspec
import numpy as np
import pandas as pd
import pytest

from latewood.data.timeseries.frequency import AnyFrequency
from latewood.data.timeseries.frequency_inference import infer_frequency

HORIZON = 30  # The number of held-out periods that an inferred rule must reproduce.
ALIASES = [
    *("250ms", "10s", "15min", "h", "5h", "6h", "bh", "D", "2D", "10D", "30D", "B", "W-MON", "W-SAT", "2W-WED", "4W"),
    *("SMS", "SME", "SMS-10", "MS", "ME", "BMS", "BME", "2MS", "WOM-1MON", "WOM-3FRI", "LWOM-THU"),
    *("QS", "QE", "QS-FEB", "BQE", "BQS-MAR", "6ME", "YS", "YE", "YE-JUN", "BYE", "BYS-APR", "2YS"),
]


def to_seconds(dates):
    return pd.DatetimeIndex(dates).as_unit("ms").asi8 / 1000


def assert_continues(history, expected):
    """Assert that the rule inferred from `history` generates the times `expected`, after a JSON round trip."""
    frequency = infer_frequency(history)
    frequency = msgspec.json.decode(msgspec.json.encode(frequency), type=AnyFrequency)
    # One millisecond before the first expected time is still in the previous period.
    first_index = frequency.get_period_indices(expected[:1] - 0.001) + 1
    np.testing.assert_array_equal(frequency.get_period_times(first_index + np.arange(len(expected))), expected)


def build_schedule(alias):
    """Return epoch seconds at the pandas frequency `alias`. Business hours need more periods to span several weeks."""
    period_count = 600 if alias == "bh" else 70
    return to_seconds(pd.date_range("1990-01-01", periods=period_count + HORIZON, freq=alias))


@pytest.mark.parametrize("alias", ALIASES)
def test_infer_frequency_continues_pandas_offset(alias):
    times = build_schedule(alias)
    assert_continues(times[:-HORIZON], times[-HORIZON:])


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("series_count", [1, 4])
def test_infer_frequency_ignores_anomalous_rows_and_gaps(alias, series_count):
    times = build_schedule(alias)
    history = np.delete(times[:-HORIZON], [5, -20, -19, -18]).repeat(series_count)
    # One row is off schedule, and one is dated in the future.
    anomalous_times = [times[-45] + (times[-44] - times[-45]) * 0.4, times[-5]]
    assert_continues(np.append(history, anomalous_times), times[-HORIZON:])


@pytest.mark.parametrize("day", [2, 15, 28, 29, 30, 31])
@pytest.mark.parametrize("month_count", [14, 38, 50])
def test_infer_frequency_keeps_day_of_month_after_february(day, month_count):
    times = to_seconds([pd.Timestamp(2019, 1, day, 9) + pd.DateOffset(months=index) for index in range(80)])
    assert_continues(times[:month_count], times[month_count:])


@pytest.mark.parametrize("roll", ["rollforward", "rollback"])
@pytest.mark.parametrize("days", [(1,), (25,), (31,), (15, 31)])
def test_infer_frequency_rolls_weekends_to_business_days(roll, days):
    dates = [pd.Timestamp(2015, 1, day) + pd.DateOffset(months=index) for index in range(90) for day in days]
    times = to_seconds([getattr(pd.offsets.BDay(), roll)(date) for date in dates])
    assert_continues(times[:-HORIZON], times[-HORIZON:])


@pytest.mark.parametrize("weekmask", ["Mon Wed Fri", "Sat Sun", "Sun Mon Tue Wed Thu", "Mon Tue Wed Thu Fri Sat"])
@pytest.mark.parametrize("hours", [(0,), (8, 12.5, 17), tuple(range(9, 20))])
def test_infer_frequency_finds_opening_days_and_hours(weekmask, hours):
    days = to_seconds(pd.bdate_range("2023-01-02", periods=90, freq="C", weekmask=weekmask))
    times = (days[:, None] + 3600 * np.array(hours)).ravel()
    anomalous_times = to_seconds(["2023-02-04", "2023-02-07"])  # Midnight on a Saturday and a Tuesday.
    assert_continues(np.append(times[:-HORIZON], anomalous_times), times[-HORIZON:])


def test_infer_frequency_follows_changed_weekday():
    mondays = pd.date_range("2015-01-05", periods=200, freq="W-MON")
    times = to_seconds(mondays.union(pd.date_range(mondays[-1], periods=50 + HORIZON, freq="W-SUN")))
    assert_continues(times[:-HORIZON], times[-HORIZON:])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("alias", "density"), [("D", 0.3), ("h", 0.5), ("h", 0.9)])
def test_infer_frequency_keeps_every_slot_of_sparse_series(alias, density, seed):
    times = to_seconds(pd.date_range("2023-01-01", periods=600, freq=alias))
    frequency = infer_frequency(times[np.random.default_rng(seed).random(600) < density], min_regularity=0.1)
    assert frequency.contains(times).all()


@pytest.mark.parametrize(("alias", "jitter"), [("h", 60), ("D", 1800), ("B", 900), ("W", 7200)])
def test_infer_frequency_tolerates_jitter(alias, jitter):
    times = build_schedule(alias) + 8 * 3600
    history = times[:-HORIZON] + np.random.default_rng(0).integers(-jitter, jitter, len(times) - HORIZON)
    frequency = infer_frequency(history)
    actual = frequency.get_period_times(frequency.get_nearest_indices(history[-1:]) + 1 + np.arange(HORIZON))
    np.testing.assert_allclose(actual, times[-HORIZON:], rtol=0, atol=jitter)


@pytest.mark.parametrize("mean_gap", [60, 3600, 3 * 86_400, 30 * 86_400])
@pytest.mark.parametrize("resolution", [1, 60])
def test_infer_frequency_rejects_random_times(mean_gap, resolution):
    times = np.random.default_rng(0).exponential(mean_gap * 3, 300).cumsum() // resolution * resolution
    assert infer_frequency(times) is None


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        ("6h", "every 6 hours"),
        ("bh", "every hour from 09:00 to 16:00, business days"),
        ("B", "business days"),
        ("2W-WED", "every 2 weeks on Wed"),
        ("SMS", "monthly on the 1st day and the 15th"),
        ("BME", "monthly on the last business day"),
        ("WOM-3FRI", "monthly on the 3rd Fri"),
        ("QE", "quarterly on the last day of Mar, Jun, Sep, Dec"),
    ],
)
def test_describe_names_rule(alias, expected):
    assert infer_frequency(build_schedule(alias)).describe() == expected


@pytest.mark.parametrize("weeks", [(4, 4, 5), (4, 5, 4), (5, 4, 4)])
@pytest.mark.parametrize("variation", ["nearest", "last"])
def test_infer_frequency_continues_fiscal_periods_across_53_week_year(weeks, variation):
    year_ends = pd.date_range(
        "2015-01-01", periods=10, freq=pd.offsets.FY5253(weekday=5, startingMonth=1, variation=variation)
    )
    week_offsets = np.cumsum([0, *weeks * 4])[:-1]
    dates = [year_end + pd.Timedelta(weeks=offset) for year_end in year_ends for offset in week_offsets]
    times = np.array([date.timestamp() for date in dates])
    frequency = infer_frequency(times[:-24])
    last_index = frequency.get_period_indices(times[[-25]])
    np.testing.assert_array_equal(frequency.get_period_times(last_index + np.arange(1, 13)), times[-24:-12])
    assert frequency.describe() == f"fiscal periods of {weeks[0]}-{weeks[1]}-{weeks[2]} weeks, on Sat"
