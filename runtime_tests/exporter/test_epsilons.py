"""Inputs that PyTorch's own export gets wrong."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn.functional import normalize

import l2norm
from l2norm import reference, spec
from l2norm.graph import load_model
from l2norm.verify.backends import at_hand
from l2norm.verify.runnable import Runnable
from runtime_tests.exporter.modules import Function, norm, randn, results, squares

ROOT_HALF = 0.5**0.5
ROWS = {
    "float16_zero": (normalize, torch.float16, [0, 0], [0, 0]),
    "tiny_added_epsilon": (lambda x: x / (norm(x) + 1e-8), torch.float32, [0, 0], [0, 0]),
    "float16_large": (normalize, torch.float16, [6e4, 6e4], [ROOT_HALF, ROOT_HALF]),
    "float16_squares": (lambda x: x / squares(x) ** 0.5, torch.float16, [300, 400], [0.6, 0.8]),
    "epsilon_in_the_sum": (
        lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6),
        torch.float32,
        [3e-4, 4e-4],
        [0.26832816, 0.35777088],
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_that_the_stock_export_gets_wrong(name, path, dynamo):
    function, dtype, row, expected = ROWS[name]
    x = torch.tensor([row], dtype=dtype)
    l2norm.export(Function(function), (x,), path, dynamo=dynamo)
    for (y,) in results(path, x):
        np.testing.assert_allclose(y, [expected], rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "x", [torch.tensor([[1e30, -1e30]]), randn(1, 10**7)], ids=["huge", "long"]
)
def test_the_kernel_is_within_4_ulp(x, path):
    l2norm.export(Function(normalize), (x,), path)
    (y,) = next(results(path, x))
    assert reference.ulp_error(y, reference.forward(x.numpy(), spec.Attributes())) <= 4


def test_bfloat16_runs_on_the_cpu_provider(path, dynamo):
    x = torch.tensor([[3, 4], [0, 0]], dtype=torch.bfloat16)
    l2norm.export(Function(normalize), (x,), path, dynamo=dynamo)
    runnable = Runnable.of(load_model(path), path, path.parent)
    feeds = {"x": x.float().numpy()}
    for backend in at_hand()[0].values():
        ((y,),) = runnable.open(backend, feeds)(feeds).values()
        np.testing.assert_allclose(y, [[0.6, 0.8], [0, 0]], rtol=2**-8)


def _every_epsilon(x):
    return (
        normalize(x),
        x / (norm(x) + 1e-8),
        x * torch.rsqrt(squares(x) + 1e-6),
        x / torch.maximum(torch.tensor(1e-9), norm(x)),
        x / norm(x).clamp(min=1e-3),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_epsilons_are_not_rounded_to_the_models_type(dtype, path, dynamo):
    report = l2norm.export(Function(_every_epsilon), (randn(2, 4).to(dtype),), path, dynamo=dynamo)
    expected = [(0, 1e-12, 0), (0, 0, 1e-8), (1e-6, 0, 0), (0, 1e-9, 0), (0, 1e-3, 0)]
    np.testing.assert_allclose([s.attributes.epsilons for s in report.sites], expected, rtol=1e-6)


def test_a_margin_below_one_is_kept(path, dynamo):
    x = torch.tensor([[2.0, 0.0]])
    model = Function(lambda x: normalize(x) * (1 - 5e-6))
    l2norm.export(model, (x,), path, dynamo=dynamo, trainable=True)
    for (y,) in results(path, x):
        np.testing.assert_array_equal(y, model(x))


def _refused_sites(x):
    return (
        normalize(x, dim=(1, 3)),
        x / (norm(x, (1, 3)) + 1e-8),
        x * torch.rsqrt(squares(x, (1, 3)) + 1e-10),
        x * (3 / norm(x, (1, 3)).clamp(min=1e-9)),
    )


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-8), (torch.float16, 1e-2)])
def test_refused_sites_keep_their_epsilons(dtype, tiny, path, dynamo):
    x = (randn(3, 2, 2, 4) * torch.tensor([1, tiny, 0]).view(3, 1, 1, 1)).to(dtype)
    report = l2norm.export(Function(_refused_sites), (x,), path, dynamo=dynamo)
    assert (len(report.sites), len(report.refusals)) == (0, 4)
    onnx.checker.check_model(path, full_check=True)
    for actual, expected in zip(next(results(path, x)), _refused_sites(x.double()), strict=True):
        assert actual.dtype == x.numpy().dtype
        np.testing.assert_allclose(actual, expected, rtol=8 * torch.finfo(dtype).eps)
