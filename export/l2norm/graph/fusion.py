"""Replaces what the matcher found, and removes what that leaves unused."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.checks import check_model, from_proto
from l2norm.graph.facts import STANDARD_DOMAINS, Fact
from l2norm.graph.fallback import MIN_OPSET, STYLE, add_functions, standard_opset
from l2norm.graph.matcher import Match, Matcher, reads_only_shape
from l2norm.graph.nodes import (
    Names,
    all_nodes,
    node_attributes,
    our_nodes,
    subgraphs,
    user_functions,
)
from l2norm.graph.opset import raise_opset
from l2norm.graph.report import Refusal, Report, Site
from l2norm.graph.tracing import REDUCTIONS


def fuse(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Report]:
    """A copy of the model with each L2 normalisation as one node, and what was done."""
    working = from_proto(model)
    report = fuse_model(working)
    if report.sites or report.notes:
        return ir.serde.serialize_model(working), report
    unchanged = onnx.ModelProto()
    unchanged.CopyFrom(model)
    return unchanged, report


def fuse_model(model: ir.Model, *, trainable: bool = False) -> Report:
    """Fuse in place. With `trainable`, parameters are not taken for constants."""
    check_model(model)
    report = Report()
    triggers = {*REDUCTIONS, "LpNormalization", *spec.SIGNATURES}
    if not any(node.op_type in triggers for node in all_nodes(model)):
        return report
    _sort(model)
    matcher = _match(model, trainable, report)
    rewritten = _Rewriter(model, matcher).run()
    functions = set(model.functions)
    for node in our_nodes(model):
        if node not in rewritten:
            for output in node.outputs:
                _annotate(output, matcher.facts[output])
        if not any(attribute.is_ref() for attribute in node.attributes.values()):
            (report.sites if node in rewritten else report.existing).append(Site.of(node))
    report.refusals = [Refusal.of(*entry) for entry in matcher.refusals.items() if entry[0].graph]
    lacks_function = any(node.op_identifier() not in functions for node in our_nodes(model))
    if rewritten or lacks_function:
        add_functions(model)
    if lacks_function and not rewritten:
        report.notes.append("Added the missing fallback functions.")
    return report


class FusePass(ir.passes.InPlacePass):
    """`fuse_model` as an onnx-ir pass. `report` is that of the last run."""

    def __init__(self, *, trainable: bool = False) -> None:
        super().__init__()
        self.trainable = trainable
        self.report = Report()

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """Run the pass."""
        self.report = fuse_model(model, trainable=self.trainable)
        return ir.passes.PassResult(model, modified=bool(self.report.sites or self.report.notes))


def _top_graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in user_functions(model))]


def _in_order(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        yield node
        for body in subgraphs(node):
            yield from _in_order(body)


def _sort(model: ir.Model) -> None:
    """ONNX requires topological order, but runtimes accept files without it."""
    for graph in _top_graphs(model):
        seen: set[ir.Node | None] = {None}
        for node in _in_order(graph):
            if not seen.issuperset(value.producer() for value in node.inputs if value):
                try:
                    graph.sort()
                except ValueError as error:
                    raise L2NormError("the model's graph has a cycle") from error
                break
            seen.add(node)


def _match(model: ir.Model, trainable: bool, report: Report) -> Matcher:
    """Match, after any change that the matches turn out to need."""
    matcher = Matcher(model, trainable)
    if (opset := standard_opset(model)) < MIN_OPSET and (matcher.matches or our_nodes(model)):
        InlinePass(lambda function: function.domain != spec.DOMAIN)(model)
        raise_opset(model)
        report.notes.append(f"Raised the opset from {opset} to {MIN_OPSET}.")
        matcher = Matcher(model, trainable)
    while matcher.ambiguous:
        names = sorted(function.name for function in matcher.ambiguous)
        report.notes.append(f"Inlined the functions {names}, whose calls fuse differently.")
        InlinePass(matcher.ambiguous.__contains__)(model)
        matcher = Matcher(model, trainable)
    return matcher


def _annotate(value: ir.Value, like: Fact) -> None:
    """ONNX Runtime cannot infer a custom node's output, so the file must describe it."""
    if value.type is None and like.dtype is not None:
        value.dtype = like.dtype
    if value.shape is None and like.shape is not None and not value.is_graph_output():
        value.shape = ir.Shape([None if str(dim).startswith("#") else dim for dim in like.shape])


class _Rewriter:
    """Works backwards, so that one sweep both rewrites and removes."""

    def __init__(self, model: ir.Model, matcher: Matcher) -> None:
        self._model = model
        self._matcher = matcher
        self._released: dict[ir.Value, None] = {}  # values that have lost a use
        self._rewritten: set[ir.Node] = set()

    def run(self) -> set[ir.Node]:
        """Apply every match and return the nodes of our domain that were made."""
        if not self._matcher.matches:
            return set()
        self._names = Names(self._model)
        for graph in _top_graphs(self._model):
            self._in_function = graph is not self._model.graph
            for node in reversed(list(_in_order(graph))):
                if self._is_left_over(node):
                    self._set_inputs(node, ())
                    assert node.graph is not None
                    node.graph.remove(node)
                elif node in self._matcher.matches:
                    self._rewrite(node, self._matcher.matches[node])
        for value in self._released:
            if value.is_initializer() and not _is_used(value) and not value.is_graph_input():
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
        return self._rewritten

    def _is_left_over(self, node: ir.Node) -> bool:
        is_pure = node.domain in (*STANDARD_DOMAINS, spec.DOMAIN) or (
            node.op_identifier() in self._model.functions
        )
        return (
            is_pure
            and any(output in self._released for output in node.outputs)
            and not any(map(_is_used, node.outputs))
            and not any(subgraphs(node))
        )

    def _set_inputs(self, node: ir.Node, inputs: Sequence[ir.Value]) -> None:
        self._released.update((value, None) for value in node.inputs if value is not None)
        node.resize_inputs(len(inputs))
        for position, value in enumerate(inputs):
            node.replace_input_with(position, value)

    def _rewrite(self, last: ir.Node, match: Match) -> None:
        """The chain's last node is reused, so its output keeps its name, uses and metadata."""

        def insert(op_type: str, *inputs: ir.Value, **attributes: ir.TensorProtocol) -> ir.Value:
            node = ir.node(op_type, inputs, attributes, metadata_props=dict(last.metadata_props))
            last.prepend(self._names.give(node, last.name or "l2norm"))
            return node.outputs[0]

        scales = list(match.scales)
        if match.coefficient != 1:
            constant = np.array(match.coefficient, match.dtype.numpy())
            scales.insert(0, insert("Constant", value=ir.tensor(constant, match.dtype)))
        inputs = (
            [match.x, reduce(lambda a, b: insert("Mul", a, b), scales)] if scales else [match.x]
        )
        node = last
        if match.other_factors:
            y = insert("Identity", match.x)
            node = y.producer() or last
            for factor in match.other_factors[:-1]:
                y = insert("Mul", y, factor)
            last.op_type = "Mul"
            self._set_inputs(last, (y, match.other_factors[-1]))
        node.domain, node.version = spec.DOMAIN, None
        node.op_type = spec.SCALED_FORWARD if scales else spec.FORWARD
        node.meta[STYLE] = match.style
        node.attributes.clear()
        attributes = node_attributes(match.attributes, match.stash)
        node.attributes.update((a.name, a) for a in ir.convenience.convert_attributes(attributes))
        self._set_inputs(node, inputs)
        # A function's shapes depend on the call.
        shape = None if self._in_function else self._matcher.facts[match.x].shape
        _annotate(node.outputs[0], Fact(match.dtype, shape))
        self._rewritten.add(node)
        absorbed = match.absorbed
        while absorbed is not None:
            for user, position in absorbed.uses():
                if reads_only_shape(user):
                    user.replace_input_with(position, match.x)
            earlier = self._matcher.matches.get(absorbed.producer() or last)
            absorbed = earlier.absorbed if earlier else None


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
