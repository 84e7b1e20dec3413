"""Detection of columns that are functions of the row's date, such as a week number or the week's last day.

Such columns can be computed for rows that do not exist yet, as a forecast needs. A part is a component of the date,
such as its month. A column is modeled as a part plus a constant, or as a lookup table keyed on a cyclic part.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.timeseries.schedule import to_datetimes
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.localize import extract_timestamps

ScalarValue = bool | int | float | str | None

_MIN_AGREEMENT = 0.98  # A function must avoid this fraction of the errors that predicting the mode makes.
_MAX_SAMPLE_SIZE = 5000  # Rows. Bounds the cost of fitting every part to every column.
_MIN_MODE_ERRORS_FOR_TYPOS = 20  # If this many values differ from the mode, one mistyped value is tolerated.
_TIME = pl.col("time").dt
_MONTH = _TIME.month().cast(pl.Int64)
_DAY = _TIME.day().cast(pl.Int64)
_DAY_COUNT = _TIME.epoch("d")
# Saved models refer to these by name.
_NUMBER_PARTS = {
    "year": _TIME.year(),
    "month": _MONTH,
    "day": _DAY,
    "weekday": _TIME.weekday() - 1,
    "ordinal day": _TIME.ordinal_day(),
    "day of year": _TIME.ordinal_day() - (_TIME.is_leap_year() & (_MONTH > 2)).cast(pl.Int16),
    "hour": _TIME.hour(),
    "minute": _TIME.minute(),
    "time of day": _TIME.epoch("s") % SECONDS_PER_DAY / SECONDS_PER_HOUR,
    "quarter": _TIME.quarter(),
    "half of year": (_MONTH - 1) // 6,
    "iso year": _TIME.iso_year(),
    "iso week": _TIME.week(),
    "ordinal week": (_TIME.ordinal_day() - 1) // 7,
    "week from sunday": _TIME.to_string("%U").cast(pl.Int64),
    "week from monday": _TIME.to_string("%W").cast(pl.Int64),
    "week of month": (_DAY - 1) // 7,
    "weekday from sunday": _TIME.weekday() % 7,
    "days in month": _TIME.month_end().dt.day(),
    "days to month end": _TIME.month_end().dt.day() - _DAY,
    "yyyymm": _TIME.year() * 100 + _MONTH,
    "yyyyww": _TIME.iso_year() * 100 + _TIME.week(),
    "yyyymmdd": _TIME.year() * 10_000 + _MONTH * 100 + _DAY,
    "elapsed days": _DAY_COUNT,
    "elapsed weeks": (_DAY_COUNT + 3) // 7,
    "elapsed months": _TIME.year() * 12 + _MONTH,
}
_TEXT_PARTS = {
    pattern: _TIME.to_string(pattern)
    for pattern in ("%B", "%b", "%A", "%a", "%Y-%m", "%G-W%V", "W%V", "Q%q", "%YQ%q", "%Y-Q%q")
}
# A date column is one of these plus a constant number of seconds.
_DATETIME_PARTS = {
    "time": pl.col("time"),
    "date": _TIME.truncate("1d"),
    **{f"start of {unit}": _TIME.truncate(unit) for unit in ("1h", "1mo", "1q", "1y")},
    **{f"end of {unit}": _TIME.truncate(unit).dt.offset_by(unit) for unit in ("1mo", "1q", "1y")},
    **{f"start of week {days}": _TIME.offset_by(f"{days}d").dt.truncate("1w") for days in range(7)},
    **{f"time plus {unit}": _TIME.offset_by(unit) for unit in ("1mo", "-1mo", "1q", "1y", "-1y")},
}
_PARTS = _NUMBER_PARTS | _TEXT_PARTS | {name: part.dt.epoch("us") / 1e6 for name, part in _DATETIME_PARTS.items()}
# Any function of these is learned as a lookup, once the rows span two of their cycles.
_CYCLE_SECONDS = {
    "weekday": SECONDS_PER_WEEK,
    "time of day": SECONDS_PER_DAY,
    "day": SECONDS_PER_MEAN_MONTH,
    "days to month end": SECONDS_PER_MEAN_MONTH,
    "month": 12 * SECONDS_PER_MEAN_MONTH,
    "day of year": 12 * SECONDS_PER_MEAN_MONTH,
}


@dataclass(frozen=True)
class DateFunction:
    """A function from a row's local time to the value of a column.

    Attributes:
        part: The name of a date part, such as "iso week".
        offset: A constant that is added to the part. It is in seconds if the part is a datetime.
        lookup: Pairs of a value of the part and the column's value. If not empty, it is used in place of `offset`.
        shift_seconds: Added to the time before the part is computed.
    """

    part: str
    offset: float = 0
    lookup: tuple[tuple[float, ScalarValue], ...] = ()
    shift_seconds: float = 0

    def evaluate(self, local_times: np.ndarray) -> pl.Series:
        """Return the column's value at each of `local_times` (epoch seconds)."""
        values = _compute_parts(local_times + self.shift_seconds, [self.part]).to_series()
        if self.part in _DATETIME_PARTS:
            return to_datetimes(values.to_numpy() + self.offset)
        if self.lookup:
            keys, outputs = zip(*self.lookup, strict=True)
            return values.replace_strict(
                pl.Series(keys, dtype=pl.Float64), pl.Series(outputs, strict=False), default=None
            )
        return values + self.offset if self.offset else values


class _Fit(NamedTuple):
    """A candidate function, or None if the part does not apply, and the number of values that it gets wrong."""

    error_count: float
    function: DateFunction | None


def infer_date_functions(
    columns: Iterable[pl.Series], local_times: np.ndarray, has_calendar: bool
) -> dict[str, DateFunction]:
    """Return a function, by column name, for each of `columns` in which nearly all values follow from the time.

    Args:
        columns: Parsed columns, each of length row_count.
        local_times: Epoch seconds in local time, shape (row_count,).
        has_calendar: False if the times only count periods. A column may then be that count plus a constant.
    """
    distinct_times = np.unique(local_times)
    sample_indices = np.random.default_rng(0).permutation(len(local_times))[:_MAX_SAMPLE_SIZE]
    # A function of the time has at most one value for each time, apart from typos.
    max_distinct_count = 1.1 * len(distinct_times)
    candidates = [column.gather(sample_indices) for column in columns if 1 < column.n_unique() <= max_distinct_count]
    if not candidates or len(distinct_times) < 2:
        return {}
    step = np.median(np.diff(distinct_times))
    span = np.ptp(distinct_times) + step
    times = local_times[sample_indices]
    shifts = [0.0]
    if not has_calendar:
        return _select_functions(candidates, times, ["elapsed days"], span, shifts)
    # A midnight that was converted to UTC may be on the day before the date that other columns describe.
    if step > SECONDS_PER_DAY / 2 and np.median(times % SECONDS_PER_DAY):
        shifts.append(SECONDS_PER_DAY / 2)
    date_columns = [column for column in candidates if _has_dates(column)]
    functions = _select_functions(date_columns, times, list(_DATETIME_PARTS), span, shifts)
    # Columns may describe another date of the row, as the month of the week's last day does.
    date_offsets = {function.offset for function in functions.values() if function.part == "time"}
    shifts += sorted(date_offsets - set(shifts))
    other_columns = [column for column in candidates if not (column.dtype.is_temporal() or _has_dates(column))]
    return functions | _select_functions(other_columns, times, [*_NUMBER_PARTS, *_TEXT_PARTS], span, shifts)


def _has_dates(column: pl.Series) -> bool:
    """Return whether most values are dates. A column of dates is parsed as text if any value is not a date."""
    return column.dtype in (DATETIME_DTYPE, pl.String) and bool(np.isfinite(extract_timestamps(column)).mean() > 0.5)


def _select_functions(
    columns: list[pl.Series], local_times: np.ndarray, part_names: list[str], span: float, shifts: list[float]
) -> dict[str, DateFunction]:
    """Return the function with the fewest errors for each of `columns`, if they are few. The first wins a tie."""
    if not columns:
        return {}
    # The limit is relative to the mode's errors, or a rare event would match any function that is nearly constant.
    mode_error_counts = {column.name: len(column) - column.unique_counts().to_numpy().max() for column in columns}
    error_limits = {
        name: max((1 - _MIN_AGREEMENT) * count, 2 if count >= _MIN_MODE_ERRORS_FOR_TYPOS else 0)
        for name, count in mode_error_counts.items()
    }
    times, inverse = np.unique(local_times, return_inverse=True)
    # A lookup needs each key at two times, and a sample that is unlikely to have missed a key.
    max_key_count = min(len(times) // 2, _MAX_SAMPLE_SIZE // 10)
    functions = {}
    for shift in shifts:
        parts = [part.gather(inverse) for part in _compute_parts(times + shift, part_names) if part.n_unique() > 1]
        cyclic_parts = [
            part
            for name, cycle in _CYCLE_SECONDS.items()
            for part in parts
            if part.name == name and span >= 1.98 * cycle and part.n_unique() <= max_key_count
        ]
        for column in columns:
            fits = [_fit_offset(column, part) for part in parts] + [_fit_lookup(column, part) for part in cyclic_parts]
            for error_count, function in fits:
                if function and error_count < error_limits[column.name]:
                    error_limits[column.name] = error_count
                    functions[column.name] = replace(function, shift_seconds=shift)
    return functions


def _compute_parts(local_times: np.ndarray, names: Iterable[str]) -> pl.DataFrame:
    """Return a frame with one column for each of the date parts `names`."""
    expressions = [_PARTS[name].cast(pl.String if name in _TEXT_PARTS else pl.Float64).alias(name) for name in names]
    return pl.DataFrame({"time": to_datetimes(local_times)}).select(expressions)


def _fit_offset(column: pl.Series, part: pl.Series) -> _Fit:
    """Fit `column` as `part` plus a constant, which is their median difference. Text must equal `part`."""
    if part.name in _DATETIME_PARTS:
        return _fit_duration(column, part)
    if column.dtype == part.dtype == pl.String:
        return _Fit(int(column.ne_missing(part).sum()), DateFunction(part.name))
    if not (column.dtype.is_numeric() and part.dtype.is_numeric()):
        return _Fit(np.inf, None)
    differences = np.nan_to_num((column - part).to_numpy(), nan=np.inf)
    offset = float(np.quantile(differences, 0.5, method="lower"))
    error_count = float((differences != offset).sum()) if np.isfinite(offset) else np.inf
    return _Fit(error_count, DateFunction(part.name, offset))


def _fit_duration(column: pl.Series, part: pl.Series) -> _Fit:
    """Fit a `column` of dates as `part` (epoch seconds) plus a constant duration."""
    differences = extract_timestamps(column) - part.to_numpy()
    offset = float(np.nanquantile(differences, 0.5, method="lower"))
    errors = np.abs(differences - offset)
    # Between local midnights that were converted to UTC, daylight saving changes a duration by an hour.
    time_of_day_range = np.ptp(part.to_numpy() % SECONDS_PER_DAY)
    has_hour_shift = time_of_day_range in (SECONDS_PER_HOUR, SECONDS_PER_DAY - SECONDS_PER_HOUR)
    tolerance = SECONDS_PER_HOUR if has_hour_shift else 0.0
    error_count = np.count_nonzero(~(errors <= tolerance))  # NaN counts as an error.
    inexact_fraction = np.mean(errors != 0)  # Below 1, so it only breaks ties.
    return _Fit(float(error_count + inexact_fraction), DateFunction(part.name, offset))


def _fit_lookup(column: pl.Series, part: pl.Series) -> _Fit:
    """Fit `column` as a lookup table that holds its mode for each value of `part`."""
    counts = pl.DataFrame({"key": part, "value": column}).group_by("key", "value").len()
    modes = counts.sort("key", "len", "value").unique("key", keep="last", maintain_order=True)
    error_count = len(column) - int(modes["len"].sum())
    return _Fit(error_count, DateFunction(part.name, lookup=tuple(modes.drop("len").iter_rows())))
