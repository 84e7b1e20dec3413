"""Tests of `export/onnx/verify.py`: the comparison that guards every export.

`export` runs the ONNX graph and compares it with the model before it writes the file. The test adds an error to the
graph's time trend. `SMALL_PORTABLE` holds `Plan` settings for a small model that uses only exportable features.
"""

import pytest

import latewood as lw
from latewood.export.onnx import base_margin
from tests.datasets import make_readings
from tests.export.helpers import (
    MODEL_FILE_NAME,
    SMALL_PORTABLE,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


def test_export_rejects_graph_that_differs_from_model(monkeypatch, tmp_path):
    model = lw.fit(make_readings(300), lw.Plan("y", time=("t",), trend="line", **SMALL_PORTABLE))
    convert_trend = base_margin.convert_trend
    monkeypatch.setattr(base_margin, "convert_trend", lambda trend, rows: convert_trend(trend, rows) + 1e-3)
    with pytest.raises(lw.LatewoodError, match="differ"):
        model.export(tmp_path / MODEL_FILE_NAME)
    assert not (tmp_path / MODEL_FILE_NAME).exists()
