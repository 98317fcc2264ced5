"""Gradients of piecewise activations with no Where, which is slow on a mask with no pattern."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from l2norm.training.step.faster.placeholders import masked_gradient

aten = torch.ops.aten


def _threshold(dy: Tensor, x: Tensor, threshold: float) -> Tensor:
    return masked_gradient(dy, x > threshold)


def _hardtanh(dy: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return masked_gradient(dy, (x > low) & (x < high))


def _hardsigmoid(dy: Tensor, x: Tensor) -> Tensor:
    return _hardtanh(dy, x, -3.0, 3.0) / 6


def _hardswish(dy: Tensor, x: Tensor) -> Tensor:
    slope = (x / 3 + 0.5) * (x < 3).to(x.dtype) + (x >= 3).to(x.dtype)
    return masked_gradient(dy * slope, x > -3)


def _leaky_relu(dy: Tensor, x: Tensor, slope: float, is_result: bool) -> Tensor:
    is_positive = (x > 0).to(x.dtype)
    return dy * (is_positive + (1 - is_positive) * slope)


GRADIENTS: dict[Any, Callable[..., Tensor]] = {
    aten.threshold_backward.default: _threshold,
    aten.hardtanh_backward.default: _hardtanh,
    aten.hardsigmoid_backward.default: _hardsigmoid,
    aten.hardswish_backward.default: _hardswish,
    aten.leaky_relu_backward.default: _leaky_relu,
}
