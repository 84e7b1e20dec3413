"""Adversarial validation: finds the columns that drift, and tests whether the model is better without them.

A random forest is trained to tell training rows from validation rows. While its out-of-bag AUC is high, its most
important column is recorded as drifting and removed, and the forest is refitted.
"""

from dataclasses import replace

import msgspec
import numpy as np

from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.core.metrics.scores import compute_score
from latewood.display.tables import Displayable, TextTable
from latewood.preprocessing.preprocessor import Preprocessor
from latewood.search.state import CandidatePlan, SearchState
from latewood.trees.bagging.auxiliary_forest import fit_auxiliary_forest
from latewood.trees.forest import compute_impurity_importance
from latewood.trees.ranks import rank_features

_SET_COUNT = 2  # The classifier's classes: training and validation.
_MAX_ROWS_PER_SET = 2500
_MAX_DRIFTING_COLUMNS = 4
_MIN_DRIFT_AUC = 0.7  # Raised by 1 / sqrt(validation row count), to allow for sampling error.


class DriftingColumn(msgspec.Struct, frozen=True):
    """A column whose distribution differs between the training and validation rows.

    Attributes:
        column: Its name.
        auc: The AUC of the classifier in which it was most important, without the columns that were found before it.
        is_dropped: Whether the search dropped its features.
    """

    column: str
    auc: float
    is_dropped: bool = msgspec.field(default=False, name="dropped")


class AdversarialValidationResult(Displayable, msgspec.Struct, frozen=True, dict=True):
    """The drifting columns in the order in which they were found, and the classifier's AUC without them all."""

    drifting_columns: tuple[DriftingColumn, ...] = msgspec.field(default=(), name="suspects")
    remaining_auc: float = 0.5

    def to_findings(self) -> list[Finding]:
        """Return a note that names the dropped columns, if there are any."""
        names = tuple(drifting.column for drifting in self.drifting_columns if drifting.is_dropped)
        if not names:
            return []
        message = (
            f"Later rows differ from earlier ones in {format_quoted_names(names)}, and the forest does better without. "
            "Look for a change in how that is recorded."
        )
        return [Finding("drift", "note", message, names)]

    def build_tables(self) -> list[TextTable]:
        rows = [
            (drifting.column, drifting.auc, "dropped" if drifting.is_dropped else "kept")
            for drifting in self.drifting_columns
        ]
        note = (
            f"With {'these' if rows else 'the time'} left out, training and validation rows can be told apart with "
            f"an AUC of {self.remaining_auc:.2f} (0.5 is chance)."
        )
        return [TextTable("Drift", ("column", "AUC", "after a refit without it"), rows), TextTable.from_lines([note])]


def run_adversarial_validation(search: SearchState) -> AdversarialValidationResult:
    """Find the columns that tell validation rows from training rows on the latest fold of `search`.

    Raises:
        SearchTimeoutError: If the search's deadline passes.
    """
    fold = search.proxy_evaluator.folds[0]
    executor = search.proxy_evaluator.executor
    seed = search.plan.seed
    rng = np.random.default_rng(seed)

    def subsample_rows(matrix: np.ndarray) -> np.ndarray:
        return matrix[rng.permutation(len(matrix))[:_MAX_ROWS_PER_SET]]

    training_matrix = subsample_rows(fold.feature_cache.preprocessed_sample.feature_matrix)
    validation_matrix = subsample_rows(fold.build_validation_matrix())
    X = np.vstack([training_matrix, validation_matrix])
    is_validation = np.repeat([0, 1], [len(training_matrix), len(validation_matrix)])
    min_auc = _MIN_DRIFT_AUC + 1 / np.sqrt(len(validation_matrix))
    column_by_feature = _map_features_to_columns(fold.feature_cache.preprocessor, search.plan.drop)
    ranks = rank_features(X, executor.thread_count)
    drifting_columns: list[DriftingColumn] = []
    while column_by_feature:
        search.check_deadline()
        forest, oob_probabilities = fit_auxiliary_forest(
            X, is_validation, _SET_COUNT, executor, seed, tuple(column_by_feature), precomputed_ranks=ranks
        )
        auc = compute_score("auc", is_validation, np.column_stack([1 - oob_probabilities, oob_probabilities]))
        if auc < min_auc or len(drifting_columns) == _MAX_DRIFTING_COLUMNS:
            return AdversarialValidationResult(tuple(drifting_columns), auc)
        importance = compute_impurity_importance(forest, uses_entropy=False)
        top_column = column_by_feature[max(column_by_feature, key=lambda index: importance[index])]
        drifting_columns.append(DriftingColumn(top_column, auc))
        column_by_feature = {index: name for index, name in column_by_feature.items() if name != top_column}
    return AdversarialValidationResult(tuple(drifting_columns))


def _map_features_to_columns(preprocessor: Preprocessor, dropped_columns: tuple[str, ...]) -> dict[int, str]:
    """Return the source column of each feature that the classifier may use, by feature index."""
    # The features after these use the row's time, which would separate the two sets whatever the columns do.
    column_features = preprocessor.features[: preprocessor.feature_offsets[-1]]
    return {
        index: feature.source_columns[0]
        for index, feature in enumerate(column_features)
        # A "key" feature is a hash that groups rows, on which no learner splits.
        if feature.role != "key" and feature.source_columns[0] not in dropped_columns
    }


def try_dropping_drifting_columns(
    search: SearchState, drift: AdversarialValidationResult
) -> AdversarialValidationResult:
    """Try `search.plan` without each column of `drift`, and return `drift` with the dropped columns marked.

    Features that correlate with time substitute for each other, so the plan is also tried with `elapsed=False`, which
    drops elapsed time and all such features.
    """
    features = search.build_training_set().pipeline.features
    required_columns = {*search.plan.keep, *search.plan.entity, search.plan.trend_by}
    names = [drifting.column for drifting in drift.drifting_columns if drifting.column not in required_columns]
    max_dropped_count = len(search.feature_cache.preprocessor.column_encoders) - 1
    dropped_columns = set()
    for name in names[:max_dropped_count]:
        feature_names = [feature.name for feature in features if feature.source_columns == (name,)]
        plan = replace(search.plan, drop_features=(*search.plan.drop_features, *feature_names))
        if search.try_candidates("drift", [CandidatePlan(f"without {name}", plan)], should_record_rejection=False):
            dropped_columns.add(name)
    search.try_candidates("drift", [CandidatePlan("without elapsed time", replace(search.plan, elapsed=False))])
    marked_columns = tuple(
        msgspec.structs.replace(drifting, is_dropped=drifting.column in dropped_columns)
        for drifting in drift.drifting_columns
    )
    return msgspec.structs.replace(drift, drifting_columns=marked_columns)
