"""Builds and rewrites ONNX graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from neophobe.data import Array

OPSET, IR_VERSION = 17, 8  # old enough for the ONNX Runtime versions on robots
CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's additional operators
TensorSpec = tuple[type, Sequence[int | str]]  # a NumPy scalar type and a shape


class GraphBuilder:
    """Collects the nodes of a graph. A string input names a tensor; any other input becomes a constant."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(self, operator: str, *inputs: str | Array | float | list[int], **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Add a node, and return the names of its outputs."""
        output_names = [f"v{len(self._nodes)}_{index}" for index in range(output_count)]
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return output_names

    def serialize(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> bytes:
        """Return the ONNX model that has the named `inputs` and `outputs`."""
        graph = helper.make_graph(
            self._nodes, "neophobe", _make_value_infos(inputs), _make_value_infos(outputs), self._constants
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()

    def _add_constant(self, value: Any) -> str:
        """Add an initializer, converting float64 to float32, and return its name."""
        array, name = np.asarray(value), f"c{len(self._constants)}"
        self._constants.append(
            numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name)
        )
        return name


def _make_value_infos(specs: Mapping[str, TensorSpec]) -> list[Any]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        for name, (dtype, shape) in specs.items()
    ]


def convert_int8_to_float(serialized_model: bytes) -> bytes:
    """Replace int8 matrix products with float ones, for a GPU or a CPU that computes them incorrectly."""
    model = onnx.load_model_from_string(serialized_model)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes: list[Any] = []

    def add_node(operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [output or f"f{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for node in graph.node:
        if node.op_type == "DynamicQuantizeMatMul":
            source, matrix, scales, _, bias = node.input
            weights = numpy_helper.to_array(constants[matrix]) * numpy_helper.to_array(constants.pop(scales))
            constants[matrix] = numpy_helper.from_array(weights, matrix)
            add_node("Add", add_node("MatMul", source, matrix), bias, output=node.output[0])
        elif node.op_type == "MatMulInteger":  # float32 is exact here, since the sums are below 2**24
            left, right, zero_point = (
                add_node("Cast", name, to=onnx.TensorProto.FLOAT) for name in node.input
            )
            products = add_node("MatMul", add_node("Sub", left, zero_point), right)
            add_node("Cast", products, output=node.output[0], to=onnx.TensorProto.INT32)
        else:
            nodes.append(node)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, list(constants.values())))
    return model.SerializeToString()
