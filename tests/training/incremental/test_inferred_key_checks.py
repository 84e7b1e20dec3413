"""Tests which row key is inferred, and that an update which contradicts it is refused."""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    FIRST_DAY,
    KEYLESS,
    ORDER_PLAN,
    ORDERS,
    STORED_COUNT,
    count_stored_rows,
    make_timestamped_orders,
    postdate_row,
    replace_value,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("ids", "is_key"),
    [
        (pl.Series("order_id", range(400)), True),
        (pl.Series("ticket", [f"T-{index}" for index in range(400)]), True),
        (pl.Series("invoice", range(9000, 9400)), True),
        (pl.Series("order_id", [None, 5, *range(5, 403)]), True),
        (pl.Series("row", range(400)), False),
        (pl.Series("cents", np.random.default_rng(0).choice(10**6, 400, replace=False)), False),
        (pl.Series("customer_id", np.arange(400) % 150), False),
    ],
)
def test_inferred_key_is_id_like_column_and_time(ids, is_key):
    model = lw.fit(KEYLESS[:400].with_columns(ids), ORDER_PLAN, threads=1)
    assert model.fitted_rows.hasher.row_key.columns == ((ids.name, "day") if is_key else ())


def test_inferred_key_excludes_sparse_entity():
    customers = pl.Series(np.random.default_rng(0).integers(190, size=400)).cast(pl.String)
    rows = KEYLESS[:400].with_columns(customer="c" + customers, day=FIRST_DAY + (np.arange(400) // 2).astype("m8[D]"))
    assert lw.fit(rows, ORDER_PLAN.but(entity="customer"), threads=1).fitted_rows.hasher.row_key.columns == ()


def test_train_and_update_print_row_key(run_cli, tmp_path):
    ORDERS[:400].write_csv(tmp_path / "old.csv")
    ORDERS[390:420].write_csv(tmp_path / "new.csv")
    run = train_run(tmp_path / "old.csv", ORDER_PLAN, out=tmp_path / "run")
    assert 'matches rows by "order_id", "day"' in str(run)
    stdout = run_cli("update", "run", "new.csv", "--id", "order_id", "--mode", "append").stdout
    assert "New rows: 20." in stdout
    assert '"order_id", as declared' in stdout


def test_inferred_key_rejects_id_moved_past_last_stored_time():
    run = train_run(ORDERS[:400], ORDER_PLAN)
    with pytest.raises(lw.LatewoodError, match="another time"):
        lw.update(run, postdate_row(ORDERS[:420], 390, 2))
    assert update_counts(run, ORDERS[380:400].with_columns(pl.col("day") + pl.duration(days=2))) == (20, 0)


def test_inferred_key_rejects_truncated_times(run_directory):
    resaved = make_timestamped_orders().with_columns(pl.col("placed").dt.truncate("1m"))
    with pytest.raises(lw.LatewoodError, match="inferred"):
        lw.update(run_directory, resaved)
    assert lw.update(run_directory, resaved, id="order_id").rows == 100
    assert count_stored_rows(run_directory) == 600


def test_inferred_key_rejects_renumbered_ids(run_directory):
    renumbered = make_timestamped_orders().with_columns(pl.col("order_id") + 5000)
    with pytest.raises(lw.LatewoodError, match="inferred"):
        lw.update(run_directory, renumbered)
    lw.update(run_directory, renumbered, mode="replace", refit=True)
    assert count_stored_rows(run_directory) == 600


def test_inferred_key_rejects_distinct_rows_with_same_id(run_directory):
    batch = make_timestamped_orders()[STORED_COUNT:]
    second_lines = batch.with_columns(pl.col("size") + 1, pl.col("price") + 3)
    with pytest.raises(lw.LatewoodError, match="share"):
        lw.update(run_directory, pl.concat([batch, second_lines]))
    assert lw.update(run_directory, pl.concat([batch, second_lines]), id=["order_id", "placed", "size"]).rows == 200


def test_inferred_key_rejects_corrected_date(run_directory):
    corrected = replace_value(make_timestamped_orders(), "placed", 5, make_timestamped_orders()["placed"][60])
    with pytest.raises(lw.LatewoodError, match='id="order_id"'):
        lw.update(run_directory, corrected)
    result = lw.update(run_directory, corrected, id="order_id")
    assert (result.rows, result.corrected, count_stored_rows(run_directory)) == (100, 1, 600)
