"""Tests of the scikit-learn interface of `ForestRegressor` and `ForestClassifier`.

`make_regression_data` returns `X, y` with a nonlinear signal. `SINGLE_TREE_PARAMS` gives one fully grown tree on all
rows and features, which reproduces its training targets.
"""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import latewood as lw
from tests.trees.helpers import SINGLE_TREE_PARAMS, make_regression_data


def get_expected_failed_checks(estimator):
    reason = "repeating rows changes the bootstrap sample, so it is not equivalent to weighting them"
    return {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}


@parametrize_with_checks(
    [lw.ForestRegressor(10), lw.ForestClassifier(10)], expected_failed_checks=get_expected_failed_checks
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_estimator_supports_grid_search_and_pickle():
    X, y = make_regression_data()
    search = GridSearchCV(
        make_pipeline(StandardScaler(), lw.ForestRegressor(20, random_state=0)), {"forestregressor__max_depth": [1, 8]}
    ).fit(X, y)
    assert search.best_params_ == {"forestregressor__max_depth": 8}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_unsupported_parameter_raises_error():
    with pytest.raises(TypeError, match="ccp_alpha"):
        lw.ForestRegressor(ccp_alpha=0.1)
    with pytest.raises(ValueError, match="criterion"):
        lw.ForestRegressor(criterion="poisson").fit(*make_regression_data())


def test_predict_is_identical_for_single_rows_and_any_layout():
    X, y = make_regression_data(700, missing_fraction=0.1)
    model = lw.ForestRegressor(150, random_state=0).fit(X, y)
    expected = model.predict(X)
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in X[:50]], expected[:50])
    np.testing.assert_array_equal(model.predict(np.asfortranarray(X)), expected)
    np.testing.assert_allclose(np.mean([tree.predict(X) for tree in model.estimators_], axis=0), expected)


def test_warm_start_matches_single_fit():
    X, y = make_regression_data()
    model = lw.ForestRegressor(5, warm_start=True, random_state=0).fit(X, y).set_params(n_estimators=12).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), clone(model).fit(X, y).predict(X))


@pytest.mark.parametrize(
    "make_frame",
    [pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).astype({"shop": "category"})],
)
def test_fit_accepts_high_cardinality_text_columns(make_frame):
    # More categories than fit in 16 bits.
    shops = np.arange(140_000) % 70_000
    frame = make_frame({"shop": [f"s{shop}" for shop in shops], "size": shops * 0.0})
    y = shops % 7 * 1.0
    model = lw.ForestRegressor(**SINGLE_TREE_PARAMS).fit(frame[:140_000], y)
    np.testing.assert_array_equal(model.predict(frame[:500]), y[:500])
    unseen_prediction, missing_prediction = model.predict(make_frame({"shop": ["new", None], "size": [0.0, 0.0]}))
    assert unseen_prediction == missing_prediction
