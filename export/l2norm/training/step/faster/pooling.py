"""Max pooling and its gradient over windows, with no indices and no ScatterElements."""

import numpy as np
import onnx_ir as ir

from l2norm.training.step.faster.builder import Builder
from l2norm.training.step.faster.windows import Windows


def max_pool(op: Builder, windows: Windows, x: ir.Value) -> ir.Value:
    stack = op.view(windows.gather(x, -np.inf), windows.length, -1)
    return op.Max(*(op.Gather(stack, [offset]) for offset in range(windows.length)))


def max_pool_gradient(
    op: Builder, windows: Windows, dy: ir.Value, x: ir.Value, dtype: ir.DataType
) -> ir.Value:
    stack = op.view(windows.gather(x, -np.inf, again=True), windows.length, -1)
    is_largest = op.Cast(op.Equal(stack, max_pool(op, windows, x)), to=dtype)
    # As in PyTorch, the first of equal values gets it all: each offset cancels the later ones.
    minus_earlier = np.eye(windows.length) - np.tri(windows.length, k=-1)
    is_first = op.Relu(op.mix(minus_earlier.astype(dtype.numpy()), is_largest))
    return windows.scatter(op.Mul(is_first, op.view(dy, 1, -1)))
