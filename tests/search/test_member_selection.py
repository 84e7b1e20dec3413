"""Greedy ensemble selection, compared with a plain reimplementation that uses scikit-learn's metrics.

A member is one model of the ensemble. Folds are ordered latest first, and older ones have less weight if the rows have
a time (`is_temporal`).
"""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

import latewood as lw
from latewood.core.config.constants import SEARCH_SETTINGS
from latewood.model_selection.cross_validation import CrossValidationResult, FoldPredictions
from latewood.search.member_selection import select_ensemble_weights
from latewood.targets.base import Target

SELECTION_COUNT = 20
ROW_COUNT = 60


def build_fold(generator, metric, member_count, is_temporal):
    """Return the predictions of members whose noise has different scales."""
    noise_scales = generator.uniform(0.3, 1.0, member_count)
    if metric in ("logloss", "accuracy"):
        y_true = np.arange(ROW_COUNT) % 3
        logits = [np.eye(3)[y_true] + generator.normal(0, 2 * scale, (ROW_COUNT, 3)) for scale in noise_scales]
        members = softmax(logits, axis=2)
    else:
        y_true = generator.uniform(2, 4, ROW_COUNT)
        members = np.array([y_true + generator.normal(0, scale, ROW_COUNT) for scale in noise_scales])
    return FoldPredictions(SimpleNamespace(is_temporal=is_temporal), y_true, members.mean(axis=0), tuple(members))


def compute_expected_weights(folds, loss_function, fold_decay):
    """Run Caruana's forward selection with replacement, then shrink and prune the weights."""
    members = range(len(folds[0].member_predictions))
    fold_weights = [fold_decay**index for index in range(len(folds))]

    def compute_losses(selected):
        predictions = [np.mean([fold.member_predictions[member] for member in selected], axis=0) for fold in folds]
        return np.array(list(map(loss_function, [fold.y_true for fold in folds], predictions)))

    uniform_losses = compute_losses(members)
    selected = []
    for _ in range(SELECTION_COUNT):
        relative_losses = [compute_losses([*selected, member]) / uniform_losses for member in members]
        selected.append(np.average(relative_losses, axis=1, weights=fold_weights).argmin())
    log_losses = np.average([np.log(compute_losses([member])) for member in members], axis=1, weights=fold_weights)
    # The selection frequencies are shrunk toward this prior, which favors members with a low loss of their own.
    prior = softmax(-log_losses / SEARCH_SETTINGS.relative_loss_tolerance)
    frequencies = np.bincount(selected, minlength=len(members)) / SELECTION_COUNT
    weights = frequencies + SEARCH_SETTINGS.weight_shrinkage * (prior - frequencies)
    threshold = max(SEARCH_SETTINGS.min_member_weight, min(sorted(weights)[-SEARCH_SETTINGS.max_members :]))
    weights[weights < threshold] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("metric", "loss_function", "member_count", "is_temporal"),
    [
        ("rmse", mean_squared_error, 12, True),
        ("mae", mean_absolute_error, 4, False),
        ("logloss", log_loss, 4, True),
        ("accuracy", log_loss, 3, False),  # Accuracy is piecewise constant, so selection uses the log loss.
    ],
)
def test_ensemble_weights_match_plain_forward_selection(metric, loss_function, member_count, is_temporal):
    generator = np.random.default_rng(0)
    folds = tuple(build_fold(generator, metric, member_count, is_temporal) for _ in range(3))
    expected = compute_expected_weights(folds, loss_function, SEARCH_SETTINGS.fold_weight_decay if is_temporal else 1.0)
    # The weights are rounded to 3 decimals.
    weights = select_ensemble_weights(CrossValidationResult(metric, folds), Target("y"), lw.Plan("y"))
    assert weights == pytest.approx(expected, abs=5.001e-4)
