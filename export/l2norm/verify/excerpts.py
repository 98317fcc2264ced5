"""Cutting any part out of a model, however deeply it is nested, and running it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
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
from l2norm.graph import save_model
from l2norm.graph.nodes import all_nodes, node_dtype, node_name, our_nodes, subgraphs
from l2norm.inputs import Feeds, generate, required_inputs
from l2norm.verify.backends import cpu_kernel
from l2norm.verify.runnable import in_order_of
from l2norm.verify.widening import all_values, widen

Arrays = dict[ir.Value, Any]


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
        with suppress(Exception):  # Then only the outputs of the file itself count.
            model.graph = _in_opset(model, opset)
    if model.ir_version < 4:  # Such a file lists its weights as inputs, though none can be fed.
        model.graph.inputs[:] = list(required_inputs(model).values())
        model.ir_version = 4
    common.CommonSubexpressionEliminationPass()(model)
    if not all(map(node_dtype, our_nodes(model))):
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return model


def _in_opset(model: ir.Model, opset: int) -> ir.Graph:
    converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    weights = {value.name: value.const_value for value in all_values(model)}
    for value in all_values(converted):
        if isinstance(value.const_value, ir.ExternalTensor):  # It has lost its folder.
            value.const_value = weights[value.name]
    return converted.graph


def reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its bodies use."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        inner = (*body.outputs, *(value for child in body for value in reads(child)))
        values += [value for value in inner if value.graph is not body]
    return values


def ancestry(
    outputs: Iterable[ir.Value], inputs: Collection[ir.Value] = ()
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes from the inputs to the outputs in order, and what else they start from."""
    parents: dict[ir.Node, list[ir.Node]] = {}
    sources: dict[ir.Value, None] = {}
    pending = list(outputs)
    while pending:
        if (value := pending.pop()) in inputs:
            continue
        if (node := value.producer()) is None:
            sources[value] = None
        elif node not in parents:
            needed = [value for value in reads(node) if value not in inputs]
            parents[node] = [parent for value in needed if (parent := value.producer())]
            pending += needed
    return list(TopologicalSorter(parents).static_order()), list(sources)


def is_constant(value: ir.Value) -> bool:
    return all(source.is_initializer() for source in ancestry([value])[1])


def cut(model: ir.Model, outputs: Sequence[ir.Value], inputs: Sequence[ir.Value]) -> ir.Model:
    """A copy of what computes the outputs from the inputs, as a model of its own."""
    nodes, weights = ancestry(outputs, set(inputs))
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
    copies = [ir.node("Identity", [value]) for value in graph.outputs]
    graph.extend(copies)
    graph.outputs[:] = [copy.outputs[0] for copy in copies]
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


class Sampler:
    """Computes any of a model's values. A body is run as on its first turn, reached or not."""

    def __init__(self, model: ir.Model, feeds: Feeds) -> None:
        self.model = model
        self._owners = {body: node for node in all_nodes(model) for body in subgraphs(node)}
        inputs = required_inputs(model)
        self.arrays: Arrays = {
            value: _as_wide(array, value)
            for value, array in zip(inputs.values(), in_order_of(list(inputs), feeds), strict=True)
        }

    def place(self, value: ir.Value) -> tuple[str, ...]:
        """The bodies that hold the value, such as ("body", "else_branch")."""
        if (owner := self._owners.get(value.graph)) is None:  # type: ignore[arg-type]
            return ()
        name = next(name for name, a in owner.attributes.items() if a.value is value.graph)
        return (*self.place(owner.outputs[0]), name)

    def take(self, values: Iterable[ir.Value]) -> None:
        """Add the values to `arrays`. One that cannot be computed is made up, if it has a shape."""
        by_graph = defaultdict(list)
        for value in dict.fromkeys(values):
            by_graph[value.graph].append(value)
        for wanted in by_graph.values():
            # The inputs may not suit a branch that they do not reach.
            with suppress(Exception):
                self.compute(wanted)
            for value in wanted:
                try:
                    self.compute([value])
                except Exception:
                    with suppress(Exception):
                        self.arrays[value] = _as_wide(generate(value), value)

    def compute(self, values: Sequence[ir.Value]) -> list[Any]:
        if wanted := [value for value in values if value not in self.arrays]:
            nodes, sources = ancestry(wanted, self.arrays)
            for source in sources:
                if not source.is_initializer():
                    self.arrays[source] = self._on_first_turn(source)
            used = dict.fromkeys([*wanted, *(value for node in nodes for value in reads(node))])
            made = set(nodes)
            inputs = [v for v in used if v in self.arrays and v.producer() not in made]
            arrays = [self.arrays[value] for value in inputs]
            results = start(cut(self.model, wanted, inputs), arrays)(arrays)
            self.arrays.update(zip(wanted, results, strict=True))
        return [self.arrays[value] for value in values]

    def _on_first_turn(self, value: ir.Value) -> Any:
        assert isinstance(value.graph, ir.Graph)
        owner, position = self._owners[value.graph], value.graph.inputs.index(value)
        if owner.op_type == "Loop" and position < 2:
            return np.array(True) if position else np.array(0, np.int64)
        (outer,) = self.compute([given for given in owner.inputs[position : position + 1] if given])
        scanned = position - len(owner.inputs) + owner.attributes.get_int("num_scan_inputs", 0)
        if scanned >= 0:
            axes = owner.attributes.get_ints("scan_input_axes")
            return np.asarray(outer.take(0, axes[scanned] if axes else 0))
        return outer[0] if owner.op_type == "SequenceMap" and isinstance(outer, list) else outer


def _as_wide(array: np.ndarray, value: ir.Value) -> np.ndarray:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    wide = np.float64 if value.dtype == ir.DataType.DOUBLE else np.float32
    return array.astype(wide) if is_float else array
