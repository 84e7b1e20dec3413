"""Evaluation metrics and rank statistics.

Every score is a monotonic function of the mean of per-row losses, so two models can be compared by a paired test.
Metrics that are not such means by definition, such as AUC, are decomposed into per-row terms.
"""

from dataclasses import dataclass, replace

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.errors import LatewoodError
from latewood.core.metrics.custom import call_custom_metric, is_custom_metric

REGRESSION_METRICS = ("rmse", "rmsle", "mae", "r2", "wape", "mape", "mase", "pinball")
CLASSIFICATION_METRICS = ("logloss", "auc", "accuracy", "average_precision", "brier")
HIGHER_IS_BETTER = ("r2", "auc", "accuracy", "average_precision")
MIN_PROBABILITY = 1e-6  # Probabilities are clipped to this, so that the log loss is finite.
MAX_RESAMPLING_BLOCKS = 20  # For the block bootstrap and the block jackknife.


@dataclass(frozen=True)
class ScoringParams:
    """The inputs of a metric other than `y_true` and `y_pred`. Indexing selects rows of `sample_weight`.

    Attributes:
        sample_weight: Shape (row_count,), or None for equal weights.
        quantile: The level of the pinball loss.
        naive_error: The mean absolute error of the naive forecast, which is the denominator of MASE.
        positive_index: The index of the positive class.
        threshold: The decision threshold for accuracy. With None, the most probable class is predicted.
    """

    sample_weight: np.ndarray | None = None
    quantile: float = 0.5
    naive_error: float | None = None
    positive_index: int = 1
    threshold: float | None = None

    def with_threshold(self, threshold: float | None) -> "ScoringParams":
        """Return a copy with another decision threshold."""
        return replace(self, threshold=threshold)

    def __getitem__(self, row_selector: slice | np.ndarray) -> "ScoringParams":
        return self if self.sample_weight is None else replace(self, sample_weight=self.sample_weight[row_selector])

    def get_normalized_weights(self, row_count: int) -> np.ndarray:
        """Return the sample weights scaled to a mean of 1, or `row_count` ones if there are none."""
        if self.sample_weight is None:
            return np.ones(row_count)
        return self.sample_weight / (self.sample_weight.mean() or 1.0)


DEFAULT_SCORING = ScoringParams()


def predict_class_indices(probabilities: np.ndarray, positive_index: int, threshold: float | None) -> np.ndarray:
    """Return the index of each row's most probable class, subject to `threshold`, of shape (row_count,).

    Args:
        probabilities: Shape (row_count, class_count).
        positive_index: The index of the class that `threshold` applies to.
        threshold: Unless None, that class is predicted if and only if its probability is at least this.
    """
    if threshold is not None:
        is_positive = probabilities[:, positive_index] >= threshold
        probabilities = probabilities.copy()
        probabilities[:, positive_index] = np.where(is_positive, np.inf, -np.inf)
    return probabilities.argmax(axis=1)


def compute_row_losses(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, scoring: ScoringParams = DEFAULT_SCORING
) -> np.ndarray:
    """Return each row's weighted loss, of shape (row_count,). Their mean equals `compute_mean_loss`.

    Args:
        metric: The name of a built-in metric or of a registered custom metric.
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        scoring: The sample weights and the options of the metric.
    """
    if is_custom_metric(metric):
        return _compute_jackknife_losses(metric, y_true, y_pred, scoring)
    weights = scoring.get_normalized_weights(len(y_true))
    compute_losses = _compute_regression_losses if metric in REGRESSION_METRICS else _compute_classification_losses
    return weights * compute_losses(metric, y_true, y_pred, weights, scoring)


def _compute_regression_losses(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, scoring: ScoringParams
) -> np.ndarray:
    """Return unweighted per-row losses. `weights` have a mean of 1, and affect only the normalizing constants."""
    errors = y_pred - y_true
    if metric == "rmse":
        return errors**2
    if metric == "rmsle":
        check_nonnegative_target(y_true)
        return (np.log1p(np.maximum(y_pred, 0)) - np.log1p(y_true)) ** 2
    if metric == "r2":
        target_mean = (weights * y_true).mean()
        target_variance = (weights * (y_true - target_mean) ** 2).mean()
        return errors**2 / (target_variance or 1.0)
    if metric == "pinball":
        return compute_pinball_losses(y_true - y_pred, scoring.quantile)
    if metric == "mape":  # A true value of 0 has no percentage error, so its row is excluded.
        nonzero_fraction = (weights * (y_true != 0)).mean()
        return np.abs(errors / np.where(y_true == 0, np.inf, y_true)) / (nonzero_fraction or 1.0)
    if metric == "wape":
        return np.abs(errors) / ((weights * np.abs(y_true)).mean() or 1.0)
    if metric == "mase":
        return np.abs(errors) / (scoring.naive_error or 1.0)
    return np.abs(errors)


def compute_pinball_losses(residuals: np.ndarray, quantile: float) -> np.ndarray:
    """Return the pinball loss at level `quantile` of each of `residuals`, which are `y_true - y_pred`."""
    return np.maximum(quantile * residuals, (quantile - 1) * residuals)


def _compute_classification_losses(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray, scoring: ScoringParams
) -> np.ndarray:
    """Return unweighted per-row losses. Multiclass AUC and average precision are one-vs-rest macro averages."""
    if metric == "accuracy":
        return (predict_class_indices(y_pred, scoring.positive_index, scoring.threshold) != y_true).astype(float)
    if metric == "logloss":
        true_class_probabilities = np.where(y_true >= 0, y_pred[np.arange(len(y_true)), y_true], 0)
        return -np.log(true_class_probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    class_count = y_pred.shape[1]
    if metric == "brier":
        one_hot = y_true[:, None] == np.arange(class_count)
        return ((y_pred - one_hot) ** 2).sum(axis=1) / (2 if class_count == 2 else 1)

    compute_losses = _compute_auc_losses if metric == "auc" else _compute_average_precision_losses
    class_indices = [scoring.positive_index] if class_count == 2 else range(class_count)
    losses_by_class = [
        compute_losses(y_true == index, y_pred[:, index], weights)
        for index in class_indices
        if weights[y_true == index].sum() > 0 and weights[y_true != index].any()  # A ranking needs both outcomes.
    ]
    return np.mean(losses_by_class, axis=0) if losses_by_class else np.full(len(y_true), 0.5)


def _sum_lower_and_tied_weights(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row, the total weight of the rows with a lower score and of those with an equal score."""
    _, inverse = np.unique(scores, return_inverse=True)
    tied_weights = np.bincount(inverse, weights)
    lower_weights = tied_weights.cumsum() - tied_weights
    return lower_weights[inverse], tied_weights[inverse]


def _compute_auc_losses(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's fraction of misordered positive-negative pairs, scaled to a weighted mean of 1 - AUC."""
    losses = np.empty(len(scores))
    for is_in_class, oriented_scores in ((is_positive, scores), (~is_positive, -scores)):
        lower_weights, tied_weights = _sum_lower_and_tied_weights(oriented_scores, weights * ~is_in_class)
        ordered_fractions = (lower_weights + tied_weights / 2)[is_in_class] / weights[~is_in_class].sum()
        class_fraction = (weights * is_in_class).mean()
        losses[is_in_class] = (1 - ordered_fractions) / (2 * class_fraction)
    return losses


def _compute_average_precision_losses(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return 1 - precision at each positive row's score, scaled to a weighted mean of 1 - average precision."""
    false_positives = np.add(*_sum_lower_and_tied_weights(-scores, weights * ~is_positive))
    predicted_positives = np.add(*_sum_lower_and_tied_weights(-scores, weights))
    return is_positive * false_positives / np.maximum(predicted_positives, 1e-300) / (weights * is_positive).mean()


def _compute_jackknife_losses(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, scoring: ScoringParams
) -> np.ndarray:
    """Return block-jackknife pseudo-values as the row losses of a custom metric, which scores only whole sets."""
    row_count = len(y_true)
    block_count = min(MAX_RESAMPLING_BLOCKS, row_count)
    block_indices = np.arange(row_count) * block_count // row_count
    row_masks = [block_indices != index for index in range(block_count)] if block_count > 1 else [block_indices == 0]
    leave_one_out_losses = [compute_mean_loss(metric, y_true[mask], y_pred[mask], scoring[mask]) for mask in row_masks]
    losses_by_row = np.array(leave_one_out_losses)[block_indices]
    full_loss = compute_mean_loss(metric, y_true, y_pred, scoring)
    return full_loss + (block_count - 1) * (losses_by_row.mean() - losses_by_row)


def compute_mean_loss(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, scoring: ScoringParams = DEFAULT_SCORING
) -> float:
    """Return the loss behind `metric`, which is better when lower: the MSE for "rmse", 1 - AUC for "auc", and so on.

    Args:
        metric: The name of a built-in metric or of a registered custom metric.
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        scoring: The sample weights and the options of the metric.
    """
    if not is_custom_metric(metric):
        return float(compute_row_losses(metric, y_true, y_pred, scoring).mean())
    if y_pred.shape[1:] == (2,):  # A binary custom metric takes 0/1 labels and the positive class's probability.
        y_true = (y_true == scoring.positive_index).astype(int)
        y_pred = y_pred[:, scoring.positive_index]
    return call_custom_metric(metric, y_true, y_pred, scoring.sample_weight)


def get_surrogate_metric(metric: str) -> str:
    """Return "logloss" in place of a piecewise-constant metric, which cannot separate similar models, else `metric`."""
    return "logloss" if metric in ("auc", "accuracy", "average_precision") else metric


def convert_loss_to_score(metric: str, loss: float) -> float:
    """Convert a mean loss to the value of `metric`, such as an MSE to an RMSE."""
    if metric in HIGHER_IS_BETTER:
        return float(1 - loss)
    return float(np.sqrt(loss) if metric in ("rmse", "rmsle") else loss)


def compute_score(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, scoring: ScoringParams = DEFAULT_SCORING
) -> float:
    """Return the value of `metric`. Lower is better, except for the metrics in `HIGHER_IS_BETTER`.

    Args:
        metric: The name of a built-in metric or of a registered custom metric.
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        scoring: The sample weights and the options of the metric.
    """
    return convert_loss_to_score(metric, compute_mean_loss(metric, y_true, y_pred, scoring))


def convert_score_to_error(metric: str, score: float) -> float:
    """Convert `score`, a value of `metric`, to an error, which is better when lower and 0 when perfect."""
    return 1 - score if metric in HIGHER_IS_BETTER else score


def compute_all_scores(
    y_true: np.ndarray, y_pred: np.ndarray, positive_index: int, scoring: ScoringParams = DEFAULT_SCORING
) -> dict[str, float]:
    """Return each applicable built-in metric except pinball, by name.

    Classification adds "top_decile_lift" for the class `positive_index`. Regression adds "bias", the sum of the signed
    errors over the sum of the absolute true values.

    Args:
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        positive_index: The index of the positive class, which overrides that of `scoring`. Unused for regression.
        scoring: The sample weights and the options of the metrics.
    """
    weights = scoring.get_normalized_weights(len(y_true))
    if y_pred.ndim == 2:
        scoring = replace(scoring, positive_index=positive_index)
        is_positive = y_true == positive_index
        precision = compute_top_decile_precision(is_positive, y_pred[:, positive_index], weights)
        base_rate = float((weights * is_positive).mean())
        scores = {metric: compute_score(metric, y_true, y_pred, scoring) for metric in CLASSIFICATION_METRICS}
        return scores | {"top_decile_lift": precision / (base_rate or 1.0)}

    is_applicable = {"rmsle": y_true.min() >= 0, "mape": y_true.all(), "mase": scoring.naive_error, "pinball": False}
    metrics = [metric for metric in REGRESSION_METRICS if is_applicable.get(metric, True)]
    scores = {metric: compute_score(metric, y_true, y_pred, scoring) for metric in metrics}
    bias = (weights * (y_pred - y_true)).sum() / ((weights * np.abs(y_true)).sum() or 1.0)
    return scores | {"bias": float(bias)}


def compute_top_decile_precision(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted fraction of positives among the tenth of the rows with the highest `scores`.

    Args:
        is_positive: Whether each row is of the positive class. All three arrays have shape (row_count,).
        scores: The rows' ranking scores. Of tied rows, the earlier is selected first.
        weights: The rows' weights. The tenth is counted in rows, not by weight, and is at least one row.
    """
    top_indices = np.argsort(-scores, kind="stable")[: max(1, len(scores) // 10)]
    return float((weights * is_positive)[top_indices].sum() / (weights[top_indices].sum() or 1.0))


def check_nonnegative_target(y_true: np.ndarray) -> None:
    """Raise `LatewoodError` if `y_true` has negative values, which RMSLE does not accept."""
    if (y_true < 0).any():
        raise LatewoodError(
            f"the target has {(y_true < 0).sum():,} negative values (down to {y_true.min():g}), and RMSLE takes none.",
            "Correct those values or leave them empty. If they are real, train with "
            f"{format_argument('metric', 'rmse')} or {format_argument('metric', 'mae')}.",
        )


def compute_average_ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank of each of `values`, starting at 1. Tied values get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def compute_rank_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return Spearman's correlation of the 1-D arrays `x` and `y`, over the pairs without NaN.

    It is 0 for fewer than 3 such pairs, or if either array is constant.
    """
    is_valid = ~(np.isnan(x) | np.isnan(y))
    if is_valid.sum() < 3:
        return 0.0
    x_ranks = compute_average_ranks(x[is_valid])
    y_ranks = compute_average_ranks(y[is_valid])
    x_ranks -= x_ranks.mean()
    y_ranks -= y_ranks.mean()
    norm_product = np.sqrt((x_ranks * x_ranks).sum() * (y_ranks * y_ranks).sum())
    return float((x_ranks * y_ranks).sum() / (norm_product or 1.0))
