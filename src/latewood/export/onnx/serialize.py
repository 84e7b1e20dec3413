"""Serialization of a recorded `OnnxGraph` to the bytes of an ONNX file. Importing this needs the `onnx` package."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from latewood import __version__
from latewood.export.onnx.graph import GraphNode, GraphTensor, OnnxGraph, ScanBody

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
_OPSET_VERSION_BY_DOMAIN = {"": 21, _ML_DOMAIN: 5}
_IR_VERSION = 10


def serialize_graph(
    graph: OnnxGraph, input_types: Mapping[str, str], outputs: Mapping[str, GraphTensor], max_bytes: int
) -> bytes | None:
    """Serialize the nodes and constants that `outputs` depend on.

    Args:
        graph: The recorded graph.
        input_types: The ONNX type ("double", "int64" or "string") of each input, by name.
        outputs: The tensor of each output, by name. Inputs and outputs have shape (row_count,).
        max_bytes: The limit on the total size of the nodes and constants.

    Returns:
        The content of the file, or None if it would exceed `max_bytes`.
    """
    output_nodes = [GraphNode("Identity", (tensor.name,), (name,), {}) for name, tensor in outputs.items()]
    nodes = _prune_unused_nodes([*graph.nodes, *output_nodes], outputs)
    used_names = {name for node in nodes for name in _list_input_names(node)}
    constants = {name: values for name, values in graph.constants.items() if name in used_names}
    model = _make_empty_model(input_types, outputs)
    helper.set_model_props(model, graph.metadata)
    byte_count = sum(values.nbytes for values in constants.values())
    for node in nodes:
        node_proto = _make_node_proto(node)
        byte_count += node_proto.ByteSize()
        if byte_count > max_bytes:
            return None
        model.graph.node.append(node_proto)
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    return bytes(model.SerializeToString())


def _make_empty_model(input_types: Mapping[str, str], outputs: Mapping[str, GraphTensor]) -> Any:
    """Return a `ModelProto` that declares the inputs and outputs and has no nodes."""
    input_infos = [
        helper.make_tensor_value_info(name, getattr(TensorProto, onnx_type.upper()), ["rows"])
        for name, onnx_type in input_types.items()
    ]
    output_infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), ["rows"])
        for name, tensor in outputs.items()
    ]
    return helper.make_model(
        helper.make_graph([], "latewood", input_infos, output_infos),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSION_BY_DOMAIN.items()],
        ir_version=_IR_VERSION,
        producer_name="latewood",
        producer_version=__version__,
    )


def _prune_unused_nodes(nodes: list[GraphNode], output_names: Iterable[str]) -> list[GraphNode]:
    """Return the nodes that `output_names` depend on, in their original topological order."""
    required_names = set(output_names)
    required_nodes = []
    for node in reversed(nodes):
        if required_names.intersection(node.outputs):
            required_names.update(_list_input_names(node))
            required_nodes.append(node)
    return required_nodes[::-1]


def _list_input_names(node: GraphNode) -> list[str]:
    """Return the names of the tensors that `node` reads, including those that the body of a Scan reads."""
    body_nodes = node.attributes["body"].nodes if "body" in node.attributes else []
    return [name for reader in (node, *body_nodes) for name in reader.inputs]


def _make_node_proto(node: GraphNode) -> Any:
    domain = _ML_DOMAIN if node.operator in _ML_OPERATORS else ""
    unique_name = f"{node.name} ({node.outputs[0]})" if node.name else None  # Runtimes reject duplicate node names.
    node_proto = helper.make_node(node.operator, node.inputs, node.outputs, name=unique_name, domain=domain)
    for key, value in node.attributes.items():
        if isinstance(value, list) and isinstance(value[0], int):  # `make_attribute` is slow: it checks every element.
            node_proto.attribute.add(name=key, type="INTS", ints=value)
            continue
        if isinstance(value, ScanBody):
            value = _make_body_proto(value)
        elif isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        node_proto.attribute.append(helper.make_attribute(key, value))
    return node_proto


def _make_body_proto(body: ScanBody) -> Any:
    *input_infos, output_info = (
        helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), None)
        for tensor in (*body.inputs, body.output)
    )
    return helper.make_graph([_make_node_proto(node) for node in body.nodes], "row", input_infos, [output_info])
