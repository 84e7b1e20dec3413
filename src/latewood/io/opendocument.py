"""Finding the merged cells of an OpenDocument (.ods) workbook, which the Calamine reader does not report."""

import io
import zipfile
from xml.etree.ElementTree import ParseError, iterparse

from latewood.io.streams import ZIP_ERRORS, wrap_corruption_errors

# The first and the last cell of each merged range, both as zero-based (row, column).
MergedRanges = list[tuple[tuple[int, int], tuple[int, int]]]

_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE_ATTRIBUTE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


def find_vertical_merges(content: bytes, sheet_name: str) -> MergedRanges:
    """Find the merged ranges that span several rows.

    A range is cut off above the next cell of its column that has a value, because pandas writes spans that are too
    long.

    Args:
        content: The bytes of the .ods file.
        sheet_name: The sheet to search.

    Returns:
        The first and the last cell of each range's leftmost column, as zero-based (row, column).
    """
    with wrap_corruption_errors(*ZIP_ERRORS):
        document = zipfile.ZipFile(io.BytesIO(content)).read("content.xml")
    if b"number-rows-spanned" not in document:
        return []
    last_row_by_first_cell: dict[tuple[int, int], int] = {}
    first_row_by_column: dict[int, int] = {}  # Of the most recent range in each column.
    row_index = 0
    with wrap_corruption_errors(ParseError, ValueError):
        for _, element in iterparse(io.BytesIO(document)):  # A table element is yielded after its rows.
            if element.tag == f"{_TABLE_NAMESPACE}table":
                if element.get(f"{_TABLE_NAMESPACE}name") == sheet_name:
                    break
                last_row_by_first_cell.clear()
                first_row_by_column.clear()
                row_index = 0
            elif element.tag == f"{_TABLE_NAMESPACE}table-row":
                column_index = 0
                for cell in element:
                    if (
                        column_index in first_row_by_column
                        and cell.tag == f"{_TABLE_NAMESPACE}table-cell"
                        and cell.get(_VALUE_TYPE_ATTRIBUTE)
                    ):
                        first_cell = (first_row_by_column.pop(column_index), column_index)
                        last_row_by_first_cell[first_cell] = min(last_row_by_first_cell[first_cell], row_index - 1)
                    row_span = int(cell.get(f"{_TABLE_NAMESPACE}number-rows-spanned", 1))
                    if row_span > 1:
                        last_row_by_first_cell[row_index, column_index] = row_index + row_span - 1
                        first_row_by_column[column_index] = row_index
                    column_index += int(cell.get(f"{_TABLE_NAMESPACE}number-columns-repeated", 1))
                row_index += int(element.get(f"{_TABLE_NAMESPACE}number-rows-repeated", 1))
                element.clear()
    return [
        ((first_row, column), (last_row, column)) for (first_row, column), last_row in last_row_by_first_cell.items()
    ]
