"""Calls that hide a normalisation from the matcher or a change from the trace, or that PyTorch
cannot trace or export for every size. The trace runs these in their place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from l2norm.torch import internals, normalize
from l2norm.training.step.linear import linear

_FLOAT64_NOISE = 2.0**-47  # of a sum of products, against the sum of the squares


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.dim()) if axis != dim]
    return (normalize(v, dim=axes, eps=0.0) if axes else v.sign()) * g


def _set_data(tensor: Tensor, data: Tensor) -> None:
    tensor.detach().copy_(data.detach())


def _fill_diagonal(x: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    if wrap or x.dim() != 2:
        return x.fill_diagonal_(fill_value, wrap)
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """A distance of zero has a gradient of zero, as in PyTorch."""
    if p != 2 or x1.dtype != torch.float32 or compute_mode.startswith("donot"):
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    # A product needs no N x M x D tensor. In float64, what it cancels lies below float32's digits.
    origin = x2[..., :1, :].detach().double().nan_to_num(0, 0, 0)
    a, b = x1.double() - origin, x2.double() - origin
    squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2)
    squared = squares - 2 * (a @ b.mT)
    is_zero = squared <= squares * _FLOAT64_NOISE
    return squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).float()


def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    rows = torch.arange(input.shape[0])
    return _cdist(input, input, p)[rows[:, None] < rows]


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """PyTorch's fixes the length. With `return_indices`, it calls another function."""
    geometry = (1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation)
    pairs = map(internals.tree_leaves, geometry)
    return torch.ops.aten.max_pool2d(input.unsqueeze(-2), *pairs, ceil_mode).squeeze(-2)


def _triangle(keep: Any, row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    positions = keep(torch.ones(row, col), offset).nonzero().T
    return positions.to(options.get("dtype") or torch.int64)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    internals.weight_norm: _weight_norm,
    Tensor.fill_diagonal_: _fill_diagonal,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    torch.nn.functional.linear: linear,
    torch.nn.functional.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    torch.cdist: _cdist,
    torch.pdist: _pdist,
    torch.triu_indices: partial(_triangle, torch.triu),
    torch.tril_indices: partial(_triangle, torch.tril),
}
