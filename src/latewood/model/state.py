"""The state of a fitted model: what a model file stores, and the lookup structures derived from it.

`FittedModel` is immutable data. Prediction is in `model.predict`, and the public methods are in `api.model`.
"""

from functools import cached_property
from typing import Any, TypeVar

import msgspec

from latewood.core.config.plan import Plan, RecordedScore
from latewood.data.schema import Schema
from latewood.ensemble.conformal import ConformalIntervals
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.output_transform import OutputTransform
from latewood.features.pipeline import FeaturePipeline
from latewood.features.row_encoder import RowEncoder
from latewood.model.fitted_rows import FittedRows, UpdateBuffer
from latewood.model.merged_forest import MergedMembers, can_merge_members
from latewood.model.profile import TrainingProfile
from latewood.model.unseen_keys import UnseenKeyCounter
from latewood.relational.sources import merge_related_rows
from latewood.relational.specs import parse_table_specs
from latewood.relational.table import RelatedTables
from latewood.targets.registry import StoredTarget

ModelT = TypeVar("ModelT", bound="FittedModel")


class FittedModel(msgspec.Struct, frozen=True, eq=False, dict=True):
    """A feature pipeline and a weighted ensemble, fitted to one table.

    The field names, or their `name=` aliases, are the keys of `model.json` in a model file.

    Attributes:
        plan: The configuration that was fitted.
        schema: The training table's column formats and time columns.
        target: The target column's name and encoding.
        pipeline: The fitted preprocessor and feature transformers.
        used_feature_indices: Indices into `pipeline.features` of the features that any member reads.
        members: The ensemble's members, each with its weight.
        output_transform: Combines the members' scores and maps them to the target's units or to probabilities.
        intervals: Conformal prediction intervals. None for a classifier.
        profile: Statistics of the training rows, for drift detection.
        recorded_score: The validation or test score of `plan`, if one was measured.
        test_row_count: Number of rows that were held out of this fit and are not yet evaluated.
        related_tables: The tables that are joined to each row. If empty, rows must carry any joined columns.
        fitted_rows: Hashes and labels of the training rows, for incremental updates. None in format 1.
        update_buffer: The rows of incremental updates since the fit, if any.
    """

    plan: Plan
    schema: Schema
    target: StoredTarget
    pipeline: FeaturePipeline
    used_feature_indices: tuple[int, ...] = msgspec.field(name="used")
    members: tuple[EnsembleMember, ...]
    output_transform: OutputTransform = msgspec.field(name="blend")
    intervals: ConformalIntervals | None
    profile: TrainingProfile
    recorded_score: RecordedScore | None = msgspec.field(default=None, name="score")
    test_row_count: int = msgspec.field(default=0, name="sealed_rows")
    related_tables: RelatedTables = msgspec.field(default_factory=RelatedTables, name="sides")
    fitted_rows: FittedRows | None = msgspec.field(default=None, name="fitted")
    update_buffer: UpdateBuffer | None = msgspec.field(default=None, name="updates")

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that input rows must have."""
        return tuple(self.encoder.logical_types)

    @cached_property
    def encoder(self) -> RowEncoder:
        """Converts raw rows to the feature matrix."""
        return RowEncoder(
            self.schema,
            self.pipeline,
            self.target.name,
            self._list_source_columns(),
            self.profile.last_timestamp,
            self.plan.gap_days,
            self.related_tables,
        )

    @cached_property
    def unseen_key_counter(self) -> UnseenKeyCounter:
        """Counts input rows whose keys did not occur in training."""
        return UnseenKeyCounter(self.encoder, self.profile, self.plan.entity)

    @cached_property
    def merged_members(self) -> MergedMembers | None:
        """The members with their trees in one forest, which is faster for a few rows. None if that does not apply."""
        return MergedMembers(self.members) if can_merge_members(self.members) else None

    def _list_source_columns(self) -> tuple[str, ...]:
        """Return the time columns and the columns behind the used features, those of related tables included."""
        segment_indices = [index for member in self.members for index in member.base_margin.segment_feature_indices]
        feature_columns = self.pipeline.get_source_columns([*self.used_feature_indices, *segment_indices])
        required_columns = {*self.plan.time, *feature_columns}
        return tuple(name for name in self.schema.formats if name in required_columns)


def add_related_rows(model: ModelT, tables: Any, join: Any) -> ModelT:
    """Return a copy of `model` with newer rows in its related tables, or `model` itself if none are passed.

    Args:
        model: The model to copy.
        tables: The public `tables` argument: newer rows by table name. They replace rows with the same key and time.
        join: The public `join` argument: newer rows as a list of sources.
    """
    table_specs = parse_table_specs(tables, join)
    if not table_specs:
        return model
    return msgspec.structs.replace(model, related_tables=merge_related_rows(model.related_tables, table_specs))
