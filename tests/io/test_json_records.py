"""Tests for reading JSON Lines and JSON arrays.

`read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed values. The format is
detected from the content.
"""

import json

import pytest

import latewood as lw


def test_json_reader_accepts_nan_infinity_and_lone_surrogates(read_raw_content):
    records = [{"a": 1.5, "b": "NaN \u2028"}, {"a": float("nan"), "b": "\ud800"}, {"a": float("inf"), "b": None}]
    expected = [(1.5, "NaN \u2028"), (None, "\\ud800"), (None, None)]
    assert (
        read_raw_content("\n".join(map(json.dumps, records))).rows()
        == read_raw_content(json.dumps(records)).rows()
        == expected
    )


def test_invalid_json_error_names_line_number(read_raw_content):
    with pytest.raises(lw.LatewoodError, match="line 3 is not JSON"):
        read_raw_content('{"a": 1}\n\n{"a": \n')
