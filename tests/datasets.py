"""Seeded generators of synthetic tables, each with a known relation between its inputs and its target.

Tests and stored fixtures depend on the exact values, so the order of the random draws must not change.
"""

import numpy as np
import polars as pl


def draw_sorted_dates(rng, row_count, span):
    """Return `row_count` random dates in ascending order, within `span` days from 2018-01-01."""
    day_offsets = np.sort(rng.integers(0, span, row_count))
    return np.datetime64("2018-01-01") + day_offsets.astype("timedelta64[D]")


def make_auctions(row_count, seed=0, inflation=0.0, running_id=False, noise_columns=0, regime_change=False):
    """Return a regression table of machine sales over 5.5 years, with time column `sold` and target `price`.

    The log of the price is additive in `model`, `size`, `hours`, `power` and `state`, with noise of standard
    deviation 0.1. `hours` is missing in 5% of the rows.

    Args:
        row_count: The number of rows.
        seed: The random seed.
        inflation: The increase of the log price per year.
        running_id: Whether to add the column `sale id`, which increases with time.
        noise_columns: The number of columns to add that are independent of the target.
        regime_change: Whether the effect of `power` changes sign after 2.6 years.
    """
    rng = np.random.default_rng(seed)
    sale_dates = draw_sorted_dates(rng, row_count, 2000)
    model_codes = rng.integers(0, 30, row_count)
    size_codes = rng.integers(0, 3, row_count)
    hours = rng.gamma(4, 500, row_count).round()
    power = rng.normal(100, 20, row_count).round(1)
    state_codes = rng.integers(0, 4, row_count)

    elapsed_years = np.linspace(0, 5.5, row_count)
    power_sign = np.where(regime_change & (elapsed_years > 2.6), -1, 1)
    power_effect = power_sign * (power - 100) / 80
    log_prices = 9 + np.sin(model_codes) / 3 + size_codes / 3 - hours / 5000 + power_effect + state_codes / 8
    log_prices += inflation * elapsed_years

    columns = {
        "sold": sale_dates,
        "model": np.char.add("M", model_codes.astype(str)),
        "size": np.array(["Small", "Medium", "Large"])[size_codes],
        "hours": np.where(rng.random(row_count) < 0.05, np.nan, hours),
        "power": power,
        "state": np.array(["Ohio", "São Paulo", "Texas", "Zürich"])[state_codes],
    }
    if running_id:
        columns["sale id"] = np.arange(row_count) + 10_000
    for index in range(noise_columns):
        columns[f"noise {index}"] = rng.normal(size=row_count).round(3)
    columns["price"] = np.exp(log_prices + rng.normal(0, 0.1, row_count)).round(2)
    return pl.DataFrame(columns).fill_nan(None)


def make_churn(row_count, seed=0, classes=2, rarity=0.0):
    """Return a classification table with time column `day` and target `outcome`.

    The outcome follows a logistic model of `spend` and `customer`. It is independent of `plan`.

    Args:
        row_count: The number of rows.
        seed: The random seed.
        classes: 2 for "Yes" and "No", or 3 for "Left", "Paused" and "Stayed".
        rarity: Subtracted from the log-odds, so a larger value makes "Yes" and "Stayed" rarer.
    """
    rng = np.random.default_rng(seed)
    customer_ids = rng.integers(0, 60, row_count)
    spend = rng.normal(size=row_count).round(3)
    latent_scores = 1.5 * spend + np.cos(customer_ids) + rng.logistic(size=row_count) - rarity
    if classes == 2:
        outcomes = np.where(latent_scores > 0, "Yes", "No")
    else:
        outcomes = np.array(["Left", "Paused", "Stayed"])[np.digitize(latent_scores, [-1, 1])]
    plans = rng.choice(["a", "d", "e"], row_count)
    days = draw_sorted_dates(rng, row_count, 700)
    return pl.DataFrame({"day": days, "customer": customer_ids, "spend": spend, "plan": plans, "outcome": outcomes})


def make_weekly_sales(stores=8, departments=10, weeks=150, seed=0):
    """Return a balanced panel with one row per `week`, `store` and `department`, sorted in that order.

    Each pair of a store and a department is one time series. The target `sales` is the series' level times its own
    52-week seasonal pattern, with 3% noise. The arguments `stores`, `departments` and `weeks` are counts.
    """
    rng = np.random.default_rng(seed)
    week, store, department = np.indices((weeks, stores, departments)).reshape(3, -1)
    levels = rng.lognormal(7, 0.7, (stores, departments))
    log_seasonality = rng.normal(0, 0.3, (52, stores, departments))
    log_noise = rng.normal(0, 0.03, len(week))
    sales = levels[store, department] * np.exp(log_seasonality[week % 52, store, department] + log_noise)
    dates = np.datetime64("2019-01-04") + (7 * week).astype("timedelta64[D]")
    return pl.DataFrame({"week": dates, "store": store, "department": department, "sales": sales.round(2)})


def make_listings(row_count, seed=0):
    """Return a regression table of property sales, with time column `day` and target `price`.

    The price depends on many types of input, to exercise the feature transformers: coordinates (`north`, `east`),
    free text (`blurb`), numbers, a category, and two columns that share one set of labels (`seller`, `buyer`).
    """
    rng = np.random.default_rng(seed)
    latitudes = rng.uniform(47, 48, row_count)
    longitudes = rng.uniform(8, 9, row_count)
    areas = rng.normal(100, 25, row_count).round()
    seller_ids, buyer_ids = rng.integers(0, 40, (2, row_count))
    kind_codes = rng.integers(0, 4, row_count)
    ages = rng.integers(1, 60, row_count)
    vocabulary = np.array([stem + vowel for stem in ("bright", "quiet", "old", "new", "big") for vowel in "aeiou"])
    word_indices = rng.integers(0, len(vocabulary), (row_count, 5))

    prices = 100 + 0.3 * areas - 0.2 * ages + 3 * kind_codes + 6 * np.sin(seller_ids) - 4 * np.sin(buyer_ids)
    prices += 3 * np.cos(word_indices).sum(axis=1)
    location_effect = 14 * np.sin(9 * latitudes) * np.sin(9 * longitudes)
    prices += location_effect + rng.normal(size=row_count)
    return pl.DataFrame(
        {
            "day": draw_sorted_dates(rng, row_count, 900),
            "north": latitudes.round(5),
            "east": longitudes.round(5),
            "area": areas,
            "age": ages,
            "kind": np.array(["flat", "house", "loft", "villa"])[kind_codes],
            "blurb": [" ".join(words) for words in vocabulary[word_indices]],
            "seller": np.char.add("dealer ", seller_ids.astype(str)),
            "buyer": np.char.add("dealer ", buyer_ids.astype(str)),
            "price": prices.round(2),
        }
    )


def make_readings(row_count, seed=0, span=900):
    """Return a table with dates `t` over `span` days and target `y` = 10 + 2x + z + standard normal noise."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count)).round(2)
    dates = draw_sorted_dates(rng, row_count, span)
    y = 10 + 2 * x + z + rng.normal(size=row_count)
    return pl.DataFrame({"t": dates, "x": x, "z": z, "y": y})


def make_loans(row_count, seed=0):
    """Return a binary classification table with time column `opened`, whose label delay depends on the class.

    About 30% of the loans default, with log-odds `risk` - 1. The target `defaulted` becomes available on the date
    `settled`: within 30 days for a default, and after about 200 days otherwise.
    """
    rng = np.random.default_rng(seed)
    opened_dates = draw_sorted_dates(rng, row_count, 2000)
    risk = rng.normal(size=row_count).round(2)
    is_default = rng.random(row_count) < 1 / (1 + np.exp(1 - risk))
    delay_days = np.where(is_default, rng.integers(1, 30, row_count), rng.integers(180, 220, row_count))
    settled_dates = opened_dates + delay_days
    return pl.DataFrame(
        {"opened": opened_dates, "risk": risk, "settled": settled_dates, "defaulted": is_default.astype(int)}
    )
