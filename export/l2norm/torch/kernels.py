"""Run the kernels on tensors of any layout. Results lie in memory as `torch.empty_like(x)` does."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from l2norm import spec
from l2norm.errors import L2NormError
from l2norm.native import Problem, describe
from l2norm.torch import devices, formula

# Axes, sum_epsilon, min_norm, norm_epsilon. A bare tuple, since it is made and hashed on each call.
Attributes = tuple[tuple[int, ...], float, float, float]


def type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in spec.TYPES:
        raise L2NormError(f"the input's type must be one of {', '.join(spec.TYPES)}, got {name}")
    return name


def check_operands(x: Tensor, scale: Tensor | None, axes: Sequence[int], *epsilons: float) -> None:
    type_name(x.dtype)
    length = spec.collapse(x.shape, spec.Attributes(tuple(axes), *epsilons).axes)[1]
    if scale is not None and (
        (scale.dtype, scale.device) != (x.dtype, x.device) or scale.numel() not in (1, length)
    ):
        raise L2NormError(
            f"the scale must hold 1 or {length} values of {x.dtype} on {x.device}, "
            f"got {scale.numel()} of {scale.dtype} on {scale.device}"
        )


def check_gradient(dy: Tensor, x: Tensor) -> None:
    if (dy.shape, dy.dtype, dy.device) != (x.shape, x.dtype, x.device):
        raise L2NormError("dy must have the shape, type and device of x")


@functools.lru_cache(maxsize=1024)
def _plan(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    scale_count: int,
    attributes: Attributes,
) -> Problem | None:
    """A dense tensor as it lies in memory, or None if its rows are scattered there.

    A channels-last map, normalised over its channels, is thus a batch of contiguous rows.
    """
    problem = describe(type_name(dtype), shape, spec.Attributes(*attributes), scale_count)
    along = [axis for axis in spec.axis_span(attributes[0], len(shape)) if shape[axis] > 1]
    if not along or 0 in shape:
        return problem
    in_memory = sorted(along, key=strides.__getitem__, reverse=True)
    inner = strides[in_memory[-1]]
    if strides[in_memory[0]] * shape[in_memory[0]] != inner * problem.length:
        return None
    if scale_count > 1 and in_memory != along:
        return None
    problem.outer, problem.inner = problem.outer * problem.inner // inner, inner
    return problem


def _problem(dense: Tensor, scale: Tensor | None, attributes: Attributes) -> Problem | None:
    scale_count = 0
    if scale is not None:
        check_operands(dense, scale, *attributes)
        scale_count = scale.numel()
    return _plan(dense.dtype, dense.shape, dense.stride(), scale_count, attributes)


def _laid_out_as(dense: Tensor, tensor: Tensor) -> Tensor:
    if (tensor.is_contiguous() and dense.is_contiguous()) or tensor.stride() == dense.stride():
        return tensor
    return devices.allocate_like(dense).copy_(tensor)


def _has_kernel(x: Tensor) -> bool:
    return x.is_cpu or devices.gpu_has_kernel(x.device)


def forward(x: Tensor, scale: Tensor | None, attributes: Attributes) -> Tensor:
    y = devices.allocate_like(x)
    problem = _problem(y, scale, attributes)
    if not _has_kernel(x):
        return y.copy_(formula.forward(x, scale, *attributes))
    if problem is None:
        return y.copy_(forward(x.contiguous(), scale, attributes))
    devices.forward(problem, _laid_out_as(y, x), None if scale is None else scale.contiguous(), y)
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    attributes: Attributes,
    with_dscale: bool = True,
) -> list[Tensor]:
    """[dX], or [dX, dS] with a scale."""
    dx = devices.allocate_like(x)
    problem = _problem(dx, scale, attributes)
    if not _has_kernel(x):
        result, *rest = formula.backward(dy, x, scale, *attributes)
        return [dx.copy_(result), *rest]
    if problem is None:
        result, *rest = backward(dy, x.contiguous(), scale, attributes)
        return [dx.copy_(result), *rest]
    dscale = None
    if scale is not None:
        scale = scale.contiguous()
        dscale = scale.new_empty(scale.shape) if with_dscale else None
    devices.backward(problem, _laid_out_as(dx, dy), _laid_out_as(dx, x), scale, dx, dscale)
    return [dx] if dscale is None else [dx, dscale]
