"""Prediction from raw rows: single records, batches, unusual columns and intervals.

The fixtures are in tests/conftest.py: `price_model` is a regressor fitted on `make_auctions`, and `class_model` a
three-class classifier fitted on `make_churn`. `NEW_AUCTIONS` has 300 other rows from `make_auctions`.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.core.executor import Executor
from latewood.data.read_counts import ReadCounts
from latewood.io.options import ReadOptions
from latewood.model.predict import PredictionRequest, predict_batches
from tests.datasets import make_auctions, make_churn
from tests.model.helpers import NEW_AUCTIONS


def test_predict_single_record_matches_shuffled_batch(price_model, class_model):
    for model, rows, options in (
        (price_model, NEW_AUCTIONS, {"interval": 0.9}),
        (class_model, make_churn(100, seed=1), {}),
    ):
        order = np.random.default_rng(0).permutation(rows.height)
        expected = model.predict(rows[order], **options).to_dicts()
        assert [model.predict(row, **options) for row in rows[order].to_dicts()] == expected
        text_records = rows[order].cast(pl.String).to_dicts()
        assert [model.predict(row, **options) for row in text_records[:30]] == expected[:30]


def test_predict_counts_unseen_category_and_treats_it_as_missing(class_model):
    rows = make_churn(5)
    with pytest.warns(UserWarning, match='5 in "plan"'):
        predictions = class_model.predict(rows.with_columns(plan=pl.lit("f")))
    assert predictions.equals(class_model.predict(rows.with_columns(plan=None)))
    assert predictions.columns == ["prediction", "p_Left", "p_Paused", "p_Stayed"]


def test_predict_ignores_column_order_and_extras_but_requires_inputs(price_model):
    assert price_model.predict(NEW_AUCTIONS.select(pl.lit("x").alias("extra"), *NEW_AUCTIONS.columns[::-1])).equals(
        price_model.predict(NEW_AUCTIONS)
    )
    assert price_model.predict(NEW_AUCTIONS[:0]).shape == (0, 1)
    with pytest.raises(lw.LatewoodError, match='lack "power"'):
        price_model.predict(NEW_AUCTIONS.drop("power"))


def test_predict_ignores_column_that_was_null_in_training():
    model = lw.fit(make_auctions(200).with_columns(notes=None), lw.Plan("price", time=("sold",), trees=5))
    assert model.predict(NEW_AUCTIONS.with_columns(notes=pl.lit("text"))).equals(model.predict(NEW_AUCTIONS))


@pytest.mark.parametrize("labels", [[True, False], [3, 7], ["01", "02"], ["None", "Mild"]])
def test_predict_returns_original_class_labels(labels):
    frame = make_churn(200).with_columns(outcome=pl.Series(labels * 100))
    assert set(lw.fit(frame, lw.Plan("outcome", time=("day",), trees=5)).predict(frame)["prediction"]) == set(labels)


def test_predict_intervals_cover_new_rows_and_widen_with_noise():
    generator = np.random.default_rng(0)
    noise_scale = 1 + 5 * (pl.col("state") == "Ohio")
    frame = make_auctions(8000).with_columns(
        price=pl.col("power") + pl.Series(generator.normal(size=8000)) * noise_scale
    )
    test_rows = frame[6500:]
    model = lw.fit(frame[:6500], lw.Plan("price", time=("sold",), trees=40, feature_share=0.8))
    results = model.predict(test_rows, interval=0.9).hstack(test_rows)
    # Intervals are calibrated on proxy fits: cheap cross-validation fits with larger errors than the final fit.
    # The 4% proxy-fit shrinkage makes Gaussian coverage 2 * cdf(0.96 * 1.645) - 1, with standard error 0.011.
    assert results["price"].is_between(results["lower"], results["upper"]).mean() == pytest.approx(0.886, abs=0.025)
    widths = dict(results.group_by("state").agg((pl.col("upper") - pl.col("lower")).mean()).rows())
    assert widths["Ohio"] > 2.5 * widths["Texas"]


def test_predict_batches_reads_files_lazily(price_model, tmp_path):
    NEW_AUCTIONS.write_csv(tmp_path / "a.csv")
    # This file starts like Parquet and is corrupt, which must not matter until its batch is requested.
    (tmp_path / "b.csv").write_bytes(b"PAR1 and then nothing")
    batches = predict_batches(
        price_model, tmp_path / "*.csv", PredictionRequest(), ReadOptions(), Executor(), ReadCounts()
    )
    assert next(batches).height == NEW_AUCTIONS.height
    with pytest.raises(lw.LatewoodError, match="corrupt"):
        next(batches)
