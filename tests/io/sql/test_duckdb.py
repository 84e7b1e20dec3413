"""Tests of the behavior that is specific to DuckDB."""

import subprocess
import sys

from tests.database_servers import run_sql

PRINT_TIME_ZONE_SCRIPT = """
import sys
from latewood.io.options import ReadOptions
from latewood.io.sql.tables import read_database

print(next(read_database(sys.argv[1], ReadOptions()))["sold"].dtype.time_zone)
"""


def test_read_ignores_machine_time_zone(tmp_path, monkeypatch):
    database = str(tmp_path / "zoned.duckdb")
    run_sql(database, "create table sales as select timestamptz '2024-01-01 00:00+00' as sold")
    monkeypatch.setenv("TZ", "Asia/Tokyo")  # Takes effect only in a new process.
    output = subprocess.check_output([sys.executable, "-c", PRINT_TIME_ZONE_SCRIPT, database], text=True)
    assert output.strip() == "UTC"
