"""Outputs keep the values and dtypes of the id columns of a pandas input.

`id` names the input columns to copy to the output. It ignores letter case.
"""

from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pytest

import latewood as lw

TIMES = pd.date_range("2024-01-01", periods=3, unit="ns") + pd.Timedelta(1, "ns")
# Values that a conversion through NumPy or Polars would alter. 2**53 + 1 is not exact as a float.
IDS = {
    "nullable": pd.array([2**53 + 1, None, 2**63 - 1], "Int64"),
    "unsigned": pd.array([2**64 - 1, None, 1], "UInt64"),
    "arrow": pd.array([2**53 + 1, None, 3], "int64[pyarrow]"),
    "small": np.array([1, 2, 3], np.int8),
    "category": pd.Categorical([2**53 + 1, 5, 5]),
    "zoned": TIMES.tz_localize("Asia/Kolkata"),
    "period": TIMES.to_period("D"),
    "boolean": pd.array([True, None, False], "boolean"),
    "objects": np.array([UUID(int=1), Decimal("1.10"), (1, 2)], object),
    "strings": np.array(["007", None, "b"], object),
}


@pytest.fixture(scope="module")
def rows():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"customer": generator.integers(100, 105, 200), "total": generator.normal(size=200)})
    return frame.assign(y=frame["customer"] % 3 + frame["total"])


@pytest.fixture(scope="module")
def model(rows):
    return lw.fit(rows, lw.Plan("y", model="forest", trees=4), threads=1)


@pytest.mark.parametrize("name", IDS)
def test_pandas_ids_keep_values_and_dtype(model, rows, name):
    ids = pd.Series(IDS[name], dtype=IDS[name].dtype)
    new_rows = rows[:3].assign(key=ids).set_axis([7, 7, 2])
    for actual in (model.predict(new_rows, id="KEY"), model.explain(new_rows, id="key").to_frame()):
        pd.testing.assert_series_equal(actual["key"], new_rows["key"], check_exact=True)


def test_pandas_index_level_is_accepted_as_id(model, rows):
    new_rows = rows[:3].set_axis(pd.Index(IDS["nullable"], name="key"))
    actual = model.predict(new_rows, id=["key", "customer"])
    assert list(actual) == ["key", "customer", "prediction"]
    pd.testing.assert_extension_array_equal(actual["key"].array, IDS["nullable"])
