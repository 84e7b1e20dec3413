"""A small table of daily sales, for tests that need a model that trains quickly."""

import numpy as np
import polars as pl

# Keyword arguments of `train`.
SMALL_FOREST = {"time": "day", "model": "forest", "trees": 5}


def make_shop_sales(row_count=500, seed=0):
    """Return one row per day. "sold" depends on the other columns, with noise of standard deviation 2."""
    rng = np.random.default_rng(seed)
    size = rng.uniform(1, 9, row_count)
    price = rng.uniform(1, 5, row_count)
    kind = rng.choice(["a", "b", "c"], row_count)
    sold = 20 + 2 * size + 4 * np.sin(3 * size) - 2 * price + 3 * (kind == "a") + rng.normal(0, 2, row_count)
    day = np.datetime64("2020-01-01") + np.arange(row_count)
    return pl.DataFrame({"day": day, "size": size, "price": price, "kind": kind, "sold": sold})


def binarize_sales(frame):
    """Replace "sold" with the classes "hit" and "miss"."""
    return frame.with_columns(sold=pl.when(pl.col("sold") > 28).then(pl.lit("hit")).otherwise(pl.lit("miss")))
