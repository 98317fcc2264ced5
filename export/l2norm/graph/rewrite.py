"""Replaces what the matcher found, and removes what that leaves unused."""

from collections import ChainMap
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import STYLE, Style
from l2norm.graph.match.facts import Fact, is_unnamed, likely
from l2norm.graph.match.scales import Match
from l2norm.graph.match.survey import Survey
from l2norm.graph.nodes import (
    STANDARD_DOMAINS,
    Names,
    in_order,
    node_attributes,
    node_name,
    reads_only_shape,
    subgraphs,
    top_graphs,
)
from l2norm.graph.quantised import keep_out_of_8_bits


def annotate(value: ir.Value, like: Fact) -> bool:
    """Describe our node's output, which other tools cannot infer. True if its shape changed."""
    if value.type is None and like.dtype is not None:
        value.dtype = like.dtype
    if like.shape is None or value.is_graph_output():
        return False
    declared = value.shape
    dims = [None if is_unnamed(dim) else likely(dim) for dim in like.shape]
    value.shape = ir.Shape(dims)
    return str(declared) != str(value.shape)


class Rewriter:
    """Works backwards, so that one sweep both rewrites and removes."""

    def __init__(self, model: ir.Model, survey: Survey) -> None:
        self._model = model
        self._survey = survey
        self._released: dict[ir.Value, None] = {}  # values that have lost a use
        self._rewritten: set[ir.Node] = set()
        self._names = Names(model)

    def run(self) -> set[ir.Node]:
        """Apply every match and return the nodes of our domain that were made."""
        for graph in top_graphs(self._model):
            for node in reversed(list(in_order(graph))):
                if self._is_left_over(node):
                    self._set_inputs(node, ())
                    assert node.graph is not None
                    node.graph.remove(node)
                elif node in self._survey.matches:
                    self._rewrite(node, self._survey.matches[node])
            self._unshadow(graph, ChainMap())
        keep_out_of_8_bits(self._released, self._names)
        for value in self._released:
            if value.is_initializer() and not _is_used(value) and not value.is_graph_input():
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
        return self._rewritten

    def _unshadow(self, graph: ir.Graph, outer: ChainMap[str | None, None]) -> None:
        """A body may reuse an outer value's name, and our node in it may now need that value."""
        names = outer.new_child()
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.name in outer:
                value.name = self._names.fresh(f"{value.name}")
            names[value.name] = None
        for node in graph:
            for body in subgraphs(node):
                self._unshadow(body, names)
            names.update((output.name, None) for output in node.outputs)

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

        def insert(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            node = ir.node(op_type, inputs, attributes, metadata_props=dict(last.metadata_props))
            last.prepend(self._names.give(node, node_name(last)))
            return node.outputs[0]

        x = insert("Cast", match.x, to=int(match.dtype)) if match.is_cast else match.x
        scales = list(match.scales)
        constant = np.array(match.coefficient, match.dtype.numpy())
        if constant != 1:
            scales.insert(0, insert("Constant", value=ir.tensor(constant, match.dtype)))
        inputs = [x, reduce(lambda a, b: insert("Mul", a, b), scales)] if scales else [x]
        node = last
        last.attributes.clear()
        if match.other_factors:
            y = insert("Identity", match.x)
            node = y.producer() or last
            for factor in match.other_factors[:-1]:
                y = insert("Mul", y, factor)
            last.op_type = "Mul"
            self._set_inputs(last, (y, match.other_factors[-1]))
        node.domain, node.version = spec.DOMAIN, None
        node.op_type = spec.SCALED_FORWARD if scales else spec.FORWARD
        style = match.style | Style.SCALE_BROADCASTS
        attributes = {**node_attributes(match.attributes, match.stash), STYLE: style.value}
        node.attributes.update((a.name, a) for a in ir.convenience.convert_attributes(attributes))
        self._set_inputs(node, inputs)
        node.outputs[0].dtype = match.dtype
        like = self._survey.facts[match.x]
        self._survey.facts.add_input(node.outputs[0], match.dtype, like.shape, [like])
        self._rewritten.add(node)
        self._redirect_shape_readers(match)

    def _redirect_shape_readers(self, match: Match) -> None:
        """The unscaled outputs are going, and x has their shape."""
        absorbed = match.absorbed
        while absorbed is not None:
            for user, position in absorbed.uses():
                if reads_only_shape(user):
                    user.replace_input_with(position, match.x)
            producer = absorbed.producer()
            assert producer is not None
            if earlier := self._survey.matches.get(producer):
                absorbed = earlier.absorbed
            else:  # one of our nodes, or a copy of its output
                absorbed = None if producer.domain == spec.DOMAIN else producer.inputs[0]


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
