"""A convolution and its two gradients as matrix products over windows.

ONNX Runtime's fast Conv kernels need constant weights, and it has none for the gradients.
Feature maps are [*positions, batch, channels] here, and weights keep PyTorch's layout.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Protocol

import numpy as np
import onnx_ir as ir

from l2norm.training.step.faster import winograd
from l2norm.training.step.faster.builder import Builder
from l2norm.training.step.faster.windows import Axis, input_windows, output_windows

_FEWEST_CHANNELS = 16  # Below this, a product for each tap is too thin to be fast.
_CHANNELS_PER_POSITION = 32  # Above this, rearranging the weights costs more than it saves.
_LARGE_MAP = 64  # positions
_DEPTHWISE_TILES = {1: 8, 2: 4}  # by the number of axes
_LARGEST_BAND_TABLE = 2**18
_WINDOWS_PER_MAP = 16


class Convolution(Protocol):
    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value: ...

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value: ...

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value: ...


class _Form:
    """Each function multiplies two of: windows of x, windows of y, and a form of the weight."""

    def __init__(
        self, op: Builder, axes: Sequence[Axis], weight: Sequence[int], groups: int, dtype: np.dtype
    ) -> None:
        self._op, self._axes, self._weight, self._groups = op, axes, weight, groups
        self._dtype, self._taps = dtype, math.prod(weight[2:])
        self._ins, self._outs = weight[1] * groups, weight[0]
        self._x, self._y = input_windows(op, axes, dtype), output_windows(op, axes, dtype)

    def _is_mirrored(self) -> bool:
        """Then x has the weight's output channels, and y its input channels."""
        return self._axes[0].dilation < 0


class _Pointwise(_Form):
    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        op = self._op
        rows = op.view(self._x.gather(x), -1, self._ins)
        return op.Gemm(rows, op.view(weight, self._outs, -1), transB=1)

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        op = self._op
        rows = op.Gemm(op.view(dy, -1, self._outs), op.view(weight, self._outs, -1))
        return self._x.scatter(rows)

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        op = self._op
        rows = op.view(self._x.gather(x), -1, self._ins)
        return op.view(op.Gemm(op.view(dy, -1, self._outs), rows, transA=1), *self._weight)


class _Winograd(_Form):
    """One product over the channels for each of Winograd's sums of taps."""

    def _matrices(self) -> list[np.ndarray]:
        ins, taps, outs = winograd.matrices([axis.tile for axis in self._axes])
        taps = taps[:, ::-1] if self._is_mirrored() else taps
        return [matrix.astype(self._dtype) for matrix in (ins, taps, outs)]

    def _stack(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._op.view(x, self._x.length, *shape)

    def _inputs(self, x: ir.Value) -> ir.Value:
        mixed = self._op.mix(self._matrices()[0], self._x.gather(x))
        return self._stack(mixed, -1, self._outs if self._is_mirrored() else self._ins)

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        op, (_, taps, outs) = self._op, self._matrices()
        weights = op.Gemm(taps, op.view(weight, -1, self._taps), transB=1)
        weights = self._stack(weights, self._outs, self._ins)
        products = op.product(self._inputs(x), weights, False, not self._is_mirrored())
        return self._y.scatter(op.mix(outs, products))

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        assert self._is_mirrored()
        op, (_, taps, outs) = self._op, self._matrices()
        outputs = self._stack(op.mix(outs.T, self._y.gather(dy)), -1, self._ins)
        products = op.product(self._inputs(x), outputs, True, False)
        return op.view(op.Gemm(self._stack(products, -1), taps, transA=1), *self._weight)


class _ByGroup(_Form):
    """One product over channels and taps for each group.

    A depthwise filter is a single row, too thin to be fast. So it is spread into a band matrix
    that gives a whole tile of outputs.
    """

    def _is_banded(self) -> bool:
        return self._y.length > 1 or self._is_mirrored()

    def _band_table(self) -> np.ndarray:
        """[taps, tile · offsets]: where in the band each tap goes."""
        per_axis = (a.reach()[..., None] == a.offsets() * a.spacing for a in self._axes)
        return reduce(np.kron, per_axis).reshape(self._taps, -1).astype(self._dtype)

    def _columns(self, windows: ir.Value, length: int, channels: int) -> ir.Value:
        turned = self._op.Transpose(self._op.view(windows, -1, channels), perm=[1, 0])
        return self._op.view(turned, self._groups, channels // self._groups * length, -1)

    def _rows(self, columns: ir.Value, channels: int) -> ir.Value:
        return self._op.Transpose(self._op.view(columns, channels, -1), perm=[1, 0])

    def _inputs(self, x: ir.Value, again: bool = False) -> ir.Value:
        return self._columns(self._x.gather(x, again=again), self._x.length, self._ins)

    def _weights(self, weight: ir.Value) -> ir.Value:
        if self._is_banded():
            weight = self._op.MatMul(self._op.view(weight, -1, self._taps), self._band_table())
        return self._op.view(weight, self._groups, -1, self._weight[1] * self._x.length)

    def _outputs(self, dy: ir.Value) -> ir.Value:
        return self._columns(self._y.gather(dy), self._y.length, self._outs)

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        products = self._op.product(self._weights(weight), self._inputs(x), False, False)
        return self._y.scatter(self._rows(products, self._outs))

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        if self._groups == 1:  # The large weight is then read as it lies.
            op = self._op
            products = op.MatMul(op.view(dy, -1, self._outs), op.view(weight, self._outs, -1))
            return self._x.scatter(op.Transpose(op.view(products, -1, self._taps), perm=[1, 0]))
        products = self._op.product(self._weights(weight), self._outputs(dy), True, False)
        return self._x.scatter(self._rows(products, self._ins))

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        # Dense windows take long to make, and those of a tile are the input gradient's too.
        inputs = self._inputs(x, again=self._groups > 1 and not self._is_banded())
        products = self._op.product(self._outputs(dy), inputs, False, True)
        if self._is_banded():
            bands = self._op.view(products, self._outs, -1)
            products = self._op.Gemm(bands, self._band_table(), transB=1)
        return self._op.view(products, *self._weight)


class _WithConv(_ByGroup):
    """For stride 1. Conv makes its windows in the cache, which pays where they are many."""

    def _convolve(self, x: ir.Value, weight: ir.Value, ins: int, axes: Sequence[Axis]) -> ir.Value:
        op, rank = self._op, len(axes)
        x = op.view(x, *(axis.size for axis in axes), -1, ins)
        y = op.Conv(
            op.Transpose(x, perm=[rank, rank + 1, *range(rank)]),
            weight,
            pads=[-int(axis.offsets()[0]) for axis in axes] * 2,
            dilations=[abs(axis.dilation) for axis in axes],
            group=self._groups,
        )
        return op.Transpose(y, perm=[*range(2, rank + 2), 0, 1])

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self._convolve(x, weight, self._ins, self._axes)

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        op, (_, per_group, *taps) = self._op, self._weight
        reverse = np.eye(self._taps, dtype=self._dtype)[::-1]
        weight = op.MatMul(op.view(weight, -1, self._taps), reverse)
        weight = op.view(weight, self._groups, -1, per_group, self._taps)
        weight = op.view(op.Transpose(weight, perm=[0, 2, 1, 3]), self._ins, -1, *taps)
        return self._convolve(dy, weight, self._outs, [axis.mirrored() for axis in self._axes])

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        """dy slides along the last axis and x along the others: 5 + 5 copies, and not 5 · 5."""
        op, (*others, last) = self._op, self._axes
        still = [Axis(a.outputs, a.outputs, 1, 1, 0, 1) for a in others]
        over_x = input_windows(op, [*others, Axis(last.size, last.size, 1, 1, 0, 1)], self._dtype)
        over_dy = input_windows(op, [*still, last.mirrored()], self._dtype)
        products = op.product(
            self._columns(over_dy.gather(dy), last.taps, self._outs),
            self._columns(over_x.gather(x), over_x.length, self._ins),
            False,
            True,
        )
        backwards = op.Transpose(op.view(products, self._outs, last.taps, -1), perm=[0, 2, 1])
        reverse = np.eye(last.taps, dtype=self._dtype)[::-1]
        return op.view(op.MatMul(op.view(backwards, -1, last.taps), reverse), *self._weight)


class _Mirrored:
    """Both gradients from one set of windows over dy, which saves adding up overlapping ones."""

    def __init__(self, ahead: _Winograd | _ByGroup, back: _Winograd | _ByGroup) -> None:
        self._ahead, self._back = ahead, back

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self._ahead.forward(x, weight)

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        return self._back.forward(dy, weight)

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        return self._back.weight_gradient(x, dy)


def windows_are_affordable(
    x: Sequence[int], y: Sequence[int], weight: Sequence[int], itemsize: int
) -> bool:
    """A large filter's windows would dwarf its maps. ONNX Runtime's Conv lacks float64, though."""
    windows = x[1] * math.prod(weight[2:]) * math.prod(y[2:])
    if (weight[0], weight[1]) == (x[1], 1):  # Depthwise windows are shared by a tile.
        windows //= 3
    return itemsize > 4 or windows <= _WINDOWS_PER_MAP * (math.prod(x[1:]) + math.prod(y[1:]))


def fastest_form(
    op: Builder, axes: Sequence[Axis], weight: Sequence[int], groups: int, dtype: np.dtype
) -> Convolution:
    rest, mirrored = (weight, groups, dtype), [axis.mirrored() for axis in axes]
    positions, channels = math.prod(axis.outputs for axis in axes), min(weight[:2])
    if groups == 1 and math.prod(weight[2:]) == 1:
        return _Pointwise(op, axes, *rest)
    if (weight[0], weight[1]) == (groups, 1):
        tiled = [[_for_band(axis, len(axes)) for axis in way] for way in (axes, mirrored)]
        tables = (math.prod(a.taps * a.tile * len(a.offsets()) for a in way) for way in tiled)
        if max(tables) <= _LARGEST_BAND_TABLE:
            return _Mirrored(*(_ByGroup(op, way, *rest) for way in tiled))
    if any(axis.stride > 1 for axis in axes):
        return _ByGroup(op, axes, *rest)

    is_large = positions >= _LARGE_MAP and dtype == np.float32
    is_wide = _FEWEST_CHANNELS <= channels <= _CHANNELS_PER_POSITION * positions
    if groups == 1 and is_wide and all(a.taps == 1 or (a.taps, a.dilation) == (3, 1) for a in axes):
        tile = 4 if is_large and len(axes) < 3 and channels <= 2 * positions else 2
        return _Mirrored(
            _Winograd(op, _tiled(axes, 2), *rest), _Winograd(op, _tiled(mirrored, tile), *rest)
        )
    needs_no_crop = all(axis.offsets()[0] <= 0 for axis in mirrored)
    if is_large and needs_no_crop and weight[1] > 1 and weight[1] * groups >= _FEWEST_CHANNELS:
        return _WithConv(op, axes, *rest)
    return _ByGroup(op, axes, *rest)


def _tiled(axes: Sequence[Axis], tile: int) -> list[Axis]:
    return [replace(axis, tile=tile) if axis.taps > 1 else axis for axis in axes]


def _for_band(axis: Axis, rank: int) -> Axis:
    """With the smallest tile that needs no more windows than the largest one allowed."""
    steps = math.ceil(axis.outputs / axis.spacing)
    windows = math.ceil(steps / _DEPTHWISE_TILES.get(rank, 2))
    return replace(axis, tile=math.ceil(steps / windows) * axis.spacing)
