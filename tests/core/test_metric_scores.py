"""Tests of unweighted scores."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from latewood.core.metrics.scores import compute_score

REGRESSION_METRICS = {
    "rmse": sklearn_metrics.root_mean_squared_error,
    "rmsle": sklearn_metrics.root_mean_squared_log_error,
    "mae": sklearn_metrics.mean_absolute_error,
    "r2": sklearn_metrics.r2_score,
}


@pytest.mark.parametrize("seed", range(4))
def test_compute_score_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y_true, y_pred = rng.gamma(2, 5, (2, 300))
    for name, reference_function in REGRESSION_METRICS.items():
        assert compute_score(name, y_true, y_pred) == pytest.approx(reference_function(y_true, y_pred))

    class_count = 2 + seed
    labels = rng.integers(0, class_count, 300)
    votes = rng.integers(1, 5, (300, class_count))  # Small integers give tied probabilities.
    probabilities = votes / votes.sum(axis=1, keepdims=True)
    expected_loss = sklearn_metrics.log_loss(labels, probabilities)
    assert compute_score("logloss", labels, probabilities) == pytest.approx(expected_loss)
    y_score = probabilities if class_count > 2 else probabilities[:, 1]
    expected_auc = sklearn_metrics.roc_auc_score(labels, y_score, multi_class="ovr")
    assert compute_score("auc", labels, probabilities) == pytest.approx(expected_auc, abs=2e-3)
