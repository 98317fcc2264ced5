"""Our operators written around ONNX's LpNormalization, for accelerators with a kernel for it.

That operator has one axis and no epsilon. Like ours, it gives zeros for a row of zeros.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Expansion, Style
from l2norm.graph.nodes import node_dtype, node_name, read_attributes
from l2norm.graph.report import DroppedEpsilon, module_path

# A larger one is no guard against zero: the model means it, as in x / max(norm, 1).
_LARGEST_DROPPED_EPSILON = float(np.float32(1e-3))
_VISIBLE_CHANGE = 1e-3


def obstacle(node: ir.Node) -> str | None:
    """Why LpNormalization cannot serve for one of our nodes."""
    if node.op_type in (spec.GRADIENT, spec.SCALED_GRADIENT):
        return "it is a gradient"
    attributes = read_attributes(node)
    if min(attributes.axes) < 0 <= max(attributes.axes):
        return f"its axes {list(attributes.axes)} count from both ends"
    for name, value in spec.named_epsilons(attributes).items():
        if value > _LARGEST_DROPPED_EPSILON:
            return f"{name}={value:g} is too large to drop"
    return None


def dropped_epsilons(node: ir.Node) -> list[DroppedEpsilon]:
    def changes_below(name: str, value: float) -> float:
        return {
            "sum_epsilon": math.sqrt(value / (2 * _VISIBLE_CHANGE)),
            "norm_epsilon": value / _VISIBLE_CHANGE,
        }.get(name, value)

    return [
        DroppedEpsilon(node_name(node), module_path(node), name, value, changes_below(name, value))
        for name, value in spec.named_epsilons(read_attributes(node)).items()
        if value
    ]


class LpNormalization(Expansion):
    """For a node that has no `obstacle`."""

    def build(self, inputs: Sequence[ir.Value], *, for_any_type: bool) -> list[ir.Value]:
        types = node_dtype(self._callers[0]), self._stash.value
        if types == (ir.DataType.FLOAT16, ir.DataType.FLOAT):  # The kernel widens its own sum.
            self._stash = ir.AttrInt64("stash_type", int(ir.DataType.FLOAT16))
        return super().build(inputs, for_any_type=for_any_type)

    def _forward(self, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        y = self._lp_normalization(x)
        if scale is not None and Style.SCALE_BROADCASTS not in self._style:
            scale = self._align(scale, x, self._sum(x))
        return [y if scale is None else self._op("Mul", y, scale)]

    def _cosine_with_axes(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._sum(self._op("Mul", self._lp_normalization(a), self._lp_normalization(b)))

    def _pairwise(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        return [self._in_range(self._matmul(self._lp_normalization(a), self._lp_normalization(b)))]

    def _lp_normalization(self, x: ir.Value) -> ir.Value:
        """Several axes are merged into one. With fixed sizes, only the two Reshapes stay to run."""
        op, axes = self._op, self._attributes["axes"].value
        first, last = min(axes), max(axes)
        if first == last:
            return op("LpNormalization", x, axis=first, p=2)
        shape, end = op("Shape", x), np.iinfo(np.int64).max
        before, merged, after = (
            op("Slice", shape, self._ints(start), self._ints(stop))
            for start, stop in ((0, first), (first, last + 1 or end), (last + 1 or end, end))
        )
        rows = self._reshape(x, op("Concat", before, op("ReduceProd", merged), after, axis=0))
        y = op("LpNormalization", rows, axis=last if last < 0 else first, p=2)
        return self._reshape(y, shape)
