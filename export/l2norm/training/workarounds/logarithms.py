"""Logarithms of sigmoids and exponentials, which saturate or overflow in float32."""

import numpy as np
import onnx_ir as ir

from l2norm.graph.nodes import Inserter, made_by
from l2norm.training.workarounds.activations import sigmoid, softplus

# What may lie between a sigmoid and its logarithm, as in log(1 - p.squeeze().clamp(...)).
_ON_THE_WAY = (
    *("Add", "Clip", "Max", "Min", "Neg", "Sub"),
    *("Cast", "Concat", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose"),
    *("Identity", "Unsqueeze"),
)
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_SMALLEST_SIGMOID = 1 / float(np.finfo(np.float32).max)  # Below this, PyTorch's is 0.
_BCE_FLOOR, _BCE_EPSILON = -100, 1e-12
_SATURATED = 20.0  # From this logit on, a float32 sigmoid is 1.


def steady_logarithms(graph: ir.Graph) -> None:
    seen: set[ir.Value] = set()
    for node in [node for node in graph if made_by(node.outputs[0], "Log")]:
        op, (probability,) = Inserter(node), node.inputs
        assert probability is not None
        is_floored = any(reader.op_type in ("Clip", "Max") for reader in node.successors())
        if not is_floored and (exact := _from_logit(op, probability)):
            op.become("Neg", exact)
            continue
        if exact := _from_exponents(op, probability):
            op.become("Identity", exact)
            continue
        _sharpen_sigmoids(probability, seen)
        if is_floored:
            # BCELoss floors log(0) at -100, and the floor's zero gradient would be divided by 0.
            is_zero = op("Less", op("Abs", probability), _SMALLEST_SIGMOID)
            finite = _log(op, op("Where", is_zero, 1.0, probability))
            if any(map(_is_bce_floor, node.successors())):
                finite = _with_bounded_gradient(op, finite, probability)
            op.become("Where", is_zero, -np.inf, finite)


def _log(op: Inserter, x: ir.Value) -> ir.Value:
    """ONNX Runtime's Log takes a subnormal number for the smallest normal one."""
    lift = op("Where", op("Less", x, _SMALLEST_NORMAL), 2.0**24, 1.0)
    return op("Sub", op("Log", op("Mul", x, lift)), op("Log", lift))


def _is_bce_floor(node: ir.Node) -> bool:
    return node.op_type == "Max" and any(_holds(x, _BCE_FLOOR) for x in node.inputs if x)


def _with_bounded_gradient(op: Inserter, logarithm: ir.Value, probability: ir.Value) -> ir.Value:
    """PyTorch's BCELoss takes the slope of the logarithm for 1e12 at most."""
    line = op("Div", probability, _BCE_EPSILON)
    is_tiny = op("Less", probability, _BCE_EPSILON)
    line = op("Where", is_tiny, line, 0.0)
    rest = _detached(op, op("Sub", logarithm, line))
    return op("Where", is_tiny, op("Add", line, rest), logarithm)


def _detached(op: Inserter, x: ir.Value) -> ir.Value:
    """No gradient passes through an integer, and 30 bits after the point lose nothing here."""
    fixed = op("Cast", op("Mul", x, 2.0**30), to=ir.DataType.INT64)
    return op("Div", op("Cast", fixed, to=ir.DataType.FLOAT), 2.0**30)


def _pytorchs_sigmoid(op: Inserter, x: ir.Value | None) -> ir.Value:
    """Its slope is p · (1 - p) of the rounded p, so that the rounding cancels in log(1 - p)."""
    rounded = _detached(op, exact := sigmoid(op, x))
    slope = op("Mul", rounded, op("Sub", 1.0, rounded))
    bounded = op("Where", op("Less", op("Abs", x), _SATURATED), x, 0.0)
    tangent = op("Add", rounded, op("Mul", slope, op("Sub", bounded, _detached(op, bounded))))
    return op("Where", op("Greater", x, 0.0), tangent, exact)


def _from_logit(op: Inserter, probability: ir.Value) -> ir.Value | None:
    """-log(probability), if that is sigmoid(x) or 1 - sigmoid(x)."""
    if source := made_by(probability, "Sigmoid"):
        return softplus(op, op("Neg", *source.inputs))
    if difference := made_by(probability, "Sub"):
        one, other = difference.inputs
        if one and other and _holds(one, 1) and (source := made_by(other, "Sigmoid")):
            return softplus(op, *source.inputs)
    return None


def _from_exponents(op: Inserter, total: ir.Value) -> ir.Value | None:
    """log(total), if that is exp(a) + exp(b), as which PyTorch exports logaddexp."""
    terms = node.inputs if (node := made_by(total, "Add")) else ()
    exponents = [source.inputs[0] for term in terms if term and (source := made_by(term, "Exp"))]
    if len(exponents) != 2:
        return None
    is_first = op("Greater", *exponents)
    larger, smaller = op("Where", is_first, *exponents), op("Where", is_first, *exponents[::-1])
    return op("Add", larger, softplus(op, op("Sub", smaller, larger)))


def _holds(value: ir.Value, number: float) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.numpy().tolist() in (number, [number])


def _sharpen_sigmoids(probability: ir.Value, seen: set[ir.Value]) -> None:
    pending: list[ir.Value | None] = [probability]
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        if node := made_by(value, "Sigmoid"):
            op = Inserter(node)
            op.become("Identity", _pytorchs_sigmoid(op, *node.inputs))
        elif node := made_by(value, *_ON_THE_WAY):
            pending.extend(node.inputs)
