"""Decides which tensors a cosine node reads, in which layout and in which types."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import dropwhile, product
from typing import NamedTuple

import onnx_ir as ir

from l2norm.graph.match.dots import REPEATS, Dot, Labels, Operand, is_equivalent
from l2norm.graph.match.facts import Dim, Facts, is_unnamed, likely
from l2norm.graph.match.reasons import MismatchError
from l2norm.graph.nodes import CASTS, MOVES, made_by, origins

_Choices = list[Operand]  # tensors that hold the same rows, the earliest first

_HALF = ir.DataType.FLOAT16
_MANY, _MANY_IN_A_BATCH = 512, 32  # rows
_VARIABLE_SIZE = 256  # a guess, only to tell the table from the queries


class Input(NamedTuple):
    """A tensor, and the layout in which the node takes it."""

    operand: Operand
    labels: Labels


class Pairing(NamedTuple):
    """The inputs of a node, and the type of its result. A has that type, or is cast to it."""

    a: Input
    b: Input
    dtype: ir.DataType


class Pairer:
    """Takes the `sources` of a dot's operands, and skips each Expand that broadcasting replaces."""

    def __init__(
        self, dot: Dot, a: Sequence[Operand], b: Sequence[Operand], dtype: ir.DataType, facts: Facts
    ) -> None:
        self._dot, self._dtype, self._facts = dot, dtype, facts
        for self._a, self._b in product(_between_repeats(a), _between_repeats(b)):
            if is_equivalent(dot, self._a[0], self._b[0], facts):
                return
        raise MismatchError("the operands do not broadcast to the product's shape")

    def as_matrices(self) -> Pairing | None:
        """As […, N, D] and […, M, D], if each operand has an axis of its own."""
        (a, *_), (b, *_), dot = self._a, self._b, self._dot
        row, column, long = self._own_label(a, b), self._own_label(b, a), a.axes | b.axes
        if row is None or column is None or long.isdisjoint((row, column)) or len(dot.summed) != 1:
            return None
        if any(self._facts[side.value].is_rank_doubtful for side in (a, b)):
            return None
        places = dot.result.index(row), dot.result.index(column)
        batch = [
            label
            for axis, label in enumerate(dot.result)
            if label not in (row, column, None) and (label in long or axis < min(places))
        ]

        def matrix(choices: _Choices, own: Hashable) -> Input:
            leading = dropwhile(lambda label: label not in choices[0].labels, batch)
            return self._cheapest(choices, (*leading, own, *dot.summed))

        sides = matrix(self._a, row), matrix(self._b, column)
        return self._typed(*(sides if places[0] < places[1] else sides[::-1]))

    def is_better_as_a_matmul(self, matrices: Pairing) -> bool:
        """True for attention, and wherever there are known to be more scores than values.

        Our node saves little there. Its fallback adds a pass over the scores, and on a GPU it
        would replace our CUDA kernels and a float16 MatMul.
        """
        a, b = matrices.a, matrices.b
        rows = [self._length(side.operand, side.labels[-2]) for side in (a, b)]
        is_batched = len(a.operand.axes & b.operand.axes) > 1
        has_heads = is_batched and len(a.labels) > 3
        if has_heads and (rows[0] == rows[1] or all(map(is_unnamed, rows))):
            return True
        length = self._length(a.operand, a.labels[-1])
        least = _MANY_IN_A_BATCH if is_batched else _MANY
        least = max(least, length) if isinstance(length, int) else least
        return all(isinstance(count, int) and count >= least for count in rows)

    def _own_label(self, side: Operand, other: Operand) -> Hashable:
        """An axis of length 1 counts too, since a single query may later be edited into a batch."""
        for own in (side.axes - other.axes, set(side.labels) - {None, *other.labels}):
            if labels := [label for label in self._dot.result if label in own]:
                return labels[-1]
        return None

    def as_broadcast(self) -> Iterator[Pairing]:
        """The ways to give both operands one layout, the best first."""
        # The fallback is faster with the larger input first.
        larger, smaller = sorted((self._a, self._b), key=lambda side: -len(side[0].axes))
        original = max(self._dot.a.labels, self._dot.b.labels, key=len)
        layouts = [original] * self._dot.is_broadcast
        if smaller[0].axes <= larger[0].axes:
            # The larger one's own layout comes first only where that saves a Transpose.
            layouts.insert(int(larger[0].is_in_order(original)), larger[0].labels)
        for labels in layouts:
            yield self._typed(self._cheapest(larger, labels), self._cheapest(smaller, labels))

    def _cheapest(self, choices: _Choices, labels: Labels) -> Input:
        def cost(operand: Operand) -> tuple[bool, int, bool]:
            bits = self._type_of(operand).bitwidth
            return not operand.is_in_order(labels), bits, operand.labels != labels

        return Input(min(choices, key=cost), labels)

    def _typed(self, a: Input, b: Input) -> Pairing:
        """In this order, unless A is narrow. If both are, the smaller one is to be widened."""
        queries, table = sorted((a, b), key=self._size)
        dtype, types = self._dtype, [self._type_of(side.operand) for side in (a, b)]
        is_table = table.operand.axes - queries.operand.axes and _is_stored(table.operand.value)
        if dtype == _HALF and (is_table or types[0] != types[1]):
            dtype = ir.DataType.FLOAT  # ONNX Runtime would widen the table of a float16 node.
        is_narrow = [self._type_of(side.operand, dtype) != dtype for side in (a, b)]
        if all(is_narrow):
            return Pairing(queries, table, dtype)
        return Pairing(b, a, dtype) if is_narrow[0] else Pairing(a, b, dtype)

    def _type_of(self, operand: Operand, node_type: ir.DataType | None = None) -> ir.DataType:
        """The type in which the node gets it."""
        return held_type(operand.value, node_type or self._dtype, self._facts)

    def _length(self, operand: Operand, label: Hashable) -> Dim | None:
        return likely(operand.length(label, self._facts))

    def _size(self, side: Input) -> int:
        dims = map(likely, self._facts[side.operand.value].shape or ())
        return math.prod(dim if isinstance(dim, int) else _VARIABLE_SIZE for dim in dims)


def held_type(value: ir.Value, node_type: ir.DataType, facts: Facts) -> ir.DataType:
    """The value's own type, unless it is a float16 that a node computes.

    ONNX Runtime's CPU provider holds that in float32, and would round it for a narrow input.
    """
    dtype = facts[value].dtype or node_type
    return node_type if dtype == _HALF and not _is_stored(value) else dtype


def _is_stored(value: ir.Value) -> bool:
    origin = origins(value, *(MOVES - CASTS))[-1]
    return origin.producer() is None or bool(made_by(origin, "Constant"))


def _between_repeats(sources: Sequence[Operand]) -> list[_Choices]:
    runs: list[_Choices] = []
    for operand in sources[::-1]:
        if not runs or made_by(operand.value, *REPEATS):
            runs.append([])
        runs[-1].append(operand)
    return runs
