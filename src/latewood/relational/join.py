"""Plans the joins of related tables for training: reads them, infers their keys and times, and selects aggregates.

The main table holds the target. A related table is a lookup, with one row per key, or is dated and joined as of each
main row's time. A self-join (`Plan.context`) makes a related table of the main table's own earlier rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from latewood.core.arguments import format_argument
from latewood.core.config.joins import SELF_JOIN_NAME, Join
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.read_counts import ReadCounts
from latewood.data.schema import Schema
from latewood.data.timeseries.panel import find_panel
from latewood.io.column_names import resolve_column_name
from latewood.io.options import ReadOptions
from latewood.io.read import ParsedTable, read_table
from latewood.relational.candidates import list_candidate_aggregates
from latewood.relational.date_columns import infer_availability
from latewood.relational.descriptions import describe_join
from latewood.relational.forecast import compute_horizon_delay
from latewood.relational.identifiers import find_id_column, list_identity_columns
from latewood.relational.key_inference import infer_join_columns
from latewood.relational.lookup_leaks import check_lookup_dates, check_revised_dates, check_target_aggregates
from latewood.relational.selection import select_aggregates
from latewood.relational.sources import create_related_table, merge_related_rows, read_self_join_rows
from latewood.relational.specs import RelatedTableSpec, add_table_name_to_errors
from latewood.relational.table import RelatedTable, RelatedTables, RowTimes


@dataclass(frozen=True)
class JoinPlanner:
    """Builds the related tables of one training job.

    Attributes:
        table_specs: The related tables that the user passed.
        main_sources: The sources of the main rows: the training table, then any test file. Self-joins read them.
        read_options: How to read `main_sources`.
        stored_tables: The related tables of the model whose plan is reused, which may be empty.
    """

    table_specs: Sequence[RelatedTableSpec]
    main_sources: Sequence[Any]
    read_options: ReadOptions
    stored_tables: RelatedTables

    def build_related_tables(
        self, train: Dataset, plan: Plan, all_rows: Dataset | None = None
    ) -> tuple[RelatedTables, list[Finding]]:
        """Build the joins of `plan.tables`, or if it has none, infer the joins and select their aggregates.

        Args:
            train: The training rows, on which joins are inferred and aggregates selected.
            plan: The model's configuration.
            all_rows: The rows of every set, by default `train`. They serve only the leakage checks.

        Returns:
            The tables with only the columns that their aggregates need, and findings that describe inferred joins.

        Raises:
            LatewoodError: If a join is ambiguous, a planned table is missing, or a table leaks the target.
        """
        all_rows = train if all_rows is None else all_rows
        _check_unique_table_names(self.table_specs)
        if plan.tables:
            planned_tables = self._build_planned_tables(plan)
            if self.table_specs:
                check_revised_dates(self.stored_tables, planned_tables, all_rows, plan)
                check_target_aggregates(planned_tables, all_rows, plan)
            return planned_tables, []

        read_counts = ReadCounts()
        tables = self._infer_tables(train, plan, read_counts)
        if plan.context:
            tables += self._infer_self_joins(train, plan)
        full_tables = RelatedTables(tuple(tables))
        _check_column_names(full_tables, plan, train)
        self._check_leakage(full_tables, all_rows, plan)
        selected_tables = full_tables.restrict_to_aggregates(select_aggregates(full_tables, train, plan))
        selected_tables = self._extend_self_joins(selected_tables, self.main_sources[1:])
        findings = [
            describe_join(table, len(join.aggregates), full_tables, train)
            for table, join in zip(full_tables.tables, selected_tables.joins, strict=True)
        ]
        return selected_tables, findings + read_counts.to_findings()

    def _infer_tables(self, train: Dataset, plan: Plan, read_counts: ReadCounts) -> list[RelatedTable]:
        """Read each of `table_specs` and infer its join. Record its dropped rows in `read_counts`."""
        main_frame = train.frame.select(train.frame[name] for name in train.schema.formats if name != plan.target)
        horizon_delay = compute_horizon_delay(train, plan) if self.table_specs else 0.0
        possible_parents: dict[str, ParsedTable] = {}
        tables = []
        for spec in self.table_specs:
            with add_table_name_to_errors(spec.name):
                parsed_table = read_table(spec.source, spec.read_options)
                if parsed_table.frame.is_empty():
                    raise LatewoodError("it has a header and no rows.", "Give a table with rows, or leave it out.")
                join = infer_join_columns(spec, parsed_table, main_frame, plan.time, possible_parents)
                _check_time_settings(join, spec, train)
                if join.time:
                    join = _complete_dated_join(parsed_table, join, spec, train.schema, horizon_delay)
                table = create_related_table(parsed_table, join, spec.read_options)
            tables.append(table)
            reason = f'row of "{join.name}" with no key or time, or duplicated'
            read_counts.dropped_row_counts[reason] = parsed_table.frame.height - len(table.timestamps)
            if not join.via:
                possible_parents[join.name] = parsed_table
        return tables

    def _infer_self_joins(self, train: Dataset, plan: Plan) -> list[RelatedTable]:
        parsed_table = read_table(self.main_sources[0], self.read_options, train.schema.to_expected_schema(plan.target))
        tables = []
        for join in _build_self_joins(train, plan):
            spec = RelatedTableSpec(join.name, None, self.read_options)
            join = infer_availability(parsed_table, join, spec, train.schema)
            tables.append(create_related_table(parsed_table, join, self.read_options))
        return tables

    def _check_leakage(self, related_tables: RelatedTables, dataset: Dataset, plan: Plan) -> None:
        for spec, table in zip(self.table_specs, related_tables.tables, strict=False):  # Self-joins have no spec.
            if not table.join.time and spec.known is None and dataset.has_calendar:
                check_lookup_dates(table, related_tables, dataset, plan)
        check_target_aggregates(related_tables, dataset, plan)

    def _build_planned_tables(self, plan: Plan) -> RelatedTables:
        """Take each join's rows from `stored_tables`, or else from its source. Remaining specs are newer rows."""
        if plan.context and not any(join.is_context for join in plan.tables):
            raise LatewoodError(
                "the plan has chosen its related tables, and earlier rows are not among them.",
                f"Leave out {format_argument('context', True)}, or train without {format_argument('plan')}.",
            )
        stored_by_name = {table.join.name: table for table in self.stored_tables.tables if table.join in plan.tables}
        unused_specs = {spec.name: spec for spec in self.table_specs}
        tables = []
        for join in plan.tables:
            if join.name in stored_by_name:
                tables.append(stored_by_name[join.name])
            elif join.is_context:
                parsed_table = read_table(self.main_sources[0], self.read_options)
                tables.append(create_related_table(parsed_table, join, self.read_options))
            elif spec := unused_specs.pop(join.name, None):
                with add_table_name_to_errors(join.name):
                    parsed_table = read_table(spec.source, spec.read_options)
                    tables.append(create_related_table(parsed_table, join, spec.read_options))
            else:
                raise LatewoodError(
                    f'the plan joins the related table "{join.name}", which is not given.',
                    f"Pass it under that name with {format_argument('tables')}, or give the plan in its run directory.",
                )
        related_tables = RelatedTables(tuple(tables))
        _check_planned_columns(related_tables)
        related_tables = related_tables.restrict_to_aggregates({join.name: join.aggregates for join in plan.tables})
        related_tables = merge_related_rows(related_tables, list(unused_specs.values()))
        return self._extend_self_joins(related_tables, self.main_sources if stored_by_name else self.main_sources[1:])

    def _extend_self_joins(self, related_tables: RelatedTables, sources: Sequence[Any]) -> RelatedTables:
        for source in sources:
            related_tables = read_self_join_rows(related_tables, source, self.read_options)
        return related_tables


def describe_stale_tables(dataset: Dataset, related_tables: RelatedTables) -> list[Finding]:
    """Report each of `related_tables` that ends before some rows of `dataset`."""
    stale_row_counts = related_tables.count_stale_rows(RowTimes.from_dataset(dataset))
    return ReadCounts(stale_row_counts=stale_row_counts).to_findings()


def _complete_dated_join(
    table: ParsedTable, join: Join, spec: RelatedTableSpec, main_schema: Schema, horizon_delay: float
) -> Join:
    """Add the delay, the availability rules and the id columns to a `join` that has its key and time."""
    default_delay = horizon_delay if join.known == "before" else 0.0
    join = replace(join, delay=default_delay if spec.delay is None else spec.delay)
    join = infer_availability(table, join, spec, main_schema)
    if spec.id is not None:
        return replace(join, id=tuple(resolve_column_name(name, list(table.formats)) for name in spec.id))
    return replace(join, id=find_id_column(table.frame, list_identity_columns(join, Schema(table.formats, None))))


def _build_self_joins(dataset: Dataset, plan: Plan) -> list[Join]:
    """Return a self-join on all earlier rows and, if `plan` has an entity, one on each entity's earlier rows."""
    if not plan.time:
        raise LatewoodError(
            f"{format_argument('context', True)} needs each row's time.",
            f"Pass {format_argument('time')}; a column that numbers the rows will do.",
        )
    id_names = [name for name in plan.id if name not in plan.entity]
    excluded_names = (plan.target, plan.known_at, plan.weight, *id_names, *plan.drop)
    dropped_names = tuple(name for name in excluded_names if name in dataset.schema.formats)
    global_join = Join(SELF_JOIN_NAME, time=plan.time, drop=dropped_names, is_context=True)
    global_join = replace(global_join, id=_find_row_id_columns(dataset, plan, global_join))
    entity_join = replace(
        global_join, name=f"{SELF_JOIN_NAME} by {' + '.join(plan.entity)}", key=plan.entity, main_key=plan.entity
    )
    return [global_join, entity_join] if plan.entity else [global_join]


def _find_row_id_columns(dataset: Dataset, plan: Plan, join: Join) -> tuple[str, ...] | None:
    """Return the columns that distinguish the main rows of one time."""
    if plan.id:
        return tuple(name for name in plan.id if name not in plan.time)
    panel = find_panel(dataset, plan)
    if panel and not panel.has_duplicates:
        return panel.entity_columns
    return find_id_column(dataset.frame, list_identity_columns(join, dataset.schema))


def _check_time_settings(join: Join, spec: RelatedTableSpec, dataset: Dataset) -> None:
    declared = [name for name in ("end", "at_end", "period", "delay") if getattr(spec, name)]
    if declared and not join.time:
        raise LatewoodError(
            f"{format_quoted_names(declared)} is for dated rows, and the table is read as a lookup.",
            f"Give its time in {format_argument('tables')}.",
        )
    if join.time and not dataset.schema.time_spec:
        raise LatewoodError(
            f"the rows are dated by {format_quoted_names(join.time)}, and the main rows have no time to read "
            "them as of.",
            f"Pass {format_argument('time')}, or make it a lookup, with time = [] in {format_argument('tables')}.",
        )


def _check_unique_table_names(specs: Sequence[RelatedTableSpec]) -> None:
    names = [spec.name for spec in specs]
    if duplicate_names := sorted({name for name in names if names.count(name) > 1}):
        raise LatewoodError(
            f"two related tables are called {format_quoted_names(duplicate_names)}.",
            f"Give each its own name in {format_argument('tables')}.",
        )


def _check_planned_columns(related_tables: RelatedTables) -> None:
    for table in related_tables.directly_joined_tables:
        for aggregate in table.join.aggregates:
            if aggregate.column and aggregate.column not in table.columns:
                raise LatewoodError(
                    f'the related table "{table.join.name}" lacks "{aggregate.column}".', "Add it: the plan uses it."
                )


def _check_column_names(related_tables: RelatedTables, plan: Plan, dataset: Dataset) -> None:
    """Raise if a joined name collides with a main column, or if `drop` or `keep` has a typo that could hide a leak."""
    joined_names: set[str] = set()
    for table in related_tables.directly_joined_tables:
        joined_names.update(f"{table.join.name}: {name}" for name in table.columns)
        joined_names.update(aggregate.name for aggregate in list_candidate_aggregates(table, dataset.times[-1]))
    if unknown_names := {*plan.drop, *plan.keep} - joined_names - dataset.schema.formats.keys():
        raise make_unknown_name_error("column", min(unknown_names), sorted(joined_names))
    if colliding_names := joined_names & dataset.schema.formats.keys():
        raise LatewoodError(
            f'the main table already has "{min(colliding_names)}".',
            f"Rename the related table in {format_argument('tables')}.",
        )
