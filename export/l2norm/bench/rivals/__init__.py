"""The implementations that are timed side by side, one module per framework.

Each module's `rivals(workload, buffers)` yields those that can run the workload, each at its
best: the same threads, and writing into `buffers.out` wherever the framework allows it.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

# A floor moves the same bytes and computes nothing: a scaled copy, or a + b for the gradient.
Role = Literal["ours", "fallback", "peer", "floor"]

KERNEL = "l2norm"
FALLBACK = "fallback function"
CHAIN = "exported chain"


class Rival(NamedTuple):
    name: str
    role: Role
    run: Callable[[], object]
    # How to get the result of a rival that cannot write into `buffers.out`.
    result: Callable[[], np.ndarray] | None = None
