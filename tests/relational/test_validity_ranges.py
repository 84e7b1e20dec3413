"""Tests of `relational/validity_ranges.py`: versions are read from their start, and totals after their end.

A version, such as a price, is set in advance for a date range. A total is measured over the range. They are told apart
by the column's name and by an open row, which has no end date or one in the year 9999. `infer_join` returns the `Join`
that is inferred for a related table, with keyword arguments as declared settings. `Join.period` is the number of
seconds that a row covers, after which it is available to the main table. `period=0` declares versions, which then cover
only their start day. `lw.split` joins the related tables and splits the rows, without fitting a model. A table that is
passed as `join=` is named "side", and a joined column "table: column".
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH
from tests.planted_leaks import DAY
from tests.relational.helpers import infer_join


def build_history(column_name, frequency="YS", version_count=3, last_end=None):
    """Return `version_count` consecutive date ranges for each of 30 shops, with a random number in `column_name`."""
    boundaries = pd.date_range("2019-01-01", periods=version_count + 1, freq=frequency)
    ends = [*(boundaries[1:-1] - DAY).strftime("%F"), last_end]
    history = pd.DataFrame({"start_date": boundaries[:-1].strftime("%F"), "end_date": ends})
    history = pd.DataFrame({"shop": np.arange(30)}).merge(history, how="cross")
    return history.assign(**{column_name: np.random.default_rng(0).uniform(5, 50, len(history)).round(2)})


@pytest.mark.parametrize("last_end", [None, "9999-12-31"])
@pytest.mark.parametrize(("frequency", "version_count"), [("YS", 2), ("YS", 3), ("QS", 8), ("MS", 30), ("W-MON", 30)])
def test_prices_with_open_row_are_available_from_start(frequency, version_count, last_end):
    join = infer_join(build_history("list_price", frequency, version_count, last_end))
    assert (join.time, join.end, join.period) == (("start_date",), ("end_date",), SECONDS_PER_DAY)


@pytest.mark.parametrize("column_name", ["visitors", "avg_price", "totalFee"])
def test_measurements_with_open_row_are_available_after_period(column_name):
    assert infer_join(build_history(column_name)).period == 12 * SECONDS_PER_MEAN_MONTH
    assert infer_join(build_history(column_name), period=0).period == SECONDS_PER_DAY


@pytest.mark.parametrize("hours", [6, 24])
def test_measurements_with_times_of_day_and_open_row_are_available_after_period(hours):
    duration = pd.Timedelta(hours=hours)
    starts = pd.date_range("2023-01-01 06:00", periods=60, freq=duration)
    spans = pd.DataFrame({"start": starts, "end": [*starts[1:], None]})
    totals = pd.DataFrame({"shop": np.arange(30)}).merge(spans, how="cross")
    join = infer_join(totals.assign(visitors=np.random.default_rng(0).uniform(5, 50, len(totals))))
    assert join.time == ("end",) or join.period == duration.total_seconds()


@pytest.mark.parametrize(("column_name", "expected_mask_date"), [("credit_score", None), ("total_usage", "end")])
def test_total_over_irregular_range_is_masked_until_its_end(column_name, expected_mask_date):
    rng = np.random.default_rng(0)
    histories = []
    for shop in range(30):
        starts = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**5, 10**7, 8).cumsum(), unit="s")
        histories.append(pd.DataFrame({"shop": shop, "start": starts, "end": [*starts[1:], None]}))
    history = pd.concat(histories, ignore_index=True)
    join = infer_join(history.assign(**{column_name: rng.uniform(5, 50, len(history))}))
    assert join.time == ("start",)
    assert dict(join.masked_until).get(column_name) == expected_mask_date


def test_prices_without_open_row_require_declared_time():
    history = build_history("price", last_end="2021-12-31")
    with pytest.raises(lw.LatewoodError, match="period = 0"):
        infer_join(history)
    join = infer_join(history, time="start_date", period=0)
    assert (join.time, join.period) == (("start_date",), SECONDS_PER_DAY)
    assert infer_join(history, time="end_date").time == ("end_date",)


def test_version_computed_from_target_is_rejected():
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2019-01-01") + DAY * np.sort(rng.integers(0, 1095, 2000))
    rows = pd.DataFrame({"time": times, "shop": rng.integers(0, 30, 2000), "paid": rng.normal(20, 3, 2000)})
    history = build_history("price")
    lw.split(rows, "paid", time="time", join=history)
    history["price"] = rows.groupby(["shop", rows["time"].dt.year])["paid"].mean().to_numpy()
    with pytest.raises(lw.LatewoodError, match='"side: price" follows the mean'):
        lw.split(rows, "paid", time="time", join=history)
