"""Heuristics that locate the header and the first data row among the first rows of a text file or a sheet.

A table may have title rows above its header and a row of units below it, and it may have no header at all.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.io.options import check_column_count
from latewood.io.parsing.dates import parse_utc_timestamp
from latewood.io.parsing.numbers import NA_STRINGS, parse_number
from latewood.io.period_headers import is_period_header
from latewood.io.units_row import is_units_row

HEAD_ROW_COUNT = 60  # Rows that callers pass to `detect_table_layout`, in addition to those up to an explicit header.
_HEADER_SEARCH_ROW_COUNT = 8  # Non-empty rows below the first wide row that may still be the header.
_HEADER_SAMPLE_FIELD_COUNT = 5000  # Fields below a candidate header that are parsed, to bound the cost on wide tables.

TextRow = Sequence[str | None]


@dataclass(frozen=True)
class TableLayout:
    """The position of a table in a grid of text fields.

    Attributes:
        data_start_index: Zero-based index of the first row below the titles, the header and the units.
        column_names: One name for each column, as written. It is empty for an unnamed column.
        title_row_count: Number of non-empty rows above the table.
        has_header: Whether the table has a row of column names.
        has_units_row: Whether a row of measurement units follows the header.
    """

    data_start_index: int
    column_names: list[str]
    title_row_count: int
    has_header: bool
    has_units_row: bool


def is_number_or_date(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark, or a date with either the day or the month first."""
    if any(parse_number(text, decimal_mark) is not None for decimal_mark in ".,"):
        return True
    return any(parse_utc_timestamp(text, date_order) is not None for date_order in ("dmy", "mdy"))


def detect_table_layout(head_rows: Sequence[TextRow], header: int | None) -> TableLayout:
    """Detect the titles, the header and the units row of a table.

    Args:
        head_rows: The first rows of the file, which may differ in length. An empty field is None or "".
        header: One-based row number of the header, 0 if there is none, or None to detect it.

    Raises:
        LatewoodError: If all rows are empty, `header` is beyond the last row, or there are too many columns.
    """
    rows = [[(field or "").strip() for field in row] for row in head_rows]
    non_empty_indices = [index for index, row in enumerate(rows) if any(row)]
    if not non_empty_indices:
        raise LatewoodError("the table is empty.", "Give a file with a header and rows.")
    if header is not None and header > len(rows):
        raise LatewoodError(f"the table has no line {header}.", f"Check {format_argument('header')}.")
    check_column_count(max(map(len, rows)))
    first_index = header - 1 if header else _find_first_table_row(rows, non_empty_indices)
    first_row = rows[first_index]
    body_rows = [rows[index] for index in non_empty_indices if index > first_index]
    has_header = _is_header(first_row, body_rows) if header is None else header > 0
    modal_field_count = Counter(map(len, body_rows)).most_common(1)[0][0] if body_rows else 0
    column_count = max(len(first_row), modal_field_count)
    has_units_row = (
        has_header
        and first_index + 1 in non_empty_indices
        and is_units_row(body_rows[0], body_rows[1:], is_number_or_date)
    )
    return TableLayout(
        data_start_index=first_index + has_header + has_units_row,
        column_names=_pad_header(first_row, body_rows, column_count) if has_header else [""] * column_count,
        title_row_count=sum(index < first_index for index in non_empty_indices),
        has_header=has_header,
        has_units_row=has_units_row,
    )


def _pad_header(names: list[str], body_rows: list[list[str]], column_count: int) -> list[str]:
    """Add empty names to a header that is shorter than `column_count`, unless the extra fields look like an error."""
    padding = [""] * (column_count - len(names))
    # R writes its unique row names as a first column without a name, so the header is one field short.
    has_row_names = (
        len(padding) == 1 and all(row[-1] for row in body_rows) and len({row[0] for row in body_rows}) == len(body_rows)
    )
    if has_row_names:
        return padding + names
    if any(any(row[len(names) :]) for row in body_rows):
        return names  # The reader then reports the first line that has too many fields.
    return names + padding


def _count_non_empty(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_first_table_row(rows: list[list[str]], non_empty_indices: list[int]) -> int:
    """Return the index of the first row below the titles.

    That is the first row with over half as many non-empty fields as the widest row, unless a better header follows
    shortly: a row of text that is no narrower, starts a new block, and has numbers or dates in the rows below it.
    """
    widths = [_count_non_empty(row) for row in rows]
    max_width = max(widths)
    first_wide_index = next(index for index in non_empty_indices if 2 * widths[index] > max_width)
    following_indices = [index for index in non_empty_indices if index > first_wide_index]
    for index in following_indices[:_HEADER_SEARCH_ROW_COUNT]:
        starts_block = widths[index] > max(widths[first_wide_index:index]) or not widths[index - 1]
        if not starts_block or widths[index] < widths[first_wide_index]:
            continue
        if any(is_number_or_date(field) or (field and field.casefold() in NA_STRINGS) for field in rows[index]):
            continue
        next_rows = [row for row in rows[index + 1 : index + 4] if any(row)]
        if next_rows and all(any(map(is_number_or_date, row)) for row in next_rows):
            return index
    return first_wide_index


def _is_header(first_row: list[str], body_rows: list[list[str]]) -> bool:
    """Return whether `first_row` holds column names.

    A *typed* column is one whose body is mostly numbers or dates. A header has text or period labels above the typed
    columns. If there are none, at most half of a header's fields recur in their columns.
    """
    body_rows = body_rows[: max(5, _HEADER_SAMPLE_FIELD_COUNT // len(first_row))]
    typed_indices = []
    recurring_count = 0
    for index, field in enumerate(first_row):
        values = [row[index] for row in body_rows if index < len(row) and row[index].casefold() not in NA_STRINGS]
        if field.casefold() in NA_STRINGS or not values:
            continue
        if 2 * sum(map(is_number_or_date, values)) > len(values):
            typed_indices.append(index)
        elif field in values:
            recurring_count += 1
    if not typed_indices:
        if 2 * recurring_count > len(first_row):
            return False
        return bool(body_rows) or not any(map(is_number_or_date, first_row))
    typed_names = [first_row[index] for index in typed_indices]
    if not all(map(is_number_or_date, typed_names)):
        return True
    # pandas writes unnamed columns as 0, 1, 2 and so on.
    is_range_index = len(first_row) > 2 and first_row == [str(index) for index in range(len(first_row))]
    is_year_header = len(typed_names) > 2 and all(re.fullmatch(r"(19|20)\d\d", name) for name in typed_names)
    typed_rows = [[row[index] if index < len(row) else "" for index in typed_indices] for row in body_rows]
    return is_range_index or is_year_header or is_period_header(typed_names, typed_rows)
