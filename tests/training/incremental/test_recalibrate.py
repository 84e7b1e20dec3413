"""Tests how an update recalibrates a model: the bias correction that all series share, and the member weights."""

import numpy as np
import pandas as pd
import pytest

import latewood as lw

WEEKS = pd.date_range("2021-01-04", periods=164, freq="7D")
FIRST_NEW_WEEK = 155  # The last week of a year.
PLAN = lw.Plan("sold", time=("week",), entity=("shop",), model="forest", trees=8, horizon_days=28).but(
    features={"series": [["shop"]]}, history="season"
)


def make_sales(means):
    """Return weekly Poisson sales for one shop per entry of `means`."""
    shops = pd.DataFrame({"shop": list("abcdef")[: len(means)], "mean": means})
    rows = pd.DataFrame({"week": WEEKS}).merge(shops, how="cross")
    return rows.assign(sold=np.random.default_rng(0).poisson(rows.pop("mean")).astype(float))


def fit_model(rows, plan=PLAN):
    return lw.fit(rows[rows["week"] < WEEKS[FIRST_NEW_WEEK]], plan, threads=1)


def select_new_rows(rows, week_count):
    return rows[rows["week"].isin(WEEKS[FIRST_NEW_WEEK : FIRST_NEW_WEEK + week_count])].copy()


def compute_mean_forecasts(model, column="prediction"):
    """Return each shop's mean of `column` over a four-week forecast."""
    return model.forecast(4, interval=0.9).to_pandas().groupby("shop")[column].mean().to_numpy()


@pytest.mark.parametrize("metric", ["rmse", "rmsle"])
@pytest.mark.parametrize("means", [[50, 100, 150, 200, 250, 9000], [100, 9000]])
def test_bias_correction_ignores_shift_in_one_series(metric, means):
    rows = make_sales(means)
    model = fit_model(rows, PLAN.but(metric=metric))
    for factor in (0, 0.5, 2):
        new_rows = select_new_rows(rows, 4)
        new_rows.loc[new_rows["shop"] == new_rows["shop"].max(), "sold"] *= factor
        updated = model.update(new_rows, threads=1)
        assert compute_mean_forecasts(updated)[:-1] == pytest.approx(means[:-1], rel=0.12)
        if len(means) > 2:
            assert (compute_mean_forecasts(updated, "lower")[:-1] > 0.5 * np.array(means[:-1])).all()


def test_bias_correction_follows_common_shift_but_not_one_period():
    means = np.array([50, 100, 150, 200, 250, 300])
    rows = make_sales(means)
    model = fit_model(rows)
    shifted = model.update(select_new_rows(rows, 4).eval("sold = 2 * sold"), threads=1)
    assert compute_mean_forecasts(shifted).sum() == pytest.approx(2 * means.sum(), rel=0.2)
    closed = model.update(select_new_rows(rows, 1).assign(sold=0.0), threads=1)
    assert compute_mean_forecasts(closed).sum() > 0.7 * means.sum()


def test_bias_correction_ignores_predicted_closure():
    means = np.array([50, 100, 150, 200, 250, 300])
    rows = make_sales(means)
    # All shops close for the same four weeks each year, which are the weeks of the update.
    rows.loc[(rows.index // len(means) - FIRST_NEW_WEEK) % 52 < 4, "sold"] = 0.0
    updated = fit_model(rows).update(select_new_rows(rows, 4), threads=1)
    refitted = lw.fit(rows[rows["week"] < WEEKS[FIRST_NEW_WEEK + 4]], PLAN, threads=1)
    assert compute_mean_forecasts(updated).sum() == pytest.approx(compute_mean_forecasts(refitted).sum(), rel=0.05)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_update_selects_member_weights_by_custom_metric(task):
    """The metric rewards constant predictions, so it prefers the member that built-in losses reject."""

    def compute_prediction_std(y_true, y_pred):
        return float(np.std(y_pred))

    generator = np.random.default_rng(0)
    signal = generator.normal(size=600)
    y = signal + generator.normal(size=600)
    days = pd.date_range("2021-01-01", periods=600)
    rows = pd.DataFrame({"day": days, "signal": signal, "y": y if task == "regression" else y > 0})
    members = [
        {"name": "accurate", "settings": {"model": "forest", "leaf": 20}},
        {"name": "constant", "settings": {"model": "forest", "leaf": 1000}},
    ]
    plan = lw.Plan("y", time=("day",), trees=8).but(model="blend", members=members, feature_share=1.0)
    default_model = lw.fit(rows[:400], plan, threads=1)
    custom_model = lw.fit(rows[:400], plan.but(metric=compute_prediction_std), threads=1)
    assert default_model.update(rows[400:], threads=1).members[1].weight < 0.5
    assert custom_model.update(rows[400:], threads=1).members[1].weight > 0.55
