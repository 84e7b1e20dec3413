"""Formatting of numbers and short text for tables, charts and messages.

A `scale` names the space in which a model's contributions add up: "units" of the target, "log" for log(1 + target),
or "probability".
"""

import math
import re
from collections.abc import Sequence

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def format_value(value: object) -> str:
    """Format `value` for display.

    Floats get four significant digits, or all their integer digits from 1,000 on. None and NaN give an empty string.
    Control characters become spaces, so that data cannot inject terminal escape sequences.
    """
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else _CONTROL_CHARACTER.sub(" ", str(value))


def format_tick(value: float, _position: object = None) -> str:
    """Format the axis tick `value`, abbreviated from 10,000 on, as in "25k". Matplotlib passes a `_position` too."""
    if 1e4 <= abs(value) < 1e13:
        for divisor, suffix in ((1e9, "bn"), (1e6, "M"), (1e3, "k")):
            if abs(value) >= divisor:
                return f"{value / divisor:.4g}{suffix}"
    return f"{round(value, 12):.6g}"


def format_prediction(value: float, scale: str) -> str:
    """Format `value`, which is on `scale`, in the target's units or as a percentage."""
    if scale == "probability":
        return f"{value:.1%}"
    value = math.expm1(value) if scale == "log" else float(value)
    return format_rounded(value, value)


def format_rounded(value: float, reference: float, significant_digits: int = 4) -> str:
    """Format `value` to the decimal places that suit `reference`, with no exponent or trailing zeros.

    Args:
        value: The number to format. Its integer digits are never rounded off.
        reference: The number whose magnitude sets the precision, such as the largest of a column.
        significant_digits: The precision that `reference` would be shown with.
    """
    exponent = math.floor(math.log10(abs(reference) or 1.0))
    decimal_count = max(0, significant_digits - 1 - exponent)
    text = f"{value:z,.{decimal_count}f}"
    return text.rstrip("0").rstrip(".") if decimal_count else text


def format_contributions(amounts: Sequence[float], scale: str) -> list[str]:
    """Format the signed contributions `amounts`, which are on `scale`.

    "log" gives percentages, "probability" percentage points, and "units" numbers with the decimals of the largest.
    """
    if scale == "log":
        return [f"{math.expm1(amount):+z.1%}" for amount in amounts]
    if scale == "probability":
        return [f"{100 * amount:+z.1f} pts" for amount in amounts]
    max_magnitude = max(map(abs, amounts), default=0.0)
    texts = [format_rounded(amount, max_magnitude) for amount in amounts]
    return [text if text == "0" or text.startswith("-") else f"+{text}" for text in texts]


def truncate_text(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length` characters, including an ellipsis, if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
