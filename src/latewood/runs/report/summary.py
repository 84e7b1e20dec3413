"""The headline statistics of a run's report, derived from its record, and their formatting."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latewood.core.metrics.scores import convert_score_to_error
from latewood.display.formatting import format_rounded
from latewood.explain.error_analysis import ConfusionCounts, ErrorAnalysis
from latewood.explain.slices import SliceMetrics, is_mostly_nonnegative
from latewood.runs.record import RunRecord, SliceScore
from latewood.runs.report_data import ReportData

# A binary target's positive class is rare below this fraction of rows. Accuracy is then uninformative, because always
# predicting the negative class scores well, so the report leads with recall and lift.
_RARE_CLASS_FRACTION = 0.3
# Upper limits on the ratio of the largest to the smallest per-period metric, for the two labels of stability.
_MAX_STABLE_RATIO = 1.3
_MAX_FAIRLY_STABLE_RATIO = 2
# Below this fraction of the total feature importance, a column's partial dependence curve is mostly noise.
_MIN_IMPORTANCE_FRACTION = 0.02

_BASELINE_DISPLAY_NAMES = {
    "mean": "the average",
    "recent mean": "the recent average",
    "last value": "the last known value",
    "value a season ago": "the value a season ago",
}


def format_amount(value: float) -> str:
    """Format `value` to three significant digits, since an estimate of error is no more precise than that."""
    return format_rounded(float(f"{value:.3g}"), value, 3)


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, with one decimal only below 10% or just below 100%."""
    needs_decimal = 0 < abs(fraction) < 0.0995 or 0.995 < fraction < 1
    return f"{fraction:z.1%}" if needs_decimal else f"{fraction:z.0%}"


def split_baseline_name(baseline_name: str) -> tuple[str, str]:
    """Split `baseline_name` into method and grouping: "mean by store" gives ("the average", "for each store")."""
    method, _, group = baseline_name.partition(" by ")
    return _BASELINE_DISPLAY_NAMES.get(method, method), f"for each {group}" if group else ""


def format_baseline_name(baseline_name: str) -> str:
    """Return `baseline_name` as a phrase, such as "the average for each store"."""
    return " ".join(split_baseline_name(baseline_name)).strip()


def format_error_reduction(reduction: float) -> str:
    """Format a relative error reduction: 0.25 as "25% less error", and -0.25 as "25% more error"."""
    return f"{format_percent(abs(reduction))} {'less' if reduction >= 0 else 'more'} error"


@dataclass(frozen=True)
class ReportSummary:
    """The statistics that the report shows: of the test set if the run was tested, otherwise of the validation rows.

    Attributes:
        record: The run's record.
        report_data: The data behind the charts.
        error_analysis: The breakdown of the model's errors.
        score: The model's score by the plan's metric.
        scores: The model's score by each applicable metric.
        baseline_scores: The score of each baseline by the plan's metric.
    """

    record: RunRecord
    report_data: ReportData
    error_analysis: ErrorAnalysis
    score: float
    scores: dict[str, float]
    baseline_scores: dict[str, float]

    @classmethod
    def from_record(cls, record: RunRecord) -> "ReportSummary | None":
        """Return the summary of `record`, or None if it has no report data or no scores."""
        evaluation = record.test_score or record.validation
        if not (record.report_data and evaluation):
            return None
        errors = record.test_errors or record.report_data.error_analysis
        return cls(record, record.report_data, errors, evaluation.score, evaluation.scores, evaluation.baselines)

    @property
    def is_classification(self) -> bool:
        return bool(self.report_data.class_labels)

    def convert_to_error(self, score: float) -> float:
        """Convert a score by the plan's metric to an error, which is lower when better and 0 when perfect."""
        return convert_score_to_error(str(self.record.plan.metric), score)

    def compute_error_reduction(self, model_score: float, baseline_score: float) -> float:
        """Return the fraction of the baseline's error that the model removes (a skill score).

        `model_score` and `baseline_score` are by the plan's metric. The result is negative if the model is worse.

        Against a perfect baseline, return 0 if the model is also perfect, and otherwise -1.
        """
        model_error = self.convert_to_error(model_score)
        baseline_error = self.convert_to_error(baseline_score)
        if not baseline_error:
            return -1.0 if model_error else 0.0
        return 1 - model_error / baseline_error

    @cached_property
    def ranked_baselines(self) -> list[tuple[str, float]]:
        """The name and score of each baseline, best first."""
        return sorted(self.baseline_scores.items(), key=lambda item: self.convert_to_error(item[1]))

    @property
    def error_reduction(self) -> float:
        """The fraction of the best baseline's error that the model removes."""
        _, best_baseline_score = self.ranked_baselines[0]
        return self.compute_error_reduction(self.score, best_baseline_score)

    @property
    def is_significantly_better(self) -> bool:
        """Whether the model beats the baselines by more than the noise."""
        if test_score := self.record.test_score:
            return all(finding.code != "no-better-than-baseline" for finding in test_score.findings)
        return bool(self.record.validation and self.record.validation.beats_baselines)

    def compute_slice_error_reductions(self, slices: tuple[SliceScore, ...]) -> list[float]:
        """Return the error reduction on each of a backtest's `slices`, against the best baseline on that slice."""
        metric = str(self.record.plan.metric)
        return [
            self.compute_error_reduction(slice_score.score, slice_score.get_best_baseline_score(metric))
            for slice_score in slices
        ]

    @property
    def mean_error(self) -> float:
        """The mean absolute error for regression, or the misclassification rate."""
        if not self.is_classification:
            return self.scores["mae"]
        # The accuracy stored in format 2 ignores the threshold, so the error analysis is preferred, unless it covers
        # only the sample of a sharded table.
        if self.error_analysis.overall_metrics and not self.record.shards:
            return self.error_analysis.overall_metrics.mean_error
        return 1 - self.scores["accuracy"]

    @property
    def relative_error(self) -> float | None:
        """The weighted absolute percentage error (WAPE) as a fraction, or None unless the target is nonnegative."""
        overall_metrics = self.error_analysis.overall_metrics
        y_true = np.array([true_value for true_value, _ in self.error_analysis.scatter_points])
        if overall_metrics and is_mostly_nonnegative(y_true) and overall_metrics.y_true_mean > 0:
            return self.scores["wape"]
        return None

    @property
    def positive_label(self) -> str:
        return self.report_data.positive_label or str(self.record.plan.positive)

    @property
    def positive_class_text(self) -> str:
        """The positive class as a condition, such as "outcome = Left"."""
        return f"{self.record.plan.target} = {self.positive_label}"

    @cached_property
    def current_confusion_counts(self) -> ConfusionCounts:
        """The one-vs-rest counts of the positive class under the model's current decision rule.

        The threshold is NaN for a multiclass model without one, which predicts the most probable class.
        """
        matrix = self.error_analysis.confusion_matrix
        positive_index = self.report_data.class_labels.index(self.positive_label)
        true_positives = matrix[positive_index][positive_index]
        false_positives = sum(row[positive_index] for row in matrix) - true_positives
        false_negatives = sum(matrix[positive_index]) - true_positives
        threshold = self.record.plan.threshold
        if threshold is None:
            threshold = 0.5 if len(matrix) == 2 else math.nan
        return ConfusionCounts(threshold, true_positives, false_positives, false_negatives)

    @property
    def positive_fraction(self) -> float:
        """The prevalence of the positive class."""
        if self.error_analysis.overall_metrics:
            return self.error_analysis.overall_metrics.y_true_mean
        counts = self.current_confusion_counts
        row_count = sum(map(sum, self.error_analysis.confusion_matrix))
        return (counts.true_positives + counts.false_negatives) / row_count

    @property
    def has_rare_positive_class(self) -> bool:
        return len(self.report_data.class_labels) == 2 and self.positive_fraction < _RARE_CLASS_FRACTION

    @property
    def top_decile_lift(self) -> float:
        """The positive rate among the 10% of rows with the highest probability, over the overall positive rate."""
        return self.scores["top_decile_lift"]

    @property
    def misclassification_costs(self) -> tuple[float, float] | None:
        """The costs of a false negative and of a false positive, or None unless the plan sets both."""
        plan = self.record.plan
        return (plan.cost_miss, plan.cost_false_alarm) if plan.cost_miss and plan.cost_false_alarm else None

    def compute_total_cost(self, counts: ConfusionCounts) -> float:
        """Return the cost of the errors in `counts`, or 0 if the plan has no misclassification costs."""
        false_negative_cost, false_positive_cost = self.misclassification_costs or (0.0, 0.0)
        return false_negative_cost * counts.false_negatives + false_positive_cost * counts.false_positives

    @property
    def period_metric_name(self) -> str:
        """The name of the metric by which time periods are compared."""
        if self.has_rare_positive_class:
            return "Top-decile lift"
        return "Accuracy" if self.is_classification else "Mean absolute error"

    def get_period_metric(self, period: SliceMetrics) -> float:
        """Return the metric that `period_metric_name` names. The lift of a period without positives is 0."""
        if self.has_rare_positive_class:
            return period.top_decile_lift or 0.0
        return 1 - period.mean_error if self.is_classification else period.mean_error

    def format_period_metric(self, value: float) -> str:
        """Format a value that `get_period_metric` returned."""
        if self.has_rare_positive_class:
            return f"{value:.1f}×"
        return format_percent(value) if self.is_classification else format_amount(value)

    @property
    def period_metrics(self) -> list[float]:
        """The metric of each period in which it is defined."""
        return [
            self.get_period_metric(period)
            for period in self.error_analysis.period_metrics
            if period.top_decile_lift is not None or not self.has_rare_positive_class
        ]

    @property
    def stability_label(self) -> str:
        """A rating of how much the error, or the lift of a rare class, varies between periods."""
        if self.has_rare_positive_class:
            values = self.period_metrics
        else:
            values = [period.mean_error for period in self.error_analysis.period_metrics]
        if max(values) <= _MAX_STABLE_RATIO * min(values):
            return "Stable"
        return "Fairly stable" if max(values) <= _MAX_FAIRLY_STABLE_RATIO * min(values) else "Unstable"

    @cached_property
    def importance_fractions(self) -> dict[str, float]:
        """The permutation importance of each important column, as a fraction of the sum of positive importances."""
        importance = self.record.importance
        if not (importance and self.record.validation):
            return {}
        total_increase = sum(increase for increase in importance.error_increases.values() if increase > 0)
        increases = importance.select_important_columns(self.record.validation.score)
        return {name: increase / total_increase for name, increase in increases.items()}

    @property
    def important_columns(self) -> list[str]:
        """The columns that are important enough for the report to show their partial dependence."""
        return [name for name, fraction in self.importance_fractions.items() if fraction >= _MIN_IMPORTANCE_FRACTION]
