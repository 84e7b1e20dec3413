"""Tests of the behavior that is specific to PostgreSQL.

The `postgresql` fixture is the URL of a local test server. `run_sql` bypasses latewood, whereas `read_frame` and
`read_rows` read through it.

`check_output_table(database, table_name, replace, sources)` raises if any of `sources` reads the output table.
"""

import polars as pl
import pytest

import latewood as lw
from latewood.io.options import ReadOptions
from latewood.io.sql.tables import check_output_table, write_database
from tests.database_servers import run_sql
from tests.io.sql.helpers import add_url_parameter, read_frame, read_rows


def test_read_ignores_role_settings_but_not_url_options(postgresql):
    query = "SELECT extract(hour FROM to_timestamp(0))::int AS hours, 1.23456789::float8 AS amount"
    run_sql(postgresql, "ALTER ROLE CURRENT_USER SET timezone = 'Asia/Tokyo'")
    run_sql(postgresql, "ALTER ROLE CURRENT_USER SET extra_float_digits = -10")
    try:
        assert read_rows(postgresql, query) == [(0, 1.23456789)]
        assert read_rows(add_url_parameter(postgresql, "options=-c%20timezone%3DAsia/Tokyo"), query) == [
            (9, 1.23456789)
        ]
    finally:
        run_sql(postgresql, "ALTER ROLE CURRENT_USER RESET ALL")


def test_replacement_keeps_grants_and_views(postgresql):
    run_sql(
        postgresql,
        "create role reader",
        "create role analyst",
        "create table granted (prediction double precision)",
        "grant select on granted to reader",
        "grant select (prediction) on granted to analyst",
    )
    write_database([pl.DataFrame({"id": [1], "prediction": [0.5]})], postgresql, "granted", replace=True)
    run_sql(postgresql, "create view dashboard as select * from granted")
    write_database([pl.DataFrame({"id": [2], "prediction": [1.5]})], postgresql, "granted", replace=True)
    assert run_sql(postgresql, "select * from dashboard") == [(2, 1.5)]
    assert run_sql(postgresql, "set role reader", "select * from granted") == [(2, 1.5)]
    assert run_sql(postgresql, "set role analyst", "select prediction from granted") == [(1.5,)]


def test_table_behind_materialized_view_or_function_is_an_input(postgresql):
    run_sql(
        postgresql,
        "create table base as select 1 as a",
        "create materialized view snapshot as select * from base",
        "create function get_rows() returns setof base language plpgsql as 'begin return query table base; end'",
    )
    assert read_frame(postgresql, table="snapshot").rows() == [(1,)]
    for options in (ReadOptions(table="snapshot"), ReadOptions(query="select * from get_rows()")):
        with pytest.raises(lw.LatewoodError, match="is an input"):
            check_output_table(postgresql, "base", True, [(postgresql, options)])
