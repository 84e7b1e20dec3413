"""Tests of normalizing and sorting category labels, and of parsing quantities from them.

`parse_quantity` returns a unit, a lower bound and an upper bound. `FUZZED_TEXT` generates arbitrary strings, and
strings of the characters that numbers and dates use.
"""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latewood.data.normalize import normalize_label, normalize_labels, parse_quantity, sort_labels
from tests.io.parsing.helpers import FUZZED_TEXT

# Missing values, number formats, spacing and non-ASCII letters.
EDGE_CASES = ["NA", "n.a.", "007", "-0", "+5", "1.50", "0", "a.", "A  b", " a", "ß", "Ａ", "\u212a", "a\n", "", None]


@given(st.lists(st.text("aZ09 .-+/\t?É", max_size=5)))
def test_normalize_labels_matches_normalize_label(texts):
    values = [*texts, *EDGE_CASES] * 70  # Enough rows for the vectorized path.
    assert normalize_labels(pl.Series(values)) == list(map(normalize_label, values))


@given(FUZZED_TEXT)
def test_normalize_label_is_idempotent(text):
    assert normalize_label(normalize_label(text)) == normalize_label(text)


@given(FUZZED_TEXT)
def test_parse_quantity_returns_finite_bounds_or_none(text):
    quantity = parse_quantity(text.casefold())
    bounds = quantity[1:] if quantity else ()
    assert all(bound is None or np.isfinite(bound) for bound in bounds)


@pytest.mark.parametrize(
    ("label", "lower_bound", "upper_bound"),
    [
        ('10"', 10, 10),
        ("26.5 inch", 26.5, 26.5),
        ("10' 6\"", 126, 126),  # Inches.
        ("61 years 04 months", 22402, 22402),  # Days.
        ("1h 30m", 1 / 16, 1 / 16),  # Days.
        ("10 to 12", 10, 12),
        ("22:45", 22.75, 22.75),  # Hours.
    ],
)
def test_parse_quantity_returns_bounds(label, lower_bound, upper_bound):
    assert parse_quantity(label, m_is_minutes=True)[1:] == pytest.approx((lower_bound, upper_bound))


def test_parse_quantity_returns_surrounding_words_as_unit():
    label = normalize_label("Wheel Loader - 110.0 to 120.0 Horsepower")
    assert parse_quantity(label) == ("wheel loader - to horsepower", 110, 120)


def test_sort_labels_uses_ordinal_or_natural_order():
    assert sort_labels({"high", "low", "medium"}) == ["low", "medium", "high"]
    assert sort_labels({"a10", "a9", "b1"}) == ["a9", "a10", "b1"]
