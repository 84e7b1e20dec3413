"""Values hash equally after a round trip through text or another numeric type."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest

from latewood.data.value_hashing import hash_values, round_floats


def test_round_floats_is_stable_under_15_digit_round_trip():
    generator = np.random.default_rng(0)
    values = generator.normal(size=200_000) * 10.0 ** generator.integers(-12, 13, 200_000)
    copies = np.array([float(f"{value:.15g}") for value in values])
    assert (values != copies).mean() > 0.5  # The round trip changes most of the unrounded values.
    np.testing.assert_array_equal(round_floats(values), round_floats(copies))
    assert (round_floats(values) != round_floats(values * (1 + 1e-10))).all()


def test_round_floats_is_stable_under_float32_round_trip():
    float32_values = np.random.default_rng(0).normal(size=20_000).astype(np.float32)
    expected = round_floats(float32_values.astype(float))
    for texts in ([str(value) for value in float32_values], [f"{value:.15g}" for value in float32_values.tolist()]):
        np.testing.assert_array_equal(round_floats(np.array(list(map(float, texts)))), expected)


def test_round_floats_keeps_special_values():
    values = np.array([np.nan, np.inf, -np.inf, 0.0, -3.0])
    np.testing.assert_array_equal(round_floats(values), values)


@pytest.mark.parametrize(
    ("values", "copies"),
    [
        (
            [7, 10**13, 10**13 + 1, 2**60, 2**60 + 1, None],
            ["7.0", "1e13", "10000000000001", str(2**60), str(2**60 + 1), "NA"],
        ),
        ([0.1 + 0.2, -0.0, 1e300, None], ["0.3", "0", "1e300", None]),
        ([True, False], ["TRUE", "0"]),
        (["Red  wine", "red", "inf"], [" red wine", "RED", "inf"]),
        ([datetime(2024, 1, 2, 3), datetime(2024, 1, 2)], ["2024-01-02 03:00:00.000000", "2024-01-02 00:00:00"]),
    ],
)
def test_hash_values_matches_copies_and_distinguishes_values(values, copies):
    hashes = hash_values(pl.Series(values)).tolist()
    assert hashes == hash_values(pl.Series(copies)).tolist()
    assert len(set(hashes)) == len(values)
