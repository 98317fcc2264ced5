"""Writes ONNX nodes as calls, as in `op.Transpose(x, perm=[1, 0])`."""

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir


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
