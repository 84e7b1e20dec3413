"""Removal of the rows of a text file or a sheet that are not data: empty rows, repeated headers, totals, footnotes."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import polars as pl

from latewood.io.header_detection import TextRow, is_number_or_date
from latewood.io.parsing.numbers import NA_STRINGS, parse_number

_MAX_FOOTER_ROW_COUNT = 5
_CONTEXT_ROW_COUNT = 20  # Rows above the footer with which a candidate row is compared.
_MIN_SUMMED_ROW_COUNT = 4  # With fewer rows above it, a row could equal their sum by chance.
_SUM_TOLERANCE = 1e-6  # Relative.
_TOTAL_LABEL_PATTERN = re.compile(
    r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|gesamt(summe)?|average|mean)\b.{0,20}", re.IGNORECASE
)

# Takes column indices, and returns the sum of each column over all the rows above the candidate footer row.
_ColumnSumFunction = Callable[[list[int]], list[float]]


def drop_empty_and_header_rows(
    frame: pl.DataFrame, header_names: Sequence[str], dropped_row_counts: Counter[str]
) -> pl.DataFrame:
    """Drop empty rows, and the copies of the header that concatenating files leaves behind.

    Args:
        frame: A chunk of data rows.
        header_names: The header as written, with an empty string for an unnamed column.
        dropped_row_counts: Incremented in place under "empty row" and "repeated header".
    """
    row_indices = pl.int_range(frame.height, eager=True)
    empty_indices = _find_empty_rows(frame, row_indices)
    header_indices = _find_header_rows(frame, header_names, row_indices)
    dropped_row_counts.update({"empty row": empty_indices.len(), "repeated header": header_indices.len()})
    dropped_indices = pl.concat([empty_indices, header_indices])
    return frame.filter(~row_indices.is_in(dropped_indices.implode())) if dropped_indices.len() else frame


def _find_empty_rows(frame: pl.DataFrame, row_indices: pl.Series) -> pl.Series:
    """Narrow `row_indices` to the empty rows, column by column. In most tables, none is left after the first."""
    for column in frame.iter_columns():
        if row_indices.is_empty():
            break
        values = column.gather(row_indices)
        empty_mask = values.is_null()
        if values.dtype == pl.String:
            empty_mask |= values.str.strip_chars() == ""
        row_indices = row_indices.filter(empty_mask)
    return row_indices


def _find_header_rows(frame: pl.DataFrame, header_names: Sequence[str], row_indices: pl.Series) -> pl.Series:
    """Narrow `row_indices` to the rows that equal the header, which must name at least two columns."""
    if sum(map(bool, header_names)) < 2 or any(dtype != pl.String for dtype in frame.dtypes):
        return row_indices.clear()
    for column, name in zip(frame.iter_columns(), header_names, strict=True):
        if name and row_indices.len():
            row_indices = row_indices.filter(column.gather(row_indices).str.strip_chars(" \ufeff") == name)
    return row_indices


def drop_footer_rows(
    frame: pl.DataFrame, read_chunks: Callable[[], Iterable[pl.DataFrame]], dropped_row_counts: Counter[str]
) -> pl.DataFrame:
    """Drop totals rows and footnotes from the end of a table.

    Args:
        frame: The last rows of the table.
        read_chunks: Reads the entire table again. It is called only if a row may be the sum of the rows above it.
        dropped_row_counts: Incremented in place under "totals row" and "footnote".
    """
    tail = frame.tail(_MAX_FOOTER_ROW_COUNT + _CONTEXT_ROW_COUNT)
    rows = [[None if value is None else str(value).strip() for value in row] for row in tail.rows()]
    footer_row_count = 0

    def sum_preceding_rows(column_indices: list[int]) -> list[float]:
        table_sums = sum(_sum_columns(chunk, column_indices) for chunk in read_chunks())
        return list(table_sums - _sum_columns(frame.tail(footer_row_count + 1), column_indices))

    while footer_row_count < _MAX_FOOTER_ROW_COUNT and len(rows) > 2:
        footer_type = _classify_footer_row(rows[-1], rows[:-1], sum_preceding_rows)
        if footer_type is None:
            break
        dropped_row_counts[footer_type] += 1
        rows.pop()
        footer_row_count += 1
    return frame.head(frame.height - footer_row_count)


def _sum_columns(frame: pl.DataFrame, column_indices: list[int]) -> np.ndarray:
    """Sum each of the columns, ignoring values that are not numbers."""
    columns = [frame.to_series(index) for index in column_indices]
    columns = [column.str.strip_chars() if column.dtype == pl.String else column for column in columns]
    return np.array([column.cast(pl.Float64, strict=False).fill_nan(None).sum() for column in columns])


def _classify_footer_row(
    last_row: TextRow, preceding_rows: Sequence[TextRow], sum_preceding_rows: _ColumnSumFunction
) -> str | None:
    """Return "totals row" or "footnote", or None if `last_row` is data. A footer row has at most one text field."""
    fields = {index: field for index, field in enumerate(last_row) if field}
    text_fields = {
        index: field
        for index, field in fields.items()
        if not is_number_or_date(field) and field.casefold() not in NA_STRINGS
    }
    if len(text_fields) > 1:
        return None
    preceding_columns = [list(filter(None, column)) for column in zip(*preceding_rows, strict=True)]
    lacks_common_field = any(
        index not in fields and 2 * len(values) > len(preceding_rows) for index, values in enumerate(preceding_columns)
    )
    if not text_fields:
        is_total = lacks_common_field and _matches_column_sums(fields, preceding_rows, sum_preceding_rows)
        return "totals row" if is_total else None

    [(label_index, label)] = text_fields.items()
    label_column = preceding_columns[label_index]
    is_in_typed_column = 2 * sum(map(is_number_or_date, label_column)) > len(label_column)
    is_total_label = _TOTAL_LABEL_PATTERN.fullmatch(label) is not None and label not in label_column
    if is_total_label and (
        is_in_typed_column or lacks_common_field or _matches_column_sums(fields, preceding_rows, sum_preceding_rows)
    ):
        return "totals row"
    if len(fields) == 1 and len(last_row) > 2 and (is_in_typed_column or ": " in label):
        return "footnote"
    return None


def _matches_column_sums(
    fields: dict[int, str], preceding_rows: Sequence[TextRow], sum_preceding_rows: _ColumnSumFunction
) -> bool:
    """Return whether each non-zero number in `fields`, which is keyed by column index, is the sum of its column."""
    totals = {index: total for index, field in fields.items() if (total := parse_number(field))}
    if len(preceding_rows) < _MIN_SUMMED_ROW_COUNT or not totals:
        return False
    # A total cannot be below the sum of a few non-negative rows. That rejects most rows without rereading the file.
    for index, total in totals.items():
        values = [parse_number(row[index] or "") or 0.0 for row in preceding_rows]
        if min(values) >= 0 and 0 < total < (1 - _SUM_TOLERANCE) * sum(values):
            return False
    return bool(np.allclose(sum_preceding_rows(list(totals)), list(totals.values()), rtol=_SUM_TOLERANCE, atol=0))
