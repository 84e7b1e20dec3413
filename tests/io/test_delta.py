"""Tests for reading Delta Lake tables through their transaction log.

`SALES` has 48 rows, with the columns "row" (0 to 47), "day", "store" and "month" (2, 10 or 11). `assert_sales_equal`
reads a source both at once and in parts (row ranges), and compares it with the expected rows. Rows that must not be
read have a negative "row", or one of 40 or more.
"""

import sys

import polars as pl
import pytest
from deltalake import DeltaTable

import latewood as lw
from latewood.io.parquet_parts import split_into_parquet_parts
from latewood.io.read import read_table
from tests.io.helpers import SALES, assert_sales_equal


@pytest.fixture
def delta_directory(tmp_path):
    """A table whose latest version is `SALES[:40]`, and which still has the files of two older versions."""
    SALES.with_columns(-pl.col("row") - 1).write_delta(tmp_path, delta_write_options={"partition_by": ["month"]})
    SALES.write_delta(tmp_path, mode="overwrite")
    DeltaTable(tmp_path).delete("row >= 40")
    return tmp_path


def test_delta_table_excludes_removed_files(delta_directory):
    assert_sales_equal(delta_directory, SALES[:40])


def test_delta_table_parts_ignore_later_commits(delta_directory):
    parts = split_into_parquet_parts(delta_directory, max_element_count=40)
    SALES.with_columns(-pl.col("row") - 1).write_delta(delta_directory, mode="append")
    assert sorted(pl.concat([part.read_rows() for part in parts])["row"]) == list(range(40))


def test_files_inside_delta_table_are_rejected(delta_directory):
    for source in (
        delta_directory / "**/*.parquet",
        delta_directory / "month=2",
        sorted(delta_directory.glob("*/*.parquet")),
    ):
        with pytest.raises(lw.LatewoodError, match=r"Delta Lake.*\n.*itself"):
            read_table(source)


def test_delta_table_error_names_missing_extra(delta_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(lw.LatewoodError, match='"delta" extra'):
        read_table(delta_directory)
