"""Features for the distance in days to a country's public holidays, and to rare events that a column marks."""

import re
from datetime import date
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from latewood.core.arguments import format_argument
from latewood.core.config.plan import ColumnGroups
from latewood.core.durations import SECONDS_PER_52_WEEKS, SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.core.metrics.group_stats import compute_group_means
from latewood.data.dataset import Dataset
from latewood.features.base import FeatureTransformer
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.io.parsing.dates import to_epoch_seconds, to_naive_datetime
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows

if TYPE_CHECKING:
    from holidays import HolidayBase

MAX_DISTANCE_DAYS = 30.0  # Distances to a holiday or an event are clipped to this.
# The years that a calendar covers before and after the training rows.
_PAST_YEAR_COUNT = 4
_FUTURE_YEAR_COUNT = 30
# Attributes of the `holidays` package's calendars, which hold templates such as "%s (observed)".
_NAME_TEMPLATE_ATTRIBUTES = ("observed_estimated_label", "observed_label_before", "observed_label", "estimated_label")
_MAX_EVENT_COLUMN_COUNT = 3
_MAX_INTEGER_EVENT_CARDINALITY = 3
_MAX_EVENT_FRACTION = 0.2  # Of all rows.
_MIN_SIMULTANEOUS_FRACTION = 0.5  # Of the rows at an event's timestamp, on average.


class HolidayCalendar(msgspec.Struct, frozen=True):
    """Holiday dates, stored in the model so that predictions do not depend on the installed `holidays` package.

    Attributes:
        start_timestamps: The local midnight of each holiday, in ascending epoch seconds.
        holiday_ids: For each, a number that is the same for the same holiday in every year.
    """

    start_timestamps: np.ndarray = msgspec.field(name="starts")
    holiday_ids: np.ndarray = msgspec.field(name="kinds")

    @classmethod
    def from_country_code(cls, code: str, dataset: Dataset) -> "HolidayCalendar":
        """Look up the holidays of `code`, such as "US" or "DE-BY", for the years around those of `dataset`.

        Raises:
            LatewoodError: If `dataset` has no dates, or `code` is unknown.
        """
        import holidays

        time_spec = dataset.schema.time_spec
        if not (time_spec and time_spec.has_calendar):
            raise LatewoodError(
                f"{format_argument('holidays')} needs dates, and the rows have none.",
                f"Name the date column with {format_argument('time')}, or leave it out.",
            )
        first_year, last_year = (to_naive_datetime(timestamp).year for timestamp in dataset.times[[0, -1]])
        country, _, region = code.strip().partition("-")
        regions_by_country = holidays.list_supported_countries()
        regions = {name.upper(): name for name in regions_by_country.get(country.upper(), ())}
        if country.upper() not in regions_by_country or (region and region.upper() not in regions):
            region_hint = f" The regions of {country} are {', '.join(regions)}." if regions else ""
            raise LatewoodError(
                f"{format_argument('holidays', code)} is not a country or region whose holidays are known.",
                f"Give an ISO 3166 code, such as US, GB or DE-BY.{region_hint}",
            )
        years = range(first_year - _PAST_YEAR_COUNT, last_year + _FUTURE_YEAR_COUNT)
        # Without `language`, the names would follow the machine's locale.
        calendar = holidays.country_holidays(country.upper(), regions.get(region.upper()), years, language="en_US")
        days = sorted(calendar)
        id_by_name: dict[str, int] = {}
        holiday_ids = [id_by_name.setdefault(min(_get_base_names(calendar, day)), len(id_by_name)) for day in days]
        start_timestamps = [time_spec.to_utc_time(to_epoch_seconds(day)) for day in days]
        return cls(np.array(start_timestamps), np.array(holiday_ids, float))


def _get_base_names(calendar: "HolidayBase", day: date) -> list[str]:
    """Return the holidays of `day` without what varies by year: "(estimated)", "(observed)", a substituted date."""
    names = calendar.get_list(day)
    for attribute in (*_NAME_TEMPLATE_ATTRIBUTES, "substituted_label"):
        template = calendar.tr(getattr(calendar, attribute, None) or "%s")
        pattern = re.compile(re.escape(template).replace("%s", "(.+)"))
        if attribute in _NAME_TEMPLATE_ATTRIBUTES:
            matches = map(pattern.fullmatch, names)
            names = [match[1] if match else name for match, name in zip(matches, names, strict=True)]
        elif template != "%s":
            names = [template if pattern.fullmatch(name) else name for name in names]
    return names


class HolidayTransformer(FeatureTransformer, frozen=True, tag="holidays"):
    """The days since the previous holiday and to the next, and their ids, which are NaN from `MAX_DISTANCE_DAYS` on."""

    calendar: HolidayCalendar

    @classmethod
    def from_calendar(cls, calendar: HolidayCalendar, time_columns: tuple[str, ...]) -> Self:
        """Create the transformer for the holidays of `calendar`, with its features attributed to `time_columns`."""
        parts = ("days since holiday", "days to holiday", "last holiday", "next holiday")
        return cls(tuple(FeatureInfo(time_columns, part, "number") for part in parts), calendar)

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        start_timestamps = np.concatenate([[-np.inf], self.calendar.start_timestamps, [np.inf]])
        holiday_ids = np.concatenate([[np.nan], self.calendar.holiday_ids, [np.nan]])
        adjacent_indices = start_timestamps.searchsorted(rows.timestamps, "right")[:, None] - np.array([1, 0])
        signed_days = np.floor((rows.timestamps[:, None] - start_timestamps[adjacent_indices]) / SECONDS_PER_DAY)
        days = np.minimum(np.abs(signed_days), MAX_DISTANCE_DAYS)
        return np.hstack([days, np.where(days < MAX_DISTANCE_DAYS, holiday_ids[adjacent_indices], np.nan)])


class EventTransformer(FeatureTransformer, frozen=True, tag="events"):
    """The days since a column's last event, and the days since and to its events as they fell 52 weeks earlier.

    An event is a value that is neither missing nor the column's mode. Events in later rows cannot be used, because a
    row's prediction must be the same alone as in any batch.

    Attributes:
        column_indices: The event columns, in the preprocessed feature matrix.
        column_modes: Each column's most frequent value, or None if that is NaN.
        cumulative_table: The timestamps of the events. A column's key is its position in `column_indices` plus 1.
    """

    column_indices: tuple[int, ...] = msgspec.field(name="places")
    column_modes: tuple[float | None, ...] = msgspec.field(name="ordinary")
    cumulative_table: CumulativeTable = msgspec.field(name="ledger")

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        """Return the discrete columns whose events are rare, and occur in most time series at once."""
        preprocessor = screening.labeled_rows.preprocessor
        if not (screening.panel and preprocessor.has_calendar):
            return ()
        _, time_indices = np.unique(screening.labeled_rows.preprocessed.timestamps, return_inverse=True)
        column_groups = []
        for encoder in preprocessor.column_encoders:
            if not (encoder.labels or encoder.is_integer):
                continue
            values = screening.get_key_values(encoder.name)
            if not encoder.labels and len(np.unique(values)) > _MAX_INTEGER_EVENT_CARDINALITY:
                continue
            is_event = _is_event(values, _compute_mode(values))
            event_fraction_by_time = compute_group_means(time_indices, is_event)
            is_rare = 0 < is_event.mean() < _MAX_EVENT_FRACTION
            if is_rare and event_fraction_by_time[time_indices[is_event]].mean() > _MIN_SIMULTANEOUS_FRACTION:
                column_groups.append((encoder.name,))
        return tuple(column_groups[:_MAX_EVENT_COLUMN_COUNT])

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        parts = ("days since event", "days since last year's event", "days to last year's event")
        features = tuple(FeatureInfo(names, part) for names in column_groups for part in parts)
        column_indices = tuple(labeled_rows.preprocessor.key_index_by_name[name] for (name,) in column_groups)
        modes = tuple(_compute_mode(labeled_rows.preprocessed.feature_matrix[:, index]) for index in column_indices)
        records = _build_event_records(column_indices, modes, labeled_rows)
        table = CumulativeTable.from_records(records.key_hashes, records.timestamps, records.value_matrix)
        return cls(features, column_indices, modes, table)

    def update_state(self, new_rows: LabeledRows) -> Self:
        records = _build_event_records(self.column_indices, self.column_modes, new_rows)
        table = self.cumulative_table.append_records(records.key_hashes, records.timestamps, records.value_matrix)
        return replace(self, cumulative_table=table)

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        table = self.cumulative_table
        keys = np.tile(np.arange(1, len(self.column_indices) + 1, dtype=np.uint64), (len(as_of), 1))
        event_timestamps = np.append(table.timestamps, np.nan)  # Index -1 means no event.
        # A row goes back as many years as it takes to reach its as-of time.
        year_counts = np.maximum(np.ceil((rows.timestamps - as_of) / SECONDS_PER_52_WEEKS), 1)
        lagged_timestamps = rows.timestamps - year_counts * SECONDS_PER_52_WEEKS
        start_offsets, end_offsets = table.find_record_ranges(keys, as_of)
        _, lagged_offsets = table.find_record_ranges(keys, np.minimum(lagged_timestamps + 1, as_of))
        has_lagged_event = lagged_offsets > start_offsets
        last_events = np.where(end_offsets > start_offsets, end_offsets - 1, -1)
        previous_lagged_events = np.where(has_lagged_event, lagged_offsets - 1, -1)
        next_lagged_events = np.where((lagged_offsets < end_offsets) & has_lagged_event, lagged_offsets, -1)
        distance_seconds = [
            rows.timestamps[:, None] - event_timestamps[last_events],
            lagged_timestamps[:, None] - event_timestamps[previous_lagged_events],
            event_timestamps[next_lagged_events] - lagged_timestamps[:, None],
        ]
        days = np.minimum(np.stack(distance_seconds, axis=2) / SECONDS_PER_DAY, MAX_DISTANCE_DAYS)
        return days.reshape(len(as_of), len(self.features))


def _compute_mode(values: np.ndarray) -> float | None:
    """Return the most frequent of `values`, or None if that is NaN."""
    distinct_values, counts = np.unique(values, return_counts=True)
    mode = distinct_values[counts.argmax()]
    return None if np.isnan(mode) else float(mode)


def _is_event(values: np.ndarray, mode: float | None) -> np.ndarray:
    return ~np.isnan(values) & (values != mode)


def _build_event_records(
    column_indices: tuple[int, ...], column_modes: tuple[float | None, ...], labeled_rows: LabeledRows
) -> KeyedRecords:
    """Return a record for each event, and one for the first row under key 0, since a table needs at least one."""
    event_masks = [
        _is_event(labeled_rows.preprocessed.feature_matrix[:, index], mode)
        for index, mode in zip(column_indices, column_modes, strict=True)
    ]
    is_first_row = np.arange(len(labeled_rows.label_timestamps)) == 0
    keys, row_indices = np.nonzero([is_first_row, *event_masks])
    return KeyedRecords((), keys.astype(np.uint64), labeled_rows.label_timestamps[row_indices], np.ones((len(keys), 1)))
