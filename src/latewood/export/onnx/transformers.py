"""The ONNX converter of each feature transformer, registered by type with `convert_transformer`.

A converter adds the nodes that compute the transformer's `transform`. Trees compare features with exact thresholds, so
it must do the same float64 operations in the same order. A transformer that has no converter cannot be exported.

Aggregate transformers read cumulative sums by key, from before each row's *as-of time*. A *channel* is one of the
summed values. Channel 0 is the weight, so dividing another channel by it gives a mean.
"""

from functools import reduce, singledispatch
from operator import add

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_YEAR, SECONDS_PER_WEEK
from latewood.export.onnx import lookups
from latewood.export.onnx.graph import GraphRows, GraphTensor, concat_tensors, where
from latewood.export.onnx.seasonal import convert_seasonal_transformer
from latewood.features.base import FeatureTransformer
from latewood.features.holidays import MAX_DISTANCE_DAYS, EventTransformer, HolidayTransformer
from latewood.features.interactions import DifferenceTransformer, ProductTransformer, RatioTransformer
from latewood.features.lags import SEASON_OFFSET_PERIODS, WINDOW_QUERY_INDICES, WINDOW_RECORD_OFFSETS, LagTransformer
from latewood.features.linear import RidgeTransformer
from latewood.features.neighbors import TIE_BREAK_PENALTY, NearestNeighborsTransformer
from latewood.features.random_intercept import RandomIntercept
from latewood.features.screening import TARGET_MEAN_SMOOTHING
from latewood.features.seasonal import SeasonalTransformer
from latewood.features.target_encoding import StaticTargetEncoder, TargetEncoder
from latewood.features.within_group import GroupCenteringTransformer
from latewood.preprocessing.scaling import ClippedStandardScaler

_OPERATOR_BY_UFUNC: dict[np.ufunc, str] = {np.subtract: "Sub", np.divide: "Div", np.multiply: "Mul"}


@singledispatch
def convert_transformer(transformer: FeatureTransformer, rows: GraphRows) -> GraphTensor:
    """Add the nodes that compute `transformer.transform` to the graph.

    Args:
        transformer: A fitted transformer.
        rows: The preprocessed features, timestamps and as-of times, as tensors.

    Returns:
        The transformer's features, of shape (row_count, len(transformer.features)).

    Raises:
        NotImplementedError: If no converter is registered for the type of `transformer`.
    """
    raise NotImplementedError(f"no ONNX converter is registered for {type(transformer).__name__}")


def has_converter(transformer_type: type[FeatureTransformer]) -> bool:
    """Return whether a converter is registered for `transformer_type` or for one of its base classes."""
    return convert_transformer.dispatch(transformer_type) is not convert_transformer.dispatch(object)


convert_transformer.register(SeasonalTransformer, convert_seasonal_transformer)


@convert_transformer.register
def _convert_arithmetic(
    transformer: DifferenceTransformer | RatioTransformer | ProductTransformer, rows: GraphRows
) -> GraphTensor:
    left = rows.take_features(transformer.left_indices)
    right = rows.take_features(transformer.right_indices)
    return left.apply_op(_OPERATOR_BY_UFUNC[transformer.ufunc], right).mask_infinite()


@convert_transformer.register
def _convert_group_centering(transformer: GroupCenteringTransformer, rows: GraphRows) -> GraphTensor:
    """Subtract from each numeric feature its mean over the earlier rows of the group."""
    sums = lookups.gather_sums_as_of(transformer.cumulative_table, transformer.key_hasher, rows)
    group_means = sums.take(1, axis=2) / sums.take(0, axis=2).mask_nonpositive()
    return rows.take_features(transformer.numeric_indices) - group_means


@convert_transformer.register
def _convert_random_intercept(transformer: RandomIntercept, rows: GraphRows) -> GraphTensor:
    """Return the entity's smoothed mean residual and its total weight, or zeros up to the booster's cutoff."""
    sums = lookups.gather_sums_as_of(transformer.cumulative_table, transformer.key_hasher, rows)
    weights = sums.take(0, axis=2)
    intercepts = sums.take(1, axis=2) / (weights + transformer.smoothing)
    return where(rows.as_of > transformer.booster_cutoff_timestamp, concat_tensors([intercepts, weights]), 0.0)


@convert_transformer.register
def _convert_static_target_encoder(encoder: StaticTargetEncoder, rows: GraphRows) -> GraphTensor:
    key_indices = lookups.hash_keys(encoder.key_hasher, rows).find_key_indices(encoder.key_hashes)
    return key_indices.gather_from(encoder.encodings).reshape(0, len(encoder.features))


@convert_transformer.register
def _convert_target_encoder(encoder: TargetEncoder, rows: GraphRows) -> GraphTensor:
    """Return each key's fraction of the rows, its means smoothed toward its parent keys, and any decayed mean."""
    # The channels are the weight, the decayed weight, the sums for the means, and any decayed sum.
    sums = lookups.gather_sums_as_of(encoder.cumulative_table, encoder.key_hasher, rows)
    channel_count = encoder.cumulative_table.cumulative_sums.shape[1]
    weights = sums.take([0], axis=2)
    smoothed_weights = weights + TARGET_MEAN_SMOOTHING
    means_without_prior = sums.take(range(2, channel_count - encoder.has_decayed_mean), axis=2) / smoothed_weights
    key_means: list[GraphTensor] = []
    for key_index, parent_indices in enumerate(encoder.parent_indices):  # Parents precede their children.
        key_mean = means_without_prior.take([key_index])
        if parent_indices:
            prior_weight = weights.make_tensor_like(TARGET_MEAN_SMOOTHING / len(parent_indices))
            parent_sum = reduce(add, (key_means[parent_index] for parent_index in parent_indices))
            key_mean += parent_sum * (prior_weight / smoothed_weights.take([key_index]))
        key_means.append(key_mean)
    means = concat_tensors(key_means)

    period_indices = rows.as_of.search_sorted_linear(encoder.period_end_timestamps).reshape(0, 1, 1)
    features = [weights / period_indices.gather_from(np.maximum(encoder.cumulative_weights, 1.0)), means]
    if encoder.has_decayed_mean:
        decayed_sums, decayed_weights = (
            sums.take([channel], axis=2) * period_indices.gather_from(encoder.decay_factors) for channel in (-1, 1)
        )
        prior_sums = TARGET_MEAN_SMOOTHING * means.take([0], axis=2)
        features.append((decayed_sums + prior_sums) / (decayed_weights + TARGET_MEAN_SMOOTHING))
    return concat_tensors(features, axis=2).reshape(0, len(encoder.features))


@convert_transformer.register
def _convert_lags(transformer: LagTransformer, rows: GraphRows) -> GraphTensor:
    """Return the long-run mean, the other windows' means relative to it, and the days since the last record."""
    table = transformer.cumulative_table
    window_count = len(transformer.features) - 1
    query_timestamps = [rows.as_of]
    if transformer.season_seconds:
        season_count = ((rows.timestamps - rows.as_of) / transformer.season_seconds).apply_op("Ceil").clip_min(1)
        lag_seconds = season_count * transformer.season_seconds
        window_bounds = rows.timestamps - lag_seconds + transformer.period_seconds * np.array(SEASON_OFFSET_PERIODS)
        query_timestamps += [window_bounds.clip_max(rows.as_of), rows.as_of - lag_seconds]
    key_hashes = lookups.hash_keys(transformer.key_hasher, rows)
    starts, ends = lookups.find_record_ranges(table, key_hashes, concat_tensors(query_timestamps))

    def gather_bound_sums(bound: int) -> GraphTensor:
        """Return the cumulative sums at the start (`bound` 0) or the end (1) of each window."""
        offsets = ends.take(WINDOW_QUERY_INDICES[:window_count, bound]) - WINDOW_RECORD_OFFSETS[:window_count, bound]
        return lookups.gather_cumulative_sums(table, starts, offsets)

    window_sums = gather_bound_sums(1) - gather_bound_sums(0)
    means = window_sums.take(1, axis=2) / window_sums.take(0, axis=2).mask_nonpositive()
    long_run_mean = means.take([0])
    last_timestamps = lookups.gather_last_timestamps(table, starts, ends.take([0]))
    days_since_last = (rows.timestamps - last_timestamps) / SECONDS_PER_DAY
    return concat_tensors([long_run_mean, means.take(range(1, window_count)) - long_run_mean, days_since_last])


@convert_transformer.register
def _convert_holidays(transformer: HolidayTransformer, rows: GraphRows) -> GraphTensor:
    """Return the days since the previous holiday and until the next one, then the ids of both."""
    calendar = transformer.calendar
    padded_timestamps = np.concatenate([[-np.inf], calendar.start_timestamps, [np.inf]])
    padded_ids = np.concatenate([[np.nan], calendar.holiday_ids, [np.nan]])
    adjacent_indices = rows.timestamps.search_sorted_right(calendar.start_timestamps) + np.array([0, 1])
    signed_days = (rows.timestamps - adjacent_indices.gather_from(padded_timestamps)) // SECONDS_PER_DAY
    days = abs(signed_days).clip_max(MAX_DISTANCE_DAYS)
    return concat_tensors([days, where(days < MAX_DISTANCE_DAYS, adjacent_indices.gather_from(padded_ids), np.nan)])


@convert_transformer.register
def _convert_events(transformer: EventTransformer, rows: GraphRows) -> GraphTensor:
    """Return, for each column, the days since its last event, and since and until its events of a year earlier."""
    table = transformer.cumulative_table
    timestamps = rows.timestamps.reshape(0, 1, 1)  # The axes are rows, event columns and query times.
    as_of = rows.as_of.reshape(0, 1, 1)
    year_seconds = SECONDS_PER_MEAN_YEAR // SECONDS_PER_WEEK * SECONDS_PER_WEEK  # 52 weeks preserve the weekday.
    year_ago = timestamps - ((timestamps - as_of) / year_seconds).apply_op("Ceil").clip_min(1) * year_seconds
    column_keys = as_of.graph.add_constant(np.arange(1, len(transformer.column_indices) + 1)[:, None], np.uint64)
    query_timestamps = concat_tensors([as_of, (year_ago + 1).clip_max(as_of)], axis=2)
    starts, ends = lookups.find_record_ranges(table, column_keys, query_timestamps)
    year_ago_ends = ends.take([1], axis=2)
    has_next_event = (year_ago_ends < ends.take([0], axis=2)) & (year_ago_ends > starts)
    next_timestamps = where(has_next_event, year_ago_ends, -1).gather_from(np.append(table.timestamps, np.nan))
    seconds_since = concat_tensors([timestamps, year_ago], axis=2) - lookups.gather_last_timestamps(table, starts, ends)
    days = concat_tensors([seconds_since, next_timestamps - year_ago], axis=2) / SECONDS_PER_DAY
    return days.clip_max(MAX_DISTANCE_DAYS).reshape(0, -1)


@convert_transformer.register
def _convert_ridge(transformer: RidgeTransformer, rows: GraphRows) -> GraphTensor:
    """Return the prediction of the ridge model of the last checkpoint before the row's as-of time."""
    _, term_count, channel_count = transformer.coefficients.shape
    numeric_count = len(transformer.numeric_indices)
    cold_start_coefficients = np.zeros((term_count, channel_count))
    if transformer.is_cold_start_skipped:
        cold_start_coefficients = transformer.coefficients[0]
    coefficients = rows.as_of.graph.add_constant(np.vstack([cold_start_coefficients, *transformer.coefficients]))
    offsets = rows.as_of.search_sorted_linear(transformer.checkpoint_timestamps) * term_count
    terms = []
    if numeric_count:
        slopes = (offsets + np.arange(numeric_count)).gather_from(coefficients)
        magnitude_slopes = (offsets + np.arange(numeric_count, 2 * numeric_count)).gather_from(coefficients)
        scaled = _standardize(transformer.scaler, rows).reshape(0, numeric_count, 1)
        terms.append(scaled * slopes + abs(scaled) * magnitude_slopes)
    if transformer.categorical_indices:
        codes = rows.take_features(transformer.categorical_indices).fill_nan(0).cast(np.int64)
        terms.append((offsets + codes + transformer.category_offsets).gather_from(coefficients))
    intercepts = (offsets + (term_count - 1)).gather_from(coefficients)
    return concat_tensors([*terms, intercepts]).cumsum().take(-1)


@convert_transformer.register
def _convert_nearest_neighbors(transformer: NearestNeighborsTransformer, rows: GraphRows) -> GraphTensor:
    """Return, for each column group, the means over each count of neighbors and the distance at the middle count."""
    neighbor_counts = transformer.neighbor_counts
    max_count = neighbor_counts[-1]
    if transformer.group_sums.shape[1] < max_count:
        return rows.as_of * np.full(len(transformer.features), np.nan)
    checkpoint_indices = rows.as_of.search_sorted_linear(transformer.checkpoint_timestamps)
    starts = checkpoint_indices.gather_from(np.append(0, transformer.search_start_offsets))
    ends = checkpoint_indices.gather_from(np.append(0, transformer.end_offsets))
    has_enough_points = ends - starts >= max_count
    features = []
    for scaler, points, sums in zip(transformer.scalers, transformer.points, transformer.group_sums, strict=True):
        queries = _standardize(scaler, rows)
        # TopK needs `max_count` candidates even for a row whose result is masked below.
        neighbor_indices = _find_nearest_points(
            points, queries, where(has_enough_points, starts, 0), ends.clip_min(max_count), max_count
        )
        neighbor_sums = neighbor_indices.gather_from(sums).cumsum().take(neighbor_counts - 1)
        means = neighbor_sums.take(range(1, sums.shape[1]), axis=2) / neighbor_sums.take([0], axis=2)
        differences = neighbor_indices.take(neighbor_counts[1] - 1).gather_from(points) - queries
        distances = (differences * differences).cumsum().take([-1]).apply_op("Sqrt")
        features += [means.reshape(0, -1), distances]
    return where(has_enough_points, concat_tensors(features), np.nan)


def _find_nearest_points(
    points: np.ndarray, queries: GraphTensor, starts: GraphTensor, ends: GraphTensor, neighbor_count: int
) -> GraphTensor:
    """Return the indices of each query's nearest points within `points[start:end]`, nearest first, by brute force.

    Points are ranked by `|p|² - 2 p·q`, which is the squared distance minus a term that is the same for all of them.
    """
    graph = queries.graph
    squared_norms = (points * points).sum(axis=1) - TIE_BREAK_PENALTY * np.arange(len(points))
    distance_coefficients = graph.add_constant(np.vstack([-2 * points.T, squared_norms]))

    def search_row(query: GraphTensor, start: GraphTensor, end: GraphTensor) -> GraphTensor:
        distances = query.reshape(1, -1).apply_op("MatMul", distance_coefficients).reshape(-1)
        inputs = [distances.apply_op("Slice", start, end), end.make_tensor_like([neighbor_count])]
        _, indices = graph.add_node("TopK", inputs, [np.float64, np.int64], largest=0)
        return start + indices

    ones = queries.take([0]) * 0 + 1
    return graph.map_rows(search_row, concat_tensors([queries, ones]), starts, ends)


def _standardize(scaler: ClippedStandardScaler, rows: GraphRows) -> GraphTensor:
    """Return `scaler.transform`, transposed to shape (row_count, feature_count)."""
    scaled = (rows.take_features(scaler.feature_indices.tolist()) - scaler.feature_means) / scaler.feature_stds
    return scaled.fill_nan(0).clip(-scaler.clip_sigma, scaler.clip_sigma)
