"""Tests of `relational/aggregation.py`: window aggregates match a brute-force reference and read no later row.

A main row, which is a row to predict, gets aggregates of the events that have its key. `known` sets which events it may
read: those strictly "before" it, also those at the "same_time", or "always" all. An aggregate's `days` is the length of
its window, or None for all earlier events.
"""

from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latewood.core.config.joins import Join
from latewood.core.durations import SECONDS_PER_DAY
from latewood.io.options import ReadOptions
from latewood.io.read import read_table
from latewood.relational.candidates import list_candidate_aggregates
from latewood.relational.sources import create_related_table
from latewood.relational.table import RowTimes
from tests.relational.helpers import START_DATE, to_dates


class Event(NamedTuple):
    key: int
    day: int
    value: float | None


class MainRow(NamedTuple):
    key: int
    day: int


# The fixed first event ensures that the table has a row and a numeric value. No event has key 3.
EVENTS = st.lists(
    st.builds(Event, st.integers(0, 2), st.integers(0, 30), st.none() | st.floats(-1e3, 1e3)), max_size=40
).map(lambda events: [Event(0, 0, 1.5), *events])
MAIN_ROW = st.builds(MainRow, st.integers(0, 3), st.integers(1, 35))


def build_event_table(events, known):
    frame = pl.DataFrame(list(map(tuple, events)), {"key": pl.Int64, "step": pl.Int64, "v": pl.Float64}, orient="row")
    frame = frame.with_columns(pl.Series("step", to_dates(frame["step"]), pl.Datetime))
    # The arguments of `Join` are its name, its key, the main table's key, its time columns and `known`.
    return create_related_table(read_table(frame), Join("t", ("key",), ("key",), ("step",), known), ReadOptions())


def compute_aggregates(table, aggregates, main_rows):
    start_seconds = (START_DATE - datetime(1970, 1, 1)).total_seconds()
    times = np.array([start_seconds + SECONDS_PER_DAY * row.day for row in main_rows])
    key_codes = np.array([table.encode_key([row.key]) for row in main_rows])
    # `RowTimes` holds UTC and local times, which are equal here.
    columns = table.compute_aggregates(aggregates, key_codes, RowTimes(times, times))
    return {name: column.to_list() for name, column in columns.items()}


def compute_reference(aggregate, events, row, known):
    """Return `aggregate` for one main row, by brute force."""
    key_events = sorted((event for event in events if event.key == row.key), key=lambda event: event.day)
    last_readable_day = row.day - 1 if known == "before" else row.day
    readable = [event for event in key_events if event.day <= last_readable_day]

    def select_window(days):
        return [event.value for event in readable if days is None or event.day >= row.day - days]

    def compute_mean(days):
        values = [value for value in select_window(days) if value is not None]
        return sum(values) / len(values) if values else None

    window = select_window(aggregate.days)
    non_null_values = [value for value in window if value is not None]
    mean = compute_mean(aggregate.days)
    latest = readable[-1] if readable else None
    return {
        "count": len(window),
        "sum": sum(non_null_values),
        "mean": mean,
        "min": min(non_null_values, default=None),
        "max": max(non_null_values, default=None),
        "trend": None if mean is None else mean - compute_mean(aggregate.against_days),
        "last": latest.value if latest else None,
        "value": latest.value if latest and latest.day == row.day else None,
        "since": row.day - latest.day if latest else None,
        "until": min((event.day - row.day for event in key_events if event.day > row.day), default=None),
    }[aggregate.statistic]


@settings(max_examples=40)
@given(EVENTS, st.lists(MAIN_ROW, min_size=1, max_size=4), st.sampled_from(["before", "same_time", "always"]))
def test_compute_aggregates_matches_brute_force(events, main_rows, known):
    table = build_event_table(events, known)
    aggregates = list_candidate_aggregates(table, np.inf)
    actual = compute_aggregates(table, aggregates, main_rows)
    for aggregate in aggregates:
        expected = [compute_reference(aggregate, events, row, known) for row in main_rows]
        assert actual[aggregate.name] == pytest.approx(expected, abs=1e-9)


@settings(max_examples=40)
@given(EVENTS, MAIN_ROW)
def test_compute_aggregates_is_bit_identical_without_later_rows(events, row):
    table = build_event_table(events, "before")
    aggregates = list_candidate_aggregates(table, np.inf)
    batch_values = compute_aggregates(table, aggregates, [row, MainRow(1, 35)])
    truncated_table = build_event_table([event for event in events if event.day < row.day], "before")
    expected = {name: values[:1] for name, values in batch_values.items()}
    assert compute_aggregates(truncated_table, aggregates, [row]) == expected
