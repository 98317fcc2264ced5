"""Pooling as lookups of each window's positions, which follow a size that varies.

A product with a matrix of weights would be shorter, but would spread one infinity over all.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from l2norm.training.step.indexing import dense

aten = torch.ops.aten
Ints = Sequence[int]


def per_axis(values: Ints, count: int) -> list[int]:
    return list(values) * (count // len(values))


class _Windows:
    """Along a tensor's last axis. Those that are shorter than `longest` have idle places."""

    def __init__(self, starts: Tensor, ends: Tensor, longest: int, size: int) -> None:
        positions = starts.unsqueeze(1) + torch.arange(longest)
        self._is_used = (positions >= 0) & (positions < ends.clamp(max=size).unsqueeze(1))
        self._size = size
        self.positions = positions.clamp(min=0).clamp(max=size - 1)
        self.lengths = self._is_used.sum(1)

    def gather(self, x: Tensor, idle: float) -> Tensor:
        windows = x.index_select(-1, self.positions.flatten())
        return windows.unflatten(-1, self.positions.shape).where(self._is_used, idle)

    def spread(self, dy: Tensor) -> Tensor:
        """Each position gets the sum over the windows that hold it."""
        shares = dense(dy.unsqueeze(-1).where(self._is_used, 0.0)).flatten(-2)
        zeros = dy.new_zeros(*dy.shape[:-1], self._size)
        return zeros.scatter_add(-1, self.positions.flatten().expand_as(shares), shares)


def _adaptive(size: int, count: int) -> _Windows:
    steps = torch.arange(count) * size
    longest = size if isinstance(count, int) and count == 1 else (size + count - 1) // count + 1
    return _Windows(steps // count, (steps + size + count - 1) // count, longest, size)


def _divides(x: Tensor, counts: Ints) -> bool:
    """Then the exporter writes one of ONNX's pools."""
    pairs = zip(x.shape[::-1], counts[::-1], strict=False)
    return all(isinstance(n, int) and isinstance(m, int) and n % m == 0 for n, m in pairs)


def _adaptive_average(x: Tensor, counts: Ints) -> Any:
    if _divides(x, counts) and x.dim() == len(counts) + 2 == 4:
        return NotImplemented
    for axis, count in enumerate(counts, -len(counts)):
        windows = _adaptive(x.shape[axis], count)
        x = (windows.gather(x.movedim(axis, -1), 0.0).sum(-1) / windows.lengths).movedim(-1, axis)
    return dense(x)


def _adaptive_average_backward(rank: int, dy: Tensor, x: Tensor) -> Tensor:
    for axis in range(-rank, 0):
        windows = _adaptive(x.shape[axis], dy.shape[axis])
        dy = windows.spread(dy.movedim(axis, -1) / windows.lengths).movedim(-1, axis)
    return dense(dy)


def _adaptive_max(x: Tensor, counts: Ints) -> tuple[Tensor, Tensor]:
    """The last axis goes first, so that the first of equal values wins, as in PyTorch."""
    volume = x.shape[-len(counts) :]
    indices = torch.arange(math.prod(volume)).view(volume).expand_as(x)
    for axis, count in reversed(list(enumerate(counts, -len(counts)))):
        windows = _adaptive(x.shape[axis], count)
        x, best = windows.gather(x.movedim(axis, -1), -torch.inf).max(-1)
        indices = indices.movedim(axis, -1).gather(-1, best + windows.positions[:, 0])
        x, indices = x.movedim(-1, axis), indices.movedim(-1, axis)
    return dense(x), dense(indices)


def _average_backward(
    rank: int,
    dy: Tensor,
    x: Tensor,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    geometry = (per_axis(values, rank) for values in (size, stride or size, padding))
    for axis, taps, step, pad in zip(range(-rank, 0), *geometry, strict=True):
        starts = torch.arange(dy.shape[axis]) * step - pad
        windows = _Windows(starts, starts + taps, taps, x.shape[axis])
        padded = (starts + taps).clamp(max=x.shape[axis] + pad) - starts
        lengths = 1 if divisor else padded if counts_padding else windows.lengths
        dy = windows.spread(dy.movedim(axis, -1) / lengths).movedim(-1, axis)
    return dense(dy / divisor if divisor else dy)


def _to_largest(rank: int, dy: Tensor, x: Tensor, *geometry_and_indices: Any) -> Tensor:
    tensors = x.new_zeros(x.shape), geometry_and_indices[-1], dy
    zeros, indices, dy = (dense(tensor).flatten(-rank) for tensor in tensors)
    return zeros.scatter_add(-1, indices, dy).view(x.shape)


FORMS: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool2d.default: _adaptive_average,
    aten._adaptive_avg_pool3d.default: _adaptive_average,
    aten._adaptive_avg_pool2d_backward.default: partial(_adaptive_average_backward, 2),
    aten._adaptive_avg_pool3d_backward.default: partial(_adaptive_average_backward, 3),
    aten.adaptive_max_pool2d.default: _adaptive_max,
    aten.adaptive_max_pool3d.default: _adaptive_max,
    aten.adaptive_max_pool2d_backward.default: partial(_to_largest, 2),
    aten.adaptive_max_pool3d_backward.default: partial(_to_largest, 3),
    aten.avg_pool2d_backward.default: partial(_average_backward, 2),
    aten.avg_pool3d_backward.default: partial(_average_backward, 3),
    aten.max_pool2d_with_indices_backward.default: partial(_to_largest, 2),
    aten.max_pool3d_with_indices_backward.default: partial(_to_largest, 3),
}
