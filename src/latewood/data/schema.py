"""The schema of a training table, which a model stores in order to read new data in the same way."""

from collections.abc import Sequence

import msgspec

from latewood.data.time_index import TimeSpec
from latewood.io.options import ColumnFormat
from latewood.io.read import ExpectedSchema


class Schema(msgspec.Struct, frozen=True):
    """A table's columns and how they were parsed.

    Attributes:
        formats: The logical type and parse format of each column, in the table's order.
        time_spec: The columns that give each row's time, or None if there are none.
        has_header: Whether the training file had a header.
        joined_columns: The columns that were joined from related tables, which no input file has.
        classes: The target's valid classes as normalized labels, if it has two classes or a few numeric ones.
    """

    formats: dict[str, ColumnFormat] = msgspec.field(name="spellings")
    time_spec: TimeSpec | None = msgspec.field(name="clock")
    has_header: bool = True
    joined_columns: tuple[str, ...] = msgspec.field(default=(), name="joined")
    classes: tuple[str, ...] = ()

    def drop_joined_columns(self) -> "Schema":
        """Return a copy without the columns that were joined from related tables."""
        formats = {name: self.formats[name] for name in self._list_source_columns()}
        return msgspec.structs.replace(self, formats=formats, joined_columns=())

    def to_expected_schema(self, target: str, columns: Sequence[str] | None = None) -> ExpectedSchema:
        """Return what the reader needs to parse new data like the training table.

        Args:
            target: The target's name. A file with no header may have that column or lack it.
            columns: The only columns to parse. By default, all.
        """
        source_names = self._list_source_columns()
        input_names = [name for name in source_names if name != target]
        parsed_names = source_names if columns is None else columns
        return ExpectedSchema(
            formats={name: self.formats[name] for name in parsed_names},
            headerless_column_names=() if self.has_header else (source_names, input_names),
            uses_only_expected=columns is not None,
        )

    def _list_source_columns(self) -> list[str]:
        return [name for name in self.formats if name not in self.joined_columns]
