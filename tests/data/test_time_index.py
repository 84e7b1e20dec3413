"""Tests of computing timestamps and UTC offsets from time columns, in training and in prediction.

`make_table` puts its first argument in the time column "when", beside a random input "x" and target "y". `load_dataset`
returns the valid rows, sorted by time. `DAYS` is the 600 days from 2021-01-04 to 2022-08-26. `TIME_PLAN` configures a
small model of such a table.

`parse_time` returns the UTC epoch seconds and the UTC offset in hours that a model computes for one value. A
`time_spec` names the time columns and their zone. `try_parse_record` parses a single row for prediction.
"""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw
from tests.data.helpers import (
    DAYS,
    TIME_PLAN,
    load_dataset,
    make_table,
    parse_time,
    to_timestamps,
)

NEW_YORK = ZoneInfo("America/New_York")
# These span the end of daylight saving time on 2022-11-06, when the UTC offset changes from -4 to -5 hours.
HOURS = pd.date_range("2022-09-01", periods=800, freq="5h", tz=NEW_YORK)
HOURS_BY_FORMAT = {
    "named": HOURS,
    "offsets": HOURS.strftime("%Y-%m-%dT%H:%M:%S%z"),
    "iso": [time.isoformat() for time in HOURS],
    "abbreviations": HOURS.strftime("%m/%d/%Y %I:%M %p %Z"),
}


@pytest.mark.parametrize("format_name", HOURS_BY_FORMAT)
def test_zoned_times_sort_by_utc_and_keep_local_offsets(format_name, tmp_path):
    dataset = load_dataset(make_table(HOURS_BY_FORMAT[format_name]).sample(frac=1, random_state=0))
    # The offsets must survive slicing, concatenation and storage.
    pl.concat([dataset.frame[:300], dataset.frame[300:]]).write_parquet(tmp_path / "rows.parquet")
    frame = pl.read_parquet(tmp_path / "rows.parquet")
    timestamps = dataset.schema.time_spec.compute_timestamps(frame)
    utc_offsets = dataset.schema.time_spec.compute_utc_offsets(frame)
    np.testing.assert_array_equal(dataset.times, to_timestamps(HOURS))
    np.testing.assert_array_equal(timestamps, to_timestamps(HOURS))
    np.testing.assert_array_equal(timestamps + utc_offsets, to_timestamps(HOURS.tz_localize(None)))
    # The stored offsets do not become a column of the schema.
    assert list(dataset.schema.formats) == ["when", "x", "y"]


@pytest.mark.parametrize("format_name", ["named", "offsets"])
def test_prediction_time_is_converted_to_training_zone(format_name, tmp_path):
    lw.fit(make_table(HOURS_BY_FORMAT[format_name]), TIME_PLAN).save(tmp_path / "model.lw")
    model = lw.load(tmp_path / "model.lw")
    noon = datetime(2023, 7, 8, 12, tzinfo=NEW_YORK)
    in_tokyo = noon.astimezone(ZoneInfo("Asia/Tokyo"))
    texts = ("2023-07-08 12:00", "2023-07-08T16:00:00Z", "2023-07-08 11:00-05:00")
    for value in (*texts, noon, in_tokyo, pd.Timestamp(in_tokyo)):
        assert parse_time(model, value) == (noon.timestamp(), -4)
    for fold in (0, 1):  # 01:30 occurs twice on the day when daylight saving time ends.
        ambiguous_time = datetime(2023, 11, 5, 1, 30, fold=fold, tzinfo=NEW_YORK)
        assert parse_time(model, ambiguous_time.astimezone(UTC)) == (ambiguous_time.timestamp(), -4 - fold)


def test_zone_inferred_from_summer_offsets_accepts_winter_offset():
    model = lw.fit(make_table(HOURS_BY_FORMAT["iso"][:200]), TIME_PLAN)
    assert parse_time(model, "2023-01-08T12:00:00-05:00")[1] == -5
    assert parse_time(model, "2022-10-28T12:00:00Z")[1] == -4


def test_mixed_zones_keep_offset_of_each_row():
    zones = [timezone(timedelta(hours=hours)) for hours in (-8, 0, 5.5)]
    times = [time.astimezone(zones[index % 3]) for index, time in enumerate(HOURS)]
    dataset = load_dataset(make_table([time.isoformat() for time in times]))
    np.testing.assert_array_equal(dataset.times, to_timestamps(HOURS))
    expected_offsets = [time.utcoffset().total_seconds() for time in times]
    assert dataset.schema.time_spec.compute_utc_offsets(dataset.frame).tolist() == expected_offsets


def test_model_of_naive_times_ignores_offset_in_prediction():
    model = lw.fit(make_table(DAYS), TIME_PLAN)
    assert parse_time(model, "2023-01-08T12:00:00+09:00") == (to_timestamps(["2023-01-08 12:00"])[0], 0)


def test_time_of_day_column_supplies_offsets():
    table = make_table(HOURS.strftime("%Y-%m-%d"), clock=HOURS.strftime("%H:%M%z"))
    dataset = load_dataset(table, time=["when", "clock"])
    np.testing.assert_array_equal(dataset.times, to_timestamps(HOURS))
    assert set(dataset.schema.time_spec.compute_utc_offsets(dataset.frame)) == {-4 * 3600, -5 * 3600}


def test_split_date_and_other_date_columns_use_local_time():
    berlin_days = DAYS.tz_localize("Europe/Berlin")
    table = make_table(berlin_days, due=berlin_days.tz_convert("Asia/Tokyo"))
    split = lw.split(table, "y", time="when", test="2022-08-01")
    assert split.sets[2].rows == (DAYS >= "2022-08-01").sum()  # The third set is the test set.
    assert split.development_set.frame["due"][0] == datetime(2021, 1, 4, 8)  # Midnight in Berlin, as Tokyo time.


def test_try_parse_record_accepts_numpy_pandas_and_decimal_scalars():
    reader = lw.fit(make_table(DAYS), TIME_PLAN).encoder.reader
    expected = reader.try_parse_record({"when": date(2022, 1, 1), "x": 2})
    for time in (pd.Timestamp("2022-01-01"), np.datetime64("2022-01-01", "ns"), np.str_("2022-01-01")):
        for number in (np.float32(2), np.int64(2), Decimal("2.0")):
            assert reader.try_parse_record({"when": time, "x": number, "tags": ["a", "b"]}) == expected
    assert reader.try_parse_record({"when": pd.NaT, "x": pd.NA}) == {"when": None, "x": None}


def test_missing_time_is_imputed_with_last_local_training_time():
    noise = np.random.default_rng(0).normal(size=(2, len(HOURS)))
    # The target depends on the local hour, so a wrong UTC offset would change the prediction.
    table = pd.DataFrame({"when": HOURS, "x": noise[0], "y": HOURS.hour + 3 * noise[1]})
    model = lw.fit(table, lw.Plan("y", time=("when",), trees=10))
    last_row = table.tail(1)
    expected = model.predict(last_row)["prediction"].item()
    assert model.predict({"when": None, "x": last_row["x"].item()})["prediction"] == expected
    without_time = last_row.assign(when=last_row["when"].shift())  # NaT with the same dtype.
    assert model.predict(without_time)["prediction"].item() == expected
