"""How far two results are apart."""

from collections.abc import Iterator

import numpy as np

# The error of a wrong shape or a NaN. No two finite results are further apart.
WORST = 2.0
_SMALLEST_MASK = -1e4
_PIECE = 2**14


def pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """In float64, a few elements at a time, so that measuring needs no copy of a large tensor."""
    flat = array.reshape(-1)
    return (flat[at : at + _PIECE].astype(np.float64) for at in range(0, flat.size, _PIECE))


def peak(array: np.ndarray) -> float:
    """The largest finite magnitude, but for that of masked logits, which would hide any error."""
    least = min((piece.min() for piece in pieces(array)), default=0)
    is_mask = least <= _SMALLEST_MASK and np.count_nonzero(array == least) > 1
    mask = least if is_mask else np.nan
    peaks = (np.abs(x).max(initial=0, where=np.isfinite(x) & (x != mask)) for x in pieces(array))
    return float(max(peaks, default=0))


def relative_error(actual: np.ndarray, expected: np.ndarray, floor: float = 0) -> float:
    """The largest difference over the largest magnitude, which is at least `floor`."""
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu" and actual.shape == expected.shape:
        return float(not np.array_equal(actual, expected))  # An index is right or wrong.
    return elementwise_error(actual, expected, max(peak(actual), peak(expected), floor))


@np.errstate(all="ignore")
def elementwise_error(actual: np.ndarray, expected: np.ndarray, floor: float) -> float:
    """The largest difference of an element over its own magnitude, which is at least `floor`.

    Elements where `expected` is NaN or infinite say nothing, and are left out.
    """

    def worst(a: np.ndarray, b: np.ndarray) -> float:
        errors = np.abs(a - b) / np.maximum(np.maximum(np.abs(a), np.abs(b)), floor)
        return float(np.fmin(errors, WORST).max(initial=0, where=np.isfinite(b) & (a != b)))

    if actual.shape != expected.shape:
        return WORST
    return max(map(worst, pieces(actual), pieces(expected)), default=0.0)
