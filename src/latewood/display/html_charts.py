"""Bar, line and scatter charts as HTML and inline SVG, for reports and notebooks.

They need no plotting library, and their labels are HTML text that reflows on a narrow screen. The page must include
`stylesheet.load_stylesheet()`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY
from latewood.display.formatting import format_tick, format_value, truncate_text

Points = Sequence[Sequence[float]]  # Pairs of x and y.
TickFunction = Callable[[float, float], dict[float, str]]  # Maps an axis's limits to tick labels by position.

_MAX_TICK_INTERVALS = 5
_MAX_LABEL_LENGTH = 200
_MAX_OPAQUE_POINTS = 50  # More points are translucent, so that their density shows.
# From fine to coarse: a NumPy datetime unit, the tick spacings to try in that unit, and the label's format.
_DATE_TICK_SPACINGS = (
    ("m", (1, 5, 15, 30), "%H:%M"),
    ("h", (1, 3, 6, 12), "%d %b %Hh"),
    ("D", (1, 2, 4, 7, 14), "%d %b"),
    ("M", (1, 2, 3, 6), "%b %Y"),
    ("Y", (1, 2, 5, 10, 20, 50, 100, 500, 2500), "%Y"),
)


@dataclass(frozen=True)
class ChartBar:
    """One horizontal bar.

    Attributes:
        label: The text to its left.
        value: Its signed length.
        value_text: The text to its right.
        sublabel: Smaller text below `label`.
        color: A key of `colors.HTML_COLORS`.
        start_value: The value at which it starts, as in a waterfall.
    """

    label: str
    value: float
    value_text: str
    sublabel: str = ""
    color: str = "green"
    start_value: float = 0.0


@dataclass(frozen=True)
class ChartSeries:
    """One series of a line or scatter chart.

    Attributes:
        name: Its entry in the legend. If empty, it has none.
        points: Pairs of x and y.
        color: A key of `colors.HTML_COLORS`.
        is_line: Whether a line joins the points. Otherwise they are drawn as dots.
    """

    name: str
    points: Points
    color: str = "green"
    is_line: bool = True


@dataclass(frozen=True)
class _Viewport:
    """The axis limits, which map data coordinates to percentages from the plot's top left corner."""

    left: float
    right: float
    bottom: float
    top: float

    def format_x(self, x: float) -> str:
        return f"{100 * (x - self.left) / (self.right - self.left):.1f}"

    def format_y(self, y: float) -> str:
        return f"{100 * (self.top - y) / (self.top - self.bottom):.1f}"


def _escape_label(text: str) -> str:
    return escape(truncate_text(format_value(text), _MAX_LABEL_LENGTH))


def _render_small_text(text: str) -> str:
    return f"<small>{_escape_label(text)}</small>" if text else ""


def _render_figure(title: str, subtitle: str, content: str) -> str:
    caption = _escape_label(title) + _render_small_text(subtitle)
    return f'<figure class="lw-chart"><figcaption>{caption}</figcaption>{content}</figure>'


def render_bar_chart(title: str, bars: Sequence[ChartBar], subtitle: str = "") -> str:
    """Return the HTML of a horizontal bar chart with each value beside its bar, or "" if `bars` is empty.

    Args:
        title: The caption.
        bars: The bars from top to bottom. They share one axis.
        subtitle: Smaller text below the caption.
    """
    if not bars:
        return ""
    endpoints = [endpoint for bar in bars for endpoint in (bar.start_value, bar.start_value + bar.value)]
    axis_min = min(endpoints)
    axis_span = (max(endpoints) - axis_min) or 1.0
    grid_rows = []
    for bar in bars:
        offset = (bar.start_value + min(bar.value, 0) - axis_min) / axis_span
        width = abs(bar.value) / axis_span
        label = _escape_label(bar.label) + _render_small_text(bar.sublabel)
        rectangle = f'<i class="lw-{bar.color}" style="margin-left:{offset:.1%};width:{width:.1%}"></i>'
        grid_rows.append(f"<span>{label}</span><div>{rectangle}</div><b>{_escape_label(bar.value_text)}</b>")
    return _render_figure(title, subtitle, f'<div class="lw-bars">{"".join(grid_rows)}</div>')


def compute_number_ticks(lower: float, upper: float) -> dict[float, str]:
    """Return tick labels by position, at round numbers from `lower` to `upper`."""
    span = upper - lower
    magnitude = 10.0 ** math.floor(math.log10(span / _MAX_TICK_INTERVALS))
    spacings = (factor * magnitude for factor in (1, 2, 5, 10, 20))
    spacing = next(spacing for spacing in spacings if span / spacing <= _MAX_TICK_INTERVALS)
    positions = [index * spacing for index in range(math.ceil(lower / spacing), math.floor(upper / spacing) + 1)]
    labels = {position: format_tick(position) for position in positions}
    if len(set(labels.values())) == len(labels):
        return labels
    # The abbreviated labels collide. Those with more digits are wider, so every other tick is omitted.
    return {position: f"{position:.12g}" for position in positions[::2]}


def compute_percent_ticks(lower: float, upper: float) -> dict[float, str]:
    """Return percentage labels by position, for an axis of fractions from `lower` to `upper`."""
    return {position: f"{format_tick(100 * position)}%" for position in compute_number_ticks(lower, upper)}


def compute_date_ticks(lower: float, upper: float) -> dict[float, str]:
    """Return date labels by position, for an axis from `lower` to `upper` in days since 1970-01-01."""
    limits = np.array([lower * SECONDS_PER_DAY, upper * SECONDS_PER_DAY]).astype("datetime64[s]")
    for unit, spacings, date_format in _DATE_TICK_SPACINGS:
        first, last = limits.astype(f"datetime64[{unit}]").astype(int).tolist()
        for spacing in spacings:
            positions = range((first // spacing + 1) * spacing, last + 1, spacing)
            if len(positions) < _MAX_TICK_INTERVALS:
                ticks = np.array(positions, f"datetime64[{unit}]").astype("datetime64[s]")
                return {tick.astype(int) / SECONDS_PER_DAY: tick.item().strftime(date_format) for tick in ticks}
    return {}


def _compute_axis_limits(values: np.ndarray, margin_fraction: float) -> tuple[float, float]:
    """Return the range of `values`, padded on each side. The range is never empty, even for constant values."""
    lower = float(values.min())
    upper = float(values.max())
    is_constant = upper - lower <= 1e-9 * abs(upper)
    padding = (0.05 * abs(upper) or 1.0) if is_constant else margin_fraction * (upper - lower)
    return lower - padding, upper + padding


def _render_series_path(series: ChartSeries, viewport: _Viewport) -> str:
    coordinates = [f"{viewport.format_x(x)} {viewport.format_y(y)}" for x, y in series.points]
    if series.is_line and len(coordinates) > 1:
        return f'<path class="lw-{series.color}" stroke-width="2.2" d="M{"L".join(coordinates)}"/>'
    # A dot is a very short line with round caps. Unlike a circle, it stays round when the plot is stretched.
    dots = "".join(f"M{point}h.001" for point in coordinates)
    opacity = 0.45 if len(coordinates) > _MAX_OPAQUE_POINTS else 1
    return f'<path class="lw-{series.color}" stroke-width="5" opacity="{opacity}" d="{dots}"/>'


def render_xy_chart(
    title: str,
    series_list: Sequence[ChartSeries],
    *,
    subtitle: str = "",
    x_label: str = "",
    x_ticks: TickFunction = compute_number_ticks,
    y_ticks: TickFunction = compute_number_ticks,
    x_markers: Sequence[tuple[str, float]] = (),
    has_zero_baseline: bool = False,
) -> str:
    """Return the HTML of a line or scatter chart, or "" if no series has a point.

    Args:
        title: The caption.
        series_list: The series, drawn in order.
        subtitle: Smaller text below the caption.
        x_label: The title of the x axis.
        x_ticks: Chooses the ticks of the x axis.
        y_ticks: Chooses the ticks and grid lines of the y axis.
        x_markers: A label and an x coordinate for each dashed vertical line.
        has_zero_baseline: Whether the y axis must include 0.
    """
    series_list = [series for series in series_list if len(series.points)]
    if not series_list:
        return ""
    x_values, y_values = np.vstack([series.points for series in series_list]).T
    left, right = _compute_axis_limits(np.append(x_values, [x for _, x in x_markers]), 0.01)
    bottom, top = _compute_axis_limits(np.append(y_values, 0) if has_zero_baseline else y_values, 0.05)
    viewport = _Viewport(left, right, bottom, top)

    paths = []
    labels = []
    for y, text in y_ticks(bottom, top).items():
        paths.append(f'<path d="M0 {viewport.format_y(y)}H100"/>')
        labels.append(f'<span class="lw-y" style="top:{viewport.format_y(y)}%">{text}</span>')
    for x, text in x_ticks(left, right).items():
        labels.append(f'<span class="lw-x" style="left:{viewport.format_x(x)}%">{text}</span>')
    for text, x in x_markers:
        paths.append(f'<path class="lw-grey" stroke-dasharray="3 4" d="M{viewport.format_x(x)} 0V100"/>')
        labels.append(f'<span class="lw-mark" style="left:{viewport.format_x(x)}%">{_escape_label(text)}</span>')
    paths += [_render_series_path(series, viewport) for series in series_list]

    legend = "".join(
        f'<span class="lw-{series.color}">{_escape_label(series.name)}</span>' for series in series_list if series.name
    )
    svg_tag = f'<svg role="img" aria-label="{_escape_label(title)}" viewBox="0 0 100 100" preserveAspectRatio="none">'
    content = (
        f'<div class="lw-legend">{legend}</div>'
        f'<div class="lw-plot">{svg_tag}{"".join(paths)}</svg>{"".join(labels)}</div>'
        f'<div class="lw-axis">{_render_small_text(x_label)}</div>'
    )
    return _render_figure(title, subtitle, content)
