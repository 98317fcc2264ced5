"""Writes ONNX nodes as calls, as in `op.Transpose(x, perm=[1, 0])`."""

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import CASTS, origins


def numbers_in(value: ir.Value) -> np.ndarray | None:
    """The elements of a constant, seen through the nodes that only reshape, repeat or cast it."""
    constant = ir.convenience.get_const_tensor(origins(value, "Reshape", "Expand", *CASTS)[-1])
    return None if constant is None else constant.numpy().ravel()


class Builder:
    """Collects new nodes in `nodes`. A repeated call gives the earlier result."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.nodes: list[ir.Node] = []
        self._graph = graph
        self._names = (f"{prefix}/{number}" for number in itertools.count())
        self._made: dict[Hashable, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return partial(self.node, op_type)

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        inputs = [x if isinstance(x, ir.Value | None) else self._constant(x) for x in operands]
        key = op_type, *inputs, repr(attributes)
        if key not in self._made:
            self._made[key] = value = ir.Value(name=next(self._names))
            self.nodes.append(
                ir.node(op_type, inputs, attributes, outputs=[value], name=value.name)
            )
        return self._made[key]

    def _constant(self, data: Any) -> ir.Value:
        array = np.asarray(data, None if isinstance(data, np.ndarray) else np.int64)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = ir.val(next(self._names), const_value=ir.tensor(array.copy()))
            self._graph.register_initializer(self._made[key])
        return self._made[key]

    def view(self, x: ir.Value, *shape: int) -> ir.Value:
        """Looks through earlier views, since even a node that copies nothing takes time."""
        x = origins(x, "Reshape")[-1]
        is_flat = shape == (-1,) and x.shape is not None and x.shape.rank() == 1
        return x if is_flat else self.Reshape(x, shape)

    def product(self, a: ir.Value, b: ir.Value, turn_a: bool, turn_b: bool) -> ir.Value:
        """Of two stacks of matrices. ONNX Runtime folds these transposes into the product."""
        a, b = (
            self.Transpose(x, perm=[0, 2, 1]) if turn else x
            for x, turn in ((a, turn_a), (b, turn_b))
        )
        return self.MatMul(a, b)

    def mix(self, matrix: np.ndarray, x: ir.Value) -> ir.Value:
        """Combinations of the leading slices of x. With a row of ones, it beats ReduceSum."""
        if np.array_equal(matrix, np.eye(len(matrix))):
            return x
        return self.MatMul(matrix, self.view(x, matrix.shape[1], -1))
