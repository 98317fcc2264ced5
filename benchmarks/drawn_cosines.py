"""Cosines with random broadcasts, axes, sizes and types, as PyTorch's exporters write them."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from benchmarks.files import EXPORTERS, Example, exported

Shape = list[int]
_COUNT = 10  # of each kind
_MOST_PRODUCTS = 2**22  # which the stock file stores several times over
_MOST_MULTIPLICATIONS = 2**29


class Pair(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.function(a, b.to(a.dtype))


def _product(a: Tensor, b: Tensor) -> Tensor:
    return normalize(a, dim=-1) @ normalize(b, dim=-1).transpose(-2, -1)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.transpose(-2, -1) / (a.norm(dim=-1)[..., None] * b.norm(dim=-1)[..., None, :])


def _between(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _broadcast(rng: random.Random) -> tuple[Shape, Shape, int]:
    """Each other axis belongs to both inputs, to one, or to neither."""
    while True:
        others = [(_between(rng, 2, 300), rng.choice("aabb221")) for _ in range(rng.randint(1, 4))]
        a, b = ([size if owner in (side, "2") else 1 for size, owner in others] for side in "ab")
        axis, length = rng.choice([len(a), rng.randint(0, len(a))]), _between(rng, 2, 512)
        a[axis:axis] = b[axis:axis] = [length]
        if math.prod(map(max, a, b)) <= _MOST_PRODUCTS:
            return a, b, axis


def _sets(rng: random.Random, most_rows: int, most_sets: int) -> tuple[Shape, Shape]:
    while True:
        sets, length = _between(rng, 1, most_sets), _between(rng, 2, 768)
        n, m = (_between(rng, 1, most_rows) for _ in range(2))
        scores, batch = sets * n * m, [sets] * (sets > 1)
        is_small = max(scores, sets * max(n, m) * length) <= 2 * _MOST_PRODUCTS
        if is_small and scores * length <= _MOST_MULTIPLICATIONS:
            return [*batch, n, length], [*batch, m, length]


def _cases(rng: random.Random) -> Iterator[tuple[str, Callable[..., Tensor], Shape, Shape]]:
    yield "maps", partial(cosine_similarity, dim=2), [3, 1, 32, 64, 64], [1, 2, 32, 64, 64]
    yield "unit axes", partial(cosine_similarity, dim=-1), [16, 1, 1, 1, 128], [1, 300, 1, 1, 128]
    yield "attention", _product, [64, 3, 64, 32], [64, 3, 64, 32]
    for _ in range(_COUNT):
        for _ in range(2):
            a, b, axis = _broadcast(rng)
            yield f"axis {axis}", partial(cosine_similarity, dim=axis), a, b
        for kind, rows, sets in (
            ("two sets", 8192, 1),
            ("small sets", 12, 4096),
            ("sets", 256, 64),
        ):
            function = rng.choice([_product, _product, _quotient])
            yield f"{kind}, {function.__name__[1:]}", function, *_sets(rng, rows, sets)


def _example(function: Callable[..., Tensor], a: Shape, b: Shape, dtype: torch.dtype) -> Example:
    return Pair(function).eval(), (torch.randn(a), (30 * torch.randn(b)).to(dtype))


def drawn_cosines(folder: Path, seed: int) -> Iterator[Path]:
    rng = random.Random(seed)
    for kind, function, a, b in _cases(rng):
        dtype = rng.choice([torch.float32] * 4 + [torch.float16, torch.int8])
        shapes = " with ".join("x".join(map(str, shape)) for shape in (a, b))
        # The default exporter is slow, and its files are the easier ones to beat.
        (exporter,) = rng.choices([*EXPORTERS], weights=[1, 3])
        name = f"{kind}, {shapes} {str(dtype).removeprefix('torch.')}, {exporter}.onnx"
        yield exported(folder / name, partial(_example, function, a, b, dtype), EXPORTERS[exporter])
