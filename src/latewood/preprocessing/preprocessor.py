"""`Preprocessor`: the conversion of a table's input columns to a float feature matrix, without use of the target.

The matrix has the features of each `ColumnEncoder` in turn, and then the time features: the calendar parts of the row's
time, and for each date or year column, its cyclic parts and its distance from the row's time.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.executor import map_parallel
from latewood.data.dataset import Dataset
from latewood.preprocessing.calendar import (
    CALENDAR_PARTS,
    MIN_SPAN_DAYS_BY_PART,
    MONOTONIC_PARTS,
    compute_calendar_parts,
)
from latewood.preprocessing.column_encoder import ColumnEncoder
from latewood.preprocessing.column_fitting import HIGH_CARDINALITY_THRESHOLD, fit_column_encoder

ROW_ORDER_SOURCE = "(row order)"  # The source column of time features, for a table that has no time column.
_DATE_COLUMN_PARTS = ("month", "weekday", "time of day")
_MAX_SERIAL_ROW_COUNT = 20_000  # Up to this many rows are processed in one thread.
_MAX_PLATEAU_ROW_COUNT = 300  # The latest training rows that share the maximum elapsed time.
_CHECKSUM_ROW_COUNT = 300  # The maximum number of rows that are sampled to order the columns.

# "code" is an ordinal category code, and "flag" an indicator. "key" is the hash of a category, by which transformers
# group rows; no learner splits on it. "elapsed" never decreases with time, and "cycle" is a periodic calendar part.
# Transformers add "history" (lag) and "derived" features.
FeatureRole = Literal["number", "code", "flag", "key", "elapsed", "cycle", "derived", "history"]


class FeatureInfo(msgspec.Struct, frozen=True):
    """The description of one column of a feature matrix.

    Attributes:
        source_columns: The input columns that it is computed from.
        part: What it measures of them, such as "value" or "month".
        role: Its type, which determines how transformers and learners may use it.
    """

    source_columns: tuple[str, ...] = msgspec.field(name="sources")
    part: str
    role: FeatureRole = "derived"

    @property
    def name(self) -> str:
        """The feature's name, such as "price" or "sold: month"."""
        return " + ".join(self.source_columns) + ("" if self.part == "value" else f": {self.part}")


class PreprocessedRows(NamedTuple):
    """Rows after preprocessing, which are the input of feature transformers.

    Attributes:
        feature_matrix: Floats of shape (row_count, feature_count).
        timestamps: Each row's time, in seconds.
        source_rows: The same rows before preprocessing, as a frame or as records.
    """

    feature_matrix: np.ndarray
    timestamps: np.ndarray
    source_rows: pl.DataFrame | Sequence[Mapping[str, Any]]

    def get_source_values(self, name: str) -> list[Any]:
        """Return the values of column `name` before preprocessing, or None for each row if it is absent."""
        if not isinstance(self.source_rows, pl.DataFrame):
            return [record.get(name) for record in self.source_rows]
        return self.source_rows[name].to_list() if name in self.source_rows.columns else [None] * len(self.timestamps)


class Preprocessor(msgspec.Struct, frozen=True, dict=True):
    """The fitted encoders of a table's input columns and of its time.

    Attributes:
        column_encoders: One encoder for each input column that is used.
        time_columns: The source columns of the row's time.
        time_parts: The calendar parts of the row's time that are features.
        has_calendar: Whether the times are dates, and not plain numbers or row order.
        date_parts_by_column: For each date column, its calendar parts that are features.
        first_seen_timestamps: For each high-cardinality column, the time of each category's first row, by code.
        max_elapsed_seconds: The time at which the "elapsed" feature is clipped.
        weight_unit: The sample weight that counts as one row. None in a model of format 2.
    """

    column_encoders: tuple[ColumnEncoder, ...] = msgspec.field(name="columns")
    time_columns: tuple[str, ...] = msgspec.field(name="time_sources")
    time_parts: tuple[str, ...]
    has_calendar: bool
    date_parts_by_column: dict[str, tuple[str, ...]] = msgspec.field(name="date_parts")
    first_seen_timestamps: dict[str, np.ndarray] = msgspec.field(default_factory=dict, name="first_seen")
    max_elapsed_seconds: float | None = msgspec.field(default=None, name="last_elapsed")
    weight_unit: float | None = None

    @cached_property
    def features(self) -> list[FeatureInfo]:
        """The description of each column of the feature matrix."""
        features = [
            FeatureInfo((encoder.name,), part, _get_feature_role(encoder, part))
            for encoder in self.column_encoders
            for part in encoder.feature_parts
        ]
        for part in self.time_parts:
            features.append(FeatureInfo(self.time_columns, part, "elapsed" if part in MONOTONIC_PARTS else "cycle"))
        for encoder, _ in self._date_and_year_encoders:
            for part in self.date_parts_by_column.get(encoder.name, ()):
                features.append(FeatureInfo((encoder.name,), part, "cycle"))
            if self.has_calendar:
                distance_part = "days before" if encoder.logical_type == "date" else "age"
                features.append(FeatureInfo((encoder.name,), distance_part, "number"))
        return features

    @cached_property
    def feature_offsets(self) -> list[int]:
        """The index of each encoder's first feature, followed by that of the first time feature."""
        return np.cumsum([0, *(len(encoder.feature_parts) for encoder in self.column_encoders)]).tolist()

    @cached_property
    def feature_index_by_name(self) -> dict[str, int]:
        """Each feature's index in the matrix."""
        return {feature.name: index for index, feature in enumerate(self.features)}

    @cached_property
    def key_index_by_name(self) -> dict[str, int]:
        """`feature_index_by_name`, except that a categorical column's name maps to its "key" feature."""
        key_indices = {
            feature.source_columns[0]: index for index, feature in enumerate(self.features) if feature.role == "key"
        }
        return self.feature_index_by_name | key_indices

    def get_column_encoder(self, name: str) -> ColumnEncoder | None:
        """Return the encoder of column `name`, or None if that column is not used."""
        return next((encoder for encoder in self.column_encoders if encoder.name == name), None)

    def get_source_columns(self, feature_names: Sequence[str]) -> tuple[str, ...]:
        """Return the distinct input columns that the features `feature_names` are computed from."""
        features = (self.features[self.feature_index_by_name[name]] for name in feature_names)
        return tuple(dict.fromkeys(column for feature in features for column in feature.source_columns))

    def transform(
        self,
        frame: pl.DataFrame,
        times: np.ndarray,
        local_times: np.ndarray,
        thread_count: int = 1,
        selected_columns: Collection[str] | None = None,
    ) -> PreprocessedRows:
        """Compute the features of the rows of `frame`.

        Args:
            frame: Parsed rows. An input column that it lacks is treated as missing.
            times: Each row's time, in seconds. Shape (row_count,).
            local_times: The same in the row's own time zone, for the calendar parts.
            thread_count: The maximum number of threads.
            selected_columns: If given, only these columns are encoded. The features of the others stay 0, and their
                memory is never touched.
        """
        feature_matrix = np.zeros((frame.height, len(self.features)), order="F")
        present_columns = set(frame.columns)
        offsets = self.feature_offsets

        def write_column_features(encoder_index: int) -> None:
            encoder = self.column_encoders[encoder_index]
            if selected_columns is None or encoder.name in selected_columns:
                values = encoder.encode_column(frame[encoder.name]) if encoder.name in present_columns else np.nan
                feature_matrix[:, offsets[encoder_index] : offsets[encoder_index + 1]] = values

        if frame.height <= _MAX_SERIAL_ROW_COUNT:
            thread_count = 1
        map_parallel(write_column_features, range(len(self.column_encoders)), thread_count)
        time_features = self._compute_time_features(feature_matrix.T, times, local_times)
        for feature_index, values in enumerate(time_features, offsets[-1]):
            feature_matrix[:, feature_index] = values
        return PreprocessedRows(feature_matrix, times, frame)

    def transform_record(self, record: Mapping[str, Any], time: float, local_time: float) -> list[float]:
        """Compute the features of one record, without building a frame.

        Args:
            record: Parsed values by column name. A column that it lacks is treated as missing.
            time: The record's time, in seconds.
            local_time: The same in the record's own time zone, for the calendar parts.

        Returns:
            The values of the record's row in the feature matrix of `transform`.
        """
        features: list[float] = []
        for name, cache, encoder in self._record_encoders:
            value = record.get(name)
            features += cache.get(value) or encoder.encode_value_cached(value)
        return features + self._compute_time_features(features, time, local_time)

    def extend_labels(self, frame: pl.DataFrame) -> "Preprocessor":
        """Return a preprocessor that no longer reports the categories of `frame` as unseen. No feature changes."""
        encoders = tuple(
            encoder.extend_labels(frame[encoder.name]) if encoder.name in frame else encoder
            for encoder in self.column_encoders
        )
        return msgspec.structs.replace(self, column_encoders=encoders)

    def mask_unseen_categories(self, feature_matrix: np.ndarray, as_of: np.ndarray) -> None:
        """Set to NaN, in place, the code of each category that had not occurred before its row's as-of time.

        Training rows then resemble future rows with new categories, and the trees learn to handle those.

        Args:
            feature_matrix: Of shape (row_count, feature_count).
            as_of: For each row, the time in seconds before which data is available to its prediction.
        """
        if not np.count_nonzero(as_of <= self._latest_first_seen_timestamp):
            return
        for name, first_seen_timestamps in self.first_seen_timestamps.items():
            codes = feature_matrix[:, self.feature_index_by_name[name]]
            code_indices = np.where(codes == codes, codes, 0).astype(int)  # NaN becomes 0, which is no code.
            codes[first_seen_timestamps[code_indices] >= as_of] = np.nan

    @cached_property
    def _date_and_year_encoders(self) -> list[tuple[ColumnEncoder, int]]:
        """The encoder of each date or year column, with the index of its feature."""
        return [
            (encoder, feature_index)
            for encoder, feature_index in zip(self.column_encoders, self.feature_offsets, strict=False)
            if encoder.is_year or encoder.logical_type == "date"
        ]

    @cached_property
    def _record_encoders(self) -> list[tuple[str, dict[str | None, list[float]], ColumnEncoder]]:
        """Each encoder with its name and cache, which saves `transform_record` the attribute lookups."""
        return [(encoder.name, encoder.encoding_cache, encoder) for encoder in self.column_encoders]

    @cached_property
    def _latest_first_seen_timestamp(self) -> float:
        return max((timestamps.max() for timestamps in self.first_seen_timestamps.values()), default=-np.inf)

    def _compute_time_features(self, column_features: Any, time: Any, local_time: Any) -> list[Any]:
        """Return the time features, given the encoders' `column_features`. All are scalars, or all are arrays."""
        row_parts = _compute_parts_by_name(local_time) if self.has_calendar else {}
        clipped_time = time if self.max_elapsed_seconds is None else np.minimum(time, self.max_elapsed_seconds)
        row_parts["elapsed"] = clipped_time / SECONDS_PER_DAY
        features = [row_parts[part] for part in self.time_parts]
        for encoder, feature_index in self._date_and_year_encoders:
            value = column_features[feature_index]
            if encoder.logical_type == "date":
                date_parts = _compute_parts_by_name(value)
                features += [date_parts[part] for part in self.date_parts_by_column[encoder.name]]
                if self.has_calendar:
                    features.append((local_time - value) / SECONDS_PER_DAY)  # "days before"
            elif self.has_calendar:
                features.append(row_parts["year"] + row_parts["day of year"] / 366 - value)  # "age", in years.
        return features


def _get_feature_role(encoder: ColumnEncoder, part: str) -> FeatureRole:
    if part == "key":
        return "key"
    if encoder.logical_type == "category" and part in ("value", "kind"):
        return "code"
    return "number" if part in encoder.base_parts else "flag"


def _compute_parts_by_name(seconds: Any) -> dict[str, Any]:
    """Return the calendar parts of a timestamp or of an array of them."""
    if not isinstance(seconds, np.ndarray):
        return dict(zip(CALENDAR_PARTS, compute_calendar_parts(seconds), strict=True))
    distinct_seconds, inverse = np.unique(seconds, return_inverse=True)
    with np.errstate(invalid="ignore"):
        distinct_parts = compute_calendar_parts(distinct_seconds)
    return {part: values[inverse] for part, values in zip(CALENDAR_PARTS, distinct_parts, strict=True)}


def _select_calendar_parts(seconds: np.ndarray, candidate_parts: Sequence[str]) -> tuple[str, ...]:
    """Return the `candidate_parts` that vary among the timestamps `seconds`, and whose cycle those span."""
    seconds = np.unique(seconds[~np.isnan(seconds)])
    varying_parts = {part for part, values in _compute_parts_by_name(seconds).items() if np.ptp(values) > 0}
    if "minute" not in varying_parts:
        varying_parts.discard("hour")  # It would duplicate the time of day.
    span_seconds = np.ptp(seconds)
    return tuple(
        part
        for part in candidate_parts
        if part in varying_parts and span_seconds >= MIN_SPAN_DAYS_BY_PART.get(part, 0) * SECONDS_PER_DAY
    )


def fit_preprocessor(dataset: Dataset, plan: Plan, thread_count: int = 1) -> Preprocessor:
    """Fit an encoder to each input column of `dataset`, and select the calendar parts.

    Args:
        dataset: The training rows.
        plan: Selects the input columns, and supplies their settings, such as `order` and `one_hot`.
        thread_count: The maximum number of threads.

    Raises:
        LatewoodError: If neither an input column nor a time column gives a feature.
    """

    def fit_encoder(name: str) -> ColumnEncoder | None:
        return fit_column_encoder(columns[name], dataset.schema.formats[name], plan)

    columns = {name: dataset.frame[name] for name in select_input_columns(dataset, plan)}
    if len(dataset) <= _MAX_SERIAL_ROW_COUNT:
        thread_count = 1
    encoders = tuple(encoder for encoder in map_parallel(fit_encoder, list(columns), thread_count) if encoder)
    time_parts: tuple[str, ...] = ()
    if dataset.has_calendar:
        time_parts = _select_calendar_parts(dataset.local_times, CALENDAR_PARTS)
    elif dataset.is_temporal:
        time_parts = ("elapsed",)
    if not encoders and not (time_parts and plan.time):
        raise LatewoodError(
            f'no column is left to predict "{plan.target}" from.',
            f"Give columns whose values differ between rows and recur, or check {format_argument('drop')}.",
        )
    date_parts_by_column = {
        encoder.name: _select_calendar_parts(encoder.encode_column(columns[encoder.name]), _DATE_COLUMN_PARTS)
        for encoder in encoders
        if encoder.logical_type == "date"
    }
    time_columns = plan.time or (ROW_ORDER_SOURCE,)
    return Preprocessor(encoders, time_columns, time_parts, dataset.has_calendar, date_parts_by_column)


def select_input_columns(dataset: Dataset, plan: Plan) -> list[str]:
    """Return the columns of `dataset` in `plan.inputs` (by default, all) that are not dropped and have no role.

    The excluded roles are the target, the group, the weight, the time, `known_at` and any row id.
    """
    excluded_columns = {*plan.reserved_columns, plan.group, *plan.drop}
    excluded_columns.update(name for name in plan.id if _is_row_id(dataset, plan, name))
    requested_columns = set(plan.inputs or dataset.schema.formats)
    return [
        name
        for name in dataset.schema.formats
        if name in requested_columns and excluded_columns.isdisjoint((name, plan.get_source_name(name)))
    ]


def _is_row_id(dataset: Dataset, plan: Plan, name: str) -> bool:
    """Return whether a column of `plan.id` is unique per row. One whose values recur, such as a shop, is an input."""
    if name in plan.keep or name not in dataset.frame.columns:
        return False
    column = dataset.frame[name]
    return len(plan.id) == 1 or column.drop_nulls().is_unique().sum() > 0.9 * column.count()


def finalize_for_training(preprocessor: Preprocessor, dataset: Dataset, plan: Plan) -> Preprocessor:
    """Return `preprocessor` with `first_seen_timestamps`, `max_elapsed_seconds` and a canonical column order.

    Learners sample features by index. Ordering the columns by a checksum of their values makes the model independent
    of how the table's columns are named or ordered.

    Args:
        preprocessor: The result of `fit_preprocessor`.
        dataset: The training rows, in time order.
        plan: Columns in its `order` get no `first_seen_timestamps`.
    """
    sample = dataset.frame[:: len(dataset) // _CHECKSUM_ROW_COUNT + 1]

    def compute_sort_key(encoder: ColumnEncoder) -> tuple[int, str]:
        features = np.nan_to_num(encoder.encode_column(sample[encoder.name]))
        return zlib.crc32(features.astype(np.float32).tobytes()), encoder.name

    first_seen_timestamps = {
        encoder.name: _find_first_seen_timestamps(encoder, dataset)
        for encoder in preprocessor.column_encoders
        if len(encoder.labels) > HIGH_CARDINALITY_THRESHOLD and encoder.name not in plan.order
    }
    # Future rows reach the same leaves as the latest training rows, so enough of those must share one elapsed time
    # for their noise to average out.
    plateau_row_count = min(len(dataset) // 10, _MAX_PLATEAU_ROW_COUNT)
    return msgspec.structs.replace(
        preprocessor,
        column_encoders=tuple(sorted(preprocessor.column_encoders, key=compute_sort_key)),
        first_seen_timestamps=first_seen_timestamps,
        max_elapsed_seconds=float(dataset.times[-1 - plateau_row_count]),
    )


def _find_first_seen_timestamps(encoder: ColumnEncoder, dataset: Dataset) -> np.ndarray:
    """Return the time of the first row of each category, by its code. Index 0 is for missing values."""
    code_encoder = ColumnEncoder(encoder.name, "category", labels=encoder.labels)
    codes = code_encoder.encode_column(dataset.frame[encoder.name])[:, 0]
    distinct_codes, first_row_indices = np.unique(np.nan_to_num(codes).astype(int), return_index=True)
    timestamps = np.zeros(len(encoder.labels) + 1)
    timestamps[distinct_codes] = dataset.times[first_row_indices]
    return timestamps
