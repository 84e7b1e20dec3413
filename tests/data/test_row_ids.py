"""Id values are normalized to one text format."""

import polars as pl
import pytest

import latewood as lw
from latewood.data.row_ids import normalize_ids


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", " 7", "7.0", "+7", "0", "", None], ["7", "7", "7", "7", "0", None, None]),
        ([7.0, 7.5, float("nan"), 2.0**52], ["7", "7.5", None, str(2**52)]),
        ([2**60, 2**60 + 1], [str(2**60), str(2**60 + 1)]),
        (["#REF!", "NULL", "NA", "-"], [None] * 4),
        (["aB", "Ab", "A007"], ["aB", "Ab", "A007"]),
    ],
)
def test_normalize_ids_returns_canonical_text(values, expected):
    assert normalize_ids(pl.Series("id", values)).to_list() == expected


# A float above 2**53, and the scientific notation in which a spreadsheet exports a long id.
@pytest.mark.parametrize("values", [[2.0**60], ["1.23457E+18"]])
def test_normalize_ids_rejects_rounded_ids(values):
    with pytest.raises(lw.LatewoodError, match="lost digits"):
        normalize_ids(pl.Series("id", values))
