"""PyTorch's backward operators in terms of forward ones, which are all that ONNX has."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from l2norm.torch import internals
from l2norm.training.step import accurate, embeddings, indexing, plain_forms, windows

aten = torch.ops.aten
Ints = Sequence[int]
_PRIME = 2**31 - 1

# The exporter serves inference, and fills the outputs that only a backward pass reads with dummies.
_LABEL_LOSSES = [aten.nll_loss_forward.default, aten.nll_loss2d_forward.default]
_WITH_SAVED_OUTPUTS = [aten.native_group_norm.default]


def _cropped(x: Tensor, shape: Ints) -> Tensor:
    for axis, size in enumerate(shape[2:], 2):
        x = x if statically_known_true(x.shape[axis] == size) else x.narrow(axis, 0, size)
    return x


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
    # ONNX needs a number here. Where it varies, the largest is taken and the surplus cut off.
    grown = [
        n if isinstance(n, int) else step - 1 for n, step in zip(left_over, stride, strict=True)
    ]
    dx = aten.convolution(dy, weight, None, stride, padding, dilation, True, grown, groups)
    return _cropped(dx, x.shape)


def _weight_gradient(
    dy: Tensor, x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    # dy as a filter over x, with the batch as the channels that are summed.
    signal = indexing.dense(x.unflatten(1, (groups, -1)).transpose(0, 2)).flatten(1, 2)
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
    return _cropped(result, weight.shape).transpose(0, 1)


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
    stride, padding, dilation = (
        windows.per_axis(v, x.dim() - 2) for v in (stride, padding, dilation)
    )
    geometry = stride, padding, dilation
    if transposed:
        dx = aten.convolution(dy, weight, None, *geometry, False, [0] * len(stride), groups)
        dx = _cropped(dx, x.shape)
        dweight = _weight_gradient(x, dy, weight, *geometry, groups)
    else:
        dx = _input_gradient(dy, x, weight, *geometry, groups)
        dweight = _weight_gradient(dy, x, weight, *geometry, groups)
    return dx, dweight, dy.sum([0, *range(2, dy.dim())])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """ONNX Runtime needs a transposed convolution's output padding to be less than its stride."""
    stride, padding, dilation, is_transposed, grown, groups = options
    stride, padding, grown = (windows.per_axis(v, x.dim() - 2) for v in (stride, padding, grown))
    if not is_transposed or all(more < step for more, step in zip(grown, stride, strict=True)):
        return NotImplemented
    none = [0] * len(grown)
    y = aten.convolution(x, weight, None, stride, none, dilation, True, none, groups)
    edges = [(-pad, more - pad) for pad, more in zip(padding, grown, strict=True)]
    y = aten.constant_pad_nd(y, list(itertools.chain(*reversed(edges))))
    return y if bias is None else y + bias.view(-1, *[1] * len(grown))


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *options: float
) -> Any:
    """With stored statistics it stays one node, which ONNX Runtime folds into a convolution."""
    if not training:
        return NotImplemented
    (usual,) = internals.decompositions_of([aten.native_batch_norm.default]).values()
    return usual(x, weight, bias, mean, variance, training, *options)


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


@functools.cache
def _without_dropout() -> dict[Any, Callable[..., Any]]:
    # Other forward operators stay whole, since the exporter has fused nodes for many of them.
    known = torch.export.default_decompositions().materialize()
    return {
        **{op: function for op, function in known.items() if "backward" in op.name()},
        **accurate.FORMS,
        **embeddings.FORMS,
        **indexing.FORMS,
        **windows.FORMS,
        **plain_forms.FORMS,
        aten.native_batch_norm.default: _batch_norm,
        aten._native_batch_norm_legit.default: _batch_norm,
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
    }


def table(seed: Callable[[], Tensor] | None) -> dict[Any, Callable[..., Any]]:
    """The decompositions for one trace. `seed` gives the seed inside it, if it is of a step."""
    if seed is None:
        # A prediction keeps the stock export's SiLU, which ONNX Runtime runs as one node.
        return {op: form for op, form in _without_dropout().items() if op is not aten.silu.default}
    random = _Dropout(seed)
    return {
        **_without_dropout(),
        **internals.decompositions_of([*_WITH_SAVED_OUTPUTS, *_LABEL_LOSSES]),
        aten.native_dropout.default: random.dropout,
        aten.bernoulli_.float: random.bernoulli_,
    }
