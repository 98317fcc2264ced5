"""`normalize`: everything that `torch.nn.functional.normalize` accepts, mapped onto the op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from l2norm.errors import L2NormError
from l2norm.torch import formula, onnx_translations, ops
from l2norm.torch.kernels import Attributes

Dims = int | Sequence[int] | None


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: Dims = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
    *,
    sum_epsilon: float = 0.0,
    norm_epsilon: float = 0.0,
    scale: Tensor | float | None = None,
) -> Tensor:
    """scale * input / (max(sqrt(sum(input²) + sum_epsilon), eps) + norm_epsilon), over `dim`.

    A drop-in for `torch.nn.functional.normalize`, which still serves any `p` other than 2, a
    tensor as `eps`, and sparse or nested input. `scale` is one value, or one per position along
    `dim`: flat, in the shape of those axes, or in a shape that broadcasts along them.
    """
    if has_torch_function_variadic(input, out, scale):
        extras: dict[str, Any] = {
            "sum_epsilon": sum_epsilon,
            "norm_epsilon": norm_epsilon,
            "scale": scale,
        }
        return handle_torch_function(
            normalize, (input, out, scale), input, p=p, dim=dim, eps=eps, out=out, **extras
        )
    if p != 2 or isinstance(eps, Tensor) or input.layout != torch.strided or input.is_nested:
        if sum_epsilon or norm_epsilon or scale is not None:
            raise L2NormError(
                "sum_epsilon, norm_epsilon and scale need p=2, a number as eps and a dense input"
            )
        return torch.nn.functional.normalize(input, p, dim, eps, out)  # type: ignore[arg-type]
    if input.is_cuda and input.itemsize == 2 and torch.is_autocast_enabled("cuda"):
        input = input.float()  # as autocast does to F.normalize there, and not on the CPU

    if isinstance(dim, int) and scale is None and input.dim() and input.is_floating_point():
        y = _call(input, None, ((dim,), sum_epsilon, eps, norm_epsilon))
    else:
        y = _normalize_any(input, scale, _axes(dim, input.dim()), (sum_epsilon, eps, norm_epsilon))
    return y if out is None else torch.mul(y, 1, out=out)


def _call(x: Tensor, scale: Tensor | None, attributes: Attributes) -> Tensor:
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        return onnx_translations.symbolic_node(x, scale, *attributes)
    return ops.normalize(x, scale, attributes)


def _axes(dim: Dims, rank: int) -> list[int]:
    """Sorted and not negative. As in PyTorch, no dim means all, and a scalar has one axis."""
    rank = max(rank, 1)
    dims = list(dim or range(rank)) if dim is None or isinstance(dim, Sequence) else [int(dim)]
    axes = sorted({axis % rank for axis in dims if -rank <= axis < rank})
    if len(axes) != len(dims):
        raise L2NormError(f"dim {dims} must be distinct and in range for rank {rank}")
    return axes


def _scale_operand(scale: Tensor | float, x: Tensor, axes: list[int]) -> Tensor:
    if not isinstance(scale, Tensor):
        return torch.full((), scale, dtype=x.dtype, device=x.device)
    shape = list(scale.shape)
    padded = [1] * (x.dim() - len(shape)) + shape
    is_plain = len(shape) <= 1 or shape == [x.shape[axis] for axis in axes]
    # A scale for each row can have the right count by chance.
    if not (is_plain or padded == formula.spread_shape(shape, x.shape, axes)):
        raise L2NormError(
            f"a scale of shape {shape} does not lie along dim {axes} "
            f"of an input of shape {list(x.shape)}"
        )
    return scale if scale.dtype == x.dtype else scale.to(x.dtype)


def _normalize_any(
    x: Tensor, scale: Tensor | float | None, axes: list[int], epsilons: tuple[float, float, float]
) -> Tensor:
    if x.dim() == 0:
        return _normalize_any(x.unsqueeze(0), scale, axes, epsilons).squeeze(0)
    if x.is_complex():
        if scale is not None:
            raise L2NormError("a complex input takes no scale")
        parts = _normalize_any(
            torch.view_as_real(x.resolve_conj()), None, [*axes, x.dim()], epsilons
        )
        return torch.view_as_complex(parts)

    operand = None if scale is None else _scale_operand(scale, x, axes)
    adjacent = list(range(axes[-1] - len(axes) + 1, axes[-1] + 1))
    if axes == adjacent:
        return _call(x, operand, (tuple(axes), *epsilons))
    if 0 in x.stride():
        x = x.contiguous()  # A broadcast axis has no place in memory to return to.
    others = [axis for axis in range(x.dim()) if axis not in axes]
    order = others[: adjacent[0]] + axes + others[adjacent[0] :]
    y = _call(x.permute(order), operand, (tuple(adjacent), *epsilons))
    return y.permute([order.index(axis) for axis in range(x.dim())])
