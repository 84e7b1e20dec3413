"""Inference of the time zone of regular local times that were converted to UTC.

Midnight in Berlin is 23:00 UTC in winter and 22:00 UTC in summer. A slot is a time of day at which rows recur, and a
time is shifted if it is not at one of the most frequent slots. The zone that leaves the fewest times shifted is chosen.
"""

from collections import Counter
from functools import lru_cache
from zoneinfo import available_timezones

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_WEEK
from latewood.io.parsing.timezones import TimeZone, select_typical_zone, to_utc_datetimes

_RECENT_SECONDS = 130 * SECONDS_PER_WEEK  # Long enough for several transitions. Older times may follow older rules.
_MAX_SAMPLE_SIZE = 400  # Bounds the cost, since every zone is evaluated at each sampled time.
_MIN_DAYS_PER_SLOT = 1.8  # The mean number of days in a week on which a slot must recur.
_MAX_SHIFTED_FRACTION = 0.6  # Daylight saving shifts up to about half of the times.
_MAX_UNEXPLAINED_FRACTION = 0.34  # Of the shifted times. Some may be off schedule in every zone.


def infer_daylight_saving_zone(times: np.ndarray, local_times: np.ndarray) -> TimeZone | None:
    """Infer a zone whose daylight saving explains why the times of day of rows shift by an hour.

    Args:
        times: Epoch seconds, shape (row_count,), in any order. Times with no zone are read as UTC. NaN is ignored.
        local_times: `times` plus the UTC offsets of the table's zone, if it has one.

    Returns:
        A zone in which the times of day are constant, or None if there is none or `local_times` show no shift.
    """
    if np.isnan(times).all():
        return None
    is_recent = times > np.nanquantile(times, 0.9, method="lower") - _RECENT_SECONDS  # The last time may be mistyped.
    times = np.unique(times[is_recent])
    weekly_slot_counts = _count_weekly_slots(times)
    slot_count = int(np.quantile(weekly_slot_counts, 0.5, method="lower"))
    if slot_count > 1 and len(times) < _MIN_DAYS_PER_SLOT * weekly_slot_counts.sum():
        return None  # Events, whose times of day do not recur from day to day.
    if not (_has_hour_shift(times, slot_count) and _has_hour_shift(np.unique(local_times[is_recent]), slot_count)):
        return None
    # Random, since a fixed stride could skip a time of day.
    sampled_times = np.random.default_rng(0).permutation(times)[:_MAX_SAMPLE_SIZE]
    return _search_zones(tuple(np.union1d(sampled_times, times[-slot_count:]).tolist()), slot_count)


def _count_weekly_slots(times: np.ndarray) -> np.ndarray:
    """Return the number of distinct times of day in each week that has rows."""
    slots = np.unique(times // SECONDS_PER_WEEK * SECONDS_PER_WEEK + times % SECONDS_PER_DAY)
    return np.unique(slots // SECONDS_PER_WEEK, return_counts=True)[1]


def _rank_slots(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times of day and their counts, the most frequent first."""
    slots, counts = np.unique(times % SECONDS_PER_DAY, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return slots[order], counts[order]


def _count_shifted_times(times: np.ndarray, slot_count: int) -> int:
    """Count the `times` that are not at one of the `slot_count` most frequent times of day."""
    _, counts = _rank_slots(times)
    return int(counts[slot_count:].sum())


def _has_hour_shift(times: np.ndarray, slot_count: int) -> bool:
    """Return whether one of the next most frequent times of day is an hour from one of the first `slot_count`."""
    if not 0 < _count_shifted_times(times, slot_count) <= _MAX_SHIFTED_FRACTION * len(times):
        return False
    slots, _ = _rank_slots(times)
    secondary_slots = slots[slot_count : 2 * slot_count + 1]
    shifted_slots = (secondary_slots[:, None] + [-SECONDS_PER_HOUR, SECONDS_PER_HOUR]) % SECONDS_PER_DAY
    return bool(np.isin(shifted_slots, slots[:slot_count]).any())


@lru_cache(maxsize=32)
def _search_zones(sampled_times: tuple[float, ...], slot_count: int) -> TimeZone | None:
    """Return the zone that leaves the fewest of the sorted `sampled_times` shifted, or None if it leaves too many.

    A tie goes to a zone in which midnight is a slot.
    """
    times = np.array(sampled_times)
    coarse_datetimes = to_utc_datetimes(np.linspace(times[0], times[-1], 24))
    sampled_datetimes = to_utc_datetimes(times)
    scores = {}
    for zone in map(TimeZone, sorted(available_timezones())):
        has_transition = len(set(zone.get_datetime_offsets(coarse_datetimes))) > 1
        if has_transition:
            local_times = times + zone.get_datetime_offsets(sampled_datetimes)
            is_at_midnight = bool(np.mean(local_times % SECONDS_PER_DAY == 0) > 0.5 / slot_count)
            scores[zone] = (_count_shifted_times(local_times, slot_count), not is_at_midnight)
    best_score = min(scores.values(), default=(np.inf, True))
    if best_score[0] >= _MAX_UNEXPLAINED_FRACTION * _count_shifted_times(times, slot_count):
        return None
    zones = [zone for zone, score in scores.items() if score == best_score]
    # The name is printed, and one from the most frequent region is the most recognizable.
    regions = {zone: str(zone.name).split("/")[0] for zone in zones}
    region_counts = Counter(regions.values())
    zones.sort(key=lambda zone: -region_counts[regions[zone]])
    return select_typical_zone(zones, times[-1])
