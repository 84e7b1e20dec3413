"""Tests of dropping rows with mistyped years or sentinel dates, while keeping real distant periods.

`make_table` puts its first argument in the time column "when", beside a random input "x" and target "y". `load_dataset`
returns the valid rows, sorted by time. `DAYS` is the 600 days from 2021-01-04 to 2022-08-26.

`lw.split` returns notes and warnings as `findings`, and summaries of the training, validation and test sets as `sets`.
With `test=0`, its `development_set` has all the valid rows.
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw
from tests.data.helpers import DAYS, load_dataset, make_table, to_timestamps, write_csv


@pytest.mark.parametrize(
    "outliers",
    [
        ["2032-03-01"],
        ["2023-08-20"],
        ["2002-03-01", "2202-05-05", "2031-01-09"],
        [f"2032-{month:02}-07" for month in range(1, 9)],
        ["1900-01-01"] * 900,
        ["1970-01-01"] * 40 + ["9999-12-31"] * 40,
        ["0001-01-01", "2099-12-31"],
        ["20221-01-05", "0221-01-05"],
    ],
)
def test_outlier_dates_are_dropped_and_reported(outliers):
    split = lw.split(make_table([*DAYS.strftime("%Y-%m-%d"), *outliers]), "y", time="when", test=0)
    np.testing.assert_array_equal(split.development_set.times, to_timestamps(DAYS))
    assert f"{len(outliers)} row" in split.findings[0].message
    assert outliers[0] in split.findings[0].message


@pytest.mark.parametrize(
    "valid_dates",
    [
        pd.date_range("1990-06-01", periods=14, freq="400D"),
        pd.date_range("2025-01-01", periods=10),
        pd.date_range("2032-01-01", periods=100),
        pd.date_range("2005-01-01", periods=100),
        pd.DatetimeIndex(["2024-01-01"] * 50),
        pd.DatetimeIndex(["2022-11-01"]),
    ],
)
def test_sparse_history_and_period_after_gap_are_kept(valid_dates):
    assert len(load_dataset(make_table(DAYS.append(valid_dates)))) == len(DAYS) + len(valid_dates)


@pytest.mark.parametrize(
    ("times", "sentinels"),
    [(to_timestamps(DAYS), [0.0] * 30), (DAYS.strftime("%Y%m%d").astype(int), [0, 19000101, 99991231])],
)
def test_sentinels_among_numeric_dates_are_dropped(times, sentinels):
    np.testing.assert_array_equal(load_dataset(make_table([*times, *sentinels])).times, to_timestamps(DAYS))


def test_outlier_dates_are_dropped_from_test_file_and_from_second_file(tmp_path):
    first_path = write_csv(make_table(DAYS[:580]), tmp_path / "first.csv")
    dates_with_outliers = [*DAYS[580:].strftime("%d/%m/%Y"), "13/08/2032", "31/12/9999"]
    second_path = write_csv(make_table(dates_with_outliers), tmp_path / "second.csv")
    test_set = lw.split(first_path, "y", time="when", test=second_path).sets[2]
    assert test_set.rows == 20
    np.testing.assert_array_equal(load_dataset([first_path, second_path]).times, to_timestamps(DAYS))
