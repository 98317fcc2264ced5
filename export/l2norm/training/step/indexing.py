"""Writes to parts of a tensor, which are also the gradients of reading those parts.

They add with ScatterElements: ONNX Runtime's ScatterND loses updates when threads meet on a row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
Ints = Sequence[int]


def dense(x: Tensor) -> Tensor:
    """`contiguous` would ask which sizes are 1, and each answer would become a check."""
    return x.clone(memory_format=torch.contiguous_format)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return NotImplemented
    axes, front = list(given), list(range(len(given)))
    rows: Any = 0
    for axis, index in given.items():
        rows = rows * x.shape[axis] + torch.where(index < 0, index + x.shape[axis], index).long()
    moved = x.movedim(axes, front)
    rest = moved.shape[len(axes) :]
    # The indices' own axes stand where the indexed ones stood, or first if those lie apart.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    values = values.to(x.dtype).expand(*rest[:at], *rows.shape, *rest[at:])
    values = values.movedim(list(range(at, at + rows.dim())), list(range(rows.dim())))
    values = dense(values).view(rows.numel(), math.prod(rest))
    write = torch.scatter_add if accumulate else torch.scatter
    table = dense(moved).view(math.prod(moved.shape[: len(axes)]), math.prod(rest))
    table = write(table, 0, dense(rows).view(rows.numel(), 1).expand_as(values), values)
    return dense(table.view(moved.shape).movedim(front, axes))


def _index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    if not x.dim():
        return NotImplemented
    indices = [*[None] * (axis % x.dim()), index.flatten()]
    return _index_put(x, indices, source if alpha == 1 else source * alpha, True)


def _diagonal_indices(x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """For the last two axes."""
    row, column = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(x.shape[-2] - row, x.shape[-1] - column), 0)
    return torch.arange(length) + row, torch.arange(length) + column


def _diagonal_scatter(
    x: Tensor, values: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    moved = x.movedim((first, second), (-2, -1))
    written = _index_put(
        moved, [*[None] * (x.dim() - 2), *_diagonal_indices(moved, offset)], values
    )
    return dense(written.movedim((-2, -1), (first, second)))


def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    """A copy. The exporter's sum over a mask would be NaN beside any infinity."""
    moved = x.movedim((first, second), (-2, -1))
    rows, columns = _diagonal_indices(moved, offset)
    return dense(moved).flatten(-2).index_select(-1, rows * moved.shape[-1] + columns)


def _diagonal_backward(dy: Tensor, sizes: Ints, *geometry: int) -> Tensor:
    return _diagonal_scatter(dy.new_zeros(sizes), dy, *geometry)


def _padded(dy: Tensor, axis: int, before: int, after: int) -> Tensor:
    return aten.constant_pad_nd(dy, [0, 0] * (dy.dim() - 1 - axis % dy.dim()) + [before, after])


def _select_backward(dy: Tensor, sizes: Ints, axis: int, index: int) -> Tensor:
    index = index + sizes[axis] if index < 0 else index
    return _padded(dy.unsqueeze(axis), axis, index, sizes[axis] - index - 1)


def slice_of(x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """`aten.slice`, whose result has a known size even if a bound may have either sign."""

    def from_start(bound: Any) -> Any:
        if bound is None or statically_known_true(bound >= 0) or statically_known_true(bound < 0):
            return bound
        is_negative = torch.sym_min(torch.sym_max(-bound, 0), 1)
        return torch.sym_max(bound + is_negative * x.shape[axis], 0)

    return aten.slice.Tensor(x, axis, from_start(start), from_start(end), step)


def _slice_scatter(
    x: Tensor, values: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    positions = slice_of(torch.arange(x.shape[axis]), 0, start, end, step)
    return _index_put(x, [*[None] * (axis % x.dim()), positions], values)


def _slice_backward(dy: Tensor, sizes: Ints, axis: int, start: int, end: int, step: int) -> Tensor:
    size = sizes[axis]
    if step != 1 or not (isinstance(start, int) and isinstance(size, int)):
        return _slice_scatter(dy.new_zeros(sizes), dy, axis, start, end, step)
    before = slice(start, None).indices(size)[0]
    return _padded(dy, axis, before, size - before - dy.shape[axis])


FORMS: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: _index_put,
    aten._unsafe_index_put.default: _index_put,
    aten.index_add.default: _index_add,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.diagonal_backward.default: _diagonal_backward,
    aten.select_backward.default: _select_backward,
    aten.slice_backward.default: _slice_backward,
}
