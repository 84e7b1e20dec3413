"""Tests that one defective row in any input barely affects other rows' predictions, or raises an error that names it.

Each case corrupts one row of one input table, then trains a model, updates it, and predicts the future rows.

The scenario "panel" has one row per shop and week, and "inferred id" has orders with an undeclared key. In both, the
target `units` is linear in the inputs, plus noise of standard deviation `NOISE_STD`. "visits" and "shops" are related
tables, which are joined to the main table.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.scenarios import NOISE_STD, SCENARIOS, SMALL_MODEL, make_shop_lookup, make_visit_log
from tests.seeds import SEEDS

pytestmark = pytest.mark.filterwarnings("ignore")

# The 110 periods of a scenario are split into training rows, rows for an update, and future rows.
FIRST_UPDATE_PERIOD = 102
FIRST_FUTURE_PERIOD = 106
RELATED_TABLE_NAMES = ("visits", "shops")
# The columns to corrupt, by type. The first word of a group's name is its table.
COLUMN_GROUPS = {
    "train": {"date": "day", "number": "units", "key": "shop"},
    "train inputs": {"number": "price", "key": "grade"},
    "update": {"date": "day", "number": "units", "key": "shop"},
    "update inputs": {"number": "price", "key": "grade"},
    "future": {"date": "day", "number": "price", "key": "shop"},
    "visits": {"date": "visited", "number": "minutes", "key": "shop"},
    "shops": {"number": "floor_area", "key": "shop"},
}


class Defect(NamedTuple):
    """A way to corrupt one row.

    Attributes:
        column_type: The type of column that it applies to, as in `COLUMN_GROUPS`.
        corrupt_value: Maps the original value to the corrupt one. None means that the row is duplicated instead.
    """

    column_type: str
    corrupt_value: Callable | None


DEFECTS = {
    "decade too late": Defect("date", lambda date: date + timedelta(days=3653)),
    "decade too early": Defect("date", lambda date: date - timedelta(days=3653)),
    "two months too late": Defect("date", lambda date: date + timedelta(days=61)),
    "day too late": Defect("date", lambda date: date + timedelta(days=1)),
    "null date": Defect("date", lambda _: None),
    "null number": Defect("number", lambda _: None),
    "times 100": Defect("number", lambda number: 100 * number),
    "null key": Defect("key", lambda _: None),
    "duplicate": Defect("key", None),
}
CASES = [
    (scenario_name, group_name, defect_name)
    for scenario_name in ("panel", "inferred id")
    for group_name, column_by_type in COLUMN_GROUPS.items()
    for defect_name, defect in DEFECTS.items()
    if defect.column_type in column_by_type
]


def add_defect(rows, column, defect, row_index):
    if defect.corrupt_value is None:
        return pl.concat([rows[: row_index + 1], rows[row_index:]])
    values = rows[column].to_list()
    values[row_index] = defect.corrupt_value(values[row_index])
    return rows.with_columns(pl.Series(column, values, dtype=rows[column].dtype))


def build_input_tables(scenario):
    rows = scenario.rows.drop("importance", "settled")
    periods = scenario.periods
    return {
        "train": rows.filter(periods < FIRST_UPDATE_PERIOD),
        "update": rows.filter((periods >= FIRST_UPDATE_PERIOD) & (periods < FIRST_FUTURE_PERIOD)),
        "future": rows.filter(periods >= FIRST_FUTURE_PERIOD).drop("units"),
        "visits": make_visit_log(day_count=(rows["day"].max() - rows["day"].min()).days),
        "shops": make_shop_lookup(),
    }


def train_model(scenario, input_tables, uses_related_tables):
    tables = {name: input_tables[name] for name in RELATED_TABLE_NAMES} if uses_related_tables else None
    return lw.train(input_tables["train"], "units", test=0, tables=tables, **scenario.options, **SMALL_MODEL).model


@cache
def train_clean_model(scenario_name, seed):
    scenario = SCENARIOS[scenario_name](seed)
    return train_model(scenario, build_input_tables(scenario), uses_related_tables=False)


def compute_future_errors(scenario, model, future_rows, uses_forecast):
    """Return the prediction minus the noise-free target, for each future row of the scenario."""
    is_future = scenario.periods >= FIRST_FUTURE_PERIOD
    expected_units = scenario.expected_units[is_future]
    if uses_forecast:
        forecast = model.forecast("4w", future=future_rows).with_columns(pl.col("day").cast(pl.Date))
        assert forecast.height == len(expected_units)
        keys = scenario.rows.filter(is_future).select("day", "shop")
        predicted = keys.join(forecast, on=["day", "shop"], how="left", maintain_order="left")
    else:
        predicted = model.predict(future_rows).head(len(expected_units))
    return predicted["prediction"].to_numpy() - expected_units


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("scenario_name", "group_name", "defect_name"), CASES)
def test_defective_row_is_tolerated_or_reported(scenario_name, group_name, defect_name, seed):
    scenario = SCENARIOS[scenario_name](seed)
    input_tables = build_input_tables(scenario)
    table_name = group_name.split()[0]
    defect = DEFECTS[defect_name]
    column = COLUMN_GROUPS[group_name][defect.column_type]
    # The last row has the most influence, so seed 0, the only one in the quick profile, corrupts that row.
    row_count = input_tables[table_name].height
    row_index = row_count - 1 if seed == 0 else int(np.random.default_rng(seed).integers(row_count))
    input_tables[table_name] = add_defect(input_tables[table_name], column, defect, row_index)

    is_duplicate = defect_name == "duplicate"
    uses_related_tables = table_name in RELATED_TABLE_NAMES
    uses_forecast = scenario.is_panel and not uses_related_tables
    try:
        if table_name in ("update", "future"):
            model = train_clean_model(scenario_name, seed)
        else:
            model = train_model(scenario, input_tables, uses_related_tables)
        model = model.update(input_tables["update"])
        errors = compute_future_errors(scenario, model, input_tables["future"], uses_forecast)
    except lw.LatewoodError as error:
        assert f'"{column}"' in str(error) or (is_duplicate and "duplicate" in str(error))
        return

    if table_name == "future":
        # The defective row itself may be mispredicted. Without a join by key, a duplicate misaligns the later rows.
        errors = errors[: row_index + 1] if is_duplicate and not uses_forecast else np.delete(errors, row_index)
    # On clean rows the RMSE is 1/6 to 1/2 of `NOISE_STD`. Predicting the mean gives 7 times `NOISE_STD`.
    assert np.sqrt(np.mean(errors**2)) < NOISE_STD
