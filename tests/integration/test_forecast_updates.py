"""Forecasts after incremental updates depend only on the current rows, and not on how they arrived.

A `Plan` is a model's configuration, and `but` returns a modified copy. `entity` identifies a time series, and
`absent="zero"` means that a week with no row sold nothing. `forecast(n)` predicts the next n weeks of each of the 6
shops, from the model's index of known series.
"""

import numpy as np
import pandas as pd
import pytest

import latewood as lw
from latewood.model.forecast.series import get_series_index

WEEKS = pd.date_range("2021-01-04", periods=66, freq="7D")
PLAN = lw.Plan("sold", time=("week",), entity=("shop",), model="forest", trees=3, horizon_days=28).but(
    features={"series": [["shop"]]}, history="features"
)


def build_rows():
    """Return weekly sales that follow each shop's size. Shop "a" grows to 600 in week 63."""
    rows = pd.DataFrame({"week": WEEKS}).merge(pd.DataFrame({"shop": list("abcdef")}), how="cross")
    rows["size"] = 100.0 * (rows.index % 6 + 1)
    rows.loc[(rows["shop"] == "a") & (rows["week"] >= WEEKS[63]), "size"] = 600.0
    return rows.assign(sold=rows["size"] + np.random.default_rng(0).normal(size=len(rows)))


ROWS = build_rows()


def select_weeks(start, stop, rows=ROWS):
    return rows[rows["week"].isin(WEEKS[start:stop])]


def tabulate_series_index(model):
    """Return a frame with each series' latest values, last time and longest gap."""
    series_index = get_series_index(model)
    return (
        series_index.get_latest_value_frame()
        .with_columns(last_timestamp=series_index.last_timestamps, max_gap=series_index.max_gap_seconds)
        .sort("shop")
    )


@pytest.fixture(scope="module")
def model():
    return lw.fit(select_weeks(0, 60), PLAN, threads=1)


def test_series_index_ignores_order_of_updates(model):
    expected = model.update(select_weeks(60, 66))
    actual = model.update(select_weeks(64, 66)).update(select_weeks(60, 62)).update(select_weeks(62, 65))
    assert tabulate_series_index(actual).equals(tabulate_series_index(expected))
    assert tabulate_series_index(actual)["size"][0] == 600
    assert actual.forecast(2).equals(expected.forecast(2))


def test_series_index_follows_corrections_and_retractions(model):
    updated = model.update(select_weeks(60, 62))
    corrected = updated.update(select_weeks(61, 62).assign(size=5.0))
    assert set(tabulate_series_index(corrected)["size"]) == {5.0}
    retracted = updated.update(select_weeks(61, 62).assign(sold=np.nan))  # A missing label retracts a row.
    assert retracted.forecast(2).equals(model.update(select_weeks(60, 61)).forecast(2))


@pytest.mark.parametrize("batches", [[(60, 66)], [(60, 63), (63, 66)], [(63, 66), (60, 63)], [(0, 63), (0, 66)]])
def test_update_adds_absent_zeros(batches):
    # Every shop sells in the first week, the last training week and the last week, so both tables span the same weeks.
    sold = np.random.default_rng(1).poisson(1.5, len(ROWS)) + ROWS["week"].isin(WEEKS[[0, 59, 65]])
    complete = ROWS.drop(columns="size").assign(sold=sold)
    sparse = complete.query("sold > 0")
    actual = lw.fit(select_weeks(0, 60, sparse), PLAN.but(absent="zero"), threads=1)
    expected = actual.update(select_weeks(60, 66, complete))
    for start, stop in batches:
        actual = actual.update(select_weeks(start, stop, sparse))
    assert len(actual.update_buffer.buffered_rows) == 36  # 6 weeks of 6 shops.
    assert actual.forecast(2).equals(expected.forecast(2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("absent", [None, "zero"])
def test_null_key_forms_series_only_if_it_persists(absent):
    rows = ROWS.drop(columns="size")
    plan = PLAN.but(absent=absent)
    # Two rows, 28 weeks apart.
    isolated_null_rows = select_weeks(30, 60, rows)[::170].assign(shop=None)
    model = lw.fit(pd.concat([select_weeks(0, 60, rows), isolated_null_rows]), plan, threads=1)
    updated = model.update(pd.concat([select_weeks(60, 66, rows), select_weeks(62, 63, rows)[:1].assign(shop=None)]))
    assert model.forecast(1).height == updated.forecast(1).height == 6
    persistent_null_model = lw.fit(rows.assign(shop=rows["shop"].where(rows["shop"] != "c")), plan, threads=1)
    assert persistent_null_model.forecast(1).height == 6
