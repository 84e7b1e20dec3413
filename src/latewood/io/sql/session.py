"""The base class of database sessions: the logic that all SQL dialects share, and the methods that each implements.

A session is one transaction on one connection. A relation is a table or a view, and a base table stores its own rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names, make_unknown_name_error
from latewood.io.column_names import deduplicate_column_names
from latewood.io.dataframe import build_series
from latewood.io.options import ReadOptions, check_column_count
from latewood.io.sql.tokenizer import validate_query

CHUNK_ROW_COUNT = 20_000  # Rows per fetch or insert. Bounds the Python objects that are in memory at once.


@dataclass(frozen=True)
class SqlRelation:
    """A table or a view, with its `schema` and `name` exactly as in the database's catalog."""

    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


@dataclass(frozen=True)
class SqlColumn:
    """A column to write.

    Attributes:
        name: An unquoted identifier that is valid in the dialect.
        sql_type: Its type in a CREATE TABLE statement.
        values: Its values, encoded so that the driver binds them without loss.
    """

    name: str
    sql_type: str
    values: pl.Series


class DatabaseSession(ABC):
    """One transaction on a database. Each dialect has a subclass.

    Attributes:
        connection: The SQLAlchemy connection.
        dialect: `sqlite`, `duckdb`, `postgresql` or `mysql`.
        driver: The driver's name in a SQLAlchemy URL.
        driver_module: The module that must be installed to connect.
        is_file: Whether the database is one local file.
        quote_character: The delimiter of quoted identifiers.
        parameter_marker: The driver's marker for a positional parameter.
        relations_query: Selects each relation's schema, its name and whether it is a base table.
        schemas_query: Selects the name of each schema.
        search_path_query: Selects the schemas in which unqualified names are looked up, in order.
    """

    dialect: ClassVar[str]
    driver: ClassVar[str]
    driver_module: ClassVar[str]
    is_file: ClassVar[bool] = False
    quote_character: ClassVar[str] = '"'
    parameter_marker: ClassVar[str] = "?"
    relations_query: ClassVar[str]
    schemas_query: ClassVar[str]
    search_path_query: ClassVar[str]

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @classmethod
    def get_connect_arguments(cls, url: Any, read_only: bool) -> tuple[Any, dict[str, Any]]:
        """Adapt a URL to the dialect's driver.

        Args:
            url: A `sqlalchemy.URL` that names the driver.
            read_only: Whether the connection will only read.

        Returns:
            The URL to give to SQLAlchemy, and additional keyword arguments for the driver.
        """
        return url, {}

    @abstractmethod
    def configure_connection(self, read_only: bool) -> None:
        """Apply the settings of a new connection, for reading if `read_only` and otherwise for writing."""

    @abstractmethod
    def get_database_identity(self) -> Hashable:
        """Return a value that is equal for all URLs and paths of one database."""

    @abstractmethod
    def find_referenced_tables(self, query: str) -> set[SqlRelation]:
        """Return the tables whose replacement would change the rows of `query`, also through views."""

    @abstractmethod
    def list_dependent_tables(self, table: SqlRelation) -> list[str]:
        """Return the names of the tables that depend on `table` through a foreign key or as its partitions."""

    def normalize_identifier(self, name: str) -> str:
        """Return the form in which the database compares the table or schema `name`."""
        return name.encode().lower().decode()  # Changes the case of ASCII letters only.

    def execute(self, sql: str, parameters: Any = None, *, stream_results: bool = False) -> Any:
        """Execute a statement and return the SQLAlchemy result.

        Args:
            sql: The statement, which is passed to the driver unchanged.
            parameters: The values to bind, or a list of rows of them. If None, `%` has no special meaning in `sql`.
            stream_results: Whether to fetch rows through a server-side cursor.
        """
        options = {"no_parameters": parameters is None, "stream_results": stream_results}
        return self.connection.exec_driver_sql(sql, parameters, execution_options=options)

    def fetch_values(self, sql: str, parameters: Any = None) -> list[Any]:
        """Execute `sql` with `parameters` and return the first column of its rows."""
        return list(self.execute(sql, parameters).scalars())

    def quote_identifier(self, identifier: str | SqlRelation) -> str:
        """Quote and escape `identifier` for use in a statement. A relation is written as SCHEMA.NAME."""
        if isinstance(identifier, SqlRelation):
            return f"{self.quote_identifier(identifier.schema)}.{self.quote_identifier(identifier.name)}"
        quote = self.quote_character
        return quote + identifier.replace(quote, 2 * quote) + quote

    def list_relations(self) -> dict[SqlRelation, bool]:
        """Map each table and view to whether it is a base table."""
        rows = self.execute(self.relations_query)
        return {SqlRelation(schema, name): bool(is_base_table) for schema, name, is_base_table in rows}

    def resolve_relation(self, name: str, relations: Mapping[SqlRelation, bool]) -> SqlRelation:
        """Resolve a table name as the database would.

        Args:
            name: An unquoted `NAME` or `SCHEMA.NAME`.
            relations: The result of `list_relations`.

        Returns:
            The matching one of `relations`, or else the table that writing to `name` would create.

        Raises:
            LatewoodError: If `name` is unqualified and the connection has no default schema.
        """
        candidates = [SqlRelation(schema, name) for schema in self.fetch_values(self.search_path_query) if schema]
        new_table = candidates[0] if candidates else None
        for schema in self.fetch_values(self.schemas_query):
            prefix = name[: len(schema) + 1]
            if self.normalize_identifier(prefix) == self.normalize_identifier(f"{schema}."):
                new_table = SqlRelation(schema, name.removeprefix(prefix))
                candidates.append(new_table)
        relation_by_key = {
            (relation.schema, self.normalize_identifier(relation.name)): relation for relation in relations
        }
        for candidate in candidates:
            if relation := relation_by_key.get((candidate.schema, self.normalize_identifier(candidate.name))):
                return relation
        if new_table is None:
            raise LatewoodError(
                f'the URL selects no database or schema for the table "{name}".',
                "End the URL with /DATABASE, or write the table as SCHEMA.NAME.",
            )
        return new_table

    def build_query(self, options: ReadOptions) -> str:
        """Return the validated `options.query`, or else a query for all rows of `options.table` or of the only table.

        Raises:
            LatewoodError: If the query is invalid, the table is unknown, or neither is set and no table is the
                only one.
        """
        if options.query:
            return validate_query(options.query, self.dialect)
        relations = self.list_relations()
        search_path = self.fetch_values(self.search_path_query)
        unqualified_names = sorted({relation.name for relation in relations if relation.schema in search_path})
        qualified_names = sorted(str(relation) for relation in relations if relation.schema not in search_path)
        names = unqualified_names or qualified_names
        if options.table is None and len(names) != 1:
            example = names[0] if names else "NAME"
            contents = f"the tables {format_quoted_names(names)}" if names else "no table"
            raise LatewoodError(
                f"the database has {contents}.",
                f"Pass {format_argument('table', example)}, or {format_argument('query')}. "
                f"For a related table, write DATABASE#{example}.",
            )
        name = names[0] if options.table is None else options.table
        relation = self.resolve_relation(name, relations)
        if relation not in relations:
            raise make_unknown_name_error("table", name, unqualified_names + qualified_names)
        return f"SELECT * FROM {self.quote_identifier(relation)}"

    def read_chunks(self, query: str) -> Iterator[pl.DataFrame]:
        """Yield the rows of `query` in at least one chunk, from a server-side cursor."""
        with self.execute(query, stream_results=True) as result:
            names = deduplicate_column_names(list(result.keys()))
            check_column_count(len(names))
            chunks: Iterator[list[Any]] = result.partitions(CHUNK_ROW_COUNT)
            first_chunk = next(chunks, [])  # An empty result still yields its column names.
            for rows in chain([first_chunk], chunks):
                columns = list(zip(*rows, strict=True)) or [()] * len(names)
                series = [build_series(name, list(values)) for name, values in zip(names, columns, strict=True)]
                yield pl.DataFrame(series)

    def write_table(self, table: SqlRelation, columns: Sequence[SqlColumn], exists: bool) -> None:
        """Write the entire contents of a table.

        Args:
            table: The table to create or replace.
            columns: Its columns in order, all of one length.
            exists: Whether `table` already exists. The caller has checked that it may be replaced.
        """
        if exists:
            self.execute(f"DROP TABLE {self.quote_identifier(table)}")
        self.create_table(table, columns)
        self.insert_rows(table, columns)

    def create_table(self, table: SqlRelation, columns: Sequence[SqlColumn], table_options: str = "") -> None:
        """Create an empty table.

        Args:
            table: The table, which must not exist.
            columns: Its columns in order. Only their names and types are used.
            table_options: SQL to append to the CREATE TABLE statement, such as a character set.
        """
        definitions = ", ".join(f"{self.quote_identifier(column.name)} {column.sql_type}" for column in columns)
        self.execute(f"CREATE TABLE {self.quote_identifier(table)} ({definitions}) {table_options}")

    def insert_rows(self, table: SqlRelation, columns: Sequence[SqlColumn]) -> None:
        """Insert the values of `columns` into `table`, which has those columns in that order."""
        quoted_table = self.quote_identifier(table)
        if self.parameter_marker == "%s":  # Such drivers would parse a percent sign in the name as a marker.
            quoted_table = quoted_table.replace("%", "%%")
        markers = ", ".join([self.parameter_marker] * len(columns))
        statement = f"INSERT INTO {quoted_table} VALUES ({markers})"
        for chunk in iterate_chunks(columns):
            self.execute(statement, chunk.rows())


def iterate_chunks(columns: Sequence[SqlColumn]) -> Iterator[pl.DataFrame]:
    """Yield the values of `columns`, `CHUNK_ROW_COUNT` rows at a time."""
    frame = pl.DataFrame({str(index): column.values for index, column in enumerate(columns)})
    return frame.iter_slices(CHUNK_ROW_COUNT)


class FileDatabaseSession(DatabaseSession):
    """A session on a database that is one file."""

    is_file = True

    def get_database_identity(self) -> Hashable:
        """Return the file's device and inode, which are the same for all links to it."""
        file_status = Path(self.connection.engine.url.database).stat()
        return file_status.st_dev, file_status.st_ino
