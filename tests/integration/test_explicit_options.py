"""Tests that the search and the splitters follow the options that the user sets.

The search, which `tune` and `train` run, chooses a plan: a model's configuration.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions


@pytest.fixture(scope="module")
def skewed_auctions():
    """Auctions with a squared price, whose skew favors a log target."""
    return make_auctions(1500).with_columns(pl.col("price") ** 2)


def test_search_preserves_explicit_options(skewed_auctions):
    options = {"time": "sold", "model": "forest", "log_target": False}
    plan = lw.tune(lw.split(skewed_auctions, "price", **options).fold).plan
    assert plan.model == "forest"
    assert plan.log_target is False
    assert not lw.train(skewed_auctions, "price", **options).plan.log_target


def test_split_applies_gap_before_explicit_test_set(skewed_auctions):
    split = lw.split(skewed_auctions[:1200], "price", time="sold", test=skewed_auctions[1200:], gap="60d")
    _, validation_set, test_set = split.sets
    assert test_set.first - validation_set.last > 60 * 86_400


def test_time_split_yields_three_folds_on_large_input():
    assert len(list(lw.TimeSplit().split(np.zeros((150_000, 1))))) == 3


def test_split_suggests_minutes_for_oversized_horizon_in_months(skewed_auctions):
    with pytest.raises(lw.LatewoodError, match="30min"):
        # "30m" means 30 months, which is longer than these rows span.
        lw.split(skewed_auctions[:300], "price", time="sold", horizon="30m")
