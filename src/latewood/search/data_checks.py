"""Checks of the training and validation rows. Each returns findings (notes and warnings), and changes nothing."""

from dataclasses import replace

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import format_quoted_names
from latewood.core.findings import Finding
from latewood.core.metrics.scores import convert_score_to_error
from latewood.data.dataset import Dataset, concat_datasets, sort_by_time
from latewood.data.read_counts import ReadCounts
from latewood.data.sort_keys import compute_stratified_sort_keys, find_duplicate_groups
from latewood.features.cache import FeatureCache
from latewood.model_selection.cross_validation import FoldPredictions
from latewood.model_selection.splitters import Fold, build_rolling_folds
from latewood.relational.selection import detect_self_join_gain
from latewood.search.state import SearchState
from latewood.targets.base import Target
from latewood.targets.classification import ClassificationTarget
from latewood.targets.regression import RegressionTarget
from latewood.training.proxy import ProxyEvaluator

_MAX_CHECKED_ROWS = 300_000  # Of each set.
_MAX_UNSEEN_FRACTION = 0.05  # Of the validation rows, in a low-cardinality column.
_COMMON_TARGET_FRACTION = 0.05  # A target value that is more common, such as 0, matches by chance.
_MIN_DUPLICATE_FRACTION = 0.02  # Of the validation rows.
_MIN_ENTITY_CARDINALITY = 30
_MIN_ENTITY_R2 = 0.05  # Of predicting the target from the entity alone.
_MIN_NEW_ENTITY_ERROR_RATIO = 1.1  # The error for new entities, over that for seen ones, from which to warn.
_MAX_RESIDUAL_CLASSES = 4


def check_fold_data(fold: Fold, cache: FeatureCache, plan: Plan) -> list[Finding]:
    """Report duplicate rows, unparseable or unseen values, sentinel values and missing classes in `fold`.

    Args:
        fold: The training and validation sets.
        cache: Holds the encoders that were fitted to `fold.train`.
        plan: The resolved plan (model configuration), which names the inputs and the declared sentinel values.
    """
    validation_set = fold.valid[:_MAX_CHECKED_ROWS]
    dataset = concat_datasets([fold.train[-_MAX_CHECKED_ROWS:], validation_set])
    return [
        *_check_duplicate_rows(dataset, len(validation_set), plan),
        *_check_unencodable_values(cache, validation_set, dataset),
        *_check_sentinel_values(cache, plan),
        *_check_missing_classes(fold, cache.target),
    ]


def _check_duplicate_rows(dataset: Dataset, validation_count: int, plan: Plan) -> list[Finding]:
    """Warn if the last `validation_count` rows repeat earlier rows in their inputs and target.

    Rows can agree by chance. So matches count only if most rows that match on the inputs also match on the target, and
    if far fewer rows match after the validation targets are shifted to the next distinct value.
    """
    if not plan.inputs:  # Equal targets alone are no evidence of copies.
        return []
    frame = dataset.frame.select([dataset.frame[name] for name in (*plan.inputs, plan.target)])
    if not dataset.is_temporal or frame[plan.target].n_unique() < max(100, len(dataset) // 20):
        return []
    training_count = len(dataset) - validation_count
    target_ranks = frame[plan.target].rank("dense").to_numpy().astype(int)
    has_rare_target = np.bincount(target_ranks)[target_ranks[training_count:]] < _COMMON_TARGET_FRACTION * len(dataset)

    def count_matches(compared_frame: pl.DataFrame) -> int:
        matches_training_row = find_duplicate_groups(compared_frame, plan)[training_count:] < training_count
        return int((matches_training_row & has_rare_target).sum())

    match_count = count_matches(frame)
    shifted_ranks = target_ranks + (np.arange(len(dataset)) >= training_count)
    chance_match_count = count_matches(frame.with_columns(pl.Series(plan.target, shifted_ranks)))
    # If rows were sharded at random, the sample seldom holds both a row and its copy.
    scale = 1 if dataset.partitions.entity_column else dataset.sampling_factor
    duplicate_fraction = min(1.0, match_count * scale / validation_count)
    if duplicate_fraction < _MIN_DUPLICATE_FRACTION:
        return []
    input_match_count = count_matches(frame[:, :-1])  # Without the target, which is the last column.
    if match_count < max(min(scale, 10), 0.8 * input_match_count, 2 * chance_match_count):
        return []
    count_text = dataset.format_row_count(round(duplicate_fraction * validation_count))
    message = (
        f"{count_text} validation rows ({duplicate_fraction:.0%}) repeat a training row, target included, "
        "in all but its time. If they are the same records, the score is too good: remove the copies."
    )
    return [Finding("duplicates", "warning", message)]


def _check_unencodable_values(cache: FeatureCache, validation_set: Dataset, dataset: Dataset) -> list[Finding]:
    """Report unparseable values in `dataset`, and frequent unseen categories in `validation_set`.

    High-cardinality columns are skipped: new categories are normal there, and the model is trained for them.
    """
    counts = ReadCounts()
    for encoder in cache.preprocessor.column_encoders:
        if encoder.logical_type != "category":
            counts.invalid_value_counts[encoder.name] = encoder.count_unparsed_or_unseen(dataset.frame[encoder.name])
        elif encoder.name not in cache.preprocessor.first_seen_timestamps:
            unseen_count = encoder.count_unparsed_or_unseen(validation_set.frame[encoder.name])
            is_frequent = unseen_count > _MAX_UNSEEN_FRACTION * len(validation_set)
            counts.unseen_category_counts[encoder.name] = unseen_count if is_frequent else 0
    return counts.to_findings()


def _check_sentinel_values(cache: FeatureCache, plan: Plan) -> list[Finding]:
    """Report the sentinel values, such as -999, that were inferred and not declared in `plan.missing`."""
    columns_by_sentinel: dict[float, list[str]] = {}
    for encoder in sorted(cache.preprocessor.column_encoders, key=lambda encoder: encoder.name):
        if encoder.name not in plan.missing:
            for sentinel in encoder.sentinels:
                columns_by_sentinel.setdefault(sentinel, []).append(encoder.name)
    findings = []
    for sentinel, names in columns_by_sentinel.items():
        message = (
            f"{sentinel:g} in {format_quoted_names(names, 4)} looks like a sentinel value, and is read as missing."
        )
        findings.append(Finding("placeholder", "note", message, tuple(names)))
    return findings


def _check_missing_classes(fold: Fold, target: Target) -> list[Finding]:
    if not isinstance(target, ClassificationTarget):
        return []
    findings = []
    for set_name, dataset in (("training", fold.train), ("validation", fold.valid)):
        counts = np.bincount(target.encode(dataset.frame), minlength=target.class_count)
        missing_classes = [label for label, count in zip(target.classes, counts, strict=True) if not count]
        if missing_classes:
            message = (
                f"The {set_name} rows have no {format_quoted_names(missing_classes)}, so the score says little about "
                "it. Merge rare classes."
            )
            findings.append(Finding("missing-class", "warning", message, (target.name,)))
    return findings


def check_entity_overlap(search: SearchState, dataset: Dataset) -> list[Finding]:
    """Warn if a random split shares entities between its sets, and a split grouped by entity scores much worse.

    Args:
        search: Supplies the plan and its score on the random split.
        dataset: The training and validation rows. Rows that have a time are not checked.
    """
    plan = search.plan
    if dataset.is_temporal or plan.group:
        return []
    entity_columns = [
        key.column_names[0]
        for key in search.feature_cache.get_screening(plan).candidate_keys
        if len(key.column_names) == 1
        and key.cardinality >= _MIN_ENTITY_CARDINALITY
        and key.r2 > _MIN_ENTITY_R2
        and key.column_names[0] in plan.inputs
    ]
    if not entity_columns:
        return []
    column = entity_columns[0]
    metric = str(plan.metric)
    sort_keys = compute_stratified_sort_keys(dataset.frame, replace(plan, group=column))
    grouped_folds = build_rolling_folds(sort_by_time(replace(dataset, times=sort_keys)), plan, 1)
    evaluator = ProxyEvaluator(grouped_folds, search.proxy_evaluator.target, plan, search.proxy_evaluator.executor)
    seen_score = search.score_plan(plan)
    new_score = evaluator.backtest_plan(plan).score
    seen_error = convert_score_to_error(metric, seen_score)
    if convert_score_to_error(metric, new_score) < _MIN_NEW_ENTITY_ERROR_RATIO * seen_error:
        return []
    message = (
        f'The same "{column}" occurs on both sides of the split. The {metric} is about {seen_score:.3g} for one seen '
        f"before, and {new_score:.3g} for a new one. To predict for new ones, pass {format_argument('group', column)}."
    )
    return [Finding("repeated-entities", "warning", message, (column,))]


def check_self_join_gain(fold: FoldPredictions, target: Target, plan: Plan) -> list[Finding]:
    """Return a finding if features from other rows of the table would explain the residuals of `fold`.

    Args:
        fold: The out-of-sample predictions of one fold.
        target: Transforms the labels. Tasks other than regression and classification are not checked.
        plan: The plan that made the predictions.
    """
    if isinstance(target, RegressionTarget):
        residuals = (target.transform(fold.y_true, plan) - target.transform(fold.y_pred, plan))[None]
    elif isinstance(target, ClassificationTarget):
        is_true_class = fold.y_true[:, None] == np.arange(target.class_count)
        residuals = (is_true_class - fold.y_pred).T[:_MAX_RESIDUAL_CLASSES]
    else:
        return []
    return detect_self_join_gain(fold.dataset, residuals, plan)
