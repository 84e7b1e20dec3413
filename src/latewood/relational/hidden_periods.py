"""Detects periods of a related table that are longer than the typical gap between its rows.

A row that totals a period must not be read before that period ends. The typical gap underestimates the period if each
total is dated by one of its events, or if the table mixes frequencies, such as daily and monthly totals.
"""

import math
from collections.abc import Iterator

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_WEEK
from latewood.data.timeseries.frequency import CyclicFrequency, Frequency, MonthDay, MonthlyFrequency
from latewood.data.timeseries.frequency_inference import infer_frequency
from latewood.data.timeseries.spacing import round_to_months

# A collision is a pair of consecutive rows of one key that fall in the same calendar period.
_MAX_SAMPLED_PAIRS = 5000
_MIN_EXPECTED_COLLISIONS = 10  # With fewer, their absence may be chance.
_MAX_COLLISION_RATIO = 0.05  # Of observed to expected collisions.

# A run is a sequence of consecutive gaps that are all multiples of one step.
_MIN_COVERED_FRACTION = 0.02  # Of the time that all keys span, that the runs must cover.
_MIN_RUN_LENGTH = 3  # In gaps.
_MAX_RUN_PROBABILITY = 0.003  # That a run of the required length occurs by chance.
_MIN_SCHEDULED_TIMES = 5  # Distinct times, to infer a frequency.


def infer_grouping_period(times: np.ndarray, gaps: np.ndarray, spacing_seconds: float) -> float:
    """Return the longest calendar period in which a key has one row, where chance would often put two.

    Such rows are totals that are dated by one of their events, such as a customer's first order of each month.

    Args:
        times: Local epoch seconds, sorted by key and then by time.
        gaps: Seconds since the key's previous row, or NaN for its first row. Shaped like `times`.
        spacing_seconds: The typical gap. Only longer periods are considered.

    Returns:
        The period in seconds, or 0 if there is none.
    """
    for frequency in _enumerate_calendar_periods():
        if frequency.period_seconds <= spacing_seconds:
            break
        pair_indices = np.flatnonzero(gaps < frequency.period_seconds)
        pair_indices = pair_indices[:: len(pair_indices) // _MAX_SAMPLED_PAIRS + 1]
        expected_collisions = np.sum(1 - gaps[pair_indices] / frequency.period_seconds)
        if expected_collisions < _MIN_EXPECTED_COLLISIONS:
            continue
        periods = frequency.get_period_indices(times[pair_indices])
        previous_periods = frequency.get_period_indices(times[pair_indices - 1])
        if np.sum(periods == previous_periods) <= _MAX_COLLISION_RATIO * expected_collisions:
            return _get_period_seconds(frequency)
    return 0.0


def infer_coarsest_period(times: np.ndarray, gaps: np.ndarray, spacing_seconds: float, has_calendar: bool) -> float:
    """Return the longest period of a regular schedule that some keys follow, or that all follow for some time.

    Args:
        times: Local epoch seconds, sorted by key and then by time.
        gaps: Seconds since the key's previous row, or NaN for its first row. Shaped like `times`.
        spacing_seconds: The typical gap. Only longer periods are considered.
        has_calendar: Whether the times are dates, and not a count of steps.

    Returns:
        The period in seconds, or 0 if there is none.
    """
    min_covered_seconds = _MIN_COVERED_FRACTION * np.nansum(gaps)
    rounded_gaps = round_to_months(gaps) if has_calendar else gaps
    steps, step_counts = np.unique(rounded_gaps[rounded_gaps > 1.5 * spacing_seconds], return_counts=True)
    is_frequent = (steps * step_counts >= min_covered_seconds / 2) & (step_counts >= _MIN_RUN_LENGTH)
    for step in steps[is_frequent][::-1].tolist():
        # By chance, one gap in step / spacing_seconds is a multiple of step.
        run_length = math.log(_MAX_RUN_PROBABILITY) / math.log(spacing_seconds / step) if spacing_seconds else 0
        is_multiple = (gaps % step == 0) | (rounded_gaps % step == 0)
        run_ids = np.cumsum(~is_multiple)
        is_in_run = np.bincount(run_ids, is_multiple)[run_ids] >= max(run_length, _MIN_RUN_LENGTH)
        # Totals share their dates, unlike customers who each have a habit of their own.
        run_times, row_counts = np.unique(times[is_in_run], return_counts=True)
        shared_times = run_times[row_counts >= row_counts.max(initial=0) / 4]
        if is_in_run.sum() * step < min_covered_seconds or len(shared_times) < _MIN_SCHEDULED_TIMES:
            continue
        frequency = infer_frequency(shared_times, has_calendar=has_calendar)
        if frequency and frequency.period_seconds > 0.75 * step:
            return _get_period_seconds(frequency)
    return 0.0


def _enumerate_calendar_periods() -> Iterator[Frequency]:
    """Yield the periods by which rows are commonly grouped, with each possible anchor, the longest first."""
    for month_count in (12, 6, 3, 1):
        for anchor_month in range(month_count):
            yield MonthlyFrequency(month_count, anchor_month, (MonthDay(1),))
    yield MonthlyFrequency(1, 0, (MonthDay(1), MonthDay(16)))
    for cycle_seconds in (2 * SECONDS_PER_WEEK, SECONDS_PER_WEEK, SECONDS_PER_DAY, SECONDS_PER_HOUR):
        for offset in np.arange(0, cycle_seconds, SECONDS_PER_DAY).tolist():
            yield CyclicFrequency(cycle_seconds, (offset,))


def _get_period_seconds(frequency: Frequency) -> float:
    """Return the length of a period, rounded up to whole days if a month has several periods."""
    if isinstance(frequency, MonthlyFrequency) and len(frequency.days) > 1:
        return math.ceil(frequency.period_seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY
    return frequency.period_seconds
