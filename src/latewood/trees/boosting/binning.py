"""Quantile binning of features into one byte per value, for gradient boosting.

As in `ranks.py`, a value's *code* is 1 plus the number of its feature's thresholds below it, and 0 if it is missing.
Here a feature has fewer than `MAX_BINS` thresholds, so a code is a histogram bin index.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from latewood.core.executor import make_batch_slices, map_parallel
from latewood.core.jit import jit_kernel
from latewood.trees.ranks import Cuts, check_feature_count, compute_midpoint, encode_column

MAX_BINS = 255  # Not counting the bin for missing values.
# A feature with more than `MAX_BINS` distinct values gets one bin per `_ROWS_PER_BIN` rows, and at least `_MIN_BINS`.
_MIN_BINS = 32
_ROWS_PER_BIN = 16
_TAIL_BINS = 4  # Bins of halving size at each end of a feature's range, so that extreme values can be isolated.
_MAX_SERIAL_ELEMENTS = 50_000  # Up to this matrix size, threads cost more than they save.
_FEATURES_PER_TASK = 8


class BinnedMatrix(NamedTuple):
    """The uint8 codes of a feature matrix in two layouts.

    Attributes:
        row_major_codes: Shape (row_count, feature_count).
        column_major_codes: Shape (feature_count, row_count).
        thresholds: The bin edges of each feature.
    """

    row_major_codes: np.ndarray
    column_major_codes: np.ndarray
    thresholds: Cuts


def bin_features(features: np.ndarray, thread_count: int, thresholds: Cuts | None = None) -> BinnedMatrix:
    """Bin each feature of a matrix.

    Args:
        features: Shape (row_count, feature_count), with NaN for missing values.
        thread_count: Maximum number of threads.
        thresholds: Bin edges from an earlier call. If None, they are computed from `features`.
    """
    row_count, feature_count = features.shape
    check_feature_count(feature_count)
    column_major_codes = np.empty((feature_count, row_count), np.uint8)
    if features.size <= _MAX_SERIAL_ELEMENTS:
        thread_count = 1
    feature_slices = make_batch_slices(feature_count, _FEATURES_PER_TASK)
    batches = map_parallel(
        partial(_bin_feature_batch, features, thresholds, column_major_codes), feature_slices, thread_count
    )
    thresholds = Cuts.from_arrays([array for batch in batches for array in batch])
    return BinnedMatrix(np.ascontiguousarray(column_major_codes.T), column_major_codes, thresholds)


def _bin_feature_batch(
    features: np.ndarray, thresholds: Cuts | None, column_major_codes: np.ndarray, feature_slice: slice
) -> list[np.ndarray]:
    """Write the codes of the features in `feature_slice`, and return their thresholds."""
    threshold_arrays = []
    codes = np.empty(len(features), np.int32)
    columns: np.ndarray = np.ascontiguousarray(features[:, feature_slice].T, dtype=np.float64)
    for feature_index, values in enumerate(columns, feature_slice.start):
        threshold_arrays.append(
            _compute_thresholds(values) if thresholds is None else thresholds.get_feature_thresholds(feature_index)
        )
        column_major_codes[feature_index] = encode_column(values, threshold_arrays[-1], codes)
    return threshold_arrays


def _compute_thresholds(values: np.ndarray) -> np.ndarray:
    distinct_values = np.sort(values)
    counts = np.empty(len(values), np.int64)
    distinct_count = _count_distinct_values(distinct_values, counts)
    if distinct_count <= MAX_BINS:
        bin_count = distinct_count
    else:
        bin_count = min(max(len(values) // _ROWS_PER_BIN, _MIN_BINS), MAX_BINS)
    feature_thresholds = np.empty(MAX_BINS)
    threshold_count = _fill_thresholds(
        distinct_values[:distinct_count], counts[:distinct_count], bin_count, feature_thresholds
    )
    return feature_thresholds[:threshold_count]


@jit_kernel
def _count_distinct_values(sorted_values: np.ndarray, counts: np.ndarray) -> int:
    """Run-length encode `sorted_values` in place, ignoring NaNs, and return the number of distinct values."""
    distinct_count = 0
    run_length = 0
    previous_value = np.nan
    for value in sorted_values:
        if np.isnan(value):
            break
        distinct_count += value != previous_value
        run_length = run_length * (value == previous_value) + 1
        sorted_values[distinct_count - 1] = value
        counts[distinct_count - 1] = run_length
        previous_value = value
    return distinct_count


@jit_kernel
def _fill_thresholds(
    distinct_values: np.ndarray, counts: np.ndarray, bin_count: int, feature_thresholds: np.ndarray
) -> int:
    """Write the edges of at most `bin_count` equal-frequency bins to `feature_thresholds`, and return their number.

    A value that is frequent enough to fill a bin gets a separate one, and bin sizes halve toward each end of the range.
    """
    count_cap = np.inf
    remaining_count = 0.0
    for _ in range(4):  # Fixed-point iteration: capping frequent values lowers the bin size, and so the cap.
        remaining_count = 0.0
        for count in counts:
            remaining_count += min(count, count_cap)
        count_cap = remaining_count / max(bin_count, 1)
    remaining_count = 0.0
    for count in counts:
        remaining_count += min(count, count_cap)
    threshold_count = 0
    current_count = 0.0
    for index in range(len(distinct_values) - 1):
        current_count += min(counts[index], count_cap)
        remaining_count -= min(counts[index], count_cap)
        remaining_bins = bin_count - threshold_count
        if remaining_bins > _TAIL_BINS + 1:
            target_count = (
                (current_count + remaining_count)
                / (remaining_bins - _TAIL_BINS)
                / (1 << max(_TAIL_BINS - threshold_count, 0))
            )
        else:
            target_count = (current_count + remaining_count) / 2
        is_bin_complete = (
            current_count >= target_count
            or max(counts[index], counts[index + 1]) >= count_cap
            or len(distinct_values) - index <= remaining_bins
        )
        if is_bin_complete and remaining_bins > 1:
            feature_thresholds[threshold_count] = compute_midpoint(distinct_values[index], distinct_values[index + 1])
            threshold_count += 1
            current_count = 0.0
    return threshold_count
