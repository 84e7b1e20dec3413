"""Related tables in multi-step forecasts, where related rows after the forecast origin do not exist yet.

Training delays related rows by the horizon, so that the score is one that a forecast can reach. A table that is known
in advance or at the same time, such as a calendar, may instead get its later rows from the future file: the user's
table of inputs for the periods to forecast. A table is stale for a main row that lies past the table's end.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset
from latewood.data.read_counts import ReadCounts
from latewood.data.schema import Schema
from latewood.data.timeseries.panel import find_panel
from latewood.data.timeseries.schedule import build_time_columns
from latewood.io.options import ColumnFormat
from latewood.relational.merge import is_keyed_by_time
from latewood.relational.sources import add_self_join_rows, merge_related_rows
from latewood.relational.specs import RelatedTableSpec
from latewood.relational.table import RelatedTable, RelatedTables, compute_row_times

_PERIOD_COUNT_TOLERANCE = 0.1  # In periods, so that a horizon of 30 days counts as a month.


def compute_horizon_delay(dataset: Dataset, plan: Plan) -> float:
    """Return the seconds by which related rows are delayed, so that no period of a forecast reads past its origin.

    That is the horizon less one period, if `plan` declares a horizon and `dataset` is a panel (series on one regular
    schedule) with a numeric target. Otherwise it is 0.
    """
    target = dataset.frame[plan.target]
    is_regression = plan.task != "classification" and target.dtype.is_numeric() and target.n_unique() > 2
    if not plan.horizon_days or not is_regression:
        return 0.0
    panel = find_panel(dataset, plan)
    if not panel:
        return 0.0
    period_count = int(plan.horizon_days * SECONDS_PER_DAY / panel.period_seconds + _PERIOD_COUNT_TOLERANCE)
    return max(period_count - 1, 0) * panel.period_seconds


def get_future_related_formats(related_tables: RelatedTables, main_schema: Schema) -> dict[str, ColumnFormat]:
    """Return the format of each column of `related_tables` that a future file may supply.

    A name that `main_schema`, the main table's schema, also has is excluded.
    """
    return {
        name: table.schema.formats[name]
        for table in related_tables.tables
        for name in _list_future_columns(table, main_schema)
    }


def add_future_related_rows(related_tables: RelatedTables, future: pl.DataFrame, main_schema: Schema) -> RelatedTables:
    """Return `related_tables` with rows from a future file, for each table of which the file has a column.

    Args:
        related_tables: The model's related tables.
        future: The parsed future file, with the time and the keys named as in the main table.
        main_schema: The main table's schema.

    Raises:
        LatewoodError: If `future` has only some of a table's columns, or conflicting values for one key and time.
    """
    specs = [
        RelatedTableSpec(table.join.name, _extract_related_rows(table, future, main_schema))
        for table in related_tables.tables
        if set(_list_future_columns(table, main_schema)) & set(future.columns)
    ]
    return merge_related_rows(related_tables, specs) if specs else related_tables


def add_forecast_related_columns(
    frame: pl.DataFrame, related_tables: RelatedTables, main_schema: Schema, counts: ReadCounts
) -> pl.DataFrame:
    """Return `frame` with the columns that `related_tables` add to it.

    Args:
        frame: The parsed rows to forecast. In a self-join, each also reads the earlier ones.
        related_tables: The model's related tables.
        main_schema: The main table's schema.
        counts: Updated with the number of rows past the end of each table that is known in advance.

    Raises:
        LatewoodError: If rows lie past the end of any other table.
    """
    related_tables = add_self_join_rows(related_tables, frame)
    row_times = compute_row_times(frame, main_schema)
    stale_row_counts = related_tables.count_stale_rows(row_times)
    stale_tables = [
        table for table in related_tables.tables if table.join.name in stale_row_counts and table.join.known != "always"
    ]
    if stale_tables:
        is_covered = np.all(
            [table.align_row_times(row_times) <= table.stale_after_timestamp for table in stale_tables], axis=0
        )
        raise _build_missing_rows_error(stale_tables, len(np.unique(row_times.utc_seconds[is_covered])))
    counts.stale_row_counts += stale_row_counts
    return frame.with_columns(related_tables.compute_joined_columns(frame, row_times))


def _list_future_columns(table: RelatedTable, main_schema: Schema) -> list[str]:
    """Return the columns of `table` that a main row reads at its own time, except names that the main table has."""
    join = table.join
    if not join.time or join.known == "before" or join.is_context or join.via:
        return []
    return [name for name in table.columns if name not in main_schema.formats]


def _extract_related_rows(table: RelatedTable, future: pl.DataFrame, main_schema: Schema) -> pl.DataFrame:
    """Return the distinct rows that `future` has for `table`, under that table's column names."""
    join = table.join
    if missing_names := [name for name in (*join.main_key, *table.columns) if name not in future.columns]:
        raise LatewoodError(
            f'{format_argument("future")} has a column of the related table "{join.name}", but lacks '
            f"{format_quoted_names(missing_names)}.",
            f"Give all of them, or none there and the table's later rows with {format_argument('join')}.",
        )
    # A row with only nulls stands for no related row, as on a day with no event.
    has_value = np.any([future[name].is_not_null().to_numpy() for name in table.columns], axis=0)
    has_time = ~np.isnan(compute_row_times(future, main_schema).utc_seconds)
    future = future.filter(has_value & has_time)

    time_spec = table.schema.time_spec
    assert time_spec is not None
    timestamps = compute_row_times(future, main_schema).truncate_to_resolution(join)
    is_local = join.local or join.grain in ("day", "month", "year")
    time_columns = build_time_columns(timestamps, replace(time_spec, zone=None) if is_local else time_spec)
    key_columns = [future[main_name].alias(name) for name, main_name in zip(join.key, join.main_key, strict=True)]
    identity_columns = [*key_columns, *(time_columns[name] for name in time_spec.columns)]
    rows = pl.DataFrame([*identity_columns, *(future[name] for name in table.columns)]).unique(maintain_order=True)
    if is_keyed_by_time(table) and rows[:, : len(identity_columns)].is_duplicated().any():
        raise LatewoodError(
            f"{format_argument('future')} has rows that differ for one "
            f'{format_quoted_names([*join.key, *join.time])} of the related table "{join.name}".',
            f"Make their {format_quoted_names(table.columns)} agree.",
        )
    return rows


def _build_missing_rows_error(stale_tables: list[RelatedTable], covered_period_count: int) -> LatewoodError:
    remedy = f"If those rows exist, give them with {format_argument('join')}. "
    if covered_period_count:
        remedy += f"Or forecast no further than {format_argument('horizon', covered_period_count)}. "
    if all(table.join.known == "before" for table in stale_tables):
        remedy += (
            f"Or train again with a longer delay in {format_argument('tables')}, "
            'such as delay = "8w" to forecast 8 weeks.'
        )
    else:
        remedy += "Or train again without that table."
    table_names = format_quoted_names([table.join.name for table in stale_tables])
    return LatewoodError(
        f"the forecast needs later rows of the related table {table_names} than the model has. "
        "It was scored with such rows, and would be less accurate without them.",
        remedy,
    )
