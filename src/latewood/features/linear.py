"""The prediction of a ridge regression, as a feature.

It also serves as a base margin (an initial prediction that trees correct), which lets a model extrapolate, and other
transformers aggregate its residuals. The regression is refitted at a few checkpoints in time, and a row uses the last
fit before its as-of time, so that no row's feature depends on its own label.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.core.jit import jit_kernel
from latewood.features.base import BaseMarginMethod, ContributionTerms, FeatureTransformer, sum_rows_in_order
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows
from latewood.preprocessing.scaling import ClippedStandardScaler

_MAX_NUMERIC_FEATURE_COUNT = 14
_MAX_CATEGORICAL_FEATURE_COUNT = 6
_MAX_CARDINALITY = 30
_MAX_ROWS_PER_CHECKPOINT = 8000
_CLIP_SIGMA = 4.0  # In standard deviations. It limits the effect of an outlier.
# L2 penalties, in units of row weight. The larger one shrinks a feature's two slopes toward each other.
_L2_PENALTY = 10.0
_ABSOLUTE_TERM_L2_PENALTY = 50.0


class RidgeTransformer(FeatureTransformer, frozen=True, tag="linear"):
    """Ridge regression of the centered target on numeric and one-hot encoded categorical features.

    The design matrix has each standardized numeric feature x, then each |x| (so the slope can differ on either side of
    the mean), then the one-hot blocks, and last the intercept.

    Attributes:
        term_source_columns: The input columns behind each numeric feature, and then each categorical one.
        numeric_indices: The numeric features, in the preprocessed feature matrix.
        categorical_indices: Likewise the categorical features.
        category_offsets: Where each one-hot block starts in the design matrix. Its first column is for missing values.
        feature_means: The mean of each numeric feature.
        feature_stds: Its standard deviation.
        checkpoint_timestamps: Each fit uses the labels up to one of these times.
        coefficients: Shape (checkpoint_count, design_column_count, output_count).
        is_cold_start_skipped: Whether rows before the first checkpoint use its fit. Otherwise their output is 0.
    """

    term_source_columns: tuple[tuple[str, ...], ...] = msgspec.field(name="sources")
    numeric_indices: tuple[int, ...] = msgspec.field(name="numbers")
    categorical_indices: tuple[int, ...] = msgspec.field(name="categories")
    category_offsets: tuple[int, ...] = msgspec.field(name="label_starts")
    feature_means: np.ndarray = msgspec.field(name="centres")
    feature_stds: np.ndarray = msgspec.field(name="spreads")
    checkpoint_timestamps: np.ndarray = msgspec.field(name="checkpoints")
    coefficients: np.ndarray = msgspec.field(name="weights")
    is_cold_start_skipped: bool = False

    allows_partial_groups: ClassVar[bool] = True
    predicts_target: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # The kernel checks no bounds, so a corrupt model file must fail here.
        checkpoint_count, column_count, _ = self.coefficients.shape
        if checkpoint_count != len(self.checkpoint_timestamps) or column_count <= 2 * len(self.numeric_indices):
            raise ValueError(
                f"ridge coefficients of shape {self.coefficients.shape} do not match "
                f"{len(self.checkpoint_timestamps)} checkpoints and {len(self.numeric_indices)} numeric features"
            )

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        encoders = map(screening.labeled_rows.preprocessor.get_column_encoder, screening.ranked_key_features)
        categorical_names = [
            encoder.name for encoder in encoders if encoder and 0 < len(encoder.labels) <= _MAX_CARDINALITY
        ]
        numeric_names = screening.ranked_numeric_features[:_MAX_NUMERIC_FEATURE_COUNT]
        names = (*numeric_names, *categorical_names[:_MAX_CATEGORICAL_FEATURE_COUNT])
        return (names,) if len(names) > 1 else ()

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        [names] = column_groups
        preprocessor = labeled_rows.preprocessor
        encoders = {name: preprocessor.get_column_encoder(name) for name in names}
        cardinalities = {name: len(encoder.labels) for name, encoder in encoders.items() if encoder and encoder.labels}
        numeric_names = [name for name in names if name not in cardinalities]
        numeric_indices = [preprocessor.feature_index_by_name[name] for name in numeric_names]
        block_sizes = [2 * len(numeric_names), *(cardinality + 1 for cardinality in cardinalities.values())]
        *category_offsets, intercept_index = np.cumsum(block_sizes).tolist()
        checkpoint_count = len(labeled_rows.checkpoint_timestamps)
        transformer = cls(
            features=tuple(labeled_rows.make_output_features(names, "linear model")),
            term_source_columns=tuple(
                preprocessor.get_source_columns([name]) for name in (*numeric_names, *cardinalities)
            ),
            numeric_indices=tuple(numeric_indices),
            categorical_indices=tuple(preprocessor.feature_index_by_name[name] for name in cardinalities),
            category_offsets=tuple(category_offsets),
            feature_means=labeled_rows.feature_means[numeric_indices],
            feature_stds=labeled_rows.feature_stds[numeric_indices],
            checkpoint_timestamps=labeled_rows.checkpoint_timestamps,
            coefficients=np.zeros((checkpoint_count, intercept_index + 1, labeled_rows.target_matrix.shape[1])),
        )
        transformer._solve_coefficients(labeled_rows)
        return transformer

    def _solve_coefficients(self, labeled_rows: LabeledRows) -> None:
        """Fill `coefficients` in place, adding each checkpoint's rows to the normal equations in turn."""
        numeric_count = len(self.numeric_indices)
        penalties = np.full(self.coefficients.shape[1], _L2_PENALTY)
        penalties[numeric_count : 2 * numeric_count] = _ABSOLUTE_TERM_L2_PENALTY
        gram_matrix = np.diag(penalties)
        target_products = np.zeros(self.coefficients.shape[1:])
        checkpoint_by_row = self.checkpoint_timestamps.searchsorted(labeled_rows.label_timestamps)
        for checkpoint_index in range(len(self.coefficients)):
            row_indices = np.flatnonzero(checkpoint_by_row == checkpoint_index)
            row_indices = row_indices[:: len(row_indices) // _MAX_ROWS_PER_CHECKPOINT + 1]
            sqrt_weights = np.sqrt(labeled_rows.sample_weight[row_indices, None])
            design = self._build_design_matrix(labeled_rows.preprocessed.feature_matrix[row_indices]) * sqrt_weights
            gram_matrix += design.T @ design
            target_products += design.T @ (labeled_rows.centered_target[row_indices] * sqrt_weights)
            self.coefficients[checkpoint_index] = np.linalg.solve(gram_matrix, target_products)

    def skip_cold_start(self) -> Self:
        """Return a copy that gives the earliest rows its first fit. It saw their labels, so do not train on it."""
        return replace(self, is_cold_start_skipped=True)

    @cached_property
    def scaler(self) -> ClippedStandardScaler:
        """Selects, standardizes and clips the numeric features."""
        numeric_indices = np.array(self.numeric_indices, int)
        return ClippedStandardScaler(numeric_indices, self.feature_means, self.feature_stds, _CLIP_SIGMA)

    @cached_property
    def _category_layout(self) -> tuple[np.ndarray, np.ndarray]:
        feature_indices, offsets = np.array([self.categorical_indices, self.category_offsets], int)
        return feature_indices, offsets[:, None]

    def _compute_one_hot_indices(self, feature_matrix: np.ndarray) -> np.ndarray:
        """Return the design column of each category, of shape (categorical_count, row_count). NaN has code 0."""
        feature_indices, offsets = self._category_layout
        return np.fmax(feature_matrix.T[feature_indices], 0).astype(int) + offsets

    def _build_design_matrix(self, feature_matrix: np.ndarray) -> np.ndarray:
        scaled = self.scaler.transform(feature_matrix).T
        design = np.zeros((len(feature_matrix), self.coefficients.shape[1]))
        design[:, : 2 * len(self.numeric_indices)] = np.hstack([scaled, np.abs(scaled)])
        np.put_along_axis(design, self._compute_one_hot_indices(feature_matrix).T, 1, axis=1)
        design[:, -1] = 1
        return design

    def _compute_terms(self, feature_matrix: np.ndarray, as_of: np.ndarray) -> np.ndarray:
        """Return the additive term of each feature and then the intercept: (row_count, term_count, output_count)."""
        term_count = len(self.numeric_indices) + len(self.categorical_indices) + 1
        terms = np.zeros((len(feature_matrix), term_count, self.coefficients.shape[2]))
        checkpoint_counts = np.maximum(self.checkpoint_timestamps.searchsorted(as_of), self.is_cold_start_skipped)
        scaled = self.scaler.transform(feature_matrix)
        _fill_terms(scaled, self._compute_one_hot_indices(feature_matrix), self.coefficients, checkpoint_counts, terms)
        return terms

    def compute_contribution_terms(self, feature_matrix: np.ndarray, as_of: np.ndarray) -> np.ndarray:
        """Return the additive term of each of `term_source_columns`, without the intercept.

        Args:
            feature_matrix: The pipeline's output, of shape (row_count, feature_count).
            as_of: Epoch seconds of shape (row_count,), which select each row's checkpoint.

        Returns:
            An array of shape (row_count, term_count, output_count).
        """
        return self._compute_terms(feature_matrix, as_of)[:, :-1]

    def list_contribution_terms(self, pipeline_features: Sequence[FeatureInfo]) -> list[ContributionTerms]:
        return [ContributionTerms(self.term_source_columns, self.compute_contribution_terms)] * len(self.features)

    def select_base_margin(self, plan: Plan) -> BaseMarginMethod | None:
        return "first feature" if plan.linear_start and plan.history in ("none", "features") else None

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        return sum_rows_in_order(self._compute_terms(rows.feature_matrix, as_of))


@jit_kernel
def _fill_terms(
    scaled: np.ndarray,
    one_hot_indices: np.ndarray,
    coefficients: np.ndarray,
    checkpoint_counts: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Fill `terms`. `checkpoint_counts` counts the checkpoints before each row. A row with none is skipped."""
    numeric_count = len(scaled)
    intercept_index = coefficients.shape[1] - 1
    for row in range(len(checkpoint_counts)):
        checkpoint = checkpoint_counts[row] - 1
        if checkpoint < 0:
            continue
        for output in range(coefficients.shape[2]):
            for feature in range(numeric_count):
                slope = coefficients[checkpoint, feature, output]
                absolute_slope = coefficients[checkpoint, numeric_count + feature, output]
                terms[row, feature, output] = scaled[feature, row] * slope + abs(scaled[feature, row]) * absolute_slope
            for feature in range(len(one_hot_indices)):
                column = min(max(one_hot_indices[feature, row], 0), intercept_index)
                terms[row, numeric_count + feature, output] = coefficients[checkpoint, column, output]
            terms[row, -1, output] = coefficients[checkpoint, intercept_index, output]
