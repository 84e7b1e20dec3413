"""The charts and tables of a run's report, which the template page.html calls.

Each `render_*` function returns HTML with its text already escaped, or an empty string if there is nothing to plot.

The `summary` parameter is the `ReportSummary` of the run. Its scores and errors are those of the test set if the run
was tested, and otherwise of the validation rows. A baseline is a naive predictor, such as the recent average.
"""

from dataclasses import replace

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY
from latewood.display.formatting import format_prediction, format_value
from latewood.display.html_charts import (
    ChartBar,
    ChartSeries,
    TickFunction,
    compute_date_ticks,
    compute_number_ticks,
    compute_percent_ticks,
    render_bar_chart,
    render_xy_chart,
)
from latewood.display.tables import TextTable
from latewood.display.waterfall_steps import build_waterfall_steps, combine_smallest_amounts
from latewood.explain.error_analysis import ConfusionCounts, ExplainedExample
from latewood.explain.results import PartialDependence
from latewood.explain.slices import SliceMetrics
from latewood.runs.record import SliceScore
from latewood.runs.report.summary import (
    ReportSummary,
    format_amount,
    format_error_reduction,
    format_percent,
    split_baseline_name,
)

# Limits that keep a chart or table legible.
_MAX_IMPORTANCE_BARS = 10
_MAX_WATERFALL_STEPS = 6
_MAX_CONFUSION_CLASSES = 8
# Characters of a bar's label that fit on one line of a narrow screen.
_MAX_LABEL_LENGTH = 20
# Precision is too noisy to plot at a threshold with fewer predicted positives than this.
_MIN_PREDICTED_POSITIVES = 10
# The threshold table lists the highest threshold that reaches each of these recalls.
_RECALL_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_DECILE_NAMES = ("Top", "2nd", "3rd", "4th", "5th", "6th", "7th", "8th", "9th", "Bottom")


def _get_target_ticks(summary: ReportSummary) -> TickFunction:
    return compute_percent_ticks if summary.is_classification else compute_number_ticks


def _get_time_ticks(summary: ReportSummary) -> TickFunction:
    return compute_date_ticks if summary.report_data.has_calendar else compute_number_ticks


def _format_target_value(summary: ReportSummary, value: float) -> str:
    return format_percent(value) if summary.is_classification else format_amount(value)


def _describe_target_mean(summary: ReportSummary) -> str:
    if summary.is_classification:
        return f"Fraction of rows with {summary.positive_class_text}"
    return f"Average {summary.record.plan.target}"


def render_actual_vs_predicted(summary: ReportSummary) -> str:
    """Render the calibration by decile of a classifier's `summary`, or else true against predicted values."""
    errors = summary.error_analysis
    if summary.is_classification:
        bars = [
            ChartBar(f"{name} (predicted {format_percent(y_pred)})", y_true, format_percent(y_true))
            for name, (y_pred, y_true) in zip(_DECILE_NAMES, errors.calibration_curve[::-1], strict=False)
        ]
        return render_bar_chart(_describe_target_mean(summary), bars, "By decile of predicted probability")
    scatter = ChartSeries("a row", [(y_pred, y_true) for y_true, y_pred in errors.scatter_points], is_line=False)
    predictions = [y_pred for y_pred, _ in scatter.points]
    diagonal = ChartSeries("zero error", [(bound, bound) for bound in (min(predictions), max(predictions))], "grey")
    title = f"Actual {summary.record.plan.target} against predicted"
    return render_xy_chart(title, [diagonal, scatter], x_label="predicted")


def render_baseline_chart(summary: ReportSummary) -> str:
    """Render the errors of the model and each baseline in `summary`, scaled so that the best baseline's is 100."""
    _, best_baseline_score = summary.ranked_baselines[0]
    reference_error = summary.convert_to_error(best_baseline_score) or 1.0

    def build_bar(label: str, sublabel: str, score: float, color: str) -> ChartBar:
        error = summary.convert_to_error(score)
        return ChartBar(label.capitalize(), error, f"{100 * error / reference_error:,.0f}", sublabel, color)

    bars = [build_bar("this model", "", summary.score, "green")]
    bars += [build_bar(*split_baseline_name(name), score, "grey") for name, score in summary.ranked_baselines]
    return render_bar_chart("Error, with the best baseline as 100", bars, "Shorter is better")


def _build_period_bar(period_name: str, value: float, value_text: str, color: str = "green") -> ChartBar:
    """Return a bar for a period. A long "START to END" label is split over two lines, to fit a narrow screen."""
    if len(period_name) <= _MAX_LABEL_LENGTH:
        return ChartBar(period_name, value, value_text, color=color)
    start, separator, end = period_name.partition(" to ")
    return ChartBar(start, value, value_text, separator + end, color)


def render_period_metric_chart(summary: ReportSummary) -> str:
    """Render the error, accuracy or lift in each period of `summary.error_analysis`."""
    bars = []
    for period in summary.error_analysis.period_metrics:
        value = summary.get_period_metric(period)
        has_no_positives = summary.has_rare_positive_class and period.top_decile_lift is None
        value_text = "no positives" if has_no_positives else summary.format_period_metric(value)
        bars.append(_build_period_bar(period.name, value, value_text))
    return render_bar_chart(f"{summary.period_metric_name}, by period", bars)


def render_predictions_over_time(summary: ReportSummary) -> str:
    """Render the mean true and predicted values in `summary.error_analysis` against time."""
    series = [
        ChartSeries("actual", summary.error_analysis.y_true_by_time, "gold"),
        ChartSeries("predicted", summary.error_analysis.y_pred_by_time),
    ]
    title = f"{_describe_target_mean(summary)} over time"
    return render_xy_chart(title, series, x_ticks=_get_time_ticks(summary), y_ticks=_get_target_ticks(summary))


def render_backtest_chart(summary: ReportSummary, title: str, slices: tuple[SliceScore, ...]) -> str:
    """Render the model's error reduction against the best baseline on each slice of a backtest.

    Args:
        summary: Supplies the metric.
        title: The chart's title.
        slices: The backtest's scores on each slice, such as a fold. Each gives one bar, in this order.
    """
    bars = []
    for slice_score, reduction in zip(slices, summary.compute_slice_error_reductions(slices), strict=True):
        color = "green" if reduction >= 0 else "rust"
        bars.append(_build_period_bar(slice_score.name, reduction, format_error_reduction(reduction), color))
    return render_bar_chart(title, bars, "Against the best baseline in each")


def render_threshold_charts(summary: ReportSummary) -> list[str]:
    """Render precision and recall against the decision threshold, and the total cost if `summary` has costs."""
    counts_by_threshold = summary.error_analysis.counts_by_threshold
    current_threshold = summary.current_confusion_counts.threshold
    markers = [] if np.isnan(current_threshold) else [("in use", current_threshold)]

    def render_chart(title: str, series: list[ChartSeries], y_ticks: TickFunction) -> str:
        return render_xy_chart(
            title,
            series,
            x_label="threshold",
            x_ticks=compute_percent_ticks,
            y_ticks=y_ticks,
            x_markers=markers,
            has_zero_baseline=True,
        )

    recall_points = [(counts.threshold, counts.recall) for counts in counts_by_threshold]
    precision_points = [
        (counts.threshold, counts.precision)
        for counts in counts_by_threshold
        if counts.true_positives + counts.false_positives >= _MIN_PREDICTED_POSITIVES
    ]
    series = [ChartSeries("recall", recall_points), ChartSeries("precision", precision_points, "blue")]
    charts = [render_chart("Recall and precision by threshold", series, compute_percent_ticks)]
    if summary.misclassification_costs:
        cost_points = [(counts.threshold, summary.compute_total_cost(counts)) for counts in counts_by_threshold]
        cost_series = [ChartSeries("", cost_points, "rust")]
        charts.append(render_chart("Cost of the errors on these rows", cost_series, compute_number_ticks))
    return charts


def _select_table_thresholds(summary: ReportSummary) -> dict[ConfusionCounts, str]:
    """Return the counts to tabulate, each with a note: at each recall level, the cheapest and the current threshold."""
    descending_counts = summary.error_analysis.counts_by_threshold[::-1]
    notes = {}
    for recall in _RECALL_LEVELS:
        first_match = next((counts for counts in descending_counts if counts.recall >= recall), descending_counts[-1])
        notes[first_match] = ""
    if summary.misclassification_costs:
        notes[min(descending_counts, key=summary.compute_total_cost)] = "cheapest"
    for counts in descending_counts:
        if counts.threshold == summary.current_confusion_counts.threshold:
            notes[counts] = f"in use, {notes[counts]}" if notes.get(counts) else "in use"
    return notes


def build_threshold_table(summary: ReportSummary) -> TextTable:
    """Return recall, precision, error counts and any cost at selected thresholds of `summary`, highest first."""
    notes = _select_table_thresholds(summary)
    header = ["Threshold", "Recall", "Precision", "False positives", "False negatives"]
    if summary.misclassification_costs:
        header.append("Cost")
    rows = []
    for counts in sorted(notes, key=lambda counts: -counts.threshold):
        has_predicted_positives = counts.true_positives + counts.false_positives > 0
        row = [
            f"{100 * counts.threshold:.4g}% {notes[counts]}".strip(),
            format_percent(counts.recall),
            format_percent(counts.precision) if has_predicted_positives else "",
            counts.false_positives,
            counts.false_negatives,
        ]
        if summary.misclassification_costs:
            row.append(format_value(summary.compute_total_cost(counts)))
        rows.append(tuple(row))
    return TextTable("", header, rows)


def build_confusion_table(summary: ReportSummary) -> TextTable:
    """Return the confusion matrix of the most frequent classes in `summary`, with true classes as rows."""
    matrix = np.array(summary.error_analysis.confusion_matrix)
    labels = summary.report_data.class_labels
    class_counts = matrix.sum(axis=1)
    class_indices = np.sort(np.argsort(-class_counts, kind="stable")[:_MAX_CONFUSION_CLASSES])
    header = ("Actual", "Rows", *(f"Predicted {labels[index]}" for index in class_indices))
    rows = [
        (labels[index], int(class_counts[index]), *matrix[index, class_indices].tolist()) for index in class_indices
    ]
    return TextTable("", header, rows)


def render_importance_chart(summary: ReportSummary) -> str:
    """Render the permutation feature importance of the most important columns in `summary`."""
    fractions = list(summary.importance_fractions.items())[:_MAX_IMPORTANCE_BARS]
    bars = [ChartBar(name, fraction, format_percent(fraction)) for name, fraction in fractions]
    subtitle = "The increase in error when a column is shuffled, as a fraction of the total"
    return render_bar_chart("Feature importance", bars, subtitle)


def _is_continuous(sorted_values: list[float]) -> bool:
    """Return whether a numeric grid has fractional values, or too many and too widely spread integers for bars."""
    has_many_values = len(sorted_values) > 10 and sorted_values[-1] - sorted_values[0] >= 20
    return has_many_values or any(value % 1 for value in sorted_values)


def render_partial_dependence(summary: ReportSummary, curve: PartialDependence) -> str:
    """Render `curve` as a line for a continuous column, and as bars for categories or a few integers.

    `summary` supplies the name and the format of the predicted quantity.
    """
    if summary.is_classification:
        subtitle = f"Predicted probability of {summary.positive_class_text}"
    else:
        subtitle = f"Predicted {summary.record.plan.target}"
    points = list(zip(curve.values, curve.mean_curve, strict=True))
    numeric_points = [(value, mean) for value, mean in points if not isinstance(value, str)]
    if _is_continuous([value for value, _ in numeric_points]):
        series = [ChartSeries("", numeric_points)]
        y_ticks = _get_target_ticks(summary)
        return render_xy_chart(curve.column, series, subtitle=subtitle, x_label=curve.column, y_ticks=y_ticks)

    is_categorical = not numeric_points
    # Numeric codes keep their order. Other categories are sorted by their prediction.
    if is_categorical and not all(str(value).isdigit() for value in curve.values):
        points.sort(key=lambda point: -point[1])
    if is_categorical and len(points) > 7:  # A curve this long may omit the less frequent categories.
        subtitle += ", at its most frequent values"
    bars = [
        ChartBar(value if isinstance(value, str) else f"{value:.0f}", mean, _format_target_value(summary, mean))
        for value, mean in points
    ]
    return render_bar_chart(curve.column, bars, subtitle)


def render_segment_chart(summary: ReportSummary, title: str, segments: list[SliceMetrics]) -> str:
    """Render the positive rate or the mean absolute error of each segment, followed by that of all rows.

    Args:
        summary: Supplies the task and the metrics of all rows.
        title: The chart's title.
        segments: The metrics of subsets of the rows. For regression, they are drawn by descending error.
    """
    overall_metrics = summary.error_analysis.overall_metrics
    if not (segments and overall_metrics):
        return ""
    if summary.is_classification:
        subtitle = _describe_target_mean(summary)
    else:
        subtitle = "Mean absolute error"
        segments = sorted(segments, key=lambda segment: -segment.mean_error)
    bars = []
    for segment in (*segments, overall_metrics):
        value = segment.y_true_mean if summary.is_classification else segment.mean_error
        value_text = _format_target_value(summary, value)
        bars.append(ChartBar(segment.name, value, value_text, _describe_segment(summary, segment)))
    bars[-1] = replace(bars[-1], color="grey")
    return render_bar_chart(title, bars, subtitle)


def _describe_segment(summary: ReportSummary, segment: SliceMetrics) -> str:
    size_text = f"{segment.row_count:,} rows"
    if summary.is_classification:
        return f"predicted {format_percent(segment.y_pred_mean)} · {size_text}"
    if summary.relative_error is not None and segment.y_true_mean > 0:
        return f"{size_text} · {format_percent(segment.mean_error / segment.y_true_mean)} of value"
    return size_text


def render_waterfall_chart(example: ExplainedExample) -> str:
    """Render the feature contributions of `example`, as a waterfall from the base value to the prediction."""
    explanation = example.explanation
    scale = explanation.scale
    labeled_amounts = combine_smallest_amounts(explanation.list_waterfall_steps(), _MAX_WATERFALL_STEPS)
    base_text = format_prediction(explanation.base, scale)
    bars = [ChartBar("Base value", 0, base_text, color="grey", start_value=explanation.base)]
    for step in build_waterfall_steps(labeled_amounts, explanation.base, scale):
        color = "green" if step.amount >= 0 else "rust"
        bars.append(ChartBar(step.label, step.amount, step.amount_text, color=color, start_value=step.start_value))
    end_value = bars[-1].start_value + bars[-1].value
    total_text = format_prediction(explanation.total, scale)
    bars.append(ChartBar("Prediction", 0, total_text, color="grey", start_value=end_value))
    return render_bar_chart(example.caption, bars, explanation.output_name)


def render_target_over_time(summary: ReportSummary) -> str:
    """Render the mean target and trend in `summary` against time, marking where the validation and test sets start."""
    record = summary.record
    test_points = record.test_errors.y_true_by_time if record.test_errors else []
    series = [
        ChartSeries("actual", summary.report_data.target_by_time + test_points, "gold"),
        ChartSeries("fitted trend", summary.report_data.trend_by_time),
    ]
    markers = [
        (set_summary.name, set_summary.first / SECONDS_PER_DAY)
        for set_summary in record.set_summaries[1:]
        if set_summary.first is not None
    ]
    return render_xy_chart(
        f"{_describe_target_mean(summary)} over all the rows",
        series,
        x_ticks=_get_time_ticks(summary),
        y_ticks=_get_target_ticks(summary),
        x_markers=markers,
    )


def render_roc_curve(summary: ReportSummary) -> str:
    """Render the ROC curve of the positive class, from `summary.error_analysis`."""
    series = [ChartSeries("chance", [(0, 0), (1, 1)], "grey"), ChartSeries("model", summary.error_analysis.roc_curve)]
    return render_xy_chart(
        "True positive rate (ROC curve)",
        series,
        x_label="false positive rate",
        x_ticks=compute_percent_ticks,
        y_ticks=compute_percent_ticks,
    )
