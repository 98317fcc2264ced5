"""Takes the matcher through a model: into each body, and into a function once for each call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.match.cosines import CosineFinder
from l2norm.graph.match.dots import repeated_rows
from l2norm.graph.match.facts import Attributes, Fact, Facts
from l2norm.graph.match.lookout import Lookout
from l2norm.graph.match.matcher import Matcher
from l2norm.graph.match.rules import Step, Tracer
from l2norm.graph.match.scales import Match
from l2norm.graph.nodes import CASTS, node_name, subgraphs
from l2norm.graph.opset import standard_opset

INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
# Control-flow operator -> how many of its body's outputs come before its own.
_CONTROL_FLOW = {"If": 0, "Loop": 1, "Scan": 0}
_SHARED_NORM = "something else reads its norm, so one node would add work"


def _is_parameter(initializer: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Any float initializer may be trained, unless the exporter marked it as a constant."""
    is_marked = initializer.metadata_props.get(INPUT_KIND) == "CONSTANT_TENSOR"
    return tensor.dtype.is_floating_point() and not is_marked


def _resolve(node: ir.Node, bound: Attributes) -> dict[str, Any]:
    values = {
        name: bound.get(attribute.ref_attr_name or "") if attribute.is_ref() else attribute.value
        for name, attribute in node.attributes.items()
    }
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def _blaming(node: ir.Node, model: ir.Model) -> Iterator[None]:
    """If a rule crashes, ask ONNX's checker whether the node is invalid, and report that."""
    try:
        yield
    except L2NormError:
        raise
    except Exception as error:
        context = onnx.checker.C.CheckerContext()
        context.ir_version = model.ir_version
        context.opset_imports = {**model.opset_imports, "": standard_opset(model)}
        scope = onnx.checker.C.LexicalScopeContext()
        try:
            if not any(subgraphs(node)):  # a body alone lacks the names that it reads from outside
                onnx.checker.check_node(ir.serde.serialize_node(node), context, scope)
        except onnx.checker.ValidationError as fault:
            cause = str(fault).partition("\n")[0][:200]
            raise L2NormError(f"the node {node_name(node)!r} is malformed: {cause!r}") from fault
        raise RuntimeError(
            f"l2norm failed at the node {node_name(node)!r} ({error!r}). "
            "If the model runs, this is a fault in l2norm: please report it"
        ) from error


class Survey:
    """Everything that can be fused in a model, and what cannot. The model is not changed."""

    def __init__(self, model: ir.Model, trainable: bool) -> None:
        self.facts = Facts(standard_opset(model), model.graph.inputs)
        self._model = model
        self._trainable = trainable
        self._tracer = Tracer(self.facts, {function.graph for function in model.functions.values()})
        self._matcher = Matcher(self.facts, self._tracer, trainable)
        self._lookout = Lookout(self.facts)
        self._first_outcomes: dict[ir.Node, Match | None] = {}
        self.matches: dict[ir.Node, Match] = {}
        self.refusals = self._matcher.refusals
        self.ambiguous: set[ir.Function] = set()  # their calls need different rewrites
        self._walk(model.graph, {}, None)
        if not trainable:  # in training, the gradient node saves more than a second sum costs
            self._leave_shared_norms()
        finder = CosineFinder(self.facts, self._tracer, self._matcher.normalised, trainable)
        self.dots = dict(finder.find(model.graph))

    def _leave_shared_norms(self) -> None:
        """Leave a chain whose norm is used elsewhere: our node would sum the squares again."""
        ends: dict[Fact | None, set[ir.Node]] = defaultdict(set)
        for node, match in self.matches.items():
            ends[match.reduction].add(node)
        for reduction, nodes in ends.items():
            if self._tracer.is_needed_beyond(reduction, nodes):
                for node in nodes:
                    self._matcher.normalised[node.outputs[0]] = None
                    if not self.matches.pop(node).absorbed:
                        self.refusals[node] = _SHARED_NORM

    def _walk(self, graph: ir.Graph, bound: Attributes, function: ir.Function | None) -> None:
        for value in graph.initializers.values():
            self._add_initializer(value)
        for node in graph:
            for output in node.outputs:
                self._tracer.forget(output)
                self.facts.forget(output)
            callee = self._model.functions.get(node.op_identifier())
            if callee is not None and node.domain != spec.DOMAIN:
                self._call(node, callee, _resolve(node, bound))
            elif bodies := list(subgraphs(node)):
                for body in bodies:
                    self._bind_inputs(node, body)
                    self._walk(body, bound, function)
                with _blaming(node, self._model):
                    self._bind_outputs(node, bodies)
            else:
                with _blaming(node, self._model):
                    match = self._visit(node, _resolve(node, bound))
                    if function is None:  # in a function, the shapes would depend on the call
                        match = self._before_repeating(node) or match
                if match:
                    self.matches[node] = match
                if function is not None and self._first_outcomes.setdefault(node, match) != match:
                    self.ambiguous.add(function)

    def _before_repeating(self, node: ir.Node) -> Match | None:
        """A chain, or one of our nodes, whose input only repeats the rows of a smaller tensor."""
        match = self._matcher.normalised.get(node.outputs[0]) if node.outputs else None
        if (
            match is None
            or node.op_type in ("Identity", *CASTS)
            or self.facts[match.x].is_normalised_at_load
        ):
            return None
        repeat = repeated_rows(match.x, match.attributes.axes, self.facts)
        return replace(match, repeat=repeat) if repeat else None

    def _add_initializer(self, value: ir.Value) -> None:
        tensor = value.const_value
        if tensor is None or (value.is_graph_input() and self._model.ir_version >= 4):
            return  # the caller may override it
        if self._trainable and _is_parameter(value, tensor):
            self.facts.add_input(value, tensor.dtype, tuple(tensor.shape.numpy()))
        else:
            self.facts.add_tensor(value, tensor)

    def _visit(self, node: ir.Node, attributes: Attributes) -> Match | None:
        self.facts.add_node(node, attributes)
        match, operator = None, (node.domain, node.op_type)
        if operator == (spec.DOMAIN, spec.FORWARD):
            self._matcher.note_existing(node, attributes)
        elif not node.domain or operator == ("ai.onnx.ml", "Normalizer"):
            op_type = "Identity" if self.facts.is_copy(node) else node.op_type
            step = Step(op_type, node.inputs, attributes, node.outputs[0])
            match = self._matcher.match(node, step)
        if (reason := self._lookout.reason_to_list(node)) and not match:
            self.refusals.setdefault(node, reason)
        return match

    def _call(self, node: ir.Node, function: ir.Function, attributes: Attributes) -> None:
        for position, parameter in enumerate(function.inputs):
            argument = node.inputs[position] if position < len(node.inputs) else None
            self._tracer.carry(argument, parameter)
        defaults = {name: attribute.value for name, attribute in function.attributes.items()}
        self._walk(function.graph, {**defaults, **attributes}, function)
        for result, output in zip(function.outputs, node.outputs, strict=False):
            if self.facts[result].dtype is not None:
                self._tracer.carry(result, output)

    def _bind_inputs(self, node: ir.Node, body: ir.Graph) -> None:
        """A loop may change a value's shape from turn to turn, but not its type."""
        is_aligned = node.op_type in _CONTROL_FLOW and len(node.inputs) == len(body.inputs)
        for position, value in enumerate(body.inputs):
            dtype = self.facts[node.inputs[position]].dtype if is_aligned else None
            self.facts.add_input(value, dtype)

    def _bind_outputs(self, node: ir.Node, bodies: Sequence[ir.Graph]) -> None:
        if node.op_type not in _CONTROL_FLOW or node.domain:
            return
        for position, output in enumerate(node.outputs, start=_CONTROL_FLOW[node.op_type]):
            first, *others = (self.facts[body.outputs[position]] for body in bodies)
            shape = first.shape if others and others[0].shape == first.shape else None
            self.facts.add_input(output, first.dtype, shape, [first, *others])
