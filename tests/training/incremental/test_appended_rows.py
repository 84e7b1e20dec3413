"""Tests that an update appends rows without a key, unless they may be corrections of stored rows."""

import polars as pl
import pytest

import latewood as lw
from latewood.data.sharding import partitioner
from tests.training.incremental.helpers import (
    KEYLESS,
    ORDER_PLAN,
    add_to_value,
    assert_stored,
    postdate_row,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BINARY_ORDERS = KEYLESS.with_columns(total=pl.col("total") % 2 > 1)


@pytest.mark.parametrize("day_count", [3, 60])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_postdated_row_does_not_block_later_batches(day_count, is_sharded, tmp_path, monkeypatch):
    if is_sharded:  # Limits this low force the table into shards.
        monkeypatch.setattr(partitioner, "MAX_IN_MEMORY_ELEMENTS", 6000)
        monkeypatch.setattr(partitioner, "ELEMENTS_PER_SHARD", 6000)
    rows = postdate_row(KEYLESS, 402, day_count)
    run = train_run(rows[:405], ORDER_PLAN, out=tmp_path / "run")
    assert [update_counts(run, rows[start : start + 15])[0] for start in (405, 420, 435)] == [15] * 3
    assert_stored(run, rows[:450])
    with pytest.raises(lw.LatewoodError, match="precede"):
        lw.update(run, add_to_value(rows[300], "size", 0, 1))


def test_corrected_date_of_a_postdated_row_is_refused():
    run = train_run(postdate_row(KEYLESS[:405], 402, 60), ORDER_PLAN)
    with pytest.raises(lw.LatewoodError, match="no key"):
        lw.update(run, KEYLESS[402])


@pytest.mark.parametrize(
    ("stored", "batch"),
    [
        (KEYLESS, add_to_value(KEYLESS[402], "total", 0, 1)),
        (KEYLESS, add_to_value(KEYLESS[402], "size", 0, 1)),
        (KEYLESS, postdate_row(KEYLESS[:405], 200, 30)),
        (BINARY_ORDERS, add_to_value(BINARY_ORDERS[:420], "size", 402, 1)),
        (BINARY_ORDERS, add_to_value(BINARY_ORDERS[400:405], "size", 2, 1)),
    ],
)
def test_correction_from_the_last_stored_time_on_is_refused(stored, batch):
    run = train_run(stored[:405], ORDER_PLAN)
    with pytest.raises(lw.LatewoodError, match="no key"):
        lw.update(run, batch)
    assert update_counts(run, stored[403:420]) == (15, 0)
