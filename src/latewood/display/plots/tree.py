"""A diagram of a small decision tree, with the root on the left.

A node is identified by its path from the root: a string with "y" or "n" for the outcome of each split. The root is "".
"""

import textwrap
from collections.abc import Mapping
from typing import Any

from latewood.display.colors import GRAY, LIGHT_GRAY
from latewood.display.formatting import format_value
from latewood.display.plots.canvas import Chart, create_chart, format_label

_LEAF_COLOR = "#e6f2ee"


def plot_tree(title: str, nodes: Mapping[str, tuple[str, str]]) -> Chart:
    """Draw a decision tree.

    Args:
        title: The chart's title.
        nodes: Each node's split condition ("" for a leaf) and caption, by its path, in depth-first order.
    """
    leaf_paths = [path for path in nodes if path + "y" not in nodes]
    depth = max(map(len, nodes))
    # Leaves are evenly spaced, and each parent is midway between its children.
    y_by_path = {path: float(index) for index, path in enumerate(leaf_paths)}
    for path in sorted(nodes, key=len, reverse=True):
        if path not in y_by_path:
            y_by_path[path] = (y_by_path[path + "y"] + y_by_path[path + "n"]) / 2

    width = 2.5 * (depth + 1)
    height = 0.64 * len(leaf_paths) + 0.9
    with create_chart(f"The top of one tree: {title}", width, height) as (chart, axes):
        for path, (condition, caption) in nodes.items():
            box_style = {
                "boxstyle": "round,pad=0.4",
                "facecolor": "white" if condition else _LEAF_COLOR,
                "edgecolor": LIGHT_GRAY,
            }
            text = "\n".join([*_wrap_condition(condition), caption])
            axes.text(len(path), y_by_path[path], text, ha="center", va="center", size=8.5, bbox=box_style)
            if path:
                _draw_edge_from_parent(axes, path, y_by_path)
        axes.set(xlim=(-0.5, depth + 0.5), ylim=(len(leaf_paths) - 0.4, -0.7))
        axes.axis("off")
        chart.figure.suptitle(format_label(title, 80), x=0.02, ha="left", size=11, weight="bold")
    return chart


def _draw_edge_from_parent(axes: Any, path: str, y_by_path: Mapping[str, float]) -> None:
    x = len(path)
    y = y_by_path[path]
    parent_y = y_by_path[path[:-1]]
    axes.plot([x - 1, x - 1, x], [parent_y, y, y], color=GRAY, linewidth=0.7, zorder=0)
    outcome = "yes" if path[-1] == "y" else "no"
    axes.annotate(outcome, (x - 0.56, y), (0, 2), textcoords="offset points", ha="right", size=8, color=GRAY)


def _wrap_condition(condition: str) -> list[str]:
    """Wrap `condition` into lines. A long one is shortened in the middle, since it ends with the threshold."""
    text = format_value(condition)
    return textwrap.wrap(text if len(text) <= 72 else f"{text[:44]}…{text[-27:]}", 27)
