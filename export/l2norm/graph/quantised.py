"""Keeps a quantised model's results the same when a rewrite leaves a tensor with only one reader.

ONNX Runtime runs the MatMul or Conv in front of a QuantizeLinear in 8 bits only if the tensors
there have one reader each, and a chain reads its input twice. On x86 without VNNI the 8-bit kernels
saturate, so a model that was right in float would turn wrong once it was fused.
"""

from collections.abc import Iterable

import onnx_ir as ir

from l2norm.graph.nodes import Names, all_nodes, made_by

_SECOND_READER = "_second_reader"


def keep_out_of_8_bits(released: Iterable[ir.Value], names: Names) -> None:
    """Give a second reader, which costs nothing to run, to each such tensor that lost one."""
    for value in released:
        if len(value.uses()) != 1 or value.is_graph_output():
            continue
        [(reader, position)] = value.uses()
        if dequantise := made_by(value, "DequantizeLinear"):
            reader = dequantise
        elif position or reader.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        held = reader.inputs[0]
        if held is None or len(held.uses()) != 1 or held.producer() is None:
            continue
        # In uint8, ONNX Runtime uses 8 bits however many nodes read the DequantizeLinear.
        if reader.op_type == "QuantizeLinear" or _is_int8(held):
            reader.prepend(names.give(ir.node("Size", [held]), f"{held.name}{_SECOND_READER}"))


def second_readers(model: ir.Model) -> list[ir.Node]:
    """The nodes that `keep_out_of_8_bits` added."""
    sizes = (node for node in all_nodes(model) if node.op_type == "Size")
    return [node for node in sizes if _SECOND_READER in str(node.outputs[0].name)]


def _is_int8(value: ir.Value) -> bool:
    quantise = made_by(value, "QuantizeLinear")
    zero_point = quantise.inputs[2] if quantise and len(quantise.inputs) > 2 else None
    tensor = ir.convenience.get_const_tensor(zero_point) if zero_point else None
    return tensor is not None and tensor.dtype == ir.DataType.INT8
