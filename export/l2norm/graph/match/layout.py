"""Where each axis of the normalised tensor x has gone, in a tensor computed from x."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from l2norm.graph.match.facts import Dim, Fact, Shape, broadcast_dims, likely
from l2norm.graph.match.reasons import MismatchError, fixable

# Stands in for an unknown rank: so large that axes counted from the two ends never meet.
_ANY_RANK = 32
_UNKNOWN_RANK = fixable(
    "the input's rank is unknown, so its axes cannot be followed",
    "give the model's inputs their shapes, and each Squeeze its axes",
)


class Axis(NamedTuple):
    """One axis of a derived tensor."""

    sources: tuple[int, ...]  # the axes of x merged into it; none if the values do not vary
    size: Dim | None

    @property
    def is_repeated(self) -> bool:
        """Whether broadcasting may have copied values along it."""
        return self.size is None or (not self.sources and self.size != 1)


_UNIT = Axis((), 1)


def _positions(axes: Iterable[int], rank: int) -> list[int]:
    if not all(-rank <= axis < rank for axis in axes):
        raise MismatchError("an axis is out of range")
    return sorted({axis % rank for axis in axes})


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[list[str | int]]:
    """A label for each axis of each operand, and of the result. An ellipsis gives numbers."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        result = "..." * ("..." in left) + "".join(once)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    labels: list[list[str | int]] = []
    for term, length in zip((*terms, result), (*hidden, max(hidden)), strict=True):
        before, ellipsis, after = term.partition("...")
        labels.append([*before, *range(-length if ellipsis else 0, 0), *after])
    if [len(set(term)) for term in labels[:-1]] != list(ranks):
        raise MismatchError("an Einsum takes a diagonal, or its ranks are not known")
    return labels


def _left_out(labels: Sequence[str | int], kept: Sequence[str | int]) -> list[int]:
    if [label for label in labels if label in kept] != list(kept):
        raise MismatchError("an Einsum reorders the axes")
    return [position for position, label in enumerate(labels) if label not in kept]


@dataclass(frozen=True, slots=True)
class Layout:
    """The axes of a tensor that was computed from `x`."""

    x: Fact
    x_shape: Shape
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, x: Fact) -> "Layout":
        """The layout of x itself."""
        shape = x.shape
        if shape is None:
            shape = tuple(f"#{id(x)}.{axis}" for axis in range(_ANY_RANK))
        return cls(x, shape, tuple(Axis((axis,), size) for axis, size in enumerate(shape)))

    @property
    def has_rank(self) -> bool:
        """Whether the rank is known."""
        return self.x.shape is not None

    @property
    def sizes(self) -> tuple[Dim | None, ...]:
        """The derived tensor's shape."""
        return tuple(axis.size for axis in self.axes)

    def _with(self, axes: Iterable[Axis]) -> "Layout":
        return Layout(self.x, self.x_shape, tuple(axes))

    def long(self, sources: Iterable[int]) -> tuple[int, ...]:
        """These axes of x, without those of length 1, whose position does not matter."""
        return tuple(source for source in sources if self.x_shape[source] != 1)

    def _need_rank(self) -> None:
        if not self.has_rank:
            raise MismatchError(_UNKNOWN_RANK)

    def _take(self, axes: Sequence[int] | None) -> list[int]:
        if axes is None:
            if self.x.is_rank_doubtful or not self.has_rank:
                raise MismatchError(_UNKNOWN_RANK)
            return list(range(len(self.axes)))
        return _positions(axes, len(self.axes))

    def reduce(self, axes: Sequence[int] | None, keep: bool) -> tuple["Layout", frozenset[int]]:
        """The layout after a reduction (None: over everything), and the axes of x that it sums."""
        taken = self._take(axes)
        if any(self.axes[i].is_repeated for i in taken):
            raise MismatchError("the sum runs over repeated values")
        kept = [
            _UNIT if i in taken else a for i, a in enumerate(self.axes) if keep or i not in taken
        ]
        return self._with(kept), frozenset(s for i in taken for s in self.axes[i].sources)

    def count(self, summed: Iterable[int]) -> int | None:
        """How many elements these axes of x hold, if that is fixed."""
        sizes = [self.x_shape[axis] for axis in summed]
        return None if str in map(type, sizes) else math.prod(map(int, sizes))

    def contract(self, equation: str, operands: int) -> tuple["Layout", frozenset[int]]:
        """As `reduce`, for an Einsum whose operands all have this layout."""
        first, *others, result = einsum_labels(equation, [len(self.axes)] * operands)
        if any(other != first for other in others):
            raise MismatchError("an Einsum is not a plain sum of squares")
        return self.reduce(_left_out(first, result), keep=False)

    def spread(self, equation: str, position: int, other_rank: int) -> "Layout":
        """The layout that this operand would need if its Einsum were written as a Mul."""
        ranks = [other_rank] * 2
        ranks[position] = len(self.axes)
        *terms, result = einsum_labels(equation, ranks)
        if result != terms[1 - position]:
            raise MismatchError("an Einsum does more than multiply by the norm")
        return self.unsqueeze(_left_out(result, terms[position]))

    def relabel(self, labels: Sequence[Hashable], result: Sequence[Hashable]) -> "Layout":
        """With its axes, which have these labels, placed as in `result`."""
        if len(labels) != len(self.axes):
            raise MismatchError(_UNKNOWN_RANK)
        placed = dict(zip(labels, self.axes, strict=True))
        return self._with(placed.get(label, _UNIT) for label in result)

    def transpose(self, permutation: Sequence[int] | None) -> "Layout":
        """The layout after Transpose."""
        self._need_rank()
        if permutation is None:
            return self._with(reversed(self.axes))
        if sorted(permutation) != list(range(len(self.axes))):
            raise MismatchError("a Transpose does not fit its input")
        return self._with(self.axes[axis] for axis in permutation)

    def unsqueeze(self, axes: Sequence[int]) -> "Layout":
        """The layout after Unsqueeze."""
        result = list(self.axes)
        for position in _positions(axes, len(result) + len(axes)):
            result.insert(position, _UNIT)
        return self._with(result)

    def squeeze(self, axes: Sequence[int]) -> "Layout":
        """The layout after Squeeze."""
        dropped = self._take(axes)
        if any(self.axes[position].size != 1 for position in dropped):
            raise MismatchError("a Squeeze drops an axis that may be longer than 1")
        return self._with(axis for i, axis in enumerate(self.axes) if i not in dropped)

    def broadcast(self, shape: Sequence[Any] | None) -> "Layout":
        """The layout after broadcasting against a tensor of this shape."""
        if shape is None:
            raise MismatchError("it is broadcast to a shape that is not known")
        if 1 < len(shape) < _ANY_RANK or (len(shape) == 1 and len(self.axes) != _ANY_RANK):
            self._need_rank()  # the result might have more axes than x
        sizes = broadcast_dims(self.sizes, shape)
        padded = (_UNIT,) * (len(sizes) - len(self.axes)) + self.axes
        return self._with(map(self._stretched, padded, sizes))

    def _stretched(self, axis: Axis, size: Dim | None) -> Axis:
        if likely(size) == likely(axis.size):
            return axis
        # An axis of x grows only if it happens to have length 1, so its contents are now unknown.
        return Axis(axis.sources, None) if self.long(axis.sources) else Axis((), size)

    def tile(self, repeats: Sequence[Any] | None) -> "Layout":
        """The layout after Tile, which broadcasts if it repeats only axes of length 1."""
        self._need_rank()
        if repeats is None or len(repeats) != len(self.axes):
            raise MismatchError("it is repeated an unknown number of times")
        if any(1 not in pair for pair in zip(repeats, self.sizes, strict=True)):
            raise MismatchError("it is repeated along an axis that is not normalised")
        return self.broadcast(repeats)

    def reshape(self, shape: Shape | None) -> "Layout":
        """The layout after a reshape that only merges whole axes of x, or splits them again."""
        self._need_rank()
        failure = MismatchError("a Reshape mixes the axes, or its shape is not known")
        if shape is None or any(axis.is_repeated for axis in self.axes):
            raise failure
        sources = list(self.long(source for axis in self.axes for source in axis.sources))
        open_axes = [position for position, size in enumerate(shape) if size != 1]
        groups: dict[int, tuple[int, ...]] = {}
        for end in (0, -1):
            while len(open_axes) > 1 and (run := self._run(sources, shape[open_axes[end]], end)):
                groups[open_axes.pop(end)] = run
                sources = [source for source in sources if source not in run]
        if len(open_axes) > 1 or (sources and not open_axes):
            raise failure
        # The last open axis must hold all that is left, whatever its size is called.
        groups.update((position, tuple(sources)) for position in open_axes)
        return self._with(self._merged(groups.get(i, ()), size) for i, size in enumerate(shape))

    def _merged(self, sources: tuple[int, ...], size: Dim) -> Axis:
        if len(sources) > 1:
            return Axis(sources, size)
        return Axis(sources, self.x_shape[sources[0]]) if sources else _UNIT

    def _run(self, sources: Sequence[int], size: Dim, end: int) -> tuple[int, ...]:
        """The axes of x at this end of `sources` whose sizes multiply to `size`."""
        product = 1
        for length in range(1, len(sources) + 1):
            run = tuple(sources[:length] if end == 0 else sources[-length:])
            dim = likely(self.x_shape[run[-1 - end]])
            if not isinstance(dim, int):
                return run if length == 1 and dim == size else ()
            if (product := product * dim) == likely(size):
                return run
        return ()

    def is_like(self, other: "Layout") -> bool:
        """Whether the same element of x is at the same place in both."""
        return (
            self.x is other.x
            and self.sizes == other.sizes
            and all(
                self.long(ours.sources) == self.long(theirs.sources)
                for ours, theirs in zip(self.axes, other.axes, strict=True)
            )
        )

    def normalised_span(self, norm: "Layout", summed: frozenset[int]) -> range:
        """Which of our axes a norm with this layout normalises, when broadcast against us."""
        if len(norm.axes) > len(self.axes):
            raise MismatchError("the result has more axes than the input")
        padded = (_UNIT,) * (len(self.axes) - len(norm.axes)) + norm.axes
        for ours, theirs in zip(self.axes, padded, strict=True):
            sources = self.long(ours.sources)
            if self.long(theirs.sources) != (() if summed.issuperset(sources) else sources):
                raise MismatchError("the norm is broadcast along other axes than it was taken over")
            if likely(theirs.size) not in (1, likely(ours.size)) or theirs.size is None:
                raise MismatchError("the norm is expanded to a shape that may not be the input's")
        positions = [i for i, a in enumerate(self.axes) if a.sources and self._covers(summed, a)]
        if not positions:
            raise MismatchError("the norm is taken over no axis, or one of length 1")
        span = range(positions[0], positions[-1] + 1)
        if any(i not in positions and self.axes[i].size != 1 for i in span):
            raise MismatchError("the normalised axes are not adjacent")
        return span

    def _covers(self, summed: frozenset[int], axis: Axis) -> bool:
        return summed.issuperset(self.long(axis.sources) or axis.sources)

    def spell(self, span: range, came_from_end: bool | None) -> tuple[int, ...]:
        """The `axes` attribute. If the rank is in doubt, count from the same end as the chain."""
        rank = len(self.axes)
        from_end = span.stop == rank if self.has_rank else span.start >= _ANY_RANK // 2
        if self.x.is_rank_doubtful and came_from_end is not None:
            from_end = came_from_end
        return tuple(axis - rank if from_end else axis for axis in span)

    def _pad(self, shape: Shape | None) -> Shape | None:
        """The shape at our rank, unless it might have more axes than we do."""
        if shape is None or len(shape) > (len(self.axes) if self.has_rank else 1):
            return None
        return (1,) * (len(self.axes) - len(shape)) + shape

    def contains(self, shape: Shape | None) -> bool:
        """Whether broadcasting against this shape leaves ours as it is."""
        padded = self._pad(shape)
        return padded is not None and broadcast_dims(self.sizes, padded) == self.sizes

    def fits_scale(self, shape: Shape | None, axes: Sequence[int]) -> bool:
        """Whether a factor of this shape holds one value, or one per position along `axes`."""
        span, padded = self._take(axes), self._pad(shape)
        if padded is None or set(padded) == {1}:
            return padded is not None
        if self.x.is_rank_doubtful and max(axes) >= 0:
            return False  # a factor is aligned from the end, and these axes from the start
        per_position = (likely(a.size) if i in span else 1 for i, a in enumerate(self.axes))
        return tuple(map(likely, padded)) == tuple(per_position)
