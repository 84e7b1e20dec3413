"""Tests that the forest estimators infer a column's type from its values, whatever its dtype."""

from datetime import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import latewood as lw
from latewood.io.dataframe import to_polars

DAYS = pd.date_range("2024-01-01", periods=2)

TARGET = np.random.default_rng(0).permutation(200)

TIMESTAMPS = pd.Timestamp("2024-01-01") + pd.to_timedelta(TARGET, "D")

# Each feature is a monotonic function of the target, so a forest predicts well only if it treats it as ordered.
FEATURES_BY_TYPE = {
    "decimals": [Decimal(int(value)) / 8 for value in TARGET],
    "numerals": [str(value) for value in TARGET],
    "mixed numbers": [int(value) if value % 2 else str(value / 1) for value in TARGET],
    "dates": TIMESTAMPS.date,
    "iso dates": TIMESTAMPS.strftime("%Y-%m-%d"),
    "named time zone": TIMESTAMPS.tz_localize("Asia/Tokyo"),
    "UTC offset": TIMESTAMPS.tz_localize("+05:30"),
    "periods": TIMESTAMPS.to_period("D"),
    "durations": pd.to_timedelta(TARGET, "h"),
    "times of day": [time(value // 60, value % 60) for value in TARGET],
    "categories": pd.Categorical(TARGET),
    "arrow decimals": pd.array([Decimal(int(value)) for value in TARGET], pd.ArrowDtype(pa.decimal128(9, 2))),
    "arrow dates": pd.array(TIMESTAMPS.date, "date32[pyarrow]"),
    "arrow times": pd.array(TIMESTAMPS, "timestamp[ms][pyarrow]"),
}


def fit_and_predict(table):
    forest = lw.ForestRegressor(3, random_state=0, n_jobs=1).fit(table[:150], TARGET[:150])
    return forest.predict(table[150:])


@pytest.mark.parametrize("type_name", FEATURES_BY_TYPE)
def test_forest_treats_numeric_and_temporal_values_as_ordered(type_name):
    frame = pd.DataFrame({"x": FEATURES_BY_TYPE[type_name], "label": "a"})
    for table in (frame, frame.astype(object), frame.to_numpy(), frame.to_numpy().tolist(), to_polars(frame)):
        # The target spans 0 to 199. A column that is treated as unordered would give errors far above 8.
        assert np.abs(fit_and_predict(table) - TARGET[150:]).max() < 8


def test_forest_accepts_missing_values_and_rejects_text_in_numeric_column():
    forest = lw.ForestRegressor(3, random_state=0).fit(pd.DataFrame({"x": TARGET}), TARGET)
    expected = forest.predict(pd.DataFrame({"x": [5, np.nan, np.nan]}))
    np.testing.assert_array_equal(forest.predict(pd.DataFrame({"x": [Decimal(5), pd.NA, None]})), expected)
    with pytest.raises(ValueError, match="holds text"):
        forest.predict(pd.DataFrame({"x": ["five"]}))


@pytest.mark.parametrize("values", [[Decimal("1.50"), Decimal("2")], DAYS.date, DAYS.to_period("D"), [b"a", True]])
def test_forest_with_legacy_categories_matches_values_by_string(values):
    """In a pickle from the first release, each category is the `str` of its value."""
    forest = lw.ForestRegressor(3, bootstrap=False).fit(pd.DataFrame({"x": [0, 1]}), [10, 20])
    forest._categories = {0: [str(value) for value in values]}
    assert forest.predict(pd.DataFrame({"x": values})).tolist() == [10, 20]
    assert forest.predict(pd.DataFrame({"x": values[1:]})).tolist() == [20]
