"""Contributions add up to the prediction, and credit the columns that cause it.

A contribution is an input column's part in the difference between a prediction and the base value, which is that of a
typical row. `shap=True` computes SHAP values instead of the default attribution. The fixtures are in tests/conftest.py:
`price_model` is a regressor fitted on `make_auctions`, and `class_model` a three-class classifier fitted on
`make_churn`. The first learns log(1 + price), with a time trend. `NEW_AUCTIONS` has 300 other rows from
`make_auctions`.
"""

import math

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_churn
from tests.model.helpers import NEW_AUCTIONS


@pytest.mark.parametrize("shap", [False, True])
def test_contributions_sum_to_log_prediction(price_model, shap):
    rows = NEW_AUCTIONS[:20]
    predictions = price_model.predict(rows)["prediction"]
    for explanation, prediction in zip(price_model.explain(rows, shap=shap), predictions, strict=True):
        amounts = [contribution.amount for contribution in explanation.contributions]
        assert explanation.base + sum(amounts) == pytest.approx(explanation.total, abs=1e-9)
        assert math.expm1(explanation.total) == pytest.approx(prediction) == explanation.prediction
        assert {contribution.column for contribution in explanation.contributions} == {*price_model.columns, "(trend)"}


@pytest.mark.parametrize("shap", [False, True])
def test_contributions_sum_to_probability_of_each_class(class_model, shap):
    rows = make_churn(20, seed=1)
    for label in class_model.target.classes:
        explanations = class_model.explain(rows, shap=shap, of_class=label)
        totals = explanations.base_values + explanations.contribution_matrix.sum(axis=1)
        np.testing.assert_allclose(totals, class_model.predict(rows)[f"p_{label}"], atol=1e-9)


def test_contributions_recover_true_slope(price_model):
    contributions = price_model.explain(NEW_AUCTIONS).to_frame()
    slope, _ = np.polyfit(NEW_AUCTIONS["power"], contributions["power"], 1)
    assert slope == pytest.approx(1 / 80, rel=0.25)  # `make_auctions` adds power / 80 to the log of the price.


def test_contributions_to_probability_correlate_with_true_cause(class_model):
    rows = make_churn(200, seed=1)
    # In `make_churn`, "spend" raises the probability of "Stayed". `of_class` ignores letter case.
    contributions = class_model.explain(rows, of_class="stayed").to_frame()
    assert np.corrcoef(contributions["spend"], rows["spend"])[0, 1] > 0.85


@pytest.mark.parametrize("shap", [False, True])
@pytest.mark.parametrize("transformer_name", ["products", "ratios", "differences"])
def test_contribution_of_derived_feature_goes_to_unusual_column(transformer_name, shap):
    generator = np.random.default_rng(0)
    delay = generator.exponential(10, 2000)
    hour = generator.uniform(8, 18, 2000)
    target = {"products": delay * hour, "ratios": delay / hour, "differences": delay - hour}[transformer_name]
    # The derived feature equals the target. `keep` stops the checks of the fit from excluding either input.
    features = {transformer_name: (("delay", "hour"),)}
    plan = lw.Plan("late", trees=10, feature_share=1.0, keep=("delay", "hour"), features=features)
    model = lw.fit(pl.DataFrame({"delay": delay, "hour": hour, "late": target}), plan)
    # The rows have a large delay, a late hour, a missing delay, and an hour of 0, which a ratio divides by.
    rows = pl.DataFrame({"delay": [60.0, 10.0, None, 10.0], "hour": [13.0, 17.5, 13.0, 0.0]})
    explanations = model.explain(rows, shap=shap)
    magnitudes = dict(zip(explanations.columns, np.abs(explanations.contribution_matrix.T), strict=True))
    assert magnitudes["hour"][0] < 0.05 * magnitudes["delay"][0]
    assert magnitudes["delay"][1] < 0.2 * magnitudes["hour"][1]
    assert magnitudes["hour"][2] <= 0.2 * magnitudes["delay"][2]
    totals = explanations.base_values + explanations.contribution_matrix.sum(axis=1)
    np.testing.assert_allclose(totals, model.predict(rows)["prediction"], atol=1e-9)
