"""Dot products in any spelling, with each axis named by a label, as in an Einsum."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.match.facts import Dim, Facts, likely
from l2norm.graph.match.layout import einsum_labels
from l2norm.graph.nodes import CASTS, MOVES, RESHAPES, made_by

Labels = tuple[Hashable, ...]  # None stands for an axis of length 1 that has no name

MATRIX_PRODUCTS = ("Einsum", "Gemm", "MatMul")
DOTS = (*MATRIX_PRODUCTS, "ReduceSum")
REPEATS = ("Expand", "Tile")
_MOST_MOVES = 24


class Operand(NamedTuple):
    """A tensor, a label for each of its axes, and the labels of those that may be longer than 1."""

    value: ir.Value
    labels: Labels
    axes: frozenset[Hashable]

    def length(self, label: Hashable, facts: Facts) -> Dim:
        """Its size along that axis, which is 1 if it lacks it."""
        return dict(zip(self.labels, facts[self.value].shape or (), strict=True)).get(label, 1)

    def is_in_order(self, labels: Labels) -> bool:
        """Whether it takes this layout without a Transpose."""
        ours, theirs = ([x for x in side if x in self.axes] for side in (self.labels, labels))
        return ours == theirs


class Dot(NamedTuple):
    """The sum of a * b over the labels that the result lacks."""

    a: Operand
    b: Operand
    result: Labels
    op_type: str
    from_end: bool | None = None  # whether a ReduceSum's axes are negative

    @property
    def summed(self) -> frozenset[Hashable]:
        """The labels that are summed over."""
        return (self.a.axes | self.b.axes) - set(self.result)

    @property
    def is_broadcast(self) -> bool:
        """Whether it stores every product before the sum."""
        return self.op_type == "ReduceSum"


def labelled(value: ir.Value, labels: Sequence[Hashable], facts: Facts) -> Operand:
    """The value with the last of these labels, as broadcasting would align them."""
    shape = facts[value].shape or ()
    own = tuple(labels[len(labels) - len(shape) :])
    long = (label for label, size in zip(own, shape, strict=True) if size != 1)
    return Operand(value, own, frozenset(long))


def product_labels(rank: int) -> Labels:
    """For the operands of an element-wise operator."""
    return tuple(range(-rank, 0))


def read_dot(node: ir.Node, operands: Sequence[ir.Value], facts: Facts) -> Dot | None:
    """What a matrix product of the operands computes, or a ReduceSum of their product."""
    if node.op_type == "Gemm":
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        if alpha != 1 or (beta and len(operands) > 2):
            return None
        operands = operands[:2]
    ranks = [len(facts[value].shape or ()) for value in operands]
    if len(ranks) != 2 or 0 in ranks:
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
    elif node.op_type == "Gemm":
        turn_a, turn_b = (node.attributes.get_int(name) for name in ("transA", "transB"))
        terms = ["ki" if turn_a else "ik", "jk" if turn_b else "kj", "ij"]
    else:
        batch = product_labels(max(0, max(ranks) - 2))
        row, column = ("i" * (ranks[0] > 1)), ("j" * (ranks[1] > 1))
        terms = [(*batch, *row, "k"), (*batch, "k", *column), (*batch, *row, *column)]
    a, b = (labelled(value, term, facts) for value, term in zip(operands, terms, strict=False))
    return Dot(a, b, tuple(terms[2]), node.op_type, from_end)


def sources(operand: Operand, dot: Dot, facts: Facts) -> Iterator[Operand]:
    """The operand, then each earlier tensor whose rows it only rearranges, repeats or widens."""
    for _ in range(_MOST_MOVES):
        yield operand
        node = made_by(operand.value, *MOVES, "Slice")
        if node is None or (source := node.inputs[0]) is None:
            return
        if (labels := _labels_before(node, operand, dot, facts)) is None:
            return
        operand = labelled(source, labels, facts)


def _labels_before(move: ir.Node, operand: Operand, dot: Dot, facts: Facts) -> Labels | None:
    before, after, labels = facts[move.inputs[0]], facts[operand.value], operand.labels
    if before.shape is None or after.shape is None:
        return None
    if move.op_type in CASTS:
        is_exact = before.dtype == after.dtype or spec.is_widening(
            before.dtype or 0, after.dtype or 0
        )
        return labels if is_exact else None
    if move.op_type == "Transpose":
        order = list(move.attributes.get_ints("perm", range(len(labels))[::-1]))
        return tuple(labels[order.index(axis)] for axis in range(len(labels)))
    if move.op_type == "Unsqueeze" and len(move.inputs) > 1 and (new := facts[move.inputs[1]].ints):
        added = {axis % len(labels) for axis in new}
        return tuple(label for axis, label in enumerate(labels) if axis not in added)
    if move.op_type in RESHAPES:
        long = [[likely(n) for n in shape if n != 1] for shape in (before.shape, after.shape)]
        if long[0] != long[1]:
            return None
        in_order = (label for label in labels if label in operand.axes)
        return tuple(None if size == 1 else next(in_order) for size in before.shape)
    if move.op_type in REPEATS:
        # A longer row has another norm. A Tile is a broadcast only along axes of length 1.
        sizes = (1,) * (len(labels) - len(before.shape)) + before.shape
        is_broadcast = all(
            _keeps_length(move, axis, facts)
            for axis in range(-len(labels), 0)
            if labels[axis] in dot.summed or (move.op_type == "Tile" and sizes[axis] != 1)
        )
        return labels if is_broadcast else None
    return labels if facts.is_copy(move) else None


def repeated_rows(x: ir.Value, axes: Sequence[int], facts: Facts) -> ir.Node | None:
    """The Expand or Tile that makes x, if it leaves the normalised axes as they are."""
    node = made_by(x, *REPEATS)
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
    return facts.broadcast_from(padded[axis]) == facts.broadcast_from(after[axis])


def is_equivalent(dot: Dot, a: Operand, b: Operand, facts: Facts) -> bool:
    """Whether these sources of the operands broadcast to the same sizes, without their Expands."""

    def sizes(operand: Operand, label: Hashable) -> frozenset[Dim | None]:
        return facts.broadcast_from(operand.length(label, facts))

    for label in dot.a.axes | dot.b.axes:
        ours, theirs = sizes(a, label), sizes(b, label)
        if not sizes(dot.a, label) | sizes(dot.b, label) <= ours | theirs:
            return False
        # Broadcasting along a summed axis would change a norm. MatMul and Gemm never do that.
        if label in dot.summed and ours != theirs and dot.op_type not in ("Gemm", "MatMul"):
            return False
    return True
