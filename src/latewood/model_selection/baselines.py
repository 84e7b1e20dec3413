"""Naive baselines that a model has to beat: means, the last value and the seasonal naive forecast."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from latewood.core.config.plan import Plan
from latewood.core.durations import SECONDS_PER_DAY
from latewood.core.executor import Executor
from latewood.core.findings import Finding
from latewood.core.metrics.group_stats import compute_group_means
from latewood.core.metrics.scores import convert_score_to_error
from latewood.data.dataset import Dataset
from latewood.features.cache import FeatureCache
from latewood.features.lags import infer_season_seconds
from latewood.features.screening import TARGET_MEAN_SMOOTHING
from latewood.model_selection.cross_validation import CrossValidationResult, compute_relative_gain, replace_predictions
from latewood.preprocessing.hashing import compute_stable_row_hashes
from latewood.targets.base import Target
from latewood.targets.regression import RegressionTarget

RECENT_ROW_FRACTION = 0.2  # The latest training rows, over which a "recent" baseline averages.
_MAX_SCREENED_ROWS = 60_000


def select_baseline_group_columns(dataset: Dataset, target: Target, plan: Plan, executor: Executor) -> tuple[str, ...]:
    """Return the columns by which the baselines group rows: the plan's entity, or else inferred ones.

    Args:
        dataset: The training rows, of which only the latest are examined.
        target: Encodes the labels.
        plan: The resolved model configuration.
        executor: Supplies the threads.

    Returns:
        Column names. The tuple is empty if there is no column to group by.
    """
    if plan.entity:
        return plan.entity
    cache = FeatureCache(dataset[-_MAX_SCREENED_ROWS:], target, plan, executor, _MAX_SCREENED_ROWS)
    return cache.get_screening(plan).infer_baseline_group_columns()


def predict_baselines(
    train_set: Dataset,
    holdout: Dataset,
    target: Target,
    metric: str,
    group_columns: tuple[str, ...],
    uses_history: bool = True,
) -> dict[str, np.ndarray]:
    """Predict the rows of `holdout` with every baseline that applies.

    Args:
        train_set: The rows from which the baselines are computed.
        holdout: The rows to predict.
        target: Encodes the labels.
        metric: Under "rmsle", means are taken of log(1 + y). Under "pinball", a quantile baseline is added.
        group_columns: The columns by which all baselines but "mean" group rows. It may be empty.
        uses_history: Whether to include the last value and the value a season ago, for temporal regression.

    Returns:
        By baseline name, predictions of shape (row_count,) or probabilities of shape (row_count, class_count).
    """
    train_count = len(train_set)
    y = target.encode(train_set.frame)
    if metric == "rmsle":
        y = np.log1p(y)
    weights = target.compute_sample_weight(train_set.frame)
    if weights is None:
        weights = np.ones(train_count)

    def predict_means(ids: np.ndarray, start: int = 0) -> np.ndarray:
        """Predict the group means of the training rows from index `start` on. `ids` covers both sets."""
        group_count = ids.max() + 1
        means = _fit_target_encoding(
            ids[start:train_count], y[start:], weights[start:], group_count, target.class_count
        )
        return means[ids[train_count:]]

    single_group_ids = np.zeros(train_count + len(holdout), int)
    group_ids = _compute_group_ids(train_set, holdout, group_columns) if group_columns else single_group_ids
    suffix = f" by {' + '.join(group_columns)}" if group_columns else ""
    predictions = {"mean": predict_means(single_group_ids), f"mean{suffix}": predict_means(group_ids)}
    if train_set.is_temporal:
        recent_means = predict_means(group_ids, int((1 - RECENT_ROW_FRACTION) * train_count))
        predictions[f"recent mean{suffix}"] = recent_means
        if uses_history and isinstance(target, RegressionTarget):
            for name, y_pred in _predict_naive_forecasts(train_set, holdout, y, group_ids, recent_means).items():
                predictions[f"{name}{suffix}"] = y_pred
    if metric == "pinball" and isinstance(target, RegressionTarget):
        predictions[f"quantile{suffix}"] = _predict_group_quantiles(y, group_ids, target.quantile)
    if metric == "rmsle":
        return {name: np.expm1(y_pred) for name, y_pred in predictions.items()}
    return predictions


def _compute_group_ids(train_set: Dataset, holdout: Dataset, group_columns: tuple[str, ...]) -> np.ndarray:
    """Return a dense group id for each row of `train_set`, followed by one for each row of `holdout`."""
    frames = [dataset.frame.select([dataset.frame[name] for name in group_columns]) for dataset in (train_set, holdout)]
    row_hashes = compute_stable_row_hashes(pl.concat(frames, how="vertical_relaxed"))
    return np.unique(row_hashes, return_inverse=True)[1]


def _predict_group_quantiles(y: np.ndarray, group_ids: np.ndarray, quantile: float) -> np.ndarray:
    """Return the `quantile` of `y` in each held-out row's group, or the overall one for a new group."""
    training_frame = pl.DataFrame({"group": group_ids[: len(y)], "value": y})
    quantiles = training_frame.group_by("group").agg(pl.col("value").quantile(quantile))
    holdout_ids = pl.Series(group_ids[len(y) :])
    overall_quantile = np.quantile(y, quantile)
    return holdout_ids.replace_strict(quantiles["group"], quantiles["value"], default=overall_quantile).to_numpy()


def _predict_naive_forecasts(
    train_set: Dataset, holdout: Dataset, y: np.ndarray, group_ids: np.ndarray, recent_means: np.ndarray
) -> dict[str, np.ndarray]:
    """Predict each group's last value and, if the rows span a season, its value a whole number of seasons ago.

    A missing seasonal value falls back to the last value, and a missing last value to `recent_means`.
    """
    history = pl.DataFrame({"group": group_ids[: len(train_set)], "time": train_set.times, "value": y})
    history = history.group_by("group", "time", maintain_order=True).mean()

    def get_nearest_values(times: np.ndarray, tolerance_seconds: float | None, fallback: np.ndarray) -> np.ndarray:
        queries = pl.DataFrame({"group": group_ids[len(train_set) :], "time": times}).with_row_index().sort("time")
        matches = queries.join_asof(
            history, on="time", by="group", strategy="nearest", tolerance=tolerance_seconds, check_sortedness=False
        )
        values = matches.sort("index")["value"].to_numpy()
        return np.where(np.isnan(values), fallback, values)

    origin = train_set.times[-1]
    last_values = get_nearest_values(np.full(len(holdout), origin), None, recent_means)
    predictions = {"last value": last_values}
    gaps = history.select(pl.col("time").diff().over("group")).to_series().drop_nulls().to_numpy()
    step_seconds = float(np.median(gaps)) if len(gaps) else SECONDS_PER_DAY
    # The span is inflated, so that the value a year ago is used as soon as the rows reach back that far.
    span_seconds = 1.2 * (train_set.duration_days * SECONDS_PER_DAY + step_seconds)
    if season_seconds := infer_season_seconds(span_seconds, step_seconds, train_set.has_calendar):
        lag_seconds = np.maximum(np.ceil((holdout.times - origin) / season_seconds), 1) * season_seconds
        seasonal_times = holdout.times - lag_seconds
        predictions["value a season ago"] = get_nearest_values(seasonal_times, step_seconds / 2, last_values)
    return predictions


def _fit_target_encoding(
    group_ids: np.ndarray, y: np.ndarray, weights: np.ndarray, group_count: int, class_count: int
) -> np.ndarray:
    """Return each group's weighted mean, or its class frequencies, smoothed toward those of all rows."""
    if not class_count:
        overall_mean = float(np.average(y, weights=weights))
        return compute_group_means(
            group_ids, y, weights, smoothing=1, prior_mean=overall_mean, min_group_count=group_count
        )
    group_weights = np.bincount(group_ids, weights, group_count)
    class_weights = np.bincount(group_ids * class_count + y, weights, group_count * class_count)
    class_weights = class_weights.reshape(group_count, class_count)
    priors = (class_weights.sum(axis=0) + 0.5) / (weights.sum() + class_count / 2)
    return (class_weights + TARGET_MEAN_SMOOTHING * priors) / (group_weights[:, None] + TARGET_MEAN_SMOOTHING)


def evaluate_baselines(
    backtest: CrossValidationResult, train_sets: Sequence[Dataset], target: Target, group_columns: tuple[str, ...]
) -> dict[str, CrossValidationResult]:
    """Predict the rows of `backtest` with each baseline that applies to all its folds.

    Args:
        backtest: The model's predictions, which supply the validation rows and the metric.
        train_sets: The training rows of each fold of `backtest`, in the same order.
        target: Encodes the labels.
        group_columns: The columns by which all baselines but "mean" group rows. It may be empty.

    Returns:
        By baseline name, its predictions for the same rows.
    """
    predictions_by_fold = [
        predict_baselines(train_set, fold.dataset, target, backtest.metric, group_columns)
        for train_set, fold in zip(train_sets, backtest.folds, strict=True)
    ]
    return {
        name: replace_predictions(backtest, [predictions[name] for predictions in predictions_by_fold])
        for name in predictions_by_fold[0]
        if all(name in predictions for predictions in predictions_by_fold)
    }


def select_best_baseline(metric: str, scores: Mapping[str, float]) -> str:
    """Return the name in `scores` whose score is best under `metric`."""
    return min(scores, key=lambda name: convert_score_to_error(metric, scores[name]))


def check_against_baselines(
    backtest: CrossValidationResult, baselines: Mapping[str, CrossValidationResult], set_name: str
) -> list[Finding]:
    """Return a warning unless the model is significantly better than the best baseline.

    Args:
        backtest: The model's predictions.
        baselines: By name, each baseline's predictions for the same rows.
        set_name: What the message calls those rows, such as "validation" or "test".
    """
    best_name = select_best_baseline(backtest.metric, {name: baseline.score for name, baseline in baselines.items()})
    best_baseline = baselines[best_name]
    if compute_relative_gain(best_baseline, backtest).is_significant:
        return []
    message = (
        f"On the {set_name} rows, the model ({backtest.metric} {backtest.score:.4g}) is not clearly better than the "
        f"{best_name} ({best_baseline.score:.4g}). Use that baseline, or add columns that bear on the target."
    )
    return [Finding("no-better-than-baseline", "warning", message)]
