"""Small synthetic tables for the integration tests, one for each way to order and identify rows.

The target is linear in the inputs, so its noise-free value is known. To cover a new type of table, add a builder to
`SCENARIOS`. To cover a new option, add it to `OPTIONS` in integration/test_option_pairs.py.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

FIRST_DAY = np.datetime64("2021-01-04")
NOISE_STD = 3.0  # The standard deviation of the target's noise.
ORDER_COUNT = 550
# Options of `train` under which the search and the fit take a fraction of a second.
SMALL_MODEL = {"trees": 8, "most_rounds": 30, "boosting_rate": 0.25, "boosting_leaves": 8, "threads": 1}


@dataclass(frozen=True)
class Scenario:
    """A table in time order, and the options with which to train on it.

    Attributes:
        rows: The table, with the target `units`, the inputs `shop`, `price` and `grade`, and the sample weight
            `importance`. If it has dates, `day` is the row's time and `settled` is when its label became available.
        expected_units: The mean of each row's target, without noise.
        periods: Each row's period index, from 0.
        options: Keyword arguments of `train` that describe the table.
        key: The columns that identify a row. Empty if rows have no key.
    """

    rows: pl.DataFrame
    expected_units: np.ndarray
    periods: np.ndarray
    options: dict = field(default_factory=dict)
    key: tuple[str, ...] = ()

    @property
    def is_panel(self):
        return "entity" in self.options


def generate_rows(rng, periods, shop_indices, period_days):
    """Return a table with one row for each element of `periods` and `shop_indices`, and its noise-free target."""
    row_count = len(periods)
    dates = FIRST_DAY + (period_days * periods).astype("m8[D]")
    prices = rng.uniform(5, 10, row_count).round(2)
    grades = rng.integers(3, size=row_count)
    expected_units = 90.0 + 15 * shop_indices - 5 * prices + 4 * grades
    rows = pl.DataFrame(
        {
            "day": dates,
            "shop": np.char.add("shop ", shop_indices.astype(str)),
            "price": prices,
            "grade": np.array(["basic", "plus", "top"])[grades],
            "importance": rng.choice([0.5, 1.0, 2.0], row_count),
            "settled": dates + rng.integers(1, 6, row_count).astype("m8[D]"),
            "units": (expected_units + rng.normal(0, NOISE_STD, row_count)).round(1),
        }
    )
    return rows, expected_units


def build_panel(seed):
    """Return a panel, a set of time series on one schedule, with one row for each of 5 shops and 110 weeks."""
    periods, shop_indices = np.indices((110, 5)).reshape(2, -1)
    rows, expected_units = generate_rows(np.random.default_rng(seed), periods, shop_indices, period_days=7)
    options = {"time": "day", "entity": "shop", "horizon": "4w"}
    return Scenario(rows, expected_units, periods, options, key=("shop", "day"))


def build_orders(seed, options, key=(), dropped_columns=()):
    """Return a scenario of about 5 orders on each of 110 days. A shop may have several orders on one day."""
    rng = np.random.default_rng(seed)
    periods = np.sort(rng.integers(110, size=ORDER_COUNT))
    shop_indices = rng.integers(5, size=ORDER_COUNT)
    rows, expected_units = generate_rows(rng, periods, shop_indices, period_days=1)
    if "order_id" in key:
        order_numbers = rng.permutation(9000)[:ORDER_COUNT]
        rows = rows.with_columns(order_id=pl.Series([f"A{number}" for number in order_numbers]))
    return Scenario(rows.drop(dropped_columns), expected_units, periods, options, key)


# Each builder takes a seed and returns a `Scenario`.
SCENARIOS = {
    "panel": build_panel,
    "declared id": lambda seed: build_orders(seed, {"time": "day", "id": "order_id"}, ("order_id",)),
    "inferred id": lambda seed: build_orders(seed, {"time": "day"}, ("order_id", "day")),
    "no key": lambda seed: build_orders(seed, {"time": "day"}),
    "row order": lambda seed: build_orders(
        seed, {"time_order": True, "id": "order_id"}, ("order_id",), dropped_columns=("day", "settled")
    ),
    "no time": lambda seed: build_orders(
        seed, {"no_time": True, "id": "order_id"}, ("order_id",), dropped_columns=("day", "settled")
    ),
}


def make_shop_lookup():
    """Return a related table with one row per shop and no dates."""
    return pl.DataFrame({"shop": [f"shop {index}" for index in range(5)], "floor_area": [80, 130, 170, 240, 260]})


def make_visit_log(seed=0, day_count=800):
    """Return a related table of visits on random dates, from 20 days before `FIRST_DAY` to `day_count` days after."""
    rng = np.random.default_rng(seed)
    row_count = 2 * day_count
    return pl.DataFrame(
        {
            "shop": np.char.add("shop ", rng.integers(5, size=row_count).astype(str)),
            "visited": FIRST_DAY + np.sort(rng.integers(-20, day_count, row_count)).astype("m8[D]"),
            "minutes": rng.gamma(4, 5, row_count).round(1),
        }
    )


def get_unused_columns(rows, options):
    """Return the sample weight and label date columns of `rows` that `options` does not use, for the caller to drop."""
    # `known_at` is the option that names the column with the time at which each label became available.
    option_by_column = {"importance": options.get("weight"), "settled": options.get("known_at")}
    return [name for name, option in option_by_column.items() if name in rows.columns and not option]


def to_classes(rows):
    """Return `rows` with a binary target: "high" if `units` is above about the mean of its shop, otherwise "low"."""
    shop_index = pl.col("shop").str.tail(1).cast(int)
    is_high = pl.col("units") - 14 * shop_index > 58
    return rows.with_columns(units=pl.when(is_high).then(pl.lit("high")).otherwise(pl.lit("low")))
