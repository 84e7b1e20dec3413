"""Tests of the trends that the search tries.

Trees cannot extrapolate, so a time trend is removed before they are fitted. "offset" is the recent bias, "line" is
linear, "index" is piecewise linear and then constant, and "index+slope" extrapolates its slope. `trend_by` names the
column whose segments each get a trend. In `make_auctions`, `inflation` is the yearly increase of the log price.
"""

import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions
from tests.search.helpers import make_fold


def test_search_finds_trend_of_one_segment():
    # Only the prices in Ohio rise, by a factor of exp(1.5) in all.
    growth = (pl.int_range(6000) / 4000 * (pl.col("state") == "Ohio")).exp()
    frame = make_auctions(6000).with_columns(pl.col("price") * growth)
    assert lw.tune(make_fold(frame), metric="rmsle", model="forest").plan.trend_by == "state"


@pytest.mark.parametrize("trend", ["offset", "line", "index", "index+slope"])
def test_trend_reduces_bias_under_inflation(trend):
    fold = make_fold(make_auctions(4000, inflation=0.2), metric="rmsle", trees=20, feature_share=0.8)
    assert abs(lw.validate(fold, trend=trend).scores["bias"]) < 0.7 * abs(lw.validate(fold).scores["bias"])
