"""Tests that joins are point-in-time correct: no prediction reads a related value that was written after its time.

Each generator in `GENERATORS` returns a main table whose target is noise, a related table that reveals the target if
it is read too early, and the true time at which each related value was written.

A plan is a model's configuration, and `plan.tables` holds its joins. `portable=True` restricts it to what exports to
ONNX. The related table is named "side", which is the prefix of its features.
"""

from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import latewood as lw
from latewood.io.options import ReadOptions
from latewood.io.read import read_table
from latewood.relational.candidates import list_candidate_aggregates
from latewood.relational.sources import create_related_table
from latewood.relational.table import RelatedTables
from tests.planted_leaks import GENERATORS, ROW_COUNT
from tests.seeds import IS_LONG_PROFILE, SEEDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TRAINING_ROW_COUNT = 400
parametrize_generators = pytest.mark.parametrize("generator_name", GENERATORS)


def build_related_tables(related_rows, join):
    return RelatedTables((create_related_table(read_table(related_rows), join, ReadOptions()),))


def replace_related_rows(model, related_rows):
    """Return a copy of `model` that stores `related_rows` instead of its related table."""
    return msgspec.structs.replace(model, related_tables=build_related_tables(related_rows, model.plan.tables[0]))


def join_related_features(rows, plan, tables):
    """Return `rows` with the columns that `plan` derives from the related `tables`."""
    return lw.split(rows, plan=plan, tables=tables, test=0).development_set.frame


@cache
def fit_model(generator_name, seed):
    """Return a `PlantedLeak`, and a model of its first rows that has an aggregate for every statistic and column."""
    leak = GENERATORS[generator_name](np.random.default_rng(seed))
    tables = {"side": {"file": leak.side_rows, **leak.settings}}
    plan = lw.Plan("target", time=("time",), trees=10, leaf=10, feature_share=0.6, portable=True)
    (join,) = lw.split(leak.rows, plan=plan, tables=tables).fold.plan.tables
    candidates = list_candidate_aggregates(build_related_tables(leak.side_rows, join).tables[0], np.inf)
    # Of the candidates that differ only in their time window, keep the first.
    aggregate_by_key = {
        (aggregate.column, aggregate.statistic, aggregate.label): aggregate for aggregate in reversed(candidates)
    }
    plan = replace(plan, tables=(replace(join, aggregates=tuple(aggregate_by_key.values())),))
    return leak, lw.fit(leak.rows[:TRAINING_ROW_COUNT], plan, tables=tables, threads=1)


def randomize_future(leak, as_of, rng):
    """Return the related rows with every value written after `as_of` randomized, and 30% of the later rows deleted."""
    related_rows = leak.side_rows.copy()
    is_future_row = leak.row_written > as_of
    related_rows.loc[is_future_row, "value"] = rng.normal(0, 1000, is_future_row.sum())
    for name, write_times in leak.cells_written.items():
        is_unwritten = ~(write_times <= as_of)  # Also true for NaT.
        values = related_rows.loc[is_unwritten, name]
        if values.dtype.kind == "M":  # Dates are postponed or made null.
            delays = pd.to_timedelta(rng.integers(1, 10**7, len(values)), "s")
            new_values = (values.fillna(as_of) + delays).mask(rng.random(len(values)) < 0.3)
        else:
            new_values = rng.choice(related_rows[name].dropna().to_numpy(), len(values))
        related_rows.loc[is_unwritten, name] = new_values
    is_deleted = is_future_row & (rng.random(len(related_rows)) < 0.3)
    return related_rows[~is_deleted]


def assert_onnx_matches_model(model, rows, output_directory):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.export(output_directory / "model.onnx")
    frame = pl.from_pandas(rows)
    inputs = {"shop": frame["shop"].to_numpy(), "time": frame["time"].dt.epoch("s").to_numpy()}
    (actual,) = onnxruntime.InferenceSession(output_directory / "model.onnx").run(["prediction"], inputs)
    np.testing.assert_allclose(actual, model.predict(frame)["prediction"], rtol=1e-9)


@parametrize_generators
@settings(max_examples=100 if IS_LONG_PROFILE else 4, phases=[Phase.generate])
@given(row_index=st.integers(0, ROW_COUNT - 1), seed=st.integers(0, 1000))
def test_predict_ignores_related_values_written_after_row_time(generator_name, row_index, seed):
    leak, model = fit_model(generator_name, 0)
    rows = leak.rows.drop(columns="target")[max(row_index - 20, 0) : row_index + 1]
    related_rows = randomize_future(leak, rows["time"].iloc[-1], np.random.default_rng(seed))
    modified_model = replace_related_rows(model, related_rows)
    expected = model.predict(rows)["prediction"].to_list()
    assert modified_model.predict(rows)["prediction"].to_list() == expected
    assert modified_model.predict(rows.iloc[-1].to_dict())["prediction"] == expected[-1]


@parametrize_generators
@pytest.mark.parametrize("seed", SEEDS)
def test_model_of_noise_target_does_not_beat_mean(generator_name, seed):
    leak, model = fit_model(generator_name, seed)
    held_out_rows = leak.rows[TRAINING_ROW_COUNT:]
    actual = held_out_rows["target"].to_numpy()
    errors = model.predict(held_out_rows.drop(columns="target"))["prediction"].to_numpy() - actual
    assert errors.std() > 0.9 * actual.std()


@parametrize_generators
def test_last_value_feature_is_latest_written_value(generator_name):
    leak, model = fit_model(generator_name, 0)
    actual = join_related_features(leak.rows, model.plan, {"side": leak.side_rows})["side: last value"].to_numpy()
    write_times = leak.cells_written.get("value", leak.row_written)
    writes = leak.side_rows[["shop", "value"]].assign(time=write_times).dropna()
    writes["time"] = writes["time"].astype(leak.rows["time"].dtype)
    write_time_by_value = {(write.shop, write.value): write.time for write in writes.itertuples()}
    reads = leak.rows.assign(value=actual).dropna()
    assert all(write_time_by_value[read.shop, read.value] <= read.time for read in reads.itertuples())
    if leak.is_prompt:
        # A period's total is available exactly at its end, whereas an event must be strictly before the row's time.
        is_total = not leak.cells_written
        expected = pd.merge_asof(
            leak.rows, writes.sort_values("time"), on="time", by="shop", allow_exact_matches=is_total
        )
        np.testing.assert_array_equal(actual, expected["value"])


@pytest.mark.parametrize("generator_name", ["totals-15min", "totals-QS", "totals-day-west", "tickets-many-open"])
def test_onnx_export_reads_same_related_values(generator_name, tmp_path):
    leak, model = fit_model(generator_name, 0)
    assert_onnx_matches_model(model, leak.rows, tmp_path)


@pytest.mark.parametrize("generator_name", ["totals-W-THU", "totals-day-west", "tickets-many-open", "versions-many"])
def test_saved_model_given_newer_related_rows_matches_model_with_all_rows(generator_name, tmp_path):
    leak, model = fit_model(generator_name, 0)
    cutoff = leak.rows["time"][TRAINING_ROW_COUNT]
    snapshot = leak.side_rows.copy()  # The related table as it was at `cutoff`.
    for name, write_times in leak.cells_written.items():
        snapshot[name] = snapshot[name].where(write_times <= cutoff)
    snapshot = snapshot[leak.row_written <= cutoff]
    replace_related_rows(model, snapshot).save(tmp_path / "model.lw")
    actual = lw.load(tmp_path / "model.lw").predict(leak.rows, tables={"side": leak.side_rows})
    assert actual.equals(model.predict(leak.rows))


def test_same_time_join_uses_calendar_day_in_related_table_zone(tmp_path):
    leak = GENERATORS["totals-day-west"](np.random.default_rng(0))
    # "same_time" lets a row read the total of its own day. That reveals the target, so `keep` exempts it from the
    # leakage check.
    tables = {"side": {"file": leak.side_rows, "known": "same_time"}}
    plan = lw.Plan("target", time=("time",), keep=("side: value",), trees=4, portable=True)
    local_rows = leak.rows.assign(start=leak.rows["time"].dt.tz_convert("America/Los_Angeles"))
    expected = pd.merge_asof(local_rows, leak.side_rows.sort_values("start"), on="start", by="shop")
    np.testing.assert_array_equal(join_related_features(leak.rows, plan, tables)["side: value"], expected["value"])
    assert_onnx_matches_model(lw.fit(leak.rows, plan, tables=tables, threads=1), leak.rows, tmp_path)


def test_events_are_counted_while_open_and_summed_once_closed():
    leak, model = fit_model("tickets-many-open", 0)
    tickets = leak.side_rows
    joined_rows = join_related_features(leak.rows, model.plan, {"side": tickets})
    (sum_aggregate,) = (aggregate for aggregate in model.plan.tables[0].aggregates if aggregate.statistic == "sum")
    for row in joined_rows[::20].iter_rows(named=True):
        opened_tickets = tickets[(tickets["shop"] == row["shop"]) & (tickets["opened"] < row["time"])]
        is_closed = opened_tickets["closed"] < row["time"]
        is_in_window = opened_tickets["closed"] >= row["time"] - pd.Timedelta(days=sum_aggregate.days)
        assert row["side: count of rows with no closed yet"] == (~is_closed).sum()
        assert row[sum_aggregate.name] == pytest.approx(opened_tickets["value"][is_closed & is_in_window].sum())


@pytest.mark.parametrize(
    ("generator_name", "join_options"),
    [("totals-W-MON", {"period": 0}), ("tickets-many-open", {"time": "opened", "end": []})],
)
def test_target_leaks_when_join_options_disable_protection(generator_name, join_options):
    # A positive control: it shows that the generated tables do leak under a naive join.
    # `period=0` makes a total readable from its start, and `end=[]` makes a ticket readable in full once it opens.
    leak = GENERATORS[generator_name](np.random.default_rng(0))
    tables = {"side": {"file": leak.side_rows, **join_options}}
    split = lw.split(leak.rows, "target", time="time", tables=tables, keep="side: last value")
    assert split.development_set.frame.select(pl.corr("side: last value", "target")).item() > 0.5
