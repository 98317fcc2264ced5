"""Capture with PyTorch's TorchScript exporter (`dynamo=False`)."""

import io
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch

from l2norm.torch.internals import torchscript_translations, torchscript_weights

# With these, no weight is folded into another or merged with an equal one.
KEEP_WEIGHTS = {"do_constant_folding": False, "keep_initializers_as_inputs": True}

_SIXTEEN_BIT = {"Half": ir.DataType.FLOAT16, "BFloat16": ir.DataType.BFLOAT16}
_INTEGERS = {"Bool", "Byte", "Char", "Short", "Int", "Long"}

# Operator that can apply an epsilon -> the first opset that narrows it to the tensor's type.
_GUARDS = {"add": 7, "max": 7, "maximum": 7, "clamp": 11, "clamp_min": 11}


def capture(model: Any, args: Any, options: dict[str, Any]) -> ir.Model:
    """The graph, with its scalars and `cosine_similarity` as the default exporter writes them."""
    file: Any = io.BytesIO()
    guards: dict[str, Any] = {name: partial(_keeping_epsilon, name) for name in _GUARDS}
    overrides = {**guards, "cosine_similarity": _cosine_similarity, "_weight_norm": _weight_norm}
    with torchscript_translations(overrides), torchscript_weights() as weights:
        torch.onnx.export(model, args, file, **options, dynamo=False, export_params=False)
    exported = ir.from_proto(onnx.load_model_from_string(file.getvalue()))
    graph = exported.graph
    for value in [value for value in graph.inputs if value.name in weights]:
        value.const_value = ir.tensor(weights[value.name].detach(), name=value.name)
        graph.register_initializer(value)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    return exported


def _keeping_epsilon(name: str, usual: Any, g: Any, *operands: torch.Value) -> Any:
    if len(operands) > 1 and g.opset >= _GUARDS[name]:
        first, second, *rest = operands
        operands = (_unrounded(g, first, second), _unrounded(g, second, first), *rest)
    return usual[name][g.opset](g, *operands)


def _constant(value: torch.Value) -> torch.Tensor | None:
    return value.node().t("value") if value.node().kind() == "onnx::Constant" else None


def _unrounded(g: Any, operand: Any, other: Any) -> torch.Value:
    """A scalar that meets a 16-bit tensor, as a Cast of its true value."""
    if (scalar := _constant(operand)) is None or not isinstance(other.type(), torch.TensorType):
        return operand
    narrow = _SIXTEEN_BIT.get(other.type().scalarType())
    if narrow is None or scalar.ndim or not scalar.is_floating_point():
        return operand
    # PyTorch would fold a Cast of a constant, but it does not look through Identity.
    constant = g.op("Identity", g.op("Constant", value_t=scalar.float()))
    return g.op("Cast", constant, to_i=narrow.value)


def _weight_norm(usual: Any, g: Any, v: Any, gain: Any, dim: Any) -> torch.Value:
    """The built-in translation takes the norm of a whole 1-D weight, not of each element."""
    if v.type().dim() == 1 and _constant(dim) == 0:
        return g.op("Mul", v, g.op("Div", gain, g.op("Abs", v)))
    return usual["_weight_norm"][g.opset](g, v, gain, dim)


def _cosine_similarity(usual: Any, g: Any, first: Any, second: Any, dim: Any, eps: Any) -> Any:
    """As PyTorch computes it. The built-in translation clamps the product of the norms instead."""
    if (constant := _constant(dim)) is None:
        return usual["cosine_similarity"][g.opset](g, first, second, dim, eps)  # It says why not.
    axis = int(constant)
    ours, theirs = (value.type().sizes() for value in list(g.original_node.inputs())[:2])
    if not (ours and theirs and len(ours) == len(theirs) and ours[axis] == theirs[axis]):
        first = g.op("Expand", first, g.op("Shape", second))
        second = g.op("Expand", second, g.op("Shape", first))

    def total(x: Any, keepdims: int) -> torch.Value:
        if g.opset < 13:
            return g.op("ReduceSum", x, axes_i=[axis], keepdims_i=keepdims)
        axes = g.op("Constant", value_t=torch.tensor([axis]))
        return g.op("ReduceSum", x, axes, keepdims_i=keepdims)

    def unit(x: Any) -> torch.Value:
        if x.type().scalarType() in _INTEGERS:
            x = g.op("Cast", x, to_i=ir.DataType.FLOAT.value)
        norm = g.op("Sqrt", total(g.op("Mul", x, x), keepdims=1))
        return g.op("Div", x, _keeping_epsilon("clamp_min", usual, g, norm, eps))

    return total(g.op("Mul", unit(first), unit(second)), keepdims=0)
