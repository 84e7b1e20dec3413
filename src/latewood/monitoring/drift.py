"""Drift detection without labels: in the input columns, in the predictions, and by the model's age.

The model's profile stores a histogram of each column and statistics of the predictions for several training periods.
New rows have drifted only if they differ from those periods by clearly more than the periods differ from each other.
"""

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding, FindingCode
from latewood.display.formatting import format_value
from latewood.explain.predictions import explain_frame, get_explainer
from latewood.model.profile import PredictionStats, ReferenceHistogram
from latewood.model.state import FittedModel
from latewood.monitoring.results import DRIFT_MARGIN, ColumnDrift, PredictionDrift
from latewood.targets.classification import ClassificationTarget

_MIN_WARNING_IMPORTANCE = 0.02  # Fraction of all contributions. Drift in less important columns is only a note.
_IMPORTANCE_SAMPLE_ROWS = 200
_MIN_MISSING_ROWS = 10  # Fewer missing values are not reported.
_MAX_OUTSIDE_FRACTION = 0.5  # Of the predictions, outside the range that held 90% of them in training.
_WARNING_HORIZON_COUNT = 2  # Rows over this many horizons past training get a warning, and not a note.


def estimate_column_importance(model: FittedModel, frame: pl.DataFrame) -> dict[str, float]:
    """Return, by column, its fraction of the absolute contributions to `model`'s predictions on a sample of `frame`."""
    sample = frame.sample(min(frame.height, _IMPORTANCE_SAMPLE_ROWS), seed=0)
    explanation = explain_frame(model, sample)
    magnitudes = np.abs(explanation.contribution_matrix).sum(axis=0)
    return dict(zip(explanation.columns, (magnitudes / (magnitudes.sum() or 1.0)).tolist(), strict=True))


def measure_column_drift(
    name: str, reference: ReferenceHistogram, bin_counts: np.ndarray, importance: float
) -> ColumnDrift:
    """Compare a column's histogram with those of the training periods, by total variation distance.

    Args:
        name: The column's name.
        reference: The column's histogram in each training period.
        bin_counts: New rows in each bin of `reference`. The last bin holds missing and unseen values.
        importance: The column's fraction of all contributions.
    """
    period_fractions = np.array(reference.fractions_by_period)
    new_fractions = bin_counts / bin_counts.sum()
    pairwise_distances = np.abs(period_fractions[:, None] - period_fractions).sum(axis=2) / 2
    predecessor_distances = [pairwise_distances[index, :index].min() for index in range(1, len(period_fractions))]
    typical_distance = float(np.median(predecessor_distances or [0.0]))
    reference_fractions = np.vstack([period_fractions, period_fractions.mean(axis=0)])
    distance = float(np.abs(reference_fractions - new_fractions).sum(axis=1).min() / 2)
    sampling_noise = float(np.sqrt(len(new_fractions) / bin_counts.sum())) / 2
    excess_missing = max(0.0, float(new_fractions[-1] - period_fractions[:, -1].max()))
    return ColumnDrift(
        column=name,
        moved=distance,
        usual=typical_distance,
        new_blanks=excess_missing if bin_counts[-1] >= _MIN_MISSING_ROWS else 0.0,
        weight=importance,
        drifted=distance > 2 * typical_distance + DRIFT_MARGIN + sampling_noise,
    )


def describe_column_drift(column_drifts: list[ColumnDrift]) -> list[Finding]:
    """Return up to two findings: for the `column_drifts` that drifted, and for those with many more missing values."""
    drifted = [drift for drift in column_drifts if drift.drifted]
    newly_missing = [drift for drift in column_drifts if drift.new_blanks > DRIFT_MARGIN]
    return [
        *_describe_columns("drift", drifted, "{} moved further than time alone explains."),
        *_describe_columns("new-blanks", newly_missing, "{}: far more missing or unseen values than in training."),
    ]


def _describe_columns(code: FindingCode, drifts: list[ColumnDrift], template: str) -> list[Finding]:
    """Return a finding with the column names of `drifts` in `template`, unless there are none."""
    if not drifts:
        return []
    names = tuple(drift.column for drift in drifts)
    is_important = sum(drift.weight for drift in drifts) > _MIN_WARNING_IMPORTANCE
    return [Finding(code, "warning" if is_important else "note", template.format(format_quoted_names(names)), names)]


def measure_prediction_drift(model: FittedModel, y_pred: np.ndarray) -> tuple[PredictionDrift, ...]:
    """Compare each output with its training statistics. Of two classes, only the positive one is listed.

    Args:
        model: The monitored model.
        y_pred: Predictions, shape (row_count,), or probabilities, shape (row_count, class_count).
    """
    profile = model.profile
    is_classifier = isinstance(model.target, ClassificationTarget)
    drifts = []
    for output_index, values in enumerate(y_pred.reshape(len(y_pred), -1).T):
        if model.target.class_count == 2 and output_index != model.target.positive_index:
            continue
        training_mean = profile.target_means[output_index]
        outside_fraction = None
        has_drifted = False
        if profile.prediction_stats:
            stats = profile.prediction_stats[output_index]
            lower, upper = stats.central_range
            outside_fraction = float(((values < lower) | (values > upper)).mean())
            is_nonnegative = model.target.is_nonnegative or is_classifier
            has_drifted = outside_fraction > _MAX_OUTSIDE_FRACTION or _has_mean_shifted(stats, values, is_nonnegative)
        elif is_classifier:
            # With no recorded statistics, assume that a class's frequency varies by 30% between periods.
            stats = PredictionStats(
                min_period_mean=0.7 * training_mean,
                max_period_mean=1.3 * training_mean,
                std=float(values.std()),
                central_range=(0, 1),
            )
            has_drifted = _has_mean_shifted(stats, values, is_nonnegative=True)
        name = get_explainer(model).format_output_name(output_index)
        drifts.append(PredictionDrift(name, float(values.mean()), training_mean, outside_fraction, has_drifted))
    return tuple(drifts)


def _has_mean_shifted(stats: PredictionStats, values: np.ndarray, is_nonnegative: bool) -> bool:
    """Return whether the mean is beyond every training period's, by a practical margin plus three standard errors."""
    mean = float(values.mean())
    nearest_mean = min(max(mean, stats.min_period_mean), stats.max_period_mean)
    margin = min(stats.std / 2, nearest_mean / 4) if is_nonnegative else stats.std / 2
    return bool(abs(mean - nearest_mean) > margin + 3 * max(stats.std, values.std()) / np.sqrt(len(values)))


def describe_prediction_drift(model: FittedModel, drifts: tuple[PredictionDrift, ...]) -> list[Finding]:
    """Return a warning about the target of `model` that names up to three of `drifts`, if any has drifted."""
    descriptions = []
    for drift in drifts:
        if not drift.drifted:
            continue
        text = f"{drift.subject} averages {format_value(drift.mean)}, against {format_value(drift.usual)} in training"
        if (drift.outside or 0) > _MAX_OUTSIDE_FRACTION:
            text += f", and {drift.outside:.0%} of rows lie outside its usual range"
        descriptions.append(text)
    if not descriptions:
        return []
    message = f"The predictions have moved: {'; '.join(descriptions[:3])}."
    return [Finding("drift", "warning", message, (model.target.name,))]


def check_model_age(model: FittedModel, times: np.ndarray) -> list[Finding]:
    """Return a finding if the median row lies further past training than the horizon that was validated.

    Args:
        model: The monitored model. One with no time column or no horizon is not checked.
        times: Epoch seconds of the monitored rows, shape (row_count,). Those within the training period are ignored.
    """
    training_end = model.profile.last_timestamp
    new_times = times[times > training_end]
    if not (model.schema.time_spec and model.plan.horizon_days and len(new_times)):
        return []
    days_past = float(np.median(new_times) - training_end) / SECONDS_PER_DAY
    horizon_days = model.plan.horizon_days + model.plan.gap_days  # The training rows end one gap before deployment.
    if days_past <= horizon_days:
        return []
    message = (
        f"Half the new rows lie over {days_past:,.0f} days past the end of training, "
        f"and the model was validated {horizon_days:,.0f} days ahead."
    )
    is_far_past = days_past > _WARNING_HORIZON_COUNT * horizon_days
    return [Finding("past-horizon", "warning" if is_far_past else "note", message)]
