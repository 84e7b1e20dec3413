"""Tests that every entry point prepares a fit in the same way.

A plan is a model's configuration, and `Plan.but` returns a modified copy. Each test passes a setting to `lw.split` or
`lw.train` only, and checks that a later fit inherits it. `known_at` names the column with the time at which each label
became available, and `gap` is the time between the training rows and the rows to predict.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw

START_DATE = np.datetime64("2022-01-01")


def test_resolve_plan_excludes_known_at_column_of_split():
    rng = np.random.default_rng(0)
    row_count = 900
    days = START_DATE + np.arange(row_count) // 3
    target = rng.normal(size=row_count)
    # The delay rises with the target, so "paid" leaks it, though too weakly for the leakage check.
    delays = np.clip(10 + 3 * target + 3 * rng.normal(size=row_count), 0, 25).astype(int)
    frame = pl.DataFrame({"day": days, "x": rng.normal(size=row_count), "paid": days + delays, "y": target})
    fold = lw.split(frame, "y", time="day", known_at="paid").fold
    plan = lw.Plan("y", model="forest", trees=5)

    assert lw.fit(fold.train, plan).plan.inputs == ("x",)
    assert lw.validate(fold, plan).score == lw.validate(fold, plan.but(known_at="paid")).score


def test_fit_inherits_gap_of_split():
    day_count = 300
    shops = list("abcde")
    # Each shop's target is a random walk, so lag features that ignore the gap look more accurate than they can be.
    target = np.random.default_rng(0).normal(size=(day_count, len(shops))).cumsum(axis=0).ravel()
    days = np.repeat(START_DATE + np.arange(day_count), len(shops))
    frame = pl.DataFrame({"day": days, "shop": shops * day_count, "y": target})
    fold = lw.split(frame, "y", time="day", gap="30d", horizon="7d").fold
    # `history="baseline"` makes the trees correct a forecast from the lags of each shop.
    plan = lw.Plan("y", model="forest", trees=5, entity="shop", history="baseline", horizon_days=7)

    model = lw.fit(fold.train, plan)

    assert model.plan.gap_days == 30
    errors = model.predict(fold.valid.frame)["prediction"] - fold.valid.frame["y"]
    assert (errors**2).mean() ** 0.5 == pytest.approx(lw.validate(fold, plan).score)


def test_refit_from_run_directory_keeps_join_keys_for_forecast(tmp_path):
    day_count = 200
    shop_count = 6
    shops = np.tile(np.arange(shop_count), day_count)
    frame = pl.DataFrame(
        {
            "day": np.repeat(START_DATE + np.arange(day_count), shop_count),
            "shop": [f"s{shop}" for shop in shops],
            "region": [f"r{shop % 3}" for shop in shops],
            "sold": 10 + 3 * (shops % 3) + np.random.default_rng(0).normal(size=len(shops)),
        }
    )
    regions = pl.DataFrame({"region": ["r0", "r1", "r2"], "size": [1.0, 2.0, 5.0]})
    # "region" is only a join key, so the model stores each shop's value only if the fit knows of the join.
    lw.train(
        frame,
        "sold",
        time="day",
        entity="shop",
        drop="region",
        # Use this joined column even if a check would exclude it.
        keep="regions: size",
        tables={"regions": regions},
        model="forest",
        trees=5,
        out=tmp_path / "run",
    )

    # `lw.test` scores the stored run and refits it on all rows. The forecast is one period of each shop.
    assert len(lw.test(tmp_path / "run").model.forecast(1)) == shop_count
