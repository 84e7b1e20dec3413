"""Row hashes recognize repeated rows, so that an incremental update skips them.

`match_hashes` returns each new hash's index among the stored ones, or -1. A model's `update_buffer` holds the rows that
updates added, so None means that every row was skipped.
"""

from collections import Counter

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latewood as lw
from latewood.model.row_hashes import match_hashes
from tests.datasets import make_readings

HASH_LISTS = st.lists(st.integers(0, 5), max_size=20)  # Few distinct values, so that there are duplicates.


@given(HASH_LISTS, HASH_LISTS)
def test_match_hashes_matches_duplicates_one_to_one(new_hashes, stored_hashes):
    stored_indices = match_hashes(np.array(new_hashes, np.uint64), np.array(stored_hashes, np.uint64))
    matches = [(value, index) for value, index in zip(new_hashes, stored_indices, strict=True) if index >= 0]
    assert all(stored_hashes[index] == value for value, index in matches)
    assert len(set(matches)) == len(matches) == (Counter(new_hashes) & Counter(stored_hashes)).total()


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64])
def test_update_skips_rows_whose_booleans_became_numbers(dtype):
    rows = make_readings(200).with_columns(is_large=pl.col("x") > 0)
    model = lw.fit(rows, lw.Plan("y", time="t", trees=3))
    assert model.update(rows.cast({"is_large": dtype})).update_buffer is None


@pytest.mark.parametrize("labels", [("No", "Yes"), ("f", "t"), ("No", "No")])
def test_update_skips_rows_whose_text_became_booleans(labels):
    rows = make_readings(200).with_columns(is_large=(pl.col("x") > 0) & (labels[0] != labels[1]))
    text_rows = rows.with_columns(pl.col("is_large").replace_strict({False: labels[0], True: labels[1]}))
    assert lw.fit(text_rows, lw.Plan("y", time="t", trees=3)).update(rows).update_buffer is None
