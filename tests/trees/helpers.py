"""Datasets and forests that the tests of the tree kernels share."""

import numpy as np

import latewood as lw

SINGLE_TREE_PARAMS = {"n_estimators": 1, "bootstrap": False, "max_features": None, "random_state": 0}


def fit_small_forest(seed, class_count=0, **params):
    """Return a three-tree forest and its training matrix, which has an interaction and missing values.

    A `class_count` of 0 means regression.
    """
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((200, 5)) < 0.1, np.nan, rng.integers(-4, 5, (200, 5)))
    y = np.nan_to_num(X[:, 0] * X[:, 1] + X[:, 2]) + rng.normal(size=200)
    if class_count:
        y = np.digitize(y, np.linspace(-3, 3, class_count - 1))
    estimator_class = lw.ForestClassifier if class_count else lw.ForestRegressor
    return estimator_class(3, random_state=seed, **params).fit(X, y).forest_, X


def make_regression_data(row_count=400, feature_count=6, seed=0, missing_fraction=0.0):
    """Return `X, y` with a nonlinear signal. Feature values are distinct, also in scikit-learn's float32."""
    rng = np.random.default_rng(seed)
    X = rng.permuted(np.tile(np.arange(row_count) / 64, (feature_count, 1)), axis=1).T
    # A uniform distribution that starts at 0 has a mean of about 1.7 standard deviations.
    standardized = X / X.std() - 1.7
    y = (
        np.sin(2 * standardized[:, 0])
        + standardized[:, 1 % feature_count] * standardized[:, 2 % feature_count]
        + rng.normal(size=row_count) / 3
    )
    return np.where(rng.random(X.shape) < missing_fraction, np.nan, X), y
