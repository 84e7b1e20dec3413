"""Reading and rewriting a run's stored rows during an update.

A run keeps its training rows in memory or, if the table is large, in shards on disk. From shards, only the rows that
the update can affect are loaded, and the shards are then rebuilt with the new versions of those rows.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from latewood.core.executor import Executor
from latewood.data.dataset import Dataset
from latewood.data.row_ids import normalize_ids, split_key_columns
from latewood.data.sharding.shuffle import ShardingContext, rebuild_shards
from latewood.data.sharding.view import ShardedPartitions, ShardedView
from latewood.model.row_hashes import NO_KEY, RowHasher, RowKey, hash_row_keys
from latewood.model.state import FittedModel
from latewood.relational.joined_dataset import get_source_partitions
from latewood.targets.base import Target
from latewood.training.incremental.ingest import UpdateBatch, get_fitted_rows, get_row_hasher
from latewood.training.incremental.row_store import RowStore, concat_aligned_datasets, split_run_rows
from latewood.training.incremental.update import add_derived_columns

_CONTEXT_ROW_COUNT = 1000  # Enough to show which stored rows are postdated, and how often rows are equal by chance.


@dataclass(frozen=True)
class _RowFilter:
    """Selects the rows that an update needs: those from `first_time` on, and those with an incoming key or inputs."""

    hasher: RowHasher
    target: Target
    first_time: float
    key_hashes: np.ndarray
    input_hashes: np.ndarray

    def compute_mask(self, dataset: Dataset) -> np.ndarray:
        hashes = self.hasher.hash_rows(dataset, self.target)
        return (
            (dataset.times >= self.first_time)
            | np.isin(hashes.key_hashes, self.key_hashes)
            | np.isin(hashes.input_hashes, self.input_hashes)
        )

    def read_selected_rows(self, view: ShardedView, shard_index: int) -> Dataset:
        shard = view.read_partition(shard_index)
        return shard[np.flatnonzero(self.compute_mask(shard))]

    def drop_selected_rows(self, dataset: Dataset) -> Dataset:
        return dataset[np.flatnonzero(~self.compute_mask(dataset))]


class RunRowRewriter:
    """Selects stored rows with `load_row_store`, then swaps in their new versions with `replace_selected_rows`.

    Attributes:
        dataset: The run's rows or, for a sharded run, their in-memory sample.
    """

    def __init__(self, dataset: Dataset, executor: Executor) -> None:
        self.dataset = dataset
        partitions = get_source_partitions(dataset)
        self._shards = partitions if isinstance(partitions, ShardedPartitions) else None
        self._executor = executor
        self._row_filter: _RowFilter | None = None

    def load_row_store(self, model: FittedModel, batch: UpdateBatch, mode: str | None) -> RowStore:
        """Return the rows that `model` has learned since its fit, and at least those that `batch` may match.

        Args:
            model: The model to update.
            batch: The incoming rows.
            mode: "append", "replace" or None. Under "replace", all stored rows from the batch's first time on are
                selected too.
        """
        if not self._shards:
            return split_run_rows(model, self.dataset)
        hasher = get_row_hasher(model)
        incoming = hasher.hash_rows(batch.dataset, model.target)
        has_key = incoming.key_hashes != NO_KEY
        latest_times = get_fitted_rows(model).latest_labels.timestamps
        context_times = latest_times[-_CONTEXT_ROW_COUNT:] if model.schema.time_spec else latest_times
        first_times = [context_times[:1]]
        if model.update_buffer:
            first_times.append(model.update_buffer.buffered_rows.timestamps[:1])
        if mode == "replace":
            first_times.append(incoming.timestamps if model.schema.time_spec else np.array([-np.inf]))
        first_time = float(np.nanmin(np.concatenate(first_times)))
        input_hashes = incoming.input_hashes if model.schema.time_spec else incoming.input_hashes[~has_key]
        self._row_filter = _RowFilter(hasher, model.target, first_time, incoming.key_hashes[has_key], input_hashes)
        shard_indices = range(self._shards.count)
        selected_parts = self._executor.map_tasks(
            _RowFilter.read_selected_rows, (self._row_filter, self._open_shard_view(model)), shard_indices
        )
        return split_run_rows(model, concat_aligned_datasets(*selected_parts))

    def replace_selected_rows(self, model: FittedModel, fit_rows: Dataset, update_rows: Dataset) -> Dataset:
        """Return the run's rows, with `fit_rows` and `update_rows` instead of those that `load_row_store` selected.

        Args:
            model: The model to update.
            fit_rows: The new version of the selected rows that belong to its last fit.
            update_rows: The rows to learn since that fit.

        Returns:
            The rows in time order, with label arrival times and joined columns. For a sharded run, this is the sample
            of newly written shards.
        """
        update_rows = _sort_by_key(update_rows, fit_rows, get_row_hasher(model).row_key)
        dataset = concat_aligned_datasets(fit_rows, update_rows)
        if self._shards:
            assert self._row_filter
            context = ShardingContext(self._executor, self._shards.store.directory.path.parent)
            dataset = rebuild_shards(
                self._open_shard_view(model), dataset, self._row_filter.drop_selected_rows, context
            )
        return add_derived_columns(model, dataset)

    def _open_shard_view(self, model: FittedModel) -> ShardedView:
        assert self._shards
        view = self._shards.open_reader(self.dataset, model.plan)
        if not model.plan.known_at:
            return view
        # Training leaves immature rows in the shards, after the sample's last.
        return replace(view, first_time=-np.inf, last_time=np.inf, max_delay_adjusted_time=np.inf)


def _sort_by_key(update_rows: Dataset, fit_rows: Dataset, key: RowKey) -> Dataset:
    """Sort by time, then by the order of series in `fit_rows`, then by id, so that batching does not matter."""
    key_columns = split_key_columns(update_rows, key.columns)[0]
    if not len(update_rows) or not key_columns or not set(key_columns).issubset(update_rows.frame.columns):
        return update_rows
    series_key = replace(key, columns=tuple(key_columns))
    fit_series, first_indices = np.unique(hash_row_keys(fit_rows, series_key), return_index=True)
    series_hashes = pl.Series(hash_row_keys(update_rows, series_key))
    sort_keys = [
        pl.Series(update_rows.times),
        series_hashes.replace_strict(fit_series, first_indices, default=len(fit_rows)),
    ]
    for name in key_columns:
        ids = normalize_ids(update_rows.frame[name])
        sort_keys += [ids.str.len_bytes(), ids]
    frame = pl.DataFrame({str(index): column for index, column in enumerate(sort_keys)})
    return update_rows[frame.select(pl.arg_sort_by(frame.columns, maintain_order=True)).to_series().to_numpy()]
