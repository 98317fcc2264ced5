"""The sizes of a model's inputs that are declared variable, though its weights allow only one."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import CASTS, MOVES, origins

_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})
_KEEP_AXES = _ARITHMETIC | CASTS | {
    *("Clip", "Dropout", "Identity", "Relu", "Sigmoid", "Tanh"),
    *("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *(spec.FORWARD, spec.SCALED_FORWARD),
}  # fmt: skip
_CONVOLUTIONS = ("Conv", "ConvInteger")
_MOST_EXTRA_TOKENS = 2  # for the class, and for distillation


def implied_sizes(value: ir.Value) -> dict[int, int]:
    """Axis -> size, from the first weights that this input meets."""
    found: dict[int, int] = {}
    # Each tensor on the way, with the input's axis that each of its own is.
    pending, seen = [(value, list(range(len(value.shape or ()))))], {value}
    for tensor, axes in pending:
        for node, position in tensor.uses():
            for axis, size in _required_by(node, position, len(axes)):
                if -len(axes) <= axis < len(axes):
                    found.setdefault(axes[axis], size)
            if (position and node.op_type not in _ARITHMETIC) or seen.issuperset(node.outputs):
                continue
            seen.update(node.outputs)
            order = node.attributes.get_ints("perm") or range(len(axes))[::-1]
            if node.op_type in _KEEP_AXES:
                pending.append((node.outputs[0], axes))
            elif node.op_type == "Transpose" and len(order) == len(axes):
                pending.append((node.outputs[0], [axes[axis] for axis in order]))
    return found


def _weight_shape(value: ir.Value | None, *through: str) -> list[int]:
    """Empty unless the value is a weight."""
    sources = origins(value, *CASTS, "DequantizeLinear", "Identity", *through)
    tensor = ir.convenience.get_const_tensor(sources[-1]) if sources else None
    return [] if tensor is None else list(tensor.shape.numpy())


def _required_by(node: ir.Node, position: int, rank: int) -> Iterator[tuple[int, int]]:
    """The axes of this input of the node that its weight fixes, with their sizes."""
    if position > 1 or len(node.inputs) < 2:
        return
    weight, attributes = _weight_shape(node.inputs[1 - position]), node.attributes
    if len(weight) < 2:
        return
    if node.op_type == spec.PAIRWISE:
        yield -1, weight[-1]
    elif position:
        return
    elif node.op_type in ("MatMul", "MatMulInteger"):
        yield -1, weight[-2]
    elif node.op_type == "Gemm":
        yield 1 - attributes.get_int("transA", 0), weight[attributes.get_int("transB", 0)]
    elif node.op_type == "ConvTranspose":
        yield 1, weight[0]
    elif node.op_type in _CONVOLUTIONS:
        yield 1, weight[1] * attributes.get_int("group", 1)
        strides = attributes.get_ints("strides") or ()
        if rank == 4 and list(strides) == weight[2:] and (side := _patches_a_side(node, weight[0])):
            yield from ((axis, side * weight[axis]) for axis in (2, 3))


def _patches_a_side(convolution: ir.Node, width: int) -> int:
    """A vision transformer adds a row of a table to each patch, which fixes the image's size."""
    steps = [convolution]
    for step in steps:
        for operand in step.inputs if step.op_type == "Add" else ():
            *_, rows, columns = 0, 0, *_weight_shape(operand, "Gather", "Expand", "Unsqueeze")
            side = math.isqrt(rows)
            if columns == width and side > 1 and rows - side**2 <= _MOST_EXTRA_TOKENS:
                return side
        readers = step.outputs[0].consumers()
        passing = {*MOVES, "Add", "Concat", "Mul"}
        steps += [reader for reader in readers if reader.op_type in passing and reader not in steps]
    return 0
