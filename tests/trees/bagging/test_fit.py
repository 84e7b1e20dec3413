"""Tests of random forest fitting, through the estimators, mostly against scikit-learn.

`SINGLE_TREE_PARAMS` gives one tree on all rows and features, like scikit-learn's decision tree.
`make_regression_data(row_count, feature_count, seed)` returns `X, y` with a nonlinear signal and no tied feature
values. `find_validation_error` returns None for a well-formed forest. A `class_count` of 0 means regression.
"""

import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import latewood as lw
from latewood.trees.forest import find_validation_error
from tests.trees.helpers import SINGLE_TREE_PARAMS, make_regression_data


def is_same_partition(first_labels, second_labels):
    return len(set(zip(first_labels, second_labels, strict=True))) == len(set(first_labels)) == len(set(second_labels))


def compute_rmse(y_pred, y_true):
    return np.sqrt(np.mean((y_pred - y_true) ** 2))


@pytest.mark.parametrize("seed", range(12))
def test_regression_tree_matches_sklearn_partition(seed):
    rng = np.random.default_rng(seed)
    X, y = make_regression_data(
        int(rng.choice([40, 300, 5000])), int(rng.integers(1, 20)), seed, missing_fraction=0.2 * (seed % 3 == 0)
    )
    params = {
        "min_samples_leaf": int(rng.choice([1, 3, 10])),
        "max_depth": [None, 4, 7][seed % 3],
        "min_samples_split": 6,
    }
    weights = rng.uniform(0.2, 3, len(y)) if seed % 2 else None
    model = lw.ForestRegressor(**SINGLE_TREE_PARAMS, **params).fit(X, y, weights)
    sklearn_model = DecisionTreeRegressor(**params).fit(X, y, weights)
    assert is_same_partition(model.apply(X)[:, 0], sklearn_model.apply(X))
    np.testing.assert_allclose(model.predict(X), sklearn_model.predict(X), atol=1e-6)
    assert find_validation_error(model.forest_) is None


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("class_count", [2, 5])
def test_classification_tree_matches_sklearn(criterion, class_count):
    X, y = make_regression_data(3000, 10)
    labels = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    weights = np.random.default_rng(1).uniform(1, 2, len(y))
    params = {"criterion": criterion, "max_depth": 4, "min_samples_leaf": 30}
    model = lw.ForestClassifier(**SINGLE_TREE_PARAMS, **params).fit(X, labels, weights)
    sklearn_model = DecisionTreeClassifier(**params).fit(X, labels, weights)
    np.testing.assert_allclose(model.predict_proba(X), sklearn_model.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(model.feature_importances_, sklearn_model.feature_importances_, atol=1e-5)


def compute_total_impurity(leaf_indices, outputs, weights):
    """Return the weighted squared error around the leaf means, which is Gini impurity for one-hot `outputs`."""
    total = 0.0
    for leaf in set(leaf_indices):
        leaf_outputs = outputs[leaf_indices == leaf]
        leaf_weights = weights[leaf_indices == leaf]
        total += leaf_weights @ ((leaf_outputs - np.average(leaf_outputs, axis=0, weights=leaf_weights)) ** 2).sum(
            axis=1
        )
    return total


@pytest.mark.parametrize("class_count", [0, 3])
def test_stump_matches_sklearn_impurity_on_small_data(class_count):
    """Compare impurities, because on few rows several splits may tie for the best."""
    rng = np.random.default_rng(class_count)
    for row_count in [*range(3, 30), 65, 131] * 4:
        X, y = make_regression_data(
            row_count, int(rng.choice([*range(1, 10), 45, 130])), seed=row_count, missing_fraction=row_count % 2 / 4
        )
        weights = rng.uniform(0.2, 3, row_count)
        if class_count:  # In half of the cases one class has zero weight, so the node has only two.
            y = np.append(np.arange(3), rng.integers(0, 3, row_count - 3))
            weights *= y != rng.integers(0, 6)
        params = {"max_depth": 1, "min_samples_leaf": int(rng.choice([1, 3]))}
        model_class = lw.ForestClassifier if class_count else lw.ForestRegressor
        sklearn_class = DecisionTreeClassifier if class_count else DecisionTreeRegressor
        leaf_indices = model_class(**SINGLE_TREE_PARAMS, **params).fit(X, y, weights).apply(X)[:, 0]
        sklearn_leaf_indices = sklearn_class(**params).fit(X, y, weights).apply(X)
        outputs = np.eye(3)[y] if class_count else y[:, None]
        expected = compute_total_impurity(sklearn_leaf_indices, outputs, weights)
        assert compute_total_impurity(leaf_indices, outputs, weights) == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_full_tree_reproduces_training_targets():
    X, y = make_regression_data(500, missing_fraction=0.2)
    model = lw.ForestRegressor(**SINGLE_TREE_PARAMS).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), y)
    assert find_validation_error(model.forest_) is None


def test_forest_matches_sklearn_accuracy():
    X, y = make_regression_data(8000, 12, missing_fraction=0.05)
    model, sklearn_model = (
        estimator_class(60, max_features=0.4, random_state=0, oob_score=True).fit(X[:4000], y[:4000])
        for estimator_class in (lw.ForestRegressor, RandomForestRegressor)
    )
    assert compute_rmse(model.predict(X[4000:]), y[4000:]) < 1.02 * compute_rmse(
        sklearn_model.predict(X[4000:]), y[4000:]
    )
    assert model.oob_score_ > sklearn_model.oob_score_ - 0.02
    # Subtracting each forest's test R² cancels its accuracy and most seed noise, leaving a standard error of 0.008.
    oob_bias, sklearn_oob_bias = (
        forest.oob_score_ - forest.score(X[4000:], y[4000:]) for forest in (model, sklearn_model)
    )
    assert oob_bias == pytest.approx(sklearn_oob_bias, abs=0.02)
    np.testing.assert_allclose(model.feature_importances_, sklearn_model.feature_importances_, atol=0.02)


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample", {0: 1, 1: 4, 2: 9}])
def test_class_weight_matches_sklearn(class_weight):
    X, y = make_regression_data(3000)
    labels = np.digitize(y, [1.0, 2.0])
    model, sklearn_model = (
        estimator_class(40, min_samples_leaf=20, class_weight=class_weight, random_state=0).fit(X, labels)
        for estimator_class in (lw.ForestClassifier, RandomForestClassifier)
    )
    np.testing.assert_allclose(
        model.predict_proba(X).mean(axis=0), sklearn_model.predict_proba(X).mean(axis=0), atol=0.015
    )


@pytest.mark.parametrize("bootstrap", [True, False])
def test_sample_weight_sets_sampling_probability(bootstrap):
    X = np.zeros((200, 1))
    y = np.zeros(200)
    # Row 0 has half of the total weight. The rows with the huge target have none, and must never be drawn.
    weights = np.r_[100.0, np.ones(100), np.zeros(99)]
    y[0] = 1
    y[101:] = 1e9
    tree_predictions = (
        lw.ForestRegressor(2000, max_samples=1, bootstrap=bootstrap, random_state=0)
        .fit(X, y, weights)
        .predict_per_tree(X[:1])
    )
    assert set(tree_predictions.ravel()) == {0, 1}
    assert tree_predictions.mean() == pytest.approx(0.5, abs=0.04)


def test_sampling_without_replacement_draws_max_samples_rows():
    X, y = make_regression_data()
    model = lw.ForestRegressor(5, max_samples=100, bootstrap=False, random_state=0).fit(X, y)
    assert model.n_nodes_ == 5 * 199  # A full tree on 100 rows has 199 nodes.


def test_oob_prediction_averages_out_of_bag_trees():
    X, y = make_regression_data()
    model = lw.ForestRegressor(3, oob_score=True, random_state=0).fit(X, y)
    tree_predictions = model.predict_per_tree(X)
    is_out_of_bag = tree_predictions != y[:, None]  # A fully grown tree reproduces the target of an in-bag row.
    has_prediction = is_out_of_bag.any(axis=1)
    np.testing.assert_array_equal(np.isnan(model.oob_prediction_), ~has_prediction)
    np.testing.assert_allclose(
        model.oob_prediction_[has_prediction],
        (tree_predictions * is_out_of_bag).sum(axis=1)[has_prediction] / is_out_of_bag.sum(axis=1)[has_prediction],
    )
    assert model.oob_coverage_ == has_prediction.mean() < 1
    assert np.isfinite(model.oob_score_)


@pytest.mark.parametrize("pair", [(20180130, 20180131), (0, 1e-7), (1.0, np.nextafter(1.0, 2)), (-1e308, 1e308)])
def test_split_separates_close_values_before_and_after_pickle(pair):
    X = np.array(pair * 10, dtype=float)[:, None]
    y = np.array([0.0, 1.0] * 10)
    model = lw.ForestRegressor(**SINGLE_TREE_PARAMS).fit(X, y)
    for estimator in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(estimator.predict(X), y)


@pytest.mark.parametrize("max_depth", [None, 1])
def test_split_finds_threshold_in_tail_of_million_values(max_depth):
    rng = np.random.default_rng(0)
    X = rng.lognormal(0, 3, (1_000_000, 1))
    threshold = np.quantile(X, 0.999)
    tail_rows = np.sort(X, axis=0)[-3000:]
    model = lw.ForestRegressor(2, max_depth=max_depth, random_state=0).fit(X, (X[:, 0] > threshold) * 1.0)
    # Bootstrap samples omit some rows next to the threshold, so a few errors are expected.
    assert np.abs(model.predict(tail_rows) - (tail_rows[:, 0] > threshold)).sum() <= 3


def test_fit_is_identical_for_any_thread_count():
    X, y = make_regression_data(6000, 10, missing_fraction=0.1)
    fits = [
        lw.ForestRegressor(21, max_features=0.5, n_jobs=thread_count, random_state=3, oob_score=True).fit(X, y)
        for thread_count in (1, 2, 7)
    ]
    results = {(fit.forest_.nodes.tobytes(), fit.predict(X).tobytes(), fit.oob_prediction_.tobytes()) for fit in fits}
    assert len(results) == 1


def fit_and_predict(seed):
    X, y = make_regression_data(3000)
    return lw.ForestRegressor(10, random_state=seed).fit(X, y).predict(X).tobytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_works_in_threads_and_after_fork():
    expected = [fit_and_predict(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit_and_predict, range(4))) == expected
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(fit_and_predict, range(4)).get(60) == expected


def test_keyboard_interrupt_stops_fit_and_its_threads():
    X, y = make_regression_data(100_000, 10)
    # Load the compiled kernels first, so that the signal arrives while trees are being grown.
    fit_and_predict(0)
    model = lw.ForestRegressor(100_000, min_samples_leaf=500)
    initial_thread_count = threading.active_count()
    timer = threading.Timer(1, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    timer.join()
    assert threading.active_count() == initial_thread_count
    assert not hasattr(model, "forest_")


def test_fit_raises_early_if_forest_exceeds_memory():
    with pytest.raises(lw.LatewoodError, match="GB is free"):
        lw.ForestRegressor(50_000).fit(*make_regression_data(1_000_000, 2))
