"""Selects a table's row key: the columns by which an incremental update matches new rows with stored ones.

The key is declared by the user or inferred from the rows. In a panel, which is a set of time series on one schedule,
it is the entity columns that name a series, and the time.
"""

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.id_inference import MIN_NON_NULL_FRACTION, MIN_UNIQUE_FRACTION, infer_id_column
from latewood.data.row_ids import has_rounded_ids, normalize_case_and_spaces
from latewood.data.schema import Schema
from latewood.data.timeseries.panel import find_panel
from latewood.data.value_hashing import hash_times
from latewood.model.row_hashes import BOOLEAN_DIGITS, NO_KEY, RowHasher, RowKey, hash_row_keys

_BOOLEAN_SAMPLE_SIZE = 2000  # The latest non-null values from which a text column is inferred to be boolean.
_MAX_BOOLEAN_DISTINCT_COUNT = 3  # True, false, and a word for unknown.
_MIN_CHANCE_DUPLICATE_RATIO = 10  # Of the duplicates that random events would have to those that a panel key has.


def build_row_hasher(schema: Schema, plan: Plan, key: RowKey, dataset: Dataset | None) -> RowHasher:
    """Return a hasher of the columns that a model of `plan` reads.

    Args:
        schema: The table's columns. Those of related tables are not hashed.
        plan: The model's configuration.
        key: The row key.
        dataset: Rows from which to infer further boolean columns, or None to use only `schema`.
    """
    read_columns = {*plan.inputs, plan.group}
    for join in plan.tables:
        if join.aggregates and not join.via:
            read_columns.update(join.main_key)
        if join.is_context:
            read_columns.update(aggregate.column for aggregate in join.aggregates)
    formats = schema.drop_joined_columns().formats
    input_columns = tuple(name for name in formats if name in read_columns)
    label_columns = tuple(filter(None, [plan.weight, plan.known_at]))
    boolean_columns = tuple(
        name
        for name, column_format in formats.items()
        if column_format.logical_type == "boolean"
        or (dataset and name in dataset.frame.columns and _is_boolean(dataset.frame[name]))
    )
    return RowHasher(key, input_columns, label_columns, boolean_columns)


def select_row_key(dataset: Dataset, plan: Plan) -> RowKey:
    """Return the row key of `dataset`.

    It is the first that applies of: `plan.id`, a panel's entity and time, an id column and the time, or no columns.
    """
    if plan.id:
        return RowKey("declared", plan.id, plan.entity)
    schema = dataset.schema
    if schema.time_spec and (panel := find_panel(dataset, plan)):
        key = RowKey("panel", (*panel.entity_columns, *plan.time), panel.entity_columns)
        has_exact_entities = all(
            name not in schema.joined_columns and not has_rounded_ids(dataset.frame[name])
            for name in key.entity_columns
        )
        if has_exact_entities and _is_panel_key(dataset, key):
            return key
    excluded_columns = {*plan.reserved_columns, *schema.joined_columns}
    candidates = [name for name in schema.formats if name in dataset.frame.columns and name not in excluded_columns]
    if id_column := infer_id_column(dataset.frame, candidates, has_time=bool(schema.time_spec)):
        return RowKey("id column", (id_column, *plan.time))
    return RowKey()


def describe_row_key(key: RowKey) -> Finding:
    """Return a note that says how an update matches rows by `key`."""
    origins = {"declared": "as declared", "panel": "inferred from the series", "id column": "inferred from unique ids"}
    if key.origin == "none":
        message = "Rows have no key, so an update skips repeated rows and appends later ones, but corrects none."
    else:
        message = f"An update matches rows by {format_quoted_names(key.columns)}, {origins[key.origin]}."
    hint = "" if key.origin == "declared" else f" To declare the key, pass {format_argument('id')}."
    return Finding("row-key", "note", message + hint)


def _is_panel_key(dataset: Dataset, key: RowKey) -> bool:
    """Return whether the entity and time in `key` are unique by design.

    Sparse events also seldom have the same entity and time, so duplicates must be far rarer than they are by chance.
    """
    key_hashes = hash_row_keys(dataset, key)
    has_key = key_hashes != NO_KEY
    timestamps = dataset.times[has_key]
    key_hashes = key_hashes[has_key]
    row_count = len(key_hashes)
    if row_count <= MIN_NON_NULL_FRACTION * len(dataset):
        return False
    duplicate_count = row_count - len(np.unique(key_hashes))
    series_count = len(np.unique(key_hashes - hash_times(timestamps)))
    # The expected number of colliding pairs, as in the birthday problem.
    chance_duplicate_count = row_count**2 / (2 * series_count * len(np.unique(timestamps)))
    is_nearly_unique = duplicate_count <= (1 - MIN_UNIQUE_FRACTION) * row_count
    return is_nearly_unique and _MIN_CHANCE_DUPLICATE_RATIO * (duplicate_count + 1) <= chance_duplicate_count


def _is_boolean(column: pl.Series) -> bool:
    if column.dtype != pl.String:
        return column.dtype == pl.Boolean
    sample = normalize_case_and_spaces(column.drop_nulls().tail(_BOOLEAN_SAMPLE_SIZE))
    is_mostly_boolean = 2 * sample.is_in(list(BOOLEAN_DIGITS)).sum() > len(sample)
    return is_mostly_boolean and sample.n_unique() <= _MAX_BOOLEAN_DISTINCT_COUNT
