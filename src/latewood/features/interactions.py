"""Interaction features: the difference, ratio or product of two numeric features, which trees fit poorly."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import combinations
from typing import ClassVar, Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups
from latewood.features.base import ContributionTerms, FeatureTransformer
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows

_CANDIDATE_FEATURE_COUNT = 7  # Pairs are drawn from this many of the most important numeric features.
_MAX_PAIR_COUNT = 3


class ArithmeticTransformer(FeatureTransformer, frozen=True):
    """Applies one binary operation to pairs of preprocessed features. An infinite result becomes NaN.

    Attributes:
        symbol: The operator, as feature names show it.
        ufunc: The operation.
        left_indices: The feature index of each pair's left operand.
        right_indices: Likewise of its right operand.
        operand_means: The training means of each pair's operands, which are the reference point of explanations.
    """

    symbol: ClassVar[str]
    ufunc: ClassVar[np.ufunc]
    left_indices: tuple[int, ...] = msgspec.field(name="firsts")
    right_indices: tuple[int, ...] = msgspec.field(name="seconds")
    operand_means: tuple[tuple[float, float], ...] = msgspec.field(default=(), name="usual")

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        pairs = combinations(screening.ranked_numeric_features[:_CANDIDATE_FEATURE_COUNT], 2)
        candidates = {pair: cls._apply_operation(*map(screening.get_feature_values, pair)) for pair in pairs}
        return screening.select_best_pairs(candidates, _MAX_PAIR_COUNT)

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        preprocessor = labeled_rows.preprocessor
        features = tuple(
            FeatureInfo(preprocessor.get_source_columns(pair), f" {cls.symbol} ".join(pair)) for pair in column_groups
        )
        left_indices = [preprocessor.feature_index_by_name[left] for left, _ in column_groups]
        right_indices = [preprocessor.feature_index_by_name[right] for _, right in column_groups]
        means = labeled_rows.feature_means
        operand_means = tuple(zip(means[left_indices].tolist(), means[right_indices].tolist(), strict=True))
        return cls(features, tuple(left_indices), tuple(right_indices), operand_means)

    @cached_property
    def _operand_indices(self) -> np.ndarray:
        return np.array([self.left_indices, self.right_indices])

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        operands = rows.feature_matrix.T[self._operand_indices]
        return self._apply_operation(operands[0], operands[1]).T

    def list_contribution_terms(self, pipeline_features: Sequence[FeatureInfo]) -> list[ContributionTerms]:
        index_pairs = zip(self.left_indices, self.right_indices, strict=True)
        return [
            ContributionTerms(
                (pipeline_features[left_index].source_columns, pipeline_features[right_index].source_columns),
                partial(self.compute_contribution_terms, pair_index),
            )
            for pair_index, (left_index, right_index) in enumerate(index_pairs)
        ]

    def compute_contribution_terms(self, pair_index: int, feature_matrix: np.ndarray, as_of: np.ndarray) -> np.ndarray:
        """Return each operand's Shapley value in moving one pair's feature from its value at `operand_means`.

        Args:
            pair_index: The position of the pair in `left_indices` and `right_indices`.
            feature_matrix: The pipeline's output, of shape (row_count, feature_count).
            as_of: Unused, since the feature reads no labels.

        Returns:
            An array of shape (row_count, 2, 1), with the left operand first. Where a value is undefined, it is 1 if
            that operand alone makes the feature NaN, and otherwise 0.
        """
        left, right = feature_matrix.T[self._operand_indices[:, pair_index]]
        means = self.operand_means[pair_index] if self.operand_means else np.nan
        left_mean, right_mean = np.full((len(feature_matrix), 2), means).T
        with_neither = self._apply_operation(left_mean, right_mean)
        with_both = self._apply_operation(left, right)
        with_one = np.column_stack([self._apply_operation(left, right_mean), self._apply_operation(left_mean, right)])
        shapley_values = (with_one - with_neither[:, None]) / 2 + (with_both[:, None] - with_one[:, ::-1]) / 2
        return np.where(np.isnan(shapley_values), np.isnan(with_one), shapley_values)[..., None]

    @classmethod
    def _apply_operation(cls, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = cls.ufunc(left, right)
        values[np.isinf(values)] = np.nan
        return values


class DifferenceTransformer(ArithmeticTransformer, frozen=True, tag="differences"):
    symbol = "-"
    ufunc = np.subtract


class RatioTransformer(ArithmeticTransformer, frozen=True, tag="ratios"):
    symbol = "/"
    ufunc = np.divide


class ProductTransformer(ArithmeticTransformer, frozen=True, tag="products"):
    symbol = "×"
    ufunc = np.multiply
