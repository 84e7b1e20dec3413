"""Tests that a new transformer needs only its class, an entry in the registry and, for export, a converter."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import latewood as lw
from latewood.export.capabilities import list_onnx_transformers
from latewood.export.onnx.transformers import convert_transformer
from latewood.features.registry import TRANSFORMER_TYPES
from tests.integration.squares_transformer import SquaresTransformer, convert_squares
from tests.paths import PROJECT_DIRECTORY

# The model's configuration, of which `but` returns a modified copy. `x` determines the target, so `keep` exempts it
# from the leakage check. `features` lists each transformer's groups of input columns.
PLAN = lw.Plan("y", keep=("x",), features={"squares": (("x",),)}, model="forest", trees=8, feature_share=1.0)

# The model file's schema is fixed when `FeaturePipeline` is imported. So this extends the registry first, in a new
# process, which has the same effect as editing features/registry.py.
LOAD_SCRIPT = """
import sys
from latewood.features import registry
from tests.integration.squares_transformer import SquaresTransformer
registry.StoredTransformer |= SquaresTransformer

import latewood as lw
directory = sys.argv[1]
lw.load(f"{directory}/model.lw").predict(f"{directory}/rows.parquet").write_parquet(f"{directory}/predictions.parquet")
"""


@pytest.fixture(scope="module")
def frame():
    x, noise_column = np.random.default_rng(0).normal(size=(2, 400))
    return pl.DataFrame({"x": x, "z": noise_column, "y": x**2})


@pytest.fixture
def transformer_type(monkeypatch):
    """Register a new subclass for each test, since a converter cannot be unregistered."""

    class RegisteredSquares(SquaresTransformer, frozen=True, tag="squares"):
        pass

    monkeypatch.setitem(TRANSFORMER_TYPES, "squares", RegisteredSquares)
    return RegisteredSquares


def test_custom_transformer_fits_predicts_and_explains(transformer_type, frame):
    model = lw.fit(frame, PLAN)
    assert [type(transformer) for transformer in model.pipeline.transformers] == [transformer_type]
    assert "squared" in {model.pipeline.features[index].part for index in model.used_feature_indices}
    predictions = model.predict(frame)["prediction"].to_numpy()
    assert np.corrcoef(predictions, frame["y"])[0, 1] > 0.95
    explanations = model.explain(frame)  # The square is credited to its source column.
    contributions = explanations.contribution_matrix[:, explanations.columns.index("x")]
    assert np.corrcoef(contributions, predictions)[0, 1] > 0.99


def test_custom_transformer_survives_save_and_load(transformer_type, frame, tmp_path):
    model = lw.fit(frame, PLAN)
    model.save(tmp_path / "model.lw")
    frame.write_parquet(tmp_path / "rows.parquet")
    subprocess.run([sys.executable, "-c", LOAD_SCRIPT, tmp_path], cwd=PROJECT_DIRECTORY, check=True)
    assert_frame_equal(pl.read_parquet(tmp_path / "predictions.parquet"), model.predict(frame), check_exact=True)


def test_custom_transformer_is_portable_once_converter_is_registered(transformer_type, frame, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    # A portable plan skips the transformers that cannot be exported to ONNX.
    portable_plan = PLAN.but(portable=True)
    assert "squares" not in list_onnx_transformers()
    assert not lw.fit(frame, portable_plan).pipeline.transformers
    with pytest.raises(lw.LatewoodError, match='"squares" features of "x"'):
        lw.fit(frame, PLAN).export(tmp_path / "model.onnx")

    convert_transformer.register(transformer_type, convert_squares)
    assert "squares" in list_onnx_transformers()
    model = lw.fit(frame, portable_plan)
    assert [type(transformer) for transformer in model.pipeline.transformers] == [transformer_type]
    assert model.export(tmp_path / "model.onnx").largest_difference < 1e-9
