"""Tests of `compare` with a table of another model's predictions.

A run is the result of `train`: a model with its plan (configuration), rows and report. `compare` scores the run's plan
(`ours`) and the given predictions (`theirs`) on the same rows, and `interval` is the confidence interval of their
`difference`. `looks` counts the evaluations on a test set. `make_shop_sales` has 500 rows, one per `day`, so
`frame[400:]` is the test set under `test=100`.
"""

import polars as pl
import pytest

import latewood as lw
from tests.shop_table import SMALL_FOREST, binarize_sales, make_shop_sales


@pytest.mark.parametrize("fold_count", [1, 2])
def test_compare_refits_at_origins_of_predictions(fold_count):
    run = lw.train(make_shop_sales(), "sold", horizon="110d", **SMALL_FOREST)
    # These are the plan's own out-of-fold predictions, so a refit at the start of each fold must reproduce them.
    predictions = lw.backtest(run, windows=fold_count).to_frame()
    comparison = lw.compare(run, predictions if fold_count > 1 else predictions.select("day", "prediction"))
    assert (comparison.rows, comparison.difference) == (predictions.height, 0)


def test_compare_on_test_set_counts_as_one_test_evaluation():
    frame = make_shop_sales()
    run = lw.train(frame, "sold", test=100, **SMALL_FOREST)
    predictions = frame[400:].select("day", guess=pl.col("sold") + 0.5)
    comparison = lw.compare(run, predictions)
    assert (comparison.theirs, comparison.better_model, comparison.looks) == (pytest.approx(0.5), "theirs", 1)
    assert lw.compare(run, predictions).looks == 1
    with pytest.raises(lw.LatewoodError, match="scored before"):
        run.test()
    result = run.test(again=True)
    assert (result.score, result.looks) == (pytest.approx(comparison.ours), 2)


def test_compare_model_with_itself_gives_zero_interval():
    frame = binarize_sales(make_shop_sales())
    run = lw.train(frame, "sold", test=100, **SMALL_FOREST)
    all_columns = run.model.predict(frame[400:], id="day")
    for predictions in (all_columns, all_columns.select("day", chance=f"p_{run.plan.positive}")):
        assert lw.compare(run, predictions).interval == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["sold"], "share no column"), (["kind", "sold"], "the same"), (["day"], "not clear")],
)
def test_compare_rejects_unmatchable_predictions(columns, message):
    run = lw.train(make_shop_sales(), "sold", **SMALL_FOREST)
    with pytest.raises(lw.LatewoodError, match=message):
        lw.compare(run, make_shop_sales().select(columns))
