"""Tests of TreeSHAP against the definition of Shapley values.

`feature_groups` is each feature's group index, and each group is one player. A `class_count` of 0 means regression. A
value's code is 1 plus the number of split thresholds below it, or 0 if it is missing. A node with child offset 0 is a
leaf, and its threshold code is an index into its tree's leaf values. The last argument of the prediction and
attribution functions is the thread count.
"""

import itertools
import math

import numpy as np
import pytest

import latewood as lw
from latewood.trees.contributions import compute_path_contributions
from latewood.trees.forest import compute_node_depths, compute_node_means
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code
from latewood.trees.predictor import encode_features, predict_forest
from latewood.trees.tree_shap import compute_shap_values
from tests.trees.helpers import fit_small_forest


def compute_base_value(forest):
    """Return the forest's mean prediction in training, from the weighted mean at each tree's root."""
    return compute_node_means(forest)[forest.node_offsets[:-1]].sum(axis=0) / forest.divisor


def compute_conditional_expectation(forest, codes, fixed_features):
    """Return the expected prediction given a row's `fixed_features`, weighting other splits by node weight."""

    def evaluate_node(tree_index, node_index):
        node = forest.nodes[node_index]
        left_index = node_index + get_child_offset(node)
        if left_index == node_index:
            return forest.leaf_values[forest.value_offsets[tree_index] + get_threshold_code(node)]
        if get_feature_index(node) in fixed_features:
            code = codes[get_feature_index(node)]
            goes_right = code > get_threshold_code(node) if code else get_missing_goes_right(node)
            return evaluate_node(tree_index, left_index + int(goes_right))
        child_indices = (left_index, left_index + 1)
        weighted_sum = sum(
            float(forest.node_weights[index]) * evaluate_node(tree_index, index) for index in child_indices
        )
        return weighted_sum / forest.node_weights[node_index]

    return sum(evaluate_node(index, forest.node_offsets[index]) for index in range(forest.tree_count)) / forest.divisor


@pytest.mark.parametrize(
    ("seed", "class_count", "feature_groups"),
    [(0, 0, [0, 1, 2, 3, 4]), (1, 3, [0, 1, 2, 3, 4]), (2, 0, [0, 1, 0, 2, 1])],
)
def test_shap_values_match_brute_force(seed, class_count, feature_groups):
    forest, X = fit_small_forest(seed, class_count, max_depth=7)
    group_count = max(feature_groups) + 1
    feature_groups = np.array(feature_groups)
    for codes, shap_values in zip(
        encode_features(forest, X[:4]), compute_shap_values(forest, X[:4], feature_groups, 2), strict=True
    ):
        subsets = [
            frozenset(subset)
            for size in range(group_count + 1)
            for subset in itertools.combinations(range(group_count), size)
        ]
        subset_values = {
            subset: compute_conditional_expectation(
                forest, codes, set(np.flatnonzero(np.isin(feature_groups, list(subset))))
            )
            for subset in subsets
        }
        for group in range(group_count):
            weighted_gains = [
                (subset_values[subset | {group}] - subset_values[subset])
                / group_count
                / math.comb(group_count - 1, len(subset))
                for subset in subsets
                if group not in subset
            ]
            np.testing.assert_allclose(shap_values[group], sum(weighted_gains), atol=1e-10)


def test_contributions_sum_to_prediction_in_deep_trees():
    rng = np.random.default_rng(0)
    # Sparse features and a noise target give very unbalanced trees.
    X = rng.random((1000, 100)) * (rng.random((1000, 100)) < 0.05)
    forest = lw.ForestRegressor(4, random_state=0).fit(X, rng.normal(size=1000)).forest_
    assert compute_node_depths(forest).max() > 60
    feature_groups = np.arange(100)
    for contributions in (
        compute_shap_values(forest, X[:70], feature_groups, 2),
        compute_path_contributions(forest, compute_node_means(forest), X[:70], feature_groups, 2),
    ):
        np.testing.assert_allclose(
            compute_base_value(forest) + contributions.sum(axis=1), predict_forest(forest, X[:70], 1), atol=1e-10
        )
