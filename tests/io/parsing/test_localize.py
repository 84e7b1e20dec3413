"""Tests of choosing the century of two-digit years.

The target is the year plus noise, so a date that is parsed in the wrong century changes the prediction.
"""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import latewood as lw


@pytest.mark.parametrize(("first_year", "last_year"), [(1928, 2005), (2025, 2090), (1870, 1940)])
@pytest.mark.parametrize("time_columns", [("day",), ()])
def test_two_digit_years_use_centuries_of_training_dates(first_year, last_year, time_columns):
    generator = np.random.default_rng(0)
    years = generator.integers(first_year, last_year, 300)
    dates = [date(year, 3, 15) for year in years]
    frame = pl.DataFrame({"column": dates, "y": years + generator.normal(0, 8, 300)})
    frame = frame.with_columns(day=pl.Series([date(2021, 1, 1) + timedelta(index) for index in range(300)]))
    # The minimum and maximum dates of SQL Server, which must not affect the century.
    sentinel_rows = frame[:2].with_columns(
        pl.col("day") - timedelta(2), column=pl.Series([date(1753, 1, 1), date(9999, 12, 31)])
    )
    # `keep` exempts "column" from the leak checks, and `feature_share` (`max_features`) lets every split use it.
    plan = lw.Plan("y", time=time_columns, keep=("column",), model="forest", trees=3, feature_share=1.0)
    model = lw.fit(pl.concat([sentinel_rows, frame]), plan, threads=1)
    expected = model.predict(frame)["prediction"].to_list()
    for date_format in ("%d/%m/%y", "%d-%b-%y"):
        two_digit_frame = frame.with_columns(pl.col("column").dt.to_string(date_format))
        assert model.predict(two_digit_frame)["prediction"].to_list() == expected
        assert [model.predict(record)["prediction"] for record in two_digit_frame[:10].to_dicts()] == pytest.approx(
            expected[:10]
        )
