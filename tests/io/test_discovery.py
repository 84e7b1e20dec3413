"""Tests for expanding globs and directories into data files.

`SALES` has 48 rows, with the columns "row" (0 to 47), "day", "store" and "month" (2, 10 or 11).
"""

import dask.dataframe as dd
import pytest

import latewood as lw
from latewood.io.read import read_table
from tests.io.helpers import SALES


@pytest.mark.parametrize("pattern", ["", "**", "**/*.parquet", "**/**/*.parquet"])
def test_nested_files_are_read_once_despite_symlink(tmp_path, pattern):
    (tmp_path / "2023" / "q4").mkdir(parents=True)
    (tmp_path / "latest").symlink_to(tmp_path / "2023")
    for name, part in zip(["2023/a", "2023/q4/b", "c"], SALES.iter_slices(16), strict=True):
        part.write_parquet(tmp_path / f"{name}.parquet")
    assert read_table(tmp_path / pattern).frame["row"].to_list() == list(range(48))


def test_double_star_inside_path_component_is_rejected(tmp_path):
    with pytest.raises(lw.LatewoodError, match="whole path component"):
        read_table(tmp_path / "**.parquet")


def test_dask_directory_is_read_without_unnamed_index(tmp_path):
    dd.from_pandas(SALES.to_pandas(), npartitions=2).to_parquet(tmp_path)
    assert read_table(tmp_path).frame.columns == SALES.columns


@pytest.mark.parametrize(
    ("table_format", "marker"),
    [
        ("Iceberg", "metadata/v2.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "snapshot/snapshot-1"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "data", "data/*.parquet"])
def test_unsupported_table_formats_are_rejected(tmp_path, table_format, marker, pattern):
    # The marker file identifies the format. Its data files may hold deleted rows, so they must not be read directly.
    for name in (marker, "data/a.parquet"):
        (tmp_path / name).parent.mkdir()
        SALES.write_parquet(tmp_path / name)
    with pytest.raises(lw.LatewoodError, match=table_format):
        read_table(tmp_path / pattern)
