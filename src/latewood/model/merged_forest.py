"""Scores a few rows with the trees of all members merged into one forest.

For a few rows, the fixed cost of a call is significant, so one traversal is faster than one for each member.
"""

import pickle

import numpy as np

from latewood.core.jit import jit_kernel
from latewood.ensemble.learners.base_margin import BaseMargin
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.pipeline import ModelInputs
from latewood.trees.forest import Forest, merge_forests
from latewood.trees.nodes import get_threshold_code
from latewood.trees.predictor import find_leaf_indices


def can_merge_members(members: tuple[EnsembleMember, ...]) -> bool:
    """Return whether there are several members, some have trees, and those have the same number of outputs."""
    output_counts = {member.predictor.output_count for member in members if isinstance(member.predictor, TreePredictor)}
    return len(members) > 1 and len(output_counts) == 1


class MergedMembers:
    """Holds a merged copy of the members' trees. Members without trees are scored separately."""

    def __init__(self, members: tuple[EnsembleMember, ...]) -> None:
        forests: list[Forest] = []
        self._other_members: list[tuple[int, EnsembleMember]] = []
        # Many members have equal base margins, which are computed once. Pickling compares their arrays by value.
        margin_groups: dict[bytes, tuple[BaseMargin, list[int]]] = {}
        for member_index, member in enumerate(members):
            if not isinstance(member.predictor, TreePredictor):
                self._other_members.append((member_index, member))
                continue
            margin = member.base_margin
            if margin.trend or margin.margin_feature_indices or margin.intercept:
                _, forest_indices = margin_groups.setdefault(pickle.dumps(margin), (margin, []))
                forest_indices.append(len(forests))
            forests.append(member.predictor.forest)
        self._margin_groups = list(margin_groups.values())
        self._forest = merge_forests(forests, 1.0)
        self._tree_offsets = np.cumsum([0, *(forest.tree_count for forest in forests)])
        self._divisors = np.array([forest.divisor for forest in forests], float)

    def predict_scores(self, inputs: ModelInputs) -> list[np.ndarray]:
        """Return each member's scores for `inputs`, of shape (row_count, output_count), as its own method would."""
        forest = self._forest
        forest_count = len(self._divisors)
        tree_scores = np.empty((forest_count, len(inputs.timestamps), forest.output_count))
        _sum_leaf_values(
            find_leaf_indices(forest, inputs.feature_matrix, 1),
            forest.nodes,
            forest.leaf_values,
            forest.node_offsets,
            forest.value_offsets,
            self._tree_offsets,
            self._divisors,
            tree_scores,
        )
        for margin, forest_indices in self._margin_groups:
            gain, offset = margin.compute_affine_map(inputs)
            for index in forest_indices:
                tree_scores[index, :, 0] = gain * tree_scores[index, :, 0] + offset
        scores = [tree_scores[index] for index in range(forest_count)]
        for member_index, member in self._other_members:
            scores.insert(member_index, member.predict_scores(inputs, 1))
        return scores


@jit_kernel
def _sum_leaf_values(
    leaf_indices: np.ndarray,
    nodes: np.ndarray,
    leaf_values: np.ndarray,
    node_offsets: np.ndarray,
    value_offsets: np.ndarray,
    tree_offsets: np.ndarray,
    divisors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each member's raw outputs to `out`, adding its trees in the same order as `predict_forest`."""
    for row in range(len(leaf_indices)):
        for member in range(len(divisors)):
            for output in range(leaf_values.shape[1]):
                total = 0.0
                for tree in range(tree_offsets[member], tree_offsets[member + 1]):
                    leaf = nodes[node_offsets[tree] + leaf_indices[row, tree]]
                    total += leaf_values[value_offsets[tree] + get_threshold_code(leaf), output]
                out[member, row, output] = total / divisors[member]
