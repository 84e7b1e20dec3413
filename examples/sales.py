"""Write sales.csv and new.csv for the README and the tutorial: synthetic sales of used machines, with inflation."""

import numpy as np
import polars as pl

ROW_COUNT = 4300
NEW_ROW_COUNT = 300  # The latest rows go to new.csv.

rng = np.random.default_rng(0)
elapsed_years = np.sort(rng.uniform(0, 6, ROW_COUNT))
year_made = 2019 - rng.integers(0, 20, ROW_COUNT)
horsepower = rng.choice([60, 90, 120, 180, 250], ROW_COUNT)
make_codes = rng.integers(0, 25, ROW_COUNT)
condition_codes = rng.integers(0, 3, ROW_COUNT)
age = 2019 + elapsed_years - year_made
hours = (age * rng.gamma(6, 100, ROW_COUNT)).round()
log_base_price = 8 + 0.6 * np.log(horsepower) + np.sin(make_codes) / 4 + condition_codes / 7
log_price = log_base_price - age / 25 - hours / 40_000 + 0.09 * elapsed_years

sales = pl.DataFrame(
    {
        "id": np.arange(ROW_COUNT) + 100_000,
        "sold": np.datetime64("2019-01-01") + (365 * elapsed_years).astype("timedelta64[D]"),
        "make": [f"Make {chr(ord('A') + code)}" for code in make_codes],
        "engine": [f"{power} to {power + 20} Horsepower" for power in horsepower],
        "made": np.where(rng.random(ROW_COUNT) < 0.04, 1000, year_made),  # 1000 is a sentinel for an unknown year.
        "hours": np.where(rng.random(ROW_COUNT) < 0.2, np.nan, hours),
        "condition": np.array(["Poor", "Fair", "Good"])[condition_codes],
        "price": np.exp(log_price + rng.normal(0, 0.12, ROW_COUNT)).round(-2),
    }
).fill_nan(None)
sales.head(-NEW_ROW_COUNT).write_csv("sales.csv", date_format="%d/%m/%Y")
sales.tail(NEW_ROW_COUNT).write_csv("new.csv", date_format="%d/%m/%Y")
