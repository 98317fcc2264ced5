"""Recognises a node whose output is x times the inverse of a guarded norm of the same x."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import NARROWED_ZERO_GUARD, ZERO_GUARD_LOG2, Style, style_of
from l2norm.graph.match.facts import Attributes, Facts
from l2norm.graph.match.norms import DIFFERENT_NORMS, MAX_FACTORS, Flawed, Norm
from l2norm.graph.match.reasons import MismatchError, other_formula, other_order
from l2norm.graph.match.rules import FLOAT_TYPES, Step, Tracer
from l2norm.graph.match.scales import Match, is_normal
from l2norm.graph.nodes import CASTS, attributes_from, count_readers, made_by, naming, stash_type

_FACTOR_PER_ROW = "each row's norm has a factor of its own, so one node would add work"


class _Product(NamedTuple):
    """x * factors / divisor."""

    x: ir.Value
    factors: tuple[ir.Value, ...] = ()
    divisor: float = 1.0


def as_float32(epsilon: float) -> float:
    """The shortest decimal that gives the same float32."""
    with np.errstate(over="ignore"):
        stored = np.float32(epsilon)
    if not math.isclose(stored, epsilon, rel_tol=1e-6) or not math.isfinite(stored):
        raise MismatchError(f"the epsilon {epsilon:g} does not fit in a float32 attribute")
    return float(str(stored))


def stored_epsilons(norm: Norm, stash: ir.DataType) -> list[float]:
    """A norm's epsilons as attributes, without the zero guard of our own fallback."""
    if (
        norm.min_norm in (2.0 ** ZERO_GUARD_LOG2[stash], NARROWED_ZERO_GUARD)
        and not norm.norm_epsilon
    ):
        norm = replace(norm, min_norm=0.0)
    return list(map(as_float32, norm.epsilons))


class Matcher:
    """Finds the last node of each chain. Give it the nodes in topological order."""

    def __init__(self, facts: Facts, tracer: Tracer, trainable: bool) -> None:
        self.refusals: dict[ir.Node, str] = {}
        self._facts = facts
        self._tracer = tracer
        self._trainable = trainable
        self.normalised: dict[ir.Value | None, Match | None] = {}
        self._may_be_scale: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._count_readers = cache(count_readers)

    def match(self, node: ir.Node, step: Step) -> Match | None:
        """What can replace a standard node. A near miss goes into `refusals`."""
        match = None
        try:
            match = self._match(node, step)
        except MismatchError as mismatch:
            self.refusals[node] = str(mismatch)
        except ArithmeticError:
            self.refusals[node] = "its constants are out of range"
        self.normalised[step.output] = match or self._passed_on(step)
        if match and self._facts[match.x].is_normalised_at_load:
            self.refusals[node] = "its input is a constant, which runtimes normalise once at load"
            return None
        return match

    def _passed_on(self, step: Step) -> Match | None:
        """Carry a match through a node that does nothing, so that a later scale can join it."""
        if step.op_type != "Identity" and step.op_type not in CASTS:
            return None
        match = self._read_only_by(step, step.inputs[0])
        return match if match and match.dtype == self._facts[step.output].dtype else None

    def _read_only_by(self, step: Step, y: ir.Value | None) -> Match | None:
        """The match that gives y, if no other node needs y's values."""
        match = self.normalised.get(y)
        if match is None or y is None or y.graph is not step.output.graph:
            return None
        if self._facts[match.x].is_normalised_at_load:
            return None
        return match if self._count_readers(y) == 1 else None

    def note_existing(self, node: ir.Node, values: Attributes) -> None:
        """Record one of our nodes, so that a scale that follows it can be fused into it."""
        x, y = node.inputs[0], node.outputs[0]
        layout, dtype = self._tracer.view(x).layout, self._facts[y].dtype
        with naming(node):
            attributes = attributes_from(node.op_type, values)
            if layout.has_rank and not layout.x.is_rank_doubtful:
                spec.axis_span(attributes.axes, len(layout.axes))
        self.normalised[y] = None
        if x is not None and dtype is not None and dtype in FLOAT_TYPES:
            stash = ir.DataType(values.get("stash_type", stash_type(dtype)))
            self.normalised[y] = Match(x, attributes, dtype, stash, layout, style_of(node))

    def _match(self, node: ir.Node, step: Step) -> Match | None:
        operands = [value for value in step.inputs if value is not None]
        if step.op_type == "LpNormalization":
            order, axis = step.attributes.get("p", 2), step.attributes.get("axis", -1)
            return self._single_node(step, operands[0], order, axis)
        if step.op_type == "Normalizer":
            order = {"L1": 1, "L2": 2}.get(step.attributes.get("norm", "MAX"), "inf")
            return self._single_node(step, operands[0], order, -1)
        if step.op_type not in ("Mul", "Div") and (step.op_type, len(operands)) != ("Einsum", 2):
            self._tracer.trace(step)
            return None
        a, b = operands
        orders = [(a, b)] if step.op_type == "Div" else [(a, b), (b, a)]
        for rule in (self._take_in_scale, self._divide_by_own_norm):
            for first, second in orders:
                if match := rule(step, first, second):
                    return match
        self._tracer.trace(step)
        self._note_other_numerator(node, step)
        return None

    def _single_node(self, step: Step, x: ir.Value, order: object, axis: int) -> Match:
        if order != 2:
            raise MismatchError(other_order(order))
        layout, summed = self._tracer.view(x).layout.reduce([axis], keep=True)
        norm = Norm(layout, summed, -1, from_end=axis < 0, style=Style.IS_ONE_OPERATOR)
        return self._site(step, _Product(x), norm)

    def _take_in_scale(self, step: Step, y: ir.Value, scale: ir.Value) -> Match | None:
        """`y * scale` or `y / scale`, where y is normalised and nothing else reads it."""
        match = self._read_only_by(step, y)
        if match is None or match.other_factors or step.op_type == "Einsum":
            return None
        style = match.style & ~Style.SCALES_THE_NORM
        if step.op_type == "Div":
            scaled = match.times_constant(scale, self._facts, exponent=-1)
        else:
            scaled, style = match.times(scale, self._facts), style | Style.SCALES_BY_MUL
        return replace(scaled, style=style, absorbed=y) if scaled else None

    def _divide_by_own_norm(self, step: Step, numerator: ir.Value, other: ir.Value) -> Match | None:
        form = self._tracer.forms.get(other)
        if not isinstance(form, Norm | Flawed):
            return None
        for product in self._products(_Product(numerator), MAX_FACTORS - 1):
            if self._tracer.source(product.x) is not form.layout.x:
                continue
            if isinstance(form, Flawed):
                raise MismatchError(form.reason)
            for factor in form.factors:
                for misjudged in self._may_be_scale.pop(factor, ()):
                    self.refusals.pop(misjudged, None)
            if step.op_type == "Einsum":
                form = self._tracer.as_factor(step, other)
            return self._site(step, product, form.power(-1) if step.op_type == "Div" else form)
        return None

    def _products(self, product: _Product, depth: int) -> Iterator[_Product]:
        """The ways to write a numerator as a tensor times factors, as in `scale * x / norm`."""
        yield product
        node = made_by(product.x, "Mul", "Div")
        if node is None or not depth:
            return
        a, b = (value for value in node.inputs if value is not None)
        inner, divisor = [], self._facts[b].fill if node.op_type == "Div" else None
        if node.op_type == "Mul" and self._tracer.source(a) is not self._tracer.source(b):
            inner = [
                product._replace(x=x, factors=(factor, *product.factors))
                for x, factor in ((a, b), (b, a))
            ]
        elif divisor and self._tracer.view(a).layout.contains(self._facts[b].shape):
            inner = [product._replace(x=a, divisor=product.divisor * divisor)]
        for candidate in inner:
            yield from self._products(candidate, depth - 1)

    def _note_other_numerator(self, node: ir.Node, step: Step) -> None:
        """List `a / norm(x)` as left unfused, unless `a` turns out to be a scale."""
        form = self._tracer.forms.get(step.output)
        factors = form.factors if isinstance(form, Norm) else ()
        if (
            len(factors) == 1
            and factors[0] in step.inputs
            and not self._facts[factors[0]].is_constant
        ):
            self.refusals[node] = other_formula("the norm is that of another tensor")
            self._may_be_scale[factors[0]].append(node)
        divisor = self._tracer.forms.get(step.inputs[1]) if step.op_type == "Div" else None
        if isinstance(divisor, Flawed) and divisor.reason == DIFFERENT_NORMS:
            self.refusals[node] = DIFFERENT_NORMS

    def _site(self, step: Step, numerator: _Product, norm: Norm) -> Match:
        if norm.exponent != -1:
            cause = f"it multiplies by the norm to the power {norm.exponent:g}"
            raise MismatchError(other_formula(cause))
        x, layout = numerator.x, self._tracer.view(numerator.x).layout
        span = layout.normalised_span(norm.layout, norm.summed)
        dtype = self._facts[x].dtype or self._facts[step.output].dtype
        is_cast = step.op_type == "Normalizer" and dtype != ir.DataType.FLOAT
        if is_cast:
            dtype = ir.DataType.FLOAT  # which is what it gives for any input
        if dtype is None or dtype not in FLOAT_TYPES:
            raise MismatchError(f"its type is {dtype or 'unknown'}, which the operator lacks")
        if norm.replaces_zero and self._trainable:
            raise MismatchError("its Where gives a zero row another gradient than the operator's")
        if not is_normal(coefficient := norm.coefficient / numerator.divisor, dtype):
            raise MismatchError(f"its scale {coefficient:g} does not fit its type")
        stash = stash_type(ir.DataType.DOUBLE if norm.in_double else dtype)
        axes = layout.spell(span, norm.from_end)
        attributes = spec.Attributes(axes, *stored_epsilons(norm, stash))
        style = norm.style
        if step.op_type == "Mul":
            style |= Style.MULTIPLIES_BY_INVERSE
        if norm.in_double and dtype == ir.DataType.FLOAT:
            style |= Style.NARROWS_THE_NORM
        if numerator.factors:
            style |= Style.SCALES_BY_MUL
        elif norm.factors or norm.coefficient != 1:
            style |= Style.SCALES_THE_NORM
        match = Match(x, attributes, dtype, stash, layout, style, coefficient)
        match = replace(match, is_cast=is_cast, reduction=norm.reduction)
        for factor in (*norm.factors, *numerator.factors):
            scaled = match.times(factor, self._facts)
            if not scaled and self._is_cheaper_on_norm(factor, norm, match):
                raise MismatchError(_FACTOR_PER_ROW)
            match = scaled or replace(match, other_factors=(*match.other_factors, factor))
        return match

    def _is_cheaper_on_norm(self, factor: ir.Value, norm: Norm, match: Match) -> bool:
        """Whether the factor has one value a row, and would cost another pass after our node."""
        shape, rank = self._facts[factor].shape, len(match.layout.axes)
        if factor not in norm.factors or any(axis.is_repeated for axis in norm.layout.axes):
            return False
        if shape is None or self._trainable or self._facts[match.x].is_normalised_at_load:
            return False
        sizes = (1,) * max(rank, *(-axis for axis in match.attributes.axes)) + tuple(shape)
        return all(sizes[axis - rank * (axis >= 0)] == 1 for axis in match.attributes.axes)
