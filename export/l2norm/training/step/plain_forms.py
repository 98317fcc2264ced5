"""Forward operators that PyTorch's exporter translates only for some sizes or arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """ONNX Runtime's optimiser loses the transpose of a matrix that multiplies a vector."""
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's, in which a row that is wholly masked gives zeros."""
    return x.softmax(dim, dtype).masked_fill(x.amax(dim, keepdim=True) == -torch.inf, 0.0)


def _var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = list(dim or range(x.dim()))
    count = x.new_full((), math.prod(x.shape[axis] for axis in axes))
    centred = x - x.mean(axes, keepdim=True)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0.0)
    return (centred * centred).sum(axes, keepdim) / freedom, x.mean(axes, keepdim)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _is_float(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """The exporter needs both bounds to be of one type."""
    if low is None or high is None or _is_float(low) == _is_float(high):
        return NotImplemented
    return x.clamp(torch.sym_float(low), torch.sym_float(high))


def _split_with_sizes(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    if all(isinstance(length, int) for length in (*lengths, x.shape[dim])):
        return NotImplemented
    return [x.narrow(dim, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def _split(x: Tensor, length: int, dim: int = 0) -> list[Tensor]:
    """The number of parts is the example's."""
    size = x.shape[dim]
    if isinstance(length, int) and isinstance(size, int):
        return NotImplemented
    count = int((size + length - 1) // length)
    return _split_with_sizes(x, [*[length] * (count - 1), size - length * (count - 1)], dim)


def _stable_sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order, as does PyTorch's sort on the CPU."""
    return aten.sort.default(x, dim, descending)


def _searchsorted(
    rows: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, **options: Any
) -> Tensor:
    """A count of the smaller elements, which the order of `rows` does not change."""
    rows, values = rows if rows.dim() == 1 else rows.unsqueeze(-2), values.unsqueeze(-1)
    is_after = rows > values if right or options.get("side") == "right" else rows >= values
    return (~is_after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: None = None) -> Tensor:
    return torch.rand_like(x) * (high - low) + low


def _with_number(operator: Any, x: Tensor, number: Any, *alpha: Any) -> Tensor:
    """The exporter takes a number that depends on a size only where a tensor may stand."""
    is_variable = isinstance(number, torch.SymInt | torch.SymFloat)
    return operator.Tensor(x, number) if is_variable and not alpha else NotImplemented


FORMS: dict[Any, Callable[..., Any]] = {
    **{op.Scalar: partial(_with_number, op) for op in (aten.add, aten.sub, aten.mul, aten.div)},
    aten.mv.default: _matrix_times_vector,
    aten.var_mean.correction: _var_mean,
    aten.std_mean.correction: _std_mean,
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    aten._safe_softmax.default: _safe_softmax,
    aten.sort.stable: _stable_sort,
    aten.searchsorted.Tensor: _searchsorted,
    aten.uniform.default: _uniform,
    aten.clamp.default: _clamp,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
}
