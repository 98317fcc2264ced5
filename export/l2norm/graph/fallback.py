"""Our operators written in standard ones, for runtimes that do not have our library.

The same code writes the local functions, whose attributes are references, and the result of
`unfuse`, whose attributes are known.

Other tools inline the function and then rewrite it. ONNX Runtime's quantiser computes each Add and
Mul in 8 bits, which would ruin a sum of squares, and a float16 converter narrows whatever lies
between two nodes. So the forward formula takes those risks only where the user's own chain did.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Flag
from functools import partial, reduce
from operator import and_

import numpy as np
import onnx_ir as ir

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.graph.nodes import RESHAPES, Builder, node_dtype, origins

STYLE = "fallback_style"  # the attribute that holds a node's Style
_AXES_INPUT_OPSET = 18

# log2 of a number below every nonzero norm that the stash type can compute. Clamping to it
# turns a zero row into zeros without a test for zero, and changes no other row.
ZERO_GUARD_LOG2 = {ir.DataType.FLOAT: -75, ir.DataType.DOUBLE: -538}
# The same for a norm that is summed in float64 and then rounded to float32.
NARROWED_ZERO_GUARD = 2.0**-149
# An epsilon below this does not keep scale / d finite, so it cannot replace the zero guard.
_NEGLIGIBLE_EPSILON = 2.0**-100


class Style(Flag):
    """Faster forms that a node's fallback may take, because the chain that it replaced did.

    Files store these numbers.
    """

    PLAIN = 0
    STORES_SQUARES = 1  # ONNX Runtime vectorises ReduceSum, but not ReduceL2
    SQUARES_BY_MUL = 2
    MULTIPLIES_BY_INVERSE = 4
    SCALES_BY_MUL = 8
    SCALES_THE_NORM = 16  # which saves a pass over the tensor
    SCALE_BROADCASTS = 32  # S needs no reshaping
    MULTIPLIES_A_BY_B = 64  # before either is divided by its norm
    RANKS_AGREE = 128  # A and B need no reshaping
    IS_ONE_OPERATOR = 256  # LpNormalization, which is several times faster on short rows
    NARROWS_THE_NORM = 512  # from float64, so that the division is in float32
    IS_A_MATMUL = 1024  # which every accelerator takes, and which a quantiser may narrow
    IS_AN_EINSUM = 2048  # which no quantiser narrows


def style_of(node: ir.Node) -> Style:
    """A node that replaced no chain has the plain style."""
    stored = node.attributes.get(STYLE)
    return Style(stored.value & (~Style.PLAIN).value) if stored and stored.value else Style.PLAIN


def _reads_moved_float16(node: ir.Node) -> bool:
    """Whether X is computed in a float16 model, and then reshaped or the like."""
    if node.op_type in spec.COSINES or node_dtype(node) != ir.DataType.FLOAT16:
        return False
    *moved, source = origins(node.inputs[0], *RESHAPES, "Concat", "Slice", "Split", "Transpose")
    return bool(moved and source.producer())


class Expansion:
    """Writes one formula for all the nodes in `callers`, leaving out steps that none needs.

    `attributes` are a single caller's own, or references to the attributes of a local function.
    """

    def __init__(
        self, op: Builder, callers: Sequence[ir.Node], attributes: Mapping[str, ir.Attr], opset: int
    ) -> None:
        self._op = op
        self._inputs: Sequence[ir.Value] = ()  # in their own type
        self._callers = callers
        self._attributes = attributes
        self._opset = opset
        self._style = reduce(and_, map(style_of, callers))
        first, *others = (node.attributes["stash_type"] for node in callers)
        is_shared = all(other.value == first.value for other in others) and not first.is_ref()
        self._stash = first if is_shared else attributes["stash_type"]

    def build(self, inputs: Sequence[ir.Value], *, for_any_type: bool) -> list[ir.Value]:
        """Make the operator's nodes and return its outputs."""
        self._inputs = inputs
        body = self._formula()
        if for_any_type and any(map(_reads_moved_float16, self._callers)):
            # ONNX Runtime moves the values in float32 only if the next node has no float16 kernel.
            inputs = [self._op("Sum", inputs[0]), *inputs[1:]]
        dtype = None if for_any_type else node_dtype(self._callers[0])
        if dtype is not None and dtype == self._stash.value:
            return body(*self._in_one_type(inputs))
        if dtype is None and not self._stash.is_ref():
            # Not every float16 converter retypes a Cast, but each retypes a constant.
            outputs = body(*(self._op("CastLike", x, self._real(0.0)) for x in inputs))
        else:
            outputs = body(*map(self._widen, inputs))
        if dtype is not None:
            return [self._op("Cast", output, to=int(dtype)) for output in outputs]
        outputs = [self._op("CastLike", y, self._wider_input()) for y in outputs]
        if any(y.is_graph_output() for node in self._callers for y in node.outputs):
            # Without the Identity, ONNX Runtime would keep a needless Cast there, and its copy.
            return [self._op("Identity", y) for y in outputs]
        return outputs

    def _in_one_type(self, inputs: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """For a node that has the stash type. Either input of a cosine may be narrower."""
        if self._callers[0].op_type not in spec.COSINES:
            return inputs
        return [x if x.dtype == self._stash.value else self._widen(x) for x in inputs]

    def _wider_input(self) -> ir.Value:
        """The input that has the output's type. `fuse` always makes it the first."""
        narrow = {
            position
            for node in self._callers
            for position, value in enumerate(node.inputs)
            if node.op_type in spec.COSINES and value and value.dtype
            if value.dtype != node_dtype(node)
        }
        if len(narrow) > 1:
            raise L2NormError(
                f"one {self._callers[0].op_type} node has a narrower A and another a narrower B, "
                "and one fallback function cannot serve both: swap the inputs of one"
            )
        return self._inputs[0 in narrow]

    def _formula(self) -> Callable[..., list[ir.Value]]:
        formulas: dict[str, Callable[..., list[ir.Value]]] = {
            spec.COSINE: self._cosine,
            spec.PAIRWISE: self._pairwise,
            spec.FORWARD: self._forward,
            spec.GRADIENT: self._gradient,
            spec.SCALED_FORWARD: self._forward,
            spec.SCALED_GRADIENT: self._gradient,
        }
        return formulas[self._callers[0].op_type]

    def _forward(self, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        if self._is_one_operator() and (scale is None or Style.SCALE_BROADCASTS in self._style):
            return [self._scaled(self._lp_normalization(x), scale)]
        op, norm = self._op, self._norm(x, self._style)
        if scale is None and self._narrows_the_norm():
            denominator = self._denominator(norm, self._lower_bound(narrows=True))
            # X is cast too, because a float16 converter may retype it.
            operands = (self._inputs[0], denominator)
            return [op("Div", *(op("Cast", v, to=int(ir.DataType.FLOAT)) for v in operands))]
        denominator = self._denominator(norm, self._lower_bound())
        multiplies = Style.MULTIPLIES_BY_INVERSE in self._style
        if scale is not None:
            scale = self._align(scale, x, norm)
            if Style.SCALES_THE_NORM in self._style and multiplies:
                return [op("Mul", x, op("Div", scale, denominator))]
            if Style.SCALES_THE_NORM in self._style:
                return [op("Div", x, op("Div", denominator, scale))]
        y = op("Mul", x, op("Reciprocal", denominator)) if multiplies else op("Div", x, denominator)
        return [self._scaled(y, scale)]

    def _scaled(self, y: ir.Value, scale: ir.Value | None) -> ir.Value:
        if scale is None:
            return y
        if Style.SCALES_BY_MUL in self._style:
            return self._op("Mul", y, scale)
        return self._op("Div", y, self._op("Reciprocal", scale))

    def _narrows_the_norm(self) -> bool:
        return (
            Style.NARROWS_THE_NORM in self._style
            and self._stash.value == ir.DataType.DOUBLE
            and all(node_dtype(node) == ir.DataType.FLOAT for node in self._callers)
        )

    def _is_one_operator(self) -> bool:
        """Whether LpNormalization serves all callers: it has no epsilon, and one fixed axis."""
        axes, *others = (node.attributes["axes"].value for node in self._callers)
        return (
            Style.IS_ONE_OPERATOR in self._style
            and len(axes or ()) == 1
            and all(other == axes for other in others)
            and not any(map(self._is_used, spec.EPSILONS))
        )

    def _lp_normalization(self, x: ir.Value) -> ir.Value:
        return self._op("LpNormalization", x, axis=self._callers[0].attributes["axes"].value[0])

    def _cosine(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        op = self._op
        if Style.RANKS_AGREE not in self._style:
            a, b = self._with_rank_of(a, b), self._with_rank_of(b, a)
        cosine, keepdims = (
            self._in_range(self._cosine_with_axes(a, b)),
            self._attributes["keepdims"],
        )
        if all(node.attributes["keepdims"].value for node in self._callers):
            return [cosine]
        if all(node.attributes["keepdims"].value == 0 for node in self._callers):
            return [op("Squeeze", cosine, self._axes())]
        return [op("ReduceSum", cosine, self._axes(), keepdims=keepdims)]

    def _cosine_with_axes(self, a: ir.Value, b: ir.Value) -> ir.Value:
        op, has_min_product = self._op, self._is_used("min_product")
        if self._is_one_operator() and not has_min_product:
            return self._sum(self._scaled(self._lp_normalization(a), self._lp_normalization(b)))
        d_a, d_b = self._denominators(a, b)
        if has_min_product or Style.MULTIPLIES_A_BY_B in self._style:
            return self._quotient(self._sum(op("Mul", a, b)), d_a, d_b)
        # This is a * (b / d_b), with no Mul to quantise and no product to overflow float16.
        return op("Div", self._sum(op("Div", a, op("Div", d_b, b))), d_a)

    def _pairwise(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        if self._is_used("min_product") or Style.MULTIPLIES_A_BY_B in self._style:
            d_a, d_b = self._denominators(a, b)
            return [self._in_range(self._quotient(self._dots(a, b), d_a, self._as_row(d_b)))]
        return [self._in_range(self._dots(*self._forward(a), *self._forward(b)))]

    def _denominators(self, a: ir.Value, b: ir.Value) -> list[ir.Value]:
        bound = self._lower_bound(needs_guard=not self._all_exceed_zero(["min_product"]))
        return [self._denominator(self._norm(x, self._style), bound) for x in (a, b)]

    def _quotient(self, dots: ir.Value, d_a: ir.Value, d_b: ir.Value) -> ir.Value:
        op = self._op
        if self._all_exceed_zero(["min_product"]):  # Then every caller's chain had this Mul too.
            return op(
                "Div", dots, self._at_least(op("Mul", d_a, d_b), self._epsilon("min_product"))
            )
        if self._is_used("min_product"):
            d_a = op("Max", d_a, op("Div", self._epsilon("min_product"), d_b))
        return op("Div", op("Div", dots, d_b), d_a)

    def _in_range(self, cosine: ir.Value) -> ir.Value:
        """Rounding can take the cosine of equal rows past 1, where an Acos would give NaN."""
        return self._op("Clip", cosine, self._real(-1.0), self._real(1.0))

    def _as_row(self, column: ir.Value) -> ir.Value:
        """From […, M, 1] to […, 1, M], at any rank."""
        return self._op("Unsqueeze", self._op("Squeeze", column, self._ints(-1)), self._ints(-2))

    def _dots(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Each row of a times each row of b."""
        op, is_float = self._op, self._stash.value != ir.DataType.DOUBLE
        if Style.IS_AN_EINSUM in self._style:
            return self._einsum(a, b)
        if self._rank(1) != 2 or (Style.IS_A_MATMUL in self._style and is_float):
            return self._matmul(a, b)
        # With beta=1 or as a MatMul, ONNX Runtime's quantiser would narrow a constant table.
        gemm = partial(op, "Gemm", transB=1, beta=0.0)
        if self._rank(0) == 2:
            return gemm(a, b)
        leading = op("Slice", op("Shape", a), self._ints(0), self._ints(-1))
        count = op("Slice", op("Shape", b), self._ints(0), self._ints(1))
        return self._reshape(
            gemm(op("Flatten", a, axis=-1), b), op("Concat", leading, count, axis=0)
        )

    def _matmul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        # ONNX Runtime before 1.23 turns a Transpose and a MatMul into a node that has no float64.
        is_float = not self._stash.is_ref() and self._stash.value != ir.DataType.DOUBLE
        if (rank := self._rank(1)) and is_float:
            columns = self._op("Transpose", b, perm=[*range(rank - 2), rank - 1, rank - 2])
            return self._op("MatMul", a, columns)
        return self._einsum(a, b)

    def _einsum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        if not self._rank(1) or self._rank(1) != self._rank(0):
            a, b = self._with_rank_of(a, b), self._with_rank_of(b, a)
        return self._op("Einsum", a, b, equation="...nd,...md->...nm")

    def _rank(self, position: int) -> int | None:
        """An input's rank, if the file gives it and it is the same in all callers."""
        shapes = (getattr(node.inputs[position], "shape", None) for node in self._callers)
        rank, *others = {None if shape is None else len(shape) for shape in shapes}
        return None if others else rank

    def _with_rank_of(self, x: ir.Value, other: ir.Value) -> ir.Value:
        op, shape = self._op, self._op("Shape", x)
        missing = op("Sub", op("Shape", op("Shape", other)), op("Shape", shape))
        ones = op("Expand", self._ints(1), op("Max", missing, self._ints(0)))
        return self._reshape(x, op("Concat", ones, shape, axis=0))

    def _gradient(self, dy: ir.Value, x: ir.Value, scale: ir.Value | None = None) -> list[ir.Value]:
        op, zero = self._op, self._real(0.0)
        norm = self._norm(x, Style.STORES_SQUARES | Style.SQUARES_BY_MUL)
        min_norm = self._epsilon("min_norm")
        denominator = self._denominator(norm, min_norm)
        denominator = op("Where", self._is_zero(denominator), self._real(math.inf), denominator)
        upstream = dy if scale is None else op("Mul", dy, self._align(scale, x, norm))
        projection = op("Div", op("Div", self._sum(op("Mul", upstream, x)), norm), denominator)
        clamped = op("Or", op("Less", norm, min_norm), self._is_zero(norm))
        along = op("Mul", x, op("Where", clamped, zero, projection))
        dx = op("Div", op("Sub", upstream, along), denominator)
        if scale is None:
            return [dx]
        return [dx, self._sum_like(op("Mul", dy, op("Div", x, denominator)), scale)]

    def _norm(self, x: ir.Value, style: Style) -> ir.Value:
        if Style.SQUARES_BY_MUL in style:
            total = self._sum(self._op("Mul", x, x))
        elif Style.STORES_SQUARES in style:
            total = self._sum(self._op("Pow", x, self._real(2.0)))
        elif self._is_used("sum_epsilon") or self._stash.value != ir.DataType.FLOAT:
            # ONNX Runtime 1.19 takes the root of a float64 ReduceL2 in float32.
            total = self._reduce("ReduceSumSquare", x)
        else:
            return self._reduce("ReduceL2", x)
        return self._op("Sqrt", self._plus(total, "sum_epsilon"))

    def _denominator(self, norm: ir.Value, lower_bound: ir.Value | None) -> ir.Value:
        if lower_bound is not None:
            norm = self._at_least(norm, lower_bound)
        return self._plus(norm, "norm_epsilon")

    def _at_least(self, value: ir.Value, bound: ir.Value) -> ir.Value:
        # Clip is several times faster than Max, and by default it would clamp infinity too.
        return self._op("Clip", value, bound, self._real(math.inf))

    def _all_exceed_zero(self, epsilons: Sequence[str]) -> bool:
        return all(
            sum(node.attributes[name].value or 0 for name in epsilons) > _NEGLIGIBLE_EPSILON
            for node in self._callers
        )

    def _lower_bound(self, *, needs_guard: bool = True, narrows: bool = False) -> ir.Value | None:
        """min_norm, or at least the zero guard if a caller has no epsilon to keep d above 0."""
        min_norm = self._epsilon("min_norm") if self._is_used("min_norm") else None
        if not needs_guard or self._all_exceed_zero(spec.EPSILONS):
            return min_norm
        guard = self._real(NARROWED_ZERO_GUARD) if narrows else self._zero_guard()
        return guard if min_norm is None else self._op("Max", guard, min_norm)

    def _zero_guard(self) -> ir.Value:
        if not self._stash.is_ref():
            return self._real(2.0 ** ZERO_GUARD_LOG2[self._stash.value])
        op, double_number = self._op, int(ir.DataType.DOUBLE)
        stash_number = op("Constant", value_int=self._stash)
        is_double = op("Equal", stash_number, op("Constant", value_int=double_number))
        single, double = (self._real(float(log2)) for log2 in ZERO_GUARD_LOG2.values())
        return op("Pow", self._real(2.0), op("Where", is_double, double, single))

    def _align(self, scale: ir.Value, x: ir.Value, norm: ir.Value) -> ir.Value:
        """S in a shape that broadcasts over X, whatever the two ranks."""
        if Style.SCALE_BROADCASTS in self._style:
            return scale
        op, shape, one = self._op, self._op("Shape", x), self._ints(1)
        is_kept = op("Equal", shape, op("Shape", norm))
        is_unit = op("Or", is_kept, op("Equal", op("Size", scale), one))
        target = op("Where", is_unit, one, shape)
        # ONNX Runtime 1.19 does not reduce negative axes of an empty tensor. Any S serves then.
        parts = (op("Reshape", part, self._ints(-1)) for part in (scale, self._real(0.0)))
        flat = op("Concat", *parts, axis=0)
        return self._reshape(op("Slice", flat, self._ints(0), op("ReduceProd", target)), target)

    def _sum_like(self, terms: ir.Value, scale: ir.Value) -> ir.Value:
        """Sum the terms to S's shape. Viewed as (outer, S's size, inner), the axes are fixed."""
        op, shape, one = self._op, self._op("Shape", terms), self._ints(1)
        rank = op("Shape", shape)
        after_axes = op("Add", op("ReduceMax", op("Mod", self._axes(), rank)), one)
        trailing = op("Slice", op("Concat", shape, one, axis=0), after_axes, op("Add", rank, one))
        size = op("Mul", op("Size", scale), one)
        known = op("Max", op("Concat", size, op("ReduceProd", trailing), axis=0), one)
        view = op("Reshape", terms, op("Concat", self._ints(-1), known, axis=0))
        sums = op("ReduceSum", view, self._ints(0, 2), keepdims=0)
        return self._reshape(op("Slice", sums, self._ints(0), size), op("Shape", scale))

    def _reshape(self, value: ir.Value, shape: ir.Value) -> ir.Value:
        return self._op("Reshape", value, shape, **({"allowzero": 1} if self._opset > 13 else {}))

    def _sum(self, value: ir.Value) -> ir.Value:
        return self._op("ReduceSum", value, self._axes(), keepdims=1)

    def _reduce(self, op_type: str, value: ir.Value) -> ir.Value:
        if self._opset < _AXES_INPUT_OPSET:
            return self._op(op_type, value, axes=self._axes_attribute(), keepdims=1)
        return self._op(op_type, value, self._axes(), keepdims=1)

    def _is_used(self, epsilon: str) -> bool:
        return any(node.attributes[epsilon].value != 0 for node in self._callers)

    def _plus(self, value: ir.Value, epsilon: str) -> ir.Value:
        # Unlike Add, Sum is not quantised.
        return self._op("Sum", value, self._epsilon(epsilon)) if self._is_used(epsilon) else value

    def _is_zero(self, value: ir.Value) -> ir.Value:
        # Nothing here is negative, and ONNX Runtime 1.19 has no Equal for doubles.
        return self._op("LessOrEqual", value, self._real(0.0))

    def _axes(self) -> ir.Value:
        return self._op("Constant", value_ints=self._axes_attribute())

    def _axes_attribute(self) -> ir.Attr:
        # ONNX Runtime 1.19 does not reduce the negative axes of an empty tensor.
        if self._callers[0].op_type == spec.PAIRWISE and self._rank(0) == self._rank(1) == 2:
            return ir.AttrInt64s("axes", [1])
        return self._attributes["axes"]

    def _ints(self, *values: int) -> ir.Value:
        return self._op("Constant", value_ints=list(values))

    def _epsilon(self, name: str) -> ir.Value:
        """A constant if all callers share the value, since converters can retype a constant."""
        value, *others = {node.attributes[name].value for node in self._callers}
        if value is None or others:
            return self._widen(self._op("Constant", value_float=self._attributes[name]))
        return self._real(float(np.float32(value)))

    def _real(self, value: float) -> ir.Value:
        """A tensor, because float16 converters overlook a Constant's value_float."""
        if self._stash.is_ref():
            return self._widen(self._op("Constant", value=ir.tensor(value, ir.DataType.FLOAT)))
        return self._op("Constant", value=ir.tensor(value, ir.DataType(self._stash.value)))

    def _widen(self, value: ir.Value) -> ir.Value:
        return self._op("Cast", value, to=self._stash)
