"""Tests for the Parquet and Feather types that Polars alone misreads, as DuckDB and PyArrow write them.

`read_table` reads a file at once. `read_in_parts` reads it as a large table is read, in row ranges of about
`max_element_count` values.
"""

import gzip
import os
from datetime import datetime, timedelta
from uuid import UUID

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from latewood.io.read import read_table
from tests.io.helpers import read_in_parts

UUIDS = [UUID(int=1), None, UUID("123e4567-e89b-12d3-a456-426614174000")]


@pytest.mark.parametrize("write_file", [pq.write_table, feather.write_feather])
def test_uuids_are_read_as_text(tmp_path, write_file):
    write_file(
        pa.table({"sale": pa.array([None if value is None else value.bytes for value in UUIDS], pa.uuid())}),
        tmp_path / "rows",
    )
    (tmp_path / "rows.gz").write_bytes(gzip.compress((tmp_path / "rows").read_bytes()))
    for name in ("rows", "rows.gz"):
        assert read_table(tmp_path / name).frame["sale"].to_list() == [
            None if value is None else str(value) for value in UUIDS
        ]


def test_binary_column_of_16_bytes_is_not_read_as_uuid(tmp_path):
    path = tmp_path / "rows.parquet"
    duckdb.sql(f"select '{UUIDS[2]}'::uuid as sale, unhex('{UUIDS[2].hex}') as digest").write_parquet(str(path))
    assert read_in_parts(path, max_element_count=2).rows() == [(str(UUIDS[2]), UUIDS[2].bytes)]


def test_int96_timestamps_keep_years_outside_the_nanosecond_range(tmp_path):
    expected = [datetime(1, 1, 1), datetime(2024, 5, 6, 7, 8, 9, 10), None, datetime(9999, 12, 31)]
    path = tmp_path / "rows.parquet"
    table = pa.table({"valid_to": expected, "label": list("abcd")})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_table(path).frame["valid_to"].to_list() == expected
    assert read_in_parts(path, max_element_count=2)["valid_to"].to_list() == expected


def test_int64_timestamps_keep_their_nanoseconds(tmp_path):
    expected = pl.Series("at", [1_700_000_000_000_000_001]).cast(pl.Datetime("ns")).to_frame()
    expected.write_parquet(tmp_path / "rows.parquet")
    assert read_in_parts(tmp_path / "rows.parquet", max_element_count=2).equals(expected)


def test_intervals_are_read_as_durations_across_row_groups(tmp_path, capfd):
    path = tmp_path / "rows.parquet"
    interval = "if(n = 3, null, to_months((n % 2)::int) + to_days(n::int) + to_milliseconds(n))"
    duckdb.sql(f"copy (select {interval} as lead_time, n from range(5000) t(n)) to '{path}' (row_group_size 2048)")
    expected = [
        None if index == 3 else timedelta(days=30 * (index % 2) + index, milliseconds=index) for index in range(5000)
    ]
    assert pq.read_metadata(path).num_row_groups > 1
    assert read_in_parts(path, max_element_count=3000)["lead_time"].to_list() == expected
    assert read_table(path).raw_frames[0]["lead_time"].to_list() == expected
    assert not capfd.readouterr().err
    # The reader sets this variable temporarily.
    assert "POLARS_IMPORT_INTERVAL_AS_STRUCT" not in os.environ
