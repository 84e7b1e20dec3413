"""Builders of tables with a time column, and accessors for their parsed times."""

import numpy as np
import pandas as pd

import latewood as lw
from latewood.data.read_counts import ReadCounts
from latewood.io.options import ReadOptions

DAYS = pd.date_range("2021-01-04", periods=600)  # From a Monday, until 2022-08-26.
# A model configuration for `make_table`, with few trees for speed.
TIME_PLAN = lw.Plan("y", time=("when",), trees=3)


def make_table(times, **extra_columns):
    """Return a frame with `times` in the column "when", and noise in the input "x" and the target "y"."""
    generator = np.random.default_rng(0)
    columns = {"when": times, "x": generator.normal(size=len(times)), "y": generator.normal(size=len(times))}
    return pd.DataFrame(columns | extra_columns)


def write_csv(frame, path):
    frame.to_csv(path, index=False)
    return path


def load_dataset(source, time="when", **options):
    """Return all the valid rows of `source`, sorted by time, with no test set held out."""
    return lw.split(source, "y", time=time, test=0, **options).development_set


def to_timestamps(datetimes):
    return np.array([value.timestamp() for value in pd.DatetimeIndex(datetimes)])


def read_prediction_frame(model, source):
    """Parse `source` as `model` does for a batch prediction."""
    return next(model.encoder.reader.iter_batches(source, ReadOptions(), ReadCounts())).parse_columns()


def parse_time(model, value):
    """Return the timestamp and the UTC offset in hours of `value`, asserting that a record and a batch agree."""
    time_spec = model.schema.time_spec
    record = {"when": value, "x": 0.0}
    row_values = [model.encoder.reader.try_parse_record(record)["when"]]
    timestamp = time_spec.compute_row_timestamp(row_values)
    utc_offset = time_spec.compute_row_utc_offset(row_values)
    frame = read_prediction_frame(model, [record])
    assert timestamp == time_spec.compute_timestamps(frame)[0]
    assert utc_offset == time_spec.compute_utc_offsets(frame)[0]
    return timestamp, utc_offset / 3600
