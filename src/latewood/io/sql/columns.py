"""The SQL type, value encoding and column name under which each dialect stores a Polars column without loss."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from hashlib import sha256
from typing import NamedTuple

import polars as pl

from latewood.io.dataframe import normalize_dtype

POSTGRESQL_MAX_IDENTIFIER_BYTES = 63
_MYSQL_MAX_IDENTIFIER_LENGTH = 64  # Characters.
_MYSQL_MAX_SCALE = 30  # Digits after the point in a DECIMAL.
_MYSQL_MAX_TIME = timedelta(hours=838, minutes=59, seconds=59)
_NAME_HASH_LENGTH = 8  # Hexadecimal digits.

_DIALECTS = ("sqlite", "duckdb", "postgresql", "mysql")
# For each generic type, its SQL type in each of `_DIALECTS`, or None if that dialect must store it as text.
# PostgreSQL's are written as its `format_type` function returns them, to be compared with an existing table's.
_SQL_TYPES: dict[str, tuple[str | None, ...]] = {
    "text": ("TEXT", "VARCHAR", "text", "LONGTEXT"),
    "binary": ("BLOB", "BLOB", "bytea", "LONGBLOB"),
    "boolean": ("BOOLEAN", "BOOLEAN", "boolean", "BOOLEAN"),
    "float": ("DOUBLE", "DOUBLE", "double precision", "DOUBLE"),
    "int64": ("BIGINT", "BIGINT", "bigint", "BIGINT"),
    "uint64": (None, "UBIGINT", "numeric(20,0)", "BIGINT UNSIGNED"),
    "int128": (None, "HUGEINT", "numeric(39,0)", "DECIMAL(39,0)"),
    "uint128": (None, "UHUGEINT", "numeric(39,0)", "DECIMAL(39,0)"),
    "decimal": (None, "DECIMAL({},{})", "numeric({},{})", "DECIMAL({},{})"),
    "date": ("DATE", "DATE", "date", "DATE"),
    "time": ("TIME", "TIME", "time without time zone", "TIME(6)"),
    "timestamp": ("DATETIME", "TIMESTAMP", "timestamp without time zone", "DATETIME(6)"),
    "timestamp_ns": (None, "TIMESTAMP_NS", None, None),
    "timestamptz": (None, "TIMESTAMPTZ", "timestamp with time zone", None),
    "interval": (None, "INTERVAL", "interval", "TIME(6)"),
}
_GENERIC_TYPE_BY_DTYPE = {
    pl.String: "text",
    pl.Binary: "binary",
    pl.Boolean: "boolean",
    pl.Date: "date",
    pl.Time: "time",
    pl.UInt64: "uint64",
    pl.Int128: "int128",
    pl.UInt128: "uint128",
    pl.Duration: "interval",
}
_NATIVELY_BOUND_TYPES = ("binary", "boolean", "float", "int64")


class EncodedColumn(NamedTuple):
    """A column that is ready to be written.

    Attributes:
        sql_type: Its type in a CREATE TABLE statement.
        values: The values to bind as parameters.
    """

    sql_type: str
    values: pl.Series


def encode_sql_column(column: pl.Series, dialect: str) -> EncodedColumn:
    """Return the SQL type of `column` in `dialect`, and the values to pass to the driver.

    Decimals, large integers and times are bound as text that the database parses, since drivers round them.
    """
    if not (column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype == pl.Binary):
        column = normalize_dtype(column)
    dtype = column.dtype
    if dialect == "sqlite" and (dtype.is_integer() or (isinstance(dtype, pl.Decimal) and not dtype.scale)):
        column = normalize_dtype(column)  # SQLite's only integer type is int64.
    generic_type = "text" if dialect == "mysql" and _exceeds_mysql_range(column) else _get_generic_type(column)
    dialect_index = _DIALECTS.index(dialect)
    sql_type = _SQL_TYPES[generic_type][dialect_index]
    if sql_type is None or generic_type == "text":
        return EncodedColumn(str(_SQL_TYPES["text"][dialect_index]), _format_values(column))
    if isinstance(dtype, pl.Decimal):
        sql_type = sql_type.format(dtype.precision, dtype.scale)
    if generic_type in _NATIVELY_BOUND_TYPES or (generic_type == "interval" and dialect == "mysql"):
        return EncodedColumn(sql_type, column)
    if generic_type == "interval":  # DuckDB does not parse ISO 8601 durations.
        return EncodedColumn(sql_type, column.dt.total_microseconds().cast(pl.String) + " microseconds")
    return EncodedColumn(sql_type, _format_values(column))


def _get_generic_type(column: pl.Series) -> str:
    """Return the key of `_SQL_TYPES` for `column`."""
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime) and not dtype.time_zone:
        return "timestamp_ns" if _has_nanoseconds(column) else "timestamp"
    if _has_nanoseconds(column):
        return "text"
    if isinstance(dtype, pl.Datetime):
        return "timestamptz"
    if isinstance(dtype, pl.Decimal):
        return "decimal"
    return _GENERIC_TYPE_BY_DTYPE.get(dtype.base_type(), "int64" if dtype.is_integer() else "float")


def _exceeds_mysql_range(column: pl.Series) -> bool:
    if column.dtype == pl.Duration:
        return bool((column.abs() > _MYSQL_MAX_TIME).any())
    return isinstance(column.dtype, pl.Decimal) and column.dtype.scale > _MYSQL_MAX_SCALE


def _has_nanoseconds(column: pl.Series) -> bool:
    """Return whether `column` has a temporal value that microseconds cannot represent."""
    is_in_nanoseconds = column.dtype == pl.Time or getattr(column.dtype, "time_unit", None) == "ns"
    return is_in_nanoseconds and bool((column.to_physical() % 1000 != 0).any())


def _format_values(column: pl.Series) -> pl.Series:
    """Format `column` as strings without loss of precision."""
    dtype = column.dtype
    if isinstance(dtype, pl.Datetime):
        fraction_format = "%.9f" if _has_nanoseconds(column) else "%.6f"
        offset_format = "%:z" if dtype.time_zone else ""
        return column.dt.to_string(f"%Y-%m-%d %H:%M:%S{fraction_format}{offset_format}")
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    return column.dt.to_string("iso") if dtype == pl.Duration else column.cast(pl.String)


def truncate_utf8(text: str, byte_count: int) -> str:
    """Return the longest prefix of `text` whose UTF-8 encoding fits in `byte_count` bytes."""
    return text.encode()[:byte_count].decode(errors="ignore")


def sanitize_column_names(names: Sequence[str], dialect: str) -> list[str]:
    """Return `names` as distinct identifiers of `dialect`. Those that would collide end in a hash of the full name."""
    identifiers = [_to_identifier(name, dialect) for name in names]
    is_case_sensitive = dialect == "postgresql"
    comparison_keys = identifiers if is_case_sensitive else [identifier.lower() for identifier in identifiers]
    key_counts = Counter(comparison_keys)
    return [
        identifier if key_counts[key] == 1 else _to_hashed_identifier(name, dialect)
        for name, identifier, key in zip(names, identifiers, comparison_keys, strict=True)
    ]


def _to_hashed_identifier(name: str, dialect: str) -> str:
    suffix = f"_{sha256(name.encode()).hexdigest()[:_NAME_HASH_LENGTH]}"
    return _to_identifier(name, dialect, suffix_length=len(suffix)) + suffix


def _to_identifier(name: str, dialect: str, suffix_length: int = 0) -> str:
    """Fit `name` to the identifier rules of `dialect`, reserving `suffix_length` characters."""
    if dialect == "postgresql":
        return truncate_utf8(name, POSTGRESQL_MAX_IDENTIFIER_BYTES - suffix_length)
    if dialect == "mysql":  # Its identifiers allow no supplementary characters and no trailing space.
        return re.sub("[\U00010000-\U0010ffff]", "_", name)[: _MYSQL_MAX_IDENTIFIER_LENGTH - suffix_length].rstrip()
    return name
