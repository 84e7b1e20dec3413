"""Tests of the state that a run or a model passes on: pending rows, column formats, test evaluations and row hashes.

A run is the result of `train`: a model with its plan (configuration), rows and report. `known_at` names the column with
the time at which each label became available, and `kinds` sets column types. An update's `rows` and `corrected` count
the new and the corrected rows. `again=True` allows a test set that was already used to evaluate another plan.
"""

import shlex
from datetime import date, timedelta

import msgspec
import numpy as np
import polars as pl
import pytest

import latewood as lw
from latewood.data.sharding import partitioner
from latewood.training import partitioned


def build_orders(row_count):
    """Return two orders a day. Each `price` label arrives on `closed`, and `note` is not a model input."""
    generator = np.random.default_rng(0)
    days = [date(2020, 1, 1) + timedelta(index // 2) for index in range(row_count)]
    sizes = generator.normal(size=row_count).round(4)
    return pl.DataFrame(
        {
            "order": np.arange(row_count) + 5000,
            "day": days,
            "closed": [day + timedelta(20) for day in days],
            "size": sizes,
            "zone": generator.integers(1, 5, row_count),
            "note": [f"note {index}" for index in range(row_count)],
            "price": (10 + sizes + generator.normal(size=row_count)).round(3),
        }
    )


def build_plan(**options):
    return lw.Plan("price", **{"time": "day", "inputs": ("size", "zone"), "trees": 3, **options})


@pytest.mark.parametrize("refit", [False, True])
def test_pending_rows_keep_values_of_unused_columns(tmp_path, refit):
    """Pending rows are those whose labels are too recent to learn from, which the run stores for a later update."""
    rows = build_orders(600).drop("order")
    rows = rows.with_columns(closed=pl.col("day") + pl.duration(days=pl.int_range(pl.len()) % 30))
    run_directory = tmp_path / "run"
    lw.train(rows[:400], plan=build_plan(known_at="closed"), gap="60d", out=run_directory, threads=1)
    assert (run_directory / "pending.parquet").exists()
    lw.update(run_directory, rows[400:500], refit=refit, threads=1)
    lw.update(run_directory, rows[500:], threads=1)
    stored_notes = pl.read_parquet(run_directory / "rows.parquet")["note"]
    assert stored_notes.sort().equals(rows["note"][: len(stored_notes)].sort())
    result = lw.update(run_directory, rows, threads=1)
    assert (result.rows, result.corrected) == (0, 0)

    lw.update(run_directory, rows[-1:].with_columns(note=pl.lit("edited")), threads=1)
    assert "edited" in pl.read_parquet(run_directory / "pending.parquet")["note"]
    lw.train(rows.drop("closed"), plan=build_plan(), out=run_directory, threads=1)
    assert not (run_directory / "pending.parquet").exists()


@pytest.mark.parametrize("date_format", ["%y%m%d", "%d%m%Y", "%Y-%d-%m"])
def test_train_with_saved_plan_reuses_column_formats(tmp_path, date_format):
    path = tmp_path / "orders.csv"
    build_orders(200).drop("closed").with_columns(pl.col("day").dt.strftime(date_format)).write_csv(path)
    options = {"date_format": date_format, "kinds": {"zone": "text"}}
    first_run = lw.train(path, plan=build_plan(), out=tmp_path / "first", threads=1, **options)
    second_run = lw.train(path, plan=tmp_path / "first" / "plan.json", threads=1)
    assert second_run.record.schema == first_run.record.schema
    assert second_run.model.predict(path).equals(first_run.model.predict(path))


def test_train_with_saved_plan_drops_score_if_column_type_changes(tmp_path):
    rows = build_orders(200).drop("closed")
    run = lw.train(rows, plan=build_plan(), kinds={"zone": "text"}, test=0.2, out=tmp_path / "run", threads=1)
    run.test(again=True)
    assert lw.train(rows, plan=tmp_path / "run", threads=1).record.score
    assert lw.train(rows, plan=tmp_path / "run", kinds={"zone": "number"}, threads=1).record.score is None


def test_update_error_suggests_again_once_test_set_was_used(tmp_path, monkeypatch):
    monkeypatch.setenv("LATEWOOD_HOME", str(tmp_path / "home"))
    rows = build_orders(220).drop("closed")
    run_directory = tmp_path / "my run"
    lw.train(rows[:200], plan=build_plan(), test=0.2, out=run_directory, threads=1)

    def get_suggested_command():
        with pytest.raises(lw.LatewoodError) as raised:
            lw.update(run_directory, rows[200:])
        return shlex.split(raised.value.remedy.partition(": ")[2])

    assert get_suggested_command() == ["latewood", "test", str(run_directory)]
    lw.train(rows[:200], plan=build_plan(trees=4), test=0.2, threads=1).test()
    assert get_suggested_command() == ["latewood", "test", str(run_directory), "--again"]
    lw.test(run_directory, again=True)
    assert lw.update(run_directory, rows[200:]).rows == 20


@pytest.mark.parametrize("has_all_keys", [True, False])
def test_sharded_model_update_rejects_changed_time_of_early_row(tmp_path, monkeypatch, has_all_keys):
    # Lower the limits so that 600 rows are sharded, and the model stores hashes of only some of them.
    monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 6000)
    monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 6000)
    monkeypatch.setattr(partitioned, "MAX_STORED_LABELS", 60)
    monkeypatch.setattr(partitioned, "MAX_STORED_KEYS", 10_000 if has_all_keys else 100)
    rows = build_orders(620).drop("closed")
    model = lw.train(rows[:600], plan=build_plan(id="order"), out=tmp_path / "run", threads=1).model
    assert not model.fitted_rows.is_fully_hashed
    for index in range(3):
        with pytest.raises(lw.LatewoodError, match="run directory"):
            model.update(rows[index].with_columns(day=rows["day"][-1]))
    updated = model.update(rows[600:], mode=None if has_all_keys else "append")
    assert len(updated.update_buffer.buffered_rows) == 20


def test_monitor_excludes_training_rows_by_format_2_hashes_or_skips_check():
    rows = build_orders(400).select("size", "zone", "price")
    model = lw.train(rows[:300], plan=build_plan(time=(), time_order=True), test=0.2, threads=1).test(again=True).model
    expected_score = lw.monitor(model, rows[300:]).score
    # Build a model like one saved in file format 2, which has only `legacy_hasher` and the hashes in `latest_labels`.
    legacy_hasher = msgspec.structs.replace(model.fitted_rows.legacy_hasher, columns=("size", "zone"))
    training_rows = lw.split(rows[:300], "price", time_order=True, test=0).development_set
    row_hashes = legacy_hasher.hash_rows(training_rows, model.target)
    legacy_model = msgspec.structs.replace(
        model,
        fitted_rows=msgspec.structs.replace(
            model.fitted_rows, legacy_hasher=legacy_hasher, latest_labels=row_hashes, hasher=None, hashes=None
        ),
    )
    assert lw.monitor(legacy_model, rows).score == pytest.approx(expected_score)
    assert "training rows" in lw.monitor(legacy_model, rows[:300]).unchecked[0]
    for fitted_rows in (None, msgspec.structs.replace(legacy_model.fitted_rows, is_fully_hashed=False)):
        report = lw.monitor(msgspec.structs.replace(legacy_model, fitted_rows=fitted_rows), rows)
        assert "may include training rows" in report.unchecked[0]
