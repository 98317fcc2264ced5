"""PyTorch's backward operators in terms of forward ones, which are all that ONNX has."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from l2norm.torch import internals
from l2norm.training.step import embeddings

aten = torch.ops.aten
Ints = Sequence[int]
_PRIME = 2**31 - 1

# The exporter serves inference, and fills the outputs that only a backward pass reads with dummies.
_LABEL_LOSSES = [aten.nll_loss_forward.default, aten.nll_loss2d_forward.default]
_WITH_SAVED_OUTPUTS = [
    aten.log_sigmoid_forward,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
    aten.native_group_norm,
]


def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    """ONNX Runtime's optimiser loses the transpose of a matrix that multiplies a vector."""
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


FORWARD = {aten.mv.default: _matrix_times_vector, **embeddings.FORWARD}


def _per_axis(values: Ints, count: int) -> list[int]:
    return list(values) * (count // len(values))


def _input_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    """The transposed convolution, grown by what the stride left over at the far edge."""
    left_over = [
        size + 2 * pad - step * (out - 1) - gap * (taps - 1) - 1
        for size, out, taps, step, pad, gap in zip(
            x.shape[2:], dy.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
        )
    ]
    return aten.convolution(dy, weight, None, stride, padding, dilation, True, left_over, groups)


def _weight_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    # dy as a filter over x, with the batch as the channels that are summed.
    signal = x.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    result = aten.convolution(
        signal,
        dy.transpose(0, 1),
        None,
        dilation,
        padding,
        stride,
        False,
        [0] * len(stride),
        groups,
    )
    return result[(..., *map(slice, weight.shape[2:]))].transpose(0, 1)


def _convolution_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients that are not wanted have no user, and so leave the graph."""
    stride, padding, dilation = (_per_axis(v, x.dim() - 2) for v in (stride, padding, dilation))
    geometry = stride, padding, dilation
    if transposed:
        dx = aten.convolution(dy, weight, None, *geometry, False, [0] * len(stride), groups)
        dx = dx[(..., *map(slice, x.shape[2:]))]
        dweight = _weight_gradient(x, dy, weight, *geometry, groups)
    else:
        dx = _input_gradient(dy, x, weight, *geometry, groups)
        dweight = _weight_gradient(dy, x, weight, *geometry, groups)
    return dx, dweight, dy.sum([0, *range(2, dy.dim())])


def _to_largest(rank: int, dy: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    zeros, indices, dy = (tensor.flatten(-rank) for tensor in (torch.zeros_like(x), indices, dy))
    return zeros.scatter_add(-1, indices, dy).view(x.shape)


def _max_pool_backward(rank: int, dy: Tensor, x: Tensor, *geometry_and_indices: Any) -> Tensor:
    return _to_largest(rank, dy, x, geometry_and_indices[-1])


def _pooled_back(dy: Tensor, x: Tensor, pool_1d: Callable[[Tensor, int], Tensor]) -> Tensor:
    """An average pool is one matrix for each axis: the one that pooling an identity gives."""
    rows, columns = (
        pool_1d(torch.eye(x.shape[axis], dtype=x.dtype).unsqueeze(0), axis).squeeze(0)
        for axis in (-2, -1)
    )
    return rows @ dy @ columns.T


def _average_pool_backward(
    dy: Tensor,
    x: Tensor,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    if divisor:
        return NotImplemented
    geometry = [_per_axis(values, 2) for values in (size, stride or size, padding)]

    def pool(eye: Tensor, axis: int) -> Tensor:
        return aten.avg_pool1d(eye, *([v[axis]] for v in geometry), ceil_mode, count_include_pad)

    return _pooled_back(dy, x, pool)


def _adaptive_pool_backward(dy: Tensor, x: Tensor) -> Tensor:
    return _pooled_back(dy, x, lambda eye, axis: torch.adaptive_avg_pool1d(eye, dy.shape[axis]))


def _padded(dy: Tensor, axis: int, before: int, after: int) -> Tensor:
    """In place of a scatter into zeros, which ONNX Runtime does one element at a time."""
    return aten.constant_pad_nd(dy, [0, 0] * (dy.dim() - 1 - axis % dy.dim()) + [before, after])


def _select_backward(dy: Tensor, sizes: Ints, axis: int, index: int) -> Tensor:
    index = index + sizes[axis] if index < 0 else index
    return _padded(dy.unsqueeze(axis), axis, index, sizes[axis] - index - 1)


def _slice_backward(dy: Tensor, sizes: Ints, axis: int, start: int, end: int, step: int) -> Tensor:
    if step != 1 or not isinstance(start, int):
        return aten.slice_scatter(dy.new_zeros(sizes), dy, axis, start, end, step)
    size = sizes[axis]
    before = torch.sym_max(size + start, 0) if start < 0 else torch.sym_min(size, start)
    return _padded(dy, axis, before, size - before - dy.shape[axis])


class _Dropout:
    """Masks as a hash of a seed, so that a resumed run draws what an unbroken one does."""

    def __init__(self, seed: Callable[[], Tensor]) -> None:
        self._seed = seed
        self._streams = itertools.count(torch.initial_seed() % _PRIME)

    def _odd_numbers(self, count: int) -> Tensor:
        key = (self._seed() * 1_103_515_245 + next(self._streams) * 506_952_113) % _PRIME
        key = (key * key + 12_345) % _PRIME
        bits = (torch.arange(count) * 742_938_285 + key) % _PRIME
        for _ in range(2):
            bits = (bits * bits + key) % _PRIME
        return (2 * bits - _PRIME).int()

    def _keep(self, like: Tensor, probability: float) -> Tensor:
        """Hashing is slow, so only rows and columns are hashed. Their products wrap at 32 bits."""
        *rows, columns = like.shape or [1]
        bits = self._odd_numbers(math.prod(rows)).unsqueeze(1) * self._odd_numbers(columns)
        if probability == 1:
            return torch.ones_like(like, dtype=torch.bool)
        return (bits < int(probability * 2**32) - 2**31).view(like.shape)

    def dropout(self, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        p = 0.0 if train is False else p
        keep = self._keep(x, 1 - p)
        return x * (keep.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)), keep

    def bernoulli_(self, x: Tensor, p: float = 0.5, *, generator: None = None) -> Tensor:
        return x.copy_(self._keep(x, p))


def table(seed: Callable[[], Tensor]) -> dict[Any, Callable[..., Any]]:
    """The decompositions for one trace. `seed` gives the seed inside that trace."""
    random = _Dropout(seed)
    # Other forward operators stay whole, since the exporter has fused nodes for many of them.
    known = internals.core_decompositions()
    return {
        **{op: function for op, function in known.items() if "backward" in op.name()},
        **FORWARD,
        **internals.decompositions_of([*_WITH_SAVED_OUTPUTS, *_LABEL_LOSSES]),
        **embeddings.GRADIENTS,
        aten.convolution_backward.default: _convolution_backward,
        aten.max_pool2d_with_indices_backward.default: partial(_max_pool_backward, 2),
        aten.max_pool3d_with_indices_backward.default: partial(_max_pool_backward, 3),
        aten.adaptive_max_pool2d_backward.default: partial(_to_largest, 2),
        aten.avg_pool2d_backward.default: _average_pool_backward,
        aten._adaptive_avg_pool2d_backward.default: _adaptive_pool_backward,
        aten.select_backward.default: _select_backward,
        aten.slice_backward.default: _slice_backward,
        aten.native_dropout.default: random.dropout,
        aten.bernoulli_.float: random.bernoulli_,
    }
