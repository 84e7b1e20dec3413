"""The color palette of both the HTML charts and the Matplotlib charts."""

GREEN = "#1f7a64"
RED = "#c4552d"
BLUE = "#3a6ea5"
GOLD = "#c99a2e"

FOREGROUND_COLOR = "#22302c"
GRAY = "#66736f"
MEDIUM_GRAY = "#a9b5b0"
LIGHT_GRAY = "#dfe4e1"

# The colors that an HTML chart accepts. Each name has a CSS class, `lw-<name>`.
HTML_COLORS = {"green": GREEN, "rust": RED, "blue": BLUE, "gold": GOLD, "grey": MEDIUM_GRAY}
