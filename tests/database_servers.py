"""Pytest fixtures that run PostgreSQL and MariaDB servers on loopback, each in a temporary directory."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

sqlalchemy = pytest.importorskip("sqlalchemy")

PASSWORD = "s3cr3t-word"
START_TIMEOUT_SECONDS = 120
# Keyword arguments for `Popen` and `chown`. The servers refuse to run as root.
USER_ARGUMENTS = {"user": "nobody"} if os.name == "posix" and os.geteuid() == 0 else {}
DRIVER_BY_SCHEME = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}


class ServerStartError(Exception):
    """A server's setup failed, or it did not accept connections in time."""


def run_sql(database, *statements):
    """Commit each statement on a connection that latewood has not configured, and return the last one's rows."""
    if "://" in database:
        url = sqlalchemy.make_url(database)
        url = url.set(drivername=DRIVER_BY_SCHEME[url.drivername])
    else:
        url = sqlalchemy.URL.create(Path(database).suffix[1:], database=database)
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
            rows = [tuple(row) for row in result] if result.returns_rows else []
            connection.commit()
    return rows


@contextmanager
def run_server(setup_command, server_command, url_template, stop_signal, files):
    """Start a server, yield its URL, and stop it. If it does not start, skip the test, or fail it in CI.

    Args:
        setup_command: Initializes the data directory.
        server_command: Runs the server in the foreground.
        url_template: The server's URL. `{directory}` and `{port}` are substituted in it and in both commands.
        stop_signal: The signal that shuts the server down.
        files: The contents of the files to create in the temporary directory, by name.
    """
    with tempfile.TemporaryDirectory() as directory:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            free_port = listener.getsockname()[1]
        substitutions = {"directory": directory, "port": free_port}
        url = url_template.format(**substitutions)
        if USER_ARGUMENTS:
            shutil.chown(directory, **USER_ARGUMENTS)
        for name, text in files.items():
            Path(directory, name).write_text(text)
        log_path = Path(directory, "server.log")
        with log_path.open("w") as log:

            def start_process(command):
                arguments = [str(argument).format(**substitutions) for argument in command]
                return subprocess.Popen(arguments, cwd=directory, stdout=log, stderr=log, **USER_ARGUMENTS)

            try:
                if start_process(setup_command).wait():
                    raise ServerStartError
                with start_process(server_command) as server:
                    try:
                        wait_until_ready(server, url)
                        yield url
                    finally:
                        server.send_signal(stop_signal)
            except ServerStartError:
                fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
                fail_or_skip(f"{server_command[0]} is installed but did not start:\n{log_path.read_text()}")


def wait_until_ready(server, url):
    """Poll `url` until it answers a query. Raise `ServerStartError` on timeout or if the `server` process exits."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return run_sql(url, "select 1")
        except sqlalchemy.exc.DBAPIError:
            time.sleep(0.1)
    raise ServerStartError


@pytest.fixture(scope="package")
def postgresql():
    """The URL of a PostgreSQL server, for the superuser `ann`."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    setup_command = [initdb, "-D", "data", "-U", "ann", "--pwfile=password", "--auth=password"]
    setup_command += ["--encoding=UTF8", "--locale=C", "--no-sync"]
    executable = Path(initdb).resolve().with_name("postgres")
    # -k "" disables the Unix socket, and -F disables fsync.
    server_command = [executable, "-D", "data", "-h", "127.0.0.1", "-p", "{port}", "-k", "", "-F"]
    url_template = f"postgresql://ann:{PASSWORD}@127.0.0.1:{{port}}/postgres"
    with run_server(setup_command, server_command, url_template, signal.SIGINT, {"password": PASSWORD}) as url:
        yield url


@pytest.fixture(scope="package")
def mysql():
    """The URL of a MySQL or MariaDB server. Its database is in Latin-1, to test that writes preserve Unicode."""
    search_path = os.environ.get("PATH", "") + os.pathsep + "/usr/sbin"
    executable = shutil.which("mysqld", path=search_path) or shutil.which("mariadbd", path=search_path)
    if not executable:
        pytest.skip("neither MariaDB nor MySQL is installed")
    options = ["--no-defaults", "--datadir={directory}/data", "--tmpdir={directory}"]
    if Path(executable).resolve().name == "mariadbd":
        options.append("--innodb-log-file-size=8M")
        setup_command = ["mariadb-install-db", *options, "--skip-test-db"]
    else:
        setup_command = [executable, *options, "--initialize-insecure"]
    server_command = [executable, *options, "--bind-address=127.0.0.1", "--port={port}", "--socket={directory}/socket"]
    server_command += ["--loose-mysqlx=OFF", "--innodb-flush-log-at-trx-commit=0", "--init-file={directory}/start.sql"]
    statements = [
        "create database shop character set latin1;",
        f"create user ann identified by '{PASSWORD}';",
        "grant all on *.* to ann with grant option;",
    ]
    url_template = f"mysql://ann:{PASSWORD}@127.0.0.1:{{port}}/shop"
    files = {"start.sql": "\n".join(statements)}
    with run_server(setup_command, server_command, url_template, signal.SIGTERM, files) as url:
        yield url
