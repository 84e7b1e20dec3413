"""Tests of `export/onnx/ensemble.py`: the exported predictions, classes and quantiles match `predict`.

A `Plan` is a model's configuration, and `but` returns a modified copy. `SMALL_PORTABLE` holds `Plan` settings for a
small model that uses only exportable features. The fixture `all_features_plan` has target encoding, lags, a trend,
recency weights, and both a forest and a booster. `perturb_values` adds nulls, unseen values and unnormalized labels.
"""

import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_auctions, make_churn
from tests.export.helpers import (
    MODEL_FILE_NAME,
    SMALL_PORTABLE,
    assert_graph_matches_predict,
    onnx,
    perturb_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


@pytest.mark.parametrize(
    "settings", [{}, {"loss": "poisson", "metric": "rmse"}, {"history": "features", "gap_days": 20}]
)
def test_regression_matches_predict_during_and_after_training_period(all_features_plan, settings, tmp_path):
    frame = make_auctions(1500, inflation=0.15)
    model = lw.fit(frame[:1200], all_features_plan.but(**SMALL_PORTABLE, **settings))
    assert_graph_matches_predict(model, perturb_values(frame), tmp_path)
    onnx_model = onnx.load(tmp_path / MODEL_FILE_NAME)
    onnx.checker.check_model(onnx_model, full_check=True)
    assert {node.domain for node in onnx_model.graph.node} == {"", "ai.onnx.ml"}  # No custom operators.


@pytest.mark.parametrize(
    ("class_count", "settings"), [(2, {"threshold": 0.3}), (3, {"calibration": "recent"}), (3, {})]
)
def test_classification_matches_predict(class_count, settings, tmp_path):
    frame = make_churn(900, classes=class_count)
    features = {"linear": (("spend", "plan"),)}
    plan = lw.Plan("outcome", time=("day",), means=(("customer",),), features=features, model="blend", **SMALL_PORTABLE)
    assert_graph_matches_predict(lw.fit(frame[:700], plan.but(**settings)), perturb_values(frame), tmp_path)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Boolean])
def test_predicted_class_keeps_dtype_without_time_column(dtype, tmp_path):
    frame = make_churn(400).with_columns((pl.col("outcome") == "Yes").cast(dtype))
    model = lw.fit(frame, lw.Plan("outcome", one_hot=("customer",), **SMALL_PORTABLE))
    assert_graph_matches_predict(model, perturb_values(frame), tmp_path)


def test_quantiles_match_predict_before_and_after_update(all_features_plan, tmp_path):
    frame = make_auctions(1800, inflation=0.15)
    is_after_training = pl.int_range(pl.len()) > 1200  # These rows get labels that only the update sees.
    frame = frame.with_columns(model=pl.when(is_after_training).then(pl.col("model") + "b").otherwise("model"))
    model = lw.fit(frame[:1200], all_features_plan.but(quantiles=(0.9, 0.1), **SMALL_PORTABLE))
    assert model.predict(frame[:1]).columns == ["prediction", "q_0.1", "q_0.9"]
    assert_graph_matches_predict(model, perturb_values(frame), tmp_path)
    assert_graph_matches_predict(model.update(frame[1210:1600]), perturb_values(frame), tmp_path)
