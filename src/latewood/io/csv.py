"""Reading delimited text, such as CSV and TSV, in chunks of string columns.

The separator and the header are detected from the first lines. Each block of text then goes through
`tokenize_records`, which resolves quoting, and Polars splits its output into columns. A *record* is one row of the
table, and spans several lines if a quoted field contains line feeds.
"""

import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.io.csv_tokenizer import (
    FIELD_DELIMITER,
    RECORD_TERMINATOR,
    UNLIMITED_FIELD_COUNT,
    TokenizedRecords,
    tokenize_records,
)
from latewood.io.header_detection import HEAD_ROW_COUNT, TableLayout, detect_table_layout, is_number_or_date
from latewood.io.options import MAX_LINE_LENGTH, MAX_VALUE_LENGTH, ReadOptions

_CANDIDATE_SEPARATORS = ",;\t|"
_HEAD_BLOCK_LENGTH = 2**13  # Characters per block while only the first lines are needed.
_MAX_NUL_COUNT = 3  # In the first lines of a text file. Binary data, or UTF-16 decoded as UTF-8, has more.
# Characters per chunk and column, so that the fixed cost of a column in a chunk stays small relative to parsing.
_CHUNK_LENGTH = 2**18

# Takes an approximate block length in characters, and yields the file from its start in blocks of complete lines.
TextBlockReader = Callable[[int], Iterator[str]]


@dataclass
class DelimitedFile:
    """A delimited text file whose separator and layout are known.

    Attributes:
        read_blocks: Reads the file's text.
        separator: The character between fields.
        layout: The column names and the position of the data.
        skipped_line_count: Number of lines above the first data row.
        is_truncated: Whether the last record that `read_chunks` has read has too few fields.
    """

    read_blocks: TextBlockReader
    separator: str
    layout: TableLayout
    skipped_line_count: int
    is_truncated: bool = False

    def read_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield the data rows as frames of string columns named `c0`, `c1` and so on.

        Raises:
            LatewoodError: If a record has too many fields or an unclosed quote.
        """
        column_count = len(self.layout.column_names)
        # With a synthetic header, Polars does not take the column count from a first row that may be short.
        header = (FIELD_DELIMITER.join(f"c{index}" for index in range(column_count)) + RECORD_TERMINATOR).encode()
        block_length = _CHUNK_LENGTH * min(max(column_count, 8), 256)
        blocks = _skip_lines(self.read_blocks(block_length), self.skipped_line_count)
        for records in _tokenize_blocks(blocks, self.separator, column_count, self.skipped_line_count):
            tail = bytes(records.unquoted_bytes[-MAX_VALUE_LENGTH:]).rstrip(RECORD_TERMINATOR.encode())
            if tail:
                _, _, last_record = tail.rpartition(RECORD_TERMINATOR.encode())
                self.is_truncated = last_record.count(FIELD_DELIMITER.encode()) < column_count - 1
            yield pl.read_csv(
                header + records.unquoted_bytes,
                separator=FIELD_DELIMITER,
                eol_char=RECORD_TERMINATOR,
                quote_char=None,
                infer_schema=False,
                truncate_ragged_lines=True,  # The tokenizer lets only empty fields follow the last column.
            )


def open_delimited_file(read_blocks: TextBlockReader, options: ReadOptions) -> DelimitedFile:
    """Detect the separator and the layout of a delimited file from its first lines.

    Args:
        read_blocks: Reads the file's text.
        options: Its `separator` and `header` override detection.

    Raises:
        LatewoodError: If the content is binary, is empty, or has an unclosed quote in its first records.
    """
    head_row_count = HEAD_ROW_COUNT + (options.header or 0)
    lines = (line for block in read_blocks(_HEAD_BLOCK_LENGTH) for line in io.StringIO(block))
    head_lines = list(itertools.islice(lines, head_row_count))
    if "".join(head_lines).count("\0") > _MAX_NUL_COUNT:
        raise LatewoodError(
            "this is not a text table.",
            "Give CSV, TSV, xlsx, Parquet, Feather or JSON Lines, or name the encoding with "
            f"{format_argument('encoding')}.",
        )
    header_index = max((options.header or 0) - 1, 0)
    separator = options.separator or _detect_separator(head_lines[header_index:])
    head_rows: list[list[str]] = []
    for records in _tokenize_blocks(read_blocks(_HEAD_BLOCK_LENGTH), separator):
        head_rows += records.to_rows()
        if len(head_rows) >= head_row_count:
            break
    layout = detect_table_layout(head_rows[:head_row_count], options.header)
    return DelimitedFile(read_blocks, separator, layout, _count_lines(head_rows[: layout.data_start_index]))


def _tokenize_blocks(
    blocks: Iterator[str], separator: str, max_field_count: int = UNLIMITED_FIELD_COUNT, line_offset: int = 0
) -> Iterator[TokenizedRecords]:
    """Tokenize each block, carrying an incomplete record over to the next one.

    `line_offset` is the number of lines that precede the first block, for the line numbers in errors.
    """
    pending_bytes = b""
    for block in blocks:
        if pending_bytes and '"' not in block:  # The open quoted field cannot end in this block.
            pending_bytes += block.encode()
        else:
            records = tokenize_records(pending_bytes + block.encode(), separator, max_field_count)
            pending_bytes = records.remaining_bytes
            line_offset += records.line_count
            if records.overflow_field_count:
                raise LatewoodError(
                    f"line {line_offset + 1:,} has {records.overflow_field_count} fields, more than the table "
                    "has columns.",
                    f"Put quotes around values that contain the separator, or pass {format_argument('separator')} "
                    f"or {format_argument('header')}.",
                )
            if records.has_unmatched_quote:
                break
            yield records
        if len(pending_bytes) > MAX_LINE_LENGTH:
            break
    if pending_bytes:
        raise LatewoodError(f"line {line_offset + 1:,} opens a quote that is never closed.", "Close or remove it.")


def _skip_lines(blocks: Iterator[str], line_count: int) -> Iterator[str]:
    for block in blocks:
        *skipped_lines, remainder = block.split("\n", line_count)
        line_count -= len(skipped_lines)
        yield remainder


def _count_lines(rows: list[list[str]]) -> int:
    """Count the lines that `rows` occupy in the file, including the line feeds inside fields."""
    return len(rows) + sum(field.count("\n") for row in rows for field in row)


class _CandidateTable(NamedTuple):
    """The table that one candidate separator produces from the first lines."""

    covered_line_count: int
    rows: list[list[str]]


def _detect_separator(lines: list[str]) -> str:
    """Return the separator whose table covers the most `lines`, or a comma if none produces a table."""
    first_line = lines[0] if lines else ""
    if first_line.startswith("sep=") and len(first_line.encode()) == len("sep=;\n") and first_line[4] != '"':
        return first_line[4]  # Excel's directive that declares the separator.
    text = "".join(lines).encode()
    tables = {
        separator: _find_longest_table(tokenize_records(text, separator), len(lines))
        for separator in _CANDIDATE_SEPARATORS
        if separator.encode() in text
    }
    max_coverage = max((table.covered_line_count for table in tables.values()), default=0)
    if not max_coverage:
        return ","
    best_separators = [separator for separator, table in tables.items() if table.covered_line_count == max_coverage]
    if len(best_separators) == 1:
        return best_separators[0]
    return max(best_separators, key=lambda separator: _score_fields(tables[separator].rows))


def _find_longest_table(records: TokenizedRecords, sample_line_count: int) -> _CandidateTable:
    """Find the longest run of records that each have several fields, and no more than the run's first record."""
    rows = [row for row in records.to_rows() if len(row) > 1 or row[0].strip()]
    rows_below_titles = list(itertools.dropwhile(lambda row: len(row) == 1, rows))
    multi_field_count = sum(len(row) > 1 for row in rows_below_titles)
    if 2 * multi_field_count <= len(rows_below_titles):
        return _CandidateTable(0, [])
    runs: list[list[list[str]]] = [[]]
    for row in rows_below_titles:
        if len(row) == 1:
            runs.append([])
        elif runs[-1] and len(row) > len(runs[-1][0]):
            runs.append([row])
        else:
            runs[-1].append(row)
    line_counts = [_count_lines(run) for run in runs]
    if runs[-1] and not records.has_unmatched_quote:  # The sample may end inside a quoted field.
        line_counts[-1] += sample_line_count - records.line_count
    return max(map(_CandidateTable, line_counts, runs), key=lambda table: table.covered_line_count)


def _score_fields(rows: list[list[str]]) -> tuple[float, float]:
    """Return a sort key that breaks ties between separators. Higher is better.

    The first element is the fraction of fields that are numbers, dates, or text without any candidate separator or
    quote. The second is the fraction that are numbers or dates.
    """
    fields = [field for row in rows[:20] for field in row[:50]]
    text_fields = [field for field in fields if not is_number_or_date(field)]
    unsplit_count = sum(any(character in field for character in _CANDIDATE_SEPARATORS + '"') for field in text_fields)
    return 1 - unsplit_count / len(fields), 1 - len(text_fields) / len(fields)
