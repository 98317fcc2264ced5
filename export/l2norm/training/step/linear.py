"""A linear layer that no gradient passes, as the MatMul and Add of a stock export.

Traced as usual, an input that is not contiguous would get a copy of the weight for each item of
the batch. Any other would be a Gemm between two reshapes.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor
from torch.nn import functional

op: Any = opset18  # Its annotations describe eager tensors, not a graph's values.


@torch.library.custom_op("l2norm::whole_linear", mutates_args=())
def _whole_linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight).contiguous()


_whole_linear.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], weight.shape[0]))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    has_gradient = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
    if has_gradient or input.dim() < 3 or weight.dim() != 2:
        return functional.linear(input, weight, bias)
    product: Tensor = _whole_linear(input, weight)
    return product if bias is None else product + bias


def _product(a: Any, b: Any) -> Any:
    # ONNX Runtime before 1.23 turns a Transpose and a MatMul into a node that has no float64.
    return (op.Gemm if a.dtype == ir.DataType.DOUBLE else op.MatMul)(a, b)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _product,
    torch.ops.l2norm.whole_linear.default: lambda x, weight: op.MatMul(x, op.Transpose(weight)),
}
