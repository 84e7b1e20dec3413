"""Fixtures that provide a database of each dialect."""

import pytest

from tests.database_servers import mysql, postgresql  # noqa: F401


@pytest.fixture(params=["sqlite", "duckdb", "postgresql", "mysql"])
def database(request, tmp_path):
    """The path of a new database file, or the URL of a server. Tests share a server, so table names must be unique."""
    is_file = request.param in ("sqlite", "duckdb")
    return str(tmp_path / f"shop.{request.param}") if is_file else request.getfixturevalue(request.param)
