"""`SeasonalWindows`: the rolling windows and yearly lags of `SeasonalTransformer` at one time series frequency.

Each window gives a *deviation* feature: its mean minus the series' long-run mean, in units of the series' scale.
"""

import msgspec

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH, SECONDS_PER_MEAN_YEAR, SECONDS_PER_WEEK

_MAX_YEARLY_LAG_COUNT = 3


class SeasonalWindows(msgspec.Struct, frozen=True):
    """Window sizes and lags. A size counts a series' latest records, of which there is one for each observed period.

    Attributes:
        period_seconds: The nominal length of a period.
        recent_window_sizes: The sizes of the short rolling means, ascending from 1.
        long_window_size: The size of the long-run mean: a year, or 12 for undated or very long periods.
        yearly_lag_seconds: The lag to the same time in each earlier year that the training rows span.
        yearly_window_bounds: By name, the start and end of each window around a lagged time, as offsets in seconds.
    """

    period_seconds: float = msgspec.field(name="step")
    recent_window_sizes: tuple[int, ...] = msgspec.field(name="recent")
    long_window_size: int = msgspec.field(name="long")
    yearly_lag_seconds: tuple[float, ...] = msgspec.field(name="years")
    yearly_window_bounds: dict[str, tuple[float, float]] = msgspec.field(name="spans")

    @classmethod
    def from_period(cls, period_seconds: float, span_seconds: float, has_calendar: bool) -> "SeasonalWindows":
        """Choose the windows and lags for a frequency.

        Args:
            period_seconds: The nominal length of a period.
            span_seconds: The time range of the training rows, which limits the number of yearly lags.
            has_calendar: Whether the times are dates. If not, there are no yearly lags.
        """
        if not has_calendar or period_seconds > 4 * SECONDS_PER_MEAN_MONTH:
            return cls(period_seconds, (1, 3, 6), 12, (), {})
        if period_seconds < SECONDS_PER_DAY:
            durations = (SECONDS_PER_DAY, SECONDS_PER_WEEK, 4 * SECONDS_PER_WEEK)
        elif period_seconds < SECONDS_PER_WEEK:
            durations = (SECONDS_PER_WEEK, 4 * SECONDS_PER_WEEK, 13 * SECONDS_PER_WEEK)
        else:
            durations = (4 * period_seconds, 13 * SECONDS_PER_WEEK, 26 * SECONDS_PER_WEEK)
        long_size = round(SECONDS_PER_MEAN_YEAR / period_seconds)
        recent_sizes = {1, *(max(1, round(duration / period_seconds)) for duration in durations)} - {long_size}

        lag_unit = max(period_seconds, SECONDS_PER_WEEK)  # A lag of whole weeks keeps the weekday.
        year_count = min(_MAX_YEARLY_LAG_COUNT, int(span_seconds / (1.02 * SECONDS_PER_MEAN_YEAR)))
        lags = tuple(round(year * SECONDS_PER_MEAN_YEAR / lag_unit) * lag_unit for year in range(1, year_count + 1))
        bounds = {"same time": (-period_seconds / 2, period_seconds / 2), "around": (-1.5 * lag_unit, 1.5 * lag_unit)}
        if period_seconds <= SECONDS_PER_WEEK:
            bounds["season"] = (-4.5 * lag_unit, 4.5 * lag_unit)
        if period_seconds < SECONDS_PER_WEEK:
            bounds["same week"] = (-SECONDS_PER_WEEK / 2, SECONDS_PER_WEEK / 2)
        return cls(period_seconds, tuple(sorted(recent_sizes)), long_size, lags, bounds)

    @property
    def has_same_date_lag(self) -> bool:
        """Whether a date, such as a fixed holiday, falls in another period from year to year."""
        return bool(self.yearly_lag_seconds) and self.period_seconds <= SECONDS_PER_WEEK

    @property
    def yearly_feature_parts(self) -> list[str]:
        """The names of the deviations that groups of series also have. Their recent means would only encode time."""
        names = [*self.yearly_window_bounds, *(["same date"] if self.has_same_date_lag else [])]
        return [f"{name} in earlier years" for name in names] if self.yearly_lag_seconds else []

    @property
    def series_feature_parts(self) -> list[str]:
        """The names of a single series' deviations."""
        parts = [*(f"level of last {size}" for size in self.recent_window_sizes), *self.yearly_feature_parts]
        if self.yearly_lag_seconds:
            parts += [f"last {size} in earlier years" for size in self.recent_window_sizes[1:3]]
            parts.append("same time a year ago")
        return parts

    def get_prior_weights(self, parent_count: int) -> dict[str, float]:
        """Return the weights, by feature name, of a fixed forecast: the deseasonalized recent level plus the season.

        A year or two of rows hold too few seasons to learn these weights, so they serve as the prior of a regression.

        Args:
            parent_count: The number of groups, such as store and item, over which seasons are pooled.
        """
        weights = {"series last 4 at this time of week": 0.5, "series last 13 at this time of week": 0.5}
        if not self.yearly_lag_seconds:
            for size, weight in zip(self.recent_window_sizes[1:], (0.3, 0.5, 0.2), strict=False):
                weights[f"series level of last {size}"] = weight
            return weights
        for size, weight in zip(self.recent_window_sizes[1:], (0.2, 0.45), strict=False):
            weights[f"series level of last {size}"] = weight
            weights[f"series last {size} in earlier years"] = -weight
        is_subweekly = self.period_seconds < SECONDS_PER_WEEK
        narrow_window = "same week" if is_subweekly else "same time"
        wide_window = "season" if is_subweekly else "around"
        weights[f"series {narrow_window} in earlier years"] = 0.7 if parent_count else 0.85
        weights[f"series {wide_window} in earlier years"] = 0.1 if parent_count else 0.15
        if parent_count:
            weights[f"pooled {narrow_window} in earlier years"] = 0.2 / parent_count
        return weights
