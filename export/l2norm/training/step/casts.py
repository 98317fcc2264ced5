"""The casts that PyTorch's exporter writes: fewer of them, and exact for float64."""

import numpy as np
import onnx
import onnx_ir as ir

from l2norm.graph.nodes import origins
from l2norm.torch.internals import tree_leaves


def simplify(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type in ("Cast", "CastLike"):
            _simplify(node, graph.opset_imports[""])


def _element_type(value: ir.Value, opset: int) -> int | None:
    """Values inside a translation have none, and ONNX Runtime warns of each constant CastLike."""
    node = value.producer()
    if value.dtype is not None or node is None or node.domain:
        return value.dtype
    if node.op_type == "Cast":
        return node.attributes.get_int("to")
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        return constant.dtype
    schema = onnx.defs.get_schema(node.op_type, opset)
    for formal, operand in zip(schema.inputs, node.inputs, strict=False):
        if operand and value.index() == 0 and formal.type_str == schema.outputs[0].type_str:
            return _element_type(operand, opset)
    return None


def _simplify(node: ir.Node, opset: int) -> None:
    source, like = node.inputs[0], node.inputs[-1]
    assert source is not None
    assert like is not None
    dtype = node.attributes.get_int("to") if node.op_type == "Cast" else _element_type(like, opset)
    if dtype is None:
        return
    node.attributes.clear()
    if dtype == ir.DataType.DOUBLE and (number := _unrounded(source, node)) is not None:
        node.resize_inputs(0)
        node.op_type, node.attributes["value"] = "Constant", ir.AttrTensor("value", number)
        return
    node.resize_inputs(1)
    node.op_type = "Identity" if source.dtype == dtype else "Cast"
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))


def _unrounded(value: ir.Value, cast: ir.Node) -> ir.TensorProtocol | None:
    """The exporter writes a Python number as float32, even where it then casts it to float64."""
    constant = ir.convenience.get_const_tensor(origins(value, "Identity")[-1])
    if constant is None or constant.dtype != ir.DataType.FLOAT or constant.size != 1:
        return None
    call, rounded = cast.meta.get("node"), constant.numpy()
    for number in tree_leaves((call.args, dict(call.kwargs))) if call else ():
        with np.errstate(over="ignore"):
            if isinstance(number, int | float) and np.float32(number) == rounded:
                return ir.tensor(np.full(rounded.shape, number, np.float64))
    return None
