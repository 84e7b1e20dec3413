"""Collects the keys that occur in training, so that prediction can warn of unseen ones.

A key is an entity, which is the columns that name a series, or a numeric category: an integer that is an identifier and
not a quantity, such as a store number. A new quantity is normal, but a new identifier is one that the model never saw.
"""

import numpy as np
import polars as pl

from latewood.core.metrics.group_stats import compute_group_means
from latewood.core.metrics.scores import compute_rank_correlation
from latewood.features.cache import FeatureCache
from latewood.preprocessing.column_encoder import ColumnEncoder

_MAX_ORDINAL_VALUE_COUNT = 6  # A column with no more distinct values may be a rating or a small count.
# The fraction of rows whose value occurs once. Long integers of a fixed width are likely identifiers even if rare.
_MAX_SINGLETON_FRACTION = 0.01
_MAX_FIXED_WIDTH_SINGLETON_FRACTION = 0.5
_MAX_RANK_CORRELATION = 0.7  # Of a value with its mean target. Above it, the order of the values is informative.
_MIN_FIXED_WIDTH_DIGIT_COUNT = 5


def find_numeric_categories(
    cache: FeatureCache, feature_matrix: np.ndarray, y_true: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the sorted distinct keys of each integer column that is part of the entity or behaves as a category.

    Args:
        cache: The training rows and their fitted preprocessor.
        feature_matrix: The preprocessed features of a sample of those rows.
        y_true: The sample's encoded target.
    """
    preprocessor = cache.preprocessor
    target_encoded_columns = {name for group in cache.plan.means for name in group}
    targets = cache.target.to_numeric(y_true)
    categories = {}
    for encoder, feature_index in zip(preprocessor.column_encoders, preprocessor.feature_offsets, strict=False):
        if not encoder.is_integer or encoder.name not in cache.dataset.frame.columns:
            continue
        values = feature_matrix[:, feature_index]
        is_valid = ~np.isnan(values)
        is_target_encoded = encoder.name in target_encoded_columns
        if encoder.name in cache.plan.entity or (
            not encoder.is_year and _is_categorical(values[is_valid], targets[is_valid], is_target_encoded)
        ):
            categories[encoder.name] = np.unique(_encode_keys(encoder, cache))
    return categories


def _is_categorical(values: np.ndarray, targets: np.ndarray, is_target_encoded: bool) -> bool:
    """Return whether integer `values` recur, and matter to the target individually but not by their order."""
    _, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    singleton_fraction = (counts == 1).sum() / max(len(values), 1)
    max_fraction = _MAX_FIXED_WIDTH_SINGLETON_FRACTION if _has_fixed_width(values) else _MAX_SINGLETON_FRACTION
    if singleton_fraction >= max_fraction or len(counts) <= _MAX_ORDINAL_VALUE_COUNT:
        return False
    target_means = compute_group_means(value_indices, targets)
    if abs(compute_rank_correlation(value_indices * 1.0, target_means[value_indices])) > _MAX_RANK_CORRELATION:
        return False
    has_many_values = len(counts) > 2 * _MAX_ORDINAL_VALUE_COUNT
    if is_target_encoded and has_many_values and singleton_fraction < _MAX_SINGLETON_FRACTION:
        return True
    return _has_unordered_means(value_indices, targets, target_means)


def _has_fixed_width(values: np.ndarray) -> bool:
    """Return whether nearly all `values` have the same large number of digits, as postal codes do."""
    digit_counts = np.log10(np.abs(values) + 0.5).astype(int) + 1
    counts_by_width = np.bincount(digit_counts, minlength=_MIN_FIXED_WIDTH_DIGIT_COUNT + 1)
    return bool(counts_by_width[_MIN_FIXED_WIDTH_DIGIT_COUNT:].max() > 0.98 * len(values))


def _has_unordered_means(value_indices: np.ndarray, targets: np.ndarray, target_means: np.ndarray) -> bool:
    """Return whether adjacent values differ in mean target by far more than noise, and much as any two values do."""
    counts = np.bincount(value_indices)
    adjacent_variance = np.mean(np.diff(target_means) ** 2 / (1 / counts[1:] + 1 / counts[:-1]))
    within_variance = np.sum((targets - target_means[value_indices]) ** 2) / (len(value_indices) - len(counts))
    between_variance = np.mean(counts * (target_means - targets.mean()) ** 2)
    return bool(adjacent_variance > max(3 * within_variance, 0.25 * between_variance))


def collect_entity_keys(cache: FeatureCache) -> np.ndarray | None:
    """Return the distinct entities of the training rows in `cache`, of shape (entity_count, column_count).

    Return None unless the entity has several columns, and the preprocessor encodes them all.
    """
    encoders = [encoder for name in cache.plan.entity if (encoder := cache.preprocessor.get_column_encoder(name))]
    if not 1 < len(encoders) == len(cache.plan.entity):
        return None
    key_frame = pl.DataFrame([_encode_keys(encoder, cache) for encoder in encoders])
    return key_frame.unique(maintain_order=True).to_numpy(order="c")


def get_key_feature_index(encoder: ColumnEncoder) -> int:
    """Return the index, among the features of `encoder`, of the one by which aggregate features group rows."""
    return encoder.base_parts.index("key") if "key" in encoder.base_parts else 0


def _encode_keys(encoder: ColumnEncoder, cache: FeatureCache) -> np.ndarray:
    return encoder.encode_column(cache.dataset.frame[encoder.name])[:, get_key_feature_index(encoder)]
