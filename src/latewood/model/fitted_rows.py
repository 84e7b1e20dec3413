"""The labeled rows that a model stores so that it can be updated incrementally.

`FittedRows` holds hashes of the training rows, with which an update tells new rows from repeated and corrected ones.
`UpdateBuffer` holds the rows of all updates since the fit. "Format 2" is an older version of the model file, whose
fields remain so that its models can still be updated.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset
from latewood.data.schema import Schema
from latewood.data.sharding.store import SORT_KEY_COLUMN
from latewood.ensemble.conformal import ConformalIntervals
from latewood.ensemble.output_transform import OutputTransform
from latewood.ensemble.predictors.registry import Predictor
from latewood.features.registry import StoredTransformer
from latewood.io.dataframe import DATETIME_DTYPE
from latewood.model.profile import TrainingProfile
from latewood.model.row_hashes import RowArrays, RowHasher, RowHashes, hash_row_keys
from latewood.model.row_keys import build_row_hasher, describe_row_key, select_row_key
from latewood.preprocessing.column_encoder import ColumnEncoder
from latewood.preprocessing.hashing import hash_column, hash_floats
from latewood.relational.columns import factorize_keys
from latewood.targets.base import Target
from latewood.targets.outliers import get_series_columns

# Limits on the number of latest training rows that are stored, which bound the size of a model file.
MAX_STORED_LABELS = 50_000
MAX_HASHED_ROWS = 200_000


class HashedLabels(RowArrays, frozen=True):
    """The labels of rows in time order. Each array has shape (row_count,).

    Attributes:
        row_hashes: A hash of each row. In format 2, that of `LegacyRowHasher`.
        y_true: Target values, or class indices.
    """

    row_hashes: np.ndarray = msgspec.field(name="ids")
    y_true: np.ndarray = msgspec.field(name="actual")

    def hash_with_labels(self) -> np.ndarray:
        """Return a hash of each row together with its label."""
        return self.row_hashes + hash_floats(self.y_true, 2**32)


class BufferedRows(HashedLabels, frozen=True):
    """Labeled rows that incremental updates have added.

    Attributes:
        label_timestamps: When each label became available, in epoch seconds.
        sample_weight: Each row's weight.
        preprocessed_matrix: The preprocessor's features, of shape (row_count, feature_count).
        text_features: The features of the text columns, of shape (row_count, text_feature_count).
    """

    label_timestamps: np.ndarray = msgspec.field(name="label_times")
    sample_weight: np.ndarray = msgspec.field(name="weights")
    preprocessed_matrix: np.ndarray = msgspec.field(name="matrix")
    text_features: np.ndarray = msgspec.field(name="words")


class LegacyRowHasher(msgspec.Struct, frozen=True):
    """Hashes rows as format 2 does.

    Attributes:
        columns: The columns that are hashed together with the time.
        is_unique_key: Whether those columns and the time distinguish the training rows.
    """

    columns: tuple[str, ...] = ()
    is_unique_key: bool = msgspec.field(default=True, name="tells_apart")

    def hash_rows(self, dataset: Dataset, target: Target) -> HashedLabels:
        """Return the hash of each row of `dataset`, and its label as `target` encodes it."""
        row_hashes = hash_floats(dataset.times, 0) if dataset.schema.time_spec else np.zeros(len(dataset), np.uint64)
        for salt, name in enumerate(self.columns, 1):
            row_hashes += _hash_exact_column(dataset, name, salt)
        return HashedLabels(dataset.times, row_hashes, target.encode(dataset.frame).astype(float))


def _hash_exact_column(dataset: Dataset, name: str, salt: int) -> np.ndarray:
    """Hash a column as format 2 does: without rounding, and by its logical type in the schema."""
    column = dataset.frame[name]
    logical_type = dataset.schema.formats[name].logical_type
    if logical_type in ("number", "date") or column.dtype == DATETIME_DTYPE:
        encoder = ColumnEncoder(name, "number" if logical_type == "number" else "date")
        return hash_floats(encoder.encode_column(column)[:, 0], salt)
    return hash_column(column.cast(pl.String), salt)


@dataclass(frozen=True)
class PackedRows:
    """Rows serialized as Parquet into an array, which a model file can store.

    Attributes:
        parquet_buffer: The Parquet bytes as uint64, padded with zeros.
        byte_count: Their length without the padding.
    """

    parquet_buffer: np.ndarray
    byte_count: int

    @classmethod
    def from_dataset(cls, dataset: Dataset, plan: Plan, hasher: RowHasher) -> Self | None:
        """Serialize rows without the columns that an update does not need, or return None if there are no rows.

        Args:
            dataset: The rows, whose times are stored too.
            plan: Names the target, time and id columns, which are stored.
            hasher: Names the other columns to store: those of the row key, the inputs and the label.
        """
        if not len(dataset):
            return None
        frame = dataset.frame.drop(hasher.list_unused_columns(dataset, plan))
        frame = frame.with_columns(pl.Series(SORT_KEY_COLUMN, dataset.times))
        buffer = io.BytesIO()
        frame.rechunk().write_parquet(buffer, statistics=False)
        content = buffer.getvalue()
        padding = bytes(-len(content) % 8)
        return cls(np.frombuffer(content + padding, "<u8"), len(content))

    def to_dataset(self, schema: Schema, is_temporal: bool) -> Dataset:
        """Deserialize the rows with the model's `schema` and `is_temporal`, but no columns of related tables."""
        frame = pl.read_parquet(self.parquet_buffer.tobytes()[: self.byte_count])
        timestamps = frame[SORT_KEY_COLUMN].to_numpy()
        return Dataset(frame.drop(SORT_KEY_COLUMN), timestamps, is_temporal, schema.drop_joined_columns())


class FittedRows(msgspec.Struct, frozen=True):
    """A summary of the training rows, against which an incremental update matches its rows.

    Attributes:
        legacy_hasher: The hasher of a format 2 model.
        latest_labels: The last `MAX_STORED_LABELS` rows, with which new labels are compared.
        is_fully_hashed: Whether every training row has a hash.
        hasher: The row key and the hashed columns. None in format 2.
        hashes: The hashes of the last `MAX_HASHED_ROWS` rows. Format 2 has only `latest_labels.row_hashes`.
        row_count: Number of training rows.
        series_keys: A hash of the series of each row of `latest_labels`, if the plan has series.
        immature_rows: Rows that were excluded because their labels were too recent to be final.
        retracted_keys: Keys of training rows that an update has retracted. A later version of such a row restores it.
        unlabeled_keys: Under `absent="zero"`, keys of rows that updates passed without a label. Their periods are not
            filled with 0.
        older_row_keys: Under a declared id, keys of the rows that precede `hashes`. A row with such a key and a later
            time may be a correction.
        lookup_keys: For each lookup table's name, a hash of its join key in each row of `latest_labels`.
        lacks_earlier_keys: Whether `older_row_keys` is incomplete because there were too many to store.
    """

    legacy_hasher: LegacyRowHasher = msgspec.field(name="identity")
    latest_labels: HashedLabels = msgspec.field(name="latest")
    is_fully_hashed: bool = msgspec.field(name="is_whole")
    hasher: RowHasher | None = None
    hashes: RowHashes | None = None
    row_count: int = 0
    series_keys: np.ndarray | None = None
    immature_rows: PackedRows | None = None
    retracted_keys: np.ndarray = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))
    unlabeled_keys: np.ndarray = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))
    older_row_keys: np.ndarray = msgspec.field(default_factory=lambda: np.empty(0, np.uint64))
    lookup_keys: dict[str, np.ndarray] = msgspec.field(default_factory=dict)
    lacks_earlier_keys: bool = False

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, target: Target, plan: Plan, hasher: RowHasher | None = None
    ) -> "FittedRows":
        """Summarize the training rows.

        Args:
            dataset: All training rows, in time order.
            target: Encodes their labels.
            plan: Names the id, the series and the related tables.
            hasher: The row key and the hashed columns, or None to infer them from the last `MAX_HASHED_ROWS` rows.
        """
        hashed_rows = dataset[-MAX_HASHED_ROWS:]
        latest_rows = dataset[-MAX_STORED_LABELS:]
        if hasher is None:
            hasher = build_row_hasher(dataset.schema, plan, select_row_key(hashed_rows, plan), hashed_rows)
        hashes = hasher.hash_rows(hashed_rows, target)
        latest_labels = HashedLabels(
            latest_rows.times,
            hashes.content_hashes[-MAX_STORED_LABELS:],
            target.encode(latest_rows.frame).astype(float),
        )
        immature_rows = dataset.immature_rows
        older_row_count = len(dataset) - len(hashed_rows) if has_correctable_times(plan) else 0
        return cls(
            legacy_hasher=LegacyRowHasher(),
            latest_labels=latest_labels,
            is_fully_hashed=len(hashed_rows) == len(dataset),
            hasher=hasher,
            hashes=hashes,
            row_count=len(dataset),
            series_keys=compute_series_keys(latest_rows, plan),
            immature_rows=PackedRows.from_dataset(immature_rows, plan, hasher) if immature_rows else None,
            lookup_keys=_hash_lookup_keys(latest_rows, plan),
            older_row_keys=hash_row_keys(dataset[:older_row_count], hasher.row_key),
        )

    def build_key_findings(self) -> list[Finding]:
        """Return a note that names the row key, or nothing for a format 2 model."""
        return [describe_row_key(self.hasher.row_key)] if self.hasher else []

    def get_immature_rows(self, template: Dataset) -> Dataset | None:
        """Return `immature_rows`, if there are any, as a dataset with the schema and `is_temporal` of `template`."""
        return self.immature_rows.to_dataset(template.schema, template.is_temporal) if self.immature_rows else None


def _hash_lookup_keys(dataset: Dataset, plan: Plan) -> dict[str, np.ndarray]:
    """Return a hash of each row's join key, for each related table that has no time column."""
    hashes_by_table = {}
    for join in plan.tables:
        if join.aggregates and not join.time and set(join.main_key).issubset(dataset.frame.columns):
            key_columns = [dataset.frame[name] for name in join.main_key]
            hashes_by_table[join.name] = hash_join_keys(*factorize_keys(key_columns, len(dataset)))
    return hashes_by_table


def hash_join_keys(keys: Sequence[str | None], indices: np.ndarray) -> np.ndarray:
    """Return a hash of the normalized join key at each of `indices` in `keys`."""
    return np.asarray(hash_column(pl.Series(keys, dtype=pl.String), 0)[indices])


def has_correctable_times(plan: Plan) -> bool:
    """Return whether `plan` declares an id that omits the time, so that a row keeps its key if its time changes."""
    return bool(plan.id) and not (plan.time and set(plan.time).issubset(plan.id))


def compute_series_keys(dataset: Dataset, plan: Plan) -> np.ndarray | None:
    """Return a uint64 hash of the series of each row of `dataset`.

    Return None if `plan` has no series columns, or if one of them comes from a related table.
    """
    series_columns = get_series_columns(plan)
    if not series_columns or not set(series_columns).issubset(dataset.schema.drop_joined_columns().formats):
        return None
    series_keys = np.zeros(len(dataset), np.uint64)
    for salt, name in enumerate(series_columns):
        series_keys += _hash_exact_column(dataset, name, salt)
    return series_keys


class UpdateBuffer(msgspec.Struct, frozen=True):
    """The rows that were added since the last fit, and the `base_*` state that this fit produced.

    Each update starts from the base state and applies all the buffered rows, so a correction can undo an earlier row.

    Attributes:
        buffered_rows: The added rows. Their feature matrices have columns only in format 2.
        base_transformers: The feature transformers.
        base_member_weights: The ensemble's weights.
        base_intercepts: The intercept of each member's base margin.
        base_output_transform: The output transform, with its calibration.
        base_conformity_scores: The conformity scores of the prediction intervals.
        packed_rows: The raw values of the buffered rows, except those in `legacy_rows`.
        legacy_rows: The buffered rows that were added in format 2.
        base_profile: The training profile. None in format 2.
        base_intervals: The prediction intervals.
        base_post_fit_labels: By column, the categories that were first seen after the encoders were fitted.
        base_predictors: By member index, the predictors that the updates have changed.
    """

    buffered_rows: BufferedRows = msgspec.field(name="rows")
    base_transformers: tuple[StoredTransformer, ...] = msgspec.field(name="steps")
    base_member_weights: tuple[float, ...] = msgspec.field(name="weights")
    base_intercepts: tuple[float, ...] = msgspec.field(name="shifts")
    base_output_transform: OutputTransform = msgspec.field(name="blend")
    base_conformity_scores: np.ndarray = msgspec.field(name="scores")
    packed_rows: PackedRows | None = None
    legacy_rows: BufferedRows | None = None
    base_profile: TrainingProfile | None = None
    base_intervals: ConformalIntervals | None = None
    base_post_fit_labels: dict[str, tuple[str, ...]] = msgspec.field(default_factory=dict)
    base_predictors: dict[int, Predictor] = msgspec.field(default_factory=dict)

    def get_legacy_rows(self) -> BufferedRows | None:
        """Return the rows that were added in format 2, which stores their features but not their raw values."""
        return self.legacy_rows if self.base_profile else self.buffered_rows
