"""Recursive feature elimination by permutation importance, as a stage of the search.

The search improves a plan, which is a model's configuration. It scores plans by proxy fits: small, fast versions of
their ensemble members. A member's *allowed* features are those that its trees may split on.
"""

from dataclasses import replace

import numpy as np

from latewood.core.config.plan import Plan
from latewood.core.deadline import Deadline
from latewood.core.metrics.scores import compute_mean_loss, get_surrogate_metric
from latewood.ensemble.learners.base import TreeLearner
from latewood.ensemble.learners.training_set import TrainingSet
from latewood.ensemble.member_spec import MemberSpec, resolve_member_specs
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.search.state import CandidatePlan, SearchState, SearchTrial
from latewood.trees.contributions import compute_permutation_effects

FEATURE_ELIMINATION_STAGE = "weak features"

_ELIMINATION_ROUNDS = 3
_MIN_PERMUTED_ROWS = 300
_MAX_PERMUTED_ROWS = 2000
_MAX_PERMUTED_ELEMENTS = 4_000_000  # Rows × features × outputs.


def drop_weak_features(search: SearchState) -> None:
    """Drop the least important quarter of the features repeatedly, and keep the best subset in `search` if it helps.

    Features are ranked again after each round, because correlated features share their importance.
    """
    if "drop_features" in search.fixed_settings or not isinstance(search.first_member_spec.learner, TreeLearner):
        return
    plan = search.plan
    feature_count = len(search.build_training_set().allowed_feature_indices)
    search.trials.append(SearchTrial(FEATURE_ELIMINATION_STAGE, "keep all", search.score_plan(plan), feature_count))
    candidates = []
    for _ in range(_ELIMINATION_ROUNDS):
        search.check_deadline()
        ranked_names = _rank_droppable_features(search, plan)
        dropped_names = ranked_names[: len(ranked_names) // 4]
        if not dropped_names:
            break
        plan = replace(plan, drop_features=(*plan.drop_features, *dropped_names))
        feature_count -= len(dropped_names)
        candidates.append(CandidatePlan(f"keep {feature_count}", plan, feature_count))
    search.try_candidates(FEATURE_ELIMINATION_STAGE, candidates)


def _rank_droppable_features(search: SearchState, plan: Plan) -> list[str]:
    """Return the names of the features that may be dropped, the least important first."""
    fold = search.proxy_evaluator.folds[0]
    proxy_spec = fold.make_proxy_spec(resolve_member_specs(plan, search.proxy_evaluator.target)[0])
    training_set = proxy_spec.build_training_set(fold.feature_cache)
    losses = _compute_permuted_losses(search, plan, proxy_spec, training_set)
    feature_indices = [training_set.allowed_feature_indices[index] for index in np.argsort(losses, kind="stable")]
    features = [training_set.pipeline.features[index] for index in feature_indices]
    # Permuting within one period cannot measure the importance of the time, so the drift stage tests that instead.
    protected_columns = {*plan.keep, *training_set.pipeline.preprocessor.time_columns}
    return [feature.name for feature in features if not protected_columns.issuperset(feature.source_columns)]


def _compute_permuted_losses(
    search: SearchState, plan: Plan, proxy_spec: MemberSpec, training_set: TrainingSet
) -> list[float]:
    """Fit `proxy_spec`, and return its loss on the latest fold with each allowed feature permuted in turn."""
    fold = search.proxy_evaluator.folds[0]
    executor = search.proxy_evaluator.executor
    member = proxy_spec.build_member(training_set, proxy_spec.fit_stages(training_set, executor, Deadline()))
    assert isinstance(member.predictor, TreePredictor)
    forest = member.predictor.forest
    allowed_count = len(training_set.allowed_feature_indices)

    rng = np.random.default_rng(plan.seed)
    affordable_row_count = _MAX_PERMUTED_ELEMENTS // (allowed_count * forest.output_count)
    row_limit = min(_MAX_PERMUTED_ROWS, max(_MIN_PERMUTED_ROWS, affordable_row_count))
    row_indices = np.sort(rng.permutation(len(fold.y_true))[:row_limit])
    inputs = fold.get_validation_inputs(training_set).select_rows(row_indices)

    # Each allowed feature is a group of its own. The trees never split on the others, so their group is arbitrary.
    feature_groups = np.zeros(forest.feature_count, np.int64)
    feature_groups[list(training_set.allowed_feature_indices)] = np.arange(allowed_count)
    score_changes = compute_permutation_effects(
        forest, inputs.feature_matrix, rng.permutation(len(row_indices)), feature_groups, executor.thread_count
    )
    permuted_scores = member.predict_scores(inputs, executor.thread_count)[:, None] + score_changes
    output_transform = fold.build_output_transform(proxy_spec)
    raw_predictions = output_transform.compute_raw_predictions([member], [permuted_scores])
    y_pred = output_transform.inverse_transform_target(raw_predictions)
    metric = get_surrogate_metric(str(plan.metric))
    return [
        compute_mean_loss(metric, fold.y_true[row_indices], y_pred[:, group], fold.scoring[row_indices])
        for group in range(allowed_count)
    ]
