"""Tests of the behavior that is specific to MySQL and MariaDB.

The `mysql` fixture is the URL of a local test server, for the user "ann" and the database "shop". `run_sql` bypasses
latewood, whereas `read_frame` and `read_rows` read through it. A write fills a staging table, which then replaces the
output table.
"""

from datetime import timedelta

import polars as pl
import pytest

import latewood as lw
from latewood.io.sql.tables import write_database
from tests.database_servers import PASSWORD, run_sql
from tests.io.sql.helpers import add_url_parameter, list_staging_tables, make_sales, read_frame, read_rows


def test_read_ignores_global_settings_but_not_init_command(mysql):
    query = "SELECT hour(from_unixtime(3600)) AS hours UNION ALL SELECT 99"
    run_sql(mysql, "SET GLOBAL time_zone = '+09:00', GLOBAL sql_select_limit = 1")
    try:
        assert read_rows(mysql, query) == [(1,), (99,)]
        assert read_rows(add_url_parameter(mysql, "init_command=SET time_zone='%2B09:00'"), query) == [(10,), (99,)]
    finally:
        run_sql(mysql, "SET GLOBAL time_zone = DEFAULT, GLOBAL sql_select_limit = DEFAULT")


def test_float_column_keeps_all_digits(mysql):
    """The server sends six digits of a FLOAT, so the query is rewritten, which must keep its rows and order."""
    run_sql(mysql, "CREATE TABLE floats (id INT, amount FLOAT)")
    run_sql(mysql, "INSERT INTO floats VALUES (1, 1234567), (2, 0.1), (3, NULL), (4, 47.37689), (5, 123456792)")
    expected = [(1, 1234567), (2, 0.1), (3, None), (4, 47.37689), (5, 123456792)]
    assert read_rows(mysql, "SELECT * FROM floats") == expected
    assert read_rows(mysql, "SELECT id, amount AS id FROM floats ORDER BY 1 DESC") == expected[::-1]
    query = "WITH f AS (SELECT * FROM floats) SELECT * FROM f ORDER BY id DESC LIMIT 2"
    assert read_rows(mysql, query) == expected[:2:-1]
    query = "SELECT * FROM floats WHERE id < 3 UNION ALL SELECT * FROM floats WHERE id > 2 ORDER BY id DESC"
    assert read_rows(mysql, query) == expected[::-1]
    assert read_rows(mysql, "SELECT * FROM floats WHERE id > 9") == []


def test_float_column_does_not_affect_other_columns(mysql):
    columns = "flag BIT(9), size ENUM('S'), at TIMESTAMP(3), span TIME, born YEAR, price DECIMAL(9,2), name TEXT, "
    columns += "id BIGINT UNSIGNED, day DATE, code BINARY(2), padded INT(3) ZEROFILL, ratio DOUBLE"
    run_sql(mysql, f"CREATE TABLE with_float ({columns}, amount FLOAT)")
    values = f"300, 'S', '2020-01-02 03:04:05.678', '30:00:00', 1999, 1.5, 'é', {2**64 - 1}, '2020-01-02', 'ab', 7, 0.3"
    run_sql(mysql, f"INSERT INTO with_float VALUES ({values}, 2)")
    [expected] = read_rows(
        mysql, "SELECT flag, size, at, span, born, price, name, id, day, code, padded, ratio FROM with_float"
    )
    assert read_rows(mysql, "SELECT * FROM with_float") == [(*expected, 2)]


def test_replacement_keeps_grants_and_leaves_no_staging_table(mysql):
    run_sql(
        mysql,
        "create table granted (a int)",
        f"create user reader identified by '{PASSWORD}'",
        "grant select on granted to reader",
        "create user cyrillic identified by 'пароль'",
        "grant select on granted to cyrillic",
        f"create user writer identified by '{PASSWORD}'",
        "grant select, create, insert on shop.* to writer",
    )
    write_database([pl.DataFrame({"b": [2]})], mysql, "granted", replace=True)
    with pytest.raises(lw.LatewoodError, match="DROP"):
        write_database([pl.DataFrame({"b": [3]})], mysql.replace("ann:", "writer:"), "granted", replace=True)
    assert read_frame(mysql.replace(f"ann:{PASSWORD}", "cyrillic:пароль"), table="granted").height == 1
    assert read_frame(mysql.replace("ann:", "reader:"), table="granted").rows() == [(2,)]
    assert not list_staging_tables(mysql)


def test_time_column_is_combined_with_date_as_time_of_day(mysql):
    # 200 daily sales, with the date "sold" and the target "total".
    frame = make_sales().with_columns(time_of_day=pl.time(pl.int_range(200) % 24, 30))
    write_database([frame], mysql, "timed_sales")
    plan = lw.Plan("total", time=("sold", "time_of_day"), trees=5)
    expected = lw.fit(frame, plan).predict(frame)
    model = lw.fit(mysql, plan, table="timed_sales")
    assert model.predict(mysql, table="timed_sales").equals(expected)
    assert model.predict(frame).equals(expected)
    # The driver returns a TIME as a timedelta. Row 1 has the time 01:30.
    record = frame.row(1, named=True) | {"time_of_day": timedelta(hours=1.5)}
    assert model.predict(record)["prediction"] == pytest.approx(expected["prediction"][1])


def test_url_database_is_optional_and_parameters_are_validated(mysql):
    server_url = mysql.removesuffix("/shop")
    write_database([pl.DataFrame({"a": [1]})], server_url, "shop.qualified")
    assert read_frame(server_url, table="shop.qualified").rows() == [(1,)]
    with pytest.raises(lw.LatewoodError, match=r"SCHEMA\.NAME"):
        read_frame(server_url, table="qualified")
    for parameters in ("ssl-mode=PREFERRED", "sslMode=disabled&connect-timeout=5", "charset=utf8mb4"):
        assert read_frame(f"{mysql}?{parameters}", table="qualified").rows() == [(1,)]
    for parameters in ("ssl-mode=VERIFY_CA", "ssl-mode=often", "pool=1", "connect_timeout=x", "ssl-ca=/no/file"):
        with pytest.raises(lw.LatewoodError):
            read_frame(f"{mysql}?{parameters}", table="qualified")
