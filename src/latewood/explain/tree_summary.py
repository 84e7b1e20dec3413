"""Describes the top levels of one of a model's decision trees, with splits in terms of the input columns."""

import numpy as np

from latewood.core.durations import SECONDS_PER_DAY
from latewood.display.formatting import format_value, truncate_text
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.explain.contributions import Explainer
from latewood.explain.results import TreeSummary
from latewood.features.pipeline import FeaturePipeline
from latewood.io.parsing.dates import format_iso_timestamp
from latewood.trees.forest import Forest, compute_node_means
from latewood.trees.nodes import get_child_offset, get_feature_index, get_missing_goes_right, get_threshold_code

_MAX_NAMED_SOURCE_COUNT = 3  # A feature of more columns is named without them.
_MAX_FINITE_THRESHOLD = 1e299  # A larger threshold separates only missing values from the others.
_MAX_LABEL_LENGTH = 24


def summarize_first_tree(explainer: Explainer, depth: int = 3) -> TreeSummary:
    """Return the top `depth` levels of splits in a tree of the first of `explainer.members` that has trees.

    The tree is the member's first, or for a multiclass booster the first for the positive class. If no member has
    trees, the result is a single node that says so.
    """
    for member in explainer.members:
        if isinstance(member.predictor, TreePredictor):
            return _summarize_member(explainer, member, member.predictor, depth)
    output_name = explainer.format_output_name(explainer.target.positive_index)
    return TreeSummary(output_name, {"": ("", "This model has no trees.")})


def _summarize_member(
    explainer: Explainer, member: EnsembleMember, predictor: TreePredictor, depth: int
) -> TreeSummary:
    class_index = explainer.target.positive_index
    # A multiclass booster has one tree for each class in each round.
    tree_index = class_index if predictor.is_boosted and predictor.output_count > 1 else 0
    tree = predictor.forest.slice_trees(tree_index, tree_index + 1)
    node_means = compute_node_means(tree)[:, class_index if tree.output_count > 1 else 0]
    output_name = explainer.format_output_name(class_index)
    if member.base_margin.trend:
        output_name += ", minus the trend"
    if predictor.is_boosted or member.base_margin.linear_margin:
        output_name = f"Correction to {output_name}"
        if explainer.output_transform.uses_log_target:
            output_name += ", on the log scale"
    elif explainer.target.class_count == 2 and class_index == 0:
        node_means = 1 - node_means  # A binary tree holds the probability of class 1.
    else:
        node_means = explainer.output_transform.inverse_transform_target(node_means)
    return TreeSummary(output_name, _describe_nodes(explainer.encoder.pipeline, tree, node_means, depth))


def _describe_nodes(
    pipeline: FeaturePipeline, tree: Forest, node_means: np.ndarray, depth: int
) -> dict[str, tuple[str, str]]:
    """Return `TreeSummary.nodes` for the top `depth` levels of `tree`, in preorder."""
    nodes: dict[str, tuple[str, str]] = {}

    def visit_node(index: int, path: str) -> None:
        node = int(tree.nodes[index])
        row_fraction = tree.node_weights[index] / tree.node_weights[0]
        caption = f"{format_value(float(node_means[index]))} · {row_fraction:.0%} of rows"
        child_offset = get_child_offset(node)
        if not child_offset or len(path) == depth:
            nodes[path] = ("", caption)
            return
        thresholds = tree.thresholds.get_feature_thresholds(get_feature_index(node))
        nodes[path] = (_format_split(pipeline, node, thresholds), caption)
        visit_node(index + child_offset, path + "y")
        visit_node(index + child_offset + 1, path + "n")

    visit_node(0, "")
    return nodes


def _format_split(pipeline: FeaturePipeline, node: int, thresholds: np.ndarray) -> str:
    """Return the split of a bit-packed `node` as a question, whose answer is yes for the rows that go left."""
    feature = pipeline.features[get_feature_index(node)]
    name = feature.name if len(feature.source_columns) <= _MAX_NAMED_SOURCE_COUNT else feature.part
    threshold_code = get_threshold_code(node)
    if not threshold_code or thresholds[threshold_code - 1] > _MAX_FINITE_THRESHOLD:
        return f"{name} is not missing?" if get_missing_goes_right(node) else f"{name} is missing?"
    threshold = round(float(thresholds[threshold_code - 1]), 15) + 0.0  # Adding 0 converts -0 to 0.
    encoder = pipeline.preprocessor.get_column_encoder(feature.source_columns[0])
    labels = {"value": encoder.labels, "kind": encoder.quantity_units}.get(feature.part) if encoder else None
    if labels:
        category_code = min(max(int(threshold), 1), len(labels))  # Codes start at 1.
        return f'{name} up to "{truncate_text(labels[category_code - 1], _MAX_LABEL_LENGTH)}"?'
    if feature.part == "elapsed" and pipeline.preprocessor.has_calendar:
        return f"before {_format_date(threshold * SECONDS_PER_DAY)}?"
    if encoder and encoder.logical_type == "date" and feature.part == "value":
        return f"{name} ≤ {_format_date(threshold)}?"
    return f"{name} ≤ {threshold:.6g}?"


def _format_date(timestamp: float) -> str:
    return format_iso_timestamp(timestamp)[:10]
