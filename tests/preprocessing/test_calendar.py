"""Tests of computing calendar features from epoch seconds."""

from datetime import UTC, date, datetime

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latewood.preprocessing.calendar import CALENDAR_PARTS, compute_calendar_parts


@given(st.datetimes(datetime(1000, 1, 1), datetime(2999, 1, 1)))
def test_compute_calendar_parts_matches_standard_library(timestamp):
    seconds = timestamp.replace(microsecond=0, tzinfo=UTC).timestamp()
    parts = dict(zip(CALENDAR_PARTS, compute_calendar_parts(seconds), strict=True))
    assert [parts[name] for name in ("year", "month", "day", "weekday", "minute")] == [
        timestamp.year,
        timestamp.month,
        timestamp.day,
        timestamp.weekday(),
        timestamp.minute,
    ]
    # The day of the year is counted as in a non-leap year, such as 2001.
    assert parts["day of year"] == (date(2001, timestamp.month, 1) - date(2001, 1, 1)).days + timestamp.day
    np.testing.assert_array_equal(np.ravel(compute_calendar_parts(np.array([seconds]))), list(parts.values()))
