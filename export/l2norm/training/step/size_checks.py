"""What a trace assumed about sizes, as nodes that reject a batch for which it does not hold."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.exporter import places
from l2norm.graph.nodes import Builder
from l2norm.training.step.sizes import Assumption, Symbol

# By the name of SymPy's function. Float64 holds every size exactly, and also their ratios.
_FOLDS = {
    **{name: name for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or")},
    **dict.fromkeys(("PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div"),
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}
_OF_ONE = {
    **dict.fromkeys(("ToFloat", "Identity"), "Identity"),
    **dict.fromkeys(("FloorToInt", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "Abs": "Abs",
    "Not": "Not",
}


@dataclass(frozen=True)
class Source:
    """Where a graph has a variable: in a tensor's shape or, with no axis, as its one element."""

    value: ir.Value
    axis: int | None
    name: str


class _Arithmetic:
    def __init__(self, op: Builder, sources: Mapping[Symbol, Source]) -> None:
        self._op, self._sources = op, sources
        self.computed = functools.cache(self._compute)

    def _compute(self, expression: Any) -> ir.Value:
        op = self._op
        if expression.is_Symbol:
            source = self._sources[expression]
            value = source.value
            if source.axis is not None:
                value = op("Gather", op("Shape", value), source.axis)
            return op("Cast", value, to=ir.DataType.DOUBLE)
        if expression.is_number:
            return op.constant(float(expression))
        name, operands = type(expression).__name__, list(map(self.computed, expression.args))
        if name in _FOLDS:
            return functools.reduce(functools.partial(op, _FOLDS[name]), operands)
        if name == "Unequality":
            return op("Not", op("Equal", *operands))
        if name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            quotient = op("Floor", op("Div", *operands))
            if name.endswith("Div"):
                return quotient
            return op("Sub", operands[0], op("Mul", quotient, operands[1]))
        if name == "TruncToInt":
            return op("Cast", op("Cast", *operands, to=ir.DataType.INT64), to=ir.DataType.DOUBLE)
        return op(_OF_ONE[name], *operands)


def _zero_if(op: Builder, holds: ir.Value, cause: str) -> ir.Value:
    """A check, of the kind that `batch_checks` describes."""
    zero = op("Gather", [0], op("Cast", op("Not", holds), to=ir.DataType.INT64))
    op.nodes[-1].doc_string = cause
    return zero


def _held(op: Builder, value: ir.Value, zeros: list[ir.Value]) -> ir.Value:
    """The value, once the checks have passed."""
    zero = functools.reduce(functools.partial(op, "Add"), zeros)
    result = op("Reshape", value, op("Add", op("Shape", value), zero), allowzero=1)
    result.type, result.shape = value.type, value.shape
    return result


def add(
    graph: ir.Graph, assumptions: Iterable[Assumption], sources: Mapping[Symbol, Source]
) -> None:
    """`sources` are in the graph's order. The first output waits for every check.

    So do the readers of a check's latest source, which might fail first and name no cause.
    """
    op = Builder(ir.DataType.DOUBLE)
    arithmetic, order = _Arithmetic(op, sources), list(sources)
    zeros: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for assumption in assumptions:
        cause = assumption.cause.replace("{condition}", _spelled(assumption.condition, sources))
        try:
            holds = arithmetic.computed(assumption.condition)
        except KeyError:
            raise L2NormError(
                f"{cause}, which a graph cannot check: give that axis a fixed size in dynamic_axes"
            ) from None
        latest = sources[max(assumption.condition.free_symbols, key=order.index)].value
        zeros[latest].append(_zero_if(op, holds, places.without_folders(cause)))
    if not zeros:
        return
    for value, own in zeros.items():
        readers = [use for use in value.uses() if use.node.graph is graph]
        held = _held(op, value, own)
        for node, position in readers:
            node.replace_input_with(position, held)
    first = graph.outputs[0]
    graph.outputs[0] = _held(op, first, [zero for own in zeros.values() for zero in own])
    graph.outputs[0].name, first.name = first.name, None
    graph.extend(op.nodes)
    graph.sort()


def _spelled(condition: Any, sources: Mapping[Symbol, Source]) -> str:
    names = {str(symbol): source.name for symbol, source in sources.items()}
    is_relation = condition.is_Relational
    text = f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_relation else str(condition)
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
