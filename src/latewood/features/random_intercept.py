"""Random intercepts for an entity column with many distinct values, such as customers, most of which have few rows.

The mean of a few rows is mostly noise unless the effects of the other columns are removed first. So a gradient booster
that does not see the entity is fitted on the earliest rows. An entity's intercept is the mean of its residuals, shrunk
toward 0 by the ratio of within-entity to between-entity variance (the best linear unbiased predictor).
"""

from typing import Self

import msgspec
import numpy as np

from latewood.core.config.plan import ColumnGroups, Plan
from latewood.features.aggregate import AggregateTransformer
from latewood.features.base import BaseMarginMethod
from latewood.features.cumulative_table import CumulativeTable, KeyedRecords
from latewood.features.labeled_rows import LabeledRows
from latewood.features.screening import FeatureScreening
from latewood.features.weighting import compute_negligible_mask
from latewood.preprocessing.hashing import KeyHasher
from latewood.preprocessing.preprocessor import FeatureInfo, PreprocessedRows
from latewood.trees.boosting.binning import bin_features
from latewood.trees.boosting.booster import Booster, BoostingParams
from latewood.trees.forest import Forest, merge_forests
from latewood.trees.predictor import predict_forest

# The conditions under which a column is proposed.
_MIN_ROW_COUNT = 40_000
_MIN_ENTITY_COUNT = 1500
_MAX_ROWS_PER_ENTITY = 40
_MIN_R2 = 0.01

_MAX_COVARIATE_COUNT = 25
_BOOSTER_CHECKPOINT_INDEX = 2  # The booster is fitted on the rows up to this checkpoint, about the earliest fifth.
_MAX_BOOSTER_ROW_COUNT = 100_000
_BOOSTER_ROUND_COUNT = 60
_BOOSTER_PARAMS = BoostingParams(
    learning_rate=0.15, max_leaf_nodes=16, min_samples_leaf=100, feature_fraction=1.0, l2_regularization=100.0
)
_SMOOTHING_BOUNDS = (0.01, 1000.0)  # In units of row weight.


class RandomIntercept(AggregateTransformer, frozen=True, tag="levels"):
    """An entity's shrunk mean residual, and the total weight of its earlier rows.

    Its one column group is the entity column, followed by the covariates.

    Attributes:
        cumulative_table: For each entity, the sums of the row weight and of the booster's weighted residual.
        key_hasher: Hashes the entity column.
        covariate_indices: The booster's inputs, in the preprocessed feature matrix.
        covariate_booster: Predicts the centered target from the covariates.
        smoothing: The pseudo-count that is added to an entity's weight.
        booster_cutoff_timestamp: The booster saw the labels up to this time. Until then, both features are 0.
    """

    key_hasher: KeyHasher = msgspec.field(name="keys")
    covariate_indices: tuple[int, ...] = msgspec.field(name="places")
    covariate_booster: Forest = msgspec.field(name="booster")
    smoothing: float = msgspec.field(name="prior_rows")
    booster_cutoff_timestamp: float = msgspec.field(name="since")

    @classmethod
    def propose_column_groups(cls, screening: FeatureScreening) -> ColumnGroups:
        row_count, output_count = screening.labeled_rows.target_matrix.shape
        if screening.training_row_count < _MIN_ROW_COUNT or screening.panel or output_count > 1:
            return ()
        preprocessor = screening.labeled_rows.preprocessor
        min_cardinality = max(_MIN_ENTITY_COUNT, row_count / _MAX_ROWS_PER_ENTITY)
        for key in screening.candidate_keys:
            if len(key.column_names) == 1 and key.cardinality >= min_cardinality and key.r2 > _MIN_R2:
                covariates = [
                    name
                    for name in screening.feature_importances
                    if preprocessor.get_source_columns([name]) != key.column_names
                ]
                return ((*key.column_names, *covariates[:_MAX_COVARIATE_COUNT]),) if covariates else ()
        return ()

    @classmethod
    def fit(cls, column_groups: ColumnGroups, labeled_rows: LabeledRows) -> Self:
        [(entity_column, *covariates)] = column_groups
        preprocessor = labeled_rows.preprocessor
        key_hasher = KeyHasher(((preprocessor.key_index_by_name[entity_column],),), ((0,),))
        covariate_indices = tuple(preprocessor.feature_index_by_name[name] for name in covariates)

        cutoff_timestamp = float(labeled_rows.checkpoint_timestamps[: _BOOSTER_CHECKPOINT_INDEX + 1][-1])
        is_early = labeled_rows.label_timestamps <= cutoff_timestamp
        is_negligible = compute_negligible_mask(labeled_rows.sample_weight)
        row_indices = np.flatnonzero(is_early & ~is_negligible)[-_MAX_BOOSTER_ROW_COUNT:]
        feature_matrix = labeled_rows.preprocessed.feature_matrix[row_indices]
        covariate_matrix = feature_matrix[:, covariate_indices]
        targets = labeled_rows.centered_target[row_indices, 0]
        weights = labeled_rows.sample_weight[row_indices]
        booster_weights = None if labeled_rows.sample_weight_or_none is None else weights
        all_columns = tuple(range(len(covariate_indices)))
        booster = Booster(bin_features(covariate_matrix, 1), targets, 0, booster_weights, all_columns, _BOOSTER_PARAMS)
        forest = merge_forests([booster.fit_rounds(_BOOSTER_ROUND_COUNT)], 1.0)
        residuals = targets - predict_forest(forest, covariate_matrix, 1)[:, 0]
        return cls(
            features=(FeatureInfo((entity_column,), "level"), FeatureInfo((entity_column,), "earlier rows")),
            cumulative_table=CumulativeTable.create_empty(0),
            key_hasher=key_hasher,
            covariate_indices=covariate_indices,
            covariate_booster=forest,
            smoothing=_estimate_smoothing(key_hasher.hash_single_key(0, feature_matrix), residuals, weights),
            booster_cutoff_timestamp=cutoff_timestamp,
        ).fit_state(labeled_rows)

    def build_records(self, labeled_rows: LabeledRows) -> list[KeyedRecords]:
        feature_matrix = labeled_rows.preprocessed.feature_matrix
        predictions = predict_forest(self.covariate_booster, feature_matrix[:, self.covariate_indices], 1)
        residuals = labeled_rows.centered_target[:, 0] - predictions[:, 0]
        value_matrix = np.column_stack([labeled_rows.sample_weight, labeled_rows.sample_weight * residuals])
        timestamps = labeled_rows.period_end_timestamps[labeled_rows.period_indices]
        key_hashes = self.key_hasher.hash_single_key(0, feature_matrix)
        return [KeyedRecords(self.key_hasher.column_index_groups[0], key_hashes, timestamps, value_matrix)]

    def select_base_margin(self, plan: Plan) -> BaseMarginMethod | None:
        is_additive = plan.task == "regression" and plan.loss not in ("poisson", "tweedie")
        return "first feature" if is_additive and plan.derived and plan.history in ("none", "features") else None

    @property
    def warmup_end_timestamp(self) -> float:
        return self.booster_cutoff_timestamp

    def list_forests(self) -> list[tuple[Forest, int]]:
        return [(self.covariate_booster, len(self.covariate_indices))]

    def transform(self, rows: PreprocessedRows, as_of: np.ndarray) -> np.ndarray:
        as_of = np.where(as_of > self.booster_cutoff_timestamp, as_of, -np.inf)
        sums = self.cumulative_table.get_sums_as_of(self.key_hasher.hash_keys(rows.feature_matrix), as_of)
        weights, residual_sums = sums[:, 0].T
        return np.column_stack([residual_sums / (weights + self.smoothing), weights])


def _estimate_smoothing(entity_hashes: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> float:
    """Estimate the ratio of within-entity to between-entity variance, by the method of moments.

    The between-entity variance is the covariance of two different rows of the same entity.
    """
    centered = residuals - np.average(residuals, weights=weights)
    _, entity_indices = np.unique(entity_hashes, return_inverse=True)

    def sum_pair_products(terms: np.ndarray) -> float:
        """Sum the products of pairs within entities, so that an entity counts by its rows and not by its pairs."""
        products = np.bincount(entity_indices, terms) ** 2 - np.bincount(entity_indices, terms**2)
        return float((products / np.bincount(entity_indices, weights)).sum())

    between_variance = sum_pair_products(weights * centered) / max(sum_pair_products(weights), 1)
    total_variance = np.average(centered**2, weights=weights) or 1.0
    return float(np.clip(total_variance / max(between_variance, 1e-9 * total_variance) - 1, *_SMOOTHING_BOUNDS))
