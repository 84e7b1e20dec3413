"""Tests of parsing one string as a number.

The second argument of `parse_number` is the decimal mark. `FUZZED_TEXT` generates arbitrary and number-like strings.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latewood.io.parsing.numbers import parse_number
from tests.io.parsing.helpers import FUZZED_TEXT


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1 234,5", ",", 1234.5),
        ("1'234.5", ".", 1234.5),
        ("12,34,567", ".", 1234567),
        ("$1,200", ".", 1200),
        ("-$5", ".", -5),
        ("$-5", ".", -5),
        ("12,5 €", ",", 12.5),
        ("USD 7", ".", 7),
        ("(3.50)", ".", -3.5),
        ("$(3.50)", ".", -3.5),
        ("3.5-", ".", -3.5),
        ("−2", ".", -2),
        ("12.5%", ".", 0.125),
        ("1,5E3", ",", 1500),
        (".5", ".", 0.5),
        ("1,23", ".", None),
        ("1.2.3", ".", None),
        ("(3", ".", None),
        ("12 kg", ".", None),
        ("", ".", None),
        ("1e999", ".", None),
    ],
)
def test_parse_number_handles_common_formats(text, decimal, expected):
    assert parse_number(text, decimal) == expected


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_parse_number_round_trips_any_float(number):
    assert parse_number(repr(number)) == parse_number(repr(number).replace(".", ","), ",") == number


@given(FUZZED_TEXT)
def test_parse_number_returns_finite_value_or_none(text):
    for decimal_mark in (".", ","):
        number = parse_number(text, decimal_mark)
        assert number is None or np.isfinite(number)
