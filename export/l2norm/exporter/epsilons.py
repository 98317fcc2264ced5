"""The tiny epsilons that the stock export loses: record them, and keep those outside our nodes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from l2norm import spec
from l2norm.graph import Report, our_nodes, read_attributes
from l2norm.graph.nodes import (
    CASTS,
    RESHAPES,
    Inserter,
    Names,
    Operand,
    all_nodes,
    made_by,
    origins,
)

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SMALLEST_HALF = float(np.finfo(np.float16).smallest_subnormal)

_COPIES = CASTS | {"Identity"}
_GUARDS = {"Add", "Clip", "Max"}
_SPREADS = RESHAPES | {"Expand"}
_INVERSES = {"Div", "Pow", "Reciprocal"}


def true_scalar(value: ir.Value | None) -> float | None:
    """A floating-point constant of one element, as it was before any cast."""
    tensor = ir.convenience.get_const_tensor(origins(value, *_COPIES)[-1]) if value else None
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())


def _dtype(value: ir.Value) -> int | None:
    """The TorchScript exporter records no types inside the graph."""
    producer = value.producer()
    is_cast = producer is not None and producer.op_type == "Cast"
    return producer.attributes.get_int("to") if producer and is_cast else value.dtype


@contextmanager
def recording_epsilons(model: ir.Model) -> Iterator[None]:
    """Wrap the fusing in this, to record for `verify` the epsilons that a stock export may lose.

    They are read from the captured graph, so one that fusing made up is not recorded.
    """
    guards = {
        node: scalar
        for node in all_nodes(model)
        if not node.domain and node.op_type in _GUARDS
        for value in node.inputs
        if (scalar := true_scalar(value) or 0) > 0
    }
    on_norms = {scalar for node, scalar in guards.items() if _clamps_one_norm(node)}
    tiny = {scalar for scalar in guards.values() if scalar < _SMALLEST_HALF}
    on_squares = {scalar for node, scalar in guards.items() if not _guards_a_root(node)}
    yield
    for node in our_nodes(model):
        kept = [
            f"{name}={value:g}"
            for name, value in spec.named_epsilons(read_attributes(node)).items()
            if any(
                math.isclose(guard, value**power, rel_tol=1e-6)
                # The stock TorchScript export moves a cosine's clamp, whatever its size.
                for guard in (on_norms if name == "min_norm" else tiny)
                for power in ((1, 2) if name in spec.CLAMPS and guard in on_squares else (1,))
            )
        ]
        if kept:
            node.metadata_props[spec.KEPT_EPSILONS] = " ".join(kept)
    outside = {
        f"{scalar:g}"
        for node, scalar in guards.items()
        if scalar in tiny
        and node.graph is not None
        and (node.op_type == "Add" or _loses_guard(node))
    }
    if outside:
        model.metadata_props[spec.KEPT_EPSILONS] = " ".join(sorted(outside))


def _guards_a_root(guard: ir.Node) -> bool:
    values = (value for operand in guard.inputs for value in origins(operand, *_COPIES))
    return any(made_by(value, "ReduceL2", "Sqrt") for value in values)


def _clamps_one_norm(guard: ir.Node) -> bool:
    """False for a clamp on the product of two tensors, or on its root."""
    for value in guard.inputs:
        while value and (step := made_by(value, "Sqrt", *_COPIES)):
            value = step.inputs[0]
        if value and (step := made_by(value, "Mul")) and not any(map(true_scalar, step.inputs)):
            return False
    return True


def widen_vanishing_guards(model: ir.Model, report: Report) -> None:
    """Where float16 would round a divisor's guard to zero, compute that divisor in float32."""
    if any(map(_loses_guard, all_nodes(model))):
        widener = _Widener(model)
        for node in list(all_nodes(model)):
            if widener.visit(node):
                report.notes.append(f"{node.name!r} divides in float32, to keep its epsilon.")
        RemoveUnusedNodesPass()(model)


def _loses_guard(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _GUARDS:
        return False
    guards = [value for value in node.inputs if 0 < (true_scalar(value) or 0) < _SMALLEST_HALF]
    return any(_HALF in (node.outputs[0].dtype, *map(_dtype, origins(g, *_COPIES))) for g in guards)


class _Widener:
    """Recomputes in float32 the values between a lost guard and its division, as their "twins"."""

    def __init__(self, model: ir.Model) -> None:
        self._names = Names(model)
        self._twins: dict[ir.Value | None, ir.Value] = {}
        self._types: dict[ir.Value | None, int] = {}
        self._inverses: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> bool:
        """True if the node is a division, and now uses the twin."""
        widened = [value for value in node.inputs if value in self._twins]
        if node.domain or not (widened or _loses_guard(node)):
            return False
        op, output, op_type = Inserter(node, self._names), node.outputs[0], node.op_type
        dtype = _dtype(output) or (self._types[widened[0]] if widened else _HALF)
        if dtype not in (_HALF, _FLOAT):
            return False
        is_inverse = not self._inverses.isdisjoint(widened)
        is_product = op_type == "Mul" or (op_type == "Div" and node.inputs[1] in widened)
        if is_product and all(true_scalar(value) is None for value in node.inputs):
            if op_type == "Div" or is_inverse:
                op.become("Cast", self._twin(op), to=dtype)
            return node.op_type == "Cast"
        if is_product or op_type in {*_COPIES, *_GUARDS, *_SPREADS, "Pow", "Reciprocal", "Sqrt"}:
            self._twins[output], self._types[output] = self._twin(op), dtype
            if is_inverse or op_type in _INVERSES:
                self._inverses.add(output)
        return False

    def _twin(self, op: Inserter) -> ir.Value:
        def widen(value: ir.Value | None) -> Operand:
            if value is None or value in self._twins:
                return self._twins.get(value)
            if (scalar := true_scalar(value)) is not None:
                return np.array(scalar, np.float32)
            return op("Cast", value, to=_FLOAT)

        node, (first, *rest) = op.node, op.node.inputs
        if node.op_type in _COPIES:
            return op("Identity", widen(first))
        operands = [widen(first), *(rest if node.op_type in _SPREADS else map(widen, rest))]
        return op(node.op_type, *operands, **node.attributes)
