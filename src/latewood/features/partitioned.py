"""Aggregate features for a table that is too large for memory, and is hash-partitioned into shards.

The pipeline is fitted on a sample. Only its cumulative tables (running sums by key and time) and its series index are
recomputed from all shards, by a map-reduce. A key is *local* if it includes the entity column by which the rows were
partitioned: all its records are in one shard, which recomputes them when it needs them. Other keys are *shared*, and
their records are summed over the shards.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.data.dataset import Dataset, PartitionReader, Partitions
from latewood.features.aggregate import AggregateTransformer
from latewood.features.base import FeatureTransformer
from latewood.features.cache import PREPROCESSOR_KEY, TIME_CORRELATIONS_KEY, CacheKey, FeatureCache
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.pipeline import (
    FeaturePipeline,
    ModelInputs,
    TransformerSpecs,
    add_ridge_predictions,
    get_required_columns,
)
from latewood.features.row_encoder import EPSILON_SECONDS
from latewood.features.series_index import SeriesIndex
from latewood.preprocessing.preprocessor import PreprocessedRows
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.trees.boosting.binning import bin_features
from latewood.trees.ranks import Cuts

MAX_AGGREGATE_BYTES = 3 * 2**30  # Of all cumulative tables of a model.
# Pending tables are merged once they total this multiple of the first one's size, so a record is summed few times.
_MERGE_SIZE_RATIO = 3
_SHARD_INPUTS_KEY = CacheKey[ModelInputs]("shard inputs")


@dataclass(frozen=True)
class SharedFitState:
    """What was fitted on the sample, which is all that a worker needs to compute the features of a shard.

    Attributes:
        partitions: How the table is sharded.
        reader: Reads one shard.
        last_timestamp: The time of the last training row, in epoch seconds.
        plan: The training settings.
        target: The fitted target type.
        transformer_specs: The transformers of `pipeline`.
        pipeline: Its cumulative tables are empty at first, and have the shared keys after `aggregate_all_shards`.
        time_correlations: Each preprocessed feature's rank correlation with time, in the sample.
        class_fractions: The sample's class distribution.
        period_end_timestamps: The sample's period boundaries, to which all shards round their label timestamps.
        bin_edges: One set for all boosters, so that a bin code fits in a byte and prediction is faster.
    """

    partitions: Partitions
    reader: PartitionReader
    last_timestamp: float
    plan: Plan
    target: Target
    transformer_specs: TransformerSpecs
    pipeline: FeaturePipeline
    time_correlations: np.ndarray
    class_fractions: np.ndarray
    period_end_timestamps: np.ndarray
    bin_edges: Cuts | None = None

    @classmethod
    def from_cache(cls, cache: FeatureCache, transformer_specs: TransformerSpecs, plan: Plan) -> "SharedFitState":
        """Fit the pipeline on the sample, and empty the state that is recomputed from all shards.

        Args:
            cache: Holds the in-memory sample of the sharded table.
            transformer_specs: The tag and column groups of each transformer, in pipeline order.
            plan: The training settings.

        Raises:
            LatewoodError: If the cumulative tables of all rows are estimated to exceed `MAX_AGGREGATE_BYTES`.
        """
        pipeline, _ = cache.get_pipeline_and_inputs(transformer_specs, plan)
        aggregates = _get_aggregate_transformers(pipeline).values()
        _check_aggregate_size(
            sum(estimate_aggregate_bytes(aggregate, cache.dataset) for aggregate in aggregates), pipeline
        )
        labeled_rows = cache.build_labeled_rows(cache.dataset, cache.preprocessed_sample, plan)
        empty_transformers = tuple(transformer.with_empty_state() for transformer in pipeline.transformers)
        return cls(
            partitions=cache.dataset.partitions,
            reader=cache.dataset.open_reader(plan),
            last_timestamp=float(cache.dataset.times[-1]),
            plan=plan,
            target=cache.target,
            transformer_specs=transformer_specs,
            pipeline=msgspec.structs.replace(pipeline, transformers=empty_transformers),
            time_correlations=cache.time_correlations,
            class_fractions=cache.class_fractions,
            period_end_timestamps=labeled_rows.period_end_timestamps,
        )

    @property
    def aggregate_transformers(self) -> dict[int, AggregateTransformer]:
        """The transformers that have a cumulative table, by index in the pipeline."""
        return _get_aggregate_transformers(self.pipeline)


class ShardFeatureCache(FeatureCache):
    """The feature cache of one shard, which takes its fitted state from `shared_state` and fits nothing itself."""

    def __init__(self, shared_state: SharedFitState, shard_index: int) -> None:
        self.shared_state = shared_state
        self.bin_edges = shared_state.bin_edges
        dataset = shared_state.reader.read_partition(shard_index)
        if isinstance(shared_state.target, ClassificationTarget):
            # The sample has each class's first row, but its label may not be available yet, so a class can be unknown.
            dataset = dataset[np.flatnonzero(shared_state.target.encode(dataset.frame) >= 0)]
        super().__init__(dataset, shared_state.target, shared_state.plan, Executor(1), len(dataset))
        self.get_or_compute(PREPROCESSOR_KEY, (), lambda: shared_state.pipeline.preprocessor)
        self.get_or_compute(TIME_CORRELATIONS_KEY, (), lambda: shared_state.time_correlations)

    @property
    def class_fractions(self) -> np.ndarray:
        return self.shared_state.class_fractions

    def get_pipeline_and_inputs(
        self, transformer_specs: TransformerSpecs, plan: Plan
    ) -> tuple[FeaturePipeline, ModelInputs]:
        """Return the shared pipeline and this shard's inputs, whatever the arguments."""
        return self.shared_state.pipeline, self.get_or_compute(_SHARD_INPUTS_KEY, (), self._compute_inputs)

    def _compute_inputs(self) -> ModelInputs:
        labeled_rows = self.build_period_aligned_rows(self.preprocessed_sample)
        replacements = {}
        for index, transformer in self.shared_state.aggregate_transformers.items():
            local_records = list(filter(self.has_local_key, transformer.build_records(labeled_rows)))
            if local_records:
                tables = [transformer.cumulative_table, CumulativeTable.from_keyed_records(local_records)]
                replacements[index] = transformer.with_cumulative_table(CumulativeTable.from_disjoint_tables(tables))
        pipeline = _replace_transformers(self.shared_state.pipeline, replacements)
        return pipeline.transform(self.preprocessed_sample, self.as_of)

    def build_period_aligned_rows(self, preprocessed: PreprocessedRows) -> LabeledRows:
        """Attach labels to `preprocessed`, the features of this shard's rows, using the periods of the sample.

        Records that are stamped with the end of a period then have the same timestamps in all shards.
        """
        period_ends = self.shared_state.period_end_timestamps
        label_timestamps = np.minimum(self.dataset.get_delay_adjusted_times(self.plan.gap_days), period_ends[-1])
        labeled_rows = replace(
            self.build_labeled_rows(self.dataset, preprocessed, self.plan),
            period_end_timestamps=period_ends,
            label_timestamps=label_timestamps,
        )
        transformers = self.shared_state.pipeline.transformers
        return add_ridge_predictions(labeled_rows, transformers[0] if transformers else None)

    def has_local_key(self, records: KeyedRecords) -> bool:
        """Return whether all rows that share a key of `records` are in the same shard."""
        entity_index = self.preprocessor.key_index_by_name.get(self.shared_state.partitions.entity_column or "")
        return entity_index in records.key_column_indices


class ShardAggregationResult(NamedTuple):
    """The result of `aggregate_all_shards`.

    Attributes:
        shared_state: For training rows. It has all records of the shared keys, and the bin edges.
        prediction_pipeline: For future rows. It has the records of all keys, as far back as such rows read.
        distinct_values: The distinct rows of each requested group of columns.
        row_count: The number of rows in all shards.
    """

    shared_state: SharedFitState
    prediction_pipeline: FeaturePipeline
    distinct_values: dict[tuple[str, ...], pl.DataFrame]
    row_count: int


class _ShardSummary(NamedTuple):
    """One shard's part of the aggregation. Integer dictionary keys are indices of transformers in the pipeline."""

    shared_tables: dict[int, CumulativeTable]
    local_tables: dict[int, CumulativeTable]
    series_indexes: dict[int, SeriesIndex]
    distinct_values: dict[tuple[str, ...], pl.DataFrame]
    cumulative_weights: np.ndarray
    row_count: int


def aggregate_all_shards(
    shared_state: SharedFitState, distinct_column_groups: list[tuple[str, ...]], executor: Executor
) -> ShardAggregationResult:
    """Recompute the pipeline's cumulative tables and series index from all shards.

    Args:
        shared_state: What was fitted on the sample, with empty cumulative tables.
        distinct_column_groups: Groups of columns whose distinct rows are collected in the same pass.
        executor: Runs one task for each shard.

    Raises:
        LatewoodError: If the cumulative tables exceed `MAX_AGGREGATE_BYTES`.
    """
    aggregates = shared_state.aggregate_transformers
    shared_tables = {index: [transformer.cumulative_table] for index, transformer in aggregates.items()}
    local_tables: dict[int, list[CumulativeTable]] = {index: [] for index in aggregates}
    series_indexes: dict[int, list[SeriesIndex]] = defaultdict(list)
    distinct_frames: dict[tuple[str, ...], list[pl.DataFrame]] = {names: [] for names in distinct_column_groups}
    cumulative_weights = np.zeros(len(shared_state.period_end_timestamps) + 1)
    row_count = 0
    shard_indices = range(shared_state.partitions.count)
    for summary in executor.map_tasks(_summarize_shard, (shared_state, distinct_column_groups), shard_indices):
        cumulative_weights += summary.cumulative_weights
        row_count += summary.row_count
        for index, table in summary.local_tables.items():
            local_tables[index].append(table)
        for index, table in summary.shared_tables.items():
            shared_tables[index].append(table)
            if _count_bytes(shared_tables[index]) > _MERGE_SIZE_RATIO * shared_tables[index][0].byte_count:
                shared_tables[index] = [CumulativeTable.from_overlapping_tables(shared_tables[index])]
        for index, series_index in summary.series_indexes.items():
            series_indexes[index].append(series_index)
        for names, frame in summary.distinct_values.items():
            distinct_frames[names].append(frame)
        byte_count = sum(map(_count_bytes, (*shared_tables.values(), *local_tables.values())))
        _check_aggregate_size(byte_count, shared_state.pipeline)

    training_transformers = {}
    prediction_transformers: dict[int, FeatureTransformer] = {
        index: SeriesIndex.from_partitions(parts) for index, parts in series_indexes.items()
    }
    for index, transformer in aggregates.items():
        transformer = transformer.with_cumulative_weights(cumulative_weights)
        shared_table = CumulativeTable.from_overlapping_tables(shared_tables.pop(index))
        training_transformers[index] = transformer.with_cumulative_table(shared_table)
        prediction_table = CumulativeTable.from_overlapping_tables(
            [_trim_to_lookback(shared_table, transformer, shared_state), *local_tables.pop(index)]
        )
        prediction_transformers[index] = transformer.with_cumulative_table(prediction_table)
    training_state = replace(shared_state, pipeline=_replace_transformers(shared_state.pipeline, training_transformers))
    [bin_edges] = executor.map_tasks(_compute_bin_edges, (training_state,), [0])
    prediction_pipeline = msgspec.structs.replace(
        _replace_transformers(shared_state.pipeline, prediction_transformers),
        min_as_of=shared_state.last_timestamp + EPSILON_SECONDS,
    )
    distinct_values = {
        names: pl.concat(frames, how="vertical_relaxed").unique(maintain_order=True)
        for names, frames in distinct_frames.items()
    }
    return ShardAggregationResult(
        replace(training_state, bin_edges=bin_edges), prediction_pipeline, distinct_values, row_count
    )


def _summarize_shard(
    shared_state: SharedFitState, distinct_column_groups: list[tuple[str, ...]], shard_index: int
) -> _ShardSummary:
    cache = ShardFeatureCache(shared_state, shard_index)
    series_indexes = {
        index: transformer
        for index, transformer in enumerate(shared_state.pipeline.transformers)
        if isinstance(transformer, SeriesIndex)
    }
    required_columns = get_required_columns(shared_state.transformer_specs, cache.preprocessor)
    required_columns.update(*(series_index.entity_columns for series_index in series_indexes.values()))
    labeled_rows = cache.build_period_aligned_rows(cache.preprocess_dataset(cache.dataset, required_columns))
    shared_tables = {}
    local_tables = {}
    for index, transformer in shared_state.aggregate_transformers.items():
        record_groups = transformer.build_records(labeled_rows)
        if local_records := [records for records in record_groups if cache.has_local_key(records)]:
            local_table = CumulativeTable.from_keyed_records(local_records)
            local_tables[index] = _trim_to_lookback(local_table, transformer, shared_state)
        if shared_records := [records for records in record_groups if not cache.has_local_key(records)]:
            shared_tables[index] = CumulativeTable.from_keyed_records(shared_records)
    distinct_values = {
        names: pl.DataFrame([cache.dataset.frame[name] for name in names]).unique(maintain_order=True)
        for names in distinct_column_groups
    }
    series_indexes = {index: series_index.update_state(labeled_rows) for index, series_index in series_indexes.items()}
    return _ShardSummary(
        shared_tables,
        local_tables,
        series_indexes,
        distinct_values,
        labeled_rows.cumulative_weights,
        len(cache.dataset),
    )


def _compute_bin_edges(shared_state: SharedFitState, shard_index: int) -> Cuts:
    cache = ShardFeatureCache(shared_state, shard_index)
    _, inputs = cache.get_pipeline_and_inputs(shared_state.transformer_specs, shared_state.plan)
    return bin_features(inputs.feature_matrix, 1).thresholds


def _get_aggregate_transformers(pipeline: FeaturePipeline) -> dict[int, AggregateTransformer]:
    return {
        index: transformer
        for index, transformer in enumerate(pipeline.transformers)
        if isinstance(transformer, AggregateTransformer)
    }


def _replace_transformers(pipeline: FeaturePipeline, replacements: Mapping[int, Any]) -> FeaturePipeline:
    transformers = (replacements.get(index, transformer) for index, transformer in enumerate(pipeline.transformers))
    return msgspec.structs.replace(pipeline, transformers=tuple(transformers))


def _trim_to_lookback(
    table: CumulativeTable, transformer: AggregateTransformer, shared_state: SharedFitState
) -> CumulativeTable:
    """Drop the records of `table` that `transformer` does not read for rows after the training period."""
    lookback_seconds, record_count = transformer.lookback
    return table.drop_records_before(shared_state.last_timestamp + EPSILON_SECONDS - lookback_seconds, record_count)


def _count_bytes(tables: list[CumulativeTable]) -> int:
    return sum(table.byte_count for table in tables)


def estimate_aggregate_bytes(transformer: AggregateTransformer, sample: Dataset) -> int:
    """Extrapolate the size of `transformer`'s table from `sample` to all rows, or return 0 if it needs no time window.

    A transformer with no time window keeps only one record for each key.
    """
    lookback_seconds, _ = transformer.lookback
    return transformer.cumulative_table.byte_count * sample.sampling_factor if lookback_seconds else 0


def _check_aggregate_size(byte_count: int, pipeline: FeaturePipeline) -> None:
    if byte_count <= MAX_AGGREGATE_BYTES:
        return
    aggregates = _get_aggregate_transformers(pipeline).values()
    features = [feature for transformer in aggregates for feature in transformer.features]
    column_names = dict.fromkeys(name for feature in features for name in feature.source_columns)
    raise LatewoodError(
        f"aggregate features of {format_quoted_names(column_names)} would take more than a model holds "
        f"({MAX_AGGREGATE_BYTES >> 30} GB).",
        f"Keep the latest rows, or leave out a high-cardinality column with {format_argument('drop')}.",
    )
