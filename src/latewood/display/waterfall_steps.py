"""The steps of a waterfall chart, for both the HTML and the Matplotlib renderer.

A waterfall goes from a base value to a total. Each step is a bar that starts where the previous one ends.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from latewood.display.formatting import format_contributions


class WaterfallStep(NamedTuple):
    """One bar of a waterfall, which spans `start_value` to `start_value + amount`."""

    label: str
    amount: float
    start_value: float
    amount_text: str


def combine_smallest_amounts(labeled_amounts: Sequence[tuple[str, float]], max_count: int) -> list[tuple[str, float]]:
    """Keep the `max_count` largest of `labeled_amounts` by magnitude, in order, and sum the rest into a last entry.

    A single remaining amount keeps its label and its position, since combining it would save no space.
    """
    if len(labeled_amounts) <= max_count + 1:
        return list(labeled_amounts)
    indices_by_magnitude = sorted(range(len(labeled_amounts)), key=lambda index: -abs(labeled_amounts[index][1]))
    largest = [labeled_amounts[index] for index in sorted(indices_by_magnitude[:max_count])]
    other_amounts = [labeled_amounts[index][1] for index in sorted(indices_by_magnitude[max_count:])]
    return [*largest, (f"{len(other_amounts)} others", sum(other_amounts))]


def build_waterfall_steps(
    labeled_amounts: Sequence[tuple[str, float]], base_value: float, scale: str
) -> list[WaterfallStep]:
    """Position and format a step for each pair of a label and an amount.

    Args:
        labeled_amounts: The pairs, in the order in which they are drawn.
        base_value: The value at which the first step starts.
        scale: The scale of the amounts: "units", "log" or "probability".
    """
    amounts = [amount for _, amount in labeled_amounts]
    start_values = accumulate(amounts, initial=base_value)
    texts = format_contributions(amounts, scale)
    return [
        WaterfallStep(label, amount, start_value, text.replace("-", "−"))  # The typographic minus sign.
        for (label, amount), start_value, text in zip(labeled_amounts, start_values, texts, strict=False)
    ]
