"""Plots a forecast: the recent history, the predictions and a prediction interval of its largest series."""

from typing import Any

import numpy as np
import polars as pl

from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.errors import LatewoodError
from latewood.data.time_index import TimeSpec
from latewood.display.plots.canvas import Chart
from latewood.display.plots.forecast import ForecastPlotSeries, plot_forecast
from latewood.features.seasonal import SeasonalTransformer
from latewood.model.forecast.series import get_series_index, get_time_spec
from latewood.model.predict import PredictionRequest, compute_output_columns, predict_outputs
from latewood.model.state import FittedModel

_MAX_SERIES_COUNT = 6
_DEFAULT_COVERAGE = 0.9
# The plotted history is this multiple of the horizon, and at least a little over two years of weekly periods.
_HISTORY_TO_HORIZON_RATIO = 3
_MIN_HISTORY_PERIOD_COUNT = 110


def plot_largest_series(model: FittedModel, frame: pl.DataFrame, timestamps: np.ndarray, interval: Any) -> Chart:
    """Plot the series whose first predictions are largest in magnitude.

    Args:
        model: The model that forecasts.
        frame: The forecast's parsed rows, ordered by series and then by time.
        timestamps: The times that every series has in `frame`, in epoch seconds.
        interval: The coverage to plot, or several of which the largest is plotted, or None for the default.

    Raises:
        LatewoodError: If the model has no prediction intervals, as for a classifier.
    """
    if not model.intervals:
        raise LatewoodError("a forecast's chart is for numbers, and this model predicts classes.", "Write a table.")
    coverage = min(_DEFAULT_COVERAGE, model.intervals.max_coverage) if interval is None else float(np.max(interval))
    period_count = len(timestamps)
    magnitudes = np.abs(predict_outputs(model, model.encoder.encode_frame(frame[::period_count]), 1))
    largest_indices = np.argsort(-magnitudes, kind="stable")[:_MAX_SERIES_COUNT].tolist()
    plot_series = [
        _build_plot_series(model, frame.slice(index * period_count, period_count), timestamps, coverage)
        for index in largest_indices
    ]
    return plot_forecast(plot_series, model.target.name, coverage, len(magnitudes))


def _build_plot_series(
    model: FittedModel, series_rows: pl.DataFrame, timestamps: np.ndarray, coverage: float
) -> ForecastPlotSeries:
    inputs = model.encoder.encode_frame(series_rows)
    outputs = compute_output_columns(model, inputs, PredictionRequest(interval=coverage), 1)
    history_timestamps = np.empty(0)
    history_values = np.empty(0)
    for transformer in model.pipeline.transformers:
        if isinstance(transformer, SeasonalTransformer):  # Without one, the plot has no history.
            history_timestamps, history_values = transformer.get_series_history(inputs.feature_matrix[:1])
            break
    history_length = max(_HISTORY_TO_HORIZON_RATIO * len(timestamps), _MIN_HISTORY_PERIOD_COUNT)
    time_spec = get_time_spec(model)
    return ForecastPlotSeries(
        name=", ".join(f"{name} {series_rows[name][0]}" for name in get_series_index(model).entity_columns),
        history_times=_to_axis_values(history_timestamps[-history_length:], time_spec),
        history_values=model.output_transform.inverse_transform_target(history_values[-history_length:]),
        forecast_times=_to_axis_values(timestamps, time_spec),
        forecast_values=outputs["prediction"],
        interval_bounds=(outputs["lower"], outputs["upper"]),
    )


def _to_axis_values(timestamps: np.ndarray, time_spec: TimeSpec) -> np.ndarray:
    """Return local datetimes, or step numbers if the time is not a date. A step is stored as one day."""
    if not time_spec.has_calendar:
        return timestamps / SECONDS_PER_DAY
    return np.array([round(time_spec.to_local_time(timestamp)) for timestamp in timestamps.tolist()], "datetime64[s]")
