"""How far two results are apart."""

import numpy as np

# The error of a wrong shape or a NaN. No two finite results are further apart.
WORST = 2.0
_SMALLEST_MASK = -1e4


def peak(array: np.ndarray) -> float:
    """The largest finite magnitude, but for that of masked logits, which would hide any error."""
    masked = (array <= _SMALLEST_MASK) & (array == array.min(initial=0))
    counts = np.isfinite(array) & ~(masked & (masked.sum() > 1))
    return float(np.abs(array).max(initial=0, where=counts))


def relative_error(actual: np.ndarray, expected: np.ndarray, floor: float = 0) -> float:
    """The largest difference over the largest magnitude, which is at least `floor`."""
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu" and actual.shape == expected.shape:
        return float(not np.array_equal(actual, expected))  # An index is right or wrong.
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return elementwise_error(actual, expected, max(peak(actual), peak(expected), floor))


@np.errstate(all="ignore")
def elementwise_error(actual: np.ndarray, expected: np.ndarray, floor: float) -> float:
    """The largest difference of an element over its own magnitude, which is at least `floor`.

    Elements where `expected` is NaN or infinite say nothing, and are left out.
    """
    if actual.shape != expected.shape:
        return WORST
    magnitude = np.maximum(np.maximum(np.abs(actual), np.abs(expected)), floor)
    errors = np.where(actual == expected, 0, np.abs(actual - expected) / magnitude)
    return float(np.fmin(errors, WORST).max(initial=0, where=np.isfinite(expected)))
