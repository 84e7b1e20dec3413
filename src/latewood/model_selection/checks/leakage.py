"""Detection of target leakage: input columns that reveal the target, and so make validation scores meaningless.

Training stops if a column alone nearly determines the target, if a few columns give it by an exact formula, or if a
column reveals it on a subset of the rows. A column's score is the fraction of the target's variance that it explains
alone (R²), on ranks for a numeric target. `Plan.keep` exempts a column.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from latewood.core.arguments import format_argument
from latewood.core.config.plan import Plan
from latewood.core.errors import LatewoodError, format_quoted_names
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.metrics.scores import compute_average_ranks, compute_rank_correlation
from latewood.data.dataset import Dataset
from latewood.data.timeseries.panel import find_panel, hash_series
from latewood.features.cache import FeatureCache
from latewood.model_selection.checks.exact_formulas import find_factors, find_summands
from latewood.targets.registry import fit_target

_MAX_ROWS = 20_000  # Bounds the cost. A leak is evident from a sample.
_ERROR_SCORE = 0.99  # A legitimate predictor hardly ever explains this much alone.
_WARNING_SCORE = 0.95  # A strong legitimate predictor may.
_MIN_SERIES_SCORE = 0.9  # If the series explain this much, any column that follows their levels resembles a leak.
_MAX_ATTRIBUTE_CHANGE_RATIO = 0.02  # Changes of a column within series, per change of the target.
_TIME_PROXY_CORRELATION = 0.98  # Above this rank correlation with time, a column matches any trending target.
_MIN_ROWS = 30  # A column could match the target on fewer rows by chance.
# A marker is a subset of rows that nearly coincides with one class. It must reach one of these pairs of recall and
# precision. A real risk factor can be nearly pure, but it then covers little of the class.
_MARKER_BOUNDS = ((0.35, 0.999), (0.45, 0.95), (0.9, 0.85))
_MAX_FALSE_POSITIVE_RATE = 0.02  # A column that is recorded after the outcome is rarely set for other classes.


@dataclass
class _ColumnScreening:
    """The results of testing each input column alone.

    Attributes:
        scores: By column, the highest R² of its features.
        partial_leaks: The columns that reveal the target on a subset of the rows.
        marker_words: By text column, the name of a word feature that nearly decides one class.
        numeric_columns: By column, the shuffled values that are candidates for an exact formula.
        feature_indices: The features that were scored, except proxies for time.
    """

    scores: dict[str, float] = field(default_factory=dict)
    partial_leaks: list[str] = field(default_factory=list)
    marker_words: dict[str, str] = field(default_factory=dict)
    numeric_columns: dict[str, np.ndarray] = field(default_factory=dict)
    feature_indices: list[int] = field(default_factory=list)


def check_target_leakage(dataset: Dataset, plan: Plan, executor: Executor) -> list[Finding]:
    """Check the input columns for target leakage.

    Args:
        dataset: Labeled rows in time order.
        plan: A resolved plan. Its `inputs` are checked, except those in `keep`.
        executor: Supplies the threads.

    Returns:
        A warning for each column that is suspicious, but may be a legitimate predictor.

    Raises:
        LatewoodError: If columns nearly determine the target.
    """
    findings = _check_dataset(dataset, plan, executor)
    if plan.absent == "zero":  # Added zeros repeat the previous row's values, which hides a function of the target.
        nonzero_indices = np.flatnonzero(dataset.frame[plan.target].to_numpy())
        findings += _check_dataset(dataset[nonzero_indices], plan, executor)
    return list({finding.columns: finding for finding in findings}.values())


def _check_dataset(dataset: Dataset, plan: Plan, executor: Executor) -> list[Finding]:
    sample = _sample_distinct_rows(dataset)
    if sample.frame[plan.target].n_unique() < 2:
        return []
    cache = FeatureCache(sample, fit_target(sample, plan), plan, executor, _MAX_ROWS)
    permutation = np.random.default_rng(0).permutation(len(sample))
    screening = _screen_columns(cache, plan, permutation)
    if screening.partial_leaks or max(screening.scores.values(), default=0.0) >= _WARNING_SCORE:
        entity = _find_entity(dataset, plan)
        screening.scores |= _compute_scores_within_series(cache, entity, screening.feature_indices, screening.scores)
        screening.partial_leaks = [name for name in screening.partial_leaks if name not in entity]
    _raise_for_leaks(screening, cache.y_true[permutation], plan)
    return _build_warnings(screening, plan)


def _sample_distinct_rows(dataset: Dataset) -> Dataset:
    """Return up to `_MAX_ROWS` evenly spaced rows, deduplicated unless that leaves very few."""
    sample = dataset[:: len(dataset) // _MAX_ROWS + 1]
    # Duplicates predict each other in a leave-one-out score, so any id would resemble a leak.
    _, distinct_indices = np.unique(sample.frame.hash_rows().to_numpy(), return_index=True)
    return sample[np.sort(distinct_indices)] if len(distinct_indices) > len(sample) // 20 + 30 else sample


def _screen_columns(cache: FeatureCache, plan: Plan, permutation: np.ndarray) -> _ColumnScreening:
    """Test each preprocessed feature of `cache` alone, with the rows in the order `permutation`."""
    class_count = cache.target.class_count  # 0 for regression.
    feature_matrix = cache.preprocessed_sample.feature_matrix
    y_true = cache.y_true[permutation]
    target = y_true if class_count else compute_average_ranks(y_true)
    screening = _ColumnScreening()
    scores = screening.scores
    for index, feature in enumerate(cache.preprocessor.features):
        name = feature.source_columns[0]
        if feature.role == "key" or name not in plan.inputs:
            continue
        values = feature_matrix[permutation, index]
        is_numeric_regressor = feature.role == "number" and not class_count
        if abs(cache.time_correlations[index]) > _TIME_PROXY_CORRELATION:
            if is_numeric_regressor and name not in plan.time:
                score = _compute_detrended_r2(feature_matrix[:, index], cache.y_true, cache.sample_dataset.times)
                scores[name] = max(score, scores.get(name, 0.0))
                screening.numeric_columns.setdefault(name, values)
            continue
        screening.feature_indices.append(index)
        score = _compute_univariate_r2(values, target, class_count, is_categorical=feature.role == "code")
        scores[name] = max(score, scores.get(name, 0.0))
        # In legitimate text too, one word may nearly decide the class, so only a nearly pure one is an error.
        is_word = feature.part.startswith("has ")
        if _is_partial_leak(values, y_true, class_count, _MARKER_BOUNDS[:1] if is_word else _MARKER_BOUNDS):
            screening.partial_leaks.append(name)
        elif is_word and _is_partial_leak(values, y_true, class_count, _MARKER_BOUNDS):
            screening.marker_words.setdefault(name, feature.name)
        if is_numeric_regressor:
            screening.numeric_columns.setdefault(name, values)
    return screening


def _raise_for_leaks(screening: _ColumnScreening, y_true: np.ndarray, plan: Plan) -> None:
    """Raise a LatewoodError that names every leaking column. `y_true` is shuffled as the screened columns are."""
    full_leaks = [name for name, score in screening.scores.items() if score >= _ERROR_SCORE]
    candidates = {name: values for name, values in screening.numeric_columns.items() if name not in full_leaks}
    summands = find_summands(candidates, y_true)
    factors = find_factors(candidates, y_true)
    reported_names = full_leaks + summands + factors
    partial_leaks = [name for name in dict.fromkeys(screening.partial_leaks) if name not in reported_names]
    names_by_problem = {
        f'all but determines "{plan.target}"': full_leaks,
        f'add up to "{plan.target}"': sorted(summands),
        f'multiply or divide to "{plan.target}"': sorted(factors),
        f'gives "{plan.target}" away on some rows': partial_leaks,
    }
    problems = []
    source_names = []
    for problem, names in names_by_problem.items():
        if leaking_names := _exclude_exempt_columns(names, plan):
            problems.append(f"{format_quoted_names(leaking_names)} {problem}")
            source_names += [plan.get_source_name(name) for name in leaking_names]
    if not problems:
        return
    source_names = list(dict.fromkeys(source_names))
    option_value = source_names[0] if len(source_names) == 1 else source_names
    raise LatewoodError(
        f"{'; '.join(problems)}, so the score would be too good to be true. [target-leak]",
        f"If that is recorded after the outcome, pass {format_argument('drop', option_value)}. "
        f"If it is known when you predict, pass {format_argument('keep', option_value)}.",
    )


def _build_warnings(screening: _ColumnScreening, plan: Plan) -> list[Finding]:
    """Return a warning for each column that has a marker word or a suspiciously high score."""
    reasons = {name: f'"{word}" nearly decides one class' for name, word in screening.marker_words.items()}
    for name, score in screening.scores.items():
        if score >= _WARNING_SCORE:
            reasons.setdefault(name, f'"{name}" alone explains {score:.0%} of the target')
    return [
        Finding("target-leak", "warning", f"{reasons[name]}. Make sure that it is known when you predict.", (name,))
        for name in _exclude_exempt_columns(list(reasons), plan)
    ]


def _compute_detrended_r2(values: np.ndarray, target: np.ndarray, times: np.ndarray) -> float:
    """Return the squared Spearman correlation between the second differences of `values` and of `target`.

    It is 0 if there are too few distinct differences, or if `values` only measure time. The rows are in time order.
    """
    is_valid = ~np.isnan(values)
    if is_valid.sum() < _MIN_ROWS:
        return 0.0
    # First differences of two smooth curves would still correlate.
    column_changes = np.diff(values[is_valid], 2)
    target_changes = np.diff(target[is_valid], 2)
    time_changes = np.diff(times[is_valid], 2)
    if min(len(np.unique(column_changes)), len(np.unique(target_changes))) < _MIN_ROWS:
        return 0.0
    if time_changes.any() and abs(compute_rank_correlation(column_changes, time_changes)) > _TIME_PROXY_CORRELATION:
        return 0.0
    return compute_rank_correlation(column_changes, target_changes) ** 2


def _find_entity(dataset: Dataset, plan: Plan) -> tuple[str, ...]:
    """Return the columns that identify a series, which are known before any of its outcomes."""
    if plan.entity:
        return plan.entity
    panel = find_panel(dataset, plan)
    if panel is None or not panel.entity_columns:
        return ()
    # A label that never changes within a series is its final outcome, copied to its earlier rows.
    labels = pl.DataFrame(
        {"series": hash_series(dataset.frame, panel.entity_columns), "label": dataset.frame[plan.target]}
    )
    label_counts = labels.group_by("series").agg(pl.col("label").n_unique())["label"].to_numpy()
    return panel.entity_columns if np.mean(label_counts > 1) > 0.05 else ()


def _compute_scores_within_series(
    cache: FeatureCache, entity: tuple[str, ...], feature_indices: list[int], scores: dict[str, float]
) -> dict[str, float]:
    """Return lower `scores` for the columns that only predict the differences between the series of `entity`.

    As in a fixed-effects (within) estimator, the target and each numeric feature are ranked within their series.
    """
    adjusted_scores = dict.fromkeys(entity, 0.0)
    if not entity:
        return adjusted_scores
    class_count = cache.target.class_count
    series = np.unique(hash_series(cache.sample_dataset.frame, entity), return_inverse=True)[1]
    pooled_target = cache.y_true if class_count else compute_average_ranks(cache.y_true)
    if _compute_leave_one_out_r2(series, pooled_target, class_count) < _MIN_SERIES_SCORE:
        return adjusted_scores
    target = _rank_within_series(cache.y_true, series)
    max_change_count = _MAX_ATTRIBUTE_CHANGE_RATIO * _count_changes(target, series)
    for index in feature_indices:
        feature = cache.preprocessor.features[index]
        name = feature.source_columns[0]
        ranks = _rank_within_series(cache.preprocessed_sample.feature_matrix[:, index], series)
        if _count_changes(ranks, series) <= max_change_count:  # An attribute of the series, such as its name.
            score = 0.0
        elif class_count or feature.role == "code":
            score = scores[name]
        else:
            score = _compute_univariate_r2(ranks, target, class_count=0, is_categorical=False)
        adjusted_scores[name] = max(adjusted_scores.get(name, 0.0), min(score, scores[name]))
    return adjusted_scores


def _count_changes(values: np.ndarray, series: np.ndarray) -> int:
    """Return how many `values`, which are in time order, differ from the previous one of their series."""
    order = np.argsort(series, kind="stable")
    return int(np.count_nonzero((np.diff(values[order]) != 0) & (np.diff(series[order]) == 0)))


def _rank_within_series(values: np.ndarray, series: np.ndarray) -> np.ndarray:
    """Return each value's quantile among those of its series. Equal values throughout give 0.5."""
    frame = pl.DataFrame({"value": values, "series": series})
    return frame.select(((pl.col("value").rank() - 0.5) / pl.len()).over("series")).to_series().to_numpy()


def _exclude_exempt_columns(names: list[str], plan: Plan) -> list[str]:
    """Return `names` without those that `plan.keep` exempts, directly or through their source column."""
    return [name for name in names if name not in plan.keep and plan.get_source_name(name) not in plan.keep]


def _is_partial_leak(
    values: np.ndarray, y_true: np.ndarray, class_count: int, bounds: Sequence[tuple[float, float]]
) -> bool:
    """Return whether a feature reveals the target on a subset of the rows, as a cancellation reason does.

    The subsets are where it is not missing, where it also differs from its mode, and where it equals the target.

    Args:
        values: The feature, shape (row_count,), with NaN for missing.
        y_true: Numbers or class indices, shape (row_count,).
        class_count: 0 for regression.
        bounds: Pairs of minimum recall and precision: `_MARKER_BOUNDS` or a prefix of it.
    """
    distinct_values, counts = np.unique(values, return_counts=True)
    mode = distinct_values[counts.argmax()] if counts.max() > 0.2 * len(values) else np.nan
    is_valid = ~np.isnan(values)
    for row_mask in (is_valid, is_valid & (values != mode)):
        if class_count and _is_class_marker(row_mask, y_true, bounds):
            return True
        # A null or a default is weaker evidence than a value, so it must cover nearly all of a class.
        if class_count and _is_class_marker(~row_mask, y_true, bounds[2:]):
            return True
        is_subset = max(_MIN_ROWS, 0.02 * len(row_mask)) <= row_mask.sum() <= 0.9 * len(row_mask)
        if is_subset and _is_copy(values[row_mask], y_true[row_mask], class_count):
            return True
    is_equal = values == y_true
    if class_count or is_equal.mean() < 0.1 or len(np.unique(y_true[is_equal])) < _MIN_ROWS:
        return False
    # A legitimate predictor, such as an asking price, may often equal the target, but is close on the other rows too.
    return abs(compute_rank_correlation(values[~is_equal], y_true[~is_equal])) < 0.5


def _is_class_marker(is_marked: np.ndarray, labels: np.ndarray, bounds: Sequence[tuple[float, float]]) -> bool:
    """Return whether `is_marked` selects one class of `labels` with the recall and precision of one of `bounds`."""
    if is_marked.sum() < _MIN_ROWS:
        return False
    is_member = labels == np.bincount(labels[is_marked]).argmax()
    if is_member.mean() >= 0.6 or is_marked[~is_member].mean() > _MAX_FALSE_POSITIVE_RATE:
        return False
    recall = is_marked[is_member].mean()
    precision = is_member[is_marked].mean()
    return any(recall > min_recall and precision >= min_precision for min_recall, min_precision in bounds)


def _is_copy(values: np.ndarray, y_true: np.ndarray, class_count: int) -> bool:
    """Return whether `values` determine the class, or are a monotonic function of a numeric target."""
    if not class_count:
        return len(np.unique(y_true)) >= 10 and abs(compute_rank_correlation(values, y_true)) > 0.999
    if np.bincount(y_true).max() >= 0.9 * len(y_true):  # Any column predicts a nearly constant class.
        return False
    _, bins = np.unique(values, return_inverse=True)
    return _compute_leave_one_out_r2(bins, y_true, class_count) > 0.999


def _compute_univariate_r2(values: np.ndarray, target: np.ndarray, class_count: int, is_categorical: bool) -> float:
    """Return the leave-one-out R² of one feature's categories or quantile bins, or its squared rank correlation.

    The correlation is used for a numeric feature with few missing values, if it is the higher.
    """
    is_valid = ~np.isnan(values)
    if is_categorical:
        return _compute_leave_one_out_r2(np.where(is_valid, values, 0).astype(int), target, class_count)
    ranks = np.where(is_valid, compute_average_ranks(np.nan_to_num(values)), 0)
    # A small table has too few bins to show a smooth relation, but the rank correlation shows it.
    squared_correlation = 0.0
    if is_valid.mean() > 0.9 and ranks[is_valid].std() and target[is_valid].std():
        squared_correlation = float(np.corrcoef(ranks[is_valid], target[is_valid])[0, 1] ** 2)
    bin_count = np.clip(len(ranks) // 12, 2, 400)
    bins = np.where(is_valid, 1 + (ranks * bin_count / (len(ranks) + 1)).astype(int), 0)  # Bin 0 is for missing.
    return max(squared_correlation, _compute_leave_one_out_r2(bins, target, class_count))


def _compute_leave_one_out_r2(bins: np.ndarray, target: np.ndarray, class_count: int) -> float:
    """Return the R² of predicting each row by the other rows in its bin, or by all rows if it is alone there.

    For classes, this is a leave-one-out Goodman-Kruskal tau: the proportional reduction in the Gini impurity.
    """
    other_row_counts = np.bincount(bins)[bins] - 1
    if not class_count:
        centered = target - target.mean()
        y_pred = (np.bincount(bins, centered)[bins] - centered) / np.maximum(other_row_counts, 1)
        return float(1 - ((centered - y_pred) ** 2).sum() / ((centered**2).sum() or 1.0))
    group_ids = bins * class_count + target
    same_class_fractions = (np.bincount(group_ids)[group_ids] - 1) / np.maximum(other_row_counts, 1)
    priors = (np.bincount(target) / len(target))[target]
    true_class_probabilities = np.where(other_row_counts > 0, same_class_fractions, priors)
    return float(1 - (1 - true_class_probabilities).sum() / ((1 - priors).sum() or 1.0))
