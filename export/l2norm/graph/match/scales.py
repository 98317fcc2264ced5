"""A matched normalisation, and which of the factors around it can become its scale."""

from dataclasses import dataclass, field, replace

import ml_dtypes
import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Style
from l2norm.graph.match.facts import Fact, Facts
from l2norm.graph.match.layout import Layout
from l2norm.graph.match.norms import MAX_FACTORS
from l2norm.graph.nodes import made_by


def is_normal(number: float, dtype: ir.DataType) -> bool:
    """Whether the type holds the number to its full precision."""
    limits = ml_dtypes.finfo(dtype.numpy())
    return float(limits.smallest_normal) <= abs(number) <= float(limits.max)


@dataclass(frozen=True)
class Match:
    """A node's output is L2Normalization(x) * coefficient * scales * other_factors."""

    x: ir.Value
    attributes: spec.Attributes
    dtype: ir.DataType
    stash: ir.DataType
    layout: Layout = field(compare=False)
    style: Style
    coefficient: float = 1.0
    scales: tuple[ir.Value, ...] = ()  # each holds one value, or one per position
    other_factors: tuple[ir.Value, ...] = ()
    absorbed: ir.Value | None = None  # the output before the last scale, no longer needed
    is_cast: bool = False  # x must first be cast to `dtype`
    repeat: ir.Node | None = None  # the Expand or Tile that makes x, and can come last instead
    reduction: Fact | None = field(default=None, compare=False)

    @property
    def is_plain(self) -> bool:
        """Whether the output is the normalised x and no more."""
        return self.coefficient == 1 and not (self.scales or self.other_factors or self.is_cast)

    def times_constant(self, value: ir.Value, facts: Facts, exponent: int) -> "Match | None":
        """With value ** exponent in the coefficient, if the value is one known number."""
        fact = facts[value]
        if not fact.fill or not is_normal(fact.fill, self.dtype):
            return None
        coefficient = self.coefficient * fact.fill**exponent
        if not self.layout.contains(fact.shape) or not is_normal(coefficient, self.dtype):
            return None
        return replace(self, coefficient=coefficient)._if_safe()

    def times(self, value: ir.Value, facts: Facts) -> "Match | None":
        """With the value as a further scale, if it can be one."""
        if scaled := self.times_constant(value, facts, exponent=1):
            return scaled
        expand = made_by(value, "Expand")
        if expand is not None and self.layout.contains(facts[value].shape):
            value = expand.inputs[0] or value  # weight.expand_as(y) holds no more than the weight
        if not self.layout.fits_scale(facts[value].shape, self.attributes.axes):
            return None
        return replace(self, scales=(*self.scales, value))._if_safe()

    def _if_safe(self) -> "Match | None":
        """None if there are too many scales. In float16, even a product of two may overflow."""
        most = 1 if self.dtype == ir.DataType.FLOAT16 else MAX_FACTORS
        return self if len(self.scales) + (self.coefficient != 1) <= most else None
