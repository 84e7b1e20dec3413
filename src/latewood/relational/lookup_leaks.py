"""Leakage checks for related tables. Each raises a `LatewoodError` that stops training.

A lookup has one row per key and no time, so an as-of join cannot protect it. It leaks if it has dates later than the
rows that it joins, or if a column is an aggregate of their target. Dated tables get the second check too.
"""

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset
from latewood.data.target_column import MIN_DOMINANT_FRACTION
from latewood.relational.availability import has_time_zone
from latewood.relational.periods import infer_row_spacing_seconds
from latewood.relational.screening import build_screening_targets
from latewood.relational.selection import encode_dataset_keys
from latewood.relational.table import RelatedTable, RelatedTables
from latewood.relational.table_views import TableView, iter_table_views
from latewood.relational.target_aggregates import find_target_aggregates

# Fewer late dates than this may be data-entry errors.
_MIN_LATER_FRACTION = 0.05
_MIN_LATER_ROWS = 5
_MIN_EARLIER_FRACTION = 0.05  # Of the dates that precede their row, in a column that may be the key's creation time.


def check_lookup_dates(lookup: RelatedTable, related_tables: RelatedTables, dataset: Dataset, plan: Plan) -> None:
    """Raise if dates in `lookup` are later than the rows that it joins.

    Args:
        lookup: A related table with no time.
        related_tables: All related tables. If `lookup` is joined via a dated one, its dates are compared with that
            table's times.
        dataset: The main rows, with whose times the dates are otherwise compared.
        plan: Its `keep` exempts a column. So does its `drop`, unless `lookup` has about one row per joined row and
            another of its columns is not dropped.
    """
    parent = related_tables.get_parent(lookup)
    if parent and parent.join.time:
        key_codes = lookup.encode_key_arrays([parent.columns[name] for name in lookup.join.main_key])
        times = parent.timestamps
    elif parent:
        parent_indices = parent.find_lookup_indices(encode_dataset_keys(parent, dataset))
        key_codes = lookup.encode_key_arrays(
            [parent.columns[name].take_rows(parent_indices) for name in lookup.join.main_key]
        )
        times = dataset.local_times
    else:
        key_codes = encode_dataset_keys(lookup, dataset)
        times = dataset.local_times
    lookup_indices = lookup.find_lookup_indices(key_codes)
    prefix = f"{parent.join.name}: {lookup.join.name}." if parent else f"{lookup.join.name}: "
    is_one_to_one = _is_one_to_one(lookup_indices)
    # Dropping the date of an event would leave its other columns to leak.
    is_event = is_one_to_one and any(prefix + name not in plan.drop for name in lookup.columns)
    for column_name, column in lookup.columns.items():
        name = prefix + column_name
        if column.logical_type != "date" or name in plan.keep or (name in plan.drop and not is_event):
            continue
        dates = (
            column.take_rows(lookup_indices).values
            if parent
            else _read_local_dates(lookup, column_name, lookup_indices, dataset)
        )
        if later_fraction := _compute_later_fraction(dates, times, is_one_to_one):
            remedy = f'If it dates the related rows, give time = "{column_name}" in {format_argument("tables")}. '
            if parent:
                remedy = "If it dates the related rows, add the main table's key to them and join them directly. "
            if not is_event:
                remedy += f"If only that date is recorded later, pass {format_argument('drop', name)}. "
            raise LatewoodError(
                f'"{name}" is later than {later_fraction:.0%} of the rows that it joins, '
                "so the lookup holds what is not known when you predict. [target-leak]",
                f"{remedy}If it is known in advance, pass {format_argument('keep', name)}.",
            )


def check_revised_dates(
    previous_tables: RelatedTables, related_tables: RelatedTables, dataset: Dataset, plan: Plan
) -> None:
    """Raise if a newer version of a lookup has moved a date to after the rows that it joins.

    Args:
        previous_tables: The related tables that the model stores.
        related_tables: Their newer versions, matched by name. Only lookups that join the main table are checked.
        dataset: The main rows. Only those whose key occurs in both versions count.
        plan: Its `keep` exempts a column from the check.
    """
    if not len(dataset) or not dataset.has_calendar:
        return
    previous_by_name = {table.join.name: table for table in previous_tables.tables}
    for lookup in related_tables.tables:
        previous = previous_by_name.get(lookup.join.name)
        if previous is None or previous is lookup or lookup.join.time or lookup.join.via or not lookup.columns:
            continue
        previous_indices = previous.find_lookup_indices(encode_dataset_keys(previous, dataset))
        lookup_indices = np.where(
            previous_indices >= 0, lookup.find_lookup_indices(encode_dataset_keys(lookup, dataset)), -1
        )
        for column_name, column in lookup.columns.items():
            name = f"{lookup.join.name}: {column_name}"
            if column.logical_type != "date" or name in plan.keep or column_name not in previous.columns:
                continue
            previous_dates = _read_local_dates(previous, column_name, previous_indices, dataset)
            previous_fraction = _compute_later_fraction(
                previous_dates, dataset.local_times, _is_one_to_one(lookup_indices)
            )
            dates = _read_local_dates(lookup, column_name, lookup_indices, dataset)
            later_fraction = _compute_later_fraction(dates, dataset.local_times, _is_one_to_one(lookup_indices))
            if later_fraction and not previous_fraction:  # Otherwise it was declared to be known in advance.
                raise LatewoodError(
                    f'"{name}" of the newer lookup is later than {later_fraction:.0%} of the rows that it joins. '
                    "[target-leak]",
                    "Give the table as it was before those rows. "
                    f"If that date is known in advance, pass {format_argument('keep', name)}.",
                )


def _is_one_to_one(lookup_indices: np.ndarray) -> bool:
    """Return whether nearly every main row joins a different lookup row, as each order has its own review."""
    return len(np.unique(lookup_indices[lookup_indices >= 0])) > 0.9 * int(np.sum(lookup_indices >= 0))


def _read_local_dates(
    lookup: RelatedTable, column_name: str, lookup_indices: np.ndarray, dataset: Dataset
) -> np.ndarray:
    """Return the dates of `column_name` at `lookup_indices`, on the local clock of `dataset`."""
    dates = lookup.columns[column_name].take_rows(lookup_indices).values
    zone = lookup.schema.formats[column_name].time_zone
    if zone and has_time_zone(dataset.schema):
        dates = dates - zone.get_utc_offsets(dates, is_local=True) + (dataset.local_times - dataset.times)
    return dates


def _compute_later_fraction(dates: np.ndarray, times: np.ndarray, is_one_to_one: bool) -> float:
    """Return the fraction of `dates` that are later than `times`, or 0 if those may be data-entry errors."""
    # A row that is dated by its day or year may itself be from any time in it.
    period = infer_row_spacing_seconds(times, np.zeros(len(times), np.int64))
    times = times[~np.isnan(dates)]
    dates = dates[~np.isnan(dates)]
    is_after_period = dates >= times + max(period, SECONDS_PER_DAY)
    midnight_count = np.sum(times % SECONDS_PER_DAY == 0)
    is_truncated = period >= SECONDS_PER_DAY or midnight_count >= MIN_DOMINANT_FRACTION * len(times)
    if is_truncated and not is_one_to_one and np.sum(dates < times) >= _MIN_EARLIER_FRACTION * len(dates):
        # A key's creation time precedes its later rows, and may lie within the day or month of its first.
        dates = np.where(is_after_period, dates, np.minimum(dates, times))
    later_count = np.sum(dates > times)
    min_count = max(_MIN_LATER_ROWS, _MIN_LATER_FRACTION * len(dates))
    next_day_count = np.sum(dates >= times + SECONDS_PER_DAY)
    previous_day_count = np.sum(dates < times // SECONDS_PER_DAY * SECONDS_PER_DAY)
    is_skewed_later = next_day_count > max(_MIN_LATER_ROWS, previous_day_count) and later_count > 0.01 * len(dates)
    if 2 * later_count > len(dates) or is_after_period.sum() >= min_count or is_skewed_later:
        return float(later_count / len(dates))
    return 0.0


def check_target_aggregates(related_tables: RelatedTables, dataset: Dataset, plan: Plan) -> None:
    """Raise if a column of a related table was computed from the target.

    Args:
        related_tables: The tables to check. Self-joins and tables with no key are skipped.
        dataset: Labeled main rows, in time order.
        plan: Names the target and the task. Its `keep` and `drop` exempt columns from the check.
    """
    target = dataset.frame[plan.target]
    for table in related_tables.directly_joined_tables:
        if not table.join.key or not table.columns or table.join.is_context:
            continue
        for view in iter_table_views(table, dataset, target):
            check_view(view, target, plan)


def check_view(view: TableView, target: pl.Series, plan: Plan) -> None:
    """Raise if a column of `view` was computed from `target`.

    Args:
        view: A related table's columns, with one row for each group of main rows.
        target: The label of each main row, in time order and aligned with `view.row_indices`.
        plan: Names the target and the task. Its `keep` and `drop` exempt columns from the check.
    """
    if target.dtype.is_numeric() and plan.task != "classification":
        target_matrix = target.cast(pl.Float64).to_numpy()[None]
    else:
        target_matrix = build_screening_targets(target, is_classification=True)
        if target.n_unique() == 2:  # A sum or a maximum differs by which class it counts.
            target_matrix = np.vstack([target_matrix, 1 - target_matrix])
    columns = {f"{view.name}: {name}": column for name, column in view.columns.items() if column.logical_type != "date"}
    names = [name for name in columns if name not in (*plan.drop, *plan.keep)]
    statistic_by_name: dict[str, str] = {}
    for values in target_matrix:
        statistic_by_name = find_target_aggregates(columns, names, view.row_indices, values) | statistic_by_name
    if statistic_by_name:
        names = [name for name in names if name in statistic_by_name]
        argument_value = names[0] if len(names) == 1 else names
        remedy = f"Pass {format_argument('drop', argument_value)}"
        if plan.tables:  # Its columns are already chosen.
            remedy = (
                "Give the table as it was before those rows, "
                f"or train a new plan with {format_argument('drop', argument_value)}"
            )
        raise LatewoodError(
            f'{format_quoted_names(names)} follows the {statistic_by_name[names[0]]} of "{plan.target}" by '
            f"{format_quoted_names(view.group_columns)} or a coarser group, each row's own and later values included. "
            "[target-leak]",
            f"{remedy}: latewood computes such statistics from earlier rows itself. "
            f"If it was fixed before those rows, pass {format_argument('keep', argument_value)}.",
        )
