"""The database session for DuckDB, through the `duckdb_engine` driver for SQLAlchemy."""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from latewood.io.sql.session import FileDatabaseSession, SqlColumn, SqlRelation, iterate_chunks
from latewood.io.sql.tokenizer import tokenize_sql

# Templates of the expression that selects a column of each SQL type. The driver would convert an infinite date to
# Python's maximum date, and would drop nanoseconds.
_NULL_IF_INFINITE = "CASE WHEN isfinite({0}) THEN {0} END"
_EXPRESSION_BY_TYPE = {
    **dict.fromkeys(
        ("DATE", "TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP WITH TIME ZONE"), _NULL_IF_INFINITE
    ),
    "TIMESTAMP_NS": f"epoch_ns({_NULL_IF_INFINITE})",
}


class DuckdbSession(FileDatabaseSession):
    """A transaction on a DuckDB file."""

    dialect = "duckdb"
    driver = "duckdb"
    driver_module = "duckdb_engine"
    relations_query = """
        SELECT table_schema, table_name, table_type = 'BASE TABLE' FROM information_schema.tables
        WHERE table_catalog = current_database()"""
    schemas_query = "SELECT schema_name FROM duckdb_schemas() WHERE database_name = current_database()"
    search_path_query = "SELECT current_schema()"

    @classmethod
    def get_connect_arguments(cls, url: Any, read_only: bool) -> tuple[Any, dict[str, Any]]:
        """Return `url` and the driver's arguments. DuckDB applies `read_only` when it opens the file."""
        return url, {"read_only": read_only}

    def configure_connection(self, read_only: bool) -> None:
        """Use UTC whether or not `read_only`, since the file stores no time zone and the default is the machine's."""
        self.execute("SET TimeZone = 'UTC'")

    def quote_identifier(self, identifier: str | SqlRelation) -> str:
        """Quote and escape `identifier`. A relation is written as CATALOG.SCHEMA.NAME."""
        if isinstance(identifier, str):
            return super().quote_identifier(identifier)
        # SCHEMA.NAME is ambiguous if the file has the same name as the schema.
        catalog = self.fetch_values("SELECT current_database()")[0]
        return f"{self.quote_identifier(catalog)}.{super().quote_identifier(identifier)}"

    def read_chunks(self, query: str) -> Iterator[pl.DataFrame]:
        """Yield the rows of `query`, with infinite dates as null and with nanoseconds preserved."""
        expressions = []
        nanosecond_indices = []
        for index, (name, sql_type, *_) in enumerate(self.execute(f"DESCRIBE {query}").all()):
            positional_reference = f"#{index + 1}"
            expression = _EXPRESSION_BY_TYPE.get(sql_type, "{0}").format(positional_reference)
            expressions.append(f"{expression} AS {self.quote_identifier(name)}")
            if sql_type == "TIMESTAMP_NS":
                nanosecond_indices.append(index)
        for chunk in super().read_chunks(f"SELECT {', '.join(expressions)} FROM ({query})"):
            yield chunk.with_columns(pl.nth(nanosecond_indices).cast(pl.Int64).cast(pl.Datetime("ns")))

    def find_referenced_tables(self, query: str) -> set[SqlRelation]:
        """Return the tables that the unoptimized execution plan of `query` scans."""
        tables = set()

        def record_scan(node: dict[str, Any]) -> dict[str, Any]:
            if isinstance(node.get("Table"), str):
                tokens = tokenize_sql(node["Table"], self.dialect)
                *_, schema, name = [token.text for token in tokens if token.keyword != "."]
                tables.add(SqlRelation(schema, name))
            return node

        self.execute("PRAGMA disable_optimizer")  # It removes the scans that statistics can answer.
        for _, plan_json in self.execute(f"EXPLAIN (FORMAT JSON) {query}").all():
            json.loads(plan_json, object_hook=record_scan)
        return tables

    def find_referenced_files(self, query: str) -> list[Path]:
        """Return the files that are named, as in `read_csv('a.csv')`, by `query` or by a view or macro that it uses."""
        definitions = self.execute(
            """SELECT lower(view_name), sql FROM duckdb_views() WHERE NOT internal UNION ALL
            SELECT lower(function_name), macro_definition FROM duckdb_functions() WHERE NOT internal"""
        ).all()
        statements = [query]
        paths: list[Path] = []
        for statement in statements:  # A breadth-first search: the loop appends the definitions that it reaches.
            tokens = tokenize_sql(statement, self.dialect)
            names = {token.text.lower() for token in tokens}
            statements += [sql for name, sql in definitions if sql and name in names and sql not in statements]
            for token in tokens:
                if token.token_type in ("string", "identifier") and Path(token.text).suffix:
                    paths += map(Path, glob.glob(os.path.expanduser(token.text), recursive=True))  # noqa: PTH111, PTH207
        return paths

    def list_dependent_tables(self, table: SqlRelation) -> list[str]:
        """Return no tables, since DuckDB itself refuses to drop a table that a foreign key references."""
        return []

    def insert_rows(self, table: SqlRelation, columns: Sequence[SqlColumn]) -> None:
        """Insert `columns` into `table`, binding one list per column, since `executemany` runs a statement per row."""
        expressions = ", ".join(["unnest(?)"] * len(columns))
        statement = f"INSERT INTO {self.quote_identifier(table)} SELECT {expressions}"
        for chunk in iterate_chunks(columns):
            self.execute(statement, [tuple(column.to_list() for column in chunk)])
