"""Rewriting the error cells, such as #DIV/0!, of xlsx, xlsb and ods workbooks as text.

Calamine, the workbook reader, returns an error as an empty cell or as 0, which would hide that it is unparseable.
"""

import re

from latewood.io.xlsb_records import is_binary_sheet, iterate_records

_ERROR_TEXT = "#N/A"
_XLSX_ERROR_CELL = re.compile(rb'(<(?:\w+:)?c\b[^<>]*) t="e"')
# A formula that no spreadsheet has computed. One whose result is empty text has the type "str".
_XLSX_UNCOMPUTED_CELL = re.compile(
    rb'(<c\s(?![^<>]*\bt="str")[^<>]*?)(?: t="\w+")?>(?:<f\b[^<>]*/>|<f\b[^<]*</f>)(?:<v\s*/>|<v></v>)?</c>'
)
# OpenOffice marks no error: its cell has a formula, and shows the error's text.
_ODS_ERROR_CELL = re.compile(
    rb'<table:table-cell\s[^<>]*?(?:value-type="error"[^<>]*>'
    rb"|table:formula=[^<>]*>(?=\s*<text:p>(?:#(?:N/A|NAME\?|[A-Z/0]+!)|Err:\d+)<))"
)
_ODS_VALUE_ATTRIBUTE = re.compile(rb'\s\w+:(?:\w+-)?value(?:-type)?="[^"]*"')
_XLSB_ERROR_RECORDS = (3, 11)  # BrtCellError and BrtFmlaError.
_XLSB_TEXT_RECORD = 6  # BrtCellSt.
_XLSB_CELL_HEADER_SIZE = 8  # Bytes: the column index and the style.


def replace_error_cells(name: str, part: bytes) -> bytes:
    """Rewrite the error cells in one member of a workbook's zip archive as text cells.

    An xlsx formula without a saved result counts as an error. A member that holds no sheet is returned unchanged.

    Args:
        name: The member's path in the archive.
        part: The member's decompressed content.
    """
    if is_binary_sheet(name):
        return _replace_xlsb_errors(part)
    if name == "content.xml" and any(marker in part for marker in (b'"error"', b">#", b">Err:")):
        return _ODS_ERROR_CELL.sub(_build_ods_text_tag, part)
    if b"sheetData" in part and b' t="e"' in part:
        part = _XLSX_ERROR_CELL.sub(rb'\1 t="str"', part)
    if b"sheetData" in part and b"</f>" in part:
        part = _XLSX_UNCOMPUTED_CELL.sub(rb'\1 t="str"><v>%s</v></c>' % _ERROR_TEXT.encode(), part)
    return part


def _build_ods_text_tag(tag: re.Match[bytes]) -> bytes:
    """Replace the value attributes of a cell's opening tag with those of a string cell."""
    attributes = f'<table:table-cell office:value-type="string" office:string-value="{_ERROR_TEXT}"'
    return attributes.encode() + _ODS_VALUE_ATTRIBUTE.sub(b"", tag[0]).removeprefix(b"<table:table-cell")


def _replace_xlsb_errors(sheet: bytes) -> bytes:
    encoded_text = len(_ERROR_TEXT).to_bytes(4, "little") + _ERROR_TEXT.encode("utf-16-le")
    record_header = bytes([_XLSB_TEXT_RECORD, _XLSB_CELL_HEADER_SIZE + len(encoded_text)])
    segments = []
    offset = 0
    for record_type, start_offset, body_offset, end_offset in iterate_records(sheet):
        if record_type in _XLSB_ERROR_RECORDS:
            cell_header = sheet[body_offset : body_offset + _XLSB_CELL_HEADER_SIZE]
            segments += [sheet[offset:start_offset], record_header, cell_header, encoded_text]
            offset = end_offset
    return b"".join([*segments, sheet[offset:]])
