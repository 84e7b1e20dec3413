"""Tests updates of standalone models, which store only hashes of their training rows, and of format 2 files."""

import shutil

import polars as pl
import pytest

import latewood as lw
from latewood.model import fitted_rows as fitted_rows_module
from tests.paths import FIXTURES_DIRECTORY
from tests.training.incremental.helpers import (
    ORDER_PLAN,
    ORDERS,
    postdate_row,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FORMAT_2_DIRECTORY = FIXTURES_DIRECTORY / "format-2"


def test_standalone_model_rejects_rows_older_than_its_hashes(monkeypatch):
    monkeypatch.setattr(fitted_rows_module, "MAX_HASHED_ROWS", 200)
    monkeypatch.setattr(fitted_rows_module, "MAX_STORED_LABELS", 100)
    fitted_rows = pl.concat([ORDERS[:50], ORDERS[55:400]])
    run = train_run(fitted_rows, ORDER_PLAN)
    assert len(run.model.update(pl.concat([fitted_rows, ORDERS[400:420]])).update_buffer.buffered_rows) == 20
    with pytest.raises(lw.LatewoodError, match="that early"):
        run.model.update(ORDERS[50:55])
    assert len(run.model.update(ORDERS[50:55], mode="append").update_buffer.buffered_rows) == 5
    assert update_counts(run, ORDERS[:400]) == (5, 0)


def test_update_buffer_omits_dropped_columns():
    rows = ORDERS.with_columns(email=pl.lit("someone@example.org"))
    model = lw.fit(rows[:400], ORDER_PLAN.but(drop="email"), threads=1).update(rows[400:])
    assert "email" not in model.update_buffer.packed_rows.to_dataset(model.schema, is_temporal=True).frame.columns


def test_legacy_rows_can_be_duplicated_and_corrected(tmp_path):
    directory = shutil.copytree(FORMAT_2_DIRECTORY / "runs" / "updated", tmp_path / "run")
    model_path = shutil.copy(directory / "model.lw", tmp_path)
    model = lw.load(model_path)
    rows = pl.read_parquet(directory / "rows.parquet").select(list(model.schema.drop_joined_columns().formats))
    corrected = pl.concat([rows[:-2], rows[-2:].with_columns(pl.col("outcome").replace({"Yes": "No", "No": "Yes"}))])
    for path in (directory, model_path):
        assert update_counts(path, rows) == (0, 0)
        assert update_counts(path, corrected, mode="replace") == (2, 2)
        assert update_counts(path, corrected) == (0, 0)
        assert len(lw.load(path).update_buffer.buffered_rows) == len(model.update_buffer.buffered_rows)


def test_legacy_row_is_corrected_and_retracted_by_key(tmp_path):
    model_path = shutil.copy(FORMAT_2_DIRECTORY / "models" / "updated-series.lw", tmp_path)
    rows = pl.read_csv(FORMAT_2_DIRECTORY / "models" / "updated-series.rows.csv", try_parse_dates=True)
    learned_rows = lw.load(model_path).update_buffer.buffered_rows
    first_week = rows.filter(pl.col("week") == rows["week"].min())
    previous_week_row = first_week[:1].with_columns(pl.col("week") - pl.duration(weeks=1))
    assert update_counts(model_path, previous_week_row) == (0, 1)
    assert update_counts(model_path, previous_week_row.with_columns(sales=None)) == (0, 1)
    assert len(lw.load(model_path).update_buffer.buffered_rows) == len(learned_rows) - 1


def test_standalone_model_rejects_new_time_for_early_id(monkeypatch):
    monkeypatch.setattr(fitted_rows_module, "MAX_HASHED_ROWS", 200)
    monkeypatch.setattr(fitted_rows_module, "MAX_STORED_LABELS", 100)
    model = train_run(ORDERS[:400], ORDER_PLAN, id="order_id").model
    assert len(model.update(ORDERS[:420]).update_buffer.buffered_rows) == 20
    with pytest.raises(lw.LatewoodError, match="early row"):
        model.update(postdate_row(ORDERS[5], 0, 40))
