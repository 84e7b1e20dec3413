"""`TimeSpec`: compute each row's timestamp from one column, or from several such as year, month and day.

Each time column has a *role*: "date" (a date or datetime), "clock" (a time of day), "step" (an integer period with no
calendar, stored as one day), or a component: "year", "quarter", "month", "week", "weekday", "day", "hour", "minute" or
"second". A *timestamp* is in seconds since 1970-01-01 UTC. A parsed frame holds local times, and a *UTC offset* is the
number of seconds to add to a timestamp to get the local time.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.week_numbering import WEEK_NUMBERINGS, WeekNumberingName
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.options import LogicalType
from latewood.io.parsing.dates import (
    MONTH_BY_NAME,
    ParsedTimestamp,
    expand_two_digit_year,
    parse_local_timestamp,
    parse_time_of_day,
    to_epoch_seconds,
    to_parsed_timestamp,
)
from latewood.io.parsing.localize import LocalTimestamp, extract_timestamps, get_offset_column_name
from latewood.io.parsing.numbers import parse_number
from latewood.io.parsing.timezones import TimeZone, infer_time_zone
from latewood.io.parsing.type_inference import is_missing_value, sample_distinct_values

# Seconds per unit of a parsed value. The other roles have no fixed length, and are combined by the calendar.
SECONDS_BY_ROLE = {
    "hour": SECONDS_PER_HOUR,
    "minute": 60.0,
    "second": 1.0,
    "step": SECONDS_PER_DAY,
    "date": 1.0,
    "clock": 1.0,
}
SPREADSHEET_EPOCH_PREFIX = "1899-"  # A spreadsheet stores a time of day as a datetime at the end of that year.

_LOGICAL_TYPE_BY_ROLE: dict[str, LogicalType] = {"date": "date", "month": "text", "clock": "text"}
# What databases store for a missing date: zeros, or an implausible year.
_DATE_SENTINEL_PATTERN = re.compile(
    r"0+(\.0)?|9999(1231)?(\.0)?|(\d\d?\D){0,2}(0\d{3}|[3-9]\d{3}|\d{5}(?=-))(\D\d\d?){0,2}([ T]\d.*)?"
)


@dataclass(frozen=True)
class TimeSpec:
    """The columns that give each row's time, and how to combine them.

    Attributes:
        columns: The names of the time columns.
        roles: The role of each column.
        zone: The time zone of the local times. If it is None, they are used as timestamps unchanged.
        week_numbering: The convention by which a "week" column is numbered.
    """

    columns: tuple[str, ...]
    roles: tuple[str, ...]
    zone: TimeZone | None = None
    week_numbering: WeekNumberingName = "iso"

    @property
    def has_calendar(self) -> bool:
        """Whether the times are dates, rather than numbered steps."""
        return self.roles != ("step",)

    @property
    def roles_by_column(self) -> dict[str, str]:
        return dict(zip(self.columns, self.roles, strict=True))

    @property
    def utc_offset_column(self) -> str | None:
        """The name of the metadata column in which a parsed frame keeps each row's UTC offset, if there is one."""
        return get_offset_column_name(self.columns[0]) if self.zone and self.roles == ("date",) else None

    def get_logical_types(self) -> dict[str, LogicalType]:
        """Return the type as which each time column must be parsed."""
        return {column: _LOGICAL_TYPE_BY_ROLE.get(role, "number") for column, role in self.roles_by_column.items()}

    def compute_row_timestamp(self, values: Sequence[Any]) -> float:
        """Return the timestamp of one row's `values` of `columns`, or NaN if one is missing.

        Raises:
            LatewoodError: If the values do not form a time.
        """
        return self._localize_row(values)[0]

    def compute_row_utc_offset(self, values: Sequence[Any]) -> float:
        """Return the UTC offset of one row's `values` of `columns`."""
        return self._localize_row(values)[1] if self.zone else 0.0

    def compute_timestamps(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the timestamp of each row of a parsed `frame`, with NaN where a value is missing.

        Raises:
            LatewoodError: If a row's values do not form a time.
        """
        return self._localize_frame(frame)[0]

    def compute_utc_offsets(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the UTC offset of each row of a parsed `frame`."""
        return self._localize_frame(frame)[1] if self.zone else np.zeros(frame.height)

    def to_local_time(self, timestamp: float) -> float:
        """Convert a `timestamp` to wall-clock seconds since 1970 in `zone`."""
        return timestamp + self.zone.get_utc_offset(timestamp) if self.zone else timestamp

    def to_utc_time(self, local_seconds: float) -> float:
        """Convert `local_seconds`, a wall-clock time in `zone`, to a timestamp."""
        return local_seconds - self.zone.get_utc_offset(local_seconds, is_local=True) if self.zone else local_seconds

    def infer_zone_from_offsets(self, frame: pl.DataFrame) -> TimeZone | None:
        """Infer the zone from a time-of-day column of `frame` with values such as "09:30+02:00", or return None."""
        if "clock" not in self.roles:
            return None
        times_of_day = sample_distinct_values(frame[self.columns[self.roles.index("clock")]])
        if all(_parse_component("clock", value).utc_offset is None for value in times_of_day):
            return None
        distinct_rows = _build_positional_frame(frame[name] for name in self.columns).unique()
        parsed_times = [self._parse_row(row) for row in distinct_rows.iter_rows()]
        local_seconds, utc_offsets = np.array(parsed_times, dtype=float).T
        return infer_time_zone(local_seconds, utc_offsets)

    def _parse_row(self, values: Sequence[Any]) -> ParsedTimestamp:
        """Combine one row's `values` into a local time, with the UTC offset that they state, if any."""
        if any(is_missing_value(value) or value != value for value in values):
            return ParsedTimestamp(np.nan)
        try:
            components = {role: _parse_component(role, value) for role, value in zip(self.roles, values, strict=True)}
            seconds = sum(parsed.local_seconds * SECONDS_BY_ROLE.get(role, 0.0) for role, parsed in components.items())
            if "year" in components:
                integers_by_role = {role: int(parsed.local_seconds) for role, parsed in components.items()}
                seconds += to_epoch_seconds(_build_date(integers_by_role, self.week_numbering))
        except (ValueError, TypeError, OverflowError):
            raise LatewoodError(
                f'"{" ".join(map(str, values))}" in {format_quoted_names(self.columns)} is not a time.',
                f"Correct or remove that value, or give the format with {format_argument('date_format')}.",
            ) from None
        finest_component = components.get("clock") or components[self.roles[-1]]
        return ParsedTimestamp(seconds, finest_component.utc_offset)

    def _localize_row(self, values: Sequence[Any], utc_offset: float | None = None) -> tuple[float, float]:
        """Return one row's timestamp and UTC offset. `utc_offset` is the row's value in `utc_offset_column`."""
        parsed_time = self._parse_row(values)
        local_seconds, stated_offset = parsed_time
        if self.zone is None or local_seconds != local_seconds:  # The second condition tests for NaN.
            return parsed_time.utc_seconds, 0.0
        if self.utc_offset_column and isinstance(values[0], LocalTimestamp):
            utc_offset = values[0].utc_offset
        if utc_offset is None:
            if stated_offset is not None:
                return parsed_time.utc_seconds, self.zone.resolve_local_offset(parsed_time.utc_seconds, stated_offset)
            utc_offset = self.zone.get_utc_offset(local_seconds, is_local=True)
        return local_seconds - utc_offset, utc_offset

    def _localize_frame(self, frame: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the timestamps and the UTC offsets of all rows."""
        time_frame = _build_positional_frame(frame[name] for name in self.columns)
        stored_offsets = frame.get_column(self.utc_offset_column, default=None) if self.utc_offset_column else None
        if time_frame.dtypes == [DATETIME_DTYPE]:
            return self._localize_datetimes(time_frame.to_series(), stored_offsets)

        # Each distinct combination of values is parsed once, and the results are joined back.
        time_frame = time_frame.with_columns(
            stored_offset=pl.lit(None, pl.Float64) if stored_offsets is None else stored_offsets
        )
        distinct_rows = time_frame.unique(maintain_order=True)
        results = np.array([self._localize_row(row[:-1], row[-1]) for row in distinct_rows.iter_rows()]).reshape(-1, 2)
        lookup = distinct_rows.with_columns(timestamp=results[:, 0], utc_offset=results[:, 1])
        joined = time_frame.join(lookup, on=time_frame.columns, how="left", nulls_equal=True, maintain_order="left")
        return joined["timestamp"].to_numpy(), joined["utc_offset"].to_numpy()

    def _localize_datetimes(self, column: pl.Series, stored_offsets: pl.Series | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the timestamps and the UTC offsets of a single Datetime column, without a loop over rows."""
        local_seconds = extract_timestamps(column)
        if self.zone is None:
            return local_seconds, np.broadcast_to(0.0, len(local_seconds))
        if stored_offsets is None:
            utc_offsets = np.full(len(local_seconds), np.nan)
        else:
            utc_offsets = stored_offsets.cast(pl.Float64).to_numpy().copy()
        lacks_offset = np.isnan(utc_offsets)
        utc_offsets[lacks_offset] = self.zone.get_utc_offsets(np.nan_to_num(local_seconds[lacks_offset]), is_local=True)
        return local_seconds - utc_offsets, utc_offsets


def is_date_sentinel(value: Any) -> bool:
    """Return whether `value` is text that stands for a missing date, such as "0000-00-00" or "9999-12-31"."""
    return isinstance(value, str) and _DATE_SENTINEL_PATTERN.fullmatch(value.strip()) is not None


def _build_positional_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Return `columns` renamed by position, since Polars interprets some names as regular expressions."""
    return pl.DataFrame([column.alias(f"column {index}") for index, column in enumerate(columns)])


def _parse_component(role: str, value: Any) -> ParsedTimestamp:
    """Parse a time column's value. The result's `local_seconds` is in the role's own unit, such as 3 for March.

    Raises:
        ValueError: If `value` is invalid for `role`.
    """
    if role == "clock":
        parsed = _parse_time_of_day_value(value)
    elif isinstance(value, date):
        parsed = to_parsed_timestamp(value)
    elif not isinstance(value, str):
        parsed = ParsedTimestamp(float(value))
    elif role == "date":
        parsed = parse_local_timestamp(value)
        if parsed is None and is_date_sentinel(value):
            parsed = ParsedTimestamp(np.nan)
    else:
        text = value.strip(" .").casefold()
        number = MONTH_BY_NAME.get(text) or parse_number(text.lstrip("qw"))  # As in "Q1" and "W07".
        parsed = None if number is None else ParsedTimestamp(number)
    if parsed is None:
        raise ValueError(f"{value!r} is not a valid {role}")
    return parsed


def _parse_time_of_day_value(value: Any) -> ParsedTimestamp | None:
    """Return the seconds since midnight of a datetime, a fraction of a day or a text, or None if it is unparseable."""
    if isinstance(value, date):
        return ParsedTimestamp(to_epoch_seconds(value) % SECONDS_PER_DAY)
    number = parse_number(value) if isinstance(value, str) else value
    if isinstance(number, float) and 0 < number < 1:
        return ParsedTimestamp(float(round(number * SECONDS_PER_DAY)))
    text = str(value)
    return parse_time_of_day(text.split(" ")[-1] if text.startswith(SPREADSHEET_EPOCH_PREFIX) else text)


def _build_date(components: dict[str, int], week_numbering: WeekNumberingName) -> date:
    """Return the first day of the period that `components`, keyed by role, identify."""
    year = expand_two_digit_year(components["year"])
    if "week" in components:
        week_start = WEEK_NUMBERINGS[week_numbering].get_week_start(year, components["week"])
        return week_start + timedelta(components.get("weekday", 1) - 1)
    if "day" in components and "month" not in components:  # The day of the year.
        return date(year, 1, 1) + timedelta(components["day"] - 1)
    quarter_start_month = 3 * components.get("quarter", 1) - 2
    return date(year, components.get("month", quarter_start_month), components.get("day", 1))
