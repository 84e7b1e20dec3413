"""Tests of `Preparer`, the scikit-learn transformer that encodes raw columns as numbers."""

import numpy as np
import polars as pl

import latewood as lw


def test_preparer_applies_training_codes_and_medians_to_new_rows():
    train = pl.DataFrame({"kind": ["a", "d", "e", "A "], "size": [1.0, None, 3.0, 8.0], "other": [1, 2, 3, 4]})
    preparer = lw.Preparer().fit(train)
    assert list(preparer.get_feature_names_out()) == ["kind", "size", "other", "size_na"]
    new_rows = pl.DataFrame({"other": [None, 9], "size": [None, 2.0], "kind": ["f", "D"]})
    # Categories ignore case and padding: "a", "d" and "e" have codes 1 to 3, and the unseen "f" has 0. The training
    # medians of "size" and "other" are 3 and 2.5.
    assert preparer.transform(new_rows).tolist() == [[0, 3, 2.5, 1], [2, 2, 9, 0]]


def test_preparer_applies_category_order_sentinels_and_ages():
    frame = pl.DataFrame(
        {"day": ["2020-01-01", "2021-01-01"] * 2, "made": [2000, 2001, 1111, 2010], "grade": list("bcab")}
    )
    preparer = lw.Preparer("day", order={"grade": ["c", "b", "a"]}, missing={"made": 1111}, fill=False).fit(frame)
    features = dict(zip(preparer.get_feature_names_out(), preparer.transform(frame).T, strict=True))
    assert features["grade"].tolist() == [2, 1, 3, 2]
    # "made" is recognized as a year. Its age is the number of years until "day", and the sentinel 1111 is missing.
    np.testing.assert_allclose(features["made: age"], [20, 20, np.nan, 11], atol=0.01)
