"""Which values may be infinite in a healthy step.

An activation's gradient can multiply by its mask, which is ten times as fast as Where. But
0 · inf is NaN, and PyTorch trains `x.relu().sqrt()` because the mask drops the infinite slope at 0.
"""

import onnx_ir as ir

from l2norm import spec
from l2norm.training.step.faster.builder import numbers_in

_WITH_POLES = {"Log", "Exp", "Pow", "Tan", "Atanh"}
# These spread an infinity over many elements, so no mask could contain it in PyTorch either.
_MIXING = {"MatMul", "Gemm", "Conv", "ConvTranspose", spec.GRADIENT, spec.SCALED_GRADIENT}


def _is_nonzero(value: ir.Value | None) -> bool:
    """A constant, a size, or the root of a variance and its epsilon."""
    assert value is not None
    if (constant := numbers_in(value)) is not None:
        return bool(constant.all())
    if (node := value.producer()) is None:
        return False
    if node.op_type in {"Cast", "Mul", "Reshape", "Sqrt", "Squeeze"}:
        return all(map(_is_nonzero, node.inputs[: 2 if node.op_type == "Mul" else 1]))
    if node.op_type == "Add":
        return any(_is_nonzero(x) and numbers_in(x) is not None for x in node.inputs if x)
    return node.op_type == "Shape"


def values_with_poles(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph:
        is_division = node.op_type in {"Div", "Reciprocal"} and not _is_nonzero(node.inputs[-1])
        passes_on = node.op_type not in {*_MIXING, "Shape"} and not found.isdisjoint(node.inputs)
        if is_division or passes_on or node.op_type in _WITH_POLES:
            found.update(node.outputs)
    return found
