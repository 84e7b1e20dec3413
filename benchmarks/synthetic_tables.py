"""Generate raw tables for the benchmarks. Every main table has a `day` column and a `target` column."""

from collections.abc import Iterator

import numpy as np
import polars as pl

NUMERIC_COLUMN_COUNTS = {"numbers": 28, "mixed": 6, "wide": 498, "text": 3, "classes": 14}
NOISE_STD = 1.0  # The irreducible RMSE of `generate_customer_batches`.
BATCH_ROW_COUNT = 1_000_000
HOURS_PER_WEEK = 168


def make_sales(row_count: int) -> tuple[pl.DataFrame, dict[str, pl.DataFrame]]:
    """Return weekly sales by store and item, and two related tables: an item lookup, and five visits per sales row."""
    rng = np.random.default_rng(0)
    week_count = 100
    visit_count = 5 * row_count
    start_date = np.datetime64("2020-01-06")
    week, series = np.divmod(np.arange(row_count), row_count // week_count)
    store, item = np.divmod(series, int(np.sqrt(row_count // week_count)))
    price = rng.uniform(1, 3, row_count).round(2)
    item_size = rng.normal(size=row_count)
    visit_store = rng.integers(0, store.max() + 1, visit_count)
    visit_hour = rng.integers(0, week_count * HOURS_PER_WEEK, visit_count)
    # A latent variable per week and store, which the duration of the previous week's visits reveals.
    interest = rng.normal(size=(week_count + 1, store.max() + 1))
    log_demand = item_size[item] / 2 + interest[week, store] / 4 + np.sin(week / 8.3) / 3 - price / 4
    item_names = np.char.add("item ", item.astype(str))
    sales = {"day": start_date + 7 * week, "store": store, "item": item_names, "price": price}
    items = {"item": item_names[: item.max() + 1], "size": item_size[: item.max() + 1].round(2)}
    visit_interest = interest[visit_hour // HOURS_PER_WEEK + 1, visit_store]
    visits = {
        "store": visit_store,
        "seen": (start_date + visit_hour.astype("timedelta64[h]")).astype("datetime64[us]"),
        "minutes": (10 + visit_interest + rng.normal(size=visit_count)).round(1),
        "page": rng.choice(["home", "offer", "basket"], visit_count),
    }
    sales["target"] = rng.poisson(50 * np.exp(log_demand))
    return pl.DataFrame(sales), {"items": pl.DataFrame(items), "visits": pl.DataFrame(visits)}


def make_table(shape: str, row_count: int, seed: int = 0) -> pl.DataFrame:
    """Return eight years of rows in time order.

    Args:
        shape: `numbers` (30 columns), `mixed` (53, mostly sparse categories), `wide` (500), `text` (free text, and
            labels that contain numbers) or `classes` (a target with 30 classes).
        row_count: The number of rows.
        seed: The seed for the rows. The effect of each category does not depend on it.
    """
    rng = np.random.default_rng(seed)
    years = np.sort(rng.uniform(0, 8, row_count))
    numeric_columns = [rng.normal(size=row_count).round(4) for _ in range(NUMERIC_COLUMN_COUNTS[shape])]
    columns = {f"x{index}": pl.Series(values) for index, values in enumerate(numeric_columns)}
    signal = np.sin(2 * numeric_columns[0]) + numeric_columns[1] * numeric_columns[2] / 2 + years / 8

    def add_categorical(
        name: str, level_count: int, density: float = 1.0, template: str = "{name} {level}"
    ) -> np.ndarray:
        """Add a column whose non-missing fraction is `density`, and return its effect on each row."""
        codes = (level_count * rng.random(row_count) ** 2).astype(int)
        labels = pl.Series([template.format(name=name, level=level) for level in range(level_count)])
        is_present = rng.random(row_count) < density
        columns[name] = labels.gather(codes).set(pl.Series(~is_present), None)
        return np.random.default_rng(level_count).normal(size=level_count)[codes] * is_present

    if shape in ("mixed", "classes"):
        signal += add_categorical("model", 3000) / 2 + add_categorical("state", 50) / 4
    if shape == "mixed":
        for index in range(43):
            signal += add_categorical(f"option{index}", 3 + index % 9, 0.1 + index % 5 / 8) * (index % 6 == 0) / 3
    if shape == "text":
        signal += add_categorical("size", 200, 0.9, "Loader - {level} to 2{level} Horsepower") / 2
        vocabulary = pl.Series(["".join(rng.choice(list("abcdefghij"), 6)) for _ in range(2000)])
        for name, word_count in (("title", 4), ("review", 20)):
            word_indices = (2000 * rng.random((word_count, row_count)) ** 4).astype(int)
            words = [vocabulary.gather(indices) for indices in word_indices]
            columns[name] = pl.select(pl.concat_str(words, separator=" ")).to_series()
            signal += (word_indices == 1).any(axis=0) / 2
    signal += rng.normal(size=row_count) / 3
    if shape == "classes":
        ranks = signal.argsort().argsort()
        target = np.char.add("c", (ranks * 30 // row_count).astype(str))
    else:
        target = (100 * np.exp(signal / 3)).round(2)
    days = np.datetime64("2015-01-01") + (years * 365).astype("timedelta64[D]")
    return pl.DataFrame({"day": days, **columns, "target": target})


def generate_customer_batches(row_count: int, customer_count: int, column_count: int) -> Iterator[pl.DataFrame]:
    """Yield three years of rows in time order. Customer effects have twice the standard deviation of the noise."""
    customer_effects = np.random.default_rng(customer_count).normal(size=customer_count)
    shop_effects = np.random.default_rng(200).normal(size=200)
    for start in range(0, row_count, BATCH_ROW_COUNT):
        rng = np.random.default_rng(start)
        batch_size = min(BATCH_ROW_COUNT, row_count - start)
        customer = rng.integers(customer_count, size=batch_size)
        shop = rng.integers(len(shop_effects), size=batch_size)
        x = rng.normal(size=(column_count - 4, batch_size)).round(3)
        signal = 2 * customer_effects[customer] + shop_effects[shop] / 2 + x[0] + np.sin(2 * x[1]) + x[2] * x[3] / 2
        days = (start + np.arange(batch_size)) * 1095 // row_count
        yield pl.DataFrame(
            {
                "day": np.datetime64("2021-01-01") + days.astype("timedelta64[D]"),
                "customer": customer,
                "shop": "shop " + pl.Series(shop).cast(pl.String),
                **{f"x{index}": values for index, values in enumerate(x)},
                "target": signal + NOISE_STD * rng.normal(size=batch_size),
            }
        )
