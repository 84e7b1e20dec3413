"""`Explanations` keep the ids and the index of their rows, and own their data.

`to_frame` has one column of contributions for each input, named after it, and `id` names input columns to copy into
that frame. `raw_frame` holds the input values.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw


@pytest.fixture(scope="module")
def rows():
    # The input "total" has the same name as a column of `Explanations.to_frame`.
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"customer": generator.integers(100, 105, 200), "total": generator.normal(size=200)})
    return frame.assign(y=frame["customer"] % 3 + frame["total"])


@pytest.fixture(scope="module")
def model(rows):
    return lw.fit(rows, lw.Plan("y", model="forest", trees=4), threads=1)


def test_to_frame_keeps_pandas_index(model, rows):
    new_rows = rows[::-20]
    pd.testing.assert_series_equal(
        model.explain(new_rows).to_frame()["prediction"], model.predict(new_rows)["prediction"]
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_to_frame_renames_contribution_of_id_column(model, rows, convert):
    new_rows = convert(rows[:5])
    actual = model.explain(new_rows, id=["customer", "total"]).to_frame()
    assert list(actual["customer"]) == list(new_rows["customer"])
    assert list(actual["total"]) == list(new_rows["total"])
    assert list(actual["customer (contribution)"]) == list(model.explain(new_rows).to_frame()["customer"])


def test_raw_frame_does_not_share_memory_with_input(model, rows):
    new_rows = rows[:3].copy()
    explanations = model.explain(new_rows)
    new_rows.loc[:, "total"] = 0.0
    assert explanations.raw_frame["total"].to_list() == list(rows["total"][:3])
