"""Operators whose usual ONNX forms lose their accuracy far from zero, or very near it.

ONNX Runtime's Sigmoid is exactly 0 below -18, and PyTorch translates log1p(x) as log(1 + x).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # ATen's codes for a loss's reduction
_LEAST_LOG = -100.0  # where BCELoss clamps


def _sigmoid(x: Tensor) -> Tensor:
    return (1.0 + (x * -1.0).exp()).reciprocal()  # The product makes integers floats.


def _silu(x: Tensor) -> Tensor:
    return x / (1.0 + (-x).exp())


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


def _log(x: Tensor) -> Tensor:
    """ONNX Runtime's Log takes a subnormal number for the smallest normal one."""
    lift = torch.where(x < torch.finfo(torch.float32).tiny, 2.0**24, torch.ones_like(x))
    return (x * lift).log() - lift.log()


def _log1p(x: Tensor) -> Tensor:
    """The second term makes up for the rounding of 1 + x."""
    rounded = 1.0 + x
    return rounded.log() - torch.where(x.abs() < 0.5, (rounded - 1.0 - x) / rounded, 0.0)


def _expm1(x: Tensor) -> Tensor:
    return (x * 0.5).tanh() * (x.exp() + 1.0)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0.0, a - b)  # Equal infinities have no difference.
    return torch.maximum(a, b) + (-gap.abs()).exp().log1p()


def _reduced(losses: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    positive, negative = (log.clamp_min(_LEAST_LOG) for log in (_log(p), (-p).log1p()))
    return _reduced((target - 1.0) * negative - target * positive, weight, reduction)


def _binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    return _reduced((target - 1.0) * logsigmoid(-x) - positive * logsigmoid(x), weight, reduction)


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """With the exponential, which the backward pass reads."""
    small = (-x.abs()).exp()
    return x.clamp_max(0.0) - small.log1p(), small


FORMS: dict[Any, Any] = {
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: _silu,
    aten.glu.default: _glu,
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.logaddexp.default: _logaddexp,
    aten.log_sigmoid_forward.default: _log_sigmoid,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.binary_cross_entropy_with_logits.default: _binary_cross_entropy_with_logits,
}
