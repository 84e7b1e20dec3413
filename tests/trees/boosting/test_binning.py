"""Tests of quantile binning for gradient boosting.

A value's code is its bin number, from 1, and a missing value has code 0. A code is one byte, so there are at most 255
bins. The codes are stored in both row-major and column-major order.
"""

import numpy as np

from latewood.trees.boosting.binning import bin_features


def test_bin_features_resolves_rare_sparse_and_heavy_tailed_values():
    rng = np.random.default_rng(0)
    row_count = 20_000
    rare_integers = np.append(np.arange(255), np.zeros(row_count - 255))
    mostly_zero = rng.normal(size=row_count) * (rng.random(row_count) < 0.05)
    heavy_tailed = np.append(rng.pareto(0.5, row_count - 3), [np.inf, -np.inf, np.nan])
    X = np.column_stack([rare_integers, mostly_zero, heavy_tailed])
    binned = bin_features(X, 2)
    for column, values in enumerate(X.T):
        expected = np.where(
            np.isnan(values), 0, np.searchsorted(binned.thresholds.get_feature_thresholds(column), values) + 1
        )
        assert np.array_equal(binned.column_major_codes[column], expected)
    # Each of 255 distinct values gets its own bin, however rare it is.
    assert np.array_equal(binned.row_major_codes[:, 0], rare_integers + 1)
    # Zero gets its own bin, and the roughly 1,000 other values are spread over the remaining bins.
    codes = binned.row_major_codes[:, 1]
    assert not np.isin(codes[mostly_zero != 0], codes[mostly_zero == 0]).any()
    assert np.bincount(codes[mostly_zero != 0]).max() < 20
    # No bin is large, and the bin at the end of the tail is much smaller than the average.
    counts = np.bincount(binned.row_major_codes[:, 2])
    assert counts.max() < row_count / 100
    assert counts[-1] < row_count / 1000
