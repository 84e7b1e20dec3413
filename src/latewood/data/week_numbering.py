"""Define the conventions for numbering weeks, and infer which one a table's year and week columns follow."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

import numpy as np
import polars as pl

from latewood.io.parsing.dates import expand_two_digit_year

WeekNumberingName = Literal["iso", "ordinal", "epidemiological", "sunday_0", "monday_0", "sunday_1", "monday_1"]
_MONDAY = 0
_SUNDAY = 6


@dataclass(frozen=True)
class WeekNumbering:
    """A convention for numbering the weeks of a year.

    Attributes:
        january_day: The day of January that week 1 contains.
        first_weekday: The day on which weeks start, from 0 for Monday, or None for the weekday of January 1.
        is_split_by_new_year: Whether weeks end with the year, so that its first and last may have under 7 days.
    """

    january_day: int
    first_weekday: int | None
    is_split_by_new_year: bool

    def get_first_week_start(self, year: int) -> date:
        """Return the first day of week 1 of `year`, which may lie in December."""
        day = date(year, 1, self.january_day)
        return day if self.first_weekday is None else day - timedelta((day.weekday() - self.first_weekday) % 7)

    def get_week_start(self, year: int, week: int) -> date:
        """Return the first day of `week` in `year`."""
        start = self.get_first_week_start(year) + timedelta(weeks=week - 1)
        return max(start, date(year, 1, 1)) if self.is_split_by_new_year else start

    def get_year_and_week(self, day: date) -> tuple[int, int]:
        """Return the year and the number of the week that contains `day`."""
        year = day.year
        if not self.is_split_by_new_year:
            candidate_years = (year + 1, year, year - 1)
            year = next(candidate for candidate in candidate_years if self.get_first_week_start(candidate) <= day)
        return year, (day - self.get_first_week_start(year)).days // 7 + 1

    def get_weeks(self, year: int) -> range:
        """Return the week numbers that `year` has."""
        if self.is_split_by_new_year:
            _, first_week = self.get_year_and_week(date(year, 1, 1))
            _, last_week = self.get_year_and_week(date(year, 12, 31))
            return range(first_week, last_week + 1)
        week_count = (self.get_first_week_start(year + 1) - self.get_first_week_start(year)).days // 7
        return range(1, week_count + 1)


# In order of preference, for when several fit a table equally well.
WEEK_NUMBERINGS: dict[WeekNumberingName, WeekNumbering] = {
    "iso": WeekNumbering(4, _MONDAY, False),
    "ordinal": WeekNumbering(1, None, True),  # (day of year - 1) // 7 + 1
    "epidemiological": WeekNumbering(4, _SUNDAY, False),
    "sunday_0": WeekNumbering(7, _SUNDAY, True),  # strftime's %U
    "monday_0": WeekNumbering(7, _MONDAY, True),  # strftime's %W
    "sunday_1": WeekNumbering(1, _SUNDAY, True),  # A spreadsheet's WEEKNUM
    "monday_1": WeekNumbering(1, _MONDAY, True),
}


def infer_week_numbering(years: pl.Series, weeks: pl.Series) -> WeekNumberingName:
    """Return "iso" if every row's week exists in it, and otherwise the numbering that contradicts the fewest rows.

    Args:
        years: Each row's year, as a number or as text.
        weeks: Each row's week, such as 7 or "W07".
    """
    periods = pl.DataFrame({"year": years, "week": weeks}).group_by("year", "week").len()
    periods = periods.select(pl.all().cast(pl.String).str.extract(r"(\d+)").cast(pl.Int64, strict=False)).drop_nulls()
    row_counts = {
        (expand_two_digit_year(year), week): row_count
        for year, week, row_count in periods.iter_rows()
        if 1800 <= expand_two_digit_year(year) < 2200
    }
    if not _count_invalid_rows(WEEK_NUMBERINGS["iso"], row_counts):
        return "iso"
    typical_row_count = float(np.median(list(row_counts.values())))
    distinct_years = {year for year, _ in row_counts}
    first_period = min(row_counts)
    last_period = max(row_counts)

    def count_contradictions(name: WeekNumberingName) -> float:
        """Count the rows in weeks that do not exist, plus the rows expected in weeks that the table skips."""
        numbering = WEEK_NUMBERINGS[name]
        expected_periods = {(year, week) for year in distinct_years for week in numbering.get_weeks(year)}
        absent_count = sum(first_period < period < last_period for period in expected_periods - row_counts.keys())
        return _count_invalid_rows(numbering, row_counts) + absent_count * typical_row_count

    return min(WEEK_NUMBERINGS, key=count_contradictions)


def _count_invalid_rows(numbering: WeekNumbering, row_counts: dict[tuple[int, int], int]) -> int:
    return sum(count for (year, week), count in row_counts.items() if week not in numbering.get_weeks(year))
