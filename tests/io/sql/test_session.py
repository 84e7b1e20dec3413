"""Tests that each dialect's session converts its SQL types to the expected Python values.

The `database` fixture runs a test on SQLite, DuckDB, PostgreSQL and MySQL, as a file path or a local server's URL.
`run_sql` bypasses latewood, whereas `read_frame` reads through it.
"""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

from tests.database_servers import run_sql
from tests.io.sql.helpers import get_dialect, read_frame

UUID_TEXT = str(UUID(int=5))
# Each case is a SQL type, a literal of that type, and the value that reading it must give.
COMMON_CASES = [
    ("smallint", "-3", -3),
    ("bigint", "9007199254740993", 9007199254740993),
    ("double precision", "0.1", 0.1),
    ("boolean", "true", True),
    ("varchar(9)", "'007'", "007"),
    ("text", "null", None),
]
DECIMAL_AND_DATE_CASES = [
    ("decimal(21,2)", "1234567890123456789.25", Decimal("1234567890123456789.25")),
    ("date", "'2024-02-29'", date(2024, 2, 29)),
]
POSTGRESQL_AND_DUCKDB_CASES = [
    ("time", "'09:30:00'", "09:30:00"),
    ("timestamp", "'2024-01-01 10:00:00.5'", datetime(2024, 1, 1, 10, 0, 0, 500_000)),
    ("timestamptz", "'2024-01-01 10:00+02'", datetime(2024, 1, 1, 8, tzinfo=UTC)),
    ("timestamp", "'infinity'", None),
    ("timestamptz", "'-infinity'", None),
    ("date", "'infinity'", None),
    ("interval", "'36 hours'", timedelta(hours=36)),
    ("uuid", f"'{UUID_TEXT}'", UUID_TEXT),
    ("bytea", "'ab'", b"ab"),
    ("real", "'NaN'", None),
]
CASES_BY_DIALECT = {
    "sqlite": [("blob", "x'ff'", b"\xff"), ("datetime", "'2024-01-01 10:00'", "2024-01-01 10:00")],
    "duckdb": [
        *DECIMAL_AND_DATE_CASES,
        *POSTGRESQL_AND_DUCKDB_CASES,
        ("ubigint", str(2**64 - 1), 2**64 - 1),
        ("enum('a', 'b')", "'b'", "b"),
        ("int[]", "[1, 2]", "[1, 2]"),
        ("timestamp_s", "'2024-01-01 10:00:01'", datetime(2024, 1, 1, 10, 0, 1)),
    ],
    "postgresql": [
        *DECIMAL_AND_DATE_CASES,
        *POSTGRESQL_AND_DUCKDB_CASES,
        ("time", "'24:00'", "24:00:00"),
        ("numeric", "'NaN'", None),
        ("bit(1)", "B'1'", "1"),
        ("inet", "'127.0.0.1'", "127.0.0.1"),
        ("int[]", "'{1,2}'", "[1, 2]"),
        ("jsonb", "'[1]'", "[1]"),
    ],
    "mysql": [
        *DECIMAL_AND_DATE_CASES,
        ("bigint unsigned", str(2**64 - 1), 2**64 - 1),
        ("bit(1)", "1", 1),
        ("bit(12)", "258", 258),
        ("time", "'-100:30:00'", -timedelta(hours=100.5)),
        ("year", "2024", 2024),
        ("datetime(3)", "'2024-01-01 10:00:00.5'", datetime(2024, 1, 1, 10, 0, 0, 500_000)),
        ("date", "'0000-00-00'", None),
        ("enum('a', 'b')", "'b'", "b"),
        ("set('a', 'b')", "'a,b'", "a,b"),
        ("json", "'[1]'", "[1]"),
        ("varbinary(2)", "x'ff'", b"\xff"),
    ],
}


def test_read_converts_sql_types(database):
    dialect = get_dialect(database)
    sql_types, literals, expected = zip(*COMMON_CASES, *CASES_BY_DIALECT[dialect], strict=True)
    definitions = ", ".join(f"c{index} {sql_type}" for index, sql_type in enumerate(sql_types))
    setup = ["set sql_mode = ''"] if dialect == "mysql" else []  # Allows the date 0000-00-00.
    run_sql(database, *setup, f"create table mixed ({definitions})", f"insert into mixed values ({','.join(literals)})")
    assert read_frame(database, table="mixed").row(0) == expected
    assert read_frame(database, query="select * from mixed where 1 = 0").shape == (0, len(expected))
