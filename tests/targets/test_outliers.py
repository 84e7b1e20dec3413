"""Winsorizing clips isolated outliers, and leaves heavy tails and recurring spikes unchanged.

A panel is a set of time series with a common frequency, one per entity, such as a shop. Each series is checked on its
own scale. In `SCENARIOS`, "panel" has one row per shop and week, and "no key" has 550 orders at random shops and days.
Their target, "units", is between about 30 and 140.
"""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latewood as lw
from latewood.targets.outliers import winsorize_outliers, winsorize_target_values
from tests.scenarios import SCENARIOS, SMALL_MODEL

WEEK_TIMES = np.arange(140) * 7 * 86_400.0


def make_series(series_count=1):
    """Return weekly values near 100, of shape (series_count, 140)."""
    return np.random.default_rng(0).normal(100, 5, (series_count, len(WEEK_TIMES)))


def find_winsorized_indices(targets):
    """Return the series index and week index of each value that is winsorized."""
    series_keys = np.repeat(np.arange(len(targets)), len(WEEK_TIMES))
    winsorized = winsorize_target_values(targets.ravel(), series_keys, np.tile(WEEK_TIMES, len(targets)))
    return np.argwhere(winsorized.reshape(targets.shape) != targets).tolist()


def winsorize_by_sorting(values):
    """Return the expected result for one group that is small enough to have at most two outliers."""
    finite = sorted((value for value in values if not np.isnan(value)), key=abs, reverse=True)
    # The largest value must be over `min_ratio` times the largest non-outlier, and 10 non-zero values must remain.
    for count, min_ratio in ((2, 20), (1, 5)):
        others = finite[count:]
        if np.count_nonzero(others) < 10 or abs(finite[0]) <= min_ratio * abs(others[0]):
            continue
        # A heavy tail, in which the next 10 values span a wide ratio, needs a wider gap.
        if abs(finite[count - 1] / others[0]) > max(5, (others[0] / others[9]) ** 2):
            return np.clip(values, min(others), max(others))
    return values


@given(st.integers(0, 10_000))
def test_winsorize_outliers_matches_sorting_each_group(seed):
    generator = np.random.default_rng(seed)
    values = generator.integers(-2, 9, 60) * generator.choice([1, 100, np.nan], 60, p=[0.9, 0.05, 0.05])
    groups = generator.integers(4, size=60)
    expected = values.copy()
    for group in range(4):
        expected[groups == group] = winsorize_by_sorting(values[groups == group])
    np.testing.assert_array_equal(winsorize_outliers(values, groups), expected)


@pytest.mark.parametrize(("spike_count", "expected_maximum"), [(1, 12), (2, 12), (3, 900)])
def test_spikes_are_winsorized_only_if_few_series_have_them(spike_count, expected_maximum):
    targets = np.tile(np.arange(1.0, 13), (8, 1))
    targets[-1] *= 1000  # One large series, so that no spike is a global outlier.
    # Spikes in more than 2 of these series count as a property of the data.
    targets[:spike_count, 0] = 900
    winsorized = winsorize_target_values(targets.ravel(), np.repeat(np.arange(8), 12), np.tile(WEEK_TIMES[:12], 8))
    assert winsorized.reshape(8, 12)[:-1].max() == expected_maximum


@pytest.mark.parametrize(
    "factor_by_week",
    [{30: 100, 139: 100}, {138: 100, 139: 100}, {5: 10, 139: 100}, {5: -100, 70: 1000}, {5: 100, 30: 100, 139: 100}],
)
def test_a_few_outliers_do_not_mask_each_other(factor_by_week):
    targets = make_series(4) * [[1], [10], [100], [1000]]
    targets[0, list(factor_by_week)] *= list(factor_by_week.values())
    assert find_winsorized_indices(targets) == [[0, week] for week in factor_by_week]
    assert np.abs(winsorize_target_values(targets[0], None, WEEK_TIMES)).max() < 120


def test_extreme_outliers_of_several_series_are_winsorized():
    targets = make_series(8)
    targets[[0, 3, 5], [7, 139, 60]] *= 100
    assert find_winsorized_indices(targets) == [[0, 7], [3, 139], [5, 60]]


@pytest.mark.parametrize(
    ("weeks", "factor"),
    [([50, 102], 100), ([10, 36, 62], 100), ([3, 20, 90], 8), ([3, 20, 31, 64, 90, 130], 100)],
    ids=["annual", "evenly spaced", "promotions", "frequent"],
)
def test_recurring_spikes_are_not_winsorized(weeks, factor):
    targets = make_series(4)
    targets[0, weeks] *= factor
    assert find_winsorized_indices(targets) == []


def test_large_new_series_is_not_winsorized():
    targets = np.append(make_series()[0], [50_000, 51_000])
    np.testing.assert_array_equal(winsorize_target_values(targets, np.repeat([0, 1], [140, 2])), targets)


def test_heavy_tails_are_rarely_winsorized():
    """The largest value of a Pareto sample with index 1 is over 5 times the next in 20% of samples."""
    samples = 1 + np.random.default_rng(0).pareto(1, (500, 200))
    assert np.mean([winsorize_outliers(sample) is not sample for sample in samples]) < 0.08


@pytest.mark.parametrize("keep", [(), ("units",)])
def test_target_outlier_is_reported_and_kept_in_rows_and_scores(keep):
    rows = SCENARIOS["no key"](0).rows.drop("settled")
    rows[100, "units"] = 9000.0  # A training row.
    rows[540, "units"] = 100_000.0  # A test row.
    # `keep` with the target's name disables winsorizing.
    run = lw.train(rows, "units", time="day", keep=keep, **SMALL_MODEL)
    messages = [finding.message for finding in run.findings if finding.code == "outlier"]
    assert [message[:15] for message in messages] == ([] if keep else ['9000 in "units"'])
    result = run.test()
    # Only the unclipped test outlier can make the RMSE this large.
    assert result.score > 10_000
    assert result.model.profile.row_count == rows.height


@pytest.mark.parametrize(("scenario_name", "is_outlier"), [("panel", True), ("no key", False)])
def test_outlier_of_an_entity_is_winsorized_only_in_a_panel(scenario_name, is_outlier):
    rows = SCENARIOS[scenario_name](0).rows.drop("settled")
    rows = rows.with_columns(pl.col("units") / pl.when(shop="shop 0").then(100).otherwise(1))
    # 50 is ordinary in the whole table, but about 100 times the other values of "shop 0".
    rows[rows["shop"].index_of("shop 0"), "units"] = 50.0
    run = lw.train(rows, "units", time="day", entity="shop", **SMALL_MODEL)
    messages = [finding.message for finding in run.findings if finding.code == "outlier"]
    assert ["of its series" in message for message in messages] == [True] * is_outlier
