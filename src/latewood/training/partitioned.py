"""Fits an ensemble to a table that is too large for memory, and is hash-partitioned into shards on disk.

The shards are assigned to the members round-robin. Each member fits an equal part of its trees on each of its shards,
and a booster continues from its trees so far. So the cost of the trees is that of one shard, whatever the shard count.
Aggregate features, such as target encodings, are summed over all shards. All else is fitted on the *sample*, which is
about one shard and is held in memory.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from latewood.core.deadline import Deadline
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.data.dataset import Dataset, PartitionReader, concat_datasets
from latewood.ensemble.learners.base_margin import BaseMargin
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.member_spec import MemberSpec
from latewood.features.aggregate import AggregateTransformer
from latewood.features.cache import FeatureCache
from latewood.features.partitioned import (
    ShardAggregationResult,
    ShardFeatureCache,
    SharedFitState,
    aggregate_all_shards,
)
from latewood.features.pipeline import get_required_columns
from latewood.model.fitted_rows import MAX_STORED_LABELS, FittedRows, has_correctable_times
from latewood.model.profile import build_training_profile
from latewood.model.row_hashes import RowHasher, RowKey, hash_row_keys
from latewood.model.state import FittedModel
from latewood.model.training_keys import get_key_feature_index
from latewood.relational.joined_dataset import get_related_tables, get_source_partitions
from latewood.training.budget import CostModel

MAX_TRAINING_SHARDS = 80  # Bounds the cost, since the features of each training shard must be computed.
MAX_STORED_KEYS = 10_000_000  # Each adds 8 bytes to the model.


@dataclass(frozen=True)
class _ShardTrainingTask:
    """Trees that are fitted in sequence, an equal part on each of several shards.

    Attributes:
        member_index: The ensemble member to which the trees belong.
        spec: The member's specification, or that of one part of a forest.
        base_margin: The member's initial prediction, which was fitted on the sample and which all shards share.
        shard_indices: The shards, in fitting order.
    """

    member_index: int
    spec: MemberSpec
    base_margin: BaseMargin
    shard_indices: tuple[int, ...]


class ShardTrainingResult(NamedTuple):
    """The members' specifications after any budget reduction, the members, and the rows used from each shard."""

    member_specs: list[MemberSpec]
    members: tuple[EnsembleMember, ...]
    row_counts_by_shard: dict[int, int]


def fit_shard_aggregates(cache: FeatureCache, specs: list[MemberSpec]) -> ShardAggregationResult:
    """Sum the aggregate features over all shards, and collect the distinct keys that the sample may lack.

    Args:
        cache: The sample, with its fitted preprocessor and the plan.
        specs: The ensemble members. The first one's feature transformers are fitted.
    """
    shared_state = SharedFitState.from_cache(cache, specs[0].transformer_specs, cache.plan)
    required_columns = get_required_columns(shared_state.transformer_specs, cache.preprocessor)
    key_columns = [
        encoder.name
        for encoder in cache.preprocessor.column_encoders
        if "key" in encoder.base_parts and encoder.name in required_columns
    ]
    column_groups: list[tuple[str, ...]] = [
        (name,) for name in (*key_columns, *build_training_profile(cache).numeric_categories)
    ]
    if len(cache.plan.entity) > 1:
        column_groups.append(cache.plan.entity)
    return aggregate_all_shards(shared_state, column_groups, cache.executor)


def fit_members_on_shards(
    specs: list[MemberSpec],
    cache: FeatureCache,
    shared_state: SharedFitState,
    cost_model: CostModel,
    deadline: Deadline,
) -> ShardTrainingResult:
    """Fit each of `specs` on its shards, in parallel.

    Args:
        specs: The members to fit.
        cache: The sample, on which base margins are fitted, and any member that selects no shard.
        shared_state: The state from which each shard's features are computed.
        cost_model: Sizes the work, if there is a deadline.
        deadline: Reduces the shards and iterations of each member in advance. It does not stop a running fit.
    """
    executor = cache.executor
    shard_count = min(shared_state.partitions.count, MAX_TRAINING_SHARDS)
    rows_per_shard = len(cache.sample_dataset)
    abort_signal = Deadline()
    fitted_specs = []
    tasks: list[_ShardTrainingTask] = []
    parts_by_member: list[list[EnsembleMember]] = [[] for _ in specs]
    for member_index, spec in enumerate(specs):
        shard_indices = tuple(range(member_index % shard_count, shard_count, len(specs)))
        base_margin = spec.build_training_set(cache).base_margin
        if deadline.is_set:
            # A third each for the trees, for the features, and for the rest, such as predicting with earlier trees.
            batch_count = math.ceil(len(specs) / executor.max_concurrent_tasks)
            budget_seconds = deadline.remaining_seconds / 3 / batch_count / executor.thread_count
            seconds_per_shard = cost_model.estimate_feature_fit_seconds(rows_per_shard)
            seconds_per_shard += cost_model.estimate_transform_seconds([spec], rows_per_shard)
            shard_indices = shard_indices[: max(1, int(budget_seconds / seconds_per_shard))]
            spec = cost_model.shrink_to_budget(spec, rows_per_shard, budget_seconds)
        shard_indices = spec.learner.select_shards(shard_indices, shared_state.partitions.count)
        fitted_specs.append(spec)
        if shard_indices:
            tasks += _split_task(_ShardTrainingTask(member_index, spec, base_margin, shard_indices))
        else:
            parts_by_member[member_index].append(spec.fit(cache, executor, abort_signal).member)

    tasks.sort(key=lambda task: -len(task.shard_indices))  # The longest first, to balance the workers.
    results = executor.map_tasks(_run_training_task, (shared_state, abort_signal), tasks, on_abort=abort_signal.expire)
    row_counts_by_shard: dict[int, int] = {}
    for task, (part, row_counts) in zip(tasks, results, strict=True):
        parts_by_member[task.member_index].append(part)
        row_counts_by_shard |= row_counts
    members = tuple(spec.merge_members(parts) for spec, parts in zip(fitted_specs, parts_by_member, strict=True))
    return ShardTrainingResult(fitted_specs, members, row_counts_by_shard)


def _split_task(task: _ShardTrainingTask) -> list[_ShardTrainingTask]:
    """Return one task per shard for a forest, whose trees are independent, and `task` alone for a booster."""
    if task.spec.learner.is_sequential:
        return [task]
    part_count = len(task.shard_indices)
    return [
        replace(task, spec=_make_part_spec(task.spec, part_index, part_count), shard_indices=(shard_index,))
        for part_index, shard_index in enumerate(task.shard_indices)
    ]


def _make_part_spec(spec: MemberSpec, part_index: int, part_count: int) -> MemberSpec:
    return replace(spec, learner=spec.learner.make_sublearner(part_index, part_count))


def _run_training_task(
    shared_state: SharedFitState, abort_signal: Deadline, task: _ShardTrainingTask
) -> tuple[EnsembleMember, dict[int, int]]:
    """Return the trees of `task` as one member, and the number of training rows by shard index."""
    member: EnsembleMember | None = None
    row_counts = {}
    for part_index, shard_index in enumerate(task.shard_indices):
        spec = _make_part_spec(task.spec, part_index, len(task.shard_indices))
        training_set = spec.build_training_set(ShardFeatureCache(shared_state, shard_index), task.base_margin)
        training_set = replace(training_set, warm_start_predictor=None if member is None else member.predictor)
        part = spec.build_member(training_set, spec.fit_stages(training_set, Executor(1), abort_signal))
        member = spec.merge_members([part] if member is None else [member, part])
        row_counts[shard_index] = len(training_set.targets)
        del training_set  # Frees it before the next shard's is built.
        if abort_signal.has_passed:
            break
    assert member is not None
    return member, row_counts


def apply_shard_aggregates(model: FittedModel, aggregates: ShardAggregationResult) -> FittedModel:
    """Return `model`, whose features were fitted on the sample, with the whole table's aggregates and keys."""
    distinct_values = aggregates.distinct_values
    preprocessor = aggregates.prediction_pipeline.preprocessor
    for column_names, frame in distinct_values.items():
        if len(column_names) == 1:
            preprocessor = preprocessor.extend_labels(frame)

    def encode_keys(column: pl.Series) -> np.ndarray:
        encoder = preprocessor.get_column_encoder(column.name)
        assert encoder
        return encoder.encode_column(column)[:, get_key_feature_index(encoder)]

    numeric_categories = {
        name: np.unique(encode_keys(distinct_values[name,].to_series())) for name in model.profile.numeric_categories
    }
    entity_keys = None
    if model.profile.entity_keys is not None:
        entity_keys = np.column_stack([encode_keys(column) for column in distinct_values[model.plan.entity]])
    profile = msgspec.structs.replace(
        model.profile, row_count=aggregates.row_count, numeric_categories=numeric_categories, entity_keys=entity_keys
    )
    pipeline = msgspec.structs.replace(aggregates.prediction_pipeline, preprocessor=preprocessor)
    return msgspec.structs.replace(model, pipeline=pipeline, profile=profile)


def summarize_fitted_rows(cache: FeatureCache, hasher: RowHasher | None = None) -> FittedRows:
    """Return the labels and row hashes that a model stores, for all the rows that the sample in `cache` represents.

    `hasher` is that of a model that is being corrected. With None, the row key is inferred again.
    """
    sample = cache.dataset
    fitted_rows = FittedRows.from_dataset(_read_latest_rows(cache), cache.target, cache.plan, hasher)
    fitted_rows = msgspec.structs.replace(fitted_rows, is_fully_hashed=False)
    if not has_correctable_times(cache.plan):
        return fitted_rows
    if len(sample) * sample.sampling_factor > MAX_STORED_KEYS:
        return msgspec.structs.replace(fitted_rows, lacks_earlier_keys=True)
    assert fitted_rows.hasher
    assert fitted_rows.hashes
    reader = get_source_partitions(sample).open_reader(sample, cache.plan)
    key_hashes = cache.executor.map_tasks(
        _hash_shard_keys, (reader, fitted_rows.hasher.row_key), range(sample.partitions.count)
    )
    older_row_keys = np.setdiff1d(np.concatenate(list(key_hashes)), fitted_rows.hashes.key_hashes)
    return msgspec.structs.replace(fitted_rows, older_row_keys=older_row_keys)


def _hash_shard_keys(reader: PartitionReader, key: RowKey, shard_index: int) -> np.ndarray:
    return hash_row_keys(reader.read_partition(shard_index), key)


def _read_latest_rows(cache: FeatureCache) -> Dataset:
    """Read the latest rows of all shards, up to about twice as many as a model stores the hashes of."""
    sample = cache.dataset
    tail_length = 2 * MAX_STORED_LABELS // sample.sampling_factor + 1
    reader = sample.open_reader(cache.plan)
    tails = list(cache.executor.map_tasks(_read_shard_tail, (reader, tail_length), range(sample.partitions.count)))
    # Before this time, some shard's rows may be missing.
    start_time = max((tail.times[0] for tail in tails if len(tail) == tail_length), default=-np.inf)
    latest_rows = concat_datasets(tails)
    return latest_rows[int(latest_rows.times.searchsorted(start_time)) :]


def _read_shard_tail(reader: PartitionReader, row_count: int, shard_index: int) -> Dataset:
    return reader.read_partition(shard_index)[-row_count:]


def describe_shard_usage(model: FittedModel, sample: Dataset, row_counts_by_shard: dict[int, int]) -> Finding:
    """Return a note that says how the table was sharded, and how many rows each part of `model` was fitted on.

    Args:
        model: The fitted model, with the whole table's aggregates.
        sample: The rows in memory.
        row_counts_by_shard: The number of rows on which trees were fitted, by shard index.
    """
    transformers = {
        str(transformer.__struct_config__.tag): transformer
        for transformer in model.pipeline.transformers
        if transformer.features
    }
    full_table_parts = [tag for tag in transformers if isinstance(transformers[tag], AggregateTransformer)]
    if get_related_tables(sample):
        full_table_parts.append("related tables")
    sample_parts = ["the search", "validation", "category codes"]
    sample_parts += [tag for tag in transformers if tag not in full_table_parts]

    usages = []
    if full_table_parts:
        usages.append(f"{', '.join(full_table_parts)}: all {model.profile.row_count:,}")
    tree_row_count = sum(row_counts_by_shard.values())
    usages.append(f"trees: {tree_row_count:,} in {len(row_counts_by_shard):,} of the shards, each tree from one shard")
    usages.append(f"{', '.join(sample_parts)}: the {len(sample):,} of one shard")
    entity_column = sample.partitions.entity_column
    method = f'by "{entity_column}", each with all the rows of its entities' if entity_column else "at random"
    message = (
        f"The table is in {sample.partitions.count:,} shards, partitioned {method}. "
        f"Rows that each part saw: {'; '.join(usages)}."
    )
    return Finding("rows-sampled", "note", message)
