"""Tests of inferring whether a numeric time column is a month, a day or a step counter.

`make_table` puts its first argument in the time column "when", beside a random input "x" and target "y". `load_dataset`
returns the valid rows, sorted by time. `DAYS` is 600 consecutive days. A step counter only orders the rows, so its
dataset has no calendar.
"""

import numpy as np
import pytest

import latewood as lw
from tests.data.helpers import DAYS, load_dataset, make_table, to_timestamps


def test_ambiguous_month_and_day_raise_unless_year_is_first():
    days = DAYS[DAYS.day <= 12]  # Every day is also a valid month.
    table = make_table(days.year, a=days.day, b=days.month)
    with pytest.raises(lw.LatewoodError, match="can be the month"):
        load_dataset(table, time=["a", "b", "when"])
    np.testing.assert_array_equal(load_dataset(table, time=["when", "b", "a"]).times, to_timestamps(days))


@pytest.mark.parametrize("first_step", [0, 1, 5000])
def test_long_integer_sequence_is_step_counter(first_step):
    # The range includes numbers that are also valid years and spreadsheet dates.
    steps = np.arange(first_step, first_step + 150_000)
    assert not load_dataset(make_table(steps)).has_calendar
