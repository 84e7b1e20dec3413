"""Tests of validating a user's scikit-learn estimator on latewood's folds.

`make_shop_sales` has 500 daily rows, whose target "sold" depends on "size", "price" and "kind". A fold is a training
set and a later validation set. A run is the result of `lw.train`, and a backtest is rolling-origin cross-validation.
"""

import numpy as np
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latewood as lw
from tests.shop_table import SMALL_FOREST, binarize_sales, make_shop_sales

LINEAR_PIPELINE = make_pipeline(make_column_transformer(("passthrough", ["size", "price"])), LinearRegression())


def test_validate_weighted_estimator_matches_manual_fit():
    frame = make_shop_sales().with_columns(w=np.random.default_rng(1).choice([0.5, 1.0, 6.0], 500))
    fold = lw.split(frame, "sold", time="day", weight="w", test=100, valid=100).fold
    train = frame[:300]
    valid = frame[300:400]
    model = LinearRegression().fit(train["size", "price"], train["sold"], train["w"])
    squared_errors = (model.predict(valid["size", "price"]) - valid["sold"].to_numpy()) ** 2
    expected_rmse = np.average(squared_errors, weights=valid["w"]) ** 0.5
    assert lw.validate(fold, LINEAR_PIPELINE).score == pytest.approx(expected_rmse)


@pytest.mark.parametrize("input_mode", ["numbers", "features"])
def test_validate_encodes_and_imputes_for_numeric_estimator(input_mode):
    # The target becomes two classes, and "price" gets missing values. "kind" is categorical.
    frame = binarize_sales(make_shop_sales()).with_columns(price=pl.when(pl.col("price") > 1.5).then("price"))
    fold = lw.split(frame, "sold", time="day").fold
    # `on` selects the estimator's input: the encoded columns ("numbers"), or those and the derived "features".
    scores = lw.validate(fold, make_pipeline(StandardScaler(), LogisticRegression()), on=input_mode)
    assert scores.beats_baselines
    assert scores.scores["auc"] > 0.8


def test_backtest_of_estimator_matches_comparison_of_its_predictions(tmp_path):
    run = lw.train(make_shop_sales(), "sold", out=tmp_path / "run", **SMALL_FOREST)
    backtest = lw.backtest(run, LINEAR_PIPELINE)
    # A backtest of another estimator is not stored in the run.
    assert run.record.backtest is None
    backtest.to_frame().sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "predictions.csv")
    comparison = lw.compare(tmp_path / "run", tmp_path / "predictions.csv")
    # `theirs` is the score of the predictions file, and `ours` is that of latewood's model.
    assert (comparison.theirs, comparison.ours) == pytest.approx((backtest.score, lw.backtest(run).score))
    assert comparison.interval == pytest.approx(backtest.comparison.interval)
    # `looks` counts evaluations on the test set. The comparison used none, so `test` is the first.
    assert (comparison.looks, run.test().looks) == (0, 1)
