"""Computing the data behind the report's charts, as aggregates that are small enough to store in run.json.

The test set is never read here: all of it comes from the development set, the training and validation rows.
"""

from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.explain.error_analysis import (
    ErrorAnalysis,
    XYPoints,
    compute_error_analysis,
    compute_means_by_time,
)
from latewood.explain.partial_dependence import compute_partial_dependence
from latewood.explain.permutation_importance import PermutationImportance, compute_permutation_importance
from latewood.explain.predictions import get_explainer
from latewood.explain.results import PartialDependence, TreeSummary
from latewood.explain.tree_summary import summarize_first_tree
from latewood.model.state import FittedModel
from latewood.model_selection.baselines import select_baseline_group_columns
from latewood.model_selection.cross_validation import CrossValidationResult
from latewood.model_selection.splitters import build_rolling_folds
from latewood.preprocessing.preprocessor import FeatureInfo
from latewood.targets.classification import ClassificationTarget
from latewood.targets.registry import fit_target
from latewood.training.evaluate import ValidationScores, evaluate_plan
from latewood.training.proxy import ProxyEvaluator

# Rows sampled for the chart of the target over time, which bounds its cost.
_MAX_TIMELINE_ROWS = 300_000
# Periods in that chart.
_TIMELINE_PERIOD_COUNT = 80
# Partial dependence curves in the report.
_MAX_CURVE_COUNT = 4
# How a column is described if a feature with one of these roles reads it.
_USAGE_BY_FEATURE_ROLE = {"flag": "flags", "history": "lag features", "key": "lag features"}


class ColumnUsage(msgspec.Struct, frozen=True):
    """One row of the report's column table.

    Attributes:
        column_name: The name of the column.
        type_description: How it is parsed, such as "category (12)". Empty if the schema does not list it.
        usage_description: Its role in the plan, the features derived from it, or why it is unused.
    """

    column_name: str = msgspec.field(name="column")
    type_description: str = msgspec.field(name="kind")
    usage_description: str = msgspec.field(name="use")


class ReportData(msgspec.Struct, frozen=True):
    """The data behind the report's charts.

    Attributes:
        output_description: The display name of the model output that is explained.
        class_labels: The classes as text. Empty for regression.
        has_calendar: Whether times are calendar dates, rather than a numeric order.
        target_by_time: (Time in days, mean target) for each period. Empty if the rows have no time order.
        trend_by_time: The model's fitted trend at the same times. Empty if it has none.
        partial_dependences: The curves of the most important columns.
        example_tree: The top levels of one of the model's trees.
        column_usages: How each column is parsed and used.
        error_analysis: The breakdown of the errors on the validation rows.
        positive_label: The positive class. None for regression.
        validation: The validation scores, if the run has no search result to hold them.
        importance: The permutation feature importance, if the run has no search result to hold it.
    """

    output_description: str = msgspec.field(name="subject")
    class_labels: list[str] = msgspec.field(name="classes")
    has_calendar: bool = msgspec.field(name="calendar")
    target_by_time: XYPoints
    trend_by_time: XYPoints
    partial_dependences: list[PartialDependence] = msgspec.field(name="dependences")
    example_tree: TreeSummary = msgspec.field(name="tree")
    column_usages: list[ColumnUsage] = msgspec.field(name="readings")
    error_analysis: ErrorAnalysis = msgspec.field(name="errors")
    positive_label: str | None = msgspec.field(default=None, name="positive")
    validation: ValidationScores | None = None
    importance: PermutationImportance | None = None


class PlanReportResult(NamedTuple):
    """The result of `build_report_data_for_plan`.

    Attributes:
        report_data: The report's data, including validation scores and feature importance.
        findings: Diagnostics from the validation.
        proxy_evaluator: The cache of proxy fits (cheap, low-fidelity fits), which the final fit can reuse.
    """

    report_data: ReportData
    findings: list[Finding]
    proxy_evaluator: ProxyEvaluator


def build_report_data_for_plan(
    development_set: Dataset, plan: Plan, executor: Executor, deadline: Deadline
) -> PlanReportResult:
    """Validate a fixed plan, and build the report's data for a run without a search.

    Args:
        development_set: The training and validation rows, which are split into rolling folds.
        plan: The model configuration to validate.
        executor: Runs the fits.
        deadline: The time budget of the validation.
    """
    folds = build_rolling_folds(development_set, plan, SEARCH_SETTINGS.fold_count)
    target = fit_target(development_set, plan)
    proxy_evaluator = ProxyEvaluator(folds, target, plan, executor)
    group_columns = select_baseline_group_columns(folds[0].train, target, plan, executor)
    evaluation = evaluate_plan(folds, plan, proxy_evaluator, group_columns, deadline, uses_full_fit=False)
    model = evaluation.fit_result.model
    importance = compute_permutation_importance(model, folds[0].valid, executor.thread_count)
    report_data = build_report_data(model, development_set, evaluation.backtest, list(importance.error_increases))
    report_data = msgspec.structs.replace(report_data, validation=evaluation.validation_scores, importance=importance)
    return PlanReportResult(report_data, evaluation.findings, proxy_evaluator)


def build_report_data(
    model: FittedModel, development_set: Dataset, cv_result: CrossValidationResult, ranked_columns: list[str]
) -> ReportData:
    """Build the report's data, except for `validation` and `importance`.

    Args:
        model: A model that was fitted without the validation rows of the first fold of `cv_result`.
        development_set: The training and validation rows.
        cv_result: Out-of-sample predictions for each fold.
        ranked_columns: Input columns by decreasing feature importance.
    """
    sample = development_set.subsample_rows(_MAX_TIMELINE_ROWS)
    y = model.target.to_numeric(model.target.encode(sample.frame))
    target_by_time = compute_means_by_time(sample.times, y, _TIMELINE_PERIOD_COUNT) if sample.is_temporal else []
    validation_frame = cv_result.folds[0].dataset.frame
    positive_index = model.target.positive_index
    is_classification = isinstance(model.target, ClassificationTarget)
    explainer = get_explainer(model)
    curve_columns = [name for name in ranked_columns if _has_informative_curve(model, validation_frame, name)]
    return ReportData(
        output_description=explainer.format_output_name(positive_index),
        class_labels=list(map(str, model.target.classes)),
        has_calendar=sample.has_calendar,
        target_by_time=target_by_time,
        trend_by_time=_compute_trend_by_time(model, target_by_time),
        partial_dependences=[
            compute_partial_dependence(
                explainer, validation_frame, name, positive_index, name in model.profile.numeric_categories
            )
            for name in curve_columns[:_MAX_CURVE_COUNT]
        ],
        example_tree=summarize_first_tree(explainer),
        column_usages=list_column_usages(model),
        error_analysis=compute_error_analysis(model, cv_result.folds, ranked_columns),
        positive_label=str(model.target.classes[positive_index]) if is_classification else None,
    )


def _has_informative_curve(model: FittedModel, frame: pl.DataFrame, column_name: str) -> bool:
    """Return whether the column is an input that is not the time, a constant or a mostly unique category."""
    if column_name in model.plan.time or column_name not in model.columns or column_name not in frame.columns:
        return False
    distinct_count = frame[column_name].drop_nulls().n_unique()
    if distinct_count <= 1:
        return False
    return model.encoder.logical_types[column_name] != "category" or 2 * distinct_count < frame.height


def _compute_trend_by_time(model: FittedModel, target_by_time: XYPoints) -> XYPoints:
    """Return the trend of the highest-weighted member that has one and no linear term, shifted to the target's mean."""
    margins = [member.base_margin for member in sorted(model.members, key=lambda member: -member.weight)]
    trend = next((margin.trend for margin in margins if margin.trend and not margin.linear_margin), None)
    if trend is None or not target_by_time:
        return []
    days, target_means = np.transpose(target_by_time)
    curve = trend.evaluate_curves(days * SECONDS_PER_DAY)
    transformed_means = np.log1p(target_means.clip(0)) if model.output_transform.uses_log_target else target_means
    offset = np.mean(transformed_means - curve)
    trend_values = model.output_transform.inverse_transform_target(curve + offset)
    return list(zip(days.tolist(), trend_values.tolist(), strict=True))


def list_column_usages(model: FittedModel) -> list[ColumnUsage]:
    """Return how `model` parses and uses each column: first those in its schema, then any others that it reads."""
    plan = model.plan
    feature_usages = _describe_feature_usages(model)
    plan_roles = dict.fromkeys(plan.drop, "dropped") | {
        plan.target: "the target",
        str(plan.group): "the groups",
        str(plan.known_at): "the label arrival time",
        str(plan.weight): "the weights",
    }
    usages = []
    for name, column_format in model.schema.formats.items():
        encoder = model.pipeline.preprocessor.get_column_encoder(name)
        if encoder:
            type_text = f"{encoder.logical_type} ({len(encoder.labels):,})" if encoder.labels else encoder.logical_type
            unused_text = "too weak to keep"
        else:
            type_text = str(column_format.logical_type)
            unused_text = "not used: missing, constant or unique"
        usage_text = plan_roles.get(name) or feature_usages.get(name) or unused_text
        if name in plan.time:
            usage_text = f"the time: {usage_text}"
        usages.append(ColumnUsage(name, type_text + column_format.describe_notation(), usage_text))
    usages += [ColumnUsage(name, "", text) for name, text in feature_usages.items() if name not in model.schema.formats]
    return usages


def _describe_feature_usages(model: FittedModel) -> dict[str, str]:
    """Map each source column of a used feature to its distinct usages, separated by commas."""
    usages_by_column: dict[str, list[str]] = {}
    for feature_index in model.used_feature_indices:
        feature = model.pipeline.features[feature_index]
        for name in feature.source_columns:
            usages_by_column.setdefault(name, []).append(_describe_feature(feature))
    return {name: ", ".join(dict.fromkeys(usages)) for name, usages in usages_by_column.items()}


def _describe_feature(feature: FeatureInfo) -> str:
    if feature.role == "derived":
        return "with other columns" if len(feature.source_columns) > 1 else "earlier rows' targets"
    return _USAGE_BY_FEATURE_ROLE.get(feature.role, feature.part)
