"""Cross-validation: out-of-sample predictions by fold, and the paired test of whether one model beats another.

A proxy fit is a small, fast version of a model, by which the search compares candidates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.core.metrics.bootstrap import compute_block_standard_error
from latewood.core.metrics.scores import DEFAULT_SCORING, ScoringParams, compute_row_losses, compute_score
from latewood.data.dataset import Dataset
from latewood.model_selection.splitters import Fold


@dataclass(frozen=True)
class FoldPredictions:
    """Predictions for one fold's validation rows, by a model that was fitted without them.

    Attributes:
        dataset: The validation rows.
        y_true: Shape (row_count,). The target values, or class indices.
        y_pred: Shape (row_count,) in the target's units, or probabilities of shape (row_count, class_count).
        member_predictions: For proxy fits, each ensemble member's predictions on the transformed target's scale.
        interval_bounds: The lower and upper bounds of the 90% prediction intervals, if there are any.
        scoring: The row weights and metric parameters.
        quantile_predictions: By output column name, such as "q_0.1".
    """

    dataset: Dataset
    y_true: np.ndarray
    y_pred: np.ndarray
    member_predictions: tuple[np.ndarray, ...] = ()
    interval_bounds: tuple[np.ndarray, np.ndarray] | None = None
    scoring: ScoringParams = DEFAULT_SCORING
    quantile_predictions: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class CrossValidationResult:
    """The predictions for all folds. The array properties concatenate the folds in order.

    Attributes:
        metric: The name of the metric.
        folds: The predictions of each fold, latest first.
        best_iteration_fractions: For proxy fits, each member's best iteration count as a fraction of its maximum.
            It may exceed 1, which calls for more iterations than the maximum.
    """

    metric: str
    folds: tuple[FoldPredictions, ...]
    best_iteration_fractions: tuple[float, ...] = ()

    @cached_property
    def row_losses_by_fold(self) -> list[np.ndarray]:
        """For each fold, the loss of each row."""
        return [compute_row_losses(self.metric, fold.y_true, fold.y_pred, fold.scoring) for fold in self.folds]

    @property
    def y_true(self) -> np.ndarray:
        return np.concatenate([fold.y_true for fold in self.folds])

    @property
    def y_pred(self) -> np.ndarray:
        return np.concatenate([fold.y_pred for fold in self.folds])

    @property
    def scoring(self) -> ScoringParams:
        """The metric parameters, with the row weights of all folds."""
        weights = [fold.scoring.sample_weight for fold in self.folds if fold.scoring.sample_weight is not None]
        return replace(self.folds[0].scoring, sample_weight=np.concatenate(weights) if weights else None)

    @property
    def score(self) -> float:
        """The metric over the pooled rows of all folds."""
        return compute_score(self.metric, self.y_true, self.y_pred, self.scoring)

    @property
    def covered_mask(self) -> np.ndarray | None:
        """Whether each row's target lies in its 90% prediction interval. None if a fold has no intervals."""
        bounds = [fold.interval_bounds for fold in self.folds if fold.interval_bounds]
        if len(bounds) < len(self.folds):
            return None
        lower, upper = np.hstack(bounds)
        return (lower <= self.y_true) & (self.y_true <= upper)

    @property
    def coverage(self) -> float | None:
        """The mean of `covered_mask`."""
        return None if self.covered_mask is None else float(self.covered_mask.mean())

    @property
    def fold_weights(self) -> np.ndarray:
        """The weight of each fold in comparisons of models."""
        return compute_fold_weights(len(self.folds), self.folds[0].dataset.is_temporal)


class FoldModel(Protocol):
    """Whatever was fitted to a fold's training rows."""

    def predict_dataset(self, dataset: Dataset) -> FoldPredictions:
        """Return predictions for the labeled rows of `dataset`, with their true values."""


FoldModelT = TypeVar("FoldModelT", bound=FoldModel)


class CrossValidation(NamedTuple, Generic[FoldModelT]):
    """The predictions for every fold, and the model of the first fold."""

    result: CrossValidationResult
    first_model: FoldModelT


def cross_validate(
    fit_function: Callable[[int, Fold], FoldModelT], folds: Sequence[Fold], metric: str
) -> CrossValidation[FoldModelT]:
    """Fit a model for each fold in turn, and predict that fold's validation rows.

    Args:
        fit_function: Takes a fold's index and the fold, and returns a model of its training rows.
        folds: At least one fold. Only the first one's model is kept, which bounds the memory used.
        metric: The name of the metric by which the result is scored.
    """
    first_model = fit_function(0, folds[0])
    predictions = [first_model.predict_dataset(folds[0].valid)]
    for index, fold in enumerate(folds[1:], 1):
        predictions.append(fit_function(index, fold).predict_dataset(fold.valid))
    return CrossValidation(CrossValidationResult(metric, tuple(predictions)), first_model)


def compute_fold_weights(fold_count: int, is_temporal: bool) -> np.ndarray:
    """Return `fold_count` weights that sum to 1, for folds that are ordered latest first.

    If `is_temporal`, they decay from the latest fold, which is most like the future. Otherwise they are equal.
    """
    decay = SEARCH_SETTINGS.fold_weight_decay if is_temporal else 1.0
    weights = decay ** np.arange(fold_count)
    return weights / weights.sum()


@dataclass(frozen=True)
class RelativeGain:
    """A reduction in loss as a fraction of the loss, and its standard error."""

    mean: float
    standard_error: float

    @property
    def is_significant(self) -> bool:
        """Whether the gain is large enough, both in standard errors and in itself, to accept a change."""
        return self.mean > max(SEARCH_SETTINGS.min_z_score * self.standard_error, SEARCH_SETTINGS.min_relative_gain)


def compute_relative_gain(
    reference: CrossValidationResult, candidate: CrossValidationResult, seed_noise: float = 0.0
) -> RelativeGain:
    """Return the gain of `candidate` over `reference`, from paired row losses averaged over weighted folds.

    Args:
        reference: The predictions to beat.
        candidate: Predictions for the same rows.
        seed_noise: The standard error that the random seed alone causes, which is a lower bound for the result's.
    """
    row_gains_by_fold = []
    for old_losses, new_losses in zip(reference.row_losses_by_fold, candidate.row_losses_by_fold, strict=True):
        loss_scale = max(old_losses.mean(), new_losses.mean()) or 1.0
        row_gains_by_fold.append((old_losses - new_losses) / loss_scale)
    weights = reference.fold_weights
    fold_gains = np.array([row_gains.mean() for row_gains in row_gains_by_fold])
    standard_errors = [
        compute_block_standard_error(row_gains, fold.dataset.times)
        for row_gains, fold in zip(row_gains_by_fold, reference.folds, strict=True)
    ]
    mean_gain = float(weights @ fold_gains)
    within_fold_variance = ((weights * standard_errors) ** 2).sum()
    between_fold_variance = 0.0
    if fold_gains.min() < 0:  # A gain that some fold contradicts is less certain than its rows suggest.
        between_fold_variance = weights @ (fold_gains - mean_gain) ** 2 / len(fold_gains)
    variance = max(within_fold_variance, between_fold_variance, seed_noise**2)
    return RelativeGain(mean_gain, float(np.sqrt(variance)))


def replace_predictions(backtest: CrossValidationResult, y_pred_by_fold: Sequence[np.ndarray]) -> CrossValidationResult:
    """Return a result for the rows of `backtest` with other predictions, and without intervals or member outputs.

    Args:
        backtest: Supplies the rows, the true values and the metric.
        y_pred_by_fold: For each of its folds, predictions of shape (row_count,) or probabilities of shape (row_count,
            class_count).
    """
    folds = tuple(
        FoldPredictions(fold.dataset, fold.y_true, y_pred, scoring=fold.scoring)
        for fold, y_pred in zip(backtest.folds, y_pred_by_fold, strict=True)
    )
    return CrossValidationResult(backtest.metric, folds)
