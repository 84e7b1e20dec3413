"""Tests of `export/onnx/predictors.py`: exported trees match `predict`.

`SMALL_PORTABLE` holds `Plan` settings for a small model that uses only exportable features. `leaf` is the minimum
number of rows per leaf.
"""

import numpy as np
import polars as pl
import pytest

import latewood as lw
from tests.export.helpers import (
    SMALL_PORTABLE,
    assert_graph_matches_predict,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def test_convert_forest_keeps_float64_thresholds(tmp_path):
    # Consecutive float64 values, which are all equal in float32.
    frame = pl.DataFrame({"x": 1 + np.arange(200) * 2.0**-52, "y": np.arange(200) % 17 * 1.5})
    assert_graph_matches_predict(lw.fit(frame, lw.Plan("y", leaf=1, **SMALL_PORTABLE)), frame, tmp_path)
