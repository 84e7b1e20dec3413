"""Counts input rows whose keys did not occur in training.

A key is a numeric category, such as a store number, or an entity of several columns, such as a store and a product.
Unseen text categories are counted elsewhere, when rows are parsed.
"""

import numpy as np

from latewood.data.read_counts import ReadCounts
from latewood.features.row_encoder import RowEncoder
from latewood.model.profile import TrainingProfile
from latewood.preprocessing.hashing import KeyHasher


class UnseenKeyCounter:
    """Holds the training keys as one sorted array of hashes, because there may be millions."""

    def __init__(self, encoder: RowEncoder, profile: TrainingProfile, entity_columns: tuple[str, ...]) -> None:
        # For each key's column names, its training values, of shape (value_count, column_count).
        training_keys: dict[tuple[str, ...], np.ndarray] = {
            (name,): categories[:, None] for name, categories in profile.numeric_categories.items()
        }
        if profile.entity_keys is not None:
            training_keys[entity_columns] = profile.entity_keys
        training_keys = {
            names: values for names, values in training_keys.items() if encoder.logical_types.keys() >= set(names)
        }
        self._key_names = [" + ".join(names) for names in training_keys]

        preprocessor = encoder.pipeline.preprocessor
        feature_offsets = {
            column.name: offset
            for column, offset in zip(preprocessor.column_encoders, preprocessor.feature_offsets, strict=False)
        }
        index_groups = tuple(
            tuple(preprocessor.key_index_by_name.get(name, feature_offsets[name]) for name in names)
            for names in training_keys
        )
        # Each column is salted with its feature index, so that all keys can share one array.
        self._hasher = KeyHasher(index_groups, index_groups)
        hashes = [np.zeros(1, np.uint64)]  # `take` needs an array that is not empty.
        for salts, values in zip(index_groups, training_keys.values(), strict=True):
            value_hasher = KeyHasher((tuple(range(len(salts))),), (salts,))
            hashes.append(value_hasher.hash_keys(values)[:, 0])
        self._training_hashes = np.sort(np.concatenate(hashes))

    def update_counts(self, feature_matrix: np.ndarray, read_counts: ReadCounts) -> None:
        """Count, for each key, the rows whose value did not occur in training. A missing value does not count.

        Args:
            feature_matrix: The encoded rows, of shape (row_count, feature_count).
            read_counts: Its `unseen_category_counts` are updated in place.
        """
        if not self._key_names:
            return
        hashes = self._hasher.hash_keys(feature_matrix)
        is_unseen = self._training_hashes.take(self._training_hashes.searchsorted(hashes), mode="clip") != hashes
        if not np.count_nonzero(is_unseen):
            return
        for name, indices, row_mask in zip(self._key_names, self._hasher.column_index_groups, is_unseen.T, strict=True):
            if not row_mask.any():
                continue
            has_missing_value = np.isnan(feature_matrix[:, indices]).any(axis=1)
            if unseen_count := np.count_nonzero(row_mask & ~has_missing_value):
                read_counts.unseen_category_counts[name] += int(unseen_count)
