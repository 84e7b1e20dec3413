"""Tests of row identifiers in related tables: they are hashed exactly, and never aggregated as quantities.

A related table adds aggregates of its columns to the table that has the target. An identifier gets only "last", its
latest value.
"""

import numpy as np
import polars as pl
import pytest

from latewood.core.config.joins import Join
from latewood.io.options import ReadOptions
from latewood.io.read import read_table
from latewood.relational.candidates import list_candidate_aggregates
from latewood.relational.identifiers import hash_identity_columns
from latewood.relational.sources import create_related_table

RNG = np.random.default_rng(0)
INDICES = np.arange(600)


@pytest.mark.parametrize(
    ("name", "values", "is_quantity"),
    [
        ("invoice", 5000 + INDICES, False),
        ("invoice", 5000 + INDICES // 3, False),
        ("stock", [f"{code}{'A' * int(code % 25 == 0)}" for code in RNG.integers(10_000, 90_000, 600)], False),
        ("StockCode", RNG.integers(10_000, 90_000, 600), False),
        ("product_id", RNG.integers(1, 50, 600), False),
        ("paid", RNG.integers(1, 500, 600), True),
        ("cents", RNG.integers(1, 10**7, 600), True),
        ("odometer", np.cumsum(RNG.integers(1, 90, 600)), True),
    ],
)
def test_list_candidate_aggregates_sums_quantities_but_not_identifiers(name, values, is_quantity):
    frame = pl.DataFrame({"day": np.datetime64("2022-01-03") + INDICES // 2, name: values})
    table = create_related_table(read_table(frame), Join("side", time=("day",)), ReadOptions())
    statistics = {
        aggregate.statistic for aggregate in list_candidate_aggregates(table, np.inf) if aggregate.column == name
    }
    assert statistics == ({"last", "sum", "mean", "min", "max", "trend"} if is_quantity else {"last"})


def test_hash_identity_columns_ignores_dtype_and_preserves_digits():
    # 2**60 and 2**60 + 1 are equal as floats.
    frames = [pl.DataFrame({"id": values}) for values in ([7, 2**60, 2**60 + 1], ["7.0", str(2**60), str(2**60 + 1)])]
    integer_hashes, text_hashes = (hash_identity_columns(frame, ["id"]).tolist() for frame in frames)
    assert integer_hashes == text_hashes
    assert len(set(integer_hashes)) == 3
