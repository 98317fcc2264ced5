"""The whole model, on its inputs and on zero, tiny and large multiples of them."""

from collections.abc import Callable
from functools import cache

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm.inputs import Feeds
from l2norm.verify.measure import WORST, peak, relative_error
from l2norm.verify.results import Check
from l2norm.verify.runnable import Outputs, in_order_of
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


@np.errstate(all="ignore")
def cases(feeds: Feeds) -> dict[str, Feeds]:
    """The inputs, and each multiple whose norm their types can hold."""
    found = {GIVEN: feeds}
    floats = {name: array for name, array in feeds.items() if _is_float(array)}
    for factor in _FACTORS if floats else ():
        scaled = {name: _times(array, factor) for name, array in floats.items()}
        if not factor or all(map(_norm_fits, scaled.values())):
            found[f"{GIVEN} * {factor:g}"] = {**feeds, **scaled}
    return found


def _norm_fits(array: np.ndarray) -> bool:
    norm = float(np.linalg.norm(array.astype(np.float64)))
    return 0 < norm < float(ml_dtypes.finfo(array.dtype).max)


def _nudged(feeds: Feeds) -> Feeds:
    """Off by about one rounding, which shows how much the model magnifies rounding errors."""
    generator = np.random.default_rng(0)

    def nudge(array: np.ndarray) -> np.ndarray:
        step = 2 * float(ml_dtypes.finfo(array.dtype).eps)
        return _times(array, 1 - step * generator.random(array.shape))

    return {name: nudge(array) if _is_float(array) else array for name, array in feeds.items()}


def _times(array: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    return np.asarray(array.astype(np.float64) * factor, array.dtype)


class Expectation:
    """What the reference gives in each case."""

    def __init__(
        self, run: Callable[[list[Feeds]], list[Outputs]], cases: dict[str, Feeds], limit: float
    ) -> None:
        self._limit = limit
        self.outputs = dict(zip(cases, run(list(cases.values())), strict=True))
        self._nudged = cache(
            lambda: dict(zip(cases, run(list(map(_nudged, cases.values()))), strict=True))
        )

    def check(
        self, backend: str, case: str, actual: Outputs, grafted: Callable[[str], Outputs | None]
    ) -> Check | None:
        """`grafted` gives the outputs of the original with our nodes in it, which round as we do.

        None for a multiple of the inputs on which the reference is chaotic.
        """
        expected, detail = self.outputs[case], ""
        error = self.error(actual, expected)
        if failed := _count_not_finite(expected):
            detail = (
                f"the reference gives {failed} NaN or Inf, and this {_count_not_finite(actual)}"
            )
        # Agreeing with NaN says nothing, so the values that fill such gaps are checked too.
        fills_gaps = case == GIVEN and _count_not_finite(actual) < failed
        if (fills_gaps or error > self._limit) and (second := grafted(case)) is not None:
            second_error = self.error(actual, second)
            if second_error <= self._limit and not failed:
                detail = f"{error:.1e} from the reference, all of it due to the nodes checked above"
            error = second_error if fills_gaps else min(error, second_error)
        limit = self._limit
        if error > limit:
            noise = self.error(self._nudged()[case], expected)
            if noise > limit and case != GIVEN:
                return None
            limit += _NOISE_MARGIN * min(noise, limit)
        if error == WORST:
            detail = "an output has another shape, or is not finite"
        return Check(backend, case, error, limit, detail)

    def error(self, actual: Outputs, expected: Outputs) -> float:
        names = list(expected)
        ours, theirs = _flat(names, actual), _flat(names, expected)
        if len(ours) != len(theirs):
            return WORST
        # Noise that is small beside the outputs for the unscaled inputs is no error.
        usual = _flat(names, self.outputs[GIVEN])
        floors = list(map(peak, usual)) if len(usual) == len(ours) else [0.0] * len(ours)
        return max(map(relative_error, ours, theirs, floors), default=0)


def _flat(names: list[str], outputs: Outputs) -> list[np.ndarray]:
    return [array for arrays in in_order_of(names, outputs) for array in arrays]


def has_finite_value(outputs: Outputs) -> bool:
    return any(np.isfinite(array).any() for array in _flat([], outputs))


def _count_not_finite(outputs: Outputs) -> int:
    return sum(int((~np.isfinite(array)).sum()) for array in _flat([], outputs))
