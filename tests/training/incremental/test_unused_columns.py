"""Tests that a run keeps the columns that its model does not read up to date."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from tests.training.incremental.helpers import (
    KEYLESS,
    ORDER_PLAN,
    ORDERS,
    add_to_value,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("rows", [ORDERS, KEYLESS])
def test_update_stores_correction_to_unused_column(rows):
    rows = rows[:220].with_columns(discount=pl.int_range(220) % 7)
    run = train_run(rows[:200], ORDER_PLAN.but(drop="discount"))
    lw.update(run, rows.drop("discount"))
    expected = run.model.predict(rows)
    corrected = add_to_value(rows, "discount", 5, 0.5)
    # 21 rows change: the corrected one, and the 20 that were added without the column.
    assert [update_counts(run, batch) for batch in (corrected, corrected, rows.drop("discount"))] == [
        (0, 21),
        (0, 0),
        (0, 0),
    ]
    assert_frame_equal(run.datasets.development_set.frame.drop("day"), corrected.drop("day"), check_row_order=False)
    assert_frame_equal(run.model.predict(rows), expected)


def test_update_keeps_stored_values_of_omitted_column():
    rows = ORDERS[:200].with_columns(discount=pl.int_range(200) % 7)
    run = train_run(rows, ORDER_PLAN.but(drop="discount"))
    assert update_counts(run, add_to_value(ORDERS[:201], "total", 5, 1)) == (1, 1)
    assert run.datasets.development_set.frame["discount"].to_list() == [*rows["discount"], None]
