"""Stable 64-bit hashes of values, composite keys and rows.

Saved models and the log of test evaluations store these hashes, so they must be the same on every machine and in every
version. Those of Polars are not.
"""

import zlib
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.jit import jit_inline, jit_kernel
from latewood.data.normalize import normalize_label
from latewood.data.value_hashing import mix_bits
from latewood.io.column_names import normalize_column_name
from latewood.preprocessing.column_encoder import factorize_column

MISSING_VALUE_SENTINEL = -1.2345e300  # Hashed in place of NaN, which has many bit patterns.
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 / phi, which spreads small salts over all 64 bits.

_mix_bits_inline = jit_inline(mix_bits)


class KeyLayout(NamedTuple):
    """The columns of all of a `KeyHasher`'s keys, concatenated. Each array has one entry for each of them.

    Attributes:
        column_indices: The column's index in the feature matrix.
        salts: Its 64-bit salt.
        key_indices: The index of the key that it belongs to.
    """

    column_indices: np.ndarray
    salts: np.ndarray
    key_indices: np.ndarray


class KeyHasher(msgspec.Struct, frozen=True, dict=True):
    """Hashes groups of feature columns to composite keys. A key is the sum of a salted hash of each of its columns.

    Attributes:
        column_index_groups: For each key, the indices of its columns in the feature matrix.
        salts: For each key, the salt of each column. Columns with equal salts are interchangeable.
    """

    column_index_groups: tuple[tuple[int, ...], ...] = msgspec.field(name="places")
    salts: tuple[tuple[int, ...], ...]

    @cached_property
    def column_layout(self) -> KeyLayout:
        """The groups and their salts as flat arrays."""
        group_sizes = list(map(len, self.column_index_groups))
        key_indices = np.arange(len(group_sizes)).repeat(group_sizes)
        salts = (np.array(sum(self.salts, ()), np.uint64) + 1) * _GOLDEN_RATIO_MULTIPLIER
        if len(salts) != len(key_indices):  # The kernel checks no bounds.
            raise ValueError(f"a key hasher has {len(key_indices)} columns and {len(salts)} salts")
        return KeyLayout(np.concatenate(self.column_index_groups), salts, key_indices)

    def hash_keys(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the keys of `feature_matrix`, as uint64 of shape (row_count, key_count).

        Args:
            feature_matrix: Floats of shape (row_count, feature_count). NaN hashes like any other value.
        """
        column_indices, salts, key_indices = self.column_layout
        keys = np.zeros((len(feature_matrix), len(self.column_index_groups)), np.uint64)
        _accumulate_hashes(feature_matrix.T[column_indices], salts, key_indices, keys)
        return keys

    def hash_single_key(self, key_index: int, feature_matrix: np.ndarray) -> np.ndarray:
        """Return column `key_index` of `hash_keys(feature_matrix)`, without computing the others."""
        single_key_hasher = KeyHasher((self.column_index_groups[key_index],), (self.salts[key_index],))
        return single_key_hasher.hash_keys(feature_matrix)[:, 0]


@jit_kernel
def _accumulate_hashes(values: np.ndarray, salts: np.ndarray, key_indices: np.ndarray, keys: np.ndarray) -> None:
    """Add the hash of each of `values`, of shape (columns, rows), to its entry of `keys`, of shape (rows, keys)."""
    for column in range(len(values)):
        for row in range(len(keys)):
            raw_value = values[column, row]
            # Adding 0.0 turns -0.0 into 0.0, so that equal values have equal bits.
            value = np.float64(raw_value + 0.0 if raw_value == raw_value else MISSING_VALUE_SENTINEL)
            keys[row, key_indices[column]] += _mix_bits_inline(value.view(np.uint64) + salts[column])


def hash_floats(values: np.ndarray, salt: int) -> np.ndarray:
    """Return a uint64 hash of each of `values`, of shape (row_count,).

    Args:
        values: Floats of shape (row_count,). All NaNs have one hash, and so have 0.0 and -0.0.
        salt: A non-negative integer. Equal values have unrelated hashes under different salts.
    """
    return KeyHasher(((0,),), ((salt,),)).hash_keys(values[:, None])[:, 0]


def hash_column(column: pl.Series, salt: int) -> np.ndarray:
    """Return a uint64 hash of each value of `column`, under a `salt` as in `hash_floats`.

    Strings with the same normalized label have the same hash.
    """
    if column.dtype != pl.String:
        return hash_floats(column.to_physical().cast(pl.Float64).to_numpy(), salt)
    distinct_values, inverse = factorize_column(column)
    checksums = [zlib.crc32((normalize_label(value) or "").encode()) for value in distinct_values]
    return hash_floats(np.array(checksums, float), salt)[inverse]


def compute_stable_row_hashes(frame: pl.DataFrame) -> np.ndarray:
    """Return a uint64 hash of each row of `frame`, which depends on the columns' names but not on their order."""
    hash_sums = np.zeros(frame.height, np.uint64)
    for column in frame:
        hash_sums += hash_column(column, salt=zlib.crc32(normalize_column_name(column.name).encode()))
    return mix_bits(hash_sums)
