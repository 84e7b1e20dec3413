"""Builders of workbooks and readers of raw frames for the I/O tests.

A raw frame is a chunk of a table as its source stores it, before text is parsed into numbers and dates.
"""

import struct
import zipfile
from datetime import date, timedelta

import openpyxl
import polars as pl
from polars.testing import assert_frame_equal

from latewood.io.dataframe import ALL_COLUMNS
from latewood.io.options import ReadOptions
from latewood.io.parquet_parts import split_into_parquet_parts
from latewood.io.raw_frames import FileMetadata, read_raw_frames
from latewood.io.read import read_table

# As partition values, the stores include a leading zero, characters that need escaping, and a null.
SALES = pl.DataFrame(
    {
        "row": range(48),
        "day": [date(2024, 1, 1) + timedelta(index) for index in range(48)],
        "store": ["007", "7", "a/b=c", None] * 12,
        "month": [2, 10, 11] * 16,
    }
)


def read_first_frame(source, selection=ALL_COLUMNS, metadata=None, **options):
    """Return the first raw frame of `source`, which is all of a small table."""
    return next(read_raw_frames(source, ReadOptions(**options), metadata or FileMetadata(), True, selection))


def read_in_parts(source, max_element_count):
    """Read Parquet files or a Delta table in row ranges, as a large table is read."""
    return pl.concat([part.read_rows() for part in split_into_parquet_parts(source, max_element_count)])


def assert_sales_equal(source, expected):
    """Assert that `source` holds the `expected` rows of `SALES`, both when read at once and when read in parts."""
    for actual in (read_table(source).raw_frames[0], read_in_parts(source, max_element_count=12)):
        actual = actual.with_columns(pl.col("day").cast(pl.Date))
        assert_frame_equal(actual.sort("row"), expected, check_column_order=False)


def build_workbook(values):
    """Build a workbook with `values` in column "a", and alternating 0 and 1 in column "b"."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["a", "b"])
    for index, value in enumerate(values):
        workbook.active.append([value, index % 2])
    return workbook


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def rewrite_xlsx_sheets(path, transform):
    """Apply `transform` to the XML bytes of each sheet of the xlsx file at `path`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    write_zip(path, {name: transform(xml) if "worksheets/" in name else xml for name, xml in members.items()})


def encode_xlsb_record(record_type, body=b""):
    type_bytes = [record_type] if record_type < 128 else [record_type % 128 + 128, record_type // 128]
    return bytes([*type_bytes, len(body)]) + body


def encode_xlsb_text(text):
    return struct.pack("<I", len(text)) + text.encode("utf-16-le")


def encode_xlsb_row(row_index):
    return encode_xlsb_record(0, struct.pack("<I13x", row_index))


def encode_xlsb_cell(column_index, record_type, value):
    """Encode a cell record. Type 5 holds a float64, type 6 text, and types 3 and 11 an error code."""
    return encode_xlsb_record(record_type, struct.pack("<I4x", column_index) + value)


def write_xlsb(path, records, last_row_index):
    """Write a minimal xlsb workbook with one sheet of two columns, from its encoded row and cell `records`."""
    # BrtBeginSheet, BrtWsDim and BrtBeginSheetData, then the data, then BrtEndSheetData and BrtEndSheet.
    dimensions = encode_xlsb_record(0x94, struct.pack("<4I", 0, last_row_index, 0, 1))
    sheet = encode_xlsb_record(0x81) + dimensions + encode_xlsb_record(0x91)
    sheet += records + encode_xlsb_record(0x92) + encode_xlsb_record(0x82)
    # BrtBundleSh, BrtEndBundleShs and BrtEndBook.
    workbook = encode_xlsb_record(0x9C, bytes(8) + encode_xlsb_text("r1") + encode_xlsb_text("sales"))
    workbook += encode_xlsb_record(0x90) + encode_xlsb_record(0x84)
    relationships = '<Relationships><Relationship Id="r1" Target="worksheets/sheet1.bin"/></Relationships>'
    write_zip(
        path,
        {"xl/workbook.bin": workbook, "xl/_rels/workbook.bin.rels": relationships, "xl/worksheets/sheet1.bin": sheet},
    )
