"""Winograd's algorithms for three taps: a tile of n outputs from n + 2 products, and not 3 · n."""

import functools
from collections.abc import Sequence

import numpy as np

# A tile of 2 rounds as a plain sum does, and keeps exact zeros, which a ReLU after it tells apart.
# A tile of 4 has about four times that error (1e-6 in float32), so only gradients use it.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}


def _along_one_axis(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if tile == 1:  # an axis with a single tap
        return np.eye(1), np.eye(1), np.eye(1)

    def values(terms: int) -> np.ndarray:
        """Evaluates a polynomial at the points, and at infinity."""
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(values(tile + 2)).T, values(3), values(tile).T


def matrices(tiles: Sequence[int]) -> list[np.ndarray]:
    """Those that mix a window of the input, the taps, and the products."""
    kinds = zip(*map(_along_one_axis, tiles), strict=True)
    return [functools.reduce(np.kron, kind) for kind in kinds]
