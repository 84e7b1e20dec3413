"""Reads a table and splits it into training, validation and test sets, in time order if the rows have a time.

The *development set* is every row that the tested model may learn from. The training and validation sets are cut from
it. The *gap* is the time that a label takes to become known, and the rows within it before a set are left out.
The *horizon* is how far ahead the model must predict. A *plan* is a model's configuration, and its `known_at` names the
column with the time at which each label arrived.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.findings import Finding
from latewood.core.frames import build_frame_from_rows
from latewood.data.dataset import Dataset, concat_datasets
from latewood.data.load import read_dataset
from latewood.data.options import apply_plan_overrides, split_options
from latewood.data.read_counts import ReadCounts
from latewood.data.schema import Schema
from latewood.data.sharding.partitioner import read_or_shard_dataset
from latewood.data.sharding.shuffle import ShardingContext
from latewood.data.sizes import SizeSpec, check_duration, parse_fraction_or_count, resolve_row_range
from latewood.data.time_inference import detect_time_columns
from latewood.data.timeseries.absent_periods import add_zero_rows_after, resolve_absent_periods
from latewood.display.tables import Displayable, TextTable
from latewood.io.dataframe import is_arrow_table, is_frame
from latewood.io.sql.urls import is_url
from latewood.model_selection.checks.label_overlap import check_label_overlap
from latewood.model_selection.splitters import MIN_TRAINING_ROWS, Fold, build_fold, find_validation_start
from latewood.relational.join import JoinPlanner, describe_stale_tables
from latewood.relational.joined_dataset import join_related_tables
from latewood.relational.specs import parse_table_specs
from latewood.relational.table import RelatedTables
from latewood.targets.maturity import filter_immature_labels

DEFAULT_HOLDOUT_FRACTION = 0.15  # Of the rows, for each of the validation and test sets.


@dataclass(frozen=True)
class SetSummary:
    """The size and dates of a set, which is all that is shown of the test set. The field names are stored keys.

    Attributes:
        name: "training", "validation" or "test".
        rows: The row count.
        share: The fraction of the table's rows.
        first: The time of the first row in seconds, if the rows have a time.
        last: The time of the last row.
        dates: That range as text.
    """

    name: str
    rows: int
    share: float
    first: float | None = None
    last: float | None = None
    dates: str = ""

    @classmethod
    def from_dataset(cls, name: str, dataset: Dataset, row_count: int, total_row_count: int) -> "SetSummary":
        """Summarize one set.

        Args:
            name: "training", "validation" or "test".
            dataset: The set's rows, in time order.
            row_count: The number of rows that it represents, which is more than it holds if the table is sharded.
            total_row_count: The number of rows of the whole table.
        """
        fraction = row_count / total_row_count
        if not dataset.is_temporal or not len(dataset):
            return cls(name, row_count, fraction)
        first_time = float(dataset.times[0])
        last_time = float(dataset.times[-1])
        distinct_dates = dict.fromkeys([dataset.format_time(first_time), dataset.format_time(last_time)])
        return cls(name, row_count, fraction, first_time, last_time, " to ".join(distinct_dates))


def build_set_summary_table(summaries: tuple[SetSummary, ...]) -> TextTable:
    """Return a table with one row for each of `summaries`."""
    rows = [(summary.name, summary.rows, f"{summary.share:.1%}", summary.dates) for summary in summaries]
    return TextTable("Sets", ("set", "rows", "fraction", "time range"), rows)


@dataclass(frozen=True, repr=False, eq=False)
class Split(Displayable):
    """A table that is split into training, validation and test sets. Only a test evaluation may read the test set.

    Attributes:
        fold: The training and validation sets.
        sets: The summaries of the three sets.
        findings: Notes and warnings from reading and splitting the table.
        development_set: The rows that the tested model may learn from.
    """

    fold: Fold
    sets: tuple[SetSummary, ...]
    findings: tuple[Finding, ...]
    development_set: Dataset
    _test_set: Dataset
    _unassigned_rows: Dataset  # In the gap before the test set, or after a test set that ends early.

    def to_frame(self) -> Any:
        """Return a frame with one row for each set."""
        rows = [(summary.name, summary.rows, summary.share, summary.dates) for summary in self.sets]
        return build_frame_from_rows(self, ("set", "rows", "share", "when"), rows)

    def build_tables(self) -> list[TextTable]:
        return [build_set_summary_table(self.sets), TextTable.from_lines(self.findings)]


class _TestSplit(NamedTuple):
    """The rows divided around the test set, with the plan and the findings that label filtering returned."""

    development_set: Dataset
    test_set: Dataset
    unassigned_rows: Dataset
    plan: Plan
    findings: list[Finding]


def build_holdout_split(
    source: Any,
    saved_plan: Plan | None,
    arguments: Mapping[str, Any],
    sharding_context: ShardingContext,
    saved_tables: RelatedTables,
    saved_schema: Schema | None = None,
) -> Split:
    """Read `source`, split it, and join any related tables to its sets.

    Args:
        source: The table, in any form that `split` accepts.
        saved_plan: The model configuration to start from, if there is one.
        arguments: The options of `split`, by name.
        sharding_context: Where a table that is too large for memory is partitioned.
        saved_tables: The related tables of the run that `saved_plan` comes from.
        saved_schema: The schema of that run, whose column formats are inherited.

    Raises:
        LatewoodError: If the options conflict, or a set would have too few rows.
    """
    options = dict(arguments)
    no_time = options.pop("no_time", False)
    valid = options.pop("valid", None)
    test = options.pop("test")
    table_specs = parse_table_specs(options.pop("tables", None), options.pop("join", ()))
    target = options.get("target")
    read_options, overrides = split_options(options)
    plan, no_time = _build_initial_plan(saved_plan, target, overrides, no_time)

    optional_columns = saved_plan.drop if saved_plan else ()
    table_names = [spec.name for spec in table_specs]
    inherited_formats = saved_schema.drop_joined_columns().formats if saved_schema else {}
    main_options = replace(read_options, inherited_formats=inherited_formats)
    has_test_table = _is_table(test)
    if has_test_table:  # The sets of a sharded table are ranges of time, which a second table need not be.
        dataset, plan, dropped_counts = read_dataset(
            source, plan, main_options, optional_columns=optional_columns, related_table_names=table_names
        )
    else:
        dataset, plan, dropped_counts = read_or_shard_dataset(
            source, plan, main_options, sharding_context, optional_columns, table_names
        )
    _check_time_options(dataset, plan, no_time)
    if "horizon_days" in overrides:  # A saved plan's horizon may be longer than the table.
        check_duration((plan.horizon_days or 0) * SECONDS_PER_DAY, dataset, "horizon")
    dataset, plan, panel_findings = resolve_absent_periods(dataset, plan)
    check_label_overlap(dataset, plan)

    if has_test_table:
        test_table, _, test_dropped_counts = read_dataset(test, plan, read_options, reference_schema=dataset.schema)
        dropped_counts += test_dropped_counts
        test_split = _split_with_test_table(dataset, add_zero_rows_after(dataset, test_table, plan), plan)
    else:
        dataset, plan, label_findings = filter_immature_labels(dataset, plan)
        test_split = _split_by_test_size(dataset, test, plan, label_findings)
    development_set = test_split.development_set
    test_set = test_split.test_set
    unassigned_rows = test_split.unassigned_rows
    plan = test_split.plan
    findings = test_split.findings
    if plan.gap_days:  # The training and validation sets inherit it, so that `fit` needs no access to the split.
        development_set = replace(development_set, split_gap_days=plan.gap_days)
    fold = replace(_build_validation_fold(development_set, dataset, plan, valid), fixed_settings=frozenset(overrides))

    if table_specs or plan.tables or plan.context:
        sources = [source, test] if has_test_table else [source]
        join_planner = JoinPlanner(table_specs, sources, read_options, saved_tables)
        related_tables, join_findings = join_planner.build_related_tables(fold.train, plan, dataset)
        development_set = join_related_tables(development_set, related_tables)
        test_set = join_related_tables(test_set, related_tables)
        unassigned_rows = join_related_tables(unassigned_rows, related_tables)
        fold = replace(
            fold,
            train=join_related_tables(fold.train, related_tables),
            valid=join_related_tables(fold.valid, related_tables),
            plan=replace(fold.plan, tables=related_tables.joins),
        )
        stale_findings = describe_stale_tables(concat_datasets([development_set, test_set]), related_tables)
        findings = [*findings, *join_findings, *stale_findings]

    sets = {"training": fold.train, "validation": fold.valid, "test": test_set}
    counted_sets = [*sets.values(), dataset]
    *row_counts, total_row_count = dataset.partitions.count_rows(counted_sets, fold.plan, sharding_context.executor)
    if has_test_table:
        total_row_count = len(development_set) + len(test_set) + len(unassigned_rows)
    summaries = tuple(
        SetSummary.from_dataset(name, sets[name], row_count, total_row_count)
        for name, row_count in zip(sets, row_counts, strict=True)
    )
    all_findings = (*ReadCounts(dropped_counts).to_findings(), *findings, *panel_findings)
    return Split(fold, summaries, all_findings, development_set, test_set, unassigned_rows)


def _build_initial_plan(
    saved_plan: Plan | None, target: Any, overrides: dict[str, Any], no_time: bool
) -> tuple[Plan, bool]:
    """Return the plan with `overrides` applied, and `no_time`, which a saved plan without a time implies."""
    if saved_plan is None and target is None:
        raise LatewoodError("no target is named.", f"Pass {format_argument('target')} with the column to predict.")
    plan = apply_plan_overrides(saved_plan or Plan(str(target)), overrides)
    if saved_plan is not None and not plan.time and not plan.time_order:
        no_time = True
    if bool(plan.time) + plan.time_order + no_time > 1:
        names = f"{format_argument('time')}, {format_argument('time_order')} and {format_argument('no_time')}"
        raise LatewoodError(f"{names} exclude each other.", "Pass one of them.")
    return plan, no_time


def _is_table(test: Any) -> bool:
    """Return whether the option `test` is a separate table, and not a size or a date range."""
    is_file = isinstance(test, str | Path) and parse_fraction_or_count(test) is None and Path(test).exists()
    return is_file or is_frame(test) or is_arrow_table(test) or is_url(test)


def _select_gap_rows(earlier_rows: Dataset, test_set: Dataset, plan: Plan) -> Dataset:
    """Return the `earlier_rows` whose labels had not arrived when `test_set` starts."""
    cutoff_time = test_set.times[0] - plan.gap_days * SECONDS_PER_DAY if len(test_set) else np.inf
    return earlier_rows[np.flatnonzero(earlier_rows.get_delay_adjusted_times(plan.gap_days) >= cutoff_time)]


def _split_by_test_size(dataset: Dataset, test: SizeSpec, plan: Plan, findings: list[Finding]) -> _TestSplit:
    """Cut the test set that the option `test` describes from `dataset`, whose labels have been filtered."""
    start, stop = resolve_row_range(dataset, len(dataset), len(dataset), test, "test")
    development_set = dataset.select_labeled_before_index(start, plan.gap_days)
    test_set = dataset[start:stop]
    unassigned_rows = concat_datasets([_select_gap_rows(dataset[:start], test_set, plan), dataset[stop:]])
    if not len(test_set) and parse_fraction_or_count(test) != 0:
        raise _make_too_few_times_error(dataset, plan)
    return _TestSplit(development_set, test_set, unassigned_rows, plan, findings)


def _split_with_test_table(dataset: Dataset, test_set: Dataset, plan: Plan) -> _TestSplit:
    """Filter the labels of `dataset` and of a separate `test_set`, and leave the gap between them."""
    if plan.time_order or not dataset.is_temporal:  # These times are only sort keys, so the test rows go last.
        test_set = replace(test_set, times=test_set.times + dataset.times[-1])
    if test_set.times[0] <= dataset.times[-1]:
        return _split_with_overlapping_test_table(dataset, test_set, plan)
    combined, plan, findings = filter_immature_labels(concat_datasets([dataset, test_set]), plan)
    start = int(np.searchsorted(combined.times, test_set.times[0]))
    if start == len(combined):
        raise LatewoodError("no row of the test file is old enough to have a final label.", "Test on older rows.")
    development_set = combined.select_labeled_before_index(start, plan.gap_days)
    test_set = combined[start:]
    return _TestSplit(development_set, test_set, _select_gap_rows(combined[:start], test_set, plan), plan, findings)


def _split_with_overlapping_test_table(dataset: Dataset, test_set: Dataset, plan: Plan) -> _TestSplit:
    dataset, plan, findings = filter_immature_labels(dataset, plan)
    test_set, _, test_findings = filter_immature_labels(test_set, plan)
    message = "The test file starts before the other rows end, so its score is not one on future rows."
    findings += [*test_findings, Finding("test-not-later", "warning", message)]
    if not plan.gap_days:
        return _TestSplit(dataset, test_set, dataset[:0], plan, findings)
    development_set = dataset.select_labeled_before_time(test_set.times[0], plan.gap_days)
    return _TestSplit(development_set, test_set, _select_gap_rows(dataset, test_set, plan), plan, findings)


def _build_validation_fold(development_set: Dataset, dataset: Dataset, plan: Plan, valid: SizeSpec | None) -> Fold:
    """Cut the validation set from `development_set`. A plan with no horizon gets that set's duration as one.

    Args:
        development_set: The rows to split.
        dataset: The whole table, to which a fractional size refers.
        plan: Supplies the horizon and the gap.
        valid: The size of the validation set. By default, the horizon or else a fraction of the rows.
    """
    row_count = len(development_set)
    times = development_set.times
    if row_count < 2 or times[0] == times[-1]:
        raise _make_too_few_times_error(dataset, plan)
    if valid is None and plan.horizon_days:
        start = find_validation_start(development_set, row_count, plan)
        stop = row_count
    else:
        if valid is None:
            # At most half of the development set, or a quarter if delayed labels also reduce the training set.
            max_fraction = row_count / len(dataset) / (4 if plan.known_at else 2)
            valid = min(DEFAULT_HOLDOUT_FRACTION, max_fraction)
        start, stop = resolve_row_range(development_set, row_count, len(dataset), valid, "valid")
    if development_set.is_temporal and plan.horizon_days is None:
        validation_days = float(times[stop - 1] - times[start - 1]) / SECONDS_PER_DAY
        plan = replace(plan, horizon_days=validation_days or None)
    fold = build_fold(development_set, start, stop, plan)
    if len(fold.train) < MIN_TRAINING_ROWS or not len(fold.valid):
        raise _make_too_few_rows_error(fold)
    return fold


def _make_too_few_rows_error(fold: Fold) -> LatewoodError:
    message = f"the split leaves {len(fold.train):,} rows for training and {len(fold.valid):,} for validation."
    if fold.plan.known_at:
        remedy = (
            f"Labels take {fold.plan.gap_days:,.0f} days to arrive, and that gap is kept between sets. "
            f"Give older rows too, or make {format_argument('test')} and {format_argument('valid')} smaller. "
            f"{format_argument('test', 0)} needs that gap only once. Failing that, predict what is known sooner."
        )
    else:
        remedy = (
            f"Make {format_argument('test')} or {format_argument('gap')} smaller, or change {format_argument('valid')}."
        )
    return LatewoodError(message, remedy)


def _make_too_few_times_error(dataset: Dataset, plan: Plan) -> LatewoodError:
    distinct_count = len(np.unique(dataset.times))
    if not dataset.is_temporal:
        return LatewoodError(
            f"{distinct_count:,} groups are too few to give each set its own.",
            f"Choose a finer {format_argument('group')}, or a smaller {format_argument('test')}.",
        )
    if plan.gap_days:
        unit = dataset.duration_unit
        gap_source = f"{format_argument('gap')} gives"
        if plan.known_at:
            gap_source = f'the labels in "{plan.known_at}" take to arrive'
        return LatewoodError(
            f"the rows whose labels are known span {dataset.duration_days:,.0f} {unit}, too few to keep between the "
            f"sets the {plan.gap_days:,.0f} {unit} that {gap_source}. [labels-not-in]",
            "Give older rows too, or predict an outcome that is known sooner.",
        )
    return LatewoodError(
        f"the rows have {distinct_count:,} distinct times, which leaves too few for training, "
        "validation and test to have their own.",
        f"Give a finer {format_argument('time')}, a smaller {format_argument('test')} or {format_argument('gap')}, "
        f"or {format_argument('no_time', True)} if time does not matter.",
    )


def _check_time_options(dataset: Dataset, plan: Plan, no_time: bool) -> None:
    """Raise `LatewoodError` if a table with dates would be split at random unasked, or an option does not apply."""
    if not dataset.is_temporal and not no_time:
        excluded_columns = (*plan.drop, plan.target)
        formats = {
            name: column_format
            for name, column_format in dataset.schema.formats.items()
            if name not in excluded_columns
        }
        if time_columns := detect_time_columns(dataset.frame, formats):
            suggested_time = time_columns[0] if len(time_columns) == 1 else list(time_columns)
            raise LatewoodError(
                f"the table has dates in {format_quoted_names(time_columns)}, and a random split of dated rows gives "
                "too good a score.",
                f"Pass {format_argument('time', suggested_time)} to split by time, "
                f"{format_argument('time_order', True)} if the rows are in time order, or "
                f"{format_argument('no_time', True)}.",
            )
    if dataset.is_temporal and plan.group:
        raise LatewoodError(
            f"{format_argument('group')} is for rows with no time; dated rows are split by time alone.",
            f"Use {format_argument('entity')}, or {format_argument('no_time', True)}.",
        )
    if not dataset.is_temporal and (plan.gap_days or plan.horizon_days or plan.entity):
        raise LatewoodError(
            f"{format_argument('gap')}, {format_argument('horizon')} and {format_argument('entity')} need rows "
            "with a time.",
            f"Pass {format_argument('time')} or {format_argument('time_order', True)}, or use "
            f"{format_argument('group')}.",
        )
    check_duration(plan.gap_days * SECONDS_PER_DAY, dataset, "gap")
