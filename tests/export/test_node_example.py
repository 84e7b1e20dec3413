"""Tests of `examples/predict.js`. They need NODE_PATH to name a node_modules directory that has onnxruntime-node.

The example runs an exported ONNX model on a JSON file of rows. `SMALL_PORTABLE` and `TINY_FOREST` are settings for
small, exportable models. `perturb_values` adds nulls, unseen values and unnormalized labels.
"""

import json
import os
import shutil
import subprocess
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from tests.datasets import make_churn
from tests.export.helpers import (
    MODEL_FILE_NAME,
    SMALL_PORTABLE,
    TINY_FOREST,
    perturb_values,
)
from tests.paths import PROJECT_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # `predict` warns about unseen values.


@pytest.fixture(scope="module", autouse=True)
def require_node():
    import_command = ["node", "-e", "require('onnxruntime-node')"]
    if not shutil.which("node") or subprocess.run(import_command, capture_output=True).returncode:
        pytest.skip("node or onnxruntime-node is not installed")


def run_node_example(directory, **environment):
    """Return the example's predictions for rows.json in `directory`, as a list of records."""
    command = ["node", PROJECT_DIRECTORY / "examples" / "predict.js", MODEL_FILE_NAME, "rows.json"]
    return json.loads(subprocess.check_output(command, cwd=directory, env=os.environ | environment))


def test_node_example_matches_predict(tmp_path):
    frame = make_churn(400)
    plan = lw.Plan("outcome", time=("day",), means=(("customer", "plan"),), model="blend", **SMALL_PORTABLE)
    model = lw.fit(frame, plan)
    model.export(tmp_path / MODEL_FILE_NAME)
    new_rows = perturb_values(frame)
    new_rows.write_json(tmp_path / "rows.json")
    assert_frame_equal(pl.DataFrame(run_node_example(tmp_path)), model.predict(new_rows), rel_tol=1e-9)


@pytest.mark.parametrize(
    ("zone", "time_format"),
    [("America/New_York", None), ("UTC", None), (None, None), ("Asia/Kolkata", "%Y-%m-%dT%H:%M%:z")],
)
def test_node_example_parses_times_like_predict(tmp_path, zone, time_format):
    times = pl.Series("at", [datetime(2024, 1, 1) + timedelta(hours=5 * index) for index in range(480)])
    if zone:
        times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    frame = pl.DataFrame({"at": times.dt.to_string(time_format) if time_format else times, "y": times.dt.hour() + 0.5})
    model = lw.fit(frame, lw.Plan("y", time=("at",), **TINY_FOREST), threads=1)
    model.export(tmp_path / MODEL_FILE_NAME)
    # 01:30 on November 3 occurs twice in New York.
    texts = ["2024-07-01T09:30", "2024-07-01 15:10:00.250", "2024-12-01", "2024-11-03 01:30", "2024-11-03T05:00", None]
    texts += ["2024-07-01T09:30Z", "2024-07-01T09:30:00-07:00", "2024-07-01 18:00+0630"]
    (tmp_path / "rows.json").write_text(json.dumps([{"at": text} for text in texts]))
    records = run_node_example(tmp_path, TZ="Pacific/Auckland")  # The machine's own zone must not matter.
    expected = model.predict({"at": texts})["prediction"]
    np.testing.assert_allclose([record["prediction"] for record in records], expected, rtol=1e-9)
    assert expected.n_unique() > 4
