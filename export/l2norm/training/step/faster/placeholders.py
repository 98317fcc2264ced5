"""Operators that stay whole through the trace and the export, for `speed_up` to write out.

They run PyTorch's own kernels when the export is checked, so that check covers what is written.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnxscript
import torch
from onnx.defs import OpSchema
from torch import Tensor

DOMAIN = "ai.l2norm.step"
LARGEST_POOL = 32  # taps. The work on each window grows with their square.
Ints = Sequence[int]
aten = torch.ops.aten


@torch.library.custom_op("l2norm_step::weight_gradient", mutates_args=())
def weight_gradient(
    dy: Tensor,
    x: Tensor,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    group: int,
) -> Tensor:
    weight = x.new_empty(dy.shape[1], x.shape[1] // group, *kernel_shape)
    geometry = strides, pads, dilations, False, [0] * len(strides), group
    return aten.convolution_backward(dy, x, weight, None, *geometry, [False, True, False])[1]


@torch.library.custom_op("l2norm_step::max_pool_gradient", mutates_args=())
def max_pool_gradient(
    dy: Tensor, x: Tensor, kernel_shape: Ints, strides: Ints, pads: Ints, dilations: Ints, ceil: int
) -> Tensor:
    name = f"max_pool{len(strides)}d_with_indices"
    geometry = kernel_shape, strides, pads, dilations, bool(ceil)
    _, indices = getattr(aten, name)(x, *geometry)
    return getattr(aten, f"{name}_backward")(dy, x, *geometry, indices).contiguous()


@torch.library.custom_op("l2norm_step::masked_gradient", mutates_args=())
def masked_gradient(dy: Tensor, passes: Tensor) -> Tensor:
    return dy.where(passes, 0).contiguous()


weight_gradient.register_fake(
    lambda dy, x, taps, *rest: x.new_empty(dy.shape[1], x.shape[1] // rest[-1], *taps)
)
max_pool_gradient.register_fake(lambda dy, x, *geometry: x.new_empty(x.shape))
masked_gradient.register_fake(lambda dy, passes: dy.new_empty(dy.shape))


def _translation(op_type: str, *names: str) -> Callable[..., Any]:
    """A node with two inputs, and the other arguments as attributes under `names`."""
    types = ["tensor(float)", "tensor(double)", "tensor(bool)"]
    schema = OpSchema(
        op_type,
        DOMAIN,
        1,
        inputs=[OpSchema.FormalParameter("dy", "T"), OpSchema.FormalParameter("x", "U")],
        outputs=[OpSchema.FormalParameter("gradient", "T")],
        type_constraints=[("T", types, ""), ("U", types, "")],
        attributes=[
            OpSchema.Attribute(
                name, OpSchema.AttrType.INT if name == names[-1] else OpSchema.AttrType.INTS, ""
            )
            for name in names
        ],
    )
    op = onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, 1), op_type, schema)

    def translate(dy: Any, x: Any, *values: Any) -> Any:
        return op(dy, x, **dict(zip(names, values, strict=True)))

    return translate


_GEOMETRY = "kernel_shape", "strides", "pads", "dilations"
_ours = torch.ops.l2norm_step
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    _ours.weight_gradient.default: _translation("WeightGradient", *_GEOMETRY, "group"),
    _ours.max_pool_gradient.default: _translation("MaxPoolGradient", *_GEOMETRY, "ceil_mode"),
    _ours.masked_gradient.default: _translation("MaskedGradient"),
}
