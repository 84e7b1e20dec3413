"""Tests for converting in-memory tables to Polars frames with normalized dtypes.

`read_first_frame` returns all of a small table, before its text is parsed. `save_parquet` writes a table with PyArrow
and returns the path.
"""

from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pytest

from latewood.io.dataframe import to_polars
from tests.io.helpers import read_first_frame

DAYS = pd.date_range("2024-01-01", periods=2)


@pytest.mark.parametrize(
    ("values", "expected_dtype", "expected_value"),
    [
        (
            DAYS.tz_localize("Asia/Tokyo"),
            pl.Datetime("us", "Asia/Tokyo"),
            datetime(2024, 1, 1, tzinfo=ZoneInfo("Japan")),
        ),
        (DAYS.tz_localize("+05:30"), pl.String, "2024-01-01 00:00:00+05:30"),
        (DAYS.tz_localize("-03:30"), pl.String, "2024-01-01 00:00:00-03:30"),
        (DAYS.tz_localize("-05:00"), pl.String, "2024-01-01 00:00:00-05:00"),
        (pd.array([True, None]), pl.Boolean, True),
        (pd.array([True, None], "bool[pyarrow]"), pl.Boolean, True),
        (pd.to_timedelta([90, None], "s"), pl.Duration("us"), timedelta(seconds=90)),
        (DAYS.to_period("M"), pl.Datetime("us"), datetime(2024, 1, 1)),
        (DAYS.date, pl.Datetime("us"), datetime(2024, 1, 1)),
        ([Decimal("1.5"), Decimal("2.25")], pl.Float64, 1.5),
        ([Decimal(2**60 + 1), None], pl.Int64, 2**60 + 1),
        (["Köln".encode(), b"\xff"], pl.String, "Köln"),
        ([["a", "b"], []], pl.String, "['a', 'b']"),
    ],
)
def test_dtype_and_value_are_equal_for_every_source_type(save_parquet, values, expected_dtype, expected_value):
    frame = pd.DataFrame({"x": values, "y": 1})
    records = frame.to_dict("records")
    for source in (frame, frame.astype(object), records, records[0], frame.to_dict("list"), save_parquet(frame)):
        column = read_first_frame(source)["x"]
        assert (column.dtype, column[0]) == (expected_dtype, expected_value)


def test_pandas_index_becomes_column_if_named_or_temporal(save_parquet):
    frame = pd.DataFrame({"shop": ["a", "b"], "when": DAYS})
    for index in (DAYS, DAYS.to_period("D")):
        for source in (frame.set_axis(index), save_parquet(frame.set_axis(index))):
            assert read_first_frame(source)["index"].to_list() == DAYS.tolist()
    assert read_first_frame(save_parquet(frame.set_axis([7, 3]))).columns == ["shop", "when"]
    multi_indexed = frame.set_index("shop", drop=False).set_index("when", append=True)
    assert to_polars(multi_indexed).columns == ["when", "shop"]
    assert to_polars(multi_indexed, include_index=False).columns == ["shop"]
