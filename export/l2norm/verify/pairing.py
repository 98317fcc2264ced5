"""Pairing our nodes with the original's parts by what flows in, since names differ by export."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, product

import onnx_ir as ir

from l2norm.verify.counterparts import Candidate, Part
from l2norm.verify.sampling import Sampler

_ATTEMPTS = 64
_SAME_TENSOR = 1e-3
_SAME_SCALE = 1e-5  # Both parts then get one of the two, so this much of a fault would be hidden.

_Twins = list[tuple[ir.Value, ir.Value]]


@dataclass(frozen=True)
class Pair:
    ours: Part
    theirs: Part
    # Each input of our part -> the same tensor in theirs.
    shared: dict[ir.Value, ir.Value | None]


class Pairing:
    """The parts of the original that no node has taken yet."""

    def __init__(self, ours: Sampler, others: list[Candidate], theirs: Sampler) -> None:
        self._ours, self._theirs = ours, theirs
        theirs.take(value for other in others for value in other.inputs)
        self._free = {kind: deque(o for o in others if o.is_dot == kind) for kind in (False, True)}
        self._by_name: dict[str | None, list[Candidate]] = defaultdict(list)
        for other in others:
            for end in other.ends:
                self._by_name[end.name].append(other)

    def take(self, other: Candidate) -> None:
        """Two exports have much the same order, so the next search starts behind this part."""
        free = self._free[other.is_dot]
        free.rotate(-free.index(other))
        free.popleft()
        for end in other.ends:
            self._by_name[end.name].remove(other)

    def options(self, node: Candidate) -> Iterator[tuple[Candidate, Pair]]:
        """The ways in which the node may stand for a free part. If names tell, only by those."""
        named = dict.fromkeys(other for end in node.ends for other in self._by_name[end.name])
        # An earlier fault changes the values that flow in. The names of the roots then still tell.
        for found in (
            self._search(node, named, self._is_same, _ends_of_one_name),
            self._search(node, named, self._is_namesake, _ends_of_one_name),
            self._search(node, self._free[node.is_dot], self._is_same, _any_ends),
        ):
            if first := next(found, None):
                yield first
                yield from islice(found, _ATTEMPTS)
                if not node.is_dot:  # In another export, a dot's name may be a sum of squares'.
                    return

    def _search(
        self,
        node: Candidate,
        others: Iterable[Candidate],
        matches: Callable[[ir.Value, ir.Value], bool],
        ends: Callable[[Candidate, Candidate], _Twins],
    ) -> Iterator[tuple[Candidate, Pair]]:
        place = self._ours.place(node.ends[0])
        starts = [list(filter(self._holds_rows, side)) for side in node.sides]
        for other in others:
            if not node.may_stand_for(other) or self._theirs.place(other.ends[0]) != place:
                continue
            pool = list(dict.fromkeys(root for side in other.sides for root in side))
            sides = [[twin for twin in product(side, pool) if matches(*twin)] for side in starts]
            likeliest = [sorted(side, key=_unlikeness)[: 1 + 2 * node.is_dot] for side in sides]
            for twins in product(*likeliest):
                roots = dict(twins)  # Both sides may have one root, but then in both models.
                if len(set(twins)) == len(roots) == len(set(roots.values())):
                    yield from ((other, self._pair(roots, *both)) for both in ends(node, other))

    def _holds_rows(self, value: ir.Value) -> bool:
        """Floating point, or the 8-bit integers that a cosine reads."""
        sample = self._ours.samples.get(value)
        return sample is not None and sample.elements.dtype.char in "fdbB"

    def _is_same(self, value: ir.Value, other: ir.Value, limit: float = _SAME_TENSOR) -> bool:
        sample = self._ours.samples.get(value)
        return sample is not None and sample.is_like(self._theirs.samples.get(other), limit)

    def _is_namesake(self, value: ir.Value, other: ir.Value) -> bool:
        sample = self._theirs.samples.get(other)
        has_shape = sample is not None and sample.shape == self._ours.samples[value].shape
        return value.name == other.name and has_shape

    def _pair(self, roots: dict[ir.Value, ir.Value], end: ir.Value, their_end: ir.Value) -> Pair:
        part, other = Part(tuple(roots), end), Part(tuple(roots.values()), their_end)
        self._ours.take(part.others)
        self._theirs.take(other.others)
        shared = {
            value: next((v for v in other.others if self._is_same(value, v, _SAME_SCALE)), None)
            for value in part.others
        }
        return Pair(part, other, {**roots, **shared})


def _unlikeness(twins: tuple[ir.Value, ir.Value]) -> tuple[bool, bool]:
    """Equal tensors may lie on both sides of a step that changed nothing on these inputs."""
    a, b = (getattr(value.producer(), "op_type", None) for value in twins)
    return twins[0].name != twins[1].name, a != b


def _ends_of_one_name(node: Candidate, other: Candidate) -> _Twins:
    """After the nearer ones that lie equally far before them."""
    for (i, end), (j, twin) in product(enumerate(node.ends), enumerate(other.ends)):
        if end.name == twin.name:
            ours, theirs = node.ends[max(i - j, 0) :], other.ends[max(j - i, 0) : j + 1]
            return list(zip(ours, theirs, strict=False))
    return []


def _any_ends(node: Candidate, other: Candidate) -> _Twins:
    """The Cast that takes a cosine's scores back to float16 is part of it, and so comes first."""
    ends = sorted(node.ends, key=lambda end: node.is_dot and end.dtype != ir.DataType.FLOAT16)
    return list(product(ends, other.ends))
