"""Tests of parsing set sizes and durations.

The `test` option of `lw.split` is the size of the test set: a fraction, a row count or a duration. `sets` summarizes
the training, validation and test sets, in that order. `make_table` puts its first argument in the time column "when",
beside a random input "x" and target "y".
"""

import pandas as pd
import pytest

import latewood as lw
from latewood.data.sizes import check_duration
from tests.data.helpers import load_dataset, make_table

HALF_MINUTES = pd.date_range("2022-01-01", periods=3000, freq="30s")  # 25 hours.


@pytest.mark.parametrize(
    ("size", "expected_row_count"), [("0,15", 450), ("12,5%", 375), ("1,000", 1000), ("30min", 60), ("1,5h", 180)]
)
def test_size_accepts_units_and_decimal_or_thousands_comma(size, expected_row_count):
    test_set = lw.split(make_table(HALF_MINUTES), "y", time="when", test=size).sets[2]
    assert test_set.rows == expected_row_count


def test_duration_longer_than_table_raises_with_unit_hint():
    table = make_table(HALF_MINUTES)
    # "30m" means 30 months, or 913 days, where the user may have intended 30 minutes, or 1800 seconds.
    check_duration(1800, load_dataset(table), "horizon")
    with pytest.raises(lw.LatewoodError, match=r"longer than the table.*\n.*30min.*30mo"):
        check_duration(913 * 86_400, load_dataset(table), "horizon")
    with pytest.raises(lw.LatewoodError, match=r"30min.*30mo"):
        lw.split(table, "y", time="when", test="30m")
