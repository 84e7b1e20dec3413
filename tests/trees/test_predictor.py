"""Tests of every traversal kernel against a reference traversal in Python.

A `Forest` stores all trees in flat arrays, with each node packed into an integer. A leaf has child offset 0, and its
threshold code is an index into its tree's leaf values. A `class_count` of 0 means regression. The last argument of
`predict_forest` and `bin_features` is the thread count.
"""

import numpy as np
import pytest

import latewood as lw
from latewood.trees import traversal
from latewood.trees.boosting.binning import bin_features
from latewood.trees.boosting.booster import Booster, BoostingParams
from latewood.trees.forest import merge_forests
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code
from latewood.trees.predictor import predict_forest
from latewood.trees.vector_traversal import can_traverse_vectorized


def predict_reference(forest, row):
    """Predict one row by following the documented node format."""
    sums = np.zeros(forest.output_count)
    for tree_index in range(forest.tree_count):
        node_index = int(forest.node_offsets[tree_index])
        while get_child_offset(node := int(forest.nodes[node_index])):
            value = row[get_feature_index(node)]
            thresholds = forest.thresholds.get_feature_thresholds(get_feature_index(node))
            if np.isnan(value):
                goes_right = get_missing_goes_right(node)
            else:
                # Code 0 separates missing values from all others, and code k is the feature's k-th threshold.
                goes_right = get_threshold_code(node) == 0 or value > thresholds[get_threshold_code(node) - 1]
            node_index += get_child_offset(node) + int(goes_right)
        sums += forest.leaf_values[forest.value_offsets[tree_index] + get_threshold_code(node)]
    return sums / forest.divisor


def make_training_data(class_count, row_count=6000):
    """Return `X, y` with constant, categorical and continuous features, and informative missing values."""
    rng = np.random.default_rng(class_count)
    X = rng.normal(size=(row_count, 6))
    X[:, 0] = 7
    X[:, 3] = rng.integers(0, 3, row_count)
    X[:, 4] = 1
    y = np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + X[:, 5] ** 3 / 9
    is_missing = rng.random(X.shape) < [0, 0.2, 0.1, 0, 0.5, 0]
    X[is_missing] = np.nan
    y += is_missing @ [0, 1, 0, 0, -1, 0]
    return X, np.argsort(np.argsort(y)) * class_count // row_count if class_count else y


def make_boundary_rows(forest, row_count):
    """Return rows whose values are at a threshold, just above one, infinite or missing."""
    rng = np.random.default_rng(1)
    columns = []
    for feature_index in range(forest.feature_count):
        thresholds = forest.thresholds.get_feature_thresholds(feature_index)
        boundary_values = rng.choice(np.concatenate([thresholds, np.nextafter(thresholds, np.inf), [0.0]]), row_count)
        columns.append(
            np.where(rng.random(row_count) < 0.2, rng.choice([np.nan, np.inf, -np.inf], row_count), boundary_values)
        )
    return np.column_stack(columns)


def assert_matches_reference(forest):
    """Compare with the reference for each memory layout, thread count and batch size that selects another code path."""
    rows = make_boundary_rows(forest, 333)
    expected = [predict_reference(forest, row) for row in rows]
    np.testing.assert_array_equal(predict_forest(forest, rows, 1), expected)
    np.testing.assert_array_equal(predict_forest(forest, np.asfortranarray(rows), 2), expected)
    np.testing.assert_array_equal(predict_forest(forest, np.tile(rows, (30, 1)), 3)[-333:], expected)
    np.testing.assert_array_equal(predict_forest(forest, rows[:14:2], 1), expected[:14:2])
    np.testing.assert_array_equal([predict_forest(forest, row[None], 1)[0] for row in rows], expected)
    assert predict_forest(forest, rows[:0], 2).shape == (0, forest.output_count)


@pytest.mark.parametrize(
    ("class_count", "max_leaf_nodes"), [(0, 1), (0, 31), (0, 128), (0, 129), (2, 7), (3, 7), (14, 7)]
)
def test_predict_boosted_trees_matches_reference(class_count, max_leaf_nodes):
    X, y = make_training_data(class_count)
    params = BoostingParams(
        "classes" if class_count else "squared", max_leaf_nodes=max_leaf_nodes, min_samples_leaf=3, feature_fraction=1.0
    )
    forest = Booster(bin_features(X, 1), y, class_count, None, tuple(range(6)), params).fit_rounds(
        2 if class_count else 12
    )
    assert can_traverse_vectorized(forest) == (max_leaf_nodes <= 128)  # Node indices must fit in a byte.
    assert_matches_reference(forest)
    # Merging drops the unused thresholds, which changes the threshold codes.
    assert_matches_reference(merge_forests([forest], 1.0))


@pytest.mark.parametrize("searches_per_step", [0, np.inf], ids=["by values", "by codes"])
@pytest.mark.parametrize(("class_count", "row_count"), [(0, 6000), (7, 6000), (7, 150)])
def test_predict_random_forest_matches_reference(class_count, row_count, searches_per_step, monkeypatch):
    # 0 makes the kernel compare raw values, and infinity makes it encode each row as integer codes first.
    monkeypatch.setattr(traversal, "_SEARCHES_PER_STEP", searches_per_step)
    estimator = (lw.ForestClassifier if class_count else lw.ForestRegressor)(5, random_state=0)
    assert_matches_reference(estimator.fit(*make_training_data(class_count, row_count)).forest_)
