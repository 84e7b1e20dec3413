"""Scores a plan (a model configuration) on the validation rows, beside its training score and the baselines.

A proxy fit is a small, fast version of an ensemble member. A training row is *warm* if enough labels precede it for its
target encodings and lag features to resemble those of new rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.findings import Finding
from latewood.core.metrics.scores import HIGHER_IS_BETTER, compute_all_scores, compute_score, convert_score_to_error
from latewood.display.tables import Displayable, TextTable
from latewood.ensemble.learners.forest import ForestLearner
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.features.cache import FeatureCache
from latewood.model.predict import predict_outputs
from latewood.model.state import FittedModel
from latewood.model_selection.baselines import check_against_baselines, evaluate_baselines
from latewood.model_selection.cross_validation import CrossValidationResult, cross_validate
from latewood.model_selection.splitters import Fold
from latewood.relational.joined_dataset import detach_sample
from latewood.training.fit import FitResult, build_proxy_model, fit_model
from latewood.training.holdout_scoring import predict_holdout
from latewood.training.prepare import TrainingData
from latewood.training.proxy import ProxyEvaluator
from latewood.trees.forest import compute_median_depth

_MAX_SCORED_TRAINING_ROWS = 5000
_MAX_FOREST_VALIDATION_ROWS = 10_000
_COLD_START_FRACTION = 0.2  # The earliest training rows, whose features have few earlier labels to use.
_MIN_OOB_ROW_WEIGHT = 0.05  # Rows of lower weight are left out of the out-of-bag score.
_OVERFIT_ERROR_RATIO = 0.7  # A training error below this fraction of the held-out error counts as overfitting.


@dataclass(frozen=True, repr=False)
class ValidationScores(Displayable):
    """A model's scores. The field names are keys of `run.json` and of `--json`.

    Attributes:
        metric: The name of the metric of all scores but `scores`.
        score: The score on the validation rows.
        scores: The validation score by every metric that applies.
        baselines: The validation score of each baseline, by name.
        training: The score on a subsample of the training rows.
        out_of_bag: The out-of-bag score of the forest member alone, if there is one.
        forest_score: The validation score of that member alone.
        nodes: The total node count of all trees.
        median_depth: The median depth of a few trees of the first member that has trees.
        folds: The number of folds that were scored.
        beats_baselines: Whether the model is significantly better than the best baseline.
    """

    metric: str
    score: float
    scores: dict[str, float]
    baselines: dict[str, float]
    training: float
    out_of_bag: float | None
    forest_score: float | None
    nodes: int
    median_depth: float
    folds: int
    beats_baselines: bool

    def describe_generalization_gap(self) -> str:
        """Explain to the user what the gaps between the training, out-of-bag and validation scores mean."""
        training_error = convert_score_to_error(self.metric, self.training)
        if self.out_of_bag is None or self.forest_score is None:
            if training_error < _OVERFIT_ERROR_RATIO * convert_score_to_error(self.metric, self.score):
                return "The model fits its training rows far better than new ones; trust only the validation score."
            return "Training is not far better than validation, so the trees overfit little."
        oob_error = convert_score_to_error(self.metric, self.out_of_bag)
        validation_error = convert_score_to_error(self.metric, self.forest_score)
        overfitting_note = "Training is not far better than out of bag, so the trees overfit little."
        if training_error < _OVERFIT_ERROR_RATIO * oob_error:
            overfitting_note = (
                "Training is far better than out of bag: the trees overfit their own rows, as deep trees do, "
                "so ignore the training score."
            )
        return f"{overfitting_note} {_describe_oob_gap(oob_error, validation_error)}"

    def build_tables(self) -> list[TextTable]:
        rows: list[tuple[str, float]] = [("training rows", self.training)]
        if self.out_of_bag is not None:
            rows.append(("out of bag (forest)", self.out_of_bag))
        fold_suffix = f", {self.folds} folds" if self.folds > 1 else ""
        rows.append((f"validation{fold_suffix} (optimistic)", self.score))
        rows += [(f"baseline: {name}", score) for name, score in self.baselines.items()]
        direction = "higher" if self.metric in HIGHER_IS_BETTER else "lower"
        return [
            TextTable(f"Scores ({direction} is better)", ("on", self.metric), rows),
            TextTable.from_lines([self.describe_generalization_gap()]),
        ]


def _describe_oob_gap(oob_error: float, validation_error: float) -> str:
    if validation_error > 1.1 * oob_error:
        excess = "far" if validation_error > 5 * oob_error else f"{validation_error / oob_error - 1:.0%}"
        return f"The forest's validation error is {excess} above out of bag: it knows the past better than the future."
    if validation_error < 0.85 * oob_error:
        return (
            f"The forest's validation error is {1 - validation_error / oob_error:.0%} below out of bag: the validation "
            "rows are easier to predict than the training rows, so later errors may be higher."
        )
    return "Validation is not much worse than out of bag, so the forest generalizes."


@dataclass(frozen=True)
class PlanEvaluation:
    """The result of `evaluate_plan`.

    Attributes:
        validation_scores: The scores.
        fit_result: The model of the latest fold's training rows.
        backtest: The validation predictions.
        findings: A warning if the model does not beat the baselines.
    """

    validation_scores: ValidationScores
    fit_result: FitResult
    backtest: CrossValidationResult
    findings: list[Finding]

    def apply_plan_threshold(self, plan: Plan) -> "PlanEvaluation":
        """Return this evaluation with `plan` as the model's plan, and the accuracy recomputed under its threshold."""
        scoring = self.backtest.scoring.with_threshold(plan.threshold)
        accuracy = compute_score("accuracy", self.backtest.y_true, self.backtest.y_pred, scoring)
        scores = replace(self.validation_scores, scores=self.validation_scores.scores | {"accuracy": accuracy})
        model = msgspec.structs.replace(self.fit_result.model, plan=plan)
        return replace(self, validation_scores=scores, fit_result=replace(self.fit_result, model=model))


def evaluate_plan(
    folds: Sequence[Fold],
    plan: Plan,
    proxy_evaluator: ProxyEvaluator,
    group_columns: tuple[str, ...],
    deadline: Deadline,
    uses_full_fit: bool,
) -> PlanEvaluation:
    """Score `plan` on the latest fold or, under k-fold cross-validation, on all folds.

    Args:
        folds: The folds of `proxy_evaluator`, latest first.
        plan: The resolved plan.
        proxy_evaluator: Supplies proxy fits, which are small and fast versions of the members.
        group_columns: The columns by which the baselines group rows.
        deadline: If it is set, the proxy fits are scored instead of a full fit, regardless of `uses_full_fit`.
        uses_full_fit: Whether an ensemble of several members gets a full fit, which takes about as long as the final
            one. If False, its proxy fits are scored instead. A single member gets one in either case.
    """
    folds = folds[: proxy_evaluator.validation_fold_count]
    executor = proxy_evaluator.executor
    metric = str(plan.metric)
    uses_proxies = deadline.is_set or not (uses_full_fit or len(plan.resolve_members()) == 1)

    def fit_fold(index: int, fold: Fold) -> FitResult:
        if uses_proxies:
            return build_proxy_model(proxy_evaluator, index, plan, deadline)
        return fit_model(TrainingData(detach_sample(fold.train), plan), executor, proxy_evaluator)

    if uses_proxies:
        folds = [replace(fold, valid=proxy_evaluator.folds[index].validation_rows) for index, fold in enumerate(folds)]
    else:
        folds = subsample_validation_rows(folds)
    backtest, first_fit = cross_validate(fit_fold, folds, metric)
    baselines = evaluate_baselines(backtest, [fold.train for fold in folds], proxy_evaluator.target, group_columns)
    findings = check_against_baselines(backtest, baselines, "validation")

    model = first_fit.model
    stride = len(first_fit.feature_cache.sample_dataset) // _MAX_SCORED_TRAINING_ROWS + 1
    is_warm = _find_warm_rows(first_fit.feature_cache)
    oob_score, forest_score = _score_forest_member(first_fit, backtest, stride, is_warm)
    scores = ValidationScores(
        metric=metric,
        score=backtest.score,
        scores=compute_all_scores(backtest.y_true, backtest.y_pred, model.target.positive_index, backtest.scoring),
        baselines={name: baseline.score for name, baseline in baselines.items()},
        training=_score_training_rows(first_fit, plan, stride, is_warm),
        out_of_bag=oob_score,
        forest_score=forest_score,
        nodes=sum(member.predictor.node_count for member in model.members),
        median_depth=_estimate_median_depth(model),
        folds=len(folds),
        beats_baselines=not findings,
    )
    return PlanEvaluation(scores, first_fit, backtest, findings)


def _estimate_median_depth(model: FittedModel) -> float:
    """Return the median depth of the first five trees of the first member that has trees, or 0 if none has."""
    for member in model.members:
        if isinstance(member.predictor, TreePredictor):
            forest = member.predictor.forest
            return compute_median_depth(forest.slice_trees(0, min(5, forest.tree_count)))
    return 0.0


def subsample_validation_rows(folds: Sequence[Fold]) -> list[Fold]:
    """Return `folds` with at most `SEARCH_SETTINGS.max_eval_rows` validation rows each."""
    return [replace(fold, valid=fold.valid.subsample_rows(SEARCH_SETTINGS.max_eval_rows)) for fold in folds]


def _find_warm_rows(cache: FeatureCache) -> np.ndarray:
    """Return which training rows had enough earlier labels for their features to be like those of later rows."""
    is_warm = cache.as_of > np.quantile(cache.sample_dataset.times, _COLD_START_FRACTION)
    return is_warm if is_warm.mean() > _COLD_START_FRACTION else np.ones(len(is_warm), bool)


def _score_training_rows(fit_result: FitResult, plan: Plan, stride: int, is_warm: np.ndarray) -> float:
    """Score the model on every `stride`-th training row that is in the mask `is_warm` and has a positive weight."""
    model = fit_result.model
    cache = fit_result.feature_cache
    training_set = fit_result.member_specs[0].build_training_set(cache)
    row_indices = np.arange(0, len(cache.sample_dataset), stride)
    row_indices = row_indices[is_warm[row_indices]]
    if training_set.sample_weight is not None and training_set.sample_weight[row_indices].any():
        row_indices = row_indices[training_set.sample_weight[row_indices] > 0]
    y_pred = predict_outputs(model, training_set.inputs.select_rows(row_indices), cache.executor.thread_count)
    scoring = model.target.build_scoring_params(cache.sample_dataset.frame).with_threshold(plan.threshold)
    return compute_score(str(plan.metric), cache.y_true[row_indices], y_pred, scoring[row_indices])


def _score_forest_member(
    fit_result: FitResult, backtest: CrossValidationResult, stride: int, is_warm: np.ndarray
) -> tuple[float | None, float | None]:
    """Return the first member's out-of-bag score and its score on the first fold, or Nones if it is not a forest.

    The out-of-bag score is on every `stride`-th training row that is in the mask `is_warm`.
    """
    model = fit_result.model
    cache = fit_result.feature_cache
    spec = fit_result.member_specs[0]
    member = msgspec.structs.replace(model.members[0], weight=1.0)
    if not isinstance(spec.learner, ForestLearner) or not isinstance(member.predictor, TreePredictor):
        return None, None
    training_set = spec.build_training_set(cache)
    oob_scores = spec.learner.predict_oob(member.predictor.forest, training_set, spec.objective, stride)
    member.apply_base_margin(oob_scores, training_set.inputs.select_rows(slice(None, None, stride)))
    row_mask = ~np.isnan(oob_scores[:, 0]) & is_warm[::stride]
    if training_set.sample_weight is not None:
        row_mask &= training_set.sample_weight[::stride] > _MIN_OOB_ROW_WEIGHT
    if not row_mask.any():
        return None, None

    output_transform = msgspec.structs.replace(model.output_transform, calibration=None)
    raw_predictions = output_transform.compute_raw_predictions([member], [oob_scores[row_mask]])
    y_pred = output_transform.inverse_transform_target(raw_predictions)
    scoring = cache.target.build_scoring_params(cache.sample_dataset.frame).with_threshold(model.plan.threshold)
    oob_score = compute_score(backtest.metric, cache.y_true[::stride][row_mask], y_pred, scoring[::stride][row_mask])

    forest_model = msgspec.structs.replace(model, members=(member,), output_transform=output_transform, intervals=None)
    validation_set = backtest.folds[0].dataset.subsample_rows(_MAX_FOREST_VALIDATION_ROWS)
    predictions = predict_holdout(forest_model, validation_set, cache.executor.thread_count)
    return oob_score, CrossValidationResult(backtest.metric, (predictions,)).score
