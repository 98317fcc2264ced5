"""The shapes of the CPU benchmark: a fixed list, and some drawn afresh so that none is tuned to."""

import math
import random

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape, axes

FIXED: list[Layout] = [
    # One query, and a batch that fits in L1.
    ((1, 384), (-1,)),
    ((8, 384), (-1,)),
    # Embedding batches.
    ((4096, 64), (-1,)),
    ((1024, 768), (-1,)),
    ((16384, 384), (-1,)),
    ((12288, 4096), (-1,)),
    # Attention heads.
    ((16, 8, 256, 16), (-1,)),
    ((64, 12, 256, 32), (-1,)),
    ((8, 12, 256, 48), (-1,)),
    ((8, 16, 1024, 128), (-1,)),
    # Odd lengths, and a few very long rows.
    ((5003, 101), (-1,)),
    ((20011, 1001), (-1,)),
    ((4, 2_000_000), (-1,)),
    # NCHW maps, and axis 0.
    ((1, 128, 60, 80), (1,)),
    ((1, 128, 90, 120), (1,)),
    ((6, 384, 40, 44), (1,)),
    ((32, 512, 7, 7), (1,)),
    ((8, 512, 38, 38), (1,)),
    ((4, 256, 128, 128), (1,)),
    ((4096, 768), (0,)),
]


def drawn(seed: int, count: int) -> list[Layout]:
    """From 1 MB to 100 MB in float32. Every third is a feature map."""
    rng = random.Random(seed)

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    layouts: list[Layout] = []
    for index in range(count):
        is_map = index % 3 == 2
        rest = (
            (between(32, 512), between(8, 120), between(8, 120)) if is_map else (between(16, 4096),)
        )
        batch = math.ceil(between(2.7e5, 2.5e7) / math.prod(rest))
        layouts.append(((batch, *rest), (1,) if is_map else (-1,)))
    return layouts
