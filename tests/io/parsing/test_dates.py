"""Tests of parsing one string as a timestamp.

The second argument of `parse_utc_timestamp` is a strftime format, or the field order of an ambiguous date, such as
"dmy" for day, month, year. `FUZZED_TEXT` generates arbitrary and date-like strings.
"""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latewood.io.parsing.dates import parse_utc_timestamp
from tests.io.parsing.helpers import FUZZED_TEXT


@pytest.mark.parametrize(
    ("text", "expected_fields"),
    [
        ("2024-03-05", (2024, 3, 5)),
        ("2024-03", (2024, 3, 1)),
        ("20240305T101500Z", (2024, 3, 5, 10, 15)),
        ("2024-W10-2", (2024, 3, 5)),
        ("2024-065", (2024, 3, 5)),
        ("2024-03-05T10:15:00+02:00", (2024, 3, 5, 8, 15)),
        ("2024-03-05 10:15:00.5-0530", (2024, 3, 5, 15, 45, 0, 500000)),
        ("5 March 2024", (2024, 3, 5)),
        ("Tue, 05 Mar 2024 10:15:00 GMT", (2024, 3, 5, 10, 15)),
        ("March 5th, 2024 at 1:05 PM", (2024, 3, 5, 13, 5)),
        ("05-MAR-24", (2024, 3, 5)),
        ("Mar-24", (2024, 3, 1)),
        ("5. März 2024", (2024, 3, 5)),
        ("2024年3月5日", (2024, 3, 5)),
        ("Q2 2024", (2024, 4, 1)),
        ("05/03/99 12:00 am", (1999, 3, 5)),
        ("05.03.2024 18.00.00", (2024, 3, 5, 18)),
        ("03/2024", (2024, 3, 1)),
    ],
)
def test_parse_utc_timestamp_handles_common_formats(text, expected_fields):
    assert parse_utc_timestamp(text, "dmy") == datetime(*expected_fields, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "text", ["31/02/2024", "2024-13-01", "10 TO 12", "1.2.3", "12:30:45", "March", "2024-01-01 25:00"]
)
def test_parse_utc_timestamp_rejects_invalid_dates(text):
    assert parse_utc_timestamp(text, "dmy") is None


@given(
    st.datetimes(datetime(1969, 1, 1), datetime(2068, 12, 31)),  # The default range of two-digit years.
    st.sampled_from(["%d/%m/%Y", "%m-%d-%y", "%Y.%m.%d", "%d %b %Y", "%B %d, %Y"]),
    st.sampled_from([" %H:%M:%S", " %I:%M:%S %p"]),
)
def test_parse_utc_timestamp_round_trips_any_datetime(timestamp, date_format, time_format):
    order = "mdy" if date_format.startswith("%m") else "dmy"
    expected = timestamp.replace(microsecond=0, tzinfo=UTC).timestamp()
    assert parse_utc_timestamp(timestamp.strftime(date_format + time_format), order) == expected


@given(FUZZED_TEXT)
def test_parse_utc_timestamp_returns_finite_value_or_none(text):
    for notation in ("dmy", "mdy", "ymd", "%d%m"):
        seconds = parse_utc_timestamp(text, notation)
        assert seconds is None or np.isfinite(seconds)
