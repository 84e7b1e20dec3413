"""Calendar features of timestamps, such as the month and the weekday.

The conversion is Howard Hinnant's `civil_from_days`. It uses only arithmetic operators, so the same code serves a
scalar and an array.
"""

from typing import Any

from latewood.core.durations import SECONDS_PER_DAY

CALENDAR_PARTS = ("elapsed", "year", "month", "day of year", "day", "weekday", "time of day", "minute", "hour")
MONOTONIC_PARTS = ("elapsed", "year")  # These never decrease with time. The others are cyclic.
# The days that the training rows must span before a cyclic part generalizes to later rows.
MIN_SPAN_DAYS_BY_PART = {"month": 330, "day of year": 330, "day": 56, "weekday": 12}


def compute_calendar_parts(seconds: Any) -> tuple[Any, ...]:
    """Return the value of each of `CALENDAR_PARTS` for `seconds` since the Unix epoch.

    "elapsed" is in days since the epoch, "weekday" is 0 for Monday, and "time of day" is in hours. March 1 is day 60
    of every year.
    """
    days = seconds // SECONDS_PER_DAY
    # An era is 400 years (146,097 days), and the first starts on 0000-03-01, 719,468 days before the epoch.
    # Years are counted from March here, so that a leap day is the last of its year.
    era, day_of_era = divmod(days + 719_468, 146_097)
    year_of_era = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    days_since_march = day_of_era - (365 * year_of_era + year_of_era // 4 - year_of_era // 100)
    months_since_march = (5 * days_since_march + 2) // 153
    year_carry = months_since_march // 10  # 1 in January and February, and otherwise 0.
    second_of_day = seconds - days * SECONDS_PER_DAY
    return (
        seconds / SECONDS_PER_DAY,  # elapsed
        400 * era + year_of_era + year_carry,  # year
        months_since_march + 3 - 12 * year_carry,  # month
        days_since_march + 60 - 365 * year_carry,  # day of year
        days_since_march - (153 * months_since_march + 2) // 5 + 1,  # day
        (days + 3) % 7,  # weekday
        second_of_day / 3600,  # time of day
        second_of_day // 60 % 60,  # minute
        second_of_day // 3600,  # hour
    )
