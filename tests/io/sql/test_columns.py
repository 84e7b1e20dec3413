"""Tests that column types, values and names survive being written to each dialect.

The `database` fixture runs a test on SQLite, DuckDB, PostgreSQL and MySQL, as a file path or a local server's URL.
"""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from latewood.io.parsing.durations import parse_duration_seconds
from latewood.io.sql.tables import write_database
from tests.io.sql.helpers import read_frame


def parse_timedelta(text):
    return timedelta(seconds=parse_duration_seconds(text))


@pytest.mark.parametrize("database", ["duckdb", "postgresql"], indirect=True)
def test_temporal_decimal_and_boolean_types_round_trip(database):
    frame = pl.DataFrame(
        {"at": [datetime(2020, 1, 1, 9, tzinfo=UTC)], "on": [date(2020, 1, 2)], "due": [Decimal("1.10")], "ok": [True]}
    )
    write_database([frame], database, "typed")
    schema = "main" if database.endswith("duckdb") else "public"
    assert read_frame(database, table=f"{schema}.typed").rows() == frame.rows()


def test_extreme_values_round_trip_without_loss(database):
    # Both are 01:30 in New York, where daylight saving time ended between them.
    instants = [datetime(2024, 11, 3, hour, 30, tzinfo=UTC) for hour in (5, 6)]
    # For each column, its values and the parser of the text form that a database without the type stores.
    columns = {
        "int8": (pl.Series([-128, 127], dtype=pl.Int8), int),
        "int64": (pl.Series([-(2**63), 2**63 - 1]), int),
        "uint32": (pl.Series([0, 2**32 - 1], dtype=pl.UInt32), int),
        "uint64": (pl.Series([1, 2**64 - 1], dtype=pl.UInt64), int),
        "int128": (pl.Series([1, -(2**100) - 1], dtype=pl.Int128), int),
        "integer_decimal": (pl.Series([Decimal(1234567890123456788), Decimal(1234567890123456789)]), Decimal),
        "decimal": (pl.Series([Decimal("12345678901234567890.000000001"), Decimal("-0.1")]), Decimal),
        "float": (pl.Series([0.1 + 0.2, 1e300]), float),
        "text": (pl.Series(["007", "Жé😀" * 10_000]), str),
        "category": (pl.Series(["a", "b"], dtype=pl.Categorical), str),
        "binary": (pl.Series([b"\xff\x00", b"a'\\"]), bytes),
        "boolean": (pl.Series([True, False]), bool),
        "date": (pl.Series([date(1500, 1, 1), date(2500, 1, 1)]), date.fromisoformat),
        "time": (pl.Series([time(0, 0, 1), time(23, 59, 59, 250)]), time.fromisoformat),
        "naive": (
            pl.Series([datetime(2024, 1, 1, 12, 0, 0, microsecond) for microsecond in (1, 400_000)]),
            datetime.fromisoformat,
        ),
        "aware": (pl.Series(instants).dt.convert_time_zone("America/New_York"), datetime.fromisoformat),
        "short_duration": (pl.Series([timedelta(hours=100), timedelta(hours=-30, microseconds=5)]), parse_timedelta),
        "long_duration": (pl.Series([timedelta(days=400), timedelta(seconds=-1.5)]), parse_timedelta),
    }
    frame = pl.DataFrame({name: values for name, (values, _) in columns.items()})
    nanoseconds = pl.Series([1, 2, None]).cast(pl.Datetime("ns"))
    null_row = frame.clear(1)
    write_database([pl.concat([frame, null_row]).with_columns(ns=nanoseconds)], database, "ids")
    stored = read_frame(database, table="ids")
    for name, (values, parse) in columns.items():
        actual = [parse(value) if isinstance(value, str) else value for value in stored[name]]
        if name == "time" and "mysql" in database:  # Its one TIME type is read as a duration.
            actual = [None if value is None else (datetime.min + value).time() for value in actual]
        if name == "aware":  # In Python, a time in a repeated hour never equals one in another zone.
            actual = [None if value is None else value.astimezone(UTC) for value in actual]
        assert actual == [*(instants if name == "aware" else values), None], name
    assert stored["ns"].cast(pl.String).to_list() == nanoseconds.cast(pl.String).to_list()


def test_colliding_column_names_are_made_distinct(database):
    # Longer than an identifier of PostgreSQL or MySQL, so truncation makes the first two names equal.
    prefix = "probability Не удовлетворён качеством обслуживания и сроками доставки "
    names = [f"{prefix}онлайн", f"{prefix}в офисе", "class a", "class A", "ok 😀", "id"]
    messages = []
    write_database([pl.DataFrame([range(6)], names, orient="row")], database, "names", report_message=messages.append)
    stored = read_frame(database, table="names")
    assert stored.rows() == [(0, 1, 2, 3, 4, 5)]
    renamed = [(old, new) for old, new in zip(names, stored.columns, strict=True) if old != new]
    assert all(f'"{old}" is stored as "{new}"' in text for (old, new), text in zip(renamed, messages, strict=True))
    assert stored.columns[-1] == "id"
