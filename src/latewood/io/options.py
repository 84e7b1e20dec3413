"""The user's reading options, the stored format of a column, and the size limits of the readers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.io.parsing.dates import DATE_ORDERS, DEFAULT_MAX_TWO_DIGIT_YEAR, NAMED_MONTH_ORDERS
from latewood.io.parsing.timezones import UTC_ZONE, TimeZone

# These limits turn a malformed file or a decompression bomb into an error before it exhausts memory.
MAX_COLUMN_COUNT = 10_000
MAX_VALUE_LENGTH = 100_000  # Characters.
MAX_LINE_LENGTH = 16 * 2**20  # Characters.
MAX_DECOMPRESSED_BYTES = 8 * 2**30  # For a table that is read into memory at once.
MAX_COMPRESSION_RATIO = 500  # Decompressed size over compressed size.
RATIO_CHECK_MIN_BYTES = 256 * 2**20  # Up to this decompressed size, any ratio is accepted.

LogicalType = Literal["number", "date", "text", "boolean"]
DURATION_NOTATION = "duration"

# The version of the parsing rules, which each column stores so that a saved model keeps parsing as it did in training.
# In version 1, a single value could decide a column's notation, a value in another notation or an accounting zero was
# unparseable, and the week directive of a date format was ignored.
# Readers compare a format's version with this to detect version 1, so a version 3 needs a constant of its own.
PARSER_VERSION = 2


class ColumnFormat(msgspec.Struct, frozen=True):
    """How the values of a column are written. The defaults are those of a model that was saved in format 1.

    Attributes:
        logical_type: The type that the values are parsed into.
        notation: For numbers, the decimal mark or `DURATION_NOTATION`. For dates, a field order such as "dmy", a
            strftime format, or a numeric notation such as "yyyymmdd". None if the values need none.
        parser_version: The version of the parsing rules to apply.
        time_zone: The zone to whose local time the column is converted. With None, each time stays as written.
        max_two_digit_year: The latest year that a two-digit year can denote.
        max_years_ahead: The same limit in years after the row's time, for rows that have one. If it is None,
            `max_two_digit_year` applies to all rows.
        na_class_labels: Strings such as "NA" that are class labels of this target column and not missing values.
    """

    logical_type: LogicalType = msgspec.field(name="kind")
    notation: str | None = msgspec.field(default=None, name="form")
    parser_version: int = msgspec.field(default=1, name="edition")
    time_zone: TimeZone | None = msgspec.field(default=UTC_ZONE, name="zone")
    max_two_digit_year: int = msgspec.field(default=DEFAULT_MAX_TWO_DIGIT_YEAR, name="last_year")
    max_years_ahead: int | None = msgspec.field(default=None, name="years_ahead")
    na_class_labels: tuple[str, ...] = msgspec.field(default=(), name="classes")

    def describe_notation(self) -> str:
        """Return a suffix for the type's name, such as ", decimal comma". It is empty for the default notation."""
        if self.notation is None or self.notation == ".":
            return ""
        if self.notation == ",":
            return ", decimal comma"
        description = (DATE_ORDERS | NAMED_MONTH_ORDERS).get(self.notation, self.notation)
        return f", {description}"


@dataclass(frozen=True)
class ReadOptions:
    """The user's overrides for what the readers otherwise detect. They are validated on construction.

    An option that is None is not set.

    Attributes:
        encoding: The character encoding of a text file.
        separator: The ASCII character between the fields of a delimited file.
        header: One-based line number of the header, or 0 if there is none.
        sheet: The name of the sheet to read from a workbook.
        decimal: The decimal mark, "." or ",".
        date_format: A strftime format for dates.
        kinds: Logical types by column name.
        table: The name of the table to read from a database.
        query: An SQL query to run in place of reading `table`.
        inherited_formats: The column formats of an earlier run whose configuration is being fitted again. They guide
            parsing as a fitted model's do, and the other options override them.
    """

    encoding: str | None = None
    separator: str | None = None
    header: int | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    kinds: Mapping[str, LogicalType] = field(default_factory=dict)
    table: str | None = None
    query: str | None = None
    inherited_formats: Mapping[str, ColumnFormat] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.table and self.query:
            raise LatewoodError(
                f"{format_argument('table')} and {format_argument('query')} exclude each other.", "Pass one of them."
            )
        if self.decimal not in (None, ".", ","):
            raise LatewoodError(
                f'{format_argument("decimal")} must be a point or a comma, got "{self.decimal}".',
                f"Pass {format_argument('decimal', '.')} or {format_argument('decimal', ',')}",
            )
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise LatewoodError(
                f'"{self.separator}" is not valid for {format_argument("separator")}.',
                "Give one ASCII character other than a quote or a line break, or the word tab.",
            )
        if self.date_format is not None and "%" not in self.date_format:
            raise LatewoodError(
                f'{format_argument("date_format")} must be a strftime format, got "{self.date_format}".',
                "Write it like '%d/%m/%Y'.",
            )
        if self.header is not None and self.header < 0:
            raise LatewoodError(
                f"{format_argument('header')} must be at least 0, got {self.header}.",
                "Give the header's line number, counting from 1, or 0 if there is no header.",
            )
        for column_name, logical_type in self.kinds.items():
            if logical_type not in ("number", "date", "text"):
                raise LatewoodError(
                    f'"{logical_type}" is not a column type.', f"Use {column_name}=number, date or text."
                )


def build_size_limit_error(subject: str) -> LatewoodError:
    """Build the error for data beyond the decompression limits. `subject` starts the message: "the workbook"."""
    return LatewoodError(
        f"{subject} decompresses to more than latewood reads ({MAX_DECOMPRESSED_BYTES >> 30} GB, or "
        f"{MAX_COMPRESSION_RATIO} times its compressed size).",
        "Decompress it and keep the rows and columns that you need, or save it as Parquet.",
    )


def check_column_count(column_count: int) -> None:
    """Raise `LatewoodError` if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise LatewoodError(
            f"the table has {column_count:,} columns, and latewood reads at most {MAX_COLUMN_COUNT:,}.",
            f"Keep the columns that matter, or check the separator with {format_argument('separator')}.",
        )
