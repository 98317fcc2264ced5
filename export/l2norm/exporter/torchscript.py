"""Capture with PyTorch's TorchScript exporter (`dynamo=False`)."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from torch.onnx._internal.torchscript_exporter import registration, symbolic_helper, utils

# With these, no weight is folded into another or merged with an equal one.
KEEP_WEIGHTS = {"do_constant_folding": False, "keep_initializers_as_inputs": True}

_SIXTEEN_BIT = {"Half": ir.DataType.FLOAT16, "BFloat16": ir.DataType.BFLOAT16}
_INTEGERS = {"Bool", "Byte", "Char", "Short", "Int", "Long"}

# Operator that can apply an epsilon -> the first opset that narrows it to the tensor's type.
_GUARDS = {"add": 7, "max": 7, "maximum": 7, "clamp": 11, "clamp_min": 11}


def capture(model: Any, args: Any, options: dict[str, Any]) -> ir.Model:
    """The graph, with its scalars and `cosine_similarity` as the default exporter writes them."""
    file: Any = io.BytesIO()
    with _own_translations(), _collecting_weights() as weights:
        torch.onnx.export(model, args, file, **options, dynamo=False, export_params=False)
    exported = ir.from_proto(onnx.load_model_from_string(file.getvalue()))
    graph = exported.graph
    for value in [value for value in graph.inputs if value.name in weights]:
        value.const_value = ir.tensor(weights[value.name].detach(), name=value.name)
        graph.register_initializer(value)
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    return exported


@contextmanager
def _collecting_weights() -> Iterator[dict[str | None, torch.Tensor]]:
    """The weights after constant folding. Passing them through a file would double the time."""
    weights: dict[str | None, torch.Tensor] = {}
    model_to_graph = utils._model_to_graph

    def collect(*args: Any, **kwargs: Any) -> Any:
        graph, folded, outputs = model_to_graph(*args, **kwargs)
        weights.update(folded)
        return graph, folded, outputs

    with mock.patch.object(utils, "_model_to_graph", collect):
        yield weights


def _own_translations() -> AbstractContextManager[Any]:
    utils._trigger_symbolic_function_registration()
    translations = {name: _keeping_epsilon(name) for name in _GUARDS}
    translations["cosine_similarity"] = _cosine_similarity
    translations["_weight_norm"] = partial(_weight_norm, _registered("_weight_norm"))
    groups = {}
    for name, translation in translations.items():
        groups[f"aten::{name}"] = group = registration._SymbolicFunctionGroup(f"aten::{name}")
        group.add(translation, 9)
    # The public way to register and unregister would drop the user's own translations.
    return mock.patch.dict(registration.registry._registry, groups)


def _registered(name: str) -> Any:
    """The operator's translations, by opset."""
    return registration.registry.get_function_group(f"aten::{name}")


def _keeping_epsilon(name: str) -> Callable[..., Any]:
    translations = _registered(name)

    def symbolic(g: Any, *operands: torch.Value) -> Any:
        if len(operands) > 1 and g.opset >= _GUARDS[name]:
            first, second, *rest = operands
            operands = (_unrounded(g, first, second), _unrounded(g, second, first), *rest)
        return translations[g.opset](g, *operands)

    return symbolic


def _unrounded(g: Any, operand: Any, other: Any) -> torch.Value:
    """A scalar that meets a 16-bit tensor, as a Cast of its true value."""
    if not (symbolic_helper._is_onnx_constant(operand) and symbolic_helper._is_tensor(other)):
        return operand
    scalar = operand.node().t("value")
    narrow = _SIXTEEN_BIT.get(other.type().scalarType())
    if narrow is None or scalar.ndim or not scalar.is_floating_point():
        return operand
    # PyTorch would fold a Cast of a constant, but it does not look through Identity.
    constant = g.op("Identity", g.op("Constant", value_t=scalar.float()))
    return g.op("Cast", constant, to_i=narrow.value)


def _weight_norm(built_in: Any, g: Any, v: Any, gain: Any, dim: Any) -> torch.Value:
    """The built-in translation takes the norm of a whole 1-D weight, not of each element."""
    if v.type().dim() == 1 and symbolic_helper._get_const(dim, "i", "dim") == 0:
        return g.op("Mul", v, g.op("Div", gain, g.op("Abs", v)))
    return built_in[g.opset](g, v, gain, dim)


def _cosine_similarity(g: Any, first: Any, second: Any, dim: Any, eps: Any) -> torch.Value:
    """As PyTorch computes it. The built-in translation clamps the product of the norms instead."""
    axis = symbolic_helper._get_const(dim, "i", "dim")
    ours, theirs = (value.type().sizes() for value in list(g.original_node.inputs())[:2])
    if not (ours and theirs and len(ours) == len(theirs) and ours[axis] == theirs[axis]):
        first = g.op("Expand", first, g.op("Shape", second))
        second = g.op("Expand", second, g.op("Shape", first))

    def unit(x: Any) -> torch.Value:
        if x.type().scalarType() in _INTEGERS:
            x = g.op("Cast", x, to_i=ir.DataType.FLOAT.value)
        norm = g.op("Sqrt", symbolic_helper._reducesum_helper(g, g.op("Mul", x, x), [axis]))
        return g.op("Div", x, _registered("clamp_min")[g.opset](g, norm, eps))

    product = g.op("Mul", unit(first), unit(second))
    return symbolic_helper._reducesum_helper(g, product, [axis], keepdims_i=0)
