"""A waterfall chart, which shows how labeled amounts lead from a base value to their total."""

import math
import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from latewood.core.decorators import public_api
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.display.colors import FOREGROUND_COLOR, GRAY, GREEN, LIGHT_GRAY, RED
from latewood.display.formatting import format_prediction
from latewood.display.plots.canvas import Chart, create_chart, format_label
from latewood.display.waterfall_steps import WaterfallStep, build_waterfall_steps, combine_smallest_amounts

_SCALES = ("units", "log", "probability")
_MAX_LOG_VALUE = 700  # The exponential of a much larger value overflows a float.
_DEFAULT_WIDTH = 7.6  # Inches.
_BAR_HEIGHT = 0.62  # As a fraction of the distance between rows.


@public_api
def waterfall(
    steps: Iterable[tuple[str, float]] | Mapping[str, float],
    base: float = 0.0,
    *,
    out: str | os.PathLike[str] | None = None,
    title: str = "",
    scale: str = "units",
    most: int = 10,
    ends: tuple[str, str] = ("Start", "Total"),
    width: float = _DEFAULT_WIDTH,
) -> Chart:
    """Draw a waterfall chart of steps from a base value to their total, in the order of `steps`.

    Args:
        steps: Pairs of a label and an amount, or a dict of them.
        base: The value from which the steps start.
        out: A .png, .svg or .html file to write.
        title: The chart's title.
        scale: "units", "probability", or "log" for numbers that are log(1 + value). With "log", steps are shown as
            percentages and the ends as values.
        most: The maximum number of steps to draw separately. They are the largest, and the rest become one step.
        ends: The labels of the base and of the total.
        width: The chart's width in inches.
    """
    labeled_amounts = _parse_steps(steps)
    if not math.isfinite(base) or not all(math.isfinite(amount) for _, amount in labeled_amounts):
        raise LatewoodError("a waterfall's numbers must be finite.", "Leave out the missing or infinite ones.")
    if scale not in _SCALES:
        raise make_unknown_name_error("scale", scale, _SCALES)
    if most < 0:
        raise LatewoodError(f"most must be at least 0, got {most}.", "Give the number of steps to draw separately.")
    if not width > 0:
        raise LatewoodError(f"width must be positive, got {width}.", "Give the chart's width in inches.")
    labeled_amounts = combine_smallest_amounts(labeled_amounts, most)
    running_totals = list(accumulate((amount for _, amount in labeled_amounts), initial=base))
    if scale == "log" and max(running_totals) - min(0, *running_totals) > _MAX_LOG_VALUE:
        raise LatewoodError("these numbers are too large to be logs.", 'Leave out scale="log".')

    # Row 0 is the base value, then comes one row per step, and the last row is the total.
    total_row = len(labeled_amounts) + 1
    height = 0.34 * (total_row + 1) + (0.7 if title else 0.3)
    with create_chart(title or "Waterfall", width, height) as (chart, axes):
        _draw_bars(axes, build_waterfall_steps(labeled_amounts, base, scale))
        _draw_connectors(axes, running_totals)
        _draw_value_box(axes, 0, base, scale, LIGHT_GRAY, FOREGROUND_COLOR)
        _draw_value_box(axes, total_row, running_totals[-1], scale, FOREGROUND_COLOR, "white")
        step_labels = [_wrap_label(label, int(width * 5.6)) for label, _ in labeled_amounts]
        _configure_axes(axes, [ends[0], *step_labels, ends[1]], running_totals, width)
        if title:
            chart.figure.suptitle(format_label(title, int(width * 9)), x=0.02, ha="left", size=12, weight="bold")
    return chart.save_if_requested(out)


def _parse_steps(steps: Any) -> list[tuple[str, float]]:
    pairs = steps.items() if hasattr(steps, "items") else steps  # A pandas Series has `items` but is not a Mapping.
    try:
        return [(str(label), float(amount)) for label, amount in pairs]
    except (TypeError, ValueError):
        raise LatewoodError(
            "each step of a waterfall is a label and a number.", 'Write them like {"rent": -900, "sales": 2400}.'
        ) from None


def _draw_bars(axes: Any, steps: Sequence[WaterfallStep]) -> None:
    for row, step in enumerate(steps, 1):
        color = GREEN if step.amount >= 0 else RED
        axes.barh(row, step.amount, _BAR_HEIGHT, step.start_value, color=color, edgecolor=color, linewidth=0.4)
        right_edge = max(step.start_value, step.start_value + step.amount)
        axes.annotate(step.amount_text, (right_edge, row), (5, 0), textcoords="offset points", va="center", color=color)


def _draw_connectors(axes: Any, running_totals: Sequence[float]) -> None:
    """Draw a vertical line at each running total, across the two rows that meet there."""
    tops = [row - _BAR_HEIGHT / 2 for row in range(len(running_totals))]
    bottoms = [row + 1 + _BAR_HEIGHT / 2 for row in range(len(running_totals))]
    axes.vlines(running_totals, tops, bottoms, color=GRAY, linewidth=0.6, zorder=0)


def _draw_value_box(axes: Any, row: int, value: float, scale: str, fill_color: str, text_color: str) -> None:
    box_style = {"boxstyle": "round,pad=0.35", "facecolor": fill_color, "edgecolor": "none"}
    text = format_prediction(value, scale)
    axes.text(value, row, text, ha="center", va="center", weight="bold", size=10, color=text_color, bbox=box_style)


def _configure_axes(axes: Any, row_labels: Sequence[str], running_totals: Sequence[float], width: float) -> None:
    """Label the rows, set the axis limits, and hide the x axis and the frame."""
    total_row = len(row_labels) - 1
    axes.set_yticks(range(len(row_labels)), row_labels, color=FOREGROUND_COLOR)
    for row in (0, total_row):
        axes.get_yticklabels()[row].set_weight("bold")
    x_min = min(running_totals)
    x_span = (max(running_totals) - x_min) or 1.0
    # The margins hold text of a fixed size, so they take a larger fraction of a narrower chart.
    margin_scale = _DEFAULT_WIDTH / width
    x_limits = (x_min - 0.14 * x_span * margin_scale, x_min + (1 + 0.2 * margin_scale**1.5) * x_span)
    axes.set(xticks=[], xlim=x_limits, ylim=(total_row + 0.6, -0.6))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _wrap_label(label: str, line_length: int) -> str:
    """Wrap `label` onto up to two lines. On one line, truncation would cut the value from "column = value"."""
    lines = textwrap.wrap(label, max(line_length, 2), max_lines=2, placeholder="…")
    return "\n".join(format_label(line, line_length) for line in lines)
