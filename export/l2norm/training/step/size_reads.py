"""Variable sizes in a trace, computed from the inputs' shapes.

The tracer reads them off any tensor, as its size, its number of elements or a stride. ONNX has no
strides, and a tensor that is kept only for its shape would still be computed.
"""

import functools
import operator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_READERS = {
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
}
_ARITHMETIC = {  # by the name of SymPy's function
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def derive_from_inputs(graph: fx.Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    first = inputs[-1].next
    sources = {
        size.node.expr: (node, axis)
        for node in reversed(inputs)
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    }

    def call(function: Any, *operands: Any) -> fx.Node:
        with graph.inserting_before(first):
            node = graph.call_function(function, operands)
        node.meta["val"] = function(*fx.map_arg(operands, lambda operand: operand.meta["val"]))
        return node

    @functools.cache
    def computed(expression: Any) -> fx.Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return call(aten.sym_size.int, *sources[expression])
        function = _ARITHMETIC[type(expression).__name__]
        return functools.reduce(functools.partial(call, function), map(computed, expression.args))

    for node in [node for node in graph.nodes if node.target in _READERS]:
        size = node.meta["val"]
        with suppress(KeyError):  # Such as a size that depends on the data, which has to be read.
            new = computed(size.node.expr) if isinstance(size, torch.SymInt) else size
            for user in list(node.users):
                user.args, user.kwargs = _replaced((user.args, user.kwargs), node, new)


def _replaced(arguments: Any, old: fx.Node, new: fx.Node | int) -> Any:
    return fx.map_arg(arguments, lambda node: new if node is old else node)
