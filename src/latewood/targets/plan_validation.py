"""Checks of a plan's settings against the training rows, for every task. Each target type adds checks of its own."""

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.metrics.scores import compute_mean_loss
from latewood.data.dataset import Dataset
from latewood.data.weights import parse_sample_weight
from latewood.targets.base import Target

_METRIC_CHECK_ROW_COUNT = 20_000  # Limits the time spent in a slow custom metric.


def validate_plan(plan: Plan, dataset: Dataset) -> None:
    """Raise a `LatewoodError` if the weights, the monotonic constraints or `portable` of `plan` cannot be used.

    `dataset` holds the training rows, each of which must have a nonzero weight.
    """
    if plan.weight and not parse_sample_weight(dataset.frame, plan.weight).all():
        raise LatewoodError(
            f'the rows were split without their weights, and "{plan.weight}" is 0 or missing in some.',
            f"Pass {format_argument('weight', plan.weight)} to split, which leaves those out.",
        )
    if plan.context and plan.portable:
        raise LatewoodError(
            f"{format_argument('context', True)} makes features from other rows, which an ONNX export cannot carry, "
            f"so it conflicts with {format_argument('portable', True)}.",
            "Omit one of them.",
        )
    _check_monotonic_constraints(plan)


def _check_monotonic_constraints(plan: Plan) -> None:
    conflicting_columns = set(plan.increasing) & set(plan.decreasing)
    if conflicting_columns:
        raise LatewoodError(
            f"{format_quoted_names(sorted(conflicting_columns))} is both increasing and decreasing.", "Choose one."
        )
    join_keys = [name for join in plan.tables if join.aggregates for name in join.main_key]
    reserved_columns = {*plan.reserved_columns, plan.group, *join_keys}
    invalid_columns = reserved_columns.intersection(plan.increasing + plan.decreasing)
    if invalid_columns:
        raise LatewoodError(
            f"{format_quoted_names(sorted(map(str, invalid_columns)))} is the target, time, weight or a key, so it can "
            "have no monotonic constraint.",
            f"Name other columns in {format_argument('increasing')} and {format_argument('decreasing')}.",
        )


def check_custom_metric_direction(plan: Plan, target: Target, dataset: Dataset) -> None:
    """Raise a `LatewoodError` if `plan.metric` is higher for ideal predictions than for shuffled ones.

    A custom metric must be a loss. Given a score instead, the search would select the worst model.

    Args:
        plan: Its `metric` names a registered custom metric.
        target: The fitted target, which encodes the labels and builds the ideal predictions.
        dataset: The training rows, of which a sample is scored.
    """
    frame = dataset.subsample_rows(_METRIC_CHECK_ROW_COUNT).frame
    y_true = target.encode(frame)
    scoring = target.build_scoring_params(frame)
    ideal_predictions = target.build_ideal_predictions(y_true)
    shuffled_predictions = np.random.default_rng(0).permutation(ideal_predictions)
    ideal_loss = compute_mean_loss(str(plan.metric), y_true, ideal_predictions, scoring)
    shuffled_loss = compute_mean_loss(str(plan.metric), y_true, shuffled_predictions, scoring)
    if ideal_loss > shuffled_loss:
        raise LatewoodError(
            f"the metric {plan.metric} is higher for better predictions.", "Return an error, such as 1 - score."
        )
