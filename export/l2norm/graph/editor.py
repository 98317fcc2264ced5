"""Replaces nodes in a model, and removes what that leaves unused."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence

import onnx_ir as ir

from l2norm import spec
from l2norm.graph import nodes
from l2norm.graph.match.dots import Operand
from l2norm.graph.match.facts import Facts
from l2norm.graph.nodes import Inserter


class Editor:
    """Visits the nodes last to first, so one sweep rewrites them and removes what is unused."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self.facts = facts
        self.written: set[ir.Node] = set()
        self._model = model
        self._released: dict[ir.Value, None] = {}  # values that have lost a use
        self._names = nodes.Names(model)
        self.insert: Inserter  # before the node that is being replaced

    def run(self, writers: Mapping[ir.Node, Callable[[], ir.Value]]) -> None:
        """Each writer inserts nodes that compute its node's output in another way."""
        for graph in nodes.top_graphs(self._model):
            for node in reversed(list(nodes.in_order(graph))):
                if self._is_left_over(node):
                    self._remove(node)
                elif node in writers:
                    self.insert = Inserter(node, self._names, self._learn)
                    self._take_over(writers[node]())
            self._unshadow(graph, ChainMap())
        for value in self._released:
            if value.is_initializer() and not _is_used(value) and not value.is_graph_input():
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]

    def _learn(self, node: ir.Node) -> None:
        self.facts.add_node(node, {name: a.value for name, a in node.attributes.items()})
        self.written.add(node)

    def arrange(self, operand: Operand, labels: Sequence[Hashable]) -> ir.Value:
        """Put the operand's axes in the order of `labels`, with length 1 for any that it lacks."""
        value, own, long = operand
        # An axis of length 1 keeps its place where it can, since the user may yet lengthen it.
        present = [label for label in own if label in labels and label is not None]
        if present != [label for label in labels if label in present]:
            present = [label for label in own if label in long]
        order = [label for label in labels if label in present]
        if _only(present, own) == _only(present, labels):
            return value
        value = self._with_units("Squeeze", value, _only(present, own))
        if present != order:
            value = self.insert("Transpose", value, perm=list(map(present.index, order)))
        return self._with_units("Unsqueeze", value, _only(present, labels))

    def _with_units(self, op_type: str, value: ir.Value, labels: Sequence[Hashable]) -> ir.Value:
        if not (axes := [axis for axis, label in enumerate(labels) if label is None]):
            return value
        return self.insert(op_type, value, axes)

    def _take_over(self, result: ir.Value) -> None:
        """The old node takes the form of the new one, and so keeps its name, uses and metadata."""
        last, new = self.insert.node, result.producer()
        assert new is not None
        self._release_inputs(last)
        self.insert.become(new.op_type, *new.inputs, **new.attributes)
        if result.dtype is not None:
            last.outputs[0].dtype = result.dtype
        self._remove(new)
        self.written.add(last)

    def _remove(self, node: ir.Node) -> None:
        self._release_inputs(node)
        nodes.set_inputs(node, ())
        assert node.graph is not None
        node.graph.remove(node)

    def _unshadow(self, graph: ir.Graph, outer: ChainMap[str | None, None]) -> None:
        """Rename a body's values that hide outer ones, which our node there may need to read."""
        names = outer.new_child()
        for value in (*graph.inputs, *graph.initializers.values()):
            if value.name in outer:
                value.name = self._names.fresh(f"{value.name}")
            names[value.name] = None
        for node in graph:
            for body in nodes.subgraphs(node):
                self._unshadow(body, names)
            names.update((output.name, None) for output in node.outputs)

    def _is_left_over(self, node: ir.Node) -> bool:
        is_pure = node.domain in ("", spec.DOMAIN) or (
            node.op_identifier() in self._model.functions
        )
        return (
            is_pure
            and any(output in self._released for output in node.outputs)
            and not any(map(_is_used, node.outputs))
            and not any(nodes.subgraphs(node))
        )

    def _release_inputs(self, node: ir.Node) -> None:
        self._released.update((value, None) for value in node.inputs if value is not None)


def _only(kept: Sequence[Hashable], labels: Sequence[Hashable]) -> list[Hashable]:
    return [label if label in kept else None for label in labels]


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
