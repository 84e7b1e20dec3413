"""Infers the period that each row of a related table covers, such as the week of a weekly total.

Only the period's length is inferred, from the gaps between dates. No shared schedule is needed, so each key may have
its own anchor, as billing cycles do, and periods may be absent. Where rows differ in length, all count as the longest.
The resolution (`Join.grain`) is the calendar unit to which times are truncated before they are compared.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latewood.core.config.joins import Join, PeriodLabel, TimeResolution
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.schema import Schema
from latewood.data.target_column import MIN_DOMINANT_FRACTION
from latewood.data.timeseries.daylight_saving import infer_daylight_saving_zone
from latewood.data.timeseries.frequency_inference import MIN_REGULARITY
from latewood.data.timeseries.spacing import compute_key_gaps, infer_spacing_seconds
from latewood.relational.availability import (
    SECONDS_BY_RESOLUTION,
    count_months,
    find_next_month_starts,
    has_time_zone,
    snap_to_month_starts,
    truncate_local_times,
)
from latewood.relational.hidden_periods import infer_coarsest_period, infer_grouping_period
from latewood.relational.specs import RelatedTableSpec

# The fraction of rows that must lie on a resolution's boundaries. A coarse one delays the other rows for longer.
_MIN_ALIGNED_FRACTIONS: dict[TimeResolution, float] = {"year": 0.7, "month": 0.7, "day": 0.5, "hour": 0.5}
_MAX_SAMPLED_ROWS = 200_000  # Larger tables are subsampled.
_MIN_MONTH_START_FRACTION = 0.9  # Above 5/7, the fraction of last business days that are also last days.
_MIN_GAPS_PER_ROW = 1 / 3  # With fewer, most keys have one row and their gaps say little.
_END_NAME_PATTERN = re.compile(r"(?<![A-Za-z])(?i:end|ending|ended)(?![a-z])|End(ing|ed)?(?![a-z])")


def infer_period(
    join: Join,
    spec: RelatedTableSpec,
    local_times: np.ndarray,
    key_codes: np.ndarray,
    other_dates: Sequence[np.ndarray],
    schema: Schema,
    main_schema: Schema,
) -> Join:
    """Return `join` with its period, its resolution and the clock on which its times are compared.

    Args:
        join: Has its time columns and its delay.
        spec: The user's settings. A `period` or `dated_by` that they declare is not inferred.
        local_times: Each related row's time, in epoch seconds on its local clock, or NaN. Shape (row_count,).
        key_codes: An integer for each row's key. Shape (row_count,).
        other_dates: The table's other date columns, each like `local_times`. One may hold the start of the period.
        schema: The related table's schema.
        main_schema: The main table's schema.
    """
    assert schema.time_spec
    assert main_schema.time_spec
    has_calendar = schema.time_spec.has_calendar
    spacing_seconds = infer_row_spacing_seconds(local_times, key_codes, has_calendar)
    # A row that is known at its own time, or in advance, does not wait for its period to end. Nor does a row of a
    # self-join (`is_context`).
    waits_for_period_end = join.known == "before" and not join.is_context
    if waits_for_period_end and spec.period is None:
        spacing_seconds = _infer_longest_period(local_times, key_codes, other_dates, spacing_seconds, has_calendar)
    inferred_period = spacing_seconds if waits_for_period_end else 0.0
    period = inferred_period if spec.period is None else spec.period
    if not has_calendar:
        return replace(join, period=period if period > SECONDS_PER_DAY else 0.0, dated_by=spec.dated_by or "start")
    dated_by = spec.dated_by or _infer_period_label(join, local_times, other_dates, period)
    max_unit_seconds = spec.period or spacing_seconds or np.inf
    # A snapshot or a version holds from its date, even if every date is the first of a month.
    if dated_by == "end" or (spec.period == 0 and schema.time_spec.roles == ("date",)):
        max_unit_seconds = min(max_unit_seconds, SECONDS_PER_DAY)
    resolutions = [
        name
        for name, unit_seconds in SECONDS_BY_RESOLUTION.items()
        if unit_seconds <= max_unit_seconds and _is_aligned(local_times, name)
    ]
    if waits_for_period_end and resolutions:
        period = max(period, SECONDS_BY_RESOLUTION[resolutions[0]])
    resolution: TimeResolution = next(
        (name for name in resolutions if _is_multiple(join.delay, SECONDS_BY_RESOLUTION[name])), "instant"
    )
    both_have_zones = has_time_zone(schema) and has_time_zone(main_schema)
    zone = schema.time_spec.zone
    has_different_zone = both_have_zones and (
        zone != main_schema.time_spec.zone or bool(zone and zone.offset_tolerance)
    )
    return replace(
        join,
        period=period,
        dated_by=dated_by,
        grain="instant" if has_different_zone and waits_for_period_end else resolution,
        local=not both_have_zones,
        uses_side_zone=both_have_zones and zone != main_schema.time_spec.zone and join.known == "same_time",
    )


def infer_row_spacing_seconds(local_times: np.ndarray, key_codes: np.ndarray, has_calendar: bool = True) -> float:
    """Infer the typical time between consecutive rows.

    Args:
        local_times: Each row's time in epoch seconds on the local clock, or NaN. Shape (row_count,), in any order.
        key_codes: An integer for each row's key. Shape (row_count,).
        has_calendar: Whether the times are dates, and not a count of steps.

    Returns:
        Seconds: the larger of the spacing of all distinct times and the spacing within a key. 0 if the times are
        irregular, or at most a second apart.
    """
    times, key_codes = _select_dated_rows(local_times, key_codes, has_calendar)
    spacing_seconds = infer_spacing_seconds(np.diff(np.unique(times)), has_calendar)
    key_gaps = _sample_key_gaps(times, key_codes)[1]
    if np.count_nonzero(key_gaps > 0) >= _MIN_GAPS_PER_ROW * len(key_gaps):
        spacing_seconds = max(spacing_seconds, infer_spacing_seconds(key_gaps, has_calendar))
    # Gaps of a few months may also be multiples of a week.
    if has_calendar and spacing_seconds > 2 * SECONDS_PER_WEEK and _is_aligned(times, "month"):
        return max(round(spacing_seconds / SECONDS_PER_MEAN_MONTH), 1) * SECONDS_PER_MEAN_MONTH
    # Local dates that were written in UTC have a day of 25 hours when daylight saving time ends.
    if spacing_seconds and spacing_seconds % SECONDS_PER_DAY == 0 and infer_daylight_saving_zone(times, times):
        return spacing_seconds + SECONDS_PER_HOUR
    return spacing_seconds if spacing_seconds > 1 else 0.0


def _infer_longest_period(
    local_times: np.ndarray,
    key_codes: np.ndarray,
    other_dates: Sequence[np.ndarray],
    spacing_seconds: float,
    has_calendar: bool,
) -> float:
    """Return the seconds that the longest of the rows cover, where most lie `spacing_seconds` apart."""
    times, gaps = _sample_key_gaps(*_select_dated_rows(local_times, key_codes, has_calendar))
    coarsest_period = infer_coarsest_period(times, gaps, spacing_seconds, has_calendar)
    for dates in other_dates:
        durations = local_times - dates
        is_start = np.mean((durations >= 0) & (durations <= 1.3 * coarsest_period)) >= MIN_DOMINANT_FRACTION
        if is_start and (durations >= 0.5 * coarsest_period).any():  # Each row is dated by its own end.
            coarsest_period = 0.0
    return max(
        spacing_seconds, coarsest_period, infer_grouping_period(times, gaps, spacing_seconds) if has_calendar else 0.0
    )


def _select_dated_rows(
    local_times: np.ndarray, key_codes: np.ndarray, has_calendar: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times and key codes of the dated rows. If most are midnights, all are rounded to days."""
    is_dated = ~np.isnan(local_times)
    times = local_times[is_dated]
    if has_calendar and _is_mostly_dates(times):
        times = np.round(times / SECONDS_PER_DAY) * SECONDS_PER_DAY
    return times, key_codes[is_dated]


def _sample_key_gaps(times: np.ndarray, key_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct times of a sample of the keys, and the gap before each."""
    is_sampled = key_codes % (len(times) // _MAX_SAMPLED_ROWS + 1) == 0  # Whole keys, to keep their gaps.
    return compute_key_gaps(times[is_sampled], key_codes[is_sampled])


def _is_mostly_dates(times: np.ndarray) -> bool:
    """Return whether times of day are the exception. Every other row of a 12-hourly table is at midnight too."""
    return _is_aligned(times, "day") and np.mean(times % SECONDS_PER_DAY == SECONDS_PER_DAY / 2) < 0.1


def _is_aligned(local_times: np.ndarray, resolution: TimeResolution) -> bool:
    """Return whether most of `local_times` are the start of a year, month, day or hour."""
    times = local_times[:: len(local_times) // _MAX_SAMPLED_ROWS + 1]
    times = times[~np.isnan(times)]
    is_boundary = truncate_local_times(times, resolution) == times
    return len(times) > 0 and bool(is_boundary.mean() > _MIN_ALIGNED_FRACTIONS[resolution])


def _is_multiple(duration: float, unit_seconds: float) -> bool:
    """Return whether `duration` is a multiple of `unit_seconds`. Calendar months are multiples of a day."""
    return duration % unit_seconds == 0 or (unit_seconds <= SECONDS_PER_DAY and count_months(duration) > 0)


def _infer_period_label(
    join: Join, local_times: np.ndarray, other_dates: Sequence[np.ndarray], period: float
) -> PeriodLabel:
    """Infer which end of its period dates a row. The default is "start", since a wrong "end" would leak a period."""
    if not period:
        return "start"
    for dates in other_dates:
        durations = local_times - dates
        if np.mean((durations >= 0.5 * period) & (durations <= 1.3 * period)) >= MIN_REGULARITY:
            return "end"
    times = np.unique(local_times[~np.isnan(local_times)])
    if count_months(period):
        starts = snap_to_month_starts(times)
        if np.mean(find_next_month_starts(starts - 1) == starts) >= _MIN_MONTH_START_FRACTION:
            return "start"
        days = (times // SECONDS_PER_DAY).astype(np.int64).astype("M8[D]")
        month_ends = (find_next_month_starts(times) // SECONDS_PER_DAY).astype(np.int64).astype("M8[D]")
        is_end = np.mean(np.busday_count(days + 1, month_ends) == 0) >= MIN_REGULARITY
    elif period > SECONDS_PER_DAY:
        is_end = _END_NAME_PATTERN.search(join.time[0]) is not None
    else:
        is_end = (
            period == SECONDS_PER_DAY and np.mean(times % SECONDS_PER_DAY >= SECONDS_PER_DAY - 60) >= MIN_REGULARITY
        )
    return "end" if is_end else "start"
