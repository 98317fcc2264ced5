"""Writes the nodes for what the matcher found."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.editor import Editor
from l2norm.graph.fallback import STYLE, Expansion, Style
from l2norm.graph.match.cosines import Cosine
from l2norm.graph.match.dots import Operand, labelled, product_labels
from l2norm.graph.match.facts import Fact, is_unnamed, likely
from l2norm.graph.match.pairing import held_type
from l2norm.graph.match.scales import Match
from l2norm.graph.match.survey import Survey
from l2norm.graph.nodes import node_attributes, node_name, reads_contents
from l2norm.graph.opset import standard_opset


def annotate(value: ir.Value, like: Fact) -> bool:
    """Describe our node's output, which other tools cannot infer. True if its shape changed."""
    if value.type is None and like.dtype is not None:
        value.dtype = like.dtype
    if like.shape is None or value.is_graph_output() or value.producer() is None:
        return False
    declared = value.shape
    dims = [None if is_unnamed(dim) else likely(dim) for dim in like.shape]
    value.shape = ir.Shape(dims)
    return str(declared) != str(value.shape)


class Rewriter:
    """Applies a survey to its model."""

    def __init__(self, model: ir.Model, survey: Survey) -> None:
        self.notes: list[str] = []
        self._opset = standard_opset(model)
        self._survey = survey
        self._facts = survey.facts
        self._editor = Editor(model, survey.facts)

    def run(self) -> set[ir.Node]:
        """Returns the nodes that were made or changed."""
        survey = self._survey
        writers = {node: partial(self._rewrite, node, m) for node, m in survey.matches.items()}
        for node, plan in survey.dots.items():
            writers[node] = partial(self._dot, node, plan)
        self._editor.run(writers)
        return self._editor.written

    def _rewrite(self, last: ir.Node, match: Match) -> ir.Value:
        insert, facts = self._editor.insert, self._facts
        self._redirect_shape_readers(match)
        if (repeat := match.repeat) is None:
            y = self._normalise(match)
        else:
            rows, repeats = (value for value in repeat.inputs if value is not None)
            labels = product_labels(len(facts[match.x].shape or ()))
            x = self._editor.arrange(labelled(rows, labels, facts), labels)
            y = self._normalise(replace(match, x=x))
            # Sizes that only share a name may still differ when the model runs.
            before, after = facts[x].shape or (), facts[match.x].shape
            if before != after or str in map(type, before):
                y = insert(repeat.op_type, y, repeats)
            if before != after:
                self.notes.append(f"{node_name(last)!r} normalises its rows before repeating them.")
        return reduce(partial(insert, "Mul"), match.other_factors, y)

    def _normalise(self, match: Match) -> ir.Value:
        insert = self._editor.insert
        x = insert("Cast", match.x, to=int(match.dtype)) if match.is_cast else match.x
        scales = list(match.scales)
        constant = np.array(match.coefficient, match.dtype.numpy())
        if constant != 1:
            scales.insert(0, insert.constant(constant))
        inputs = [x, reduce(partial(insert, "Mul"), scales)] if scales else [x]
        attributes = node_attributes(match.attributes, match.stash)
        attributes[STYLE] = (match.style | Style.SCALE_BROADCASTS).value
        op_type = spec.SCALED_FORWARD if scales else spec.FORWARD
        if not self._facts[x].is_normalised_at_load:
            y = insert(op_type, *inputs, **attributes)
            y.dtype = match.dtype  # which may be known only from the chain
            return y
        # Runtimes fold standard operators on a constant at load, but would run ours on each call.
        node = ir.node(op_type, [], attributes, outputs=[ir.val("y", match.dtype)])
        expansion = Expansion(insert, [node], node.attributes, self._opset)
        [y] = expansion.build(inputs, for_any_type=False)
        return y

    def _dot(self, last: ir.Node, plan: Cosine) -> ir.Value:
        editor, (a, b, dtype) = self._editor, plan.pairing
        if plan.op_type == spec.COSINE:
            span = spec.axis_span(plan.attributes.axes, len(a.labels))
            kept = (None,) * len(span) * getattr(plan.attributes, "keepdims", 0)
            labels = (*a.labels[: span.start], *kept, *a.labels[span.stop :])
        else:
            labels = (*max(a.labels[:-2], b.labels[:-2], key=len), a.labels[-2], b.labels[-2])
        if plan.op_type == "MatMul":
            self.notes.append(f"{node_name(last)!r} compares all pairs of rows with a MatMul.")
            columns = editor.arrange(b.operand, (*b.labels[:-2], *b.labels[:-3:-1]))
            scores = editor.insert("MatMul", editor.arrange(*a), columns)
        else:
            left = self._cast(editor.arrange(*a), dtype)
            right = self._cast(editor.arrange(*b), held_type(b.operand.value, dtype, self._facts))
            attributes = {**node_attributes(plan.attributes, plan.stash), STYLE: plan.style.value}
            scores = editor.insert(plan.op_type, left, right, **attributes)
        axes = (a.operand.axes | b.operand.axes).intersection(labels)
        result = editor.arrange(Operand(scores, labels, axes), plan.result)
        return self._cast(result, self._facts[last.outputs[0]].dtype or dtype)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        is_needed = self._facts[value].dtype != dtype
        return self._editor.insert("Cast", value, to=int(dtype)) if is_needed else value

    def _redirect_shape_readers(self, match: Match) -> None:
        """Point nodes that read only the shape or type of a removed, unscaled output at x."""
        absorbed = match.absorbed
        while absorbed is not None:
            for user, position in absorbed.uses():
                if not reads_contents(user, position):
                    user.replace_input_with(position, match.x)
            producer = absorbed.producer()
            assert producer is not None
            if earlier := self._survey.matches.get(producer):
                absorbed = earlier.absorbed
            else:  # one of our nodes, or a copy of its output
                absorbed = None if producer.domain == spec.DOMAIN else producer.inputs[0]
