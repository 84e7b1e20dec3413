"""Lag features: rolling means of an entity's earlier targets, and its values one season ago.

An entity is whatever the rows follow over time, such as a store. It has one record for each of its label timestamps.
The first feature is its long-run mean, and the other means are given as differences from that one.
"""

from typing import Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.core.durations import SECONDS_PER_52_WEEKS, SECONDS_PER_DAY, SECONDS_PER_WEEK
from latewood.core.jit import jit_inline, jit_kernel
from latewood.features.aggregate import AggregateTransformer
from latewood.features.base import BaseMarginMethod
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows

ROLLING_MEAN_PARTS = ("long-run level", "level of last 12", "level of last 4", "last value")
_SEASONAL_PARTS = ("a season ago", "around a season ago", "level a season ago")
SEASON_OFFSET_PERIODS = (-0.5, -1.5, 0.5, 1.5)
# A row has six query times: 0 is its as-of time, 1 to 4 are its time a season ago plus `SEASON_OFFSET_PERIODS`, and 5
# is its as-of time a season ago. Each mean has a row in these arrays, for the start and the end of its window: a bound
# is the position of a query time among the entity's records, minus an offset in records.
WINDOW_QUERY_INDICES = np.array([[0, 0], [0, 0], [0, 0], [0, 0], [1, 3], [2, 4], [5, 5]])
WINDOW_RECORD_OFFSETS = np.array([[52, 0], [12, 0], [4, 0], [1, 0], [0, 0], [0, 0], [12, 0]])
_VALUE_COUNT = 2  # Sums per record: the weight and the weighted target.


def infer_season_seconds(span_seconds: float, period_seconds: float, has_calendar: bool) -> float:
    """Return the season length in seconds: 52 weeks if the rows span well over that, and otherwise one week.

    Args:
        span_seconds: The time range of the training rows.
        period_seconds: The typical time between consecutive records of an entity.
        has_calendar: Whether the times are dates.

    Returns:
        0, for no season, if the times are not dates or a season has no more than three periods.
    """
    season_seconds = SECONDS_PER_52_WEEKS if span_seconds > 1.2 * SECONDS_PER_52_WEEKS else SECONDS_PER_WEEK
    return season_seconds if has_calendar and period_seconds < season_seconds / 3 else 0.0


class LagTransformer(AggregateTransformer, frozen=True, tag="history"):
    """Rolling means, seasonal lags if there is a season, and the days since the entity's last record.

    Attributes:
        cumulative_table: For each entity, the sums of the row weight and of the weighted target.
        key_hasher: Hashes the entity's columns.
        season_seconds: The season length, or 0 for none.
        period_seconds: The median time between consecutive records of an entity.
    """

    key_hasher: KeyHasher = msgspec.field(name="keys")
    season_seconds: float = msgspec.field(name="season")
    period_seconds: float = msgspec.field(name="step")

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        [entity_columns] = column_groups
        preprocessor = labeled_rows.preprocessor
        column_indices = tuple(preprocessor.key_index_by_name[name] for name in entity_columns)
        key_hasher = KeyHasher((column_indices,), (tuple(range(len(entity_columns))),))
        empty_table = CumulativeTable.create_empty(_VALUE_COUNT)
        unfitted = cls((), empty_table, key_hasher, season_seconds=0.0, period_seconds=0.0)
        table = unfitted.fit_state(labeled_rows).cumulative_table
        gaps_within_entities = np.delete(np.diff(table.timestamps), table.end_offsets[:-1] - 1)
        period_seconds = float(np.median(gaps_within_entities)) if len(gaps_within_entities) else SECONDS_PER_DAY
        span_seconds = np.ptp(labeled_rows.period_end_timestamps)
        season_seconds = infer_season_seconds(span_seconds, period_seconds, preprocessor.has_calendar)
        parts = [*ROLLING_MEAN_PARTS, *(_SEASONAL_PARTS if season_seconds else ()), "days since seen"]
        features = tuple(FeatureInfo(entity_columns, part, "history") for part in parts)
        return cls(features, table, key_hasher, season_seconds, period_seconds)

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        key_hashes = self.key_hasher.hash_single_key(0, labeled_rows.preprocessed.feature_matrix)
        row_indices = self.select_lag_rows(labeled_rows, key_hashes)
        weights = labeled_rows.sample_weight
        value_matrix = np.column_stack([weights, weights * labeled_rows.target_matrix[:, 0]])
        timestamps = labeled_rows.label_timestamps[row_indices]
        [column_indices] = self.key_hasher.column_index_groups
        return [KeyedRecords(column_indices, key_hashes[row_indices], timestamps, value_matrix[row_indices])]

    @property
    def lookback(self) -> tuple[float, int]:
        return 2 * (self.season_seconds + self.period_seconds), int(WINDOW_RECORD_OFFSETS.max()) + 1

    def select_base_margin(self, plan: Plan) -> BaseMarginMethod | None:
        return "lags" if plan.history == "baseline" else None

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        table = self.cumulative_table
        feature_count = 1 + len(ROLLING_MEAN_PARTS) + (len(_SEASONAL_PARTS) if self.season_seconds else 0)
        value_count = table.cumulative_sums.shape[1]
        if len(self.features) != feature_count or value_count != _VALUE_COUNT:  # The kernels check no bounds.
            raise ValueError(
                f"a lag transformer must have {feature_count} features and {_VALUE_COUNT} sums per record, "
                f"got {len(self.features)} and {value_count}"
            )
        query_count = 2 + len(SEASON_OFFSET_PERIODS) if self.season_seconds else 1
        query_times = np.empty((len(as_of), query_count))
        timestamps = rows.timestamps.copy()
        _fill_query_times(timestamps, as_of.copy(), self.season_seconds, self.period_seconds, query_times)
        key_hashes = self.key_hasher.hash_keys(rows.feature_matrix).repeat(query_count, axis=0)
        start_offsets, end_offsets = table.find_record_ranges(key_hashes, query_times.ravel())
        output = np.empty((len(as_of), feature_count))
        _fill_lag_features(
            table.cumulative_sums,
            table.timestamps,
            start_offsets.reshape(query_times.shape),
            end_offsets.reshape(query_times.shape),
            timestamps,
            output,
        )
        return output


@jit_kernel
def _fill_query_times(
    timestamps: np.ndarray, as_of: np.ndarray, season_seconds: float, period_seconds: float, query_times: np.ndarray
) -> None:
    """Fill each row's query times. A row goes back as many seasons as it takes to reach its as-of time."""
    for row in range(len(timestamps)):
        query_times[row, 0] = as_of[row]
        if season_seconds:
            lag_seconds = max(np.ceil((timestamps[row] - as_of[row]) / season_seconds), 1.0) * season_seconds
            for index in range(len(SEASON_OFFSET_PERIODS)):
                query_time = timestamps[row] - lag_seconds + period_seconds * SEASON_OFFSET_PERIODS[index]
                query_times[row, 1 + index] = min(query_time, as_of[row])
            query_times[row, -1] = as_of[row] - lag_seconds


@jit_kernel
def _fill_lag_features(
    cumulative_sums: np.ndarray,
    record_timestamps: np.ndarray,
    start_offsets: np.ndarray,
    end_offsets: np.ndarray,
    timestamps: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill `output` from the record ranges of the query times, which have shape (row_count, query_count)."""
    for row in range(len(timestamps)):
        start = start_offsets[row, 0]
        end = end_offsets[row, 0]
        for window in range(output.shape[1] - 1):
            lower_record = _get_bound_record(start, end_offsets, row, window, 0)
            upper_record = _get_bound_record(start, end_offsets, row, window, 1)
            weight = cumulative_sums[upper_record, 0] - cumulative_sums[lower_record, 0]
            total = cumulative_sums[upper_record, 1] - cumulative_sums[lower_record, 1]
            mean = total / weight if weight > 0 else np.nan
            output[row, window] = mean - output[row, 0] if window else mean
        output[row, -1] = (timestamps[row] - record_timestamps[end - 1]) / SECONDS_PER_DAY if end > start else np.nan


@jit_inline
def _get_bound_record(start: int, end_offsets: np.ndarray, row: int, window: int, side: int) -> int:
    """Return the last record before a window's start (`side` 0) or end (1), or -1 for the table's row of zeros."""
    bound = end_offsets[row, WINDOW_QUERY_INDICES[window, side]] - WINDOW_RECORD_OFFSETS[window, side]
    return bound - 1 if bound > start else -1
