"""The database session for PostgreSQL, through the `psycopg` driver."""

from collections.abc import Hashable, Sequence
from typing import Any

from latewood.io.sql.columns import POSTGRESQL_MAX_IDENTIFIER_BYTES, truncate_utf8
from latewood.io.sql.session import DatabaseSession, SqlColumn, SqlRelation

# The relations that this session has locked, and recursively the sources of those views and their partitions.
_REFERENCED_TABLES_QUERY = """
    WITH RECURSIVE edge(reader, source) AS (
        SELECT ev_class, refobjid FROM pg_rewrite JOIN pg_depend ON objid = pg_rewrite.oid
        WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
        UNION SELECT inhparent, inhrelid FROM pg_inherits
    ), used(oid) AS (
        SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation IS NOT NULL
        UNION SELECT source FROM edge JOIN used ON reader = used.oid
    )
    SELECT nspname, relname FROM used JOIN pg_class USING (oid) JOIN pg_namespace ON pg_namespace.oid = relnamespace"""
_COLUMN_GRANTS_QUERY = """
    SELECT attname, privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, is_grantable
    FROM pg_attribute, aclexplode(attacl) WHERE attrelid = %s::regclass AND NOT attisdropped"""


class PostgresqlSession(DatabaseSession):
    """A transaction on a PostgreSQL server."""

    dialect = "postgresql"
    driver = "postgresql+psycopg"
    driver_module = "psycopg"
    parameter_marker = "%s"
    relations_query = """
        SELECT nspname, relname, relkind IN ('r', 'p')
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_' AND nspname <> 'information_schema'"""
    schemas_query = "SELECT nspname FROM pg_namespace"
    search_path_query = "SELECT unnest(current_schemas(false))"

    def configure_connection(self, read_only: bool) -> None:
        """Override the server settings that affect values. If `read_only`, use UTC unless the client set a zone."""
        if read_only:
            self.execute("SET TRANSACTION READ ONLY")
            self.execute("SET LOCAL extra_float_digits = 3")  # Lower values round floats.
            self.execute(
                "SELECT set_config(name, 'UTC', true) FROM pg_settings WHERE name = 'TimeZone' AND source <> 'client'"
            )
        # psycopg parses only these styles. They change the output, and not how a query's literals are read.
        self.execute("SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres")
        _register_date_loaders(self.connection.connection.driver_connection.adapters)

    def normalize_identifier(self, name: str) -> str:
        """Truncate `name` to the maximum length of an identifier. Quoted names are case-sensitive."""
        return truncate_utf8(name, POSTGRESQL_MAX_IDENTIFIER_BYTES)

    def get_database_identity(self) -> Hashable:
        """Return the server's start time and the database's name."""
        return tuple(self.execute("SELECT extract(epoch FROM pg_postmaster_start_time()), current_database()").one())

    def find_referenced_tables(self, query: str) -> set[SqlRelation]:
        """Fetch the first row of `query`, and return the relations that it locked and those that they read."""
        with self.execute(query, stream_results=True) as result:
            result.fetchone()  # A function locks its tables only when it runs.
        return {SqlRelation(*row) for row in self.execute(_REFERENCED_TABLES_QUERY)}

    def list_dependent_tables(self, table: SqlRelation) -> list[str]:
        """Return the names of the other tables that have a foreign key to `table` or inherit from it."""
        return self.fetch_values(
            """SELECT conrelid::regclass::text FROM pg_constraint
            WHERE confrelid = %(table)s::regclass AND conrelid <> confrelid
            UNION SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = %(table)s::regclass""",
            {"table": self.quote_identifier(table)},
        )

    def write_table(self, table: SqlRelation, columns: Sequence[SqlColumn], exists: bool) -> None:
        """Write `columns` to `table`. If it `exists`, it is altered, to keep its owner, grants, policies and views."""
        if exists:
            self.execute(f"TRUNCATE {self.quote_identifier(table)}")
            self._alter_columns(table, columns)
        else:
            self.create_table(table, columns)
        self.insert_rows(table, columns)

    def _alter_columns(self, table: SqlRelation, columns: Sequence[SqlColumn]) -> None:
        """Recreate the columns from the first that differs, since a column can only be added at the end."""
        quoted_table = self.quote_identifier(table)
        existing_columns = self.execute(
            """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
            (quoted_table,),
        ).all()
        unchanged_count = 0
        for (existing_name, existing_type), column in zip(existing_columns, columns, strict=False):
            if existing_name != column.name or existing_type != column.sql_type:
                break
            unchanged_count += 1
        # Dropping a column revokes its grants, so they are read first and granted again.
        grants = self.execute(_COLUMN_GRANTS_QUERY, (quoted_table,)).all()
        for existing_name, _ in existing_columns[unchanged_count:]:
            self.execute(f"ALTER TABLE {quoted_table} DROP COLUMN {self.quote_identifier(existing_name)}")
        for column in columns[unchanged_count:]:
            quoted_column = self.quote_identifier(column.name)
            self.execute(f"ALTER TABLE {quoted_table} ADD COLUMN {quoted_column} {column.sql_type}")
            for column_name, privilege, grantee, is_grantable in grants:
                if column_name == column.name:
                    grant_option = "WITH GRANT OPTION" if is_grantable else ""
                    self.execute(f"GRANT {privilege} ({quoted_column}) ON {quoted_table} TO {grantee} {grant_option}")


def _register_date_loaders(adapters: Any) -> None:
    """Load as null each date that Python cannot represent, such as `infinity`, and a time of day as text."""
    from psycopg import DataError
    from psycopg.adapt import Loader
    from psycopg.pq import Format
    from psycopg.types.string import TextLoader

    type_oids = [adapters.types[name].oid for name in ("date", "timestamp", "timestamptz")]
    strict_loaders = {oid: adapters.get_loader(oid, Format.TEXT) for oid in type_oids}

    class NullableDateLoader(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            self._strict_loader = strict_loaders[oid](oid, context)

        def load(self, data: Any) -> Any:
            try:
                return self._strict_loader.load(data)
            except DataError:
                return None

    for oid in type_oids:
        adapters.register_loader(oid, NullableDateLoader)
    adapters.register_loader("time", TextLoader)  # Python has no 24:00:00.
