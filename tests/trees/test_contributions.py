"""Tests of permutation effects.

An effect is the change in a row's prediction when one group of features takes its values from another row, the donor.
`feature_groups` is each feature's group index. The last argument of both functions is the thread count.
"""

import numpy as np

from latewood.trees.contributions import compute_permutation_effects
from latewood.trees.predictor import predict_forest
from tests.trees.helpers import fit_small_forest


def test_permutation_effects_match_predictions_of_permuted_rows():
    forest, X = fit_small_forest(0, class_count=3)
    feature_groups = np.array([0, 1, 0, 2, 1])
    donor_indices = np.random.default_rng(0).permutation(len(X))
    effects = compute_permutation_effects(forest, X, donor_indices, feature_groups, 2)
    for group in range(3):
        permuted = np.where(feature_groups == group, X[donor_indices], X)
        np.testing.assert_allclose(
            effects[:, group], predict_forest(forest, permuted, 1) - predict_forest(forest, X, 1), atol=1e-12
        )
