"""Tests which rows an update learns, holds as pending until their labels are final, or reorders."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.core.durations import SECONDS_PER_DAY
from latewood.data.postdated_times import infer_extraction_time
from tests.training.incremental.helpers import (
    KEYLESS,
    ORDER_PLAN,
    make_orders,
    postdate_row,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("has_id", [True, False])
def test_pending_rows_are_learned_once_mature(has_id, tmp_path):
    rows = make_orders(1200).with_columns(total=pl.col("total") % 3 < 1).drop([] if has_id else ["order_id"])
    # Positive labels arrive after 1 day and negative ones after 12, so the newest rows are biased.
    rows = rows.with_columns(settled=pl.col("day") + pl.duration(days=pl.when("total").then(1).otherwise(12)))
    week_indices = ((rows["settled"] - rows["day"][800]).dt.total_days() // 7).to_numpy()
    run = train_run(rows.filter(week_indices < 0), ORDER_PLAN, known_at="settled", test=0.15, out=tmp_path / "run")
    lw.test(run.folder, threads=1)
    for week_index in range(4):
        lw.update(run.folder, rows.filter(week_indices == week_index), threads=1)
    last_mature_day = rows.filter(week_indices == 3)["settled"].max() - np.timedelta64(12, "D").item()
    expected = rows.filter(pl.col("day") <= last_mature_day)
    assert sorted(pl.read_parquet(run.folder / "rows.parquet")["size"]) == sorted(expected["size"])


def test_outlying_label_time_does_not_advance_maturity_cutoff():
    rows = make_orders(900).with_columns(settled=pl.col("day") + pl.duration(days=10))
    model = lw.fit(rows[:700], ORDER_PLAN.but(known_at="settled"), threads=1)
    immature = rows[700:760].with_columns(settled=pl.col("day").max() + pl.duration(days=4))
    mistyped = rows[760:761].with_columns(pl.col("settled") + pl.duration(days=365))
    assert model.update(pl.concat([immature, mistyped])).update_buffer is None


def test_postdated_row_does_not_advance_maturity_cutoff():
    rows = make_orders(900).with_columns(settled=pl.col("day") + pl.duration(days=pl.int_range(900) % 10 + 1))
    settled_rows = rows.filter(pl.col("settled") <= rows["day"][700])
    plan = ORDER_PLAN.but(known_at="settled")
    model = lw.fit(settled_rows, plan, threads=1)
    postdated = postdate_row(rows[700], 0, 60).with_columns(settled=settled_rows["settled"].max())
    assert model.update(postdated).update_buffer is None
    assert lw.fit(pl.concat([settled_rows, postdated]), plan, threads=1).profile.row_count == model.profile.row_count


def test_infer_extraction_time_ignores_isolated_late_label():
    weeks = np.arange(50).repeat(4) * 7.0 * SECONDS_PER_DAY
    assert infer_extraction_time(weeks, np.append(weeks, weeks[-1] + 61 * SECONDS_PER_DAY)) == weeks[-1]


def test_ordered_table_with_inserted_rows_is_stored_in_file_order():
    rows = KEYLESS.drop("day")[:220]
    run = train_run(pl.concat([rows[:50], rows[52:200]]), lw.Plan("total", time_order=True, trees=3))
    assert update_counts(run, rows)[0] == 22
    assert_frame_equal(run.datasets.development_set.frame, rows)
