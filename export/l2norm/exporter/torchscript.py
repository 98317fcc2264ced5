"""Capture with PyTorch's TorchScript exporter (`dynamo=False`)."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch.onnx._internal.torchscript_exporter import registration, symbolic_helper, utils

from l2norm.exporter.failures import explained
from l2norm.exporter.state import preserved
from l2norm.graph import load_model

# With these, no weight is folded into another or merged with an equal one.
KEEP_WEIGHTS = {"do_constant_folding": False, "keep_initializers_as_inputs": True}

_SIXTEEN_BIT = {"Half": ir.DataType.FLOAT16, "BFloat16": ir.DataType.BFLOAT16}

# Operator that can apply an epsilon -> the first opset that narrows it to the tensor's type.
_GUARDS = {"add": 7, "max": 7, "maximum": 7, "clamp": 11, "clamp_min": 11}


@contextmanager
def capture(model: Any, args: Any, options: dict[str, Any]) -> Iterator[ir.Model]:
    """The graph, with its scalars and `cosine_similarity` as the default exporter writes them."""
    # A folder, because PyTorch puts the weights of a model over 2 GB beside the file.
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "model.onnx"))
        with explained(), preserved(model), _own_translations():
            torch.onnx.export(model, args, file, **options, dynamo=False)
        yield load_model(file)


def _own_translations() -> AbstractContextManager[Any]:
    utils._trigger_symbolic_function_registration()
    translations = {name: _keeping_epsilon(name) for name in _GUARDS}
    translations["cosine_similarity"] = _cosine_similarity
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


def _cosine_similarity(g: Any, first: Any, second: Any, dim: Any, eps: Any) -> torch.Value:
    """As PyTorch computes it. The built-in translation clamps the product of the norms instead."""
    axis = symbolic_helper._get_const(dim, "i", "dim")
    ours, theirs = (value.type().sizes() for value in list(g.original_node.inputs())[:2])
    if not (ours and theirs and len(ours) == len(theirs) and ours[axis] == theirs[axis]):
        first = g.op("Expand", first, g.op("Shape", second))
        second = g.op("Expand", second, g.op("Shape", first))

    def unit(x: torch.Value) -> torch.Value:
        norm = g.op("Sqrt", symbolic_helper._reducesum_helper(g, g.op("Mul", x, x), [axis]))
        return g.op("Div", x, _registered("clamp_min")[g.opset](g, norm, eps))

    product = g.op("Mul", unit(first), unit(second))
    return symbolic_helper._reducesum_helper(g, product, [axis], keepdims_i=0)
