"""Lengths of time units in seconds, which is the unit of every timestamp in latewood."""

SECONDS_PER_HOUR = 3600.0
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR
SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY

MAX_UTC_OFFSET_SECONDS = 14 * SECONDS_PER_HOUR  # That of the easternmost time zone.

# 364 days. A shift by this length keeps the weekday and, to about a day, the season.
SECONDS_PER_52_WEEKS = 52 * SECONDS_PER_WEEK

# The Julian year, which averages over leap years, and a twelfth of it. No calendar year or month has these lengths.
SECONDS_PER_MEAN_YEAR = 365.25 * SECONDS_PER_DAY
SECONDS_PER_MEAN_MONTH = SECONDS_PER_MEAN_YEAR / 12
