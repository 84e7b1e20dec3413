"""The checks and inference that precede every fit.

A plan is a model's configuration. *Resolving* it fills in the settings that depend on the data: the task, the metric,
the time columns, the inputs and the horizon.
"""

from dataclasses import dataclass, field, replace

from latewood.core.config.plan import Plan
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.load import resolve_plan_columns
from latewood.data.timeseries.absent_periods import inherit_absent_setting
from latewood.model_selection.checks.leakage import check_target_leakage
from latewood.model_selection.splitters import VALIDATION_FRACTION
from latewood.preprocessing.preprocessor import select_input_columns
from latewood.relational.joined_dataset import attach_related_tables, get_related_tables
from latewood.relational.table import RelatedTables
from latewood.targets.maturity import filter_immature_labels
from latewood.targets.registry import resolve_task
from latewood.training.portability import drop_disallowed_transformers


@dataclass(frozen=True)
class TrainingData:
    """The input of `fit_model`.

    Get one from `prepare_training_data`. Construct one directly only to fit a plan that has been through that function
    on other rows of the same table, as on a fold: resolving it again could select different inputs.

    Attributes:
        dataset: The rows to learn from, with any joined columns.
        plan: The resolved plan.
        related_tables: The tables that the model stores, to join to raw rows. A model that is only scored on datasets
            needs none, since those have the joined columns already.
        label_findings: What label filtering reported.
        leakage_findings: What the leakage check reported.
    """

    dataset: Dataset
    plan: Plan
    related_tables: RelatedTables = field(default_factory=RelatedTables)
    label_findings: tuple[Finding, ...] = ()
    leakage_findings: tuple[Finding, ...] = ()


def prepare_training_data(
    dataset: Dataset,
    plan: Plan,
    executor: Executor,
    *,
    related_tables: RelatedTables | None = None,
    is_refit: bool = False,
    check_leakage: bool = True,
) -> TrainingData:
    """Filter the labels of a refit, resolve `plan` on `dataset` and check for target leakage.

    Args:
        dataset: Labeled rows, with any joined columns.
        plan: The plan to resolve.
        executor: Runs the leakage check.
        related_tables: The source of the joined columns. By default, the tables that are attached to `dataset`.
        is_refit: Whether `plan` is that of a fitted model and `dataset` has grown since. The labels are then filtered
            again, and negative targets disable `plan.log_target` instead of raising an error. For a first fit, labels
            are filtered as the table is read, because splitting and the selection of joined columns depend on them.
        check_leakage: False if these rows have been checked with a superset of the inputs of `plan`.

    Raises:
        LatewoodError: If `plan` does not suit the rows, the newest labels look censored, or a column leaks the target.
    """
    if related_tables is None:
        related_tables = get_related_tables(dataset)
    dataset = attach_related_tables(dataset, related_tables)
    label_findings: list[Finding] = []
    if is_refit:
        dataset, label_findings = filter_refit_labels(dataset, plan)
    plan = resolve_plan(plan, dataset, can_disable_log_target=is_refit)
    leakage_findings = check_target_leakage(dataset, plan, executor) if check_leakage else []
    return TrainingData(dataset, plan, related_tables, tuple(label_findings), tuple(leakage_findings))


def filter_refit_labels(dataset: Dataset, plan: Plan) -> tuple[Dataset, list[Finding]]:
    """Drop the rows of `dataset` with a sentinel or immature (not yet final) label, and return the rest with findings.

    If `plan` has a `known_at` column, the rows were filtered as they were read, and are returned unchanged.
    """
    if plan.known_at:
        return dataset, []
    dataset, _, findings = filter_immature_labels(dataset, plan)
    return dataset, findings


def inherit_split_settings(plan: Plan, split_plan: Plan) -> Plan:
    """Return `plan` with the absent periods, horizon and label delay of `split_plan`, under which a table was split.

    A horizon that `plan` has takes precedence, and so does a longer label delay.
    """
    plan = inherit_absent_setting(plan, split_plan)
    return replace(
        plan,
        horizon_days=plan.horizon_days or split_plan.horizon_days,
        gap_days=max(plan.gap_days, split_plan.gap_days),
    )


def resolve_plan(plan: Plan, dataset: Dataset, can_disable_log_target: bool = False) -> Plan:
    """Return `plan` with its joins, label delay, task, metric, time, inputs and horizon filled in from `dataset`.

    A portable plan also loses the features that cannot be exported.

    Args:
        plan: The plan to resolve.
        dataset: The training rows.
        can_disable_log_target: Disable `plan.log_target` if too many targets are negative, instead of raising an error.
    """
    if joins := get_related_tables(dataset).joins:
        plan = replace(plan, tables=joins, context=any(join.is_context for join in joins))
    plan = replace(plan, known_at=plan.known_at or dataset.label_arrival_column)
    plan = replace(plan, gap_days=max(plan.gap_days, dataset.split_gap_days))
    plan = resolve_plan_columns(plan, list(dataset.schema.formats))
    plan = resolve_task(plan, dataset, can_disable_log_target)
    plan = drop_disallowed_transformers(plan)
    time_spec = dataset.schema.time_spec
    plan = replace(plan, time=time_spec.columns if time_spec else (), time_order=dataset.is_temporal and not time_spec)
    plan = replace(plan, inputs=tuple(select_input_columns(dataset, plan)))
    if dataset.is_temporal and plan.horizon_days is None:
        return replace(plan, horizon_days=VALIDATION_FRACTION * dataset.duration_days or 1.0)
    return plan
