"""Sample data and query helpers for the database tests."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from latewood.io.options import ReadOptions
from latewood.io.sql.tables import read_database
from tests.database_servers import run_sql


def read_frame(database, **options):
    """Read the `table` or `query` in `options` through latewood, as one frame."""
    return pl.concat(read_database(database, ReadOptions(**options)))


def read_rows(database, query):
    """Read the result of `query` through latewood, as a list of tuples."""
    return [row for chunk in read_database(database, ReadOptions(query=query)) for row in chunk.rows()]


def add_url_parameter(url, parameter):
    return f"{url}{'&' if '?' in url else '?'}{parameter}"


def get_dialect(database):
    return database.partition(":")[0] if "://" in database else Path(database).suffix[1:]


def list_staging_tables(database):
    """Return the names of any temporary tables that a write has left in `database`."""
    if get_dialect(database) == "sqlite":
        query = "select name from sqlite_master"
    else:
        query = "select table_name from information_schema.tables"
    return [name for (name,) in run_sql(database, query) if name.startswith("latewood_")]


def make_sales(row_count=200):
    """Return one sale per day, whose `total` depends on its `size` and on the parity of its zero-padded `shop` code."""
    generator = np.random.default_rng(0)
    shop_ids = generator.integers(0, 9, row_count)
    sizes = generator.random(row_count)
    return pl.DataFrame(
        {
            "sold": [date(2020, 1, 1) + timedelta(day) for day in range(row_count)],
            "shop": [f"00{shop_id}" for shop_id in shop_ids],
            "size": sizes,
            "total": 5 * sizes + shop_ids % 2 * 3 + generator.normal(size=row_count),
        }
    )
