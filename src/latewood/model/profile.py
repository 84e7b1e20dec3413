"""Statistics of the training rows that a model stores, as the reference for drift detection.

Statistics are kept for several consecutive periods, so that drift can be judged against the variation in training.
"""

import msgspec
import numpy as np
import polars as pl

from latewood.core.metrics.bootstrap import assign_time_blocks
from latewood.core.metrics.group_stats import compute_group_means
from latewood.features.cache import FeatureCache
from latewood.model.training_keys import collect_entity_keys, find_numeric_categories
from latewood.preprocessing.preprocessor import Preprocessor

_MAX_HISTOGRAM_PERIOD_COUNT = 8
_MIN_ROWS_PER_HISTOGRAM = 50
_BIN_COUNT = 10
_MAX_UNBINNED_CATEGORY_COUNT = 3 * _BIN_COUNT  # Up to this many categories, each has its own bin.
_MAX_SAMPLE_SIZE = 100_000  # Rows. A larger table is subsampled with a stride.
_MAX_PREDICTION_PERIOD_COUNT = 52
_MIN_ROWS_PER_PREDICTION_PERIOD = 100


class ReferenceHistogram(msgspec.Struct, frozen=True):
    """The distribution of a column's first feature in each training period.

    Attributes:
        bin_edges: Inclusive upper edges, ascending. Two more bins follow, for larger values and for missing values.
        fractions_by_period: The fraction of rows in each bin, of shape (period_count, len(bin_edges) + 2).
    """

    bin_edges: tuple[float, ...] = msgspec.field(name="edges")
    fractions_by_period: tuple[tuple[float, ...], ...] = msgspec.field(name="shares")

    def count_by_bin(self, values: np.ndarray) -> np.ndarray:
        """Return the number of `values` in each bin."""
        bin_indices = np.where(np.isnan(values), len(self.bin_edges) + 1, np.searchsorted(self.bin_edges, values))
        return np.bincount(bin_indices, minlength=len(self.bin_edges) + 2)


class PredictionStats(msgspec.Struct, frozen=True):
    """Statistics of the predictions, or of one class's probabilities, on the training rows.

    Attributes:
        min_period_mean: The lowest mean of any period.
        max_period_mean: The highest mean of any period.
        std: The standard deviation over all rows.
        central_range: The 5th and 95th percentiles.
    """

    min_period_mean: float = msgspec.field(name="lowest")
    max_period_mean: float = msgspec.field(name="highest")
    std: float = msgspec.field(name="deviation")
    central_range: tuple[float, float] = msgspec.field(name="middle")


class TrainingProfile(msgspec.Struct, frozen=True):
    """The distributions of the inputs, the target and the predictions in training.

    Attributes:
        row_count: Number of training rows.
        first_timestamp: The time of the first training row, in epoch seconds.
        last_timestamp: The time of the last one.
        histograms: The distribution of each input column.
        target_means: The target's mean, or the fraction of rows in each class.
        numeric_categories: The distinct keys of each integer column that is categorical, such as a store number.
        entity_keys: For an entity of several columns, its distinct keys, of shape (entity_count, column_count).
        prediction_stats: The statistics of each output of the model.
    """

    row_count: int = msgspec.field(name="rows")
    first_timestamp: float = msgspec.field(name="first")
    last_timestamp: float = msgspec.field(name="last")
    histograms: dict[str, ReferenceHistogram] = msgspec.field(name="spreads")
    target_means: tuple[float, ...] = msgspec.field(name="usual")
    numeric_categories: dict[str, np.ndarray] = msgspec.field(default_factory=dict, name="codes")
    entity_keys: np.ndarray | None = msgspec.field(default=None, name="entities")
    prediction_stats: tuple[PredictionStats, ...] = msgspec.field(default=(), name="levels")

    def fit_prediction_stats(self, predictions: np.ndarray, timestamps: np.ndarray) -> "TrainingProfile":
        """Return a copy with the statistics of `predictions`.

        Args:
            predictions: Shape (row_count,), or (row_count, class_count) probabilities.
            timestamps: The rows' times, ascending.
        """
        period_count = int(np.clip(len(timestamps) // _MIN_ROWS_PER_PREDICTION_PERIOD, 1, _MAX_PREDICTION_PERIOD_COUNT))
        period_indices = assign_time_blocks(timestamps, period_count)
        stats = []
        for values in predictions.reshape(len(timestamps), -1).T:
            means = compute_group_means(period_indices, values)
            lower, upper = np.quantile(values, [0.05, 0.95]).tolist()
            stats.append(PredictionStats(float(means.min()), float(means.max()), float(values.std()), (lower, upper)))
        return msgspec.structs.replace(self, prediction_stats=tuple(stats))

    def add_seen_keys(
        self, feature_matrix: np.ndarray, preprocessor: Preprocessor, entity_columns: tuple[str, ...]
    ) -> "TrainingProfile":
        """Return a copy that also includes the numeric categories and the entities of an update's rows.

        Args:
            feature_matrix: The rows' preprocessed features, of shape (row_count, feature_count).
            preprocessor: Locates each key column in `feature_matrix`.
            entity_columns: The columns that name a series, in the column order of `entity_keys`.
        """
        key_indices = preprocessor.key_index_by_name
        numeric_categories = {
            name: np.union1d(categories, feature_matrix[:, key_indices[name]])
            for name, categories in self.numeric_categories.items()
        }
        entity_keys = self.entity_keys
        if entity_keys is not None:
            new_keys = feature_matrix[:, [key_indices[name] for name in entity_columns]]
            key_frame = pl.DataFrame(np.vstack([entity_keys, new_keys]), orient="row")
            entity_keys = key_frame.unique(maintain_order=True).to_numpy(order="c")
        return msgspec.structs.replace(self, numeric_categories=numeric_categories, entity_keys=entity_keys)


def build_training_profile(cache: FeatureCache) -> TrainingProfile:
    """Return the profile of the training rows in `cache`, without `prediction_stats`."""
    dataset = cache.sample_dataset
    preprocessor = cache.preprocessor
    stride = len(dataset) // _MAX_SAMPLE_SIZE + 1
    period_count = min(_MAX_HISTOGRAM_PERIOD_COUNT, max(2, len(dataset) // _MIN_ROWS_PER_HISTOGRAM))
    period_indices = assign_time_blocks(dataset.times[::stride], period_count)
    period_offsets = np.flatnonzero(np.diff(period_indices)) + 1
    feature_matrix = np.array(cache.preprocessed_sample.feature_matrix[::stride])
    preprocessor.mask_unseen_categories(feature_matrix, cache.as_of[::stride])
    histograms = {
        encoder.name: _build_histogram(feature_matrix[:, feature_index], len(encoder.labels), period_offsets)
        for encoder, feature_index in zip(preprocessor.column_encoders, preprocessor.feature_offsets, strict=False)
        if encoder.feature_parts
    }
    y_true = cache.y_true
    if class_count := cache.target.class_count:
        target_means = np.bincount(y_true, minlength=class_count) / len(y_true)
    else:
        target_means = y_true.mean(keepdims=True)
    first_timestamp, last_timestamp = cache.dataset.times[[0, -1]].tolist()
    return TrainingProfile(
        row_count=len(dataset),
        first_timestamp=first_timestamp,
        last_timestamp=last_timestamp,
        histograms=histograms,
        target_means=tuple(target_means.tolist()),
        numeric_categories=find_numeric_categories(cache, feature_matrix, y_true[::stride]),
        entity_keys=collect_entity_keys(cache),
    )


def _build_histogram(values: np.ndarray, category_count: int, period_offsets: np.ndarray) -> ReferenceHistogram:
    """Bin `values` by category code or by decile, in periods that are split at the row indices `period_offsets`."""
    bin_edges = np.sort(values[~np.isnan(values)])
    if 0 < category_count <= _MAX_UNBINNED_CATEGORY_COUNT:
        bin_edges = np.arange(1.0, category_count)
    elif len(bin_edges):
        bin_edges = np.unique(bin_edges[np.arange(1, _BIN_COUNT) * len(bin_edges) // _BIN_COUNT])
    histogram = ReferenceHistogram(tuple(bin_edges.tolist()), ())
    fractions_by_period = []
    for period_values in np.split(values, period_offsets):
        fractions = histogram.count_by_bin(period_values) / len(period_values)
        fractions_by_period.append(tuple(fractions.round(4).tolist()))
    return ReferenceHistogram(histogram.bin_edges, tuple(fractions_by_period))
