"""Tests of parsing one string as a duration."""

from datetime import timedelta

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latewood.io.parsing.durations import parse_duration_seconds


@given(st.timedeltas(timedelta(-9999), timedelta(9999)))
def test_parse_duration_seconds_accepts_python_pandas_and_polars_formats(duration):
    pandas_duration = pd.Timedelta(duration)
    polars_text = pl.Series([duration]).dt.to_string()[0]
    for text in (str(duration), str(pandas_duration), pandas_duration.isoformat(), polars_text):
        assert parse_duration_seconds(text) == pytest.approx(duration.total_seconds(), abs=1e-5)
