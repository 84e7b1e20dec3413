"""Tests that a target which is an error cell, truncated or infinite is flagged as unreadable and not as missing.

Both are parsed as null. They differ in an update, where a missing target deletes the stored row and an unreadable one
leaves it unchanged. The workbooks are mostly encoded by hand, to control how an error cell is stored.
"""

import struct
from decimal import Decimal

import openpyxl
import polars as pl
import pytest

import latewood as lw
from latewood.data.load import read_source_rows
from latewood.io.options import ReadOptions
from tests.io.helpers import encode_xlsb_cell, encode_xlsb_row, encode_xlsb_text, write_xlsb, write_zip

ERROR = object()  # Stands for an error cell, which each test encodes in its own format.

# The prices at indices 1, 2 and 3 are an error, an empty cell and a missing value marker.
ROWS = [("size", "price"), *enumerate([1.5, ERROR, None, "NULL", *(index + 0.5 for index in range(40))])]


def find_unreadable_indices(source):
    """Return the indices of the rows whose target "price" is unreadable, asserting that rows 1 to 3 are null."""
    source_rows = read_source_rows(source, lw.Plan("price"), ReadOptions(), None)
    assert source_rows.dataset.frame["price"].is_null().arg_true().to_list() == [1, 2, 3]
    return source_rows.unreadable_label_mask.nonzero()[0].tolist()


@pytest.mark.parametrize(
    "attributes",
    [
        'table:formula="of:=1/0" office:value-type="string" office:string-value="" calcext:value-type="error"',
        'office:value-type="float" office:value="0" calcext:value-type="error" table:formula="of:=1/0"',
        'table:formula="of:=1/0" office:value-type="float" office:value="0"',
        'office:value-type="error"',
    ],
)
def test_ods_error_is_unreadable(tmp_path, attributes):
    def encode_cell(value):
        if value is ERROR:
            return f"<table:table-cell {attributes}><text:p>#DIV/0!</text:p></table:table-cell>"
        if value is None:
            return "<table:table-cell/>"
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = "".join(f"<table:table-row>{''.join(map(encode_cell, row))}</table:table-row>" for row in ROWS)
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<office:body><table:table table:name="sales">{rows}</table:table></office:body>',
    }
    write_zip(tmp_path / "rows.ods", parts)
    assert find_unreadable_indices(tmp_path / "rows.ods") == [1]


# Record type 3 is a constant error, and 11 a formula whose result is an error.
@pytest.mark.parametrize(("record_type", "error"), [(3, b"\x17"), (11, b"\x07" + bytes(10))])
def test_xlsb_error_is_unreadable(tmp_path, record_type, error):
    records = b""
    for row_index, row in enumerate(ROWS):
        records += encode_xlsb_row(row_index)
        for column_index, value in enumerate(row):
            if value is ERROR:
                records += encode_xlsb_cell(column_index, record_type, error)
            elif value is not None:
                records += encode_xlsb_cell(column_index, 6, encode_xlsb_text(str(value)))
    write_xlsb(tmp_path / "rows.xlsb", records, last_row_index=44)
    assert find_unreadable_indices(tmp_path / "rows.xlsb") == [1]


def test_xlsx_formula_without_saved_value_is_unreadable(tmp_path):
    workbook = openpyxl.Workbook()
    for size, price in ROWS:
        workbook.active.append([size, "=A2*2" if price is ERROR else price])
    workbook.save(tmp_path / "rows.xlsx")
    assert find_unreadable_indices(tmp_path / "rows.xlsx") == [1]


@pytest.mark.parametrize(("last_line", "expected"), [("2,b", [41]), ("2,b\n\n", [41]), ("2,b,", [])])
def test_target_missing_from_truncated_csv_is_unreadable(tmp_path, last_line, expected):
    # Row 40 has an empty price field. Row 41 has no such field, unless it ends with a comma.
    (tmp_path / "rows.csv").write_text("size,shop,price\n" + "1,a,2.5\n" * 40 + "3,a,\n" + last_line)
    source_rows = read_source_rows(tmp_path / "rows.csv", lw.Plan("price"), ReadOptions(), None)
    assert source_rows.unreadable_label_mask.nonzero()[0].tolist() == expected


def write_compound_file(path, stream):
    """Write an xls container (OLE compound file): a header, an allocation table, a directory and `stream`."""

    def encode_entry(name, entry_type, child, sector, size):
        encoded = (name + "\0").encode("utf-16-le")
        return struct.pack("<64sHBB3i36xiQ", encoded, len(encoded), entry_type, 1, -1, -1, child, sector, size)

    stream = stream.ljust(4096, b"\0")
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H6x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<10i", 0, 1, 1, 0, 4096, -2, 0, -2, 0, 0)
    allocation_table = struct.pack("<10i", -3, -2, *range(3, 10), -2)
    directory = encode_entry("Root Entry", 5, 1, -2, 0) + encode_entry("Workbook", 2, -1, 2, len(stream))
    sectors = [header.ljust(512, b"\xff"), allocation_table.ljust(512, b"\xff"), directory.ljust(512, b"\0")]
    path.write_bytes(b"".join([*sectors, stream]))


def test_xls_error_and_empty_cell_are_unreadable(tmp_path):
    def encode_record(record_type, body=b""):
        return struct.pack("<2H", record_type, len(body)) + body

    def encode_globals(sheet_offset):
        sheet_name = encode_record(0x85, struct.pack("<I2xBB", sheet_offset, 1, 1) + "s".encode("utf-16-le"))
        return encode_record(0x809, struct.pack("<2H12x", 0x600, 5)) + sheet_name + encode_record(0x0A)

    # BIFF8 record types: 0x809 begins a substream, 0x0A ends it, 0x203 is a number, 0x204 text and 0x205 an error.
    stream = encode_globals(len(encode_globals(0))) + encode_record(0x809, struct.pack("<2H12x", 0x600, 0x10))
    for row_index, row in enumerate(ROWS):
        for column_index, value in enumerate(row):
            header = struct.pack("<3H", row_index, column_index, 0)
            if value is ERROR:
                stream += encode_record(0x205, header + b"\x17\x01")
            elif isinstance(value, str):
                stream += encode_record(0x204, header + struct.pack("<HB", len(value), 1) + value.encode("utf-16-le"))
            elif value is not None:
                stream += encode_record(0x203, header + struct.pack("<d", value))
    write_compound_file(tmp_path / "rows.xls", stream + encode_record(0x0A))
    # The xls reader returns an error as an empty cell, so both are treated as unreadable.
    assert find_unreadable_indices(tmp_path / "rows.xls") == [1, 2]


@pytest.mark.parametrize("source_type", ["float32", "parquet", "records", "decimal"])
def test_infinite_float_is_unreadable(tmp_path, source_type):
    prices = [1.5, float("-inf"), None, float("nan"), *(index + 0.5 for index in range(40))]
    frame = pl.DataFrame({"size": range(44), "price": prices})
    frame.write_parquet(tmp_path / "rows.parquet")
    sources = {
        "float32": frame.cast({"price": pl.Float32}),
        "parquet": tmp_path / "rows.parquet",
        "records": frame.to_dicts(),
        "decimal": {"size": range(44), "price": [price and Decimal(price) for price in prices]},
    }
    assert find_unreadable_indices(sources[source_type]) == [1]
