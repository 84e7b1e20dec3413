"""Reads files, frames and databases into `RelatedTable`s, and merges newer rows into a model's stored tables.

The main table holds the target. A related table is a lookup, with one row per key, or is dated.
A self-join (`Join.is_context`) is a related table that is made of the main table's own rows, without their target.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.joins import Join
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.schema import Schema
from latewood.data.time_inference import apply_fitted_time_spec, fit_time_spec
from latewood.io.column_names import find_column_name
from latewood.io.options import ReadOptions
from latewood.io.read import ParsedTable, read_table
from latewood.relational.availability import compute_availability
from latewood.relational.columns import ColumnArray, ColumnArrayType, factorize_keys
from latewood.relational.identifiers import hash_identity_columns, list_identity_columns
from latewood.relational.merge import merge_batches, remove_rows
from latewood.relational.specs import RelatedTableSpec, add_table_name_to_errors
from latewood.relational.table import RelatedTable, RelatedTables


def parse_time_columns(
    table: ParsedTable, time_columns: tuple[str, ...], options: ReadOptions
) -> tuple[ParsedTable, Schema]:
    """Interpret some columns of a related table as its time.

    Args:
        table: The related rows.
        time_columns: The columns that together give each row's time. Empty for a lookup.
        options: The options with which `table` was read.

    Returns:
        `table` with those columns parsed, and its schema.
    """
    table.check_unambiguous(time_columns)
    table, time_spec = fit_time_spec(table, Plan("", time=time_columns), options)
    return table, Schema(table.formats, time_spec, table.has_header)


def create_related_table(table: ParsedTable, join: Join, options: ReadOptions) -> RelatedTable:
    """Index `table` by the key and the time of `join`, and store every other column that is not dropped.

    Args:
        table: The related rows. Those with no key, or no time in a dated table, are dropped.
        join: Names the key, the time and the dropped columns, and says when rows become available.
        options: The options with which `table` was read.

    Raises:
        LatewoodError: If a column that `join` names is missing, or a lookup has conflicting rows for one key.
    """
    excluded_names = {*join.key, *join.time, *join.drop}
    column_names = [name for name in table.formats if name not in excluded_names]
    _require_columns(table, _list_required_columns(join, column_names))
    table, schema = parse_time_columns(table, join.time, options)
    return _build_related_table(table.frame, join, schema, dict.fromkeys(column_names))


def read_related_batch(stored: RelatedTable, source: Any, options: ReadOptions) -> RelatedTable:
    """Read newer rows of a related table.

    Args:
        stored: The table whose join, schema and columns the rows must have.
        source: Files, a frame, records or a database.
        options: How to read `source`.

    Returns:
        Only the rows of `source`, with key codes that are independent of those of `stored`.
    """
    schema = stored.schema
    required_names = _list_required_columns(stored.join, stored.columns)
    optional_names = [name for name in list_identity_columns(stored.join, schema) if name not in required_names]
    table = read_table(source, options, schema.to_expected_schema("", required_names + optional_names))
    _require_columns(table, required_names)
    return _build_batch(stored, apply_fitted_time_spec(table, schema.time_spec).frame)


def merge_related_rows(related_tables: RelatedTables, specs: Sequence[RelatedTableSpec]) -> RelatedTables:
    """Return `related_tables` with the newer rows of `specs`. Rows for a table that adds no column are ignored."""
    table_by_name = {table.join.name: table for table in related_tables.tables}
    batches_by_name: dict[str, list[RelatedTable]] = {name: [] for name in table_by_name}
    for spec in specs:
        name = resolve_table_name(spec, related_tables)
        stored = table_by_name[name]
        # The columns of a lookup that is joined via another table are among that table's aggregates.
        is_used = any(join.aggregates for join in related_tables.joins if join.name in (name, stored.join.via))
        if is_used:
            with add_table_name_to_errors(name):
                batches_by_name[name].append(read_related_batch(stored, spec.source, spec.read_options))
    return RelatedTables(tuple(merge_batches(table, batches_by_name[name]) for name, table in table_by_name.items()))


def resolve_table_name(spec: RelatedTableSpec, related_tables: RelatedTables) -> str:
    """Return the name of the table in `related_tables` that `spec` has rows for, matched by name or else by columns.

    Raises:
        LatewoodError: If not exactly one table matches.
    """
    table_names = [join.name for join in related_tables.joins]
    if not table_names:
        raise LatewoodError("this model has no related tables.", "Give it the main rows alone.")
    if table_name := find_column_name(spec.name, table_names):
        return table_name
    column_names = read_table(spec.source, spec.read_options).frame.columns
    matches = [
        table
        for table in related_tables.tables
        if all(find_column_name(name, table.schema.formats) for name in column_names)
    ]
    if len(matches) != 1:
        raise LatewoodError(
            f'"{spec.name}" has neither the name nor the columns of just one related table.',
            f"In {format_argument('tables')}, give it the name of one of {format_quoted_names(table_names)}.",
        )
    return matches[0].join.name


def read_self_join_rows(related_tables: RelatedTables, source: Any, options: ReadOptions) -> RelatedTables:
    """Read main rows, and merge them into the self-joins that have aggregates.

    Args:
        related_tables: The model's related tables. If none is a self-join, they are returned and nothing is read.
        source: Rows of the main table: files, a frame, records or a database.
        options: How to read `source`.
    """
    return _map_self_joins(
        related_tables, lambda table: merge_batches(table, [read_related_batch(table, source, options)])
    )


def add_self_join_rows(related_tables: RelatedTables, frame: pl.DataFrame) -> RelatedTables:
    """Merge the parsed main rows in `frame` into the self-joins of `related_tables`."""
    return _map_self_joins(related_tables, lambda table: merge_batches(table, [_build_batch(table, frame)]))


def remove_self_join_rows(related_tables: RelatedTables, frame: pl.DataFrame) -> RelatedTables:
    """Remove the parsed main rows in `frame`, which an update displaced, from the self-joins of `related_tables`."""
    return _map_self_joins(related_tables, lambda table: remove_rows(table, _build_batch(table, frame)))


def _map_self_joins(related_tables: RelatedTables, transform: Callable[[RelatedTable], RelatedTable]) -> RelatedTables:
    if not any(join.is_context for join in related_tables.joins):
        return related_tables  # The same object, so that its cached properties survive.
    tables = (
        transform(table) if table.join.is_context and table.join.aggregates else table
        for table in related_tables.tables
    )
    return RelatedTables(tuple(tables))


def _list_required_columns(join: Join, column_names: Collection[str]) -> list[str]:
    """Return the columns that a source must have in order to store `column_names`."""
    mask_dates = [mask_date for name, mask_date in join.masked_until if name in column_names]
    return list(dict.fromkeys([*join.key, *join.time, *join.not_before, *column_names, *mask_dates]))


def _require_columns(table: ParsedTable, names: Sequence[str]) -> None:
    if missing_names := [name for name in names if name not in table.frame.columns]:
        raise LatewoodError(f"the rows lack {format_quoted_names(missing_names)}, which the model needs.", "Add them.")
    table.check_unambiguous(names)


def _build_batch(stored: RelatedTable, frame: pl.DataFrame) -> RelatedTable:
    """Return the parsed rows of `frame` as a table with the join, schema and column types of `stored`."""
    logical_types = {name: column.logical_type for name, column in stored.columns.items()}
    return _build_related_table(frame, stored.join, stored.schema, logical_types)


def _build_related_table(
    frame: pl.DataFrame, join: Join, schema: Schema, logical_types: Mapping[str, ColumnArrayType | None]
) -> RelatedTable:
    """Return the rows of `frame` that have a key and a time, as a sorted related table.

    Args:
        frame: Parsed rows with the key, the dates that `join` names, and the columns of `logical_types`.
        join: Says when each row and value becomes available.
        schema: The schema that was inferred from the table's first rows.
        logical_types: The type of each column to store, or None to infer it.
    """
    keys, inverse = factorize_keys([frame[name] for name in join.key], frame.height)
    distinct_keys = tuple(dict.fromkeys(key for key in keys if key is not None))
    code_by_key: dict[str | None, int] = {key: code for code, key in enumerate(distinct_keys)}
    key_codes = np.array([code_by_key.get(key, -1) for key in keys], np.int64)[inverse]
    columns = {
        name: ColumnArray.from_series(frame[name], schema.formats[name], logical_type)
        for name, logical_type in logical_types.items()
    }
    if not join.time:
        lookup = RelatedTable(join, schema, distinct_keys, key_codes, np.zeros(frame.height), columns)
        return _deduplicate_lookup(lookup.sort_valid_rows())
    timestamps, unmask_timestamps = compute_availability(frame, join, schema, logical_types)
    row_hashes = hash_identity_columns(frame, list_identity_columns(join, schema))
    table = RelatedTable(join, schema, distinct_keys, key_codes, timestamps, columns, unmask_timestamps, row_hashes)
    return table.sort_valid_rows()


def _deduplicate_lookup(lookup: RelatedTable) -> RelatedTable:
    """Keep the first row of each key. Raise if the rows of a key are not exact duplicates."""
    first_indices = lookup.find_lookup_indices(lookup.key_codes)
    for name, column in lookup.columns.items():
        first_values = column.values[first_indices]
        are_both_missing = np.isnan(column.values) & np.isnan(first_values)
        is_conflict = (column.values != first_values) & ~are_both_missing
        if is_conflict.any():
            key = lookup.distinct_keys[lookup.key_codes[is_conflict.argmax()]].replace("\t", ", ")
            raise LatewoodError(
                f'{format_quoted_names(lookup.join.key)} is "{key}" in several rows, which differ in "{name}".',
                f"Keep one row for each key, or in {format_argument('tables')} give the whole key or the table's time.",
            )
    return lookup.take_rows(np.unique(first_indices))
