"""Batch normalisation in few passes: all that is per channel is folded before it meets x."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _count(x: Tensor) -> int:
    return math.prod(x.shape[axis] for axis in _others(x))


def _spread(per_channel: Tensor, x: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (x.dim() - 2))


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(_others(x)) if training or running_mean is None else running_mean.clone()
    centred = x - _spread(mean, x)
    if training or running_variance is None:
        squares = (centred * centred).sum(_others(x))
        variance = squares / _count(x)
        for running, new in (running_mean, mean), (running_variance, squares / (_count(x) - 1)):
            if running is not None:
                running.copy_(running * (1 - momentum) + new * momentum)
    else:
        variance = running_variance
    inverse = torch.rsqrt(variance + epsilon)
    y = centred * _spread(inverse if weight is None else inverse * weight, x)
    return y if bias is None else y + _spread(bias, x), mean, inverse


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not training and running_mean is not None and running_variance is not None:
        mean, inverse = running_mean, torch.rsqrt(running_variance + epsilon)
    centred = x - _spread(mean, x)
    dbias, dweight = dy.sum(_others(x)), (dy * centred).sum(_others(x)) * inverse
    if training:
        slope = dweight * inverse / _count(x)
        dy = dy - centred * _spread(slope, x) - _spread(dbias / _count(x), x)
    dx = dy * _spread(inverse if weight is None else inverse * weight, x)
    return tuple(g if w else None for g, w in zip((dx, dweight, dbias), wanted, strict=True))
