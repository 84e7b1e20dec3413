"""Creation of styled Matplotlib figures, and their output as SVG, PNG or HTML.

Figures do not use pyplot, so they need no GUI backend. Labels come from the user's data, and are never parsed as TeX.
"""

import html
import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from latewood.core.atomic_write import open_atomic
from latewood.core.output_checks import check_output_path
from latewood.display.colors import FOREGROUND_COLOR, GRAY, LIGHT_GRAY
from latewood.display.formatting import format_value, truncate_text

CHART_SUFFIXES = (".png", ".svg", ".html")

# Fallbacks for Chinese, Japanese and Korean, which DejaVu Sans lacks.
_CJK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Hiragino Sans",
    "Yu Gothic",
    "Microsoft YaHei",
    "Arial Unicode MS",
)
_RC_PARAMS_LOCK = threading.RLock()  # Matplotlib's rcParams are global to the process.


@cache
def _build_rc_params() -> Any:
    installed_fonts = {font.name for font in font_manager.fontManager.ttflist}
    return {
        "font.family": ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed_fonts), "sans-serif"],
        "font.size": 9,
        "text.parse_math": False,
        "text.usetex": False,
        "text.color": FOREGROUND_COLOR,
        "axes.edgecolor": LIGHT_GRAY,
        "axes.labelcolor": GRAY,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "xtick.color": LIGHT_GRAY,
        "ytick.color": LIGHT_GRAY,
        "xtick.labelcolor": GRAY,
        "ytick.labelcolor": GRAY,
        "grid.color": "#eef1ef",
        "legend.frameon": False,
        "date.converter": "concise",
        "svg.fonttype": "none",  # Writes text as text, not as paths.
        "svg.hashsalt": "latewood",  # Makes element ids reproducible.
    }


@contextmanager
def _use_chart_style() -> Iterator[None]:
    with _RC_PARAMS_LOCK, matplotlib.rc_context(_build_rc_params()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # In SVG, the viewer's fonts render the glyph.
        yield


def format_label(value: object, max_length: int = 40) -> str:
    """Format `value` as one line of at most `max_length` characters."""
    return truncate_text(format_value(value), max_length)


@dataclass(frozen=True)
class Chart:
    """A chart, which displays itself in a notebook.

    Attributes:
        figure: The Matplotlib figure.
        description: The alternative text for screen readers, and the title of an HTML file.
    """

    figure: Figure
    description: str

    def to_svg(self) -> str:
        """Return an `<svg>` element for embedding in HTML, which shrinks to fit its container."""
        document = self._render_image("svg").decode()
        element = document[document.index("<svg") :]
        attributes = f'role="img" aria-label="{html.escape(self.description)}" style="max-width:100%;height:auto"'
        return element.replace("<svg", f"<svg {attributes}", 1)

    def save_if_requested(self, out: str | os.PathLike[str] | None) -> "Chart":
        """Write the chart to `out` unless that is None, and return the chart.

        Raises:
            LatewoodError: If `out` has a suffix other than .png, .svg or .html, or must not be overwritten.
        """
        if out is not None:
            path = Path(out).expanduser()
            check_output_path(path, CHART_SUFFIXES)
            with open_atomic(path) as file:
                file.write(self._render_file(path.suffix.casefold()))
        return self

    def _render_file(self, suffix: str) -> bytes:
        if suffix == ".html":
            head = f'<!doctype html><meta charset="utf-8"><title>{html.escape(self.description)}</title>'
            return (head + self.to_svg()).encode()
        return self.to_svg().encode() if suffix == ".svg" else self._render_image("png")

    def _render_image(self, image_format: str) -> bytes:
        # None omits each of Matplotlib's default entries, so that an SVG is reproducible.
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type")) if image_format == "svg" else None
        buffer = io.BytesIO()
        with _use_chart_style():
            self.figure.savefig(buffer, format=image_format, dpi=220, facecolor="white", metadata=metadata)
        return buffer.getvalue()

    def _repr_html_(self) -> str:
        return self.to_svg()


@contextmanager
def create_chart(description: str, width: float = 4.6, height: float = 2.9) -> Iterator[tuple[Chart, Any]]:
    """Yield a new chart and its axes. Draw within the context, where the style applies.

    Args:
        description: The alternative text for screen readers, and the title of an HTML file.
        width: The figure's width in inches.
        height: The figure's height in inches.
    """
    with _use_chart_style():
        chart = Chart(Figure((width, height), layout="tight"), description)
        yield chart, chart.figure.add_subplot()
