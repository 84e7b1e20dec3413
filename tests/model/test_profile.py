"""Tests of the profile of the training data that a model stores.

`numeric_categories` has the distinct values of each integer column that is categorical, such as a store number.
"""

import polars as pl

import latewood as lw
from tests.datasets import make_weekly_sales


def test_numeric_categories_include_codes_but_not_quantities():
    # Both columns are integers. Sales are linear in "staff", but have no order in "department".
    frame = make_weekly_sales(stores=1, departments=30, weeks=40).with_columns(staff=pl.int_range(1200) % 41)
    model = lw.fit(frame.with_columns(pl.col("sales") + 50 * pl.col("staff")), lw.Plan("sales", trees=3))
    assert list(model.profile.numeric_categories) == ["department"]
