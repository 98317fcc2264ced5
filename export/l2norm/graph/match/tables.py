"""Recognises a constant table of which the exporter has already computed a part of the cosine."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from l2norm.graph.match.facts import Fact
from l2norm.graph.tensors import read_array

_ROUNDINGS = 4
# A row that was rounded to 16 bits is visibly not of unit length.
_FINE_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def _contents(fact: Fact) -> np.ndarray | None:
    is_float = fact.dtype is not None and fact.dtype.is_floating_point()
    return read_array(fact.tensor) if is_float and fact.tensor is not None else None


@np.errstate(all="ignore")
def root_of(squares: Fact, constants: Iterable[Fact]) -> Fact | None:
    """The constant that, multiplied by itself, gives `squares`. TorchScript folds that product."""
    if (expected := _contents(squares)) is not None:
        for fact in constants:
            is_alike = (fact.dtype, fact.shape) == (squares.dtype, squares.shape)
            table = _contents(fact) if is_alike and fact is not squares else None
            if table is not None and np.array_equal(table * table, expected):
                return fact
    return None


@np.errstate(all="ignore")
def has_unit_rows(fact: Fact, axes: Sequence[int], epsilons: Sequence[float]) -> bool:
    """Whether normalising would change nothing beyond rounding. tf2onnx folds the whole chain."""
    if fact.dtype not in _FINE_TYPES or (table := _contents(fact)) is None:
        return False
    every = list(range(table.ndim))
    rows = [axis for axis in every if axis not in axes]
    sums = np.einsum(table, every, table, every, rows, dtype=np.float64)
    sum_epsilon, min_norm, norm_epsilon = epsilons
    denominators = np.maximum(np.sqrt(sums + sum_epsilon), min_norm) + norm_epsilon
    is_unit = np.abs(denominators - 1) <= _ROUNDINGS * np.finfo(table.dtype).eps
    return bool((is_unit | (sums == 0)).all() and is_unit.any())
