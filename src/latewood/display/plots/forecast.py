"""The chart of a forecast: for each series, its history, its forecast and a prediction interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from latewood.display.colors import FOREGROUND_COLOR, GREEN
from latewood.display.formatting import format_tick
from latewood.display.plots.canvas import Chart, create_chart, format_label


@dataclass(frozen=True)
class ForecastPlotSeries:
    """The data of one subplot.

    Attributes:
        name: The subplot's title.
        history_times: The times of the observations, as datetime64 values or numbers.
        history_values: The observed value at each of `history_times`.
        forecast_times: The times that are forecast, of the same type as `history_times`.
        forecast_values: The point forecast at each of `forecast_times`.
        interval_bounds: The lower and upper bounds of the prediction interval at each of `forecast_times`.
    """

    name: str
    history_times: np.ndarray
    history_values: np.ndarray
    forecast_times: np.ndarray
    forecast_values: np.ndarray
    interval_bounds: tuple[np.ndarray, np.ndarray]


def plot_forecast(
    plotted_series: Sequence[ForecastPlotSeries], target_name: str, coverage: float, total_series_count: int
) -> Chart:
    """Draw a grid with one subplot per series.

    Args:
        plotted_series: The series to draw, which are the largest if the forecast has more.
        target_name: The name of the target column.
        coverage: The nominal coverage of the prediction intervals, from 0 to 1.
        total_series_count: The number of series in the forecast, including those that are not drawn.
    """
    column_count = 2 if len(plotted_series) > 3 else 1
    row_count = math.ceil(len(plotted_series) / column_count)
    title = f"Forecast of {format_label(target_name)}, with its {coverage:.0%} prediction interval"
    if total_series_count > len(plotted_series):
        title += f": the {len(plotted_series)} largest of {total_series_count:,} series"
    with create_chart(title, width=9, height=1.2 + 1.9 * row_count) as (chart, default_axes):
        default_axes.remove()
        chart.figure.suptitle(title, x=0.01, ha="left", fontweight="bold", wrap=True)
        for subplot_index, series in enumerate(plotted_series, 1):
            _draw_series(chart.figure.add_subplot(row_count, column_count, subplot_index), series)
    return chart


def _draw_series(axes: Any, series: ForecastPlotSeries) -> None:
    axes.plot(series.history_times, series.history_values, color=FOREGROUND_COLOR, linewidth=0.9, label="history")
    axes.fill_between(series.forecast_times, *series.interval_bounds, color=GREEN, alpha=0.2, linewidth=0)
    marker = "." if len(series.forecast_times) < 15 else ""  # A short forecast is hard to see as a line alone.
    axes.plot(series.forecast_times, series.forecast_values, color=GREEN, linewidth=1.3, marker=marker, markersize=3)
    axes.set_title(format_label(series.name, 60), loc="left", fontsize=9)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_formatter(format_tick)
    axes.grid(axis="y")
    if np.issubdtype(series.forecast_times.dtype, np.datetime64):
        date_locator = AutoDateLocator(minticks=3, maxticks=8)
        axes.xaxis.set_major_locator(date_locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(date_locator))
