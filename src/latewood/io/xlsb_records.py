"""Iteration over the binary records (BIFF12) of a sheet in an xlsb workbook.

A sheet is a sequence of records. Each has a type and a body size, both variable-length integers, followed by the body.
"""

import re
from collections.abc import Iterator


def is_binary_sheet(name: str) -> bool:
    """Return whether the archive member called `name` is a sheet of an xlsb workbook."""
    return re.fullmatch(r"xl/worksheets/[^/]+\.bin", name) is not None


def iterate_records(sheet: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Yield `(record_type, start_offset, body_offset, end_offset)` for each record of `sheet`.

    Offsets are in bytes, and `end_offset` is exclusive. The tuples are unnamed for speed: there is one for every cell.
    """
    start_offset = 0
    while start_offset < len(sheet):
        record_type, size_offset = _read_varint(sheet, start_offset)
        body_size, body_offset = _read_varint(sheet, size_offset)
        end_offset = body_offset + body_size
        yield record_type, start_offset, body_offset, end_offset
        start_offset = end_offset


def _read_varint(content: bytes, offset: int) -> tuple[int, int]:
    """Decode an unsigned LEB128 integer of up to four bytes, and return it with the offset that follows it."""
    value = 0
    byte_count = 0
    for byte in content[offset : offset + 4]:
        value |= (byte & 0x7F) << (7 * byte_count)
        byte_count += 1
        if byte < 0x80:
            break
    return value, offset + byte_count
