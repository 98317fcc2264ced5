"""Sliding windows over a feature map that is laid out as [*positions, batch, channels].

In that layout each position is one long run of memory, so a Gather copies windows at full speed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.training.step.faster.builder import Builder


@dataclass(frozen=True)
class Axis:
    """How a filter moves along one axis. Each window yields `tile` neighbouring outputs."""

    size: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int
    tile: int = 1
    spacing: int = 1  # The input counts as spread out by this factor, with zeros between.

    def mirrored(self) -> "Axis":
        """The movement over the output's gradient that gives the input's."""
        return Axis(
            self.outputs, self.size, self.taps, 1, -self.padding, -self.dilation, 1, self.stride
        )

    def reach(self) -> np.ndarray:
        """[taps, tile]: the spread position that each tap reads for the first window's outputs."""
        taps, outputs = np.ogrid[: self.taps, : self.tile]
        return taps * self.dilation + outputs * self.stride - self.padding

    def starts(self) -> np.ndarray:
        return np.arange(0, self.outputs, self.tile)

    def offsets(self) -> np.ndarray:
        reach = self.reach()
        return np.unique(reach[reach % self.spacing == 0]) // self.spacing


class Windows:
    """`tables` has one [offsets, windows] array of positions for each axis. Some may be padding."""

    def __init__(
        self, op: Builder, tables: Sequence[np.ndarray], sizes: Sequence[int], dtype: np.dtype
    ) -> None:
        self._op, self._tables, self._sizes, self._dtype = op, tables, sizes, dtype
        self.length = math.prod(len(table) for table in tables)

    def gather(self, x: ir.Value, fill: float = 0, *, again: bool = False) -> ir.Value:
        """[offsets · windows, batch · channels].

        ONNX Runtime merges equal nodes, and would hold the forward pass's windows until the
        backward pass. With `again`, the nodes differ, so that only x is held.
        """
        terms = [
            np.where((table >= 0) & (table < size), table * step, -1)
            for table, size, step in zip(
                self._tables, self._sizes, _steps(self._sizes), strict=True
            )
        ]
        return self._take(x, math.prod(self._sizes), terms, fill, again)

    def scatter(self, windows: ir.Value) -> ir.Value:
        """The adjoint of `gather`: each position gets the sum of its copies."""
        shape = [table.shape[side] for side in (0, 1) for table in self._tables]
        steps, rank, terms = _steps(shape), len(self._tables), []
        for axis, (table, size) in enumerate(zip(self._tables, self._sizes, strict=True)):
            copies: list[list[int]] = [[] for _ in range(size)]
            for (offset, window), position in np.ndenumerate(table):
                if 0 <= position < size:
                    copies[position].append(offset * steps[axis] + window * steps[rank + axis])
            most = max(1, *map(len, copies))
            terms.append(np.array([row + [-1] * (most - len(row)) for row in copies]).T)
        ones = np.ones((1, math.prod(map(len, terms))), self._dtype)
        return self._op.mix(ones, self._take(windows, math.prod(shape), terms, 0, False))

    def _take(
        self, x: ir.Value, rows: int, terms: list[np.ndarray], fill: float, again: bool
    ) -> ir.Value:
        """The rows at the sums of one term per axis, or `fill` where a term is negative."""
        op, rank = self._op, len(terms)
        parts: list[Any] = []
        for axis, term in enumerate(terms):
            shape = [1] * (2 * rank)
            shape[axis], shape[rank + axis] = term.shape
            parts.append(np.where(term < 0, rows, term).astype(np.int32).reshape(shape))
        is_padded = any((term < 0).any() for term in terms)
        if not is_padded and np.array_equal(np.ravel(sum(parts)), np.arange(rows)):
            return x
        x = op.view(x, rows, -1)
        if is_padded:
            x = op.Pad(x, [0, 0, 1 + again, 0], np.array(fill, self._dtype))
        # The file holds one small table per axis, and ONNX Runtime adds them up when it loads.
        indices = op.Min(reduce(op.Add, parts), np.array(rows, np.int32))
        return op.Gather(x, op.view(indices, *[1] * again, -1))


def _steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def input_windows(op: Builder, axes: Sequence[Axis], dtype: np.dtype) -> Windows:
    tables = [a.offsets()[:, None] + a.starts() * a.stride // a.spacing for a in axes]
    return Windows(op, tables, [axis.size for axis in axes], dtype)


def output_windows(op: Builder, axes: Sequence[Axis], dtype: np.dtype) -> Windows:
    tables = [np.arange(axis.tile)[:, None] + axis.starts() for axis in axes]
    return Windows(op, tables, [axis.outputs for axis in axes], dtype)
