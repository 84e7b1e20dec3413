"""`SeriesIndex`: what a model stores about its time series in order to build their future rows for a forecast.

That is their frequency, the list of series, and each series' latest raw values. A *static* column is an attribute that
keeps its value within a series, such as a store's size.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH, SECONDS_PER_WEEK
from latewood.data.dataset import Dataset
from latewood.data.normalize import normalize_label
from latewood.data.time_index import TimeSpec
from latewood.data.timeseries.date_functions import DateFunction, ScalarValue, infer_date_functions
from latewood.data.timeseries.frequency import CyclicFrequency, MonthDay, MonthlyFrequency
from latewood.data.timeseries.panel import Panel
from latewood.data.timeseries.schedule import Schedule, find_last_period
from latewood.features.base import FeatureTransformer
from latewood.features.labeled_rows import LabeledRows
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.io.parsing.dates import to_naive_datetime
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import PreprocessedRows, Preprocessor
from latewood.relational.joined_dataset import get_related_tables

_MAX_EXAMINED_ROW_COUNT = 50_000  # For classifying the columns.
# A column is static if it is constant in this fraction of the series, or in the smaller one if its changes are rare.
_MIN_CONSTANT_FRACTION = 0.98
_MIN_CONSTANT_FRACTION_IF_RARE = 0.75
_MAX_RARE_CHANGE_FRACTION = 0.005  # Of the rows.
_CHANGES_PER_OUTLIER = 2  # One mistyped value changes a series, and then changes it back.
_MAX_NULL_FRACTION = 0.25  # In a column with more nulls, a null may mean that there is no event.
_CONFIRMATION_ROW_COUNT = 5  # The latest rows of a series that are searched for a repeated value.
# A static column that changes in the last row of no more series than the larger of these is taken to be mistyped.
_MAX_SUSPECT_SERIES_COUNT = 2
_MAX_SUSPECT_SERIES_FRACTION = 0.02
_RECENT_TIMESTAMP_COUNT = 200
_MAX_INACTIVE_PERIODS = 3.1  # Three periods, with a margin for their uneven lengths.
_MIN_ESTABLISHED_FRACTION = 0.25  # Of the median series' row count.

_ValuesByColumn = dict[str, tuple[ScalarValue, ...]]


class SeriesIndex(FeatureTransformer, frozen=True, tag="roster"):
    """The time series of the training rows. It outputs no feature, and is a transformer so that updates reach it.

    Attributes:
        entity_columns: The columns that identify a series.
        period_seconds: The nominal length of a period.
        static_columns: The entity columns and the static attributes.
        column_modes: The mode of each flag or category that is not static. It suits future rows better than the latest.
        key_hasher: Hashes the entity columns. None if there is a single series.
        series_hashes: The key of each series. All other per-series values are in this order.
        last_timestamps: The time of each series' last row, in epoch seconds.
        max_gap_seconds: Each series' longest time between two rows.
        latest_values: For each input column, each series' raw value in its last row.
        schedule: The calendar rule of the periods. None in file format 2.
        date_functions: The columns that can be computed from the date.
        recent_timestamps: The latest distinct timestamps, ascending.
        recent_row_counts: The number of rows at each of those.
        row_counts: The number of rows in each series. None in file format 2.
        confirmed_values: For each static attribute, each series' latest value that two consecutive rows have, since
            that of the last row may be mistyped.
        null_fractions: For each column that had nulls in training, their fraction.
        weekly_slots: Format 2 only: the periods of the week that have rows, or empty for all.
        uses_month_ends: Format 2 only: whether monthly rows are dated on the last day.
        legacy_date_functions: Format 2 only: `date_functions`, each as a part of the date and an offset.
    """

    entity_columns: tuple[str, ...] = msgspec.field(name="entity")
    period_seconds: float = msgspec.field(name="step")
    static_columns: tuple[str, ...] = msgspec.field(name="fixed")
    column_modes: dict[str, ScalarValue] = msgspec.field(name="usual")
    key_hasher: KeyHasher | None = msgspec.field(name="keys")
    series_hashes: np.ndarray = msgspec.field(name="hashes")
    last_timestamps: np.ndarray = msgspec.field(name="last_seen")
    max_gap_seconds: np.ndarray = msgspec.field(name="pauses")
    latest_values: _ValuesByColumn = msgspec.field(name="cells")
    schedule: Schedule | None = None
    date_functions: dict[str, DateFunction] = msgspec.field(default_factory=dict)
    recent_timestamps: np.ndarray = msgspec.field(default_factory=lambda: np.empty(0))
    recent_row_counts: np.ndarray = msgspec.field(default_factory=lambda: np.empty(0))
    row_counts: np.ndarray | None = None
    confirmed_values: _ValuesByColumn = msgspec.field(default_factory=dict)
    null_fractions: dict[str, float] = msgspec.field(default_factory=dict)
    weekly_slots: tuple[int, ...] = msgspec.field(default=(), name="slots")
    uses_month_ends: bool = msgspec.field(default=False, name="month_ends")
    legacy_date_functions: dict[str, tuple[str, int]] = msgspec.field(default_factory=dict, name="calendar")

    @classmethod
    def from_panel(
        cls, panel: Panel, dataset: Dataset, preprocessor: Preprocessor, preprocessed: PreprocessedRows
    ) -> Self:
        """Index the series of the training rows, and classify their columns as static or varying.

        Args:
            panel: The entity columns and frequency of `dataset`.
            dataset: The training rows, in time order.
            preprocessor: The fitted encoders.
            preprocessed: Their output for `dataset`. Only the entity columns need to be encoded.
        """
        entity_indices = tuple(preprocessor.key_index_by_name[name] for name in panel.entity_columns)
        key_hasher = KeyHasher((entity_indices,), (tuple(range(len(entity_indices))),)) if entity_indices else None
        input_names = {encoder.name for encoder in preprocessor.column_encoders}
        input_names |= get_related_tables(dataset).required_main_columns
        input_names -= {*dataset.schema.joined_columns, *preprocessor.time_columns}

        sample_indices = dataset.sample_indices(_MAX_EXAMINED_ROW_COUNT)
        sample = dataset[sample_indices]
        series_hashes = pl.Series(_hash_series(key_hasher, preprocessed.feature_matrix[sample_indices]))
        columns = [sample.frame[name] for name in dataset.schema.formats if name in input_names]
        static_names = tuple(
            column.name
            for column in columns
            if column.name in panel.entity_columns or _is_static(column, series_hashes)
        )
        varying_columns = [column for column in columns if column.name not in static_names]
        column_modes = {}
        for column in varying_columns:
            encoder = preprocessor.get_column_encoder(column.name)
            if column.n_unique() <= 3 or (encoder and encoder.logical_type == "category"):
                column_modes[column.name] = _to_scalars(column.mode().sort())[0]
        empty_index = cls(
            features=(),
            entity_columns=panel.entity_columns,
            period_seconds=panel.period_seconds,
            schedule=panel.schedule,
            static_columns=static_names,
            date_functions=infer_date_functions(varying_columns, sample.local_times, dataset.has_calendar),
            column_modes=column_modes,
            key_hasher=key_hasher,
            series_hashes=np.empty(0, np.uint64),
            last_timestamps=np.empty(0),
            max_gap_seconds=np.empty(0),
            row_counts=np.empty(0),
            latest_values={column.name: () for column in columns},
            confirmed_values={name: () for name in static_names if name not in panel.entity_columns},
            null_fractions={
                column.name: column.null_count() / len(column) for column in columns if column.null_count()
            },
        )
        return empty_index._add_rows(preprocessed)

    @staticmethod
    def from_partitions(parts: Sequence["SeriesIndex"]) -> "SeriesIndex":
        """Merge `parts`, which index different rows. A series in several takes its values from the latest row."""
        series_hashes = np.concatenate([part.series_hashes for part in parts])
        last_timestamps = np.concatenate([part.last_timestamps for part in parts])
        row_counts = np.concatenate([part._get_row_counts() for part in parts])
        _, series_ids = np.unique(series_hashes, return_inverse=True)
        latest_first = np.argsort(-last_timestamps, kind="stable")
        _, first_occurrences = np.unique(series_hashes[latest_first], return_index=True)
        selected_indices = np.sort(latest_first[first_occurrences])
        recent_timestamps, recent_row_counts = _count_recent_rows(
            np.concatenate([part.recent_timestamps for part in parts]),
            np.concatenate([part.recent_row_counts for part in parts]),
        )
        return replace(
            parts[0],
            recent_timestamps=recent_timestamps,
            recent_row_counts=recent_row_counts,
            series_hashes=series_hashes[selected_indices],
            row_counts=np.bincount(series_ids, row_counts)[series_ids[selected_indices]],
            last_timestamps=last_timestamps[selected_indices],
            max_gap_seconds=np.concatenate([part.max_gap_seconds for part in parts])[selected_indices],
            latest_values=_gather_values([part.latest_values for part in parts], selected_indices),
            confirmed_values=_gather_values([part.confirmed_values for part in parts], selected_indices),
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The input columns whose latest values are stored."""
        return tuple(self.latest_values)

    def get_schedule(self, time_spec: TimeSpec) -> Schedule:
        """Return the calendar rule of the periods, in the time zone of `time_spec`."""
        if self.schedule:
            return self.schedule.follow_daylight_saving(self.recent_timestamps, time_spec)
        return self._build_legacy_schedule(time_spec)

    def _build_legacy_schedule(self, time_spec: TimeSpec) -> Schedule:
        """Return the schedule of a format 2 model, which continues from its last row."""
        has_all_slots = len(self.weekly_slots) in (0, SECONDS_PER_WEEK / self.period_seconds)
        is_utc = self.period_seconds < SECONDS_PER_DAY and has_all_slots
        last_timestamp = float(self.last_timestamps.max())
        last_time = last_timestamp if is_utc else time_spec.to_local_time(last_timestamp)
        if time_spec.has_calendar and self.period_seconds % SECONDS_PER_MEAN_MONTH == 0:
            last_datetime = to_naive_datetime(last_time)
            day = MonthDay(31 if self.uses_month_ends else last_datetime.day)
            epoch_month = 12 * (last_datetime.year - 1970) + last_datetime.month - 1
            interval_months = round(self.period_seconds / SECONDS_PER_MEAN_MONTH)
            return Schedule(MonthlyFrequency(interval_months, epoch_month, (day,), last_time % SECONDS_PER_DAY))
        phase_seconds = last_time % self.period_seconds
        offsets = tuple(slot * self.period_seconds + phase_seconds for slot in self.weekly_slots or (0,))
        cycle_seconds = SECONDS_PER_WEEK if self.weekly_slots else self.period_seconds
        return Schedule(CyclicFrequency(cycle_seconds, offsets), is_utc)

    def get_date_functions(self) -> dict[str, DateFunction]:
        """Return the function for each column that follows from the date."""
        legacy_functions = {name: DateFunction(*fields) for name, fields in self.legacy_date_functions.items()}
        return legacy_functions | self.date_functions

    def find_last_period(self, time_spec: TimeSpec) -> int:
        """Return the index, in `get_schedule(time_spec)`, of the last period that most series have reached."""
        schedule = self.get_schedule(time_spec)
        if not len(self.recent_timestamps):
            return int(schedule.get_period_indices(self.last_timestamps, time_spec).max())
        return find_last_period(schedule.get_period_indices(self.recent_timestamps, time_spec), self.recent_row_counts)

    def find_active_series(self, origin: float) -> np.ndarray:
        """Return which series, at `origin`, have had no row for at most 3 periods, a week, or their longest gap."""
        min_timeout_seconds = max(_MAX_INACTIVE_PERIODS * self.period_seconds, SECONDS_PER_WEEK)
        return origin - self.last_timestamps <= np.maximum(self.max_gap_seconds, min_timeout_seconds)

    def find_valid_keys(self, frame: pl.DataFrame) -> np.ndarray:
        """Return which rows of `frame` name a series. A null is valid only where a series of many rows has one."""
        if self.row_counts is None:
            is_established = self.max_gap_seconds > 0
        else:
            is_established = self.row_counts > max(1, _MIN_ESTABLISHED_FRACTION * np.median(self.row_counts))
        is_valid = np.ones(frame.height, bool)
        for name in self.entity_columns:
            if not (_find_nulls(self.latest_values[name]) & is_established).any():
                is_valid &= ~_find_nulls(frame[name].to_list())
        return is_valid

    def find_unconfirmed_changes(self, name: str) -> list[int]:
        """Return the series whose static attribute `name` changes in their last row, unless many do, which is real."""
        pairs = zip(self.latest_values[name], self.confirmed_values[name], strict=True)
        indices = [index for index, (latest, confirmed) in enumerate(pairs) if latest not in (None, confirmed)]
        max_count = max(_MAX_SUSPECT_SERIES_COUNT, _MAX_SUSPECT_SERIES_FRACTION * len(self.series_hashes))
        return indices if len(indices) <= max_count else []

    def get_latest_value_frame(self) -> pl.DataFrame:
        """Return a row of latest values for each series. A null or unconfirmed attribute has its confirmed value."""
        columns = {name: list(values) for name, values in self.latest_values.items()}
        for name, confirmed in self.confirmed_values.items():
            null_indices = [index for index, value in enumerate(self.latest_values[name]) if value is None]
            for index in null_indices + self.find_unconfirmed_changes(name):
                columns[name][index] = confirmed[index]
        return pl.DataFrame([pl.Series(name, values, strict=False) for name, values in columns.items()])

    def compute_series_hashes(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the series key of each row.

        Args:
            feature_matrix: Preprocessed features of shape (row_count, feature_count).

        Returns:
            uint64 of shape (row_count,), which is all zeros if there is a single series.
        """
        return _hash_series(self.key_hasher, feature_matrix)

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        return np.empty((len(as_of), 0))

    def update_state(self, new_rows: LabeledRows) -> Self:
        return self._add_rows(new_rows.preprocessed)

    def with_empty_state(self) -> Self:
        return replace(
            self,
            series_hashes=self.series_hashes[:0],
            last_timestamps=np.empty(0),
            max_gap_seconds=np.empty(0),
            row_counts=np.empty(0),
            recent_timestamps=np.empty(0),
            recent_row_counts=np.empty(0),
            latest_values=dict.fromkeys(self.latest_values, ()),
            confirmed_values=dict.fromkeys(self.confirmed_values, ()),
        )

    def _get_row_counts(self) -> np.ndarray:
        return np.zeros(len(self.series_hashes)) if self.row_counts is None else self.row_counts

    def _add_rows(self, rows: PreprocessedRows) -> Self:
        """Return a copy that includes `rows`. Stored series keep their positions, and new ones follow."""
        new_row_count = len(rows.timestamps)
        # One observation for each stored series, followed by one for each new row.
        observations = pl.DataFrame(
            {
                "hash": np.append(self.series_hashes, self.compute_series_hashes(rows.feature_matrix)),
                "time": np.append(self.last_timestamps, rows.timestamps),
                "max_gap": np.append(self.max_gap_seconds, np.zeros(new_row_count)),
                "row_count": np.append(self._get_row_counts(), np.ones(new_row_count)),
            }
        ).with_row_index()
        time = pl.col("time")
        # A late row that is older than its series' last one neither supplies the values nor makes a gap.
        summary = observations.group_by("hash", maintain_order=True).agg(
            pl.col("index").filter(time == time.max()).last(),
            time.max(),
            pl.max_horizontal(pl.col("max_gap").max(), time.cum_max().diff().max()),
            pl.sum("row_count"),
        )
        last_row_indices = summary["index"].to_numpy().astype(int) - len(self.series_hashes)
        recent_timestamps, recent_row_counts = _count_recent_rows(
            np.append(self.recent_timestamps, rows.timestamps),
            np.append(self.recent_row_counts, np.ones(new_row_count)),
        )
        return replace(
            self,
            series_hashes=summary["hash"].to_numpy(),
            last_timestamps=summary["time"].to_numpy(),
            max_gap_seconds=summary["max_gap"].to_numpy(),
            row_counts=None if self.row_counts is None else summary["row_count"].to_numpy(),
            latest_values=self._update_latest_values(rows, last_row_indices),
            confirmed_values=self._update_confirmed_values(rows, observations),
            recent_timestamps=recent_timestamps,
            recent_row_counts=recent_row_counts,
        )

    def _update_latest_values(self, rows: PreprocessedRows, last_row_indices: np.ndarray) -> _ValuesByColumn:
        """Return `latest_values` after `rows`. A series' last row index is negative if it is not among `rows`."""
        new_series_count = len(last_row_indices) - len(self.series_hashes)
        latest_values = {}
        for name, stored_values in self.latest_values.items():
            values = [*stored_values, *[None] * new_series_count]
            if isinstance(rows.source_rows, pl.DataFrame) and name in rows.source_rows.columns:
                new_values = _to_scalars(rows.source_rows[name].gather(np.maximum(last_row_indices, 0)))
                values = [
                    new_value if row_index >= 0 else value
                    for new_value, value, row_index in zip(new_values, values, last_row_indices, strict=True)
                ]
            latest_values[name] = tuple(values)
        return latest_values

    def _update_confirmed_values(self, rows: PreprocessedRows, observations: pl.DataFrame) -> _ValuesByColumn:
        """Return `confirmed_values` after `rows`. `observations` is the frame that `_add_rows` builds."""
        if not self.confirmed_values:
            return {}
        stored_count = len(self.series_hashes)
        time = pl.col("time")
        # Late rows do not count, and neither does a row that a later one of the same time replaces.
        is_counted = (time == time.cum_max()) & time.is_last_distinct()
        groups = observations.group_by("hash", maintain_order=True)
        tails = groups.agg(pl.col("index").filter(is_counted).tail(_CONFIRMATION_ROW_COUNT))["index"]
        tail_indices = tails.explode().unique().sort().to_numpy()
        new_indices = tail_indices[tail_indices >= stored_count]
        confirmed_values = {}
        for name, stored_values in self.confirmed_values.items():
            value_by_index = dict(enumerate(self.latest_values[name]))
            if isinstance(rows.source_rows, pl.DataFrame) and name in rows.source_rows.columns:
                new_values = _to_scalars(rows.source_rows[name].gather(new_indices - stored_count))
                value_by_index.update(zip(new_indices.tolist(), new_values, strict=True))
            values = []
            for series_index, tail in enumerate(tails.to_list()):
                stored_pair = stored_values[series_index : series_index + 1] * 2  # Empty for a new series.
                tail_values = [value_by_index[index] for index in tail if index in value_by_index]
                values.append(_find_repeated_value([*stored_pair, *tail_values]))
            confirmed_values[name] = tuple(values)
        return confirmed_values


def _find_repeated_value(values: list[ScalarValue]) -> ScalarValue:
    """Return the last of `values` that equals the one before it, or failing that, the last."""
    repeated_values = [value for previous, value in pairwise(values) if value == previous]
    return (repeated_values or values or [None])[-1]


def _gather_values(parts: Sequence[_ValuesByColumn], indices: np.ndarray) -> _ValuesByColumn:
    """Return the values at `indices` of each column, with `parts` concatenated."""
    columns = {name: [value for part in parts for value in part[name]] for name in parts[0]}
    return {name: tuple(values[index] for index in indices.tolist()) for name, values in columns.items()}


def _count_recent_rows(timestamps: np.ndarray, row_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the latest distinct `timestamps`, and the sum of `row_counts` at each."""
    distinct_timestamps, inverse = np.unique(timestamps, return_inverse=True)
    return distinct_timestamps[-_RECENT_TIMESTAMP_COUNT:], np.bincount(inverse, row_counts)[-_RECENT_TIMESTAMP_COUNT:]


def _find_nulls(values: Sequence[ScalarValue]) -> np.ndarray:
    return np.array([normalize_label(value) is None for value in values], bool)


def _hash_series(key_hasher: KeyHasher | None, feature_matrix: np.ndarray) -> np.ndarray:
    return key_hasher.hash_keys(feature_matrix)[:, 0] if key_hasher else np.zeros(len(feature_matrix), np.uint64)


def _to_scalars(column: pl.Series) -> list[ScalarValue]:
    """Return the values of `column` as JSON-compatible scalars, with datetimes as text."""
    return (column.dt.to_string("%Y-%m-%d %H:%M:%S") if column.dtype == DATETIME_DTYPE else column).to_list()


def _is_static(column: pl.Series, series_hashes: pl.Series) -> bool:
    """Return whether `column` is constant within most series, and differs between those.

    A flag of rare events is also constant within most series, but has the same value in all of those.
    """
    frame = pl.DataFrame({"series": series_hashes, "value": column})
    if column.null_count() <= _MAX_NULL_FRACTION * len(column) and frame.drop_nulls()["value"].n_unique() > 1:
        frame = frame.drop_nulls()
    value = pl.col("value")
    summary = frame.group_by("series").agg(
        change_count=value.rle_id().max(),
        mode_count=value.unique_counts().max(),
        row_count=pl.len(),
        mode=value.mode().min(),
    )
    # In a small panel, one mistyped value or one renamed series is over 2% of the series.
    max_rare_change_count = max(_CHANGES_PER_OUTLIER, _MAX_RARE_CHANGE_FRACTION * len(column))
    has_rare_changes = summary["change_count"].sum() <= max_rare_change_count
    min_fraction = _MIN_CONSTANT_FRACTION_IF_RARE if has_rare_changes else _MIN_CONSTANT_FRACTION
    has_one_outlier = (pl.col("mode_count") == pl.col("row_count") - 1) & (pl.col("mode_count") > 2)
    constant_series = summary.filter((pl.col("change_count") == 0) | (has_one_outlier & has_rare_changes))
    return constant_series.height >= min_fraction * summary.height and constant_series["mode"].n_unique() > 1
