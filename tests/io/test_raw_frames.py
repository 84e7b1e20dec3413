"""Tests for format detection and column selection when a source is read.

`read_first_frame` returns all of a small table, before its text is parsed. A `ColumnSelection` is a predicate on the
names of the columns to read. `read_raw_content` writes its argument to a file, and reads it back as a frame of unparsed
values.
"""

import bz2
import gzip
import json
import lzma
import os
import pickle
import tarfile

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import latewood as lw
from latewood.io import raw_frames
from latewood.io.dataframe import ColumnSelection
from latewood.io.read import read_table
from tests.datasets import make_readings
from tests.io.helpers import read_first_frame

ROWS = pl.DataFrame({"town": ["Bern", "Zürich", "Basel"], "price": [1.5, 2.25, 3.0]})


@pytest.mark.parametrize(
    "write_file",
    [
        ROWS.write_avro,
        ROWS.write_ipc_stream,
        lambda path: path.write_bytes(bz2.compress(ROWS.write_csv().encode())),
        lambda path: path.write_bytes(lzma.compress(ROWS.write_csv().encode())),
    ],
    ids=["avro", "arrow stream", "bzip2", "xz"],
)
def test_binary_format_is_read_unless_truncated(write_file, tmp_path):
    path = tmp_path / "rows"
    write_file(path)
    assert read_table(path).frame.equals(ROWS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(lw.LatewoodError, match="corrupt"):
        read_table(path)


def test_arrow_table_is_accepted_as_source():
    pytest.importorskip("pyarrow")
    assert read_table(ROWS.to_arrow()).frame.equals(ROWS)
    # The time is "t" and the target "y". `ROWS` is joined on "town", and the last of `sets` is the test set.
    rows = make_readings(300).with_columns(town=ROWS["town"].gather([0, 1, 2] * 100))
    split = lw.split(rows[:250].to_arrow(), "y", time="t", test=rows[250:].to_arrow(), join=ROWS.to_arrow())
    assert split.sets[-1].rows == 50


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x28\xb5\x2f\xfd\x00\x58", "Zstandard"),
        (pickle.dumps([1]), "pickle"),
        (tarfile.TarInfo("rows.csv").tobuf(), "tar archive"),
        (json.dumps({"price": {"0": 1.5, "1": 2}}).encode(), "not a list of rows"),
        (json.dumps({"columns": ["price"], "data": [[1.5], [2]]}).encode(), "not a list of rows"),
        (b'// Exported today\n{"price": 1, "id": 1}\n{"price": 2, "id": 2}\n', "line 1 is not JSON"),
        (b'```json\n[{"price": 1, "id": 1}]\n```\n', "line 1 is not JSON"),
    ],
    ids=range(7),
)
def test_unsupported_format_error_names_cause(content, cause, tmp_path):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(lw.LatewoodError, match=cause):
        read_table(tmp_path / "rows")


def test_unselected_columns_cause_no_errors(save_parquet):
    columns = {
        "a": [1, 2],
        "offset": pa.array(pd.date_range("2024-01-01", periods=2, tz="+05:30")),
        "wide": pa.array([1, 2], pa.decimal256(50, 0)),
        "json": pa.array(["1", "2"], pa.json_()),
        "long": ["x" * 200_000] * 2,
    }
    assert read_first_frame(save_parquet(columns), ColumnSelection("a".__eq__)).to_dict(as_series=False) == {
        "a": [1, 2]
    }
    assert read_first_frame(save_parquet(columns), ColumnSelection(lambda _: False)).shape == (2, 0)
    assert read_first_frame(save_parquet(columns), ColumnSelection("json".__eq__))["json"].to_list() == ["1", "2"]
    with pytest.raises(lw.LatewoodError, match="over 38 digits"):
        read_first_frame(save_parquet(columns))
    # The reader must restore the environment variables that it sets for Polars.
    assert not any(name.startswith("POLARS_IGNORE") for name in os.environ)
    # These records have more distinct keys than the limit on the column count.
    records = [{"a": 1, f"tag{index}": 1} for index in range(30_000)]
    assert read_first_frame(records, ColumnSelection("a".__eq__)).shape == (30_000, 1)


@pytest.mark.parametrize("error_type", [RuntimeError, KeyError, OSError, pl.exceptions.ComputeError])
def test_internal_error_is_not_reported_as_corruption(read_raw_content, monkeypatch, error_type):
    def raise_error(*_):
        raise error_type("internal")

    monkeypatch.setattr(raw_frames, "drop_footer_rows", raise_error)
    with pytest.raises(error_type, match="internal"):
        read_raw_content(gzip.compress(b"a,b\n1,2\n"))
