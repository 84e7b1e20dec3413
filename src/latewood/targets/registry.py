"""The target types by task, and the functions that choose and fit the type for a dataset."""

from dataclasses import replace
from typing import TYPE_CHECKING

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan, TaskName
from latewood.core.errors import LatewoodError
from latewood.core.metrics.custom import is_custom_metric, require_registered_metric
from latewood.data.dataset import Dataset
from latewood.data.target_column import get_requested_task, is_class_like
from latewood.data.timeseries.panel import find_panel, has_low_counts
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.plan_validation import check_custom_metric_direction, validate_plan
from latewood.targets.regression import RegressionTarget

_TaggedUnion = RegressionTarget | ClassificationTarget
TARGET_TYPES: dict[TaskName, type[Target]] = {target_type.task: target_type for target_type in _TaggedUnion.__args__}

# The type of a saved field. msgspec needs the union to decode it, while code may rely only on the base class.
if TYPE_CHECKING:
    StoredTarget = Target
else:
    StoredTarget = _TaggedUnion


def resolve_task(plan: Plan, dataset: Dataset, can_disable_log_target: bool = False) -> Plan:
    """Return `plan` with its task, its metric and the settings that those imply.

    Args:
        plan: A plan whose `task` and `metric` may be None.
        dataset: The training rows.
        can_disable_log_target: Whether to turn off `plan.log_target` if many labels are negative, and not raise.

    Raises:
        LatewoodError: If the target is constant, or a setting does not apply to the task or to `dataset`.
    """
    require_registered_metric(plan.metric)
    labels = dataset.frame[plan.target]
    if labels.n_unique() < 2:
        raise LatewoodError(
            f'"{plan.target}" is {labels[0]} in every training row, so there is nothing to learn.',
            f"Check {format_argument('target')}, or give rows in which it varies.",
        )
    task = get_requested_task(plan) or _infer_task(plan, dataset)
    target_type = TARGET_TYPES[task]
    if plan.metric and not is_custom_metric(plan.metric) and plan.metric not in target_type.metrics:
        raise LatewoodError(
            f"{plan.metric} is not a metric for {task}.",
            f"Change {format_argument('metric')} or {format_argument('task')}.",
        )
    plan = replace(plan, task=task, metric=plan.metric or target_type.get_default_metric(plan))
    plan = target_type.resolve_plan(plan, dataset, can_disable_log_target)
    validate_plan(plan, dataset)
    return plan


def _infer_task(plan: Plan, dataset: Dataset) -> TaskName:
    if has_low_counts(dataset, plan) and find_panel(dataset, plan):
        return "regression"  # In a set of time series, a few small integers are counts and not classes.
    return "classification" if plan.positive or is_class_like(dataset.frame[plan.target]) else "regression"


def fit_target(dataset: Dataset, plan: Plan) -> Target:
    """Fit the target type of `plan.task` to the training rows in `dataset`. `plan` comes from `resolve_task`."""
    assert plan.task
    target = TARGET_TYPES[plan.task].fit(dataset, plan)
    if is_custom_metric(plan.metric):
        check_custom_metric_direction(plan, target, dataset)
    return target
