"""Tests of `export/capabilities.py`: which transformers ONNX supports.

A plan, the configuration of a model, names a feature transformer by its tag: "words" is `TextRidgeTransformer`, and
"means" is target encoding. `StoredTransformer` is the union of all types that a model file can hold.
"""

import subprocess
import sys

from latewood.export.capabilities import list_onnx_transformers
from latewood.export.onnx.transformers import has_converter
from latewood.features.registry import TRANSFORMER_TYPES, StoredTransformer


def test_list_onnx_transformers_follows_converter_registry():
    unsupported_types = [
        transformer_type for transformer_type in StoredTransformer.__args__ if not has_converter(transformer_type)
    ]
    # The series index has no output features, so there is nothing to convert.
    assert [transformer_type.__name__ for transformer_type in unsupported_types] == [
        "TextRidgeTransformer",
        "SeriesIndex",
    ]
    assert list_onnx_transformers() == [tag for tag in TRANSFORMER_TYPES if tag != "words"]


def test_list_onnx_transformers_works_without_export_extra():
    script = (
        "import sys; sys.modules.update(onnx=None, onnxruntime=None)\n"  # Importing either now raises ImportError.
        "from latewood.export.capabilities import list_onnx_transformers\n"
        "assert 'means' in list_onnx_transformers()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
