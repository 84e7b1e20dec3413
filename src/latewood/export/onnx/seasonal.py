"""The ONNX converter of `SeasonalTransformer`. It must match that class's `transform` operation for operation.

The transformer's table has cumulative sums for several keys: the row's series first, then its parent groups, and all
series together last. Its channels are the weight, and weighted sums of the target, its magnitude and its square. A
window's *level* is its mean target and its *scale* is its mean magnitude. A *deviation* is a difference between two
levels, divided by the scale. A *cycle* is a calendar pattern, such as the weekday, and a row's *as-of time* is the
time before which it may read records.
"""

from typing import NamedTuple

import numpy as np

from latewood.core.durations import SECONDS_PER_MEAN_YEAR, SECONDS_PER_WEEK
from latewood.export.onnx.graph import GraphRows, GraphTensor, concat_tensors, where
from latewood.export.onnx.lookups import find_record_ranges, gather_cumulative_sums, gather_last_timestamps, hash_keys
from latewood.features.cumulative_table import CumulativeTable
from latewood.features.seasonal import (
    LOOKBACK_CYCLE_COUNTS,
    MAX_DEVIATION,
    MIN_POSITIVE_FRACTION,
    NONZERO_KEY_SALT,
    SeasonalTransformer,
)
from latewood.features.series_state import (
    FULL_SHIFT_RATIO,
    MATURE_PERIOD_COUNT,
    MAX_CYCLE_FACTOR,
    MIN_SCALE,
    MIN_SHIFT_RATIO,
    get_level_shift_window,
)

_WEIGHT_CHANNEL, _TARGET_CHANNEL, _MAGNITUDE_CHANNEL, _SQUARE_CHANNEL = range(4)


class _WindowMeans(NamedTuple):
    level: GraphTensor
    scale: GraphTensor


class _YearlyFeatures(NamedTuple):
    deviations: GraphTensor  # Of shape (row_count, key_count, deviation_count).
    year_ago_value: GraphTensor  # Of the row's series, of shape (row_count, 1).


def convert_seasonal_transformer(transformer: SeasonalTransformer, rows: GraphRows) -> GraphTensor:
    """Return the features of `transformer` for `rows`, of shape (row_count, len(transformer.features))."""
    table = transformer.cumulative_table
    windows = transformer.windows
    key_hashes = rows.as_of.is_nan().cast(np.uint64)  # Zeros: the key of all series together.
    key_count = 1
    if transformer.key_hasher:
        key_hashes = concat_tensors([hash_keys(transformer.key_hasher, rows), key_hashes])
        key_count += len(transformer.key_hasher.column_index_groups)

    # One binary search serves those keys, the series' position in each cycle, and its nonzero records.
    series_hash = key_hashes.take([0])
    cycle_hashes = [series_hash + hash_keys(transformer.cycle_hasher, rows)] if transformer.cycle_hasher else []
    all_hashes = concat_tensors([key_hashes, *cycle_hashes, series_hash + NONZERO_KEY_SALT])
    all_starts, all_ends = find_record_ranges(table, all_hashes, rows.as_of)
    last_timestamps = gather_last_timestamps(table, all_starts, all_ends)
    starts = all_starts.take(range(key_count))
    ends = all_ends.take(range(key_count))

    long_run = _compute_window_means(table, starts, ends - windows.long_window_size, ends)
    series_start = starts.take([0])
    series_end = ends.take([0])
    series_level = long_run.level.take([0])
    series_scale = long_run.scale.take([0])
    series_last_timestamp = last_timestamps.take([0])
    recent_levels = _compute_latest_levels(table, series_start, series_end, windows.recent_window_sizes)
    series_deviations = [(recent_levels - series_level) / series_scale]
    naive_forecast = recent_levels.take([0])

    cycle_deviations = []
    cycle_factor = None
    if transformer.cycle_hasher:
        cycle_count = len(transformer.cycle_hasher.column_index_groups)
        cycle_indices = np.arange(key_count, key_count + cycle_count).repeat(len(LOOKBACK_CYCLE_COUNTS))
        same_phase_levels = _compute_latest_levels(
            table, all_starts.take(cycle_indices), all_ends.take(cycle_indices), LOOKBACK_CYCLE_COUNTS * cycle_count
        )
        cycle_levels = _compute_latest_levels(table, series_start, series_end, transformer.cycle_window_sizes)
        cycle_deviations = [(same_phase_levels - cycle_levels) / series_scale]
        is_positive = series_level > MIN_POSITIVE_FRACTION * series_scale
        cycle_ratio = same_phase_levels.take([-1]) / cycle_levels.take([-1]).mask_nonpositive()
        cycle_factor = where(is_positive, cycle_ratio, np.nan)
        naive_forecast = same_phase_levels.take([-len(LOOKBACK_CYCLE_COUNTS)]).fill_nan(naive_forecast)

    pooled_deviations = []
    seasonal_deviation = None
    if windows.yearly_lag_seconds:
        yearly = _compute_yearly_features(transformer, key_hashes, rows, last_timestamps.take([key_count - 1]))
        pooled_count = len(windows.yearly_feature_parts)
        series_deviations.append(yearly.deviations.take(0))
        seasonal_deviation = yearly.deviations.take(0).take([pooled_count])
        pooled_deviations = [yearly.deviations.take(index).take(range(pooled_count)) for index in range(1, key_count)]
        naive_forecast = yearly.year_ago_value.fill_nan(naive_forecast)

    # A new series takes the level and the scale of the first key that has records.
    first_key_indices = (ends > starts).cast(np.float64).apply_op("ArgMax", dtype=np.int64, axis=1)
    level = long_run.level.apply_op("GatherElements", first_key_indices, axis=1)
    scale = long_run.scale.apply_op("GatherElements", first_key_indices, axis=1)
    horizon_periods = ((rows.timestamps - series_last_timestamp) / windows.period_seconds).clip_min(1)
    horizon_decay = horizon_periods.apply_op("Sqrt").apply_op("Reciprocal")
    deviations = concat_tensors([*series_deviations, *cycle_deviations, *pooled_deviations])
    deviations = deviations.clip(-MAX_DEVIATION, MAX_DEVIATION)
    prior_forecast = level + scale * (deviations.fill_nan(0) * transformer.prior_weights).cumsum().take([-1])

    features = [prior_forecast, level, scale, horizon_decay, naive_forecast.fill_nan(level), deviations]
    if transformer.has_zeros:
        features.append((series_last_timestamp - last_timestamps.take([-1])) / windows.period_seconds)
    if transformer.fit_end_timestamp is not None:
        features.append(_compute_series_state(transformer, starts, ends, scale, seasonal_deviation, cycle_factor))
    return concat_tensors(features)


def _compute_yearly_features(
    transformer: SeasonalTransformer, key_hashes: GraphTensor, rows: GraphRows, forecast_origin: GraphTensor
) -> _YearlyFeatures:
    """Compute each key's deviations at the same time of earlier years, averaged over those years.

    The axes of the intermediate tensors are rows, keys, years and query times. `forecast_origin` is the timestamp of
    the last record of any series that the row may read.
    """
    table = transformer.cumulative_table
    windows = transformer.windows
    half_period = windows.period_seconds / 2
    lag_seconds = np.array(windows.yearly_lag_seconds)[:, None]
    timestamps = rows.timestamps.reshape(0, 1, 1, 1)
    as_of = rows.as_of.reshape(0, 1, 1, 1)
    shift_indices = rows.timestamps.search_sorted_right(transformer.holiday_shift_timestamps)
    holiday_shifts = shift_indices.gather_from(transformer.holiday_shift_seconds[..., None])
    # A row that is more than a year ahead of its as-of time is first moved back by whole years.
    year_seconds = windows.yearly_lag_seconds[0]
    timestamps = timestamps - (timestamps - as_of).clip_min(0) // year_seconds * year_seconds

    # The query times are pairs of window bounds (the whole year first), the origin, and two more pairs for the date.
    bounds = np.array(
        [(-SECONDS_PER_MEAN_YEAR / 2, SECONDS_PER_MEAN_YEAR / 2), *windows.yearly_window_bounds.values()]
    ).ravel()
    query_timestamps = [
        timestamps - lag_seconds - holiday_shifts + bounds,
        forecast_origin.reshape(0, 1, 1, 1).fill_nan(0) + half_period - lag_seconds,
    ]
    if windows.has_same_date_lag:
        same_dates = timestamps - np.arange(1, len(lag_seconds) + 1)[:, None] * SECONDS_PER_MEAN_YEAR
        date_bounds = [-half_period, half_period, -half_period - SECONDS_PER_WEEK, half_period + SECONDS_PER_WEEK]
        query_timestamps.append(same_dates + np.array(date_bounds))
    starts, ends = find_record_ranges(
        table, key_hashes.reshape(0, 0, 1, 1), concat_tensors(query_timestamps, axis=3).clip_max(as_of)
    )

    def compute_means_between(lower_bound_indices: range) -> _WindowMeans:
        window_starts = ends.take(lower_bound_indices, axis=3)
        window_ends = ends.take(np.add(lower_bound_indices, 1), axis=3)
        return _compute_window_means(table, starts, window_starts, window_ends)

    full_year = compute_means_between(range(1))
    window_levels = compute_means_between(range(2, len(bounds), 2)).level
    differences = [window_levels - full_year.level]
    if windows.has_same_date_lag:
        date_levels = compute_means_between(range(-4, 0, 2)).level
        differences.append(date_levels.take([0], axis=3) - date_levels.take([1], axis=3))
    origin_ends = ends.take([len(bounds)], axis=3)
    origin_levels = _compute_latest_levels(table, starts, origin_ends, windows.recent_window_sizes[1:3])
    differences.append(origin_levels - full_year.level)

    deviations = concat_tensors(differences, axis=3) / full_year.scale
    year_counts = (~deviations.is_nan()).cast(np.float64).sum(axis=2, keepdims=False)
    mean_deviations = deviations.fill_nan(0).cumsum(axis=2).take(-1, axis=2) / year_counts.mask_nonpositive()
    last_year_deviation = deviations.take(0, axis=2).take([0], axis=2)
    return _YearlyFeatures(
        concat_tensors([mean_deviations, last_year_deviation], axis=2), window_levels.reshape(0, -1).take([0])
    )


def _compute_series_state(
    transformer: SeasonalTransformer,
    starts: GraphTensor,
    ends: GraphTensor,
    scale: GraphTensor,
    seasonal_deviation: GraphTensor | None,
    cycle_factor: GraphTensor | None,
) -> GraphTensor:
    """Return the recent level, the level shift weight, the current scale and the maturity of `compute_series_state`."""
    table = transformer.cumulative_table
    starts = starts.take([0, -1])  # The row's series, and all series together.
    ends = ends.take([0, -1])
    window_size = get_level_shift_window(transformer.windows.period_seconds)
    former_start_sums, recent_start_sums, end_sums = (
        gather_cumulative_sums(table, starts, ends - record_count)
        for record_count in (window_size + transformer.windows.long_window_size, window_size, 0)
    )
    former_means, recent_means = (
        sums / sums.take([_WEIGHT_CHANNEL], axis=2).mask_nonpositive()
        for sums in (recent_start_sums - former_start_sums, end_sums - recent_start_sums)
    )
    shift_weight = _compute_shift_weight(former_means, recent_means, window_size, seasonal_deviation)
    shift_weight = where((ends - starts).take([0]) >= 2 * window_size, shift_weight.fill_nan(0), 0.0)

    series_means = recent_means.take(0)
    recent_level = series_means.take([_TARGET_CHANNEL])
    if cycle_factor:
        recent_level = recent_level * cycle_factor.fill_nan(1).clip(0, MAX_CYCLE_FACTOR)
    current_scale = scale + shift_weight * (series_means.take([_MAGNITUDE_CHANNEL]) - scale).fill_nan(0).clip_min(0)

    has_records = ends > starts
    first_timestamps = gather_last_timestamps(table, starts, starts + has_records.cast(np.int64))
    last_timestamps = gather_last_timestamps(table, starts, ends).clip_max(transformer.fit_end_timestamp)
    age_periods = ((last_timestamps - first_timestamps) / transformer.windows.period_seconds + 1).clip_min(0)
    maturity = (age_periods.take([0]) / (age_periods.take([1]) / 2).clip(1, MATURE_PERIOD_COUNT)).clip_max(1)
    return concat_tensors([recent_level, shift_weight, current_scale, where(has_records.take([0]), maturity, 1.0)])


def _compute_shift_weight(
    former_means: GraphTensor, recent_means: GraphTensor, window_size: int, seasonal_deviation: GraphTensor | None
) -> GraphTensor:
    """Return a weight in [0, 1] for a change in the series' magnitude that neither the season nor all series show.

    Both means have shape (row_count, 2, channel_count): the row's series, then all series together.
    """
    former, recent = (means.take(0).take([_MAGNITUDE_CHANNEL]) for means in (former_means, recent_means))
    panel_former, panel_recent = (means.take(1).take([_MAGNITUDE_CHANNEL]) for means in (former_means, recent_means))
    former_dispersion, recent_dispersion = (
        (means.take(0).take([_SQUARE_CHANNEL]) / magnitude.clip_min(MIN_SCALE) - magnitude).clip_min(0)
        for means, magnitude in ((former_means, former), (recent_means, recent))
    )
    pseudocount = (former_dispersion + 2 * recent_dispersion) / window_size + MIN_SCALE
    factors: list[GraphTensor | float] = [1.0, where(recent > 0, panel_recent / panel_former.clip_min(MIN_SCALE), 1.0)]
    if seasonal_deviation:
        factors.append(abs(1 + seasonal_deviation.fill_nan(0)))
    expected = concat_tensors([former * factor for factor in factors]) + pseudocount
    observed = recent + pseudocount
    ratios = (observed / expected).clip_min(expected / observed)
    min_ratio = ratios.apply_op("ReduceMin", ratios.graph.add_constant([1], np.int64))
    return ((min_ratio - MIN_SHIFT_RATIO) / (FULL_SHIFT_RATIO - MIN_SHIFT_RATIO)).clip(0, 1)


def _compute_latest_levels(
    table: CumulativeTable, starts: GraphTensor, ends: GraphTensor, window_sizes: tuple[int, ...]
) -> GraphTensor:
    """Return the mean target of the last records of each range, for each record count in `window_sizes`."""
    return _compute_window_means(table, starts, ends - window_sizes, ends).level


def _compute_window_means(
    table: CumulativeTable, key_starts: GraphTensor, window_starts: GraphTensor, window_ends: GraphTensor
) -> _WindowMeans:
    """Return the level and the scale of the records in each window, or NaN for an empty one."""
    end_sums = gather_cumulative_sums(table, key_starts, window_ends)
    sums = end_sums - gather_cumulative_sums(table, key_starts, window_starts)
    weights = sums.take(_WEIGHT_CHANNEL, axis=-1).mask_nonpositive()
    level = sums.take(_TARGET_CHANNEL, axis=-1) / weights
    scale = (sums.take(_MAGNITUDE_CHANNEL, axis=-1) / weights).clip_min(MIN_SCALE)
    return _WindowMeans(level, scale)
