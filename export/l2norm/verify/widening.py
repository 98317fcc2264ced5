"""16-bit tensors as float32, which ONNX Runtime can always run and NumPy can always hold."""

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from l2norm.graph.nodes import Builder, all_nodes, all_values
from l2norm.graph.tensors import read_array
from l2norm.inputs import required_inputs

FLOAT, FLOAT16, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_type")


def types_in(model: ir.Model) -> set[int | None]:
    casts = (node.attributes.get("to") for node in all_nodes(model) if node.op_type == "Cast")
    return {*(value.dtype for value in all_values(model)), *(to.value for to in casts if to)}


def rounding_error(types: Collection[int | None]) -> float:
    """The step between two neighbouring values near 1, in the coarsest of these types."""
    return float(ml_dtypes.finfo(narrowest(types).numpy()).eps)


def narrowest(types: Collection[int | None]) -> ir.DataType:
    return next((dtype for dtype in (BFLOAT16, FLOAT16) if dtype in types), FLOAT)


def widen(model: ir.Model, types: Collection[ir.DataType] = (FLOAT16, BFLOAT16)) -> ir.Model:
    """In place. A constant that was cast to 16 bits is no longer rounded."""

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(read_array(tensor).astype(np.float32), name=tensor.name)

    for value in all_values(model):
        if value.dtype in types:
            is_sequence = isinstance(value.type, ir.SequenceType)
            tensor_type = ir.TensorType(FLOAT)
            value.type = ir.SequenceType(tensor_type) if is_sequence else tensor_type
        if value.const_value is not None and value.const_value.dtype in types:
            value.const_value = widened(value.const_value)
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value in types:
                node.attributes[name] = ir.AttrInt64(name, FLOAT.value)
            elif isinstance(attribute.value, ir.TensorProtocol) and attribute.value.dtype in types:
                node.attributes[name] = ir.AttrTensor(name, widened(attribute.value))
    return model


def widen_ends(model: ir.Model) -> None:
    """Make bfloat16 inputs and outputs float32, which ONNX Runtime's Python API can pass."""
    graph, op = model.graph, Builder()
    for value in required_inputs(model).values():
        if value.dtype == BFLOAT16:
            narrow = op("Cast", value, to=BFLOAT16)
            value.replace_all_uses_with(narrow, replace_graph_outputs=True)
            op.nodes[-1].replace_input_with(0, value)  # The Cast was among those uses.
            narrow.type, value.type = value.type, ir.TensorType(FLOAT)
    for position, value in enumerate(list(graph.outputs)):
        if value.dtype == BFLOAT16:
            wide = op("Cast", value, to=FLOAT)
            wide.name, wide.dtype, wide.shape = value.name, FLOAT, value.shape
            value.name = f"{value.name}_bfloat16"
            graph.outputs[position] = wide
    graph.extend(op.nodes)
    graph.sort()
    NameFixPass()(model)
