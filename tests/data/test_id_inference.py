"""Tests of the rules that decide which columns may hold identifiers."""

from datetime import datetime

import polars as pl
import pytest

from latewood.data.id_inference import is_text_or_integer


@pytest.mark.parametrize("values", [["a", "b"], [1, 2], [-1.0, None, 2.0]])
def test_is_text_or_integer_accepts_text_and_integers_of_any_dtype(values):
    assert is_text_or_integer(pl.Series(values))


@pytest.mark.parametrize("values", [[1.0, 2.5], [True, False], [datetime(2024, 1, 1)]])
def test_is_text_or_integer_rejects_fractions_booleans_and_dates(values):
    assert not is_text_or_integer(pl.Series(values))
