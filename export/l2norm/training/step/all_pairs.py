"""Compares all pairs of rows with a matrix product, so that a step holds no N x M x D tensor.

It remembers how each product and each repeated tensor was made, and goes back to those operands.
Nothing reads the large tensors then, and the export drops them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from l2norm.torch import internals, normalize


class AllPairs:
    def __init__(self) -> None:
        self._factors: dict[Tensor, tuple[list[Tensor], list[Any]]] = {}
        products = (torch.mul, Tensor.mul, Tensor.__mul__)
        repeats = (Tensor.expand, Tensor.expand_as, Tensor.repeat, torch.broadcast_to)
        # What to run in place of these functions.
        self.replacements: dict[Any, Callable[..., Any]] = {
            **{func: partial(self._remember, func, 2) for func in products},
            **{func: partial(self._remember, func, 1) for func in repeats},
            **dict.fromkeys((torch.sum, Tensor.sum), self._sum),
            **dict.fromkeys((torch.nn.functional.normalize, normalize), self._normalize),
            torch.cosine_similarity: self._cosine_similarity,
        }

    def _remember(self, func: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        result, operands = func(*args, **kwargs), [x for x in args[:count] if isinstance(x, Tensor)]
        if len(operands) == count and all(_broadcasts(x, result) for x in operands):
            self._factors[result] = operands, _state(result, *operands)
        return result

    def _made_from(self, tensor: Tensor) -> list[Tensor]:
        """The tensors whose broadcast product it is, with the same gradient."""
        operands, state = self._factors.get(tensor, ([], None))
        is_intact = state == _state(tensor, *operands) and not internals.gradient_hooks(tensor)
        has_gradient = any(x.requires_grad for x in operands)
        return operands if is_intact and tensor.requires_grad == has_gradient else []

    def _rows(self, x: Tensor, dim: int) -> Tensor:
        """x before its rows were repeated, at the same rank."""
        if len(operands := self._made_from(x)) != 1:
            return x
        rows = _with_rank(operands[0], x.dim())
        return self._rows(rows, dim) if _equal(rows.shape[dim], x.shape[dim]) else x

    def _normalize(self, input: Tensor, p: Any = 2.0, dim: Any = 1, *args: Any, **kw: Any) -> Any:
        is_plain = isinstance(dim, int) and kw.get("out") is None and len(args) < 2
        if not is_plain or (rows := self._rows(input, dim)) is input:
            return normalize(input, p, dim, *args, **kw)
        return self._remember(Tensor.expand_as, 1, normalize(rows, p, dim, *args, **kw), input)

    def _sum(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        options = {**dict(zip(("dim", "keepdim"), args, strict=False)), **kwargs}
        dim, keepdim = options.pop("dim", None), options.pop("keepdim", False)
        if isinstance(dim, int) and not options and len(factors := self._made_from(input)) == 2:
            a, b = (self._rows(_with_rank(x, input.dim()), dim) for x in factors)
            only_a, only_b = (any(map(_is_only, x.shape, y.shape)) for x, y in ((a, b), (b, a)))
            if only_a and only_b and _equal(a.shape[dim], b.shape[dim]):
                dots = torch.einsum("...d,...d->...", a.movedim(dim, -1), b.movedim(dim, -1))
                dots = dots.unsqueeze(dim).expand_as(input.narrow(dim, 0, 1)).contiguous()
                return dots if keepdim else dots.squeeze(dim)
        return torch.sum(input, *args, **kwargs)

    def _cosine_similarity(self, x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
        shape = torch.broadcast_shapes(x1.shape, x2.shape)
        dim = dim % len(shape) - len(shape)

        def unit(x: Tensor) -> Tensor:
            is_whole = x.dim() >= -dim and x.shape[dim] == shape[dim]
            x = x if is_whole else x.expand(shape)
            y = normalize(self._rows(x, dim), dim=dim, eps=eps)
            if y.requires_grad:
                y.register_hook(partial(_with_clamped_norms_gradient, y.detach(), dim))
            return self._remember(Tensor.expand_as, 1, y, x)

        return self._sum(self._remember(torch.mul, 2, unit(x1), unit(x2)), dim)


def _with_clamped_norms_gradient(y: Tensor, dim: int, dy: Tensor) -> Tensor:
    """PyTorch's cosine clamps a norm behind autograd's back, so a short row's norm has a gradient.

    This adds it. For any other row it adds a multiple of y, which the normalisation's gradient
    drops.
    """
    length = torch.linalg.vecdot(y, y, dim=dim).clamp_min(torch.finfo(y.dtype).tiny).sqrt()
    return dy - y * (torch.linalg.vecdot(dy, y, dim=dim) / length).unsqueeze(dim)


def _state(*tensors: Tensor) -> list[Any]:
    return [(internals.version(tensor), tensor.requires_grad) for tensor in tensors]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]


def _equal(size: int, other: int) -> bool:
    """For every batch: asking of the example alone would fix a size, or fail on a masked one."""
    return statically_known_true(size == other)


def _is_only(size: int, other: int) -> bool:
    return _equal(other, 1) and not _equal(size, 1)


def _broadcasts(x: Tensor, result: Tensor) -> bool:
    sizes = zip(x.shape[::-1], result.shape[::-1], strict=False)
    is_float = x.dtype == result.dtype and x.is_floating_point()
    return is_float and x is not result and all(_equal(n, 1) or _equal(n, m) for n, m in sizes)
