"""Tests for reading a large Parquet or Delta table in parts during training.

A table with too many elements (rows times columns, counting at least 30 columns) is read in parts, which are row
ranges. Training then stores its rows as shards in the output directory.
"""

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import latewood as lw
from latewood.data.sharding import partitioner


@pytest.mark.parametrize("table_format", ["hive", "delta"])
def test_sharded_training_stores_all_rows_and_partition_columns(tmp_path, monkeypatch, table_format):
    generator = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + np.arange(600).astype("m8[D]")
    rows = pl.DataFrame({"day": days, "region": ["north", "south", "east"] * 200, "y": generator.normal(size=600)})
    if table_format == "hive":
        pq.write_to_dataset(rows.to_arrow(), tmp_path / "sales", partition_cols=["region"])
    else:
        # The first version is overwritten, so its shifted targets must not be read.
        for version in (rows.with_columns(pl.col("y") + 50), rows):
            version.write_delta(tmp_path / "sales", mode="overwrite", delta_write_options={"partition_by": ["region"]})
    # Lower the limits so that 600 rows count as a large table.
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 30 * 300)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 30 * 200)
    assert partitioner.split_large_parquet(tmp_path / "sales")
    plan = lw.Plan("y", time=("day",), model="forest", trees=2)
    lw.train(tmp_path / "sales", plan=plan, out=tmp_path / "run", threads=1)
    stored = pl.read_parquet(tmp_path / "run" / "shards-*" / "*.parquet").sort("day")
    assert stored.select("region", "y").equals(rows.select("region", "y"))
