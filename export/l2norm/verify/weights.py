"""The weights of two models whose operators differ, paired by their contents."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import all_nodes
from l2norm.graph.tensors import read_array
from l2norm.verify.backends import RUN_ERRORS
from l2norm.verify.excerpts import ancestry, cut, is_constant, start
from l2norm.verify.measure import relative_error

_MOST_IN_A_SHAPE = 16
_SPOTS = 128
# With fewer distinct values, as in a mask, two unrelated tensors can be equal in most places.
_TELLING = 8


class Weights:
    """The constants that a model's variable operators read.

    Exporters fold different things, so each is taken as it is after all folding.
    """

    def __init__(self, model: ir.Model, limit: float) -> None:
        self._model, self._limit = model, limit
        self.sizes: dict[ir.Value, int] = {}
        # Size -> each weight in each layout, and its elements in a few spots.
        self._layouts: dict[int, list[tuple[ir.Value, bool]]] = defaultdict(list)
        self._spots: dict[tuple[ir.Value, bool], np.ndarray] = {}
        for value in dict.fromkeys(_read_constants(model)):
            if (array := self._read(value)).size > _MOST_IN_A_SHAPE:
                self.sizes[value] = array.size
                spots = np.random.default_rng(0).integers(array.size, size=_SPOTS)
                for is_turned in (False, True)[: 1 + (array.ndim == 2)]:
                    self._layouts[array.size].append((value, is_turned))
                    laid = array.T if is_turned else array
                    self._spots[value, is_turned] = laid.flat[spots].astype(np.float64)
        self._tables = {
            size: np.stack([self._spots[layout] for layout in layouts])
            for size, layouts in self._layouts.items()
        }

    def nearest(self, value: ir.Value, other: "Weights") -> tuple[ir.Value, float] | None:
        """The other model's weight that is this one, at least in most places, and their error."""
        if (size := self.sizes[value]) not in other._tables:
            return None
        spots = self._spots[value, False]
        distinct = np.unique(spots, return_index=True)[1]
        table = other._tables[size][:, distinct]
        shares = np.isclose(table, spots[distinct], self._limit, 0, equal_nan=True).mean(axis=1)
        if shares.max() <= 0.5:
            return None
        array, errors = self._read(value).reshape(-1), {}
        for index in np.flatnonzero(shares == shares.max()):
            twin, is_turned = other._layouts[size][index]
            theirs = other._read(twin)
            errors[twin] = _error(array, (theirs.T if is_turned else theirs).reshape(-1))
            if errors[twin] <= self._limit:
                return twin, errors[twin]
        return min(errors.items(), key=lambda e: e[1]) if len(distinct) >= _TELLING else None

    def _read(self, value: ir.Value) -> np.ndarray:
        """Without axes of length 1. Empty if it holds no numbers, or cannot be computed."""
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return np.empty(0) if tensor.dtype.is_string() else read_array(tensor).squeeze()
        try:
            (array,) = start(cut(self._model, [value], []), [])([])
        except RUN_ERRORS:
            return np.empty(0)
        is_numeric = isinstance(array, np.ndarray) and array.dtype != object
        return array.squeeze() if is_numeric else np.empty(0)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return 0 if np.array_equal(actual, expected) else relative_error(actual, expected)


def _read_constants(model: ir.Model) -> Iterator[ir.Value]:
    """Those that come from a weight, and not only from shapes and scalars."""
    variable = (node for node in all_nodes(model) if not all(map(is_constant, node.outputs)))
    for value in (value for node in variable for value in node.inputs):
        if value and is_constant(value):
            nodes, sources = ancestry([value], lambda _: False)
            stored = (*sources, *(output for node in nodes for output in node.outputs))
            tensors = map(ir.convenience.get_const_tensor, stored)
            if any(tensor is not None and tensor.size > _MOST_IN_A_SHAPE for tensor in tensors):
                yield value
