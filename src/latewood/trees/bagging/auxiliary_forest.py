"""A small, fast random forest for diagnostics and intermediate estimates, such as feature screening."""

import numpy as np

from latewood.core.executor import Executor
from latewood.trees.bagging.fit import (
    RandomForestParams,
    compute_in_bag_bits,
    generate_tree_seeds,
    grow_forest,
    prepare_forest_inputs,
)
from latewood.trees.forest import Forest
from latewood.trees.predictor import predict_forest, predict_out_of_bag
from latewood.trees.ranks import Cuts, RankedMatrix, rank_features

_FEATURE_FRACTION = 0.4  # Of the allowed features, tried at each node.
_MAX_FEATURES_PER_NODE = 48  # Bounds the fit time on wide tables.


def fit_auxiliary_forest(
    features: np.ndarray,
    targets: np.ndarray,
    class_count: int,
    executor: Executor,
    seed: int,
    allowed_features: tuple[int, ...] | None = None,
    sample_weight: np.ndarray | None = None,
    precomputed_ranks: tuple[RankedMatrix, Cuts] | None = None,
    min_samples_leaf: int = 5,
    tree_count: int = 16,
) -> tuple[Forest, np.ndarray]:
    """Fit a small random forest on this machine and predict its training rows out of bag.

    Args:
        features: Shape (row_count, feature_count), with NaN for missing values.
        targets: Numeric targets or class indices, shape (row_count,).
        class_count: Number of classes, or 0 for regression.
        executor: Supplies the thread count. Its cluster, if any, is not used.
        seed: Random seed.
        allowed_features: Indices of the features that may be split on. None allows all.
        sample_weight: Relative probability of drawing each row.
        precomputed_ranks: The result of `rank_features(features)`, if available.
        min_samples_leaf: Minimum number of distinct rows in a leaf.
        tree_count: Number of trees.

    Returns:
        The forest, and out-of-bag predictions of shape (row_count, output_count). A row that is in every tree's
        sample gets the prediction of the full forest.
    """
    ranked_matrix, thresholds = precomputed_ranks or rank_features(features, executor.thread_count)
    feature_count = len(allowed_features or features.T)
    params = RandomForestParams(
        max_features=max(1, min(round(_FEATURE_FRACTION * feature_count), _MAX_FEATURES_PER_NODE)),
        min_samples_leaf=min_samples_leaf,
        max_samples=max(1, len(targets) * 2 // 3),
        allowed_features=allowed_features,
    )
    inputs = prepare_forest_inputs(ranked_matrix, targets, class_count, sample_weight, params)
    seeds = generate_tree_seeds(seed, tree_count)
    local_executor = Executor(executor.thread_count)
    forest = grow_forest(inputs, thresholds, seeds, local_executor)
    in_bag_bits = compute_in_bag_bits(inputs.row_sampler, len(features), seeds, local_executor.thread_count)
    predictions = predict_out_of_bag(forest, features, in_bag_bits, local_executor.thread_count)
    is_always_in_bag = np.isnan(predictions[:, 0])
    predictions[is_always_in_bag] = predict_forest(forest, features[is_always_in_bag], 1)
    return forest, predictions
