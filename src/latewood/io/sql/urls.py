"""Detection and parsing of the URLs and file paths that identify a database."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from latewood.core.errors import LatewoodError, make_missing_extra_error
from latewood.core.passwords import is_connection_string, redact_passwords

FILE_DIALECTS = ("sqlite", "duckdb")  # Those whose database is one local file.

_URL_PREFIX = re.compile(r"[A-Za-z][\w+]+://|(?i:jdbc:)")
# The part of a password after an unescaped @ would be parsed as the host, and so appear in error messages.
_AT_SIGN_IN_PASSWORD = re.compile(r"(?is)(?:@|[?&]\w*(?:password|passwd)=).*@")
_DIALECT_BY_SUFFIX = {".sqlite": "sqlite", ".sqlite3": "sqlite", ".db": "sqlite", ".duckdb": "duckdb"}
_DIALECT_BY_SCHEME = {"postgresql": "postgresql", "postgres": "postgresql", "mysql": "mysql", "mariadb": "mysql"}
_HEADER_BYTE_COUNT = 64  # Enough for the magic bytes of both file formats.


def is_url(source: object) -> bool:
    """Return whether `source` is a string that starts with a URL scheme or with `jdbc:`."""
    return isinstance(source, str) and _URL_PREFIX.match(source) is not None


def detect_file_dialect(header: bytes) -> str | None:
    """Return `sqlite` or `duckdb` according to the magic bytes in `header`, the start of a file, or else None."""
    if header.startswith(b"SQLite format 3\0"):
        return "sqlite"
    return "duckdb" if header[8:12] == b"DUCK" and b"\0" in header else None


def is_database_file(path: Path) -> bool:
    """Return whether `path` is a SQLite or DuckDB file."""
    return detect_file_dialect(_read_header(path)) is not None


def is_database_location(name: str) -> bool:
    """Return whether `name` is a URL, or a path with the suffix of a database file."""
    return is_url(name) or Path(name).suffix.casefold() in _DIALECT_BY_SUFFIX


def _read_header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEADER_BYTE_COUNT)


def parse_database_url(database: str | Path) -> Any:
    """Convert a URL or a file path to a SQLAlchemy URL.

    Args:
        database: A URL, or the path of a SQLite or DuckDB file. The suffix decides for a missing or empty file.

    Returns:
        A `sqlalchemy.URL` whose `drivername` is `sqlite`, `duckdb`, `postgresql` or `mysql`. A path in it is absolute.

    Raises:
        LatewoodError: If `database` is malformed or unsupported, or SQLAlchemy is not installed.
    """
    if find_spec("sqlalchemy") is None:
        raise make_missing_extra_error("database")
    return _parse_url(str(database)) if is_url(database) else _build_file_url(database)


def _build_file_url(database: str | Path) -> Any:
    from sqlalchemy import URL

    path = Path(database).expanduser()
    if is_connection_string(path):
        raise _build_invalid_url_error(database)
    header = _read_header(path)
    dialect = detect_file_dialect(header) if header else _DIALECT_BY_SUFFIX.get(path.suffix.casefold())
    if dialect is None:
        raise LatewoodError(f'"{path}" is not a database.', "Give a .sqlite or .duckdb file, or a database's URL.")
    return URL.create(dialect, database=str(path.absolute()))


def _parse_url(text: str) -> Any:
    from sqlalchemy import exc, make_url

    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        url = None  # Raising here would chain the original error, which may contain the password.
    if url is None:
        raise _build_invalid_url_error(text)
    scheme = url.get_backend_name()
    if scheme in FILE_DIALECTS and url.database not in (None, "", ":memory:"):
        path = Path(str(url.database)).expanduser().absolute()
        return url.set(drivername=scheme, database=str(path))
    if scheme in _DIALECT_BY_SCHEME and not _AT_SIGN_IN_PASSWORD.search(text):
        return url.set(drivername=_DIALECT_BY_SCHEME[scheme])
    raise _build_invalid_url_error(text)


def _build_invalid_url_error(database: str | Path) -> LatewoodError:
    return LatewoodError(
        f'"{redact_passwords(database)}" is not the URL of a PostgreSQL or MySQL database.',
        "Write it like postgresql://user@host/name, with %40 for an @ in a password, or give a file.",
    )
