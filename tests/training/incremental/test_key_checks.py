"""Tests that an update is refused if a declared key or a panel's key does not identify rows."""

import polars as pl
import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    ORDER_PLAN,
    ORDERS,
    PANEL,
    PANEL_PLAN,
    STORED_COUNT,
    make_timestamped_orders,
    train_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_declared_key_rejects_non_unique_column():
    with pytest.raises(lw.LatewoodError, match="does not identify"):
        train_run(ORDERS, ORDER_PLAN, id="shop")
    run = train_run(ORDERS[:400], ORDER_PLAN)
    for update in (run.model.update, lambda rows, **options: lw.update(run, rows, **options)):
        with pytest.raises(lw.LatewoodError, match="does not identify"):
            update(ORDERS[400:], id="shop")


def test_panel_key_rejects_new_value_of_constant_column():
    rows = PANEL.with_columns(country=pl.lit("NO"))
    model = lw.fit(rows[:720], PANEL_PLAN, threads=1)
    with pytest.raises(lw.LatewoodError, match="constant in training"):
        model.update(pl.concat([rows[720:732], rows[720:732].with_columns(country=pl.lit("SE"))]))


def test_declared_key_rejects_constant_default_id(run_directory):
    batch = make_timestamped_orders()[STORED_COUNT:]
    with pytest.raises(lw.LatewoodError, match="100 of 100 rows differ"):
        lw.update(run_directory, batch.with_columns(order_id=0), id="order_id")
    assert lw.update(run_directory, batch.with_columns(order_id=pl.lit(None, pl.Int64)), id="order_id").rows == 100


def test_panel_key_rejects_rows_that_differ_in_most_text_inputs():
    names = ("street", "block", "flat_type")
    rows = PANEL.with_columns(
        (pl.lit(name) + (pl.int_range(pl.len()).shuffle(seed) % 5).cast(pl.String)).alias(name)
        for seed, name in enumerate(names)
    )
    model = lw.fit(rows[:720], PANEL_PLAN, threads=1)
    batch = rows[720:732]
    corrected_row = batch[:1].with_columns(street=pl.lit("other"))
    assert len(model.update(pl.concat([batch, corrected_row])).update_buffer.buffered_rows) == 12

    distinct_row = batch[:1].with_columns(pl.lit("other").alias(name) for name in names)
    with pytest.raises(lw.LatewoodError, match='differ in "street", "block"'):
        model.update(pl.concat([batch, distinct_row]))
    key_columns = model.fitted_rows.hasher.row_key.columns
    assert len(model.update(pl.concat([batch, distinct_row]), id=key_columns).update_buffer.buffered_rows) == 12
    updated_model = model.update(pl.concat([batch, distinct_row]), id=(*key_columns, "street"))
    assert len(updated_model.update_buffer.buffered_rows) == 13
