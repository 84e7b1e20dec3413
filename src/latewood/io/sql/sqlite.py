"""The database session for SQLite, through the standard library's driver."""

import sqlite3

from latewood.io.sql.session import FileDatabaseSession, SqlRelation


class SqliteSession(FileDatabaseSession):
    """A transaction on a SQLite file, whose only schema is `main`."""

    dialect = "sqlite"
    driver = "sqlite"
    driver_module = "sqlite3"
    relations_query = """
        SELECT 'main', name, type = 'table' FROM sqlite_master
        WHERE type IN ('table', 'view') AND substr(name, 1, 7) <> 'sqlite_'"""
    schemas_query = "SELECT 'main'"
    search_path_query = "SELECT 'main'"

    def configure_connection(self, read_only: bool) -> None:
        """Disable writes if `read_only`. Otherwise begin a transaction, or CREATE and DROP would commit at once."""
        self.execute("PRAGMA query_only = ON" if read_only else "BEGIN IMMEDIATE")

    def find_referenced_tables(self, query: str) -> set[SqlRelation]:
        """Return the tables that `query` reads, according to SQLite's authorizer callback and the query's bytecode."""
        referenced_names: set[str] = set()

        def record_read(action: int, table_name: str | None, *_: str | None) -> int:
            if action == sqlite3.SQLITE_READ and table_name:
                referenced_names.add(self.normalize_identifier(table_name))
            return sqlite3.SQLITE_OK

        self.connection.connection.driver_connection.set_authorizer(record_read)
        # The authorizer is not called for a table whose only used columns are those of a USING or NATURAL join.
        # In the bytecode, the operand P2 of OpenRead is the root page of a table or of one of its indexes.
        instructions = self.execute(f"EXPLAIN {query}")
        root_pages = {instruction.p2 for instruction in instructions if instruction.opcode == "OpenRead"}
        rows = self.execute("SELECT tbl_name, rootpage FROM sqlite_master WHERE type <> 'trigger'").all()
        return {
            SqlRelation("main", name)
            for name, root_page in rows
            if root_page in root_pages or self.normalize_identifier(name) in referenced_names
        }

    def list_dependent_tables(self, table: SqlRelation) -> list[str]:
        """Return the names of the other tables that have a foreign key to `table`."""
        return self.fetch_values(
            """SELECT DISTINCT child.name FROM sqlite_master AS child, pragma_foreign_key_list(child.name) AS reference
            WHERE child.type = 'table' AND reference."table" = ? COLLATE NOCASE AND child.name <> ?""",
            (table.name, table.name),
        )
