"""`NearestNeighborsTransformer` averages the nearest centroids, and stores no individual row.

At each of a few checkpoints in time, the rows whose labels are available are reduced to centroids of at least 5 rows.
`points` has the standardized centroids of all checkpoints, `start_offsets` each checkpoint's first index, and
`weighted_sums` each centroid's weight and target sum. The leading index 0 selects the only group of columns: the
coordinates `north` and `east`.
"""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

import latewood as lw
from latewood.features.neighbors import NearestNeighborsTransformer
from latewood.features.pipeline import fit_transformer
from tests.datasets import make_listings
from tests.features.helpers import build_labeled_rows, select_rows


def test_transform_matches_scikit_learn():
    labeled_rows = build_labeled_rows(make_listings(900))
    transformer = fit_transformer("neighbours", (("north", "east"),), labeled_rows)
    rows = select_rows(labeled_rows.preprocessed, slice(10))
    indices = list(transformer.column_index_groups[0])
    queries = (rows.feature_matrix[:, indices] - labeled_rows.feature_means[indices]) / labeled_rows.feature_stds[
        indices
    ]
    last_checkpoint = slice(transformer.start_offsets[-1], None)
    centroids = transformer.points[0][last_checkpoint]
    weights, target_sums = transformer.weighted_sums[0, last_checkpoint].T
    _, neighbor_indices = NearestNeighbors(n_neighbors=3).fit(centroids).kneighbors(queries)
    expected = target_sums[neighbor_indices].sum(axis=1) / weights[neighbor_indices].sum(axis=1)
    # A row reads only labels from before its as-of time, so an infinite one selects the last checkpoint.
    actual = transformer.transform(rows, np.full(10, np.inf))[:, 1]  # The second feature averages 3 centroids.
    np.testing.assert_allclose(actual, expected)
    assert target_sums.sum() == pytest.approx(labeled_rows.centered_target.sum())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("new_row_count", [0, 3, 203])
def test_fit_and_update_store_only_centroids(new_row_count):
    frame = make_listings(700 + new_row_count)
    plan = lw.Plan("price", time=("day",), trees=3).but(features={"neighbours": [["north", "east"]]})
    model = lw.fit(frame[:700], plan, threads=1)
    if new_row_count:
        model = model.update(frame[700:], mode="append")
    [transformer] = filter(lambda stage: isinstance(stage, NearestNeighborsTransformer), model.pipeline.transformers)
    indices = list(transformer.column_index_groups[0])
    coordinates = transformer.points[0] * transformer.feature_stds[indices] + transformer.feature_means[indices]
    assert cdist(coordinates, frame.select("north", "east")).min() > 1e-6
    cluster_sizes = transformer.weighted_sums[0, :, 0]
    assert cluster_sizes.min() >= 5
    expected_row_count = 700 + (new_row_count if new_row_count >= 5 else 0)  # Fewer do not fill a cluster.
    assert cluster_sizes[transformer.start_offsets[-1] :].sum() == expected_row_count
