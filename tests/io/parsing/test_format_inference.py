"""Tests of which evidence decides a column's decimal mark and date order, in training and in prediction.

`read_table` infers formats as training does, and lists the ambiguous columns in `format_errors`. A model stores its
training formats. A `Plan` is a model's configuration, whose first argument names the target.
"""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import latewood as lw
from latewood.data.read_counts import ReadCounts
from latewood.io import csv
from latewood.io.options import ReadOptions
from latewood.io.read import read_table
from tests.paths import FIXTURES_DIRECTORY

# With three decimals, a price such as 1.837 is ambiguous: the point could be a thousands separator.
FUEL_PRICES = np.random.default_rng(0).uniform(1.2, 2.2, 300).round(3).tolist()
DUE_DATES = [datetime(2024, 1, 1) + timedelta(index) for index in range(300)]
AMBIGUOUS_DATES = [day for day in DUE_DATES if day.day <= 12]  # Valid with the day and the month swapped.
TRAINING_FRAME = pl.DataFrame(
    {
        "fuel": [f"{price:.3f}" for price in FUEL_PRICES],
        "due": [f"{day:%m/%d/%Y}" for day in DUE_DATES],
        "y": [100 * price + index for index, price in enumerate(FUEL_PRICES)],
    }
)


@pytest.fixture(scope="module")
def model():
    """A model that was trained on decimal points and month-first dates."""
    return lw.fit(TRAINING_FRAME, lw.Plan("y", trees=5))


@pytest.fixture
def write_csv(tmp_path):
    def write_frame(frame, **options):
        path = tmp_path / "table.csv"
        frame.write_csv(path, **options)
        return path

    return write_frame


def parse_with_model(model, source, **options):
    """Return the columns of `source` as `model` parses them for prediction."""
    batches = model.encoder.reader.iter_batches(source, ReadOptions(**options), ReadCounts())
    return pl.concat(batch.parse_columns() for batch in batches)


def replace_values(frame, column_name, row_indices, value):
    return frame.with_columns(frame[column_name].clone().scatter(row_indices, value))


def insert_other_locale_values(frame, row_indices):
    """Put a decimal comma and a day-first date in the rows at `row_indices`."""
    frame = replace_values(frame, "fuel", row_indices, "1,66")
    return replace_values(frame, "due", row_indices, "13/01/2024")


@pytest.mark.parametrize(
    ("row_count", "changed_indices"), [(300, [0]), (300, [7, 150, 299]), (10, [1, 2]), (2, [1]), (1, [0])]
)
def test_few_values_do_not_override_training_format(model, write_csv, row_count, changed_indices):
    dates = (AMBIGUOUS_DATES * 3)[:row_count]
    frame = TRAINING_FRAME[:row_count].with_columns(due=pl.Series([f"{day:%m/%d/%Y}" for day in dates]))
    frame = insert_other_locale_values(frame, changed_indices)
    expected_prices = [1.66 if index in changed_indices else FUEL_PRICES[index] for index in range(row_count)]
    expected_dates = [datetime(2024, 1, 13) if index in changed_indices else day for index, day in enumerate(dates)]
    for source in (write_csv(frame), frame, frame.to_dicts()):
        parsed = parse_with_model(model, source)
        assert parsed["fuel"].to_list() == expected_prices
        assert parsed["due"].to_list() == expected_dates
    assert [model.predict(record) for record in frame[:3].to_dicts()] == model.predict(frame)[:3].to_dicts()


@pytest.mark.parametrize("row_index", [0, 2500])
def test_single_value_does_not_decide_format_of_its_chunk(model, write_csv, monkeypatch, row_index):
    monkeypatch.setattr(csv, "_CHUNK_LENGTH", 5000)
    frame = replace_values(pl.concat([TRAINING_FRAME] * 10), "fuel", [row_index], "1,66")
    # With a decimal comma, the other prices in that chunk would be 1,000 times as large.
    assert parse_with_model(model, write_csv(frame))["fuel"].max() == max(FUEL_PRICES)


def test_single_value_does_not_override_majority_in_training(write_csv):
    parsed = read_table(write_csv(insert_other_locale_values(TRAINING_FRAME, [5]))).frame
    assert parsed["fuel"].to_list() == [*FUEL_PRICES[:5], 1.66, *FUEL_PRICES[6:]]
    assert parsed["due"].to_list() == [*DUE_DATES[:5], datetime(2024, 1, 13), *DUE_DATES[6:]]
    thousands = pl.DataFrame({"n": ["1,5", *(f"{number:,}" for number in range(1000, 1300))], "m": 1})
    assert read_table(write_csv(thousands)).frame["n"][1] == 1000


def test_single_day_first_date_among_month_starts_is_ambiguous(write_csv):
    months = [f"{month:02}/01/{year}" for year in range(2010, 2020) for month in range(1, 13)]
    frame = pl.DataFrame({"when": [*months, "13/01/2015"], "n": 1})
    assert "when" in read_table(write_csv(frame)).format_errors


@pytest.mark.parametrize("row_count", [20, 300])
def test_prediction_file_in_another_locale_overrides_training_format(model, write_csv, row_count):
    frame = pl.DataFrame({"fuel": FUEL_PRICES, "due": [day.date() for day in DUE_DATES], "y": TRAINING_FRAME["y"]})[
        :row_count
    ]
    frame = replace_values(frame, "fuel", [1, 2, 3, 4], 1.5)  # "1,5" can only have a decimal comma.
    parsed = parse_with_model(model, write_csv(frame, separator=";", decimal_comma=True, date_format="%d.%m.%Y"))
    assert parsed["fuel"].to_list() == frame["fuel"].to_list()
    assert parsed["due"].to_list() == DUE_DATES[:row_count]


def test_prediction_file_with_ambiguous_decimal_mark_raises(model, write_csv):
    path = write_csv(
        TRAINING_FRAME.with_columns(pl.col("fuel").str.replace(".", ",", literal=True)).drop("y"), separator=";"
    )
    with pytest.raises(lw.LatewoodError, match="decimals or thousands"):
        parse_with_model(model, path)
    assert parse_with_model(model, path, decimal=",")["fuel"].to_list() == FUEL_PRICES


def test_mixed_date_orders_are_ambiguous(write_csv):
    mixed = [f"{day:%m/%d/%Y}" for day in DUE_DATES[:200]] + [f"{day:%d/%m/%Y}" for day in DUE_DATES[200:]]
    assert "due" in read_table(write_csv(TRAINING_FRAME.with_columns(due=pl.Series(mixed)))).format_errors


def test_format_1_model_uses_parser_version_1(model):
    """Format 1 is the oldest model file format, whose models must keep the parsing rules of their time."""
    legacy_formats = {
        name: replace(column_format, parser_version=1) for name, column_format in model.schema.formats.items()
    }
    legacy_model = replace(model, schema=replace(model.schema, formats=legacy_formats))
    # In version 1, a single decimal comma makes every point a thousands separator.
    parsed = parse_with_model(legacy_model, replace_values(TRAINING_FRAME, "fuel", [0], "1,66"))
    assert parsed["fuel"][1] == round(1000 * FUEL_PRICES[1])

    # A model in format 1 also converts times to UTC, and parses two-digit years as 1969 to 2068.
    saved_model = lw.load(FIXTURES_DIRECTORY / "format-1" / "models" / "zoned.lw")
    record = dict.fromkeys(saved_model.columns) | {"sold": "2023-04-23T03:00:00-05:00", "born": "24/07/66"}
    parsed = parse_with_model(saved_model, [record])
    assert parsed.select("sold", "born").row(0) == (datetime(2023, 4, 23, 8), datetime(2066, 7, 24))


@pytest.mark.parametrize("zero_text", [" $-   ", "$ -", "- €", " -   "])
def test_accounting_dash_is_parsed_as_zero(zero_text):
    amounts = [zero_text if index % 2 else f" ${1000 + index:,.2f} " for index in range(100)]
    # `time_order` keeps the row order, and with `test=0` the development set has all the valid rows.
    dataset = lw.split(pl.DataFrame({"y": amounts, "x": range(100)}), "y", time_order=True, test=0).development_set
    assert dataset.frame["y"].to_list() == [0 if index % 2 else 1000 + index for index in range(100)]
