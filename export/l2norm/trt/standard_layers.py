"""Our operators as TensorRT's own layers, in a form that is right on every finite input.

Each row is measured in a unit near its own size, so that its squares stay in float32's range. That
would cost ONNX Runtime more passes, so the fallback function does without it. TensorRT fuses it.

Zeros are tested for. A clamp to a tiny constant would not do, because a weakly typed float16 build
may round that constant to zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Expansion, Style
from l2norm.graph.nodes import node_dtype

# A unit stays between this and its inverse. A GPU may multiply by the unit's reciprocal, which must
# be a normal float32, and so must the square of a row's largest quotient.
_LARGEST_UNIT = 2.0**90
# A norm between this and its inverse is accurate in a unit of 1.
_LARGEST_PLAIN_NORM = 2.0**40


class _Row(NamedTuple):
    """n and d of the operator's definition, divided by `unit` if there is one."""

    unit: ir.Value | None
    norm: ir.Value
    denominator: ir.Value  # infinite in place of 0
    is_clamped: ir.Value | None


def needs_unit(node: ir.Node) -> bool:
    """Float32 holds the square of every float16."""
    types = {node_dtype(node), *(value.dtype for value in node.inputs if value)}
    return ir.DataType.BFLOAT16 in types or node_dtype(node) != ir.DataType.FLOAT16


class StandardLayers(Expansion):
    """Takes a row's largest magnitude as its unit."""

    def build(self, inputs: Sequence[ir.Value], *, for_any_type: bool) -> list[ir.Value]:
        self._inputs = inputs
        formula, dtype = self._formula(), node_dtype(self._callers[0])
        # TensorRT has no float64. Its parser would narrow one, and make our infinity finite.
        self._stash = ir.AttrInt64("stash_type", int(ir.DataType.FLOAT))
        if dtype == ir.DataType.FLOAT:
            return formula(*self._in_one_type(inputs))
        results = formula(*map(self._widen, inputs))
        if dtype is None:
            return [self._op("CastLike", result, self._wider_input()) for result in results]
        return [self._op("Cast", result, to=int(dtype)) for result in results]

    def _forward(self, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        row = self._measure(x)
        return [self._times_scale(self._normalised(x, row), scale, row)]

    def _gradient(self, dy: ir.Value, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        op, row, (dy_unit, _) = self._op, self._measure(x), self._squares(dy)
        y, upstream = (
            self._normalised(x, row),
            self._times_scale(self._over(dy, dy_unit), scale, row),
        )
        products = op("Mul", upstream, self._over(x, row.unit))
        projection = op("Div", self._sum(products), self._or(row.norm, math.inf))
        if row.is_clamped is not None:
            projection = op("Where", row.is_clamped, self._real(0.0), projection)
        dx = op("Div", op("Sub", upstream, op("Mul", y, projection)), row.denominator)
        if dy_unit is not None and row.unit is not None:
            # In two steps, because the units' ratio may be out of range where dx is not.
            root = op("Div", op("Sqrt", dy_unit), op("Sqrt", row.unit))
            dx = op("Mul", op("Mul", dx, root), root)
        return [dx] if scale is None else [dx, self._sum_like(op("Mul", dy, y), scale)]

    def _cosine_with_axes(self, a: ir.Value, b: ir.Value) -> ir.Value:
        op = self._op
        left, right = self._measure(a), self._measure(b)
        total = self._sum(op("Mul", self._over(a, left.unit), self._over(b, right.unit)))
        cosine = op("Div", op("Div", total, left.denominator), right.denominator)
        return self._clamped(cosine, left, right, align=lambda rows: rows)

    def _pairwise(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        left, right = self._measure(a), self._measure(b)
        # The rows are normalised first, so that a float16 build's product stays in range.
        cosine = self._matmul(self._normalised(a, left), self._normalised(b, right))
        return [self._in_range(self._clamped(cosine, left, right, self._as_row))]

    def _clamped(
        self, cosine: ir.Value, left: _Row, right: _Row, align: Callable[[ir.Value], ir.Value]
    ) -> ir.Value:
        """With min_product. `align` lays B's rows out as in `cosine`."""
        op = self._op
        if self._is_used("min_product"):
            # Compared as square roots, which stay in range.
            root = op(
                "Mul", self._root_of_denominator(left), align(self._root_of_denominator(right))
            )
            least = op("Sqrt", self._epsilon("min_product"))
            share = op("Where", op("Less", root, least), op("Div", root, least), self._real(1.0))
            cosine = op("Mul", op("Mul", cosine, share), share)
        return cosine

    def _in_range(self, cosine: ir.Value) -> ir.Value:
        """A GPU's Clip may drop a NaN."""
        op = self._op
        return op(
            "Where", op("Greater", op("Abs", cosine), self._real(1.0)), op("Sign", cosine), cosine
        )

    def _root_of_denominator(self, row: _Row) -> ir.Value:
        root = self._op("Sqrt", row.denominator)
        return root if row.unit is None else self._op("Mul", root, self._op("Sqrt", row.unit))

    def _measure(self, x: ir.Value) -> _Row:
        op = self._op
        epsilons = {name: self._epsilon(name) for name in spec.EPSILONS if self._is_used(name)}
        floors = [op("Sqrt", e) if name == "sum_epsilon" else e for name, e in epsilons.items()]
        unit, total = self._squares(x, *floors)
        epsilons = {name: self._over(epsilon, unit) for name, epsilon in epsilons.items()}
        if "sum_epsilon" in epsilons:
            total = op("Add", total, self._over(epsilons["sum_epsilon"], unit))
        denominator = norm = op("Sqrt", total)
        is_clamped = None
        if "min_norm" in epsilons:
            # A GPU's Max may drop a NaN.
            is_clamped = op("Less", norm, epsilons["min_norm"])
            denominator = op("Where", is_clamped, epsilons["min_norm"], norm)
        if "norm_epsilon" in epsilons:
            denominator = op("Add", denominator, epsilons["norm_epsilon"])
        return _Row(unit, norm, self._or(denominator, math.inf), is_clamped)

    def _normalised(self, x: ir.Value, row: _Row) -> ir.Value:
        op = self._op
        if row.unit is None:
            return op("Div", x, row.denominator)
        # A small unit is divided out first and a large one last, so that nothing underflows early.
        first, last = (op(bound, row.unit, self._real(1.0)) for bound in ("Min", "Max"))
        return op("Div", op("Div", op("Div", x, first), row.denominator), last)

    def _squares(self, x: ir.Value, *floors: ir.Value) -> tuple[ir.Value | None, ir.Value]:
        """A unit that suits each row and `floors`, and the sum of squares in it."""
        if not needs_unit(self._callers[0]):
            return None, self._sum_of_squares(x)
        return self._squares_in_unit(x, *floors)

    def _squares_in_unit(self, x: ir.Value, *floors: ir.Value) -> tuple[ir.Value, ir.Value]:
        op, peak = self._op, self._reduce("ReduceMax", self._op("Abs", x))
        raised = op("Max", self._real(1 / _LARGEST_UNIT), *floors, peak)
        unit = self._or(op("Min", raised, self._real(_LARGEST_UNIT)), 1.0)
        return unit, self._sum_of_squares(op("Div", x, unit))

    def _sum_of_squares(self, x: ir.Value) -> ir.Value:
        return self._sum(self._op("Mul", x, x))

    def _times_scale(self, value: ir.Value, scale: ir.Value | None, row: _Row) -> ir.Value:
        if scale is None:
            return value
        if Style.SCALE_BROADCASTS not in self._style:
            # A plain Reshape, so that a scale of the wrong size fails the build.
            op, shape, one = self._op, self._op("Shape", value), self._ints(1)
            is_single = op("Equal", op("Size", scale), one)
            is_shared = op("Or", is_single, op("Equal", shape, op("Shape", row.norm)))
            scale = self._reshape(scale, op("Where", is_shared, one, shape))
        return self._op("Mul", value, scale)

    def _over(self, value: ir.Value, unit: ir.Value | None) -> ir.Value:
        return value if unit is None else self._op("Div", value, unit)

    def _or(self, value: ir.Value, in_place_of_zero: float) -> ir.Value:
        return self._op("Where", self._is_zero(value), self._real(in_place_of_zero), value)


class ThreeSums(StandardLayers):
    """Sums in three fixed units and keeps the one in range, so that no sum waits for a maximum.

    That saves a kernel where TensorRT gives each reduction over an inner axis a kernel of its own.
    """

    def _squares_in_unit(self, x: ir.Value, *floors: ir.Value) -> tuple[ir.Value, ir.Value]:
        op, unit, total = self._op, self._real(1.0), self._sum_of_squares(x)
        size = op("Max", *floors, op("Sqrt", total))
        for comparison, sign in (("Greater", 1), ("Less", -1)):
            is_beyond = op(comparison, size, self._real(_LARGEST_PLAIN_NORM**sign))
            other = self._real(_LARGEST_UNIT**sign)
            unit = op("Where", is_beyond, other, unit)
            total = op("Where", is_beyond, self._sum_of_squares(op("Div", x, other)), total)
        return unit, total
