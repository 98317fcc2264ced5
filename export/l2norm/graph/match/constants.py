"""Evaluating the small computations that hold a chain's axes, shapes and epsilons.

An array that holds a shape may be symbolic: its elements are then ints, names or None (unknown).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import CASTS, MOVES, RESHAPES

MAX_ELEMENTS = 4096

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype),
    "Equal": np.equal,
    "Exp": np.exp,
    "LessOrEqual": np.less_equal,
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
_KEEP_VALUES = MOVES - CASTS
_REARRANGE = frozenset({"Concat", "Gather", "Range", "Slice"})
REARRANGING = MOVES | _REARRANGE
FOLDABLE = REARRANGING | {*_ARITHMETIC, "ConstantOfShape", "ReduceProd"}


def working_array(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Hold floats as doubles, so that an epsilon survives a cast to 16 bits."""
    if array.dtype == object:
        return array
    if dtype == ir.DataType.FLOAT:
        array = array.astype(np.float32)
    return array.astype(np.float64 if dtype.is_floating_point() else dtype.numpy())


@np.errstate(all="ignore")
def rounded(array: np.ndarray | float, dtype: ir.DataType) -> np.ndarray:
    """What the model holds in place of a working array of floats."""
    return np.asarray(array).astype(dtype.numpy()).astype(np.float64)


def is_symbolic(array: np.ndarray | None) -> bool:
    """Whether some element is not known as a number."""
    return array is None or array.dtype == object


def _settle(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        return array.astype(np.int64)
    return array


def shape_array(dims: Sequence[int | str]) -> np.ndarray:
    """The value of a Shape node."""
    return _settle(np.array(dims, dtype=object))


def _equal_dims(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    if isinstance(a, str) or isinstance(b, str):
        is_negative = any(isinstance(dim, int) and dim < 0 for dim in (a, b))
        return True if a == b else False if is_negative else None
    return a == b


def _arithmetic(op_type: str, inputs: Sequence[np.ndarray]) -> np.ndarray | None:
    if math.prod(np.broadcast_shapes(*(array.shape for array in inputs))) > MAX_ELEMENTS:
        return None
    if not any(map(is_symbolic, inputs)) or (op_type == "Where" and not is_symbolic(inputs[0])):
        return _ARITHMETIC[op_type](*inputs)
    if op_type == "Equal":
        return np.frompyfunc(_equal_dims, 2, 1)(*inputs)
    return inputs[0] if op_type == "Abs" else None  # sizes are not negative


def _rearrange(op_type: str, inputs: Sequence[np.ndarray], attributes: Mapping[str, Any]) -> Any:
    if op_type == "Concat":
        return np.concatenate(inputs, axis=attributes["axis"])
    if any(map(is_symbolic, inputs[1:])):
        return None
    if op_type == "Range":
        start, limit, step = (array.item() for array in inputs)
        return np.arange(start, limit, step) if (limit - start) / step <= MAX_ELEMENTS else None
    if inputs[0].ndim != 1:
        return None
    if op_type == "Gather":
        return np.asarray(inputs[0][inputs[1]], dtype=inputs[0].dtype)
    start, stop, _, step = (*(array.item() for array in inputs[1:]), 0, 1)[:4]
    return inputs[0][start : stop : step if len(inputs) == 5 else 1]


def _cast(array: np.ndarray, dtype: ir.DataType) -> np.ndarray | None:
    if is_symbolic(array):
        return array if dtype in (ir.DataType.INT32, ir.DataType.INT64) else None
    result = working_array(array, dtype)
    # Do not truncate to an integer: the model's rounded float may truncate to another one.
    return result if dtype.is_floating_point() or (result == array).all() else None


@np.errstate(all="ignore")
def evaluate(
    op_type: str,
    inputs: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    dtype: ir.DataType,
    shape: Sequence[int] | None,
) -> np.ndarray | None:
    """A node's value, or None. If `shape` is None, the one value that all its elements share."""
    first, known = inputs[0], [array for array in inputs if array is not None]
    result: np.ndarray | None
    try:
        if op_type == "ConstantOfShape":
            fill = attributes["value"].numpy().reshape(()) if attributes else np.zeros(())
            result = np.broadcast_to(fill, shape or ())
        elif first is None:
            return None
        elif op_type in CASTS:
            result = _cast(first, dtype)
        elif op_type in _KEEP_VALUES and first.size == 1:
            result = np.broadcast_to(first.reshape(()), shape or ())
        elif shape is not None and (op_type in RESHAPES or op_type == "Identity"):
            result = first.reshape(shape)
        elif op_type == "ReduceProd" and shape is not None and first.size <= 1:
            result = np.broadcast_to(first.reshape(()) if first.size else 1, shape)
        elif len(known) < len(inputs):
            return None
        elif op_type in _ARITHMETIC and not attributes.get("fmod"):
            result = _arithmetic(op_type, known)
        elif shape is not None and op_type in _REARRANGE:
            result = _rearrange(op_type, known, attributes)
        else:
            return None
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None  # the node is invalid, which is for the runtime to report
    return None if result is None else working_array(_settle(result), dtype)
