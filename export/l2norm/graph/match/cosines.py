"""Finds dot products of normalised tensors. They become a CosineSimilarity or a MatMul."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Style
from l2norm.graph.match.dots import (
    Dot,
    Labels,
    Operand,
    is_equivalent,
    labelled,
    product_labels,
    read_dot,
    sources,
)
from l2norm.graph.match.facts import Facts
from l2norm.graph.match.matcher import as_float32, stored_epsilons
from l2norm.graph.match.monomials import Clamped, Denominator, Monomial, read_monomial
from l2norm.graph.match.norms import Norm
from l2norm.graph.match.reasons import MismatchError
from l2norm.graph.match.rules import FLOAT_TYPES, Tracer
from l2norm.graph.match.scales import Match
from l2norm.graph.nodes import CASTS, count_readers, in_order, made_by, stash_type

_DOTS = ("Einsum", "MatMul", "ReduceSum")
_SQUARES = Style.STORES_SQUARES | Style.SQUARES_BY_MUL | Style.IS_ONE_OPERATOR


@dataclass(frozen=True)
class Cosine:
    """A node's output is the cosine similarity of the dot's operands. B is the smaller one."""

    dot: Dot
    attributes: spec.CosineAttributes
    stash: ir.DataType
    style: Style


@dataclass(frozen=True)
class AllPairs:
    """A node's output is a matrix product of the dot's operands."""

    dot: Dot
    # For each operand, a normalisation that was found after its Expand and is still to be done.
    pending: tuple[Match | None, Match | None] = (None, None)


class _Side(NamedTuple):
    """An operand from before it was normalised, and how that was done."""

    operand: Operand
    epsilons: tuple[float, ...]
    stash: ir.DataType
    style: Style
    from_end: bool | None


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

    def find(self, graph: ir.Graph) -> Iterator[tuple[ir.Node, Cosine | AllPairs]]:
        """Search the graph backwards, so as to meet the last node of each formula first."""
        done: set[ir.Node] = set()
        for node in reversed(list(in_order(graph))):
            if not node.outputs or node in done:
                continue
            end = node.outputs[0]
            if made_by(end, *_DOTS, *CASTS) or end in self._tracer.forms:
                with suppress(MismatchError, ArithmeticError):
                    if found := self._at(end, done):
                        yield found

    def _at(self, end: ir.Value, done: set[ir.Node]) -> tuple[ir.Node, Cosine | AllPairs] | None:
        outer = read_monomial(end, self._facts, self._tracer)
        total = made_by(outer.tensors[0], *_DOTS) if len(outer.tensors) == 1 else None
        if total is None or total in done or total.inputs[0] is None:
            return None
        inner, operands = Monomial(), [value for value in total.inputs if value is not None]
        if total.op_type == "ReduceSum":
            inner = read_monomial(total.inputs[0], self._facts, self._tracer)
            operands = inner.tensors
        dot = read_dot(total, operands[0], operands[1], self._facts) if len(operands) == 2 else None
        if dot is None or not dot.summed or _are_read_elsewhere(inner.nodes):
            return None
        # A constant of one element may still add axes.
        ranks = [len(self._facts[value].shape or ()) for value in (end, total.inputs[0], *operands)]
        if ranks[0] != len(dot.result) or ranks[1] > max(ranks[2:]):
            return None
        dtypes = {self._facts[value].dtype for value in operands}
        last = end.producer()
        if last is None or len(dtypes) > 1 or not {*dtypes, self._facts[end].dtype} <= FLOAT_TYPES:
            return None
        if _are_read_elsewhere([node for node in (total, *outer.nodes) if node is not last]):
            return None
        plan: Cosine | AllPairs | None = None
        if not self._trainable:
            plan = self._cosine(dot, outer, inner, total)
        if plan is None and total.op_type == "ReduceSum" and _is_bare(inner * outer):
            is_divided = any(node.outputs[0] in self._tracer.forms for node in end.consumers())
            plan = self._all_pairs(dot, is_divided)
        if plan is None:
            return None
        done.update((total, *outer.nodes))
        return last, plan

    # One node

    def _cosine(self, dot: Dot, outer: Monomial, inner: Monomial, total: ir.Node) -> Cosine | None:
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
        sides = []
        for operand in (dot.a, dot.b):
            key = next((k for k in divisors if self._is_norm_of(k, operand, dot, placed)), None)
            if key is not None and whole.powers[key] == -1:
                divisors.remove(key)
                sides.append(self._divided(operand, key, whole.norms))
            elif side := self._normalised_first(operand, dot):
                sides.append(side)
        if len(sides) < 2 or divisors or sides[0].epsilons != sides[1].epsilons:
            return None
        style = sides[0].style & sides[1].style & _SQUARES | Style.RANKS_AGREE
        if len(outer.norms) > 1 or Style.SQUARES_BY_MUL in style:
            style |= Style.MULTIPLIES_A_BY_B
        if Style.IS_ONE_OPERATOR in style and total.op_type == "ReduceSum":
            style |= Style.SCALES_BY_MUL
        plan = self._node_for(dot, sides, min_product, style)
        # A MatMul with a constant table is at its fastest already: runtimes normalise that at load.
        is_folded = plan and self._facts[plan.dot.a.value].is_constant
        return None if is_folded and total.op_type != "ReduceSum" else plan

    def _normalised_first(self, operand: Operand, dot: Dot) -> _Side | None:
        *_, y = path = list(sources(operand, self._facts))
        match = self._normalised.get(y.value)
        if match is None or not match.is_plain or any(count_readers(o.value) > 1 for o in path):
            return None
        x = self._input_of(match, y)
        if x is None or _normalised_labels(x, match) != dot.summed:
            return None
        *_, origin = sources(x, self._facts)
        from_end = max(match.attributes.axes) < 0
        return _Side(origin, match.attributes.epsilons, match.stash, match.style, from_end)

    def _input_of(self, match: Match, y: Operand) -> Operand | None:
        has_rank = len(self._facts[match.x].shape or ()) == len(y.labels)
        return labelled(match.x, y.labels, self._facts) if has_rank else None

    def _is_norm_of(
        self, key: Hashable, operand: Operand, dot: Dot, placed: list[tuple[Norm, Labels]]
    ) -> bool:
        """Whether the key is the operand's norm over the summed axes, in line with its rows."""
        for source in sources(operand, self._facts) if isinstance(key, Denominator) else ():
            layout = self._tracer.view(source.value).layout
            if isinstance(key, Denominator) and layout.x is key.x and layout.has_rank:
                named = zip(source.labels, layout.axes, strict=True)
                held = {
                    label: layout.long(axis.sources) for label, axis in named if label is not None
                }
                summed = {axis for label in dot.summed for axis in held.pop(label, ())}
                return all(
                    set(layout.long(norm.summed)) == summed and _lies_at(norm, labels, held)
                    for norm, labels in placed
                    if (norm.layout.x, norm.epsilons) == key
                )
        return False

    def _divided(self, operand: Operand, key: Hashable, norms: tuple[Norm, ...]) -> _Side:
        norm = next(norm for norm in norms if (norm.layout.x, norm.epsilons) == key)
        *_, origin = sources(operand, self._facts)
        stash = stash_type(
            ir.DataType.DOUBLE if norm.in_double else self._facts[origin.value].dtype
        )
        return _Side(origin, tuple(stored_epsilons(norm, stash)), stash, norm.style, norm.from_end)

    def _node_for(
        self, dot: Dot, sides: list[_Side], min_product: float, style: Style
    ) -> Cosine | None:
        a, b = sorted(sides, key=lambda side: -len(side.operand.axes))
        own = dot._replace(a=sides[0].operand, b=sides[1].operand)
        if not b.operand.axes <= a.operand.axes or not is_equivalent(dot, own, self._facts):
            return None
        labels = a.operand.labels
        positions = [axis for axis, label in enumerate(labels) if label in dot.summed]
        span = range(positions[0], positions[-1] + 1)
        if not dot.summed.issuperset(set(labels[span.start : span.stop]) - {None}):
            return None
        from_end = span.stop == len(labels)
        if any(self._facts[side.operand.value].is_rank_doubtful for side in sides):
            # The rank may be stale, so the node's axes must not depend on it.
            if (
                labels != b.operand.labels
                or dot.from_end is None
                or {a.from_end, b.from_end} != {dot.from_end}
            ):
                return None
            from_end = dot.from_end
        axes = tuple(axis - len(labels) * from_end for axis in span)
        keepdims = int(len(dot.result) >= len(labels))
        sum_epsilon, min_norm, norm_epsilon = a.epsilons
        return Cosine(
            Dot(a.operand, b.operand, dot.result),
            spec.CosineAttributes(axes, sum_epsilon, min_norm, norm_epsilon, min_product, keepdims),
            max(a.stash, b.stash),
            style,
        )

    # A matrix product

    def _all_pairs(self, dot: Dot, is_divided: bool) -> AllPairs | None:
        """Plan a MatMul for a sum of products that broadcasts rows and involves a norm."""
        (a, first), (b, second) = (self._before_repeating(side, dot) for side in (dot.a, dot.b))
        own = Dot(a, b, dot.result)
        facts = [self._facts[side.value] for side in (a, b)]
        if len(dot.summed) != 1 or not is_equivalent(dot, own, self._facts):
            return None
        if any(fact.is_rank_doubtful for fact in facts) or all(f.is_constant for f in facts):
            return None
        is_unit = first or second or any(self._normalised.get(side.value) for side in (a, b))
        is_crossed = a.axes - b.axes and b.axes - a.axes
        is_table = any(
            fact.is_constant and query.axes == dot.summed < table.axes
            for fact, table, query in ((facts[0], a, b), (facts[1], b, a))
        )
        is_worthwhile = (is_unit or is_divided) and (is_crossed or is_table)
        return AllPairs(own, (first, second)) if is_worthwhile else None

    def _before_repeating(self, operand: Operand, dot: Dot) -> tuple[Operand, Match | None]:
        *_, y = sources(operand, self._facts)
        match = self._normalised.get(y.value)
        x = self._input_of(match, y) if match and match.is_plain else None
        if match is None or x is None or _normalised_labels(x, match) != dot.summed:
            return y, None
        *_, origin = sources(x, self._facts)
        return (y, None) if origin.axes == x.axes else (origin, match)


def _normalised_labels(x: Operand, match: Match) -> set[Hashable]:
    return {x.labels[axis] for axis in match.attributes.axes} - {None}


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
