"""The database session for MySQL and MariaDB, through the `pymysql` driver."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any
from uuid import uuid4

import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError, make_unknown_name_error
from latewood.io.sql.session import DatabaseSession, SqlColumn, SqlRelation
from latewood.io.sql.tokenizer import find_table_references, list_outer_tokens, tokenize_sql

# URL parameters that are passed to the driver unchanged.
_DRIVER_PARAMETERS = (
    *("user", "password", "passwd", "host", "database", "unix_socket", "charset", "collation", "sql_mode"),
    *("init_command", "connect_timeout", "read_timeout", "write_timeout", "read_default_file", "read_default_group"),
    *("bind_address", "program_name", "binary_prefix", "use_unicode", "local_infile", "client_flag"),
)
# Maps a URL parameter to its key in the driver's `ssl` argument.
_TLS_OPTION_KEYS = {
    "ssl_ca": "ca",
    "ssl_capath": "capath",
    "ssl_cert": "cert",
    "ssl_key": "key",
    "ssl_cipher": "cipher",
    "ssl_key_password": "password",
}
_TLS_FLAGS = ("ssl", "ssl_disabled", "ssl_verify_cert", "ssl_verify_identity", "ssl_check_hostname")
_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_SUPPORTED_PARAMETERS = (*_DRIVER_PARAMETERS, "ssl_mode", *_TLS_OPTION_KEYS, *_TLS_FLAGS)
_PARAMETER_ALIASES = {"sslmode": "ssl_mode", "socket": "unix_socket", "usessl": "ssl"}
_MAX_ROW_LIMIT = 2**64 - 1  # The largest LIMIT, which stands for no limit.


class MysqlSession(DatabaseSession):
    """A transaction on a MySQL or MariaDB server, on which a schema is also called a database."""

    dialect = "mysql"
    driver = "mysql+pymysql"
    driver_module = "pymysql"
    quote_character = "`"
    parameter_marker = "%s"
    relations_query = """
        SELECT table_schema, table_name, table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') FROM information_schema.tables
        WHERE table_schema = database()
        OR table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')"""
    schemas_query = "SELECT schema_name FROM information_schema.schemata"
    search_path_query = "SELECT database()"

    @classmethod
    def get_connect_arguments(cls, url: Any, read_only: bool) -> tuple[Any, dict[str, Any]]:
        """Translate the parameters of `url` from the names that MySQL's clients use to PyMySQL's arguments.

        `read_only` is not used here: `configure_connection` applies it.

        Raises:
            LatewoodError: If a parameter is unknown, or the TLS parameters are invalid.
        """
        parameters = {}
        for key, values in url.normalized_query.items():
            name = key.lower().replace("-", "_")
            name = _PARAMETER_ALIASES.get(name, name)
            if name not in _SUPPORTED_PARAMETERS:
                raise make_unknown_name_error("MySQL URL parameter", key, _SUPPORTED_PARAMETERS)
            parameters[name] = values[-1]
        arguments = {"conv": _build_converters(), **_build_tls_arguments(parameters)}
        if url.password:  # PyMySQL would encode it as Latin-1, unlike MySQL's clients.
            arguments["password"] = url.password.encode()
        driver_parameters = {name: parameters[name] for name in _DRIVER_PARAMETERS if name in parameters}
        return url.set(query=driver_parameters), arguments

    def configure_connection(self, read_only: bool) -> None:
        """Override the server settings that affect values.

        If `read_only`, times are in UTC unless the URL's `init_command` sets a time zone.
        """
        if not read_only:
            self.execute("SET SESSION sql_mode = 'STRICT_ALL_TABLES'")  # Other modes truncate with only a warning.
            return
        # The whole session is read-only, since DDL commits the current transaction and runs in the next.
        self.execute("SET SESSION TRANSACTION READ ONLY")
        self.execute(f"SET SESSION sql_select_limit = {_MAX_ROW_LIMIT}")  # A server's limit would omit rows silently.
        init_command = self.connection.connection.driver_connection.init_command or ""
        if "time_zone" not in init_command.lower():
            self.execute("SET SESSION time_zone = '+00:00'")
        self.execute("START TRANSACTION READ ONLY")

    @cached_property
    def _is_case_insensitive(self) -> bool:
        return bool(self.fetch_values("SELECT @@lower_case_table_names")[0])

    def normalize_identifier(self, name: str) -> str:
        """Return `name`, in lowercase if the server compares table names without case."""
        return name.lower() if self._is_case_insensitive else name

    def read_chunks(self, query: str) -> Iterator[pl.DataFrame]:
        """Yield the rows of `query`. FLOAT columns are selected as DOUBLE, or the server would send only six digits."""
        from pymysql.constants import FIELD_TYPE

        self.execute("SET SESSION sql_select_limit = 0")  # Only the column types are needed.
        with self.execute(query, stream_results=True) as result:
            float_mask = [type_code == FIELD_TYPE.FLOAT for _, type_code, *_ in result.cursor.description]
        self.execute(f"SET SESSION sql_select_limit = {_MAX_ROW_LIMIT}")
        if any(float_mask):
            query = _widen_float_columns(query, float_mask)
        for chunk in super().read_chunks(query):
            yield chunk.with_columns(_round_to_shortest_decimal(column) for column in compress(chunk, float_mask))

    def get_database_identity(self) -> Hashable:
        """Return the server's host name, port and data directory."""
        return tuple(self.execute("SELECT @@hostname, @@port, @@datadir").one())

    def find_referenced_tables(self, query: str) -> set[SqlRelation]:
        """Return the relations named in `query` and, recursively, in its views. EXPLAIN would show only aliases.

        Raises:
            LatewoodError: If the user may not read the definition of one of those views.
        """

        def normalize_name(schema: str, name: str) -> tuple[str, str]:
            return self.normalize_identifier(schema), self.normalize_identifier(name)

        relation_by_name = {
            normalize_name(relation.schema, relation.name): relation for relation in self.list_relations()
        }
        views = self.execute("SELECT table_schema, table_name, view_definition FROM information_schema.views")
        view_definitions = {SqlRelation(schema, name): definition for schema, name, definition in views}
        current_schema = self.fetch_values(self.search_path_query)[0] or ""
        pending_queries = [(current_schema, query)]
        tables: set[SqlRelation] = set()
        while pending_queries:
            default_schema, sql = pending_queries.pop()
            for reference in find_table_references(tokenize_sql(sql, self.dialect)):
                relation = relation_by_name.get(normalize_name(reference.schema or default_schema, reference.name))
                if relation is None or relation in tables:
                    continue
                tables.add(relation)
                if relation not in view_definitions:
                    continue
                if not view_definitions[relation]:
                    raise LatewoodError(
                        f'the definition of the view "{relation}" is hidden, and it may read the output table.',
                        f"Grant SHOW VIEW on it to this user, or choose a new {format_argument('out_table')}.",
                    )
                pending_queries.append((relation.schema, view_definitions[relation]))
        return tables

    def list_dependent_tables(self, table: SqlRelation) -> list[str]:
        """Return the names of the other tables that have a foreign key to `table`."""
        foreign_keys = self.execute(
            """SELECT constraint_schema, table_name, unique_constraint_schema, referenced_table_name
            FROM information_schema.referential_constraints"""
        )
        dependent_names = set()
        for child_schema, child_name, parent_schema, parent_name in foreign_keys:
            if SqlRelation(parent_schema, parent_name) == table and SqlRelation(child_schema, child_name) != table:
                dependent_names.add(child_name)
        return sorted(dependent_names)

    def write_table(self, table: SqlRelation, columns: Sequence[SqlColumn], exists: bool) -> None:
        """Write `columns` to a staging table and rename it to `table`, since MySQL cannot roll back DDL.

        If `table` already `exists`, the two are swapped atomically. Grants belong to a name, so they are preserved.
        """
        staging = SqlRelation(table.schema, f"latewood_{uuid4().hex}")
        drop_staging = f"DROP TABLE IF EXISTS {self.quote_identifier(staging)}"
        self.execute(drop_staging)  # Fails before anything is created, if the user could not remove it.
        character_sets = self.fetch_values(
            "SELECT default_character_set_name FROM information_schema.schemata WHERE schema_name = %s", (table.schema,)
        )
        # Naming the schema's own character set would reset its collation, which joins depend on.
        self.create_table(staging, columns, "" if character_sets == ["utf8mb4"] else "CHARACTER SET utf8mb4")
        try:
            self.insert_rows(staging, columns)
            if exists:
                self._swap_tables(table, staging)
            else:
                self.execute(f"RENAME TABLE {self.quote_identifier(staging)} TO {self.quote_identifier(table)}")
        except BaseException:
            self.execute(drop_staging)
            raise

    def _swap_tables(self, table: SqlRelation, staging: SqlRelation) -> None:
        """Give `staging` the name of `table` atomically and drop the old rows, or else restore both names."""
        from sqlalchemy import exc

        table_name = self.quote_identifier(table)
        staging_name = self.quote_identifier(staging)
        backup_name = self.quote_identifier(SqlRelation(staging.schema, f"{staging.name}_old"))
        self.execute(f"RENAME TABLE {table_name} TO {backup_name}, {staging_name} TO {table_name}")
        try:
            self.execute(f"DROP TABLE {backup_name}")
        except exc.DBAPIError:  # For example, a table that this user cannot see has a foreign key to it.
            self.execute(f"RENAME TABLE {table_name} TO {staging_name}, {backup_name} TO {table_name}")
            raise


def _widen_float_columns(query: str, float_mask: Sequence[bool]) -> str:
    """Rewrite `query` to return the columns in `float_mask` as DOUBLE.

    A union with an empty result changes their types without naming any column.
    """
    tokens = list_outer_tokens(tokenize_sql(query, "mysql"))
    keywords = [token.keyword for token in tokens]
    # MariaDB does not allow a WITH clause inside the parentheses.
    body_offset = 0
    if keywords[0] == "with" and "select" in keywords:
        body_offset = tokens[keywords.index("select") - 1].end_offset
    if "order" in keywords and not {"limit", "fetch"}.intersection(keywords):
        query += f" LIMIT {_MAX_ROW_LIMIT}"  # Without a limit, the server ignores the order of a subquery.
    with_clause = query[:body_offset]
    body = query[body_offset:]
    typed_literals = ", ".join("0e0" if is_float else "NULL" for is_float in float_mask)
    return f"{with_clause} ({body}) UNION ALL (SELECT {typed_literals} FROM DUAL WHERE FALSE)"


def _round_to_shortest_decimal(column: pl.Series) -> pl.Series:
    """Replace each non-integer with the shortest decimal that is the same float32, such as 0.1. Integers stay exact."""
    values = column.cast(pl.Float64)
    shortest = values.cast(pl.Float32).cast(pl.String).cast(pl.Float64)
    return values.zip_with(values == values.round(), shortest)


def _build_tls_arguments(parameters: dict[str, str]) -> dict[str, Any]:
    """Translate `ssl-mode` and the other TLS `parameters` of a URL to PyMySQL's arguments."""
    tls_options = {key: parameters[name] for name, key in _TLS_OPTION_KEYS.items() if name in parameters}
    has_authority = "ca" in tls_options or "capath" in tls_options
    mode = _resolve_ssl_mode(parameters, has_tls_options=bool(tls_options), has_authority=has_authority)
    if mode not in _SSL_MODES:
        raise make_unknown_name_error("ssl-mode", mode, _SSL_MODES)
    if mode == "DISABLED":
        return {"ssl_disabled": True}
    if mode == "PREFERRED" and not tls_options:
        return {}
    if mode == "VERIFY_IDENTITY" and not has_authority:  # PyMySQL would not check the host name.
        raise LatewoodError(
            "ssl-mode=VERIFY_IDENTITY needs a certificate authority.", "Add ssl-ca=FILE to the URL's parameters."
        )
    verification = {"verify_mode": mode.startswith("VERIFY"), "check_hostname": mode == "VERIFY_IDENTITY"}
    return {"ssl": {**tls_options, **verification}}


def _resolve_ssl_mode(parameters: dict[str, str], *, has_tls_options: bool, has_authority: bool) -> str:
    """Return the `ssl-mode` in `parameters`, or else the mode that the other TLS parameters imply."""
    if "ssl_mode" in parameters:
        return parameters["ssl_mode"].upper().replace("-", "_")
    flags = {
        name: parameters[name].lower() not in ("0", "false", "no", "off") for name in _TLS_FLAGS if name in parameters
    }
    if flags.get("ssl_disabled") or flags.get("ssl") is False:
        return "DISABLED"
    if flags.get("ssl_verify_identity") or (has_authority and flags.get("ssl_check_hostname", True)):
        return "VERIFY_IDENTITY"
    if flags.get("ssl_verify_cert") or has_authority:
        return "VERIFY_CA"
    return "REQUIRED" if has_tls_options or flags.get("ssl") else "PREFERRED"


def _build_converters() -> dict[Any, Any]:
    """Return PyMySQL's converters, changed to decode BIT as an integer and an invalid date (0000-00-00) as null."""
    from pymysql.constants import FIELD_TYPE
    from pymysql.converters import conversions

    def make_nullable(decode: Callable[[str], Any]) -> Callable[[str], Any]:
        def decode_or_null(text: str) -> Any:
            value = decode(text)
            return None if isinstance(value, str) else value  # PyMySQL returns an invalid date as its text.

        return decode_or_null

    converters: dict[Any, Any] = {**conversions, FIELD_TYPE.BIT: int.from_bytes}
    for field_type in (FIELD_TYPE.DATE, FIELD_TYPE.DATETIME, FIELD_TYPE.TIMESTAMP):
        converters[field_type] = make_nullable(converters[field_type])
    return converters
