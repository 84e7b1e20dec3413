"""Tests for removing cells that lie far from the table of a workbook.

`build_workbook` puts its argument in column "a", beside a second column "b". `read_first_frame` returns all of a small
table, before its text is parsed. It records what it dropped in `metadata`. XFD1048576 is the last possible cell of a
sheet.
"""

import re
import struct

import pytest

import latewood as lw
from latewood.io.raw_frames import FileMetadata
from tests.io.helpers import (
    build_workbook,
    encode_xlsb_cell,
    encode_xlsb_row,
    encode_xlsb_text,
    read_first_frame,
    rewrite_xlsx_sheets,
    write_xlsb,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("cell_reference", ["XFD1048576", "A1048576", "XFD2", "Z5000"])
def test_xlsx_outlier_cell_is_removed_and_counted(xlsx_path, cell_reference):
    workbook = build_workbook(range(40))
    metadata = FileMetadata()
    workbook.active[cell_reference] = "x"
    workbook.save(xlsx_path)
    assert read_first_frame(xlsx_path, metadata=metadata).shape == (40, 2)
    assert +metadata.dropped_row_counts == {"outlier cell": 1}  # Unary plus drops the counts of 0.


def test_sparse_sheet_is_rejected(xlsx_path):
    workbook = build_workbook(range(40))
    # These are too many cells to be removed as outliers.
    for step in range(1, 60):
        workbook.active.cell(10_000 * step, 200 * step, "x")
    workbook.save(xlsx_path)
    with pytest.raises(lw.LatewoodError, match="scattered"):
        read_first_frame(xlsx_path)


def test_cells_without_references_are_read(xlsx_path):
    build_workbook(range(40)).save(xlsx_path)
    rewrite_xlsx_sheets(xlsx_path, lambda sheet: re.sub(rb' r="\w+"', b"", sheet))
    assert read_first_frame(xlsx_path)["a"].to_list() == list(range(40))


@pytest.mark.parametrize("outlier_positions", [[], [(1_048_575, 16_383)], [(5000, 0), (5000, 1)]])
def test_xlsb_outlier_cells_are_removed_and_counted(tmp_path, outlier_positions):
    table_positions = [(row_index, column_index) for row_index in range(41) for column_index in range(2)]
    records = b""
    for row_index, column_index in table_positions + outlier_positions:
        records += encode_xlsb_row(row_index)
        # Record type 6 is text, and 5 is a float.
        if row_index == 0:
            records += encode_xlsb_cell(column_index, 6, encode_xlsb_text("ab"[column_index]))
        else:
            records += encode_xlsb_cell(column_index, 5, struct.pack("<d", row_index))
    write_xlsb(tmp_path / "table.xlsb", records, last_row_index=40)
    metadata = FileMetadata()
    frame = read_first_frame(tmp_path / "table.xlsb", metadata=metadata)
    assert frame.to_dict(as_series=False) == {name: list(range(1, 41)) for name in "ab"}
    assert metadata.dropped_row_counts["outlier cell"] == len(outlier_positions)
