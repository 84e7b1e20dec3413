"""Tests of reading and writing database tables, and of protecting existing tables, in every dialect.

The `database` fixture runs a test on SQLite, DuckDB, PostgreSQL and MySQL, as a file path or a local server's URL.
`run_sql` bypasses latewood, whereas `read_frame` reads through it. `make_sales` returns daily rows with the date
"sold", a zero-padded "shop" code and the target "total".

`check_output_table(database, table_name, replace, sources, recorded_sources)` raises if a source reads the output
table. Recorded sources are those that training saved in its output directory (a run), with passwords redacted.
"""

import polars as pl
import pytest

import latewood as lw
from latewood.io.options import ReadOptions
from latewood.io.sql.duckdb import DuckdbSession
from latewood.io.sql.session import CHUNK_ROW_COUNT, DatabaseSession
from latewood.io.sql.tables import check_output_table, write_database
from latewood.runs.recorded_inputs import record_inputs
from tests.database_servers import PASSWORD, run_sql
from tests.io.sql.helpers import get_dialect, list_staging_tables, make_sales, read_frame

PLAN = lw.Plan("total", time=("sold",), trees=5)


def fail_after_insert(monkeypatch):
    """Make every write fail with a database error after it has inserted its rows."""
    for session_type in (DatabaseSession, DuckdbSession):

        def insert_rows(session, *arguments, original=session_type.insert_rows):
            original(session, *arguments)
            session.execute("select * from no_such_table")

        monkeypatch.setattr(session_type, "insert_rows", insert_rows)


def test_model_fitted_from_table_matches_model_fitted_from_frame(database):
    shops = pl.DataFrame({"shop": range(9), "kind": ["town", "mall"] * 4 + ["town"]})
    write_database([make_sales()], database, "sales")
    write_database([shops], database, "shops")
    expected = lw.fit(make_sales(), PLAN, tables={"shops": shops}).predict(make_sales())
    model = lw.fit(database, PLAN, table="sales", join=f"{database}#shops")
    assert model.predict(database, query="select * from sales where shop like '0%' order by sold").equals(expected)
    with pytest.raises(lw.LatewoodError, match="table="):
        lw.inspect(database)


def test_special_characters_in_names_and_values_round_trip(database):
    name = 'a "b" `c`; 5% :d --'
    frame = pl.DataFrame({name: ["it's", None], "select": [2**60, None], "x (%)": [0.1, None]})
    write_database([frame], database, name)
    assert read_frame(database, table=name).equals(frame)


def test_replacement_requires_option_and_is_atomic(database, monkeypatch):
    old_frame = pl.DataFrame({"a": [1]})
    new_frame = pl.DataFrame({"a": [2, 3]})
    write_database([old_frame], database, "replaced")
    with pytest.raises(lw.LatewoodError, match="replace=True"):
        write_database([new_frame], database, "replaced")
    with monkeypatch.context() as patch, pytest.raises(lw.LatewoodError, match="Nothing was changed"):
        fail_after_insert(patch)
        write_database([new_frame.with_columns(b=1)], database, "replaced", replace=True)
    assert not list_staging_tables(database)
    assert read_frame(database, table="replaced").equals(old_frame)
    write_database([new_frame], database, "replaced", replace=True)
    assert read_frame(database, table="replaced").equals(new_frame)


def test_read_database_rejects_statements_that_write(database, tmp_path):
    write_database([pl.DataFrame({"a": [1]})], database, "safe")
    statements = [
        "delete from safe",
        "/* comment */ truncate table safe",
        "drop table safe",
        "select 1; commit; drop table safe",
        "with gone as (delete from safe returning a) select * from gone",
        "with one as (select 1) delete from safe",
        "select * into copied from safe",
        f"copy safe to '{tmp_path}/copy'",
        f"vacuum into '{tmp_path}/copy'",
        "pragma journal_mode = wal",
    ]
    for statement in statements:
        with pytest.raises(lw.LatewoodError):
            read_frame(database, query=statement)
    # Quotes, semicolons and keywords in comments and strings do not cause a rejection.
    assert read_frame(database, query="-- it's\nselect a, '; into' as b from safe; -- end").rows() == [(1, "; into")]
    assert not (tmp_path / "copy").exists()


def test_column_with_null_first_chunk_is_read_as_numeric(tmp_path):
    write_database([pl.DataFrame({"a": [None] * CHUNK_ROW_COUNT + [1.5], "b": 1})], tmp_path / "a.db", "t")
    assert lw.inspect(tmp_path / "a.db").columns[0].kind == "number"


def test_column_with_null_first_chunk_is_written_as_integer(tmp_path):
    chunks = [pl.DataFrame({"id": [None]}, {"id": pl.String}), pl.DataFrame({"id": [7]})]
    write_database(chunks, tmp_path / "a.sqlite", "t")
    assert run_sql(str(tmp_path / "a.sqlite"), "select * from t") == [(None,), (7,)]


def test_password_is_absent_from_output_and_run_directory(postgresql, run_cli, tmp_path):
    write_database([make_sales()], postgresql, "private")
    (tmp_path / "plan.json").write_text(PLAN.to_json())
    results = [
        run_cli("train", postgresql, "--table", "private", "--plan", "plan.json"),
        run_cli("predict", "run", postgresql, "--table", "private", "--out", postgresql, "--out-table", "out"),
        run_cli("inspect", postgresql.replace("ann:", "bob:"), status=2),
        run_cli("backtest", "run", "--out", postgresql, status=2),
        run_cli("test", postgresql, status=2),
    ]
    assert read_frame(postgresql, table="out").equals(lw.load(tmp_path / "run").predict(make_sales()))
    assert not [result for result in results if PASSWORD in result.stdout + result.stderr]
    assert not [path for path in (tmp_path / "run").iterdir() if PASSWORD.encode() in path.read_bytes()]
    assert PASSWORD not in str(lw.inspect(postgresql, table="private"))


def test_failed_write_leaves_no_new_file(tmp_path, monkeypatch):
    fail_after_insert(monkeypatch)
    for name in ("new.sqlite", "new.duckdb"):
        with pytest.raises(lw.LatewoodError):
            write_database([make_sales(2)], tmp_path / name, "t")
    assert not list(tmp_path.glob("new*"))


def test_check_output_table_rejects_input_table(database, tmp_path):
    run_sql(
        database,
        "create table source_rows (k int, target_rows int)",
        "create table target_rows (k int)",
        "create view inner_view as select * from target_rows",
        "create view outer_view as select count(*) as n from inner_view",
    )
    dialect = get_dialect(database)
    schema = {"postgresql": "public", "mysql": "shop"}.get(dialect, "main")
    # `alias` is a different URL for the same database.
    if "://" in database:
        alias = database.replace("127.0.0.1", "localhost").replace("postgresql:", "postgres:")
    else:
        (tmp_path / "link.db").symlink_to(database)
        alias = f"{dialect}:///{tmp_path}/link.db"
    options_that_read_target = [
        ReadOptions(table="target_rows"),
        ReadOptions(table="outer_view"),
        ReadOptions(query=f"select * from source_rows as a, {schema}.target_rows b;"),
        ReadOptions(query="select target_rows from source_rows join target_rows using (k)"),
        ReadOptions(query="with c as (select 1 from (select k from inner_view) d) select count(*) from c"),
        ReadOptions(query="select 1 from source_rows where k in (select k from target_rows)"),
    ]
    for options in options_that_read_target:
        with pytest.raises(lw.LatewoodError, match="is an input"):
            check_output_table(alias, f"{schema}.target_rows", True, [(database, options)])
    if "://" not in database:
        with pytest.raises(lw.LatewoodError, match="is an input"):
            check_output_table(database, "TARGET_ROWS", False, [(alias, options_that_read_target[0])])
    # Here "target_rows" is only a column, a string and a comment.
    unrelated_query = (
        "select k, target_rows, ' from target_rows' from source_rows order by k, target_rows -- target_rows"
    )
    check_output_table(alias, "target_rows", True, [(database, ReadOptions(query=unrelated_query))])
    other_database = str(tmp_path / "other_database.sqlite")
    run_sql(other_database, "create table target_rows (k int)")
    check_output_table(database, "target_rows", True, [(other_database, options_that_read_target[0])])


@pytest.mark.parametrize("server", ["postgresql", "mysql"])
def test_check_output_table_rejects_recorded_input_without_password(server, request, tmp_path):
    url = request.getfixturevalue(server)
    run_sql(url, "CREATE TABLE history (id INT)")
    [recorded] = record_inputs([(url, ReadOptions(table="history"))], tmp_path)
    assert "***" in recorded.name
    with pytest.raises(lw.LatewoodError, match="is an input"):
        check_output_table(url, "history", True, [], [(recorded.name, ReadOptions(query=recorded.query))])


def test_views_and_referenced_tables_are_not_replaced(database):
    run_sql(
        database,
        "create table parent (k int primary key)",
        "create table child (k int, foreign key (k) references parent (k))",
        "insert into parent values (1)",
        "create view parent_view as select * from parent",
    )
    for name in ("parent", "parent_view"):
        with pytest.raises(lw.LatewoodError):
            write_database([pl.DataFrame({"prediction": [0.5]})], database, name, replace=True)
        assert run_sql(database, f"select * from {name}") == [(1,)]


@pytest.mark.parametrize("database", ["duckdb", "postgresql", "mysql"], indirect=True)
def test_table_in_another_schema_is_distinct(database):
    run_sql(database, "create schema archive", "create table archive.scores as select 1 as a")
    write_database([pl.DataFrame({"b": [2]})], database, "scores")
    write_database([pl.DataFrame({"b": [3]})], database, "scores", replace=True)
    check_output_table(database, "scores", True, [(database, ReadOptions(table="archive.scores"))])
    assert read_frame(database, table="archive.scores").rows() == [(1,)]
    assert read_frame(database, table="scores").rows() == [(3,)]
