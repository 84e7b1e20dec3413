"""Tests which rows an update adds, replaces and removes. `update_counts` returns (added, corrected)."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.data.sharding import partitioner
from tests.training.incremental.helpers import (
    KEYLESS,
    ORDER_PLAN,
    ORDERS,
    PANEL_PLAN,
    STORED_COUNT,
    assert_same_predictions,
    assert_stored,
    count_stored_rows,
    get_weeks,
    make_timestamped_orders,
    replace_value,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("refit", [False, True])
def test_declared_id_keeps_last_version(is_sharded, refit, tmp_path, monkeypatch):
    if is_sharded:  # Limits this low force the table into shards.
        monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 6000)
        monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 6000)
    run = train_run(
        pl.concat([ORDERS[:5], ORDERS[:15], ORDERS[20:400]]), ORDER_PLAN, id="order_id", out=tmp_path / "run"
    )
    assert run.datasets.development_set.is_sample == is_sharded
    assert "order_id" not in run.model.columns
    # Rows 15 to 19 and 400 to 449 are new.
    assert update_counts(run, ORDERS[:450], refit=refit) == (55, 0)

    moved = ORDERS[[3, 420]].with_columns(pl.col("day") + pl.duration(days=1), size=0.25)
    retracted = pl.concat(
        [ORDERS[[4, 421]].with_columns(weight=0.0), ORDERS[[5]].with_columns(total=None)], how="vertical_relaxed"
    )
    zero_padded = pl.concat([ORDERS[[3]], moved, retracted]).with_columns(
        order_id="00" + pl.col("order_id").cast(pl.String)
    )
    assert update_counts(run, zero_padded, refit=refit) == (0, 5)
    assert_stored(run, pl.concat([ORDERS[:450].join(pl.concat([moved, retracted]), on="order_id", how="anti"), moved]))

    assert update_counts(run, ORDERS[:450].with_columns(pl.col("order_id").cast(float)), refit=refit) == (3, 2)
    assert_stored(run, ORDERS[:450])


def test_ids_beyond_float_precision_stay_distinct():
    rows = ORDERS.with_columns(pl.col("order_id") + 2**60)
    run = train_run(rows[:400], ORDER_PLAN, id="order_id")
    assert update_counts(run, rows[400:401].with_columns(order_id=7.0)) == (1, 0)
    assert update_counts(run, rows[:500].with_columns(pl.col("order_id").cast(pl.String))) == (100, 0)
    assert update_counts(run, rows[:500]) == (0, 0)


def test_null_ids_match_no_other_row():
    run = train_run(ORDERS[:400], ORDER_PLAN, id="order_id")
    null_id_rows = ORDERS[400:410].with_columns(order_id=None)
    assert [update_counts(run, null_id_rows) for _ in range(2)] == [(10, 0), (0, 0)]
    assert update_counts(run, ORDERS[:420]) == (10, 10)
    assert_stored(run, ORDERS[:420])


def test_ambiguous_inferred_key_replaces_no_row():
    same_key_row = get_weeks(58, 59)[:1].with_columns(pl.col("units") + 1)
    run = train_run(pl.concat([get_weeks(0, 60), same_key_row]), PANEL_PLAN)
    assert update_counts(run, pl.concat([get_weeks(0, 61), same_key_row])) == (12, 0)
    with pytest.raises(lw.LatewoodError, match="no key"):
        lw.update(run, same_key_row.with_columns(pl.col("units") + 1))


@pytest.mark.parametrize("drop", [(), ("hash",)])
def test_id_declared_in_update_is_kept(drop):
    ids = pl.Series("hash", np.random.default_rng(0).choice(10**6, 600, replace=False))
    rows = KEYLESS.with_columns(ids)
    run = train_run(rows[:395], ORDER_PLAN.but(drop=drop))
    lw.update(run, rows[395:420])
    model = run.model.update(rows[:450], id="hash")
    assert update_counts(run, rows[:450], id="hash") == (30, 0)
    corrected = rows[[400, 440]].with_columns(pl.col("total") + 1)
    assert update_counts(run, corrected) == (0, 2)
    assert_same_predictions(model.update(corrected), run.model, rows[450:])


def test_keyless_rows_are_skipped_appended_or_refused(tmp_path):
    run = train_run(KEYLESS[:395], ORDER_PLAN)
    KEYLESS[:405].to_pandas().to_csv(tmp_path / "1.csv", index=False, float_format="%.15g")
    KEYLESS[400:420].write_csv(tmp_path / "2.csv")
    assert update_counts(run, str(tmp_path / "*.csv")) == (25, 0)
    corrected = KEYLESS[400:410].with_columns(pl.col("total") + (pl.int_range(10) == 0))[:-1]
    for batch in (corrected, KEYLESS[400:401].with_columns(weight=0.0)):
        with pytest.raises(lw.LatewoodError, match="no key"):
            lw.update(run, batch)
    assert_stored(run, KEYLESS[:420])
    assert update_counts(run, corrected, mode="replace") == (1, 2)
    assert update_counts(run, KEYLESS[:3], mode="append") == (3, 0)
    assert_stored(run, pl.concat([KEYLESS[:400], corrected, KEYLESS[410:420], KEYLESS[:3]]))


def test_replace_mode_replaces_all_rows_but_cannot_retract_all():
    run = train_run(KEYLESS[:400], ORDER_PLAN)
    relabeled = KEYLESS[:420].with_columns(pl.col("total") + 1)
    assert update_counts(run, relabeled, mode="replace") == (420, 400)
    assert len(run.model.update_buffer.buffered_rows) == 20
    with pytest.raises(lw.LatewoodError, match="would leave"):
        lw.update(run, relabeled.with_columns(total=None), mode="replace")
    assert_stored(run, relabeled)


def test_append_mode_does_not_replace_by_key(panel_model):
    with pytest.raises(lw.LatewoodError, match="would replace"):
        panel_model.update(get_weeks(60, 61)).update(get_weeks(60, 61).with_columns(price=1.0), mode="append")
    with pytest.raises(lw.LatewoodError, match="mode"):
        panel_model.update(get_weeks(60, 61), mode="upsert")


@pytest.mark.parametrize("time_order", [True, False])
@pytest.mark.parametrize("is_distinct", [True, False])
def test_rows_without_time_are_stored_exactly_once(time_order, is_distinct):
    rows = KEYLESS.select("shop", total=pl.col("total") if is_distinct else pl.col("total") % 2 > 1)
    run = train_run(rows[:400], lw.Plan("total", time_order=time_order, trees=3))
    batches = [rows[400:450], rows[400:450], rows[420:500], rows[:550]]
    assert [update_counts(run, batch)[0] for batch in batches] == [50, 0, 50, 50]
    corrected = pl.concat([rows[:5], rows[5:6].with_columns(shop=pl.lit("shop 9")), rows[6:]])
    if is_distinct or time_order:
        with pytest.raises(lw.LatewoodError, match="no key"):
            lw.update(run, corrected)
    lw.update(run, corrected, mode="replace")
    expected = corrected.cast(pl.String)
    assert_frame_equal(run.datasets.development_set.frame.cast(pl.String), expected, check_row_order=time_order)


def test_replace_mode_rejects_span_extended_by_outlying_date(run_directory):
    orders = make_timestamped_orders()
    batch = replace_value(orders[STORED_COUNT:], "placed", 50, orders["placed"][350])
    with pytest.raises(lw.LatewoodError, match="would delete"):
        lw.update(run_directory, batch, mode="replace")
    assert count_stored_rows(run_directory) == STORED_COUNT
