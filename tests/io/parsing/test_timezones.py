"""Tests of the UTC offsets of a time zone.

Offsets are in seconds. With `is_local`, the input times are local wall-clock times instead of UTC.
"""

from datetime import UTC, datetime

import numpy as np
import pytest

from latewood.io.parsing.timezones import TimeZone, to_utc_datetimes

NEW_YORK = TimeZone("America/New_York")
# Daylight saving time began at 07:00 UTC on this day, when the local time went from 02:00 to 03:00.
HOURLY_TIMES = datetime(2024, 3, 10, tzinfo=UTC).timestamp() + 3600.0 * np.arange(24)
STANDARD_OFFSET = -5 * 3600
DAYLIGHT_OFFSET = -4 * 3600


@pytest.mark.parametrize(("is_local", "transition_hour"), [(False, 7), (True, 3)])
def test_single_and_batch_offsets_change_at_transition(is_local, transition_hour):
    expected = [STANDARD_OFFSET if hour < transition_hour else DAYLIGHT_OFFSET for hour in range(24)]
    assert [NEW_YORK.get_utc_offset(seconds, is_local=is_local) for seconds in HOURLY_TIMES] == expected
    assert NEW_YORK.get_utc_offsets(HOURLY_TIMES, is_local=is_local).tolist() == expected


def test_get_datetime_offsets_matches_get_utc_offsets():
    expected = NEW_YORK.get_utc_offsets(HOURLY_TIMES).tolist()
    assert NEW_YORK.get_datetime_offsets(to_utc_datetimes(HOURLY_TIMES)) == expected
