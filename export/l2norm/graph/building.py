"""The one way to make nodes: `op("Add", x, 1.0)` makes an Add and returns its output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import Names, node_name, set_inputs

Operand = ir.Value | np.ndarray | list[int] | float | None


def _domain(op_type: str) -> str:
    return spec.DOMAIN if op_type in spec.OPERATORS else ""


class Builder(ir.tape.Tape):
    """Collects the nodes in `nodes`, for the caller to place.

    An operand that is not a value becomes a Constant. An array keeps its type, a float takes
    `float_type`, and ints are int64.
    """

    def __init__(self, float_type: ir.DataType = ir.DataType.FLOAT) -> None:
        super().__init__()
        self.float_type = float_type

    def __call__(self, op_type: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        """An attribute may be another node's, under any name, or a reference to a function's."""
        for name, given in attributes.items():
            if isinstance(given, ir.Attr):
                attributes[name] = ir.Attr(name, given.type, given.value, given.ref_attr_name)
        inputs = list(map(self._value, operands))
        return self.op(op_type, inputs, attributes, domain=_domain(op_type))

    def constant(self, contents: np.ndarray | list[int] | float) -> ir.Value:
        if not isinstance(contents, np.ndarray):
            dtype = self.float_type.numpy() if isinstance(contents, float) else np.int64
            contents = np.array(contents, dtype)
        return self("Constant", value=ir.tensor(contents))

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        return self.constant(operand)


class Inserter(Builder):
    """Puts the nodes before `node`, with its metadata. A float takes the type of its inputs.

    With `names` they are named after that node. Without, the model needs a `NameFixPass`.
    """

    def __init__(
        self,
        node: ir.Node,
        names: Names | None = None,
        on_insert: Callable[[ir.Node], object] = lambda node: None,
    ) -> None:
        types = (value.dtype for value in node.inputs if value and value.dtype)
        super().__init__(next(filter(ir.DataType.is_floating_point, types), ir.DataType.FLOAT))
        self.node, self._names, self._on_insert = node, names, on_insert

    def __call__(self, op_type: str, /, *operands: Operand, **attributes: Any) -> ir.Value:
        output = super().__call__(op_type, *operands, **attributes)
        new = output.producer()
        assert new is not None
        new.metadata_props.update(self.node.metadata_props)
        self.node.prepend(self._names.give(new, node_name(self.node)) if self._names else new)
        self._on_insert(new)
        return output

    def become(self, op_type: str, /, *operands: Operand, **attributes: Any) -> None:
        """Change the node itself, so that it and its output keep their names and readers."""
        node = self.node
        set_inputs(node, list(map(self._value, operands)))
        node.domain, node.op_type, node.version = _domain(op_type), op_type, None
        node.attributes.clear()
        node.attributes.update((a.name, a) for a in ir.convenience.convert_attributes(attributes))
