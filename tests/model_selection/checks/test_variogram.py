"""Tests of label window detection in series that have about one row for each window."""

import numpy as np
import pytest

from tests.model_selection.checks.helpers import (
    DAY_COUNT,
    generate_autoregression,
    get_suggested_gap_days,
    sample_irregular_rows,
    sum_windows,
)


def test_overlap_check_distinguishes_sparse_window_sum_from_autoregression():
    rng = np.random.default_rng(3)
    frame = sample_irregular_rows(sum_windows(rng.random((2000, DAY_COUNT + 90)) < 0.1, 90, 1), 9000)
    assert get_suggested_gap_days(frame) == pytest.approx(95, rel=0.15)  # The window of 90 days plus a 5% margin.
    assert get_suggested_gap_days(frame, gap_days=90.0) is None
    for coefficient in (0.95, 0.98, 1.0):
        assert (
            get_suggested_gap_days(
                sample_irregular_rows(generate_autoregression(rng, coefficient, (2000, DAY_COUNT)), 9000)
            )
            is None
        )
