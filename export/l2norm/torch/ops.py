"""`torch.ops.l2norm.normalize` and `normalize_backward`: schemas, autograd, fakes and vmap.

The kernels give values and first derivatives. Whatever differentiates further (a second
derivative, forward mode, `torch.func.grad`) is handed the formula, which PyTorch sees through.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from l2norm import spec
from l2norm.torch import devices, formula, internals, kernels
from l2norm.torch.kernels import Attributes

_ATTRIBUTES = ", ".join(["int[] axes", *(f"float {name}" for name in spec.EPSILONS)])
_LIBRARY = torch.library.Library("l2norm", "DEF")
_LIBRARY.define(
    f"normalize(Tensor x, Tensor? scale, {_ATTRIBUTES}) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.define(
    f"normalize_backward(Tensor dy, Tensor x, Tensor? scale, {_ATTRIBUTES}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
FORWARD = torch.ops.l2norm.normalize.default
BACKWARD = torch.ops.l2norm.normalize_backward.default


def _needs_gradient(x: Tensor, scale: Tensor | None, dy: Tensor | None = None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad
        or (scale is not None and scale.requires_grad)
        or (dy is not None and dy.requires_grad)
    )


def _has_tangent(*tensors: Tensor | None) -> bool:
    return internals.is_in_forward_mode() and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def _needs_formula(dy: Tensor, x: Tensor, scale: Tensor | None) -> bool:
    """Whether a result of the gradient kernel would have to be differentiated in turn."""
    return _needs_gradient(x, scale, dy) or _has_tangent(dy, x, scale)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor | None, attributes: Attributes, run: Any
    ) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.attributes = attributes
        return run(x, scale, attributes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale), with_dscale = ctx.saved_tensors, ctx.needs_input_grad[1]
        if internals.is_plain(dy, x, scale) and not _needs_formula(dy, x, scale):
            gradients = kernels.backward(dy, x, scale, ctx.attributes, with_dscale)
        elif not is_compiling() and internals.is_legacy_batched(dy):
            # `is_grads_batched` runs on PyTorch's older vmap, which takes no rule from Python.
            gradients = formula.backward(dy, x, scale, *ctx.attributes)
        else:
            gradients = BACKWARD(dy, x, scale, *ctx.attributes)
        return gradients[0], gradients[1] if with_dscale else None, None, None


def _differentiable(
    run: Callable[..., Tensor], x: Tensor, scale: Tensor | None, attributes: Attributes
) -> Tensor:
    needs_gradient = _needs_gradient(x, scale)
    if _has_tangent(x, scale) or (needs_gradient and internals.are_transforms_active()):
        kernels.check_operands(x, scale, *attributes)
        return formula.forward(x, scale, *attributes)
    if needs_gradient:
        return _Normalize.apply(x, scale, attributes, run)
    return run(x, scale, attributes)


def _is_better_fused(x: Tensor) -> bool:
    """Under `torch.compile`, a kernel would cost its neighbours a trip through the GPU's memory."""
    is_compiled = is_dynamo_compiling() and not is_exporting()
    return is_compiled and x.dtype != torch.float64 and devices.has_fast_float64(x)


def normalize(x: Tensor, scale: Tensor | None, attributes: Attributes) -> Tensor:
    """`torch.ops.l2norm.normalize`, with less fixed cost."""
    if internals.is_plain(x, scale):
        return _differentiable(kernels.forward, x, scale, attributes)
    if is_dynamo_compiling() and internals.is_in_forward_mode():
        # The compiled graph enters forward mode unseen, so the op would drop the tangent there.
        kernels.check_operands(x, scale, *attributes)
        return formula.forward(x, scale, *attributes)
    if _is_better_fused(x):
        kernels.check_operands(x, scale, *attributes)
        return formula.forward_in_float64(x, scale, *attributes)
    return FORWARD(x, scale, *attributes)


def _packed(
    axes: Sequence[int], sum_epsilon: float, min_norm: float, norm_epsilon: float
) -> Attributes:
    return tuple(axes), sum_epsilon, min_norm, norm_epsilon


def _forward_below_autograd(x: Tensor, scale: Tensor | None, attributes: Attributes) -> Tensor:
    with internals.below_autograd():
        return FORWARD(x, scale, *attributes)


def _forward_autograd(x: Tensor, scale: Tensor | None, *attributes: Any) -> Tensor:
    return _differentiable(_forward_below_autograd, x, scale, _packed(*attributes))


def _backward_autograd(
    dy: Tensor, x: Tensor, scale: Tensor | None, *attributes: Any
) -> list[Tensor]:
    if _needs_formula(dy, x, scale):
        kernels.check_gradient(dy, x)
        kernels.check_operands(x, scale, *attributes)
        return formula.backward(dy, x, scale, *attributes)
    with internals.below_autograd():
        return BACKWARD(dy, x, scale, *attributes)


def _forward_kernel(x: Tensor, scale: Tensor | None, *attributes: Any) -> Tensor:
    return kernels.forward(x, scale, _packed(*attributes))


def _backward_kernel(dy: Tensor, x: Tensor, scale: Tensor | None, *attributes: Any) -> list[Tensor]:
    kernels.check_gradient(dy, x)
    return kernels.backward(dy, x, scale, _packed(*attributes))


def _forward_fake(x: Tensor, *arguments: Any) -> Tensor:
    kernels.check_operands(x, *arguments)
    return torch.empty_like(x)


def _backward_fake(dy: Tensor, x: Tensor, scale: Tensor | None, *attributes: Any) -> list[Tensor]:
    dx = _forward_fake(x, scale, *attributes)
    return [dx] if scale is None else [dx, scale.new_empty(scale.shape)]


def _batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _from_the_end(axes: Sequence[int], rank: int) -> list[int]:
    """Axes that stay right when a batch axis is put in front."""
    return [axis - rank for axis in spec.axis_span(axes, rank)]


def _scale_of_each_sample(scales: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The kernels take one scale for the whole tensor, so these are applied apart."""
    return scales.reshape(len(x), *formula.spread_shape(scales.shape[1:], x.shape[1:], axes))


def _forward_vmap(
    info: Any, dims: Any, x: Tensor, scale: Tensor | None, axes: Sequence[int], *epsilons: float
) -> tuple[Tensor, int]:
    x = _batch_first(x, dims[0], info.batch_size)
    axes = _from_the_end(axes, x.dim() - 1)
    if scale is None or dims[1] is None:
        return FORWARD(x, scale, axes, *epsilons), 0
    factor = _scale_of_each_sample(scale.movedim(dims[1], 0), x, axes)
    return FORWARD(x, None, axes, *epsilons) * factor, 0


def _backward_vmap(
    info: Any, dims: Any, dy: Tensor, x: Tensor, scale: Tensor | None, *attributes: Any
) -> tuple[list[Tensor], list[int]]:
    dy, x = _batch_first(dy, dims[0], info.batch_size), _batch_first(x, dims[1], info.batch_size)
    attributes = _from_the_end(attributes[0], x.dim() - 1), *attributes[1:]
    if scale is None:
        return BACKWARD(dy, x, None, *attributes), [0]
    scales = _batch_first(scale, dims[2], info.batch_size)
    factor = _scale_of_each_sample(scales, x, attributes[0])
    dscales = (dy * FORWARD(x, None, *attributes)).sum_to_size(factor.shape).reshape(scales.shape)
    return [*BACKWARD(dy * factor, x, None, *attributes), dscales], [0, 0]


for _operator, _kernel, _autograd, _fake, _vmap in (
    (FORWARD, _forward_kernel, _forward_autograd, _forward_fake, _forward_vmap),
    (BACKWARD, _backward_kernel, _backward_autograd, _backward_fake, _backward_vmap),
):
    _LIBRARY.impl(_operator, _kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(_operator, _autograd, "Autograd")
    torch.library.register_fake(_operator, _fake, lib=_LIBRARY)
    torch.library.register_vmap(_operator, _vmap, lib=_LIBRARY)
