"""Reads a value as a product of powers of norms and of other tensors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from operator import not_
from typing import NamedTuple

import onnx_ir as ir

from l2norm.graph.match.dots import MATRIX_PRODUCTS, read_dot
from l2norm.graph.match.facts import Fact, Facts
from l2norm.graph.match.norms import Norm
from l2norm.graph.match.rules import FLOAT_TYPES, Tracer
from l2norm.graph.nodes import CASTS, made_by, origins

_COPIES = ("Identity", "Reshape", *CASTS)
_MAX_DEPTH = 10
_LARGEST = 3.4e38  # exporters write this for "no upper bound"


class Denominator(NamedTuple):
    """The operator's d, of one tensor."""

    x: Fact
    epsilons: tuple[float, float, float]
    place: tuple[tuple[int, ...], ...]  # which tells the two sides of x against itself apart

    @classmethod
    def of(cls, norm: Norm) -> "Denominator":
        """The one that the norm is a power of."""
        axes = (norm.layout.long(axis.sources) for axis in norm.layout.axes)
        return cls(norm.layout.x, norm.epsilons, tuple(dropwhile(not_, axes)))


class Clamped(NamedTuple):
    """max(the product of two denominators, least)."""

    denominators: frozenset[Hashable]
    least: float


@dataclass(frozen=True)
class Monomial:
    """coefficient * the product of key ** power. A key is a value, a Denominator or a Clamped."""

    coefficient: float = 1.0
    powers: Mapping[Hashable, float] = field(default_factory=dict)
    norms: tuple[Norm, ...] = ()  # where each Denominator came from
    nodes: tuple[ir.Node, ...] = ()  # that compute the product from its keys

    def __mul__(self, other: "Monomial") -> "Monomial":
        keys = {**self.powers, **other.powers}
        powers = {key: self.powers.get(key, 0) + other.powers.get(key, 0) for key in keys}
        return Monomial(
            self.coefficient * other.coefficient,
            {key: power for key, power in powers.items() if power},
            self.norms + other.norms,
            self.nodes + other.nodes,
        )

    def __pow__(self, exponent: float) -> "Monomial":
        powers = {key: power * exponent for key, power in self.powers.items()}
        return Monomial(self.coefficient**exponent, powers, self.norms, self.nodes)

    @property
    def tensors(self) -> list[ir.Value]:
        """The keys that are not norms. Empty unless each has the power 1."""
        values = [key for key in self.powers if isinstance(key, ir.Value)]
        return values if all(self.powers[value] == 1 for value in values) else []


class MonomialReader:
    """Expands the node that makes a value, and earlier nodes only if they hold a norm.

    It also looks through the copies and casts of what one of `sums` makes.
    """

    def __init__(self, facts: Facts, tracer: Tracer, sums: Sequence[str] = ()) -> None:
        self._facts, self._tracer, self._sums = facts, tracer, sums

    def read(self, value: ir.Value, depth: int = 0, is_top: bool = True) -> Monomial:
        """A value that cannot be expanded is a key of its own."""
        facts, form, leaf = self._facts, self._tracer.forms.get(value), Monomial(powers={value: 1})
        if isinstance(form, Norm) and not form.factors and form.coefficient > 0:
            return _of_norm(form)
        if (fill := facts[value].fill) is not None and set(facts[value].shape or ()) <= {1}:
            return Monomial(fill) if 0 <= fill < _LARGEST else leaf
        if form and (product := made_by(value, *MATRIX_PRODUCTS)):
            return self._outer_product(product) or leaf
        copy = self._copy(value)
        node = copy or made_by(value, "Clip", "Div", "Max", "Mul", "Pow", "Reciprocal", "Sqrt")
        if node is None or depth > _MAX_DEPTH:
            return leaf
        if not (is_top or form or (copy and made_by(origins(value, *_COPIES)[-1], *self._sums))):
            return leaf
        inputs = [operand for operand in node.inputs[: 1 if copy else None] if operand is not None]
        # Copies at the top do not count, so that a product behind a Cast is still looked into.
        parts = [self.read(v, depth + 1, is_top and bool(copy)) for v in inputs]
        result = _combined(node, parts, facts)
        return result * Monomial(nodes=(node,)) if result else leaf

    def _copy(self, value: ir.Value) -> ir.Node | None:
        if (node := made_by(value, *_COPIES)) is None:
            return None
        before, after = self._facts[node.inputs[0]], self._facts[value]
        keeps_shape = node.op_type != "Reshape" or before.shape == after.shape is not None
        return node if keeps_shape and before.dtype in FLOAT_TYPES else None

    def _outer_product(self, node: ir.Node) -> Monomial | None:
        """A matrix product of two norms that sums over nothing."""
        dot = read_dot(node, [value for value in node.inputs if value is not None], self._facts)
        if dot is None or dot.summed:
            return None
        result = Monomial(nodes=(node,))
        for value, labels, _ in (dot.a, dot.b):
            norm = self._tracer.forms.get(value)
            if not isinstance(norm, Norm) or norm.factors or norm.coefficient <= 0:
                return None
            result *= _of_norm(replace(norm, layout=norm.layout.relabel(labels, dot.result)))
        return result


def _of_norm(norm: Norm) -> Monomial:
    return Monomial(norm.coefficient, {Denominator.of(norm): norm.exponent}, (norm,))


def _combined(node: ir.Node, parts: Sequence[Monomial], facts: Facts) -> Monomial | None:
    result: Monomial | None = parts[0]
    if node.op_type in ("Div", "Mul"):
        result = parts[0] * parts[1] ** (1 if node.op_type == "Mul" else -1)
    elif node.op_type in ("Pow", "Reciprocal", "Sqrt"):
        exponent = {"Reciprocal": -1, "Sqrt": 0.5}.get(node.op_type) or facts[node.inputs[-1]].fill
        is_positive = all(not isinstance(key, ir.Value) for key in parts[0].powers)
        result = parts[0] ** exponent if exponent and is_positive else None
    elif node.op_type == "Clip":
        top = facts[node.inputs[2]].fill if len(node.inputs) > 2 and node.inputs[2] else _LARGEST
        is_max = len(node.inputs) > 1 and node.inputs[1] is not None and (top or 0) >= _LARGEST
        result = _larger(parts[0], parts[1]) if is_max else None
    elif node.op_type == "Max":
        result = (len(parts) == 2 and (_larger(*parts) or _larger(*parts[::-1]))) or None
    return result


def _larger(a: Monomial, b: Monomial) -> Monomial | None:
    """max(a, b), if a / b is a positive power of the product of two denominators."""
    if not (a.coefficient and b.coefficient):  # an epsilon that was rounded to 0
        return a if a.coefficient and not any(isinstance(k, ir.Value) for k in a.powers) else None
    ratio = a * b**-1
    exponent, *others = set(ratio.powers.values()) or {0}
    is_product = [type(key) for key in ratio.powers] == [Denominator] * 2
    if others or exponent <= 0 or not is_product or any(isinstance(k, ir.Value) for k in b.powers):
        return None
    clamped = Clamped(frozenset(ratio.powers), ratio.coefficient ** (-1 / exponent))
    return b * Monomial(ratio.coefficient, {clamped: exponent}, a.norms, a.nodes)
