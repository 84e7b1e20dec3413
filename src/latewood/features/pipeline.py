"""`FeaturePipeline`: a preprocessor and the feature transformers that follow it, which build a model's feature matrix.

The matrix has the preprocessor's features first, and then those of each transformer in turn. A row's as-of time is the
time from which on its features must not use labels.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.core.errors import make_unknown_name_error
from latewood.core.executor import make_batch_slices, map_parallel
from latewood.data.timeseries.panel import PanelProblem
from latewood.features.base import FeatureTransformer
from latewood.features.labeled_rows import LabeledRows
from latewood.features.registry import TRANSFORMER_TYPES, StoredTransformer
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows, Preprocessor

_BATCH_ROW_COUNT = 16_384  # Bounds the transformers' temporary arrays.

# The transformers to fit, in order: each one's tag with its groups of columns.
TransformerSpecs = tuple[tuple[str, ColumnGroups], ...]


class ModelInputs(NamedTuple):
    """Rows in the form in which a model's members take them.

    Attributes:
        feature_matrix: Floats of shape (row_count, feature_count).
        timestamps: Each row's time, in epoch seconds.
        as_of: Each row's as-of time, in epoch seconds.
    """

    feature_matrix: np.ndarray
    timestamps: np.ndarray
    as_of: np.ndarray

    def select_rows(self, row_indices: slice | np.ndarray) -> "ModelInputs":
        """Return the rows that `row_indices` selects, as NumPy indexing does."""
        return ModelInputs(self.feature_matrix[row_indices], self.timestamps[row_indices], self.as_of[row_indices])


class FeaturePipeline(msgspec.Struct, frozen=True, dict=True):
    """A fitted preprocessor with fitted transformers.

    Attributes:
        preprocessor: The encoders that use no target.
        transformers: Each reads the preprocessor's output, and none reads another's.
        min_as_of: The earliest as-of time for which the transformers keep state, if they were fitted on shards.
        panel_problem: Why the rows cannot be forecast as time series, if they cannot.
    """

    preprocessor: Preprocessor = msgspec.field(name="preparation")
    transformers: tuple[StoredTransformer, ...] = msgspec.field(default=(), name="steps")
    min_as_of: float | None = msgspec.field(default=None, name="earliest")
    panel_problem: PanelProblem | None = None

    @cached_property
    def features(self) -> list[FeatureInfo]:
        """A description of each column of the feature matrix."""
        return [feature for stage in (self.preprocessor, *self.transformers) for feature in stage.features]

    @cached_property
    def feature_slices(self) -> list[tuple[FeatureTransformer, slice]]:
        """Each transformer with its columns in the feature matrix."""
        offsets = np.cumsum([len(stage.features) for stage in (self.preprocessor, *self.transformers)]).tolist()
        return list(zip(self.transformers, map(slice, offsets, offsets[1:]), strict=True))

    def get_source_columns(self, feature_indices: Collection[int]) -> tuple[str, ...]:
        """Return the distinct input columns from which the features at `feature_indices` are derived."""
        return tuple(dict.fromkeys(name for index in feature_indices for name in self.features[index].source_columns))

    def update_state(self, new_rows: LabeledRows) -> "FeaturePipeline":
        """Return a copy whose transformers also include `new_rows`, which are later than all that they have seen."""
        if self.transformers:
            new_rows = add_ridge_predictions(new_rows, self.transformers[0])
        transformers = tuple(transformer.update_state(new_rows) for transformer in self.transformers)
        return msgspec.structs.replace(self, transformers=transformers)

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray, thread_count: int = 1) -> ModelInputs:
        """Build the column-major feature matrix of `rows`.

        Args:
            rows: The preprocessor's output.
            as_of: Epoch seconds of shape (row_count,). Values below `min_as_of` are raised to it.
            thread_count: How many batches of rows are transformed at once.
        """
        if self.min_as_of is not None:
            as_of = np.maximum(as_of, self.min_as_of)
        feature_matrix = np.empty((len(as_of), len(self.features)), order="F")
        feature_matrix[:, : rows.feature_matrix.shape[1]] = rows.feature_matrix
        self.preprocessor.mask_unseen_categories(feature_matrix, as_of)

        def transform_batch(row_slice: slice) -> None:
            batch = _slice_rows(rows, row_slice)
            for transformer, feature_slice in self.feature_slices:
                feature_matrix[row_slice, feature_slice] = transformer.transform(batch, as_of[row_slice])

        map_parallel(transform_batch, make_batch_slices(len(as_of), _BATCH_ROW_COUNT), thread_count)
        return ModelInputs(feature_matrix, rows.timestamps, as_of)


def _slice_rows(rows: PreprocessedRows, row_slice: slice) -> PreprocessedRows:
    return PreprocessedRows(rows.feature_matrix[row_slice], rows.timestamps[row_slice], rows.source_rows[row_slice])


def resolve_transformer_specs(plan: Plan) -> TransformerSpecs:
    """Return the transformers that any member of `plan` needs, so that all members share one feature matrix.

    Raises:
        LatewoodError: If `plan.features` has a tag that no transformer has.
    """
    groups_by_tag = {**plan.features, "means": (*plan.means, *plan.features.get("means", ()))}
    unknown_tags = groups_by_tag.keys() - TRANSFORMER_TYPES.keys()
    if unknown_tags:
        raise make_unknown_name_error("feature transformer", min(unknown_tags), TRANSFORMER_TYPES)
    if plan.entity and any(plan.apply_member_settings(member).history != "none" for member in plan.resolve_members()):
        groups_by_tag["history"] = (plan.entity,)
    return tuple((tag, groups_by_tag[tag]) for tag in TRANSFORMER_TYPES if groups_by_tag.get(tag))


def get_required_columns(transformer_specs: TransformerSpecs, preprocessor: Preprocessor) -> set[str]:
    """Return the names in `transformer_specs`, plus the input columns behind any that `preprocessor` outputs."""
    names = {name for _, column_groups in transformer_specs for group in column_groups for name in group}
    feature_names = [name for name in names if name in preprocessor.feature_index_by_name]
    return {*names, *preprocessor.get_source_columns(feature_names)}


def fit_transformer(tag: str, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> FeatureTransformer | None:
    """Fit a transformer on its usable column groups, or return None if it has none.

    A column that is missing or constant in these rows is unusable. So is its group, unless the transformer allows
    partial groups.

    Args:
        tag: A key of `TRANSFORMER_TYPES`.
        column_groups: Tuples of column or preprocessed feature names, as the plan lists them.
        labeled_rows: The training rows.
    """
    transformer_type = TRANSFORMER_TYPES[tag]
    if transformer_type.needs_raw_columns:
        usable_names = {encoder.name for encoder in labeled_rows.preprocessor.column_encoders}
    else:
        usable_names = set(labeled_rows.preprocessor.feature_index_by_name)
    if transformer_type.allows_partial_groups:
        column_groups = tuple(tuple(name for name in group if name in usable_names) for group in column_groups)
    column_groups = tuple(group for group in column_groups if group and usable_names.issuperset(group))
    return transformer_type.fit(column_groups, labeled_rows) if column_groups else None


def add_ridge_predictions(labeled_rows: LabeledRows, transformer: FeatureTransformer | None) -> LabeledRows:
    """If `transformer` predicts the target, return `labeled_rows` with its predictions as of each row's time."""
    if transformer is None or not transformer.predicts_target:
        return labeled_rows
    rows = labeled_rows.preprocessed._replace(source_rows=pl.DataFrame())
    batch_predictions = [
        transformer.transform(_slice_rows(rows, row_slice), rows.timestamps[row_slice])
        for row_slice in make_batch_slices(len(rows.timestamps), _BATCH_ROW_COUNT)
    ]
    return replace(labeled_rows, ridge_predictions=np.vstack(batch_predictions))
