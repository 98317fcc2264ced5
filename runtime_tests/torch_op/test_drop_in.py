"""`normalize` accepts what `F.normalize` accepts, and lays its result out in the same way."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from l2norm import L2NormError, spec
from l2norm.torch import L2Normalization, devices, kernels, normalize
from runtime_tests.parity import cases
from runtime_tests.parity.backends.pytorch import Eager
from runtime_tests.parity.measure import DIRECTIONS, assert_promise_kept

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0),
    "sliced": lambda x: x[1:, :, ::2, 1:],
    "expanded": lambda x: x[:, :1].expand_as(x),
    "unit_axes": lambda x: x[:1, :, :1].transpose(1, 3),
    "negative_view": lambda x: x._neg_view(),
    "empty_batch": lambda x: x[:0],
    "empty_rows": lambda x: x[:, :0],
}
DIMS = [0, 1, -1, (1, 2), (-1, -2), [1, 2, 3], (1, 3), (0, 2, 3), (), None]


@pytest.fixture
def x():
    return torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0))


def test_signature_starts_as_pytorchs_does():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (normalize, F.normalize))
    assert [(p.name, p.default) for p in ours][:5] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("dim", DIMS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_strides_and_gradients(x, layout, dim):
    x = LAYOUTS[layout](x).requires_grad_()
    ours, theirs = normalize(x, dim=dim), F.normalize(x, dim=dim)
    assert_close(ours, theirs)
    assert ours.is_contiguous() == theirs.is_contiguous()
    for dy in torch.randn(x.shape), torch.ones(()).expand_as(x):
        assert_close(*(torch.autograd.grad(y, x, dy, retain_graph=True) for y in (ours, theirs)))


@pytest.mark.parametrize("dim", [(1,), (2, 3), (1, 2, 3), (1, 3)], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "reversed", "empty_batch"])
def test_scale_follows_the_axes_in_any_layout(x, layout, dim):
    x = LAYOUTS[layout](x).requires_grad_()
    shape = [size if axis in dim else 1 for axis, size in enumerate(x.shape)]
    scale = torch.randn(shape[::-1]).permute(3, 2, 1, 0).requires_grad_()
    ours, theirs = normalize(x, dim=dim, scale=scale), F.normalize(x, dim=dim) * scale
    assert_close(ours, theirs)
    dy = torch.randn(x.shape)
    assert_close(*(torch.autograd.grad(y, (x, scale), dy) for y in (ours, theirs)))
    assert_close(normalize(x, dim=dim, scale=scale.flatten()), theirs)


@pytest.mark.parametrize(
    ("layout", "dim"),
    [("channels_last", 1), ("channels_last", (1, 3)), ("reversed", 0), ("reversed", (1, 2))],
)
def test_dense_tensors_are_not_copied(x, layout, dim):
    x = LAYOUTS[layout](x).requires_grad_()
    dy = torch.randn_like(x)
    with torch.profiler.profile() as profile:
        y = normalize(x, dim=dim)
        torch.autograd.grad(y, x, dy)
    names = {event.name for event in profile.events()}
    assert "aten::empty_like" in names
    assert "aten::copy_" not in names
    assert y.stride() == x.stride()


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(x, 2, -1, 3.0),
        lambda f, x: f(x, p=1),
        lambda f, x: f(x, eps=torch.tensor(2.0)),
        lambda f, x: f(x[0, 0, 0, 0], dim=0),
        lambda f, x: f(torch.complex(x, x.flip(0)).conj()),
        lambda f, x: f(x, out=torch.empty(0)),
        lambda f, x: f(copy := x.clone(), out=copy),
        lambda f, x: f(nn.Parameter(x)).mul_(2),
        lambda f, x: torch.inference_mode()(f)(x),
        lambda f, x: torch.autocast("cpu")(f)(x),
        lambda f, x: torch.autocast("cpu")(f)(torch.eye(3, dtype=torch.bfloat16)),
        lambda f, x: torch.fx.symbolic_trace(lambda t: f(t))(x),
        lambda f, x: f(x.to("meta")),
    ],
)
def test_other_uses(x, call):
    assert_close(call(normalize, x), call(F.normalize, x))


def test_gpu_autocast_gives_float32_as_pytorch_does():
    with FakeTensorMode():
        x = torch.empty(2, 3, dtype=torch.float16, device="cuda")
        assert normalize(x).dtype == torch.float16
        torch.set_autocast_enabled("cuda", True)
        try:
            assert normalize(x).dtype == F.normalize(x).dtype == torch.float32
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_dispatch_modes_see_both_ops(x):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.name())
            return func(*args, **kwargs or {})

    with Recorder():
        normalize(x.requires_grad_()).sum().backward()
    assert {"l2norm::normalize", "l2norm::normalize_backward"} <= set(seen)


def test_threads_and_huge_pages_change_no_bit():
    x = torch.randn(2 * devices._HUGE_PAGE // 1000, 300, requires_grad=True)
    results, threads = [], torch.get_num_threads()
    for count in 1, 2, threads:
        torch.set_num_threads(count)
        results.append((y := normalize(x), torch.autograd.grad(y, x, x.flip(0))))
    assert_close(results[0], results[1], rtol=0, atol=0)
    assert_close(results[0][0], F.normalize(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 2}, "out of range"),
        ({"dim": (1, -1)}, "distinct"),
        ({"eps": -1.0}, "not negative"),
        ({"sum_epsilon": float("nan")}, "sum_epsilon"),
        ({"scale": torch.ones(3)}, "1 or 4 values"),
        ({"scale": torch.ones(0)}, "1 or 4 values"),
        ({"scale": torch.ones(4, 1)}, "does not lie along"),
        ({"p": 1, "scale": 2.0}, "need p=2"),
        ({"input": torch.ones(4, 4, dtype=torch.int32)}, "int32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(L2NormError, match=message):
        normalize(**{"input": torch.ones(4, 4), **arguments})


def test_backward_op_refuses_a_gradient_of_another_shape(x):
    with pytest.raises(L2NormError, match="dy must have"):
        torch.ops.l2norm.normalize_backward(x[:1], x, None, [1], 0.0, 0.0, 0.0)


def test_module_keeps_its_scale_as_given(x):
    scale = torch.arange(4.0)
    assert list(dict(L2Normalization(scale=nn.Parameter(scale)).named_parameters())) == ["scale"]
    assert L2Normalization(scale=scale).double().state_dict()["scale"].dtype == torch.float64
    module = L2Normalization(-1, 2.0, sum_epsilon=0.5, norm_epsilon=0.25, scale=3.0)
    norm = (x.square().sum(-1, keepdim=True) + 0.5).sqrt()
    assert_close(module(x), 3 * x / (norm.clamp_min(2.0) + 0.25))


def test_running_the_op_does_not_import_onnx():
    code = (
        "import sys, torch; sys.modules.update(onnx=None, onnx_ir=None, onnxscript=None);"
        "import l2norm.torch; l2norm.torch.normalize(torch.ones(1, 2))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("type_name", spec.TYPES)
def test_without_a_kernel_the_op_is_right_on_extreme_values(monkeypatch, type_name, direction):
    monkeypatch.setattr(kernels, "_has_kernel", lambda x: False)
    monkeypatch.delattr(kernels.devices, "forward")
    monkeypatch.delattr(kernels.devices, "backward")
    assert_promise_kept(Eager(), cases.sample(type_name, 18), direction)
