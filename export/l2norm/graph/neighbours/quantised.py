"""Keeps the layer before our node out of 8 bits, as the chain did.

ONNX Runtime runs the MatMul or Conv in front of an int8 QuantizeLinear in 8 bits only if the
tensors there have one reader each, and a chain reads its input twice. On x86 without VNNI the 8-bit
kernels saturate. So the tensor gets a second reader, also in a file that may be quantised later.
"""

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Style, style_of
from l2norm.graph.nodes import (
    CASTS,
    Builder,
    Names,
    all_nodes,
    made_by,
    node_dtype,
    origins,
    our_nodes,
)

_SECOND_READER = "_second_reader"
_LAYERS = ("Conv", "Gemm", "MatMul")
_COPIES = (*CASTS, "Dropout", "Identity")  # ONNX Runtime removes those that do nothing.
_ACTIVATIONS = ("Clip", "Relu")  # The quantiser folds these into its range.


def keep_out_of_8_bits(model: ir.Model, names: Names) -> list[ir.Node]:
    """Returns the readers that it added: Size nodes, which cost nothing to run."""
    readers = []
    for node in reversed(our_nodes(model)):
        if node_dtype(node) not in (ir.DataType.FLOAT, None):  # The 8-bit kernels take no other.
            continue
        for name, x in zip(spec.OPERATORS[node.op_type].inputs, node.inputs, strict=True):
            was_read_twice = name != "S" and Style.IS_ONE_OPERATOR not in style_of(node)
            if was_read_twice and (held := _at_risk(x)):
                op = Builder()
                op("Size", held)
                readers.append(names.give(op.nodes[0], f"{held.name}{_SECOND_READER}"))
                _place(readers[-1], held, is_first=len(readers) == 1)
    return readers


def _place(reader: ir.Node, held: ir.Value, *, is_first: bool) -> None:
    """ONNX Runtime runs an unused node last, and keeps its input until then, unless the node ends
    the graph. One such tensor costs little, and most graphs then still end in their output."""
    producer = held.producer()
    assert producer is not None
    assert producer.graph is not None
    (producer if is_first else producer.graph).append(reader)


def second_readers(model: ir.Model) -> list[ir.Node]:
    """The nodes that `keep_out_of_8_bits` added."""
    sizes = (node for node in all_nodes(model) if node.op_type == "Size")
    return [node for node in sizes if _SECOND_READER in str(node.outputs[0].name)]


def _at_risk(x: ir.Value | None) -> ir.Value | None:
    """The tensor that needs a second reader, if any."""
    *_, source = copies = origins(x, *_COPIES)
    if not all(map(_has_one_reader, copies)):
        return None
    if dequantise := made_by(source, "DequantizeLinear"):
        held = dequantise.inputs[0]
        # In uint8, ONNX Runtime uses 8 bits however many nodes read the DequantizeLinear.
        return held if held and _is_int8(held) and _has_one_reader(held) else None
    is_layer = made_by(origins(source, *_COPIES, *_ACTIVATIONS)[-1], *_LAYERS)
    return x if is_layer else None


def _has_one_reader(value: ir.Value) -> bool:
    """A Shape does not count, since it is folded where the sizes are fixed."""
    return value.is_graph_output() + sum(use.node.op_type != "Shape" for use in value.uses()) == 1


def _is_int8(value: ir.Value) -> bool:
    quantise = made_by(value, "QuantizeLinear")
    zero_point = quantise.inputs[2] if quantise and len(quantise.inputs) > 2 else None
    tensor = ir.convenience.get_const_tensor(zero_point) if zero_point else None
    return tensor is not None and tensor.dtype == ir.DataType.INT8
