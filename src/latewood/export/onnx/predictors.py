"""The ONNX converter of each type of predictor, registered by type with `convert_predictor`.

A predictor is the fitted part of an ensemble member, such as its trees. Converters here read `rows` that have all
features of the pipeline, those of its transformers included.
"""

from functools import singledispatch
from typing import Any

import numpy as np

from latewood.ensemble.predictors.base import BasePredictor
from latewood.ensemble.predictors.seasonal_naive import SeasonalNaivePredictor
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.export.onnx.graph import GraphRows, GraphTensor, make_unsupported_export_error
from latewood.trees.forest import Forest
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code


@singledispatch
def convert_predictor(predictor: BasePredictor, rows: GraphRows) -> GraphTensor:
    """Return `predictor.predict_raw` for `rows`, of shape (row_count, output_count).

    Raises:
        LatewoodError: If no converter is registered for the type of `predictor`.
    """
    raise make_unsupported_export_error(f'a member of type "{predictor.__struct_config__.tag}"')


@convert_predictor.register
def _convert_trees(predictor: TreePredictor, rows: GraphRows) -> GraphTensor:
    return convert_forest(predictor.forest, rows)


@convert_predictor.register
def _convert_seasonal_naive(predictor: SeasonalNaivePredictor, rows: GraphRows) -> GraphTensor:
    if predictor.feature_index is None:
        zeros = rows.timestamps.fill_nan(0) * 0
        return zeros + predictor.default_value
    return rows.get_feature(predictor.feature_index).fill_nan(predictor.default_value)


def convert_forest(forest: Forest, rows: GraphRows) -> GraphTensor:
    """Return the predictions of `forest` for `rows`, of shape (row_count, output_count).

    TreeEnsemble is the only tree operator whose thresholds, leaves and sums are all float64. Its leaves hold a single
    value, so with several outputs each tree yields the index of its leaf's values, which are gathered afterwards.
    """
    is_leaf = get_child_offset(forest.nodes) == 0
    leaf_indices = np.flatnonzero(is_leaf)
    leaf_tree_indices = forest.node_offsets.searchsorted(leaf_indices, "right") - 1
    # In a leaf, the threshold field holds the index of its values within the tree.
    value_indices = forest.value_offsets[leaf_tree_indices] + get_threshold_code(forest.nodes[leaf_indices])
    feature_indices = np.unique(get_feature_index(forest.nodes[~is_leaf]))
    # A forest with no split reads no feature, but the operator needs an input.
    features = rows.take_features(feature_indices.tolist()) if len(feature_indices) else rows.timestamps
    has_one_output = forest.output_count == 1
    outputs = features.apply_op(
        "TreeEnsemble",
        n_targets=1 if has_one_output else forest.tree_count,
        **_build_split_attributes(forest, is_leaf, feature_indices),
        leaf_targetids=[0] * len(leaf_indices) if has_one_output else leaf_tree_indices.tolist(),
        leaf_weights=(forest.leaf_values[value_indices, 0] if has_one_output else value_indices).astype(np.float64),
    )
    if not has_one_output:
        outputs = outputs.cast(np.int64).gather_from(forest.leaf_values).cast(np.float64).sum(keepdims=False)
    return outputs / forest.divisor


def _build_split_attributes(forest: Forest, is_leaf: np.ndarray, feature_indices: np.ndarray) -> dict[str, Any]:
    """Return the attributes of TreeEnsemble that describe the splits. It numbers splits and leaves separately.

    Args:
        forest: The trees.
        is_leaf: A flag for each of `forest.nodes`.
        feature_indices: The sorted features that form the operator's input.
    """
    root_indices = forest.node_offsets[:-1]
    is_split = ~is_leaf
    is_split[root_indices] = True  # A root must be a split, so a lone leaf becomes one with itself on both sides.
    split_ids = is_split.cumsum() - 1
    node_ids = np.where(is_leaf, is_leaf.cumsum() - 1, split_ids)

    split_indices = np.flatnonzero(is_split)
    splits = forest.nodes[split_indices]
    has_children = ~is_leaf[split_indices]
    left_indices = split_indices + get_child_offset(splits)
    right_indices = left_indices + has_children
    split_features = np.maximum(get_feature_index(splits), 0)
    threshold_codes = get_threshold_code(splits)
    has_threshold = (threshold_codes > 0) & has_children  # Code 0 sends every value that is not missing to the right.
    threshold_indices = np.where(has_threshold, forest.thresholds.offsets[split_features] + threshold_codes - 1, -1)
    return {
        "tree_roots": split_ids[root_indices].tolist(),
        "nodes_modes": np.zeros(len(splits), np.uint8),  # BRANCH_LEQ: the true branch is at or below the threshold.
        "nodes_featureids": feature_indices.searchsorted(split_features).tolist(),
        "nodes_splits": np.append(forest.thresholds.values, -np.inf)[threshold_indices],
        "nodes_missing_value_tracks_true": (1 - get_missing_goes_right(splits)).tolist(),
        "nodes_truenodeids": node_ids[left_indices].tolist(),
        "nodes_trueleafs": is_leaf[left_indices].astype(int).tolist(),
        "nodes_falsenodeids": node_ids[right_indices].tolist(),
        "nodes_falseleafs": is_leaf[right_indices].astype(int).tolist(),
    }
