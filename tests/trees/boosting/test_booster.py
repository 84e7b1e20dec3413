"""Tests of `Booster` against scikit-learn, against brute force, and for its invariants.

`Booster` is histogram gradient boosting, and `fit_rounds` returns the new trees as a `Forest`. They predict raw scores:
the target, the log of its mean (Poisson and Tweedie losses) or logits (the "classes" loss, which alone uses
`class_count`). The last argument of `bin_features` and `predict_forest` is the thread count.
"""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from latewood.core.executor import map_parallel
from latewood.trees.boosting import booster
from latewood.trees.boosting.binning import bin_features
from latewood.trees.boosting.booster import Booster, BoostingParams
from latewood.trees.contributions import compute_path_contributions
from latewood.trees.forest import compute_node_means, concatenate_forests, find_validation_error
from latewood.trees.nodes import get_child_offset
from latewood.trees.predictor import predict_forest
from latewood.trees.tree_shap import compute_shap_values

SKLEARN_PARAMS = {
    "max_iter": 40,
    "learning_rate": 0.2,
    "max_leaf_nodes": 15,
    "l2_regularization": 3.0,
    "early_stopping": False,
}
LATEWOOD_PARAMS = {"learning_rate": 0.2, "max_leaf_nodes": 15, "feature_fraction": 1.0}


def make_dataset(row_count=4000, seed=0):
    """Return features, a noise-free nonlinear signal that also depends on missingness, and the random generator."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 7))
    X[:, 3] = rng.integers(0, 5, row_count)
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + X[:, 3] % 2
    is_missing = rng.random(row_count) < 0.2
    X[is_missing, 1] = np.nan
    return X, signal + is_missing, rng


def make_booster(X, y, class_count=0, weights=None, allowed_features=None, **params):
    allowed_features = tuple(range(X.shape[1])) if allowed_features is None else allowed_features
    return Booster(bin_features(X, 1), y, class_count, weights, allowed_features, BoostingParams(**params))


def fit_forest(X, y, rounds=40, **options):
    """Fit a booster and check that its forest is well formed."""
    forest = make_booster(X, y, **options).fit_rounds(rounds)
    assert find_validation_error(forest) is None
    return forest


def predict_raw_scores(forest, X):
    return predict_forest(forest, X, 1).reshape(len(X), -1).squeeze()


@pytest.mark.parametrize(
    ("loss", "sklearn_loss_params", "metric"),
    [
        ("squared", {}, metrics.mean_squared_error),
        ("huber", {}, metrics.mean_squared_error),
        ("absolute", {"loss": "absolute_error"}, metrics.mean_absolute_error),
        ("quantile", {"loss": "quantile", "quantile": 0.8}, lambda y, p: metrics.mean_pinball_loss(y, p, alpha=0.8)),
        ("poisson", {"loss": "poisson"}, metrics.mean_poisson_deviance),
        ("tweedie", {"loss": "poisson"}, lambda y, p: metrics.mean_tweedie_deviance(y, p, power=1.5)),
    ],
)
def test_regression_loss_matches_sklearn_accuracy(loss, sklearn_loss_params, metric):
    X, signal, rng = make_dataset(6000)
    has_log_link = loss in ("poisson", "tweedie")
    y = rng.poisson(np.exp(signal / 2)) if has_log_link else signal + rng.normal(size=len(X)) / 2
    weights = rng.uniform(0.2, 2, 3000)
    raw_scores = predict_raw_scores(
        fit_forest(X[:3000], y[:3000], weights=weights, loss=loss, quantile=0.8, **LATEWOOD_PARAMS), X[3000:]
    )
    sklearn_predictions = (
        HistGradientBoostingRegressor(**SKLEARN_PARAMS, **sklearn_loss_params)
        .fit(X[:3000], y[:3000], weights)
        .predict(X[3000:])
    )
    assert metric(y[3000:], np.exp(raw_scores) if has_log_link else raw_scores) < 1.05 * metric(
        y[3000:], sklearn_predictions
    )


@pytest.mark.parametrize("class_count", [2, 4, 30])
def test_classification_matches_sklearn_log_loss(class_count):
    X, signal, rng = make_dataset()
    # Classes of equal size, by the rank of the noisy signal.
    y = np.argsort(np.argsort(signal + rng.normal(size=len(X)) / 2)) * class_count // len(X)
    logits = predict_raw_scores(
        fit_forest(X[:2000], y[:2000], 15, class_count=class_count, loss="classes", **LATEWOOD_PARAMS), X[2000:]
    )
    logits = np.column_stack([np.zeros(2000), logits]) if class_count == 2 else logits
    sklearn_model = HistGradientBoostingClassifier(**SKLEARN_PARAMS | {"max_iter": 15}).fit(X[:2000], y[:2000])
    sklearn_loss = metrics.log_loss(y[2000:], sklearn_model.predict_proba(X[2000:]))
    assert -log_softmax(logits, axis=1)[np.arange(2000), y[2000:]].mean() < 1.04 * sklearn_loss


@pytest.mark.parametrize("seed", range(12))
def test_stump_matches_brute_force_split(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 30, (200, 1 + seed)).astype(float)
    X[rng.random(X.shape) < 0.2 * (seed % 2)] = np.nan
    y = rng.normal(size=200)
    left_masks = [
        (column <= threshold) | (np.isnan(column) & missing_goes_left)
        for column in X.T
        for threshold in range(-1, 30)
        for missing_goes_left in (False, True)
    ]
    min_squared_error = min(
        mask.sum() * y[mask].var() + (~mask).sum() * y[~mask].var() for mask in left_masks if 10 <= mask.sum() <= 190
    )
    stump = fit_forest(
        X, y, 1, learning_rate=1.0, max_leaf_nodes=2, min_samples_leaf=10, feature_fraction=1.0, l2_regularization=0.0
    )
    assert ((predict_raw_scores(stump, X) - y) ** 2).sum() == pytest.approx(min_squared_error, rel=1e-5)


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber", "poisson", "classes"])
@pytest.mark.parametrize("uses_random_thresholds", [False, True])
def test_monotonic_constraints_hold_exactly(loss, uses_random_thresholds):
    X, signal, _ = make_dataset(1500)
    y = signal > 0.5 if loss == "classes" else np.exp(signal - np.nan_to_num(X[:, 1]) / 2)
    forest = fit_forest(
        X,
        y,
        class_count=2,
        loss=loss,
        increasing_features=(0,),
        decreasing_features=(1,),
        uses_random_thresholds=uses_random_thresholds,
        bagging_fraction=0.8,
    )
    for column, direction in ((0, 1), (1, -1)):
        grid = np.repeat(X[:60], 50, axis=0)
        grid[:, column] = np.tile(np.linspace(-3, 3, 50), 60)
        differences = direction * np.diff(predict_raw_scores(forest, grid).reshape(60, 50))
        assert differences.min() >= 0
        assert differences.max() > 0


@pytest.mark.parametrize("class_count", [0, 20])
def test_fit_rounds_in_stages_matches_single_call(class_count):
    X, signal, _ = make_dataset(800)
    y = (signal * 4).astype(int) % 20
    params = {
        "class_count": class_count,
        "loss": "classes" if class_count else "huber",
        "bagging_fraction": 0.6,
        "uses_random_thresholds": True,
    }
    staged_booster = make_booster(X, y, **params)
    expected = fit_forest(np.asfortranarray(X), y, 10, **params)
    concatenated = concatenate_forests(
        [staged_booster.fit_rounds(3), staged_booster.fit_rounds(7)], expected.tree_count, 1.0
    )
    assert all(
        np.array_equal(array, expected_array)
        for array, expected_array in zip(concatenated[:5], expected[:5], strict=True)
    )  # The five array fields.
    assert not np.array_equal(fit_forest(X, y, 10, seed=1, **params).nodes, expected.nodes)


def test_small_histogram_pool_gives_same_trees(monkeypatch):
    X, y, _ = make_dataset()
    expected = fit_forest(X, y, 3, max_leaf_nodes=500, min_samples_leaf=2)
    monkeypatch.setattr(booster, "_HISTOGRAM_POOL_BYTES", 30_000)  # Enough for only a few of the 500 leaves.
    assert np.array_equal(fit_forest(X, y, 3, max_leaf_nodes=500, min_samples_leaf=2).nodes, expected.nodes)


def test_unseen_missing_value_goes_to_larger_child():
    X = np.arange(100.0)[:, None]
    for threshold in (25, 75):  # The larger child is first the one with target 1, then the one with target 0.
        forest = fit_forest(X, X[:, 0] >= threshold, 1, learning_rate=1.0, max_leaf_nodes=2, l2_regularization=0.0)
        assert predict_raw_scores(forest, np.array([[np.nan]])) == pytest.approx(float(threshold < 50), abs=1e-5)


def test_split_separates_missing_from_constant_value():
    X = np.where(np.arange(100) % 3, 1.0, np.nan)[:, None]
    y = np.isnan(X[:, 0]).astype(float)
    assert predict_raw_scores(fit_forest(X, y, 1, learning_rate=1.0, l2_regularization=0.0), X) == pytest.approx(
        y, abs=1e-5
    )


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber", "quantile"])
@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 20.0), (0.0, 1e-12), (0.0, 1e60)])
def test_target_offset_and_scale_preserve_accuracy(loss, offset, scale):
    X, y, _ = make_dataset(1000)
    baseline_error = np.abs(predict_raw_scores(fit_forest(X, y, loss=loss, **LATEWOOD_PARAMS), X) - y).mean()
    rescaled_predictions = (
        predict_raw_scores(fit_forest(X, offset + scale * y, loss=loss, **LATEWOOD_PARAMS), X) - offset
    ) / scale
    assert np.abs(rescaled_predictions - y).mean() < 1.15 * baseline_error


def test_zero_weight_rows_and_disallowed_features_are_ignored():
    X, y, rng = make_dataset(1000)
    X = X.round()
    has_weight = rng.random(1000) < 0.5
    X[~has_weight] = X[has_weight][0]  # So that the dropped rows do not change the bin edges.
    weighted_forest = fit_forest(
        X, np.where(has_weight, y, np.nan), weights=has_weight * 1.0, allowed_features=(0, 1, 3), bagging_fraction=0.7
    )
    subset_forest = fit_forest(X[has_weight][:, [0, 1, 3]], y[has_weight], bagging_fraction=0.7)
    assert np.array_equal(predict_raw_scores(weighted_forest, X), predict_raw_scores(subset_forest, X[:, [0, 1, 3]]))


def test_leaf_weights_equal_sum_of_sample_weights():
    X, y, rng = make_dataset(1000)
    weights = rng.uniform(1, 9, 1000)
    tree = fit_forest(X, y, 1, weights=weights, bagging_fraction=0.5)
    # A leaf is identified by its value, so both arrays are in order of leaf value. A leaf's child offset is 0.
    leaf_indices = np.unique(predict_raw_scores(tree, X), return_inverse=True)[1]
    leaf_weights = tree.node_weights[get_child_offset(tree.nodes) == 0][np.argsort(tree.leaf_values[:, 0])]
    assert leaf_weights == pytest.approx(np.bincount(leaf_indices, weights), rel=1e-5)


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber", "poisson", "tweedie"])
@pytest.mark.parametrize(("row_count", "allowed_features"), [(1, (0,)), (100, ()), (100, (0, 1))])
def test_constant_target_predicts_base_score(loss, row_count, allowed_features):
    X = make_dataset(row_count)[0]
    raw_scores = predict_raw_scores(
        fit_forest(X, np.full(row_count, 3.0), 3, loss=loss, allowed_features=allowed_features, bagging_fraction=0.5), X
    )
    assert raw_scores == pytest.approx(np.log(3) if loss in ("poisson", "tweedie") else 3, abs=1e-4)


def test_many_classes_share_trees_and_absent_classes_get_no_probability():
    X = make_dataset(2000)[0]
    # Only the even class indices occur.
    y = 2 * (np.argsort(np.argsort(X[:, 0])) // 20)
    forest = fit_forest(X, y, 10, class_count=200, loss="classes", l2_regularization=0.0)
    assert (forest.tree_count, forest.output_count) == (120, 200)  # At most 12 trees per round.
    assert np.exp(log_softmax(predict_raw_scores(forest, X), axis=1))[:, 1::2].max() < 1e-6


def test_concurrent_boosters_match_serial_boosters():
    X, y, _ = make_dataset()
    binned = bin_features(X, 1)

    def fit_leaf_values(seed):
        return (
            Booster(binned, y, 0, None, tuple(range(7)), BoostingParams(bagging_fraction=0.7, seed=seed))
            .fit_rounds(30)
            .leaf_values
        )

    assert all(map(np.array_equal, map_parallel(fit_leaf_values, range(4), 4), map(fit_leaf_values, range(4))))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (np.nan, {}, "finite"),
        (1.0, {"weights": np.zeros(9)}, "above 0"),
        (-1.0, {"loss": "poisson"}, "0 or more"),
        (2.0, {"loss": "classes", "class_count": 2}, "class indices"),
    ],
)
def test_invalid_targets_raise_value_error(target, options, message):
    with pytest.raises(ValueError, match=message):
        make_booster(np.eye(9), np.full(9, target), **options)


def test_contributions_sum_to_prediction_minus_weighted_mean():
    X, y, rng = make_dataset(500)
    weights = rng.uniform(1, 9, 500)
    forest = fit_forest(X, y, 5, weights=weights, bagging_fraction=0.6)
    raw_scores = predict_raw_scores(forest, X)
    path_contributions = compute_path_contributions(forest, compute_node_means(forest), X, np.arange(7), 1)
    for contributions in (path_contributions, compute_shap_values(forest, X, np.arange(7), 1)):
        assert contributions.sum(axis=(1, 2)) == pytest.approx(
            raw_scores - np.average(raw_scores, weights=weights), abs=1e-5
        )
