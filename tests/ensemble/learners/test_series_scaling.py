"""A series is predicted on its own scale, whatever the other series of its panel are like.

A panel is a table of many time series, here one per item. `build_panel` draws Poisson sales from rates of shape
(period_count, item_count), times 0.8 plus a random `discount` of up to 0.4. A NaN rate omits the row.
`split_last_periods` holds out 3 periods by default, `fit_panel` fits a small ensemble, and `predict_item` predicts the
item at an index, with a 90% interval.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.count_panels import ITEMS, build_panel, fit_panel, predict_item, split_last_periods

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The Polars interval, the number of periods and the horizon in days.
FREQUENCIES = {"daily": ("1d", 200, 14), "weekly": ("1w", 130, 28), "monthly": ("1mo", 72, 92)}


def build_mixed_rates(period_count):
    """Item 0 is tiny, item 1 is discontinued, and item 2 is new."""
    rates = np.tile([10.0, 900, 60, 300, 700, 2000, 5000, 30_000], (period_count, 1))
    rates[-19:, 1] = 0
    rates[:-7, 2] = np.nan
    return rates


@pytest.mark.parametrize(
    ("frequency", "metric"), [("daily", "rmse"), ("weekly", "rmse"), ("weekly", "mae"), ("monthly", "rmse")]
)
def test_predict_keeps_scale_of_small_discontinued_and_new_series(frequency, metric):
    interval, period_count, horizon_days = FREQUENCIES[frequency]
    train_rows, test_rows = split_last_periods(build_panel(build_mixed_rates(period_count), interval))
    model = fit_panel(train_rows, horizon_days, metric=metric)
    small, discontinued, new = (predict_item(model, test_rows, index) for index in range(3))
    assert small["prediction"].mean() == pytest.approx(10, rel=0.4)
    assert small["upper"].max() < 30
    assert discontinued["prediction"].max() < 0.05 * 900
    assert new["prediction"].mean() == pytest.approx(60, rel=0.3)
    assert new["upper"].max() < 150


@pytest.fixture(scope="module")
def mixed_fit():
    """Return a model and its test rows. Besides the items of `build_mixed_rates`, item 3 has just risen tenfold."""
    rates = build_mixed_rates(130)
    rates[-11:, 3] *= 10
    train_rows, test_rows = split_last_periods(build_panel(rates, seed=1))
    return fit_panel(train_rows, increasing=["discount"], quantiles=[0.1, 0.9]), test_rows


def test_predict_follows_sustained_level_shift(mixed_fit):
    assert predict_item(*mixed_fit, 3)["prediction"].mean() == pytest.approx(3000, rel=0.2)


def test_single_row_and_saved_model_match_batch(mixed_fit, tmp_path):
    model, test_rows = mixed_fit
    expected = model.predict(test_rows, interval=0.9)
    assert [model.predict(row, interval=0.9) for row in test_rows.to_dicts()] == expected.to_dicts()
    model.save(tmp_path / "model.lw")
    assert lw.load(tmp_path / "model.lw").predict(test_rows, interval=0.9).equals(expected)
    assert (np.diff(expected.select("lower", "q_0.1", "q_0.9", "upper")) >= 0).all()
    assert (np.diff(expected.select("lower", "prediction", "upper")) >= 0).all()


@pytest.mark.parametrize("shap", [False, True])
def test_contributions_sum_to_prediction_on_series_scale(mixed_fit, shap):
    model, test_rows = mixed_fit
    explanations = model.explain(test_rows, shap=shap)
    totals = explanations.base_values + explanations.contribution_matrix.sum(axis=1)
    np.testing.assert_allclose(totals, model.predict(test_rows)["prediction"], atol=1e-6)
    assert explanations.to_frame().filter(test_rows["item"] == ITEMS[0])["discount"].abs().max() < 10


def test_predict_respects_increasing_constraint(mixed_fit):
    model, test_rows = mixed_fit
    predictions = [
        model.predict(test_rows.with_columns(discount=value))["prediction"] for value in np.linspace(0, 0.4, 6)
    ]
    assert (np.diff(predictions, axis=0) >= 0).all()
    assert (predictions[-1] > predictions[0]).any()


def test_export_matches_predict(mixed_fit, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, test_rows = mixed_fit
    exported = model.export(tmp_path / "model.onnx")
    inputs = {
        "day": test_rows["day"].cast(pl.Datetime("ms")).dt.epoch("s"),
        "item": test_rows["item"],
        "discount": test_rows["discount"],
    }
    outputs = onnxruntime.InferenceSession(exported.path).run(
        None, {name: column.to_numpy() for name, column in inputs.items()}
    )
    np.testing.assert_allclose(np.column_stack(outputs), model.predict(test_rows).select(exported.outputs), atol=1e-6)


def test_update_keeps_scale_of_series_unseen_in_fit():
    rates = np.tile([50.0, 300, 400, 500, 600, 700], (150, 1))
    rates[:110, 0] = np.nan
    train_rows, test_rows = split_last_periods(build_panel(rates))
    fitted_rows, new_rows = split_last_periods(train_rows, 40)
    model = fit_panel(fitted_rows).update(new_rows)
    assert predict_item(model, test_rows, 0)["prediction"].mean() == pytest.approx(50, rel=0.2)


def test_other_series_stay_near_their_rates_beside_large_new_series():
    # Item 0 has only 4 training weeks. Every item's prediction is compared with its true rate, not with a second fit.
    rates = np.tile([20_000.0, 100, 200, 300, 400, 500], (120, 1))
    rates[:-7, 0] = np.nan
    train_rows, test_rows = split_last_periods(build_panel(rates))
    model = fit_panel(train_rows)
    predictions = [predict_item(model, test_rows, index)["prediction"].mean() for index in range(6)]
    assert predictions == pytest.approx(rates[-1], rel=0.3)


def test_predict_resumes_series_after_yearly_closure():
    rates = np.tile([200.0, 300, 400, 500], (159, 1))
    rates[np.arange(159) % 52 >= 40, 0] = 0  # Item 0 is not sold in the last 12 weeks of each year.
    train_rows, test_rows = split_last_periods(build_panel(rates))
    assert predict_item(fit_panel(train_rows), test_rows, 0)["prediction"].mean() > 120


def test_lag_margin_limits_extrapolation_of_one_large_entity():
    generator = np.random.default_rng(2)
    rates = generator.lognormal(4, 1, 200) * generator.lognormal(0, 0.4, (13, 200))
    rates[:, 0] = np.repeat([9000, 20_000, 70_000], [2, 6, 5])  # One fast-growing entity dwarfs the other 199.
    train_rows, test_rows = split_last_periods(build_panel(rates, "3w"), 1)
    # One booster corrects a base margin that is linear in the lags (`history="baseline"`). Labels arrive 80 days late
    # (`gap_days`), so the test rows are moved past that gap.
    model = fit_panel(train_rows, 21, model="boosting", members=[], history="baseline", features={}, gap_days=80)
    test_rows = test_rows.with_columns(pl.col("day") + pl.duration(days=70))
    assert 15_000 < predict_item(model, test_rows, 0)["prediction"].item() < 1.2 * train_rows["sold"].max()
