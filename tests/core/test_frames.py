"""Conversion of output frames to pandas."""

import polars as pl

from latewood.core.frames import to_pandas


def test_to_pandas_keeps_large_integers_beside_nulls():
    # By default, pandas stores integers with nulls as float64, which cannot represent 2**53 + 1.
    assert to_pandas(pl.DataFrame({"key": [2**53 + 1, None]}))["key"][0] == 2**53 + 1
