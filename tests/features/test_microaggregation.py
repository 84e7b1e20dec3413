"""`compute_centroids` reduces points to the centroids of clusters of at least five.

It also returns each cluster's sums of its second argument, which has one row per point.
"""

import numpy as np
import pytest

from latewood.features.microaggregation import compute_centroids


@pytest.mark.parametrize("row_count", [0, 4, 5, 9, 10, 503])
def test_compute_centroids_assigns_each_row_to_one_cluster_of_at_least_five(row_count):
    points = np.random.default_rng(0).normal(size=(row_count, 3))
    # Summing the identity matrix gives each cluster's membership.
    centroids, membership = compute_centroids(points, np.eye(row_count))
    assert len(centroids) == row_count // 5
    assert (membership.sum(axis=1) >= 5).all()
    assert (membership.sum(axis=0) == (row_count >= 5)).all()


def test_compute_centroids_recovers_separated_groups():
    generator = np.random.default_rng(0)
    centers = 100.0 * np.indices((4, 4)).reshape(2, -1).T * [1, 10]  # 16 groups of 5 points, on a grid.
    labels = generator.permutation(np.arange(16).repeat(5))
    centroids, sums = compute_centroids(centers[labels] + generator.normal(size=(80, 2)), labels[:, None])
    # A cluster that is exactly one group sums to 5 times that group's label.
    np.testing.assert_allclose(centroids, centers[sums[:, 0] // 5], atol=3)
