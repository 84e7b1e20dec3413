"""Tests of the `monotonic_cst` parameter of the forest estimators."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor

import latewood as lw

CONSTRAINTS = [1, -1, 0]


def make_nonmonotonic_data(seed, row_count=600):
    """Return X and y. The sine term makes y decrease locally along column 0, against its constraint."""
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (row_count, 3))
    y = X[:, 0] + np.sin(5 * X[:, 0]) - X[:, 1] + X[:, 2] ** 2 + generator.normal(0, 0.5, row_count)
    return X, y


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
@pytest.mark.parametrize("seed", range(3))
def test_predict_respects_monotonic_constraints(criterion, seed):
    X, y = make_nonmonotonic_data(seed)
    X[::7, seed] = np.nan
    params = {"criterion": criterion, "monotonic_cst": CONSTRAINTS, "random_state": seed, "min_samples_leaf": 1 + seed}
    is_regression = criterion == "squared_error"
    forest = lw.ForestRegressor(10, **params) if is_regression else lw.ForestClassifier(10, **params)
    forest.fit(X, y if is_regression else y > 1)

    def predict_values(features):
        return forest.predict(features) if is_regression else forest.predict_proba(features)[:, 1]

    for step in ([0.2, 0, 0], [0, -0.2, 0]):
        increases = predict_values(X + step) - predict_values(X)
        assert increases.min() >= -1e-12
        assert increases.mean() > 0.005


def test_constrained_regressor_matches_scikit_learn_accuracy():
    X_train, y_train = make_nonmonotonic_data(0)
    X_test, y_test = make_nonmonotonic_data(1)

    def compute_test_score(forest_type):
        return forest_type(30, monotonic_cst=CONSTRAINTS, random_state=0).fit(X_train, y_train).score(X_test, y_test)

    assert compute_test_score(lw.ForestRegressor) > compute_test_score(RandomForestRegressor) - 0.02


@pytest.mark.parametrize(
    ("constraints", "expected_message"),
    [
        pytest.param([1, 0], "each of the 3 features", id="wrong length"),
        pytest.param([2, 0, 0], "must hold -1, 0 or 1", id="invalid direction"),
        pytest.param([1, 0, 0], "multiclass", id="multiclass target"),
    ],
)
def test_fit_rejects_invalid_constraints(constraints, expected_message):
    X, y = make_nonmonotonic_data(0)
    with pytest.raises(ValueError, match=expected_message):
        lw.ForestClassifier(2, monotonic_cst=constraints).fit(X, y.round())
