"""Tests of partial dependence and individual conditional expectation (ICE) curves.

The fixture `price_model` is a regressor of log(1 + price), fitted on `make_auctions`. `NEW_AUCTIONS` has 300 other rows
from `make_auctions`. `run_cli` runs the `latewood` command in `tmp_path`.
"""

import json

import numpy as np
import pytest

from tests.datasets import make_auctions
from tests.model.helpers import NEW_AUCTIONS


def test_partial_dependence_recovers_true_slope(price_model):
    dependence = price_model.partial_dependence(NEW_AUCTIONS, "power")
    slope, _ = np.polyfit(dependence.values, np.log(dependence.mean_curve), 1)
    assert slope == pytest.approx(1 / 80, rel=0.25)  # `make_auctions` adds power / 80 to the log of the price.


@pytest.mark.parametrize(("column", "row_count"), [("power", 50), ("power", 1), ("state", 1)])
def test_single_row_curve_matches_predictions(price_model, run_cli, tmp_path, column, row_count):
    frame = make_auctions(row_count)
    frame.write_csv(tmp_path / "rows.csv")
    price_model.save(tmp_path / "model.lw")
    options = ("--row", row_count - 1, "--dependence", column, "--json", "--out", "curve.svg")
    result = json.loads(run_cli("explain", "model.lw", "rows.csv", *options).stdout)

    last_row = frame.row(-1, named=True)
    # "own" is the row's actual value, and "values" is the grid on which its curve is computed.
    assert result["own"] == last_row[column]
    assert result["own"] in result["values"]
    assert len(result["values"]) > 3
    expected = [price_model.predict(last_row | {column: value})["prediction"] for value in result["values"]]
    assert result["curves"] == [pytest.approx(expected)]
