"""Tests for writing tables as CSV and Parquet."""

import os
from datetime import date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import latewood as lw
from latewood.io.dataframe import ColumnSelection
from latewood.io.write import write_table
from tests.io.helpers import read_first_frame


def test_write_table_escapes_spreadsheet_formulas(tmp_path):
    write_table([pl.DataFrame({"=a": ["=1+1", "@x", "-5", "+cmd", "plain"], "b": [-1.5] * 5})], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == [
        "'=a,b",
        "'=1+1,-1.5",
        "'@x,-1.5",
        "-5,-1.5",
        "'+cmd,-1.5",
        "plain,-1.5",
    ]


def test_write_table_preserves_passthrough_columns(save_parquet, tmp_path):
    id_columns = pl.DataFrame(
        {
            "decimal": pl.Series([Decimal(10**30 + 1)], dtype=pl.Decimal(38, 0)),
            "binary": [b"a\xff"],
            "day": [date(2024, 1, 2)],
            "zoned": [datetime(2024, 1, 2, 3, 4, 5, 6, ZoneInfo("Asia/Tokyo"))],
            "wait": [timedelta(seconds=90)],
            "label": pl.Series(["=1"], dtype=pl.Categorical),
        }
    )
    # A passthrough column keeps the dtype of its source, so that it can be copied to an output.
    passthrough_frame = read_first_frame(
        save_parquet(id_columns.to_arrow()), ColumnSelection(is_passthrough=lambda _: True)
    )
    write_table([passthrough_frame], tmp_path / "out.parquet")
    write_table([passthrough_frame], tmp_path / "out.csv")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(id_columns)
    expected = f"{10**30 + 1},a\\xff,2024-01-02,2024-01-02 03:04:05.000006+09:00,PT1M30S,'=1"
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == expected


def test_names_like_polars_patterns_survive_fit_and_write(read_raw_content, tmp_path):
    # The file name is not valid UTF-8.
    assert read_raw_content("x^2,y\n" + "1,2\n" * 50, name=os.fsdecode(b"caf\xe9.csv")).shape == (50, 2)
    rows = "".join(f"{index % 7},{'ab'[index % 2]},{index % 3},{index % 7 + index % 2}\n" for index in range(60))
    predictions = []
    # Polars treats "*" as a wildcard, and a name of the form "^...$" as a regular expression.
    for header in ("p,q,r,s\n", "^a$,^b.*$,*,^y$\n"):
        frame = read_raw_content(header + rows)
        model = lw.fit(tmp_path / "table.csv", lw.Plan(header[:-1].split(",")[-1], trees=5, model="forest"))
        predictions.append(model.predict(tmp_path / "table.csv")["prediction"].to_list())
        write_table([frame], tmp_path / "out.csv")
        write_table([frame], tmp_path / "out.parquet")
        assert (tmp_path / "out.csv").read_text() == header + rows
        assert list(pl.read_parquet_schema(tmp_path / "out.parquet")) == header[:-1].split(",")
    assert predictions[0] == pytest.approx(predictions[1], abs=1.5)
