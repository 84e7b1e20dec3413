"""Tests of detecting sentinel values, such as 999, that stand for missing values."""

import numpy as np
import pytest

from latewood.data.sentinels import detect_sentinels, detect_target_sentinels


def test_detect_sentinels_requires_distance_from_other_values():
    with_distant_values = [*range(30), *[999] * 9, *[-200] * 9]
    assert detect_sentinels(*np.unique(with_distant_values, return_counts=True)) == (-200, 999)
    # 99 and -1 are as frequent, but are within or adjacent to the range of the other values.
    with_adjacent_values = [*range(100), *[99] * 9, *[-1] * 9]
    assert detect_sentinels(*np.unique(with_adjacent_values, return_counts=True)) == ()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-999, *range(0, 10**6, 10**4)], (-999,)),  # The only negative value.
        ([-1000, *range(0, 10**6, 10**4)], ()),  # A round amount is plausible as a refund.
        ([-999, -500, *range(0, 10**6, 10**4)], ()),  # Another value is negative too.
        ([999, *[0, 1, 2] * 20], (999,)),  # Rare, and far above the other values.
        ([9, 19, 999] * 20, ()),  # A third of the rows, so it may be a real code.
    ],
)
def test_detect_target_sentinels_finds_single_isolated_sentinel(values, expected):
    assert detect_target_sentinels(np.array(values, float)) == expected
