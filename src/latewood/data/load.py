"""Load a file, frame or database table as a `Dataset` of the rows that have a label and a time.

A plan is a model's configuration. Here it names the target and the time, id and weight columns. Training data has its
schema inferred. Test data and new rows are read with that schema, which is passed as `reference_schema`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.joins import SELF_JOIN_NAME
from latewood.core.config.plan import COLUMN_LIST_SETTINGS, COLUMN_SETTINGS, Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.data.dataset import Dataset, sort_by_time
from latewood.data.file_overlap import OVERLAP_REASON, find_file_overlap
from latewood.data.invalid_classes import infer_classes, remove_invalid_classes
from latewood.data.row_ids import SUPERSEDED_REASON, build_id_frame, check_id_uniqueness, find_superseded_rows
from latewood.data.schema import Schema
from latewood.data.sort_keys import compute_stratified_sort_keys
from latewood.data.target_column import parse_labels, parse_target_column
from latewood.data.time_index import TimeSpec, is_date_sentinel
from latewood.data.time_inference import apply_fitted_time_spec, fit_time_spec
from latewood.data.timestamp_outliers import find_timestamp_outliers
from latewood.data.unreadable_labels import find_unreadable_labels
from latewood.data.weights import parse_sample_weight
from latewood.io.column_names import find_column_name, resolve_column_name
from latewood.io.options import ReadOptions
from latewood.io.read import ParsedTable, read_table

MIN_ROW_COUNT = 30  # Of training data.

_MAX_LISTED_DATES = 3


class LoadedDataset(NamedTuple):
    """The result of `read_dataset`.

    Attributes:
        dataset: The valid rows, sorted by time, or shuffled if they have no time.
        plan: The plan, with its column names as the table has them.
        dropped_row_counts: The number of other rows, by reason.
    """

    dataset: Dataset
    plan: Plan
    dropped_row_counts: Counter[str]


class SourceRows(NamedTuple):
    """The result of `read_source_rows`.

    Attributes:
        dataset: Every row, in the source's order, including those with no label or time.
        plan: The plan, with its column names as the table has them.
        valid_mask: Whether each row has a label and a valid time.
        unreadable_label_mask: Whether each row's label is unparseable, so that it replaces no earlier row of its id.
        dropped_row_counts: The number of rows that were skipped in reading or are not in `valid_mask`, by reason.
        file_row_counts: The number of rows from each file.
    """

    dataset: Dataset
    plan: Plan
    valid_mask: np.ndarray
    unreadable_label_mask: np.ndarray
    dropped_row_counts: Counter[str]
    file_row_counts: list[int]


def read_dataset(
    source: Any,
    plan: Plan,
    options: ReadOptions,
    reference_schema: Schema | None = None,
    optional_columns: Sequence[str] = (),
    related_table_names: Sequence[str] = (),
) -> LoadedDataset:
    """Read the rows that have a label and a time, deduplicate them, and sort them.

    With `plan.id`, only the last version of each id remains. Without it, rows that overlapping files share count once.

    Args:
        source: Anything that `read_table` accepts.
        plan: Names the target and the other special columns.
        options: Overrides for reading.
        reference_schema: The training data's schema, or None to infer one.
        optional_columns: Columns in `plan.drop` that this table need not have, since an earlier plan dropped them.
        related_table_names: The tables to be joined later, whose columns `plan` may already name.

    Raises:
        LatewoodError: If too few rows remain, or `plan.id` does not identify the training rows.
    """
    source_rows = read_source_rows(source, plan, options, reference_schema, optional_columns, related_table_names)
    dataset = source_rows.dataset
    plan = source_rows.plan
    is_valid = source_rows.valid_mask
    has_unreadable_label = source_rows.unreadable_label_mask
    dropped_row_counts = source_rows.dropped_row_counts
    file_row_counts = source_rows.file_row_counts
    del source_rows  # Lets the unfiltered rows be freed before the sort.
    if plan.id:
        is_duplicate = find_superseded_rows(build_id_frame(dataset, plan.id, has_unreadable_label)) & is_valid
        dropped_row_counts[SUPERSEDED_REASON] = int(is_duplicate.sum())
        if not reference_schema:
            check_id_uniqueness(plan.id, dropped_row_counts[SUPERSEDED_REASON], len(dataset))
    else:
        is_duplicate = _find_overlapping_rows(dataset, file_row_counts) & is_valid
        dropped_row_counts[OVERLAP_REASON] = int(is_duplicate.sum())
    is_valid = is_valid & ~is_duplicate
    if not is_valid.all():
        dataset = dataset[np.flatnonzero(is_valid)]

    min_row_count = 1 if reference_schema else MIN_ROW_COUNT
    if len(dataset) < min_row_count:
        time_clause = " and a time" if dataset.schema.time_spec else ""
        raise LatewoodError(
            f'{len(dataset)} rows have a value in "{plan.target}"{time_clause}, '
            f"and latewood needs at least {min_row_count}.",
            f"Give it more rows, or check {format_argument('target')}.",
        )
    if not dataset.is_temporal:
        dataset = replace(dataset, times=compute_stratified_sort_keys(dataset.frame, plan))
    return LoadedDataset(sort_by_time(dataset), plan, +dropped_row_counts)  # Unary plus omits counts of 0.


def read_source_rows(
    source: Any,
    plan: Plan,
    options: ReadOptions,
    reference_schema: Schema | None,
    optional_columns: Sequence[str] = (),
    related_table_names: Sequence[str] = (),
    is_complete_table: bool = True,
) -> SourceRows:
    """Read every row of `source` in its original order, and flag the valid ones.

    Args:
        source: Anything that `read_table` accepts.
        plan: Names the target and the other special columns.
        options: Overrides for reading.
        reference_schema: The training data's schema, or None to infer one.
        optional_columns: Columns in `plan.drop` that this table need not have, since an earlier plan dropped them.
        related_table_names: The tables to be joined later, whose columns `plan` may already name.
        is_complete_table: Whether `source` is the entire table. Outlier timestamps are detected only if it is.

    Raises:
        LatewoodError: If the table is empty, lacks a column, or has an ambiguous format in a column that is used.
    """
    expected_schema = reference_schema.to_expected_schema(plan.target) if reference_schema else None
    table = read_table(source, options, expected_schema)
    if reference_schema:
        _check_required_columns(table, reference_schema, plan)
    plan = _resolve_dropped_columns(plan, table.frame.columns, optional_columns)
    if not reference_schema:
        plan = resolve_plan_columns(plan, table.frame.columns, related_table_names)
    if table.frame.is_empty():
        raise LatewoodError("the table has a header and no rows.", "Give a file with rows below its header.")
    table.check_unambiguous(_list_used_columns(plan, table.frame.columns))

    if reference_schema:
        schema = reference_schema
        table = apply_fitted_time_spec(table, schema.time_spec)
    else:
        table, time_spec = fit_time_spec(parse_target_column(table, plan, options), plan, options)
        schema = Schema(table.formats, time_spec, table.has_header)
    target_format = schema.formats[plan.target]
    labels = parse_labels(table.frame[plan.target], plan, target_format)
    if not reference_schema:
        schema = msgspec.structs.replace(schema, classes=infer_classes(labels, plan))
    labels, invalid_class_counts = remove_invalid_classes(labels, schema.classes, plan, target_format)

    times = _compute_row_times(table.frame, schema.time_spec, plan)
    is_temporal = bool(schema.time_spec or plan.time_order)
    dataset = Dataset(table.frame.with_columns(labels), times, is_temporal, schema)
    is_valid, dropped_row_counts = _find_valid_rows(dataset, table, plan, is_complete_table, invalid_class_counts)
    file_row_counts = [raw_frame.height for raw_frame in table.raw_frames]
    has_unreadable_label = find_unreadable_labels(table, labels, plan)
    del table  # Its raw values take as much memory as the parsed ones.

    unlabeled_times = np.sort(times[labels.is_null().to_numpy() & ~np.isnan(times)])
    excluded_frame = dataset.frame.filter(~compute_labeled_mask(dataset.frame, plan))
    dataset = replace(dataset, unlabeled_times=unlabeled_times, excluded_frame=excluded_frame)
    return SourceRows(dataset, plan, is_valid, has_unreadable_label, dropped_row_counts, file_row_counts)


def resolve_plan_columns(plan: Plan, columns: Sequence[str], related_table_names: Sequence[str] = ()) -> Plan:
    """Replace each column name in a plan by its match in a table, ignoring case and spacing.

    Names of the form "table: column" are unchanged if they refer to a related table, which is joined later.

    Args:
        plan: Has the names as the user wrote them.
        columns: The table's column names.
        related_table_names: The tables to be joined later, in addition to those in `plan.tables`.

    Returns:
        A validated copy of `plan`.

    Raises:
        LatewoodError: If a column is unknown, or has conflicting roles.
    """
    plan = plan.but()  # Validates a plan that the user constructed directly.
    table_names = (*related_table_names, *(join.name for join in plan.tables))
    joined_prefixes = tuple(f"{name}: " for name in table_names)
    if plan.context:
        joined_prefixes += (SELF_JOIN_NAME,)

    def resolve_name(name: str) -> str:
        return name if name.startswith(joined_prefixes) else resolve_column_name(name, columns)

    def resolve_keys(values_by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {resolve_name(name): value for name, value in values_by_name.items()}

    settings: dict[str, Any] = {}
    for setting in COLUMN_LIST_SETTINGS:
        settings[setting] = tuple(dict.fromkeys(map(resolve_name, getattr(plan, setting))))
    for setting in COLUMN_SETTINGS:
        if column_name := getattr(plan, setting):
            settings[setting] = resolve_name(column_name)
    # A key for target encoding may also be a calendar feature, such as "sold: weekday".
    settings["means"] = tuple(
        tuple(name if ": " in name else resolve_column_name(name, columns) for name in key) for key in plan.means
    )
    plan = replace(plan, **settings, order=resolve_keys(plan.order), missing=resolve_keys(plan.missing))
    _check_column_roles(plan)
    return plan


def compute_labeled_mask(frame: pl.DataFrame, plan: Plan) -> np.ndarray:
    """Return which rows of `frame` have a target and, if `plan` names a weight, a positive one."""
    has_target = frame[plan.target].is_not_null().to_numpy()
    if not plan.weight:
        return has_target
    return has_target & (parse_sample_weight(frame, plan.weight) > 0)


def _check_column_roles(plan: Plan) -> None:
    if plan.target in (*plan.time, *plan.drop, *plan.entity, *plan.id, plan.group, plan.known_at, plan.weight):
        raise LatewoodError(f'"{plan.target}" is the target, so it can have no other role.', "Name another column.")
    if conflicting_names := set(plan.drop) & set(plan.keep):
        raise LatewoodError(
            f"{format_quoted_names(sorted(conflicting_names))} is both dropped and kept.",
            f"Choose {format_argument('drop')} or {format_argument('keep')}.",
        )


def _check_required_columns(table: ParsedTable, reference_schema: Schema, plan: Plan) -> None:
    available_or_dropped = {*table.frame.columns, *plan.drop}
    absent_names = [name for name in reference_schema.formats if name not in available_or_dropped]
    if absent_names:
        raise LatewoodError(
            f"the later rows lack {format_quoted_names(absent_names)}.",
            "Give them the training file's columns, target included.",
        )


def _resolve_dropped_columns(plan: Plan, columns: Sequence[str], optional_columns: Sequence[str]) -> Plan:
    """Remove absent `optional_columns` from `plan.drop`, and then the dropped columns from `plan.inputs`."""
    dropped_names = tuple(
        name for name in plan.drop if name not in optional_columns or ": " in name or find_column_name(name, columns)
    )
    input_names = tuple(
        name for name in plan.inputs if name not in dropped_names and plan.get_source_name(name) not in dropped_names
    )
    return replace(plan, drop=dropped_names, inputs=input_names)


def _list_used_columns(plan: Plan, columns: Sequence[str]) -> list[str]:
    input_names = set(plan.inputs or columns).difference(plan.drop)
    special_names = [plan.target, *plan.time, *plan.id, *filter(None, [plan.known_at, plan.weight])]
    return [name for name in columns if name in input_names] + special_names


def _compute_row_times(frame: pl.DataFrame, time_spec: TimeSpec | None, plan: Plan) -> np.ndarray:
    """Return each row's time in seconds. With no time column, consecutive rows are one day apart."""
    if time_spec:
        return time_spec.compute_timestamps(frame)
    if plan.weight:  # A row of weight 0 does not advance the time.
        return (parse_sample_weight(frame, plan.weight) > 0).cumsum() * SECONDS_PER_DAY
    return np.arange(1.0, frame.height + 1) * SECONDS_PER_DAY


def _find_overlapping_rows(dataset: Dataset, file_row_counts: list[int]) -> np.ndarray:
    if len(file_row_counts) < 2:  # Avoids hashing the rows.
        return np.zeros(len(dataset), bool)
    file_indices = np.repeat(np.arange(len(file_row_counts)), file_row_counts)
    times = dataset.times if dataset.schema.time_spec else None
    return find_file_overlap(dataset.frame.hash_rows().to_numpy(), file_indices, times).is_overlapping


def _find_valid_rows(
    dataset: Dataset, table: ParsedTable, plan: Plan, is_complete_table: bool, invalid_class_counts: Counter[str]
) -> tuple[np.ndarray, Counter[str]]:
    """Return a mask of the rows that have a label and a valid time, and the number of other rows by reason."""
    dropped_row_counts = table.dropped_row_counts + invalid_class_counts
    is_labeled = dataset.frame[plan.target].is_not_null().to_numpy()
    no_target_reason = f"row with no target{_format_na_class_hint(table, dataset, plan)}"
    dropped_row_counts[no_target_reason] = int((~is_labeled).sum()) - invalid_class_counts.total()
    if plan.weight:
        has_weight = parse_sample_weight(dataset.frame, plan.weight) > 0
        dropped_row_counts["row with a weight of 0, or none"] = int((is_labeled & ~has_weight).sum())
        is_labeled = is_labeled & has_weight

    time_spec = dataset.schema.time_spec
    lacks_time = is_labeled & np.isnan(dataset.times)
    is_outlier = np.zeros(len(dataset), bool)
    if time_spec:
        if is_complete_table:
            is_outlier = is_labeled & find_timestamp_outliers(dataset.times, time_spec.has_calendar)
        # A sentinel such as 0000-00-00 is parsed as a missing time, but is reported with the outliers.
        time_column = dataset.frame[time_spec.columns[0]]
        if time_column.dtype == pl.String and lacks_time.any():
            is_outlier[lacks_time] = [is_date_sentinel(text) for text in time_column.filter(lacks_time)]
    dropped_row_counts["row with no time"] = int((lacks_time & ~is_outlier).sum())
    if time_spec and is_outlier.any():
        outlier_reason = f"row dated far from the rest ({_format_raw_dates(table, time_spec, is_outlier)})"
        dropped_row_counts[outlier_reason] = int(is_outlier.sum())
    return is_labeled & ~lacks_time & ~is_outlier, dropped_row_counts


def _format_raw_dates(table: ParsedTable, time_spec: TimeSpec, row_mask: np.ndarray) -> str:
    """List the most frequent dates in `row_mask` in the source's format, so that the user can search for them."""
    columns = [
        table.get_raw_column(name).filter(row_mask).cast(pl.String).str.strip_chars() for name in time_spec.columns
    ]
    date_counts = Counter(" ".join(values).replace(" 00:00:00.000000", "") for values in zip(*columns, strict=True))
    listing = ", ".join(text for text, _ in date_counts.most_common(_MAX_LISTED_DATES))
    unlisted_count = len(date_counts) - _MAX_LISTED_DATES
    return f"{listing} and {unlisted_count:,} more" if unlisted_count > 0 else listing


def _format_na_class_hint(table: ParsedTable, dataset: Dataset, plan: Plan) -> str:
    """Return a hint if "NA" was read as missing among three or more text classes, where it may be another class."""
    labels = dataset.frame[plan.target]
    if labels.dtype != pl.String or not labels.null_count() or labels.drop_nulls().n_unique() < 3:
        return ""
    if plan.target in plan.missing or not table.frame[plan.target].filter(labels.is_null()).eq("NA").any():
        return ""
    return f" (if NA is a class, pass {format_argument('kinds', {plan.target: 'text'})})"
