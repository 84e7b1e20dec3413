"""Tests of deduplicating a sharded Parquet table whose versions of an id are in different parts.

A table that is too large for memory is read in parts (row ranges) and stored in shards. Of the rows that share an id,
the last supersedes the others.

`ORDERS` has 600 rows with a unique "order_id", the time "day", a sample "weight" of 1 and the target "total".
`ORDER_PLAN` configures a small model of them. `assert_stored` compares the rows that training stored, in any order.
"""

import polars as pl
import pytest

import latewood as lw
from latewood.data.sharding import partitioner
from tests.training.incremental.helpers import ORDER_PLAN, ORDERS, assert_stored, train_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def use_small_shards(monkeypatch):
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 6000)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 6000)
    monkeypatch.setattr(partitioner, "_SCHEMA_SAMPLE_PART_COUNT", 1)  # The sample then misses later versions.


def test_last_version_wins_across_parts(tmp_path):
    corrected = ORDERS[:20].with_columns(pl.col("total") + 1, pl.col("day") + pl.duration(days=2))
    retracted = ORDERS[150:155].with_columns(weight=0.0)  # A later version with weight 0 deletes the row.
    without_id = ORDERS[500:510].with_columns(order_id=pl.lit(None, pl.Int64))
    table = pl.concat([without_id[:5], ORDERS[:500], corrected, retracted, without_id[5:]])
    table.write_parquet(tmp_path / "t.parquet")
    run = train_run(tmp_path / "t.parquet", ORDER_PLAN, id="order_id", out=tmp_path / "run")
    assert run.datasets.development_set.is_sample  # The table was sharded, so only one shard is in memory.
    assert_stored(run, pl.concat([corrected, ORDERS[20:150], ORDERS[155:500], without_id]))
    assert len(list(tmp_path.rglob("shards-*"))) == 1  # The temporary directory of ids is deleted.


def test_id_that_restarts_in_later_part_raises(tmp_path):
    ORDERS.with_columns(order_id=pl.int_range(600) % 300).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(lw.LatewoodError, match="300 of 600 repeat"):
        train_run(tmp_path / "t.parquet", ORDER_PLAN, id="order_id")
