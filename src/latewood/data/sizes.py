"""Parse durations and the sizes of validation and test sets, and resolve a size to a range of rows.

A size is a fraction (0.15 or "15%"), a row count, a duration ("90d"), a start date, or a date range ("START..END").
"""

import calendar
import re
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.core.errors import LatewoodError
from latewood.data.dataset import Dataset
from latewood.data.time_index import TimeSpec
from latewood.io.parsing.dates import parse_local_timestamp, parse_utc_timestamp, to_epoch_seconds, to_naive_datetime

SizeSpec = float | str | date | timedelta | Path

_DURATION_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)")
_GROUPED_INTEGER_PATTERN = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])")  # Such as 12,000.
_UNITS_HINT = "Minutes are written 30min, and months 30mo."
_ROUNDING_TOLERANCE = 1e-9
_MAX_CALENDAR_MONTHS = 6000  # Subtracting more might leave the range of `datetime`.
# In a table with no calendar, a row or a step is stored as one day.
_SECONDS_BY_UNIT = {
    unit: seconds
    for aliases, seconds in {
        "s sec secs second seconds": 1.0,
        "min mins minute minutes": 60.0,
        "h hr hrs hour hours": SECONDS_PER_HOUR,
        "d day days row rows step steps": SECONDS_PER_DAY,
        "w wk week weeks": SECONDS_PER_WEEK,
        "mo month months": SECONDS_PER_MEAN_MONTH,
        "q quarter quarters": 3 * SECONDS_PER_MEAN_MONTH,
        "y yr year years": 12 * SECONDS_PER_MEAN_MONTH,
    }.items()
    for unit in aliases.split()
}


def parse_duration_seconds(duration: SizeSpec, option_name: str, default_unit: str = "d", m_unit: str = "mo") -> float:
    """Convert a duration such as "8w" to seconds.

    Args:
        duration: A `timedelta`, or a number with an optional unit.
        option_name: The option to name in an error.
        default_unit: The unit of a number that has none.
        m_unit: The meaning of the ambiguous unit "m": "mo" or "min".

    Raises:
        LatewoodError: If `duration` is unparseable.
    """
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    text = _normalize_size_text(duration)
    match = _DURATION_PATTERN.fullmatch(text) or _DURATION_PATTERN.fullmatch(text + default_unit)
    if match:
        unit = m_unit if match[2] == "m" else match[2]
        if unit in _SECONDS_BY_UNIT:
            return float(match[1]) * _SECONDS_BY_UNIT[unit]
    raise LatewoodError(
        f"{_format_option(option_name, duration)} is not a duration.", "Write it like 90s, 10min, 30d, 8w, 6mo or 1y."
    )


def check_duration(seconds: float, dataset: Dataset, option_name: str) -> None:
    """Raise `LatewoodError` if a horizon or gap is longer than the table, which usually indicates a wrong unit.

    Args:
        seconds: The duration. A step or a row counts as one day.
        dataset: The table's rows. Nothing is checked if they have no time order.
        option_name: The option to name in the error.
    """
    if dataset.is_temporal and seconds > dataset.duration_days * SECONDS_PER_DAY:
        unit = "days" if dataset.has_calendar else "steps"
        hint = f"Give a shorter one. {_UNITS_HINT}" if dataset.has_calendar else "Give a shorter one."
        raise LatewoodError(
            f"{format_argument(option_name)} is {seconds / SECONDS_PER_DAY:,.6g} {unit}, which is longer than the "
            f"table: {dataset!r}.",
            hint,
        )


def parse_fraction_or_count(size: SizeSpec) -> float | None:
    """Return `size` as a number if it is a fraction, a percentage or a row count, and otherwise None."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*(%|rows?)?", _normalize_size_text(size))
    if not match:
        return None
    return float(match[1]) / (100 if match[2] == "%" else 1)


def resolve_row_range(
    dataset: Dataset, end_index: int, total_row_count: int, size: SizeSpec, option_name: str
) -> tuple[int, int]:
    """Locate a set of the requested size within `dataset[:end_index]`. Unless `size` is a date range, it comes last.

    Args:
        dataset: Rows in the order in which they are split.
        end_index: The exclusive upper bound of the set.
        total_row_count: The number of rows to which a fraction refers.
        size: The set's size.
        option_name: The option to name in an error.

    Returns:
        The set's start index and exclusive stop index. Rows with equal times are not separated.

    Raises:
        LatewoodError: If `size` is unparseable, leaves no training rows, or is a period with no rows.
    """
    option = _format_option(option_name, size)
    amount = parse_fraction_or_count(size)
    if amount is None:
        return _resolve_time_range(dataset, end_index, size, option_name)

    is_fraction = amount < 1 or "%" in str(size)
    if not is_fraction and amount % 1:
        raise LatewoodError(f"{option} is neither a fraction nor a count.", "Give one like 0.15, 15% or 1000.")
    row_count = amount * total_row_count if is_fraction else amount / dataset.sampling_factor
    if row_count >= end_index:
        raise LatewoodError(
            f"{option} leaves none of the {dataset.format_row_count(end_index)} rows to train on.",
            "Give a smaller fraction, such as 0.15, or a count.",
        )
    if not amount:
        return end_index, end_index
    start_index = dataset[:end_index].find_split_index(int(end_index - row_count + _ROUNDING_TOLERANCE))
    return start_index, end_index


def _resolve_time_range(dataset: Dataset, end_index: int, size: SizeSpec, option_name: str) -> tuple[int, int]:
    """Resolve a `size` that is a date, a date range or a duration."""
    option = _format_option(option_name, size)
    if not dataset.is_temporal:
        raise LatewoodError(
            f"{option} is not a fraction or a count, and the rows have no time.",
            f"Give 0.15 or 1000, say, or pass {format_argument('time')}.",
        )
    times = dataset.times[:end_index]
    time_spec = dataset.schema.time_spec
    start_text, _, end_text = str(size).partition("..")
    is_date_range = parse_local_timestamp(start_text) and (not end_text or parse_local_timestamp(end_text))
    stop_index = end_index
    hint = "Choose a size within those."
    if time_spec and time_spec.has_calendar and is_date_range:
        start_index = int(np.searchsorted(times, _parse_boundary_time(start_text, time_spec)))
        if end_text:  # The range includes all of its last month or day.
            end_time = _parse_boundary_time(end_text, time_spec, _get_period_seconds(end_text))
            stop_index = int(np.searchsorted(times, end_time))
    elif isinstance(size, timedelta) or _DURATION_PATTERN.fullmatch(_normalize_size_text(size)):
        start_time = _subtract_duration(times[-1], parse_duration_seconds(size, option_name), time_spec)
        start_index = int(np.searchsorted(times, start_time, "right"))
        hint += f" {_UNITS_HINT}"
    else:
        raise LatewoodError(
            f"{option} is not a size or a file.",
            "Give a fraction (0.15), a count, a duration (90d), a date (2024-06-01) or START..END.",
        )
    if not 0 < start_index < stop_index:
        problem = "leaves nothing to train on" if start_index == 0 else "holds no rows"
        raise LatewoodError(f"{option} {problem}: it is cut from {dataset[:end_index]!r}.", hint)
    return start_index, stop_index


def _normalize_size_text(size: SizeSpec) -> str:
    """Return `size` as lowercase text. A comma is read as the decimal mark, unless it separates thousands."""
    text = str(size).strip().casefold().replace("_", "")
    return _GROUPED_INTEGER_PATTERN.sub(lambda match: match[0].replace(",", ""), text).replace(",", ".")


def _format_option(option_name: str, size: SizeSpec) -> str:
    return format_argument(option_name.removeprefix("--"), size if isinstance(size, int | float) else str(size))


def _parse_boundary_time(text: str, time_spec: TimeSpec, added_seconds: float = 0.0) -> float:
    """Return a date plus `added_seconds` in epoch seconds. A date with no UTC offset is in the table's time zone."""
    local_seconds, utc_offset = parse_local_timestamp(text) or (0.0, None)
    local_seconds += added_seconds
    return time_spec.to_utc_time(local_seconds) if utc_offset is None else local_seconds - utc_offset


def _get_period_seconds(text: str) -> float:
    """Return the length of the month ("2024-06") or day that `text` names, or a millisecond for a time of day."""
    if ":" in text:
        return 1e-3
    if len(text.strip()) != len("YYYY-MM"):
        return SECONDS_PER_DAY
    timestamp = to_naive_datetime(parse_utc_timestamp(text) or 0.0)
    return _count_month_days(timestamp.year, timestamp.month) * SECONDS_PER_DAY


def _subtract_duration(time: float, seconds: float, time_spec: TimeSpec | None) -> float:
    """Subtract `seconds` from an epoch `time`. A day or more is subtracted in local time."""
    if seconds < SECONDS_PER_DAY:
        return time - seconds
    if not time_spec:
        return _subtract_calendar_duration(time, seconds)
    return time_spec.to_utc_time(_subtract_calendar_duration(time_spec.to_local_time(time), seconds))


def _subtract_calendar_duration(time: float, seconds: float) -> float:
    """Subtract an integer number of months by the calendar, so that "3mo" of monthly data is exactly three rows."""
    month_count = seconds / SECONDS_PER_MEAN_MONTH
    if abs(month_count - round(month_count)) > _ROUNDING_TOLERANCE or not 1 <= month_count < _MAX_CALENDAR_MONTHS:
        return time - seconds
    timestamp = to_naive_datetime(time)
    year, month_index = divmod(timestamp.year * 12 + timestamp.month - 1 - round(month_count), 12)
    last_day = _count_month_days(year, month_index + 1)
    is_month_end = timestamp.day == _count_month_days(timestamp.year, timestamp.month)
    day = last_day if is_month_end else min(timestamp.day, last_day)
    return to_epoch_seconds(timestamp.replace(year, month_index + 1, day))


def _count_month_days(year: int, month: int) -> int:
    return calendar.monthrange(year, month)[1]
