"""Tests that `read_table` and `read_raw_chunks` give the same data for every file format and notation.

`AUCTIONS` has 150 sales, with the columns "sold" (a date), "model", "size", "hours" (with nulls), "power", "state" and
the target "price". Equal predictions show that two sources were parsed into equal data.

A `Plan` is a model's configuration, whose first argument names the target, and `but` returns a modified copy.
`format_errors` holds an error for each column whose format is ambiguous, and an error's `remedy` says how to fix it.
`lw.inspect` summarizes a table, and suggests a training `command`.
"""

import gzip
import zipfile
from collections import Counter
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import latewood as lw
from latewood.io import csv as csv_module
from latewood.io.options import ReadOptions
from latewood.io.read import ExpectedSchema, parse_frame, read_raw_chunks, read_table
from latewood.io.sql.tables import write_database
from tests.datasets import make_auctions

AUCTIONS = make_auctions(150)
PLAN = lw.Plan("price", time=("sold",), trees=5)


def format_csv(frame=AUCTIONS, **options):
    return frame.write_csv(**options)


def format_column(name, format_value):
    """Return `AUCTIONS` with `format_value` applied to the non-null values of one column."""
    values = [None if value is None else format_value(value) for value in AUCTIONS[name]]
    return AUCTIONS.with_columns(pl.Series(name, values))


def format_german_currency(number):
    return f"{number:,.2f} €".translate(str.maketrans(".,", ",."))


def write_zipped_csv(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sales.csv", content)


def write_workbook(path, has_second_table=False):
    """Write a sheet of notes, and `AUCTIONS` at an offset between a title and a totals row."""
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write_column(0, 0, ["Read me", "first"])
        for name in ["Sales", "Old"] if has_second_table else ["Sales"]:
            sheet = workbook.add_worksheet(name)
            AUCTIONS.write_excel(workbook, sheet, position="B4")
            sheet.write(1, 1, "Sales by day")
            sheet.write_row(4 + AUCTIONS.height, 1, ["Total", None, None, None, None, None, AUCTIONS["price"].sum()])


# Each variant holds the same data as `AUCTIONS`.
CSV_VARIANTS = {
    "semicolons and decimal commas": format_csv(separator=";", decimal_comma=True),
    "tabs": format_csv(separator="\t"),
    "pipes": format_csv(separator="|"),
    "quoted": format_csv(quote_style="always"),
    "crlf": format_csv(line_terminator="\r\n"),
    "carriage returns": format_csv(line_terminator="\r"),
    "spaces after commas": format_csv().replace(",", ", "),
    "title": "Sales report, 2024\nExported by,Ann\n\n" + format_csv(),
    "separator line": "sep=;\n" + format_csv(separator=";"),
    "empty rows and columns": "\n" + format_csv(line_terminator=",,\n").replace("Ohio", "Ohio ") + ",,,,,,,,\n\n",
    "totals and a footnote": format_csv() + f"Total,,,,,,{AUCTIONS['price'].sum()}\n\nSource: the ledger\n",
    "repeated header": format_csv(AUCTIONS[:70]) + format_csv(AUCTIONS[70:]),
    "units row": format_csv().replace("price\n", "price\ndate,,,h,kW,,USD\n"),
    "full width": format_csv().replace("5", "５").replace("Ohio", "Ｏhio."),
    "upper case": format_csv().upper(),
    "other order": format_csv(AUCTIONS.select(pl.exclude("sold"), "sold")),
    "money": format_csv(format_column("price", lambda price: f"${price:,.2f}")),
    "german": format_csv(
        format_column("price", format_german_currency), separator=";", decimal_comma=True, date_format="%d.%m.%Y"
    ),
    **{f"missing as {marker}": format_csv(null_value=marker) for marker in ("NA", "?", "NULL", "-", "ask Bob")},
    **{
        f"dates as {date_format}": format_csv(date_format=date_format)
        for date_format in ("%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%B %d %Y", "%Y%m%d", "%Y/%m/%d 00:00")
    },
    "spreadsheet serial dates": format_csv(
        AUCTIONS.with_columns(pl.col("sold").to_physical() + 25569)  # Days from 1899-12-30 to 1970-01-01.
    ),
    "epoch": format_csv(AUCTIONS.with_columns(pl.col("sold").dt.epoch("ms"))),
    "utc": format_csv(date_format="%Y-%m-%dT00:00+00:00"),
}
WRITERS = {
    **{
        name: lambda path, content=content: path.write_bytes(content.encode()) for name, content in CSV_VARIANTS.items()
    },
    **{
        name: lambda path, name=name: path.write_bytes(format_csv().encode(name))
        for name in ("utf-8-sig", "utf-16", "cp1252")
    },
    "gzip": lambda path: path.write_bytes(gzip.compress(format_csv().encode())),
    "zip": lambda path: write_zipped_csv(path, format_csv()),
    "parquet": AUCTIONS.write_parquet,
    "feather": AUCTIONS.write_ipc,
    "json lines": AUCTIONS.write_ndjson,
    "xlsx": write_workbook,
}


@pytest.fixture(scope="module")
def reference_model():
    return lw.fit(AUCTIONS, PLAN)


@pytest.mark.filterwarnings("ignore:Left out", "ignore:Unparseable")
@pytest.mark.parametrize("variant", WRITERS)
def test_every_file_variant_gives_same_model_and_predictions(variant, reference_model, tmp_path):
    path = tmp_path / "table"
    expected = reference_model.predict(AUCTIONS)
    WRITERS[variant](path)
    assert reference_model.predict(path).equals(expected)
    assert lw.fit(path, PLAN).predict(AUCTIONS).equals(expected)


def test_pandas_frame_gives_same_predictions_and_keeps_index(reference_model):
    frame = pd.DataFrame(AUCTIONS.to_dict(as_series=False)).astype(
        {"model": "category", "hours": "Float64", "sold": "datetime64[ns]"}
    )
    frame.index += 100
    predicted = lw.fit(frame, PLAN).predict(frame)
    assert predicted.index.equals(frame.index)
    np.testing.assert_array_equal(predicted["prediction"], reference_model.predict(AUCTIONS)["prediction"])


def test_multiple_files_may_differ_in_notation_but_not_columns(reference_model, tmp_path):
    (tmp_path / "a.csv").write_text(format_csv(AUCTIONS[:80]))
    (tmp_path / "b.csv").write_text(
        format_csv(AUCTIONS[80:].rename(str.upper), separator=";", decimal_comma=True, date_format="%d/%m/%Y")
    )
    assert lw.fit(tmp_path / "*.csv", PLAN).predict(tmp_path / "*.csv").equals(reference_model.predict(AUCTIONS))
    (tmp_path / "c.csv").write_text(format_csv(AUCTIONS.drop("power")))
    with pytest.raises(lw.LatewoodError, match='differ in the columns "power"'):
        lw.fit(tmp_path / "*.csv", PLAN)


def test_headerless_file_is_matched_by_position_without_target(reference_model, tmp_path):
    target_first = AUCTIONS.select("price", pl.exclude("price"))
    (tmp_path / "a.csv").write_text(format_csv(target_first, include_header=False))
    (tmp_path / "b.csv").write_text(format_csv(target_first.drop("price"), include_header=False))
    model = lw.fit(tmp_path / "a.csv", PLAN.but(target="column_1", time=["column_2"]))
    assert model.predict(tmp_path / "b.csv").equals(reference_model.predict(AUCTIONS))


@pytest.mark.parametrize(
    "formats",
    [
        {"year": "%Y", "month": "%B", "day": "%d"},
        {"c": "%d", "b": "%m", "a": "%Y"},
        {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"},
        {"date": "%Y%m%d", "hr": "%H"},
    ],
)
def test_time_is_combined_from_multiple_columns(formats):
    # The cases with two columns are a date and a time of day, so they get a non-zero hour.
    timestamps = AUCTIONS["sold"].cast(pl.Datetime) + timedelta(hours=7 * (len(formats) == 2))
    frame = AUCTIONS.drop("sold").with_columns(
        timestamps.dt.strftime(date_format).alias(name) for name, date_format in formats.items()
    )
    np.testing.assert_array_equal(
        lw.split(frame, "price", time=list(formats), test=0).development_set.times, timestamps.dt.epoch("s")
    )


@pytest.fixture
def read_content(tmp_path):
    """A function that writes text or bytes to a file, and returns the parsed table."""

    def write_and_read(content, **options):
        (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "table.csv", ReadOptions(**options))

    return write_and_read


def test_one_unambiguous_date_decides_order_for_all_columns(read_content):
    frame = read_content("a,b\n28/01/2023,01/02/2024\n04/07/2024,03/02/2024\n").frame
    assert frame.row(1) == (datetime(2024, 7, 4), datetime(2024, 2, 3))


def test_ambiguous_date_order_raises_until_date_format_is_passed():
    frame = AUCTIONS.with_columns(pl.col("sold").dt.strftime("01/%m/%Y"))
    with pytest.raises(
        lw.LatewoodError, match=r'day first or month first.*\nPass date_format="%d/%m/%Y" or date_format="%m/%d/%Y"'
    ):
        lw.split(frame, "price", time="sold")
    # `sets[2]` summarizes the test set, whose date range must end on the first day of a month.
    assert lw.split(frame, "price", time="sold", date_format="%d/%m/%Y").sets[2].dates.endswith("-01")


def test_training_date_order_resolves_ambiguous_prediction_row(reference_model):
    row = AUCTIONS.row(0, named=True)
    for date_format, day in (("%d/%m/%Y", datetime(2022, 2, 1)), ("%m/%d/%Y", datetime(2022, 1, 2))):
        model = lw.fit(AUCTIONS.with_columns(pl.col("sold").dt.strftime(date_format)), PLAN)
        assert (
            model.predict(row | {"sold": "01/02/2022"})
            == model.predict([row | {"sold": "01/02/2022"}]).row(0, named=True)
            == model.predict(row | {"sold": day})
        )
    assert reference_model.predict([row | {"sold": "02/02/2022"}]).equals(
        reference_model.predict([row | {"sold": "2022-02-02"}])
    )
    with pytest.raises(lw.LatewoodError, match="date_format="):
        reference_model.predict(row | {"sold": "01/02/2022"})


def test_later_csv_chunk_resolves_date_order(reference_model, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_module, "_CHUNK_LENGTH", 1000)
    # The first chunks have only days up to 12, which could also be months.
    rows = pl.concat([AUCTIONS.filter(pl.col("sold").dt.day() <= 12)] * 30 + [AUCTIONS])
    rows.write_csv(tmp_path / "table.csv", date_format="%d/%m/%Y")
    assert reference_model.predict(tmp_path / "table.csv").equals(reference_model.predict(rows))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.sqlite"])
def test_later_json_or_database_chunk_resolves_date_order(name, tmp_path, monkeypatch):
    monkeypatch.setattr("latewood.io.raw_frames._JSON_CHUNK_LENGTH", 4000)
    monkeypatch.setattr("latewood.io.sql.session.CHUNK_ROW_COUNT", 150)
    days = pl.date_range(date(2020, 1, 1), date(2021, 12, 31), eager=True).cast(datetime)
    # Sorted by day of the month, the first chunks have only days that could also be months.
    expected = pl.DataFrame({"day": days}).sort(pl.col("day").dt.day())
    rows = expected.select(pl.col("day").dt.strftime("%m/%d/%Y"))
    path = tmp_path / name
    if path.suffix == ".jsonl":
        rows.write_ndjson(path)
    else:
        write_database([rows], path, "rows")
    chunks = read_raw_chunks(path, ReadOptions(), ExpectedSchema(read_table(expected).formats), Counter())
    assert pl.concat(parse_frame(chunk.raw_frame, chunk.formats) for chunk in chunks).equals(expected)


def test_ambiguous_decimal_mark_needs_option_or_another_column(read_content):
    assert "decimal=" in read_content("a;b\n1.234;x\n2.500;y\n").format_errors["a"].remedy
    assert read_content("a;b\n1.234;x\n2.500;y\n", decimal=",").frame["a"].to_list() == [1234, 2500]
    assert read_content("a;b\n1.234;0,5\n2.500;1\n").frame["a"].to_list() == [1234, 2500]


def test_read_table_deduplicates_names_and_counts_empty_rows(read_content):
    table = read_content('a,a,,b\n10",x,1,"two\nlines"\n,,,\n12,y,2,z\n')
    assert table.frame.columns == ["a", "a_2", "column_3", "b"]
    assert table.frame.row(0) == ('10"', "x", 1, "two\nlines")
    assert table.dropped_row_counts == {"empty row": 1}


def test_zero_padded_and_long_ids_round_trip(reference_model, tmp_path):
    # Parsing these as floats would lose digits. The `id` option of `predict` copies columns to the output.
    ids = {"zip": [f"{row:05}" for row in range(150)], "long": [str(9 * 10**18 + row) for row in range(150)]}
    AUCTIONS.hstack(pl.DataFrame(ids)).write_csv(tmp_path / "table.csv")
    assert (
        lw.fit(tmp_path / "table.csv", PLAN)
        .predict(tmp_path / "table.csv", id=list(ids))
        .drop("prediction")
        .to_dict(as_series=False)
        == ids
    )


def test_unparseable_values_are_counted_and_column_stays_numeric(tmp_path):
    (tmp_path / "table.csv").write_text(format_csv(null_value="ask Bob"))
    inspection = lw.inspect(tmp_path / "table.csv")
    assert inspection.columns[3].kind == "number"
    assert f'{AUCTIONS["hours"].null_count()} in "hours"' in inspection.findings[0].message
    assert inspection.command.endswith("--target TARGET --time sold --out run")


def test_workbook_with_two_tables_requires_sheet_option(tmp_path):
    write_workbook(tmp_path / "table.xlsx", has_second_table=True)
    with pytest.raises(lw.LatewoodError, match='sheet="Sales"'):
        lw.inspect(tmp_path / "table.xlsx")
    assert lw.inspect(tmp_path / "table.xlsx", sheet="Old").rows == 150


@pytest.mark.parametrize(
    ("build_content", "message"),
    [
        (lambda: "", "empty"),
        (lambda: "a,b\n" + "1,2\n" * 80 + "1,2,3\n", "line 82 has 3 fields"),
        (lambda: 'a,b\n1,2\n3,"x\n4,y\n', "line 3 opens a quote"),
        (lambda: "a,b\n1," + "x" * 100_001 + "\n", "over 100,000 characters"),
        (lambda: ",".join(f"c{index}" for index in range(10_001)) + "\n", "at most 10,000"),
        (lambda: gzip.compress(b"a,b\n" * 9000)[:-20], "corrupt"),
        (lambda: gzip.compress(b"1,2\n" * 2**20) * 100, "decompresses to more"),
        (lambda: b"PAR1" + bytes(100), "corrupt"),
    ],
)
def test_malformed_file_error_names_cause(read_content, build_content, message):
    with pytest.raises(lw.LatewoodError, match=message):
        read_content(build_content())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.text('ab01 ,;."\n\r\t-/{}:', max_size=60).map(str.encode) | st.binary(max_size=60))
def test_arbitrary_bytes_give_table_or_error_with_remedy(read_content, content):
    try:
        table = read_content(content)
    except lw.LatewoodError as error:
        assert error.remedy
    else:
        assert list(table.formats) == table.frame.columns


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("air_quality.csv", (9357, 15)),
        ("flight_fares.xlsx", (10683, 11)),
        ("adult_no_header.data.gz", (32561, 15)),
        ("walmart_stores.csv", (45, 3)),
        ("hdb.parquet", (191251, 18)),
        ("bulldozers_unlabelled.csv.gz", (12457, 52)),
    ],
)
def test_real_files_have_expected_shape(real_data_directory, name, shape):
    table = read_table(real_data_directory / "raw" / name)
    assert (table.frame.shape, table.format_errors) == (shape, {})
    if name == "air_quality.csv":
        assert table.frame["CO(GT)"][0] == 2.6
        assert "--time Date --time Time" in lw.inspect(real_data_directory / "raw" / name).command
