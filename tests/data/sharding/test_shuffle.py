"""Tests that the checks and updates of a sharded table do not depend on which shard received which row.

A table with too many elements (rows times columns) for memory is hash-partitioned into shards on disk. A sentinel is a
number, such as 999, that stands for a missing value, and a row whose target is one is dropped. An entity, here a
customer, must have all its rows in one shard.

A `Plan` is a model's configuration, whose first argument names the target, and `but` returns a modified copy.
`lw.train` returns a run, which stores a model with its rows, and `lw.update` adds rows to it.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.data.sharding import partitioner

ROW_COUNT = 6000
CUSTOMER_COUNT = 400
PLAN = lw.Plan("wait", time=("day",), model="forest", trees=3)


@pytest.fixture(autouse=True)
def use_six_shards(monkeypatch):
    element_count = 30 * ROW_COUNT  # A narrow table counts as 30 columns.
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", element_count // 2)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", element_count // 6)


def make_table(row_count=ROW_COUNT, first_day=0):
    """Return 300 days of random rows, with the target "wait" between 0 and 300."""
    generator = np.random.default_rng(first_day)
    days = np.datetime64("2022-01-01") + first_day + np.sort(generator.integers(300, size=row_count))
    customers = [f"c{index}" for index in generator.integers(CUSTOMER_COUNT, size=row_count)]
    sizes = generator.uniform(0, 5, row_count)
    waits = generator.uniform(0, 300, row_count)
    return pl.DataFrame({"day": days, "customer": customers, "size": sizes, "wait": waits})


def count_split_rows(split):
    return sum(set_summary.rows for set_summary in split.sets)


def test_sentinels_that_are_rare_in_each_shard_are_detected():
    table = make_table()
    # A sentinel must occur in 5 rows. These have about one row in each shard.
    table[np.arange(7) * 500, "wait"] = 999
    table[np.arange(6) * 600 + 1, "size"] = -999
    split = lw.split(table, "wait", time="day")
    assert count_split_rows(split) == ROW_COUNT - 7
    assert any("its 7 rows" in finding.message for finding in split.findings)
    preprocessor = lw.fit(split.fold.train, PLAN, threads=1).pipeline.preprocessor
    assert preprocessor.get_column_encoder("size").sentinels == (-999,)


def test_value_is_not_sentinel_when_another_shard_exceeds_it():
    table = make_table()
    table[np.arange(40) * 100, "wait"] = 999
    table[17, "wait"] = 1500
    assert count_split_rows(lw.split(table, "wait", time="day")) == ROW_COUNT


def test_update_keeps_entity_in_its_shard_when_hash_changes(tmp_path, monkeypatch):
    run = lw.train(make_table(), plan=PLAN.but(entity=("customer",)), out=tmp_path / "run", threads=1)
    # Simulates another version of Polars, whose hashes differ.
    original_hash = pl.Series.hash
    monkeypatch.setattr(pl.Series, "hash", lambda series, seed=0: original_hash(series, seed + 100))
    lw.update(run, make_table(500, first_day=300), threads=1)
    shards = [pl.read_parquet(path) for path in (tmp_path / "run").glob("shards-*/*.parquet")]
    assert sum(map(len, shards)) == ROW_COUNT + 500
    # A customer with rows in two shards would be counted twice.
    assert sum(shard["customer"].n_unique() for shard in shards) == CUSTOMER_COUNT
