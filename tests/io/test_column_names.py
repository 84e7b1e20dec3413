"""Tests of matching column names."""

from latewood.io.column_names import find_column_name


def test_find_column_name_ignores_unicode_composition():
    assert find_column_name("St\u00e4dte", ["Sta\u0308dte"]) == "Sta\u0308dte"
