"""Tests of group means and the between-group sum of squares, against pandas and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import f_classif
from sklearn.preprocessing import TargetEncoder

from latewood.core.metrics.group_stats import compute_between_sum_of_squares, compute_group_means, subtract_group_means

GROUP_COUNT = 7
ROW_COUNT = 200


@pytest.fixture
def group_indices():
    return np.random.default_rng(0).integers(GROUP_COUNT, size=ROW_COUNT)


@pytest.fixture
def values(group_indices):
    return group_indices + np.random.default_rng(1).normal(size=ROW_COUNT)


def test_compute_group_means_matches_pandas(group_indices, values):
    expected = pd.Series(values).groupby(group_indices).mean()
    assert_allclose(compute_group_means(group_indices, values), expected)


@pytest.mark.parametrize("smoothing", [1, 30])
def test_compute_group_means_with_smoothing_matches_target_encoder(group_indices, values, smoothing):
    encoder = TargetEncoder(smooth=smoothing, target_type="continuous").fit(group_indices[:, None], values)
    means = compute_group_means(group_indices, values, smoothing=smoothing, prior_mean=values.mean())
    assert_allclose(means, encoder.encodings_[0])


def test_compute_group_means_treats_weights_as_repeated_rows(group_indices, values):
    repeat_counts = np.random.default_rng(2).integers(4, size=ROW_COUNT)
    expected = compute_group_means(group_indices.repeat(repeat_counts), values.repeat(repeat_counts), smoothing=5)
    assert_allclose(compute_group_means(group_indices, values, repeat_counts, smoothing=5), expected)


@pytest.mark.parametrize(("smoothing", "first_mean"), [(0, 3.0), (2, 6.5)])
def test_compute_group_means_returns_prior_for_groups_without_weight(smoothing, first_mean):
    # Group 1 has no rows, group 2 has only a row of weight 0, and group 3 is beyond the largest index.
    means = compute_group_means(
        np.array([0, 0, 2]),
        np.array([2.0, 4.0, 9.0]),
        np.array([1.0, 1.0, 0.0]),
        smoothing=smoothing,
        prior_mean=10,
        min_group_count=4,
    )
    assert_array_equal(means, [first_mean, 10, 10, 10])


def test_subtract_group_means_matches_pandas(group_indices, values):
    expected = values - pd.Series(values).groupby(group_indices).transform("mean")
    assert_allclose(subtract_group_means(group_indices, values), expected)


@pytest.mark.parametrize("index_step", [1, 3], ids=["dense", "with empty groups"])
def test_compute_between_sum_of_squares_gives_anova_f_statistic(group_indices, values, index_step):
    centered_values = values - values.mean()
    between_sum_of_squares = compute_between_sum_of_squares(index_step * group_indices, centered_values)
    within_sum_of_squares = (centered_values**2).sum() - between_sum_of_squares
    f_statistic = (between_sum_of_squares / (GROUP_COUNT - 1)) / (within_sum_of_squares / (ROW_COUNT - GROUP_COUNT))
    expected_f_statistics, _ = f_classif(values[:, None], group_indices)
    assert f_statistic == pytest.approx(expected_f_statistics[0])
