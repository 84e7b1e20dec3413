"""`KDTree` finds the same nearest neighbors as a brute-force search."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from latewood.features.kdtree import KDTree


@pytest.mark.parametrize("dimension_count", [1, 2, 6])
@pytest.mark.parametrize("distribution", ["normal", "tied", "skewed"])
def test_query_neighbors_matches_brute_force(dimension_count, distribution):
    points = np.random.default_rng(dimension_count).normal(size=(900, dimension_count))
    points = {"normal": points, "tied": points.round(), "skewed": np.exp(30 * points)}[distribution]
    indexed_points, queries = np.split(points, [800])
    distances = cdist(queries, indexed_points)
    neighbor_indices = KDTree.from_points(indexed_points).query_neighbors(queries, 30)
    neighbor_distances = np.take_along_axis(distances, neighbor_indices, 1)
    np.testing.assert_allclose(neighbor_distances, np.sort(distances)[:, :30], rtol=1e-12)
    assert all(len(set(indices)) == 30 for indices in neighbor_indices.tolist())
