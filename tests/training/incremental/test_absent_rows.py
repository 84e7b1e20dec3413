"""Tests that updates under `absent="zero"` fill omitted periods with 0."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    FAST_OPTIONS,
    PANEL_PLAN,
    START_TIME,
    get_weeks,
    make_sparse_sales,
    replace_value,
    train_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drop_zeros(sales):
    return sales.filter(pl.col("units").ne_missing(0))


def read_stored_sales(run_directory):
    return pl.read_parquet(run_directory / "rows.parquet").select("week", "shop", "units").sort("week", "shop").rows()


@pytest.mark.parametrize("has_null_label", [False, True])
def test_update_fills_absent_rows_but_not_null_labels(has_null_label, tmp_path):
    sales = replace_value(make_sparse_sales(), "units", 479, None) if has_null_label else make_sparse_sales()
    lw.train(drop_zeros(sales[:-8]), "units", time="week", absent="zero", out=tmp_path / "run", **FAST_OPTIONS)
    result = lw.update(tmp_path / "run", drop_zeros(sales[-8:]))
    assert read_stored_sales(tmp_path / "run") == sales.drop_nulls().rows()
    assert result.model.forecast(1)["week"].to_numpy()[0] == START_TIME + np.timedelta64(61, "W")


def test_replace_mode_sets_absent_rows_to_zero(tmp_path):
    lw.train(
        drop_zeros(make_sparse_sales()[:-8]), "units", time="week", absent="zero", out=tmp_path / "run", **FAST_OPTIONS
    )
    sales = replace_value(make_sparse_sales(), "units", 479, 0)
    assert lw.update(tmp_path / "run", drop_zeros(sales[-40:]), mode="replace").corrected == 1
    assert read_stored_sales(tmp_path / "run") == sales.rows()


def test_later_update_does_not_fill_null_label():
    run = train_run(get_weeks(0, 60), PANEL_PLAN, absent="zero")
    lw.update(run, get_weeks(60, 61)[1:].with_columns(units=pl.when(pl.col("shop") != "s1").then("units")))
    lw.update(run, get_weeks(61, 62))
    assert run.datasets.development_set.frame.filter(units=0)["shop"].to_list() == ["s0"]
