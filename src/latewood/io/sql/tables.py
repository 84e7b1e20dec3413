"""Reading of rows from a database, and atomic writing of a table that must not overwrite an input."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.io.column_names import restore_column_name
from latewood.io.options import ReadOptions
from latewood.io.sql.columns import encode_sql_column, sanitize_column_names
from latewood.io.sql.connection import open_session
from latewood.io.sql.duckdb import DuckdbSession
from latewood.io.sql.session import DatabaseSession, SqlColumn, SqlRelation
from latewood.io.sql.urls import FILE_DIALECTS, is_database_file, parse_database_url
from latewood.io.write import concatenate_chunks

# A database's URL or file, and the options that name its table or query.
DatabaseSource = tuple[str | Path, ReadOptions]


class _OutputTable(NamedTuple):
    relation: SqlRelation
    exists: bool


def read_database(database: str | Path, options: ReadOptions) -> Iterator[pl.DataFrame]:
    """Yield rows in at least one chunk, from a server-side cursor in a read-only transaction.

    Args:
        database: A URL or a file.
        options: Supplies the `query` or the `table`. With neither, the database must have exactly one table.
    """
    with open_session(database, read_only=True) as session:
        yield from session.read_chunks(session.build_query(options))


def list_referenced_files(database: str | Path, options: ReadOptions) -> list[Path]:
    """Return the local files that reading `database` with `options` opens: the database, and any that DuckDB scans."""
    url = parse_database_url(database)
    paths = [Path(url.database)] if url.drivername in FILE_DIALECTS else []
    if url.drivername == "duckdb":
        with open_session(database, read_only=True) as session:
            assert isinstance(session, DuckdbSession)
            paths += session.find_referenced_files(session.build_query(options))
    return paths


def check_output_table(
    database: str | Path,
    table_name: str,
    replace: bool,
    sources: Sequence[DatabaseSource],
    recorded_sources: Sequence[DatabaseSource] = (),
) -> None:
    """Check that an output table is new or can be replaced, without writing anything.

    Args:
        database: The URL or file to write to.
        table_name: The table, as `NAME` or `SCHEMA.NAME`.
        replace: Whether an existing table may be replaced.
        sources: The databases that the command reads, each with its table or query.
        recorded_sources: Those that a saved run was trained on. They have no passwords, and may no longer exist.

    Raises:
        LatewoodError: If the table exists and a source reads it, or it may not be replaced.
    """
    url = parse_database_url(database)
    if url.drivername in FILE_DIALECTS and not is_database_file(Path(url.database)):
        return
    with open_session(database, read_only=True) as session:
        relations = session.list_relations()
        table = session.resolve_relation(table_name, relations)
        if table not in relations:
            return
        database_identity = session.get_database_identity()

    def is_table_read_by(source: str | Path, options: ReadOptions) -> bool:
        if parse_database_url(source).drivername != url.drivername:
            return False
        with open_session(source, read_only=True) as source_session:
            if source_session.get_database_identity() != database_identity:
                return False
            return table in source_session.find_referenced_tables(source_session.build_query(options))

    is_input = any(is_table_read_by(source, options) for source, options in sources)
    for source, options in recorded_sources:
        with suppress(LatewoodError):
            source_url = parse_database_url(source)
            if source_url.drivername in FILE_DIALECTS:
                is_input |= is_table_read_by(source, options)
            elif (source_url.drivername, source_url.database) == (url.drivername, url.database):
                # Hosts are not compared, since a server has many names. The output's URL supplies the password.
                is_input |= is_table_read_by(database, options)
    if is_input:
        raise LatewoodError(
            f'the table "{table.name}" is an input, and would be overwritten.',
            f"Choose another {format_argument('out_table')}.",
        )
    with open_session(database, read_only=True) as session:
        _resolve_output_table(session, table_name, replace)


def write_database(
    chunks: Iterable[pl.DataFrame],
    database: str | Path,
    table_name: str,
    replace: bool = False,
    report_message: Callable[[str], None] | None = None,
) -> int:
    """Write a table atomically.

    Args:
        chunks: The rows.
        database: A URL or a file.
        table_name: The table, as `NAME` or `SCHEMA.NAME`.
        replace: Whether an existing table may be replaced.
        report_message: Called with a message for each column that is renamed to be a valid identifier.

    Returns:
        The number of rows written.

    Raises:
        LatewoodError: If the table exists and may not be replaced, or the database reports an error.
    """
    # Collect all rows first: they may be read from the same file, which allows no reader during a write.
    frame = concatenate_chunks(list(chunks))
    original_names = [restore_column_name(name) for name in frame.columns]
    with open_session(database, read_only=False) as session:
        output_table = _resolve_output_table(session, table_name, replace)
        stored_names = sanitize_column_names(original_names, session.dialect)
        columns = [
            SqlColumn(stored_name, *encode_sql_column(column, session.dialect))
            for stored_name, column in zip(stored_names, frame, strict=True)
        ]
        session.write_table(output_table.relation, columns, output_table.exists)
    for original_name, stored_name in zip(original_names, stored_names, strict=True):
        if report_message and stored_name != original_name:
            report_message(
                f'The column "{original_name}" is stored as "{stored_name}", to fit the database\'s identifiers.'
            )
    return frame.height


def _resolve_output_table(session: DatabaseSession, table_name: str, replace: bool) -> _OutputTable:
    """Resolve `table_name`, and raise `LatewoodError` if it exists and may not be replaced."""
    relations = session.list_relations()
    table = session.resolve_relation(table_name, relations)
    if table not in relations:
        return _OutputTable(table, exists=False)
    remedy = f"Choose another {format_argument('out_table')}"
    is_base_table = relations[table]
    if not is_base_table:
        raise LatewoodError(f'"{table.name}" exists and is not a base table, so it is not replaced.', f"{remedy}.")
    if dependents := session.list_dependent_tables(table):
        raise LatewoodError(
            f'the table "{table.name}" has foreign keys from, or partitions in, {format_quoted_names(dependents)}.',
            f"{remedy}. Nothing was changed.",
        )
    if not replace:
        raise LatewoodError(
            f'the table "{table.name}" already exists.', f"{remedy}, or pass {format_argument('replace', True)}."
        )
    return _OutputTable(table, exists=True)
