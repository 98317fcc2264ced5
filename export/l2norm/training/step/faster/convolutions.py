"""A convolution and its two gradients as matrix products over windows.

ONNX Runtime's fast Conv kernels need constant weights, and it has none for the gradients.
Feature maps are [*positions, batch, channels] here, and weights keep PyTorch's layout.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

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


class Convolution(ABC):
    """Each function multiplies two of: windows of x, windows of y, and a form of the weight."""

    def __init__(
        self, op: Builder, axes: Sequence[Axis], weight: Sequence[int], groups: int, dtype: np.dtype
    ) -> None:
        self._op, self._axes, self._weight, self._groups = op, axes, weight, groups
        self._dtype, self._taps = dtype, math.prod(weight[2:])
        self._ins, self._outs = weight[1] * groups, weight[0]
        self._x, self._y = input_windows(op, axes, dtype), output_windows(op, axes, dtype)

    @abstractmethod
    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value: ...

    @abstractmethod
    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value: ...

    @abstractmethod
    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value: ...


def _has_winograd_form(axis: Axis) -> bool:
    return (axis.taps, axis.stride, axis.dilation) == (3, 1, 1) and axis.outputs >= 4


class _ByTap(Convolution):
    """One product over the channels for each tap, or for each of Winograd's sums of taps."""

    def _matrices(self) -> list[np.ndarray]:
        """Those that mix the windows of x, the taps, and the products."""
        per_axis = (
            _WINOGRAD if a.tile > 1 else (np.eye(a.taps), np.eye(a.taps), np.ones((1, a.taps)))
            for a in self._axes
        )
        return [reduce(np.kron, kind).astype(self._dtype) for kind in zip(*per_axis, strict=True)]

    def _stack(self, x: ir.Value, *shape: int) -> ir.Value:
        return self._op.view(x, self._x.length, *shape)

    def _inputs(self, x: ir.Value, again: bool = False) -> ir.Value:
        mixed = self._op.mix(self._matrices()[0], self._x.gather(x, again=again))
        return self._stack(mixed, -1, self._ins)

    def _weights(self, weight: ir.Value) -> ir.Value:
        if self._taps > 1:
            weight = self._op.view(weight, -1, self._taps)
            weight = self._op.Gemm(self._matrices()[1], weight, transB=1)
        return self._stack(weight, self._outs, self._ins)

    def _outputs(self, dy: ir.Value) -> ir.Value:
        return self._stack(self._op.mix(self._matrices()[2].T, self._y.gather(dy)), -1, self._outs)

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        products = self._op.product(self._inputs(x), self._weights(weight), False, True)
        return self._y.scatter(self._op.mix(self._matrices()[2], products))

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        products = self._op.product(self._outputs(dy), self._weights(weight), False, False)
        return self._x.scatter(self._op.mix(self._matrices()[0].T, products))

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        products = self._op.product(self._outputs(dy), self._inputs(x, again=True), True, False)
        if self._taps > 1:
            products = self._op.Gemm(self._stack(products, -1), self._matrices()[1], transA=1)
        return self._op.view(products, *self._weight)


class _ByGroup(Convolution):
    """One product over channels and taps for each group.

    A depthwise filter is a single row, too thin to be fast. So it is spread into a band matrix
    that gives a whole tile of outputs.
    """

    def _band_table(self) -> np.ndarray:
        """[taps, tile · offsets]: where in the band each tap goes."""
        per_axis = (axis.reach()[..., None] == axis.offsets() for axis in self._axes)
        return reduce(np.kron, per_axis).reshape(self._taps, -1).astype(self._dtype)

    def _columns(self, windows: ir.Value, length: int, channels: int) -> ir.Value:
        turned = self._op.Transpose(self._op.view(windows, -1, channels), perm=[1, 0])
        return self._op.view(turned, self._groups, channels // self._groups * length, -1)

    def _rows(self, columns: ir.Value, channels: int) -> ir.Value:
        return self._op.Transpose(self._op.view(columns, channels, -1), perm=[1, 0])

    def _inputs(self, x: ir.Value, again: bool = False) -> ir.Value:
        return self._columns(self._x.gather(x, again=again), self._x.length, self._ins)

    def _weights(self, weight: ir.Value) -> ir.Value:
        if self._y.length > 1:
            weight = self._op.MatMul(self._op.view(weight, -1, self._taps), self._band_table())
        return self._op.view(weight, self._groups, -1, self._weight[1] * self._x.length)

    def _outputs(self, dy: ir.Value) -> ir.Value:
        return self._columns(self._y.gather(dy), self._y.length, self._outs)

    def forward(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        products = self._op.product(self._weights(weight), self._inputs(x), False, False)
        return self._y.scatter(self._rows(products, self._outs))

    def input_gradient(self, dy: ir.Value, weight: ir.Value) -> ir.Value:
        if self._groups == self._y.length == 1:  # The large weight is then read as it lies.
            op = self._op
            products = op.MatMul(op.view(dy, -1, self._outs), op.view(weight, self._outs, -1))
            return self._x.scatter(op.Transpose(op.view(products, -1, self._taps), perm=[1, 0]))
        products = self._op.product(self._weights(weight), self._outputs(dy), True, False)
        return self._x.scatter(self._rows(products, self._ins))

    def weight_gradient(self, dy: ir.Value, x: ir.Value) -> ir.Value:
        products = self._op.product(self._outputs(dy), self._inputs(x, again=True), False, True)
        if self._y.length > 1:
            bands = self._op.view(products, self._outs, -1)
            products = self._op.Gemm(bands, self._band_table(), transB=1)
        return self._op.view(products, *self._weight)


def fastest_form(
    op: Builder, axes: Sequence[Axis], weight: Sequence[int], groups: int, dtype: np.dtype
) -> Convolution:
    channels, taps = min(weight[:2]), math.prod(weight[2:])
    positions = math.prod(axis.outputs for axis in axes)
    is_wide = _FEWEST_CHANNELS <= channels <= _CHANNELS_PER_POSITION * positions
    if groups == 1 and (taps == 1 or (is_wide and all(axis.stride == 1 for axis in axes))):
        axes = [replace(axis, tile=2) if _has_winograd_form(axis) else axis for axis in axes]
        return _ByTap(op, axes, weight, groups, dtype)
    if weight[1] == 1 and weight[0] < _FEWEST_CHANNELS * groups:
        tiled = [replace(axis, tile=_even_tile(axis.outputs, len(axes))) for axis in axes]
        if math.prod(a.taps * a.tile * len(a.offsets()) for a in tiled) <= _LARGEST_BAND_TABLE:
            axes = tiled
    return _ByGroup(op, axes, weight, groups, dtype)


def _even_tile(outputs: int, rank: int) -> int:
    """The smallest tile that needs no more windows than the largest one allowed."""
    return math.ceil(outputs / math.ceil(outputs / _DEPTHWISE_TILES.get(rank, 2)))
