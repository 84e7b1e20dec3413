"""A feature transformer that is defined outside the package, as in "Adding a transformer" in docs/architecture.md."""

import numpy as np

from latewood.features.base import FeatureTransformer
from latewood.preprocessing.preprocessor import FeatureInfo


class SquaresTransformer(FeatureTransformer, frozen=True, tag="squares"):
    """Adds the squares of numeric features.

    Attributes:
        feature_indices: The columns of the feature matrix to square.
    """

    feature_indices: tuple[int, ...]

    @classmethod
    def propose_column_groups(cls, screening):
        """Return the two highest-ranked numeric features, each as its own group, for the search to try."""
        return tuple((name,) for name in screening.ranked_numeric_features[:2])

    @classmethod
    def fit(cls, column_groups, labeled_rows):
        """Return a transformer with one output feature for each group of one feature name."""
        preprocessor = labeled_rows.preprocessor
        features = tuple(FeatureInfo(preprocessor.get_source_columns(names), "squared") for names in column_groups)
        return cls(features, tuple(preprocessor.feature_index_by_name[name] for (name,) in column_groups))

    def transform(self, rows, as_of):
        """Return the squares, of shape (row_count, feature_count).

        `as_of` is the time before which each row may read labels. Squares read no label, so it is unused.
        """
        return np.square(rows.feature_matrix[:, self.feature_indices])


def convert_squares(transformer, rows):
    """Return the ONNX graph tensor that is equivalent to `transformer.transform`."""
    values = rows.take_features(transformer.feature_indices)
    return values * values
