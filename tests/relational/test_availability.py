"""Tests of `relational/availability.py`: a main row reads no related row before it is available.

The main table has the target, and a related table is joined to it by time. `lw.split` joins the related tables and
splits the rows, without fitting a model. `keep` forces an aggregate to be selected, here the latest available value,
named "table: last column".
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.relational.helpers import to_dates


def test_daily_total_is_unavailable_during_its_day():
    rng = np.random.default_rng(0)
    totals = pl.DataFrame({"date": to_dates(range(200)), "total": rng.normal(size=200)})
    noon_rows = pl.DataFrame({"at": to_dates(np.arange(200) + 0.5), "y": rng.normal(size=200)})
    train = lw.split(noon_rows, "y", time="at", tables={"daily": totals}, keep="daily: last total").fold.train.frame
    assert train["daily: last total"].to_list() == [None, *totals["total"][: train.height - 1]]


@pytest.mark.parametrize("related_zone", [None, "UTC"])
def test_different_time_zone_exposes_no_later_row(related_zone):
    naive_times = pl.Series(to_dates(np.arange(200) / 24)).dt.round("1h")
    zoned_times = naive_times.dt.replace_time_zone("America/New_York")
    related_times = zoned_times.dt.convert_time_zone(related_zone) if related_zone else naive_times
    weather = pl.DataFrame({"at": related_times, "n": range(200)})
    main_rows = pl.DataFrame({"at": zoned_times, "y": np.random.default_rng(0).normal(size=200)})
    train = lw.split(main_rows, "y", time="at", tables={"weather": weather}, keep="weather: last n").fold.train.frame
    assert train["weather: last n"].to_list() == [None, *range(train.height - 1)]
