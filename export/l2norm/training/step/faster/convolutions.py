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

from l2norm.training.step.faster.builder import Builder
from l2norm.training.step.faster.windows import Axis, input_windows, output_windows

# Winograd's F(2, 3) gives two outputs of three taps with four products. Its factors are exact in
# binary, so it rounds about as a plain sum does, which its larger relatives do not.
_WINOGRAD = (
    np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
    np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
    np.array([[1, 1, 1, 0], [0, 1, -1, -1]]),
)
_FEWEST_CHANNELS = 16  # Below this, a product for each tap is too thin to be fast.
_CHANNELS_PER_POSITION = 32  # Above this, rearranging the weights costs more than it saves.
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


class _ByTap(_Form):
    """One product over the channels for each tap, or for each of Winograd's sums of taps."""

    def _matrices(self) -> list[np.ndarray]:
        """Those that mix the windows of x, the taps, and the products."""
        per_axis = (
            _WINOGRAD if a.tile > 1 else (np.eye(a.taps), np.eye(a.taps), np.ones((1, a.taps)))
            for a in self._axes
        )
        ins, taps, outs = (reduce(np.kron, kind) for kind in zip(*per_axis, strict=True))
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


class _Mirrored:
    """Both gradients from one set of windows over dy, which saves adding up overlapping ones."""

    def __init__(self, ahead: _ByTap | _ByGroup, back: _ByTap | _ByGroup) -> None:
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
    rest, both_ways = (weight, groups, dtype), (axes, [axis.mirrored() for axis in axes])
    positions = math.prod(axis.outputs for axis in axes)
    is_wide = _FEWEST_CHANNELS <= min(weight[:2]) <= _CHANNELS_PER_POSITION * positions
    if groups == 1 and math.prod(weight[2:]) == 1:
        return _Pointwise(op, axes, *rest)
    if groups == 1 and is_wide and all(axis.stride == 1 for axis in axes):
        return _Mirrored(*(_ByTap(op, list(map(_for_winograd, way)), *rest) for way in both_ways))
    if (weight[0], weight[1]) == (groups, 1):
        tiled = [[_for_band(axis, len(axes)) for axis in way] for way in both_ways]
        tables = (math.prod(a.taps * a.tile * len(a.offsets()) for a in way) for way in tiled)
        if max(tables) <= _LARGEST_BAND_TABLE:
            return _Mirrored(*(_ByGroup(op, way, *rest) for way in tiled))
    return _ByGroup(op, axes, *rest)


def _for_winograd(axis: Axis) -> Axis:
    fits = axis.taps == 3 and abs(axis.dilation) == 1 and axis.outputs >= 4
    return replace(axis, tile=2) if fits else axis


def _for_band(axis: Axis, rank: int) -> Axis:
    """With the smallest tile that needs no more windows than the largest one allowed."""
    steps = math.ceil(axis.outputs / axis.spacing)
    windows = math.ceil(steps / _DEPTHWISE_TILES.get(rank, 2))
    return replace(axis, tile=math.ceil(steps / windows) * axis.spacing)
