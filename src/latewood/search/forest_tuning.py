"""Search stages that tune the random forest by coordinate descent: one hyperparameter at a time.

Each stage changes the plan (model configuration) in a `SearchState`. Its fields `feature_share`, `leaf`, `trees` and
`rows_per_tree` are scikit-learn's `max_features`, `min_samples_leaf`, `n_estimators` and `max_samples`.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.deadline import Deadline
from latewood.core.metrics.scores import compute_mean_loss, convert_loss_to_score
from latewood.ensemble.learners.forest import ForestLearner
from latewood.ensemble.predictors.trees import TreePredictor
from latewood.search.state import CandidatePlan, SearchDecision, SearchState, SearchTrial

_FEATURE_FRACTIONS = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
_MIN_LEAF_SIZES = (1, 3, 7, 15, 40, 100)
_MIN_LEAF_COUNT = 20  # A leaf size is tried only if the training rows could fill more leaves than this.
_TREE_COUNTS = (6, 12, 24, 48)
_PLATEAU_TOLERANCE = 0.01  # A tree count is on the plateau if its loss is within this fraction of the largest count's.
_MIN_TUNED_TREE_COUNT = 100
_MIN_LIMITED_TREE_COUNT = 32  # The cost limit never reduces the tree count below this.


def tune_feature_fraction(search: SearchState) -> None:
    """Tune `search.plan.feature_share`, from about sqrt(feature count) features per split upward."""
    feature_count = len(search.build_training_set().allowed_feature_indices)
    sqrt_fraction = round(feature_count**-0.5, 3)
    larger_fractions = [fraction for fraction in _FEATURE_FRACTIONS if fraction > 1.4 * sqrt_fraction]
    # Of fractions that give the same feature count, the last one is used, so the current value is always included.
    fractions = (*larger_fractions, sqrt_fraction, search.plan.feature_share)
    fraction_by_count = {max(1, round(fraction * feature_count)): fraction for fraction in fractions}
    _run_line_search(search, "feature fraction", "feature_share", sorted(fraction_by_count.values()))


def tune_min_samples_leaf(search: SearchState) -> None:
    """Tune `search.plan.leaf`, the minimum number of rows in a leaf."""
    row_count = len(search.feature_cache.sample_dataset)
    leaf_sizes = {search.plan.leaf, *(size for size in _MIN_LEAF_SIZES if _MIN_LEAF_COUNT * size < row_count)}
    _run_line_search(search, "leaf size", "leaf", sorted(leaf_sizes))


def _run_line_search(search: SearchState, stage: str, setting: str, values: Sequence[float]) -> None:
    """Step through the sorted `values` of `setting` while the score improves, then try all that were visited.

    The steps go upward from the current value, and downward only if that brought no gain.
    """
    if setting in search.fixed_settings:
        return
    start_index = values.index(getattr(search.plan, setting))
    start_value = values[start_index]
    search.trials.append(SearchTrial(stage, f"{start_value:g}", search.score_plan(search.plan), start_value))
    candidates = []
    for path in (values[start_index + 1 :], values[:start_index][::-1]):
        best_gain = 0.0
        for value in path:
            plan = search.plan.but(**{setting: value})
            candidates.append(CandidatePlan(f"{value:g}", plan, value))
            gain = search.compute_gains([plan], search.proxy_evaluator.validation_fold_count)[0].mean
            if gain < best_gain + search.seed_noise / 2:
                break
            best_gain = gain
        if best_gain:
            break
    search.try_candidates(stage, candidates)


def tune_tree_count(search: SearchState) -> None:
    """Set `search.plan.trees` to three times the count at which the validation loss plateaus, or to a minimum."""
    if "trees" in search.fixed_settings or not isinstance(search.first_member_spec.learner, ForestLearner):
        return
    search.check_deadline()
    metric = str(search.plan.metric)
    loss_by_count = _compute_loss_by_tree_count(search)
    for tree_count, loss in loss_by_count.items():
        search.trials.append(SearchTrial("trees", str(tree_count), convert_loss_to_score(metric, loss), tree_count))
    plateau_loss = (1 + _PLATEAU_TOLERANCE) * loss_by_count[_TREE_COUNTS[-1]]
    plateau_count = next(tree_count for tree_count, loss in loss_by_count.items() if loss <= plateau_loss)
    score_before = search.score_plan(search.plan)
    score_after = search.trials[-1].score
    search.plan = replace(search.plan, trees=max(_MIN_TUNED_TREE_COUNT, 3 * plateau_count))
    search.decisions.append(SearchDecision("trees", f"converges by {plateau_count}", True, score_before, score_after))


def _compute_loss_by_tree_count(search: SearchState) -> dict[int, float]:
    """Fit one forest on the latest fold, and return the validation loss of its first n trees for each n tried."""
    fold = search.proxy_evaluator.folds[0]
    executor = search.proxy_evaluator.executor
    spec = fold.make_proxy_spec(search.first_member_spec)
    spec = replace(spec, learner=spec.learner.scale_iterations(_TREE_COUNTS[-1] / spec.learner.iteration_count))
    training_set = spec.build_training_set(fold.feature_cache)
    member = spec.build_member(training_set, spec.fit_stages(training_set, executor, Deadline()))
    assert isinstance(member.predictor, TreePredictor)
    output_transform = fold.build_output_transform(spec)
    inputs = fold.get_validation_inputs(training_set)
    loss_by_count = {}
    for tree_count in _TREE_COUNTS:
        forest = member.predictor.forest.slice_trees(0, tree_count)._replace(divisor=float(tree_count))
        truncated_member = msgspec.structs.replace(member, predictor=TreePredictor(forest, is_boosted=False))
        scores = truncated_member.predict_scores(inputs, executor.thread_count)
        raw_predictions = output_transform.compute_raw_predictions([truncated_member], [scores])
        y_pred = output_transform.inverse_transform_target(raw_predictions)
        loss_by_count[tree_count] = compute_mean_loss(str(search.plan.metric), fold.y_true, y_pred, fold.scoring)
    return loss_by_count


def set_forest_size_limits(search: SearchState, row_count: int) -> None:
    """Limit the trees of `search.plan` by the cost of a fit on `row_count` rows, and their rows by the model size."""
    plan = search.plan
    class_count = search.proxy_evaluator.target.class_count
    feature_count = len(search.build_training_set().allowed_feature_indices)
    cost_per_tree = max(1, class_count // 8, feature_count // 100) * min(plan.rows_per_tree, row_count)
    max_tree_count = max(_MIN_LIMITED_TREE_COUNT, int(SEARCH_SETTINGS.max_forest_cost / cost_per_tree))
    tree_count = min(plan.trees, max_tree_count)
    bytes_per_leaf = 24 + 8 * max(class_count, 1)  # A leaf stores a probability for every class.
    bytes_per_row = tree_count * bytes_per_leaf / (plan.leaf + 1)
    rows_per_tree = min(plan.rows_per_tree, int(SEARCH_SETTINGS.max_forest_bytes / bytes_per_row))
    search.apply_settings({"trees": tree_count, "rows_per_tree": rows_per_tree})
