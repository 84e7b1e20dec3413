"""Cross-validation by proxy fits: low-fidelity versions of ensemble members, cheap enough to fit by the dozen.

A proxy is fitted on a subsample, as a forest of few trees or a booster with a high learning rate. Each fold fits its
own preprocessor and features. Predictions are cached by member and fold, so a plan (a model configuration) costs only
the members that no earlier plan had. A booster is fitted in stages of several rounds, and the predictions after each
stage allow early stopping afterward.

Folds are ordered latest first. A `fold_limit` selects that many of them, and None selects all. The *validation folds*
are those that give the reported validation score: the latest one, or all of them under k-fold.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline, get_timer_seconds
from latewood.core.executor import Executor
from latewood.core.metrics.scores import compute_mean_loss, get_surrogate_metric
from latewood.data.dataset import Dataset
from latewood.ensemble.learners.base import FitStage
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.member import EnsembleMember
from latewood.ensemble.member_spec import MemberSpec, resolve_member_specs
from latewood.ensemble.output_transform import OutputTransform
from latewood.features.cache import CacheKey, FeatureCache
from latewood.features.pipeline import FeaturePipeline, ModelInputs
from latewood.model_selection.cross_validation import CrossValidationResult, FoldPredictions, compute_fold_weights
from latewood.model_selection.splitters import Fold
from latewood.preprocessing.preprocessor import PreprocessedRows
from latewood.targets.base import Target
from latewood.targets.outliers import winsorize_target

_UNCONVERGED_EXTENSION = 2.0  # How much longer than its proxy a booster may run, if the proxy's last stage was best.
_DEFAULT_TOTAL_STEP_SIZE = 10.0  # Rounds × learning rate, such as 100 rounds at 0.1.

_VALIDATION_ROWS_KEY = CacheKey[tuple[PreprocessedRows, np.ndarray]]("validation rows")
_VALIDATION_INPUTS_KEY = CacheKey[ModelInputs]("validation inputs")


class ProxyFitResult(NamedTuple):
    """One member's proxy fit on one fold. A learner that is not sequential, such as a forest, has one stage.

    Attributes:
        stage_fractions: Shape (stage_count,). The fraction of the iterations that are complete after each stage.
        staged_predictions: The validation predictions after each stage (axis 0), on the transformed target's scale.
        stages: The fitted stages of a booster on a validation fold. Otherwise empty, to save memory.
        seconds_per_cost_unit: The measured thread-seconds per unit of `Learner.estimate_cost`.
    """

    stage_fractions: np.ndarray
    staged_predictions: np.ndarray
    stages: list[FitStage]
    seconds_per_cost_unit: float


class ProxyFold:
    """One fold, subsampled for proxy fits.

    Attributes:
        feature_cache: The training rows and their features.
        validation_rows: A subsample of the fold's validation set.
        y_true: Its encoded targets, winsorized so that one outlier cannot decide every comparison of two plans.
        scoring: Its row weights and metric parameters.
    """

    def __init__(self, fold: Fold, target: Target, plan: Plan, executor: Executor, fidelity: float) -> None:
        min_row_limit, max_row_limit = SEARCH_SETTINGS.proxy_row_bounds
        affordable_row_count = SEARCH_SETTINGS.max_proxy_elements // fold.train.frame.width
        row_limit = max(int(fidelity * np.clip(affordable_row_count, min_row_limit, max_row_limit)), min_row_limit)
        validation_row_limit = int(fidelity**0.5 * SEARCH_SETTINGS.max_proxy_eval_rows)
        # The cost of a row grows with the class count.
        row_limit //= max(1, target.class_count // 4)
        validation_row_limit //= max(1, target.class_count // 10)

        self.feature_cache = FeatureCache(fold.train, target, plan, executor, row_limit)
        self.validation_rows: Dataset = fold.valid.subsample_rows(validation_row_limit)
        winsorized_rows = winsorize_target(self.validation_rows, plan, reference_dataset=self.feature_cache.dataset)
        self.y_true = target.encode(winsorized_rows.frame)
        self.scoring = target.build_scoring_params(self.validation_rows.frame)

    def get_validation_inputs(self, training_set: TrainingSet) -> ModelInputs:
        """Return the validation rows as transformed by the pipeline of `training_set`. The result is cached."""
        cache = self.feature_cache
        encoder = cache.build_row_encoder(training_set.pipeline)
        thread_count = cache.executor.thread_count
        preprocessed = cache.get_or_compute(
            _VALIDATION_ROWS_KEY, (), lambda: encoder.preprocess_frame(self.validation_rows.frame, thread_count)
        )
        return cache.get_or_compute(
            _VALIDATION_INPUTS_KEY,
            training_set.cache_key,
            lambda: training_set.pipeline.transform(*preprocessed, thread_count),
        )

    def build_validation_matrix(self) -> np.ndarray:
        """Return the preprocessor's features of the validation rows, without those of any transformer."""
        encoder = self.feature_cache.build_row_encoder(FeaturePipeline(self.feature_cache.preprocessor))
        preprocessed_rows, _ = encoder.preprocess_frame(self.validation_rows.frame)
        return preprocessed_rows.feature_matrix

    def make_proxy_spec(self, spec: MemberSpec) -> MemberSpec:
        """Return the proxy of `spec` for this fold's row count."""
        return spec.to_proxy(len(self.feature_cache.sample_dataset))

    def build_output_transform(self, spec: MemberSpec) -> OutputTransform:
        """Return the uncalibrated transform from the scores of `spec` to predictions."""
        cache = self.feature_cache
        return OutputTransform.from_target(spec.plan, cache.target, cache.y_true, spec.learner.iteration_count)

    def fit_and_predict(
        self, proxy_spec: MemberSpec, executor: Executor, deadline: Deadline, keeps_stages: bool
    ) -> ProxyFitResult:
        """Fit `proxy_spec` to the training rows, and predict the validation rows after each stage.

        Args:
            proxy_spec: A result of `make_proxy_spec`.
            executor: Supplies the threads.
            deadline: Aborts the fit when it passes.
            keeps_stages: Whether the result includes a booster's trees.
        """
        learner = proxy_spec.learner
        training_set = proxy_spec.build_training_set(self.feature_cache)
        inputs = self.get_validation_inputs(training_set)
        learner.prepare_matrix(training_set)  # Members share this work, so it is not timed as part of the fit.
        start_seconds = get_timer_seconds()
        stages = proxy_spec.fit_stages(training_set, executor, deadline)
        thread_seconds = get_timer_seconds() - start_seconds
        if not learner.is_sequential:
            thread_seconds *= executor.thread_count
            stages = [FitStage(proxy_spec.build_member(training_set, stages).predictor, 1.0)]
        scores = np.cumsum([stage.predictor.predict_raw(inputs, executor.thread_count) for stage in stages], axis=0)
        proxy_spec.build_member(training_set, stages[:1]).apply_base_margin(scores, inputs)
        link = learner.get_link(proxy_spec.objective)
        return ProxyFitResult(
            stage_fractions=np.array([stage.completed_fraction for stage in stages]),
            staged_predictions=self.build_output_transform(proxy_spec).apply_inverse_link(scores, link),
            stages=stages if keeps_stages and learner.is_sequential else [],
            seconds_per_cost_unit=thread_seconds / learner.estimate_cost(len(training_set.targets)),
        )


class _ProxyTask(NamedTuple):
    proxy_spec: MemberSpec
    fold_index: int
    keeps_stages: bool
    thread_count: int


def _run_proxy_task(folds: Sequence[ProxyFold], deadline: Deadline, task: _ProxyTask) -> ProxyFitResult:
    fold = folds[task.fold_index]
    return fold.fit_and_predict(task.proxy_spec, Executor(task.thread_count), deadline, task.keeps_stages)


class _EarlyStoppedMember(NamedTuple):
    iteration_fraction: float  # Of the full member's iterations. It may exceed 1.
    predictions_by_fold: list[np.ndarray]


class ProxyEvaluator:
    """Cross-validates plans by cached proxy fits.

    Args:
        folds: The folds, latest first.
        target: Encodes the labels of all folds.
        plan: The resolved plan, by which each fold's preprocessor is fitted.
        executor: Runs the proxy fits in parallel.
        fidelity: The fraction of their default row count on which proxies are fitted.
    """

    def __init__(
        self, folds: Sequence[Fold], target: Target, plan: Plan, executor: Executor, fidelity: float = 1.0
    ) -> None:
        self.folds = [ProxyFold(fold, target, plan, executor, fidelity) for fold in folds]
        self.target = target
        self.executor = executor
        self.is_temporal = folds[0].train.is_temporal
        self._proxy_fits: dict[tuple[str, int], ProxyFitResult] = {}  # By the proxy's cache key and the fold index.
        self._best_stages: dict[tuple[str, int], int] = {}  # By the proxy's cache key and the fold count.
        self._abort_signal = Deadline()  # Expired to stop the fits that are running.

    @property
    def validation_fold_count(self) -> int:
        """The number of folds that give the validation score: all under k-fold, else only the latest."""
        is_k_fold = len(self.folds) > SEARCH_SETTINGS.fold_count
        return len(self.folds) if is_k_fold else 1

    def fit_plans(self, plans: Sequence[Plan], fold_limit: int | None = None, deadline: Deadline | None = None) -> None:
        """Fit and cache the missing proxies of `plans`, in one parallel batch.

        Args:
            plans: Resolved plans.
            fold_limit: The number of folds to fit, or None for all.
            deadline: Once it passes, the remaining fits are abandoned, so some of `plans` may stay uncached. None sets
                no limit.
        """
        specs = [spec for plan in plans for spec in resolve_member_specs(plan, self.target)]
        missing_specs = {}
        for spec in specs:
            for fold_index, fold in enumerate(self.folds[:fold_limit]):
                proxy_spec = fold.make_proxy_spec(spec)
                key = (proxy_spec.cache_key, fold_index)
                if key not in self._proxy_fits:
                    missing_specs[key] = proxy_spec
        thread_count = max(1, self.executor.thread_count // max(1, len(missing_specs)))
        tasks = [
            _ProxyTask(proxy_spec, fold_index, fold_index < self.validation_fold_count, thread_count)
            for (_, fold_index), proxy_spec in missing_specs.items()
        ]
        results = self.executor.map_tasks(
            _run_proxy_task, (self.folds, self._abort_signal), tasks, on_abort=self._abort_signal.expire
        )
        try:
            for key, result in zip(missing_specs, results, strict=True):
                self._proxy_fits[key] = result
                if deadline and deadline.has_passed:
                    break
        finally:
            results.close()
            if self._abort_signal.has_passed:
                self._abort_signal = Deadline()

    def is_plan_cached(self, plan: Plan, fold_limit: int | None = None) -> bool:
        """Return whether every member of `plan` has a proxy fit on each fold that `fold_limit` selects."""
        return all(
            (fold.make_proxy_spec(spec).cache_key, fold_index) in self._proxy_fits
            for spec in resolve_member_specs(plan, self.target)
            for fold_index, fold in enumerate(self.folds[:fold_limit])
        )

    def get_fold_limit(self, plan: Plan, deadline: Deadline) -> int | None:
        """Return the validation fold count if `deadline` is set and `plan` is not cached. Otherwise return None."""
        return self.validation_fold_count if deadline.is_set and not self.is_plan_cached(plan) else None

    def backtest_plan(self, plan: Plan, fold_limit: int | None = None) -> CrossValidationResult:
        """Cross-validate the proxies of `plan` on the folds that `fold_limit` selects, fitting any that are missing.

        Each booster stops at the stage that is best on those folds.
        """
        self.fit_plans([plan], fold_limit)
        specs = resolve_member_specs(plan, self.target)
        folds = self.folds[:fold_limit]
        members = [self._apply_early_stopping(spec, folds) for spec in specs]
        weights = [spec.weight for spec in specs]
        fold_predictions = []
        for fold_index, fold in enumerate(folds):
            member_predictions = tuple(member.predictions_by_fold[fold_index] for member in members)
            output_transform = fold.build_output_transform(specs[0])
            raw_predictions = output_transform.combine_predictions(weights, member_predictions)
            y_pred = output_transform.inverse_transform_target(raw_predictions)
            fold_predictions.append(
                FoldPredictions(fold.validation_rows, fold.y_true, y_pred, member_predictions, scoring=fold.scoring)
            )
        iteration_fractions = tuple(member.iteration_fraction for member in members)
        return CrossValidationResult(str(plan.metric), tuple(fold_predictions), iteration_fractions)

    def get_proxy_fit(self, spec: MemberSpec, fold_index: int) -> ProxyFitResult:
        """Return the cached proxy fit of `spec` on the fold `fold_index`. Raise `KeyError` if there is none.

        The iterations of the learner may have been rescaled since the fit.
        """
        original_spec = replace(spec, learner=type(spec.learner).from_plan(spec.plan))
        return self._proxy_fits[self.folds[fold_index].make_proxy_spec(original_spec).cache_key, fold_index]

    def build_proxy_member(self, spec: MemberSpec, fold_index: int, fold_limit: int | None) -> EnsembleMember:
        """Return the proxy of `spec` on one fold as an ensemble member.

        Args:
            spec: A member whose proxies are cached.
            fold_index: A validation fold. Only those store their boosters' trees.
            fold_limit: Selects the folds by which a booster is early-stopped.
        """
        fold = self.folds[fold_index]
        proxy_spec = fold.make_proxy_spec(spec)
        stages = self.get_proxy_fit(spec, fold_index).stages
        if not stages:  # Only boosters are stored, so other learners are refitted.
            return proxy_spec.fit(fold.feature_cache, self.executor, Deadline()).member
        training_set = proxy_spec.build_training_set(fold.feature_cache)
        best_stage = self._find_best_stage(spec, self.folds[:fold_limit])
        return proxy_spec.build_member(training_set, stages[: best_stage + 1])

    def _find_best_stage(self, spec: MemberSpec, folds: Sequence[ProxyFold]) -> int:
        """Return the index of the stage with the least weighted mean loss, relative to each fold's best."""
        key = (folds[0].make_proxy_spec(spec).cache_key, len(folds))
        if key in self._best_stages:
            return self._best_stages[key]
        metric = get_surrogate_metric(str(spec.plan.metric))
        output_transform = folds[0].build_output_transform(spec)

        def compute_stage_losses(fold_index: int, fold: ProxyFold) -> list[float]:
            return [
                compute_mean_loss(metric, fold.y_true, output_transform.inverse_transform_target(raw), fold.scoring)
                for raw in self.get_proxy_fit(spec, fold_index).staged_predictions
            ]

        losses = np.array([compute_stage_losses(fold_index, fold) for fold_index, fold in enumerate(folds)])
        relative_losses = losses / np.maximum(losses.min(axis=1, keepdims=True), 1e-300)
        self._best_stages[key] = int(np.argmin(compute_fold_weights(len(folds), self.is_temporal) @ relative_losses))
        return self._best_stages[key]

    def _apply_early_stopping(self, spec: MemberSpec, folds: Sequence[ProxyFold]) -> _EarlyStoppedMember:
        proxy_fits = [self.get_proxy_fit(spec, fold_index) for fold_index in range(len(folds))]
        if not spec.learner.is_sequential:
            return _EarlyStoppedMember(1.0, [proxy_fit.staged_predictions[0] for proxy_fit in proxy_fits])
        best_stage = self._find_best_stage(spec, folds)
        stage_fractions = proxy_fits[0].stage_fractions
        is_last_stage = best_stage == len(stage_fractions) - 1
        proxy_fraction = _UNCONVERGED_EXTENSION if is_last_stage else float(stage_fractions[best_stage])
        # The proxy has another learning rate, so the stopping point transfers as rounds × learning rate.
        best_step_size = proxy_fraction * folds[0].make_proxy_spec(spec).learner.total_step_size
        predictions = [proxy_fit.staged_predictions[best_stage] for proxy_fit in proxy_fits]
        return _EarlyStoppedMember(best_step_size / spec.learner.total_step_size, predictions)

    def build_early_stopped_specs(self, plan: Plan, row_count: int, fold_limit: int | None = None) -> list[MemberSpec]:
        """Return the members of `plan`, with their boosting rounds set for a full fit on `row_count` rows.

        The rounds that were best for the proxies grow with the square root of the row count, up to the plan's maximum.

        Args:
            plan: The resolved plan.
            row_count: The number of training rows of the full fit.
            fold_limit: Selects the folds on which the best rounds are found.
        """
        specs = resolve_member_specs(plan, self.target)
        if not any(spec.learner.is_sequential for spec in specs):
            return specs
        proxy_row_count = np.mean([len(fold.feature_cache.sample_dataset) for fold in self.folds[:fold_limit]])
        growth = max(math.sqrt(row_count / proxy_row_count), 1.0)
        best_fractions = self.backtest_plan(plan, fold_limit).best_iteration_fractions
        fractions = [min(1.0, fraction * growth) for fraction in best_fractions]
        train_set = self.folds[0].feature_cache.dataset
        if plan.gap_days and 2 * len(train_set) * train_set.sampling_factor < row_count:
            # Delayed labels leave the folds too few training rows for reliable early stopping.
            min_fractions = [min(1.0, _DEFAULT_TOTAL_STEP_SIZE / spec.learner.total_step_size) for spec in specs]
            fractions = list(map(max, fractions, min_fractions))
        return [
            replace(spec, learner=spec.learner.scale_iterations(fraction, spec.weight))
            for spec, fraction in zip(specs, fractions, strict=True)
        ]
