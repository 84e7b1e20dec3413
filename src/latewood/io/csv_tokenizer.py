"""The tokenizer for delimited text: it decides which separators, line feeds and quotes are syntax and not content.

A quote opens a quoted field only as the field's first character after any spaces, so `10"` is literal text and
`, "Bern, CH"` is one field. Records are rewritten without quotes, with NUL between fields and a carriage return after
each record. NULs in the input are dropped and its line ends are all line feeds, so neither character occurs in a field
and the output can be split without regard to quoting.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

FIELD_DELIMITER = "\0"
RECORD_TERMINATOR = "\r"
UNLIMITED_FIELD_COUNT = 2**62

_NUL, _CARRIAGE_RETURN, _LINE_FEED, _TAB, _SPACE, _QUOTE = b'\0\r\n\t "'
_JIT_THRESHOLD_BYTES = 2**17  # Text up to this size is tokenized by the interpreter, to avoid loading Numba.
# Status codes of `_unquote_records`. A positive status is the field count of a record with too many fields.
_STATUS_OK = 0
_STATUS_UNMATCHED_QUOTE = -1


@dataclass(frozen=True)
class TokenizedRecords:
    """The records that precede the end of the text, an unclosed quote or a malformed record.

    Attributes:
        unquoted_bytes: The records in UTF-8, split by `FIELD_DELIMITER` and `RECORD_TERMINATOR`.
        line_count: Number of input lines that those records occupy.
        remaining_bytes: The input that follows them.
        overflow_field_count: The field count of the first remaining record if it has too many fields, and else 0.
        has_unmatched_quote: Whether a quote in that record is only matched on a later line, in the middle of a field.
    """

    unquoted_bytes: memoryview
    line_count: int
    remaining_bytes: bytes
    overflow_field_count: int
    has_unmatched_quote: bool

    def to_rows(self) -> list[list[str]]:
        """Return each record as a list of fields."""
        records = str(self.unquoted_bytes, "utf-8").split(RECORD_TERMINATOR)[:-1]
        return [record.split(FIELD_DELIMITER) for record in records]


def tokenize_records(text: bytes, separator: str, max_field_count: int = UNLIMITED_FIELD_COUNT) -> TokenizedRecords:
    """Resolve the quoting of `text`, up to the first incomplete or malformed record.

    Args:
        text: UTF-8 lines, each of which ends in a line feed.
        separator: The ASCII character between fields.
        max_field_count: A record is malformed if a field beyond this count holds anything but spaces and tabs.
    """
    output = bytearray(len(text))  # Unquoting never lengthens the text.
    unquote = _compile_tokenizer() if len(text) > _JIT_THRESHOLD_BYTES else _unquote_records
    read_count, written_count, line_count, status = unquote(text, ord(separator), max_field_count, output)
    return TokenizedRecords(
        unquoted_bytes=memoryview(output)[:written_count],
        line_count=line_count,
        remaining_bytes=text[read_count:],
        overflow_field_count=max(status, 0),
        has_unmatched_quote=status == _STATUS_UNMATCHED_QUOTE,
    )


@cache
def _compile_tokenizer() -> Callable[..., Any]:
    from latewood.core.jit import jit_kernel  # Imported here so that reading a small file does not load Numba.

    kernel: Callable[..., Any] = jit_kernel(_unquote_records)
    return kernel


def _unquote_records(text: bytes, separator: int, max_field_count: int, output: bytearray) -> tuple[int, int, int, int]:
    """Write the unquoted records of `text` to `output`. This runs both interpreted and as a Numba kernel.

    `text` must end in a line feed, which is the sentinel that stops the inner loops.

    Returns:
        The numbers of bytes read, bytes written and lines up to the end of the last valid record, and a status code.
    """
    read_offset = 0
    write_offset = 0
    line_count = 0
    field_count = 0
    has_overflow = False
    checkpoint = (0, 0, 0)  # The first three results, as of the last valid record.
    while read_offset < len(text):
        content_offset = read_offset
        while text[content_offset] == _SPACE:
            content_offset += 1
        if text[content_offset] == _QUOTE or separator == _SPACE:
            read_offset = content_offset
        field_start = write_offset

        # Copy the quoted part of the field, in which a doubled quote stands for one quote.
        if text[read_offset] == _QUOTE:
            opening_line = line_count
            read_offset += 1
            while text[read_offset] != _QUOTE or text[read_offset + 1] == _QUOTE:
                byte = text[read_offset]
                read_offset += 2 if byte == _QUOTE else 1
                if read_offset == len(text):
                    return (*checkpoint, _STATUS_OK)  # The field may continue in the next block.
                line_count += byte == _LINE_FEED
                output[write_offset] = byte
                write_offset += byte != _NUL
            read_offset += 1
            next_byte = text[read_offset]
            if line_count > opening_line and next_byte != separator and next_byte != _LINE_FEED and next_byte != _SPACE:
                return (*checkpoint, _STATUS_UNMATCHED_QUOTE)

        # Copy the unquoted part, up to the end of the field.
        byte = text[read_offset]
        while byte != separator and byte != _LINE_FEED:
            output[write_offset] = byte
            write_offset += byte != _NUL
            read_offset += 1
            byte = text[read_offset]
        field_count += 1
        if field_count > max_field_count:
            for index in range(field_start, write_offset):
                has_overflow |= output[index] != _SPACE and output[index] != _TAB
        output[write_offset] = _NUL if byte == separator else _CARRIAGE_RETURN
        write_offset += 1
        read_offset += 1

        if byte == _LINE_FEED:
            if has_overflow:
                return (*checkpoint, field_count)
            line_count += 1
            field_count = 0
            checkpoint = (read_offset, write_offset, line_count)
    return (*checkpoint, _STATUS_OK)
