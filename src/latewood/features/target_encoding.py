"""Smoothed target encoding and frequency encoding of high-cardinality columns, and of pairs and triples of columns.

Each row is encoded from the labels before its as-of time, as in CatBoost's ordered target statistics, so cross-fitting
is needless. The encoded value is the centered target: the target minus its rolling mean over all rows. A key's mean is
shrunk toward the means of its *parents*, the largest encoded subsets of its columns, or toward 0 if it has none.
"""

from functools import cached_property
from itertools import combinations, count
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from latewood.core.config.plan import ColumnGroups
from latewood.core.jit import jit_kernel
from latewood.features.aggregate import AggregateTransformer
from latewood.features.base import FeatureTransformer
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import LOW_CARDINALITY_LIMIT, TARGET_MEAN_SMOOTHING, FeatureScreening
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows

_HALF_LIVES_PER_SPAN = 8  # The decayed mean's half-life is the time span of the training rows divided by this.
_MAX_WEIGHT_EXPONENT = 500  # Keeps the recency weights finite, however much later an update is.
_TARGET_MEAN_PART = "target mean"
_RESIDUAL_MEAN_PART = "residual mean"
_DECAYED_MEAN_PART = "recent target mean"
_MAX_KEY_COUNT_BY_SIZE = {1: 8, 2: 6, 3: 2}  # By the number of columns in a key. Halved for a multi-output target.
_MIN_SHARED_CATEGORY_FRACTION = 0.6  # Two columns with this much overlap are taken to name the same entities.


class _KeySpec(NamedTuple):
    """One encoded key.

    Attributes:
        lookup_columns: The columns whose values a row looks up.
        storage_columns: The columns under whose values a row's label is recorded.
        salts: The hash salt of each column. Columns with equal salts are interchangeable.
        name_suffix: Appended to the names of the key's features.
    """

    lookup_columns: tuple[str, ...]
    storage_columns: tuple[str, ...]
    salts: tuple[int, ...]
    name_suffix: str = ""


class TargetEncoder(AggregateTransformer, frozen=True, tag="means"):
    """For each key: its fraction of the earlier rows, and its means of the target, residual and time-decayed target.

    The last two need a single output, and a ridge model or a time order respectively. A row's recency weight grows
    exponentially with time (forward decay), so that decayed sums are still additive.

    Attributes:
        cumulative_table: Weighted sums of 1, of the recency weight, and of the value behind each mean.
        key_hasher: Hashes the keys that a row looks up.
        parent_indices: For each key, the indices of its parents, which precede it.
        period_end_timestamps: The end of each period. A label is recorded at the end of its period.
        cumulative_weights: The total row weight before each period, and after the last.
        decay_factors: Before each period and after the last, the reciprocal of the latest recency weight.
        has_decayed_mean: Whether each key's last feature is the decayed mean.
        stored_key_hasher: Hashes the keys under which a row's label is recorded.
        half_life_seconds: The half-life of the decayed mean.
    """

    key_hasher: KeyHasher = msgspec.field(name="keys")
    parent_indices: tuple[tuple[int, ...], ...] = msgspec.field(name="parents")
    period_end_timestamps: np.ndarray = msgspec.field(name="period_ends")
    cumulative_weights: np.ndarray = msgspec.field(name="rows_known")
    decay_factors: np.ndarray = msgspec.field(name="decay")
    has_decayed_mean: bool = msgspec.field(name="has_recent")
    stored_key_hasher: KeyHasher = msgspec.field(name="stored_keys")
    half_life_seconds: float = msgspec.field(name="half_life")

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        useful_keys = [key for key in screening.candidate_keys if key.is_worth_encoding]
        useful_keys.sort(key=lambda key: -key.residual_r2)
        divisor = 2 if screening.labeled_rows.target_matrix.shape[1] > 1 else 1
        column_groups = []
        for size, max_count in _MAX_KEY_COUNT_BY_SIZE.items():
            groups_of_size = [key.column_names for key in useful_keys if len(key.column_names) == size]
            column_groups += groups_of_size[: max_count // divisor]
        return tuple(column_groups)

    @classmethod
    def _build_key_specs(cls, column_groups: ColumnGroups) -> list[_KeySpec]:
        """Return a key for each group, shortest first, with a distinct salt for every column of every key."""
        salts = count()
        return [_KeySpec(names, names, tuple(next(salts) for _ in names)) for names in sorted(column_groups, key=len)]

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        key_specs = cls._build_key_specs(column_groups)
        mean_parts = _list_mean_parts(labeled_rows)
        features = []
        for spec in key_specs:
            names = spec.lookup_columns
            frequency_part = labeled_rows.format_feature_part(names, "share of rows" + spec.name_suffix)
            features.append(FeatureInfo(labeled_rows.preprocessor.get_source_columns(names), frequency_part))
            for part in mean_parts:
                mean_part = labeled_rows.format_feature_part(names, part + spec.name_suffix)
                features += labeled_rows.make_output_features(names, mean_part)

        index_by_name = labeled_rows.preprocessor.key_index_by_name
        lookup_indices = tuple(tuple(index_by_name[name] for name in spec.lookup_columns) for spec in key_specs)
        storage_indices = tuple(tuple(index_by_name[name] for name in spec.storage_columns) for spec in key_specs)
        salts = tuple(spec.salts for spec in key_specs)
        period_ends = labeled_rows.period_end_timestamps
        half_life_seconds = float(np.ptp(period_ends) or 1.0) / _HALF_LIVES_PER_SPAN
        recency_weights = 2 ** ((period_ends - period_ends[-1]) / half_life_seconds)
        return cls(
            features=tuple(features),
            key_hasher=KeyHasher(lookup_indices, salts),
            parent_indices=tuple(_find_parent_indices(spec, key_specs) for spec in key_specs),
            cumulative_table=CumulativeTable.create_empty(0),
            period_end_timestamps=period_ends,
            cumulative_weights=labeled_rows.cumulative_weights,
            decay_factors=np.append(1.0, 1 / recency_weights),
            has_decayed_mean=_DECAYED_MEAN_PART in mean_parts,
            stored_key_hasher=KeyHasher(storage_indices, salts),
            half_life_seconds=half_life_seconds,
        ).fit_state(labeled_rows)

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        period_weights = self._compute_recency_weights(labeled_rows.period_end_timestamps)
        recency_weights = period_weights[labeled_rows.period_indices][:, None]
        values_by_part = {
            _TARGET_MEAN_PART: labeled_rows.centered_target,
            _RESIDUAL_MEAN_PART: labeled_rows.residuals,
            _DECAYED_MEAN_PART: labeled_rows.centered_target * recency_weights,
        }
        mean_values = [values_by_part[part] for part in _list_mean_parts(labeled_rows)]
        value_matrix = np.hstack([np.ones_like(recency_weights), recency_weights, *mean_values])
        value_matrix *= labeled_rows.sample_weight[:, None]
        timestamps = labeled_rows.period_end_timestamps[labeled_rows.period_indices]
        return [
            KeyedRecords(
                self._get_key_column_indices(key_index),
                self.stored_key_hasher.hash_single_key(key_index, labeled_rows.preprocessed.feature_matrix),
                timestamps,
                value_matrix,
            )
            for key_index in range(len(self.parent_indices))
        ]

    def _get_key_column_indices(self, key_index: int) -> tuple[int, ...]:
        """Return the columns on which all rows that read or write the same value of this key agree."""
        return self.key_hasher.column_index_groups[key_index]

    def _compute_recency_weights(self, period_end_timestamps: np.ndarray) -> np.ndarray:
        half_lives = (period_end_timestamps - self.period_end_timestamps[-1]) / self.half_life_seconds
        return 2 ** np.minimum(half_lives, _MAX_WEIGHT_EXPONENT) / self.decay_factors[-1]

    def with_cumulative_weights(self, cumulative_weights: np.ndarray) -> Self:
        return replace(self, cumulative_weights=cumulative_weights)

    def update_state(self, new_rows: LabeledRows) -> Self:
        new_cumulative_weights = self.cumulative_weights[-1] + new_rows.cumulative_weights[1:]
        new_decay_factors = 1 / self._compute_recency_weights(new_rows.period_end_timestamps)
        return replace(
            super().update_state(new_rows),
            period_end_timestamps=np.append(self.period_end_timestamps, new_rows.period_end_timestamps),
            cumulative_weights=np.append(self.cumulative_weights, new_cumulative_weights),
            decay_factors=np.append(self.decay_factors, new_decay_factors),
        )

    @cached_property
    def _parent_mask(self) -> np.ndarray:
        """Entry [child, parent] is true if one key is a parent of the other."""
        key_indices = range(len(self.parent_indices))
        return np.array([[index in parents for index in key_indices] for parents in self.parent_indices])

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        sums = self.cumulative_table.get_sums_as_of(self.key_hasher.hash_keys(rows.feature_matrix), as_of)
        row_count, key_count, value_count = sums.shape
        if key_count != len(self.parent_indices) or value_count < 3:  # The kernel checks no bounds.
            raise ValueError(
                f"a target encoder must have {len(self.parent_indices)} keys and at least 3 sums per record, "
                f"got {key_count} and {value_count}"
            )
        period_indices = self.period_end_timestamps.searchsorted(as_of)
        total_weights = self.cumulative_weights[period_indices]
        decay_factors = self.decay_factors[period_indices]
        output = np.empty((row_count, key_count, value_count - 1))
        _fill_encodings(sums, self._parent_mask, total_weights, decay_factors, self.has_decayed_mean, output)
        return output.reshape(row_count, len(self.features))


def _list_mean_parts(labeled_rows: LabeledRows) -> list[str]:
    """Return the names of the means that `labeled_rows` support."""
    is_single_output = labeled_rows.target_matrix.shape[1] == 1
    parts = [_TARGET_MEAN_PART]
    if is_single_output and labeled_rows.ridge_predictions is not None:
        parts.append(_RESIDUAL_MEAN_PART)
    if is_single_output and labeled_rows.is_temporal:
        parts.append(_DECAYED_MEAN_PART)
    return parts


def _find_parent_indices(child: _KeySpec, key_specs: list[_KeySpec]) -> tuple[int, ...]:
    """Return the indices of the keys whose columns are maximal proper subsets of those of `child`."""
    column_sets = [set(spec.lookup_columns) for spec in key_specs]
    subsets = {index: columns for index, columns in enumerate(column_sets) if columns < set(child.lookup_columns)}
    return tuple(index for index, columns in subsets.items() if not any(columns < other for other in subsets.values()))


@jit_kernel
def _fill_encodings(
    sums: np.ndarray,
    parent_mask: np.ndarray,
    total_weights: np.ndarray,
    decay_factors: np.ndarray,
    has_decayed_mean: bool,
    output: np.ndarray,
) -> None:
    """Fill `output`, of shape (row_count, key_count, features_per_key). Parents must precede their children."""
    for row in range(len(sums)):
        for key in range(len(parent_mask)):
            output[row, key, 0] = sums[row, key, 0] / max(total_weights[row], 1)
            smoothed_weight = sums[row, key, 0] + TARGET_MEAN_SMOOTHING
            for feature in range(1, output.shape[2] - has_decayed_mean):
                parent_sum = 0.0
                parent_count = 0
                for parent in range(key):
                    if parent_mask[key, parent]:
                        parent_sum += output[row, parent, feature]
                        parent_count += 1
                output[row, key, feature] = sums[row, key, feature + 1] / smoothed_weight
                if parent_count:
                    output[row, key, feature] += parent_sum * (TARGET_MEAN_SMOOTHING / parent_count / smoothed_weight)
            if has_decayed_mean:  # It is shrunk toward the key's undecayed mean.
                decayed_sum = sums[row, key, -1] * decay_factors[row]
                decayed_weight = sums[row, key, 1] * decay_factors[row]
                smoothed_sum = decayed_sum + TARGET_MEAN_SMOOTHING * output[row, key, 1]
                output[row, key, -1] = smoothed_sum / (decayed_weight + TARGET_MEAN_SMOOTHING)


class SharedTargetEncoder(TargetEncoder, frozen=True, tag="shared means"):
    """Target encoding of an entity that appears in two columns, such as home and away, or origin and destination.

    Each column is encoded by the rows in which its value was in the other column, and the pair regardless of order.
    """

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        single_keys = [key for key in screening.candidate_keys if len(key.column_names) == 1 and key.is_worth_encoding]
        categories_by_name = {}
        for key in single_keys[: _MAX_KEY_COUNT_BY_SIZE[1]]:
            [name] = key.column_names
            categories = np.unique(screening.get_key_values(name))
            if key.is_text_column or len(categories) > LOW_CARDINALITY_LIMIT:  # Small integers overlap by chance.
                categories_by_name[name] = categories
        for pair in combinations(categories_by_name, 2):
            first, second = (categories_by_name[name] for name in pair)
            if np.isin(first, second).sum() > _MIN_SHARED_CATEGORY_FRACTION * max(len(first), len(second)):
                return (pair,)
        return ()

    @classmethod
    def _build_key_specs(cls, column_groups: ColumnGroups) -> list[_KeySpec]:
        key_specs = []
        for pair_index, (first, second) in enumerate(column_groups):
            salt = 3 * pair_index
            key_specs += [
                _KeySpec((first,), (second,), (salt,), f" as {second}"),
                _KeySpec((second,), (first,), (salt + 1,), f" as {first}"),
                _KeySpec((first, second), (first, second), (salt + 2, salt + 2), " either way round"),
            ]
        return key_specs

    def _get_key_column_indices(self, key_index: int) -> tuple[int, ...]:
        return ()

    @property
    def shared_key_index_groups(self) -> tuple[tuple[int, ...], ...]:
        return self.key_hasher.column_index_groups


class StaticTargetEncoder(FeatureTransformer, frozen=True, tag="fixed means"):
    """A target encoding that ignores the as-of time. It is only loaded, from models of file format 1.

    Attributes:
        key_hasher: Hashes the encoded keys.
        key_hashes: The hashes seen in training, sorted.
        encodings: A row for each of them, and a last row of zeros for unseen keys.
    """

    key_hasher: KeyHasher = msgspec.field(name="keys")
    key_hashes: np.ndarray = msgspec.field(name="known")
    encodings: np.ndarray = msgspec.field(name="values")

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        query_hashes = self.key_hasher.hash_keys(rows.feature_matrix)
        positions = np.minimum(self.key_hashes.searchsorted(query_hashes), len(self.key_hashes) - 1)
        encoding_indices = np.where(self.key_hashes[positions] == query_hashes, positions, -1)
        return self.encodings[encoding_indices].reshape(len(query_hashes), len(self.features))
