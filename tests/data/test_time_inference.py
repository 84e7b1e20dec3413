"""Tests of detecting time columns, and of inferring their date format and century.

`make_table` puts its first argument in the time column "when", beside a random input "x" and target "y". `load_dataset`
returns the valid rows, sorted by time. `DAYS` is the 600 days from 2021-01-04 to 2022-08-26. `TIME_PLAN` configures a
small model of such a table, and `parse_time(...)[0]` is the timestamp that a model computes for one value.

`file_format` is how a test writes its dates, and `date_format` is the option that the user passes, or None to infer it.
An error's `remedy` says how to fix it. `lw.inspect(...).command` is a suggested training command.
"""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

import latewood as lw
from tests.data.helpers import (
    DAYS,
    TIME_PLAN,
    load_dataset,
    make_table,
    parse_time,
    read_prediction_frame,
    to_timestamps,
    write_csv,
)

WEEKS = pd.date_range("2021-01-04", periods=156, freq="7D")
MONTHS = pd.date_range("2013-01-01", periods=130, freq="MS")


@pytest.mark.parametrize(
    ("times", "file_format", "date_format"),
    [
        (WEEKS, "%G-%V", "%Y-%W"),
        (WEEKS, "%G-%V", "%Y-%V"),
        (WEEKS, "%G%V", "%G%V"),
        (WEEKS, "%G%V", "%Y%W"),
        (WEEKS, "%V.%G", "%V.%G"),
        (DAYS, "%y%m%d", "%y%m%d"),
        (DAYS, "%d%m%y", "%d%m%y"),
        (DAYS, "%Y%j", "%Y%j"),
        (DAYS, "%Y-%d-%m", "%Y-%d-%m"),
        (DAYS, "day %j of %Y", "day %j of %Y"),
        (MONTHS, "%m.%Y", "%m.%Y"),
        (MONTHS, "%m.%y", "%m.%y"),
        (MONTHS, "%m%Y", "%m%Y"),
        (MONTHS, "%y-%m-%d", "%y-%m-%d"),
        (MONTHS, "%m.%Y", None),
        (MONTHS, "%Y.%m", None),
        (MONTHS, "%Y%m", None),
        (DAYS, "%y-%m-%d", None),
        (DAYS, "%d/%m/%y", None),
    ],
)
def test_date_format_applies_in_training_and_prediction(times, file_format, date_format, tmp_path):
    path = write_csv(make_table(times.strftime(file_format)), tmp_path / "table.csv")
    expected = to_timestamps(times)
    for source in (path, pd.read_csv(path)):  # pandas parses all-digit dates as numbers.
        np.testing.assert_array_equal(load_dataset(source, date_format=date_format).times, expected)
    model = lw.fit(path, TIME_PLAN, date_format=date_format)
    for index in (1, 9, 100):
        assert parse_time(model, times[index].strftime(file_format))[0] == times[index].timestamp()
    frame = read_prediction_frame(model, path)
    np.testing.assert_array_equal(model.schema.time_spec.compute_timestamps(frame), expected)


@pytest.mark.parametrize(
    ("times", "file_format", "suggested_format"),
    [
        (WEEKS, "%G%V", "%G%V"),
        (DAYS, "%y%m%d", "%y%m%d"),
        (DAYS, "%d%m%y", "%d%m%y"),
        (MONTHS, "%m.%y", "%m.%y"),
        (MONTHS, "%y-%m-%d", "%Y/%m/%d"),
        (MONTHS, "%d/%m/%y", "%d/%m/%Y"),
    ],
)
def test_ambiguous_time_raises_and_suggests_working_format(times, file_format, suggested_format, tmp_path):
    path = write_csv(make_table(times.strftime(file_format)), tmp_path / "table.csv")
    with pytest.raises(lw.LatewoodError, match="can be read") as raised:
        load_dataset(path)
    assert suggested_format in raised.value.remedy
    np.testing.assert_array_equal(load_dataset(path, date_format=suggested_format).times, to_timestamps(times))


def test_date_format_that_contradicts_time_column_raises():
    with pytest.raises(lw.LatewoodError, match="does not have the format"):
        load_dataset(make_table(DAYS.strftime("%m/%d/%Y")), date_format="%d/%m/%Y")


def test_invalid_month_raises_instead_of_parsing_fractional_years():
    with pytest.raises(lw.LatewoodError, match=r"2013\.13.*is not a time"):
        load_dataset(make_table([*MONTHS.strftime("%Y.%m"), "2013.13"]))


@pytest.mark.parametrize(("name", "age_range"), [("born", (0, 95)), ("joined", (20, 75)), ("matures", (-30, -1))])
def test_two_digit_years_resolve_relative_to_row_time(name, age_range, tmp_path):
    min_age, max_age = age_range  # In years before the row's time.
    age_days = np.random.default_rng(1).integers(365 * min_age, 365 * max_age, len(DAYS))
    dates = DAYS - pd.to_timedelta(age_days, "D")
    table = make_table(DAYS, **{name: dates.strftime("%d/%m/%y")}, y=age_days)
    assert load_dataset(write_csv(table, tmp_path / "table.csv")).frame[name].to_list() == list(dates)
    # `but` returns a modified copy, and `keep` exempts the column from checks that could exclude it.
    model = lw.fit(table, TIME_PLAN.but(keep=[name]))
    for row_year in (2022, 2030):
        for age in age_range:
            record = {"when": date(row_year, 6, 1), "x": 0, name: f"19/02/{(row_year - age) % 100:02}"}
            expected = datetime(row_year - age, 2, 19)
            assert read_prediction_frame(model, [record])[name][0] == expected
            assert model.encoder.reader.try_parse_record(record)[name] == to_timestamps([expected])[0]


def test_two_digit_years_in_time_column_span_strptime_pivot():
    days = pd.date_range("1955-01-01", "2010-01-01", freq="40D")  # `strptime` reads 68 as 2068, and 69 as 1969.
    np.testing.assert_array_equal(load_dataset(make_table(days.strftime("%d-%b-%y"))).times, to_timestamps(days))


@pytest.mark.parametrize(
    ("columns", "expected_flags"),
    [
        ({"YEAR": WEEKS.year, "WEEK": WEEKS.isocalendar().week.to_numpy(int)}, "--time YEAR --time WEEK"),
        ({"Month": WEEKS.strftime("%b"), "Year": WEEKS.year}, "--time Year --time Month"),
        ({"YrSold": WEEKS.year, "MoSold": WEEKS.month, "YearBuilt": WEEKS.year - 9}, "--time YrSold --time MoSold"),
        ({"order_date": WEEKS.strftime("%Y%m%d").astype(int)}, "--time order_date"),
        ({"timestamp": to_timestamps(WEEKS)}, "--time timestamp"),
        ({"year built": WEEKS.year, "month": WEEKS.month}, "--no-time"),
        ({"year": WEEKS.year, "hours per week": WEEKS.day}, "--no-time"),
        ({"lead time": np.arange(156) * 100 + 20_000, "updates": WEEKS.year}, "--no-time"),
    ],
)
def test_detect_time_columns_accepts_only_row_times(columns, expected_flags):
    table = make_table(WEEKS, **columns).drop(columns="when")
    assert f"TARGET {expected_flags} --out" in lw.inspect(table).command


def test_detect_time_columns_finds_unnamed_datetime_index():
    assert "--time index" in lw.inspect(make_table(DAYS).set_index("when").rename_axis(None)).command
