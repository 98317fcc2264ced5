"""The whole model, on its inputs and on zero, tiny and large multiples of them."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm.inputs import Feeds
from l2norm.verify.files import in_order_of
from l2norm.verify.measure import WORST, peak, relative_error
from l2norm.verify.results import Check

Outputs = dict[str, list[np.ndarray]]

GIVEN = "inputs"
_FACTORS = (0, 1e-14, 1e-8, 1e-4, 1e2, 1e4)
# Narrowest first.
_TOLERANCES = {ir.DataType.BFLOAT16: 5e-2, ir.DataType.FLOAT16: 1e-2, ir.DataType.FLOAT: 1e-4}
_FLOAT64_TOLERANCE = 1e-6  # Epsilons are stored in float32.
_NOISE_MARGIN = 4


def default_tolerance(*models: ir.Model) -> float:
    """By the narrowest type that the models compute in."""
    types: set[int | None] = set()
    for model in models:
        types.update(value.dtype for value in model.graph.inputs)
        types.update(value.dtype for value in model.graph.initializers.values())
        types.update(
            n.attributes.get_int("to") for n in model.graph.all_nodes() if n.op_type == "Cast"
        )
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


def nudged(feeds: Feeds) -> Feeds:
    """Off by about one rounding, which shows how much the model magnifies rounding errors."""
    generator = np.random.default_rng(0)

    def nudge(array: np.ndarray) -> np.ndarray:
        step = 2 * float(ml_dtypes.finfo(array.dtype).eps)
        return _times(array, 1 - step * generator.random(array.shape))

    return {name: nudge(array) if _is_float(array) else array for name, array in feeds.items()}


def _times(array: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    return np.asarray(array.astype(np.float64) * factor, array.dtype)


@dataclass(frozen=True)
class Expectation:
    """What the reference gave in one case."""

    case: str
    outputs: Outputs
    # Its outputs for the unscaled inputs: noise that is small beside those is no error.
    usual: Outputs
    # What it gives once its own lost epsilons and overflows are mended, if it has any.
    mended: Outputs | None
    limit: float

    def allowing_for(self, before: Outputs, after: Outputs) -> "Expectation":
        """With the limit raised by what a nudge of the inputs did to the outputs."""
        noise = _NOISE_MARGIN * self._error(after, before)
        # Far from its usual inputs a model may be chaotic. On those, that would excuse anything.
        if self.case == GIVEN:
            noise = min(noise, _NOISE_MARGIN * self.limit)
        return replace(self, limit=self.limit + noise)

    def check(self, backend: str, actual: Outputs) -> Check:
        error, detail = self._error(actual, self.outputs), ""
        if failed := _count_not_finite(self.outputs):
            detail = (
                f"the reference gives {failed} NaN or Inf, and this {_count_not_finite(actual)}"
            )
        if self.mended is not None and (failed or error > self.limit):
            mended_error = self._error(actual, self.mended)
            if mended_error <= self.limit and not failed:
                detail = f"the reference is {error:.1e} off: it lost an epsilon or left its range"
            # Agreeing with NaN says nothing, so on the main case the mended results decide.
            fills_gaps = self.case == GIVEN and _count_not_finite(actual) < failed
            error = mended_error if fills_gaps else min(error, mended_error)
        if error == WORST:
            detail = "an output has another shape, or is not finite"
        return Check(backend, self.case, error, self.limit, detail)

    def _error(self, actual: Outputs, expected: Outputs) -> float:
        names = list(expected)
        ours, theirs = _flat(names, actual), _flat(names, expected)
        if len(ours) != len(theirs):
            return WORST
        usual = _flat(names, self.usual)
        floors = [float(peak(a)) for a in usual] if len(usual) == len(ours) else [0] * len(ours)
        return max(map(relative_error, ours, theirs, floors), default=0)


def _flat(names: list[str], outputs: Outputs) -> list[np.ndarray]:
    return [array for arrays in in_order_of(names, outputs) for array in arrays]


def has_finite_value(outputs: Outputs) -> bool:
    return any(np.isfinite(array).any() for array in _flat([], outputs))


def _count_not_finite(outputs: Outputs) -> int:
    return sum(int((~np.isfinite(array)).sum()) for array in _flat([], outputs))
