"""Tests that the search's data checks detect leaks and duplicates, and accept an ordinary panel of time series.

A panel has one row per series and period, and `entity` names the columns that identify a series. A plan is a model's
configuration, and `Plan.but` returns a modified copy. A finding is a note or warning for the user. The duplicate check
looks for validation rows that repeat a training row's inputs and target.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.executor import Executor
from latewood.search.data_checks import check_fold_data
from latewood.search.driver import initialize_search

PLAN = lw.Plan("y", time=("day",), model="forest", trees=3)


def build_panel(values: np.ndarray) -> pl.DataFrame:
    """Return a weekly panel in long format, from `values` of shape (series_count, week_count)."""
    series, periods = np.indices(values.shape).reshape(2, -1)
    days = np.datetime64("2021-01-04") + 7 * periods
    return pl.DataFrame({"item": [f"item {chr(65 + index)}" for index in series], "day": days, "y": values.ravel()})


def generate_unequal_series() -> pl.DataFrame:
    """Return series whose levels differ so much that the id, "area" and "previous" each nearly determine "y"."""
    levels = np.geomspace(20, 50_000, 15)[:, None]
    frame = build_panel(levels * np.random.default_rng(0).lognormal(0, 0.1, (15, 60)))
    return frame.with_columns(area=levels.repeat(60).round(), previous=pl.col("y").shift().over("item"))


@pytest.mark.parametrize("function", [lw.validate, lw.importance, lw.drop_features, lw.drift, lw.check_scheme])
def test_search_steps_reject_leaking_column(function):
    fold = lw.split(generate_unequal_series().with_columns(tax=0.2 * pl.col("y")), "y", time="day").fold
    with pytest.raises(lw.LatewoodError, match=r'^"tax" all but determines'):
        function(fold, PLAN)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entity", [(), ("item",)])
def test_fit_accepts_series_id_attributes_and_lags(entity):
    lw.fit(generate_unequal_series(), PLAN.but(entity=entity), threads=1)


def has_duplicates_finding(frame: pl.DataFrame) -> bool:
    fold = lw.split(frame, "y", time="day").fold
    search = initialize_search(fold, PLAN, {}, Executor(1), check_leakage=False).search
    return any(finding.code == "duplicates" for finding in check_fold_data(fold, search.feature_cache, search.plan))


@pytest.mark.parametrize("zero_fraction", [0.0, 0.85])
def test_duplicate_check_ignores_chance_matches(zero_fraction):
    rng = np.random.default_rng(0)
    # Integer targets, and zeros above all, often recur within a series by chance.
    counts = rng.poisson(140 + 40 * np.arange(6)[:, None], (6, 400))
    assert not has_duplicates_finding(build_panel(counts * (rng.random(counts.shape) >= zero_fraction)))


def test_duplicate_check_detects_copied_rows():
    # Each series repeats its 50 values 4 times, so every validation row has a copy in the training set.
    values = np.random.default_rng(0).normal(size=(6, 50))
    assert has_duplicates_finding(build_panel(np.tile(values, 4)))


def test_duplicate_check_skips_table_without_inputs():
    rng = np.random.default_rng(0)
    days = np.datetime64("2021-01-04") + np.sort(rng.integers(0, 900, 600))
    frame = pl.DataFrame({"day": days, "y": rng.integers(1000, 3000, 600)})  # Some targets are equal by chance.
    assert not has_duplicates_finding(frame)
