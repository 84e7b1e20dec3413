"""Tests of the axis ticks of HTML charts.

Each function takes the bounds of an axis, and returns the tick labels by position.
"""

import numpy as np

from latewood.display.html_charts import compute_date_ticks, compute_number_ticks


def test_ticks_are_round_values():
    assert list(compute_number_ticks(-0.3, 41_000).values()) == ["0", "10k", "20k", "30k", "40k"]
    assert compute_date_ticks(300, 1200) == {365: "1971", 730: "1972", 1096: "1973"}  # Days since 1970.


def test_ticks_are_distinct_and_within_range():
    for lower_bound, width in 10 ** np.random.default_rng(0).uniform(-2, 4, (200, 2)):
        upper_bound = lower_bound + width
        for ticks in (compute_number_ticks(lower_bound, upper_bound), compute_date_ticks(lower_bound, upper_bound)):
            assert 0 < len(ticks) == len(set(ticks.values())) <= 6
            assert all(lower_bound - 1e-4 <= position <= upper_bound + 1e-4 for position in ticks)
