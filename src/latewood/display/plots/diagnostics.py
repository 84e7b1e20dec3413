"""Diagnostic charts: agreement of cross-validation strategies, and partial dependence."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from latewood.display.colors import BLUE, FOREGROUND_COLOR, GOLD, GREEN, LIGHT_GRAY, RED
from latewood.display.formatting import format_tick
from latewood.display.plots.canvas import Chart, create_chart, format_label

_SERIES_COLORS = (GREEN, RED, BLUE, GOLD)
_SERIES_MARKERS = "os^D"


def plot_cv_agreement(
    scores_by_strategy: Mapping[str, Sequence[float]], validation_scores: Sequence[float], metric: str
) -> Chart:
    """Plot each model's cross-validation score against its score on a later period.

    Args:
        scores_by_strategy: For each of up to four cross-validation strategies, the score of each model.
        validation_scores: The score of each model on the later period. A perfect strategy lies on the diagonal.
        metric: The metric's name.
    """
    with create_chart("Each validation strategy's scores against the later ones", height=3.4) as (chart, axes):
        lines = [
            axes.plot(validation_scores, scores, marker, color=color, markersize=5, alpha=0.85)[0]
            for scores, color, marker in zip(scores_by_strategy.values(), _SERIES_COLORS, _SERIES_MARKERS, strict=False)
        ]
        axes.axline((validation_scores[0], validation_scores[0]), slope=1, color=LIGHT_GRAY, zorder=0)
        _configure_numeric_axis(axes.xaxis, f"{metric} of each model on the later period")
        _configure_numeric_axis(axes.yaxis, f"{metric} under the strategy")
        # The labels are passed explicitly, since Matplotlib otherwise skips those that start with an underscore.
        axes.legend(
            lines,
            [format_label(name, 28) for name in scores_by_strategy],
            loc="lower left",
            bbox_to_anchor=(-0.02, 1),
            ncols=2,
            columnspacing=1.2,
            handlelength=1.4,
        )
    return chart


def plot_partial_dependence(
    column: str,
    output_name: str,
    grid_values: Sequence[str | float],
    ice_curves: Sequence[Sequence[float]],
    actual_value: str | float | None,
) -> Chart:
    """Plot individual conditional expectation (ICE) curves and their mean, the partial dependence.

    Args:
        column: The name of the column that is varied.
        output_name: The name of what is predicted.
        grid_values: The values that `column` is set to. Strings are categories, which are drawn as unconnected dots in
            order of mean prediction.
        ice_curves: Predictions of shape (row_count, len(grid_values)).
        actual_value: For a chart of one row, that row's value of `column`, which is circled.
    """
    is_numeric = not isinstance(grid_values[0], str)
    with create_chart(f"{output_name} as {column} changes", height=2.7 if is_numeric else 3.2) as (chart, axes):
        mean_curve = np.mean(ice_curves, axis=0)
        if is_numeric:
            axes.plot(grid_values, np.transpose(ice_curves), color=GREEN, alpha=0.16, linewidth=0.8)
            axes.plot(grid_values, mean_curve, color=FOREGROUND_COLOR, linewidth=2)
            points_by_value = {value: (value, mean) for value, mean in zip(grid_values, mean_curve, strict=True)}
            _configure_numeric_axis(axes.xaxis, column)
            _configure_numeric_axis(axes.yaxis, output_name)
        else:
            order = np.argsort(mean_curve, kind="stable").tolist()
            y_positions = range(len(order))
            axes.plot(np.transpose(ice_curves)[order], y_positions, "|", color=GREEN, alpha=0.3)
            axes.plot(mean_curve[order], y_positions, "o", color=FOREGROUND_COLOR, markersize=5)
            points_by_value = {grid_values[index]: (mean_curve[index], y) for y, index in enumerate(order)}
            axes.set_yticks(y_positions, _format_category_labels([str(grid_values[index]) for index in order]))
            axes.set_ylabel(format_label(column, 30))
            _configure_numeric_axis(axes.xaxis, output_name)
        if actual_value in points_by_value:
            point = points_by_value[actual_value]
            axes.plot(*point, "o", color=RED, markersize=10, fillstyle="none", markeredgewidth=2)
    return chart


def _configure_numeric_axis(axis: Any, label: str) -> None:
    axis.set_major_locator(MaxNLocator(5))
    axis.set_major_formatter(format_tick)
    axis.set_label_text(format_label(label, 34 if axis.axis_name == "y" else 60))


def _format_category_labels(categories: Sequence[str]) -> list[str]:
    """Return short labels, or labels of two lines if truncation would make any two equal."""
    short_labels = [format_label(category, 20) for category in categories]
    if len(set(short_labels)) == len(short_labels):
        return short_labels
    return ["\n".join(textwrap.wrap(format_label(category, 56), 32)[:2]) for category in categories]
