"""`RowEncoder`: turns new rows into model inputs, by parsing them like the training file and applying the pipeline.

There are two paths with identical results: one for data frames, and a low-latency one for a few records. A row gets an
as-of time, from which on its features must not use labels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.data.dataset import compute_local_times
from latewood.data.normalize import normalize_label
from latewood.data.read_counts import ReadCounts
from latewood.data.schema import Schema
from latewood.features.pipeline import FeaturePipeline, ModelInputs
from latewood.preprocessing.column_encoder import ColumnEncoder
from latewood.preprocessing.preprocessor import PreprocessedRows
from latewood.relational.row_reader import RawBatch, RowReader
from latewood.relational.table import RelatedTables, RowTimes

_MAX_BATCH_ELEMENT_COUNT = 4_000_000  # Rows times features.
EPSILON_SECONDS = 1e-3  # Added to a timestamp to get an as-of time that includes the labels at that timestamp.


@dataclass(frozen=True)
class RowEncoder:
    """Converts raw rows to the feature matrix of a fitted pipeline.

    Attributes:
        schema: The formats of the training file's columns, and its time columns.
        pipeline: The fitted preprocessor and transformers.
        target_name: The target column.
        required_columns: The columns that the model uses.
        last_timestamp: The time of the last training row, in epoch seconds.
        gap_days: The delay before a label becomes available.
        related_tables: The tables that are joined to the rows.
    """

    schema: Schema
    pipeline: FeaturePipeline
    target_name: str
    required_columns: tuple[str, ...]
    last_timestamp: float
    gap_days: float = 0.0
    related_tables: RelatedTables = field(default_factory=RelatedTables)

    @cached_property
    def logical_types(self) -> dict[str, str]:
        """The type of each column that rows must have: "number", "date" or "category"."""
        join_columns = self.related_tables.required_main_columns
        types: dict[str, str] = dict.fromkeys(join_columns, "category")
        types |= {encoder.name: encoder.logical_type for encoder in self.pipeline.preprocessor.column_encoders}
        if self.schema.time_spec:
            for name, logical_type in self.schema.time_spec.get_logical_types().items():
                types[name] = "category" if logical_type == "text" else logical_type
        input_columns = {*self.required_columns, *join_columns} - self.related_tables.aggregate_names
        return {name: types[name] for name in self.schema.formats if name in input_columns}

    @cached_property
    def reader(self) -> RowReader:
        """Reads the required columns from a source, in batches."""
        batch_row_count = max(1, _MAX_BATCH_ELEMENT_COUNT // len(self.pipeline.features))
        return RowReader(self.schema, self.target_name, self.logical_types, batch_row_count, self.related_tables)

    @cached_property
    def last_utc_offset(self) -> float:
        """The time zone's offset in seconds at `last_timestamp`, which applies to rows that have no time."""
        time_spec = self.schema.time_spec
        return time_spec.zone.get_utc_offset(self.last_timestamp) if time_spec and time_spec.zone else 0.0

    def parse_batch(self, batch: RawBatch, counts: ReadCounts | None = None, thread_count: int = 1) -> pl.DataFrame:
        """Parse raw rows in the formats of the training file.

        Args:
            batch: Rows from `reader`.
            counts: If given, it is updated with the unparseable values and unseen categories.
            thread_count: The number of threads for parsing.
        """
        frame = batch.parse_columns(thread_count)
        if counts is not None:
            self.count_unparsed_and_unseen(frame, counts)
        return frame

    def count_unparsed_and_unseen(self, frame: pl.DataFrame, counts: ReadCounts) -> None:
        """Add the unparseable values and unseen categories in the required columns of `frame` to `counts`."""
        for encoder in self.pipeline.preprocessor.column_encoders:
            if encoder.name in self.logical_types:
                is_categorical = encoder.logical_type == "category"
                counter = counts.unseen_category_counts if is_categorical else counts.invalid_value_counts
                counter[encoder.name] += encoder.count_unparsed_or_unseen(frame[encoder.name])

    @cached_property
    def _categorical_encoders(self) -> list[tuple[int, ColumnEncoder]]:
        """The encoders of required columns that have category codes, each after the feature index of its code."""
        preprocessor = self.pipeline.preprocessor
        return [
            (feature_index, encoder)
            for feature_index, encoder in zip(preprocessor.feature_offsets, preprocessor.column_encoders, strict=False)
            if encoder.labels and encoder.name in self.logical_types
        ]

    def _count_unseen_categories(self, record: Mapping[str, Any], features: list[float], counts: ReadCounts) -> None:
        for feature_index, encoder in self._categorical_encoders:
            if math.isnan(features[feature_index]):
                value = record[encoder.name]
                if value is not None and encoder.is_unseen_label(normalize_label(value)):
                    counts.unseen_category_counts[encoder.name] += 1

    def preprocess_frame(self, frame: pl.DataFrame, thread_count: int = 1) -> tuple[PreprocessedRows, np.ndarray]:
        """Preprocess a parsed `frame` on `thread_count` threads. Also return its as-of times, in epoch seconds."""
        time_spec = self.schema.time_spec
        raw_timestamps = time_spec.compute_timestamps(frame) if time_spec else np.full(frame.height, np.nan)
        timestamps, as_of = self._resolve_timestamps(raw_timestamps)
        local_times = compute_local_times(self.schema, frame, timestamps)
        local_times = np.where(np.isnan(raw_timestamps), timestamps + self.last_utc_offset, local_times)
        return self.pipeline.preprocessor.transform(frame, timestamps, local_times, thread_count), as_of

    def encode_frame(self, frame: pl.DataFrame, thread_count: int = 1) -> ModelInputs:
        """Return the model inputs of a parsed `frame`, computed on `thread_count` threads."""
        return self.pipeline.transform(*self.preprocess_frame(frame, thread_count), thread_count)

    def try_encode_records(self, records: Sequence[Mapping[str, Any]], counts: ReadCounts) -> ModelInputs | None:
        """Encode a few raw records without building a frame, and update `counts`.

        Returns:
            None if the records need the frame path, such as when a name or format differs from the training file's.
        """
        if len(records) > 1 and any(join.is_context for join in self.related_tables.joins):
            return None  # The records are each other's related rows.
        parse_results = map(self.reader.try_parse_record, records)
        parsed_records = [record for record in parse_results if record is not None]
        if len(parsed_records) < len(records):
            return None
        timestamps_and_offsets = [self.reader.compute_timestamp_and_offset(record) for record in parsed_records]
        raw_timestamps, utc_offsets = np.array(timestamps_and_offsets).T
        local_times = raw_timestamps + utc_offsets
        if self.related_tables:
            row_times = RowTimes(raw_timestamps, local_times)
            self.related_tables.add_to_records(parsed_records, row_times)
            counts.stale_row_counts += self.related_tables.count_stale_rows(row_times)
        timestamps, as_of = self._resolve_timestamps(raw_timestamps)
        feature_rows = []
        for record, timestamp, local_time in zip(
            parsed_records, timestamps.tolist(), local_times.tolist(), strict=True
        ):
            if math.isnan(local_time):
                local_time = timestamp + self.last_utc_offset
            features = self.pipeline.preprocessor.transform_record(record, timestamp, local_time)
            self._count_unseen_categories(record, features, counts)
            feature_rows.append(features)
        return self.pipeline.transform(PreprocessedRows(np.array(feature_rows), timestamps, parsed_records), as_of)

    def _resolve_timestamps(self, raw_timestamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the timestamps with NaN replaced by the end of the training period, and the as-of times.

        A row within the training period reads only its own past. Any other reads all training labels.
        """
        default_timestamp = self.last_timestamp if self.schema.time_spec else self.last_timestamp + SECONDS_PER_DAY
        as_of = np.where(
            raw_timestamps <= self.last_timestamp,
            raw_timestamps - self.gap_days * SECONDS_PER_DAY,
            self.last_timestamp + EPSILON_SECONDS,
        )
        return np.where(np.isnan(raw_timestamps), default_timestamp, raw_timestamps), as_of
