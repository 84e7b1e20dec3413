"""The uncertainty of a score or a mean, estimated from blocks of time.

Errors that are close in time are correlated, so resampling single rows would understate the uncertainty. The block
bootstrap (Carlstein, 1986) and the cluster-robust standard error treat each block of rows as one observation.
"""

import numpy as np

from latewood.core.metrics.custom import is_custom_metric
from latewood.core.metrics.scores import (
    DEFAULT_SCORING,
    MAX_RESAMPLING_BLOCKS,
    ScoringParams,
    compute_row_losses,
    compute_score,
    convert_loss_to_score,
)

_MIN_TIME_BLOCKS = 5  # Fewer blocks are too few to resample.
_BOOTSTRAP_SAMPLE_COUNT = 2000
# Under these metrics a row's loss depends on the other rows, so each bootstrap sample is scored from scratch.
_NON_DECOMPOSABLE_METRICS = ("auc", "r2", "wape", "mape", "average_precision")
# That is slow, so fewer and smaller samples are used.
_RESCORED_SAMPLE_COUNT = 200
_MAX_RESCORED_ROWS = 20_000
# The lower and upper bounds of those metrics. Each of the others is an error of 0 or more.
_SCORE_RANGES = {"auc": (0.0, 1.0), "average_precision": (0.0, 1.0), "r2": (-np.inf, 1.0)}


def assign_time_blocks(times: np.ndarray, max_block_count: int = MAX_RESAMPLING_BLOCKS) -> np.ndarray:
    """Return each row's block index, from 0. Blocks are contiguous, similar in size, and never split a timestamp.

    Args:
        times: The timestamp of each row, in ascending order.
        max_block_count: The number of blocks, unless tied timestamps merge some or there are too few rows.
    """
    edges = times[np.arange(1, max_block_count) * len(times) // max_block_count]
    _, block_indices = np.unique(np.searchsorted(edges, times, "right"), return_inverse=True)
    return block_indices


def _assign_resampling_blocks(times: np.ndarray) -> np.ndarray:
    """Return time blocks, or interleaved blocks of rows if there are too few distinct times."""
    block_indices = assign_time_blocks(times)
    if block_indices[-1] + 1 >= _MIN_TIME_BLOCKS:
        return block_indices
    return np.arange(len(times)) % MAX_RESAMPLING_BLOCKS


def compute_block_standard_error(values: np.ndarray, times: np.ndarray) -> float:
    """Return the cluster-robust standard error of the mean of `values`, with blocks of time as the clusters.

    Args:
        values: One value per row, such as a loss. Shape (row_count,).
        times: The timestamp of each row, in ascending order.
    """
    block_sums = np.bincount(_assign_resampling_blocks(times), values - values.mean())
    block_count = len(block_sums)
    return float(np.sqrt((block_sums**2).sum() * block_count / max(block_count - 1, 1)) / len(values))


def compute_confidence_interval(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, times: np.ndarray, scoring: ScoringParams = DEFAULT_SCORING
) -> tuple[float, float]:
    """Return the lower and upper bound of the score's 95% percentile interval under the block bootstrap.

    Args:
        metric: The name of a built-in metric or of a registered custom metric.
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        times: The timestamp of each row, in ascending order.
        scoring: The sample weights and the options of the metric.
    """
    lower, upper = np.quantile(compute_bootstrap_scores(metric, y_true, y_pred, times, scoring), [0.025, 0.975])
    return float(lower), float(upper)


def compute_bootstrap_scores(
    metric: str, y_true: np.ndarray, y_pred: np.ndarray, times: np.ndarray, scoring: ScoringParams
) -> np.ndarray:
    """Return the score of each bootstrap sample, where blocks of time are drawn with replacement.

    The samples depend only on `times`, so the scores of two models on the same rows are paired.

    Args:
        metric: The name of a built-in metric or of a registered custom metric.
        y_true: Target values, or class indices with -1 for a class unseen in training. Shape (row_count,).
        y_pred: Predicted values of shape (row_count,), or probabilities of shape (row_count, class_count).
        times: The timestamp of each row, in ascending order.
        scoring: The sample weights and the options of the metric.
    """
    block_indices = _assign_resampling_blocks(times)
    block_count = int(block_indices.max()) + 1
    sampled_blocks = np.random.default_rng(0).integers(block_count, size=(_BOOTSTRAP_SAMPLE_COUNT, block_count))

    if metric in _NON_DECOMPOSABLE_METRICS or is_custom_metric(metric):
        stride = len(times) // _MAX_RESCORED_ROWS + 1
        indices_by_block = [np.flatnonzero(block_indices == block)[::stride] for block in range(block_count)]
        scores = []
        for blocks in sampled_blocks[:_RESCORED_SAMPLE_COUNT].tolist():
            row_indices = np.concatenate([indices_by_block[block] for block in blocks])
            scores.append(compute_score(metric, y_true[row_indices], y_pred[row_indices], scoring[row_indices]))
        if stride == 1:
            return np.array(scores)
        # The samples vary around the subsample's score, so center them on the score of all rows.
        row_indices = np.concatenate(indices_by_block)
        subsample_score = compute_score(metric, y_true[row_indices], y_pred[row_indices], scoring[row_indices])
        centered_scores = np.array(scores) + (compute_score(metric, y_true, y_pred, scoring) - subsample_score)
        return np.clip(centered_scores, *_SCORE_RANGES.get(metric, (0, np.inf)))

    block_losses = np.bincount(block_indices, compute_row_losses(metric, y_true, y_pred, scoring))
    block_weights = np.bincount(block_indices, scoring.get_normalized_weights(len(y_true)))
    mean_losses = block_losses[sampled_blocks].sum(axis=1) / block_weights[sampled_blocks].sum(axis=1)
    return np.array([convert_loss_to_score(metric, loss) for loss in mean_losses])
