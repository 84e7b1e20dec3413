"""Tests of `relational/periods.py`: the period that is inferred for totals, mixed frequencies and plain events.

`infer_join` returns the `Join` that is inferred for a related table, with keyword arguments as declared settings.
`Join.period` is the number of seconds that a row covers, after which it is available to the main table. The generators
return related rows as `side_rows`, and the time at which each was inserted as `row_written`. A mean month has 30.4375
days.
"""

import numpy as np
import pandas as pd
import pytest

from latewood.core.durations import SECONDS_PER_DAY, SECONDS_PER_MEAN_MONTH
from tests.planted_leaks import DAY, START, generate_mixed_totals, generate_totals_dated_by_first_row
from tests.relational.helpers import infer_join


@pytest.mark.parametrize(
    ("frequency", "expected_days"),
    [("h", 1 / 24), ("D", 1), ("W-SUN", 7), ("2W-MON", 14), ("MS", 30.4375), ("QS-FEB", 91.3125), ("YS", 365.25)],
)
def test_period_is_inferred_for_totals_dated_by_first_event(frequency, expected_days):
    leak = generate_totals_dated_by_first_row(np.random.default_rng(0), frequency)
    assert infer_join(leak.side_rows).period == pytest.approx(expected_days * SECONDS_PER_DAY)


# `coarse_shop_count` shops have the coarse frequency. If it is 0, all shops change from coarse to fine halfway. Only
# `retained_fraction` of the periods have a row.
@pytest.mark.parametrize(("coarse_shop_count", "retained_fraction"), [(0, 1.0), (0, 0.6), (1, 1.0), (4, 0.6), (7, 1.0)])
@pytest.mark.parametrize(
    ("coarse", "fine", "expected_days"),
    [("MS", "D", 30.4375), ("BMS", "B", 30.4375), ("W-MON", "D", 7), ("D", "h", 1), ("QS", "MS", 91.3125)],
)
def test_period_is_longest_of_mixed_frequencies(coarse, fine, expected_days, coarse_shop_count, retained_fraction):
    leak = generate_mixed_totals(np.random.default_rng(0), coarse, fine, coarse_shop_count, retained_fraction)
    assert infer_join(leak.side_rows).period == pytest.approx(expected_days * SECONDS_PER_DAY)


def test_mixed_frequencies_with_end_date_are_dated_by_end():
    leak = generate_mixed_totals(np.random.default_rng(0), "MS", "D")
    join = infer_join(leak.side_rows.assign(last_day=leak.row_written - DAY))
    assert (join.time, join.period) == (("last_day",), SECONDS_PER_DAY)


def test_declared_period_is_not_inferred():
    related_rows = generate_totals_dated_by_first_row(np.random.default_rng(0), "MS").side_rows
    assert infer_join(related_rows, period=0).period == 0
    assert infer_join(related_rows, period="2mo").period == 2 * SECONDS_PER_MEAN_MONTH


@pytest.mark.parametrize("mean_gap_days", [2, 7, 30, 100])
@pytest.mark.parametrize("unit", ["s", "D"])
def test_events_have_no_period_beyond_their_date(mean_gap_days, unit):
    rng = np.random.default_rng(0)
    days = rng.exponential(mean_gap_days, (100, 20)).cumsum(axis=1)
    days[:20] = rng.uniform(0, 30, (20, 1)) + 7 * np.arange(20)  # Weekly habits, each on its own weekday.
    times = (START + pd.to_timedelta(days.ravel(), "D")).floor(unit)
    related_rows = pd.DataFrame({"shop": np.arange(100).repeat(20), "at": times, "value": rng.random(2000)})
    assert infer_join(related_rows).period == (SECONDS_PER_DAY if unit == "D" else 0)


@pytest.mark.parametrize(("name", "is_masked"), [("due", False), ("reviewed", True)])
def test_deadline_of_completed_row_is_not_masked(name, is_masked):
    """A masked date is null until that date has passed. The name "due" marks a date that is known in advance."""
    rng = np.random.default_rng(0)
    paid = START + pd.to_timedelta(rng.integers(0, 10**7, 200), "s")
    related_rows = pd.DataFrame({"shop": np.arange(200) % 9, "paid": paid, name: paid + DAY * rng.integers(-5, 9, 200)})
    assert infer_join(related_rows, time="paid").masked_until == ((name, name),) * is_masked


@pytest.mark.parametrize("frequency", ["MS", "YS"])
def test_version_on_period_boundary_is_available_next_day(frequency):
    """A version is a value that holds from its start. Without "valid_to", it looks like a total of the period."""
    starts = pd.date_range("2019-01-01", periods=7, freq=frequency)
    versions = pd.DataFrame({"valid_from": starts[:-1], "valid_to": starts[1:] - DAY, "price": np.arange(6.0)})
    related_rows = pd.DataFrame({"shop": np.arange(12)}).merge(versions, how="cross")
    assert infer_join(related_rows).period == SECONDS_PER_DAY
    assert infer_join(related_rows.drop(columns="valid_to"), period=0).period == SECONDS_PER_DAY
    assert infer_join(related_rows.drop(columns="valid_to")).period >= SECONDS_PER_MEAN_MONTH
