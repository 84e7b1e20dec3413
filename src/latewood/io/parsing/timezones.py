"""UTC offsets of a time zone, and inference of a column's time zone from the offsets in its timestamps.

Times are in seconds since 1970, and offsets in seconds ahead of UTC. An instant is a time in UTC.
"""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import msgspec
import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.io.parsing.dates import to_naive_datetime

_UNLIMITED_TOLERANCE = 2 * SECONDS_PER_DAY  # More than the difference between any two offsets.
_MAX_DAYLIGHT_SAVING_SECONDS = 250 * SECONDS_PER_DAY  # A longer span would include a daylight saving transition.
_MIN_MATCH_FRACTION = 0.97  # Of the rows, whose offsets a zone must reproduce.
_PROBE_COUNT = 100  # Evenly spaced rows, and at most as many transitions, on which candidate zones are scored.
# Epoch seconds within the years that `datetime` can represent.
_MIN_SECONDS = -6e10
_MAX_SECONDS = 2.5e11
_UTC_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class TimeZone(msgspec.Struct, frozen=True):
    """An IANA time zone or a fixed UTC offset.

    Attributes:
        name: The IANA name, or None for a fixed offset.
        fixed_offset: The offset in seconds if there is no `name`, and for times that `datetime` cannot represent.
        offset_tolerance: A timestamp whose offset is within this many seconds of the zone's keeps its wall-clock time.
            It is an hour if the training rows spanned too little time to show daylight saving, and unlimited if they
            came from several zones.
    """

    name: str | None = None
    fixed_offset: float = msgspec.field(default=0.0, name="offset")
    offset_tolerance: float = msgspec.field(default=0.0, name="reach")

    def get_utc_offset(self, seconds: float, *, is_local: bool = False) -> float:
        """Return the offset at `seconds`, which is a wall-clock time in this zone if `is_local`, or else an instant."""
        if self.name is None or not _MIN_SECONDS < seconds < _MAX_SECONDS:
            return self.fixed_offset
        timestamp = to_naive_datetime(seconds) if is_local else _to_utc_datetime(seconds)
        return _look_up_offset(ZoneInfo(self.name), timestamp)

    def get_utc_offsets(self, seconds: np.ndarray, *, is_local: bool = False) -> np.ndarray:
        """Return the offset at each of many times.

        The offset is looked up at both ends of each distinct day, and per row only on days when it changes.

        Args:
            seconds: Seconds since 1970, shape (row_count,), in any order.
            is_local: Whether those are wall-clock times in this zone. Otherwise they are instants.

        Returns:
            Seconds ahead of UTC, shape (row_count,).
        """
        if self.name is None:
            return np.full(len(seconds), self.fixed_offset)
        day_starts, day_indices = np.unique(np.floor(seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY, return_inverse=True)

        def look_up_offsets(times: np.ndarray) -> np.ndarray:
            return np.array([self.get_utc_offset(time, is_local=is_local) for time in times])

        start_offsets = look_up_offsets(day_starts)
        has_transition = start_offsets != look_up_offsets(day_starts + SECONDS_PER_DAY)
        offsets = start_offsets[day_indices]
        transition_indices = np.flatnonzero(has_transition[day_indices])
        offsets[transition_indices] = look_up_offsets(seconds[transition_indices])
        return offsets

    def get_datetime_offsets(self, datetimes: list[datetime]) -> list[float]:
        """Return a named zone's offsets at aware `datetimes`, which a search over many zones builds only once."""
        zone_info = ZoneInfo(str(self.name))
        return [_look_up_offset(zone_info, timestamp) for timestamp in datetimes]

    def resolve_local_offset(self, instant: float, parsed_offset: float) -> float:
        """Return the offset that localizes `instant`: its `parsed_offset` if within tolerance, or else the zone's."""
        zone_offset = self.get_utc_offset(instant)
        return parsed_offset if self._is_within_tolerance(parsed_offset, zone_offset) else zone_offset

    def resolve_local_offsets(self, instants: np.ndarray, parsed_offsets: np.ndarray) -> np.ndarray:
        """Return the offset that localizes each row: its parsed offset if within tolerance, or else the zone's.

        Args:
            instants: Epoch seconds, shape (row_count,).
            parsed_offsets: The offset that each timestamp states, shape (row_count,). NaN where it states none.

        Returns:
            Seconds ahead of UTC, shape (row_count,).
        """
        zone_offsets = self.get_utc_offsets(instants)
        return np.where(self._is_within_tolerance(parsed_offsets, zone_offsets), parsed_offsets, zone_offsets)

    def _is_within_tolerance(
        self, parsed_offset: float | np.ndarray, zone_offset: float | np.ndarray
    ) -> bool | np.ndarray:
        is_close = abs(parsed_offset - zone_offset) <= self.offset_tolerance
        # An offset of zero is more likely UTC than the standard time of a zone that is an hour away.
        return is_close & ((parsed_offset != 0) | (self.offset_tolerance > SECONDS_PER_HOUR))


UTC_ZONE = TimeZone()


def _look_up_offset(zone_info: ZoneInfo, timestamp: datetime) -> float:
    """Return the offset of `zone_info` at `timestamp`, which is an instant if aware and a wall-clock time if naive."""
    offset = zone_info.utcoffset(timestamp.astimezone(zone_info) if timestamp.tzinfo else timestamp)
    return offset.total_seconds() if offset else 0.0


def _to_utc_datetime(seconds: float) -> datetime:
    return _UTC_EPOCH + timedelta(seconds=seconds)


def to_utc_datetimes(times: np.ndarray) -> list[datetime]:
    """Convert a 1-D array of `times` in epoch seconds to aware datetimes, clipped to years that Python supports."""
    return [_to_utc_datetime(seconds) for seconds in times.clip(_MIN_SECONDS, _MAX_SECONDS).tolist()]


def get_time_zone(name: str) -> TimeZone:
    """Return the zone with the IANA name `name`. UTC is represented as a fixed offset."""
    return UTC_ZONE if name in ("UTC", "Etc/UTC") else TimeZone(name)


def infer_time_zone(local_seconds: np.ndarray, utc_offsets: np.ndarray) -> TimeZone | None:
    """Infer the time zone in which timestamps were written.

    Args:
        local_seconds: Wall-clock times, shape (row_count,). NaN where missing.
        utc_offsets: The offset of each, shape (row_count,). NaN where a timestamp has none.

    Returns:
        A named zone if the offsets vary and one reproduces them, or else the most frequent offset as a fixed zone.
        None unless most timestamps have an offset.
    """
    has_time = ~np.isnan(local_seconds)
    has_offset = has_time & ~np.isnan(utc_offsets)
    if 2 * has_offset.sum() <= has_time.sum():
        return None
    instants = (local_seconds - utc_offsets)[has_offset]
    order = np.argsort(instants, kind="stable")
    instants = instants[order]
    offsets = utc_offsets[has_offset][order]
    distinct_offsets, counts = np.unique(offsets, return_counts=True)
    if len(distinct_offsets) > 1:
        name = _find_matching_zone_name(instants, offsets, baseline_fraction=counts.max() / len(offsets))
        if name:
            return TimeZone(name)
    modal_offset = float(distinct_offsets[counts.argmax()])
    if counts.max() < _MIN_MATCH_FRACTION * len(offsets):
        return TimeZone(fixed_offset=modal_offset, offset_tolerance=_UNLIMITED_TOLERANCE)
    may_have_daylight_saving = modal_offset != 0 and instants[-1] - instants[0] < _MAX_DAYLIGHT_SAVING_SECONDS
    return TimeZone(fixed_offset=modal_offset, offset_tolerance=SECONDS_PER_HOUR if may_have_daylight_saving else 0.0)


def select_typical_zone(zones: Sequence[TimeZone], last_instant: float) -> TimeZone:
    """Break a tie between `zones` that agree up to `last_instant`, by a majority vote on their later offsets.

    Returns:
        The first zone whose quarterly offsets over the next three years are the most common among `zones`.
    """
    future_instants = last_instant + np.arange(12) * 91 * SECONDS_PER_DAY
    future_offsets = {zone: tuple(zone.get_utc_offsets(future_instants)) for zone in zones}
    zone_counts = Counter(future_offsets.values())
    return max(future_offsets, key=lambda zone: zone_counts[future_offsets[zone]])


def _find_matching_zone_name(instants: np.ndarray, offsets: np.ndarray, baseline_fraction: float) -> str | None:
    """Return a zone that reproduces nearly all `offsets`, and more than `baseline_fraction`, at sorted `instants`."""

    def compute_match_fraction(zone: TimeZone, row_indices: np.ndarray) -> float:
        return float(np.mean([zone.get_utc_offset(instants[index]) == offsets[index] for index in row_indices]))

    spaced_indices = np.linspace(0, len(instants) - 1, _PROBE_COUNT).astype(int)
    all_zones = map(TimeZone, sorted(available_timezones()))
    candidates = [zone for zone in all_zones if compute_match_fraction(zone, spaced_indices[::20]) > 0.5]
    if not candidates:
        return None
    # The rows on both sides of a transition distinguish zones that change their offsets on different dates.
    transition_indices = np.flatnonzero(np.diff(offsets))
    transition_indices = transition_indices[:: len(transition_indices) // _PROBE_COUNT + 1]
    probe_indices = np.concatenate([spaced_indices, transition_indices, transition_indices + 1])
    scores = [compute_match_fraction(zone, probe_indices) for zone in candidates]
    best_score = max(scores)
    tied_zones = [zone for zone, score in zip(candidates, scores, strict=True) if score == best_score]
    best_zone = select_typical_zone(tied_zones, instants[-1])
    match_fraction = np.mean(best_zone.get_utc_offsets(instants) == offsets)
    return best_zone.name if match_fraction >= _MIN_MATCH_FRACTION and match_fraction > baseline_fraction else None
