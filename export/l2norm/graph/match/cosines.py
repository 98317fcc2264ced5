"""Finds dot products of normalised tensors. Each becomes one of the two cosine operators."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Style
from l2norm.graph.match.dots import (
    DOTS,
    Dot,
    Labels,
    Operand,
    labelled,
    product_labels,
    read_dot,
    sources,
)
from l2norm.graph.match.facts import Facts
from l2norm.graph.match.matcher import as_float32, stored_epsilons
from l2norm.graph.match.monomials import Clamped, Denominator, Monomial, MonomialReader
from l2norm.graph.match.norms import Norm
from l2norm.graph.match.pairing import Pairer, Pairing
from l2norm.graph.match.reasons import MismatchError
from l2norm.graph.match.rules import FLOAT_TYPES, Tracer
from l2norm.graph.match.scales import Match
from l2norm.graph.match.tables import has_unit_rows
from l2norm.graph.nodes import CASTS, count_readers, in_order, made_by, stash_type

_OF_A_NORM = (
    Style.STORES_SQUARES
    | Style.SQUARES_BY_MUL
    | Style.IS_ONE_OPERATOR
    | Style.MULTIPLIES_BY_INVERSE
)
_SMALLEST_HALF = 2.0**-24
_Epsilons = tuple[float, float, float]


@dataclass(frozen=True)
class Cosine:
    """A node's output is this operator's, with its axes in the order of `result`."""

    op_type: str  # one of `spec.COSINES`, or for training a MatMul of normalised rows
    pairing: Pairing
    result: Labels
    attributes: spec.ProductAttributes = field(default_factory=spec.PairwiseAttributes)
    stash: ir.DataType = ir.DataType.FLOAT
    style: Style = Style.PLAIN


class _Side(NamedTuple):
    """An operand from before it was normalised, and how that was done."""

    sources: list[Operand]
    epsilons: _Epsilons
    stash: ir.DataType
    style: Style
    from_end: bool | None


class _Formula(NamedTuple):
    """A dot product of two normalised sides."""

    dot: Dot
    a: _Side
    b: _Side
    min_product: float
    norms_after: int  # how many of the two divisions come after the sum


class CosineFinder:
    """Runs once the matcher has seen the whole model."""

    def __init__(
        self,
        facts: Facts,
        tracer: Tracer,
        normalised: Mapping[ir.Value | None, Match | None],
        trainable: bool,
    ) -> None:
        self._facts = facts
        self._tracer = tracer
        self._normalised = normalised
        self._trainable = trainable

    def find(self, graph: ir.Graph) -> Iterator[tuple[ir.Node, Cosine]]:
        """Search the graph backwards, so as to meet the last node of each formula first."""
        done: set[ir.Node] = set()
        for node in reversed(list(in_order(graph))):
            if not node.outputs or node in done:
                continue
            end = node.outputs[0]
            if made_by(end, *DOTS, *CASTS, "Clip") or end in self._tracer.forms:
                with suppress(MismatchError, ArithmeticError):
                    if plan := self._at(node, done):
                        yield node, plan

    def _at(self, last: ir.Node, done: set[ir.Node]) -> Cosine | None:
        facts, end = self._facts, last.outputs[0]
        unclipped = end if self._trainable else self._before_clipping(end)
        outer = MonomialReader(facts, self._tracer, DOTS).read(unclipped)
        total = made_by(outer.tensors[0], *DOTS) if len(outer.tensors) == 1 else None
        if total is None or total in done or total.inputs[0] is None:
            return None
        inner, operands = Monomial(), [value for value in total.inputs if value is not None]
        if total.op_type == "ReduceSum":
            inner = MonomialReader(facts, self._tracer).read(total.inputs[0])
            operands = inner.tensors
        dot = read_dot(total, operands, facts)
        if dot is None or not dot.summed or facts[end].is_constant:
            return None
        values = [end, total.inputs[0], dot.a.value, dot.b.value]
        # A constant of one element may still add axes.
        ranks = [len(facts[value].shape or ()) for value in values]
        if ranks[0] != len(dot.result) or ranks[1] > max(ranks[2:]):
            return None
        if not {facts[value].dtype for value in values} <= FLOAT_TYPES:
            return None
        if _are_read_elsewhere({total, *inner.nodes, *outer.nodes} - {last}):
            return None
        plan = None
        if self._trainable:
            plan = self._for_training(dot) if last is total and _is_bare(inner) else None
        elif formula := self._formula(dot, outer, inner, total):
            plan = self._node_for(formula, self._computed_type(values))
        if plan:
            done.update((total, *outer.nodes))
        return plan

    def _before_clipping(self, end: ir.Value) -> ir.Value:
        """Our nodes keep to [-1, 1], so they need no Clip to that range."""
        clip = made_by(end, "Clip")
        bounds = [self._facts[bound].fill for bound in clip.inputs[1:]] if clip else []
        return (clip.inputs[0] or end) if clip and bounds == [-1, 1] else end

    def _computed_type(self, values: Sequence[ir.Value]) -> ir.DataType:
        """The widest type in the sum. A 16-bit sum that is then widened keeps its precision."""
        end, *summed = (self._facts[value].dtype or ir.DataType.FLOAT for value in values)
        widest = max(summed, key=lambda dtype: dtype.bitwidth)
        return ir.DataType.FLOAT if widest.bitwidth == 16 < end.bitwidth else widest

    def _for_training(self, dot: Dot) -> Cosine | None:
        """The cosine operators have no gradient, so all pairs of normalised rows take a MatMul."""
        facts, dtype = self._facts, self._facts[dot.a.value].dtype
        a, b = (
            [x for x in sources(operand, dot, facts) if facts[x.value].dtype == dtype]
            for operand in (dot.a, dot.b)
        )
        is_unit = any(self._normalised.get(side[-1].value) for side in (a, b))
        if not (dtype and is_unit and self._stores_all_pairs(dot)):
            return None
        pairing = Pairer(dot, a, b, dtype, facts).as_matrices()
        return pairing and Cosine("MatMul", pairing._replace(dtype=dtype), dot.result)

    def _stores_all_pairs(self, dot: Dot) -> bool:
        a, b = ([*sources(operand, dot, self._facts)][-1].axes for operand in (dot.a, dot.b))
        return dot.is_broadcast and bool(a - b and b - a)

    # The formula

    def _formula(
        self, dot: Dot, outer: Monomial, inner: Monomial, total: ir.Node
    ) -> _Formula | None:
        whole, min_product = outer * inner, 0.0
        for key, power in whole.powers.items():
            if isinstance(key, Clamped) and power == -1 and not min_product:
                min_product = as_float32(key.least)
                whole *= Monomial(powers={key: 1, **dict.fromkeys(key.denominators, -1)})
        divisors = {key for key in whole.powers if not isinstance(key, ir.Value)}
        if not math.isclose(whole.coefficient, 1, rel_tol=1e-9):
            return None
        ends = {total, *whole.nodes}
        if any(self._tracer.is_needed_beyond(norm.reduction, ends) for norm in whole.norms):
            return None
        rank = max(len(dot.a.labels), len(dot.b.labels))
        placed = [(norm, dot.result) for norm in outer.norms]
        placed += [(norm, product_labels(rank)) for norm in inner.norms]
        found: list[_Side | None] = []
        for operand in (dot.a, dot.b):
            path = list(sources(operand, dot, self._facts))
            key = next((k for k in divisors if self._is_norm_of(k, path, dot, placed)), None)
            if key is not None and whole.powers[key] == -1:
                divisors.remove(key)
                found.append(self._divided(path, key, whole.norms))
            else:
                found.append(self._normalised_first(path, dot))
        a = found[0] or self._normalised_by_exporter(dot.a, found[1], dot)
        b = found[1] or self._normalised_by_exporter(dot.b, found[0], dot)
        if a is None or b is None or divisors:
            return None
        return _Formula(dot, a, b, min_product, len(outer.norms))

    def _normalised_first(self, path: list[Operand], dot: Dot) -> _Side | None:
        y = path[-1]
        match = self._normalised.get(y.value)
        if match is None or not match.is_plain:
            return None
        if len(self._facts[match.x].shape or ()) != len(y.labels):
            return None
        x = labelled(match.x, y.labels, self._facts)
        if {x.labels[axis] for axis in match.attributes.axes} & x.axes != dot.summed:
            return None
        # Taking a norm a second time pays only if it saves a tensor of all pairs.
        is_shared = any(count_readers(operand.value) > 1 for operand in path)
        if is_shared and not self._stores_all_pairs(dot):
            return None
        earlier, from_end = list(sources(x, dot, self._facts)), max(match.attributes.axes) < 0
        return _Side(earlier, match.attributes.epsilons, match.stash, match.style, from_end)

    def _normalised_by_exporter(self, x: Operand, other: _Side | None, dot: Dot) -> _Side | None:
        """A constant whose rows the other side's formula would leave as they are."""
        path = list(sources(x, dot, self._facts))
        axes = [axis for axis, label in enumerate(path[-1].labels) if label in dot.summed]
        if other is None or not dot.is_broadcast or not axes:
            return None
        is_unit = has_unit_rows(self._facts[path[-1].value], axes, other.epsilons)
        return other._replace(sources=path) if is_unit else None

    def _is_norm_of(
        self, key: Hashable, path: list[Operand], dot: Dot, placed: list[tuple[Norm, Labels]]
    ) -> bool:
        """Whether the key is the operand's norm over the summed axes, in line with its rows."""
        for source in path:
            layout = self._tracer.view(source.value).layout
            if isinstance(key, Denominator) and layout.x is key.x and layout.has_rank:
                named = zip(source.labels, layout.axes, strict=True)
                held = {label: layout.long(a.sources) for label, a in named if label in source.axes}
                summed = {axis for label in dot.summed for axis in held.pop(label, ())}
                return all(
                    set(layout.long(norm.summed)) == summed and _lies_at(norm, labels, held)
                    for norm, labels in placed
                    if Denominator.of(norm) == key
                )
        return False

    def _divided(self, path: list[Operand], key: Hashable, norms: tuple[Norm, ...]) -> _Side:
        norm = next(norm for norm in norms if Denominator.of(norm) == key)
        dtype = ir.DataType.DOUBLE if norm.in_double else self._facts[path[0].value].dtype
        stash = stash_type(dtype)
        epsilons = spec.Attributes((-1,), *stored_epsilons(norm, stash)).epsilons
        return _Side(path, epsilons, stash, norm.style, norm.from_end)

    def _shared_epsilons(self, formula: _Formula) -> _Epsilons | None:
        for side, other in permutations((formula.a, formula.b)):
            # Float16 rounds a tiny clamp to 0, and has no row but zeros that it would change.
            is_half = self._facts[other.sources[0].value].dtype == ir.DataType.FLOAT16
            is_idle = sum(side.epsilons) == side.epsilons[1] <= _SMALLEST_HALF
            if side.epsilons == other.epsilons or (is_half and is_idle and not any(other.epsilons)):
                return side.epsilons
        return None

    # The node

    def _node_for(self, formula: _Formula, computed: ir.DataType) -> Cosine | None:
        dot, a, b, min_product, norms_after = formula
        if (epsilons := self._shared_epsilons(formula)) is None or self._is_best_as_it_is(formula):
            return None
        pairer = Pairer(dot, a.sources, b.sources, computed, self._facts)
        style, stash = a.style & b.style & _OF_A_NORM, max(a.stash, b.stash, stash_type(computed))
        attributes: spec.ProductAttributes
        pairing = pairer.as_matrices()
        if pairing and all(side.operand.is_in_order(side.labels) for side in pairing[:2]):
            if not (dot.is_broadcast or norms_after) and pairer.is_better_as_a_matmul(pairing):
                return None
            attributes = spec.PairwiseAttributes((-1,), *epsilons, min_product)
            style |= Style.MULTIPLIES_A_BY_B if norms_after else Style.PLAIN
            if not dot.is_broadcast:
                style |= Style.IS_AN_EINSUM if dot.op_type == "Einsum" else Style.IS_A_MATMUL
            return Cosine(spec.PAIRWISE, pairing, dot.result, attributes, stash, style)
        if norms_after > 1 or Style.SQUARES_BY_MUL in style:
            style |= Style.MULTIPLIES_A_BY_B
        if Style.IS_ONE_OPERATOR in style and dot.is_broadcast:
            style |= Style.SCALES_BY_MUL
        for pairing in pairer.as_broadcast():
            if axes := self._axes(formula, pairing):
                keepdims = int(len(dot.result) >= len(pairing.a.labels))
                attributes = spec.CosineAttributes(axes, *epsilons, min_product, keepdims)
                style |= Style.RANKS_AGREE
                return Cosine(spec.COSINE, pairing, dot.result, attributes, stash, style)
        return None

    def _is_best_as_it_is(self, formula: _Formula) -> bool:
        """ONNX Runtime normalises and packs the constant table of a matrix product at load."""
        return not formula.dot.is_broadcast and any(
            self._facts[side[0].value].is_normalised_at_load and side[-1].axes - other[-1].axes
            for side, other in permutations((formula.a.sources, formula.b.sources))
        )

    def _axes(self, formula: _Formula, pairing: Pairing) -> tuple[int, ...] | None:
        (a, labels), (b, _), dot = pairing.a, pairing.b, formula.dot
        positions = [axis for axis, label in enumerate(labels) if label in dot.summed]
        span = range(positions[0], positions[-1] + 1)
        if not (a.axes | b.axes).intersection(labels[span.start : span.stop]) <= dot.summed:
            return None
        from_end = span.stop == len(labels)
        if any(self._facts[side.value].is_rank_doubtful for side in (a, b)):
            # The rank may be stale, so the node's axes must not depend on it.
            counted = {dot.from_end, formula.a.from_end, formula.b.from_end}
            if counted not in ({True}, {False}) or {a.labels, b.labels} != {labels}:
                return None
            from_end = bool(dot.from_end)
        return tuple(axis - len(labels) * from_end for axis in span)


def _lies_at(norm: Norm, labels: Labels, held: Mapping[Hashable, tuple[int, ...]]) -> bool:
    """Whether broadcasting puts each axis of the norm at the label that it has in x."""
    axes = norm.layout.axes
    return len(axes) <= len(labels) and all(
        not axis.is_repeated and norm.layout.long(axis.sources) == held.get(label, ())
        for axis, label in zip(axes[::-1], labels[::-1], strict=False)
    )


def _is_bare(monomial: Monomial) -> bool:
    return monomial.coefficient == 1 and not monomial.norms


def _are_read_elsewhere(nodes: Iterable[ir.Node]) -> bool:
    return any(count_readers(node.outputs[0]) > 1 for node in nodes)
