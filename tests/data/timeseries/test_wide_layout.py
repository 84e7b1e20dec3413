"""Tests of the detection of tables with one column for each period, through `inspect`.

`inspect` returns notes and warnings as `findings`, and a suggested training `command`. For a wide table, that command
must not claim that the data has no time.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latewood as lw

MONTHS = pd.date_range("2020-01-31", periods=24, freq="ME")


def build_table(names):
    """Return 20 products with one column of counts for each of `names`."""
    values = np.random.default_rng(0).poisson(200, (len(names), 20))
    return pl.DataFrame({"product": [f"p{index}" for index in range(20)], **dict(zip(names, values, strict=True))})


@pytest.mark.parametrize(
    "names",
    [
        *(MONTHS.strftime(pattern) for pattern in ("%Y-%m-%d", "%m/%d/%y", "%b-%y", "%B %Y", "%Y%m", "sales_%Y_%m")),
        [str(year) for year in range(2000, 2020)],
        [f"d_{day}" for day in range(1, 40)],
    ],
)
def test_inspect_reports_period_columns(names):
    inspection = lw.inspect(build_table(names))
    assert "wide-layout" in [finding.code for finding in inspection.findings]
    assert "no_time" not in inspection.command and "no-time" not in inspection.command


@pytest.mark.parametrize("prefix", ["V", "pixel", "sensor_"])
def test_inspect_ignores_numbered_features(prefix):
    assert not lw.inspect(build_table([f"{prefix}{index}" for index in range(40)])).findings
