"""64-bit hashes of each row's key and contents, by which an incremental update recognizes rows.

A row with a stored content hash is a repeat, and one with a stored key hash but other contents is a correction.
Saved models hold these hashes, so their values must never change.
"""

from dataclasses import dataclass
from typing import Literal, Self

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.data.dataset import Dataset
from latewood.data.normalize import BOOLEAN_LABELS
from latewood.data.row_ids import normalize_case_and_spaces, normalize_ids, split_key_columns
from latewood.data.value_hashing import (
    count_previous_duplicates,
    hash_ids,
    hash_row_values,
    hash_times,
    hash_values,
    salt_hashes,
)
from latewood.targets.base import Target

NO_KEY = 0  # The key hash of a row that has no key.
# Above this fraction, distinct rows are often equal, so equality alone does not show that a row is a repeat.
MAX_DUPLICATE_FRACTION = 0.05
# Maps each text form of a boolean to "0" or "1".
BOOLEAN_DIGITS = {label: str(digit) for digit, labels in enumerate(BOOLEAN_LABELS) for label in (*labels, f"{digit}.0")}


class RowArrays(msgspec.Struct, frozen=True):
    """Arrays with one entry for each row, which are indexed and concatenated together."""

    timestamps: np.ndarray = msgspec.field(name="times")

    def __len__(self) -> int:
        return len(self.timestamps)

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return type(self)(*(array[selection] for array in msgspec.structs.astuple(self)))

    def __add__(self, other: "RowArrays") -> Self:
        """Concatenate each array of `self` with that of `other`, which may be a subclass with more arrays."""
        names = self.__struct_fields__
        return type(self)(*(np.concatenate([getattr(self, name), getattr(other, name)]) for name in names))


class RowHashes(RowArrays, frozen=True):
    """Three uint64 hashes of each row. Each is a sum with one term per column, so subtracting a term removes a column.

    Attributes:
        key_hashes: Of the row key, or `NO_KEY`.
        input_hashes: Of the time and the input columns.
        content_hashes: Of those, the target, the weight and the time at which the label became available.
    """

    key_hashes: np.ndarray
    input_hashes: np.ndarray
    content_hashes: np.ndarray


@dataclass(frozen=True)
class RowKey:
    """The columns that identify a row.

    Attributes:
        origin: Whether the key was declared, or how it was inferred.
        columns: The key's columns, any time columns included.
        entity_columns: The columns that name a series, in which letter case is ignored.
    """

    origin: Literal["declared", "panel", "id column", "none"] = "none"
    columns: tuple[str, ...] = ()
    entity_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class RowHasher:
    """Computes the `RowHashes` of a table.

    Attributes:
        row_key: The columns that identify a row.
        input_columns: The columns that the model reads.
        label_columns: The plan's `weight` and `known_at` columns, if it has them.
        boolean_columns: Columns that are hashed as 0 and 1, since a database may convert yes and no to another format.
    """

    row_key: RowKey
    input_columns: tuple[str, ...]
    label_columns: tuple[str, ...]
    boolean_columns: tuple[str, ...] = ()

    def hash_rows(self, dataset: Dataset, target: Target) -> RowHashes:
        """Return the key, input and content hashes of each row of `dataset`, whose labels `target` encodes."""
        frame = dataset.frame
        input_hashes = hash_times(dataset.times) if dataset.schema.time_spec else np.zeros(len(dataset), np.uint64)
        if self.input_columns:
            input_hashes += self.hash_frame(pl.DataFrame([frame[name] for name in self.input_columns]))
        y_true = target.encode(frame).astype(float)
        label_hashes = hash_values(pl.Series(y_true))
        # Unknown classes have the same encoding, so their raw values are hashed too.
        is_unknown = target.compute_unknown_mask(y_true)
        if is_unknown.any():
            label_hashes[is_unknown] += hash_values(frame[target.name].filter(is_unknown))
        content_hashes = input_hashes + salt_hashes(label_hashes, target.name)
        if self.label_columns:
            content_hashes += self.hash_frame(pl.DataFrame([frame[name] for name in self.label_columns]))
        return RowHashes(dataset.times, hash_row_keys(dataset, self.row_key), input_hashes, content_hashes)

    def hash_frame(self, frame: pl.DataFrame) -> np.ndarray:
        """Hash each row of `frame` by all its columns."""
        booleans = [column.cast(pl.String) for column in frame if column.name in self.boolean_columns]
        return hash_row_values(
            frame.with_columns(normalize_case_and_spaces(column).replace(BOOLEAN_DIGITS) for column in booleans)
        )

    def list_unused_columns(self, dataset: Dataset, plan: Plan) -> list[str]:
        """Return the source columns of `dataset` that a model of `plan` neither reads nor matches rows by."""
        used_columns = {
            plan.target,
            *plan.time,
            *plan.id,
            *self.row_key.columns,
            *self.input_columns,
            *self.label_columns,
        }
        return [name for name in dataset.schema.formats if name not in used_columns and name in dataset.frame.columns]


def hash_row_keys(dataset: Dataset, key: RowKey) -> np.ndarray:
    """Return a uint64 hash of `key` for each row of `dataset`: the sum of one hash for each part of the key.

    It is `NO_KEY` where a part is null, and for all rows if `key` is empty or `dataset` lacks one of its columns.
    """
    names, has_time = split_key_columns(dataset, key.columns)
    if not key.columns or not set(names).issubset(dataset.frame.columns):
        return np.zeros(len(dataset), np.uint64)
    key_hashes = hash_times(dataset.times) if has_time else np.zeros(len(dataset), np.uint64)
    is_null = np.isnan(dataset.times) & has_time
    for name in names:
        ids = normalize_ids(dataset.frame[name], is_entity=name in key.entity_columns)
        key_hashes += salt_hashes(hash_ids(ids), name)
        is_null |= ids.is_null().to_numpy()
    key_hashes[is_null] = NO_KEY
    return key_hashes


def compute_duplicate_fraction(hashes: np.ndarray) -> float:
    """Return the fraction of rows that equal another, which estimates that chance for a new row (Good, 1953).

    Args:
        hashes: One hash for each row, as uint64 of shape (row_count,). There must be at least one.
    """
    counts = np.unique(hashes, return_counts=True)[1]
    return float(counts[counts > 1].sum() / len(hashes))


def match_hashes(new_hashes: np.ndarray, stored_hashes: np.ndarray) -> np.ndarray:
    """Match new rows with stored rows one to one. The nth duplicate of a hash matches its nth stored duplicate.

    Args:
        new_hashes: uint64 of shape (new_row_count,).
        stored_hashes: uint64 of shape (stored_row_count,), in any order.

    Returns:
        For each new row, its index in `stored_hashes`, or -1 if it has no match.
    """
    stored_order = np.argsort(stored_hashes, kind="stable")
    sorted_hashes = stored_hashes[stored_order]
    offsets = sorted_hashes.searchsorted(new_hashes) + count_previous_duplicates(new_hashes)
    is_matched = offsets < sorted_hashes.searchsorted(new_hashes, "right")
    return np.append(stored_order, -1)[np.where(is_matched, offsets, -1)]
