"""Presents a related table as lookups, so that the leakage check can compare its columns with the target.

In a view, each row is read by one group of main rows, and may be an aggregate of their target. A lookup is its own
view. A dated table is viewed by version, if its rows have end dates, and as sums by key and by finer groups. Its
masked columns, which are null until a later date of their row, are omitted.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latewood.data.dataset import Dataset
from latewood.io.column_names import find_column_name, normalize_column_name
from latewood.relational.columns import ColumnArray, factorize_keys
from latewood.relational.selection import encode_dataset_keys
from latewood.relational.table import RelatedTable, RowTimes

# The fraction of main rows that must follow their group's last related row. In an up-to-date table, few do.
_MIN_LATER_ROW_FRACTION = 0.05
_ROUNDING_TOLERANCE = 1e-4  # Relative, for totals that were rounded.
_MAX_PIVOT_LABELS = 50  # A text column with more labels is unlikely to have been pivoted.
_MAX_GROUPED_ROWS = 1_000_000  # A larger table is summed by its key only, to bound the cost.


@dataclass(frozen=True)
class TableView:
    """The columns of a related table, with one row for each group of main rows.

    Attributes:
        name: The related table's name.
        group_columns: The main table's columns that define the groups.
        columns: The values for each group, by column name.
        row_indices: For each main row, the row of `columns` that it reads, or -1.
    """

    name: str
    group_columns: tuple[str, ...]
    columns: Mapping[str, ColumnArray]
    row_indices: np.ndarray


def view_lookup(lookup: RelatedTable, key_codes: np.ndarray) -> TableView:
    """Return `lookup` as it is, for the main rows whose keys have these `key_codes`."""
    return TableView(lookup.join.name, lookup.join.main_key, lookup.columns, lookup.find_lookup_indices(key_codes))


def iter_table_views(table: RelatedTable, dataset: Dataset, target: pl.Series) -> Iterator[TableView]:
    """Yield a view of `table` for each grouping of the main rows by which it may aggregate the target.

    Args:
        table: A related table that is joined on a key.
        dataset: The main rows.
        target: The label of each row of `dataset`.
    """
    key_codes = encode_dataset_keys(table, dataset)
    if not table.join.time:
        view = view_lookup(table, key_codes)
        yield view
        yield from _iter_pivot_views(view, dataset)
    elif len(table.timestamps):
        as_of = table.align_row_times(RowTimes.from_dataset(dataset))
        if table.join.end:
            yield _build_version_view(table, key_codes, as_of)
        yield from _iter_total_views(table, dataset, key_codes, as_of, target)


def _iter_pivot_views(view: TableView, dataset: Dataset) -> Iterator[TableView]:
    """Yield the columns that are named for a label, such as `spend_toys`, with the main rows that have that label."""
    padded_names = {
        name: f" {normalize_column_name(name)} "
        for name, column in view.columns.items()
        if column.logical_type == "number"
    }
    for column in dataset.drop_joined_columns().frame if padded_names else ():
        if column.dtype != pl.String or column.n_unique() > _MAX_PIVOT_LABELS:
            continue
        for label in column.drop_nulls().unique(maintain_order=True):
            columns = {
                name: view.columns[name]
                for name in padded_names
                if f" {normalize_column_name(label)} " in padded_names[name]
            }
            if columns:
                row_indices = np.where(column.eq_missing(label).to_numpy(), view.row_indices, -1)
                yield TableView(view.name, (*view.group_columns, column.name), columns, row_indices)


def _build_version_view(table: RelatedTable, key_codes: np.ndarray, as_of: np.ndarray) -> TableView:
    """Return the unmasked columns of `table`, with the latest row of its key that each main row can read."""
    versions = pl.DataFrame({"code": table.key_codes, "time": table.timestamps}).with_row_index("version").sort("time")
    readers = pl.DataFrame({"code": key_codes, "time": as_of}).with_row_index("row").sort("time")
    matches = readers.join_asof(versions, on="time", by="code", allow_exact_matches=False, check_sortedness=False)
    row_indices = matches.sort("row")["version"].cast(pl.Int64).fill_null(-1).to_numpy()
    return TableView(table.join.name, table.join.main_key, _get_unmasked_columns(table), row_indices)


def _iter_total_views(
    table: RelatedTable, dataset: Dataset, key_codes: np.ndarray, as_of: np.ndarray, target: pl.Series
) -> Iterator[TableView]:
    """Yield the sums of `table` by its key, alone and with the columns that `dataset` also has."""
    main_names = list(dataset.schema.drop_joined_columns().formats)
    main_name_by_name = {
        name: main_name
        for name, column in _get_unmasked_columns(table).items()
        if len(table.timestamps) <= _MAX_GROUPED_ROWS
        and column.logical_type != "date"
        and not (column.values % 1 > 0).any()
        if (main_name := find_column_name(name, main_names))
    }
    for names in dict.fromkeys([(), *((name,) for name in main_name_by_name), tuple(main_name_by_name)]):
        related_groups = table.key_codes
        main_groups = key_codes
        for name in names:
            related_groups, main_groups = _split_groups(
                related_groups, main_groups, table.columns[name].to_series(name), dataset.frame[main_name_by_name[name]]
            )
        last_times = np.full(max(related_groups.max(), main_groups.max(initial=0)) + 1, np.nan)
        np.fmax.at(last_times, related_groups, table.timestamps)
        # Only rows that follow all of their group's related rows count: a total of earlier rows is no leak.
        is_after_last_row = (key_codes >= 0) & (as_of > last_times[main_groups])
        if is_after_last_row.sum() < _MIN_LATER_ROW_FRACTION * len(key_codes):
            continue
        view = TableView(
            name=table.join.name,
            group_columns=(*table.join.main_key, *(main_name_by_name[name] for name in names)),
            columns=_sum_groups(table, related_groups, len(last_times), names),
            row_indices=np.where(is_after_last_row, main_groups, -1),
        )
        yield view
        if target.dtype.is_numeric():
            yield _build_exact_total_view(view, main_groups, np.nan_to_num(target.cast(pl.Float64).to_numpy()))


def _build_exact_total_view(view: TableView, groups: np.ndarray, target: np.ndarray) -> TableView:
    """Return the columns of `view` that equal the sum of `target` in most `groups`, the earlier rows included."""
    read_groups = np.unique(view.row_indices[(view.row_indices >= 0) & (target != 0)])
    is_read = np.isin(groups, read_groups)
    sums = np.bincount(groups[is_read], target[is_read])[read_groups]
    columns = {
        name: column
        for name, column in view.columns.items()
        if 2 * np.isclose(column.values[read_groups], sums, rtol=_ROUNDING_TOLERANCE).sum() > len(sums)
    }
    return replace(view, columns=columns, row_indices=np.where(is_read, groups, -1))


def _split_groups(
    related_groups: np.ndarray, main_groups: np.ndarray, related_column: pl.Series, main_column: pl.Series
) -> list[np.ndarray]:
    """Return both arrays of group indices, each group split by the values of a column that both tables have."""
    code_by_value: dict[str | None, int] = {}
    value_codes = []
    for column in (related_column, main_column):
        keys, inverse = factorize_keys([column], len(column))
        value_codes.append(
            np.array([code_by_value.setdefault(key, len(code_by_value)) for key in keys], np.int64)[inverse]
        )
    pair_codes = np.append(related_groups, main_groups) * len(code_by_value) + np.concatenate(value_codes)
    return np.split(np.unique(pair_codes, return_inverse=True)[1], [len(related_groups)])


def _sum_groups(
    table: RelatedTable, groups: np.ndarray, group_count: int, excluded_names: Sequence[str]
) -> dict[str, ColumnArray]:
    """Return each numeric column's sum in each of `groups`, or null where it has no value."""
    sums = {}
    for name, column in _get_unmasked_columns(table).items():
        if column.logical_type == "number" and name not in excluded_names:
            has_value = np.bincount(groups, ~np.isnan(column.values), group_count) > 0
            totals = np.bincount(groups, np.nan_to_num(column.values), group_count)
            sums[name] = ColumnArray("number", np.where(has_value, totals, np.nan))
    return sums


def _get_unmasked_columns(table: RelatedTable) -> dict[str, ColumnArray]:
    return {name: column for name, column in table.columns.items() if name not in table.mask_date_by_column}
