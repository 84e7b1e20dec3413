"""Tests of how the public API validates and converts its arguments."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import latewood as lw
from tests.shop_table import make_shop_sales


def split_sales():
    return lw.split(make_shop_sales(), "sold", time="day")


@pytest.mark.parametrize(
    "call",
    [
        lambda: lw.tune(make_shop_sales()),
        lambda: lw.tune(split_sales()),
        lambda: lw.validate(split_sales().fold, "ridge"),
        lambda: lw.validate(split_sales().fold, LogisticRegression()),
        lambda: lw.split(),
        lambda: lw.split(make_shop_sales(), "sold", time="day", order="kind"),
        lambda: lw.backtest(make_shop_sales()),
        lambda: lw.backtest("run", windows="3"),
        lambda: lw.monitor(make_shop_sales(), make_shop_sales()),
        lambda: lw.Regressor().fit(make_shop_sales(), [1, 2]),
        lambda: lw.Plan("sold", tres=5),
        lambda: lw.Plan(trees=5),
        lambda: lw.TimeSplit("day").split(np.ones((50, 2))),
        lambda: lw.waterfall([1.5, 2.0]),
        lambda: lw.waterfall({"rent": "high"}),
        lambda: lw.waterfall({"rent": 1.5}, scale="percent"),
        lambda: lw.waterfall({"rent": 2400}, scale="log"),
        lambda: lw.waterfall({"rent": 1.5}, width=0),
    ],
)
def test_invalid_arguments_raise_latewood_error(call):
    with pytest.raises(lw.LatewoodError):
        call()


def test_plan_converts_single_name_to_tuple():
    # A `Plan` is a model's configuration. `but` returns a modified copy, and must convert its arguments too.
    assert lw.Plan("sold", time="day").but(drop="kind") == lw.Plan("sold", time=("day",), drop=("kind",))
