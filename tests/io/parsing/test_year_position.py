"""Tests of inferring whether a two-digit year is the first or the last field of a date.

A date such as 21-Jan-04 is valid both ways. The position that keeps the rows in chronological order is preferred, and
otherwise the one that gives fewer distinct years. An error's `remedy` says how to fix it.
"""

import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from latewood.io.options import PARSER_VERSION, ColumnFormat, ReadOptions
from latewood.io.read import ExpectedSchema, read_table

DATE_RANGES = {
    "two years of days": pd.date_range("2021-01-04", periods=730),
    "one year of days": pd.date_range("2015-01-01", periods=365),
    "one month of days": pd.date_range("2021-03-01", periods=31),
    "weeks": pd.date_range("2003-01-05", periods=1200, freq="7D"),
    "month starts": pd.date_range("2005-01-01", periods=200, freq="MS"),
    "the 5th of each month": pd.date_range("2010-01-01", periods=120, freq="MS") + pd.Timedelta(days=4),
    "across 2000": pd.date_range("1998-01-01", periods=300, freq="5D"),
}


def read_dates(texts, date_format=None):
    """Parse `texts` as a column, and raise `LatewoodError` if their format is ambiguous."""
    table = read_table({"day": list(texts)}, ReadOptions(date_format=date_format))
    table.check_unambiguous(["day"])
    return table.frame["day"].to_list()


@pytest.mark.parametrize("range_name", DATE_RANGES)
@pytest.mark.parametrize("date_format", ["%y-%b-%d", "%d-%b-%y", "%d %B %y 00:00", "%y%b%d"])
@pytest.mark.parametrize("direction", [1, -1])
def test_chronological_order_decides_year_position(range_name, date_format, direction):
    expected = DATE_RANGES[range_name][::direction].repeat(2)
    assert read_dates(expected.strftime(date_format)) == list(expected)


@pytest.mark.parametrize("date_format", ["%y-%b-%d", "%d-%b-%y", "%y-%m-%d"])
@pytest.mark.parametrize("order", ["shuffled", "as text"])
def test_unordered_dates_use_position_with_fewer_years(date_format, order):
    texts = DATE_RANGES["two years of days"].strftime(date_format)
    texts = sorted(texts) if order == "as text" else np.random.default_rng(0).permutation(texts).tolist()
    if (date_format, order) == ("%d-%b-%y", "as text"):
        # Sorted by day, these strings look chronological with the year first, which contradicts the year counts.
        with pytest.raises(lw.LatewoodError, match="day first or year first"):
            read_dates(texts)
    else:
        assert read_dates(texts) == [datetime.strptime(text, date_format) for text in texts]


def test_ambiguous_year_position_raises_with_usable_formats():
    expected = [datetime(2021, 1, day) for day in range(4, 9)]
    texts = [f"{timestamp:%y %b %d}" for timestamp in expected]
    with pytest.raises(lw.LatewoodError, match="day first or year first") as raised:
        read_dates(texts)
    day_first_format, year_first_format = re.findall(r"%[%\w-]+", raised.value.remedy)
    assert read_dates(texts, year_first_format) == expected
    assert read_dates(texts, day_first_format) == [datetime(2000 + day, 1, 21) for day in range(4, 9)]


@pytest.mark.parametrize(
    ("training_notation", "date_format"),
    [(None, "%d-%b-%y"), ("dby", "%d-%b-%y"), ("ybd", "%y-%b-%d"), ("ymd", "%y-%m-%d")],
)
@pytest.mark.parametrize("row_count", [2, 5, 12, 25])
def test_small_batches_of_random_dates_keep_training_order(training_notation, date_format, row_count):
    generator = np.random.default_rng(0)
    # The format that a model stores from training. Its notation is the field order, where "b" is a month name.
    schema = ExpectedSchema({"day": ColumnFormat("date", training_notation, parser_version=PARSER_VERSION)})
    for _ in range(10):
        dates = [datetime(2001, 1, 1) + timedelta(int(days)) for days in generator.integers(0, 9000, row_count)]
        table = read_table({"day": [day.strftime(date_format) for day in dates]}, expected_schema=schema)
        assert table.frame["day"].to_list() == dates


@pytest.mark.parametrize("date_format", ["%y-%b-%d", "%d-%b-%y"])
def test_few_prediction_rows_use_training_year_position(date_format):
    days = DATE_RANGES["two years of days"]
    frame = pl.DataFrame({"day": list(days.strftime(date_format)), "y": days.day_of_week + days.month / 10})
    model = lw.fit(frame, lw.Plan("y", time=("day",), model="forest", trees=3), threads=1)
    new_dates = pd.date_range("2022-12-30", periods=4)
    expected = model.predict({"day": list(new_dates)})["prediction"].to_list()
    texts = list(new_dates.strftime(date_format))
    assert model.predict({"day": texts})["prediction"].to_list() == expected
    assert [model.predict({"day": text})["prediction"] for text in texts] == pytest.approx(expected)
