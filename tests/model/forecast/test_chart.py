"""The `forecast` command writes a chart of the largest series beside its table.

The fixture `sales_model` is fitted on weekly sales of 12 series (3 shops by 4 items), one of which has ended.
`FUTURE_SALES` has the 48 rows of the next 4 weeks, and `FUTURE_PROMOS` only their keys and the covariate `promo`.
"""

import json
import subprocess
import sys

import numpy as np
import polars as pl

from tests.model.forecast.helpers import (
    FUTURE_PROMOS,
    FUTURE_SALES,
)


def test_forecast_command_writes_table_and_chart(sales_model, tmp_path):
    sales_model.save(tmp_path / "model.lw")
    FUTURE_PROMOS.write_csv(tmp_path / "future.csv")
    command = [sys.executable, "-m", "latewood", "forecast", "model.lw", "--horizon", "4w", "--future", "future.csv"]
    output_options = ["--out", "forecast.csv", "--out", "forecast.svg", "--json"]
    process = subprocess.run([*command, *output_options], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = sales_model.predict(FUTURE_SALES)["prediction"]
    np.testing.assert_allclose(pl.read_csv(tmp_path / "forecast.csv")["prediction"], expected)
    assert [row["prediction"] for row in json.loads(process.stdout)["forecast"]] == expected.to_list()
    assert "6 largest of 12 series" in (tmp_path / "forecast.svg").read_text()
