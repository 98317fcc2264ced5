"""How far two results are apart."""

import numpy as np

# The error of a wrong shape or a NaN. No two finite results are further apart.
WORST = 2.0
_SMALLEST_MASK = -1e4


def peak(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The largest finite magnitude, but for that of masked logits, which would hide any error."""
    masked = (array <= _SMALLEST_MASK) & (array == array.min(initial=0))
    counts = np.isfinite(array) & ~(masked & (masked.sum() > 1))
    return np.abs(array).max(axis, initial=0, where=counts, keepdims=axis is not None)


@np.errstate(all="ignore")
def relative_error(
    actual: np.ndarray, expected: np.ndarray, floor: float, axis: int | None = None
) -> float:
    """The largest difference over the largest magnitude (at least `floor`) along `axis`.

    Elements where `expected` is NaN or infinite say nothing, and are left out.
    """
    if actual.shape != expected.shape:
        return WORST
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iu":
        return float(not np.array_equal(actual, expected))  # An index is right or wrong.
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    magnitude = np.maximum(np.maximum(peak(actual, axis), peak(expected, axis)), floor)
    magnitude = np.maximum(magnitude, np.maximum(np.abs(actual), np.abs(expected)))
    errors = np.where(actual == expected, 0, np.abs(actual - expected) / magnitude)
    errors = np.nan_to_num(errors, nan=WORST, posinf=WORST)
    return float(errors.max(initial=0, where=np.isfinite(expected)))
