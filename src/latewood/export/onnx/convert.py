"""Export of a fitted model as one ONNX graph from raw columns to predictions.

The graph is built, run and compared with the model's own predictions, and only then written.
"""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from latewood.core.arguments import format_argument
from latewood.core.atomic_write import open_atomic
from latewood.core.errors import LatewoodError, format_quoted_names, make_missing_extra_error
from latewood.display.tables import Displayable, TextTable
from latewood.export.onnx.ensemble import build_outputs
from latewood.export.onnx.graph import GraphRows, GraphTensor, OnnxGraph, make_unsupported_export_error, where
from latewood.export.onnx.inputs import GraphInputs
from latewood.export.onnx.transformers import convert_transformer, has_converter
from latewood.features.pipeline import FeaturePipeline
from latewood.model.state import FittedModel

MAX_ONNX_BYTES = 2_000_000_000  # A protocol buffer holds at most 2 GiB.
_MIN_BYTES_PER_TREE_NODE = 15  # A lower bound, to reject an oversized model before its graph is built.


@dataclass(frozen=True, repr=False)
class ExportResult(Displayable):
    """A summary of an exported ONNX file.

    Attributes:
        path: Where the file was written.
        bytes: Its size.
        inputs: The ONNX type of each input, by name.
        outputs: The names of the outputs, which are the columns of `predict`.
        checked_rows: The number of synthetic rows on which the graph was compared with `predict`.
        largest_difference: The largest relative difference on those rows.
    """

    path: str
    bytes: int
    inputs: dict[str, str]
    outputs: tuple[str, ...]
    checked_rows: int
    largest_difference: float

    def build_tables(self) -> list[TextTable]:
        lines = [
            f"Wrote {self.path} ({self.bytes / 1e6:.1f} MB). Outputs: {', '.join(self.outputs)}.",
            f"On {self.checked_rows} rows, it is within {self.largest_difference:.0e} of predict.",
        ]
        return [TextTable("Inputs", ("name", "type"), list(self.inputs.items())), TextTable.from_lines(lines, "Export")]


def export_onnx_model(model: FittedModel, path: Path) -> ExportResult:
    """Convert `model` to ONNX, verify the graph, and write it atomically to `path`.

    Raises:
        LatewoodError: If the `export` extra is missing, a part of the model cannot be converted, the file would be too
            large, or the graph disagrees with the model. Nothing is written then.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise make_missing_extra_error("export")
    from latewood.export.onnx.serialize import serialize_graph
    from latewood.export.onnx.verify import VERIFICATION_ROW_COUNT, verify_onnx_model

    if _MIN_BYTES_PER_TREE_NODE * sum(member.predictor.node_count for member in model.members) > MAX_ONNX_BYTES:
        raise _make_size_limit_error()
    inputs = GraphInputs(OnnxGraph(), model.encoder)
    outputs = build_outputs(model, _apply_pipeline(model.pipeline, inputs.graph_rows))
    if conflicting_names := inputs.input_types.keys() & outputs.keys():
        raise LatewoodError(
            f"{format_quoted_names(sorted(conflicting_names))} would name both an input and an output.",
            "Rename the column, and train again.",
        )
    content = serialize_graph(inputs.graph, inputs.input_types, outputs, MAX_ONNX_BYTES)
    if content is None:
        raise _make_size_limit_error()
    max_difference = verify_onnx_model(model, content)
    with open_atomic(path) as file:
        file.write(content)
    return ExportResult(
        str(path), len(content), inputs.input_types, tuple(outputs), VERIFICATION_ROW_COUNT, max_difference
    )


def _make_size_limit_error() -> LatewoodError:
    return LatewoodError(
        f"the model would exceed the {MAX_ONNX_BYTES / 1e9:g} GB that an ONNX file holds.",
        f"Train a smaller one: pass {format_argument('model', 'boosting')}, or a plan with fewer trees or fewer "
        "columns from related tables.",
    )


def _apply_pipeline(pipeline: FeaturePipeline, preprocessed_rows: GraphRows) -> GraphRows:
    """Return rows that have all features of `pipeline.transform`. A transformer is converted only if it is read."""
    preprocessor = pipeline.preprocessor
    index_ranges = [range(feature_slice.start, feature_slice.stop) for _, feature_slice in pipeline.feature_slices]
    first_seen_by_feature = {
        preprocessor.feature_index_by_name[name]: timestamps
        for name, timestamps in preprocessor.first_seen_timestamps.items()
    }

    @cache
    def get_transformer_output(transformer_index: int) -> GraphTensor:
        transformer = pipeline.transformers[transformer_index]
        if not has_converter(type(transformer)):
            column_names = format_quoted_names(pipeline.get_source_columns(index_ranges[transformer_index]))
            raise make_unsupported_export_error(f'the "{transformer.__struct_config__.tag}" features of {column_names}')
        return convert_transformer(transformer, preprocessed_rows)

    @cache
    def get_feature(feature_index: int) -> GraphTensor:
        for transformer_index, index_range in enumerate(index_ranges):
            if feature_index in index_range:
                return get_transformer_output(transformer_index).take([feature_index - index_range.start])
        values = preprocessed_rows.get_feature(feature_index)
        if feature_index not in first_seen_by_feature:
            return values
        # A category code counts as missing unless its label was first seen before the row's as-of time.
        first_seen_timestamps = values.fill_nan(0).cast(np.int64).gather_from(first_seen_by_feature[feature_index])
        return where(first_seen_timestamps >= preprocessed_rows.as_of, np.nan, values)

    return preprocessed_rows._replace(get_feature=get_feature)
