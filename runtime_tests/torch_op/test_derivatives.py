"""Autograd, `torch.func` and `torch.compile`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from l2norm.torch import normalize, ops

# 1.5 clamps some rows of the inputs below, and not others.
EPSILONS = [(0.0, 0.0, 0.0), (0.3, 0.0, 0.0), (0.0, 1.5, 0.0), (0.0, 0.0, 0.3), (0.2, 1.5, 0.1)]


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=dtype, requires_grad=True) for s in shapes]


def stock(x, dim, scale=1.0):
    return F.normalize(x, dim=dim, eps=1.5) * scale


def ours(x, dim, scale=None):
    return normalize(x, dim=dim, eps=1.5, scale=scale)


@pytest.mark.parametrize("scale_shape", [None, (), (3, 1)], ids=str)
@pytest.mark.parametrize("epsilons", EPSILONS, ids=str)
def test_gradcheck_and_gradgradcheck(epsilons, scale_shape):
    def call(x, scale=None):
        return ops.normalize(x, scale, ((1,), *epsilons))

    inputs = leaves((2, 3, 2), *([] if scale_shape is None else [scale_shape]))
    assert set((inputs[0].norm(dim=1) < 1.5).flatten().tolist()) == {True, False}
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("scaled", [False, True])
def test_opcheck(scaled):
    dy, x, scale = leaves((2, 3, 4, 2), (2, 4, 2, 3), (3,), dtype=torch.float32)
    x = x.detach().permute(0, 3, 1, 2).requires_grad_()
    arguments = x, scale if scaled else None, [1], 0.1, 1.5, 0.2
    torch.library.opcheck(ops.FORWARD, arguments)
    torch.library.opcheck(ops.BACKWARD, (dy, *arguments))


@pytest.mark.parametrize(("eps", "slope"), [(0.5, 2.0), (0.0, 0.0)])
def test_a_zero_row_has_finite_derivatives_of_every_order(eps, slope):
    x = torch.zeros(1, 3, requires_grad=True)
    for create_graph in False, True:
        (dx,) = torch.autograd.grad(normalize(x, eps=eps).sum(), x, create_graph=create_graph)
        assert_close(dx, torch.full_like(x, slope))
    assert_close(torch.autograd.grad(dx.sum(), x)[0], torch.zeros_like(x))


def _loss(f, x, scale=None):
    return f(x, -1, *([] if scale is None else [scale])).sin().sum()


def _pulled_back(f, x, *scale):
    y = f(x, -1, *scale)
    return torch.vmap(lambda dy: torch.autograd.grad(y, (x, *scale), dy))(torch.stack([x, x.exp()]))


TRANSFORMS = {
    "vmap": lambda f, x, s: torch.vmap(partial(f, dim=0), in_dims=1)(x),
    "nested_vmap": lambda f, x, s: torch.vmap(torch.vmap(lambda t: f(t, 0, s)))(x),
    "vmap_scale": lambda f, x, s: torch.vmap(lambda t: f(x, 2, t))(torch.stack([s, -s])),
    "autograd_of_vmap": lambda f, x, s: torch.autograd.grad(
        torch.vmap(partial(_loss, f), (0, None))(x, s).sum(), (x, s)
    ),
    "vmap_of_autograd": lambda f, x, s: (_pulled_back(f, x.detach().requires_grad_()),),
    "vmap_of_scaled_autograd": _pulled_back,
    "grad": lambda f, x, s: func.grad(partial(_loss, f), (0, 1))(x, s),
    "per_sample_grad": lambda f, x, s: torch.vmap(func.grad(partial(_loss, f), 1), (0, None))(x, s),
    "grad_of_vmap": lambda f, x, s: func.grad(lambda t: torch.vmap(partial(_loss, f))(t).sum())(x),
    "outer_grad_only": lambda f, x, s: func.grad(
        lambda t: func.grad(lambda u: (u * f(t, -1)).sin().sum())(x).sum()
    )(x),
    "jacfwd": lambda f, x, s: func.jacfwd(partial(f, dim=1))(x),
    "hessian": lambda f, x, s: func.hessian(partial(_loss, f))(x),
    "functionalize": lambda f, x, s: func.functionalize(partial(f, dim=1))(x),
    "checkpoint": lambda f, x, s: torch.autograd.grad(
        torch.utils.checkpoint.checkpoint(_loss, f, x, s, use_reentrant=False), (x, s)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_stock_chain(name):
    x, scale = leaves((2, 3, 4), (4,))
    assert_close(TRANSFORMS[name](ours, x, scale), TRANSFORMS[name](stock, x, scale))


def test_forward_mode_inside_a_compiled_function_keeps_its_tangent():
    def tangent(f, x, direction):
        return func.jvp(lambda x: f(x, 1) + x, (x,), (direction,))[1]

    x, direction = (tensor.detach() for tensor in leaves((4, 3), (4, 3)))
    compiled = torch.compile(tangent, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ours, x, direction), tangent(stock, x, direction))


def test_compiles_whole_with_dynamic_shapes_and_runs_both_ops():
    def model(f, x, scale):
        return f(f(x.sin(), (1, 3)), 1, scale)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in 2, 5:
        x, scale, dy = leaves((batch, 3, 4, 6), (3, 1, 1), (batch, 3, 4, 6))
        y, expected = compiled(ours, x, scale), model(stock, x, scale)
        with torch.profiler.profile() as profile:
            gradients = torch.autograd.grad(y, (x, scale), dy)
        assert "l2norm::normalize_backward" in {event.name for event in profile.events()}
        assert_close((y, gradients), (expected, torch.autograd.grad(expected, (x, scale), dy)))


def test_inductor_gets_the_strides_that_the_fake_promised():
    def model(f, x):
        return f(x.permute(0, 3, 1, 2), 1)

    x, dy = leaves((2, 4, 5, 3), (2, 3, 4, 5))
    y, expected = torch.compile(model, fullgraph=True)(ours, x), model(stock, x)
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(result, x, dy) for result in (y, expected)))
