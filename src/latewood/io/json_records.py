"""Decoding of JSON Lines files and JSON arrays into records: one dict for each row."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from latewood.core.errors import LatewoodError

_LEADING_COMMENTS_PATTERN = re.compile(rb"\A\s*(?:(?://|```)[^\r\n]*\s*)+")  # Including Markdown code fences.
_IGNORED_BYTES = b"\0\xef\xbb\xbf\xff\xfe \t"  # The NULs of UTF-16, byte order marks, spaces and tabs.


def detect_json_layout(first_bytes: bytes) -> Literal["lines", "array"] | None:
    """Return whether a file's `first_bytes` start JSON Lines or a JSON array of objects, or None if neither.

    Leading comments are skipped here, so that the decoder reports their line and the file is not misread as CSV.
    """
    uncommented = _LEADING_COMMENTS_PATTERN.sub(b"", first_bytes.translate(None, _IGNORED_BYTES))
    prefix = uncommented.translate(None, b"\r\n")
    if prefix.startswith(b'{"'):
        return "lines"
    if prefix.startswith(b"[{"):
        return "array"
    return None


def parse_json_lines(blocks: Iterator[str]) -> Iterator[list[dict[str, Any]]]:
    """Yield the records in each block of a JSON Lines file. Empty lines are skipped.

    Args:
        blocks: The file's text in blocks of complete lines.

    Raises:
        LatewoodError: If a line is not a JSON object, or the file is a single object of columns.
    """
    first_line_number = 1
    for block in blocks:
        lines = block.split("\n")[:-1]
        records = [
            _decode_json(line, line_number) for line_number, line in enumerate(lines, first_line_number) if line.strip()
        ]
        _check_objects(records)
        is_single_object = first_line_number == 1 and len(records) == 1
        if is_single_object and all(isinstance(value, dict | list) for value in records[0].values()):
            raise LatewoodError(
                "the content is one JSON object of nested values, such as columns, and not a list of rows.",
                'Write one object for each row, as to_json(orient="records") does in pandas.',
            )
        yield records
        first_line_number += len(lines)


def parse_json_array(text: str) -> list[dict[str, Any]]:
    """Return the records in the JSON array `text`, or raise `LatewoodError` if it is invalid or holds a non-object."""
    records = _decode_json(text, first_line_number=1)
    _check_objects(records)
    return records


def _decode_json(text: str, first_line_number: int) -> Any:
    """Decode `text` with the standard library, which accepts the NaN and Infinity that its encoder writes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        raise LatewoodError(
            f"line {line_number:,} is not JSON ({getattr(error, 'msg', error)}).",
            "Write one complete object on each line, with no comments, code fences or trailing commas.",
        ) from None


def _check_objects(records: list[Any]) -> None:
    if not all(isinstance(record, dict) for record in records):
        raise LatewoodError("a row is not a JSON object.", "Write one object on each line.")
