"""Writing a formula into a graph, in place of one node."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import reads_only_shape, set_inputs

Operand = ir.Value | np.ndarray | float | None


class Editor:
    """Calling it adds a node before `node`, and returns the new node's output.

    An int operand becomes an int64 constant. A float takes the type of `node`'s first input.
    """

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        first = node.inputs[0]
        self._float = (first.dtype if first and first.dtype else ir.DataType.FLOAT).numpy()

    def __call__(
        self, op_type: str, *operands: Operand, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        added = ir.node(op_type, list(map(self.value, operands)), attributes, name=name)
        self.node.prepend(added)
        return added.outputs[0]

    def value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        dtype = self._float if isinstance(operand, float) else np.int64
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, dtype)
        return self("Constant", value=ir.tensor(array))

    def become(self, op_type: str, *operands: Operand, keep: Collection[str] = ()) -> None:
        """Change the node itself, so that its output keeps its name and its readers."""
        inputs, node = list(map(self.value, operands)), self.node
        node.op_type = op_type
        for name in set(node.attributes) - set(keep):
            del node.attributes[name]
        set_inputs(node, inputs)


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and every value that depends on more of one than its shape."""
    found = set(sources)
    for node in graph:
        if not (found.isdisjoint(node.inputs) or reads_only_shape(node)):
            found.update(node.outputs)
    return found
