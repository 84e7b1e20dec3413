"""`read_table` copies in-memory sources, so that the caller may modify them afterward."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from latewood.io.read import read_table


@pytest.mark.parametrize(
    "convert",
    [
        lambda arrays: pd.DataFrame(arrays, copy=False),
        pl.DataFrame,
        pl.LazyFrame,
        lambda arrays: pl.from_pandas(pd.DataFrame(arrays, copy=False)),
        dict,
    ],
)
def test_read_table_does_not_share_memory_with_source(convert):
    arrays = {"area": np.arange(5.0), "rooms": np.arange(5), "sold": np.arange(5).astype("M8[us]")}
    arrays["wait"] = np.arange(5).astype("m8[us]")
    table = read_table(convert(arrays))
    expected = table.frame.rows(), table.raw_frames[0].rows()
    for array in arrays.values():
        array[:] = array[::-1].copy()
    assert (table.frame.rows(), table.raw_frames[0].rows()) == expected
