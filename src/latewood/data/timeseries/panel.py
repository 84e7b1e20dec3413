"""Panel detection: whether a table has one row for each series and period, at a regular frequency.

The entity is the set of columns that identifies a series, such as store and product. Unless it is declared, it is found
by greedy forward selection and backward elimination. Two statistics guide that: the unique fraction (distinct pairs of
series and time, per row) and the density (rows per possible pair).

A `Plan` is a model's configuration, which names the target and the other special columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_HOUR
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.id_inference import is_text_or_integer
from latewood.data.target_column import get_requested_task, is_class_like
from latewood.data.timeseries.frequency import AnyFrequency
from latewood.data.timeseries.frequency_inference import MIN_REGULARITY, infer_frequency
from latewood.data.timeseries.schedule import Schedule, find_last_period, infer_schedule

MIN_SPARSE_REGULARITY = 0.1  # Replaces `MIN_REGULARITY` for series that have no row in most periods.

# The entity is inferred from the latest rows, to bound the cost. The minimum overrides both maximums.
_MAX_EXAMINED_TIMES = 60
_MAX_EXAMINED_ROWS = 60_000
_MIN_EXAMINED_TIMES = 6

_MIN_UNIQUE_FRACTION = 0.995  # Tolerates a few accidental duplicates.
_MIN_NEARLY_UNIQUE_FRACTION = 0.95  # Enough in a dense panel, whose rows are not unique by chance.
_MIN_CLEAN_PERIOD_FRACTION = 0.8  # Duplicates that are confined to the other periods are a batch that was loaded twice.
# A single series may repeat some rows. Random events that fill most periods repeat more.
_MIN_SINGLE_SERIES_UNIQUE_FRACTION = 0.75
_MAX_CHANCE_GAIN = 0.03  # A column that raises the unique fraction by no more than this is treated as unrelated.

_MIN_DENSITY = 0.25  # Below it, a column makes rows unique merely by having many values.
_MIN_SPARSE_DENSITY = 0.02  # Replaces `_MIN_DENSITY` if `Plan.absent` declares that periods are absent.
_HIGH_DENSITY = 0.5  # Required where the other evidence of a panel is weak.
_MIN_COMPLETE_FRACTION = 0.8  # Of all pairs of series and time, for a table to be reported as nearly a panel.
_MIN_ROWS_PER_SERIES = 2  # For a declared entity, which may have any density.
_MAX_ENTITY_COLUMNS = 4  # Bounds the forward selection.


@dataclass(frozen=True)
class Panel:
    """The structure of a table that has one row for each series and period.

    Attributes:
        entity_columns: The columns that identify a series. Empty for a single series.
        schedule: Maps times to period indices.
        period_count: The number of distinct times.
        has_duplicates: Whether any of the latest rows repeats the series and time of another.
    """

    entity_columns: tuple[str, ...]
    schedule: Schedule
    period_count: int
    has_duplicates: bool = False

    @property
    def frequency(self) -> AnyFrequency:
        return self.schedule.frequency

    @property
    def period_seconds(self) -> float:
        return self.frequency.period_seconds


@dataclass(frozen=True)
class PanelProblem:
    """The reason why a table is not a panel, and so cannot be forecast.

    Attributes:
        cause: A clause that states the problem.
        hint_template: The remedy, with {} for each option. It is formatted late, so that a saved model is the same
            from Python and from the command line.
        hint_options: The name and value of each option in `hint_template`.
        is_panel_like: Whether the table is so nearly a panel that the user should be told.
    """

    cause: str
    hint_template: str
    hint_options: tuple[tuple[str, str | dict[str, str] | None], ...] = ()
    is_panel_like: bool = False

    @property
    def hint(self) -> str:
        return self.hint_template.format(*(format_argument(name, value) for name, value in self.hint_options))


def find_panel(dataset: Dataset, plan: Plan) -> Panel | None:
    """Return the panel that `dataset` forms under `plan`, or None if it is not one."""
    panel = inspect_panel(dataset, plan)
    return panel if isinstance(panel, Panel) else None


def inspect_panel(dataset: Dataset, plan: Plan, min_regularity: float = MIN_REGULARITY) -> Panel | PanelProblem:
    """Infer the schedule and the entity of `dataset`. The result is cached on `dataset`.

    Args:
        dataset: Rows in time order.
        plan: Its `entity` is tried first. With `absent`, series may be sparse.
        min_regularity: The minimum fraction of consecutive distinct times that must be adjacent periods.

    Returns:
        The panel, or the reason why `dataset` is not one.
    """
    key = ("panel", _list_input_names(dataset, plan), plan.entity, plan.time, bool(plan.absent), min_regularity)
    if key not in dataset.cache:
        dataset.cache[key] = _infer_panel(dataset, plan, min_regularity)
    return dataset.cache[key]


def _infer_panel(dataset: Dataset, plan: Plan, min_regularity: float) -> Panel | PanelProblem:
    time_spec = dataset.schema.time_spec
    if time_spec is None:
        return PanelProblem("the rows have no time column", "Train with {}.", (("time", None),))
    schedule = infer_schedule(
        dataset.times, dataset.local_times, time_spec, MIN_SPARSE_REGULARITY if plan.absent else min_regularity
    )
    if schedule is None:
        return _describe_irregular_times(dataset, plan)
    keys = _SeriesKeys(_select_latest_rows(dataset), _list_key_columns(dataset, plan))
    entity = _find_entity(keys, plan.entity, _MIN_SPARSE_DENSITY if plan.absent else _MIN_DENSITY)
    if not keys.is_unique(entity) and not keys.is_nearly_unique(entity):
        may_be_sparse = bool(plan.absent) or min_regularity < MIN_REGULARITY
        if may_be_sparse or keys.compute_unique_fraction(()) < _MIN_SINGLE_SERIES_UNIQUE_FRACTION:
            return _describe_duplicates(keys, plan, entity)
        entity = ()
    entity = tuple(name for name in dataset.schema.formats if name in entity)
    if _are_series_staggered(keys.dataset, entity, schedule.get_period_indices(keys.dataset.times, time_spec)):
        return PanelProblem(
            f"the series of {format_quoted_names(entity)} have their rows at different times of a period",
            "Date every row by the start of its period.",
            is_panel_like=True,
        )
    return Panel(entity, schedule, len(np.unique(dataset.times)), keys.compute_unique_fraction(entity) < 1)


def infer_period_seconds(times: np.ndarray) -> float | None:
    """Return the nominal seconds between the periods of `times`, or None if there is only one."""
    frequency = infer_frequency(times, min_regularity=MIN_SPARSE_REGULARITY)
    if frequency is not None:
        return frequency.period_seconds
    gaps = np.diff(np.unique(times))  # The instants of a local schedule need not be regular.
    return float(np.median(gaps)) if len(gaps) else None


def describe_panel(dataset: Dataset, plan: Plan, panel: Panel | PanelProblem) -> list[Finding]:
    """Return the findings that report `panel`, the result of `inspect_panel` for `dataset` and `plan`."""
    if isinstance(panel, PanelProblem):
        message = f"The model will predict rows, but cannot forecast: {panel.cause}. {panel.hint}"
        return [Finding("frequency", "note", message)] if panel.is_panel_like else []
    rule = _describe_schedule(panel, dataset.has_calendar)
    series = (
        f"one series for each {format_quoted_names(panel.entity_columns)}"
        if panel.entity_columns
        else "a single series"
    )
    findings = [Finding("frequency", "note", f"The rows are {series}. Frequency: {rule}.", panel.entity_columns)]
    if get_requested_task(plan) is None and has_low_counts(dataset, plan):
        message = (
            f'"{plan.target}" is read as counts, so its mean is predicted. '
            f"If its values are classes, pass {format_argument('task', 'classification')}."
        )
        findings.append(Finding("scheme", "note", message, (plan.target,)))
    keys = _SeriesKeys(dataset, panel.entity_columns)
    duplicates = keys.find_duplicates(panel.entity_columns)
    if duplicates.size:
        message = (
            f"{len(duplicates):,} rows repeat the series and time of another, such as "
            f"{keys.describe_row(panel.entity_columns, duplicates[-1])}. Each is learned as a value of its period; "
            "remove them if they are copies, or sum them if they are parts."
        )
        findings.append(Finding("duplicates", "warning", message, panel.entity_columns))
    return findings


def _describe_schedule(panel: Panel, has_calendar: bool) -> str:
    """Return the frequency of `panel` in words, with its time zone if that is not the table's."""
    text = panel.frequency.describe() if has_calendar else f"steps of {panel.period_seconds / SECONDS_PER_DAY:g}"
    if panel.schedule.is_utc and panel.period_seconds > SECONDS_PER_HOUR:
        text += ", in UTC"
    if zone := panel.schedule.zone:
        offset_hours = zone.fixed_offset / SECONDS_PER_HOUR
        text += f", on a clock like that of {zone.name}" if zone.name else f", in UTC{offset_hours:+g}"
    return text


def drop_postdated_rows(dataset: Dataset, panel: Panel) -> tuple[Dataset, list[Finding]]:
    """Drop the few rows of `dataset` that follow the end of its `panel`, since their dates are probably mistyped.

    Such a row would move the test set, the validation folds and the default horizon. A single series keeps its rows,
    since no other series shows that the gap is not an outage.

    Returns:
        The remaining rows, and a warning if any were dropped.
    """
    assert dataset.schema.time_spec is not None
    periods = panel.schedule.get_period_indices(dataset.times, dataset.schema.time_spec)
    last_period = find_last_period(periods)
    while last_period + 1 in periods:  # Some series have only reported sooner than the rest.
        last_period += 1
    count = int(np.count_nonzero(periods > last_period))
    if not count or dataset.is_sample:
        return dataset, []
    if _SeriesKeys(dataset, panel.entity_columns).count_series(panel.entity_columns) == 1:
        return dataset, []
    end_time = dataset.format_time(dataset.times[-count - 1])
    dropped_times = map(dataset.format_time, np.unique(dataset.times[-count:]))
    message = (
        f"Left out, as dated after the series end on {end_time}: {count:,} of the rows "
        f"({format_quoted_names(dropped_times, max_count=3)}). Correct any date that is mistyped."
    )
    return dataset[:-count], [Finding("rows-left-out", "warning", message, dataset.schema.time_spec.columns)]


def has_low_counts(dataset: Dataset, plan: Plan) -> bool:
    """Return whether `plan.target` in `dataset` has so few integers as to look like classes, but may be counts.

    Counts have more than two values. They start at 0, or else get rarer as they rise.
    """
    target = dataset.frame[plan.target]
    if plan.positive or plan.threshold or not target.dtype.is_numeric() or not is_class_like(target):
        return False
    values, row_counts = np.unique(target.to_numpy(), return_counts=True)
    return len(values) > 2 and bool(values[0] == 0 or (values[0] > 0 and 2 * row_counts[-1] < row_counts.max()))


def hash_series(frame: pl.DataFrame, entity: Sequence[str]) -> np.ndarray:
    """Return a uint64 hash of the `entity` columns for each row of `frame`, shape (row_count,).

    The hash may differ between versions of Polars, so do not store it.
    """
    return sum((_hash_values(frame[name], seed) for seed, name in enumerate(entity)), np.zeros(frame.height, np.uint64))


def _hash_values(column: pl.Series, seed: int) -> np.ndarray:
    """Hash each value, ignoring the case and surrounding spaces of text. `seed` differs between an entity's columns."""
    values = column.str.strip_chars().str.to_lowercase() if column.dtype == pl.String else column
    return pl.DataFrame({"seed": np.full(len(values), seed), "value": values}).hash_rows().to_numpy()


class _SeriesKeys:
    """Hashes of a dataset's candidate `columns`, which give the statistics of any entity made of those columns."""

    def __init__(self, dataset: Dataset, columns: Sequence[str]) -> None:
        self.dataset = dataset
        self.hashes = {name: _hash_values(dataset.frame[name], seed) for seed, name in enumerate(columns)}
        self.time_hashes = _hash_values(pl.Series(dataset.times), len(columns))
        self.time_count = len(np.unique(dataset.times))

    def count_series(self, entity: Sequence[str]) -> int:
        return pl.Series(self._hash_keys(entity, np.zeros_like(self.time_hashes))).n_unique()

    def compute_unique_fraction(self, entity: Sequence[str]) -> float:
        """Return the number of distinct pairs of series and time, per row."""
        return pl.Series(self._hash_keys(entity, self.time_hashes)).n_unique() / len(self.dataset)

    def compute_density(self, entity: Sequence[str]) -> float:
        """Return the number of rows per possible pair of series and time."""
        return len(self.dataset) / self.time_count / self.count_series(entity)

    def find_duplicates(self, entity: Sequence[str]) -> np.ndarray:
        """Return the indices of the rows that repeat the series and time of an earlier row."""
        return np.flatnonzero(~pl.Series(self._hash_keys(entity, self.time_hashes)).is_first_distinct().to_numpy())

    def is_unique(self, entity: Sequence[str]) -> bool:
        return self.compute_unique_fraction(entity) >= _MIN_UNIQUE_FRACTION

    def is_nearly_unique(self, entity: Sequence[str]) -> bool:
        """Return whether duplicates are few, or confined to a few periods. Sparse series have few by chance."""
        clean_fraction = 1 - len(np.unique(self.dataset.times[self.find_duplicates(entity)])) / self.time_count
        has_few_duplicates = (
            self.compute_unique_fraction(entity) >= _MIN_NEARLY_UNIQUE_FRACTION
            or clean_fraction >= _MIN_CLEAN_PERIOD_FRACTION
        )
        return has_few_duplicates and self.compute_density(entity) >= _HIGH_DENSITY

    def is_complete(self, entity: Sequence[str]) -> bool:
        """Return whether nearly every series has a row at every time."""
        return self.compute_density(entity) * self.compute_unique_fraction(entity) >= _MIN_COMPLETE_FRACTION

    def describe_row(self, entity: Sequence[str], index: int) -> str:
        values = [f"{name} {self.dataset.frame[name][int(index)]}".removesuffix(".0") for name in entity]
        return ", ".join([*values, self.dataset.format_time(self.dataset.times[index])])

    def _hash_keys(self, entity: Sequence[str], initial_hashes: np.ndarray) -> np.ndarray:
        return sum((self.hashes[name] for name in entity), initial_hashes)


def _select_latest_rows(dataset: Dataset) -> Dataset:
    """Return enough of the last rows to tell the series apart."""
    distinct_times = np.unique(dataset.times)
    start = max(distinct_times[-_MAX_EXAMINED_TIMES:][0], dataset.times[-_MAX_EXAMINED_ROWS:][0])
    start = min(start, distinct_times[-_MIN_EXAMINED_TIMES:][0])
    return dataset[int(np.searchsorted(dataset.times, start)) :]


def _list_input_names(dataset: Dataset, plan: Plan) -> tuple[str, ...]:
    """Return the inputs of the main table. Joined columns are excluded, so that a join does not change the entity."""
    excluded = {*plan.reserved_columns, *plan.drop, *dataset.schema.joined_columns}
    names = set(plan.inputs or dataset.schema.formats).intersection(dataset.frame.columns) - excluded
    return tuple(name for name in dataset.schema.formats if name in names)


def _list_key_columns(dataset: Dataset, plan: Plan) -> list[str]:
    """Return the inputs that may identify a series: those that hold labels or integers."""
    return [
        column.name
        for column in (dataset.frame[name] for name in _list_input_names(dataset, plan))
        if column.dtype == pl.Boolean or is_text_or_integer(column)
    ]


def _find_entity(keys: _SeriesKeys, declared_entity: tuple[str, ...], min_density: float) -> tuple[str, ...]:
    """Return columns that leave one row for each series and time, or come closest. `declared_entity` is preferred."""
    is_declared_valid = (
        bool(declared_entity)
        and set(declared_entity) <= keys.hashes.keys()
        and _MIN_ROWS_PER_SERIES * keys.count_series(declared_entity) <= len(keys.dataset)
    )
    if keys.is_unique(()):
        return declared_entity if is_declared_valid and keys.count_series(declared_entity) == 1 else ()
    if is_declared_valid and keys.is_unique(declared_entity):
        return declared_entity
    if is_declared_valid and keys.is_nearly_unique(declared_entity):
        # Duplicates that continue to the last period may be a new series, which another column distinguishes.
        last_duplicate_index = keys.find_duplicates(declared_entity)[-1]
        if keys.dataset.times[last_duplicate_index] < keys.dataset.times[-1]:
            return declared_entity
    entity = _select_entity_columns(keys, min_density)
    if is_declared_valid and not keys.is_unique(entity):
        return declared_entity
    return _prune_entity_columns(keys, entity)


def _select_entity_columns(keys: _SeriesKeys, min_density: float) -> tuple[str, ...]:
    """Add columns by greedy forward selection until rows are unique, keeping the density at `min_density` or more."""
    entity: tuple[str, ...] = ()
    candidates = list(keys.hashes)
    while not keys.is_unique(entity) and len(entity) < _MAX_ENTITY_COLUMNS:
        unique_fraction = keys.compute_unique_fraction(entity)
        candidates = [
            name
            for name in candidates
            if name not in entity
            and keys.compute_density((*entity, name)) >= min_density
            and keys.compute_unique_fraction((*entity, name)) > unique_fraction
        ]
        if not candidates:
            break
        entity += (max(candidates, key=lambda name: _score_entity_column(keys, entity, name)),)
    return entity


def _prune_entity_columns(keys: _SeriesKeys, entity: tuple[str, ...]) -> tuple[str, ...]:
    """Remove the columns that the others imply, or that distinguish a few duplicates by chance."""
    if keys.is_unique(entity):
        min_unique_fraction = _MIN_UNIQUE_FRACTION
    else:
        min_unique_fraction = keys.compute_unique_fraction(entity) - _MAX_CHANCE_GAIN
    for name in entity:
        other_columns = tuple(other for other in entity if other != name)
        if keys.compute_unique_fraction(other_columns) >= min_unique_fraction:
            entity = other_columns
    return entity


def _score_entity_column(keys: _SeriesKeys, entity: tuple[str, ...], name: str) -> tuple[float, bool, float]:
    """Return the sort key for adding column `name` to `entity`. Higher is better.

    It rewards unique rows and penalizes the series count, since a column such as a price makes rows unique by chance.
    A tie goes to text and then to smaller numbers, so that a store's id is preferred to its floor area.
    """
    extended = (*entity, name)
    column = keys.dataset.frame[name]
    magnitude = np.nan_to_num(column.abs().to_numpy()).max() if column.dtype.is_numeric() else 0
    score = keys.compute_unique_fraction(extended) ** 2 / keys.count_series(extended)
    return score, column.dtype == pl.String, -magnitude


def _are_series_staggered(dataset: Dataset, entity: tuple[str, ...], periods: np.ndarray) -> bool:
    """Return whether most series have a row every n-th period, as weekly series on different weekdays do."""
    frame = pl.DataFrame({"series": hash_series(dataset.frame, entity), "period": periods})
    gaps = frame.select(pl.col("period").diff().over("series")).to_series().drop_nulls().to_numpy()
    counts = np.bincount(gaps[gaps > 0], minlength=3)
    return bool(counts[2:].max() > MIN_REGULARITY * counts.sum())


def _describe_irregular_times(dataset: Dataset, plan: Plan) -> PanelProblem:
    """Return the problem of a dataset whose times follow no frequency."""
    latest_times = np.unique(dataset.times)[-4:]
    resembles_panel = False
    if len(dataset) >= 2 * len(np.unique(dataset.times)):
        keys = _SeriesKeys(_select_latest_rows(dataset), _list_key_columns(dataset, plan))
        entity = _find_entity(keys, plan.entity, _HIGH_DENSITY)
        resembles_panel = bool(entity) and keys.is_nearly_unique(entity) and keys.is_complete(entity)
    return PanelProblem(
        f"the times follow no regular frequency (the latest are {', '.join(map(dataset.format_time, latest_times))})",
        "Sum the rows by day, week or month. If they are regular but most periods have no row, train with {} or {}.",
        (("absent", "zero"), ("absent", "missing")),
        resembles_panel,
    )


def _describe_duplicates(keys: _SeriesKeys, plan: Plan, entity: tuple[str, ...]) -> PanelProblem:
    """Return the problem of a dataset in which `entity` leaves several rows for a series and time."""
    if unusable := [name for name in plan.entity if name not in keys.hashes]:
        return PanelProblem(
            f"the entity column {format_quoted_names(unusable)} is not an input that holds labels or integers",
            "Do not drop it, and read it as text with {}.",
            (("kinds", {unusable[0]: "text"}),),
            is_panel_like=True,
        )
    duplicate_fraction = 1 - keys.compute_unique_fraction(entity)
    is_declared = bool(entity) and entity == plan.entity
    return PanelProblem(
        f"{duplicate_fraction:.0%} of the latest rows repeat the {format_quoted_names([*entity, *plan.time])} "
        f"of another, such as {keys.describe_row(entity, keys.find_duplicates(entity)[-1])}",
        "Remove or sum the repeated rows, or name the columns that identify a series with {}.",
        (("entity", None),),
        is_panel_like=keys.is_complete(entity) and (duplicate_fraction <= 0.5 or is_declared),
    )
