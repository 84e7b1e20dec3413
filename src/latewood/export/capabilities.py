"""Which feature transformers an export backend supports. This module does not need the `export` extra.

The backend's registry of converters is the only source of truth: a transformer is supported once it has a converter.
"""

from latewood.features.registry import TRANSFORMER_TYPES


def list_onnx_transformers() -> list[str]:
    """Return the tags of the transformers that a plan can name and that have an ONNX converter, in fitting order."""
    from latewood.export.onnx.transformers import has_converter  # Only portable plans pay for loading the converters.

    return [tag for tag, transformer_type in TRANSFORMER_TYPES.items() if has_converter(transformer_type)]
