"""Lets two Transposes cancel across our node, as they did across the chain.

A runtime moves a Transpose through standard operators until it meets another, but not through ours.
So our node normalises the tensor as it was before the first, and the Transpose follows it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import STYLE, Style, style_of
from l2norm.graph.match.facts import Facts
from l2norm.graph.nodes import (
    CASTS,
    Builder,
    Inserter,
    Names,
    has_references,
    in_order,
    made_by,
    read_attributes,
    reads_contents,
)

Order = tuple[int, ...]  # as a Transpose's `perm`

_NORMALISATIONS = (spec.FORWARD, spec.SCALED_FORWARD)
# ONNX Runtime moves a Transpose through these.
_ANY_LAYOUT = frozenset(
    {
        *CASTS,
        *("Abs", "Add", "Clip", "Div", "Erf", "Exp", "Identity", "Log", "Max", "Min", "Mul"),
        *("Neg", "Pow", "Reciprocal", "Sqrt", "Sub", "Sum", "Where"),
        *("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
        *("Concat", "LogSoftmax", "Pad", "Slice", "Softmax", "Split"),
        *("DequantizeLinear", "QuantizeLinear"),
    }
)


def let_transposes_cancel(model: ir.Model, facts: Facts, names: Names) -> list[ir.Node]:
    """Returns the nodes that now normalise other axes. In a function, ranks depend on the call."""
    nodes = list(in_order(model.graph))
    orders = _orders(nodes, facts)
    undone = _undone(nodes, orders)
    between = [n for n in nodes if _is_normalisation(n) and n.outputs[0] in undone]
    return [node for node in between if _turn(node, orders[node.outputs[0]], names)]


def _is_normalisation(node: ir.Node) -> bool:
    return (
        node.domain == spec.DOMAIN and node.op_type in _NORMALISATIONS and not has_references(node)
    )


def _perm(value: ir.Value | None) -> Order:
    """That of the Transpose that makes the value, or nothing."""
    if value is None or (transpose := made_by(value, "Transpose")) is None:
        return ()
    reverse = range(len(value.shape or ()))[::-1]
    return tuple(transpose.attributes.get_ints("perm", reverse))


def _orders(nodes: Sequence[ir.Node], facts: Facts) -> dict[ir.Value | None, Order]:
    """The values that come from Transposes alone, with the one Transpose that would give each."""

    def has_layout(value: ir.Value | None) -> bool:
        fact = facts[value]
        is_single = fact.shape is not None and set(fact.shape) <= {1}
        return not (fact.is_constant or is_single or fact.dtype == ir.DataType.INT64)

    orders: dict[ir.Value | None, Order] = {}
    for node in nodes:
        found: set[Order] = set()
        if node.outputs and (perm := _perm(node.outputs[0])):
            earlier = orders.get(node.inputs[0], range(len(perm)))
            found = {tuple(earlier[axis] for axis in perm)}
        elif _is_normalisation(node):
            found = {orders.get(node.inputs[0], ())}
        elif node.op_type in _ANY_LAYOUT and not node.domain:
            found = {orders.get(value, ()) for value in node.inputs if has_layout(value)}
        if len(found) == 1 and list(order := found.pop()) != sorted(order):
            ranked = (y for y in node.outputs if len(facts[y].shape or order) == len(order))
            orders.update(dict.fromkeys(ranked, order))
    return orders


def _undone(nodes: Sequence[ir.Node], orders: dict[ir.Value | None, Order]) -> set[ir.Value]:
    """Those of the values in `orders` from which every path leads to another Transpose."""
    undone: set[ir.Value] = set()
    for node in reversed(nodes):
        for value in node.outputs:
            readers = [use.node for use in value.uses() if reads_contents(*use)]
            ends = [y for reader in readers for y in reader.outputs]
            if value in orders and ends and not value.is_graph_output():
                undone.update([value] if all(y in undone or _perm(y) for y in ends) else [])
    return undone


def _turn(node: ir.Node, order: Order, names: Names) -> bool:
    """False if the normalised axes were apart, or in another order, before the Transpose."""
    [x, *scales], [y] = node.inputs, node.outputs
    axes = [order[axis] for axis in spec.axis_span(read_attributes(node).axes, len(order))]
    if (axes if scales else sorted(axes)) != list(range(min(axes), min(axes) + len(axes))):
        return False

    op = Inserter(node, names)
    assert x is not None
    first = x.producer() if _perm(x) == order else None
    inverse = np.argsort(order).tolist()
    node.replace_input_with(0, first.inputs[0] if first else op("Transpose", x, perm=inverse))
    if first and first.graph is not None and not (x.uses() or x.is_graph_output()):
        first.graph.remove(first, safe=True)
    node.attributes.add(ir.AttrInt64s("axes", sorted(axes)))
    if scales and len(axes) == 1:
        column = [-1, *[1] * (len(order) - 1 - axes[0])]
        node.replace_input_with(1, op("Reshape", scales[0], column))
    elif scales:
        node.attributes.add(ir.AttrInt64(STYLE, (style_of(node) & ~Style.SCALE_BROADCASTS).value))

    # The tensor that the model's other nodes read keeps its name.
    uses, name, after = list(y.uses()), y.name, Builder()
    turned = after("Transpose", y, perm=list(order))
    for reader, position in uses:
        reader.replace_input_with(position, turned)
    y.name = after.nodes[0].name = names.fresh(f"{name}_untransposed")
    turned.name, turned.type, turned.shape = name, y.type, y.shape
    y.shape = y.shape and ir.Shape([y.shape[axis] for axis in inverse])
    node.append(after.nodes)
    return True
