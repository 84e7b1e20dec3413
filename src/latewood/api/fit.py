"""`fit`: fit one plan (a model configuration) to a table, with no search and no test set."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

from latewood.api.finding_warnings import emit_warnings
from latewood.api.model import Model, wrap_model
from latewood.core.config.plan import Plan
from latewood.core.decorators import public_api
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.options import ReadOverrides, build_read_options
from latewood.data.sharding.partitioner import read_or_shard_dataset
from latewood.data.sharding.shuffle import ShardingContext
from latewood.data.timeseries.absent_periods import inherit_zero_fill, resolve_absent_periods
from latewood.io.options import ReadOptions
from latewood.model_selection.checks.label_overlap import check_label_overlap
from latewood.relational.join import JoinPlanner, describe_stale_tables
from latewood.relational.joined_dataset import join_related_tables
from latewood.relational.specs import RelatedTableSpec, parse_table_specs
from latewood.relational.table import RelatedTables
from latewood.targets.maturity import filter_immature_labels
from latewood.training.fit import fit_model
from latewood.training.prepare import prepare_training_data


@public_api
def fit(
    rows: Any,
    plan: Plan,
    *,
    tables: Any = None,
    join: Any = (),
    threads: int | None = None,
    cluster: Any = None,
    **read_overrides: Unpack[ReadOverrides],
) -> Model:
    """Fit a plan to all of `rows`.

    Args:
        rows: A path, a list of paths, a frame, or a fold's `train` or `valid` rows.
        plan: The model configuration, such as the `plan` that `tune` returns.
        tables: Related tables by name, each with any keys and time column to join it by.
        join: Related tables as a list. Their keys and time columns are inferred.
        threads: Number of threads. By default, all cores.
        cluster: A Dask client or scheduler address.
    """
    executor = Executor(threads, cluster)
    findings: list[Finding] = []
    if isinstance(rows, Dataset):
        dataset = rows
        plan = inherit_zero_fill(plan, dataset)
    else:
        read_options = build_read_options(read_overrides)
        dataset, plan, findings = _load_rows(rows, plan, read_options, parse_table_specs(tables, join), executor)
    training_data = prepare_training_data(dataset, plan, executor)
    emit_warnings([*findings, *training_data.leakage_findings])
    fit_result = fit_model(training_data, executor)
    emit_warnings(fit_result.findings)
    return wrap_model(fit_result.model)


class _LoadedRows(NamedTuple):
    """A dataset, the plan with the settings that reading it resolved, and the findings of reading."""

    dataset: Dataset
    plan: Plan
    findings: list[Finding]


def _load_rows(
    source: Any, plan: Plan, read_options: ReadOptions, table_specs: Sequence[RelatedTableSpec], executor: Executor
) -> _LoadedRows:
    """Read `source`, fill absent periods, drop rows whose labels are not final, and join any related tables."""
    table_names = [spec.name for spec in table_specs]
    sharding_context = ShardingContext(executor)
    dataset, plan, _ = read_or_shard_dataset(source, plan, read_options, sharding_context, plan.drop, table_names)
    dataset, plan, panel_findings = resolve_absent_periods(dataset, plan)
    dataset, plan, label_findings = filter_immature_labels(dataset, plan)
    findings = [*label_findings, *panel_findings]
    check_label_overlap(dataset, plan)
    if table_specs or plan.tables or plan.context:
        join_planner = JoinPlanner(table_specs, [source], read_options, RelatedTables())
        related_tables, join_findings = join_planner.build_related_tables(dataset, plan)
        dataset = join_related_tables(dataset, related_tables)
        findings += [*join_findings, *describe_stale_tables(dataset, related_tables)]
    return _LoadedRows(dataset, plan, findings)
