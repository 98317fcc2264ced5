"""A plain Triton kernel for `F.normalize` and its gradient, as a peer in gpu.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(
    dy_pointer: tl.tensor,
    x_pointer: tl.tensor,
    out_pointer: tl.tensor,
    rows: int,
    length: tl.constexpr,
    inner: tl.constexpr,
    tile_rows: tl.constexpr,
    chunk: tl.constexpr,
    is_gradient: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    starts = row // inner * (length * inner) + row % inner
    squares = tl.zeros((tile_rows, chunk), tl.float32)
    dots = tl.zeros((tile_rows, chunk), tl.float32)
    for first in range(0, length, chunk):
        position = first + tl.arange(0, chunk)[None, :]
        offsets, inside = starts + position * inner, (row < rows) & (position < length)
        x = tl.load(x_pointer + offsets, inside, other=0).to(tl.float32)
        squares += x * x
        if is_gradient:
            dots += x * tl.load(dy_pointer + offsets, inside, other=0).to(tl.float32)
    inverse = 1 / tl.maximum(tl.sqrt(tl.sum(squares, 1)), 1e-12)[:, None]
    projection = tl.sum(dots, 1)[:, None] * inverse * inverse
    for first in range(0, length, chunk):
        position = first + tl.arange(0, chunk)[None, :]
        offsets, inside = starts + position * inner, (row < rows) & (position < length)
        value = tl.load(x_pointer + offsets, inside, other=0).to(tl.float32)
        if is_gradient:
            value = (
                tl.load(dy_pointer + offsets, inside, other=0).to(tl.float32) - value * projection
            )
        tl.store(out_pointer + offsets, value * inverse, inside)


def normalize(x: Tensor, dy: Tensor | None = None) -> Tensor:
    """Over the middle axis of outer x length x inner. With `dy`, the gradient."""
    outer, length, inner = x.shape
    chunk = min(triton.next_power_of_2(length), 4096 if inner == 1 else 64)
    tile_rows, out = 4096 // chunk, torch.empty_like(x)
    _kernel[(triton.cdiv(outer * inner, tile_rows),)](
        x if dy is None else dy,
        x,
        out,
        outer * inner,
        length,
        inner,
        tile_rows,
        chunk,
        dy is not None,
    )
    return out
