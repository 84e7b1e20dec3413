"""Tests of the options that define the objective: sample weights, metrics, losses, costs and monotonic constraints.

A run is the result of `train`: a model with its plan (configuration), rows and report. `make_shop_sales` has 500 rows
by default, one per `day`, whose target `sold` increases with `size` overall, decreases with `price`, and depends on the
category `kind`. `binarize_sales` converts the target to "hit" and "miss".
"""

from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import latewood as lw
from latewood.core.metrics import custom
from latewood.core.metrics.scores import ScoringParams, compute_score
from tests.shop_table import SMALL_FOREST, binarize_sales, make_shop_sales


def add_random_weights(frame, choices=(0.5, 1.0, 6.0)):
    return frame.with_columns(w=np.random.default_rng(1).choice(choices, frame.height))


def compute_wape(actual, predicted, sample_weight):
    return sample_weight @ abs(actual - predicted) / (sample_weight @ actual)


def compute_shortfall(actual, predicted):
    """Return a mean absolute error in which underprediction counts five times. It serves as a custom metric."""
    return np.mean(np.where(predicted < actual, 5, 1) * abs(actual - predicted))


@pytest.mark.parametrize("seed", range(4))
def test_weighted_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    actual, predicted, weights = rng.uniform(1, 9, (3, 80))
    scoring = ScoringParams(weights, quantile=0.8)
    regression_references = {
        "rmse": metrics.root_mean_squared_error,
        "rmsle": metrics.root_mean_squared_log_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
        "mape": metrics.mean_absolute_percentage_error,
        "wape": compute_wape,
        "pinball": partial(metrics.mean_pinball_loss, alpha=0.8),
    }
    for name, reference_metric in regression_references.items():
        expected = reference_metric(actual, predicted, sample_weight=weights)
        assert compute_score(name, actual, predicted, scoring) == pytest.approx(expected)

    labels = rng.integers(2, size=80)
    positive_probabilities = rng.uniform(0.1, 0.9, 80).round(1)  # Rounding creates ties.
    probabilities = np.column_stack([1 - positive_probabilities, positive_probabilities])
    classification_references = {
        "logloss": metrics.log_loss,
        "auc": metrics.roc_auc_score,
        "average_precision": metrics.average_precision_score,
        "brier": metrics.brier_score_loss,
    }
    for name, reference_metric in classification_references.items():
        expected = reference_metric(labels, positive_probabilities, sample_weight=weights)
        assert compute_score(name, labels, probabilities, scoring) == pytest.approx(expected)


@pytest.mark.parametrize("time_option", [{"time": "day"}, {"time_order": True}, {"no_time": True}])
def test_zero_weight_is_equivalent_to_dropping_row(time_option):
    frame = add_random_weights(make_shop_sales(200), (0.0, 1.0, 3.0))
    frame = frame.with_columns(sold=pl.when(pl.col("w") == 0).then(1e6).otherwise("sold"))
    full_run = lw.train(frame, "sold", weight="w", **time_option)
    filtered_run = lw.train(frame.filter(pl.col("w") > 0), "sold", weight="w", **time_option)
    assert full_run.model.predict(make_shop_sales()).equals(filtered_run.model.predict(make_shop_sales()))
    assert full_run.valid_score == filtered_run.valid_score


@pytest.mark.parametrize("model_type", ["forest", "boosting"])
def test_fit_predicts_weighted_mean(model_type):
    # The target is about 10 at weight 9 and about 0 at weight 1, so its weighted mean is about 9.
    frame = add_random_weights(make_shop_sales(), (1.0, 9.0))
    frame = frame.with_columns(sold=pl.col("w").eq(9) * 10.0 + pl.col("price") / 100)
    model = lw.fit(frame, lw.Plan("sold", time=("day",), model=model_type, trees=20, weight="w"))
    assert model.predict(make_shop_sales(seed=2))["prediction"].mean() == pytest.approx(9, abs=1)


def test_weights_apply_to_monitor_backtest_test_score_and_baselines():
    def approximate_weighted_mae(rows, predicted, target="sold"):
        return pytest.approx(np.average(abs(rows[target] - predicted), weights=rows["w"]))

    frame = add_random_weights(make_shop_sales())
    run = lw.train(frame, "sold", weight="w", metric="mae", test=100, **SMALL_FOREST)
    development_rows = frame[:400]
    test_rows = frame[400:]
    expected_score = approximate_weighted_mae(test_rows, run.model.predict(test_rows)["prediction"])
    assert lw.monitor(run.model, test_rows).score == expected_score
    assert any('"w"' in reason for reason in lw.monitor(run.model, test_rows.drop("w")).unchecked)

    backtest = lw.backtest(run, windows=2, id="w")  # `id` copies the weights into the predictions.
    backtest_rows = backtest.to_frame()
    assert backtest.score == approximate_weighted_mae(backtest_rows, backtest_rows["prediction"], target="actual")

    evaluation = run.test().tested
    assert evaluation.score == expected_score
    weighted_mean = np.average(development_rows["sold"], weights=development_rows["w"])
    assert evaluation.baselines["mean"] == approximate_weighted_mae(test_rows, weighted_mean)


def test_mase_is_scaled_by_differences_within_each_series():
    # The stores have very different levels, so differences across stores would inflate the scale.
    frame = pl.concat(
        make_shop_sales(150, seed=store).with_columns(store=store, sold=pl.col("sold") + 99 * store)
        for store in range(3)
    )
    run = lw.train(frame, "sold", metric="mase", test=0, **SMALL_FOREST)
    naive_mae = frame.select(pl.col("sold").diff().over("store").abs().mean()).item()
    assert run.valid_score == pytest.approx(run.study.validation.scores["mae"] / naive_mae)


def test_quantile_loss_predicts_requested_quantile():
    run = lw.train(make_shop_sales(900), "sold", time="day", loss="quantile", quantile=0.8, test=0)
    future_rows = make_shop_sales(1400, seed=3)[900:]
    assert run.plan.metric == "pinball"
    coverage = (future_rows["sold"] < run.model.predict(future_rows)["prediction"]).mean()
    assert coverage == pytest.approx(0.8, abs=0.12)


def test_custom_metric_must_be_registered_again_in_new_process(tmp_path, monkeypatch):
    frame = make_shop_sales()
    test_rows = frame[400:]
    run = lw.train(frame, "sold", time="day", metric=compute_shortfall, test=100, out=tmp_path)
    expected = compute_shortfall(test_rows["sold"].to_numpy(), run.model.predict(test_rows)["prediction"].to_numpy())

    monkeypatch.setattr(custom, "_FUNCTIONS", {})  # The registry is empty in a new process.
    assert lw.monitor(tmp_path, test_rows).score is None
    for command in (lw.test, lw.backtest):
        with pytest.raises(lw.LatewoodError, match="use_metric"):
            command(tmp_path)

    lw.use_metric(compute_shortfall, "compute_shortfall()")
    result = lw.test(tmp_path)
    assert result.score == pytest.approx(expected)
    assert result.looks == 1


def test_builtin_metric_overrides_unregistered_metric_of_plan(tmp_path, monkeypatch):
    frame = make_shop_sales()
    lw.train(frame, "sold", time="day", metric=compute_shortfall, out=tmp_path, model="forest", trees=3)
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    run = lw.train(frame, plan=tmp_path / "plan.json", metric="mae")
    assert run.plan.metric == "mae"
    # A saved plan is fitted without a search, so there is no validation score.
    assert run.valid_score is None


def test_use_metric_rejects_name_without_parentheses():
    with pytest.raises(lw.LatewoodError, match=r'Pass name="shortfall\(\)"'):
        lw.use_metric(compute_shortfall, "shortfall")


def test_misclassification_costs_set_threshold():
    frame = binarize_sales(make_shop_sales())
    run = lw.train(frame, "sold", cost_miss=9, cost_false_alarm=1, positive="hit", **SMALL_FOREST)
    predicted = run.test().model.predict(make_shop_sales(seed=4))
    # The threshold is cost_false_alarm / (cost_false_alarm + cost_miss).
    assert ((predicted["prediction"] == "hit") == (predicted["p_hit"] >= 0.1)).all()


@pytest.mark.filterwarnings("ignore:Unseen")
@pytest.mark.parametrize(
    ("options", "output_column"),
    [({}, "prediction"), ({"metric": "rmsle"}, "prediction"), ({"positive": "hit"}, "p_hit")],
    ids=["regression", "log target", "classification"],
)
def test_predictions_satisfy_monotonic_constraints(options, output_column):
    # `size` has missing values and the sentinel value 999, `built` resembles a year, and `floor` has a unit.
    frame = make_shop_sales(700).with_columns(
        size=pl.when(pl.col("size") > 8.7).then(999).when(pl.col("size") > 1.3).then("size"),
        built=(2000 - pl.col("price") * 9).round(),
        floor=pl.format("{} m", (pl.col("size") * 7 % 12).cast(int)),
    )
    if "positive" in options:
        frame = binarize_sales(frame)
    constraints = {"increasing": ["size", "built", "floor"], "decreasing": "price"}
    model = lw.train(frame, "sold", time="day", **constraints, **options).model
    # Each grid is ordered so that the prediction must not decrease along it.
    grid_by_column = {
        "size": [-1, 0, *np.linspace(1, 9, 30), 999, 1000],
        "price": np.linspace(6, 0, 30),
        "built": range(1950, 2000, 2),
        "floor": [f"{number} m" for number in range(14)],
    }
    for name, grid in grid_by_column.items():
        grid_frame = pl.DataFrame({name: np.array(grid)})
        rows = frame[::9].drop(name).join(grid_frame, how="cross", maintain_order="left_right")
        curves = model.predict(rows)[output_column].to_numpy().reshape(-1, len(grid))
        assert np.diff(curves).min() >= -1e-9
        if name == "size":  # A constant model would satisfy the constraints trivially.
            assert np.ptp(curves, axis=1).mean() > 0.3


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"weight": "kind"}, "a weight is a number"),
        ({"increasing": "kind"}, "no order"),
        ({"increasing": "day"}, "no monotonic constraint"),
        ({"increasing": "size", "decreasing": "size"}, "both"),
        ({"threshold": 0.3}, "for classes"),
        ({"cost_miss": 1, "cost_false_alarm": 1, "threshold": 0.3}, "not both"),
        ({"loss": "quantile"}, "one quantile"),
        ({"metric": "wap"}, "wape"),
        ({"metric": metrics.r2_score}, "1 - score"),
        ({"metric": lambda actual: 0}, "actual, predicted"),
    ],
)
def test_train_rejects_invalid_objective_options(options, expected_message):
    with pytest.raises(lw.LatewoodError, match=expected_message):
        lw.train(make_shop_sales(100), "sold", **SMALL_FOREST, **options)


@pytest.mark.parametrize("loss", ["tweedie", "absolute"])
def test_panel_ensemble_with_explicit_loss_recovers_poisson_rates(loss):
    store_rates = np.array([1.0, 4.0, 9.0, 20.0])
    counts = np.random.default_rng(0).poisson(np.tile(store_rates, 60))
    weeks = np.repeat(np.datetime64("2020-01-06") + 7 * np.arange(60), 4)
    frame = pl.DataFrame({"week": weeks, "store": list("abcd") * 60, "sold": counts})
    model = lw.train(frame, "sold", time="week", entity="store", loss=loss).model
    assert model.predict(frame[-4:])["prediction"].to_numpy() == pytest.approx(store_rates, rel=0.3, abs=1)
