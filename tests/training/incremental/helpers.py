"""Datasets, plans and assertions for the tests of incremental updates."""

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.relational.joined_dataset import get_source_partitions

FIRST_DAY = np.datetime64("2022-01-03")
ORDER_PLAN = lw.Plan("total", time="day", means=(("shop",),), weight="weight", horizon_days=10, trees=3)
PANEL_PLAN = lw.Plan("units", time="week", entity="shop", history="baseline", horizon_days=28, trees=5)
FAST_OPTIONS = {"trees": 8, "model": "forest", "threads": 1, "test": 0}
START_TIME = np.datetime64("2023-01-02T00:00:00", "ms")
STORED_COUNT = 500  # Of the timestamped orders, those that a run is trained on.


def make_orders(row_count=600):
    """Return ten orders a day, in time order, whose total depends on the shop."""
    generator = np.random.default_rng(0)
    shops = generator.integers(4, size=row_count)
    return pl.DataFrame(
        {
            "order_id": 5000 + generator.permutation(row_count),
            "day": FIRST_DAY + (np.arange(row_count) // 10).astype("m8[D]"),
            "shop": np.char.add("shop ", shops.astype(str)),
            "size": generator.random(row_count) / 3,
            "weight": np.ones(row_count),
            "total": 50 + 10 * shops + generator.normal(0, 3, row_count),
        }
    )


def make_panel(shop_count=12, week_count=70):
    """Return weekly units for each shop, sorted by week. They depend on the shop and the price."""
    generator = np.random.default_rng(0)
    weeks, shops = np.indices((week_count, shop_count)).reshape(2, -1)
    prices = generator.uniform(5, 10, len(weeks)).round(2)
    return pl.DataFrame(
        {
            "week": FIRST_DAY + (7 * weeks).astype("m8[D]"),
            "shop": np.char.add("s", shops.astype(str)),
            "price": prices,
            "units": 100 + 10 * shops - 3 * prices + generator.normal(0, 4, len(weeks)),
        }
    )


ORDERS = make_orders()
KEYLESS = ORDERS.drop("order_id")
PANEL = make_panel()


def get_weeks(start, stop):
    """Return the rows of `PANEL`, which has 12 shops, for the week indices from `start` up to `stop`."""
    return PANEL[12 * start : 12 * stop]


def train_run(rows, plan, **options):
    return lw.train(rows, plan=plan, threads=1, **options)


def update_counts(run, rows, **options):
    """Update `run` with `rows`, and return the numbers of added and corrected rows."""
    result = lw.update(run, rows, threads=1, **options)
    return result.rows, result.corrected


def assert_stored(run, expected):
    """Assert that `run` stores exactly the `expected` rows, in any order."""
    columns = [name for name in ("order_id", "size", "price", "total", "units") if name in expected.columns]
    dataset = run.datasets.development_set
    frame = dataset.frame
    if dataset.is_sample:
        store = get_source_partitions(dataset).store
        frame = pl.concat(map(store.read_shard, range(store.shard_count)))
    assert_frame_equal(frame.select(columns), expected.select(columns), check_row_order=False, check_dtypes=False)


def assert_same_predictions(first, second, rows):
    assert_frame_equal(first.predict(rows, interval=0.9), second.predict(rows, interval=0.9), check_exact=True)


def add_to_value(rows, column, row_index, amount):
    return rows.with_columns(
        pl.when(pl.int_range(pl.len()) == row_index).then(pl.col(column) + amount).otherwise(column).alias(column)
    )


def postdate_row(rows, row_index, day_count):
    """Return `rows` with the day of one row moved `day_count` days ahead."""
    return add_to_value(rows, "day", row_index, pl.duration(days=day_count))


def make_timestamped_orders(row_count=600):
    """Return orders with serial ids and times to the second, whose price depends on their size."""
    generator = np.random.default_rng(0)
    size = generator.normal(10, 3, row_count).round(3)
    seconds = np.sort(generator.integers(0, 300 * 86_400, row_count))
    return pl.DataFrame(
        {
            "order_id": np.arange(row_count) + 10_000,
            "placed": START_TIME + seconds.astype("timedelta64[s]"),
            "shop": generator.choice(list("ABCDE"), row_count),
            "size": size,
            "price": (50 + 3 * size + generator.normal(0, 5, row_count)).round(2),
        }
    )


def make_sparse_sales():
    """Return 61 weeks of 8 shops, in which most targets are 0. Row 479 is the last shop's next-to-last week."""
    weeks = START_TIME + np.repeat(np.arange(61), 8).astype("timedelta64[W]")
    units = np.random.default_rng(0).poisson(0.6, len(weeks))
    units[:8] = 1
    units[-16:] = [1, 0, 2, 0, 1, 0, 1, 1, 2, 1, 1, 0, 0, 0, 0, 0]
    return pl.DataFrame({"week": weeks, "shop": list("ABCDEFGH") * 61, "units": units})


def replace_value(frame, column, index, value):
    return frame.with_columns(frame[column].clone().scatter(index, value))


def count_stored_rows(run_directory):
    return pl.read_parquet(run_directory / "rows.parquet").height
