"""Features for time series at a regular frequency: rolling means, daily and weekly cycles, and yearly seasonal lags.

A series' *level* is its long-run mean, and its *scale* is its long-run mean absolute value. A *deviation* is a window's
mean minus the level, divided by the scale, so that one coefficient suits large and small series. Yearly deviations are
also pooled over the series' *parents* (the store and the item, for a store's item) and over all series.

The output columns are, in order:

1. A forecast with fixed weights, the level, the scale, 1/sqrt(periods ahead), and the seasonal naive forecast.
2. The deviations.
3. The periods since the last non-zero value, if the target has zeros.
4. The columns of `compute_series_state`.
"""

from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_YEAR, SECONDS_PER_WEEK
from latewood.data.timeseries.panel import infer_period_seconds
from latewood.features.aggregate import AggregateTransformer
from latewood.features.base import BaseMarginMethod, sum_rows_in_order
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.features.seasonal_windows import SeasonalWindows
from latewood.features.series_state import MIN_SCALE, STATE_FEATURE_PARTS, compute_series_state
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows, Preprocessor

_LEADING_PARTS = ("rule", "level", "scale", "nearness", "seasonal naive")  # The stored names of the first columns.
PRIOR_FORECAST_INDEX, LEVEL_INDEX, SCALE_INDEX, HORIZON_DECAY_INDEX, SEASONAL_NAIVE_INDEX = range(len(_LEADING_PARTS))
FIRST_DEVIATION_INDEX = len(_LEADING_PARTS)
_MIN_PERIOD_COUNT = 8
_MIN_ZERO_FRACTION = 0.02  # Of the targets, for `has_zeros`.
_HOLIDAY_RADIUS_SECONDS = 10 * SECONDS_PER_DAY  # Yearly lags follow a moving holiday this far on either side of it.
_MAX_HOLIDAY_SHIFT_SECONDS = 6 * SECONDS_PER_WEEK  # Easter moves by up to five weeks.
MAX_DEVIATION = 30.0  # Deviations are clipped to this many scales.
MIN_POSITIVE_FRACTION = 0.9  # Of level over scale. Below it, the signs are mixed and a ratio of means is unstable.
LOOKBACK_CYCLE_COUNTS = (1, 4, 13)  # How many days or weeks are averaged at the same time of the day or week.
NONZERO_KEY_SALT = np.uint64(0x5851F42D4C957F2D)  # Added to a series' key, for the records that are not zero.


class _YearlyLags(NamedTuple):
    """What `SeasonalTransformer` reads from earlier years.

    Attributes:
        deviations: Shape (row_count, key_count, deviation_count). Each is averaged over the years, except the last,
            which is that of the same time one year earlier.
        year_ago_values: The series' own value a year earlier, of shape (row_count,).
    """

    deviations: np.ndarray
    year_ago_values: np.ndarray


class SeasonalTransformer(AggregateTransformer, frozen=True, tag="series"):
    """Seasonal lag features. The first column group identifies a series, and each other one a parent.

    Attributes:
        cumulative_table: For each key, weighted sums of 1, the target, its absolute value and its square.
        key_hasher: Hashes the series and then its parents. None if there is a single series.
        cycle_hasher: Hashes the time of day and the time of week, where periods are shorter than those cycles.
        windows: The window sizes and lags.
        prior_weights: The weight of each deviation in the first column's forecast.
        has_zeros: Whether the periods since the last non-zero value are a feature.
        holiday_shift_timestamps: The times at which the row of `holiday_shift_seconds` that applies changes.
        holiday_shift_seconds: Shape (len(holiday_shift_timestamps) + 1, year_count): what is added to each yearly lag.
        fit_end_timestamp: The last label timestamp at the fit. None in file format 2, which has no series state
            and no sums of squares.
    """

    key_hasher: KeyHasher | None = msgspec.field(name="keys")
    cycle_hasher: KeyHasher | None = msgspec.field(name="cycles")
    windows: SeasonalWindows
    prior_weights: np.ndarray = msgspec.field(name="rule")
    has_zeros: bool
    holiday_shift_timestamps: np.ndarray = msgspec.field(name="shift_starts")
    holiday_shift_seconds: np.ndarray = msgspec.field(name="shifts")
    fit_end_timestamp: float | None = None

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        panel = screening.panel
        if not panel or panel.period_count < _MIN_PERIOD_COUNT:
            return ()
        if not panel.entity_columns:  # A group is needed to enable the transformer. `fit` discards this one.
            return ((FeatureInfo(screening.labeled_rows.preprocessor.time_columns, "elapsed").name,),)
        parent_groups = [(name,) for name in panel.entity_columns] if len(panel.entity_columns) > 1 else []
        return (panel.entity_columns, *parent_groups)

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        preprocessor = labeled_rows.preprocessor
        column_groups = tuple(group for group in column_groups if all(map(preprocessor.get_column_encoder, group)))
        period_seconds = infer_period_seconds(labeled_rows.preprocessed.timestamps) or SECONDS_PER_DAY
        span_seconds = float(np.ptp(labeled_rows.period_end_timestamps))
        windows = SeasonalWindows.from_period(period_seconds, span_seconds, preprocessor.has_calendar)
        cycles = _find_cycle_columns(preprocessor, period_seconds)
        key_indices = [tuple(preprocessor.key_index_by_name[name] for name in group) for group in column_groups]
        has_zeros = bool((labeled_rows.target_matrix[:, 0] == 0).mean() > _MIN_ZERO_FRACTION)

        series_columns = column_groups[0] if column_groups else preprocessor.time_columns
        parent_groups = column_groups[1:]
        cycle_parts = [f"last {count} at this {name}" for name in cycles for count in LOOKBACK_CYCLE_COUNTS]
        series_parts = [*_LEADING_PARTS, *windows.series_feature_parts, *cycle_parts]
        features = [FeatureInfo(series_columns, f"series {part}", "history") for part in series_parts]
        yearly_parts = windows.yearly_feature_parts
        for group in parent_groups:
            features += [FeatureInfo(group, f"pooled {part}", "history") for part in yearly_parts]
        if column_groups:
            features += [FeatureInfo(preprocessor.time_columns, f"overall {part}", "history") for part in yearly_parts]
        weight_by_part = windows.get_prior_weights(len(parent_groups))
        prior_weights = [weight_by_part.get(feature.part, 0.0) for feature in features[FIRST_DEVIATION_INDEX:]]
        if has_zeros:
            features.append(FeatureInfo(series_columns, "periods since non-zero", "history"))
        features += [FeatureInfo(series_columns, f"series {part}", "key") for part in STATE_FEATURE_PARTS]
        return cls(
            tuple(features),
            key_hasher=_build_key_hasher(key_indices, first_salt=0),
            cycle_hasher=_build_key_hasher(list(cycles.values()), first_salt=1000),
            cumulative_table=CumulativeTable.create_empty(4),
            windows=windows,
            prior_weights=np.array(prior_weights),
            has_zeros=has_zeros,
            holiday_shift_timestamps=np.empty(0),
            holiday_shift_seconds=np.zeros((1, len(windows.yearly_lag_seconds))),
            fit_end_timestamp=float(labeled_rows.period_end_timestamps[-1]),
        ).fit_state(labeled_rows)

    @property
    def deviation_indices(self) -> range:
        """The output columns that are deviations."""
        return range(FIRST_DEVIATION_INDEX, self.state_indices.start - self.has_zeros)

    @property
    def state_indices(self) -> range:
        """The output columns that hold the series state."""
        state_count = 0 if self.fit_end_timestamp is None else len(STATE_FEATURE_PARTS)
        return range(len(self.features) - state_count, len(self.features))

    @cached_property
    def cycle_window_sizes(self) -> tuple[int, ...]:
        """For each cycle and each of `LOOKBACK_CYCLE_COUNTS`, the number of periods in that many cycles."""
        period_seconds = self.windows.period_seconds
        cycle_count = len(self.cycle_hasher.column_index_groups) if self.cycle_hasher else 0
        durations = [SECONDS_PER_DAY, SECONDS_PER_WEEK] if period_seconds < SECONDS_PER_DAY else [SECONDS_PER_WEEK]
        return tuple(
            round(count * duration / period_seconds)
            for duration in durations[:cycle_count]
            for count in LOOKBACK_CYCLE_COUNTS
        )

    def compute_key_hashes(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the keys of each row's series, its parents and the total of all series.

        Args:
            feature_matrix: Preprocessed features of shape (row_count, feature_count).

        Returns:
            uint64 of shape (row_count, key_count). The total is last, and is the only key if there is a single series.
        """
        total_keys = np.zeros((len(feature_matrix), 1), np.uint64)
        return np.hstack([self.key_hasher.hash_keys(feature_matrix), total_keys]) if self.key_hasher else total_keys

    @property
    def lookback(self) -> tuple[float, int]:
        return np.inf, 0

    def select_base_margin(self, plan: Plan) -> BaseMarginMethod | None:
        return "seasonal" if plan.history in ("level", "ratio", "season") else None

    def align_to_holidays(self, holiday_timestamps: np.ndarray, holiday_ids: np.ndarray) -> Self:
        """Near a holiday that moves by whole weeks, such as Easter, read earlier years relative to that holiday."""
        if self.windows.period_seconds > SECONDS_PER_WEEK:
            return self
        lag_seconds = np.array(self.windows.yearly_lag_seconds)
        no_shifts = np.zeros(len(lag_seconds))
        shift_timestamps = [-np.inf]
        shift_seconds = [no_shifts]
        for timestamp, holiday_id in zip(holiday_timestamps, holiday_ids, strict=True):
            # For each lag, the distance from the lagged time to the nearest occurrence of the same holiday.
            distances = timestamp - holiday_timestamps[holiday_ids == holiday_id, None] - lag_seconds
            nearest_distances = distances[np.abs(distances).argmin(axis=0), np.arange(len(lag_seconds))]
            shifts = np.round(nearest_distances / SECONDS_PER_DAY) * SECONDS_PER_DAY
            moves_by_whole_weeks = shifts.any() and not (shifts % SECONDS_PER_WEEK).any()
            if moves_by_whole_weeks and np.abs(shifts).max() < _MAX_HOLIDAY_SHIFT_SECONDS:
                shift_start = max(timestamp - _HOLIDAY_RADIUS_SECONDS, shift_timestamps[-1])
                shift_timestamps += [shift_start, timestamp + _HOLIDAY_RADIUS_SECONDS]
                shift_seconds += [shifts, no_shifts]
        return msgspec.structs.replace(
            self, holiday_shift_timestamps=np.array(shift_timestamps[1:]), holiday_shift_seconds=np.array(shift_seconds)
        )

    def get_series_history(self, feature_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the timestamps and targets of the series of `feature_row`, which has shape (1, feature_count)."""
        series_key = self.compute_key_hashes(feature_row)[:, :1]
        start_offsets, end_offsets = self.cumulative_table.find_record_ranges(series_key, np.array([np.inf]))
        records = np.arange(start_offsets[0, 0], end_offsets[0, 0])
        values = self._compute_means(start_offsets[0], records[None], records[None] + 1)[0]
        return self.cumulative_table.timestamps[records], values

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        feature_matrix = labeled_rows.preprocessed.feature_matrix
        key_hashes = self.compute_key_hashes(feature_matrix)
        row_indices = self.select_lag_rows(labeled_rows, key_hashes[:, 0])
        key_hashes = key_hashes[row_indices]
        targets = labeled_rows.target_matrix[row_indices, 0]
        timestamps = labeled_rows.label_timestamps[row_indices]
        value_columns = [np.ones(len(targets)), targets, np.abs(targets)]
        if self.fit_end_timestamp is not None:
            value_columns.append(targets**2)
        value_matrix = np.column_stack(value_columns) * labeled_rows.sample_weight[row_indices, None]

        index_groups = [*(self.key_hasher.column_index_groups if self.key_hasher else ()), ()]
        record_groups = [
            KeyedRecords(column_indices, hashes, timestamps, value_matrix)
            for column_indices, hashes in zip(index_groups, key_hashes.T, strict=True)
        ]
        series_records = record_groups[0]
        if self.cycle_hasher:
            for cycle_hashes in self.cycle_hasher.hash_keys(feature_matrix)[row_indices].T:
                record_groups.append(series_records._replace(key_hashes=series_records.key_hashes + cycle_hashes))
        if self.has_zeros:
            nonzero = np.flatnonzero(targets)
            nonzero_keys = series_records.key_hashes[nonzero] + NONZERO_KEY_SALT
            record_groups.append(
                KeyedRecords(index_groups[0], nonzero_keys, timestamps[nonzero], value_matrix[nonzero])
            )
        return record_groups

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        windows = self.windows
        table = self.cumulative_table
        key_hashes = self.compute_key_hashes(rows.feature_matrix)
        starts, ends = table.find_record_ranges(key_hashes, as_of)
        levels, scales = self._compute_level_and_scale(starts, ends - windows.long_window_size, ends)
        last_timestamps = np.where(ends > starts, table.timestamps[ends - 1], np.nan)
        recent_means = self._compute_trailing_means(starts[:, 0], ends[:, 0], windows.recent_window_sizes)
        series_deviations = [(recent_means - levels[:, :1]) / scales[:, :1]]
        naive_forecast = recent_means[:, 0]

        cycle_deviations = []
        cycle_factor: np.ndarray | float = np.nan
        if self.cycle_hasher:
            cycle_keys = key_hashes[:, :1] + self.cycle_hasher.hash_keys(rows.feature_matrix)
            cycle_starts, cycle_ends = table.find_record_ranges(cycle_keys, as_of)
            phase_means = self._compute_trailing_means(cycle_starts, cycle_ends, LOOKBACK_CYCLE_COUNTS)
            cycle_means = self._compute_trailing_means(starts[:, 0], ends[:, 0], self.cycle_window_sizes)
            cycle_deviations = [(phase_means.reshape(cycle_means.shape) - cycle_means) / scales[:, :1]]
            naive_forecast = _fill_nan(phase_means[:, -1, 0], naive_forecast)
            is_positive = (levels[:, 0] > MIN_POSITIVE_FRACTION * scales[:, 0]) & (cycle_means[:, -1] > 0)
            cycle_factor = phase_means[:, -1, -1] / np.where(is_positive, cycle_means[:, -1], np.nan)

        pooled_deviations = []
        seasonal_deviation: np.ndarray | float = np.nan
        if windows.yearly_lag_seconds:
            yearly = self._compute_yearly_lags(key_hashes, rows.timestamps, as_of, last_timestamps[:, -1])
            pooled_count = len(windows.yearly_feature_parts)
            series_deviations.append(yearly.deviations[:, 0])
            seasonal_deviation = yearly.deviations[:, 0, pooled_count]
            pooled_deviations = [yearly.deviations[:, key, :pooled_count] for key in range(1, key_hashes.shape[1])]
            naive_forecast = _fill_nan(yearly.year_ago_values, naive_forecast)

        # A new series takes the level and scale of its first parent that has records.
        first_observed_key = (np.arange(len(as_of)), (ends > starts).argmax(axis=1))
        level = levels[first_observed_key]
        scale = scales[first_observed_key]
        horizon_decay = 1 / np.sqrt(np.maximum((rows.timestamps - last_timestamps[:, 0]) / windows.period_seconds, 1))
        deviations = np.hstack([*series_deviations, *cycle_deviations, *pooled_deviations])
        deviations = deviations.clip(-MAX_DEVIATION, MAX_DEVIATION)
        prior_forecast = level + scale * sum_rows_in_order(np.nan_to_num(deviations) * self.prior_weights)
        columns = [prior_forecast, level, scale, horizon_decay, _fill_nan(naive_forecast, level), deviations]
        if self.has_zeros:
            nonzero_starts, nonzero_ends = table.find_record_ranges(key_hashes[:, :1] + NONZERO_KEY_SALT, as_of)
            elapsed_seconds = last_timestamps[:, :1] - table.timestamps[nonzero_ends - 1]
            columns.append(np.where(nonzero_ends > nonzero_starts, elapsed_seconds, np.nan) / windows.period_seconds)
        if self.fit_end_timestamp is not None:
            state = compute_series_state(
                table,
                starts,
                ends,
                period_seconds=windows.period_seconds,
                long_window_size=windows.long_window_size,
                fit_end_timestamp=self.fit_end_timestamp,
                scale=scale,
                seasonal_deviation=seasonal_deviation,
                cycle_factor=cycle_factor,
            )
            columns.append(state)
        return np.column_stack(columns)

    def _compute_yearly_lags(
        self, key_hashes: np.ndarray, timestamps: np.ndarray, as_of: np.ndarray, origins: np.ndarray
    ) -> _YearlyLags:
        """Read the windows of earlier years, relative to the level of the year that is centered on the lagged time.

        `origins` has each row's forecast origin: the last timestamp of any series before its `as_of`.
        """
        windows = self.windows
        half_period = windows.period_seconds / 2
        holiday_shifts = self.holiday_shift_seconds[self.holiday_shift_timestamps.searchsorted(timestamps, "right")]
        # A row that is more than a year ahead of its as-of time goes back that many more years.
        first_lag = windows.yearly_lag_seconds[0]
        anchor_times = timestamps - np.floor(np.maximum(timestamps - as_of, 0) / first_lag) * first_lag
        year_bounds = (-SECONDS_PER_MEAN_YEAR / 2, SECONDS_PER_MEAN_YEAR / 2)
        bounds = np.array([year_bounds, *windows.yearly_window_bounds.values()]).ravel()
        date_bounds = [-half_period, half_period, -half_period - SECONDS_PER_WEEK, half_period + SECONDS_PER_WEEK]
        deviations_by_year = []
        values_by_year = []
        for year_index, lag_seconds in enumerate(windows.yearly_lag_seconds):
            # The query times are the start and end of each window, the lagged origin, and any `date_bounds`.
            lagged_times = anchor_times - lag_seconds - holiday_shifts[:, year_index]
            query_times = [lagged_times[:, None] + bounds, np.nan_to_num(origins) + half_period - lag_seconds]
            if windows.has_same_date_lag:
                same_dates = anchor_times - (year_index + 1) * SECONDS_PER_MEAN_YEAR
                query_times.append(same_dates[:, None] + np.array(date_bounds))
            starts, offsets = self._find_offsets(key_hashes, np.minimum(np.column_stack(query_times), as_of[:, None]))
            level, scale = self._compute_level_and_scale(starts, offsets[..., 0], offsets[..., 1])
            means = self._compute_means(starts, offsets[..., 2 : len(bounds) : 2], offsets[..., 3 : len(bounds) : 2])
            differences = [means - level[..., None]]
            if windows.has_same_date_lag:  # The date is compared with the two weeks around it.
                date_means = self._compute_means(starts, offsets[..., -4::2], offsets[..., -3::2])
                differences.append(date_means[..., :1] - date_means[..., 1:])
            origin_offsets = offsets[..., len(bounds)]
            origin_means = self._compute_trailing_means(starts, origin_offsets, windows.recent_window_sizes[1:3])
            differences.append(origin_means - level[..., None])
            deviations_by_year.append(np.concatenate(differences, axis=2) / scale[..., None])
            values_by_year.append(means[:, 0, 0])
        deviations = np.array(deviations_by_year)
        year_counts = (~np.isnan(deviations)).sum(axis=0)
        mean_deviations = sum(map(np.nan_to_num, deviations)) / np.where(year_counts > 0, year_counts, np.nan)
        return _YearlyLags(np.concatenate([mean_deviations, deviations[0, ..., :1]], axis=2), values_by_year[0])

    def _find_offsets(self, key_hashes: np.ndarray, query_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each key's start offset, and its offset at each query time: (row_count, key_count, query_count)."""
        row_count, query_count = query_times.shape
        queries = key_hashes.repeat(query_count, axis=0)
        starts, ends = self.cumulative_table.find_record_ranges(queries, query_times.ravel())
        return starts[::query_count], ends.reshape(row_count, query_count, key_hashes.shape[1]).transpose(0, 2, 1)

    def _sum_windows(self, key_starts: np.ndarray, window_starts: np.ndarray, window_ends: np.ndarray) -> np.ndarray:
        """Sum the records between two offsets. A window is clipped to its key's first record, at `key_starts`."""
        table = self.cumulative_table
        return table.get_cumulative_sums(key_starts, window_ends) - table.get_cumulative_sums(key_starts, window_starts)

    def _compute_means(self, key_starts: np.ndarray, window_starts: np.ndarray, window_ends: np.ndarray) -> np.ndarray:
        """Return the mean target of each key's windows, which are on the last axis. An empty window gives NaN."""
        sums = self._sum_windows(key_starts[..., None], window_starts, window_ends)
        return sums[..., 1] / np.where(sums[..., 0] > 0, sums[..., 0], np.nan)

    def _compute_trailing_means(self, key_starts: np.ndarray, ends: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
        return self._compute_means(key_starts, ends[..., None] - np.array(sizes), ends[..., None])

    def _compute_level_and_scale(
        self, key_starts: np.ndarray, window_starts: np.ndarray, window_ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        sums = self._sum_windows(key_starts, window_starts, window_ends)
        weights = np.where(sums[..., 0] > 0, sums[..., 0], np.nan)
        return sums[..., 1] / weights, np.maximum(sums[..., 2] / weights, MIN_SCALE)


def _find_cycle_columns(preprocessor: Preprocessor, period_seconds: float) -> dict[str, tuple[int, ...]]:
    """Return, for each cycle that is longer than a period, the indices of the features that give a row's phase."""
    index_by_part = {
        part: preprocessor.feature_index_by_name[FeatureInfo(preprocessor.time_columns, part).name]
        for part in preprocessor.time_parts
    }
    cycles: dict[str, tuple[int, ...]] = {}
    if "time of day" in index_by_part and period_seconds < SECONDS_PER_DAY:
        cycles["time of day"] = (index_by_part["time of day"],)
    if "weekday" in index_by_part and period_seconds < SECONDS_PER_WEEK:
        cycles["time of week"] = (*cycles.get("time of day", ()), index_by_part["weekday"])
    return cycles


def _build_key_hasher(index_groups: list[tuple[int, ...]], first_salt: int) -> KeyHasher | None:
    """Return a hasher, or None for no keys. The keys share a table, so every column of every key has its own salt."""
    if not index_groups:
        return None
    salts = tuple(
        tuple(first_salt + 16 * key_index + position for position in range(len(indices)))
        for key_index, indices in enumerate(index_groups)
    )
    return KeyHasher(tuple(index_groups), salts)


def _fill_nan(values: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), fallback, values)
