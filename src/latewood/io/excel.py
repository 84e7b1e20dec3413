"""Reading the table of a spreadsheet workbook (xlsx, xlsb, xls or ods) with the Calamine library."""

import io
from datetime import timedelta
from typing import Any, NamedTuple

import polars as pl
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.io.dataframe import build_series, normalize_dtype
from latewood.io.header_detection import HEAD_ROW_COUNT, TableLayout, detect_table_layout
from latewood.io.opendocument import MergedRanges, find_vertical_merges
from latewood.io.options import ReadOptions
from latewood.io.parsing.numbers import NUMERIC_NA_STRINGS
from latewood.io.streams import wrap_corruption_errors

_MIN_SIZE_RATIO = 4  # A sheet is selected automatically if it has this many times the cells of every other table.
_READER_ERRORS = (CalamineError, OSError)


class SheetTable(NamedTuple):
    """The table in a sheet.

    Attributes:
        layout: The column names and what lies above the data.
        frame: The data rows, in columns named `c0`, `c1` and so on.
    """

    layout: TableLayout
    frame: pl.DataFrame


class _LoadedSheet(NamedTuple):
    sheet: CalamineSheet
    merged_ranges: MergedRanges | None  # None for OpenDocument, whose merged cells Calamine does not report.


def read_sheet(content: bytes, options: ReadOptions) -> SheetTable:
    """Read one sheet of a workbook. A cell that is merged across rows gives its value to each of those rows.

    Args:
        content: The bytes of the workbook.
        options: Supplies `sheet` and `header`. The default sheet is the largest visible one.

    Raises:
        LatewoodError: If the workbook is corrupt, encrypted or empty, or the sheet is unknown or ambiguous.
    """
    sheet, merged_ranges = _select_sheet(content, options.sheet)
    if merged_ranges is None:
        merged_ranges = find_vertical_merges(content, sheet.name)
    with wrap_corruption_errors(*_READER_ERRORS):
        rows = sheet.to_python(skip_empty_area=True)
    row_offset, column_offset = sheet.start or (0, 0)
    if options.header:  # It is a row number as the spreadsheet shows it, so the empty rows at the top count.
        rows[:0] = [[""] * sheet.width] * row_offset
        row_offset = 0
    head_row_count = HEAD_ROW_COUNT + (options.header or 0)
    head_rows = [[str(_restore_integer(cell)) for cell in row] for row in rows[:head_row_count]]
    layout = detect_table_layout(head_rows, options.header)
    data_rows = rows[layout.data_start_index :]
    _fill_merged_cells(data_rows, merged_ranges, row_offset + layout.data_start_index, column_offset)
    columns = [_build_column(f"c{index}", [row[index] for row in data_rows]) for index in range(sheet.width)]
    return SheetTable(layout, pl.DataFrame(columns))


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: MergedRanges, row_offset: int, column_offset: int) -> None:
    """Copy the first cell of each merged range down its rows, in place. The offsets locate `rows` in the sheet."""
    for (first_row, first_column), (last_row, _) in merged_ranges:
        row_index = first_row - row_offset
        column_index = first_column - column_offset
        if 0 <= row_index < len(rows) and 0 <= column_index < len(rows[row_index]):
            for row in rows[row_index + 1 : last_row - row_offset + 1]:
                row[column_index] = rows[row_index][column_index]


def _select_sheet(content: bytes, sheet_name: str | None) -> _LoadedSheet:
    """Load the sheet called `sheet_name`, or else the largest visible sheet if no other table comes close to it."""
    with wrap_corruption_errors(*_READER_ERRORS):
        try:
            workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        except PasswordError:
            raise LatewoodError("the workbook is locked with a password.", "Save a copy without one.") from None
    worksheets = [metadata for metadata in workbook.sheets_metadata if metadata.typ == SheetTypeEnum.WorkSheet]
    all_names = [metadata.name for metadata in worksheets]
    if sheet_name is not None and sheet_name not in all_names:
        raise make_unknown_name_error("sheet", sheet_name, all_names)
    visible_names = [metadata.name for metadata in worksheets if metadata.visible == SheetVisibleEnum.Visible]
    candidate_names = [sheet_name] if sheet_name else visible_names or all_names
    with wrap_corruption_errors(*_READER_ERRORS):
        candidates = [_load_sheet(workbook, name) for name in candidate_names]
    if not candidates:
        raise LatewoodError("the workbook has no worksheet.", "Give a file with a header and rows.")
    largest = max(candidates, key=lambda candidate: _count_cells(candidate.sheet))
    table_names = [
        sheet.name
        for sheet, _ in candidates
        if _MIN_SIZE_RATIO * _count_cells(sheet) > _count_cells(largest.sheet) and sheet.width > 1
    ]
    if len(table_names) > 1:
        raise LatewoodError(
            f"the workbook has tables on several sheets: {format_quoted_names(table_names)}.",
            f"Choose one, as with {format_argument('sheet', table_names[0])}.",
        )
    return largest


def _load_sheet(workbook: CalamineWorkbook, name: str) -> _LoadedSheet:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        return _LoadedSheet(sheet, sheet.merged_cell_ranges or [])
    except MergedCellsNotSupported:
        return _LoadedSheet(workbook.get_sheet_by_name(name, load_merged_cells=False), None)


def _count_cells(sheet: CalamineSheet) -> int:
    return int(sheet.height * sheet.width)


def _restore_integer(cell: Any) -> Any:
    """Convert an integral float to int. A workbook stores every number as a float, including ids and class labels."""
    return int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell


def _build_column(name: str, cells: list[Any]) -> pl.Series:
    """Convert cells to a series. An error such as #NAME? is an empty cell in an xls file, and otherwise text."""
    values = [None if cell == "" else _restore_integer(cell) for cell in cells]
    if timedelta in set(map(type, values)):  # A marker such as "-" would turn a duration column into strings.
        values = [
            None if type(value) is str and value.strip().casefold() in NUMERIC_NA_STRINGS else value for value in values
        ]
    column = build_series(name, values)
    return column if column.dtype == pl.Date else normalize_dtype(column)
