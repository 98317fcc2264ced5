"""Finding the part of the original that each of our nodes may have replaced.

This knows no formula. It looks for any tensor that is multiplied or divided by something reduced
from itself, and pairs by the values that flow in, since names differ between exports.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.nodes import all_nodes, reads_only_shape
from l2norm.verify.excerpts import Sampler, ancestry, is_constant, reads
from l2norm.verify.measure import relative_error

FORWARD = (spec.FORWARD, spec.SCALED_FORWARD)
_WHOLE = {*FORWARD, "LpNormalization", "Normalizer"}
_COPIES = {"Cast", "CastLike", "Identity"}
_KEEP_NORM = {*_COPIES, "Abs", "Flatten", "Neg", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# How far to look: along a line of copies or scales, and among the values behind a divisor.
_LINE, _DIVISOR = 8, 96
_ATTEMPTS = 64
_SAME_TENSOR = 1e-3
_SAME_SCALE = 1e-5  # Both parts then get one of the two, so this much of a fault would be hidden.

_Ends = list[tuple[ir.Value, ir.Value]]


@dataclass(frozen=True)
class Part:
    """The nodes that lead from `root` to `end`."""

    root: ir.Value
    end: ir.Value

    @cached_property
    def inputs(self) -> list[ir.Value]:
        """The root, then whatever else they read: epsilons, axes, shapes and scales."""
        inside, inputs = {self.root}, {self.root: None}
        for node in ancestry([self.end], inside)[0]:
            if not inside.isdisjoint(values := reads(node)):
                inputs.update((value, None) for value in values if value not in inside)
                inside.update(node.outputs)
        return list(inputs)


class Quotient:
    """A node that may be a normalisation, with each place where that may begin and end."""

    def __init__(self, node: ir.Node, x: ir.Value) -> None:
        self.node = node
        self.roots = list(islice(_copied_from(x), _LINE))
        self.ends = list(islice(_scaled_to(node.outputs[0]), _LINE))
        self.parts = {key: Part(*key) for key in product(self.roots, self.ends)}

    @property
    def inputs(self) -> list[ir.Value]:
        return [value for part in self.parts.values() for value in part.inputs]


@dataclass(frozen=True)
class Pair:
    ours: Part
    theirs: Part
    # Each input of our part that depends on the model's inputs -> the same tensor in theirs.
    shared: dict[ir.Value, ir.Value | None]


def quotients(model: ir.Model) -> Iterator[Quotient]:
    for node in all_nodes(model):
        operands = [value for value in node.inputs if value is not None]
        if node.op_type in _WHOLE:
            yield Quotient(node, operands[0])
        elif node.op_type in ("Div", "Einsum", "Mul") and len(operands) == 2:
            for numerator, divisor in [operands, operands[::-1]][: 1 + (node.op_type != "Div")]:
                reduced = _reduced_into(divisor)
                if x := next((v for v in _factors(numerator) if v in reduced), None):
                    yield Quotient(node, x)
                    break


def _copied_from(value: ir.Value | None) -> Iterator[ir.Value]:
    while value:
        yield value
        node = value.producer()
        value = node.inputs[0] if node and node.op_type in _KEEP_NORM else None


def _scaled_to(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    readers = [use.node for use in value.uses() if not reads_only_shape(use.node)]
    if len(readers) == 1 and not value.is_graph_output():
        (reader,) = readers
        if reader.graph is value.graph and reader.op_type in {*_COPIES, "Div", "Mul"}:
            yield from _scaled_to(reader.outputs[0])


def _factors(value: ir.Value) -> list[ir.Value]:
    """The value, and what it is a copy or a multiple of, nearest first."""
    found = [value]
    for factor in islice(found, 2 * _LINE):
        if (node := factor.producer()) and node.op_type in {*_KEEP_NORM, "Div", "Mul"}:
            found += filter(None, node.inputs[: 2 if node.op_type == "Mul" else 1])
    return found


def _reduced_into(divisor: ir.Value) -> set[ir.Value]:
    """The values near by from which a reduction leads to the divisor."""
    found = [(divisor, False)]
    for value, is_reduced in islice(found, _DIVISOR):
        node = value.producer()
        if node is None or reads_only_shape(node) or node.op_type in ("Conv", "Gemm"):
            continue
        reduces = is_reduced or node.op_type.startswith(("Reduce", "Einsum", "MatMul"))
        operands = node.inputs[:1] if node.op_type in _KEEP_NORM else node.inputs
        found += [step for v in operands if v and (step := (v, reduces)) not in found]
    return {value for value, is_reduced in found if is_reduced}


def pairings(
    node: Quotient, ours: Sampler, candidates: list[Quotient], theirs: Sampler
) -> Iterator[tuple[Quotient, Pair]]:
    """The ways in which the node may stand for a candidate. If names tell, only by those."""

    def is_same(value: ir.Value, other: ir.Value, limit: float = _SAME_TENSOR) -> bool:
        a, b = ours.arrays.get(value), theirs.arrays.get(other)
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
            return False
        return all(relative_error(a.flat[:count], b.flat[:count]) <= limit for count in (16, None))

    def is_namesake(value: ir.Value, other: ir.Value) -> bool:
        shapes = np.shape(ours.arrays[value]), np.shape(theirs.arrays.get(other, []))
        return value.name == other.name and shapes[0] == shapes[1]

    def pair(part: Part, other: Part) -> Pair:
        variable = [value for value in other.inputs[1:] if not is_constant(value)]
        shared = {
            value: next((twin for twin in variable if is_same(value, twin, _SAME_SCALE)), None)
            for value in part.inputs[1:]
            if not is_constant(value)
        }
        return Pair(part, other, {part.root: other.root, **shared})

    place = ours.place(node.ends[0])
    floats = [v for v in node.roots if np.asarray(ours.arrays.get(v)).dtype.kind == "f"]

    def search(
        matches: Callable[[ir.Value, ir.Value], bool], ends: Callable[[Quotient], _Ends]
    ) -> Iterator[tuple[Quotient, Pair]]:
        for other in candidates:
            if (last := ends(other)) and theirs.place(other.ends[0]) == place:
                for a, b in islice((r for r in product(floats, other.roots) if matches(*r)), 1):
                    yield from ((other, pair(node.parts[a, y], other.parts[b, z])) for y, z in last)

    def named(other: Quotient) -> _Ends:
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
            return
