"""The CSS of the HTML charts, which a notebook output or a report page includes once."""

from importlib.resources import files

from latewood.display.colors import HTML_COLORS


def load_stylesheet() -> str:
    """Return a CSS class for each of `HTML_COLORS`, followed by the text of html_charts.css."""
    color_rules = " ".join(f".lw-{name} {{ --tone: {color}; }}" for name, color in HTML_COLORS.items())
    layout_rules = files("latewood.display").joinpath("html_charts.css").read_text("utf-8")
    return f"{color_rules}\n{layout_rules}"
