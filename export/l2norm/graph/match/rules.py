"""Follows x and its norms through the nodes of a graph. To teach it a spelling, add a rule here.

Every value is a View of some tensor, if only of itself. It may also be a Power of one, and a Norm
(or a Flawed one, or a Threshold on one). The three are independent: a norm can be normalised.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import onnx_ir as ir

from l2norm import spec
from l2norm.graph.fallback import Style
from l2norm.graph.match.facts import Attributes, Fact, Facts, is_unnamed, likely
from l2norm.graph.match.layout import Layout
from l2norm.graph.match.norms import MEAN, TEST_MISUSED, Flawed, Form, Norm, Power, Threshold, View
from l2norm.graph.match.reasons import MismatchError, fixable, other_order
from l2norm.graph.match.tables import root_of
from l2norm.graph.nodes import CASTS, MOVES, RESHAPES, made_by, reads_contents

FLOAT_TYPES = frozenset(map(ir.DataType, spec.TYPES.values()))
REDUCTIONS = frozenset(
    {
        "Einsum",
        "MatMul",
        "ReduceL1",
        "ReduceL2",
        "ReduceMax",
        "ReduceMean",
        "ReduceSum",
        "ReduceSumSquare",
    }
)
_COMPARISONS = {"Less": True, "LessOrEqual": True, "Greater": False, "GreaterOrEqual": False}


class Step(NamedTuple):
    """A node, with its function's attribute references resolved."""

    op_type: str
    inputs: Sequence[ir.Value | None]
    attributes: Attributes
    output: ir.Value


def _holds_exactly(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    if wide is None or narrow is None or not {wide, narrow} <= FLOAT_TYPES:
        return False
    return wide == narrow or wide.bitwidth > narrow.bitwidth


class Tracer:
    """Works out how each value depends on a norm. Give it the nodes in topological order."""

    def __init__(self, facts: Facts, function_graphs: Container[ir.Graph]) -> None:
        self._facts = facts
        self._function_graphs = function_graphs
        self._views: dict[ir.Value | None, View] = {}
        self._powers: dict[ir.Value | None, Power] = {}
        self.forms: dict[ir.Value | None, Form] = {}
        self._reductions: dict[Fact | None, list[ir.Value]] = defaultdict(list)
        self._layouts: dict[Fact, Layout] = {}  # the shapes of values whose rank is unknown
        self._rules: dict[str, Callable[[Step], Form]] = {
            "Abs": lambda step: self._norm(step.inputs[0]).at_least(0),
            "Add": self._add,
            "Clip": self._clip,
            "Div": self._divide,
            "Equal": self._compare,
            "Max": self._extremum,
            "Min": self._extremum,
            "Mul": self._multiply,
            "Neg": lambda step: self._norm(step.inputs[0]).times(-1),
            "Not": self._negate,
            "Pow": self._raise,
            "Reciprocal": lambda step: self._norm(step.inputs[0]).power(-1),
            "Relu": lambda step: self._norm(step.inputs[0]).at_least(0),
            "Sqrt": lambda step: self._norm(step.inputs[0]).power(0.5),
            "Sub": self._add,
            "Sum": self._add,
            "Where": self._where,
            **dict.fromkeys(_COMPARISONS, self._compare),
            **dict.fromkeys(MOVES, self._move_form),
        }

    def view(self, value: ir.Value | None) -> View:
        """Which tensor's elements a value holds, and where."""
        return self._views.get(value) or View(Layout.of(self._facts[value]))

    def source(self, value: ir.Value | None) -> Fact:
        """The x of a value's view."""
        return self._views[value].layout.x if value in self._views else self._facts[value]

    def as_factor(self, einsum: Step, operand: ir.Value) -> Norm:
        """One of an Einsum's two operands, as a Mul would take it to give the same result."""
        norm, position = self._norm(operand), einsum.inputs.index(operand)
        if norm.factors:
            raise MismatchError("an Einsum comes after the norm is scaled by a tensor")
        rank = len(self.view(einsum.inputs[1 - position]).layout.axes)
        layout = norm.layout.spread(einsum.attributes["equation"], position, rank)
        return replace(norm, layout=layout)

    def is_needed_beyond(self, reduction: Fact | None, ends: Container[ir.Node]) -> bool:
        """Whether a sum of squares must still be computed once these nodes no longer read it."""
        values = list(dict.fromkeys(self._reductions[reduction]))
        seen = set(values)
        for value in values:
            if value.is_graph_output() and value.graph not in self._function_graphs:
                return True
            for reader, position in value.uses():
                if (
                    reader in ends
                    or not reads_contents(reader, position)
                    or reader.outputs[0] in seen
                ):
                    continue
                if reader.outputs[0] not in self.forms and not reader.domain:
                    return True
                seen.add(reader.outputs[0])
                values += [reader.outputs[0]] if reader.outputs[0] in self.forms else []
        return False

    def forget(self, value: ir.Value) -> None:
        """A function's values are traced afresh for each call."""
        for table in (self._views, self._powers, self.forms):
            table.pop(value, None)

    def carry(self, source: ir.Value | None, target: ir.Value) -> None:
        """Pass a value into or out of a function."""
        self.forget(target)
        self._facts[target] = self._facts[source]
        if source in self._views:
            self._views[target] = self._views[source]
        if source in self._powers:
            self._powers[target] = self._powers[source]
        if form := self.forms.get(source):
            if isinstance(form, Norm) and form.factors:
                form = Flawed(form.layout, "its scale comes from another function")
            self.forms[target] = form

    def trace(self, step: Step) -> None:
        """Work out what a standard node's output is."""
        with suppress(MismatchError):
            if view := self._next_view(step):
                self._views[step.output] = view
        with suppress(MismatchError):
            if power := self._next_power(step):
                self._powers[step.output] = power
        if form := self._next_form(step):
            self.forms[step.output] = form
        traced = form or self._views.get(step.output) or self._powers.get(step.output)
        if traced and not traced.layout.has_rank and not isinstance(traced, Flawed):
            self._layouts[self._facts[step.output]] = traced.layout

    # Layout

    def _axes(self, step: Step) -> list[int] | None:
        """From the attribute or the input, whichever the opset has; None if there are none."""
        if len(step.inputs) < 2 or step.inputs[1] is None:
            return list(step.attributes.get("axes", ())) or None
        if (axes := self._facts[step.inputs[1]].ints) is None:
            raise MismatchError("its axes are not constant")
        return axes or None

    def _target(self, value: ir.Value | None) -> Sequence[int | str | None] | None:
        fact = self._facts[value]
        if fact.data is not None:
            return fact.data.ravel().tolist()
        if fact.shape_of is not None:
            return (self._layouts.get(fact.shape_of) or Layout.of(fact.shape_of)).sizes
        return None

    def _expanded(self, step: Step) -> Sequence[int | str | None] | None:
        """An Expand's target shape. A computed size, such as h // 2, takes the file's name."""
        target, result = self._target(step.inputs[1]), self._facts[step.output].shape
        if target is None or result is None:
            return result if target is None else target
        named = zip(target, result[len(result) - len(target) :], strict=False)
        return [name if size is None else size for size, name in named]

    def _move(self, layout: Layout, step: Step) -> Layout:
        if step.op_type in CASTS and self._facts[step.output].dtype not in FLOAT_TYPES:
            raise MismatchError("the norm is cast to a type that loses it")
        if step.op_type == "Transpose":
            return layout.transpose(step.attributes.get("perm"))
        if step.op_type == "Expand":
            return layout.broadcast(self._expanded(step))
        if step.op_type == "Tile":
            return layout.tile(self._target(step.inputs[1]))
        if step.op_type in ("Squeeze", "Unsqueeze") and (axes := self._axes(step)):
            return layout.squeeze(axes) if step.op_type == "Squeeze" else layout.unsqueeze(axes)
        if step.op_type in RESHAPES:
            result = self._facts[step.output]
            is_guess = result.is_rank_doubtful and step.op_type == "Squeeze"
            return layout.reshape(None if is_guess else result.shape)
        return layout

    def _next_view(self, step: Step) -> View | None:
        if step.op_type in ("Abs", "Neg"):
            view = self.view(step.inputs[0])
            signs = {"Abs"} if step.op_type == "Abs" else view.signs ^ {"Neg"}
            return View(view.layout, frozenset(signs))
        if step.op_type not in MOVES:
            return None
        view = self.view(step.inputs[0])
        layout = self._move(view.layout, step)
        if step.op_type in CASTS:
            is_faithful = _holds_exactly(self._facts[step.output].dtype, layout.x.dtype)
        elif step.op_type in ("Expand", "Tile") or not layout.has_rank:
            is_faithful = layout == view.layout
        else:
            is_faithful = True
        # Where the file names a size that we could not, later nodes go by its name.
        sizes = zip(layout.sizes, self._facts[step.output].shape or (), strict=False)
        is_renamed = any(
            ours != named and not is_unnamed(named) and (is_unnamed(ours) or likely(named) != named)
            for ours, named in sizes
        )
        return View(layout, view.signs) if is_faithful and not is_renamed else None

    # Sums of squares

    def _square(self, inputs: Sequence[ir.Value | None], style: Style) -> Power | None:
        if len(inputs) != 2 or self.source(inputs[0]) is not self.source(inputs[1]):
            return None
        a, b = map(self.view, inputs)
        is_square = a.signs == b.signs and a.layout.is_like(b.layout)
        return Power(a.layout, 2, style=style) if is_square else None

    def _scaled(self, power: Power, factor: ir.Value | None, exponent: int = 1) -> Power:
        constant, layout = self._constant(factor, power.layout)
        return replace(power.times(constant**exponent if constant else 0), layout=layout)

    def _product(self, step: Step) -> Power | None:
        """x * x, c * x**2 or (c * x) * x."""
        style = Style.STORES_SQUARES | Style.SQUARES_BY_MUL
        if square := self._square(step.inputs, style):
            return square
        for a, b in permutations(step.inputs):
            if power := self._powers.get(a):
                return self._scaled(power, b)
            inner = made_by(a, "Mul") if a else None
            for x, factor in permutations(inner.inputs) if inner else ():
                if square := self._square((x, b), style):
                    return self._scaled(square, factor)
        return None

    def _next_power(self, step: Step) -> Power | None:
        if step.op_type == "Mul":
            return self._product(step)
        if step.op_type == "Div" and (power := self._powers.get(step.inputs[0])):
            return self._scaled(power, step.inputs[1], exponent=-1)
        if step.op_type == "Abs":
            return self._powers.get(step.inputs[0]) or Power(self.view(step.inputs[0]).layout, 1)
        if step.op_type == "Pow":
            exponent, layout = self._constant(step.inputs[1], self.view(step.inputs[0]).layout)
            return Power(layout, exponent, style=Style.STORES_SQUARES)
        if step.op_type == "Add":
            for term, other in permutations(step.inputs):
                if (power := self._powers.get(term)) and not power.offset:
                    offset, layout = self._constant(other, power.layout)
                    return replace(power, layout=layout, offset=offset) if offset >= 0 else None
        if step.op_type in MOVES and (power := self._powers.get(step.inputs[0])):
            return replace(power, layout=self._move(power.layout, step))
        return None

    def _summand(self, step: Step) -> Power | Norm | None:
        """What a reduction adds up, if that is part of a norm."""
        operand = step.inputs[0]
        if step.op_type == "Einsum" and len(step.inputs) > 1:
            return self._square(step.inputs, Style.STORES_SQUARES)
        if step.op_type == "MatMul":
            return self._self_product(step)
        if step.op_type in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
            return Power(self.view(operand).layout, 1 if step.op_type == "ReduceL1" else 2)
        partial = self.forms.get(operand)
        if isinstance(partial, Norm) and partial.exponent == 2 and partial.is_plain:
            return partial
        if root := root_of(self._facts[operand], self._facts.stored):
            return Power(Layout.of(root), 2, style=Style.STORES_SQUARES | Style.SQUARES_BY_MUL)
        return self._powers.get(operand)

    def _self_product(self, step: Step) -> Power | None:
        """A row times the same values as a column."""
        if self.source(step.inputs[0]) is not self.source(step.inputs[1]):
            return None
        row, column = map(self.view, step.inputs)
        rank = len(column.layout.axes)
        if rank < 2 or not row.layout.has_rank or row.layout.sizes[-2:-1] != (1,):
            return None
        turned = column.layout.transpose([*range(rank - 2), rank - 1, rank - 2])
        is_square = row.signs == column.signs and row.layout.is_like(turned)
        return Power(turned, 2, style=Style.STORES_SQUARES) if is_square else None

    def _reduced(self, step: Step, layout: Layout) -> tuple[Layout, frozenset[int]]:
        if step.op_type == "Einsum":
            return layout.contract(step.attributes["equation"], len(step.inputs))
        if step.op_type == "MatMul":
            return layout.reduce([-1], keep=True)
        if (axes := self._axes(step)) is None and step.attributes.get("noop_with_empty_axes"):
            raise MismatchError("the reduction has no axes")
        return layout.reduce(axes, step.attributes.get("keepdims", True))

    def _reduce(self, step: Step, summand: Power | Norm) -> Norm:
        if step.op_type == "ReduceMax" or summand.exponent != 2:
            order = "inf" if step.op_type == "ReduceMax" else f"{summand.exponent:g}"
            raise MismatchError(other_order(order))
        layout, summed = self._reduced(step, summand.layout)
        terms = layout.count(summed)
        if isinstance(summand, Norm):
            norm = replace(summand, layout=layout, summed=summed | summand.summed)
        else:
            norm = Norm(layout, summed, 2, coefficient=summand.coefficient, style=summand.style)
            norm = replace(norm, reduction=self._facts[step.output])
            self._reductions[norm.reduction].append(step.output)
            if summand.offset and terms is None:
                raise MismatchError("an epsilon is added to a number of squares that is not fixed")
            norm = norm.plus(summand.offset * (terms or 0))
        if self._facts[step.output].dtype == ir.DataType.DOUBLE:
            norm = replace(norm, in_double=True)
        if step.op_type.startswith("Reduce") and (axes := self._axes(step)):
            norm = replace(norm, from_end=max(axes) < 0)
        if step.op_type == "ReduceMean":
            if not terms:
                raise MismatchError(MEAN)
            return norm.times(1 / terms)
        return norm.power(0.5) if step.op_type == "ReduceL2" else norm

    # Arithmetic on a norm

    def _next_form(self, step: Step) -> Form | None:
        summand = self._summand(step) if step.op_type in REDUCTIONS else None
        operands = step.inputs[:1] if step.op_type in MOVES else step.inputs
        origin = summand or next((self.forms[v] for v in operands if v in self.forms), None)
        if origin is None or step.op_type in ("Shape", "Size"):
            return None
        if not summand and step.op_type not in self._rules:
            if isinstance(origin, Norm):
                return Flawed(origin.layout, f"the norm passes through {step.op_type}")
            return origin if isinstance(origin, Flawed) and len(operands) == 1 else None
        try:
            return self._reduce(step, summand) if summand else self._rules[step.op_type](step)
        except MismatchError as mismatch:
            return Flawed(origin.layout, str(mismatch))
        except ArithmeticError:
            return Flawed(origin.layout, "its constants are out of range")

    def _norm(self, value: ir.Value | None) -> Norm:
        form = self.forms.get(value)
        if isinstance(form, Norm):
            return form
        raise MismatchError(
            form.reason if isinstance(form, Flawed) else "the norm is used in another formula"
        )

    def _constant(self, value: ir.Value | None, layout: Layout) -> tuple[float, Layout]:
        """An operand's one value, and the layout after broadcasting against it."""
        fact = self._facts[value]
        if fact.fill is not None:
            return fact.fill, layout.broadcast(fact.shape)
        if isinstance(form := self.forms.get(value), Flawed):
            raise MismatchError(form.reason)
        if fact.is_constant:
            raise MismatchError("its epsilon or exponent is not one value that can be read")
        cause = "its epsilon or exponent is learned, overridable or computed"
        if value is not None and value.is_initializer() and value.is_graph_input():
            cause = fixable(cause, f"remove {value.name!r} from the graph's inputs")
        raise MismatchError(cause)

    def _split(self, operands: Sequence[ir.Value | None]) -> tuple[Norm, list[float]]:
        """The one norm among the operands, and the others, which must be constants."""
        position = next(i for i, value in enumerate(operands) if value in self.forms)
        norm, values = self._norm(operands[position]), []
        for operand in (*operands[:position], *operands[position + 1 :]):
            value, layout = self._constant(operand, norm.layout)
            norm = replace(norm, layout=layout)
            values.append(value)
        return norm, values

    def _with_mask(self, step: Step) -> Form | None:
        """The result of an Add or Mul, if one operand is a test of the norm as a number."""
        for operand, other in permutations(step.inputs):
            if isinstance(mask := self.forms.get(operand), Threshold):
                if step.op_type == "Mul" and other not in self.forms:
                    factor, layout = self._constant(other, mask.layout)
                    if math.isfinite(weight := mask.weight * factor):
                        return replace(mask, layout=layout, weight=weight)
                return mask.combine(self._norm(other), is_product=step.op_type == "Mul")
        return None

    def _add(self, step: Step) -> Form:
        if step.op_type == "Add" and (masked := self._with_mask(step)):
            return masked
        norm, terms = self._split(step.inputs)
        if step.op_type != "Sub":
            return norm.plus(sum(terms))
        if step.inputs[0] not in self.forms:
            raise MismatchError("the norm is subtracted")
        return norm.plus(-terms[0])

    def _extremum(self, step: Step) -> Norm:
        norm, bounds = self._split(step.inputs)
        for bound in bounds:
            norm = norm.at_least(bound) if step.op_type == "Max" else norm.at_most(bound)
        return norm

    def _clip(self, step: Step) -> Norm:
        norm = self._norm(step.inputs[0])
        bounds = [step.attributes.get("min", 0), step.attributes.get("max", math.inf)]
        for position, bound in enumerate(step.inputs[1:3]):
            if bound is not None:
                bounds[position] = self._constant(bound, norm.layout)[0]
        return norm.at_least(bounds[0]).at_most(bounds[1])

    def _raise(self, step: Step) -> Norm:
        self._norm(step.inputs[0])
        norm, (exponent,) = self._split(step.inputs)
        return norm.power(exponent)

    def _times(self, norm: Norm, factor: ir.Value | None) -> Norm:
        """The norm multiplied by any value."""
        if factor in self.forms:
            return norm.times_norm(self._norm(factor))
        if self._facts[factor].fill is None and factor is not None:
            return norm.times_tensor(factor)
        constant, layout = self._constant(factor, norm.layout)
        return replace(norm.times(constant), layout=layout)

    def _multiply(self, step: Step) -> Form:
        if masked := self._with_mask(step):
            return masked
        a, b = step.inputs if step.inputs[0] in self.forms else step.inputs[::-1]
        return self._times(self._norm(a), b)

    def _divide(self, step: Step) -> Norm:
        if step.inputs[1] in self.forms:
            return self._times(self._norm(step.inputs[1]).power(-1), step.inputs[0])
        if self._facts[step.inputs[1]].fill is None:
            raise MismatchError("the norm is divided by a tensor that is not a constant")
        norm, (divisor,) = self._split(step.inputs)
        return norm.times(1 / divisor)

    def _compare(self, step: Step) -> Threshold:
        norm, (bound,) = self._split(step.inputs)
        is_equal = step.op_type == "Equal"
        is_below = is_equal or _COMPARISONS[step.op_type] == (step.inputs[0] in self.forms)
        # Only norm <= 0 and its opposite, norm > 0, tell a zero from the rest.
        tests_zero = bound == 0 and is_below == step.op_type.endswith("Equal")
        is_rising = norm.exponent > 0 and norm.coefficient > 0 and not norm.factors
        if not is_rising or not (tests_zero or (bound > 0 and not is_equal)):
            raise MismatchError("the norm is tested in a way that is not a guard")
        return Threshold(norm.layout, norm, bound, is_below)

    def _negate(self, step: Step) -> Form:
        form = self.forms[step.inputs[0]]
        return replace(form, is_below=not form.is_below) if isinstance(form, Threshold) else form

    def _where(self, step: Step) -> Norm:
        condition = self.forms.get(step.inputs[0])
        if not isinstance(condition, Threshold):
            raise MismatchError("a Where picks the norm by a condition that is not a guard")
        below, above = step.inputs[1:] if condition.is_below else step.inputs[:0:-1]
        norm = self._norm(above)
        constant, layout = self._constant(below, norm.layout)
        chosen = condition.choose(constant, norm, self._facts[step.output].dtype)
        return replace(chosen, layout=layout)

    def _move_form(self, step: Step) -> Form:
        form = self.forms[step.inputs[0]]
        if isinstance(form, Threshold):
            if step.op_type == "Identity" or (step.op_type in CASTS and form.weight == 1):
                return form
            raise MismatchError(TEST_MISUSED)
        norm = self._norm(step.inputs[0])
        if norm.factors and step.op_type not in ("Identity", "Expand"):
            raise MismatchError(f"a {step.op_type} comes after the norm is scaled by a tensor")
        return replace(norm, layout=self._move(norm.layout, step))
