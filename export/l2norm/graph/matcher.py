"""Finds the nodes whose output is x times the inverse of a guarded norm of the same x."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.facts import STANDARD_DOMAINS, Attributes, Facts
from l2norm.graph.fallback import ZERO_GUARD_LOG2, Style, standard_opset
from l2norm.graph.layout import Layout, MismatchError
from l2norm.graph.nodes import node_name, stash_type, subgraphs
from l2norm.graph.norms import DIFFERENT_NORMS, MAX_FACTORS, Flawed, Norm
from l2norm.graph.tracing import FLOAT_TYPES, Step, Tracer

_INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


@dataclass(frozen=True)
class Match:
    """A node's output is L2Normalization(x) * coefficient * scales * other_factors."""

    x: ir.Value
    attributes: spec.Attributes
    dtype: ir.DataType
    stash: ir.DataType
    layout: Layout = field(compare=False)
    style: Style = Style.PLAIN
    coefficient: float = 1.0
    scales: tuple[ir.Value, ...] = ()  # each holds one value, or one per position
    other_factors: tuple[ir.Value, ...] = ()
    absorbed: ir.Value | None = None  # the output before the last scale, which is no longer needed

    @property
    def scale_count(self) -> int:
        """How many numbers are multiplied to give S."""
        return len(self.scales) + (self.coefficient != 1)


def _as_attribute(epsilon: float) -> float:
    """The shortest decimal that gives the same float32."""
    with np.errstate(over="ignore"):
        stored = np.float32(epsilon)
    if not math.isclose(stored, epsilon, rel_tol=1e-6) or not math.isfinite(stored):
        raise MismatchError(f"the epsilon {epsilon:g} does not fit in a float32 attribute")
    return float(str(stored))


def _is_normal(number: float, dtype: ir.DataType) -> bool:
    limits = ml_dtypes.finfo(dtype.numpy())
    return float(limits.smallest_normal) <= abs(number) <= float(limits.max)


def _is_parameter(initializer: ir.Value) -> bool:
    """All floats may be trained, but for those that an exporter marks as constants."""
    assert initializer.const_value is not None
    return (
        initializer.const_value.dtype.is_floating_point()
        and initializer.metadata_props.get(_INPUT_KIND) != "CONSTANT_TENSOR"
    )


def _resolve(node: ir.Node, bound: Attributes) -> dict[str, Any]:
    values = {
        name: bound.get(attribute.ref_attr_name or "") if attribute.is_ref() else attribute.value
        for name, attribute in node.attributes.items()
    }
    return {name: value for name, value in values.items() if value is not None}


class Matcher:
    """One pass over a model, which enters a function once for each call and changes nothing."""

    def __init__(self, model: ir.Model, trainable: bool) -> None:
        self.facts = Facts(standard_opset(model))
        self.matches: dict[ir.Node, Match] = {}
        self.refusals: dict[ir.Node, str] = {}
        self.ambiguous: set[ir.Function] = set()  # their calls need different rewrites
        self.called: set[ir.Function] = set()
        self._model = model
        self._trainable = trainable
        self._tracer = Tracer(self.facts)
        self._outcomes: dict[ir.Node, Match | None] = {}
        self._normalised: dict[ir.Value | None, Match] = {}
        self._may_be_scale: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
        for value in model.graph.inputs:
            self.facts.add_input(value)
        self._walk(model.graph, {}, None)

    # The walk

    def _walk(self, graph: ir.Graph, bound: Attributes, function: ir.Function | None) -> None:
        for value in graph.initializers.values():
            self._add_initializer(value)
        for node in graph:
            for output in node.outputs:
                self._tracer.forget(output)
                self._normalised.pop(output, None)
            try:
                match = self._visit(node, bound, function)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                if isinstance(error, L2NormError):
                    raise
                raise L2NormError(
                    f"the {node.op_type!r} node {node_name(node)!r} is malformed"
                ) from error
            if match:
                self.matches[node] = self._normalised[node.outputs[0]] = match
            if function and self._outcomes.setdefault(node, match) != match:
                self.ambiguous.add(function)

    def _add_initializer(self, value: ir.Value) -> None:
        tensor = value.const_value
        if tensor is None or (value.is_graph_input() and self._model.ir_version >= 4):
            self.facts.add_input(value)  # the caller may override it
        elif self._trainable and _is_parameter(value):
            self.facts.add_input(value, tensor.dtype, tuple(tensor.shape.numpy()))
        else:
            self.facts.add_tensor(value, tensor)

    def _visit(
        self, node: ir.Node, bound: Attributes, function: ir.Function | None
    ) -> Match | None:
        attributes = _resolve(node, bound)
        callee = self._model.functions.get(node.op_identifier())
        if callee is not None and node.domain != spec.DOMAIN:
            self._call(node, callee, attributes)
            return None
        if bodies := list(subgraphs(node)):
            for body in bodies:
                self._bind_body(node, body)
                self._walk(body, bound, function)
            self._bind_results(node, bodies)
            return None
        self.facts.add_node(node, attributes)
        step = (
            Step(node.op_type, node.inputs, attributes, node.outputs[0]) if node.outputs else None
        )
        if step and (node.domain, node.op_type) == (spec.DOMAIN, spec.FORWARD):
            self._note_existing(node, step)
        if not step or node.domain not in STANDARD_DOMAINS:
            return None
        try:
            return self._match(node, step)
        except MismatchError as mismatch:
            self.refusals[node] = str(mismatch)
            return None

    def _call(self, node: ir.Node, function: ir.Function, attributes: Attributes) -> None:
        self.called.add(function)
        for position, parameter in enumerate(function.inputs):
            argument = node.inputs[position] if position < len(node.inputs) else None
            self._tracer.carry(argument, parameter)
        defaults = {name: attribute.value for name, attribute in function.attributes.items()}
        self._walk(function.graph, {**defaults, **attributes}, function)
        for result, output in zip(function.outputs, node.outputs, strict=False):
            self._tracer.carry(result, output)
            if self.facts[output].dtype is None:
                self._tracer.forget(output)
                self.facts.add_input(output)

    def _bind_body(self, node: ir.Node, body: ir.Graph) -> None:
        """A loop may change a value's shape from turn to turn, but not its type."""
        is_aligned = node.op_type in ("Loop", "Scan") and len(node.inputs) == len(body.inputs)
        for position, value in enumerate(body.inputs):
            dtype = self.facts[node.inputs[position]].dtype if is_aligned else None
            self.facts.add_input(value, dtype)

    def _bind_results(self, node: ir.Node, bodies: list[ir.Graph]) -> None:
        for position, output in enumerate(node.outputs, start=-len(node.outputs)):
            dtype = shape = None
            if node.op_type in ("If", "Loop", "Scan") and node.domain in STANDARD_DOMAINS:
                first, *others = (self.facts[body.outputs[position]] for body in bodies)
                dtype = first.dtype
                shape = first.shape if others and others[0].shape == first.shape else None
            self.facts.add_input(output, dtype, shape)

    # Matching

    def _match(self, node: ir.Node, step: Step) -> Match | None:
        if step.op_type == "LpNormalization":
            if (order := step.attributes.get("p", 2)) != 2:
                raise MismatchError(f"the norm has p={order}, not 2")
            layout = self._tracer.view(step.inputs[0]).layout
            norm = Norm(*layout.reduce([step.attributes.get("axis", -1)], keep=True), exponent=-1)
            return self._site(step, step.inputs[0], norm, [])
        if step.op_type not in ("Mul", "Div"):
            self._tracer.trace(step)
            return None
        orders = [step.inputs, step.inputs[::-1]] if step.op_type == "Mul" else [step.inputs]
        for numerator, other in orders:
            if match := self._divide_by_own_norm(step, numerator, other):
                return match
        self._tracer.trace(step)
        self._note_other_numerator(node, step)
        for y, scale in orders:
            if match := self._absorb(node, y, scale):
                return match
        return None

    def _divide_by_own_norm(
        self, step: Step, numerator: ir.Value | None, other: ir.Value | None
    ) -> Match | None:
        form = self._tracer.forms.get(other)
        if not isinstance(form, Norm | Flawed):
            return None
        for x, factors in self._products(numerator, MAX_FACTORS - 1):
            if self._tracer.source(x) is not form.layout.x:
                continue
            if isinstance(form, Flawed):
                raise MismatchError(form.reason)
            for factor in form.factors:
                for misjudged in self._may_be_scale.pop(factor, ()):
                    self.refusals.pop(misjudged, None)
            try:
                norm = form.power(-1) if step.op_type == "Div" else form
            except ArithmeticError as error:
                raise MismatchError("its constants are out of range") from error
            return self._site(step, x, norm, factors)
        return None

    def _products(
        self, value: ir.Value | None, depth: int
    ) -> Iterator[tuple[ir.Value | None, list[ir.Value]]]:
        """The ways to write a value as a tensor times factors, to see x in `scale * x / norm`."""
        yield value, []
        node = value.producer() if value else None
        if depth and node and node.op_type == "Mul" and node.domain in STANDARD_DOMAINS:
            for tensor, factor in (node.inputs, node.inputs[::-1]):
                if factor is not None and self._tracer.source(factor) is not self._tracer.source(
                    tensor
                ):
                    for x, factors in self._products(tensor, depth - 1):
                        yield x, [*factors, factor]

    def _note_other_numerator(self, node: ir.Node, step: Step) -> None:
        """`a / norm(x)` is worth a refusal, unless `a` turns out to be a scale."""
        form = self._tracer.forms.get(step.output)
        if isinstance(form, Norm) and len(form.factors) == 1 and form.factors[0] in step.inputs:
            self.refusals[node] = "the norm is that of another tensor"
            self._may_be_scale[form.factors[0]].append(node)
        divisor = self._tracer.forms.get(step.inputs[1]) if step.op_type == "Div" else None
        if isinstance(divisor, Flawed) and divisor.reason == DIFFERENT_NORMS:
            self.refusals[node] = DIFFERENT_NORMS

    def _site(self, step: Step, x: ir.Value | None, norm: Norm, factors: list[ir.Value]) -> Match:
        if norm.exponent != -1:
            raise MismatchError(f"it multiplies by the norm to the power {norm.exponent:g}, not -1")
        layout = self._tracer.view(x).layout
        span = layout.normalised_span(norm.layout, norm.summed)
        dtype = self.facts[x].dtype or self.facts[step.output].dtype
        if x is None or dtype is None or dtype not in FLOAT_TYPES:
            raise MismatchError(
                f"its type is {dtype or 'unknown'}, not one of the four float types"
            )
        if self.facts[x].is_constant:
            raise MismatchError("its input is a constant, which runtimes normalise once at load")
        if norm.replaces_zero and self._trainable:
            raise MismatchError("its Where gives a zero row another gradient than the operator's")
        if not _is_normal(norm.coefficient, dtype):
            raise MismatchError(f"its scale {norm.coefficient:g} does not fit its type")
        stash = stash_type(ir.DataType.DOUBLE if norm.in_double else dtype)
        if norm.min_norm == 2.0 ** ZERO_GUARD_LOG2[stash] and not norm.norm_epsilon:
            norm = replace(norm, min_norm=0.0)  # written by unfuse
        attributes = spec.Attributes(layout.spell(span), *map(_as_attribute, norm.epsilons))
        style = Style.MULTIPLY_BY_INVERSE if step.op_type == "Mul" else Style.PLAIN
        if norm.in_one_pass and span.stop < len(layout.axes):
            style |= Style.SUM_IN_ONE_PASS
        match = Match(x, attributes, dtype, stash, layout, style, norm.coefficient)
        for factor in (*norm.factors, *factors):
            scaled = self._with_scale(match, factor)
            match = scaled or replace(match, other_factors=(*match.other_factors, factor))
        return match

    def _note_existing(self, node: ir.Node, step: Step) -> None:
        """One of our nodes may still take in the scale that follows it."""
        x, dtype = step.inputs[0], self.facts[step.output].dtype
        if x is None or dtype is None or dtype not in FLOAT_TYPES:
            return
        layout = self._tracer.view(x).layout
        try:
            attributes = spec.Attributes(
                tuple(step.attributes.get("axes", spec.Attributes.axes)),
                *(step.attributes.get(name, 0.0) for name in spec.EPSILONS),
            )
            if layout.has_rank or min(attributes.axes) * max(attributes.axes) > 0:
                spec.axis_span(attributes.axes, len(layout.axes))
        except L2NormError as error:
            raise L2NormError(f"{node.op_type} node {node_name(node)!r}: {error}") from error
        stash = ir.DataType(step.attributes.get("stash_type", stash_type(dtype)))
        self._normalised[step.output] = Match(x, attributes, dtype, stash, layout)

    # Scales

    def _absorb(self, node: ir.Node, y: ir.Value | None, scale: ir.Value | None) -> Match | None:
        """The match for `y * scale` or `y / scale`, if y is normalised and nothing else reads it."""
        match = self._normalised.get(y)
        if match is None or y is None or scale is None or match.other_factors:
            return None
        if y.is_graph_output() or y.graph is not node.graph:
            return None
        if node.op_type == "Div":
            scaled = self._with_constant(match, scale, exponent=-1)
        else:
            scaled = self._with_scale(match, scale)
        if scaled is None or sum(not reads_only_shape(use.node) for use in y.uses()) != 1:
            return None
        return replace(scaled, absorbed=y)

    def _with_constant(self, match: Match, scale: ir.Value, exponent: int) -> Match | None:
        fact = self.facts[scale]
        if not fact.fill or not match.layout.contains(fact.shape):
            return None
        coefficient = (
            match.coefficient * fact.fill**exponent if _is_normal(fact.fill, match.dtype) else 0
        )
        if not _is_normal(coefficient, match.dtype) or self._may_overflow(match, len(match.scales)):
            return None
        return replace(match, coefficient=coefficient)

    def _with_scale(self, match: Match, scale: ir.Value) -> Match | None:
        if scaled := self._with_constant(match, scale, exponent=1):
            return scaled
        if self._may_overflow(match, match.scale_count) or len(match.scales) == MAX_FACTORS:
            return None
        # weight.expand_as(y) holds no more than the weight does.
        producer = scale.producer()
        is_expanded = (
            producer and producer.op_type == "Expand" and producer.domain in STANDARD_DOMAINS
        )
        if is_expanded and producer and match.layout.contains(self.facts[scale].shape):
            scale = producer.inputs[0] or scale
        if not match.layout.fits_scale(self.facts[scale].shape, match.attributes.axes):
            return None
        return replace(match, scales=(*match.scales, scale))

    @staticmethod
    def _may_overflow(match: Match, earlier_scales: int) -> bool:
        """A product of scales can leave float16's range where the scaled result does not."""
        return match.dtype == ir.DataType.FLOAT16 and earlier_scales > 0


def reads_only_shape(node: ir.Node) -> bool:
    """Whether any tensor of the same shape would serve as the node's input."""
    return node.op_type in ("Shape", "Size") and node.domain in STANDARD_DOMAINS
