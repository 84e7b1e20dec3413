"""k-nearest-neighbor features: the mean target of the nearest earlier rows, on a map or in the most important features.

At each of a few checkpoints in time, the rows whose labels are available are reduced to centroids of at least five rows
(microaggregation), and only those are stored. A row searches the points of the last checkpoint before its as-of time.
A model of file format 2 stores individual rows as its points.
"""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from latewood.core.config.plan import ColumnGroups
from latewood.core.jit import jit_kernel
from latewood.features.base import FeatureTransformer, iter_checkpoint_rows
from latewood.features.kdtree import KDTree
from latewood.features.labeled_rows import LabeledRows
from latewood.features.microaggregation import MIN_CLUSTER_SIZE, compute_centroids
from latewood.features.screening import FeatureScreening
from latewood.features.weighting import compute_negligible_mask
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows
from latewood.preprocessing.scaling import ClippedStandardScaler

# The values of k, where the points are centroids and where they are rows.
_CENTROID_NEIGHBOR_COUNTS = np.array([1, 3, 8])
_ROW_NEIGHBOR_COUNTS = np.array([3, 10, 30])
# A checkpoint clusters at most this many of the latest rows, and searches at most this many points.
_MAX_CHECKPOINT_SIZE = 60_000
_MAX_CACHED_TREES_PER_GROUP = 16
_CLIP_SIGMA = 10.0  # In standard deviations.
# Added to a squared distance once for each later point, so that ties go to the latest point.
TIE_BREAK_PENALTY = 1e-10

_TOP_FEATURE_COUNT = 5
_MAX_ROW_COUNT_FOR_TOP_FEATURES = 60_000  # A k-d tree prunes less in five dimensions than in two.
# Settings of the holdout test that detects a pair of map coordinates.
_COORDINATE_CANDIDATE_COUNT = 6
_SCREENING_ROW_COUNT = 12_000
_SCREENING_NEIGHBOR_COUNT = 10
_SCREENING_SHRINKAGE = 0.6
_MIN_R2_GAIN = 0.01


class NearestNeighborsTransformer(FeatureTransformer, frozen=True, tag="neighbours"):
    """For each group of features: the means of the target over three values of k, and a distance to the neighbors.

    Attributes:
        column_index_groups: The preprocessed features that span each group's space.
        feature_means: The mean of every preprocessed feature, for standardization.
        feature_stds: Likewise its standard deviation.
        points: For each group, the standardized points of all checkpoints, in checkpoint order.
        weighted_sums: Shape (group_count, point_count, 1 + value_count): each point's weight, then its weighted sums of
            the centered target and of any residual. Format 2 has (point_count, value_count), with no weights.
        checkpoint_timestamps: The time up to which each checkpoint has labels.
        end_offsets: The index after the last point that each checkpoint searches.
        start_offsets: The index of its first point, or None in format 2.
    """

    column_index_groups: tuple[tuple[int, ...], ...] = msgspec.field(name="places")
    feature_means: np.ndarray = msgspec.field(name="centres")
    feature_stds: np.ndarray = msgspec.field(name="spreads")
    points: tuple[np.ndarray, ...]
    weighted_sums: np.ndarray = msgspec.field(name="values")
    checkpoint_timestamps: np.ndarray = msgspec.field(name="checkpoints")
    end_offsets: np.ndarray = msgspec.field(name="stops")
    start_offsets: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The kernels check no bounds, so a corrupt model file must fail here.
        shapes = [group_points.shape for group_points in self.points]
        expected_shapes = [(self.group_sums.shape[1], len(indices)) for indices in self.column_index_groups]
        if shapes != expected_shapes or len(self.group_sums) != len(self.column_index_groups):
            raise ValueError(
                f"neighbor points of shapes {shapes} and sums of shape {self.group_sums.shape} "
                f"do not match the column groups {self.column_index_groups}"
            )

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        top_features = tuple(screening.ranked_numeric_features[:_TOP_FEATURE_COUNT])
        coordinate_groups = _detect_coordinates(screening)
        if len(top_features) > 2 and screening.training_row_count <= _MAX_ROW_COUNT_FOR_TOP_FEATURES:
            return (*coordinate_groups, top_features)
        return coordinate_groups

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        preprocessor = labeled_rows.preprocessor
        features = []
        for names in column_groups:
            for row_count in _CENTROID_NEIGHBOR_COUNTS * MIN_CLUSTER_SIZE:
                for value_name in _get_averaged_values(labeled_rows):
                    features += labeled_rows.make_output_features(names, f"{value_name} of the nearest {row_count}")
            features.append(FeatureInfo(preprocessor.get_source_columns(names), "distance to the nearest"))
        index_groups = tuple(
            tuple(preprocessor.feature_index_by_name[name] for name in names) for names in column_groups
        )
        row_indices = _sort_rows_by_label_time(labeled_rows)
        label_timestamps = labeled_rows.label_timestamps[row_indices]
        row_counts = label_timestamps.searchsorted(labeled_rows.checkpoint_timestamps, "right")
        batches = [row_indices[:row_count][-_MAX_CHECKPOINT_SIZE:] for row_count in row_counts]
        scalers = [_build_scaler(indices, labeled_rows) for indices in index_groups]
        centroids = _cluster_batches(labeled_rows, batches, scalers)
        end_offsets = centroids.counts.cumsum()
        return cls(
            features=tuple(features),
            column_index_groups=index_groups,
            feature_means=labeled_rows.feature_means,
            feature_stds=labeled_rows.feature_stds,
            points=centroids.points,
            weighted_sums=centroids.weighted_sums,
            checkpoint_timestamps=labeled_rows.checkpoint_timestamps,
            end_offsets=end_offsets,
            start_offsets=end_offsets - centroids.counts,
        )

    def update_state(self, new_rows: LabeledRows) -> Self:
        """Return a copy with centroids of `new_rows`, which are searched together with those of the last checkpoint."""
        # Only every fourth checkpoint is used, since each costs a k-d tree when the new rows are transformed.
        checkpoint_timestamps = new_rows.checkpoint_timestamps[::-4][::-1]
        row_indices = _sort_rows_by_label_time(new_rows)
        row_counts = new_rows.label_timestamps[row_indices].searchsorted(checkpoint_timestamps[:-1], "right")
        # Rows that do not fill a cluster move to the next checkpoint.
        batches = np.split(row_indices, row_counts // MIN_CLUSTER_SIZE * MIN_CLUSTER_SIZE)
        centroids = _cluster_batches(new_rows, batches, self.scalers)
        start_offsets = self.start_offsets
        if start_offsets is not None:
            start_offsets = np.append(start_offsets, start_offsets[-1:].repeat(len(batches)))
        return replace(
            self,
            points=tuple(map(np.vstack, zip(self.points, centroids.points, strict=True))),
            weighted_sums=np.concatenate([self.group_sums, centroids.weighted_sums], axis=1),
            checkpoint_timestamps=np.append(self.checkpoint_timestamps, checkpoint_timestamps),
            end_offsets=np.append(self.end_offsets, self.group_sums.shape[1] + centroids.counts.cumsum()),
            start_offsets=start_offsets,
        )

    @cached_property
    def group_sums(self) -> np.ndarray:
        """`weighted_sums`, with a format 2 array converted to the current shape."""
        if self.weighted_sums.ndim == 3:
            return self.weighted_sums
        sums = np.column_stack([np.ones(len(self.weighted_sums)), self.weighted_sums])
        return np.array([sums] * len(self.column_index_groups))

    @cached_property
    def search_start_offsets(self) -> np.ndarray:
        """The index of the first point that each checkpoint searches, in either format."""
        start_offsets = 0 if self.start_offsets is None else self.start_offsets
        return np.maximum(self.end_offsets - _MAX_CHECKPOINT_SIZE, start_offsets)

    @property
    def neighbor_counts(self) -> np.ndarray:
        """The values of k, ascending."""
        return _ROW_NEIGHBOR_COUNTS if self.start_offsets is None else _CENTROID_NEIGHBOR_COUNTS

    @cached_property
    def scalers(self) -> list[ClippedStandardScaler]:
        """For each group, the map from the feature matrix to its space."""
        return [_build_scaler(indices, self) for indices in self.column_index_groups]

    @cached_property
    def _tree_cache(self) -> dict[tuple[int, int], KDTree]:
        return {}

    def _get_tree(self, group_index: int, start: int, end: int) -> KDTree:
        """Return the tree of `points[group_index][start:end]`, whose results index all of the group's points."""
        tree = self._tree_cache.get((group_index, end))
        if tree is None:
            tie_break_axis = np.sqrt(TIE_BREAK_PENALTY * np.arange(end - start)[::-1])
            tree = KDTree.from_points(np.column_stack([self.points[group_index][start:end], tie_break_axis]))
            tree = tree._replace(point_indices=tree.point_indices + start)
            if len(self._tree_cache) >= _MAX_CACHED_TREES_PER_GROUP * len(self.column_index_groups):
                self._tree_cache.clear()
            self._tree_cache[group_index, end] = tree
        return tree

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        neighbor_counts = self.neighbor_counts
        features_per_group = 1 + len(neighbor_counts) * (self.group_sums.shape[2] - 1)
        output = np.full((len(self.column_index_groups), len(as_of), features_per_group), np.nan)
        for checkpoint_index, row_indices in iter_checkpoint_rows(self.checkpoint_timestamps, as_of):
            start = int(self.search_start_offsets[checkpoint_index])
            end = int(self.end_offsets[checkpoint_index])
            if end - start < neighbor_counts[-1]:
                continue
            feature_matrix = rows.feature_matrix if len(row_indices) == len(as_of) else rows.feature_matrix[row_indices]
            for group_index, scaler in enumerate(self.scalers):
                queries = scaler.transform(feature_matrix)
                tree = self._get_tree(group_index, start, end)
                _fill_neighbor_features(
                    tree.query_neighbors(queries.T, neighbor_counts[-1]),
                    neighbor_counts,
                    self.group_sums[group_index],
                    self.points[group_index],
                    queries,
                    row_indices,
                    output[group_index],
                )
        return output.swapaxes(0, 1).reshape(len(as_of), len(self.features))


@jit_kernel
def _fill_neighbor_features(
    neighbor_indices: np.ndarray,
    neighbor_counts: np.ndarray,
    weighted_sums: np.ndarray,
    points: np.ndarray,
    queries: np.ndarray,
    row_indices: np.ndarray,
    output: np.ndarray,
) -> None:
    """Fill `output[row_indices]` with each value's mean for each k, then the distance to the k-th for the middle k.

    `queries` has shape (axis_count, len(row_indices)).
    """
    value_count = weighted_sums.shape[1] - 1
    for query, row in enumerate(row_indices):
        for value_index in range(value_count):
            total = weight = 0.0
            summed_count = 0
            for count_index, neighbor_count in enumerate(neighbor_counts):
                for rank in range(summed_count, neighbor_count):
                    weight += weighted_sums[neighbor_indices[query, rank], 0]
                    total += weighted_sums[neighbor_indices[query, rank], 1 + value_index]
                output[row, count_index * value_count + value_index] = total / weight
                summed_count = neighbor_count
        neighbor = neighbor_indices[query, neighbor_counts[1] - 1]
        squared_distance = 0.0
        for axis in range(len(queries)):
            squared_distance += (points[neighbor, axis] - queries[axis, query]) ** 2
        output[row, -1] = np.sqrt(squared_distance)


def _sort_rows_by_label_time(labeled_rows: LabeledRows) -> np.ndarray:
    """Return row indices in label order, without rows of negligible weight, which must not help to fill a cluster."""
    row_indices = np.argsort(labeled_rows.label_timestamps, kind="stable")
    return row_indices[~compute_negligible_mask(labeled_rows.sample_weight)[row_indices]]


class _Centroids(NamedTuple):
    """`points` and `weighted_sums` as the transformer stores them, and the number of centroids of each batch."""

    points: tuple[np.ndarray, ...]
    weighted_sums: np.ndarray
    counts: np.ndarray


def _cluster_batches(
    labeled_rows: LabeledRows, batches: list[np.ndarray], scalers: list[ClippedStandardScaler]
) -> _Centroids:
    """Cluster each batch of row indices separately, in the space of each scaler."""
    weights = labeled_rows.sample_weight
    values = np.column_stack([np.ones(len(weights)), *_get_averaged_values(labeled_rows).values()]) * weights[:, None]
    points = []
    weighted_sums = []
    for scaler in scalers:
        coordinates = scaler.transform(labeled_rows.preprocessed.feature_matrix).T
        batch_results = [compute_centroids(coordinates[batch], values[batch]) for batch in batches]
        points.append(np.vstack([centroids for centroids, _ in batch_results]))
        weighted_sums.append(np.vstack([sums for _, sums in batch_results]))
    counts = np.array([len(batch) // MIN_CLUSTER_SIZE for batch in batches])
    return _Centroids(tuple(points), np.array(weighted_sums), counts)


def _get_averaged_values(labeled_rows: LabeledRows) -> dict[str, np.ndarray]:
    """Return, by name, the values to average over neighbors. Each has shape (row_count, output_count)."""
    if labeled_rows.ridge_predictions is not None and labeled_rows.target_matrix.shape[1] == 1:
        return {"target": labeled_rows.centered_target, "residual": labeled_rows.residuals}
    return {"target": labeled_rows.centered_target}


def _build_scaler(
    feature_indices: tuple[int, ...], statistics: LabeledRows | NearestNeighborsTransformer
) -> ClippedStandardScaler:
    indices = np.array(feature_indices)
    return ClippedStandardScaler(
        indices, statistics.feature_means[indices], statistics.feature_stds[indices], _CLIP_SIGMA
    )


def _detect_coordinates(screening: FeatureScreening) -> ColumnGroups:
    """Return at most one pair of features that act as map coordinates.

    Candidates mostly have more than two decimals. The chosen pair is the one whose neighbors predict the residuals of
    the last quarter of the rows best, relative to the neighbors in either feature alone.
    """
    candidates = [
        name
        for name in screening.ranked_numeric_features
        if (screening.get_feature_values(name) * 100 % 1 > 1e-6).mean() > 0.5
    ][:_COORDINATE_CANDIDATE_COUNT]
    labeled_rows = screening.labeled_rows
    stride = len(labeled_rows.target_matrix) // _SCREENING_ROW_COUNT + 1
    residuals = labeled_rows.residuals[::stride]
    split_index = len(residuals) * 3 // 4
    if split_index < 10 * _SCREENING_NEIGHBOR_COUNT:
        return ()
    holdout_residuals = residuals[split_index:]

    def compute_holdout_r2(*names: str) -> float:
        indices = tuple(labeled_rows.preprocessor.feature_index_by_name[name] for name in names)
        points = _build_scaler(indices, labeled_rows).transform(labeled_rows.preprocessed.feature_matrix[::stride]).T
        tree = KDTree.from_points(points[:split_index])
        neighbor_indices = tree.query_neighbors(points[split_index:], _SCREENING_NEIGHBOR_COUNT)
        predictions = _SCREENING_SHRINKAGE * residuals[neighbor_indices].mean(axis=1)
        squared_error = ((holdout_residuals - predictions) ** 2).sum()
        return max(0.0, 1 - squared_error / ((holdout_residuals**2).sum() or 1.0))

    single_r2 = {name: compute_holdout_r2(name) for name in candidates}
    gains = {
        pair: compute_holdout_r2(*pair) - max(single_r2[name] for name in pair) for pair in combinations(candidates, 2)
    }
    ranked_pairs = sorted(gains, key=lambda pair: -gains[pair])
    return tuple(pair for pair in ranked_pairs[:1] if gains[pair] > _MIN_R2_GAIN)
