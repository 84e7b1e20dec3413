"""Tests for reading Arrow extension types without the library that wrote them.

pandas stores a period in Parquet as an extension type, which must be read as the period's start time.
"""

import pandas as pd
import pytest

from tests.io.helpers import read_first_frame


@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "D", "h", "min", "s"])
def test_period_start_times_match_pandas(save_parquet, frequency):
    periods = pd.PeriodIndex(["1961-05-17", "2024-02-29", None], freq=frequency)
    assert read_first_frame(save_parquet(pd.DataFrame({"x": periods})))["x"].to_list() == [
        *periods.start_time[:2],
        None,
    ]
