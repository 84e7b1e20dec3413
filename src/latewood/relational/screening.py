"""Cheap feature screening among very many columns, by forward stagewise regression on binned values.

Each column is cut into a few bins. Its gain is the cross-validated R² of the bins' means on the current residuals:
means from the earlier half of the rows predict the later half, and the other way round. The best column's fit is then
subtracted from the residuals, and so on, so that near copies of it gain little.

Noise that is constant for a key would pass that test, because it identifies the key. So a column that is joined on a
key must also gain from one half of the keys to the other.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from latewood.core.metrics.group_stats import compute_group_means
from latewood.relational.columns import ColumnArray

SCREENING_ROW_COUNT = 12_000  # Rows are subsampled to this many, to bound the cost.
BIN_CAPACITY = 256  # Bin indices are uint8.

_QUANTILE_COUNT = 10
_MAX_QUANTILE_SAMPLE = 1000  # Values from which the quantiles are estimated.
_MAX_BINNED_LABELS = 60  # Rarer labels share the bin of missing values.
_MAX_CLASS_INDICATORS = 4

_SHORTLIST_SIZE = 400  # Columns that are ranked again in each round.
_MAX_ROUNDS = 60
_LEARNING_RATE = 0.5
_SMOOTHING_ROWS = 10  # A pseudo-count that shrinks each bin's mean toward 0.
_ROWS_PER_TIME_BLOCK = 300
_MAX_TIME_BLOCKS = 20

# Gains are fractions of the residual sum of squares. Chance gains fall as 1 / row_count, so each threshold is the
# larger of a constant and a numerator over the row count.
_MIN_GAIN = 0.0007
_MIN_GAIN_NUMERATOR = 8
_SIGNIFICANT_GAIN = 0.005
_SIGNIFICANT_GAIN_NUMERATOR = 30
# A lookup's threshold is also at least a numerator over its key count, up to a cap.
_LOOKUP_GAIN_NUMERATOR = 10
_MAX_LOOKUP_GAIN_THRESHOLD = 0.05


def bin_column(column: ColumnArray) -> np.ndarray:
    """Return a uint8 bin for each row of `column`: its label's rank by frequency, or its position among the deciles.

    Bin 0 holds missing values and rare labels. A value that equals a decile has a bin of its own.
    """
    is_valid = ~np.isnan(column.values)
    valid_values = column.values[is_valid]
    bins = np.zeros(len(column.values), np.uint8)
    if column.logical_type == "text":
        _, inverse, counts = np.unique(valid_values, return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        bins[is_valid] = np.where(ranks < _MAX_BINNED_LABELS, ranks + 1, 0)[inverse]
    elif len(valid_values):
        sample = np.sort(valid_values[:: len(valid_values) // _MAX_QUANTILE_SAMPLE + 1])
        edges = np.unique(sample[np.arange(1, _QUANTILE_COUNT) * len(sample) // _QUANTILE_COUNT])
        bins[is_valid] = 1 + edges.searchsorted(valid_values) + edges.searchsorted(valid_values, "right")
    return bins


def build_screening_targets(target: pl.Series, is_classification: bool) -> np.ndarray:
    """Convert a target column to the float outputs that screening regresses on.

    Args:
        target: The label of each row.
        is_classification: Whether `target` holds classes.

    Returns:
        Shape (output_count, row_count): the ranks of a numeric target, or 0/1 indicators of the most frequent classes.
        A binary target has one output.
    """
    if not is_classification:
        return target.rank().to_numpy()[None].astype(float)
    class_counts = target.alias("label").value_counts().sort("count", "label", descending=[True, False])
    indicator_count = min(_MAX_CLASS_INDICATORS, max(1, len(class_counts) - 1))
    return np.array([(target == label).to_numpy() for label in class_counts["label"][:indicator_count]], float)


class BinnedGainScreener:
    """Ranks and selects binned columns by their gain on the residuals of a target.

    Args:
        target_matrix: Shape (output_count, row_count), with the rows in time order. It is centered within blocks of
            time, so that no column gains by following the target's trend.

    Attributes:
        residuals: The part of the target that the columns selected so far do not explain. Shaped like `target_matrix`.
    """

    def __init__(self, target_matrix: np.ndarray) -> None:
        row_count = target_matrix.shape[1]
        block_count = min(_MAX_TIME_BLOCKS, row_count // _ROWS_PER_TIME_BLOCK + 1)
        blocks = np.array_split(target_matrix, block_count, axis=1)
        self.residuals = np.hstack([block - block.mean(axis=1, keepdims=True) for block in blocks])
        # A row's fold offset is 0 or BIN_CAPACITY, so that one bincount covers the bins of both folds.
        self._time_fold_offsets = (np.arange(row_count) >= row_count // 2) * BIN_CAPACITY
        self._key_fold_offsets: dict[str, np.ndarray] = {}
        self._significant_gain = max(_SIGNIFICANT_GAIN, _SIGNIFICANT_GAIN_NUMERATOR / row_count)
        self._min_gain = max(_MIN_GAIN, _MIN_GAIN_NUMERATOR / row_count)

    def register_join_keys(self, names: Iterable[str], key_codes: np.ndarray) -> None:
        """Require columns that are joined on a key to gain across a random split of the keys too.

        Args:
            names: The names of those columns.
            key_codes: An integer for each row's key, of shape (row_count,). Rows with -1 have no key that a column
                could identify, and alternate between the folds.
        """
        key_folds = np.random.default_rng(0).permutation(key_codes.max() + 2)[key_codes] % 2
        folds = np.where(key_codes >= 0, key_folds, np.arange(len(key_codes)) % 2)
        self._key_fold_offsets |= dict.fromkeys(names, BIN_CAPACITY * folds)

    def is_significant(self, name: str, bins: np.ndarray, key_count: float = np.inf) -> bool:
        """Return whether a column's gain exceeds a threshold that allows for the best of many noise columns.

        Args:
            name: The column's name, by which its join keys were registered.
            bins: The result of `bin_column`. Shape (row_count,).
            key_count: For a lookup, the number of distinct keys, since it has only that many independent values.
        """
        lookup_threshold = min(_LOOKUP_GAIN_NUMERATOR / key_count, _MAX_LOOKUP_GAIN_THRESHOLD)
        return self._compute_worst_gain(name, bins) > max(self._significant_gain, lookup_threshold)

    def compute_gain(self, bins: np.ndarray, fold_offsets: np.ndarray | None = None) -> float:
        """Return the fraction of the residual sum of squares that `bins` explain in two-fold cross-validation.

        Args:
            bins: The result of `bin_column`. Shape (row_count,).
            fold_offsets: 0 or `BIN_CAPACITY` for each row. By default the folds are the earlier and the later half.
        """
        group_ids = bins + (self._time_fold_offsets if fold_offsets is None else fold_offsets)
        counts = np.bincount(group_ids, minlength=2 * BIN_CAPACITY).reshape(2, -1)
        explained_squares = 0.0
        for residuals in self.residuals:
            sums = np.bincount(group_ids, residuals, 2 * BIN_CAPACITY).reshape(2, -1)
            other_fold_means = (sums / (counts + _SMOOTHING_ROWS))[::-1]
            explained_squares += float((2 * other_fold_means * sums - other_fold_means**2 * counts).sum())
        total_squares = float(np.einsum("cr,cr", self.residuals, self.residuals))
        return explained_squares / (total_squares or 1.0)

    def rank_by_gain(self, bins_by_name: Mapping[str, np.ndarray]) -> list[str]:
        """Return the names in `bins_by_name`, results of `bin_column`, that exceed the minimum gain, the best first."""
        gains = {name: self._compute_worst_gain(name, bins) for name, bins in bins_by_name.items()}
        return sorted((name for name in gains if gains[name] > self._min_gain), key=lambda name: -gains[name])

    def select_and_residualize(self, bins_by_name: Mapping[str, np.ndarray]) -> list[str]:
        """Repeatedly subtract a fraction of the best column's fit from `residuals`, in place.

        Args:
            bins_by_name: The result of `bin_column` for each candidate column.

        Returns:
            The names of the columns that were used, in order of first use.
        """
        shortlist = {name: bins_by_name[name] for name in self.rank_by_gain(bins_by_name)[:_SHORTLIST_SIZE]}
        selected_names = []
        for _ in range(_MAX_ROUNDS):
            ranked_names = self.rank_by_gain(shortlist)
            if not ranked_names:
                break
            bins = shortlist[ranked_names[0]]
            for residuals in self.residuals:
                bin_means = compute_group_means(bins, residuals, smoothing=_SMOOTHING_ROWS)
                residuals -= _LEARNING_RATE * bin_means[bins]
            selected_names.append(ranked_names[0])
        return list(dict.fromkeys(selected_names))

    def _compute_worst_gain(self, name: str, bins: np.ndarray) -> float:
        """Return the gain across time, or across keys if the column is joined on a key and that is lower."""
        gain = self.compute_gain(bins)
        if gain > self._min_gain and name in self._key_fold_offsets:
            return min(gain, self.compute_gain(bins, self._key_fold_offsets[name]))
        return gain
