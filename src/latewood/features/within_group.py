"""Group-mean centering: a numeric feature minus its mean over the earlier rows of a group, such as area by street."""

from typing import Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups
from latewood.core.metrics.group_stats import compute_group_means
from latewood.features.aggregate import AggregateTransformer
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows
from latewood.targets.outliers import winsorize_outliers

_CANDIDATE_FEATURE_COUNT = 4  # Pairs are drawn from this many of the most important numeric and grouping features.
_MAX_PAIR_COUNT = 3


class GroupCenteringTransformer(AggregateTransformer, frozen=True, tag="within group"):
    """One feature for each pair of a numeric and a grouping feature. It is NaN for a group with no earlier value.

    Attributes:
        cumulative_table: For each pair and group, the total weight of the non-missing values, and their weighted sum.
        numeric_indices: Each pair's numeric feature, in the preprocessed feature matrix.
        key_hasher: Hashes each pair's grouping feature.
    """

    numeric_indices: tuple[int, ...] = msgspec.field(name="places")
    key_hasher: KeyHasher = msgspec.field(name="keys")

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        candidates = {}
        for group_name in screening.ranked_key_features[:_CANDIDATE_FEATURE_COUNT]:
            group_codes = screening.key_codes[group_name]
            for numeric_name in screening.ranked_numeric_features[:_CANDIDATE_FEATURE_COUNT]:
                values = screening.get_feature_values(numeric_name)
                means = compute_group_means(group_codes, np.nan_to_num(values), sample_weight=~np.isnan(values))
                if numeric_name != group_name and len(means) > 2:
                    candidates[numeric_name, group_name] = values - means[group_codes]
        return screening.select_best_pairs(candidates, _MAX_PAIR_COUNT)

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        preprocessor = labeled_rows.preprocessor
        numeric_indices = tuple(preprocessor.feature_index_by_name[numeric_name] for numeric_name, _ in column_groups)
        key_indices = tuple((preprocessor.key_index_by_name[group_name],) for _, group_name in column_groups)
        key_hasher = KeyHasher(key_indices, salts=tuple((index,) for index in range(len(column_groups))))
        features = tuple(
            FeatureInfo(preprocessor.get_source_columns(pair), f"{pair[0]} less its mean by {pair[1]}")
            for pair in column_groups
        )
        return cls(features, CumulativeTable.create_empty(0), numeric_indices, key_hasher).fit_state(labeled_rows)

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        feature_matrix = labeled_rows.preprocessed.feature_matrix
        timestamps = labeled_rows.period_end_timestamps[labeled_rows.period_indices]
        weights = labeled_rows.sample_weight[:, None]
        record_groups = []
        for pair_index, feature_index in enumerate(self.numeric_indices):
            values = winsorize_outliers(feature_matrix[:, feature_index])
            value_matrix = np.column_stack([~np.isnan(values), np.nan_to_num(values)]) * weights
            key_indices = self.key_hasher.column_index_groups[pair_index]
            key_hashes = self.key_hasher.hash_single_key(pair_index, feature_matrix)
            record_groups.append(KeyedRecords(key_indices, key_hashes, timestamps, value_matrix))
        return record_groups

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        sums = self.cumulative_table.get_sums_as_of(self.key_hasher.hash_keys(rows.feature_matrix), as_of)
        group_means = sums[..., 1] / np.where(sums[..., 0] > 0, sums[..., 0], np.nan)
        return rows.feature_matrix[:, self.numeric_indices] - group_means
