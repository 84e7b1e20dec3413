"""Tests that an update keeps a stored row whose new label is unreadable, and deletes one whose label is null.

`train_run` returns a run, which stores a model with its rows. `update_counts` updates it and returns the numbers of
(added, corrected) rows, and `assert_stored` compares its rows. With `mode="replace"`, the update replaces the stored
rows in its time span.

`ORDERS` has a unique "order_id", the time "day", a sample "weight" and the target "total". `KEYLESS` lacks the id.
`get_weeks(start, stop)` returns one row of "units" for each week and each of 12 shops. `ORDER_PLAN` and `PANEL_PLAN`
configure small models of these two tables.
"""

import openpyxl
import polars as pl
import pytest

import latewood as lw
from tests.training.incremental.helpers import (
    KEYLESS,
    ORDER_PLAN,
    ORDERS,
    PANEL_PLAN,
    assert_stored,
    get_weeks,
    train_run,
    update_counts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def replace_with_text(rows, name, index, text):
    """Return `rows` with the column `name` cast to strings, and `text` in row `index`."""
    return rows.with_columns(rows[name].cast(pl.String).scatter(index, text))


@pytest.mark.parametrize(
    ("name", "text", "is_retracted"),
    [
        *(("total", text, False) for text in ("#REF!", "#N/A", "pending", "12..5", "inf")),
        ("weight", "#DIV/0!", False),
        *(("total", text, True) for text in ("", "NA", "NULL")),
        ("weight", "0", True),
    ],
)
def test_update_retracts_row_only_for_explicit_null(name, text, is_retracted):
    run = train_run(ORDERS[:100], ORDER_PLAN, id="order_id")
    # The counts are of added and of corrected rows. A retraction is a correction.
    assert update_counts(run, replace_with_text(ORDERS[:120], name, 5, text)) == (20, is_retracted)
    assert_stored(run, ORDERS[:120].filter((pl.int_range(120) != 5) | (not is_retracted)))


def test_workbook_error_cell_does_not_retract_class_label(tmp_path):
    rows = ORDERS[:120].with_columns(total=(pl.col("total") > 65).cast(pl.String).replace({"true": "a", "false": "b"}))
    run = train_run(rows[:100], ORDER_PLAN)
    workbook = openpyxl.Workbook()
    for row in [rows.columns, *replace_with_text(rows, "total", 5, "#REF!").rows()]:
        workbook.active.append(row)
    workbook.save(tmp_path / "rows.xlsx")
    assert update_counts(run, tmp_path / "rows.xlsx") == (20, 0)


@pytest.mark.parametrize("mode", [None, "replace"])
@pytest.mark.parametrize(
    ("rows", "plan"),
    [(ORDERS, ORDER_PLAN), (KEYLESS, ORDER_PLAN), (KEYLESS.drop("day"), lw.Plan("total", time_order=True, trees=3))],
)
def test_update_with_full_table_keeps_row_with_unreadable_target(rows, plan, mode):
    run = train_run(rows[:100], plan)
    assert update_counts(run, replace_with_text(rows[:120], "total", 5, "#REF!"), mode=mode) == (20, 0)
    assert_stored(run, rows[:120])


def test_unreadable_version_does_not_supersede_earlier_version():
    rows = replace_with_text(pl.concat([ORDERS[:100], ORDERS[5]]), "total", 100, "#REF!")
    assert_stored(train_run(rows, ORDER_PLAN, id="order_id"), ORDERS[:100])


def test_unreadable_target_is_not_filled_with_zero():
    # `absent="zero"` adds a row with target 0 wherever a shop has no row for a week.
    run = train_run(get_weeks(0, 30), PANEL_PLAN, absent="zero")
    # Each week has 12 shops, so two weeks less the unreadable row add 23 rows.
    assert update_counts(run, replace_with_text(get_weeks(30, 32), "units", 3, "#REF!")) == (23, 0)
    assert update_counts(run, get_weeks(32, 33)) == (12, 0)


@pytest.mark.parametrize("text", ["#REF!", "", "1900-01-01"])
@pytest.mark.parametrize("rows", [ORDERS, KEYLESS])
def test_replace_mode_rejects_row_without_valid_time(rows, text):
    run = train_run(rows[:100], ORDER_PLAN)
    with pytest.raises(lw.LatewoodError, match="1 rows have no valid time"):
        update_counts(run, replace_with_text(rows[:120], "day", 50, text), mode="replace")
    assert_stored(run, rows[:100])
