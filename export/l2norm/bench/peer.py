"""One implementation in a comparison."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

# A floor moves the same bytes and computes nothing: a scaled copy, a + b for the gradient, or
# the sum of each input for a cosine.
Role = Literal["ours", "fallback", "peer", "floor"]

KERNEL = "l2norm"
FALLBACK = "fallback function"
CHAIN = "exported chain"


class Peer(NamedTuple):
    name: str
    role: Role
    run: Callable[[], object]
    # How to get the result of a peer that cannot write into `buffers.out`.
    result: Callable[[], np.ndarray] | None = None
