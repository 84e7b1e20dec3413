"""Converts a forecast horizon, a number of periods or a duration, to the times of the future periods."""

import re
from typing import NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.core.errors import LatewoodError
from latewood.data.sizes import SizeSpec, parse_duration_seconds
from latewood.data.timeseries.schedule import Schedule
from latewood.features.series_index import SeriesIndex
from latewood.model.forecast.series import get_time_spec
from latewood.model.state import FittedModel

MAX_FORECAST_PERIODS = 200_000
_MAX_HORIZON_SECONDS = 200_000 * SECONDS_PER_DAY  # About 550 years, which keeps dates in a representable range.


class ForecastTimes(NamedTuple):
    """The times of a forecast, in epoch seconds.

    Attributes:
        origin: The time of the last period of the data.
        timestamps: The times of the periods to forecast, ascending.
    """

    origin: float
    timestamps: np.ndarray


def resolve_horizon(
    model: FittedModel, series_index: SeriesIndex, last_period: int, horizon: SizeSpec | None
) -> ForecastTimes:
    """Return the times of the periods that follow `last_period` within `horizon`.

    Args:
        model: The model that forecasts.
        series_index: Its index of series, which has their schedule.
        last_period: The index, in that schedule, of the last period of the data.
        horizon: A number of periods, or a duration such as "8w". None for the plan's horizon, or at least one period.

    Raises:
        LatewoodError: If `horizon` is malformed, shorter than one period, or too long.
    """
    time_spec = get_time_spec(model)
    schedule = series_index.get_schedule(time_spec)
    period_count = _count_periods(schedule, last_period, horizon, model.plan.horizon_days or 0)
    max_period_count = min(MAX_FORECAST_PERIODS, int(_MAX_HORIZON_SECONDS / series_index.period_seconds))
    check_forecast_size(period_count, max_period_count, "periods")
    if not period_count:
        raise LatewoodError(
            f"{format_argument('horizon', str(horizon))} does not reach the next period.",
            "Give a longer one, or 1 for one period.",
        )
    # A local time that daylight saving skips may coincide with the next period.
    timestamps = np.unique(schedule.get_period_times(last_period + np.arange(period_count + 1), time_spec))
    return ForecastTimes(float(timestamps[0]), timestamps[1:])


def _count_periods(schedule: Schedule, last_period: int, horizon: SizeSpec | None, default_days: float) -> int:
    if match := re.fullmatch(r"(\d+)(?:\.(\d*))?", str(horizon).strip()):
        integer_digits, fraction_digits = match.groups()
        if int(fraction_digits or 0):
            raise LatewoodError(
                f"{format_argument('horizon', str(horizon))} is not an integer count of periods.",
                "Give an integer, or a duration with its unit, such as 8w.",
            )
        return int(integer_digits)
    seconds = default_days * SECONDS_PER_DAY if horizon is None else parse_duration_seconds(horizon, "horizon")
    # A huge duration is clipped so that it can be counted, but remains over the limit.
    period_count = schedule.frequency.count_periods(last_period, min(seconds, 2 * _MAX_HORIZON_SECONDS))
    return max(period_count, 1 if horizon is None else 0)


def check_forecast_size(count: int, max_count: int, unit: str) -> None:
    """Raise `LatewoodError` if a forecast's `count` of `unit`, "rows" or "periods", exceeds `max_count`."""
    if count > max_count:
        raise LatewoodError(
            f"the forecast would have {count:,} {unit}, and the maximum is {max_count:,}.",
            f"Shorten {format_argument('horizon')}.",
        )


def align_timestamps(timestamps: np.ndarray, covariate_timestamps: np.ndarray, period_seconds: float) -> np.ndarray:
    """Shift each forecast time that the covariates lack by an hour, if that makes it match one of theirs.

    Training rows in UTC may follow local time without spanning a daylight saving change, which the schedule then lacks.

    Args:
        timestamps: The forecast's times, in epoch seconds of shape (period_count,).
        covariate_timestamps: The time of each row of the user's `future` table, in epoch seconds.
        period_seconds: The length of a period. Nothing is shifted if it is two hours or less.

    Returns:
        The aligned times, shaped like `timestamps`.
    """
    if period_seconds <= 2 * SECONDS_PER_HOUR:  # The shift could reach another period.
        return timestamps
    for shift in (-SECONDS_PER_HOUR, SECONDS_PER_HOUR):
        needs_shift = ~np.isin(timestamps, covariate_timestamps) & np.isin(timestamps + shift, covariate_timestamps)
        timestamps = timestamps + shift * needs_shift
    return timestamps
