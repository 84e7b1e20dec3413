"""Tests the label checks that updates share with training, and that one anomalous row does not disable them."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    FAST_OPTIONS,
    KEYLESS,
    ORDER_PLAN,
    STORED_COUNT,
    assert_stored,
    make_timestamped_orders,
    replace_value,
    train_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(("column", "value"), [("net", None), ("net", 3000.0), ("total", 5000.0), ("total", 70.0)])
def test_leakage_check_detects_sum_despite_anomalous_row(column, value):
    net, tax = np.random.default_rng(1).uniform(0, 50, (2, 600)).round(2)
    rows = make_timestamped_orders().drop("price").with_columns(net=net, tax=tax, total=net + tax)
    with pytest.raises(lw.LatewoodError, match='"net", "tax" add up to "total"'):
        lw.train(replace_value(rows, column, 100, value), "total", time="placed", **FAST_OPTIONS)


def test_sentinel_target_is_detected_despite_outlier(tmp_path):
    rows = replace_value(replace_value(make_timestamped_orders(), "price", 100, -999.0), "price", 200, 8123.0)
    rows = rows.drop("order_id")
    run = lw.train(rows[:STORED_COUNT], "price", time="placed", out=tmp_path / "run", **FAST_OPTIONS)
    assert {"placeholder", "outlier"} <= {finding.code for finding in run.findings}
    assert lw.update(tmp_path / "run", rows).rows == 100


def test_update_error_names_unknown_classes(tmp_path):
    rows = make_timestamped_orders().with_columns(
        paid=pl.when(pl.col("price") > 80).then(pl.lit("yes")).otherwise(pl.lit("no"))
    )
    rows = rows.drop("price")
    lw.train(rows[:STORED_COUNT], "paid", time="placed", out=tmp_path / "run", **FAST_OPTIONS)
    renamed = rows[STORED_COUNT:].with_columns(pl.col("paid").replace({"yes": "settled", "no": "unpaid"}))
    with pytest.raises(lw.LatewoodError, match='"settled"'):
        lw.update(tmp_path / "run", renamed)
    assert lw.update(tmp_path / "run", renamed, keep="paid", refit=True).rows == 100


def test_update_drops_same_invalid_rows_as_training():
    sentinel_row = KEYLESS[399:400].with_columns(total=-999_999.0)
    mistyped = KEYLESS[:1].with_columns(pl.col("day") - pl.duration(days=9000))
    run = train_run(pl.concat([sentinel_row, mistyped, KEYLESS[:400]]), ORDER_PLAN)
    for mode in (None, "replace"):
        lw.update(run, pl.concat([sentinel_row, mistyped, KEYLESS[300:420]]), mode=mode)
        assert_stored(run, KEYLESS[:420])


@pytest.mark.parametrize("is_descending", [False, True])
@pytest.mark.parametrize("is_immature", [False, True])
def test_maturity_check_ignores_row_order_within_a_time(is_descending, is_immature):
    indices = np.arange(2400)
    # Eight periods of 300 rows. If immature, the last period has no positive label.
    labels = (indices % 10 == 0) & ~(is_immature & (indices >= 2100))
    rows = pl.DataFrame({"month": np.datetime64("2022-01-03") + 28 * (indices // 300), "x": indices % 7, "y": labels})
    rows = pl.concat([rows[:1800], rows[1800:].sort("month", "y", descending=[False, is_descending])])
    if is_immature:
        with pytest.raises(lw.LatewoodError, match="90% of the rows to 100%"):
            lw.split(rows, "y", time="month")
    else:
        lw.split(rows, "y", time="month")
