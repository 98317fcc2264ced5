"""Tiny ONNX models that hold one operation: ours, and the ways to write it in standard ops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.parser
import onnx_ir as ir
from onnx import helper, numpy_helper

from l2norm import spec
from l2norm.graph import add_functions, node_attributes

Shape = Sequence[int | str | None] | None


def _model(
    text: str,
    type_name: str,
    inputs: Mapping[str, Shape],
    outputs: Mapping[str, Shape],
    opset: int = 18,
    **constants: np.ndarray,
) -> onnx.ModelProto:
    nodes = onnx.parser.parse_graph(f"g () => () {{ {text} }}").node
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
    input_types: Sequence[np.dtype] = (),
) -> onnx.ModelProto:
    """One node of ours with its fallback function. Tensors are named as in `spec.OPERATORS`."""
    operator = spec.OPERATORS[op]
    others = {"S": scale_shape, "B": shape if b_shape is None else b_shape}
    inputs = {name: others.get(name, shape) for name in operator.inputs}
    shapes = operator.output_shapes(list(inputs.values()), attributes)
    outputs = dict(zip(operator.outputs, shapes, strict=True))
    text = f"[normalisation] {', '.join(outputs)} = {spec.DOMAIN}.{op}({', '.join(inputs)})"
    model = ir.serde.deserialize_model(_model(text, type_name, inputs, outputs))
    for value, dtype in zip(model.graph.inputs, input_types, strict=False):
        value.dtype = ir.DataType.from_numpy(dtype)
    written = node_attributes(attributes, ir.DataType(spec.TYPES[type_name]))
    model.graph[0].attributes.update(
        (a.name, a) for a in ir.convenience.convert_attributes(written)
    )
    add_functions(model)
    return ir.to_proto(model)


def _settings(dtype: np.dtype, attributes: spec.Attributes) -> dict[str, Any]:
    return {"axes": np.array(attributes.axes), "least": np.array(attributes.min_norm, dtype)}


def exported_chain(x: np.ndarray, attributes: spec.Attributes) -> onnx.ModelProto:
    """What PyTorch's exporter writes for `F.normalize`."""
    text = "n = ReduceL2(X, axes) c = Clip(n, least) d = Expand(c, shape) Y = Div(X, d)"
    constants = {**_settings(x.dtype, attributes), "shape": np.array(x.shape)}
    return _model(text, x.dtype.name, {"X": x.shape}, {"Y": x.shape}, **constants)


def exported_cosine(
    inputs: Mapping[str, np.ndarray], dtype: np.dtype, attributes: spec.Attributes
) -> onnx.ModelProto:
    """What PyTorch's exporter writes for `F.cosine_similarity`, less its Expand of B.

    For all pairs, what it writes for `F.normalize(a) @ F.normalize(b).T`.
    """
    text = """a = CastLike(A, least) n = ReduceL2(a, axes) d = Clip(n, least) u = Div(a, d)
        b = CastLike(B, least) m = ReduceL2(b, axes) e = Clip(m, least) v = Div(b, e) """
    if isinstance(attributes, spec.PairwiseAttributes):
        text += "t = Transpose(v) C = MatMul(u, t)"
    else:
        text += "p = Mul(u, v) C = ReduceSum<keepdims = 0>(p, axes)"
    shapes = {name: x.shape for name, x in inputs.items()}
    model = _model(text, dtype.name, shapes, {"C": None}, **_settings(dtype, attributes))
    for value, x in zip(model.graph.input, inputs.values(), strict=True):
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    return model


def lp_normalization(x: np.ndarray, axis: int) -> onnx.ModelProto:
    text = f"Y = LpNormalization<axis = {axis}>(X)"
    return _model(text, x.dtype.name, {"X": x.shape}, {"Y": x.shape})


def rms_normalization(x: np.ndarray, first_axis: int) -> onnx.ModelProto:
    """A constant weight of 1/sqrt(length) turns the mean of squares into their sum."""
    row = x.shape[first_axis:]
    text = f"Y = RMSNormalization<axis = {first_axis}, epsilon = 1e-24>(X, W)"
    weight = np.full(row, math.prod(row) ** -0.5, x.dtype)
    return _model(text, x.dtype.name, {"X": x.shape}, {"Y": x.shape}, 23, W=weight)


def plain_pass(names: Sequence[str], size: int) -> onnx.ModelProto:
    """Y = X * 0.5 for one name, Y = their sum for two, in float32."""
    scaled = f"half = Constant<value_float = 0.5>() Y = Mul({names[0]}, half)"
    text = f"Y = Add({', '.join(names)})" if len(names) == 2 else scaled
    return _model(text, "float32", dict.fromkeys(names, (size,)), {"Y": (size,)})


def plain_read(inputs: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The sum of each float32 input. It is summed in blocks, which the threads can share."""
    text = " ".join(
        f"shape{x} = Constant<value_ints = [{math.gcd(array.size, 16)}, -1]>() "
        f"blocks{x} = Reshape({x}, shape{x}) sum{x} = ReduceSum(blocks{x}, last)"
        for x, array in inputs.items()
    )
    shapes = {name: x.shape for name, x in inputs.items()}
    return _model(text, "float32", shapes, {f"sum{x}": None for x in inputs}, last=np.array([-1]))
