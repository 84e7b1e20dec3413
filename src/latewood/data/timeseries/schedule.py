"""Schedules, which map UTC timestamps to period indices and back, and the time columns of rows for new periods.

A `Frequency` is a calendar rule in local time. A `Schedule` adds the time zone in which that rule holds.
"""

from dataclasses import dataclass
from datetime import timedelta, timezone

import numpy as np
import polars as pl

from latewood.core.durations import MAX_UTC_OFFSET_SECONDS, SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_WEEK
from latewood.data.time_index import TimeSpec
from latewood.data.timeseries.daylight_saving import infer_daylight_saving_zone
from latewood.data.timeseries.frequency import AnyFrequency, MonthlyFrequency, YearWeekFrequency
from latewood.data.timeseries.frequency_inference import MIN_REGULARITY, infer_frequency
from latewood.data.week_numbering import WEEK_NUMBERINGS
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.timezones import UTC_ZONE, TimeZone

_UTC_OFFSET_UNIT_SECONDS = SECONDS_PER_HOUR / 4  # Every zone's offset is a multiple of this.
_MAX_LEAD_PERIODS = 0.25  # A row may be this early, as on the day before a holiday.
_MAX_CHECKED_PERIODS = 20_000  # Bounds the cost of checking a week of very short periods for equal spacing.
_REFERENCE_PERIOD_COUNT = 60  # A period's row count is compared with those of this many periods before it.
_MIN_STEADY_RATIO = 0.8  # Row counts are steady if their 0.1 quantile is at least this fraction of their median.
_MIN_ISOLATING_GAP = 3  # In periods. A gap up to this long may be a weekend.
_MAX_ISOLATED_ROWS = 2  # More rows after a long gap suggest an outage, not mistyped dates.


@dataclass(frozen=True)
class Schedule:
    """A frequency, and the time zone in which it holds. By default, that is the zone of the table's `TimeSpec`.

    Attributes:
        frequency: The calendar rule.
        is_utc: Whether the rule holds in UTC, so that periods keep their length across daylight saving transitions.
        zone: Overrides the table's zone, for local times that were converted to UTC.
    """

    frequency: AnyFrequency
    is_utc: bool = False
    zone: TimeZone | None = None

    def get_period_indices(self, times: np.ndarray, time_spec: TimeSpec) -> np.ndarray:
        """Return the period index of each of `times` (UTC epoch seconds) in a table with `time_spec`."""
        distinct_times, inverse = np.unique(times, return_inverse=True)
        local_times = distinct_times + self._get_zone(time_spec).get_utc_offsets(distinct_times)
        return self.frequency.get_nearest_indices(local_times, _MAX_LEAD_PERIODS)[inverse]

    def get_period_times(self, indices: np.ndarray, time_spec: TimeSpec) -> np.ndarray:
        """Return the UTC epoch seconds of each of the period `indices` in a table with `time_spec`."""
        times = self.frequency.get_period_times(indices)
        return times - self._get_zone(time_spec).get_utc_offsets(times, is_local=True)

    def follow_daylight_saving(self, times: np.ndarray, time_spec: TimeSpec) -> "Schedule":
        """Return a schedule with a time zone if the times reveal one, and otherwise this schedule.

        A schedule that was inferred between two daylight saving transitions has no zone until times pass the next.

        Args:
            times: UTC epoch seconds, distinct and ascending, shape (time_count,).
            time_spec: The table's time columns and zone.
        """
        if self.zone or time_spec.zone or self.frequency.contains(times[-1:]).all():
            return self
        inferred = infer_schedule(times, times, time_spec)
        if inferred and inferred.zone and inferred.frequency.period_seconds == self.frequency.period_seconds:
            return inferred
        return self

    def _get_zone(self, time_spec: TimeSpec) -> TimeZone:
        if self.is_utc:
            return UTC_ZONE
        return self.zone or time_spec.zone or UTC_ZONE


def infer_schedule(
    times: np.ndarray, local_times: np.ndarray, time_spec: TimeSpec, min_regularity: float = MIN_REGULARITY
) -> Schedule | None:
    """Infer the schedule of a table. It holds in local time unless the rows follow a rule in UTC or another zone.

    Args:
        times: UTC epoch seconds, shape (row_count,).
        local_times: `times` plus the UTC offsets of `time_spec.zone`, if there is one.
        time_spec: The table's time columns and zone.
        min_regularity: The minimum fraction of consecutive distinct times that must be adjacent periods.

    Returns:
        The schedule, or None if the times are irregular.
    """
    if WEEK_NUMBERINGS[time_spec.week_numbering].is_split_by_new_year:
        return Schedule(YearWeekFrequency(time_spec.week_numbering))
    zone = infer_daylight_saving_zone(times, local_times) if time_spec.has_calendar else None
    if zone:
        frequency = infer_frequency(times + zone.get_utc_offsets(times), min_regularity=min_regularity)
        if frequency:
            return Schedule(frequency, zone=zone)
    local_frequency = infer_frequency(local_times, has_calendar=time_spec.has_calendar, min_regularity=min_regularity)
    if time_spec.has_calendar and not time_spec.zone:
        eastern_schedule = _infer_eastern_schedule(times, local_frequency, min_regularity)
        if eastern_schedule:
            return eastern_schedule
    utc_frequency = infer_frequency(times, min_regularity=min_regularity) if time_spec.zone else None
    if utc_frequency is None:
        return None if local_frequency is None else Schedule(local_frequency)
    if local_frequency is None or _is_utc_preferred(times, utc_frequency, local_times, local_frequency):
        return Schedule(utc_frequency, is_utc=True)
    return Schedule(local_frequency)


def _is_utc_preferred(
    times: np.ndarray, utc_frequency: AnyFrequency, local_times: np.ndarray, local_frequency: AnyFrequency
) -> bool:
    """Return whether the rule in UTC describes the rows better than the rule in local time."""
    utc_fraction = utc_frequency.contains(times).mean()
    local_fraction = local_frequency.contains(local_times).mean()
    if utc_fraction != local_fraction:
        return bool(utc_fraction > local_fraction)
    if local_frequency.period_seconds <= SECONDS_PER_HOUR:
        # Equal spacing means no opening hours, so the hour that daylight saving repeats has rows too.
        period_count = min(SECONDS_PER_WEEK // local_frequency.period_seconds, _MAX_CHECKED_PERIODS)
        period_times = local_frequency.get_period_times(np.arange(period_count + 1, dtype=int))
        return bool(np.ptp(np.diff(period_times)) < 1)
    # The rows span no transition, so the zone in which periods start at midnight is the more likely.
    utc_phase = np.median(times % min(utc_frequency.period_seconds, SECONDS_PER_DAY))
    local_phase = np.median(local_times % min(local_frequency.period_seconds, SECONDS_PER_DAY))
    return bool(utc_phase == 0 and local_phase > 0)


def _infer_eastern_schedule(
    times: np.ndarray, utc_frequency: AnyFrequency | None, min_regularity: float
) -> Schedule | None:
    """Return a monthly schedule of midnights east of UTC, if more `times` follow it than follow `utc_frequency`.

    In UTC such a midnight is on the day before, for which there may be no rule, as for a month's first business day.
    """
    offset = float(np.quantile(-times % SECONDS_PER_DAY, 0.5, method="lower"))
    is_valid_offset = 0 < offset <= MAX_UTC_OFFSET_SECONDS and offset % _UTC_OFFSET_UNIT_SECONDS == 0
    if not is_valid_offset or (utc_frequency and utc_frequency.period_seconds < SECONDS_PER_WEEK):
        return None
    frequency = infer_frequency(times + offset, min_regularity=min_regularity)
    if not isinstance(frequency, MonthlyFrequency):
        return None
    if utc_frequency and frequency.contains(times + offset).sum() <= utc_frequency.contains(times).sum():
        return None
    return Schedule(frequency, zone=TimeZone(fixed_offset=offset))


def find_last_period(indices: np.ndarray, row_counts: np.ndarray | None = None) -> int:
    """Return the index of the last period that most series have reached. Rows after it are postdated.

    Args:
        indices: Period indices, in any order and with repeats.
        row_counts: The number of rows at each of `indices`, if not 1.
    """
    periods, inverse = np.unique(indices, return_inverse=True)
    counts = np.bincount(inverse, row_counts)
    gaps = np.diff(periods)
    for start in range(max(len(periods) - _REFERENCE_PERIOD_COUNT, len(periods) // 2 + 1), len(periods)):
        reference_counts = counts[max(start - _REFERENCE_PERIOD_COUNT, 0) : start]
        trailing_row_count = counts[start:].sum()
        low_count, median_count = np.quantile(reference_counts, [0.1, 0.5], method="lower")
        max_count = low_count / 2
        # Where series are intermittent, a period counts as sparse only if it has fewer rows than any other.
        if low_count < _MIN_STEADY_RATIO * median_count:
            max_count = min(max_count, reference_counts.min() - 1)
        is_sparse = counts[start:].max() <= max_count < reference_counts[-1] and trailing_row_count <= median_count
        is_isolated = gaps[start - 1] > gaps[: start - 1].max(initial=_MIN_ISOLATING_GAP)
        if is_sparse or (is_isolated and trailing_row_count <= _MAX_ISOLATED_ROWS):
            return int(periods[start - 1])
    return int(periods[-1])


def build_time_columns(times: np.ndarray, time_spec: TimeSpec) -> pl.DataFrame:
    """Return the time columns of `time_spec` for rows at `times` (UTC epoch seconds), as a parsed frame holds them."""
    if not time_spec.has_calendar:
        steps = pl.Series(time_spec.columns[0], times / SECONDS_PER_DAY)
        return pl.DataFrame(steps if (times % SECONDS_PER_DAY).any() else steps.cast(pl.Int64))
    offsets = time_spec.zone.get_utc_offsets(times) if time_spec.zone else np.zeros(len(times))
    datetimes = to_datetimes(times + offsets)
    columns = [
        _extract_time_component(role, datetimes, offsets, time_spec).alias(name)
        for name, role in time_spec.roles_by_column.items()
    ]
    if time_spec.utc_offset_column:
        columns.append(pl.Series(time_spec.utc_offset_column, offsets))
    return pl.DataFrame(columns)


def to_datetimes(seconds: np.ndarray) -> pl.Series:
    """Convert epoch `seconds` to datetimes with no zone."""
    return pl.Series(np.round(seconds * 1e6).astype(np.int64)).cast(DATETIME_DTYPE)


def _extract_time_component(role: str, datetimes: pl.Series, offsets: np.ndarray, time_spec: TimeSpec) -> pl.Series:
    """Return the component of the local `datetimes` that a time column with `role` holds, such as the year."""
    if role == "date":
        return datetimes if len(time_spec.roles) == 1 else datetimes.dt.truncate("1d")
    if role == "clock":
        zones = [timezone(timedelta(seconds=offset)) if time_spec.zone else None for offset in offsets.tolist()]
        texts = [time.replace(tzinfo=zone).isoformat() for time, zone in zip(datetimes.dt.time(), zones, strict=True)]
        return pl.Series(texts, dtype=pl.String)
    if role in ("year", "week") and "week" in time_spec.roles:
        pairs = map(WEEK_NUMBERINGS[time_spec.week_numbering].get_year_and_week, datetimes.dt.date())
        return pl.Series([year if role == "year" else week for year, week in pairs], dtype=pl.Int64)
    if role == "day" and "month" not in time_spec.roles:
        role = "ordinal_day"
    return getattr(datetimes.dt, role)().cast(pl.Int64)
