"""Tests that an updated model depends only on the final rows, and that one series does not disturb the others."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from tests.training.incremental.helpers import (
    FAST_OPTIONS,
    ORDER_PLAN,
    ORDERS,
    PANEL,
    PANEL_PLAN,
    assert_same_predictions,
    get_weeks,
    make_sparse_sales,
    train_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("refit", [False, True])
def test_update_is_invariant_to_batching_order_and_previous_versions(refit):
    expected = lw.update(train_run(get_weeks(0, 60), PANEL_PLAN), get_weeks(60, 64), refit=refit).model
    run = train_run(get_weeks(0, 60), PANEL_PLAN)
    erroneous = get_weeks(64, 65)[:1].with_columns(shop=pl.lit("typo"))
    batches = [
        get_weeks(62, 64).reverse().with_columns(pl.col("price") * 100),
        erroneous,
        get_weeks(59, 60)[-1:].with_columns(units=None),
        erroneous.with_columns(units=None),
    ]
    for batch in batches:
        lw.update(run, batch)
    lw.update(run, get_weeks(59, 64).sample(fraction=1, shuffle=True, seed=0), refit=refit)
    if not refit:
        assert run.model.pipeline.preprocessor.column_encoders == expected.pipeline.preprocessor.column_encoders
    future = PANEL.drop("units")
    assert_frame_equal(run.model.forecast(2, future=future), expected.forecast(2, future=future))


def test_retracting_all_updates_restores_fitted_model(panel_model):
    model = panel_model.update(get_weeks(60, 62)).update(get_weeks(60, 62).with_columns(units=None))
    assert_same_predictions(model, panel_model, get_weeks(62, 64))


@pytest.mark.parametrize(("factor", "shops"), [(100, ["s11"]), (4, ["s11"]), (100, ["s10", "s11"]), (-50, ["s0"])])
def test_outlier_labels_do_not_affect_other_series(panel_model, factor, shops):
    batch = get_weeks(60, 68)
    is_outlier = pl.col("shop").is_in(shops) & (pl.col("week") == batch["week"].max())
    outlier_batch = batch.with_columns(units=pl.when(is_outlier).then(factor * pl.col("units")).otherwise("units"))
    other_series = get_weeks(68, 69).filter(~pl.col("shop").is_in(shops))
    expected = panel_model.update(batch).predict(other_series, interval=0.9)
    actual = panel_model.update(outlier_batch).predict(other_series, interval=0.9)
    np.testing.assert_allclose(actual.to_numpy(), expected.to_numpy(), rtol=0.04)


def test_new_related_rows_apply_to_previous_updates():
    sales = PANEL.drop("price")
    prices = {"file": PANEL.drop("units"), "time": "week", "key": "shop", "known": "always"}
    early_prices = {**prices, "file": get_weeks(0, 60).drop("units")}
    model = train_run(sales[:720], PANEL_PLAN, tables={"prices": early_prices}).model
    expected = model.update(sales[720:780], tables={"prices": prices})
    actual = model.update(sales[720:780]).update(sales[770:780], tables={"prices": prices})
    assert_same_predictions(actual, expected, sales[780:])


@pytest.mark.parametrize("options", [{"id": "order_id"}, {}])
def test_self_join_table_drops_rows_removed_by_update(options):
    # The total depends on the previous day's sizes, so training keeps a self-join aggregate.
    daily_sizes = ORDERS["size"].to_numpy().reshape(-1, 10).sum(axis=1)
    rows = ORDERS.with_columns(total=pl.col("total") + 30 * np.roll(daily_sizes, 1).repeat(10)).drop(
        [] if options else ["order_id"]
    )
    model = train_run(rows[:400], ORDER_PLAN, context=True, **options).model
    assert model.related_tables.aggregate_names
    erroneous = rows[400:420].with_columns(day=pl.col("day").reverse())
    actual = model.update(erroneous).update(rows[400:420], mode=None if options else "replace")
    expected = model.update(rows[400:420])
    for table, expected_table in zip(actual.related_tables.tables, expected.related_tables.tables, strict=True):
        np.testing.assert_array_equal(table.timestamps, expected_table.timestamps)
    assert_same_predictions(actual, expected, rows[420:430])


def test_concurrent_updates_of_model_file_keep_all_rows(panel_model, tmp_path):
    panel_model.save(tmp_path / "model.lw")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda week: lw.update(tmp_path / "model.lw", get_weeks(week, week + 1)), range(60, 63)))
    assert len(lw.load(tmp_path / "model.lw").update_buffer.buffered_rows) == 36


@pytest.mark.parametrize("has_new_period", [False, True])
def test_backfilled_new_series_does_not_shift_other_series(has_new_period):
    sales = make_sparse_sales().with_columns(pl.col("units") + 100.0)
    model = lw.train(sales[:-8], "units", time="week", horizon="4w", **FAST_OPTIONS).model
    new_shop = sales.filter(pl.col("shop") == "A")[-21:-1].with_columns(shop=pl.lit("I"), units=pl.col("units") - 60)
    batch = pl.concat([new_shop, sales[-8:]]) if has_new_period else new_shop
    forecast = model.update(batch).forecast(1).filter(pl.col("shop") != "I")
    # The series average 100 plus a Poisson mean of 0.6.
    np.testing.assert_allclose(forecast["prediction"], 100.6, rtol=0.03)
