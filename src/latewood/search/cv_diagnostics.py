"""Checks whether each validation strategy ranks models as a later period does.

A few reference models of differing quality (baselines and two small forests) are scored under each strategy, whose
splits lie within the training rows. Each ranking is compared with the ranking on the validation set, which is later.
"""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.findings import Finding
from latewood.core.frames import build_frame_from_rows
from latewood.core.metrics.scores import compute_rank_correlation, compute_score, convert_score_to_error
from latewood.data.dataset import Dataset
from latewood.display.tables import Displayable, TextTable
from latewood.ensemble.output_transform import OutputTransform
from latewood.features.cache import FeatureCache
from latewood.model_selection.baselines import RECENT_ROW_FRACTION, predict_baselines
from latewood.model_selection.splitters import DEFAULT_CV_STRATEGY, build_cv_strategy_splits
from latewood.search.state import SearchState
from latewood.trees.bagging.auxiliary_forest import fit_auxiliary_forest
from latewood.trees.predictor import predict_forest

_MAX_FOREST_ROWS = 4000
_FOREST_TREE_COUNT = 12
_MAX_SCORED_ROWS = 4000
_MIN_DATASET_ROWS = 100
_MIN_TRAINING_ROWS = 30  # Of a strategy's split.
_MIN_HOLDOUT_ROWS = 10
_MIN_GOOD_CORRELATION = 0.6
_MIN_CORRELATION_GAIN = 0.3  # Over the default strategy, for another to be recommended.


class CVStrategyResult(msgspec.Struct, frozen=True):
    """How well one validation strategy agrees with the validation set.

    Attributes:
        name: The strategy's name.
        scores: The score of each reference model under this strategy.
        rank_correlation: Spearman's correlation between the models' errors here and on the validation set.
        relative_error_gap: The mean absolute difference of those errors, over the mean error on the validation set.
        suggested_argument: The `valid` argument that selects this strategy, or "" if there is none.
    """

    name: str
    scores: tuple[float, ...]
    rank_correlation: float
    relative_error_gap: float = msgspec.field(name="gap")
    suggested_argument: str = msgspec.field(name="option")


class CVStrategyComparison(Displayable, msgspec.Struct, frozen=True, dict=True):
    """The results of all validation strategies. It is empty if they were not compared.

    Attributes:
        metric: The name of the metric.
        model_names: The names of the reference models.
        validation_scores: Their scores on the validation set.
        strategies: The result of each strategy.
    """

    metric: str
    model_names: tuple[str, ...] = msgspec.field(default=(), name="models")
    validation_scores: tuple[float, ...] = msgspec.field(default=(), name="later")
    strategies: tuple[CVStrategyResult, ...] = msgspec.field(default=(), name="schemes")

    def to_findings(self) -> list[Finding]:
        """Return a note if the default strategy ranks models badly and another does much better."""
        default = next((strategy for strategy in self.strategies if strategy.name == DEFAULT_CV_STRATEGY), None)
        alternatives = [strategy for strategy in self.strategies if strategy.suggested_argument]
        if default is None or default.rank_correlation >= _MIN_GOOD_CORRELATION or not alternatives:
            return []
        best = max(alternatives, key=lambda strategy: (strategy.rank_correlation, -strategy.relative_error_gap))
        if best.rank_correlation < max(_MIN_GOOD_CORRELATION, default.rank_correlation + _MIN_CORRELATION_GAIN):
            return []
        message = (
            "Validating on the last period ranks models unlike the period after it (rank correlation "
            f'{default.rank_correlation:.2f}). "{best.name}" does better ({best.rank_correlation:.2f}): try '
            f"{best.suggested_argument}."
        )
        return [Finding("scheme", "note", message)]

    def to_frame(self) -> Any:
        """Return a frame with one row for each strategy."""
        rows = [(strategy.name, strategy.rank_correlation, strategy.relative_error_gap) for strategy in self.strategies]
        return build_frame_from_rows(self, ("scheme", "rank_correlation", "gap"), rows)

    def build_tables(self) -> list[TextTable]:
        rows = [
            (
                f"{strategy.name} (in use)" if strategy.name == DEFAULT_CV_STRATEGY else strategy.name,
                strategy.rank_correlation,
                f"{strategy.relative_error_gap:.0%}",
            )
            for strategy in self.strategies
        ]
        header = ("strategy", "rank correlation with later scores", "mean score difference")
        return [TextTable("Validation strategies", header, rows), TextTable.from_lines(self.to_findings())]

    def render_charts(self) -> list[str]:
        from latewood.display.plots.diagnostics import plot_cv_agreement

        if not self.strategies:
            return []
        scores_by_strategy = {strategy.name: strategy.scores for strategy in self.strategies}
        return [plot_cv_agreement(scores_by_strategy, self.validation_scores, self.metric).to_svg()]


def compare_cv_strategies(search: SearchState, group_columns: tuple[str, ...]) -> CVStrategyComparison:
    """Compare the validation strategies on the latest fold of `search`. The baselines group rows by `group_columns`.

    The result is empty if the rows are few or have no time.
    """
    fold = search.proxy_evaluator.folds[0]
    plan = search.plan
    metric = str(plan.metric)
    cache = fold.feature_cache
    dataset = cache.sample_dataset
    if not dataset.is_temporal or len(dataset) < _MIN_DATASET_ROWS:
        return CVStrategyComparison(metric)
    baseline_columns = dict.fromkeys(filter(None, (*group_columns, plan.target, plan.weight)))
    baseline_dataset = replace(dataset, frame=dataset.frame.select([dataset.frame[name] for name in baseline_columns]))

    def score_models(train_indices: np.ndarray, holdout: Dataset, holdout_matrix: np.ndarray) -> dict[str, float]:
        search.check_deadline()
        subset = slice(None, None, len(holdout) // _MAX_SCORED_ROWS + 1)
        predictions = predict_baselines(
            baseline_dataset[train_indices], holdout[subset], cache.target, metric, group_columns, uses_history=False
        )
        predictions |= _predict_reference_forests(cache, plan, train_indices, holdout_matrix[subset])
        y_true = cache.target.encode(holdout.frame[subset])
        scoring = cache.target.build_scoring_params(holdout.frame[subset])
        return {name: compute_score(metric, y_true, y_pred, scoring) for name, y_pred in predictions.items()}

    validation_scores = score_models(np.arange(len(dataset)), fold.validation_rows, fold.build_validation_matrix())
    validation_errors = np.array([convert_score_to_error(metric, score) for score in validation_scores.values()])
    strategies = []
    splits = build_cv_strategy_splits(dataset, fold.validation_rows, plan)
    for name, (train_indices, holdout_indices, valid_option) in splits.items():
        if len(train_indices) < _MIN_TRAINING_ROWS or len(holdout_indices) < _MIN_HOLDOUT_ROWS:
            continue
        holdout_matrix = cache.preprocessed_sample.feature_matrix[holdout_indices]
        scores = tuple(score_models(train_indices, baseline_dataset[holdout_indices], holdout_matrix).values())
        errors = np.array([convert_score_to_error(metric, score) for score in scores])
        correlation = compute_rank_correlation(errors, validation_errors)
        error_gap = float(np.abs(errors - validation_errors).sum() / (validation_errors.sum() or 1.0))
        argument = format_argument("valid", valid_option) if valid_option else ""
        strategies.append(CVStrategyResult(name, scores, correlation, error_gap, argument))
    return CVStrategyComparison(metric, tuple(validation_scores), tuple(validation_scores.values()), tuple(strategies))


def _predict_reference_forests(
    cache: FeatureCache, plan: Plan, train_indices: np.ndarray, holdout_matrix: np.ndarray
) -> dict[str, np.ndarray]:
    """Fit small forests to all of `train_indices` and to the most recent, and return their predictions by name."""
    y = cache.target.transform(cache.y_true, plan)
    output_transform = OutputTransform.from_target(plan, cache.target, cache.y_true[train_indices], _FOREST_TREE_COUNT)
    allowed_features = tuple(
        index for index, feature in enumerate(cache.preprocessor.features) if feature.role != "key"
    )
    recent_indices = train_indices[-int(RECENT_ROW_FRACTION * len(train_indices)) :]
    predictions = {}
    for name, row_indices in (("forest", train_indices), ("forest on recent rows", recent_indices)):
        sample_indices = row_indices[:: len(row_indices) // _MAX_FOREST_ROWS + 1]
        forest, _ = fit_auxiliary_forest(
            cache.preprocessed_sample.feature_matrix[sample_indices],
            y[sample_indices],
            cache.target.class_count,
            cache.executor,
            plan.seed,
            allowed_features,
            tree_count=_FOREST_TREE_COUNT,
        )
        # The link "shares" means that the trees predict values or class fractions directly, and not logits.
        forest_output = output_transform.apply_inverse_link(predict_forest(forest, holdout_matrix, 1), "shares")
        raw_predictions = output_transform.combine_predictions([1.0], [forest_output])
        predictions[name] = output_transform.inverse_transform_target(raw_predictions)
    return predictions
