"""Tests of block-bootstrap confidence intervals."""

import numpy as np
import pytest

from latewood.core.metrics.bootstrap import compute_confidence_interval


def test_confidence_interval_widens_for_autocorrelated_errors():
    rng = np.random.default_rng(0)
    # 4,000 errors in time order, but only 20 independent ones. Shuffling them removes the autocorrelation.
    errors = rng.gamma(2, 1, 20).repeat(200)

    def compute_width(y_pred):
        return np.ptp(compute_confidence_interval("mae", np.zeros(4000), y_pred, np.arange(4000.0)))

    assert compute_width(errors) > 5 * compute_width(rng.permutation(errors))


def test_confidence_interval_of_subsample_is_centered_on_full_score():
    y_true = np.full(30_000, 10.0)
    errors = np.tile([1.0, 3.0], 15_000)  # The subsample has every second row, so it holds only errors of 1.
    interval = compute_confidence_interval("wape", y_true, y_true + errors, np.arange(30_000.0))
    # The WAPE of all rows is the mean error of 2 divided by 10. The subsample alone would give 0.1.
    assert interval == pytest.approx((0.2, 0.2))
