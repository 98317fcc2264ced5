"""Tiny ONNX models that hold one operation: ours, and the ways to write it in standard ops."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from l2norm import spec
from l2norm.graph import add_functions, node_attributes

Shape = Sequence[int | str | None] | None


def _model(
    nodes: Sequence[onnx.NodeProto],
    type_name: str,
    inputs: Mapping[str, Shape],
    outputs: Mapping[str, Shape],
    opset: int = 18,
    **constants: np.ndarray,
) -> onnx.ModelProto:
    input_infos, output_infos = (
        [helper.make_tensor_value_info(name, spec.TYPES[type_name], shape) for name, shape in side]
        for side in (inputs.items(), outputs.items())
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "normalisation", input_infos, output_infos, initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def operator_model(
    op: str,
    type_name: str,
    shape: Shape,
    attributes: spec.Attributes,
    scale_shape: Shape = None,
    b_shape: Shape = None,
) -> onnx.ModelProto:
    """One node of ours with its fallback function. Tensors are named as in `spec.OPERATORS`."""
    operator = spec.OPERATORS[op]
    others = {"S": scale_shape, "B": shape if b_shape is None else b_shape}
    inputs = {name: others.get(name, shape) for name in operator.inputs}
    shapes = operator.output_shapes(list(inputs.values()), attributes)
    outputs = dict(zip(operator.outputs, shapes, strict=True))
    written = node_attributes(attributes, ir.DataType(spec.TYPES[type_name]))
    node = helper.make_node(
        op, [*inputs], [*outputs], "normalisation", domain=spec.DOMAIN, **written
    )
    model = ir.serde.deserialize_model(_model([node], type_name, inputs, outputs))
    add_functions(model)
    return ir.to_proto(model)


def exported_chain(x: np.ndarray, attributes: spec.Attributes) -> onnx.ModelProto:
    """What PyTorch's exporter writes for `F.normalize`."""
    nodes = [
        helper.make_node("ReduceL2", ["X", "axes"], ["norm"], keepdims=1),
        helper.make_node("Clip", ["norm", "min_norm"], ["clamped"]),
        helper.make_node("Expand", ["clamped", "shape"], ["denominator"]),
        helper.make_node("Div", ["X", "denominator"], ["Y"]),
    ]
    constants = {
        "axes": np.array(attributes.axes),
        "min_norm": np.array(attributes.min_norm, x.dtype),
        "shape": np.array(x.shape),
    }
    return _model(nodes, x.dtype.name, {"X": x.shape}, {"Y": x.shape}, 18, **constants)


def exported_cosine(
    inputs: Mapping[str, np.ndarray], attributes: spec.Attributes
) -> onnx.ModelProto:
    """What PyTorch's exporter writes for `F.cosine_similarity`, less its Expand of B."""
    nodes = [
        node
        for x in inputs
        for node in (
            helper.make_node("ReduceL2", [x, "axes"], [f"norm{x}"], keepdims=1),
            helper.make_node("Clip", [f"norm{x}", "min_norm"], [f"clamped{x}"]),
            helper.make_node("Div", [x, f"clamped{x}"], [f"unit{x}"]),
        )
    ]
    nodes.append(helper.make_node("Mul", [f"unit{x}" for x in inputs], ["products"]))
    nodes.append(helper.make_node("ReduceSum", ["products", "axes"], ["C"], keepdims=0))
    shapes, dtype = {name: x.shape for name, x in inputs.items()}, inputs["A"].dtype
    axes, min_norm = np.array(attributes.axes), np.array(attributes.min_norm, dtype)
    return _model(nodes, dtype.name, shapes, {"C": None}, 18, axes=axes, min_norm=min_norm)


def lp_normalization(x: np.ndarray, axis: int) -> onnx.ModelProto:
    node = helper.make_node("LpNormalization", ["X"], ["Y"], axis=axis, p=2)
    return _model([node], x.dtype.name, {"X": x.shape}, {"Y": x.shape})


def rms_normalization(x: np.ndarray, first_axis: int) -> onnx.ModelProto:
    """A constant weight of 1/sqrt(length) turns the mean of squares into their sum."""
    row = x.shape[first_axis:]
    node = helper.make_node("RMSNormalization", ["X", "W"], ["Y"], axis=first_axis, epsilon=1e-24)
    weight = np.full(row, math.prod(row) ** -0.5, x.dtype)
    return _model([node], x.dtype.name, {"X": x.shape}, {"Y": x.shape}, 23, W=weight)


def plain_pass(names: Sequence[str], size: int) -> onnx.ModelProto:
    """Y = X * 0.5 for one name, Y = their sum for two, in float32."""
    inputs = dict.fromkeys(names, (size,))
    if len(names) == 2:
        return _model([helper.make_node("Add", names, ["Y"])], "float32", inputs, {"Y": (size,)})
    node = helper.make_node("Mul", [*names, "half"], ["Y"])
    return _model([node], "float32", inputs, {"Y": (size,)}, half=np.array(0.5, np.float32))


def plain_read(inputs: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The sum of each float32 input. It is summed in blocks, which the threads can share."""
    nodes, constants = [], {"last": np.array([-1])}
    for name, x in inputs.items():
        constants[f"shape{name}"] = np.array([math.gcd(x.size, 16), -1])
        nodes.append(helper.make_node("Reshape", [name, f"shape{name}"], [f"blocks{name}"]))
        nodes.append(helper.make_node("ReduceSum", [f"blocks{name}", "last"], [f"sum{name}"]))
    shapes = {name: x.shape for name, x in inputs.items()}
    return _model(nodes, "float32", shapes, {f"sum{x}": None for x in inputs}, 18, **constants)
