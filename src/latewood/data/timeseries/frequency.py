"""Frequencies: calendar rules that number the periods of a time series.

A rule is a subclass of `Frequency` that maps times to period indices and back. Times are epoch seconds in local time,
so no rule depends on daylight saving. The module `frequency_inference` finds the rule that a table's times follow.
"""

import calendar
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.week_numbering import WEEK_NUMBERINGS, WeekNumberingName
from latewood.io.parsing.dates import to_epoch_seconds

# From the largest unit to the smallest.
SECONDS_BY_UNIT = {
    "week": SECONDS_PER_WEEK,
    "day": SECONDS_PER_DAY,
    "hour": SECONDS_PER_HOUR,
    "minute": 60.0,
    "second": 1.0,
}
BUSINESS_DAYS = "1111100"  # A weekmask, as in numpy.busday_offset.

_TOLERANCE_SECONDS = 1e-4  # Above the rounding error of float64 epoch seconds.
_FIRST_MONDAY_SECONDS = 4 * SECONDS_PER_DAY  # 1970-01-05.
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WEEK_YEARS = range(1900, 2200)  # The years whose week starts are tabulated.


class Frequency(msgspec.Struct, frozen=True, dict=True, tag_field="kind"):
    """A schedule of times. Consecutive scheduled times have consecutive period indices."""

    @property
    def period_seconds(self) -> float:
        """The nominal seconds between periods. A month counts as its mean length."""
        raise NotImplementedError

    def get_period_indices(self, times: np.ndarray) -> np.ndarray:
        """Return the index of the last scheduled time at or before each time.

        Args:
            times: Local epoch seconds, shape (time_count,), in any order and without NaN.

        Returns:
            Integers, shape (time_count,). Only their differences have a meaning, since each rule has its own period 0.
        """
        raise NotImplementedError

    def get_period_times(self, indices: np.ndarray) -> np.ndarray:
        """Return the scheduled time of each period.

        Args:
            indices: Integer period indices, shape (period_count,).

        Returns:
            Local epoch seconds, shape (period_count,).
        """
        raise NotImplementedError

    def describe(self) -> str:
        """Return the rule in words, such as "monthly on the last business day"."""
        raise NotImplementedError

    def get_nearest_indices(self, times: np.ndarray, max_lead: float = 0.5) -> np.ndarray:
        """Return the period index of each time, allowing for rows that are dated slightly early.

        A time belongs to the next period if it is nearer to that one, and less than `max_lead` periods before it.

        Args:
            times: Local epoch seconds, shape (time_count,).
            max_lead: How early a row may be, as a fraction of `period_seconds`.

        Returns:
            Integers, shape (time_count,).
        """
        indices = self.get_period_indices(times)
        seconds_to_next = self.get_period_times(indices + 1) - times
        seconds_since_previous = times - self.get_period_times(indices)
        return indices + (seconds_to_next < np.minimum(seconds_since_previous, max_lead * self.period_seconds))

    def count_periods(self, index: int, seconds: float) -> int:
        """Return how many periods follow period `index` within a duration of `seconds`."""
        end = self.get_period_times(np.array([index])) + seconds + self.period_seconds / 10
        return int(self.get_period_indices(end)[0]) - index

    def contains(self, times: np.ndarray) -> np.ndarray:
        """Return whether each of `times` is a scheduled time."""
        return np.abs(times - self.get_period_times(self.get_period_indices(times))) < _TOLERANCE_SECONDS


class CyclicFrequency(Frequency, frozen=True, tag="cyclic"):
    """Fixed offsets in a cycle of fixed length: every 6 hours, every 2 weeks, business days, opening hours.

    Attributes:
        cycle_seconds: The length of a cycle. Cycles start at its multiples, counted from the epoch.
        offset_seconds: The scheduled times within a cycle (its slots), in ascending order.
    """

    cycle_seconds: float
    offset_seconds: tuple[float, ...]

    @cached_property
    def period_seconds(self) -> float:
        gaps = np.diff(self.offset_seconds, append=self.offset_seconds[0] + self.cycle_seconds)
        return float(np.quantile(gaps, 0.5, method="lower"))

    def get_period_indices(self, times: np.ndarray) -> np.ndarray:
        cycles, offsets = np.divmod(times + _TOLERANCE_SECONDS, self.cycle_seconds)
        slots = np.searchsorted(self.offset_seconds, offsets, "right") - 1
        return cycles.astype(np.int64) * len(self.offset_seconds) + slots

    def get_period_times(self, indices: np.ndarray) -> np.ndarray:
        cycles, slots = np.divmod(indices, len(self.offset_seconds))
        return cycles * self.cycle_seconds + np.array(self.offset_seconds)[slots]

    def describe(self) -> str:
        offsets = np.array(self.offset_seconds)
        weekdays = [_WEEKDAYS[day] for day in np.unique(to_weekdays(offsets)).astype(int)]
        if len(offsets) == 1:
            interval = _describe_interval(self.cycle_seconds)
            return f"{interval} on {weekdays[0]}" if self.cycle_seconds % SECONDS_PER_WEEK == 0 else interval
        days = "business days" if weekdays == list(_WEEKDAYS[:5]) else ", ".join(weekdays)
        if self.cycle_seconds != SECONDS_PER_WEEK or len(weekdays) == len(_WEEKDAYS):
            days = "every day"
        times_of_day = [_format_time_of_day(offset) for offset in np.unique(offsets % SECONDS_PER_DAY)]
        if len(times_of_day) == 1:
            return days
        if len(times_of_day) <= 4:
            return f"{days} at {', '.join(times_of_day)}"
        return f"{_describe_interval(self.period_seconds)} from {times_of_day[0]} to {times_of_day[-1]}, {days}"


@dataclass(frozen=True)
class MonthDay:
    """One day of each month: `day`, rolled to a day of `weekmask`, then moved by `shift` days of `weekmask`.

    Attributes:
        day: The day of the month, from 1. It is clipped to the month's length, so 31 is the last day.
        weekmask: A 1 for each valid day of the week, from Monday, as in `numpy.busday_offset`.
        roll: The direction in which an invalid `day` moves to a valid one, as in `numpy.busday_offset`.
        shift: The number of valid days to move after that. It is negative to move back.
    """

    day: int
    weekmask: str = "1111111"
    roll: Literal["following", "preceding", "modifiedfollowing"] = "following"
    shift: int = 0

    def get_days(self, months: np.ndarray) -> np.ndarray:
        """Return the days since the epoch for `months`, which count from January 1970."""
        starts = months.astype("M8[M]")
        days = np.minimum(starts.astype("M8[D]") + (self.day - 1), (starts + 1).astype("M8[D]") - 1)
        return np.busday_offset(days, self.shift, self.roll, self.weekmask).astype(np.int64)

    def describe(self) -> str:
        """Return the day in words, such as "the 2nd Tue"."""
        unit = {"1111111": "day", BUSINESS_DAYS: "business day"}.get(self.weekmask)
        name = unit or _WEEKDAYS[self.weekmask.index("1")]
        if self.day == 1 and self.roll == "following":
            return f"the {_format_ordinal(self.shift + 1)} {name}"
        if self.day == 31 and self.roll == "preceding":
            return f"the {_format_ordinal(1 - self.shift)} last {name}" if self.shift else f"the last {name}"
        day = f"the {_format_ordinal(self.day)}"
        return day if unit == "day" else f"{day} or the {self.roll.replace('modified', 'modified ')} {name}"


class MonthlyFrequency(Frequency, frozen=True, tag="monthly"):
    """Fixed days of every n-th month: semi-monthly, monthly, quarterly, yearly, or a fiscal calendar.

    Attributes:
        interval_months: The months from one cycle to the next.
        first_month: The month in which cycle 0 starts, where January 1970 is 0.
        days: The scheduled days of a cycle, in ascending order.
        time_of_day: Seconds after midnight.
    """

    interval_months: int
    first_month: int
    days: tuple[MonthDay, ...]
    time_of_day: float = 0.0

    @property
    def period_seconds(self) -> float:
        return self.interval_months * SECONDS_PER_MEAN_MONTH / len(self.days)

    def count_periods(self, index: int, seconds: float) -> int:
        return int(seconds / self.period_seconds + 0.1)  # 30 days reach the next month, whatever its length.

    def get_period_indices(self, times: np.ndarray) -> np.ndarray:
        cycles = np.unique((to_month_indices(times) - self.first_month) // self.interval_months)
        # A rolled day may lie in the month before or after its own.
        candidates = np.unique(cycles[:, None] * len(self.days) + np.arange(-2 * len(self.days), 2 * len(self.days)))
        return candidates[np.searchsorted(self.get_period_times(candidates), times + _TOLERANCE_SECONDS, "right") - 1]

    def get_period_times(self, indices: np.ndarray) -> np.ndarray:
        cycles, slots = np.divmod(indices, len(self.days))
        months = cycles * self.interval_months + self.first_month
        return np.choose(slots, [day.get_days(months) for day in self.days]) * SECONDS_PER_DAY + self.time_of_day

    def describe(self) -> str:
        if self.interval_months == len(self.days) == 12:
            weeks = "-".join(map(str, np.diff([day.shift for day in self.days[:4]])))
            return f"fiscal periods of {weeks} weeks, on {_WEEKDAYS[self.days[0].weekmask.index('1')]}"
        days = " and ".join(day.describe() for day in self.days)
        if self.interval_months == 1:
            return f"monthly on {days}"
        months = sorted({(self.first_month + self.interval_months * index) % 12 for index in range(12)})
        interval = {3: "quarterly", 12: "yearly"}.get(self.interval_months, f"every {self.interval_months} months")
        return f"{interval} on {days} of {', '.join(calendar.month_abbr[month + 1] for month in months)}"


class YearWeekFrequency(Frequency, frozen=True, tag="year_week"):
    """Weeks that restart on January 1. Each is dated by its first day, under the convention `numbering`."""

    numbering: WeekNumberingName

    @property
    def period_seconds(self) -> float:
        return SECONDS_PER_WEEK

    @cached_property
    def _week_starts(self) -> np.ndarray:
        """The start of each week in epoch seconds. It is tabulated, since the number of weeks varies by year."""
        numbering = WEEK_NUMBERINGS[self.numbering]
        weeks = [(year, week) for year in _WEEK_YEARS for week in numbering.get_weeks(year)]
        return np.array([to_epoch_seconds(numbering.get_week_start(year, week)) for year, week in weeks])

    def get_period_indices(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._week_starts, times + _TOLERANCE_SECONDS, "right") - 1

    def get_period_times(self, indices: np.ndarray) -> np.ndarray:
        clipped_indices = indices.clip(0, len(self._week_starts) - 1)
        return self._week_starts[clipped_indices] + (indices - clipped_indices) * SECONDS_PER_WEEK

    def describe(self) -> str:
        return "every week, restarting on January 1"


AnyFrequency = CyclicFrequency | MonthlyFrequency | YearWeekFrequency


def to_month_indices(times: np.ndarray) -> np.ndarray:
    """Convert `times` in epoch seconds to months since January 1970."""
    return (times // SECONDS_PER_DAY).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64)


def to_weekdays(times: np.ndarray) -> np.ndarray:
    """Convert `times` in epoch seconds to days of the week, where Monday is 0."""
    return (times - _FIRST_MONDAY_SECONDS) % SECONDS_PER_WEEK // SECONDS_PER_DAY


def _describe_interval(seconds: float) -> str:
    name = next((name for name, unit in SECONDS_BY_UNIT.items() if seconds % unit == 0), "second")
    count = seconds / SECONDS_BY_UNIT[name]
    return f"every {name}" if count == 1 else f"every {count:g} {name}s"


def _format_time_of_day(seconds: float) -> str:
    """Format `seconds` after midnight as HH:MM."""
    return f"{int(seconds // SECONDS_PER_HOUR):02}:{int(seconds % SECONDS_PER_HOUR // 60):02}"


def _format_ordinal(number: int) -> str:
    suffix = "th" if number // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
