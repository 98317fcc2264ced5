"""What a model must satisfy before it is rewritten, and the limits on size and nesting."""

from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.nodes import (
    all_nodes,
    in_order,
    node_name,
    opset_imports,
    subgraphs,
    user_functions,
)

MAX_NODES = 2_000_000  # with a function's body counted once for each call
MAX_NESTING = 24  # control-flow bodies and function calls inside one another


def check_model(model: ir.Model) -> None:
    """Refuse a model that is past the limits, lacks a tensor, or misuses our domain."""
    _check_limits(model)
    for imports in opset_imports(model):
        spec.check_version(imports.get(spec.DOMAIN, 0))
    for node in all_nodes(model):
        for value in filter(None, node.inputs):
            if not (value.producer() or value.is_graph_input() or value.const_value is not None):
                raise L2NormError(
                    f"the node {node_name(node)!r} reads {value.name!r}, which the model lacks"
                )
        if node.domain == spec.DOMAIN:
            _check_signature(node)


def _check_signature(node: ir.Node) -> None:
    if node.op_type not in spec.OPERATORS:
        raise L2NormError(f"{spec.DOMAIN} has no operator {node.op_type!r}: upgrade l2norm")
    inputs, outputs, *_ = spec.OPERATORS[node.op_type]
    if (len(node.inputs), len(node.outputs)) != (len(inputs), len(outputs)) or None in node.inputs:
        raise L2NormError(
            f"{node.op_type} node {node_name(node)!r} must have the inputs {', '.join(inputs)} "
            f"and the outputs {', '.join(outputs)}"
        )


def check_size(nodes: int, nesting: int) -> None:
    """Refuse a graph that is past the limits."""
    if nodes > MAX_NODES:
        raise L2NormError(f"the model has more than {MAX_NODES:,} nodes, which is the limit")
    if nesting > MAX_NESTING:
        raise L2NormError(f"bodies and functions nest more than {MAX_NESTING} deep, the limit")


def _check_limits(model: ir.Model) -> None:
    """Measure each function once, so that nested calls are refused without being expanded."""
    functions = {function.identifier(): function for function in user_functions(model)}
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(graph: ir.Graph, level: int) -> tuple[int, int]:
        check_size(0, level)
        nodes, nesting = len(graph), 0
        for node in graph:
            inner = [measure(body, level + 1) for body in subgraphs(node)]
            if node.op_identifier() in measured:
                inner.append(measured[node.op_identifier()])
            for inner_nodes, inner_nesting in inner:
                nodes, nesting = nodes + inner_nodes, max(nesting, inner_nesting + 1)
        check_size(nodes, nesting)
        return nodes, nesting

    callees = {
        identifier: {node.op_identifier() for node in in_order(function.graph)} & functions.keys()
        for identifier, function in functions.items()
    }
    try:
        for identifier in TopologicalSorter(callees).static_order():
            measured[identifier] = measure(functions[identifier].graph, 0)
    except CycleError as error:
        raise L2NormError(f"the local function {error.args[1][0][1]!r} calls itself") from error
    measure(model.graph, 0)
