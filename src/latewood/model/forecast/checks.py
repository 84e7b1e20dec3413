"""Checks of a forecast's rows. Each returns findings, which are the warnings and notes that the user is shown.

Covariates are the future inputs that the user passes as `future`. The origin is the last period of the data. A static
column keeps its value within a series, and an active series is one whose rows continue up to the origin.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.data.timeseries.schedule import build_time_columns
from latewood.features.series_index import SeriesIndex
from latewood.model.forecast.series import get_time_spec
from latewood.model.forecast.time_format import format_time_columns
from latewood.model.state import FittedModel

# Nulls are normal in a column with at least this null fraction in training, up to the given excess over that fraction.
_MIN_NORMAL_NULL_FRACTION = 0.01
_MAX_EXCESS_NULL_FRACTION = 0.25
_HORIZON_TOLERANCE = 1.1  # The multiple of the validated horizon, plus one period, that needs no note.


def check_horizon(model: FittedModel, series_index: SeriesIndex, horizon_seconds: float) -> list[Finding]:
    """Return a note if the forecast extends well beyond the horizon at which the model was validated.

    Args:
        model: Its plan has the validated horizon.
        series_index: Supplies the length of a period.
        horizon_seconds: The time from the origin to the last period of the forecast.
    """
    horizon_days = horizon_seconds / SECONDS_PER_DAY
    validated_days = model.plan.horizon_days or 0
    if horizon_days <= _HORIZON_TOLERANCE * validated_days + series_index.period_seconds / SECONDS_PER_DAY:
        return []
    message = (
        f"The forecast reaches {round(horizon_days, 3):,g} days or steps ahead, and the model was validated on "
        f"{round(validated_days, 3):,g}. Train with a longer {format_argument('horizon')} to learn and measure "
        "that far."
    )
    return [Finding("past-horizon", "note", message)]


def check_postdated_rows(model: FittedModel, series_index: SeriesIndex, last_period: int) -> list[Finding]:
    """Return a warning if some training rows are later than the origin.

    Args:
        model: Supplies the time columns and their format.
        series_index: Has the schedule and the latest training timestamps.
        last_period: The index of the origin in that schedule.
    """
    time_spec = get_time_spec(model)
    schedule = series_index.get_schedule(time_spec)
    is_postdated = schedule.get_period_indices(series_index.recent_timestamps, time_spec) > last_period
    if not is_postdated.any():
        return []
    origin = schedule.get_period_times(np.array([last_period]), time_spec)
    timestamps = np.append(origin, series_index.recent_timestamps[is_postdated])
    time_columns = format_time_columns(model, build_time_columns(timestamps, time_spec))
    origin_text, *postdated_texts = (" ".join(map(str, values)) for values in zip(*time_columns, strict=True))
    row_count = series_index.recent_row_counts[is_postdated].sum()
    message = (
        f"The forecast starts after {origin_text}, where most series end. Rows dated later: {row_count:,.0f} "
        f"({format_quoted_names(postdated_texts, max_count=3)}). Update the model when the other series have values, "
        "or correct a mistyped date."
    )
    return [Finding("frequency", "warning", message, time_spec.columns)]


def check_unconfirmed_changes(
    model: FittedModel, series_index: SeriesIndex, origin: float, supplied_columns: Sequence[str]
) -> list[Finding]:
    """Return a warning for each static column that changes in the last row of an active series.

    Such a change may be a typo, so the forecast ignores it.

    Args:
        model: Only its input columns are checked.
        series_index: Has each series' latest and confirmed values.
        origin: The time of the last period of the data, in epoch seconds.
        supplied_columns: The columns of `future`, which need no warning.
    """
    is_active = series_index.find_active_series(origin)
    latest_values = series_index.latest_values
    findings = []
    for name, confirmed_values in series_index.confirmed_values.items():
        changed_indices = [index for index in series_index.find_unconfirmed_changes(name) if is_active[index]]
        if changed_indices and name in model.columns and name not in supplied_columns:
            example_index = changed_indices[0]
            series_name = ", ".join(f"{key} {latest_values[key][example_index]}" for key in series_index.entity_columns)
            message = (
                f'"{name}" changes in the last row of {len(changed_indices):,} series, such as {series_name}: from '
                f'"{confirmed_values[example_index]}" to "{latest_values[name][example_index]}". The forecast uses the '
                f"earlier value. If the change is real, give the column in {format_argument('future')}."
            )
            findings.append(Finding("future-file", "warning", message, (name,)))
    return findings


def check_numeric_classes(model: FittedModel) -> list[Finding]:
    """Return a note if the classes of `model` are numbers, which the user may have meant as quantities."""
    classes = model.target.classes
    if not classes or any(isinstance(label, str | bool) for label in classes):
        return []
    message = (
        f'"{model.target.name}" was learned as classes, so the prediction is the likeliest value and not the mean. '
        f"For quantities, train with {format_argument('task', 'regression')}."
    )
    return [Finding("scheme", "note", message, (model.target.name,))]


def check_ended_series(ended_count: int) -> list[Finding]:
    """Return a note that `ended_count` series were excluded because they ended before the origin, unless it is 0."""
    if not ended_count:
        return []
    message = (
        f"Left out: {ended_count:,} series that have ended. To forecast one, give its rows in "
        f"{format_argument('future')}."
    )
    return [Finding("series-left-out", "note", message)]


def check_null_covariates(
    matched_rows: pl.DataFrame, covariate_columns: Sequence[str], training_null_fractions: Mapping[str, float]
) -> list[Finding]:
    """Return a warning for covariates that have nulls, unless about as many were null in training.

    Args:
        matched_rows: The rows of the forecast for which `future` has a row.
        covariate_columns: The columns to check.
        training_null_fractions: By column, the fraction of training rows that were null. An absent column had none.
    """
    null_counts = {}
    for name in covariate_columns:
        training_fraction = training_null_fractions.get(name, 0.0)
        max_fraction = 0.0
        if training_fraction >= _MIN_NORMAL_NULL_FRACTION:
            max_fraction = training_fraction + _MAX_EXCESS_NULL_FRACTION
        null_count = matched_rows[name].null_count()
        if null_count > max_fraction * matched_rows.height:
            null_counts[name] = null_count
    if not null_counts:
        return []
    counts_text = ", ".join(f'{count:,} in "{name}"' for name, count in null_counts.items())
    message = (
        f"{format_argument('future')} has nulls in the forecast's rows: {counts_text}. They are read as missing values."
    )
    return [Finding("future-file", "warning", message, tuple(null_counts))]


def check_unmatched_rows(is_matched: pl.Series, covariate_columns: Sequence[str]) -> list[Finding]:
    """Return a warning if the model needs covariates, and `future` lacks some rows of the forecast.

    Args:
        is_matched: For each row of the forecast, whether `future` has a row for it.
        covariate_columns: The model's inputs that only `future` can supply.
    """
    unmatched_count = (~is_matched).sum()
    if not unmatched_count or not covariate_columns:
        return []
    message = (
        f"{format_argument('future')} lacks {unmatched_count:,} of the {len(is_matched):,} rows. There, "
        f"{format_quoted_names(covariate_columns)} keep each series' latest number, or the most frequent flag or label."
    )
    return [Finding("new-blanks", "warning", message, tuple(covariate_columns))]
