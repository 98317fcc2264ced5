"""Dot products in any spelling, with each axis named by a label, as in an Einsum."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from l2norm.graph.match.facts import Dim, Facts, broadcast_dims, likely
from l2norm.graph.match.layout import einsum_labels
from l2norm.graph.nodes import CASTS, MOVES, RESHAPES, made_by

Labels = tuple[Hashable, ...]  # None stands for an axis of length 1


class Operand(NamedTuple):
    """A tensor, and a label for each of its axes."""

    value: ir.Value
    labels: Labels

    @property
    def axes(self) -> set[Hashable]:
        """The labels along which it varies."""
        return set(self.labels) - {None}


class Dot(NamedTuple):
    """The sum of a * b over the labels that the result lacks."""

    a: Operand
    b: Operand
    result: Labels
    from_end: bool | None = None  # whether a ReduceSum's axes are negative

    @property
    def summed(self) -> set[Hashable]:
        """The labels that are summed over."""
        return (self.a.axes | self.b.axes) - set(self.result)


def labelled(value: ir.Value, labels: Sequence[Hashable], facts: Facts) -> Operand:
    """The value with the last of these labels, as broadcasting would align them."""
    shape = facts[value].shape or ()
    own = zip(labels[len(labels) - len(shape) :], shape, strict=True)
    return Operand(value, tuple(None if size == 1 else label for label, size in own))


def product_labels(rank: int) -> Labels:
    """For the operands of an element-wise operator."""
    return tuple(range(-rank, 0))


def read_dot(node: ir.Node, a: ir.Value, b: ir.Value, facts: Facts) -> Dot | None:
    """What an Einsum or MatMul of a and b computes, or a ReduceSum of their product."""
    ranks = [len(facts[value].shape or ()) for value in (a, b)]
    if 0 in ranks:
        return None
    terms: Sequence[Sequence[Hashable]]
    from_end = None
    if node.op_type == "ReduceSum":
        every, given = product_labels(max(ranks)), node.attributes.get_ints("axes", [])
        axes = facts[node.inputs[1]].ints if len(node.inputs) > 1 and node.inputs[1] else given
        if axes is None or (not axes and node.attributes.get_int("noop_with_empty_axes")):
            return None
        if not all(-len(every) <= axis < len(every) for axis in axes):
            return None
        summed = {every[axis] for axis in axes} or set(every)
        keep = node.attributes.get_int("keepdims", 1)
        kept = [None if axis in summed else axis for axis in every if keep or axis not in summed]
        terms, from_end = [every, every, kept], max(axes) < 0 if axes else None
    elif node.op_type == "Einsum":
        terms = einsum_labels(node.attributes.get_string("equation", ""), ranks)
    else:
        batch = product_labels(max(0, max(ranks) - 2))
        row, column = ("i" * (ranks[0] > 1)), ("j" * (ranks[1] > 1))
        terms = [(*batch, *row, "k"), (*batch, "k", *column), (*batch, *row, *column)]
    return Dot(
        labelled(a, terms[0], facts), labelled(b, terms[1], facts), tuple(terms[2]), from_end
    )


def sources(operand: Operand, facts: Facts) -> Iterator[Operand]:
    """The operand, then each earlier tensor that it only rearranges or repeats."""
    yield operand
    node = made_by(operand.value, *MOVES)
    if node is None or (source := node.inputs[0]) is None:
        return
    before, after = facts[source], facts[operand.value]
    if before.shape is None or after.shape is None or before.dtype != after.dtype:
        return
    labels = operand.labels
    if node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm", range(len(labels))[::-1]))
        labels = tuple(labels[order.index(axis)] for axis in range(len(labels)))
    elif node.op_type in RESHAPES:
        long = [
            [likely(size) for size in fact.shape or () if size != 1] for fact in (before, after)
        ]
        if long[0] != long[1]:
            return
        in_order = (label for label, size in zip(labels, after.shape, strict=True) if size != 1)
        labels = tuple(None if size == 1 else next(in_order) for size in before.shape)
    elif node.op_type not in CASTS:
        sizes = enumerate(before.shape, start=-len(before.shape))
        if not all(size == 1 or _keeps_length(node, axis, facts) for axis, size in sizes):
            return
    yield from sources(labelled(source, labels, facts), facts)


def repeated_rows(x: ir.Value, axes: Sequence[int], facts: Facts) -> ir.Node | None:
    """The Expand or Tile that makes x, if it leaves the normalised axes as they are."""
    node = made_by(x, "Expand", "Tile")
    if node is None or None in (facts[node.inputs[0]].shape, facts[x].shape):
        return None
    is_kept = not facts[x].is_rank_doubtful and all(_keeps_length(node, a, facts) for a in axes)
    return node if is_kept else None


def _keeps_length(move: ir.Node, axis: int, facts: Facts) -> bool:
    if move.op_type == "Tile":
        repeats = facts[move.inputs[1]].data
        return repeats is not None and repeats[axis] == 1
    before, after = (facts[value].shape or () for value in (move.inputs[0], move.outputs[0]))
    padded = (1,) * (len(after) - len(before)) + before
    return likely(padded[axis]) == likely(after[axis])


def is_equivalent(dot: Dot, other: Dot, facts: Facts) -> bool:
    """Whether `other` broadcasts to the same sizes as `dot`, though it may skip an Expand."""

    def lengths(operand: Operand) -> list[Dim]:
        sizes = dict(zip(operand.labels, facts[operand.value].shape or (), strict=True))
        return [sizes.get(label, 1) for label in labels]

    labels = list(dot.a.axes | dot.b.axes)
    before, after = ([lengths(side.a), lengths(side.b)] for side in (dot, other))
    for label, a, b, new_a, new_b in zip(labels, *before, *after, strict=True):
        if label in dot.summed:
            # Broadcasting along a summed axis would change that operand's norm.
            if len({likely(size) for size in (a, b, new_a, new_b)}) > 1:
                return False
        elif (likely(a), likely(b)) != (likely(new_a), likely(new_b)):
            [old], [new] = broadcast_dims([a], [b]), broadcast_dims([new_a], [new_b])
            if old is None or likely(old) != likely(new):
                return False
    return True
