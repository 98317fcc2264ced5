"""Weights as constants, which ONNX Runtime folds, packs and fuses as it loads a graph."""

from collections.abc import Mapping

import onnx_ir as ir

from l2norm import spec
from l2norm.graph import add_functions
from l2norm.graph.fallback import Expansion
from l2norm.graph.unfusion import expand_nodes


def make_constant(model: ir.Model, weights: Mapping[str, ir.TensorProtocol]) -> None:
    """Give these values to the graph's inputs and initializers of the same names."""
    graph = model.graph
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.name in weights:
            if value.is_graph_input():
                graph.inputs.remove(value)
            if value.uses() or value.is_graph_output():
                value.const_value = weights[str(value.name)]
                graph.register_initializer(value)
    # A runtime folds standard operators, and would run one of ours on a constant in every call.
    if ours := {node for node in _constant_nodes(graph) if node.domain == spec.DOMAIN}:
        expand_nodes(model, lambda node: Expansion if node in ours else None)
        add_functions(model)


def _constant_nodes(graph: ir.Graph) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in graph:
        if all(x.is_initializer() or x.producer() in found for x in node.inputs if x):
            found.add(node)
    return found
