"""Logging the rows that a server predicts as JSON Lines, which `monitor` reads to detect drift."""

import os
import re
import sys
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.output_checks import check_not_connection_string
from latewood.data.read_counts import ReadCounts
from latewood.io.options import LogicalType, ReadOptions
from latewood.io.parsing.convert import format_parsed_value
from latewood.relational.row_reader import RowReader
from latewood.relational.table import RelatedTables

# The key of each line's UTC timestamp. It also identifies a file as a prediction log.
_TIMESTAMP_KEY = "latewood: received"
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*(Z|[-+]\d\d:\d\d)?)?")


def normalize_rows(reader: RowReader, rows: list[dict[str, Any]], *, is_batched: bool) -> list[dict[str, Any]]:
    """Return `rows` with JSON numbers and ISO 8601 dates, since a log mixes requests that each have their own formats.

    Args:
        reader: The model's row parser.
        rows: The rows of one request, which the model has accepted.
        is_batched: Whether the model parsed `rows` as one frame, rather than one at a time. They are parsed the same
            way here, so that the log has the values that were predicted.
    """
    logical_types = {
        name: reader.schema.formats[name].logical_type
        for name, logical_type in reader.logical_types.items()
        if logical_type != "category"
    }
    types_to_convert = {
        name: logical_type
        for name, logical_type in logical_types.items()
        if not all(_is_normalized(row[name], logical_type) for row in rows)
    }
    if not types_to_convert:
        return rows
    if is_batched:
        reader_without_joins = replace(reader, related_tables=RelatedTables())
        batches = reader_without_joins.iter_batches(rows, ReadOptions(), ReadCounts(), id_columns=())
        parsed_rows = [parsed_row for batch in batches for parsed_row in batch.parse_columns().to_dicts()]
    else:
        parsed_rows = [reader.try_parse_record(row) or row for row in rows]
    normalized_rows = []
    for row, parsed_row in zip(rows, parsed_rows, strict=True):
        converted_values = {
            name: _to_json_value(parsed_row[name], logical_type)
            for name, logical_type in types_to_convert.items()
            if not _is_normalized(row[name], logical_type)
        }
        normalized_rows.append(row | converted_values)
    return normalized_rows


def _is_normalized(value: Any, logical_type: LogicalType) -> bool:
    """Return whether the raw `value` can be logged unchanged."""
    if logical_type == "date":
        return value is None or (isinstance(value, str) and _ISO_DATE.fullmatch(value) is not None)
    # A string of digits stays a string, because it may be a code such as 007.
    return logical_type != "number" or not isinstance(value, str) or value.isdecimal()


def _to_json_value(parsed_value: Any, logical_type: LogicalType) -> Any:
    if logical_type == "date" and parsed_value is not None:
        return format_parsed_value(parsed_value, logical_type)
    return parsed_value


class PredictionLog:
    """An append-only file with one line of JSON per predicted row.

    The file is reopened for each request, so that it can be rotated. It is created readable only by its owner.

    Args:
        path: A .jsonl file that is absent, empty or already a prediction log.

    Raises:
        LatewoodError: If `path` has another suffix, contains other data or is not writable.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.suffix.casefold() != ".jsonl":
            raise LatewoodError(
                "the log is written as JSON Lines.", f"Give {format_argument('log')} a name ending in .jsonl."
            )
        check_not_connection_string(self.path)
        if self._has_other_data():
            raise LatewoodError(
                f'"{self.path}" exists and is not a prediction log, so nothing is appended to it.',
                f"Choose another {format_argument('log')}.",
            )
        try:
            self._append_bytes(b"")
        except OSError as error:
            raise LatewoodError(
                f'cannot write "{self.path}" ({error.strerror}).', f"Choose another {format_argument('log')}."
            ) from None

    def append_predictions(self, rows: list[dict[str, Any]], predictions: list[dict[str, Any]]) -> None:
        """Append each of `rows` with a timestamp and its prediction, whose keys get the prefix "latewood: ".

        A failed write prints a warning and does not raise, so that the client still receives its predictions.
        """
        timestamp = {_TIMESTAMP_KEY: datetime.now(UTC)}
        lines = [
            row | timestamp | {f"latewood: {name}": value for name, value in prediction.items() if name not in row}
            for row, prediction in zip(rows, predictions, strict=False)
        ]
        try:
            self._append_bytes(msgspec.json.Encoder().encode_lines(lines))
        except OSError as error:
            print(f'warning: {len(rows):,} rows are not in "{self.path}" ({error.strerror}).', file=sys.stderr)

    def _has_other_data(self) -> bool:
        if not (self.path.is_file() and os.access(self.path, os.R_OK)):
            return False
        with self.path.open("rb") as file:
            first_line = file.readline()
        return bool(first_line.strip()) and _TIMESTAMP_KEY.encode() not in first_line

    def _append_bytes(self, content: bytes) -> None:
        """Append `content` in one write, so that processes that share the file do not interleave their lines."""
        with open(self.path, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(content)
