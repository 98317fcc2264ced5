"""The whole model, on its inputs and on zero, tiny and large multiples of them."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm.inputs import Feeds, in_order_of
from l2norm.verify.measure import WORST, peak, pieces, relative_error
from l2norm.verify.results import Check
from l2norm.verify.runnable import Outputs
from l2norm.verify.widening import types_in

GIVEN = "inputs"
_FACTORS = (0, 1e-14, 1e-8, 1e-4, 1e2, 1e4)
# Narrowest first.
_TOLERANCES = {ir.DataType.BFLOAT16: 5e-2, ir.DataType.FLOAT16: 1e-2, ir.DataType.FLOAT: 1e-4}
_FLOAT64_TOLERANCE = 1e-6  # Epsilons are stored in float32.
_NOISE_MARGIN = 4


def default_tolerance(*models: ir.Model) -> float:
    """By the narrowest type that the models compute in."""
    types = {dtype for model in models for dtype in types_in(model)}
    return next(
        (limit for dtype, limit in _TOLERANCES.items() if dtype in types), _FLOAT64_TOLERANCE
    )


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" or array.dtype == ml_dtypes.bfloat16


def multiples(feeds: Feeds) -> Iterator[tuple[str, Feeds]]:
    """Each multiple of the inputs whose norm their types can hold."""
    floats = {name: array for name, array in feeds.items() if _is_float(array)}
    for factor in _FACTORS if floats else ():
        scaled = {name: _times(array, factor) for name, array in floats.items()}
        if not factor or all(map(_norm_fits, scaled.values())):
            yield f"{GIVEN} * {factor:g}", {**feeds, **scaled}


@np.errstate(all="ignore")
def _norm_fits(array: np.ndarray) -> bool:
    norm = math.sqrt(sum(np.square(piece).sum() for piece in pieces(array)))
    return 0 < norm < float(ml_dtypes.finfo(array.dtype).max)


def _nudged(feeds: Feeds) -> Feeds:
    """Off by about one rounding, which shows how much the model magnifies rounding errors."""
    generator = np.random.default_rng(0)

    def nudge(array: np.ndarray) -> np.ndarray:
        step = 2 * float(ml_dtypes.finfo(array.dtype).eps)
        return _times(array, 1 - step * generator.random(array.shape, _wide_type(array)))

    return {name: nudge(array) if _is_float(array) else array for name, array in feeds.items()}


def _wide_type(array: np.ndarray) -> type:
    return np.float64 if array.dtype == np.float64 else np.float32


@np.errstate(all="ignore")
def _times(array: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    return np.asarray(np.multiply(array, factor, dtype=_wide_type(array)), array.dtype)


class Expectation:
    """How near to the reference's outputs a back end's must be."""

    def __init__(self, given: Outputs, limit: float) -> None:
        self.names, self._limit = list(given), limit
        # Noise that is small beside the outputs for the unscaled inputs is no error.
        self._floors = list(map(peak, self._flat(given)))

    def check(
        self,
        backend: str,
        case: str,
        feeds: Feeds,
        actual: Outputs,
        expected: Outputs,
        reference: Callable[[Feeds], Outputs],
        grafted: Callable[[Feeds], Outputs | None],
    ) -> Check | None:
        """`grafted` gives the outputs of the original with our nodes in it, which round as we do.

        None for a case other than the given inputs on which the reference is chaotic.
        """
        nudged = cache(lambda: reference(_nudged(feeds)))
        error, limit, detail = self.error(actual, expected), self._limit, ""
        if error == WORST and any(gaps := self._new_gaps(actual, expected)):
            # Only a reference that loses a value of its own to one rounding, as an Acos of 1 does,
            # can excuse this. The graft cannot: it has the same NaN if our node is the cause.
            own = self._new_gaps(nudged(), expected)
            if any(ours and not theirs for ours, theirs in zip(gaps, own, strict=False)):
                detail = f"{sum(gaps)} NaN or Inf where the reference is finite"
                return Check(backend, case, WORST, limit, detail)
        if failed := _count_not_finite(expected):
            detail = (
                f"the reference gives {failed} NaN or Inf, and this {_count_not_finite(actual)}"
            )
        # Agreeing with NaN says nothing, so the values that fill such gaps are checked too.
        fills_gaps = case == GIVEN and failed and _count_not_finite(actual) < failed
        if (fills_gaps or error > limit) and (second := grafted(feeds)) is not None:
            second_error = self.error(actual, second)
            if second_error <= limit and not failed:
                detail = f"{error:.1e} from the reference, all of it due to the nodes checked above"
            error = second_error if fills_gaps else min(error, second_error)
        if error > limit:
            noise = self.error(nudged(), expected)
            if noise > limit and case != GIVEN:
                return None
            limit += _NOISE_MARGIN * min(noise, limit)
        if error == WORST:
            detail = "an output has another shape, or is not finite"
        return Check(backend, case, error, limit, detail)

    def error(self, actual: Outputs, expected: Outputs) -> float:
        ours, theirs = self._flat(actual), self._flat(expected)
        if len(ours) != len(theirs):
            return WORST
        floors = self._floors if len(self._floors) == len(ours) else [0.0] * len(ours)
        return max(map(relative_error, ours, theirs, floors), default=0)

    def _new_gaps(self, actual: Outputs, expected: Outputs) -> list[int]:
        """For each tensor, how many elements are finite only in `expected`."""
        return [
            int(np.count_nonzero(np.isfinite(b) > np.isfinite(a))) if a.shape == b.shape else 0
            for a, b in zip(self._flat(actual), self._flat(expected), strict=False)
        ]

    def _flat(self, outputs: Outputs) -> list[np.ndarray]:
        return [array for arrays in in_order_of(self.names, outputs) for array in arrays]


def has_finite_value(outputs: Outputs) -> bool:
    return any(np.isfinite(array).any() for arrays in outputs.values() for array in arrays)


def _count_not_finite(outputs: Outputs) -> int:
    tensors = (array for arrays in outputs.values() for array in arrays)
    return sum(array.size - int(np.count_nonzero(np.isfinite(array))) for array in tensors)
