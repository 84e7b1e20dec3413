"""Tests of `relational/merge.py`: newer related rows replace only their own earlier versions.

A related table, here "side", adds aggregates to the main table, and is stored with the model. A row's identity is its
key, its time and any `id` columns. `lw.split` joins the related tables and splits the rows, without fitting a model.
`keep` forces an aggregate to be selected. `context=True` is a self-join of the main table to its "earlier rows", and
`entity` identifies a series. A `Plan` is a model's configuration, and `but` returns a modified copy. An amount of -1
marks a corrected row.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.io.options import ReadOptions
from latewood.relational.joined_dataset import get_related_tables
from latewood.relational.sources import (
    merge_related_rows,
    read_self_join_rows,
    remove_self_join_rows,
)
from latewood.relational.specs import parse_table_specs

START = np.datetime64("2022-01-03")
PLAN = lw.Plan("sales", time=("day",))
SUM_COLUMN = "side: sum of amount, all time"


def build_panel(day_count=60):
    """Return one row for each of four shops and each day."""
    rng = np.random.default_rng(0)
    days = START + np.repeat(np.arange(day_count), 4)
    rows = pl.DataFrame({"day": days, "shop": ["north", "south", "east", "west"] * day_count})
    return rows.with_columns(amount=rng.uniform(0, 9, len(rows)).round(2), sales=rng.normal(50, 9, len(rows)))


def build_events(event_count=900):
    """Return events on random shops and days of the panel, so that many share a key and a time."""
    rng = np.random.default_rng(1)
    return (
        build_panel()
        .select("day", "shop")[rng.integers(0, 240, event_count)]
        .with_columns(amount=rng.uniform(0, 9, event_count))
    )


def build_related_tables(related_rows, keep=SUM_COLUMN, **settings):
    """Return the related tables that training stores when it joins `related_rows` to the panel."""
    tables = {"side": {"file": related_rows, **settings}}
    return get_related_tables(
        lw.split(build_panel().drop("amount"), plan=PLAN, tables=tables, keep=keep).development_set
    )


def add_batches(related_tables, *batches):
    specs = [spec for batch in batches for spec in parse_table_specs({"side": batch})]
    return merge_related_rows(related_tables, specs)


def get_amounts(related_tables):
    return sorted(related_tables.tables[0].columns["amount"].values.tolist())


@pytest.mark.parametrize("in_one_call", [True, False])
def test_merge_overlapping_batches_retains_each_event_once(in_one_call):
    events = build_events()
    related_tables = build_related_tables(events[:500])
    batches = [events[500:700], events[650:], events[500:700]]
    for call_batches in [batches] if in_one_call else [[batch] for batch in batches]:
        related_tables = add_batches(related_tables, *call_batches)
    assert get_amounts(related_tables) == sorted(events["amount"])


def test_merge_retains_events_that_differ_only_in_unused_column():
    events = build_events()
    related_tables = add_batches(
        build_related_tables(events[:500], keep="side: count of rows, all time"), events[500:700], events[700:]
    )
    assert len(related_tables.tables[0].timestamps) == len(events)


def test_merge_retains_identical_events_from_two_files():
    events = build_events().drop("amount")
    related_tables = build_related_tables(
        events.filter(pl.col("day") < START + 30), keep="side: count of rows, all time"
    )
    newer = events.filter(pl.col("day") >= START + 30)
    assert len(add_batches(related_tables, newer[::2], newer[1::2]).tables[0].timestamps) == len(events)
    assert len(add_batches(related_tables, newer, newer).tables[0].timestamps) == len(events)


def test_merge_full_export_replaces_changed_rows():
    events = build_events()
    corrected = events.with_columns(events["amount"].clone().scatter([3, 400], -1.0))
    assert get_amounts(add_batches(build_related_tables(events), corrected)) == sorted(corrected["amount"])


@pytest.mark.parametrize(
    ("related_rows", "settings"),
    [
        (build_panel().drop("sales"), {}),
        (build_events().with_row_index("receipt", 1000), {}),
        (build_events().with_columns(till=pl.int_range(pl.len()).over("day", "shop")), {"id": "till"}),
    ],
    ids=["daily totals", "id column", "declared id"],
)
def test_merge_replaces_row_with_same_identity(related_rows, settings):
    related_tables = add_batches(
        build_related_tables(related_rows, **settings), related_rows[7].with_columns(amount=-1.0)
    )
    assert get_amounts(related_tables) == sorted(related_rows["amount"].clone().scatter(7, -1.0))


@pytest.mark.parametrize("options", [{}, {"entity": "shop"}])
def test_self_join_correction_replaces_one_row(options):
    rows = build_panel()
    keep = "earlier rows: sum of amount, last day"
    related_tables = get_related_tables(lw.split(rows, plan=PLAN, context=True, keep=keep, **options).development_set)
    related_tables = read_self_join_rows(related_tables, rows[7].with_columns(amount=-1.0), ReadOptions())
    assert get_amounts(related_tables) == sorted(rows["amount"].clone().scatter(7, -1.0))


def test_remove_self_join_rows_removes_only_matching_row():
    keep = "earlier rows: sum of amount, last day"
    dataset = lw.split(build_panel(), plan=PLAN, context=True, keep=keep, test=0).development_set
    assert get_amounts(remove_self_join_rows(get_related_tables(dataset), dataset.frame[:1])) == sorted(
        dataset.frame["amount"][1:]
    )


def test_self_join_excludes_weight_and_allows_monotonic_constraint():
    rows = build_panel().with_columns(importance=1 + pl.col("amount"))
    rows = rows.with_columns(sales=pl.col("sales") + 4 * pl.col("amount").shift(4, fill_value=0))
    plan = PLAN.but(context=True, entity="shop", weight="importance", increasing="amount", trees=4)
    assert set(lw.fit(rows, plan, threads=1).columns) == {"day", "shop", "amount"}
    # `portable=True` allows only what can be exported to ONNX.
    with pytest.raises(lw.LatewoodError, match=r"context=True.*portable=True"):
        lw.fit(rows, plan.but(portable=True))
