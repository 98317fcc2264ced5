"""Finding the part of the original that each of our nodes may have replaced.

This knows no formula. It looks for any tensor that is multiplied or divided by something reduced
from itself, and for any sum of products that such a factor has a part in.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import CASTS, MOVES, all_nodes, origins, reads_only_shape
from l2norm.verify.excerpts import ancestry, depth, is_constant, reads

FORWARD = (spec.FORWARD, spec.SCALED_FORWARD, *spec.COSINES)
_WHOLE = {spec.FORWARD, spec.SCALED_FORWARD, "LpNormalization", "Normalizer"}
_DOTS = {*spec.COSINES, "Einsum", "Gemm", "MatMul", "ReduceSum"}
_COPIES = {*MOVES, "Abs", "Neg", "Slice"}
_AFTER_QUOTIENT = {*CASTS, "Div", "Expand", "Identity", "Mul", "Tile"}
# How far to look: along a line of copies or scales, among factors, and behind a divisor.
_LINE, _FACTORS, _DIVISOR = 8, 32, 96


@dataclass(frozen=True)
class Part:
    """The nodes that lead from one or two roots to `end`."""

    roots: tuple[ir.Value, ...]
    end: ir.Value

    @cached_property
    def nodes(self) -> list[ir.Node]:
        inside, nodes = set(self.roots), []
        # Nothing that is less deep than the roots comes from them, so the walk can stop there.
        least = min(map(depth, self.roots), default=math.inf)
        for node in ancestry([self.end], lambda v: v in self.roots or depth(v) < least)[0]:
            if not inside.isdisjoint(reads(node)):
                nodes.append(node)
                inside.update(node.outputs)
        return nodes

    @cached_property
    def others(self) -> list[ir.Value]:
        """Whatever else they read that is not constant, such as shapes and scales."""
        inside = {*self.roots, *(value for node in self.nodes for value in node.outputs)}
        values = dict.fromkeys(value for node in self.nodes for value in reads(node))
        return [value for value in values if value not in inside and not is_constant(value)]

    @property
    def inputs(self) -> list[ir.Value]:
        return [*self.roots, *self.others]


class Candidate:
    """A node that may be a normalisation or a dot product, with where that may begin and end."""

    def __init__(self, node: ir.Node, *sides: list[ir.Value]) -> None:
        self.node, self.operands, self.is_dot = node, sides, len(sides) == 2
        following = {*_AFTER_QUOTIENT, *({*MOVES, "Clip"} if self.is_dot else {"Transpose"})}
        self.ends = list(islice(_passed_to(node.outputs[0], following), _LINE))

    def may_stand_for(self, other: "Candidate") -> bool:
        is_matmul = self.node.op_type == "MatMul"
        return other.node.op_type == "ReduceSum" if is_matmul else self.is_dot == other.is_dot

    @cached_property
    def sides(self) -> list[list[ir.Value]]:
        """Exporters fold a constant table in ways of their own, so it counts as part of the dot."""
        variable = [side for side in self.operands if self.is_dot and not is_constant(side[0])]
        return variable or list(self.operands)

    @property
    def inputs(self) -> list[ir.Value]:
        variable = ([root for root in side if not is_constant(root)] for side in self.sides)
        widest = Part(tuple(side[-1] for side in variable if side), self.ends[-1])
        return [*(root for side in self.sides for root in side), *widest.others]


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
        if our_dots.pop(unchanged).node.op_type not in spec.COSINES:
            del their_dots[unchanged]
    # Stored files and trainable exports compare all pairs with a MatMul, in place of a ReduceSum.
    if any(dot.node.op_type == "ReduceSum" for dot in their_dots.values()):
        products = (dot.node for dot in our_dots.values() if dot.node.op_type == "MatMul")
        ours += [Candidate(node, *map(_before_normalising, _operands(node))) for node in products]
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
            if any(step.op_type in {*_WHOLE, *spec.COSINES} for step in (node, *steps)) or any(
                factors & _reduced_into(value) for value in beside.difference(dot.ends)
            ):
                found[(node.op_type, *(value.name for value in (*operands, *node.outputs)))] = dot
    return found


def _operands(dot: ir.Node) -> list[ir.Value]:
    if dot.op_type != "ReduceSum":
        return list(filter(None, dot.inputs[: 2 if dot.op_type == "Gemm" else None]))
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


def _is_layer(node: ir.Node) -> bool:
    """A Gemm without a weight may be the outer product of two sets of norms."""
    has_weight = any(map(is_constant, filter(None, node.inputs[:2])))
    return node.op_type == "Conv" or (node.op_type == "Gemm" and has_weight)


def _reduced_into(divisor: ir.Value) -> set[ir.Value]:
    """The values near by from which a reduction leads to the divisor."""
    found = [(divisor, False)]
    for value, is_reduced in islice(found, _DIVISOR):
        node = value.producer()
        if node is None or reads_only_shape(node) or _is_layer(node):
            continue
        reduces = is_reduced or node.op_type.startswith(("Reduce", "Einsum", "MatMul"))
        operands = node.inputs[:1] if node.op_type in _COPIES else node.inputs
        found += [step for v in operands if v and (step := (v, reduces)) not in found]
    return {value for value, is_reduced in found if is_reduced}
