"""Infer the role of each time column: a date, a time of day ("clock"), a step counter, or a component such as year."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.time_index import SPREADSHEET_EPOCH_PREFIX, TimeSpec
from latewood.data.week_numbering import infer_week_numbering
from latewood.io.parsing.dates import MONTH_BY_NAME, parse_time_of_day
from latewood.io.parsing.format_votes import STEP_COUNT_NOTATION, count_format_votes
from latewood.io.parsing.type_inference import infer_column_type, sample_distinct_values

_MAX_MONTH = 12
_MAX_HOUR = 24
_ANCHOR_ROLES = {"date", "year", "step"}  # A time has exactly one of these, which the other roles refine.
_NEXT_FINER_ROLE = {
    "minute": "second",
    "hour": "minute",
    "weekday": "hour",
    "day": "hour",
    "week": "weekday",
    "month": "day",
    "date": "hour",
}
# Each group is named for the role that a matching column name suggests.
_ROLE_NAME_PATTERN = re.compile(
    r"(?P<year>year|yr)|(?P<quarter>quarter|qtr)|(?P<month>month|mnth)|(?P<weekday>weekday|day.?of.?week)"
    r"|(?P<week>week)|(?P<day>day)|(?P<hour>hour|hr)|(?P<minute>min)|(?P<second>sec)"
)


def infer_time_spec(frame: pl.DataFrame, columns: Sequence[str]) -> TimeSpec:
    """Infer each time column's role from its values, or else from its name, or else from its position.

    Args:
        frame: The parsed table.
        columns: The names of its time columns.

    Returns:
        A `TimeSpec` with no time zone.

    Raises:
        LatewoodError: If the columns do not form a time, or the month cannot be distinguished from the day.
    """
    roles = [_infer_role_from_values(frame[name], is_only_column=len(columns) == 1) for name in columns]
    for index, name in enumerate(columns):
        roles[index] = roles[index] or _infer_role_from_name(name, roles)

    unassigned_indices = [index for index, role in enumerate(roles) if role is None]
    _check_month_is_unambiguous(frame, [columns[index] for index in unassigned_indices], roles)
    # Columns that can be the month are assigned first.
    for index in sorted(unassigned_indices, key=lambda index: _has_value_above(frame[columns[index]], _MAX_MONTH)):
        roles[index] = _get_next_finer_role(set(roles))
    for index, name in enumerate(columns):
        if roles[index] == "hour" and _has_value_above(frame[name], _MAX_HOUR):  # Such as 1830 for 18:30.
            roles[index] = "clock"

    if None in roles or len(set(roles)) < len(roles) or len(_ANCHOR_ROLES & set(roles)) != 1:
        samples = [sample_distinct_values(frame[name]) for name in columns]
        example = " ".join(str(sample[0]) for sample in samples if sample)
        raise LatewoodError(
            f'{format_quoted_names(columns)} cannot be read as a time (a row says "{example}").',
            "Name a date column, or the year, month and day columns, "
            f"or give the format with {format_argument('date_format')}.",
        )
    time_spec = TimeSpec(tuple(columns), tuple(role for role in roles if role))
    if set(roles) != {"year", "week"}:
        return time_spec
    years = frame[columns[roles.index("year")]]
    weeks = frame[columns[roles.index("week")]]
    return replace(time_spec, week_numbering=infer_week_numbering(years, weeks))


def _infer_role_from_values(column: pl.Series, is_only_column: bool) -> str | None:
    logical_type = infer_column_type(column)
    sample = sample_distinct_values(column)
    if logical_type == "date":
        is_spreadsheet_time = bool(sample) and str(sample[0]).startswith(SPREADSHEET_EPOCH_PREFIX)
        return "clock" if is_spreadsheet_time and not is_only_column else "date"
    if logical_type == "text":
        if sample and all(text.strip(" .").casefold() in MONTH_BY_NAME for text in sample):
            return "month"
        return "clock" if sample and all(parse_time_of_day(text) is not None for text in sample) else None

    # The column is numeric. These are the date notations that fit it, which may include a step count.
    notations = list(count_format_votes(column, "date").notations)
    if is_only_column:
        is_date = (
            STEP_COUNT_NOTATION in notations or notations == ["mm.yyyy"] or (notations and not _is_counter(column))
        )
        return "date" if is_date else "step"
    if notations == ["year"] and not _is_counter(column):
        return "year"
    if notations and notations != ["year"] and STEP_COUNT_NOTATION not in notations:
        return "date"
    has_day_fractions = any(isinstance(value, float) and 0 < value < 1 for value in sample)
    return "clock" if has_day_fractions else None


def _infer_role_from_name(name: str, assigned_roles: Sequence[str | None]) -> str | None:
    """Return the role that `name` suggests, unless another column already provides it."""
    match = _ROLE_NAME_PATTERN.search(name.casefold())
    role = match.lastgroup if match else None
    is_implied_by_date = role in ("year", "month") and "date" in assigned_roles
    return None if role in assigned_roles or is_implied_by_date else role


def _check_month_is_unambiguous(frame: pl.DataFrame, unassigned_names: list[str], roles: list[str | None]) -> None:
    """Raise if two columns can be the month, unless the year is first: the month then precedes the day."""
    month_candidates = [name for name in unassigned_names if not _has_value_above(frame[name], _MAX_MONTH)]
    if "year" in roles[1:] and "month" not in roles and len(month_candidates) > 1:
        raise LatewoodError(
            f"either of {format_quoted_names(month_candidates[:2])} can be the month.",
            f"Give {format_argument('time')} the year first, then the month, then the day.",
        )


def _get_next_finer_role(assigned_roles: set[str | None]) -> str | None:
    """Return the role that follows the finest of `assigned_roles`, or None if there is none."""
    if "year" in assigned_roles and not {"month", "week", "quarter"} & assigned_roles:
        return "month"
    for role, finer_role in _NEXT_FINER_ROLE.items():
        if role in assigned_roles and finer_role not in assigned_roles:
            return finer_role
    return None


def _has_value_above(column: pl.Series, limit: int) -> bool:
    return bool(column.cast(pl.Float64, strict=False).gt(limit).any())


def _is_counter(column: pl.Series) -> bool:
    """Return whether over 1% of the values are from 1 to 999, which is too small for a numeric date."""
    return bool(100 * column.cast(pl.Float64, strict=False).is_between(1, 999).sum() > column.len())
