"""Tests for reading the table of an xlsx workbook.

`build_workbook` puts its argument in column "a", beside a second column "b". `read_first_frame` returns all of a small
table, before its text is parsed. `header` is the one-based row number of the header, or None to detect it.
"""

from datetime import date, datetime, timedelta

import pandas as pd
import pytest

import latewood as lw
from tests.io.helpers import build_workbook, read_first_frame, rewrite_xlsx_sheets

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.5, "#NAME?", "#DIV/0!", 2.5], ["1.5", "#NAME?", "#DIV/0!", "2.5"]),
        ([timedelta(hours=30), "-", timedelta(hours=2)], [timedelta(hours=30), None, timedelta(hours=2)]),
        ([3e-11, 1.234567891234e-7, "-", 4], ["3e-11", "1.234567891234e-07", "-", "4"]),
        ([date(2024, 1, 1), datetime(2024, 1, 2, 3)], [datetime(2024, 1, 1), datetime(2024, 1, 2, 3)]),
        ([True, None, False], [True, None, False]),
    ],
)
def test_read_sheet_preserves_cell_values(xlsx_path, values, expected):
    build_workbook(values).save(xlsx_path)
    assert read_first_frame(xlsx_path)["a"].to_list() == expected


def test_hidden_sheet_is_read_only_by_name(xlsx_path):
    workbook = build_workbook(range(9))
    hidden_sheet = workbook.create_sheet("lookup")
    hidden_sheet.sheet_state = "veryHidden"
    for row in [("key", "value"), *[("k", value) for value in range(99)]]:
        hidden_sheet.append(row)
    workbook.save(xlsx_path)
    assert read_first_frame(xlsx_path).columns == ["a", "b"]
    assert read_first_frame(xlsx_path, sheet="lookup").columns == ["key", "value"]


@pytest.mark.parametrize(("offset", "header"), [(0, None), (3, None), (3, 4)])
def test_merged_cell_value_fills_each_row(xlsx_path, offset, header):
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=4).repeat(3), "shop": list("abc") * 4, "y": 1})
    frame.loc[4, "y"] = None
    # pandas writes the repeated days of a MultiIndex as merged cells.
    frame.set_index(["day", "shop"]).to_excel(xlsx_path, startrow=offset, startcol=offset)
    actual = read_first_frame(xlsx_path, header=header)
    assert actual["day"].to_list() == frame["day"].tolist()
    assert actual["y"].null_count() == 1


def test_truncated_sheet_is_reported_as_corrupt(xlsx_path):
    build_workbook(range(40)).save(xlsx_path)
    rewrite_xlsx_sheets(xlsx_path, lambda sheet: sheet[:900])
    with pytest.raises(lw.LatewoodError, match="corrupt"):
        read_first_frame(xlsx_path)


def test_empty_sheets_and_formatted_empty_cells_are_ignored(xlsx_path):
    workbook = build_workbook(range(9))
    workbook.create_sheet("empty", 0)
    workbook["Sheet"]["XFD1048576"].number_format = "0.00"  # The last possible cell of a sheet.
    workbook.save(xlsx_path)
    assert read_first_frame(xlsx_path).shape == (9, 2)
    with pytest.raises(lw.LatewoodError, match="empty"):
        read_first_frame(xlsx_path, sheet="empty")
