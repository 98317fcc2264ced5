"""Finding the part of the original that each of our nodes may have replaced.

This knows no formula. It looks for any tensor that is multiplied or divided by something reduced
from itself, and for any sum of products that such a factor has a part in. It pairs by the values
that flow in, since names differ between exports.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import CASTS, MOVES, all_nodes, origins, reads_only_shape
from l2norm.verify.excerpts import Sampler, ancestry, is_constant, reads
from l2norm.verify.measure import relative_error

FORWARD = (spec.FORWARD, spec.SCALED_FORWARD, spec.COSINE)
_WHOLE = {spec.FORWARD, spec.SCALED_FORWARD, "LpNormalization", "Normalizer"}
_DOTS = {spec.COSINE, "Einsum", "MatMul", "ReduceSum"}
_COPIES = {*MOVES, "Abs", "Neg"}
_AFTER_QUOTIENT = {*CASTS, "Div", "Expand", "Identity", "Mul", "Tile"}
# How far to look: along a line of copies or scales, among factors, and behind a divisor.
_LINE, _FACTORS, _DIVISOR = 8, 32, 96
_ATTEMPTS = 64
_SAME_TENSOR = 1e-3
_SAME_SCALE = 1e-5  # Both parts then get one of the two, so this much of a fault would be hidden.

_Twins = list[tuple[ir.Value, ir.Value]]


@dataclass(frozen=True)
class Part:
    """The nodes that lead from one or two roots to `end`."""

    roots: tuple[ir.Value, ...]
    end: ir.Value

    @cached_property
    def nodes(self) -> list[ir.Node]:
        inside, nodes = set(self.roots), []
        for node in ancestry([self.end], inside)[0]:
            if not inside.isdisjoint(reads(node)):
                nodes.append(node)
                inside.update(node.outputs)
        return nodes

    @cached_property
    def others(self) -> list[ir.Value]:
        """Whatever else they read: epsilons, axes, shapes and scales."""
        values = dict.fromkeys(value for node in self.nodes for value in reads(node))
        return [v for v in values if v not in self.roots and v.producer() not in self.nodes]

    @property
    def inputs(self) -> list[ir.Value]:
        return [*self.roots, *self.others]


class Candidate:
    """A node that may be a normalisation or a dot product, with where that may begin and end."""

    def __init__(self, node: ir.Node, *sides: list[ir.Value]) -> None:
        self.node, self.operands, self.is_dot = node, sides, len(sides) == 2
        following = {*_AFTER_QUOTIENT, *(MOVES if self.is_dot else ())}
        self.ends = list(islice(_passed_to(node.outputs[0], following), _LINE))

    @cached_property
    def sides(self) -> list[list[ir.Value]]:
        """Exporters fold a constant table in ways of their own, so it counts as part of the dot."""
        variable = [side for side in self.operands if self.is_dot and not is_constant(side[0])]
        return variable or list(self.operands)

    @property
    def inputs(self) -> list[ir.Value]:
        widest = Part(tuple(root for side in self.sides for root in side[-1:]), self.ends[-1])
        return [*(root for side in self.sides for root in side), *widest.others]


@dataclass(frozen=True)
class Pair:
    ours: Part
    theirs: Part
    # Our part's roots, and its other inputs that are not constant -> the same tensor in theirs.
    shared: dict[ir.Value, ir.Value | None]


def candidates(model: ir.Model, original: ir.Model | None) -> tuple[list[Candidate], ...]:
    """What may have been rewritten in the model, and what it may stand for in the original."""
    ours = [
        Candidate(node, *(_copied_from(x) for x in node.inputs[: 1 + (node.op_type in _DOTS)]))
        for node in all_nodes(model)
        if node.op_type in FORWARD and node.inputs and all(node.inputs)
    ]
    if original is None:
        return ours, []
    theirs = [Candidate(n, _copied_from(x)) for n in all_nodes(original) if (x := _normalised(n))]
    if any(candidate.node.op_type == spec.SCALED_FORWARD for candidate in ours):
        # A tensor that was normalised twice now has one quotient, which a scale shares with others.
        theirs += [
            Candidate(reader, *quotient.operands)
            for quotient in theirs
            for reader in quotient.ends[-1].consumers()
            if reader.op_type in ("Div", "Mul") and reader.graph is quotient.node.graph
        ]
    our_dots, their_dots = _dots(model), _dots(original)
    for unchanged in our_dots.keys() & their_dots.keys():
        if our_dots.pop(unchanged).node.op_type != spec.COSINE:
            del their_dots[unchanged]
    # A dot product is rewritten to our node, or from a ReduceSum.
    if any(dot.node.op_type == "ReduceSum" for dot in their_dots.values()):
        standard = (dot.node for dot in our_dots.values() if dot.node.op_type != spec.COSINE)
        ours += [Candidate(node, *map(_before_normalising, _operands(node))) for node in standard]
    if any(candidate.is_dot for candidate in ours):
        theirs += their_dots.values()
    return ours, theirs if ours else []


def _normalised(node: ir.Node | None) -> ir.Value | None:
    """The tensor that the node may divide by its own norm."""
    operands = list(filter(None, node.inputs)) if node else []
    if node and node.op_type in _WHOLE:
        return operands[0]
    if node and node.op_type in ("Div", "Einsum", "Mul") and len(operands) == 2:
        for numerator, divisor in [operands, operands[::-1]][: 1 + (node.op_type != "Div")]:
            reduced = _reduced_into(divisor)
            if x := next((value for value in _factors(numerator) if value in reduced), None):
                return x
    return None


def _dots(model: ir.Model) -> dict[tuple[str | None, ...], Candidate]:
    """Each sum of products in which a norm has a part, by its operator and its tensors' names."""
    found = {}
    for node in all_nodes(model):
        if node.op_type in _DOTS and len(operands := _operands(node)) == 2:
            # A divisor can lie between the product and its sum, so either side may be any factor.
            is_sum = node.op_type == "ReduceSum"
            dot = Candidate(node, *(_factors(node.inputs[0] if is_sum else x) for x in operands))
            factors = {*dot.operands[0], *dot.operands[1]}
            steps = [step for value in (*factors, *dot.ends[1:]) if (step := value.producer())]
            beside = {v for s in steps if s.op_type in ("Div", "Mul") for v in s.inputs if v}
            if any(step.op_type in {*_WHOLE, spec.COSINE} for step in (node, *steps)) or any(
                factors & _reduced_into(value) for value in beside.difference(dot.ends)
            ):
                found[(node.op_type, *(value.name for value in (*operands, *node.outputs)))] = dot
    return found


def _operands(dot: ir.Node) -> list[ir.Value]:
    if dot.op_type != "ReduceSum":
        return list(filter(None, dot.inputs))
    steps = (value.producer() for value in _factors(dot.inputs[0]))
    return next((_operands(step) for step in steps if step and step.op_type == "Mul"), [])


def _before_normalising(value: ir.Value) -> list[ir.Value]:
    after = _copied_from(value)
    return [*_copied_from(_normalised(after[-1].producer())), *after]


def _copied_from(value: ir.Value | None) -> list[ir.Value]:
    return origins(value, *_COPIES)[:_LINE]


def _passed_to(value: ir.Value, op_types: Collection[str]) -> Iterator[ir.Value]:
    yield value
    readers = [use.node for use in value.uses() if not reads_only_shape(use.node)]
    if len(readers) == 1 and not value.is_graph_output():
        (reader,) = readers
        if reader.graph is value.graph and reader.op_type in op_types:
            yield from _passed_to(reader.outputs[0], op_types)


def _factors(value: ir.Value | None) -> list[ir.Value]:
    """The value, and what it is a copy or a multiple of, nearest first."""
    found = [value] if value else []
    for factor in islice(found, _FACTORS):
        if (node := factor.producer()) and node.op_type in {*_COPIES, *_WHOLE, "Div", "Mul"}:
            found += filter(None, node.inputs[: 2 if node.op_type == "Mul" else 1])
    return list(dict.fromkeys(found))


def _reduced_into(divisor: ir.Value) -> set[ir.Value]:
    """The values near by from which a reduction leads to the divisor."""
    found = [(divisor, False)]
    for value, is_reduced in islice(found, _DIVISOR):
        node = value.producer()
        if node is None or reads_only_shape(node) or node.op_type in ("Conv", "Gemm"):
            continue
        reduces = is_reduced or node.op_type.startswith(("Reduce", "Einsum", "MatMul"))
        operands = node.inputs[:1] if node.op_type in _COPIES else node.inputs
        found += [step for v in operands if v and (step := (v, reduces)) not in found]
    return {value for value, is_reduced in found if is_reduced}


def _unlikeness(twins: tuple[ir.Value, ir.Value]) -> tuple[bool, bool]:
    """Equal tensors may lie on both sides of a step that changed nothing on these inputs."""
    a, b = (getattr(value.producer(), "op_type", None) for value in twins)
    return twins[0].name != twins[1].name, a != b


def pairings(
    node: Candidate, ours: Sampler, others: list[Candidate], theirs: Sampler
) -> Iterator[tuple[Candidate, Pair]]:
    """The ways in which the node may stand for one of the others. If names tell, only by those."""

    def is_same(value: ir.Value, other: ir.Value, limit: float = _SAME_TENSOR) -> bool:
        a, b = ours.arrays.get(value), theirs.arrays.get(other)
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
            return False
        return all(relative_error(a.flat[:count], b.flat[:count]) <= limit for count in (16, None))

    def is_namesake(value: ir.Value, other: ir.Value) -> bool:
        shapes = np.shape(ours.arrays[value]), np.shape(theirs.arrays.get(other, []))
        return value.name == other.name and shapes[0] == shapes[1]

    def pair(roots: dict[ir.Value, ir.Value], end: ir.Value, their_end: ir.Value) -> Pair:
        part, other = Part(tuple(roots), end), Part(tuple(roots.values()), their_end)
        ours.take(part.others)
        theirs.take(other.others)
        variable = [value for value in other.others if not is_constant(value)]
        shared = {
            value: next((twin for twin in variable if is_same(value, twin, _SAME_SCALE)), None)
            for value in part.others
            if not is_constant(value)
        }
        return Pair(part, other, {**roots, **shared})

    place = ours.place(node.ends[0])
    floats = [
        [value for value in side if np.asarray(ours.arrays.get(value)).dtype.kind == "f"]
        for side in node.sides
    ]

    def search(
        matches: Callable[[ir.Value, ir.Value], bool], ends: Callable[[Candidate], _Twins]
    ) -> Iterator[tuple[Candidate, Pair]]:
        for other in others:
            is_alike = other.is_dot == node.is_dot and (last := ends(other))
            if not is_alike or theirs.place(other.ends[0]) != place:
                continue
            pool = list(dict.fromkeys(root for side in other.sides for root in side))
            sides = [[t for t in product(side, pool) if matches(*t)] for side in floats]
            likeliest = [sorted(side, key=_unlikeness)[: 1 + 2 * node.is_dot] for side in sides]
            for twins in product(*likeliest):
                roots = dict(twins)  # Both sides may have one root, but then in both models.
                if len(set(twins)) == len(roots) == len(set(roots.values())):
                    yield from ((other, pair(roots, *both)) for both in last)

    def named(other: Candidate) -> _Twins:
        """The ends of one name, after the nearer ones that lie equally far before them."""
        for (i, end), (j, twin) in product(enumerate(node.ends), enumerate(other.ends)):
            if end.name == twin.name:
                return list(
                    zip(node.ends[max(i - j, 0) :], other.ends[max(j - i, 0) : j + 1], strict=False)
                )
        return []

    # An earlier fault changes the values that flow in. The names of the roots then still tell.
    for found in (
        search(is_same, named),
        search(is_namesake, named),
        search(is_same, lambda other: list(product(node.ends, other.ends))),
    ):
        if first := next(found, None):
            yield first
            yield from islice(found, _ATTEMPTS)
            if not node.is_dot:  # In another export, a dot's name may be that of a sum of squares.
                return
