"""Tests for reading Hive partition columns from `name=value` directories.

`SALES` has 48 rows, with the columns "row" (0 to 47), "day", "store" and "month" (2, 10 or 11). The stores are "007",
"7", "a/b=c" and null. `assert_sales_equal` reads a source both at once and in parts (row ranges), and compares it with
the expected rows. An `ExpectedSchema` holds the columns that a model was trained on.
"""

from collections import Counter

import polars as pl
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.io import parquet
from latewood.io.options import ColumnFormat, ReadOptions
from latewood.io.read import ExpectedSchema, read_raw_chunks, read_table
from tests.io.helpers import SALES, assert_sales_equal


@pytest.fixture
def hive_directory(tmp_path):
    """`SALES` partitioned by store and month, with writer metadata, below a directory that resembles a partition."""
    root = tmp_path / "seed=1" / "sales"
    pq.write_to_dataset(SALES.to_arrow(), root, partition_cols=["store", "month"])
    (root / "_SUCCESS").touch()
    (root / "_temporary").mkdir()
    SALES.write_parquet(root / "_temporary" / "uncommitted.parquet")
    return root


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*", "*/*/*.parquet", "**/*.parquet", "store=*"])
def test_partition_columns_are_read_from_paths(hive_directory, pattern):
    assert_sales_equal(hive_directory / pattern, SALES)


def test_partition_columns_are_read_from_list_of_files(hive_directory):
    assert_sales_equal(sorted(hive_directory.glob("*/*/*.parquet")), SALES)


def test_partition_columns_are_added_to_every_chunk(hive_directory, monkeypatch):
    monkeypatch.setattr(parquet, "_CHUNK_ELEMENT_COUNT", 2)
    chunks = read_raw_chunks(hive_directory, ReadOptions(), ExpectedSchema(), Counter())
    assert pl.concat([chunk.raw_frame for chunk in chunks]).sort("row")["store"].equals(SALES["store"])


def test_single_partition_directory_keeps_partition_columns(hive_directory):
    assert_sales_equal(hive_directory / "store=007", SALES.filter(store="007"))


def test_single_file_gets_only_expected_partition_columns(hive_directory):
    [path] = hive_directory.glob("store=007/month=10/*.parquet")
    assert read_table(path).frame.columns == ["row", "day"]
    frame = read_table(path, expected_schema=ExpectedSchema({"month": ColumnFormat("number")})).frame
    assert frame.drop("row", "day").unique().to_dicts() == [{"month": 10}]


def test_stored_column_overrides_csv_partition_column(tmp_path):
    for month in (10, 2):
        directory = tmp_path / f"month={month}" / "Row=0"
        directory.mkdir(parents=True)
        SALES.filter(month=month).select("row", "day").write_csv(directory / "part.csv")
    with pytest.raises(lw.LatewoodError) as raised:
        read_table(tmp_path)
    # A directory of CSV files is rejected, and the error's remedy quotes a glob that reads them.
    suggested_glob = raised.value.remedy.split("'")[1]
    frame = read_table(suggested_glob).frame
    assert_frame_equal(
        frame.drop("day"), SALES.filter(pl.col("month") < 11).select("row", "month").sort("month", "row")
    )


def test_partitions_with_different_columns_are_rejected(hive_directory):
    SALES.select("row").write_parquet(hive_directory / "store=7" / "month=2" / "other.parquet")
    with pytest.raises(lw.LatewoodError, match='differ in the columns "day"'):
        read_table(hive_directory)
