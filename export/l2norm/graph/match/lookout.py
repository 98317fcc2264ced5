"""Notices a tensor that is divided by its own norm, in forms that the matcher cannot follow.

This is only a guess, so nothing is rewritten. The division is just listed in the report.
"""

from typing import NamedTuple

import onnx_ir as ir

from l2norm.graph.match.facts import Fact, Facts
from l2norm.graph.match.reasons import fixable
from l2norm.graph.nodes import MOVES

_QUANTISERS = frozenset({"DequantizeLinear", "QuantizeLinear"})
_KEEP_THE_DIRECTION = MOVES | _QUANTISERS | {"Abs", "Div", "Mul", "Neg"}
_PRODUCTS = frozenset({"Div", "Einsum", "Gemm", "MatMul", "Mul"})
_NORMS = frozenset({"GlobalLpPool", "ReduceL2"})
_SUMS = _NORMS | {"Conv", "Einsum", "Gemm", "MatMul", "ReduceSum", "ReduceSumSquare"}
_ROOTS = _NORMS | {"Log", "Pow", "Sqrt"}
_NOT_DATA = (ir.DataType.BOOL, ir.DataType.INT64)

_QUANTISED = fixable(
    "its steps are quantised, and one node would give other results",
    "quantise again with those steps in nodes_to_exclude, which is also more accurate",
)
_UNFOLLOWED = "it seems to divide a tensor by its own norm, in a form that l2norm cannot follow"


class _Trail(NamedTuple):
    """What has happened to the squares of x on the way to a value."""

    x: Fact
    is_summed: bool = False
    is_rooted: bool = False
    is_quantised: bool = False


class Lookout:
    """Follows squares to a division. Give it the nodes in topological order."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._origins: dict[Fact, Fact] = {}
        self._trails: dict[Fact, _Trail] = {}

    def reason_to_list(self, node: ir.Node) -> str | None:
        """A reason, if the node seems to end a normalisation."""
        op_type = node.op_type.removeprefix("QLinear")
        inputs = [self._facts[value] for value in node.inputs]
        operands = [fact for fact in inputs if not fact.is_constant and fact.dtype not in _NOT_DATA]
        operands = operands[:1] if op_type == "Pow" else operands
        origins = [self._origins.get(fact, fact) for fact in operands if fact not in self._trails]
        trail = next((self._trails[fact] for fact in operands if fact in self._trails), None)
        if trail and origins:
            if trail.is_rooted and op_type in _PRODUCTS and trail.x in origins:
                return _QUANTISED if trail.is_quantised else _UNFOLLOWED
            return None
        if trail is None and len(set(origins)) == 1:
            is_square = op_type == "Pow" and inputs[-1].fill in (2, None)
            is_self_product = op_type in _PRODUCTS - {"Div"} and len(origins) == 2
            if is_square or is_self_product or op_type in {*_NORMS, "ReduceSumSquare"}:
                trail = _Trail(origins[0])
            elif op_type in _KEEP_THE_DIRECTION:
                self._origins[self._facts[node.outputs[0]]] = origins[0]
        if trail and node.outputs:
            is_summed = trail.is_summed or op_type in _SUMS
            self._trails[self._facts[node.outputs[0]]] = _Trail(
                trail.x,
                is_summed,
                trail.is_rooted or (is_summed and op_type in _ROOTS),
                trail.is_quantised or op_type in _QUANTISERS or op_type != node.op_type,
            )
        return None
