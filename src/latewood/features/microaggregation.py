"""Microaggregation: nearby rows are replaced by their centroid, so that a saved model holds no row's coordinates."""

import numpy as np

MIN_CLUSTER_SIZE = 5


def assign_clusters(points: np.ndarray) -> np.ndarray:
    """Partition points into clusters of `MIN_CLUSTER_SIZE`, by recursive bisection along the widest axis.

    Args:
        points: Finite floats of shape (row_count, axis_count), with at least `MIN_CLUSTER_SIZE` rows.

    Returns:
        The row indices in cluster order. Each consecutive `MIN_CLUSTER_SIZE` are a cluster, and the last cluster also
        takes the remainder.
    """
    order = np.arange(len(points))
    bounds = np.array([0, len(points) // MIN_CLUSTER_SIZE])  # Of the partitions so far, counted in clusters.
    while len(bounds) <= bounds[-1]:
        starts = bounds[:-1] * MIN_CLUSTER_SIZE
        partition_indices = np.arange(len(starts)).repeat(np.diff(starts, append=len(points)))
        ordered = points[order]
        extents = np.maximum.reduceat(ordered, starts) - np.minimum.reduceat(ordered, starts)
        coordinates = ordered[np.arange(len(points)), extents.argmax(axis=1)[partition_indices]]
        sort_keys = partition_indices * (2 * np.ptp(coordinates) + 1) + coordinates  # By partition, then coordinate.
        order = order[np.argsort(sort_keys, kind="stable")]
        bounds = np.union1d(bounds, (bounds[:-1] + bounds[1:]) // 2)
    return order


def compute_centroids(points: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's centroid and its sums of `values`. With too few rows for a cluster, both are empty.

    A centroid is rounded to about half its cluster's radius. Otherwise two centroids whose clusters differ by one row
    would give that row's coordinates away.

    Args:
        points: Finite floats of shape (row_count, axis_count).
        values: Floats of shape (row_count, value_count).
    """
    if len(points) < MIN_CLUSTER_SIZE:
        return points[:0], values[:0]
    order = assign_clusters(points)
    starts = np.arange(len(points) // MIN_CLUSTER_SIZE) * MIN_CLUSTER_SIZE
    sizes = np.diff(starts, append=len(points))
    centroids = np.add.reduceat(points[order], starts) / sizes[:, None]
    squared_distances = ((points[order] - centroids.repeat(sizes, axis=0)) ** 2).sum(axis=1)
    axis_variances = np.add.reduceat(squared_distances, starts) / sizes / points.shape[1]
    grid_sizes = np.exp2(np.floor(np.log2(np.maximum(axis_variances, 1e-24)) / 2))[:, None]
    return np.round(centroids / grid_sizes) * grid_sizes, np.add.reduceat(values[order], starts)
