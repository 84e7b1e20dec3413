"""The base class of transformers whose state is a `CumulativeTable`: running sums by key and label timestamp.

Sums are additive, so the state can be updated incrementally, or computed on each shard of a table and then merged.
"""

from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from latewood.features.base import FeatureTransformer
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.weighting import NEGLIGIBLE_WEIGHT_RATIO, compute_negligible_mask


class AggregateTransformer(FeatureTransformer, frozen=True):
    """A transformer that derives its features from sums over earlier rows. A subclass implements `build_records`.

    Attributes:
        cumulative_table: The running sums of the records of all rows seen so far.
    """

    cumulative_table: CumulativeTable = msgspec.field(name="ledger")

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        """Return the records of `labeled_rows`, in one group for each kind of key. No two groups may share a hash."""
        raise NotImplementedError

    def select_lag_rows(self, labeled_rows: LabeledRows, series_hashes: np.ndarray) -> np.ndarray | slice:
        """Select the rows whose weight is not negligible within their series, counting its stored records too.

        A lag reads one record, whose weight cancels out, so a row of negligible weight must have no record at all.

        Args:
            labeled_rows: The rows to be added to the table. The table's first value column must be the weight.
            series_hashes: Each row's key, as uint64 of shape (row_count,).

        Returns:
            Ascending row indices, or a slice of all rows if there are no weights.
        """
        if labeled_rows.sample_weight_or_none is None:
            return slice(None)
        table = self.cumulative_table
        as_of = np.full(len(series_hashes), np.inf)
        start_offsets, end_offsets = table.find_record_ranges(series_hashes[:, None], as_of)
        record_counts = np.maximum(end_offsets - start_offsets, 1)[:, 0]
        mean_stored_weights = table.get_cumulative_sums(start_offsets, end_offsets)[:, 0, 0] / record_counts
        is_negligible = labeled_rows.sample_weight < NEGLIGIBLE_WEIGHT_RATIO * mean_stored_weights
        is_negligible |= compute_negligible_mask(labeled_rows.sample_weight, series_hashes)
        return np.flatnonzero(~is_negligible)

    @property
    def lookback(self) -> tuple[float, int]:
        """How far back a future row reads: a duration in seconds, and a number of each key's records before that."""
        return 0.0, 1

    def fit_state(self, labeled_rows: LabeledRows) -> Self:
        """Return a copy whose table holds `labeled_rows` and no others."""
        return self.with_cumulative_table(CumulativeTable.from_keyed_records(self.build_records(labeled_rows)))

    def with_cumulative_table(self, cumulative_table: CumulativeTable) -> Self:
        """Return a copy whose state is `cumulative_table`."""
        return replace(self, cumulative_table=cumulative_table)

    def with_cumulative_weights(self, cumulative_weights: np.ndarray) -> Self:
        """Return a copy for a table of other rows, whose `LabeledRows.cumulative_weights` are given."""
        return self

    def with_empty_state(self) -> Self:
        value_count = self.cumulative_table.cumulative_sums.shape[1]
        return self.with_cumulative_table(CumulativeTable.create_empty(value_count))

    def update_state(self, new_rows: LabeledRows) -> Self:
        record_groups = self.build_records(new_rows)
        key_hashes = np.concatenate([records.key_hashes for records in record_groups])
        if not len(key_hashes):
            return self
        timestamps = np.concatenate([records.timestamps for records in record_groups])
        value_matrix = np.concatenate([records.value_matrix for records in record_groups])
        return self.with_cumulative_table(self.cumulative_table.append_records(key_hashes, timestamps, value_matrix))
