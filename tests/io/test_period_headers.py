"""Tests for detecting the header of wide tables with a column for each period."""

import numpy as np
import pandas as pd
import pytest

from latewood.io.read import read_table

MONTHS = pd.date_range("2020-01-31", periods=14, freq="ME")
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%Y-%m", "%b-%y", "%B %Y", "%Y%m", "%Y%m%d", "%Y.%m", "%G-W%V"]
HEADERS = [list(MONTHS.strftime(date_format)) for date_format in DATE_FORMATS]
HEADERS += [list(MONTHS.to_period("Q").astype(str).unique()), list(map(str, range(1, 53))), ["2020-01-31"]]
HEADERS += [list((MONTHS - pd.Timestamp("1899-12-30")).days.astype(str))]  # Spreadsheet serial dates.


def make_sales(columns):
    counts = np.random.default_rng(0).poisson(200, (30, len(columns)))
    return pd.DataFrame(counts, pd.Index([f"item {index}" for index in range(30)], name="product"), columns)


@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header[0])
def test_row_of_period_labels_is_header(tmp_path, header):
    make_sales(header).to_csv(tmp_path / "wide.csv")
    frame = read_table(tmp_path / "wide.csv").frame
    assert frame.columns == ["product", *header]
    assert frame.height == 30


def test_row_of_date_cells_in_workbook_is_header(tmp_path):
    make_sales(MONTHS).to_excel(tmp_path / "wide.xlsx")
    assert read_table(tmp_path / "wide.xlsx").frame.height == 30


@pytest.mark.parametrize(
    "make_row",
    [
        lambda index: [f"2020-01-{index + 1:02}", f"2020-02-{index % 28 + 1:02}", index],
        lambda index: [f"2020-01-{index + 1:02}", "" if index else "2020-03-01", index],
        lambda index: range(index + 1, index + 9),
        lambda index: [202001 + index % 9, 202002 + index % 9, 202003 + index % 9],
    ],
)
def test_first_row_similar_to_body_is_not_header(tmp_path, make_row):
    (tmp_path / "rows.csv").write_text("\n".join(",".join(map(str, make_row(index))) for index in range(30)))
    assert read_table(tmp_path / "rows.csv").frame.height == 30
