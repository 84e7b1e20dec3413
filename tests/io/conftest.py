"""Fixtures that write temporary files for the I/O tests."""

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latewood.io.options import ReadOptions
from latewood.io.raw_frames import FileMetadata, read_raw_frames


@pytest.fixture
def read_raw_content(tmp_path):
    """A function that writes text or bytes to a file, and reads it back in chunks as one frame of unparsed values."""

    def write_and_read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pl.concat(read_raw_frames(path, ReadOptions(**options), FileMetadata(), in_memory=False))

    return write_and_read


@pytest.fixture
def save_parquet(tmp_path):
    """A function that writes a table to a Parquet file with PyArrow, and returns the path."""

    def write_file(table):
        path = tmp_path / "table.parquet"
        pq.write_table(pa.table(table), path)
        return path

    return write_file


@pytest.fixture
def xlsx_path(tmp_path):
    return tmp_path / "table.xlsx"
