"""The gradient of a lookup, and `EmbeddingBag`'s sums and means as lookups.

They add with ScatterElements: ONNX Runtime's ScatterND loses updates when threads meet on a row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_MEAN, _MAX = 1, 2  # PyTorch's numbers for the modes of a bag


def _sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """Each row is added to the one of `count` results that `groups` names."""
    zeros = rows.new_zeros(count, rows.shape[1])
    return zeros.scatter_add(0, groups.unsqueeze(1).expand_as(rows), rows)


def _averaged(rows: Tensor, counted: Tensor, groups: Tensor, count: int) -> Tensor:
    """Each row over the sum of `counted` in its group."""
    return rows / _sums(counted, groups, count).clamp(min=1).index_select(0, groups)


def _backward(dy: Tensor, ids: Tensor, words: int, padding: int, by_frequency: bool) -> Tensor:
    ids, dy = ids.reshape(-1).long(), dy.reshape(-1, dy.shape[-1])
    if by_frequency:
        dy = _averaged(dy, torch.ones_like(dy[:, :1]), ids, words)
    dy = dy.masked_fill(ids.unsqueeze(1) == padding, 0) if padding >= 0 else dy
    return _sums(dy, ids, words)


def _shares(
    rows: Tensor, ids: Tensor, bags: Tensor, count: int, mode: int, factors: Any, padding: int
) -> Tensor:
    """Each row times the weight that its id has in its bag."""
    counted = (ids != padding).unsqueeze(1).to(rows.dtype)
    shares = counted if factors is None else counted * factors.unsqueeze(1)
    return rows * (_averaged(shares, counted, bags, count) if mode == _MEAN else shares)


def _bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    if mode == _MAX:
        return NotImplemented
    offsets, count = offsets.long(), offsets.shape[0] - has_end
    starts = offsets.new_zeros(ids.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = starts.cumsum(0).narrow(0, 0, ids.shape[0]) - 1
    rows = _shares(aten.embedding(table, ids), ids, bags, count, mode, factors, padding)
    return _sums(rows, bags, count), bags, bags.new_zeros(count), bags.new_zeros(count)


def _bag_backward(dy: Tensor, ids: Tensor, offsets: Tensor, bags: Tensor, *options: Any) -> Any:
    _, _, words, by_frequency, mode, sparse, factors, padding = (*options, -1)[:8]
    if mode == _MAX or sparse or by_frequency:
        return NotImplemented
    rows = _shares(dy.index_select(0, bags), ids, bags, dy.shape[0], mode, factors, padding)
    return _sums(rows, ids.long(), words)


FORMS: dict[Any, Callable[..., Any]] = {
    aten._embedding_bag.default: _bag,
    aten._embedding_bag_forward_only.default: _bag,
    aten.embedding_dense_backward.default: _backward,
    aten._embedding_bag_backward.default: _bag_backward,
}
