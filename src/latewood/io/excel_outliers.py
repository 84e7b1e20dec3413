"""Removal of outlier cells from an xlsx or xlsb workbook before it is parsed.

An *outlier cell* is one of a few non-empty cells that lie far below or to the right of all the others. Calamine, the
workbook reader, stores a sheet as a dense grid, so one cell in the last corner would make it request 500 GB and abort.
Row and column numbers in this module start at 1.
"""

import io
import re
import zipfile
from array import array
from typing import NamedTuple

import numpy as np
import polars as pl

from latewood.core.errors import LatewoodError
from latewood.io.excel_errors import replace_error_cells
from latewood.io.options import build_size_limit_error
from latewood.io.streams import ZIP_ERRORS, wrap_corruption_errors
from latewood.io.xlsb_records import is_binary_sheet, iterate_records

# An outlier lies more than this many rows or columns beyond the previous non-empty cell.
_MAX_ROW_GAP = 1000
_MAX_COLUMN_GAP = 100
_MAX_OUTLIER_COUNT = 20  # Per sheet and axis.
# A grid of more than _MAX_UNCHECKED_GRID_CELLS cells may have at most _MAX_SPARSITY cells per non-empty cell.
_MAX_UNCHECKED_GRID_CELLS = 10_000_000
_MAX_SPARSITY = 50

_CELL_TAG_PATTERN = r"<(?:\w+:)?c[\s/>]"
_NON_EMPTY_CELL_TAG_PATTERN = r"<(?:\w+:)?c(?:\s[^>]*[^/>])?>"
_ROW_TAG_PATTERN = r"<(?:\w+:)?row[\s>]"
_REFERENCE_PATTERN = r"""\sr\s*=\s*["'](?P<letters>[A-Za-z]*)(?P<row>[0-9]+)"""  # As in r="B12", or r="12" on a row.
_XLSB_ROW_RECORD = 0
_XLSB_NON_EMPTY_CELL_RECORDS = range(2, 12)


class CleanedWorkbook(NamedTuple):
    """A workbook without outlier cells.

    Attributes:
        content: The bytes of the workbook.
        removed_cell_count: Number of outlier cells that were removed.
    """

    content: bytes
    removed_cell_count: int


def remove_outlier_cells(content: bytes, max_bytes: float) -> CleanedWorkbook:
    """Remove the outlier cells from every sheet of a workbook.

    Error cells are also rewritten as text, as in a CSV export, because Calamine would read them as empty.

    Args:
        content: The bytes of a workbook that is a zip archive.
        max_bytes: Limit on its decompressed size.

    Raises:
        LatewoodError: If the archive is corrupt or exceeds `max_bytes`, or a sheet remains too sparse to load.
    """
    with wrap_corruption_errors(*ZIP_ERRORS):
        archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > max_bytes:
        raise build_size_limit_error("the workbook")
    with wrap_corruption_errors(*ZIP_ERRORS):
        original_parts = {name: archive.read(name) for name in archive.namelist()}
    parts = {name: replace_error_cells(name, part) for name, part in original_parts.items()}
    removed_cell_count = 0
    for name, part in parts.items():
        if is_binary_sheet(name):
            for start_offset, end_offset in reversed(_find_xlsb_outliers(part)):
                parts[name] = parts[name][:start_offset] + parts[name][end_offset:]
                removed_cell_count += 1
        elif b"sheetData" in part:
            outlier_tags = _find_xlsx_outliers(part.decode(errors="replace"))
            if outlier_tags:
                parts[name] = _delete_xlsx_cells(part, outlier_tags)
                removed_cell_count += len(outlier_tags)
    if parts == original_parts:
        return CleanedWorkbook(content, 0)
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as output_archive:
        for name, part in parts.items():
            output_archive.writestr(name, part)
    return CleanedWorkbook(output.getvalue(), removed_cell_count)


def _find_xlsx_outliers(sheet_xml: str) -> list[str]:
    """Return the opening tags of the outlier cells. If any cell lacks a reference, only the density is checked."""
    tags = pl.Series([sheet_xml]).str.extract_all(_NON_EMPTY_CELL_TAG_PATTERN).explode().drop_nulls()
    references = tags.str.extract_groups(_REFERENCE_PATTERN).struct.unnest()
    column_labels = references["letters"].str.to_uppercase()
    column_numbers = {label: _parse_column_label(label) for label in column_labels.drop_nulls().unique()}
    cells = pl.DataFrame(
        {
            "tag": tags,
            "row": references["row"].cast(pl.Float64),
            "column": column_labels.replace_strict(column_numbers, default=None, return_dtype=pl.Float64),
        }
    )
    referenced_cells = cells.drop_nulls()
    if referenced_cells.height < cells.height:
        row_count, column_count = _estimate_grid_shape(sheet_xml, referenced_cells)
        _check_grid_density(row_count, column_count, cells.height)
        return []
    return _select_outliers(cells)["tag"].to_list()


def _find_xlsb_outliers(sheet: bytes) -> list[tuple[int, int]]:
    """Return the start and end offsets of the records of the outlier cells."""
    cell_fields = array("q")
    row_number = 0
    for record_type, start_offset, body_offset, end_offset in iterate_records(sheet):
        # The body of a row record starts with its row index, and that of a cell record with its column index.
        position = int.from_bytes(sheet[body_offset : body_offset + 4], "little") + 1
        if record_type == _XLSB_ROW_RECORD:
            row_number = position
        elif record_type in _XLSB_NON_EMPTY_CELL_RECORDS:
            cell_fields.extend((row_number, position, start_offset, end_offset))
    cells = pl.DataFrame(np.array(cell_fields).reshape(-1, 4), ["row", "column", "start", "end"], orient="row")
    return _select_outliers(cells).select("start", "end").rows()


def _select_outliers(cells: pl.DataFrame) -> pl.DataFrame:
    """Select the outliers among `cells` by their `row` and `column`, and check the density of the other cells."""
    if cells.is_empty():
        return cells
    row_mask = _compute_outlier_mask(cells["row"], _MAX_ROW_GAP)
    column_mask = _compute_outlier_mask(cells["column"], _MAX_COLUMN_GAP)
    outlier_mask = row_mask | column_mask
    inliers = cells.filter(~outlier_mask)
    _check_grid_density(_get_max_position(inliers["row"]), _get_max_position(inliers["column"]), inliers.height)
    return cells.filter(outlier_mask)


def _parse_column_label(label: str) -> float:
    """Convert a label such as "AB" to its column number. A float cannot overflow a Polars column on a long label."""
    column_number = 0.0
    for letter in label:
        column_number = 26 * column_number + ord(letter) - ord("A") + 1
    return column_number


def _compute_outlier_mask(positions: pl.Series, max_gap: int) -> pl.Series:
    """Mark the `positions` beyond a gap of over `max_gap`, if they are a minority of at most `_MAX_OUTLIER_COUNT`."""
    max_outlier_count = min(_MAX_OUTLIER_COUNT, (positions.len() - 1) // 2)
    largest_positions = positions.sort().tail(max_outlier_count + 1)
    positions_after_gaps = largest_positions.filter(largest_positions.diff() > max_gap)
    threshold = positions_after_gaps[0] if positions_after_gaps.len() else float("inf")
    return positions >= threshold


def _get_max_position(positions: pl.Series) -> float:
    return float(positions.to_numpy().max(initial=0))


def _estimate_grid_shape(sheet_xml: str, referenced_cells: pl.DataFrame) -> tuple[float, float]:
    """Return upper bounds on the row and column counts. A cell or row without a reference follows the previous one."""
    row_elements = re.split(_ROW_TAG_PATTERN, sheet_xml)[1:]
    matches = (re.search(_REFERENCE_PATTERN, " " + element.partition(">")[0]) for element in row_elements)
    row_numbers = [int(match["row"][:18]) for match in matches if match]
    last_referenced_row = max([_get_max_position(referenced_cells["row"]), *row_numbers])
    row_count = last_referenced_row + len(row_elements) - len(row_numbers)
    max_cells_per_row = max((len(re.findall(_CELL_TAG_PATTERN, element)) for element in row_elements), default=0)
    return row_count, _get_max_position(referenced_cells["column"]) + max_cells_per_row


def _check_grid_density(row_count: float, column_count: float, non_empty_count: int) -> None:
    if row_count * column_count > max(_MAX_UNCHECKED_GRID_CELLS, _MAX_SPARSITY * non_empty_count):
        raise LatewoodError(
            f"a sheet has {non_empty_count:,} cells scattered over {row_count:,.0f} rows and "
            f"{column_count:,.0f} columns.",
            "Copy the table to a new workbook, or save it as CSV.",
        )


def _delete_xlsx_cells(sheet: bytes, opening_tags: list[str]) -> bytes:
    alternatives = b"|".join(re.escape(tag.encode()) for tag in opening_tags)
    return re.sub(rb"(?s)(?:%s).*?</(?:\w+:)?c\s*>" % alternatives, b"", sheet)
