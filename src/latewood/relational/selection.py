"""Feature selection among the candidate aggregates of related tables, and a check for a useful self-join.

Both use the cross-validated gain of `screening.py` on a subsample of the training rows. A candidate's source is the
related column from which it is computed. A runner-up has some gain, but forward selection did not use it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.joins import SELF_JOIN_NAME, Aggregate, Join
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_MEAN_YEAR
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.io.options import ColumnFormat
from latewood.relational.candidates import list_candidate_aggregates
from latewood.relational.columns import ColumnArray
from latewood.relational.screening import SCREENING_ROW_COUNT, BinnedGainScreener, bin_column, build_screening_targets
from latewood.relational.table import RelatedTable, RelatedTables, RowTimes

# Runners-up are added to the selection until it has this many columns, in all and from one source.
_MAX_SELECTED = 48
_MAX_SELECTED_PER_SOURCE = 3
_PRIORITY_LOOKUP_COLUMNS = 8  # The best lookup columns come before other runners-up.
_CANDIDATE_BATCH_SIZE = 400  # Candidates that are held as floats at once, to bound memory.

_MIN_SELF_JOIN_GAIN = 0.05  # As a fraction of the model's squared error.
_MIN_SELF_JOIN_ROWS = 500
_MAX_SELF_JOIN_COLUMNS = 20


class _Candidate(NamedTuple):
    join: Join
    aggregate: Aggregate

    @property
    def source_name(self) -> str:
        return self.join.get_source_name(self.aggregate)


def encode_dataset_keys(table: RelatedTable, dataset: Dataset) -> np.ndarray:
    """Return the index into `table.distinct_keys` of each row of `dataset`, or -1 if its key does not occur there."""
    return table.encode_key_columns([dataset.frame[name] for name in table.join.main_key], len(dataset))


def select_aggregates(related_tables: RelatedTables, train: Dataset, plan: Plan) -> dict[str, list[Aggregate]]:
    """Select the aggregates that explain the target beyond what the main table's own columns do.

    Args:
        related_tables: The tables, with all their columns.
        train: The training rows, in time order and without joined columns.
        plan: Names the target. An aggregate in its `drop` is excluded, and one that another setting names, such as
            `keep`, is always selected.

    Returns:
        The aggregates by table name. A table with none is absent.
    """
    sample = train.subsample_rows(SCREENING_ROW_COUNT)
    target = sample.frame[plan.target]
    is_classification = plan.task == "classification" or not target.dtype.is_numeric()
    screener = BinnedGainScreener(build_screening_targets(target, is_classification))

    candidates: dict[str, _Candidate] = {}
    bins_by_name: dict[str, np.ndarray] = {}
    key_count_by_lookup: dict[str, float] = {}
    for table in related_tables.directly_joined_tables:
        join = table.join
        aggregates = [
            aggregate
            for aggregate in list_candidate_aggregates(table, train.times[-1])
            if aggregate.name not in plan.drop and join.get_source_name(aggregate) not in plan.drop
        ]
        candidates |= {aggregate.name: _Candidate(join, aggregate) for aggregate in aggregates}
        screened = [aggregate for aggregate in aggregates if not _is_text_identifier(table, aggregate)]
        bins_by_name |= _bin_aggregates(table, screened, sample)
        if join.key:
            key_codes = encode_dataset_keys(table, sample)
            screener.register_join_keys((aggregate.name for aggregate in aggregates), key_codes)
            if not join.time:
                key_count_by_lookup[join.name] = len(np.unique(key_codes))

    def find_significant_tables(names: Iterable[str]) -> set[str]:
        table_names = set()
        for name in names:
            table_name = candidates[name].join.name
            if screener.is_significant(name, bins_by_name[name], key_count_by_lookup.get(table_name, np.inf)):
                table_names.add(table_name)
        return table_names

    # Lookups are ranked before the main table's key column explains their effect, since they also serve unseen keys.
    lookup_ranking = screener.rank_by_gain(
        {name: bins for name, bins in bins_by_name.items() if not candidates[name].join.time}
    )
    useful_tables = find_significant_tables(lookup_ranking)
    screener.select_and_residualize(_bin_main_columns(sample, plan))
    ranking = screener.rank_by_gain(bins_by_name)
    useful_tables |= find_significant_tables(ranking)
    useful_tables |= {join.name for join in related_tables.joins if not join.key}

    eligible_bins = {name: bins for name, bins in bins_by_name.items() if candidates[name].join.name in useful_tables}
    selected_names = set(screener.select_and_residualize(eligible_bins))
    runners_up = [*lookup_ranking[:_PRIORITY_LOOKUP_COLUMNS], *_interleave_by_window(ranking, candidates)]
    _add_runners_up(selected_names, [name for name in runners_up if name in eligible_bins], candidates)

    requested_names = {*plan.keep, *plan.one_hot, *plan.order, *plan.missing, *plan.entity, plan.trend_by}
    aggregates_by_table: dict[str, list[Aggregate]] = {}
    for name, candidate in candidates.items():
        if name in selected_names or name in requested_names:
            aggregates_by_table.setdefault(candidate.join.name, []).append(candidate.aggregate)
    return aggregates_by_table


def detect_self_join_gain(dataset: Dataset, residuals: np.ndarray, plan: Plan) -> list[Finding]:
    """Return a `context-would-help` note if an aggregate of earlier rows explains much of a model's error.

    Args:
        dataset: Validation rows, in time order.
        residuals: The model's errors on them. Shape (output_count, row_count).
        plan: The model's plan.
    """
    if plan.context or not plan.time or len(dataset) < _MIN_SELF_JOIN_ROWS:
        return []
    numeric_names = [
        name
        for name in plan.inputs
        if dataset.frame[name].dtype.is_numeric() and name not in dataset.schema.joined_columns
    ]
    columns = {
        name: ColumnArray.from_series(dataset.frame[name], ColumnFormat("number"), "number")
        for name in numeric_names[:_MAX_SELF_JOIN_COLUMNS]
    }
    join = Join(SELF_JOIN_NAME, time=plan.time, is_context=True)
    table = RelatedTable(join, dataset.schema, ("",), np.zeros(len(dataset), np.int64), dataset.times, columns)
    aggregates = [aggregate for aggregate in list_candidate_aggregates(table, np.inf) if aggregate.column]

    sample_indices = dataset.sample_indices(SCREENING_ROW_COUNT // 4)
    winsorized = np.clip(residuals, *np.quantile(residuals, [0.01, 0.99]))
    screener = BinnedGainScreener(winsorized[:, sample_indices])
    bins_by_name = _bin_aggregates(table, aggregates, dataset[sample_indices])
    ranking = screener.rank_by_gain(bins_by_name)
    gain = screener.compute_gain(bins_by_name[ranking[0]]) if ranking else 0.0
    if gain < _MIN_SELF_JOIN_GAIN:
        return []
    message = (
        f'"{ranking[0]}" explains {gain:.0%} of the validation error. '
        f"If earlier rows are available when you predict, pass {format_argument('context', True)}."
    )
    return [Finding("context-would-help", "note", message)]


def _bin_main_columns(dataset: Dataset, plan: Plan) -> dict[str, np.ndarray]:
    excluded_names = (plan.target, plan.known_at, *plan.time, *plan.drop)
    return {
        name: bin_column(ColumnArray.from_series(dataset.frame[name], column_format))
        for name, column_format in dataset.schema.formats.items()
        if name not in excluded_names
    }


def _bin_aggregates(table: RelatedTable, aggregates: Sequence[Aggregate], dataset: Dataset) -> dict[str, np.ndarray]:
    """Compute `aggregates` for the rows of `dataset`, and return their bins by name."""
    key_codes = encode_dataset_keys(table, dataset)
    row_times = RowTimes.from_dataset(dataset)
    bins_by_name: dict[str, np.ndarray] = {}
    for start in range(0, len(aggregates), _CANDIDATE_BATCH_SIZE):
        columns = table.compute_aggregates(aggregates[start : start + _CANDIDATE_BATCH_SIZE], key_codes, row_times)
        bins_by_name |= {name: bin_column(_convert_to_ages(column, dataset)) for name, column in columns.items()}
    return bins_by_name


def _convert_to_ages(column: ColumnArray, dataset: Dataset) -> ColumnArray:
    """Replace dates or years by their age at each row's time, up to a constant. Return other columns unchanged."""
    values = column.values[~np.isnan(column.values)]
    is_year = column.logical_type == "number" and len(values) > 0 and values.min() >= 1800 and values.max() <= 2100
    if not dataset.has_calendar or not (is_year or column.logical_type == "date"):
        return column
    seconds_per_unit = SECONDS_PER_MEAN_YEAR if is_year else 1
    return msgspec.structs.replace(column, values=dataset.times - column.values * seconds_per_unit)


def _is_text_identifier(table: RelatedTable, aggregate: Aggregate) -> bool:
    """Return whether the aggregate's column has a different label in nearly every row."""
    labels = table.columns[aggregate.column].labels if aggregate.column else ()
    return len(labels) > max(100, 0.9 * len(table.timestamps))


def _interleave_by_window(ranking: list[str], candidates: Mapping[str, _Candidate]) -> list[str]:
    """Reorder `ranking` round-robin by table and window, so that no single window fills the selection."""
    counts = Counter[tuple[str, float | None]]()
    rank_in_group = {}
    for name in ranking:
        group = (candidates[name].join.name, candidates[name].aggregate.days)
        counts[group] += 1
        rank_in_group[name] = counts[group]
    return sorted(ranking, key=rank_in_group.__getitem__)


def _add_runners_up(selected_names: set[str], runners_up: Sequence[str], candidates: Mapping[str, _Candidate]) -> None:
    """Add `runners_up` to `selected_names` in order, within the limits on all columns and on those of one source."""
    count_by_source = Counter(candidates[name].source_name for name in selected_names)
    for name in runners_up:
        if len(selected_names) >= _MAX_SELECTED:
            break
        source_name = candidates[name].source_name
        if name not in selected_names and count_by_source[source_name] < _MAX_SELECTED_PER_SOURCE:
            selected_names.add(name)
            count_by_source[source_name] += 1
