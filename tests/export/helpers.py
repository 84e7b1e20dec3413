"""Helpers that export a model, run its graph and compare the outputs with `predict`.

Importing this module skips the importing tests if the `export` extra is not installed.
"""

import numpy as np
import polars as pl
import pytest

from latewood.export.onnx.graph import GraphTensor, OnnxGraph

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

# Plan settings for models that are quick to fit and that can be exported.
SMALL_PORTABLE = {"trees": 8, "most_rounds": 15, "feature_share": 0.6, "portable": True}
TINY_FOREST = {"model": "forest", "trees": 3, "portable": True, "feature_share": 1.0}
MODEL_FILE_NAME = "model.onnx"
GraphAssertionError = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument


def export_to_session(model, directory):
    model.export(directory / MODEL_FILE_NAME)
    return onnxruntime.InferenceSession(directory / MODEL_FILE_NAME)


def run_session(session, frame):
    """Encode the columns of `frame` as docs/export.md tells a caller to, and return the outputs by name."""
    inputs = {}
    for graph_input in session.get_inputs():
        column = frame[graph_input.name]
        if graph_input.type == "tensor(string)":
            inputs[graph_input.name] = np.array(column.cast(pl.String).fill_null("").to_list(), object)
        elif graph_input.type == "tensor(double)":
            inputs[graph_input.name] = column.cast(pl.Float64).to_numpy()
        else:
            seconds = column.dt.epoch("s") if column.dtype.is_temporal() else column
            inputs[graph_input.name] = seconds.fill_null(-(2**63)).to_numpy()
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_graph_matches_predict(model, frame, directory, graph_frame=None):
    """Export `model` and compare it with `predict` on `frame`. The graph gets `graph_frame` instead, if it is given."""
    actual = run_session(export_to_session(model, directory), frame if graph_frame is None else graph_frame)
    expected = model.predict(frame)
    assert list(actual) == expected.columns
    for column in expected:
        assert column.n_unique() > 1  # A constant model would make the comparison vacuous.
        expected_values = pytest.approx(column.to_list(), rel=1e-9) if column.dtype == pl.Float64 else column.to_list()
        assert actual[column.name].tolist() == expected_values


def assert_labels_match_predict(model, labels, directory):
    """Compare the graph with `predict` for a model whose only input is the string column "label"."""
    [actual] = export_to_session(model, directory).run(None, {"label": np.array(labels, object)})
    np.testing.assert_allclose(actual, model.predict({"label": labels})["prediction"], rtol=1e-9)
    assert len(set(actual)) > len(labels) // 2


def perturb_values(frame):
    """Return `frame` with some missing values in every column, unseen labels and numbers, and unnormalized labels."""
    rng = np.random.default_rng(0)
    columns = []
    for column in frame:
        missing_indices, unseen_indices, variant_indices = rng.integers(0, len(frame), (3, len(frame) // 15))
        if column.dtype == pl.String:
            column = column.clone().scatter(variant_indices, "  " + column[variant_indices].str.to_uppercase() + ". ")
            unseen_labels = rng.choice(["Quieta  X99", "N/A", "007", "bigo-olde Inc."], len(unseen_indices))
            column = column.scatter(unseen_indices, unseen_labels)
        elif column.dtype.is_numeric():
            column = column.clone().scatter(unseen_indices, -column[unseen_indices])
        columns.append(column.clone().scatter(missing_indices, None))
    return pl.DataFrame(columns)


def build_single_input_session(onnx_type, build_outputs):
    """Return a session with one input, "x". Its outputs are `build_outputs(x)`, then one for each assertion."""
    from latewood.export.onnx.serialize import serialize_graph
    from latewood.export.onnx.verify import create_inference_session

    graph = OnnxGraph()
    input_tensor = GraphTensor(graph, "x", np.dtype(object if onnx_type == "string" else float))
    tensors = [*build_outputs(input_tensor.reshape(-1, 1)), *graph.assertion_outputs]
    outputs = {str(index): tensor.reshape(-1) for index, tensor in enumerate(tensors)}
    return create_inference_session(serialize_graph(graph, {"x": onnx_type}, outputs, 10**8))
