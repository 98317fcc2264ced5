"""The algebra of the matcher: expressions that stay in the form of the operator's formula.

Each method gives the expression after one more arithmetic step, or raises MismatchError.
"""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from l2norm.graph.fallback import Style
from l2norm.graph.match.constants import rounded
from l2norm.graph.match.facts import Fact
from l2norm.graph.match.layout import Layout
from l2norm.graph.match.reasons import MismatchError, other_formula

# Exporters write "no upper bound" as the largest float.
_FLOAT32_MAX, _FLOAT64_MAX = 3.4e38, 1.79e308
MAX_FACTORS = 4
TEST_MISUSED = "a test of the norm is used in another formula"
MEAN = other_formula("the squares are averaged, as in RMSNorm and LayerNorm")
DIFFERENT_NORMS = "it combines two different norms, in a form that CosineSimilarity cannot take"


@dataclass(frozen=True, slots=True)
class View:
    """The elements of x, perhaps rearranged, widened or with other signs: it has x's norm."""

    layout: Layout
    signs: frozenset[str] = frozenset()  # which of Abs, and then Neg, were applied


@dataclass(frozen=True, slots=True)
class Power:
    """coefficient * |x| ** exponent + offset."""

    layout: Layout
    exponent: float
    coefficient: float = 1.0
    offset: float = 0.0
    style: Style = Style.PLAIN  # how the squares are made

    def times(self, constant: float) -> "Power":
        """self * constant."""
        if not 0 < constant < math.inf:
            raise MismatchError(f"the squares are multiplied by {constant:g}")
        return replace(self, coefficient=self.coefficient * constant, offset=self.offset * constant)


@dataclass(frozen=True, slots=True)
class Flawed:
    """Something computed from a norm of x that our operator cannot express."""

    layout: Layout
    reason: str


@dataclass(frozen=True, slots=True)
class Norm:
    """coefficient * factors * d ** exponent, with d the formula's denominator over `summed`."""

    layout: Layout
    summed: frozenset[int]
    exponent: float
    sum_epsilon: float = 0.0
    min_norm: float = 0.0
    norm_epsilon: float = 0.0
    coefficient: float = 1.0
    factors: tuple[ir.Value, ...] = ()
    replaces_zero: bool = False  # the chain has another value on zero rows, which cannot matter
    in_double: bool = False
    style: Style = Style.PLAIN
    reduction: Fact | None = None  # the first sum, which reads all of x
    from_end: bool | None = None  # whether the reduction's axes are negative, if it lists any

    @property
    def epsilons(self) -> tuple[float, float, float]:
        """In the order of `spec.EPSILONS`."""
        return self.sum_epsilon, self.min_norm, self.norm_epsilon

    @property
    def is_plain(self) -> bool:
        """Whether this is a power of the bare norm."""
        return not (any(self.epsilons) or self.factors or self.replaces_zero)

    @property
    def _is_mean(self) -> bool:
        """Whether the sum is divided by its length, or by one less, as a variance is."""
        if self.exponent != 2 or not 0 < self.coefficient < 1:
            return False
        length = self.layout.count(self.summed)
        return length is None or abs(1 / self.coefficient - length) <= 1 + length / 100

    def has_same_rows(self, other: "Norm") -> bool:
        """Whether both come from the same sums of squares."""
        return self.summed == other.summed and self.layout.is_like(other.layout)

    def has_same_denominator(self, other: "Norm") -> bool:
        """Whether both are powers of one d."""
        return self.epsilons == other.epsilons and self.has_same_rows(other)

    def _need_no_factors(self) -> None:
        if self.factors:
            raise MismatchError("the norm is combined with a tensor that is not a constant")

    def _need_guardable(self, constant: float) -> None:
        self._need_no_factors()
        if self.coefficient < 0 or math.isnan(constant):
            raise MismatchError("the norm's guards do not reduce to the operator's epsilons")

    def power(self, exponent: float) -> "Norm":
        """self ** exponent."""
        self._need_no_factors()
        if self._is_mean:
            raise MismatchError(MEAN)
        if not exponent or not math.isfinite(exponent) or (self.coefficient < 0 and exponent % 1):
            raise MismatchError(f"the norm is raised to the power {exponent:g}")
        coefficient = self.coefficient**exponent
        return replace(self, exponent=self.exponent * exponent, coefficient=coefficient)

    def times(self, constant: float) -> "Norm":
        """self * constant."""
        if not 0 < abs(coefficient := self.coefficient * constant) < math.inf:
            raise MismatchError(f"the norm is multiplied by {constant:g}")
        return replace(self, coefficient=coefficient)

    def times_tensor(self, factor: ir.Value) -> "Norm":
        """self * factor."""
        if self.exponent != -1 or len(self.factors) == MAX_FACTORS:
            raise MismatchError("the norm is multiplied by a tensor that is not a constant")
        return replace(self, factors=(*self.factors, factor))

    def times_norm(self, other: "Norm") -> "Norm":
        """self * other."""
        other._need_no_factors()
        if not self.has_same_denominator(other) or not self.exponent + other.exponent:
            raise MismatchError(DIFFERENT_NORMS)
        return replace(
            self,
            exponent=self.exponent + other.exponent,
            coefficient=self.coefficient * other.coefficient,
            in_double=self.in_double or other.in_double,
            replaces_zero=self.replaces_zero or other.replaces_zero,
        )

    def plus(self, constant: float) -> "Norm":
        """self + constant."""
        if constant == 0:
            return self
        self._need_guardable(constant)
        if constant < 0:
            raise MismatchError("the epsilon is negative")
        epsilon = constant / self.coefficient
        if self.exponent == 1:
            return replace(self, norm_epsilon=self.norm_epsilon + epsilon)
        if self.exponent != 2 or self.norm_epsilon:
            raise MismatchError("a constant is added where the operator has no epsilon")
        min_norm = math.sqrt(self.min_norm**2 + epsilon) if self.min_norm else 0.0
        return replace(self, sum_epsilon=self.sum_epsilon + epsilon, min_norm=min_norm)

    def at_least(self, bound: float) -> "Norm":
        """max(self, bound)."""
        self._need_guardable(bound)
        return self if bound <= 0 else self._floor(bound, is_floor=self.exponent > 0)

    def at_most(self, bound: float) -> "Norm":
        """min(self, bound)."""
        self._need_guardable(bound)
        if bound >= (_FLOAT64_MAX if self.in_double else _FLOAT32_MAX):
            return self
        return self._floor(bound, is_floor=self.exponent < 0 and bound > 0)

    def _floor(self, bound: float, is_floor: bool) -> "Norm":
        if not is_floor:
            raise MismatchError(other_formula("the norm is clamped from above"))
        least = (bound / self.coefficient) ** (1 / self.exponent)
        return replace(self, min_norm=max(self.min_norm, least - self.norm_epsilon))


@dataclass(frozen=True, slots=True)
class Threshold:
    """A mask of `weight` and 0 from norm < bound or its opposite. Bound 0 tests norm == 0."""

    layout: Layout
    norm: Norm
    bound: float
    is_below: bool
    weight: float = 1.0

    def choose(self, below: float, above: Norm, dtype: ir.DataType | None = None) -> Norm:
        """where(norm < bound, below, above), with a result of this type."""
        if self.bound == 0 and self.norm.has_same_rows(above) and not math.isnan(below):
            return replace(above, replaces_zero=True)
        if self.bound == 0 or not self.norm.has_same_denominator(above):
            raise MismatchError("a Where tests one norm and picks another")
        least = (self.bound / self.norm.coefficient) ** (1 / self.norm.exponent)
        edge = above.coefficient * least**above.exponent
        is_edge = dtype is not None and rounded(below, dtype) == rounded(edge, dtype)
        if not (is_edge or math.isclose(below, edge, rel_tol=2e-7)):
            raise MismatchError("a Where replaces small norms by a value other than its threshold")
        return above.at_least(edge) if above.exponent > 0 else above.at_most(edge)

    def combine(self, norm: Norm, is_product: bool) -> Norm:
        """norm * self or norm + self, which is how tf2onnx writes a Where."""
        changes_only_zero_rows = (
            not self.is_below and self.weight == 1 if is_product else self.is_below
        )
        if self.bound or not changes_only_zero_rows or self.layout != self.norm.layout:
            raise MismatchError(TEST_MISUSED)
        return self.choose(self.weight, norm)


Form = Norm | Flawed | Threshold
