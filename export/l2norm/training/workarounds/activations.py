"""Activations in operators that have a gradient, accurate however far x is from zero.

No branch of a Where may overflow, even where it is not taken: its zero gradient would become NaN.
Each kink has the derivative that PyTorch gives it.
"""

from collections.abc import Callable

import onnx_ir as ir

from l2norm.graph.nodes import Inserter, Operand


def _decay(op: Inserter, x: Operand) -> tuple[ir.Value, ir.Value]:
    """Whether x < 0, and exp(-|x|). Abs would lose the derivative at 0."""
    is_negative = op("Less", x, 0.0)
    return is_negative, op("Exp", op("Where", is_negative, x, op("Neg", x)))


def sigmoid(op: Inserter, x: Operand) -> ir.Value:
    """ONNX Runtime's own has an absolute error of 1e-7, and so no digits left below -16."""
    is_negative, decay = _decay(op, x)
    return op("Div", op("Where", is_negative, decay, 1.0), op("Add", decay, 1.0))


def softplus(op: Inserter, x: Operand) -> ir.Value:
    is_negative, decay = _decay(op, x)
    total = op("Add", decay, 1.0)
    rounded_away = op("Sub", decay, op("Sub", total, 1.0))
    log1p = op("Add", op("Log", total), op("Div", rounded_away, total))
    return op("Add", op("Where", is_negative, 0.0, x), log1p)


def _exponential_unit(op: Inserter, x: Operand, alpha: float, width: float = 1.0) -> ir.Value:
    is_positive = op("Greater", x, 0.0)
    grown = op("Exp", op("Div", op("Where", is_positive, 0.0, x), width))
    return op("Where", is_positive, x, op("Mul", op("Sub", grown, 1.0), alpha))


def _attribute(op: Inserter, name: str, default: float) -> float:
    return op.node.attributes.get_float(name, default)


def _elu(op: Inserter, x: Operand) -> ir.Value:
    return _exponential_unit(op, x, _attribute(op, "alpha", 1.0))


def _celu(op: Inserter, x: Operand) -> ir.Value:
    alpha = _attribute(op, "alpha", 1.0)
    return _exponential_unit(op, x, alpha, width=alpha)


def _selu(op: Inserter, x: Operand) -> ir.Value:
    unit = _exponential_unit(op, x, _attribute(op, "alpha", 1.6732632))
    return op("Mul", unit, _attribute(op, "gamma", 1.050701))


def _ramp(op: Inserter, x: Operand, slope: float, offset: float) -> ir.Value:
    line = op("Add", op("Mul", x, slope), offset)
    return op("Where", op("Less", line, 1.0), op("Relu", line), 1.0)


def _hard_sigmoid(op: Inserter, x: Operand) -> ir.Value:
    return _ramp(op, x, _attribute(op, "alpha", 0.2), _attribute(op, "beta", 0.5))


# The operators that ONNX Runtime has no gradient for.
FORMULAS: dict[str, Callable[..., ir.Value]] = {
    "Celu": _celu,
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda op, x: op("Mul", x, _ramp(op, x, 1 / 6, 0.5)),
    "Mish": lambda op, x: op("Mul", x, op("Tanh", softplus(op, x))),
    "PRelu": lambda op, x, slope: op("Where", op("Greater", x, 0.0), x, op("Mul", x, slope)),
    "Selu": _selu,
    "Softplus": softplus,
    "Softsign": lambda op, x: op("Div", x, op("Add", op("Abs", x), 1.0)),
}
