"""Tests of `export/onnx/timestamps.py`: time zones, and times that are split across columns.

The graph takes a time as epoch seconds. If training could not identify the time zone, it also takes the UTC offset in
seconds, as "at offset". `graph_frame` is what the graph gets, while `predict` gets `frame`. `SMALL_PORTABLE` holds
`Plan` settings for a small model that uses only exportable features.
"""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.datasets import make_readings
from tests.export.helpers import (
    SMALL_PORTABLE,
    GraphAssertionError,
    assert_graph_matches_predict,
    export_to_session,
    run_session,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def make_zoned_rows(zone, step_hours):
    """Return rows whose times are text with an offset and whose target follows the local hour, and their UTC times."""
    utc_times = [datetime(2021, 1, 4, tzinfo=UTC) + timedelta(hours=step_hours * index) for index in range(1200)]
    local_times = [time.astimezone(zone) for time in utc_times]
    columns = {"at": [time.isoformat() for time in local_times], "y": [time.hour * 1.5 for time in local_times]}
    return pl.DataFrame(columns), utc_times


def test_named_zone_follows_daylight_saving(tmp_path):
    frame, utc_times = make_zoned_rows(ZoneInfo("America/New_York"), 13)
    model = lw.fit(frame[:700], lw.Plan("y", time=("at",), **SMALL_PORTABLE))
    assert_graph_matches_predict(model, frame, tmp_path, graph_frame=pl.DataFrame({"at": utc_times}))


def test_unidentified_zone_reads_offset_input(tmp_path):
    training_frame, _ = make_zoned_rows(timezone(timedelta(hours=-5)), 1)  # Winter only: no change of offset is seen.
    model = lw.fit(training_frame, lw.Plan("y", time=("at",), **SMALL_PORTABLE))
    frame, utc_times = make_zoned_rows(timezone(timedelta(hours=-4)), 7)
    graph_frame = pl.DataFrame({"at": utc_times, "at offset": -4 * 3600})
    assert_graph_matches_predict(model, frame, tmp_path, graph_frame=graph_frame)


@pytest.mark.parametrize(
    "formats",
    [
        {"year": "%Y", "month": "%B", "day": "%d"},
        {"year": "%Y", "month": "%m"},
        {"year": "%G", "week": "%V"},
        {"year": "%Y", "day": "%j"},
    ],
)
def test_combine_time_parts_matches_predict_and_rejects_invalid_month(formats, tmp_path):
    time_parts = {name: pl.col("t").dt.strftime(time_format) for name, time_format in formats.items()}
    frame = make_readings(600, span=1500).with_columns(**time_parts).drop("t")
    frame = frame.with_columns(pl.col(name).cast(int) for name in formats if formats[name] != "%B")
    model = lw.fit(frame[:500], lw.Plan("y", time=tuple(formats), trend="line", **SMALL_PORTABLE))
    with_missing_years = pl.concat([frame, frame[:2].with_columns(year=None)], how="vertical_relaxed")
    assert_graph_matches_predict(model, with_missing_years, tmp_path)
    if "month" in formats:
        with pytest.raises(GraphAssertionError, match="do not make a date"):
            run_session(export_to_session(model, tmp_path), frame.with_columns(month=13))


def test_time_of_day_column_is_sent_as_seconds(tmp_path):
    minutes = np.arange(400) * 37 % 1440
    times_of_day = pl.Series([f"{minute // 60}:{minute % 60:02}" for minute in minutes])
    frame = make_readings(400).with_columns(clock=times_of_day, y=minutes * 0.7)
    model = lw.fit(frame, lw.Plan("y", time=("t", "clock"), **SMALL_PORTABLE))
    assert_graph_matches_predict(model, frame, tmp_path, graph_frame=frame.with_columns(clock=60 * minutes))
