"""The operators in PyTorch's own ops: for other devices, higher derivatives and the compiler."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Keeps 1 / d² finite. Only a row of zeros has a smaller d, and its gradient overflows either way.
_SMALLEST_D = 1e-150


class _Rows(NamedTuple):
    """The formula's terms in multiples of 2^exponent, which keeps the squares in range."""

    x: Tensor
    n: Tensor
    d: Tensor
    constant_d: Tensor
    exponent: Tensor


@torch.no_grad()
def _exponent(tensor: Tensor, axes: Sequence[int], at_least: float = 0.0) -> Tensor:
    """That of each row's largest magnitude, or 0 for a zero row."""
    limits, magnitudes = torch.finfo(tensor.dtype), tensor.abs()
    peak = (magnitudes.amax if tensor.numel() else magnitudes.sum)(list(axes), keepdim=True)
    peak = peak.clamp_min(at_least)
    return peak.clamp(limits.tiny, limits.max / 4).log2().floor().masked_fill(peak == 0, 0)


def _solve(
    squares: Tensor, min_norm: Tensor | float, norm_epsilon: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """n, d and constant_d. An n of 0 is given as 1, and a d of 0 as infinity."""
    zero = squares == 0
    # The root is kept away from 0, where its derivative would turn a masked 0 into NaN.
    root = squares.masked_fill(zero, 1).sqrt()
    n = root.masked_fill(zero, 0)
    clamped = n < min_norm
    d = torch.where(clamped, min_norm, n) + norm_epsilon
    return root, d.masked_fill(d == 0, math.inf), clamped | zero


def _measure(
    x: Tensor, axes: Sequence[int], sum_epsilon: float, min_norm: float, norm_epsilon: float
) -> _Rows:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    root_epsilon = math.sqrt(sum_epsilon)
    exponent = _exponent(x, axes, max(root_epsilon, min_norm, norm_epsilon))
    unit = exponent.exp2()

    x = x / unit
    squares = x.square().sum(list(axes), keepdim=True) + (root_epsilon / unit).square()
    return _Rows(x, *_solve(squares, min_norm / unit, norm_epsilon / unit), exponent)


def spread_shape(scale: Sequence[int], x: Sequence[int], axes: Sequence[int]) -> list[int]:
    """From the shapes of a scale and of x, the shape in which the one broadcasts over the other."""
    along = [axis % len(x) for axis in axes] if math.prod(scale) != 1 else []
    return [size if axis in along else 1 for axis, size in enumerate(x)]


def forward(x: Tensor, scale: Tensor | None, axes: Sequence[int], *epsilons: float) -> Tensor:
    rows = _measure(x, axes, *epsilons)
    y = rows.x / rows.d
    if scale is not None:
        y = y * scale.reshape(spread_shape(scale.shape, x.shape, axes))
    return y.to(x.dtype)


def forward_in_float64(
    x: Tensor,
    scale: Tensor | None,
    axes: Sequence[int],
    sum_epsilon: float,
    min_norm: float,
    norm_epsilon: float,
) -> Tensor:
    """For a narrower x: one sum that a compiler can fuse, within the kernels' bounds.

    No square of such a value leaves float64's range, so no pass has to find the row's peak.
    """
    wide = x.double()
    squares = wide.square().sum(list(axes), keepdim=True) + sum_epsilon
    d = _solve(squares, min_norm, norm_epsilon)[1]
    y = wide * d.clamp_min(_SMALLEST_D).reciprocal()
    if scale is not None:
        y = y * scale.double().reshape(spread_shape(scale.shape, x.shape, axes))
    return y.to(x.dtype)


def backward(
    dy: Tensor, x: Tensor, scale: Tensor | None, axes: Sequence[int], *epsilons: float
) -> list[Tensor]:
    """[dX], or [dX, dS] with a scale."""
    rows = _measure(x, axes, *epsilons)
    y, dy = rows.x / rows.d, dy.to(rows.x.dtype)
    dscale, dy_exponent = [], _exponent(dy, axes)
    upstream = dy / dy_exponent.exp2()
    if scale is not None:
        factor = scale.reshape(spread_shape(scale.shape, x.shape, axes))
        dscale = [(dy * y).sum_to_size(factor.shape).reshape(scale.shape).to(scale.dtype)]
        upstream = upstream * factor
    along = (
        (upstream * (rows.x / rows.n)).sum(list(axes), keepdim=True).masked_fill(rows.constant_d, 0)
    )
    # In two steps, since the whole power of two may be out of range where dx is not.
    shift = dy_exponent - rows.exponent
    half = (shift / 2).floor()
    dx = (upstream - y * along) / rows.d * half.exp2() * (shift - half).exp2()
    return [dx.to(x.dtype), *dscale]
