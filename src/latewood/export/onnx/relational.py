"""Features from related tables in an ONNX graph, as precomputed lookup tables.

For one join key, an as-of aggregate is a step function of time: it changes only when a related row enters or leaves
its window. A *segment* is a key and a range of seconds over which it is constant. The model's own aggregation code
computes the value of every segment at export time, and the graph finds each row's segment by binary search.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.core.errors import LatewoodError
from latewood.export.onnx.graph import GraphTensor
from latewood.export.onnx.timestamps import compute_utc_offsets
from latewood.preprocessing.calendar import CALENDAR_PARTS, compute_calendar_parts
from latewood.preprocessing.column_encoder import ColumnEncoder
from latewood.relational.table import RelatedTable, RelatedTables, RowTimes

_EMPTY_TABLE_TIMESTAMP = -1e15  # Stands for the last timestamp of a table that has no rows.
_ROUNDING_TOLERANCE_SECONDS = 1e-4  # For a timestamp that is recovered from a number of days.
_DAYS_FROM_YEAR_1_TO_EPOCH = 719_162


class _Segments(NamedTuple):
    row_segment_indices: GraphTensor  # The segment of each input row.
    key_codes: np.ndarray  # The key of each segment. -1 stands for all unseen keys.
    start_timestamps: np.ndarray  # The first second of each segment.


class RelatedFeatureBuilder:
    """Adds the features of related tables to a graph. Aggregates of one table share its key and time lookups.

    Args:
        related_tables: The model's related tables.
        get_join_key: Returns the normalized string tensor of a key column of the main table, by name.
        timestamps: Each row's time in epoch seconds, or NaN.
        local_timestamps: The same, plus the UTC offset.

    Raises:
        LatewoodError: If the model has self-join features, which depend on the other rows of a batch.
    """

    def __init__(
        self,
        related_tables: RelatedTables,
        get_join_key: Callable[[str], GraphTensor],
        timestamps: GraphTensor,
        local_timestamps: GraphTensor,
    ) -> None:
        if any(join.is_context and join.aggregates for join in related_tables.joins):
            raise LatewoodError(
                "ONNX export does not support features that rows take from each other.",
                f"Train again without {format_argument('context', True)}.",
            )
        self._source_by_column = {
            aggregate.name: (table, aggregate)
            for table in related_tables.directly_joined_tables
            for aggregate in table.join.aggregates
        }
        self._get_join_key = get_join_key
        self._timestamps = timestamps
        self._local_timestamps = local_timestamps
        self._get_key_codes = cache(self._encode_keys)
        self._get_query_timestamps = cache(self._align_timestamps)
        self._get_segments = cache(self._find_segments)

    def build_feature(self, encoder: ColumnEncoder, part_index: int) -> GraphTensor:
        """Return feature `part_index` of the aggregate column that `encoder` encodes, of shape (row_count, 1)."""
        table, aggregate = self._source_by_column[encoder.name]
        if table.join.time:
            date_column = table.mask_date_by_column.get(aggregate.column or "")
            segments = self._get_segments(table, date_column, aggregate.days, aggregate.against_days)
        else:  # One segment for each key. The last is that of unseen keys, which index -1 selects.
            key_codes = np.append(np.arange(len(table.distinct_keys)), -1)
            segments = _Segments(self._get_key_codes(table), key_codes, np.zeros(len(key_codes)))
        # The graph aligns each row's time, so the segments' times must not be aligned again.
        unaligned_table = msgspec.structs.replace(
            table, join=replace(table.join, grain="instant", uses_side_zone=False)
        )
        segment_times = RowTimes(segments.start_timestamps, segments.start_timestamps)
        columns = unaligned_table.compute_aggregates([aggregate], segments.key_codes, segment_times)
        segment_values = columns[encoder.name]
        if aggregate.statistic not in ("since", "until"):
            features = encoder.encode_column(segment_values.to_series(encoder.name))
            return segments.row_segment_indices.gather_from(features[:, part_index])

        # Days since or until a related row vary within a segment, so store the timestamp of that row instead.
        sign = 1 if aggregate.statistic == "since" else -1
        estimates = segments.start_timestamps - sign * segment_values.values * SECONDS_PER_DAY
        distinct_timestamps = np.unique(table.timestamps)
        nearest_indices = distinct_timestamps.searchsorted(estimates - _ROUNDING_TOLERANCE_SECONDS)
        nearest_timestamps = distinct_timestamps[np.minimum(nearest_indices, len(distinct_timestamps) - 1)]
        event_timestamps = np.where(np.isnan(estimates), np.nan, nearest_timestamps)
        seconds = self._get_query_timestamps(table) - segments.row_segment_indices.gather_from(event_timestamps)
        return (seconds / (sign * SECONDS_PER_DAY)).mask_sentinels(encoder.sentinels)

    def _encode_keys(self, table: RelatedTable) -> GraphTensor:
        """Return the index of each row's key in `table.distinct_keys`, or -1 for an unseen key."""
        if not table.join.main_key:
            zeros = self._timestamps.is_nan().cast(np.int64) * 0
            return zeros + table.encode_key([])
        composite_key, *other_parts = map(self._get_join_key, table.join.main_key)
        for key_part in other_parts:
            composite_key = composite_key.concat_strings("\t").concat_strings(key_part)
        return composite_key.find_key_indices(table.distinct_keys or ["\n"])  # LabelEncoder needs at least one key.

    def _align_timestamps(self, table: RelatedTable) -> GraphTensor:
        """Truncate each row's time to the resolution of the join. A row with no time follows all related rows."""
        join = table.join
        local_timestamps = self._local_timestamps
        if join.uses_side_zone:
            local_timestamps = self._timestamps + compute_utc_offsets(table.time_zone, self._timestamps, None)
        timestamps = local_timestamps if join.local else self._timestamps
        if join.grain == "hour":
            timestamps = timestamps - local_timestamps % SECONDS_PER_HOUR
        elif join.grain != "instant":
            timestamps = _truncate_to_epoch_days(local_timestamps, join.grain) * SECONDS_PER_DAY
        return timestamps.fill_nan(table.timestamps.max(initial=_EMPTY_TABLE_TIMESTAMP) + 1)

    def _find_segments(self, table: RelatedTable, date_column: str | None, *window_days: float | None) -> _Segments:
        """Split each key's time axis into segments, and find the segment of each row."""
        key_codes, start_timestamps = _list_segment_starts(table, date_column, window_days)
        key_offsets = key_codes.searchsorted(np.arange(-1, len(table.distinct_keys) + 1))
        key_indices = self._get_key_codes(table) + 1
        # Segments start on whole seconds, so the half second makes a segment include its own start.
        query_timestamps = self._get_query_timestamps(table).apply_op("Floor") + 0.5
        next_segment_indices = query_timestamps.search_sorted_left(
            start_timestamps,
            key_indices.gather_from(key_offsets[:-1] + 1),  # A key's first segment also covers all earlier times.
            key_indices.gather_from(key_offsets[1:]),
            int(np.diff(key_offsets).max()),
        )
        return _Segments(next_segment_indices - 1, key_codes, start_timestamps)


def _truncate_to_epoch_days(timestamps: GraphTensor, resolution: str) -> GraphTensor:
    """Return the first day of each timestamp's day, month or year, in days since the epoch."""
    days = timestamps // SECONDS_PER_DAY
    calendar = dict(zip(CALENDAR_PARTS, compute_calendar_parts(timestamps), strict=True))
    if resolution == "month":
        days = days - (calendar["day"] - 1)
    elif resolution == "year":
        past_years = calendar["year"] - 1
        days = 365 * past_years + past_years // 4 - past_years // 100 + past_years // 400 - _DAYS_FROM_YEAR_1_TO_EPOCH
    return days


def _list_segment_starts(
    table: RelatedTable, date_column: str | None, window_days: tuple[float | None, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the key code and the first second of every segment, sorted by key and then by time.

    Args:
        table: A related table that has timestamps.
        date_column: The column of dates on which the aggregated values become available, if there is one.
        window_days: The length of each window of the aggregate, or None for no limit.
    """
    event_tables = [table, table.unmask_event_tables[date_column]] if date_column else [table]
    event_timestamps = np.concatenate([events.timestamps for events in event_tables])
    event_key_codes = np.concatenate([events.key_codes for events in event_tables])
    # A row enters at its time or just after it, depending on the join, and leaves one window length later.
    change_timestamps = [np.ceil(event_timestamps)]
    for days in {0, *window_days}:
        change_timestamps.append(np.floor(event_timestamps) + round((days or 0) * SECONDS_PER_DAY) + 1)
    # Every key, and the unseen key -1, also has a segment from before all rows.
    all_key_codes = np.arange(-1, len(table.distinct_keys))
    initial_timestamp = np.floor(table.timestamps.min(initial=0) - 10 * SECONDS_PER_DAY)
    key_codes = np.concatenate([all_key_codes, *[event_key_codes] * len(change_timestamps)])
    start_timestamps = np.concatenate([np.full(len(all_key_codes), initial_timestamp), *change_timestamps])
    order = np.lexsort((start_timestamps, key_codes))
    key_codes = key_codes[order]
    start_timestamps = start_timestamps[order]
    is_distinct = np.append(True, (np.diff(key_codes) != 0) | (np.diff(start_timestamps) != 0))
    return key_codes[is_distinct], start_timestamps[is_distinct]
