"""Opening of a database session, and conversion of driver errors to errors that contain no password."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from latewood.core.errors import LatewoodError, make_missing_extra_error
from latewood.core.passwords import redact_passwords
from latewood.io.sql.duckdb import DuckdbSession
from latewood.io.sql.mysql import MysqlSession
from latewood.io.sql.postgresql import PostgresqlSession
from latewood.io.sql.session import DatabaseSession
from latewood.io.sql.sqlite import SqliteSession
from latewood.io.sql.urls import is_url, parse_database_url

_SESSION_TYPES: dict[str, type[DatabaseSession]] = {
    session_type.dialect: session_type
    for session_type in (SqliteSession, DuckdbSession, PostgresqlSession, MysqlSession)
}


@contextmanager
def open_session(database: str | Path, read_only: bool) -> Iterator[DatabaseSession]:
    """Connect to a database and yield a session that runs one transaction.

    Args:
        database: A URL or a file. A missing file is created, unless `read_only`.
        read_only: Whether the transaction may only read. Otherwise, it commits if the block raises no exception.

    Raises:
        LatewoodError: If the driver is not installed, the file to read is missing, or the database reports an error.
    """
    url = parse_database_url(database)
    from sqlalchemy import NullPool, create_engine, exc

    session_type = _SESSION_TYPES[url.drivername]
    if find_spec(session_type.driver_module) is None:
        raise make_missing_extra_error("database")
    is_new_file = session_type.is_file and not Path(url.database).exists()
    if is_new_file and read_only:
        raise LatewoodError(f'there is no file "{url.database}".', "Check the path.")
    driver_url, driver_arguments = session_type.get_connect_arguments(
        url.set(drivername=session_type.driver), read_only
    )
    try:
        connection = create_engine(driver_url, poolclass=NullPool, connect_args=driver_arguments).connect()
    except (exc.SQLAlchemyError, ValueError, TypeError, OSError) as error:  # Drivers differ in what they raise.
        raise _convert_driver_error(error, database, url, read_only) from None
    try:
        with connection:
            session = session_type(connection)
            session.configure_connection(read_only)
            yield session
            if not read_only:
                connection.commit()
    except BaseException as error:
        if is_new_file:
            _remove_new_file(url)
        if isinstance(error, exc.SQLAlchemyError):
            raise _convert_driver_error(error, database, url, read_only) from None
        raise


def _remove_new_file(url: Any) -> None:
    """Remove the file that a failed write created, unless another SQLite writer has committed to it meanwhile."""
    path = Path(url.database)
    if path.exists() and (url.drivername == "duckdb" or not path.stat().st_size):
        path.unlink()


def _convert_driver_error(error: Exception, database: str | Path, url: Any, read_only: bool) -> LatewoodError:
    """Return an error with the first line of the driver's message, in which the passwords of `url` are redacted."""
    driver_error = getattr(error, "orig", None) or error
    message = str(driver_error).strip().partition("\n")[0]
    for password in filter(None, (url.password, *url.normalized_query.get("password", ()))):
        message = message.replace(password, "***")
    database_label = f'"{redact_passwords(database)}"' if is_url(database) or not read_only else "the database"
    return LatewoodError(
        f"{database_label} answered: {message}",
        "Check the address, the password, your privileges and any query. Nothing was changed.",
    )
