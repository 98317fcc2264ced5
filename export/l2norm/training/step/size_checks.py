"""What a trace assumed about sizes, as nodes that reject a batch for which it does not hold."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from l2norm.errors import L2NormError
from l2norm.exporter import places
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


class _Arithmetic(ir.tape.Tape):
    def __init__(self, sources: Mapping[Symbol, Source]) -> None:
        super().__init__()
        self._sources = sources
        self._computed: dict[Any, ir.Value] = {}

    def constant(self, number: Any, dtype: type = np.int64) -> ir.Value:
        return self.op("Constant", [], {"value": ir.tensor(np.array(number, dtype))})

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", [value], {"to": dtype})

    def computed(self, expression: Any) -> ir.Value:
        if expression not in self._computed:
            self._computed[expression] = self._compute(expression)
        return self._computed[expression]

    def _compute(self, expression: Any) -> ir.Value:
        if expression.is_Symbol:
            source = self._sources[expression]
            value = source.value
            if source.axis is not None:
                value = self.op("Gather", [self.op("Shape", [value]), self.constant(source.axis)])
            return self.cast(value, ir.DataType.DOUBLE)
        if expression.is_number:
            return self.constant(float(expression), np.float64)
        name, operands = type(expression).__name__, list(map(self.computed, expression.args))
        if name in _FOLDS:
            return functools.reduce(lambda *pair: self.op(_FOLDS[name], pair), operands)
        if name == "Unequality":
            return self.op("Not", [self.op("Equal", operands)])
        if name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            quotient = self.op("Floor", [self.op("Div", operands)])
            if name.endswith("Div"):
                return quotient
            return self.op("Sub", [operands[0], self.op("Mul", [quotient, operands[1]])])
        if name == "TruncToInt":
            return self.cast(self.cast(operands[0], ir.DataType.INT64), ir.DataType.DOUBLE)
        return self.op(_OF_ONE[name], operands)

    def zero_if(self, holds: ir.Value, name: str) -> ir.Value:
        """A check, of the kind that `batch_checks` describes."""
        wrong = self.cast(self.op("Not", [holds]), ir.DataType.INT64)
        return self.op("Gather", [self.constant([0]), wrong], doc_string=name)

    def held(self, value: ir.Value, zeros: list[ir.Value]) -> ir.Value:
        """The value, once the checks have passed."""
        zero = functools.reduce(lambda *pair: self.op("Add", pair), zeros)
        shape = self.op("Add", [self.op("Shape", [value]), zero])
        result = self.op("Reshape", [value, shape], {"allowzero": 1})
        result.type, result.shape = value.type, value.shape
        return result


def add(
    graph: ir.Graph, assumptions: Iterable[Assumption], sources: Mapping[Symbol, Source]
) -> None:
    """`sources` are in the graph's order. The first output waits for every check.

    So do the readers of a check's latest source, which might fail first and name no cause.
    """
    tape, order = _Arithmetic(sources), list(sources)
    zeros: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for assumption in assumptions:
        cause = assumption.cause.replace("{condition}", _spelled(assumption.condition, sources))
        try:
            holds = tape.computed(assumption.condition)
        except KeyError:
            raise L2NormError(
                f"{cause}, which a graph cannot check: give that axis a fixed size in dynamic_axes"
            ) from None
        latest = sources[max(assumption.condition.free_symbols, key=order.index)].value
        zeros[latest].append(tape.zero_if(holds, places.without_folders(cause)))
    if not zeros:
        return
    for value, own in zeros.items():
        readers = [use for use in value.uses() if use.node.graph is graph]
        held = tape.held(value, own)
        for node, position in readers:
            node.replace_input_with(position, held)
    first = graph.outputs[0]
    graph.outputs[0] = tape.held(first, [zero for own in zeros.values() for zero in own])
    graph.outputs[0].name, first.name = first.name, None
    graph.extend(tape.nodes)
    graph.sort()


def _spelled(condition: Any, sources: Mapping[Symbol, Source]) -> str:
    names = {str(symbol): source.name for symbol, source in sources.items()}
    is_relation = condition.is_Relational
    text = f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_relation else str(condition)
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
