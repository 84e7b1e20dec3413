"""Measuring a model's error on labeled production rows, and testing whether it has grown.

The error is compared with the score that was recorded with the model. Rows that would bias it are excluded: those with
invalid labels, those too young for their label to be final (immature), and those that the model has learned.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.findings import Finding
from latewood.core.metrics.bootstrap import assign_time_blocks, compute_confidence_interval
from latewood.core.metrics.custom import is_unregistered_metric
from latewood.core.metrics.scores import ScoringParams, compute_score, convert_score_to_error
from latewood.data.postdated_times import infer_extraction_time
from latewood.data.sentinels import detect_target_sentinels
from latewood.data.target_column import MIN_DOMINANT_FRACTION
from latewood.io.parsing.dates import format_iso_timestamp
from latewood.model.state import FittedModel
from latewood.monitoring.learned_rows import compute_learned_mask, describe_undetected_rows
from latewood.monitoring.results import PeriodScore
from latewood.targets.negative_values import find_unscorable_targets
from latewood.targets.regression import RegressionTarget

MIN_TEST_ROW_COUNT = 30  # Fewer rows are not tested for drift or for a grown error.
_MAX_ERROR_RATIO = 1.15  # The tolerated multiple of the recorded error.
_MAX_PERIOD_COUNT = 8
_ROWS_PER_PERIOD = 50  # The minimum average size of a reported period.
_NO_LABELS_REASON = "The error: these rows lack the target. Add it once it is known."


@dataclass(frozen=True)
class LabeledPredictions:
    """Labels and predictions. The first axis of each array is the row.

    Attributes:
        content_hashes: Hashes by which learned rows are recognized.
        y_true: Target values or class indices.
        y_pred: Predictions or class probabilities.
        sample_weight: Positive weights, which are 1 if there is no weight column.
        times: Epoch seconds.
    """

    content_hashes: np.ndarray
    y_true: np.ndarray
    y_pred: np.ndarray
    sample_weight: np.ndarray
    times: np.ndarray

    @classmethod
    def from_batches(cls, batches: list["LabeledPredictions"]) -> "LabeledPredictions":
        """Concatenate `batches`, which may be an empty list."""
        if not batches:
            return cls(*(np.empty(0) for _ in fields(cls)))
        return cls(*(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.y_true)

    def __getitem__(self, row_selector: np.ndarray) -> "LabeledPredictions":
        return LabeledPredictions(*(getattr(self, field.name)[row_selector] for field in fields(self)))


@dataclass(frozen=True)
class PerformanceResult:
    """The outcome of `measure_performance`.

    Attributes:
        score: The model's metric, or None if it could not be computed.
        periods: The score by period.
        warnings: A finding if the error has grown significantly.
        notes: Findings on rows that were excluded.
        skip_reason: Why the rows cannot show that the error is in line with the recorded one, or None if they can.
    """

    score: float | None = None
    periods: tuple[PeriodScore, ...] = ()
    warnings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    skip_reason: str | None = None


def drop_invalid_labels(model: FittedModel, labeled: LabeledPredictions) -> tuple[LabeledPredictions, list[Finding]]:
    """Return `labeled` without the targets that an update of `model` would reject, and findings that describe those.

    They are sentinel values such as -999, and negative values that have no RMSLE. Classes are not checked.
    """
    if not len(labeled) or not isinstance(model.target, RegressionTarget):
        return labeled, []
    name = model.target.name
    y_true = labeled.y_true
    # The new labels alone may be too few to show the target's range.
    stored_labels = model.fitted_rows.latest_labels.y_true if model.fitted_rows else np.empty(0)
    candidates = () if name in model.plan.keep else detect_target_sentinels(np.append(stored_labels, y_true))
    sentinels = np.intersect1d(candidates, y_true)
    other_labels = y_true[~np.isin(y_true, sentinels)]
    is_unscorable, negative_findings = find_unscorable_targets(other_labels, stored_labels, model.plan)
    findings = list(negative_findings)
    for value in sentinels:
        row_count = np.sum(y_true == value)
        message = f'{value:g} in "{name}" is a sentinel value, so its {row_count:,} rows are left out of the error.'
        findings.append(Finding("placeholder", "warning", message, (name,)))
    return labeled[np.isin(y_true, other_labels[~is_unscorable])], findings


def drop_immature_labels(
    model: FittedModel, labeled: LabeledPredictions, times: np.ndarray, arrival_times: np.ndarray
) -> LabeledPredictions:
    """Drop the rows that are younger than the plan's gap. Their labels are a biased sample: the earliest to arrive.

    Args:
        model: The monitored model.
        labeled: The labeled rows.
        times: Epoch seconds of all rows, labeled or not.
        arrival_times: Epoch seconds at which labels arrived, with NaN where unknown. It may be empty.
    """
    time_spec = model.schema.time_spec
    if not (len(labeled) and model.plan.gap_days and time_spec and time_spec.has_calendar):
        return labeled
    cutoff = infer_extraction_time(times, arrival_times) - model.plan.gap_days * SECONDS_PER_DAY
    is_mature = labeled.times <= cutoff
    # With no arrival times, only missing labels show that the rows were extracted before they matured.
    if np.isnan(arrival_times).all() and np.sum(~is_mature) >= MIN_DOMINANT_FRACTION * np.sum(times > cutoff):
        return labeled
    return labeled[is_mature]


def measure_performance(model: FittedModel, labeled: LabeledPredictions) -> PerformanceResult:
    """Score the rows of `labeled` that `model` has not learned, and compare the result with its recorded score.

    The error on learned rows is optimistic. It is measured only if no row is new, and then has a `skip_reason`.
    """
    if not len(labeled):
        return PerformanceResult(skip_reason=_NO_LABELS_REASON)
    is_learned = compute_learned_mask(model, labeled.times, labeled.content_hashes)
    description = "are dated within the training period" if model.schema.time_spec else "are training rows"
    if is_learned.all():
        skip_reason = f"The error on new rows: all rows with the target {description}, so their error is optimistic."
        return replace(_score_rows(model, labeled), skip_reason=skip_reason)
    result = _score_rows(model, labeled[~is_learned])
    if cause := describe_undetected_rows(model, labeled.content_hashes, is_learned):
        result = replace(result, skip_reason=f"The error on new rows: these may include training rows, since {cause}.")
    if not is_learned.any():
        return result
    message = f"{is_learned.sum():,} rows {description}, and are left out of the error."
    return replace(result, notes=(Finding("rows-left-out", "note", message),))


def _score_rows(model: FittedModel, labeled: LabeledPredictions) -> PerformanceResult:
    order = np.argsort(labeled.times, kind="stable")
    labeled = labeled[order[~np.isnan(labeled.y_true[order])]]
    if not len(labeled):
        return PerformanceResult(skip_reason=_NO_LABELS_REASON)
    metric = str(model.plan.metric)
    if is_unregistered_metric(metric):
        skip_reason = f"The error: {metric} is a Python function. Monitor in Python, after latewood.use_metric."
        return PerformanceResult(skip_reason=skip_reason)
    if not model.schema.time_spec:  # One row per day, so that a period's start is a row index.
        labeled = replace(labeled, times=np.arange(len(labeled)) * SECONDS_PER_DAY)
    scoring = model.target.get_scoring_params(labeled.sample_weight if model.target.weight_column else None)
    scoring = scoring.with_threshold(model.plan.threshold)
    periods = _score_periods(model, labeled, scoring)
    score = compute_score(metric, labeled.y_true, labeled.y_pred, scoring)
    return replace(_test_error_growth(model, labeled, scoring, score), score=score, periods=periods)


def _score_periods(model: FittedModel, labeled: LabeledPredictions, scoring: ScoringParams) -> tuple[PeriodScore, ...]:
    """Compute the score and the bias in consecutive blocks of the time-ordered rows."""
    target = model.target
    time_spec = model.schema.time_spec
    period_count = max(1, min(_MAX_PERIOD_COUNT, len(labeled) // _ROWS_PER_PERIOD))
    period_indices = assign_time_blocks(labeled.times, period_count)
    periods = []
    for period_index in range(period_indices[-1] + 1):
        row_mask = period_indices == period_index
        period = labeled[row_mask]
        errors = target.select_output(period.y_pred, target.positive_index) - target.to_numeric(period.y_true)
        # The bias of a quantity is relative to its total, and that of a probability is absolute.
        if isinstance(target, RegressionTarget):
            bias = errors.sum() / (np.abs(period.y_true).sum() or 1.0)
        else:
            bias = errors.mean()
        if time_spec and time_spec.has_calendar:
            start = format_iso_timestamp(period.times[0])[:16]  # To the minute.
        else:
            start = f"{period.times[0] / SECONDS_PER_DAY:,.0f}"
        score = compute_score(str(model.plan.metric), period.y_true, period.y_pred, scoring[row_mask])
        periods.append(PeriodScore(start, len(period), score, float(bias)))
    return tuple(periods)


def _test_error_growth(
    model: FittedModel, labeled: LabeledPredictions, scoring: ScoringParams, score: float
) -> PerformanceResult:
    """Warn if the whole confidence interval of the error is above the tolerated multiple of the recorded error."""
    if model.recorded_score is None:
        return PerformanceResult(skip_reason="Whether the error has grown: this model has no recorded score.")
    if len(labeled) < MIN_TEST_ROW_COUNT:
        skip_reason = f"Whether the error has grown: that takes {MIN_TEST_ROW_COUNT} rows with the target."
        return PerformanceResult(skip_reason=skip_reason)
    metric = str(model.plan.metric)
    max_error = _MAX_ERROR_RATIO * convert_score_to_error(metric, model.recorded_score.value)
    # A recent increase would be diluted in the mean, so the last quarter of the rows is also tested.
    subsets = {"these rows": slice(None), "the latest of these rows": slice(len(labeled) * 3 // 4, None)}
    for description, row_slice in subsets.items():
        y_true = labeled.y_true[row_slice]
        y_pred = labeled.y_pred[row_slice]
        bounds = compute_confidence_interval(metric, y_true, y_pred, labeled.times[row_slice], scoring[row_slice])
        min_error = min(convert_score_to_error(metric, bound) for bound in bounds)
        if min_error > max_error and len(y_true) >= MIN_TEST_ROW_COUNT:
            subset_score = compute_score(metric, y_true, y_pred, scoring[row_slice])
            message = (
                f"The {metric} on {description} is {subset_score:.4g}, "
                f"against the recorded {model.recorded_score.value:.4g}."
            )
            return PerformanceResult(warnings=(Finding("error-grown", "warning", message, (model.target.name,)),))
    if convert_score_to_error(metric, score) > max_error:
        skip_reason = "Whether the error has grown: it is higher, but too uneven to rule out chance."
        return PerformanceResult(skip_reason=skip_reason)
    return PerformanceResult()
