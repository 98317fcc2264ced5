"""Cutting any part out of a model, however deeply it is nested, and running it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph import save_model
from l2norm.graph.nodes import Builder, all_nodes, all_values, node_name, our_nodes, subgraphs
from l2norm.graph.opset import FUNCTION_OPSET, raise_opset
from l2norm.graph.tensors import external_like, is_weight
from l2norm.inputs import required_inputs
from l2norm.verify.backends import cpu_kernel
from l2norm.verify.widening import widen

_DEPTH = "l2norm.depth"
# ONNX's converter raises RuntimeError from its assertions, and infers shapes before it starts.
_NOT_CONVERTED = (
    L2NormError,
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def flatten(model: ir.Model, opset: int = 0) -> ir.Model:
    """With its own functions inlined, no node twice, and at least this opset. Consumes it."""
    for function in model.functions.values():
        function.opset_imports.update(model.opset_imports)
        function.graph.sort()
    model.graph.sort()
    for node in our_nodes(model):
        node.name = node_name(node)  # as `inspect` calls it, before the passes make one up
    common.InlinePass(lambda function: function.domain != spec.DOMAIN)(model)
    common.NameFixPass()(model)
    if model.opset_imports.get("", opset) < opset:
        with suppress(*_NOT_CONVERTED):  # Then only the outputs of the file itself count.
            raise_opset(model, min(opset, FUNCTION_OPSET))  # ONNX's converter errs below that.
            if opset > FUNCTION_OPSET:
                model.graph = _in_opset(model, opset)
    if model.ir_version < 4:  # Such a file lists its weights as inputs, though none can be fed.
        model.graph.inputs[:] = list(required_inputs(model).values())
        model.ir_version = 4
    common.CommonSubexpressionEliminationPass()(model)
    if not all(value.dtype for node in our_nodes(model) for value in node.inputs if value):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    mark_depths(model)
    return model


def _in_opset(model: ir.Model, opset: int) -> ir.Graph:
    """The converter copies what it is given several times, so it gets no weights."""
    weights = {value.name: value.const_value for value in all_values(model)}
    for value in all_values(shell := model.clone()):
        if value.const_value is not None and is_weight(value.const_value):
            value.const_value = external_like(value.const_value, "absent", 0)
    converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(shell), opset))
    for value in all_values(converted):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights[value.name]
    return converted.graph


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its bodies use."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        inner = (*body.outputs, *(value for child in body for value in reads(child)))
        values += [value for value in inner if value.graph is not body]
    return values


def mark_depths(model: ir.Model) -> None:
    for node in all_nodes(model):
        deepest = max(map(depth, reads(node)), default=0)
        for value in node.outputs:
            value.meta[_DEPTH] = deepest and deepest + 1


def depth(value: ir.Value) -> int:
    """0 for a constant, 1 for an input, and else one more than that of the deepest operand."""
    return value.meta.get(_DEPTH, int(not value.is_initializer()))


def is_constant(value: ir.Value) -> bool:
    return not depth(value)


def ancestry(
    outputs: Iterable[ir.Value], is_input: Callable[[ir.Value], bool]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes from the inputs to the outputs in order, and what else they start from."""
    parents: dict[ir.Node, list[ir.Node]] = {}
    sources: dict[ir.Value, None] = {}
    pending = list(outputs)
    while pending:
        if is_input(value := pending.pop()):
            continue
        if (node := value.producer()) is None:
            sources[value] = None
        elif node not in parents:
            needed = [value for value in reads(node) if not is_input(value)]
            parents[node] = [parent for value in needed if (parent := value.producer())]
            pending += needed
    return list(TopologicalSorter(parents).static_order()), list(sources)


def cut(model: ir.Model, outputs: Sequence[ir.Value], inputs: Sequence[ir.Value]) -> ir.Model:
    """A copy of what computes the outputs from the inputs, as a model of its own."""
    nodes, weights = ancestry(outputs, set(inputs).__contains__)
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=model.opset_imports
    )
    graph = view.clone()
    graph.name = "excerpt"
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def start(excerpt: ir.Model, example: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that runs the excerpt in float32 or wider, on inputs like these. Consumes it."""
    graph = widen(excerpt).graph
    for value in all_values(excerpt):
        value.shape = None  # A declared shape may be stale.
    for value, array in zip(graph.inputs, example, strict=True):
        if isinstance(array, np.ndarray):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
    op = Builder()
    copies = [op("Identity", value) for value in graph.outputs]
    graph.extend(op.nodes)
    graph.outputs[:] = copies
    common.NameFixPass()(excerpt)
    names = [str(value.name) for value in graph.inputs]
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        save_model(excerpt, path := Path(folder, "excerpt.onnx"))
        # Windows cannot delete weights that a session has mapped, so the session goes first.
        stack.callback((session := [cpu_kernel(path, {})]).clear)

        def run(arrays: Sequence[Any]) -> list[Any]:
            return session[0](dict(zip(names, arrays, strict=True)))

        weakref.finalize(run, stack.pop_all().close)
    return run
