"""Arrays with more precision and range than float64, in which the oracle checks float64 results.

NumPy's `longdouble` cannot serve, because it is float64 on Windows and on Apple's processors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Far below every other exponent, so that adding a zero never shifts a number out of range.
_EXPONENT_OF_ZERO = np.int32(-(2**24))


class Wide(NDArrayOperatorsMixin):
    """(high + low) · 2^exponent, which has at least 72 bits and does not overflow or underflow.

    It has the part of an array's interface that the oracle uses. `np.asarray` rounds to float64.
    """

    def __init__(self, high: np.ndarray, low: np.ndarray, exponent: np.ndarray) -> None:
        self.high, self.low, self.exponent = high, low, exponent

    @classmethod
    def of(cls, value: Any) -> "Wide":
        if isinstance(value, cls):
            return value
        high, exponent = np.frexp(np.asarray(value, np.float64))
        return cls(high, np.zeros(high.shape), np.where(high == 0, _EXPONENT_OF_ZERO, exponent))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(np.ldexp(self.high, self.exponent), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*map(Wide.of, inputs))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        return _where(arguments[0], *map(Wide.of, arguments[1:]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    def _moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Wide":
        return Wide(move(self.high), move(self.low), move(self.exponent))

    def __getitem__(self, index: Any) -> "Wide":
        return self._moved(lambda part: part[index])

    def reshape(self, *shape: Any) -> "Wide":
        return self._moved(lambda part: part.reshape(*shape))

    def transpose(self, *axes: int) -> "Wide":
        return self._moved(lambda part: part.transpose(axes))

    def copy(self) -> "Wide":
        return self._moved(lambda part: part.copy())

    def sum(self, axis: int, keepdims: bool = False) -> "Wide":
        exponent = self.exponent.max(axis, keepdims=True, initial=_EXPONENT_OF_ZERO)
        high, low = _in_units_of(exponent, self)
        # Adding and removing a large number leaves multiples of its last place, which sum exactly.
        large = _finite(4 * np.abs(high).sum(axis, keepdims=True))
        coarse = (large + high) - large
        parts = (part.sum(axis, keepdims=True) for part in (coarse, high - coarse + low))
        total = _joined(*parts, exponent=exponent)
        return total if keepdims else total._moved(lambda part: part.squeeze(axis))


def matmul_transposed(a: Wide, b: Wide) -> Wide:
    """a @ b.T over the last two axes. It takes one row at a time, so it needs little memory."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    result = Wide.of(np.zeros(shape))
    for row in range(a.shape[-2]):
        at = np.s_[..., row, :]
        sums = (a[..., row : row + 1, :] * b).sum(axis=-1)
        result.high[at], result.low[at], result.exponent[at] = sums.high, sums.low, sums.exponent
    return result


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0)


def _joined(large: np.ndarray, small: np.ndarray, *, exponent: np.ndarray) -> Wide:
    """(large + small) · 2^exponent. Where an operand was not finite, `large` is the result."""
    small = _finite(small)
    total = large + small
    high, shift = np.frexp(total)
    low = np.ldexp(large - total + small, -shift)
    return Wide(high, low, np.where(high == 0, _EXPONENT_OF_ZERO, exponent + shift))


def _in_units_of(exponent: np.ndarray, a: Wide) -> tuple[np.ndarray, np.ndarray]:
    shift = a.exponent - exponent
    return np.ldexp(a.high, shift), np.ldexp(a.low, shift)


def _add(a: Wide, b: Wide) -> Wide:
    exponent = np.maximum(a.exponent, b.exponent)
    (a_high, a_low), (b_high, b_low) = _in_units_of(exponent, a), _in_units_of(exponent, b)
    total = a_high + b_high
    b_kept = total - a_high
    lost = (a_high - (total - b_kept)) + (b_high - b_kept)
    return _joined(total, lost + a_low + b_low, exponent=exponent)


def _product(a: np.ndarray, a_low: Any, b: np.ndarray, b_low: Any) -> tuple[np.ndarray, np.ndarray]:
    """Float64 holds the product of two float32 exactly, and the other terms are 2^-24 of it."""
    a_short, b_short = (high.astype(np.float32).astype(np.float64) for high in (a, b))
    return a_short * b_short, a_short * (b - b_short + b_low) + (a - a_short + a_low) * b


def _multiply(a: Wide, b: Wide) -> Wide:
    return _joined(*_product(a.high, a.low, b.high, b.low), exponent=a.exponent + b.exponent)


def _divide(a: Wide, b: Wide) -> Wide:
    quotient = a.high / b.high
    large, small = _product(quotient, 0, b.high, b.low)
    remainder = a.high - large - small + a.low
    return _joined(quotient, remainder / b.high, exponent=a.exponent - b.exponent)


def _sqrt(a: Wide) -> Wide:
    half = a.exponent // 2
    high, low = _in_units_of(2 * half, a)
    root = np.sqrt(high)
    large, small = _product(root, 0, root, 0)
    return _joined(root, (high - large - small + low) / (2 * root), exponent=half)


def _signed(sign: Any, a: Wide) -> Wide:
    return Wide(sign * a.high, sign * a.low, a.exponent)


def _where(condition: np.ndarray, a: Wide, b: Wide) -> Wide:
    pairs = (a.high, b.high), (a.low, b.low), (a.exponent, b.exponent)
    return Wide(*(np.where(condition, *pair) for pair in pairs))


def _compare(relation: np.ufunc, a: Wide, b: Wide) -> np.ndarray:
    return np.where(np.isinf(a.high), relation(a.high, b.high), relation((a - b).high, 0))


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: _add,
    np.subtract: lambda a, b: _add(a, _signed(-1, b)),
    np.multiply: _multiply,
    np.divide: _divide,
    np.sqrt: _sqrt,
    np.absolute: lambda a: _signed(np.sign(a.high), a),
    np.maximum: lambda a, b: _where((a < b) | np.isnan(b), b, a),
    np.less: partial(_compare, np.less),
    np.equal: partial(_compare, np.equal),
    np.isnan: lambda a: np.isnan(a.high),
    np.isfinite: lambda a: np.isfinite(a.high),
}
