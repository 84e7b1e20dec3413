"""`FeatureScreening`: cheap statistics of the training rows, from which each transformer proposes its columns.

Numeric features are ranked by their importance in a small random forest. A *key* is a discrete column, or a combination
of two or three, by which rows can be grouped. Keys are scored by a holdout test: a target encoding is fitted on the
first four fifths of the rows, and its R² is measured on the rest.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from latewood.core.config.plan import ColumnGroups
from latewood.core.executor import Executor
from latewood.core.metrics.group_stats import compute_between_sum_of_squares, compute_group_means
from latewood.core.metrics.scores import compute_average_ranks
from latewood.data.timeseries.panel import Panel
from latewood.features.labeled_rows import LabeledRows
from latewood.trees.bagging.auxiliary_forest import fit_auxiliary_forest
from latewood.trees.forest import compute_impurity_importance

TARGET_MEAN_SMOOTHING = 5  # The pseudo-count of a target encoding, in rows.
_RESIDUAL_SMOOTHING = 4 * TARGET_MEAN_SMOOTHING  # Means of residuals are mostly noise, so they are shrunk more.
LOW_CARDINALITY_LIMIT = 31  # An integer column with more distinct values may be an id.
_MIN_ENCODED_CARDINALITY = 12
_MIN_RESIDUAL_R2 = 0.001
_MAX_FOREST_ROW_COUNT = 15_000
_MAX_NUMERIC_FEATURE_COUNT = 40
_PAIRED_COLUMN_COUNT = 8  # How many single columns are combined into pairs,
_EXTENDED_PAIR_COUNT = 3  # and how many of the best pairs are extended to triples.
_MIN_CARDINALITY_GROWTH = 1.2  # Of a combined key over its parts. Below it, one part nearly determines the other.
_QUANTILE_BIN_COUNT = 12
_MIN_F_STATISTIC = 1.5  # Noise scores about 1.


@dataclass(frozen=True)
class CandidateKey:
    """Columns that may identify a group with its own target level, such as a store or a store's department.

    Attributes:
        column_names: One to three preprocessed features.
        cardinality: The number of distinct combinations of their values.
        is_text_column: Whether the key is a single column of text categories.
        r2: The holdout R² of its target encoding.
        incremental_r2: `r2` minus that of the better of the two keys that it combines, if any.
        residual_r2: The holdout R² on what remains of the target after any ridge model and those two keys.
        key_coverage: The fraction of holdout rows whose value occurs at least three times before the holdout.
    """

    column_names: tuple[str, ...]
    cardinality: int
    is_text_column: bool
    r2: float
    incremental_r2: float
    residual_r2: float
    key_coverage: float

    @property
    def is_worth_encoding(self) -> bool:
        is_recurring_text = self.is_text_column and self.key_coverage > 0.2
        is_useful = self.residual_r2 > _MIN_RESIDUAL_R2 or is_recurring_text
        return self.cardinality >= _MIN_ENCODED_CARDINALITY and is_useful


@dataclass(frozen=True)
class FeatureScreening:
    """Rankings of features and keys, computed on demand.

    Attributes:
        labeled_rows: The screened rows, which may be a sample of the training rows.
        training_row_count: The number of training rows.
        time_proxy_mask: Which preprocessed features move with time. They are not screened.
        feature_importances: The forest's impurity importance of each screened feature, descending.
        forest_row_slice: The rows on which the forest was fitted.
        forest_residuals: Its residuals on those rows, for at most the first two target columns.
        panel: The structure of the rows as regular time series, if they have one.
    """

    labeled_rows: LabeledRows
    training_row_count: int
    time_proxy_mask: np.ndarray
    feature_importances: dict[str, float]
    forest_row_slice: slice
    forest_residuals: np.ndarray
    panel: Panel | None = None

    @classmethod
    def from_labeled_rows(
        cls,
        labeled_rows: LabeledRows,
        training_row_count: int,
        time_proxy_mask: np.ndarray,
        executor: Executor,
        seed: int,
    ) -> "FeatureScreening":
        """Rank the features by fitting a random forest on evenly spaced rows.

        Args:
            labeled_rows: The rows to screen, which may be a sample of the training rows.
            training_row_count: The number of training rows before any sampling.
            time_proxy_mask: Booleans of shape (feature_count,), true for preprocessed features that move with time.
            executor: Supplies the threads for the forest.
            seed: The forest's random seed.
        """
        features = labeled_rows.preprocessor.features
        row_slice = slice(None, None, len(labeled_rows.centered_target) // _MAX_FOREST_ROW_COUNT + 1)
        feature_indices = tuple(
            index for index, feature in enumerate(features) if feature.role != "key" and not time_proxy_mask[index]
        )
        feature_matrix = labeled_rows.preprocessed.feature_matrix[row_slice]
        importances = np.zeros(len(features))
        residuals = []
        for targets in labeled_rows.centered_target[row_slice].T[:2]:
            if not feature_indices:
                residuals.append(targets)
                continue
            forest, predictions = fit_auxiliary_forest(
                feature_matrix, targets, 0, executor, seed, feature_indices, min_samples_leaf=20
            )
            importances += compute_impurity_importance(forest, uses_entropy=False)
            residuals.append(targets - predictions[:, 0])
        ranked_indices = sorted(feature_indices, key=lambda index: -importances[index])
        ranking = {features[index].name: importances[index] for index in ranked_indices}
        return cls(labeled_rows, training_row_count, time_proxy_mask, ranking, row_slice, np.column_stack(residuals))

    def get_feature_values(self, name: str) -> np.ndarray:
        """Return the column of the preprocessed feature `name`."""
        feature_index = self.labeled_rows.preprocessor.feature_index_by_name[name]
        return self.labeled_rows.preprocessed.feature_matrix[:, feature_index]

    def get_key_values(self, name: str) -> np.ndarray:
        """Return the column that identifies the values of `name` when it is used as a key."""
        return self.labeled_rows.preprocessed.feature_matrix[:, self.labeled_rows.preprocessor.key_index_by_name[name]]

    @cached_property
    def ranked_numeric_features(self) -> list[str]:
        """The numeric features that are neither ids nor binary, the most important first."""
        roles = {feature.name: feature.role for feature in self.labeled_rows.preprocessor.features}
        names = [name for name in self.feature_importances if roles[name] == "number"][:_MAX_NUMERIC_FEATURE_COUNT]
        id_names = {name for name, codes in self.key_codes.items() if codes.max() > LOW_CARDINALITY_LIMIT}
        return [
            name
            for name in names
            if name not in id_names and len(np.unique(self.get_feature_values(name)[self.forest_row_slice])) > 2
        ]

    @cached_property
    def key_codes(self) -> dict[str, np.ndarray]:
        """For each feature that could be a key, its values factorized to consecutive integers."""
        preprocessor = self.labeled_rows.preprocessor
        names = [encoder.name for encoder in preprocessor.column_encoders if encoder.is_integer or encoder.labels]
        names += [
            feature.name
            for feature in preprocessor.features
            if feature.role == "cycle" and feature.part in ("hour", "weekday", "month")
        ]
        codes_by_name = {
            name: np.unique(self.get_key_values(name), return_inverse=True)[1]
            for name in names
            if not self.time_proxy_mask[preprocessor.feature_index_by_name[name]]
        }
        return {name: codes for name, codes in codes_by_name.items() if not self._is_quantity(name, codes)}

    def _is_quantity(self, name: str, codes: np.ndarray) -> bool:
        """Return whether `name` has many integer values that, unlike ids, add little to their quantile bins."""
        encoder = self.labeled_rows.preprocessor.get_column_encoder(name)
        if not (encoder and encoder.is_integer and codes.max() > LOW_CARDINALITY_LIMIT):
            return False
        targets = self.labeled_rows.centered_target
        bin_codes = (compute_average_ranks(codes) * 2 * _QUANTILE_BIN_COUNT // (len(codes) + 1)).astype(int)
        bin_residuals = _subtract_key_means(targets, bin_codes)
        value_residuals = _subtract_key_means(bin_residuals, codes, _RESIDUAL_SMOOTHING)
        min_id_r2 = max(_MIN_RESIDUAL_R2, 0.3 * _compute_holdout_r2(targets, bin_residuals))
        return _compute_holdout_r2(bin_residuals, value_residuals) < min_id_r2

    @cached_property
    def ranked_key_features(self) -> list[str]:
        """The single-column keys whose values mostly recur, the most important first."""
        recurring_names = {key.column_names[0] for key in self._single_keys if key.key_coverage > 0.5}
        return [name for name in self.feature_importances if name in recurring_names]

    @cached_property
    def _single_keys(self) -> list[CandidateKey]:
        return [self._score_key((name,), []) for name in self.key_codes]

    @cached_property
    def candidate_keys(self) -> list[CandidateKey]:
        """Single columns, pairs and triples by descending R², rounded so that a near tie goes to the shorter key."""
        singles = {key.column_names[0]: key for key in sorted(self._single_keys, key=lambda key: -key.r2)}
        high_cardinality_names = [
            name
            for name, key in singles.items()
            if key.cardinality >= _MIN_ENCODED_CARDINALITY and key.key_coverage > 0.5
        ]
        names = list(dict.fromkeys([*high_cardinality_names[:3], *self.ranked_key_features]))[:_PAIRED_COLUMN_COUNT]
        pairs = [self._combine_keys(singles[first], singles[second]) for first, second in combinations(names, 2)]
        ranked_pairs = sorted(filter(None, pairs), key=lambda key: -key.residual_r2)
        parents_by_triple = {
            frozenset((*pair.column_names, name)): (pair, singles[name])
            for pair in ranked_pairs[:_EXTENDED_PAIR_COUNT]
            for name in names
            if name not in pair.column_names
        }
        triples = [self._combine_keys(*parents) for parents in parents_by_triple.values()]
        return sorted([*singles.values(), *ranked_pairs, *filter(None, triples)], key=lambda key: -round(key.r2, 3))

    def _combine_keys(self, first: CandidateKey, second: CandidateKey) -> CandidateKey | None:
        """Score the union of two keys, or return None if one nearly determines the other."""
        key = self._score_key(tuple(sorted(first.column_names + second.column_names)), [first, second])
        return key if key.cardinality > _MIN_CARDINALITY_GROWTH * max(first.cardinality, second.cardinality) else None

    def _factorize_key(self, names: tuple[str, ...]) -> np.ndarray:
        codes = self.key_codes[names[0]]
        for name in names[1:]:
            _, codes = np.unique(codes * len(codes) + self.key_codes[name], return_inverse=True)
        return codes

    def _score_key(self, names: tuple[str, ...], parents: list[CandidateKey]) -> CandidateKey:
        codes = self._factorize_key(names)
        holdout_start = _get_holdout_start(len(codes))
        counts = np.bincount(codes[:holdout_start], minlength=codes.max() + 1)
        targets = self.labeled_rows.centered_target
        residuals = self.labeled_rows.residuals
        for parent in parents:
            residuals = _subtract_key_means(residuals, self._factorize_key(parent.column_names))
        r2 = _compute_holdout_r2(targets, _subtract_key_means(targets, codes))
        encoder = self.labeled_rows.preprocessor.get_column_encoder(names[0])
        return CandidateKey(
            column_names=names,
            cardinality=len(counts),
            is_text_column=not parents and encoder is not None and bool(encoder.labels),
            r2=r2,
            incremental_r2=r2 - max((parent.r2 for parent in parents), default=0.0),
            residual_r2=_compute_holdout_r2(residuals, _subtract_key_means(residuals, codes, _RESIDUAL_SMOOTHING)),
            key_coverage=float((counts[codes[holdout_start:]] >= 3).mean()),
        )

    def _select_input_key(self, is_eligible: Callable[[CandidateKey], bool], min_gain: float) -> tuple[str, ...]:
        """Return the best eligible key of input columns. A composite one needs an `incremental_r2` over `min_gain`."""
        for key in self.candidate_keys:
            has_only_inputs = all(map(self.labeled_rows.preprocessor.get_column_encoder, key.column_names))
            if has_only_inputs and is_eligible(key) and (len(key.column_names) == 1 or key.incremental_r2 > min_gain):
                return key.column_names
        return ()

    def infer_entity_columns(self) -> tuple[str, ...]:
        """Return the key that is best suited to lag features, or () if there is none or the rows have no time order."""
        if not self.labeled_rows.is_temporal:
            return ()
        return self._select_input_key(
            lambda key: key.key_coverage > 0.7 and key.r2 > 0.05 and key.cardinality > 2, min_gain=0.01
        )

    def infer_baseline_group_columns(self) -> tuple[str, ...]:
        """Return the key by which a naive baseline should group the rows, or () if none predicts the target."""
        return self.infer_entity_columns() or self._select_input_key(lambda key: key.r2 > 0, min_gain=0.05)

    def select_best_pairs(self, candidates: Mapping[tuple[str, str], np.ndarray], max_count: int) -> ColumnGroups:
        """Return up to `max_count` pairs whose derived features explain the forest's residuals better than chance.

        The score is about the F statistic of a one-way ANOVA over the feature's quantile bins, with one more for NaN.

        Args:
            candidates: The derived feature of each pair of names, of shape (row_count,).
            max_count: The most pairs to return.
        """
        residuals = self.forest_residuals - self.forest_residuals.mean(axis=0)
        residual_variance = residuals.var(axis=0).sum() or 1.0
        scores = {}
        for pair, all_values in candidates.items():
            values = all_values[self.forest_row_slice]
            ranks = compute_average_ranks(np.nan_to_num(values))
            quantile_bins = ranks * _QUANTILE_BIN_COUNT // (len(ranks) + 1)
            bins = np.where(np.isnan(values), _QUANTILE_BIN_COUNT, quantile_bins).astype(int)
            between_sum_of_squares = sum(compute_between_sum_of_squares(bins, column) for column in residuals.T)
            scores[pair] = between_sum_of_squares / _QUANTILE_BIN_COUNT / residual_variance
        ranked_pairs = sorted(scores, key=lambda pair: -scores[pair])
        return tuple(pair for pair in ranked_pairs[:max_count] if scores[pair] > _MIN_F_STATISTIC)


def _get_holdout_start(row_count: int) -> int:
    return row_count * 4 // 5


def _subtract_key_means(values: np.ndarray, codes: np.ndarray, smoothing: int = TARGET_MEAN_SMOOTHING) -> np.ndarray:
    """Subtract from `values` the mean of each row's code, estimated before the holdout and shrunk toward 0."""
    holdout_start = _get_holdout_start(len(codes))
    training_codes = codes[:holdout_start]
    cardinality = codes.max() + 1
    means = [
        compute_group_means(training_codes, column, smoothing=smoothing, min_group_count=cardinality)
        for column in values[:holdout_start].T
    ]
    return values - np.column_stack(means)[codes]


def _compute_holdout_r2(values: np.ndarray, residuals: np.ndarray) -> float:
    """Return the fraction of the holdout rows' sum of squared `values` that is no longer in `residuals`."""
    holdout = slice(_get_holdout_start(len(values)), None)
    return float(1 - (residuals[holdout] ** 2).sum() / ((values[holdout] ** 2).sum() or 1.0))
